"""Atom arrays, frames, chi angles and dense neighbours follow every change, in every layout."""

from pathlib import Path

import numpy as np
import pytest
import torch
from samples import write_graphs
from side_chains import write_helix_with_side_chains

from graphrecord import Field, Graph, GraphDataset, GraphRecordError, collate
from graphrecord import transforms as T
from graphrecord.convert.protein import read_graphs

STRUCTURES = Path(__file__).parents[2] / "fixtures" / "structures"
ADDERS = [T.Atom37(), T.Atom14(), T.BackboneFrames(), T.ChiAngles(), T.KNNGraph(9, dense=True)]
FIELDS = [name for transform in ADDERS for name in transform.output_fields]
OPTIONS = {
    "backbone": {"lean": True},
    "all atoms": {"lean": True, "all_atoms": True},
    "atom nodes": {"nodes": "atoms"},
}
CHANGES = [
    *(T.Center(), T.RandomRotate(), T.RandomJitter(0.3), T.Mutate("change")),
    *(T.RandomCrop(7), T.RandomCrop(11, spatial=True)),
]


@pytest.fixture
def read_helix(tmp_path):
    path = write_helix_with_side_chains(tmp_path)
    return lambda kind="all atoms": read_graphs(path, **OPTIONS[kind])[0].replace(
        change=Field("E2W")
    )


def apply_all(transforms, graph):
    for transform in transforms:
        graph = transform(graph, 0)
    return graph


def assert_close_fields(actual, expected, names=FIELDS):
    for name in names:
        np.testing.assert_allclose(actual[name], expected[name], atol=1e-4, err_msg=name)


@pytest.fixture(scope="module")
def chains(tmp_path_factory):
    directory = tmp_path_factory.mktemp("all_atom")
    paths = [write_helix_with_side_chains(directory), *sorted(STRUCTURES.iterdir())[1:]]
    graphs = [g for path in paths for g in read_graphs(path, **OPTIONS["all atoms"])]
    return write_graphs(directory / "chains", graphs)


def test_atom_arrays_have_alphafolds_order(read_helix):
    source = read_helix()
    graph = apply_all(ADDERS, source)
    names = np.array(source.schema["atom_type"].vocabulary)[source["atom_type"]]
    atoms = dict(
        zip(zip(source["atom_residue"], names, strict=True), source["atom_pos"], strict=True)
    )
    for name, columns in {"N": (0, 0), "C": (2, 2), "CB": (3, 4), "O": (4, 3)}.items():
        np.testing.assert_array_equal(graph["atom37_pos"][1, columns[0]], atoms[1, name])
        np.testing.assert_array_equal(graph["atom14_pos"][1, columns[1]], atoms[1, name])
    present = np.array(graph.schema["atom37_pos"].vocabulary)[graph["atom37_mask"][1]]
    assert " ".join(present) == "N CA C CB O CG CD OE1"  # A glutamate has no CE, CD1 or NZ.
    assert graph["chi_mask"][1].tolist() == [True, True, True, False]
    assert not graph["atom37_pos"][~graph["atom37_mask"]].any()


def test_side_chains_are_masked_in_backbone_only_data(read_helix):
    graph = apply_all(ADDERS, read_helix("backbone"))
    np.testing.assert_array_equal(graph["atom37_pos"][:, [0, 1, 2, 4]], graph["backbone"])
    np.testing.assert_array_equal(graph["atom14_pos"][:, :4], graph["backbone"])
    assert graph["atom37_mask"].sum() == graph["atom14_mask"].sum() == 4 * graph.num_nodes
    assert not graph["chi_mask"].any()


def test_atom_graphs_give_the_arrays_of_residue_graphs(read_helix):
    graphs = [apply_all(ADDERS, read_helix(kind)) for kind in ("atom nodes", "all atoms")]
    assert_close_fields(*graphs, FIELDS[:-3])


