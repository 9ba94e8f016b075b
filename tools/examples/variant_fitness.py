"""Predicts the fitness of variants of one stored structure, from padded batches.

The table has the columns Variants (one letter per site) and Fitness, like the GB1 table.
The default table contains synthetic values. For GB1:
python -m tools.examples.variant_fitness 3gb1.pdb fitness.csv --sites V39 D40 G41 V54
"""

import argparse
import csv
import tempfile
from pathlib import Path

import torch
from torch import nn
from torch_geometric.nn import DenseSAGEConv

from graphrecord import GraphDataset, Join, Reader, convert_files, sampling
from graphrecord import transforms as T

from .network import run_optimiser_step

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("structure", nargs="?", default="fixtures/structures/helix.pdb")
parser.add_argument("table", nargs="?", type=Path, default=Path(__file__).with_name("fitness.csv"))
parser.add_argument("--sites", nargs="+", default=["L4", "A8"], help="wild type and number of each")
parser.add_argument("--epochs", type=int, default=60)
arguments = parser.parse_args()
temporary_directory = tempfile.TemporaryDirectory()
wild_type = Path(temporary_directory.name, "wild_type.tfrecord")

convert_files(arguments.structure, wild_type, neighbours=8)
rows = list(csv.DictReader(arguments.table.read_text("utf-8-sig").splitlines()))
variants = {
    "id": [Reader(wild_type)[0]["id"]] * len(rows),
    "mutation": [":".join(map(str.__add__, arguments.sites, row["Variants"])) for row in rows],
    "y": [float(row["Fitness"]) for row in rows],
}
training, testing = (
    GraphDataset(
        wild_type,
        join=Join(variants, repeat=True),
        transform=T.Mutate("mutation"),
        fields=["x", "pos", "edge_index", "y"],
        indices=split_indices,
        layout="padded",
        shuffle=True,
        batch_size=32,
    )
    for split_indices in sampling.split(variants["mutation"], [0.8, 0.2], seed=0)
)


class FitnessModel(nn.Module):
    def __init__(self, hidden_size: int = 32) -> None:
        super().__init__()
        self.distance_gate = nn.Sequential(nn.Linear(1, 1), nn.Sigmoid())
        self.conv1 = DenseSAGEConv(27, hidden_size)
        self.conv2 = DenseSAGEConv(hidden_size, hidden_size)
        self.norm, self.readout = nn.BatchNorm1d(hidden_size), nn.Linear(hidden_size, 1)

    def forward(self, batch):
        x = batch["x"]  # [B, N, 27]
        adjacency = batch["adj"].mT  # [B, N, N]
        mask = batch["node_mask"]
        relative = batch["pos"][:, None] - batch["pos"][:, :, None]  # [B, N, N, 3]
        weights = adjacency * self.distance_gate(relative.norm(dim=-1, keepdim=True) / 10)[..., 0]
        state = self.conv2(self.conv1(x, weights, mask).relu(), weights, mask)
        # Variants differ in only a few nodes, so batch normalization removes the shared component.
        return self.readout(self.norm(state.relu().sum(1)))[:, 0]


torch.manual_seed(0)
model = FitnessModel()
optimiser = torch.optim.Adam(model.parameters(), lr=0.005)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, arguments.epochs)
for epoch in range(1, arguments.epochs + 1):
    losses = [
        run_optimiser_step(optimiser, (model(batch) - batch["y"]).square().mean())
        for batch in training
    ]
    schedule.step()
    if epoch == 1 or epoch % 10 == 0:
        print(f"epoch {epoch}: loss {sum(losses) / len(losses):.4f}")

model.eval()
with torch.no_grad():
    pairs = torch.cat([torch.stack([model(batch), batch["y"]]) for batch in testing], dim=1)
print(f"correlation over {pairs.shape[1]:,} held-out variants: {pairs.corrcoef()[0, 1]:.2f}")
