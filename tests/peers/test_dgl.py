"""The DGL adapter, compared with `dgl.batch`."""

import os

os.environ["DGLBACKEND"] = "pytorch"  # Otherwise DGL writes a config file to the home directory.

import dgl
import pytest
import torch
from dgl.nn import GATConv
from samples import write_graphs
from torch.utils.data import DataLoader

from graphrecord import Graph, GraphDataset, GraphRecordError, collate


def make_homogeneous_graph(node_count):
    torch.manual_seed(node_count)
    graph = dgl.add_self_loop(
        dgl.graph(tuple(torch.randint(node_count, (2, 2 * node_count))), num_nodes=node_count)
    )
    graph.ndata["x"], graph.edata["w"] = torch.rand(node_count, 4), torch.rand(3 * node_count)
    return graph


def make_heterogeneous_graph(node_count):
    torch.manual_seed(node_count)
    endpoints = {
        ("user", "buys", "item"): (torch.randint(node_count, (5,)), torch.randint(2, (5,))),
        ("user", "knows", "user"): tuple(torch.randint(node_count, (2, node_count - 1))),
    }
    graph = dgl.heterograph(endpoints, {"user": node_count, "item": 2, "shop": 1})
    graph.nodes["user"].data["x"] = torch.rand(node_count)
    graph.nodes["item"].data["x"] = torch.rand(2, 3)
    graph.edges["buys"].data["x"] = torch.rand(5)
    return graph


def describe_graph(graph):
    nodes = {k: (graph.batch_num_nodes(k), dict(graph.nodes[k].data)) for k in graph.ntypes}
    edges = {
        k: (graph.batch_num_edges(k), graph.edges(etype=k), dict(graph.edges[k].data))
        for k in graph.canonical_etypes
    }
    return nodes, edges


@pytest.mark.parametrize("make_graph", [make_homogeneous_graph, make_heterogeneous_graph])
def test_graphs_and_batches_match_dgl(tmp_path, make_graph):
    originals = [make_graph(node_count) for node_count in (4, 1, 6)]
    graphs = [Graph.from_dgl(graph, context={"y": 1.5}) for graph in originals]
    dataset = GraphDataset(write_graphs(tmp_path / "g", graphs))
    for graph, original in zip(dataset, originals, strict=True):
        torch.testing.assert_close(describe_graph(graph.to_dgl()), describe_graph(original))
    (batch,) = DataLoader(dataset, batch_size=3)
    actual = batch.to_dgl(dataset.schema)
    torch.testing.assert_close(describe_graph(actual), describe_graph(dgl.batch(originals)))
    torch.testing.assert_close(describe_graph(dgl.unbatch(actual)[2]), describe_graph(originals[2]))
    assert batch["y"].tolist() == [1.5] * 3


def test_attention_gradients_match_dgl_on_repeated_backward(tmp_path):
    originals = [make_homogeneous_graph(node_count) for node_count in (5, 9, 3)]
    path = write_graphs(tmp_path / "g", map(Graph.from_dgl, originals))
    (batch,) = DataLoader(GraphDataset(path, batch_size=3), batch_size=None)
    layer = GATConv(4, 8, num_heads=2)

    def compute_gradients(graph):
        return torch.autograd.grad(layer(graph, batch["x"]).square().sum(), layer.parameters())

    expected = compute_gradients(dgl.batch(originals))
    assert all(gradient.any() for gradient in expected)
    for _ in range(2):
        graph = batch.to_dgl()
        assert not graph.edata
        torch.testing.assert_close(compute_gradients(graph), expected)
        torch.testing.assert_close(compute_gradients(graph), expected)
        graph.edata["scratch"] = torch.ones(graph.num_edges())


def test_invalid_input_is_rejected():
    conflicting_graph = make_homogeneous_graph(3)
    conflicting_graph.edata["x"] = conflicting_graph.edata["w"]
    with pytest.raises(GraphRecordError, match="'x' is used for nodes and edges"):
        Graph.from_dgl(conflicting_graph)
    with pytest.raises(GraphRecordError, match="unbatch"):
        Graph.from_dgl(dgl.batch([make_homogeneous_graph(2), make_homogeneous_graph(3)]))
    with pytest.raises(GraphRecordError, match="needs edges"):
        Graph(num_nodes=2).to_dgl()
    with pytest.raises(GraphRecordError, match="disjoint"):
        collate([Graph(edge_index=[[0], [1]], num_nodes=2)], "padded").to_dgl()
