"""A transform leaves no field wrong, and overwrites none of the user's values."""

import itertools
from pathlib import Path

import numpy as np
import pytest
import torch
from samples import write_graphs
from scipy.spatial.distance import cdist

from graphrecord import Field, Graph, GraphDataset, GraphRecordError, Join, Reader
from graphrecord import transforms as T
from graphrecord.convert.protein import read_graphs
from graphrecord.transforms import neighbours

STRUCTURES = Path(__file__).parents[2] / "fixtures" / "structures"
POINT_TRANSFORMS = [T.Center(), T.RandomRotate(), T.RandomJitter(0.5)]
EDGE_TRANSFORMS = [T.KNNGraph(3), T.RadiusGraph(2), T.RadiusGraph(2, max_neighbours=3)]


def read_protein(**options):
    return read_graphs(STRUCTURES / "helix.pdb", **options)[0]


def make_point_cloud(pos, points="pos", context=None, **nodes):
    return Graph({"pos": pos, **nodes}, context=context, metadata={"points": points})


def replace_as_released(graph, **values):
    """Replace values as version 0.2.0 did, keeping all labels and metadata."""
    values = dict(graph.items()) | values
    fields = {s.name: Field(values[s.name], s.over, *s[3:]) for s in graph.schema.fields}
    return Graph(fields=fields, metadata=graph.schema.metadata)


def make_user_features(graph):
    rng = np.random.default_rng(0)
    return {name: rng.random(graph[name].shape, np.float32) for name in ("x", "edge_attr")}


@pytest.mark.parametrize("transform", POINT_TRANSFORMS, ids=repr)
@pytest.mark.parametrize(("over", "shape"), [("node", (4, 3)), ("node", (4, 37, 3)), ((), (3,))])
def test_undeclared_vector_field_is_rejected_until_declared(transform, over, shape):
    values = np.ones(shape, np.float32)
    graph = make_point_cloud(np.eye(4, 3), counts=np.ones((4, 3), int))
    graph = graph.replace(extra=Field(values, over))
    with pytest.raises(GraphRecordError, match=r"'extra'.*no declared role.*invariant=\"extra\""):
        transform(graph)
    assert transform(T.Declare(invariant="extra")(graph))["extra"] is values
    assert not np.array_equal(transform(T.Declare(points="extra")(graph), 0)["extra"], values)
    assert "extra" not in transform(T.Declare(derived="extra")(graph))


def test_field_has_one_geometric_role():
    graph = T.Declare(invariant="partner_pos")(
        read_protein().replace(partner_pos=Field(np.ones((2, 3)), "partner"))
    )
    assert T.Center()(graph)["partner_pos"] is graph["partner_pos"]
    assert "invariant" not in T.Declare(directions="partner_pos")(graph).schema.metadata
    with pytest.raises(GraphRecordError, match="only one of"):
        T.Declare(points="pos:mask", invariant="pos")
    with pytest.raises(GraphRecordError, match="conflicting roles"):
        T.Center()(Graph({"pos": np.eye(3)}, metadata={"points": "pos", "directions": "pos"}))


def test_role_is_dropped_when_field_is_removed_or_redefined():
    graph = T.Declare(directions="force")(make_point_cloud(np.eye(3), force=np.eye(3)))
    assert graph.replace(force=np.eye(3, dtype="f4")).schema.metadata == graph.schema.metadata
    for value in None, Field(np.eye(3)), np.ones((3, 2)):
        assert graph.replace(force=value).schema.metadata == {"points": "pos"}


@pytest.mark.parametrize("nodes", ["residues", "atoms"])
def test_user_features_of_the_builtin_width_are_not_overwritten(tmp_path, nodes):
    graph = read_protein(nodes=nodes).replace(change=Field("E2W"))
    features = make_user_features(graph)
    path = write_graphs(tmp_path / "g", [graph.replace(**features)])
    (result,) = GraphDataset(path, transform=[T.RandomCrop(999), *POINT_TRANSFORMS])
    for name, expected in features.items():
        assert np.array_equal(result[name], expected)
    assert np.isin(T.Mutate("change")(result)["x"], features["x"]).all()