def test_frames_without_three_independent_atoms_are_masked_identities(read_helix):
    graph = read_helix("backbone")
    graph["backbone_mask"][0, 2], graph["backbone"][0, 2] = False, np.nan
    graph["backbone"][1, :3] = np.arange(3)[:, None]
    result = T.BackboneFrames()(graph)
    assert result["frame_mask"].tolist() == [False] * 2 + [True] * (graph.num_nodes - 2)
    np.testing.assert_array_equal(result["frame_rotation"][:2], [np.eye(3)] * 2)
    assert not result["frame_translation"][:2].any()


@pytest.mark.parametrize("change", CHANGES, ids=repr)
@pytest.mark.parametrize("kind", OPTIONS)
def test_fields_follow_a_later_change(read_helix, tmp_path, kind, change):
    graph = T.RandomJitter(0.1)(read_helix(kind), 0)  # An ideal helix has equidistant neighbours.
    assert_close_fields(apply_all([*ADDERS, change], graph), apply_all([change, *ADDERS], graph))
    path = write_graphs(tmp_path / "g", [graph] * 2)
    before, after = (
        next(iter(GraphDataset(path, transform=steps, batch_size=2)))
        for steps in ([*ADDERS, change], [change, *ADDERS])
    )
    assert_close_fields(before, after)


@pytest.mark.parametrize("layout", ["disjoint", "padded"])
def test_batches_equal_collated_graphs(chains, layout):
    steps = [T.RandomCrop(20), T.RandomRotate(), *ADDERS]
    (batch,) = GraphDataset(chains, transform=steps, batch_size=5, layout=layout)
    expected = collate(list(GraphDataset(chains, transform=steps)), layout)
    torch.testing.assert_close(batch.tensors(), expected.tensors(), atol=0, rtol=0, equal_nan=True)


def test_fields_option_reads_the_sources_and_drops_them(chains):
    (expected,) = GraphDataset(chains, transform=ADDERS, batch_size=5)
    (actual,) = GraphDataset(chains, transform=ADDERS, batch_size=5, fields=["chi"])
    assert not {"atom_pos", "backbone", "atom_type"} & actual.keys()
    assert_close_fields(actual, expected)
    with pytest.raises(GraphRecordError, match=r"apply T\.Atom37"):
        GraphDataset(chains, fields=["atom37_pos"], transform=T.Center())


@pytest.mark.parametrize("change", [T.RandomRotate(), T.RandomJitter(0), T.RandomCrop(7)], ids=repr)
def test_side_chains_survive_without_their_source_fields(read_helix, change):
    graph = T.Atom37()(read_helix())
    actual = change(graph.replace(atom_pos=None), 0)
    assert_close_fields(actual, change(graph, 0), T.Atom37().output_fields)


def test_replaced_positions_move_but_are_not_recomputed(read_helix):
    graph = T.Atom37()(read_helix())
    predicted = graph.replace(atom37_pos=2 * graph["atom37_pos"])
    steps = [T.Mutate("change"), T.RandomCrop(7), T.RandomRotate(), T.RandomJitter(0)]
    actual, original = apply_all(steps, predicted), apply_all(steps, graph)
    mask = original["atom37_mask"]
    np.testing.assert_allclose(actual["atom37_pos"][mask], 2 * original["atom37_pos"][mask])


def test_cast_fields_keep_their_dtype_when_recomputed(read_helix):
    graph = T.BackboneFrames()(read_helix())
    cast = graph.replace(frame_rotation=graph["frame_rotation"].astype("f8"))
    actual = T.RandomRotate()(cast, 0)
    assert actual["frame_rotation"].dtype == np.float64
    assert_close_fields(actual, T.RandomRotate()(graph, 0), ["frame_rotation"])


def test_gradients_reach_the_coordinates(chains):
    (batch,) = GraphDataset(chains, batch_size=5)
    sources = [batch[name].requires_grad_() for name in ("atom_pos", "backbone")]
    result = apply_all(ADDERS, batch)
    for name in "atom37_pos", "atom14_pos", "chi", "frame_rotation", "frame_translation":
        (gradient,) = torch.autograd.grad(
            result[name].sum(), sources["frame" in name], retain_graph=True
        )
        assert gradient.isfinite().all()
        assert gradient.any(), name


