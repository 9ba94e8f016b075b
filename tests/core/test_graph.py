import pickle
from collections.abc import Mapping

import numpy as np
import pytest
import scipy.sparse
import torch
from samples import make_heterogeneous_graph, make_molecule

from graphrecord import Field, Graph, GraphRecordError

X = np.zeros((3, 2), np.float32)


def test_constructor_keywords_set_field_dims():
    graph = Graph(
        nodes={"x": X},
        edge_index=[[0, 1, 2], [1, 2, 0]],
        edges={"w": [1, 2, 3]},
        pairs={"d": np.zeros((3, 3, 5))},
        context={"y": [1.0, 2.0, 3.0]},
    )
    dims = {name: graph.schema[name].dims for name in graph}
    assert dims == {
        "x": ("node", 2),
        "edge_index": (2, "edge"),
        "w": ("edge",),
        "d": ("node", "node", 5),
        "y": (3,),
    }
    assert (graph.num_nodes, graph.num_edges) == (3, 3)
    assert graph["x"] is X
    assert not isinstance(graph, Mapping)


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (1.5, "float32"),
        ([[1, 2.5]], "float32"),
        (7, "int64"),
        ([2**63 + 1, 5], "uint64"),
        (True, "bool"),
        (1j, "complex64"),
        (np.float64(1.5), "float64"),
        ([np.zeros(2)], "float64"),
        (np.arange(3, dtype=">i2"), "int16"),
        (torch.ones(2, dtype=torch.bfloat16), "bfloat16"),
        ("text", "str"),
        (np.array(["a", "bc"]), "str"),
        (b"\0", "bytes"),
    ],
)
def test_dtype_is_inferred_from_value(value, dtype):
    assert Graph(context={"v": value}).schema["v"].dtype == dtype


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"nodes": {"x": np.array([None, 1])}}, "'x'.*dtype object"),
        ({"nodes": {"x": [[1], [1, 2]]}}, "'x'.*rows differ"),
        ({"nodes": {"x": X, "z": [1, 2]}}, "'z' has 2 rows for set 'node'.*'x' gives it 3"),
        ({"nodes": {"x": X}, "num_nodes": 4}, "'x' has 3 rows.*num_nodes gives it 4"),
        ({"nodes": {"x": 1}}, "'x'.*too few axes"),
        ({"nodes": {"x": X}, "edge_index": [[0], [3]]}, "'edge_index': index 3 is out of range"),
        ({"nodes": {"x": X}, "edge_index": [[-1], [0]]}, "index -1 is out of range"),
        ({"num_nodes": 300, "edge_index": np.array([[-1], [0]], "i1")}, "index -1 is out"),
        ({"num_nodes": 2**33, "edge_index": np.array([[-1], [0]], "i4")}, "index -1 is out"),
        ({"nodes": {"x": X}, "edge_index": torch.tensor([[0], [3]])}, "index 3 is out of range"),
        ({"nodes": {"x": X}, "edge_index": [[0.0], [1.0]]}, "must hold integers"),
        ({"nodes": {"x": X}, "edge_index": [[0, 1]] * 3}, r"must be \[2, E\]"),
        ({"edge_index": [[0], [1]]}, "pass num_nodes="),
        ({"nodes": {"x": X}, "edges": {"w": [1]}}, "needs edge_index"),
        ({"pairs": {"adj": np.zeros((2, 3))}}, "'adj' has 3 rows"),
        ({"nodes": {"x": X}, "context": {"x": 1}}, "'x': the name is repeated"),
        ({"nodes": {"batch": X}}, "'batch': the name is reserved"),
        ({"context": {"edge_index": 1}}, "reserved"),
        ({"context": {"": 1}}, "non-empty string"),
        ({"context": {"v": ["a", 1]}}, "only str or only bytes"),
        ({"context": {"v": 1e300}}, "too large for float32"),
        ({"context": {"v": np.datetime64("2020")}}, "not a numeric type"),
        ({"context": {"v": np.ma.array([1, 2], mask=[0, 1])}}, "masked"),
        ({"pairs": {"adj": scipy.sparse.eye_array(3)}}, "'adj'.*as edge_index="),
        ({"edge_index": scipy.sparse.eye_array(3, 4)}, "sparse edge_index has 4 rows"),
        ({"fields": {"v": X}}, "takes Field"),
        ({"nodes": {"v": Field(X, over="atom")}}, "contradicts"),
        ({"context": {"v": [2**63, -1]}}, "neither int64 nor uint64"),
        ({"context": {"v": [torch.ones(1)]}}, "torch.stack"),
        ({"context": {"v": Field(0, vocabulary={"a": 1, "b": 0})}}, "vocabulary must be a list"),
        ({"nodes": {"x": X}, "edge_index": [[0, 1], [1]]}, "rows differ"),
        ({"nodes": X}, "takes a dict"),
        ({"num_nodes": -1}, "at least 0"),
        ({"metadata": {"k": 30}}, "takes strings"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, message):
    with pytest.raises(GraphRecordError, match=message):
        Graph(**arguments)


