"""The tests of tests/core/test_device_transforms.py, and the neighbour search at scale."""

import numpy as np
import pytest
import torch
from samples import write_graphs
from test_device_transforms import *  # noqa: F403
from test_device_transforms import ALL_ATOM_STEPS, CHAINS, PIPELINES, STATIC

from graphrecord import Graph, GraphDataset
from graphrecord import transforms as T

del globals()["gpu"]  # The stand-in. conftest.py has the real device.


@pytest.mark.parametrize("options", [{}, {"layout": "padded"}, {"output": "pyg"}, STATIC])
@pytest.mark.parametrize("steps", [PIPELINES["augmented"], ALL_ATOM_STEPS])
def test_derivation_never_synchronizes(steps, options):
    options = {"transform": steps, "batch_size": 2, **options}
    if steps is ALL_ATOM_STEPS:
        options.pop("max_edges", None)  # Dense neighbours are not edges.
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert len(list(GraphDataset(CHAINS, device="cuda", **options))) == 3
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("size", [30_000, 100_000])
def test_large_graph_takes_bounded_memory(tmp_path, size):
    graph = Graph({"pos": np.random.default_rng(0).random((size, 3), np.float32) * 100})
    options = {"transform": [T.Declare(points="pos"), T.KNNGraph(16)], "batch_size": 1}
    path = write_graphs(tmp_path / "g", [graph])
    torch.cuda.reset_peak_memory_stats()
    (actual,) = GraphDataset(path, device="cuda", **options)
    assert torch.cuda.max_memory_allocated() < 700 << 20
    (expected,) = GraphDataset(path, **options)
    torch.testing.assert_close(actual["edge_attr"][:, 0].cpu(), expected["edge_attr"][:, 0])


def test_equidistant_neighbours_are_those_of_the_cpu(tmp_path):
    lattices = [np.indices((side,) * 3).reshape(3, -1).T.astype("f4") for side in (3, 5, 9, 4)]
    options = {"transform": [T.Declare(points="pos"), T.KNNGraph(10)], "batch_size": 4}
    path = write_graphs(tmp_path / "g", [Graph({"pos": pos}) for pos in lattices])
    (actual,) = GraphDataset(path, device="cuda", **options)
    (expected,) = GraphDataset(path, **options)
    assert actual["edge_index"].cpu().equal(expected["edge_index"])
