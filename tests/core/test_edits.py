import numpy as np
import pytest
import torch
from samples import make_molecule

from graphrecord import Field, Graph, GraphRecordError


def make_protein(make_array=np.array):
    return Graph(
        nodes={"x": Field(make_array([10.0, 11.0, 12.0]), unit="nm"), "name": ["a", "b", "c"]},
        edge_index=make_array([[0, 1, 2], [1, 2, 0]]),
        edges={"w": make_array([5, 6, 7])},
        pairs={"d": make_array([[0, 1, 2], [3, 4, 5], [6, 7, 8]])},
        fields={
            "bond": Field(make_array([[0, 1], [1, 2], [2, 3], [3, 0]]), "link", into="atom"),
            "residue": Field(make_array([0, 1, 2, 2]), "atom", into="node"),
        },
        context={"y": 1},
    )


@pytest.mark.parametrize("make_array", [np.array, torch.tensor])
def test_subgraph_drops_rows_that_reference_dropped_nodes(make_array):
    graph = make_protein(make_array).subgraph([2, 0])
    assert {name: v if name == "name" else v.tolist() for name, v in graph.items()} == {
        "x": [12, 10],
        "name": ["c", "a"],
        "edge_index": [[0], [1]],
        "w": [7],
        "d": [[8, 6], [2, 0]],
        "bond": [[1, 2], [2, 0]],
        "residue": [1, 0, 0],
        "y": 1,
    }
    assert graph.sizes == {"node": 2, "edge": 1, "atom": 3, "link": 2}
    assert type(graph["edge_index"]) is type(make_array([0]))


def test_subgraph_accepts_masks_and_other_sets():
    assert make_protein().subgraph([True] * 3) == make_protein()
    assert set(make_protein().subgraph([]).sizes.values()) == {0}
    assert make_protein().subgraph([1], over="edge")["edge_index"].tolist() == [[1], [2]]


def test_subgraph_rejects_duplicate_indices_and_dangling_references():
    with pytest.raises(GraphRecordError, match="duplicate index"):
        make_protein().subgraph([0, 0])
    with pytest.raises(GraphRecordError, match="'root': it points to a dropped"):
        make_protein().replace(root=Field(1, into="node")).subgraph([0])


def test_replace_updates_adds_and_removes_fields():
    graph = make_protein()
    changed = graph.replace(x=np.ones((3, 2)), d=None, z=Field([1, 2, 3], over="node"))
    assert (changed.schema["x"].dims, changed.schema["x"].unit) == (("node", 2), "")
    assert graph.replace(x=[1.0, 2.0, 3.0]).schema["x"].unit == "nm"
    assert list(changed) == ["x", "name", "edge_index", "w", "bond", "residue", "y", "z"]
    assert graph == make_protein()
    assert graph.replace(x=np.zeros(3))["x"].tolist() == [0, 0, 0]
    assert graph.replace(edge_index=[[0], [0]], w=[1]).num_edges == 1
    assert make_molecule(1).replace(edge_index=None, edge_attr=None).schema.sets == ("node",)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": np.zeros(2)}, "rows for set 'node'"),
        ({"edge_index": np.full((2, 3), 3)}, "out of range"),
        ({"edge_index": [[0], [0]]}, "'w' has 3 rows"),
        ({"new": np.zeros(3)}, "none to replace"),
    ],
)
def test_replace_rejects_invalid_values(changes, message):
    with pytest.raises(GraphRecordError, match=message):
        make_protein().replace(**changes)


def test_subgraph_slices_protein_sequence():
    def make_graph(metadata, over="node"):
        fields = {"residue_type": Field([0, 1, 2], over), "sequence": Field("AéC")}
        return Graph(fields=fields, sizes={"node": 3}, metadata=metadata)

    assert make_graph({"source": "protein"}).subgraph([2, 1])["sequence"] == "Cé"
    assert make_graph({"derived": "sequence"}).subgraph([])["sequence"] == ""
    assert make_graph({}).subgraph([2, 1])["sequence"] == "AéC"
    atoms = make_graph({"source": "protein"}, over="residue")
    assert atoms.subgraph([0])["sequence"] == "AéC"
    assert atoms.subgraph([0], over="residue")["sequence"] == "A"


@pytest.mark.parametrize("dtype", [str, bytes])
def test_replace_keeps_the_type_of_an_empty_string_field(dtype):
    graph = Graph({"name": np.empty(0, dtype)})
    assert graph.replace(y=Field(1)).schema["name"].dtype == dtype.__name__