@pytest.mark.parametrize("matrix_class", [scipy.sparse.csr_matrix, scipy.sparse.coo_array])
def test_sparse_adjacency_becomes_weighted_edges(matrix_class):
    graph = Graph(edge_index=matrix_class(([2.0, 3.0], ([0, 5], [7, 1])), shape=(10**6, 10**6)))
    assert graph.num_nodes == 10**6
    assert graph["edge_index"].tolist() == [[0, 5], [7, 1]]
    assert graph["edge_weight"].tolist() == [2, 3]


def test_stored_zeros_are_not_edges():
    blocks = scipy.sparse.bsr_array(np.array([[0, 1], [1, 0]]), blocksize=(2, 2))
    assert Graph(edge_index=blocks)["edge_index"].tolist() == [[0, 1], [1, 0]]


def test_graph_without_nodes_or_edges():
    graph = Graph(nodes={"x": X[:0]}, edge_index=[])
    assert (graph.num_nodes, graph.num_edges, graph["edge_index"].shape) == (0, 0, (2, 0))


def test_heterogeneous_graphs_count_all_node_and_edge_sets():
    graph = make_heterogeneous_graph(3)
    assert graph.num_nodes == graph.sizes["author"] + graph.sizes["paper"]
    assert graph.num_edges == graph.sizes["writing"]


def test_equality_is_bitwise_and_survives_pickling():
    assert pickle.loads(pickle.dumps(make_heterogeneous_graph(1))) == make_heterogeneous_graph(1)
    assert make_molecule(1) != make_molecule(2)
    assert Graph(context={"v": np.nan}) == Graph(context={"v": np.nan})
    assert Graph(context={"v": 0.0}) != Graph(context={"v": -0.0})


def test_replace_with_different_width_drops_unit_and_vocabulary():
    x = Field(np.ones((2, 3), np.float32), unit="m, s, kg", vocabulary=["a", "b", "c"])
    graph = Graph(nodes={"x": x, "code": Field([0, 1], vocabulary=["no", "yes"])})
    narrower = graph.replace(x=graph["x"][:, 1:]).schema["x"]
    assert (narrower.dims, narrower.unit, narrower.vocabulary) == (("node", 2), "", ())
    same_width = graph.replace(x=graph["x"].astype(np.float64), code=graph["code"][:, None]).schema
    assert (same_width["x"].unit, same_width["x"].vocabulary) == ("m, s, kg", ("a", "b", "c"))
    assert same_width["code"].vocabulary == ("no", "yes")


def test_replace_adds_edges_to_edgeless_graph():
    nodes, edges = {"x": np.ones((3, 1), np.float32)}, [[0, 1], [1, 2]]
    assert Graph(nodes).replace(edge_index=edges) == Graph(nodes, edges)
    with pytest.raises(GraphRecordError, match="index 3 is out of range"):
        Graph(nodes).replace(edge_index=[[0], [3]])


def test_repr_has_one_line_per_field():
    graph = Graph({"x": np.ones((3, 2), np.float32)}, context={"y": 2, "id": "a\nb"})
    assert repr(graph).splitlines() == [
        "Graph(3 in node)",
        "  x: float32[node, 2]",
        "  y: int64[] = 2",
        "  id: str[] = 'a\\nb'",
    ]