def test_invalid_input_is_rejected(read_helix):
    with pytest.raises(GraphRecordError, match=r"Atom37\(\) needs .* have \['pos'\]"):
        T.Atom37()(Graph({"pos": np.eye(3)}))
    graph = read_helix()
    graph["atom_type"][5] = -1
    with pytest.raises(GraphRecordError, match="id 'helix': 'atom_type' -1 is not in"):
        T.ChiAngles()(graph)


@pytest.mark.parametrize("layout", ["disjoint", "padded"])
@pytest.mark.parametrize("masked_fraction", [0, 0.3])
def test_dense_neighbours_are_the_nearest_unmasked_nodes(tmp_path, layout, masked_fraction):
    rng, k = np.random.default_rng(0), 6
    graphs = [
        Graph({"pos": rng.normal(size=(size, 3)), "present": rng.random(size) >= masked_fraction})
        for size in (0, 1, 2, 7, 6, 120)
    ]
    steps = [T.Declare(points="pos:present"), T.KNNGraph(k, dense=True)]
    path = write_graphs(tmp_path / "g", graphs)
    (batch,) = GraphDataset(path, transform=steps, batch_size=6, layout=layout)
    assert not {"adj", "edge_index"} & batch.keys()
    for graph, result in zip(graphs, batch.unbatch(), strict=True):
        for node, (row, mask) in enumerate(
            zip(result["neighbour_index"].tolist(), result["neighbour_mask"].tolist(), strict=True)
        ):
            order = np.linalg.norm(graph["pos"] - graph["pos"][node], axis=1).argsort()[1:]
            expected = order[graph["present"][order] & graph["present"][node]][:k].tolist()
            assert row == expected + [node] * (k - len(expected))
            assert mask == [rank < len(expected) for rank in range(k)]


def test_dense_neighbours_replace_stored_edges_but_not_bonds(read_helix):
    residues = T.KNNGraph(3, dense=True)(read_graphs(STRUCTURES / "helix.pdb")[0])
    assert "edge" not in residues.sizes
    assert "neighbours" not in residues.schema.metadata
    atoms = read_helix("atom nodes")
    np.testing.assert_array_equal(
        T.KNNGraph(3, dense=True)(atoms)["edge_index"], atoms["edge_index"]
    )


def test_static_shapes_need_no_edge_budget(chains):
    options = {"transform": [T.RandomCrop(15), *ADDERS], "batch_size": 3, "max_nodes": 32}
    batches = list(GraphDataset(chains, static_shapes=True, **options))
    assert {len(batch[name]) for batch in batches for name in FIELDS} == {32}
    for batch in batches:
        assert (batch["batch"][batch["neighbour_index"]] == batch["batch"][:, None]).all()
        assert not batch["atom37_mask"][~batch["node_mask"]].any()


def test_new_options_are_part_of_a_saved_state(chains):
    for old, new in [
        (T.KNNGraph(3), T.KNNGraph(3, dense=True)),
        (T.RandomCrop(9, True), T.RandomCrop(9, True, center="interface")),
        (T.RandomCrop(9), T.RandomCrop(9, partner_radius=5)),
    ]:
        state = GraphDataset(chains, transform=old).state_dict()
        with pytest.raises(GraphRecordError, match="transform"):
            GraphDataset(chains, transform=new).load_state_dict(state)


@pytest.mark.parametrize("kind", OPTIONS)
def test_empty_graph_gives_empty_fields(read_helix, kind):
    graph = read_helix(kind)
    empty = graph.subgraph([], graph.schema["residue_type"].sets[0])
    result = apply_all([*ADDERS, T.RandomRotate()], empty)
    assert {len(result[name]) for name in FIELDS} == {0}
