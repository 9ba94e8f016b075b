"""Atom graphs, edge kinds, chains and models of generated structures."""

import gzip
import tracemalloc

import numpy as np
import pytest

from graphrecord import GraphRecordError, Reader
from graphrecord.commands.convert import main
from graphrecord.convert.protein import read_graphs, read_structures
from graphrecord.external import compressed
from tools.make_fixtures import HELIX, STRAND, Atom, build_peptide, format_mmcif, format_pdb

FIRST = build_peptide("AHDCMKGS", [HELIX] * 8)
SECOND = build_peptide("GIDW", [STRAND] * 4, chain="B", first_number=9, origin=(0, 0, 9))


def replace_atom_fields(atoms, **changes):
    return [atom._replace(**changes) for atom in atoms]


def translate_atoms(atoms, offset):
    return [atom._replace(pos=atom.pos + offset) for atom in atoms]


def count_edges_per_pair(graph, edge_mask=slice(None)):
    matrix = np.zeros((graph.num_nodes,) * 2, int)
    np.add.at(matrix, tuple(graph["edge_index"][:, edge_mask]), 1)
    return matrix


@pytest.mark.parametrize("residue_count", [12, 1100])
def test_edge_kinds_merge_into_one_edge_with_multi_hot_type(write_input_file, residue_count):
    angles = np.random.default_rng(residue_count).uniform(-180, 0, (residue_count, 2))
    atoms = [atom for atom in build_peptide("A" * residue_count, angles) if atom.number != 6]
    path = write_input_file(format_mmcif(atoms), "model.cif")
    (graph,) = read_graphs(path, neighbours=3, radius=7, sequence_neighbours=2)
    distance = np.linalg.norm(graph["pos"][:, None] - graph["pos"], axis=2).astype(float)
    index = np.arange(residue_count - 1)
    separation = np.abs(index[:, None] - index)
    third_nearest = np.sort(distance, axis=0)[3]
    expected = {
        "nearest": (distance <= third_nearest) & (separation > 0),
        "radius": (distance <= 7) & (separation > 0),
        "sequence": (separation > 0) & (separation <= 2) & ((index[:, None] < 5) == (index < 5)),
    }
    assert graph.schema["edge_type"].vocabulary == tuple(expected)
    is_unambiguous = np.abs(distance - third_nearest) > 1e-3  # float32 cannot order near ties
    for column, (kind, matrix) in enumerate(expected.items()):
        actual = count_edges_per_pair(graph, graph["edge_type"][:, column])
        checked = is_unambiguous if kind == "nearest" else separation >= 0
        np.testing.assert_array_equal(actual[checked], matrix[checked], kind)
    assert graph["edge_type"][:, 0].sum() == 3 * (residue_count - 1)
    assert count_edges_per_pair(graph).max() == 1
    assert graph["edge_type"].any(axis=1).all()
    lengths = distance[tuple(graph["edge_index"])]
    np.testing.assert_allclose(graph["edge_attr"][:, 0], lengths, atol=1e-3)


def test_edge_option_replaces_default_edges(write_input_file):
    path = write_input_file(format_pdb(FIRST + SECOND))
    assert read_graphs(path, sequence_neighbours=1)[0].num_edges == 2 * (7 + 3)
    assert read_graphs(path, sequence_neighbours=10**9)[0].num_edges == 8 * 7 + 4 * 3
    assert read_graphs(path, radius=0.1)[0].num_edges == 0
    assert "edge_index" not in read_graphs(path, neighbours=0)[0]


def test_bonds_exclude_gaps_and_clashes(write_input_file):
    atoms = [atom for atom in build_peptide("AAAAA", [HELIX] * 5) if atom.number != 3]
    clash = Atom("CA", "GLY", 1, atoms[4].pos + np.array([0, 0, 1.4]), chain="B")
    (graph,) = read_graphs(write_input_file(format_pdb([*atoms, clash])), nodes="atoms")
    residue_bonds = [(0, 1), (1, 2), (2, 3), (1, 4)]
    bonds = [(a + start, b + start) for a, b in residue_bonds for start in range(0, 20, 5)]
    upper = np.argwhere(np.triu(count_edges_per_pair(graph)))
    assert set(map(tuple, upper.tolist())) == {*bonds, (2, 5), (12, 15)}
    assert graph.num_edges == 2 * len(upper)
    assert graph["element"].tolist() == [7, 6, 6, 8, 6] * 4 + [6]
    assert graph["residue_number"][graph["residue"]].tolist() == [a.number for a in atoms] + [1]


