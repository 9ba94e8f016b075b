import copy
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from samples import (
    WRITER_OPTIONS,
    assert_same_batch,
    make_dense_graph,
    make_heterogeneous_graph,
    make_molecule,
    write_graphs,
)
from torch.utils.data import DataLoader, default_collate

from graphrecord import Batch, Field, Graph, GraphDataset, GraphRecordError, Reader, collate
from graphrecord.convert.protein import read_graphs

TWO_GRAPHS = [
    Graph({"x": [1.0, 2.0]}, np.array([[0], [1]], "i1"), {"w": [5.0]}, context={"id": "a"}),
    Graph(
        {"x": [3.0, 4.0, 5.0]},
        np.array([[2, 0], [0, 1]], "i1"),
        {"w": [6.0, 7.0]},
        None,
        {"id": "b"},
    ),
]


def convert_to_lists(batch):
    return {k: v.tolist() if isinstance(v, torch.Tensor) else v for k, v in batch.items()}


def test_collate_disjoint_layout():
    batch = collate(TWO_GRAPHS)
    assert convert_to_lists(batch) == {
        "x": [1, 2, 3, 4, 5],
        "edge_index": [[0, 4, 2], [1, 2, 3]],
        "w": [5, 6, 7],
        "id": ["a", "b"],
        "batch": [0, 0, 1, 1, 1],
        "ptr": [0, 2, 5],
        "edge_ptr": [0, 1, 3],
    }
    assert batch["edge_index"].dtype == torch.int64
    assert TWO_GRAPHS[1]["edge_index"].tolist() == [[2, 0], [0, 1]]


def test_collate_padded_layout():
    assert convert_to_lists(collate(TWO_GRAPHS, "padded")) == {
        "x": [[1, 2, 0], [3, 4, 5]],
        "w": [[[0, 5, 0], [0, 0, 0], [0, 0, 0]], [[0, 7, 0], [0, 0, 0], [6, 0, 0]]],
        "id": ["a", "b"],
        "node_mask": [[True, True, False], [True, True, True]],
        "adj": [[[0, 1, 0], [0, 0, 0], [0, 0, 0]], [[0, 1, 0], [0, 0, 0], [1, 0, 0]]],
    }


@pytest.mark.parametrize("link_count", [1, 3000])
def test_index_fields_are_offset_by_their_target_set(link_count):
    def make_graph(authors, papers):
        last_indices = np.tile([authors - 1, papers - 1], (link_count, 1))
        fields = {
            "rows": Field(last_indices.T, (None, "link"), ("author", "paper")),
            "columns": Field(last_indices, "link", ("author", "paper")),
            "undeclared_index": Field(last_indices[:, 0], "link"),
            "root": Field(0, into="paper"),
        }
        return Graph(fields=fields, sizes={"author": authors, "paper": papers})

    batch = collate([make_graph(2, 5), make_graph(3, 1), make_graph(1, 1)])
    assert batch["rows"][:, ::link_count].tolist() == [[1, 4, 5], [4, 5, 6]]
    assert torch.equal(batch["columns"].T, batch["rows"])
    assert batch["undeclared_index"][::link_count].tolist() == [1, 2, 0]
    assert batch["root"].tolist() == [0, 5, 6]
    assert batch["paper_ptr"].tolist() == [0, 5, 6, 7]


def test_default_layout_is_inferred_from_schema():
    assert collate([make_dense_graph(0, 2), make_dense_graph(1, 3)])["d"].shape == (2, 3, 3, 2)
    assert convert_to_lists(collate([Graph(context={"y": [1, 2]})] * 2)) == {"y": [[1, 2], [1, 2]]}
    edges_and_pairs = Graph(edge_index=[[0], [1]], pairs={"d": np.eye(2)})
    with pytest.raises(GraphRecordError, match="Choose"):
        collate([edges_and_pairs])
    assert collate([edges_and_pairs, edges_and_pairs], "disjoint")["d_ptr"].tolist() == [0, 4, 8]


