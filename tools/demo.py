"""Trains a small graph network on a file that graphrecord-convert wrote.

The network learns each residue's backbone angles from its type and its neighbours' distances.

Usage: python tools/demo.py FILE
"""

import argparse
import itertools
import statistics
import sys
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from graphrecord import Batch, GraphDataset, GraphRecordError, Reader
from graphrecord.commands.terminal import run_command

RESIDUE_TYPE_COUNT = 21  # the first columns of x; the sines and cosines of the angles follow
ANGLE_COLUMNS = 6
HIDDEN_SIZE = 32
REPORT_COUNT, STEPS_PER_REPORT = 6, 10


class AnglePredictor(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(RESIDUE_TYPE_COUNT, HIDDEN_SIZE)
        self.messages = nn.ModuleList(nn.Linear(2 * HIDDEN_SIZE, HIDDEN_SIZE) for _ in range(2))
        self.readout = nn.Linear(HIDDEN_SIZE, ANGLE_COLUMNS)

    def forward(self, residue_type: Tensor, edge_index: Tensor, distance: Tensor) -> Tensor:
        source, target = edge_index
        radial_basis = torch.exp(-((distance[:, None] - torch.linspace(3, 20, HIDDEN_SIZE)) ** 2))
        degree = torch.bincount(target, minlength=len(residue_type)).clamp(min=1)[:, None]
        state = self.embed(residue_type)
        for layer in self.messages:
            messages = layer(torch.cat([state[source], radial_basis], dim=1)).relu()
            state = state + torch.zeros_like(state).index_add(0, target, messages) / degree
        angles: Tensor = self.readout(state)
        return angles


def iter_batches_forever(path: str) -> Iterator[Batch]:
    dataset = GraphDataset(path, shuffle=True, seed=0)
    if len(Reader(path)) == 0:
        raise GraphRecordError(f"{path}: contains no graphs. Convert some structures first.")
    loader = DataLoader(dataset, batch_size=4, num_workers=2, persistent_workers=True)
    while True:
        yield from loader


def train_model(path: str) -> int:
    torch.manual_seed(0)
    model = AnglePredictor()
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01)
    losses = []
    for batch in itertools.islice(iter_batches_forever(path), REPORT_COUNT * STEPS_PER_REPORT):
        predicted = model(batch["residue_type"], batch["edge_index"], batch["edge_attr"][:, 0])
        loss = nn.functional.mse_loss(predicted, batch["x"][:, RESIDUE_TYPE_COUNT:])
        optimiser.zero_grad()
        torch.autograd.backward(loss)
        optimiser.step()
        losses.append(loss.item())
        if len(losses) % STEPS_PER_REPORT == 0:
            print(f"step {len(losses):3}  loss {statistics.fmean(losses[-STEPS_PER_REPORT:]):.4f}")
    return 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Train a small network on residue graphs.")
    parser.add_argument("file", help="a file that graphrecord-convert wrote")
    sys.exit(run_command(lambda: train_model(parser.parse_args().file)))
