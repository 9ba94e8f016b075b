"""Built-in transforms on single graphs. test_transform_pipelines.py tests them in datasets."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from samples import make_heterogeneous_graph, make_molecule
from scipy.spatial.distance import cdist

from graphrecord import Field, Graph, GraphRecordError
from graphrecord import transforms as T
from graphrecord.convert.protein import read_graphs

STRUCTURES = Path(__file__).parents[2] / "fixtures" / "structures"
COORDINATE_TRANSFORMS = [T.Center(), T.RandomRotate(), T.RandomJitter(0.5)]


def read_protein(name="helix_with_gap.pdb", **options):
    return read_graphs(STRUCTURES / name, **options)[0]


def make_point_cloud(pos, **nodes):
    return T.Declare(points="pos")(Graph(nodes={"pos": pos, **nodes}))


def to_legacy_graph(graph):
    """Remove the fields and metadata that the converter's first release did not write."""
    graph = graph.replace(chain_sequence=None, sequence_position=None)
    fields = {s.name: Field(graph[s.name], s.over, *s[3:]) for s in graph.schema.fields}
    metadata = {key: value for key, value in graph.schema.metadata.items() if key != "points"}
    return Graph(fields=fields, metadata=metadata)


def assert_edge_attr_matches_positions(graph):
    source, target = graph["pos"].astype(float)[graph["edge_index"]]
    distance = np.linalg.norm(source - target, axis=1, keepdims=True)
    expected = np.hstack([distance, (source - target) / distance])
    np.testing.assert_allclose(graph["edge_attr"], expected, atol=1e-5)


def compute_dihedral(a, b, c, d):
    axis = (c - b) / np.linalg.norm(c - b)
    first, last = (v - axis * (v @ axis) for v in (a - b, d - c))
    angle = np.arctan2(np.cross(axis, first) @ last, first @ last)
    return np.sin(angle), np.cos(angle)


@pytest.mark.parametrize("path", sorted(STRUCTURES.iterdir()), ids=lambda path: path.name)
def test_transforms_rebuild_default_graph_from_lean_graph(path):
    lean = read_protein(path.name, lean=True)
    assert T.ResidueFeatures()(T.KNNGraph(30)(lean)) == read_protein(path.name)
    assert T.RadiusGraph(8)(T.ResidueFeatures()(lean)) == read_protein(path.name, radius=8)
    angles = T.ResidueFeatures(sequence=False)(read_protein(path.name))["x"]
    assert np.array_equal(angles, read_protein(path.name)["x"][:, 21:])


@pytest.mark.parametrize(
    ("stored_options", "transform", "expected"),
    [
        ({"nodes": "atoms"}, T.KNNGraph(4), {"nodes": "atoms", "neighbours": 4}),
        ({"nodes": "atoms", "neighbours": 4}, T.RadiusGraph(3), {"nodes": "atoms", "radius": 3}),
        ({"sequence_neighbours": 2}, T.KNNGraph(3), {"sequence_neighbours": 2, "neighbours": 3}),
        ({"radius": 6, "neighbours": 2}, T.KNNGraph(5), {"neighbours": 5}),
    ],
)
def test_neighbour_transforms_keep_bonds_and_replace_spatial_edges(
    stored_options, transform, expected
):
    assert transform(read_protein("two_chains.cif", **stored_options)) == read_protein(
        "two_chains.cif", **expected
    )


def test_edge_field_is_preserved_for_bonds_and_zero_for_new_edges():
    atoms = read_protein(nodes="atoms")
    graph = T.KNNGraph(6)(atoms.replace(order=Field(np.arange(atoms.num_edges) + 1, "edge")))
    is_bond = graph["edge_type"][:, 0]
    assert np.array_equal(graph["edge_index"][:, is_bond], atoms["edge_index"])
    assert graph["order"][is_bond].tolist() == [*range(1, atoms.num_edges + 1)]
    assert not graph["order"][~is_bond].any()


