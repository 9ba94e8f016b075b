"""PyTorch Geometric as the oracle for both layouts and every batching method."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import WRITER_OPTIONS, write_graphs
from torch.utils.data import DataLoader
from torch_geometric.data import Batch, Data
from torch_geometric.utils import to_dense_adj, to_dense_batch

from graphrecord import Field, Graph, GraphDataset, collate

BATCHING_METHODS = ["collate arrays", "collate tensors", "loader batches", "dataset batches"]
parametrize_method = pytest.mark.parametrize("method", BATCHING_METHODS)
storage_options = st.sampled_from(list(WRITER_OPTIONS.values()))
batch_sizes = st.integers(1, 9)


@st.composite
def graph_samples(draw, repeated_edges):
    """Generate the arrays of several graphs, some with no nodes or no edges."""
    rng = np.random.default_rng(draw(st.integers(0, 999)))
    index_type = draw(st.sampled_from(["u1", "i2", "i4", "i8"]))
    item_shape = tuple(draw(st.lists(st.integers(1, 3), max_size=2)))
    sample_list = []
    for nodes in draw(st.lists(st.sampled_from([0, 1, 2, 5, 9, 130]), min_size=1, max_size=9)):
        edges = draw(st.integers(0, min(nodes * nodes, 12)))
        pairs = rng.choice(nodes * nodes, edges, replace=repeated_edges)
        sample_list.append(
            {
                "x": rng.standard_normal((nodes, *item_shape), np.float32),
                "residue_index": rng.integers(0, 99, nodes),
                "partner": rng.integers(0, max(nodes, 1), nodes).astype(index_type),
                "edge_index": np.stack(np.divmod(pairs, max(nodes, 1))).astype(index_type),
                "edge_attr": rng.standard_normal((edges, *item_shape)),
                "y": rng.standard_normal(item_shape),
            }
        )
    return sample_list


def to_graph(sample, number, convert):
    arrays = {name: convert(array) for name, array in sample.items()}
    nodes = {name: arrays[name] for name in ("x", "residue_index")}
    return Graph(
        nodes={**nodes, "partner": Field(arrays["partner"], into="node")},
        edge_index=arrays["edge_index"],
        edges={"edge_attr": arrays["edge_attr"]},
        context={"y": arrays["y"], "id": f"g{number}"},
    )


def to_pyg_data(sample, number):
    """PyG offsets a key if its name contains "index", so two fields change names."""
    tensors = {name: torch.from_numpy(array) for name, array in sample.items()}
    return Data(
        x=tensors["x"],
        residue=tensors["residue_index"],
        partner_index=tensors["partner"].long(),
        edge_index=tensors["edge_index"].long(),
        edge_attr=tensors["edge_attr"],
        y=tensors["y"][None],
        id=f"g{number}",
    )


def make_batches(method, graphs, batch_size, layout, options):
    if method.startswith("collate"):
        return [
            collate(graphs[start : start + batch_size], layout)
            for start in range(0, len(graphs), batch_size)
        ]
    with tempfile.TemporaryDirectory() as directory:
        path = write_graphs(Path(directory, "g"), graphs, **options)
        if method == "loader batches":
            return list(DataLoader(GraphDataset(path, layout=layout), batch_size=batch_size))
        return list(
            DataLoader(GraphDataset(path, layout=layout, batch_size=batch_size), batch_size=None)
        )


def assert_matches(get_expected, method, sample_list, batch_size, layout, options):
    convert = torch.from_numpy if method == "collate tensors" else np.asarray
    graphs = [to_graph(sample, number, convert) for number, sample in enumerate(sample_list)]
    data = [to_pyg_data(sample, number) for number, sample in enumerate(sample_list)]
    pyg_batches = [
        Batch.from_data_list(data[start : start + batch_size])
        for start in range(0, len(data), batch_size)
    ]
    for actual, pyg in zip(
        make_batches(method, graphs, batch_size, layout, options), pyg_batches, strict=True
    ):
        assert (actual.num_graphs, actual["id"]) == (pyg.num_graphs, pyg.id)
        torch.testing.assert_close(actual.tensors(), get_expected(pyg), rtol=0, atol=0)


def get_disjoint_tensors(pyg):
    unchanged = {name: pyg[name] for name in ("x", "edge_index", "edge_attr", "y", "batch", "ptr")}
    edge_ptr = pyg._slice_dict["edge_index"]
    return {
        **unchanged,
        "residue_index": pyg.residue,
        "partner": pyg.partner_index,
        "edge_ptr": edge_ptr,
    }


def get_padded_tensors(pyg):
    shape = {"batch_size": pyg.num_graphs, "max_num_nodes": int(pyg.ptr.diff().max())}
    x, mask = to_dense_batch(pyg.x, pyg.batch, **shape)
    local_partner = pyg.partner_index - pyg.ptr[pyg.batch]
    return {
        "x": x,
        "node_mask": mask,
        "residue_index": to_dense_batch(pyg.residue, pyg.batch, **shape)[0],
        "partner": to_dense_batch(local_partner, pyg.batch, **shape)[0],
        "adj": to_dense_adj(pyg.edge_index, pyg.batch, **shape),
        "edge_attr": to_dense_adj(pyg.edge_index, pyg.batch, pyg.edge_attr, **shape),
        "y": pyg.y,
    }


@parametrize_method
@settings(max_examples=25)
@given(graph_samples(repeated_edges=True), batch_sizes, storage_options)
def test_disjoint_equals_from_data_list(method, sample_list, batch_size, options):
    assert_matches(get_disjoint_tensors, method, sample_list, batch_size, "disjoint", options)


@parametrize_method
@settings(max_examples=25)
@given(graph_samples(repeated_edges=False), batch_sizes, storage_options)
def test_padded_equals_to_dense(method, sample_list, batch_size, options):
    assert_matches(get_padded_tensors, method, sample_list, batch_size, "padded", options)
