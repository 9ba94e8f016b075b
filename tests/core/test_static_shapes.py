import numpy as np
import pytest
import torch
from samples import make_dense_graph, make_molecule, write_graphs
from torch.utils.data import DataLoader

from graphrecord import Field, GraphDataset, GraphRecordError, collate

LIMITS = {"batch_size": 4, "max_nodes": 32, "max_edges": 48}


def make_graph_with_parts(number):
    graph, part_count = make_molecule(number), 1 + number % 3
    return graph.replace(
        part=Field(np.arange(graph.num_nodes) % part_count, over="node", into="piece"),
        piece_name=Field(["p"] * part_count, over="piece"),
        centre=Field(0, into="node"),
    )


GRAPHS = list(map(make_graph_with_parts, range(30)))


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_graphs(tmp_path_factory.mktemp("data") / "g", GRAPHS)


def test_static_batches_have_equal_shapes_and_preserve_graphs(path):
    dataset = GraphDataset(path, shuffle=True, static_shapes=True, **LIMITS)
    batches = list(DataLoader(dataset, None, num_workers=1))
    shapes = {tuple((name, np.shape(value)) for name, value in b.items()) for b in batches}
    assert len(shapes) == 1 < len({int(batch["graph_mask"].sum()) for batch in batches})
    graphs = [graph for batch in batches for graph in batch.unbatch()]
    assert sorted(graphs, key=lambda graph: int(graph["y"])) == GRAPHS
    for batch in batches:
        assert (len(batch["x"]), len(batch["edge_attr"]), batch.num_graphs) == (32, 48, 5)
        assert (batch["node_mask"][batch["edge_index"]] == batch["edge_mask"]).all()
        assert (batch["piece_mask"][batch["part"]] == batch["node_mask"]).all()
        assert (batch["node_mask"][batch["centre"]] == batch["graph_mask"]).all()
        assert torch.equal(batch["batch"], torch.repeat_interleave(batch["ptr"].diff()))


def compute_loss(weights, batch, mask):
    hidden, (source, target) = (batch["x"] @ weights).tanh() + 1, batch["edge_index"]
    hidden = hidden.index_add(0, target, hidden[source] * batch["edge_attr"])
    pooled = hidden.new_zeros(batch.num_graphs, 2).index_add(0, batch["batch"], hidden)
    return ((pooled.sum(1) - batch["y"]).square() * mask).sum() / mask.sum()


def test_padded_loss_and_gradients_match_unpadded_with_one_compilation(path):
    compilations = []

    def record_compilation(module, _):
        compilations.append(module)
        return module

    compiled = torch.compile(
        compute_loss, backend=record_compilation, fullgraph=True, dynamic=False
    )
    weights = torch.linspace(-1, 1, 8).reshape(4, 2).requires_grad_()
    for batch in GraphDataset(path, shuffle=True, static_shapes=True, **LIMITS):
        unpadded = collate([GRAPHS[number] for number in batch["y"][batch["graph_mask"]]])
        expected = compute_loss(weights, unpadded, torch.ones(unpadded.num_graphs))
        loss = compiled(weights, batch, batch["graph_mask"])
        torch.testing.assert_close(loss, expected)
        gradients = [torch.autograd.grad(value, weights)[0] for value in (loss, expected)]
        torch.testing.assert_close(*gradients)
    assert len(compilations) == 1


def enlarge_graph(graph):
    return make_molecule(0, node_count=30)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_edges": None}, "needs batch_size="),
        ({"layout": "padded"}, 'needs layout="disjoint"'),
        ({"max_nodes": 11}, "more than the 10 nodes"),
        ({"transform": enlarge_graph}, "must not make graphs larger"),
        ({"transform": lambda graph: make_dense_graph(0, 2)}, "pair field 'adj'"),
    ],
)
def test_invalid_static_shapes_settings_are_rejected(path, settings, message):
    with pytest.raises(GraphRecordError, match=message):
        list(GraphDataset(path, static_shapes=True, **LIMITS | settings))
