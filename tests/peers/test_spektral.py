"""The Spektral adapter through Spektral's loaders, and the documented tf.data pipeline."""

import re
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
import spektral.data
from samples import write_graphs

from graphrecord import Graph, GraphRecordError, Reader, collate

NODE_COUNT = 177_958


class ListDataset(spektral.data.Dataset):
    def read(self):
        return self.source_graphs


def make_loader(graphs, **options):
    dataset = ListDataset(source_graphs=[graph.to_spektral() for graph in graphs])
    return spektral.data.DisjointLoader(dataset, batch_size=len(graphs), shuffle=False, **options)


def test_loader_yields_node_targets_of_large_graphs(tmp_path):
    rng = np.random.default_rng(0)
    edge_index = rng.integers(0, NODE_COUNT, (2, 3 * NODE_COUNT))
    a = scipy.sparse.csr_matrix(
        (np.ones(3 * NODE_COUNT, np.float32), edge_index), (NODE_COUNT, NODE_COUNT)
    )
    x, y = rng.random((NODE_COUNT, 4), np.float32), rng.integers(0, 2, NODE_COUNT)
    original = spektral.data.Graph(x, a, y=y)
    with pytest.raises(GraphRecordError, match="'y' could run over 'graph' or 'node'"):
        Graph.from_spektral(original)
    tracemalloc.start()
    path = write_graphs(tmp_path / "g", [Graph.from_spektral(original, over={"y": "node"})] * 2)
    batches = make_loader(Reader(path), node_level=True, epochs=1)
    (((features, adjacency, _), labels),) = batches.load()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 400e6
    assert features.shape == (2 * NODE_COUNT, 4)
    np.testing.assert_array_equal(labels, np.tile(y, 2)[:, None], strict=True)
    np.testing.assert_array_equal(adjacency.indices[a.nnz :].numpy().T - NODE_COUNT, a.nonzero())


def test_edge_features_stay_aligned_with_edges():
    edge_index = np.array([[2, 0, 1, 0], [0, 2, 0, 1]])
    edges = {
        "edge_attr": 10 * edge_index[0] + edge_index[1],
        "edge_weight": np.float32(1 + edge_index[0]),
    }
    graph = Graph({"x": np.ones(3)}, edge_index, edges, context={"y": 0.5})
    (x, a, e, _), y = next(make_loader([graph, graph]))
    source, target = a.indices.numpy().T % 3
    np.testing.assert_array_equal(e[:, 0], 10 * source + target)
    np.testing.assert_array_equal(a.values, 1 + source)
    assert (x.shape, y.shape) == ((6, 1), (2, 1))


@pytest.mark.parametrize(
    "matrix_type", [np.array, scipy.sparse.csc_matrix, scipy.sparse.coo_matrix]
)
@pytest.mark.parametrize("e_shape", [(3, 2), (3, 3, 2)])
@pytest.mark.parametrize("y_shape", [(5,), (3, 2)])
def test_spektral_graphs_round_trip(matrix_type, e_shape, y_shape):
    rng = np.random.default_rng(0)
    a = np.array([[0, 2, 3], [0, 0, 0], [4, 0, 0]], np.float32)
    original = spektral.data.Graph(
        rng.random((3, 4)), matrix_type(a), *map(rng.random, (e_shape, y_shape))
    )
    graph = Graph.from_spektral(original)
    assert graph.schema["y"].sets == ("node",) * (len(y_shape) - 1)
    restored = graph.to_spektral()
    np.testing.assert_array_equal(scipy.sparse.csr_matrix(restored.a).toarray(), a)
    for key in "xey":
        np.testing.assert_array_equal(restored[key], original[key], strict=True)


def test_selected_fields_are_concatenated():
    graph = Graph({"pos": np.ones((2, 2, 2), np.float32), "kind": [3, 4]}, [[0], [1]])
    x = graph.to_spektral(x=["pos", "kind"]).x
    np.testing.assert_array_equal(x, np.float32([[1, 1, 1, 1, 3], [1, 1, 1, 1, 4]]), strict=True)


@pytest.mark.parametrize(
    ("edge_index", "edges", "options", "message"),
    [
        ([[0, 0], [1, 1]], {}, {}, "repeated edge"),
        ([[0, 1], [1, 0]], {"edge_weight": [0.0, 1.0], "edge_attr": [1, 2]}, {}, "weight 0"),
        ([[0], [1]], {"w": [1.0]}, {"y": "w"}, "'w'.*y= takes"),
        ([[0], [1]], {}, {"x": "pos"}, "x= names.*pos"),
    ],
)
def test_graphs_that_spektral_cannot_represent_are_rejected(edge_index, edges, options, message):
    with pytest.raises(GraphRecordError, match=message):
        Graph(edge_index=edge_index, edges=edges, num_nodes=2).to_spektral(**options)


def test_object_dtype_adjacency_is_rejected():
    with pytest.raises(GraphRecordError, match=r"'a'.*dtype object"):
        Graph.from_spektral(spektral.data.Graph(a=np.eye(2).astype(object)))


def test_documented_tf_data_pipeline_matches_collate(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "libraries.md").read_text()
    snippets = re.findall(r"```python\n(.*?)```", page, re.S)
    monkeypatch.chdir(tmp_path)
    namespace = {}
    exec(snippets[0] + snippets[-1], namespace)
    assert np.isfinite(namespace["history"].history["loss"]).all()
    graphs = list(Reader("rings.tfrecord"))
    for start, (inputs, y) in zip((0, 4, 8), namespace["batches"], strict=True):
        expected = collate(graphs[start : start + 4])
        np.testing.assert_array_equal([inputs["source"], inputs["target"]], expected["edge_index"])
        np.testing.assert_array_equal(inputs["x"], expected["x"])
        np.testing.assert_array_equal(y, expected["y"])
