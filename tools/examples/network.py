"""A small PyG network for the examples. It uses only edge lengths, so it is rotation invariant."""

import torch
from torch import Tensor, nn
from torch_geometric.data import Batch
from torch_geometric.nn import GINEConv

HIDDEN_SIZE = 32


class Network(nn.Module):
    """Maps `x` and the edge lengths to `output_size` values per node."""

    def __init__(self, input_size: int, output_size: int, max_edge_length: float) -> None:
        super().__init__()
        self.basis_centres = torch.linspace(0, max_edge_length, 16)
        self.basis_width = max_edge_length / 16
        self.embed = nn.Linear(input_size, HIDDEN_SIZE)
        self.readout = nn.Linear(HIDDEN_SIZE, output_size)
        self.layers = nn.ModuleList(
            GINEConv(_build_mlp(), edge_dim=16, aggr="mean") for _ in range(2)
        )

    def forward(self, batch: Batch) -> Tensor:
        radial_basis = torch.exp(
            -(((batch.edge_attr[:, :1] - self.basis_centres) / self.basis_width) ** 2)
        )
        state = self.embed(batch.x)
        for layer in self.layers:
            state = state + layer(state, batch.edge_index, radial_basis)
        return self.readout(state)


def _build_mlp() -> nn.Module:
    return nn.Sequential(
        nn.Linear(HIDDEN_SIZE, HIDDEN_SIZE), nn.SiLU(), nn.Linear(HIDDEN_SIZE, HIDDEN_SIZE)
    )


def run_optimiser_step(optimiser: torch.optim.Optimizer, loss: Tensor) -> float:
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    return loss.item()