def test_simulation_atoms_get_standard_names_and_elements(write_input_file):
    names = ["N", "CA", "C", "OT1", "OT2", "CD", "HG", "HG", "MN1"]
    atoms = [Atom(name, "ILE", 1, np.array([1.5 * n, 0, 0])) for n, name in enumerate(names)]
    lines = format_pdb(atoms).splitlines()
    path = write_input_file("".join(f"{line[:12]}{line[13:16]} {line[16:66]}\n" for line in lines))
    (structure,) = read_structures(path, hydrogens=True)
    assert structure.atoms.name.tolist() == ["N", "CA", "C", "O", "OXT", "CD1", "HG", "HG"]
    assert structure.atoms.element.tolist() == [7, 6, 6, 8, 8, 6, 1, 1]
    assert len(read_structures(path)[0].atoms.name) == 6


@pytest.mark.parametrize("labels", ["AB", ("", "")])
def test_atoms_of_lower_occupancy_residue_type_are_excluded(write_input_file, labels):
    major = build_peptide("A", [HELIX])
    minor = [
        *replace_atom_fields(translate_atoms(major, 0.2), residue="SER"),
        Atom("OG", "SER", 1, np.ones(3)),
    ]
    atoms = replace_atom_fields(minor, altloc=labels[0], occupancy=0.3)
    atoms += replace_atom_fields(major, altloc=labels[1], occupancy=0.7)
    (graph,) = read_graphs(write_input_file(format_pdb(atoms)), all_atoms=True)
    np.testing.assert_allclose(graph["atom_pos"], [atom.pos for atom in major], atol=1e-3)


@pytest.mark.parametrize("options", [{}, {"nodes": "atoms"}, {"all_atoms": True}])
def test_selected_chain_equals_single_chain_file(write_input_file, options):
    path = write_input_file(format_pdb(FIRST + SECOND))
    chain_graphs = read_graphs(path, per_chain=True, **options)
    (selected,) = read_graphs(path, chains="B", **options)
    assert [graph["id"] for graph in [*chain_graphs, selected]] == ["model_A", "model_B", "model"]
    for graph, atoms in zip([*chain_graphs, selected], [FIRST, SECOND, SECOND], strict=True):
        (expected,) = read_graphs(write_input_file(format_pdb(atoms), "alone.pdb"), **options)
        for name in expected.keys() - {"id", "entry"}:
            np.testing.assert_array_equal(graph[name], expected[name], name)
    with pytest.raises(GraphRecordError, match=r"model\.pdb: has no protein chain 'b', only A, B"):
        read_graphs(path, chains=["A,b"])


UNNAMED = replace_atom_fields(FIRST, chain=""), replace_atom_fields(SECOND, chain="")
OXT = UNNAMED[0][-1]._replace(name="OXT")
WATER = format_pdb([Atom("O", "WAT", 13, np.full(3, 50.0), chain="", element="O")])
SEGMENTS = (
    replace_atom_fields(FIRST, chain="P", segment="PROA"),
    replace_atom_fields(SECOND, chain="P", segment="PROB"),
)


@pytest.mark.parametrize(
    ("text", "labels"),
    [
        ("TER\n".join([*map(format_pdb, UNNAMED), WATER, WATER]), ["chain.1", "chain.2"]),
        (format_pdb([*UNNAMED[0], OXT, *UNNAMED[1]]), ["chain.1", "chain.2"]),
        (format_pdb([*UNNAMED[0], OXT._replace(name="OC2"), *UNNAMED[1]]), ["chain.1", "chain.2"]),
        ("TER\n".join(map(format_pdb, SEGMENTS)), ["P.1", "P.2"]),
        (format_pdb(replace_atom_fields(SEGMENTS[0] + SEGMENTS[1], chain="")), ["PROA", "PROB"]),
    ],
    ids=["TER", "OXT", "OC2", "one id", "segments"],
)
def test_continuously_numbered_simulation_chains_are_split(write_input_file, text, labels):
    graphs = read_graphs(write_input_file(text), per_chain=True)
    assert [graph["id"] for graph in graphs] == [f"model_{label}" for label in labels]
    assert [graph["sequence"] for graph in graphs] == ["AHDCMKGS", "GIDW"]
    assert read_graphs(write_input_file(text), chains=labels[1])[0]["sequence"] == "GIDW"