def test_fields_with_builtin_labels_under_other_names_are_not_overwritten():
    graph = read_protein().replace(change=Field("E2W"))
    types, labels = (graph.schema[name].vocabulary for name in ("residue_type", "x"))
    profile = Field(np.full((graph.num_nodes, len(types)), 0.5), "node", vocabulary=types)
    graph = graph.replace(target=Field(graph["x"], "node", vocabulary=labels), x=profile)
    result = T.RandomJitter(1)(T.Mutate("change")(graph))
    assert result["x"] is graph["x"]
    assert result["target"] is graph["target"]


@pytest.mark.parametrize("convert", [np.float16, np.float64, torch.from_numpy])
def test_cast_edge_geometry_is_still_recomputed(convert):
    graph = read_protein()
    cast = graph.replace(edge_attr=convert(graph["edge_attr"]))
    expected = convert(T.RandomRotate()(graph, 0)["edge_attr"])
    assert np.array_equal(T.RandomRotate()(cast, 0)["edge_attr"], expected)


def test_invariant_protects_user_features_in_released_files():
    features = make_user_features(read_protein())
    graph = T.Declare(invariant=list(features))(replace_as_released(read_protein(), **features))
    noisy = T.RandomJitter(1)(graph, 0)
    assert all(noisy[name] is features[name] for name in features)
    rebuilt = T.KNNGraph(30)(T.ResidueFeatures()(graph))
    assert rebuilt == read_protein()


def test_released_and_new_files_with_user_features_are_read_together(tmp_path):
    graph = read_protein()
    values = make_user_features(graph) | {"edge_index": graph["edge_index"][::-1].copy()}
    write_graphs(tmp_path / "a", [replace_as_released(graph, **values)])
    write_graphs(tmp_path / "b", [graph.replace(**values)])
    assert list(Reader(tmp_path)) == [graph.replace(**values)] * 2
    (batch,) = GraphDataset(tmp_path, transform=T.RandomJitter(1), batch_size=2)
    assert np.array_equal(batch["x"], np.vstack([values["x"]] * 2))


def test_joined_field_has_the_role_of_its_source(tmp_path):
    graph = make_point_cloud(np.eye(3), context={"id": "a"}, extra=np.eye(3))
    path = write_graphs(tmp_path / "g", [T.Declare(invariant="extra")(graph)])
    side = Graph({"pos": -np.eye(3), "extra": -np.eye(3)}, context={"id": "a"})
    join = Join(write_graphs(tmp_path / "undeclared", [side]), replace=True)
    assert Reader(path, join=join).schema.metadata == {"points": "pos"}
    join = Join(write_graphs(tmp_path / "s", [T.Declare(directions="pos")(side)]), replace=True)
    assert Reader(path, join=join).schema.metadata == {"directions": "pos"}


@pytest.mark.parametrize("replace", [replace_as_released, Graph.replace])
def test_edge_budget_holds_for_replaced_edges(tmp_path, replace):
    graph = read_protein(neighbours=1).replace(edge_attr=None)
    edges = np.int32([*itertools.permutations(range(graph.num_nodes), 2)]).T
    path = write_graphs(tmp_path / "g", [replace(graph, edge_index=edges)] * 40)
    dataset = GraphDataset(path, transform=T.RandomCrop(10), max_edges=edges.shape[1])
    assert max(batch["edge_index"].shape[1] for batch in dataset) <= edges.shape[1]


def test_replaced_edges_are_not_kept_as_sequence_edges():
    graph = read_protein(sequence_neighbours=1)
    graph = graph.replace(edge_index=[[0], [9]], edge_attr=None)
    assert T.KNNGraph(2)(graph) == read_protein(neighbours=2)