@pytest.mark.parametrize("size", [0, 1, 2, 8, 96, 97, 700, 2500])
def test_neighbours_match_brute_force_search(size):
    pos = np.random.default_rng(size).normal(1000, 10, (size, 3)).astype(np.float32)
    pos[: size // 50] += 500  # Outliers, which have few close neighbours.
    distances = cdist(pos, pos) + np.diag(np.full(size, np.inf))
    count = max(0, min(7, size - 1))
    graph = T.KNNGraph(7)(make_point_cloud(pos))
    nearest = distances.argsort(axis=1)[:, :count].ravel()
    assert np.array_equal(graph["edge_index"], [nearest, np.arange(size).repeat(count)])
    assert_edge_attr_matches_positions(graph)
    within = T.RadiusGraph(4)(make_point_cloud(pos))["edge_index"]
    assert np.array_equal(within[::-1], np.nonzero(distances <= 4))
    capped = T.RadiusGraph(4, max_neighbours=7)(make_point_cloud(pos))["edge_index"]
    assert np.array_equal(capped, graph["edge_index"][:, graph["edge_attr"][:, 0] <= 4])


@pytest.mark.parametrize("size", [40, 2100])
def test_knn_graph_handles_coincident_points(size):
    graph = T.KNNGraph(3)(make_point_cloud(np.ones((size, 3))))
    source, target = graph["edge_index"]
    assert len({*zip(source, target, strict=True)}) == 3 * size
    assert (source != target).all()
    assert not graph["edge_attr"].any()


@pytest.mark.parametrize("transform", COORDINATE_TRANSFORMS, ids=repr)
@pytest.mark.parametrize("convert_version", [lambda graph: graph, to_legacy_graph])
def test_coordinate_transforms_update_all_point_fields_consistently(transform, convert_version):
    graph = convert_version(read_protein(all_atoms=True))
    mask = graph["backbone_mask"].copy()
    mask[2, 3] = False
    graph = graph.replace(backbone_mask=mask, backbone=graph["backbone"] * mask[..., None])
    before = pickle.loads(pickle.dumps(graph))
    transformed = transform(graph, 0)
    assert graph == before
    assert (transformed["pos"] != graph["pos"]).all()
    assert np.array_equal(transformed["pos"], transformed["backbone"][:, 1])
    assert not transformed["backbone"][2, 3].any()
    shared = np.flatnonzero(graph["atom_type"] < 3)
    in_backbone = transformed["backbone"][graph["atom_residue"][shared], graph["atom_type"][shared]]
    assert np.array_equal(transformed["atom_pos"][shared], in_backbone)
    assert_edge_attr_matches_positions(transformed)
    if not isinstance(transform, T.RandomJitter):
        distances = [cdist(variant["atom_pos"], variant["pos"]) for variant in (graph, transformed)]
        np.testing.assert_allclose(*distances, atol=1e-4)


@pytest.mark.parametrize("lean", [False, True])
def test_ligand_is_transformed_with_protein(lean):
    graph = read_protein(lean=lean)
    graph = graph.replace(partner_pos=Field(graph["backbone"][:5, 0] + 2, "partner"))
    transformed = T.RandomRotate()(T.Center()(graph))
    distances = [
        cdist(variant["partner_pos"], variant["backbone"][:, 1]) for variant in (graph, transformed)
    ]
    np.testing.assert_allclose(*distances, atol=1e-4)
    assert (T.RandomJitter(1)(graph, 0)["partner_pos"] != graph["partner_pos"]).all()


@pytest.mark.parametrize("size", [0, 1, 2])
def test_transforms_handle_graphs_with_at_most_two_nodes(size):
    graph = read_protein(all_atoms=True).subgraph(np.arange(size))
    steps = [
        *COORDINATE_TRANSFORMS,
        T.RandomCrop(2, True),
        T.RadiusGraph(99),
        T.KNNGraph(9),
        T.ResidueFeatures(),
    ]
    for transform in steps:
        graph = transform(graph, 0)
    assert (graph.num_nodes, graph.num_edges) == (size, size * (size - 1))
    assert np.isfinite(graph["x"]).all()


def test_center_moves_centroid_to_origin():
    assert np.abs(T.Center()(read_protein())["pos"].mean(0)).max() < 1e-5
    lean = T.Center()(read_protein(lean=True))
    assert np.array_equal(lean["backbone"], T.Center()(read_protein())["backbone"])


def test_rotations_are_proper_and_uniform():
    axes = Graph(nodes={"pos": np.eye(3), "force": np.eye(3), "colour": np.eye(3)})
    axes = T.Declare(points="pos", directions=["force"], invariant="colour")(axes)
    rotated = [T.RandomRotate()(axes, seed) for seed in range(600)]
    assert np.array_equal(rotated[0]["pos"], rotated[0]["force"])
    assert np.array_equal(rotated[0]["colour"], np.eye(3))
    matrices = np.array([graph["pos"] for graph in rotated])
    np.testing.assert_allclose(np.linalg.det(matrices), 1)
    np.testing.assert_allclose(matrices[0] @ matrices[0].T, np.eye(3), atol=1e-12)
    assert np.abs(matrices.mean(0)).max() < 0.1
    assert np.abs(matrices.var(0) - 1 / 3).max() < 0.05
    for transform in T.Center(), T.RandomJitter(1):
        assert np.array_equal(transform(axes)["force"], np.eye(3))


def test_jitter_noise_is_normal_and_independent():
    noise = T.RandomJitter(2)(make_point_cloud(np.zeros((20_000, 3), np.float32)), 0)["pos"] / 2
    neighbours = np.hstack([noise[1:], noise[:-1]]).T
    np.testing.assert_allclose(np.cov(neighbours), np.eye(6), atol=0.04)
    assert abs(noise.mean()) < 0.02
    assert abs((noise**4).mean() - 3) < 0.15
    assert np.mean(np.abs(noise) < 1) == pytest.approx(0.683, abs=0.01)


def test_jitter_recomputes_dihedrals_and_preserves_chain_breaks():
    graph = read_protein()
    noisy = T.RandomJitter(1.5)(graph, 0)
    assert np.array_equal(noisy["x"] == 0, graph["x"] == 0)
    (_, _, before), (n, ca, c), (after, _, _) = noisy["backbone"][:3, :3].astype(float)
    expected = [*compute_dihedral(before, n, ca, c), *compute_dihedral(n, ca, c, after)]
    np.testing.assert_allclose(noisy["x"][1, 21:25], expected, atol=1e-5)
    recomputed = T.ResidueFeatures()(T.RandomJitter(1.5)(read_protein(lean=True), 0))
    assert np.array_equal(recomputed["x"], noisy["x"])
    gapped_dihedrals = T.ResidueFeatures()(noisy.subgraph([0, 1, 3, 4]))["x"][:, 21:]
    assert (gapped_dihedrals[:, ::2] != 0).tolist() == [[0, 1, 1], [1, 0, 0]] * 2


def test_jitter_preserves_user_defined_features():
    graph = read_protein()
    masked = graph.replace(x=graph["x"] * (np.arange(27) > 20))
    assert not T.RandomJitter(1)(masked)["x"][:, :21].any()
    custom = graph.replace(x=np.ones((graph.num_nodes, 5)))
    assert T.RandomJitter(1)(custom)["x"] is custom["x"]


def test_derived_fields_that_cannot_be_recomputed_are_removed():
    graph = read_protein().replace(backbone=None, edge_index=None)
    assert {"x", "edge_attr"}.isdisjoint(T.RandomJitter(1)(graph))
    custom = T.Declare(derived="area")(read_protein().replace(area=Field(1.0)))
    for transform in *COORDINATE_TRANSFORMS, T.RandomCrop(999):
        assert set(custom) - set(transform(custom)) == {"area"}


@pytest.mark.parametrize("spatial", [False, True])
def test_crop_equals_subgraph_with_recomputed_dihedrals(spatial):
    graph = read_protein("two_chains.cif", all_atoms=True)
    graph = graph.replace(row=Field(np.arange(graph.num_nodes), "node"))
    distances, seen = cdist(graph["pos"], graph["pos"]), set()
    for seed in range(150):
        crop = T.RandomCrop(6, spatial)(graph, seed)
        if (rows := tuple(crop["row"].tolist())) not in seen:
            assert crop == T.ResidueFeatures()(graph.subgraph(rows))
            assert crop["sequence"] == "".join(graph["sequence"][row] for row in rows)
        seen.add(rows)
    contiguous_crops = {tuple(range(start, start + 6)) for start in range(graph.num_nodes - 5)}
    spatial_crops = {tuple(np.sort(row.argsort()[:6]).tolist()) for row in distances}
    assert seen <= (spatial_crops if spatial else contiguous_crops)
    assert len(seen) >= 0.9 * len(spatial_crops if spatial else contiguous_crops)
    assert T.RandomCrop(999, spatial)(graph) == graph


def test_atom_crop_drops_empty_residues():
    crop = T.RandomCrop(12)(read_protein(nodes="atoms"), 1)
    assert np.unique(crop["residue"]).tolist() == [*range(len(crop["sequence"]))]
    assert crop["sequence"] in read_protein()["sequence"]


def apply_mutation(graph, mutation, **options):
    return T.Mutate("change", **options)(graph.replace(change=Field(mutation)))


def test_mutate_updates_all_fields_that_depend_on_residue_type():
    graph = read_protein("helix.pdb", all_atoms=True)
    old = graph["sequence"]
    mutant = apply_mutation(graph, f"{old[1]}2W:{old[4].lower()}5g, {old[0]}1{old[0]}")
    new = f"{old[0]}W{old[2:4]}G{old[5:]}"
    assert mutant["sequence"] == new == mutant["chain_sequence"][0]
    assert "".join("ACDEFGHIKLMNPQRSTVWYX"[code] for code in mutant["residue_type"]) == new
    assert mutant == T.ResidueFeatures()(mutant)
    side_chain = np.isin(graph["atom_residue"], [1, 4]) & (graph["atom_type"] > 4)
    assert side_chain.any()
    assert np.array_equal(mutant["atom_pos"], graph["atom_pos"][~side_chain])
    for mutation in "", "WT":
        assert apply_mutation(graph, mutation).replace(change=None) == graph
    atoms = apply_mutation(read_protein("helix.pdb", nodes="atoms"), f"{old[1]}2W:{old[4]}5G")
    assert np.array_equal(atoms["x"][:, -21:].argmax(1), mutant["residue_type"][atoms["residue"]])
    assert np.array_equal(atoms["pos"], mutant["atom_pos"])


def test_mutate_updates_component_name():
    graph = read_protein("helix.pdb", nodes="atoms", keep="ligands")
    assert apply_mutation(graph, "E2W")["component_name"][:3] == ["SER", "TRP", "GLU"]


@pytest.mark.parametrize("mutation", ["E2W", "EA2W"])
def test_mutate_applies_to_every_chain_copy(mutation):
    copies = read_protein("helix.pdb").subgraph([0, 1, 2, 3])
    copies = copies.replace(
        chain=np.int32([0, 1, 0, 1]),
        chain_name=["A", "A"],
        chain_sequence=["SE", "KE"],
        chain_entity=None,
        chain_modifications=None,
        sequence_position=np.int32([0, 1, 1, 0]),
    )
    mutant = apply_mutation(copies, mutation)
    assert (mutant["sequence"], mutant["chain_sequence"]) == ("SWWL", ["SW", "KW"])
    with pytest.raises(GraphRecordError, match="residue 1 is LEU, not SER"):
        apply_mutation(copies, "S1W")


def test_mutate_supports_both_numberings_and_chain_names():
    graph = read_protein("helix.pdb")
    graph = graph.replace(residue_number=graph["residue_number"] * 0 - np.arange(graph.num_nodes))
    wild_type = graph["sequence"][2]
    assert apply_mutation(graph, f"{wild_type}-2W", numbering="author")["sequence"][2] == "W"
    assert apply_mutation(graph, f"{wild_type}3W")["sequence"][2] == "W"
    with pytest.raises(GraphRecordError, match='with numbering="author"'):
        apply_mutation(graph, f"{wild_type}-2W")
    with pytest.raises(GraphRecordError, match='pass numbering="author"'):
        apply_mutation(to_legacy_graph(graph), f"{wild_type}3W")
    two_chains = read_protein("two_chains.cif")
    first = int(two_chains["chain"].argmax())
    with pytest.raises(GraphRecordError, match="2 chains have a residue 1"):
        apply_mutation(two_chains, f"{two_chains['sequence'][first]}1W")
    mutant = apply_mutation(
        two_chains, f"{two_chains['sequence'][first]}{two_chains['chain_name'][1]}1W"
    )
    assert np.flatnonzero(mutant["residue_type"] != two_chains["residue_type"]).tolist() == [first]


@pytest.mark.parametrize(
    ("mutation", "message"),
    [
        ("W1A", "id 'helix': change 'W1A': residue 1 is ..., not TRP in the sequence numbering"),
        ("A999G", "there is no residue 999"),
        ("A0G", "there is no residue 0"),
        ("A1*", "not a substitution"),
        ("Z1A", "not a substitution"),
        ("{0}1W:{0}1Y", "mutated twice"),
    ],
)
def test_invalid_mutations_are_rejected(mutation, message):
    graph = read_protein("helix.pdb")
    with pytest.raises(GraphRecordError, match=message):
        apply_mutation(graph, mutation.format(graph["sequence"][0]))


def test_transform_preserves_torch_tensors():
    pos = torch.arange(12.0).reshape(4, 3)
    graph = make_point_cloud(pos, mass=torch.ones(4, requires_grad=True))
    centred = T.Center()(graph)
    assert torch.equal(centred["pos"], pos - pos.mean(0))
    assert centred["mass"] is graph["mass"]


def test_direct_call_accepts_seed_or_generator():
    jitter, graph = T.RandomJitter(1), read_protein()
    assert jitter(graph, 1) == jitter(graph, np.random.default_rng(1)) != jitter(graph, 2)
    assert jitter(graph) != jitter(graph)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: T.RandomCrop(0), "size must be an integer of at least 1"),
        (lambda: T.KNNGraph(2.5), "k must be an integer"),
        (lambda: T.RadiusGraph(np.nan), "r must be a number"),
        (lambda: T.RandomJitter(-1), "std must be a number"),
        (lambda: T.Mutate("m", "pdb"), "numbering must be one of"),
        (lambda: T.Declare(points=3), "takes the names of fields"),
        (lambda: T.Declare(points="poss")(make_molecule(1)), "no field 'poss'"),
        (lambda: T.Center()(make_molecule(1)), r"T.Declare\(points="),
        (lambda: T.KNNGraph(2)(make_molecule(1)), r"T.Declare\(points="),
        (lambda: T.Center()(make_point_cloud(np.zeros((2, 4)))), "floats with a last axis of 3"),
        (lambda: T.Center()(read_protein().replace(backbone_mask=None)), "needs its mask"),
        (
            lambda: T.KNNGraph(1)(make_point_cloud([[0, 0, 0], [np.nan, 0, 0]])),
            "'pos' of node 1 is",
        ),
        (lambda: T.RandomCrop(2)(make_heterogeneous_graph(1)), "needs a set 'node'"),
        (lambda: T.ResidueFeatures()(read_protein(nodes="atoms")), "needs the converter's residue"),
        (lambda: T.Mutate("b_factor")(read_protein()), "one string for each graph"),
        (lambda: T.Center()({}), "takes a Graph or a Batch, not dict"),
    ],
)
def test_invalid_transform_arguments_and_inputs_are_rejected(call, message):
    with pytest.raises(GraphRecordError, match=message):
        call()
