import copy
import io
import pickle

import numpy as np
import pytest
import torch
from samples import make_dense_graph, make_heterogeneous_graph, make_molecule

from graphrecord import Batch, Field, Graph, GraphRecordError, collate


def make_graph_with_sorted_edges(number):
    graph = make_molecule(number)
    return graph.subgraph(np.lexsort(graph["edge_index"][::-1]), over="edge")


@pytest.mark.parametrize("layout", ["disjoint", "padded"])
@pytest.mark.parametrize(
    "make_graph", [make_graph_with_sorted_edges, make_dense_graph, make_heterogeneous_graph]
)
def test_unbatch_inverts_collate(make_graph, layout):
    graphs = list(map(make_graph, range(6)))
    batch = collate(graphs, layout)
    assert batch.unbatch() == graphs
    for batch_copy in batch.to("cpu"), copy.copy(batch), pickle.loads(pickle.dumps(batch)):
        assert batch_copy.unbatch() == graphs


@pytest.mark.parametrize("layout", ["disjoint", "padded"])
def test_unbatch_splits_model_output_per_graph(layout):
    graphs = list(map(make_molecule, range(4)))
    batch = collate(graphs, layout)
    hidden = Field(2 * batch["x"].requires_grad_(), over="node", unit="m")
    for graph, actual in zip(
        graphs, batch.unbatch(h=hidden, score=Field(-batch["y"])), strict=True
    ):
        np.testing.assert_array_equal(actual["h"].detach(), 2 * graph["x"])
        assert (actual["score"], actual.schema["h"].unit) == (-int(graph["y"]), "m")


def test_saved_batch_loads_with_weights_only():
    file = io.BytesIO()
    torch.save(collate([make_molecule(1)]), file)
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=True).unbatch() == [
        make_molecule(1)
    ]


def test_unbatch_rejects_invalid_fields_and_missing_schema():
    batch = collate(map(make_molecule, range(4)))
    with pytest.raises(GraphRecordError, match="'h' has 4 rows"):
        batch.unbatch(h=Field(batch["y"], over="node"))
    with pytest.raises(GraphRecordError, match=r"'h' has \d+ rows, and the batch has 4"):
        batch.unbatch(h=Field(batch["x"]))
    with pytest.raises(GraphRecordError, match="h=Field"):
        batch.unbatch(h=batch["x"])
    with pytest.raises(GraphRecordError, match=r"unbatch\(dataset.schema\)"):
        Batch(batch).unbatch()
    assert Batch(batch).unbatch(make_molecule(0).schema) == batch.unbatch()


def test_padded_unbatch_rejects_added_edge_field_and_its_advice_works():
    edge_index = np.array([[1, 2, 0, 2], [0, 0, 1, 1]])  # Not the order of the adjacency matrix.
    graph = Graph({"x": np.ones(3)}, edge_index, {"length": np.arange(4.0)})
    padded, disjoint = (collate([graph], layout) for layout in ("padded", "disjoint"))
    with pytest.raises(GraphRecordError, match=r"'score'.*order of the edges"):
        padded.unbatch(score=Field(padded["length"], over="edge"))
    (actual,) = padded.unbatch(score=Field(padded["length"], over=("node", "node")))
    assert actual["score"][tuple(edge_index)].tolist() == [0, 1, 2, 3]
    (actual,) = disjoint.unbatch(score=Field(disjoint["length"], over="edge"))
    assert actual["score"].tolist() == [0, 1, 2, 3]