@pytest.mark.parametrize("placeholder", [0, np.nan])
@pytest.mark.parametrize("transform", [T.Center(), *EDGE_TRANSFORMS], ids=repr)
def test_masked_nodes_do_not_affect_other_nodes(tmp_path, transform, placeholder):
    rng, graphs = np.random.default_rng(0), []
    for size, present_fraction in (30, 0.6), (4, 0), (0, 1), (130, 0.9), (5, 1):
        mask = rng.random(size) < present_fraction
        pos = np.where(mask[:, None], rng.normal(0.5, 1, (size, 3)), placeholder)
        graphs.append(make_point_cloud(pos, "pos:known", known=mask))
    path = write_graphs(tmp_path / "g", graphs)
    (batch,) = GraphDataset(path, transform=transform, batch_size=9, layout="disjoint")
    for graph, result in zip(graphs, batch.unbatch(), strict=True):
        expected = transform(graph.subgraph(graph["known"]))
        assert result.subgraph(graph["known"]) == expected
        assert result.num_edges == expected.num_edges


def test_masked_alpha_carbon_has_no_edge_geometry_and_no_neighbours():
    graph = read_protein()
    mask = graph["backbone_mask"].copy()
    mask[3] = False
    graph = graph.replace(backbone_mask=mask)
    touches_node = (graph["edge_index"] == 3).any(0)
    assert np.array_equal(T.RandomRotate()(graph)["edge_attr"].any(1), ~touches_node)
    for variant in graph, graph.replace(pos=None):
        assert 3 not in T.KNNGraph(4)(variant)["edge_index"]


def test_spatial_crop_prefers_unmasked_nodes():
    known = np.arange(20) % 4 == 1
    graph = make_point_cloud(np.arange(60.0).reshape(20, 3), "pos:known", known=known)
    crops = {tuple(T.RandomCrop(2, True)(graph, seed)["pos"][:, 0] / 3) for seed in range(40)}
    assert crops == {(1, 5), (5, 9), (9, 13), (13, 17)}
    assert T.RandomCrop(2, True)(graph.replace(known=known & False)).num_nodes == 2


def test_one_flag_masks_all_points_of_a_node():
    frames = np.ones((3, 5, 3))
    graph = make_point_cloud(
        np.eye(3), "pos,frames:known", frames=frames, known=[True, False, True]
    )
    assert (T.RandomJitter(1)(graph)["frames"] == 1).all((1, 2)).tolist() == [False, True, False]


@pytest.mark.parametrize("transform", EDGE_TRANSFORMS, ids=repr)
def test_periodic_cell_is_rejected(tmp_path, transform):
    for context in {"cell": np.eye(3)}, {"cell": np.eye(3), "pbc": [False, False, True]}:
        path = write_graphs(
            tmp_path / f"{len(context)}", [make_point_cloud(np.eye(3), "pos", context)]
        )
        with pytest.raises(GraphRecordError, match=r"record 0.*periodic cells"):
            list(GraphDataset(path, transform=transform, fields=["pos"]))
    for context in {"cell": np.zeros((3, 3))}, {"cell": np.eye(3), "pbc": False}:
        assert transform(make_point_cloud(np.eye(3), "pos", context)).num_edges == 6


@pytest.mark.parametrize("size", [20, 300, 1300])
@pytest.mark.parametrize(
    ("scale", "distance", "distant"),
    [(1, 1e9, np.s_[:1]), (1e-10, 999, np.s_[:1]), (1, 1e9, np.s_[::2]), (1, 1e9, np.s_[5:12])],
)
def test_distant_points_do_not_change_the_search(size, scale, distance, distant):
    pos = np.random.default_rng(size).normal(0, 2 * scale, (size, 3))
    pos[distant] += distance
    distances = cdist(pos, pos) + np.diag(np.full(size, np.inf))
    source, target = T.KNNGraph(3)(make_point_cloud(pos))["edge_index"]
    np.testing.assert_allclose(distances[target, source], np.sort(distances)[:, :3].ravel())
    within = T.RadiusGraph(scale)(make_point_cloud(pos))["edge_index"]
    assert np.array_equal(within[::-1], np.nonzero(distances <= scale))