@pytest.mark.parametrize(
    "frame", ["MODEL        1\n{}ENDMDL\n", "MODEL\n{}", "CRYST1\n{}END\n", "{}TER\nENDMDL\nEND\n"]
)
def test_per_model_yields_one_graph_per_frame_with_unique_id(write_input_file, frame):
    atoms = [atom._replace(residue="ZZ9") if atom.number == 2 else atom for atom in FIRST]
    frames = [frame.format(format_pdb(translate_atoms(atoms, n))) for n in range(3)]
    text = "MODRES 1ABC ZZ9 A    2  TYR\n" + "".join(frames)
    graphs = read_graphs(write_input_file(text), per_model=True, per_chain=True)
    assert [graph["id"] for graph in graphs] == [f"model_model{n}_A" for n in (1, 2, 3)]
    assert [graph["pos"][0, 2] for graph in graphs] == [0, 1, 2]
    assert {graph["sequence"] for graph in graphs} == {"AYDCMKGS"}
    line = text[: text.index("   3.458   2.000")].count("\n") + 1
    with pytest.raises(GraphRecordError, match=f"line {line}: "):
        read_graphs(write_input_file(text.replace("   3.458   2.000", "*" * 16)), per_model=True)


def test_command_stores_settings_in_metadata(write_input_file, tmp_path):
    options = ["--nodes", "atoms", "--radius", "4", "--chains", "B,A", "--per-chain"]
    assert (
        main(
            [
                str(write_input_file(format_pdb(FIRST + SECOND))),
                "-o",
                str(tmp_path / "out"),
                *options,
            ]
        )
        == 0
    )
    reader = Reader(tmp_path / "out")
    assert reader.column("id") == ["model_A", "model_B"]
    assert reader.schema["edge_type"].vocabulary == ("covalent", "radius")
    expected = {"nodes": "atoms", "radius": "4.0", "chains": "A,B", "per_chain": "true"}
    assert reader.schema.metadata == {"source": "protein", "points": "pos", **expected}


@pytest.mark.parametrize(
    "options",
    [{"radius": 0}, {"radius": np.nan}, {"radius": "8"}, {"neighbours": -1}, {"neighbours": 2.5},
     {"nodes": "atom"}, {"chains": ""}, {"chains": [1]}, {"hydrogens": True}, {"per_chain": "no"},
     {"neighbors": 3}, {"sequence_neighbours": 1, "nodes": "atoms"}],
    ids=str,
)  # fmt: skip
def test_invalid_option_error_names_option(write_input_file, options):
    with pytest.raises(GraphRecordError, match=next(iter(options)).replace("_", ".")):
        read_graphs(write_input_file(format_pdb(FIRST)), **options)


def test_gzip_input_size_limit_is_enforced(write_input_file, monkeypatch):
    monkeypatch.setattr(compressed, "MAX_DECOMPRESSED_BYTES", 1000)
    with pytest.raises(
        GraphRecordError, match=r"big\.pdb\.gz: decompresses to more than 1,000 bytes"
    ):
        read_graphs(write_input_file(gzip.compress(format_pdb(FIRST).encode()), "big.pdb.gz"))


def test_memory_is_subquadratic_and_excessive_edge_count_is_rejected(write_input_file, monkeypatch):
    copies = [
        replace_atom_fields(translate_atoms(FIRST, 20 * n), chain=f"C{n}") for n in range(400)
    ]
    path = write_input_file(format_mmcif([atom for copy in copies for atom in copy]), "capsid.cif")
    tracemalloc.start()
    (graph,) = read_graphs(path, nodes="atoms", neighbours=4, radius=3)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < graph.num_nodes**2 / 4
    monkeypatch.setenv("GRAPHRECORD_MAX_BYTES", str(1 << 28))
    with pytest.raises(GraphRecordError, match=r"capsid\.cif: A graph of .* smaller radius"):
        read_graphs(path, nodes="atoms", radius=1e5)
