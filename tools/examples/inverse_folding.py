"""Predicts each residue's type from the backbone. Resumes from its checkpoint if one exists."""

import argparse
from pathlib import Path

import torch
from torch.nn.functional import cross_entropy

from graphrecord import GraphDataset, GraphRecordError, Reader, convert_files, sampling
from graphrecord import transforms as T

from .network import Network, run_optimiser_step

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("structures", nargs="*", default=["fixtures/structures"])
parser.add_argument(
    "--clusters",
    default=Path(__file__).with_name("clusters.csv"),
    help="a table with the columns id and cluster",
)
parser.add_argument(
    "--folder", dest="output_directory", type=Path, default=Path("build/inverse_folding")
)
parser.add_argument("--steps", type=int, default=100, help="train until this step")
arguments = parser.parse_args()
arguments.output_directory.mkdir(parents=True, exist_ok=True)
dataset_path = arguments.output_directory / "chains.tfrecord"
checkpoint_path = arguments.output_directory / "checkpoint.pt"

# Always convert: the structures may have changed. A checkpoint for other data is then rejected.
convert_files(arguments.structures, dataset_path, per_chain=True, lean=True, overwrite=True)
clusters = Reader(dataset_path, join=arguments.clusters).table()["cluster"]
train, held_out = sampling.split(clusters, [0.8, 0.2], seed=0)

# Without sequence=False, `x` would leak the target.
features = [T.KNNGraph(16), T.ResidueFeatures(sequence=False)]
training = GraphDataset(
    dataset_path,
    indices=sampling.one_per_group(clusters, among=train),
    transform=[T.RandomCrop(128), T.RandomJitter(0.1), *features],
    shuffle=True,
    max_nodes=1024,
    output="pyg",
)
testing = GraphDataset(
    dataset_path, indices=held_out, transform=features, max_nodes=4096, output="pyg"
)

torch.manual_seed(0)
model = Network(input_size=6, output_size=21, max_edge_length=16)
optimiser = torch.optim.Adam(model.parameters(), lr=0.005)
components, step = {"model": model, "optimiser": optimiser, "data": training}, 0
if checkpoint_path.exists():
    state = torch.load(checkpoint_path)
    try:
        for name, component in components.items():
            component.load_state_dict(state[name])
    except GraphRecordError as error:
        raise SystemExit(
            f"{checkpoint_path} is for other data. Delete it, or pass another --folder. {error}"
        ) from None
    step = state["step"]
    print(f"resuming from step {step}")

while step < arguments.steps:
    for batch in training:
        loss = run_optimiser_step(optimiser, cross_entropy(model(batch), batch.residue_type))
        step += 1
        if step % 20 == 0 or step == arguments.steps:
            print(f"step {step}: loss {loss:.4f}")
            torch.save(
                {k: v.state_dict() for k, v in components.items()} | {"step": step}, checkpoint_path
            )
        if step == arguments.steps:
            break

with torch.no_grad():
    is_correct = torch.cat([model(batch).argmax(1) == batch.residue_type for batch in testing])
print(f"recovery of {len(is_correct):,} held-out residues: {is_correct.float().mean():.1%}")
