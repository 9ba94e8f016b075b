"""Transforming graphs that were read as one batch equals transforming them individually."""

import copy

import numpy as np
import pytest
import torch
from samples import (
    assert_same_batch,
    collect_labels,
    make_dense_graph,
    make_heterogeneous_graph,
    make_molecule,
    write_graphs,
)
from torch.utils.data import DataLoader

from graphrecord import Field, Graph, GraphDataset, Reader, collate
from graphrecord.loading import transform_pipeline


@pytest.fixture(autouse=True)
def _force_batched_read(monkeypatch):
    monkeypatch.setattr(transform_pipeline, "_LARGE_FIELD_BYTES", 0)


def negate_in_place(graph):
    for _, value in graph.items():
        if isinstance(value, np.ndarray):
            assert value.flags.c_contiguous
            value[...] = value if value.dtype.kind in "iu" else -value
    return graph


def convert_to_tensor(graph):
    return graph.replace(x=torch.from_numpy(graph["x"]))


def increment_odd_graphs(graph):
    return graph.replace(x=graph["x"] + 1) if graph["y"] % 2 else graph


def move_to_atom_set(graph):
    return Graph(fields={"x": Field(graph["x"], over="atom")})


def reshape_in_place(graph):
    graph["x"].shape = (-1, 2, 2)
    return graph


def crop_to_two_nodes(graph):
    return graph.subgraph(np.arange(min(graph.num_nodes, 2)))


@pytest.mark.parametrize("layout", ["disjoint", "padded"])
@pytest.mark.parametrize(
    ("make_graph", "transform"),
    [
        (make_graph, f)
        for make_graph in (make_molecule, make_dense_graph, make_heterogeneous_graph)
        for f in (copy.copy, negate_in_place)
    ]
    + [(make_molecule, reshape_in_place)]
    + [
        (make_molecule, f)
        for f in (convert_to_tensor, increment_odd_graphs, move_to_atom_set, crop_to_two_nodes)
    ],
)
def test_transformed_batch_equals_collated_transformed_graphs(
    tmp_path, make_graph, transform, layout
):
    path = write_graphs(tmp_path / "g", map(make_graph, range(9)))
    (batch,) = GraphDataset(path, batch_size=9, layout=layout, transform=transform)
    assert_same_batch(batch, collate(map(transform, Reader(path)), layout))


@pytest.mark.parametrize("get_view", [lambda g: g["x"][1:], lambda g: torch.from_numpy(g["x"])[1:]])
def test_arrays_retained_by_transform_are_not_overwritten(tmp_path, get_view):
    graphs, retained = [make_molecule(number, 50, 64) for number in range(24)], []

    def retain_arrays(graph):
        retained.append((get_view(graph), graph["edge_index"]))
        return graph

    for batch in GraphDataset(
        write_graphs(tmp_path / "g", graphs), batch_size=6, transform=retain_arrays
    ):
        batch["x"].zero_()
    for (x, edge_index), graph in zip(retained, graphs, strict=True):
        assert np.array_equal(x, graph["x"][1:])
        assert np.array_equal(edge_index, graph["edge_index"])


def test_unmodified_field_is_not_copied(tmp_path):
    addresses = []

    def record_address(graph):
        addresses.append(graph["x"].ctypes.data)
        return graph

    path = write_graphs(tmp_path / "g", map(make_molecule, range(9)))
    (batch,) = GraphDataset(path, batch_size=9, transform=record_address)
    assert batch["x"].data_ptr() == addresses[0]


def test_transformed_batches_from_workers_are_not_overwritten(tmp_path):
    graphs = [make_molecule(number, 50, 64) for number in range(60)]
    dataset = GraphDataset(write_graphs(tmp_path / "g", graphs), batch_size=6, transform=copy.copy)
    for number, batch in enumerate(list(DataLoader(dataset, batch_size=None, num_workers=2))):
        assert_same_batch(batch, collate(graphs[6 * number : 6 * number + 6]))


def test_corrupt_graph_is_skipped_before_transforms(tmp_path):
    path, seen = write_graphs(tmp_path / "g", map(make_molecule, range(9))), []
    data = bytearray(path.read_bytes())
    data[-40] ^= 1
    path.write_bytes(data)

    def record_number(graph):
        seen.append(int(graph["y"]))
        return graph

    dataset = GraphDataset(path, batch_size=9, transform=record_number, on_error="skip")
    assert collect_labels(dataset) == seen == [*range(8)]