@pytest.mark.parametrize(
    ("graphs", "layout", "message"),
    [
        ([Graph(edge_index=[[0, 0], [1, 1]], num_nodes=2)], "padded", "repeated edge"),
        ([Graph(edge_index=[[0], [1]], pairs={"adj": np.eye(2)})], "padded", "'adj'.*conflicts"),
        ([Graph(nodes={"node_mask": [True]})], "padded", "'node_mask'.*conflicts"),
        ([Graph(edge_index=[], num_nodes=10**7)], "padded", "GiB, more than"),
        ([make_molecule(0), make_dense_graph(0)], None, "Graph 1 differs"),
        ([], None, "no graphs"),
        (TWO_GRAPHS, "dense", "one of"),
    ],
)
def test_collate_rejects_invalid_input(graphs, layout, message):
    with pytest.raises(GraphRecordError, match=message):
        collate(graphs, layout)


def convert_to_tensors(graph):
    fields = {}
    for spec in graph.schema.fields:
        value = graph[spec.name] if spec.is_string else torch.from_numpy(graph[spec.name])
        over = [None] * spec.set_axis + list(spec.sets)
        fields[spec.name] = Field(value, over, spec.into, spec.unit, spec.vocabulary)
    return Graph(fields=fields, metadata=graph.schema.metadata)


@pytest.mark.parametrize("layout", ["disjoint", "padded"])
@pytest.mark.parametrize("make_graph", [make_molecule, make_dense_graph, make_heterogeneous_graph])
@pytest.mark.parametrize("options", WRITER_OPTIONS.values(), ids=WRITER_OPTIONS)
def test_all_interfaces_yield_equal_batches(tmp_path, options, make_graph, layout):
    graphs = [make_graph(number) for number in range(19)]
    path = write_graphs(tmp_path / "g", graphs, **options)
    loaders = [
        DataLoader(GraphDataset(path, batch_size=8, layout=layout), batch_size=None),
        DataLoader(GraphDataset(path, layout=layout), batch_size=8),
        DataLoader(Reader(path), batch_size=8, collate_fn=lambda items: collate(items, layout)),
        [collate(map(convert_to_tensors, graphs[k : k + 8]), layout) for k in (0, 8, 16)],
    ]
    for loader in loaders:
        for batch, start in zip(loader, (0, 8, 16), strict=True):
            assert isinstance(batch, Batch)
            assert_same_batch(batch, collate(graphs[start : start + 8], layout))


def test_collate_fn_can_modify_graphs(tmp_path):
    def zero_and_collate(graphs):
        graphs[1]["x"][:] = 0
        return collate(graphs)

    (batch,) = DataLoader(
        Reader(write_graphs(tmp_path / "g", TWO_GRAPHS)), batch_size=2, collate_fn=zero_and_collate
    )
    assert batch["x"].tolist() == [1, 2, 0, 0, 0]


def test_batch_serialization_copy_and_device_methods(tmp_path):
    batch = collate(TWO_GRAPHS)
    torch.save(batch, tmp_path / "batch.pt")
    assert_same_batch(torch.load(tmp_path / "batch.pt"), batch)
    for copied in (
        batch.to("cpu"),
        copy.copy(batch),
        pickle.loads(pickle.dumps(batch)),
        Batch(batch),
    ):
        assert_same_batch(copied, batch)
    assert batch.to("meta")["x"].is_meta
    assert type(batch.tensors()) is dict
    assert set(batch) - set(batch.tensors()) == {"id"}
    with pytest.raises(GraphRecordError, match="batch_size=None"):
        default_collate([batch])


@pytest.mark.parametrize("first_statement", ["import torch", "pass"])
def test_default_collate_supports_graphs_in_any_import_order(first_statement):
    script = f"""
{first_statement}
from graphrecord import Graph
from torch.utils.data import DataLoader
graphs = [Graph(edge_index=[[0], [1]], num_nodes=2)] * 2
assert next(iter(DataLoader(graphs, batch_size=2)))["edge_index"].tolist() == [[0, 2], [1, 3]]
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("make_array", [np.array, torch.tensor])
def test_collate_rejects_index_modified_out_of_range(make_array):
    graph = Graph(edge_index=make_array([[0], [1]]), num_nodes=2)
    graph["edge_index"][1] = 3
    with pytest.raises(GraphRecordError, match="index 3 is out of range"):
        collate([graph, graph])


def test_graphs_collate_if_only_some_have_replaced_features():
    graph = read_graphs(Path(__file__).parents[2] / "fixtures/structures/helix.pdb")[0]
    masked = graph.replace(x=graph["x"] * 0, edge_index=graph["edge_index"][::-1].copy())
    assert collate([graph, masked]).unbatch()[1] == masked