def test_coordinate_that_would_overflow_is_rejected():
    with pytest.raises(GraphRecordError, match=r"node 1 is \[1e\+30.*pos:mask"):
        T.KNNGraph(1)(make_point_cloud(np.diag([1, 1e30, 1])[:, [1, 0, 2]]))


def test_duplicate_points_are_not_all_searched(monkeypatch):
    tree_sizes, build_kd_tree = [], neighbours.build_kd_tree

    def record_tree_size(pos):
        tree_sizes.append(len(pos))
        return build_kd_tree(pos)

    monkeypatch.setattr(neighbours, "build_kd_tree", record_tree_size)
    pos = np.random.default_rng(0).normal(size=(1500, 3))
    pos[np.arange(1500) % 10 > 0] = 0
    distances = cdist(pos, pos) + np.diag(np.full(1500, np.inf))
    source, target = T.KNNGraph(40)(make_point_cloud(pos))["edge_index"]
    np.testing.assert_allclose(distances[target, source], np.sort(distances)[:, :40].ravel())
    assert tree_sizes == [150 + 41]


@pytest.mark.parametrize("frame_count", [3, 3000])
def test_frames_shared_by_two_fields_get_the_same_noise(frame_count):
    rng = np.random.default_rng(0)
    frames, known = rng.random((4, frame_count + 1, 3)), rng.random((4, frame_count)) < 0.7
    nodes = {"history": frames[:, :-1], "target": frames[:, 1:], "known": known}
    noisy = T.RandomJitter(1)(Graph(nodes, metadata={"points": "history:known,target"}), 0)
    is_same = (noisy["history"][:, 1:] == noisy["target"][:, :-1]).all(-1)
    assert np.array_equal(is_same, known[:, 1:])
    assert (noisy["target"] != nodes["target"]).all()


def test_missing_field_of_lean_graph_names_its_transform(tmp_path):
    lean = read_protein(lean=True)
    for name, transform in ("pos", "KNNGraph"), ("x", "ResidueFeatures"):
        with pytest.raises(KeyError, match=transform):
            lean[name]
    with pytest.raises(KeyError, match=r"^'other'$"):
        lean["other"]
    with pytest.raises(GraphRecordError, match="KNNGraph"):
        GraphDataset(write_graphs(tmp_path / "g", [lean]), fields=["edge_index"])


def test_state_resumes_after_declaring_a_field_invariant(tmp_path):
    path = write_graphs(tmp_path / "g", [read_protein()] * 3)
    state = GraphDataset(path, transform=T.Center(), batch_size=1).state_at(1, 0)
    resumed = GraphDataset(path, transform=[T.Declare(invariant="x"), T.Center()], batch_size=1)
    resumed.load_state_dict(state)
    assert len(list(resumed)) == 2


def test_subclass_has_its_own_random_stream():
    class SecondJitter(T.RandomJitter):
        pass

    graph = make_point_cloud(np.eye(3))
    assert SecondJitter(1)(graph, 0) != T.RandomJitter(1)(graph, 0)


def test_two_seeds_give_two_views_in_one_order(tmp_path):
    graphs = [make_point_cloud(np.eye(3), context={"y": number}) for number in range(9)]
    path = write_graphs(tmp_path / "g", graphs)

    def get_order(epoch):
        return np.random.default_rng(epoch).permutation(9)

    options = {"indices": get_order, "transform": T.RandomJitter(1), "batch_size": 9}
    (first,), (second,) = (GraphDataset(path, seed=seed, **options) for seed in (0, 1))
    assert first["y"].tolist() == second["y"].tolist() == get_order(0).tolist()
    assert (first["pos"] != second["pos"]).all()
