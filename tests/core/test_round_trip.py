import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from samples import (
    WRITER_OPTIONS,
    assert_same_batch,
    get_index_path,
    make_dense_graph,
    make_heterogeneous_graph,
    make_molecule,
    read_frames,
    write_graphs,
)

from graphrecord import Field, Graph, GraphDataset, Reader, collate
from graphrecord.model.arrays import NUMBER_TYPES, get_numpy_dtype
from graphrecord.model.columns import unpack_graphs

parametrize_writer_options = pytest.mark.parametrize(
    "options", WRITER_OPTIONS.values(), ids=WRITER_OPTIONS
)


@pytest.mark.parametrize("indexed", [True, False])
@pytest.mark.parametrize("make_graph", [make_molecule, make_dense_graph, make_heterogeneous_graph])
@parametrize_writer_options
def test_graphs_round_trip(tmp_path, options, make_graph, indexed):
    graphs = [make_graph(number) for number in range(20)]
    path = write_graphs(tmp_path / "g.tfrecord", graphs, **options)
    if not indexed:
        get_index_path(path).unlink()
    reader = Reader(path)
    assert list(reader) == graphs
    assert reader.schema == graphs[0].schema
    assert len(list(tmp_path.iterdir())) == 1 + indexed


@pytest.mark.parametrize("name", NUMBER_TYPES)
def test_all_torch_dtypes_round_trip_bitwise(tmp_path, name):
    bits = torch.randint(0, 2 if name == "bool" else 256, (3, 32), dtype=torch.uint8)
    tensor = bits.view(getattr(torch, name))
    path = write_graphs(tmp_path / "g", [Graph(nodes={"x": tensor})] * 8)
    assert Reader(path)[0]["x"].tobytes() == bits.numpy().tobytes()
    for batch in next(iter(GraphDataset(path, batch_size=8))), collate(Reader(path)):
        assert batch["x"].dtype == tensor.dtype
        assert torch.equal(batch["x"].view(torch.uint8), bits.repeat(8, 1))


@st.composite
def graph_lists(draw):
    sets = st.sampled_from([(), ("node",), ("atom",), ("node", "node"), ("node", "atom")])
    shapes = st.lists(st.sampled_from([0, 1, 2, 3, 40]), max_size=2)
    specs = draw(st.lists(st.tuples(sets, shapes, st.sampled_from(NUMBER_TYPES)), max_size=4))
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    graphs = []
    for _ in range(draw(st.sampled_from([1, 2, 9]))):
        sizes = {"node": draw(st.integers(0, 5)), "atom": draw(st.integers(0, 5))}
        fields = {"text": Field(draw(st.text(max_size=5)))}
        for number, (over, shape, name) in enumerate(specs):
            values = np.empty([sizes[s] for s in over] + shape, get_numpy_dtype(name))
            raw = values.reshape(-1).view("u1")
            raw[:] = rng.integers(0, 2 if name == "bool" else 256, len(raw))
            fields[f"f{number}"] = Field(values, over)
        graphs.append(Graph(fields=fields, sizes=sizes))
    return graphs


@given(
    graph_lists(),
    st.sampled_from([None, "zstd"]),
    st.sampled_from([700, 5000, 1 << 20]),
    st.sampled_from(["disjoint", "padded"]),
)
def test_arbitrary_dtypes_and_shapes_round_trip(graphs, compression, chunk_bytes, layout):
    with tempfile.TemporaryDirectory() as directory:
        path = write_graphs(
            Path(directory, "g"), graphs, compression=compression, chunk_bytes=chunk_bytes
        )
        assert max(map(len, read_frames(path))) <= chunk_bytes
        assert list(Reader(path)) == graphs
        (stored,) = GraphDataset(path, batch_size=9, layout=layout)
        assert unpack_graphs(Reader(path)._catalog.read_columns(np.arange(len(graphs)))) == graphs
    expected = collate(graphs, layout)
    assert list(stored) == list(expected)
    assert stored["text"] == [graph["text"] for graph in graphs]
    for name, tensor in expected.tensors().items():
        assert (stored[name].shape, stored[name].dtype) == (tensor.shape, tensor.dtype)
        if tensor.numel():
            assert torch.equal(*(t.flatten().view(torch.uint8) for t in (stored[name], tensor)))


@pytest.mark.parametrize(
    "options", [{}, {"chunk_bytes": 1 << 20}, {"compression": "zstd", "chunk_bytes": 1 << 20}]
)
def test_large_and_small_graphs_in_one_batch(tmp_path, options):
    graphs = [make_molecule(k, nodes, 64) for k, nodes in enumerate([9000, 0, 3, 20000, 1, 500, 7])]
    path = write_graphs(tmp_path / "g", graphs, **options)
    assert list(Reader(path)) == graphs
    assert_same_batch(next(iter(GraphDataset(path, batch_size=7))), collate(graphs))


@pytest.mark.parametrize("rows", [3, 200_000])
@parametrize_writer_options
def test_strided_and_big_endian_arrays(tmp_path, options, rows):
    base = np.arange(rows * 6, dtype="<f4").reshape(6, rows)
    nodes = {
        "transposed": base.T,
        "swapped": base.T.astype(">f4"),
        "reversed": base[0, ::-1],
        "repeated": np.broadcast_to(np.int8(7), (rows, 2)),
        "tensor": torch.from_numpy(base).T.requires_grad_(),
    }
    options = {**options, "chunk_bytes": 1 << 18} if "chunk_bytes" in options else options
    graph = Reader(write_graphs(tmp_path / "g", [Graph(nodes=nodes)], **options))[0]
    for name in "transposed", "swapped", "tensor":
        np.testing.assert_array_equal(graph[name], base.T)
    np.testing.assert_array_equal(graph["reversed"], base[0, ::-1])
    assert (graph["repeated"] == 7).all()


@parametrize_writer_options
def test_arrays_are_writable_aligned_and_unshared(tmp_path, options):
    reader = Reader(write_graphs(tmp_path / "g", [make_molecule(5)], **options))
    graph = reader[0]
    assert graph["x"].flags.aligned
    graph["x"][:] = 0
    assert reader[0] == make_molecule(5)


def test_writer_output_is_deterministic(tmp_path):
    first, second = (
        write_graphs(tmp_path / name, map(make_heterogeneous_graph, range(9))) for name in "ab"
    )
    assert first.read_bytes() == second.read_bytes()
    assert get_index_path(first).read_bytes() == get_index_path(second).read_bytes()
