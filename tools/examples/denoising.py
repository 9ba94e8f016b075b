"""Trains an all-atom denoising model, samples a structure for a sequence, and writes it as mmCIF.

The model is far too small to fold a protein. The example shows the path of the data.
"""

import argparse
import itertools
from pathlib import Path

import torch
from torch import Tensor, nn

from graphrecord import Batch, Field, GraphDataset, convert_files, write_structure
from graphrecord import transforms as T
from graphrecord.convert.protein import read_graphs

HIDDEN_SIZE, CROP_SIZE = 64, 64
DATA_STD, MIN_NOISE, MAX_NOISE = 8.0, 0.1, 40.0  # angstroms

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("structures", nargs="*", default=["fixtures/structures"])
parser.add_argument(
    "--target",
    default="fixtures/structures/helix_loop_helix.pdb",
    help="the structure whose sequence and atoms to sample",
)
parser.add_argument("--output-directory", type=Path, default=Path("build/denoising"))
parser.add_argument("--steps", type=int, default=300)
arguments = parser.parse_args()


class Denoiser(nn.Module):
    """Predicts the clean atom37 positions from noisy ones, with a transformer over the residues."""

    def __init__(self) -> None:
        super().__init__()
        self.embed_type = nn.Embedding(21, HIDDEN_SIZE)
        self.embed_input = nn.Linear(37 * 3 + 1 + 16, HIDDEN_SIZE)
        layer = nn.TransformerEncoderLayer(HIDDEN_SIZE, 4, 128, dropout=0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.readout = nn.Linear(HIDDEN_SIZE, 37 * 3)

    def forward(self, noisy: Tensor, noise_std: Tensor, batch: Batch) -> Tensor:
        """`noisy` is [graphs, residues, 37, 3], and `noise_std` is [graphs, 1, 1, 1]."""
        total_std = (noise_std**2 + DATA_STD**2).sqrt()
        noisy = noisy * batch["atom37_mask"][..., None]
        phase = batch["sequence_position"][..., None] / 2 ** torch.arange(8, device=noisy.device)
        noise_level = noise_std[..., 0].log().expand(-1, noisy.shape[1], -1)
        inputs = [(noisy / total_std).flatten(2), noise_level, phase.sin(), phase.cos()]
        state = self.embed_input(torch.cat(inputs, 2)) + self.embed_type(batch["residue_type"])
        state = self.encoder(state, src_key_padding_mask=~batch["node_mask"])
        update = self.readout(state).view_as(noisy)
        return (DATA_STD / total_std) ** 2 * noisy + noise_std * DATA_STD / total_std * update


dataset_path = arguments.output_directory / "chains.tfrecord"
options = {"per_chain": True, "lean": True, "all_atoms": True}
convert_files(arguments.structures, dataset_path, overwrite=True, workers=1, **options)
device = "cuda" if torch.cuda.is_available() else None
training = GraphDataset(
    dataset_path,
    transform=[T.RandomCrop(CROP_SIZE), T.Center(), T.RandomRotate(), T.Atom37()],
    shuffle=True,
    batch_size=8,
    layout="padded",
    device=device,
)

torch.manual_seed(0)
model = Denoiser().to(device)
optimiser = torch.optim.Adam(model.parameters(), lr=0.003)
batches = itertools.chain.from_iterable(itertools.repeat(training))  # Each iteration is an epoch.
losses = []
for step, batch in enumerate(itertools.islice(batches, arguments.steps), 1):
    clean = batch["atom37_pos"]
    fraction = torch.rand(len(clean), 1, 1, 1, device=device)
    noise_std = MIN_NOISE * (MAX_NOISE / MIN_NOISE) ** fraction
    denoised = model(clean + noise_std * torch.randn_like(clean), noise_std, batch)
    weight = 1 / noise_std**2 + 1 / DATA_STD**2  # An untrained model has a loss of about 1.
    loss = (weight * (denoised - clean) ** 2)[batch["atom37_mask"]].mean()
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    losses.append(loss.detach())
    if step % 20 == 0:
        print(f"step {step}: loss {torch.stack(losses[-20:]).mean():.4f}")

# Inference has no crop and no rotation. Only the target's sequence and mask reach the model.
inference = GraphDataset(dataset_path, transform=T.Atom37(), layout="padded", device=device)
batch = inference.build_batch(read_graphs(arguments.target, like=inference))
schedule = MAX_NOISE * (MIN_NOISE / MAX_NOISE) ** torch.linspace(0, 1, 30, device=device)
sample = MAX_NOISE * torch.randn_like(batch["atom37_pos"])
with torch.no_grad():
    for noise_std, next_std in itertools.pairwise([*schedule, 0]):
        denoised = model(sample, noise_std.expand(len(sample), 1, 1, 1), batch)
        sample = denoised + (sample - denoised) * next_std / noise_std

for graph in batch.unbatch(sample=Field(sample, over="node")):
    path = arguments.output_directory / f"{graph['id']}_sample.cif"
    write_structure(graph, path, overwrite=True, atom37=graph["sample"], mask=graph["atom37_mask"])
    print(f"wrote {path}")
