"""Conversion of NumPy files to graphs."""

import numpy as np
import pytest
from scipy import sparse

from graphrecord import GraphRecordError
from graphrecord.convert.sources import arrays


def make_stacked_arrays():
    rng = np.random.default_rng(0)
    return {
        "feat": rng.random((5, 4, 3), np.float32),
        "adj": rng.integers(0, 3, (5, 4, 4)),
        "bond": rng.random((5, 4, 4, 2)),
        "n": np.array([4, 1, 3, 0, 2]),
        "name": np.array(list("abcde")),
    }


ROLES = {"node_array": "x=feat", "adjacency": "adj", "edge_array": "bond", "node_count": "n"}


@pytest.mark.parametrize("input_format", ["npz", "directory", "mask"])
def test_stacked_padded_arrays_are_split_into_graphs(tmp_path, convert, monkeypatch, input_format):
    monkeypatch.setattr(arrays, "_ITEM_BYTES", 1200)
    input_arrays = make_stacked_arrays()
    path = tmp_path / ("set" if input_format == "directory" else "set.npz")
    if input_format == "directory":
        path.mkdir()
        for name, array in input_arrays.items():
            np.save(path / name, array)
    else:
        mask = np.arange(4) < input_arrays["n"][:, None]
        np.savez_compressed(path, **input_arrays | ({"n": mask} if input_format == "mask" else {}))
    graphs = convert(path, stacked=True, graph_array="id=name", **ROLES)
    assert [graph["id"] for graph in graphs] == list("abcde")
    for k, (graph, n) in enumerate(zip(graphs, input_arrays["n"], strict=True)):
        dense = np.zeros((n, n), int)
        dense[*graph["edge_index"]] = graph["edge_weight"]
        assert np.array_equal(dense, input_arrays["adj"][k, :n, :n])
        assert np.array_equal(graph["x"], input_arrays["feat"][k, :n])
        assert np.array_equal(graph["bond"], input_arrays["bond"][k][*graph["edge_index"]])


def test_each_file_converts_to_one_graph(tmp_path, convert):
    for directory in "lists", "matrices":
        (tmp_path / directory).mkdir()
    for n in 2, 3:
        np.savez(tmp_path / "lists" / f"g{n}", x=np.ones(n), e=[[0, 0], [1, n - 1]], y=n)
        np.save(tmp_path / "matrices" / f"g{n}", np.eye(n))
    first, second = convert(tmp_path / "lists", node_array="x", edge_list="e", graph_array="y")
    assert (first["id"], first["edge_index"].tolist(), second["y"]) == ("g2", [[0, 1], [0, 1]], 3)
    first, _ = convert(tmp_path / "lists", node_array="x", edge_index="e", ignore_array="y")
    assert first["edge_index"].tolist() == [[0, 0], [1, 1]]
    graphs = convert(tmp_path / "matrices", pair_array="d=array")
    assert [graph["d"].shape for graph in graphs] == [(2, 2), (3, 3)]


@pytest.mark.parametrize("matrix_class", [sparse.csr_array, sparse.csc_array, sparse.csr_matrix])
def test_sparse_matrix_is_not_densified(tmp_path, convert, matrix_class):
    sparse.save_npz(
        tmp_path / "a.npz", matrix_class(([2.5], ([7], [199_999])), shape=(200_000, 200_000))
    )
    (graph,) = convert(tmp_path / "a.npz", adjacency="array")
    assert (graph.num_nodes, graph["edge_index"].tolist()) == (200_000, [[7], [199_999]])


def test_object_arrays_require_unpickle_arrays(tmp_path, convert):
    ragged = np.array([np.ones((2, 3)), np.ones((4, 3))], object)
    np.savez(tmp_path / "f.npz", x=ragged, y=[0, 1])
    np.save(tmp_path / "f.npy", ragged)
    for path, roles in (
        ("f.npz", {"graph_array": "y", "node_array": "x"}),
        ("f.npy", {"node_array": "array"}),
    ):
        with pytest.raises(GraphRecordError, match=r"pickled objects.*--unpickle-arrays"):
            convert(tmp_path / path, stacked=True, **roles)
        graphs = convert(tmp_path / path, stacked=True, unpickle_arrays=True, **roles)
        assert [graph.num_nodes for graph in graphs] == [2, 4]
    assert len(convert(tmp_path / "f.npz", stacked=True, graph_array="y", ignore_array="x")) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, r"specify the role of the arrays \['feat', 'adj'"),
        (ROLES | {"stacked": True}, r"specify the role of the arrays \['name'\]"),
        (ROLES | {"graph_array": ["name", "z"]}, "no array 'z'"),
        (ROLES | {"graph_array": "name", "node_count": None, "ignore_array": "n"}, "--stacked"),
    ],
)
def test_invalid_array_roles_are_rejected(tmp_path, convert, options, message):
    np.savez(tmp_path / "f.npz", **make_stacked_arrays())
    with pytest.raises(GraphRecordError, match=rf"f\.npz.*{message}"):
        convert(tmp_path / "f.npz", **options)


