"""Failures that users of other graph loaders reported, at their real sizes where time allows."""

import tracemalloc

import numpy as np
import pytest
import scipy.sparse
import torch
from samples import make_molecule, write_graphs
from torch.utils.data import DataLoader
from torch.utils.tensorboard import SummaryWriter

from graphrecord import Graph, GraphDataset, GraphRecordError, collate

NODE_COUNT = 177_958


def test_node_targets_on_large_sparse_graphs_use_bounded_memory(tmp_path):
    rng = np.random.default_rng(0)
    edge_index = rng.integers(0, NODE_COUNT, (2, 5 * NODE_COUNT))
    adjacency = scipy.sparse.csr_matrix(
        (np.ones(5 * NODE_COUNT), edge_index), (NODE_COUNT, NODE_COUNT)
    )
    nodes = {"x": rng.random((NODE_COUNT, 4), np.float32), "y": rng.integers(0, 2, NODE_COUNT)}
    with pytest.raises(GraphRecordError, match=r"'edge_index'.*dtype object"):
        Graph(nodes, edge_index=np.array(adjacency))
    tracemalloc.start()
    path = write_graphs(tmp_path / "g", [Graph(nodes, edge_index=adjacency)] * 2)
    (batch,) = DataLoader(GraphDataset(path), batch_size=2)
    assert tracemalloc.get_traced_memory()[1] < 300e6
    assert batch["y"].shape == (2 * NODE_COUNT,)
    second = batch["edge_index"][:, adjacency.nnz :].numpy() - NODE_COUNT
    np.testing.assert_array_equal(second, adjacency.nonzero())
    del batch, second
    tracemalloc.clear_traces()
    with pytest.raises(GraphRecordError, match=r"177,958.*GiB.*disjoint"):
        next(iter(DataLoader(GraphDataset(path, layout="padded"), batch_size=2)))
    assert tracemalloc.get_traced_memory()[1] < 10e6
    tracemalloc.stop()


class Convolution(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(4, 4)

    def forward(self, batch):
        source, target = batch["edge_index"]
        return self.linear(batch["x"]).index_add(0, target, batch["x"][source])


def test_tensorboard_traces_batch(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    with SummaryWriter(tmp_path) as writer:
        writer.add_graph(Convolution(), collate(map(make_molecule, range(4))).tensors())
    graph = EventAccumulator(str(tmp_path)).Reload().Graph()
    assert "aten::index_add" in {node.op for node in graph.node}


def forward(xs, edge_indices, layout=None):
    graphs = [
        Graph(nodes={"x": x}, edge_index=edge_index, context={"y": 1.5})
        for x, edge_index in zip(xs, edge_indices, strict=True)
    ]
    batch = collate(graphs, layout)
    return {**batch.tensors(), "x": batch["x"] * batch.num_graphs}


def make_inputs(*sizes):
    xs = [torch.randn(nodes, 32, dtype=torch.float16, requires_grad=True) for nodes in sizes]
    return xs, [torch.stack([torch.randperm(n), torch.arange(n)])[:, 1:] for n in sizes]


@pytest.mark.parametrize(
    ("backend", "layout"), [("inductor", "disjoint"), ("aot_eager", "padded"), ("eager", None)]
)
def test_collate_works_inside_compiled_forward(backend, layout):
    torch.manual_seed(0)
    torch.compiler.reset()
    compiled = torch.compile(forward, fullgraph=True, dynamic=True, backend=backend)
    largest = (40, 90) if layout == "padded" else (13_107, 9_001)
    for call_index, sizes in enumerate([(5, 7), (11, 4), largest]):
        xs, edge_indices = make_inputs(*sizes)
        # Inductor picks other kernels for large inputs, whatever it compiles.
        may_compile = not call_index or (backend == "inductor" and sizes == largest)
        with torch.compiler.set_stance("default" if may_compile else "fail_on_recompile"):
            actual = compiled(xs, edge_indices, layout)
        graphs = [
            Graph({"x": x.detach().numpy()}, edges.numpy(), context={"y": 1.5})
            for x, edges in zip(xs, edge_indices, strict=True)
        ]
        expected = collate(graphs, layout).tensors()
        torch.testing.assert_close(actual, {**expected, "x": 2 * expected["x"]})
        actual["x"].sum().backward()
        assert all((x.grad == 2).all() for x in xs)


def test_compiled_forward_checks_index_ranges():
    torch.compiler.reset()
    compiled = torch.compile(forward, fullgraph=True, dynamic=True, backend="aot_eager")
    xs, edge_indices = make_inputs(5, 7)
    edge_indices[0][0, 0] = 5
    with pytest.raises(RuntimeError, match="out of range"):
        compiled(xs, edge_indices)


def test_collate_preserves_device():
    xs, edge_indices = make_inputs(5, 7)
    batch = forward([x.to("meta") for x in xs], [edges.to("meta") for edges in edge_indices])
    assert all(tensor.is_meta for tensor in batch.values())