def test_truncated_npz_is_rejected(tmp_path, convert):
    np.savez(tmp_path / "f.npz", **make_stacked_arrays())
    (tmp_path / "f.npz").write_bytes((tmp_path / "f.npz").read_bytes()[:900])
    with pytest.raises(GraphRecordError, match="cannot be read as NumPy data"):
        convert(tmp_path / "f.npz")


@pytest.mark.parametrize(("frame_count", "atom_count"), [(5, 3), (4, 4), (1, 2)])
def test_shared_arrays_are_copied_to_every_frame(tmp_path, convert, frame_count, atom_count):
    rng = np.random.default_rng(0)
    shared = {"z": np.arange(atom_count), "mass": rng.random((atom_count, 7)), "order": np.ones(6)}
    shared["edge_index"] = rng.integers(atom_count, size=(2, 6))
    per_frame = {
        "R": rng.random((frame_count, atom_count, 3)),
        "q": rng.random((frame_count, atom_count)),
    }
    np.savez(tmp_path / "md", **shared, **per_frame, E=np.arange(frame_count), theory="PBE")
    roles = {"node_array": ["z", "mass", "R", "q"], "graph_array": ["E", "theory"]}
    graphs = convert(
        tmp_path / "md.npz", stacked=True, edge_index="edge_index", edge_array="order", **roles
    )
    assert [(graph["E"], graph["theory"]) for graph in graphs] == [
        (n, "PBE") for n in range(frame_count)
    ]
    for number, graph in enumerate(graphs):
        assert all(np.array_equal(graph[name], array) for name, array in shared.items())
        assert all(np.array_equal(graph[name], array[number]) for name, array in per_frame.items())


@pytest.mark.parametrize("counts", [[3, 5, 0, 4], [1, 1, 1], [2, 0, 1]])
@pytest.mark.parametrize("input_format", ["npz", "directory"])
def test_concatenated_node_arrays_are_split_by_node_count(
    tmp_path, convert, monkeypatch, input_format, counts
):
    monkeypatch.setattr(arrays, "_ITEM_BYTES", 300)
    total = sum(counts)
    input_arrays = {"N": np.uint8(counts), "Z": np.arange(total), "U0": np.arange(len(counts)) / 2}
    input_arrays["R"] = np.random.default_rng(0).random((total, 3))
    path = tmp_path / ("qm" if input_format == "directory" else "qm.npz")
    if input_format == "directory":
        path.mkdir()
        for name, array in input_arrays.items():
            np.save(path / name, array)
    else:
        np.savez(path, **input_arrays)
    graphs = convert(path, stacked=True, node_array=["R", "Z"], node_count="N", graph_array="U0")
    assert [graph.num_nodes for graph in graphs] == counts
    assert [graph["U0"] for graph in graphs] == input_arrays["U0"].tolist()
    for name in "R", "Z":
        assert np.array_equal(np.concatenate([graph[name] for graph in graphs]), input_arrays[name])


@pytest.mark.parametrize(
    ("shapes", "counts"),
    [
        ({"R": (4, 3, 3)}, None),  # a frame is missing
        ({"R": (5, 3, 3), "z": (4,)}, None),
        ({"R": (5, 3, 3), "z": (4, 3, 3)}, None),
        ({"R": (11, 3), "z": (11,)}, [2, 2, 2, 3, 3]),
        ({"R": (12, 3), "z": (11,)}, [2, 2, 2, 3, 3]),
    ],
)
def test_inconsistent_array_shapes_are_rejected(tmp_path, convert, shapes, counts):
    input_arrays = {name: np.ones(shape) for name, shape in shapes.items()}
    np.savez(tmp_path / "f", **input_arrays, E=np.ones(5), **({"N": counts} if counts else {}))
    roles = {"node_array": list(shapes), "graph_array": "E", "node_count": counts and "N"}
    with pytest.raises(GraphRecordError, match=r"one row per graph, but the shapes are"):
        convert(tmp_path / "f.npz", stacked=True, **roles)
