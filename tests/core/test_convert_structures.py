"""Residue graphs of generated structures, in standard formats and in real programs' dialects."""

import gzip

import numpy as np
import pytest

from graphrecord import GraphRecordError
from graphrecord.convert.protein import read_graph
from tools.make_fixtures import HELIX, STRAND, Atom, build_peptide, format_mmcif, format_pdb

SEQUENCE = "AHDCMKGS"
CLEAN = build_peptide(SEQUENCE, [HELIX] * 8)
SECOND = build_peptide("GHDW", [STRAND] * 4, origin=(0, 0, 30))
DISTANT_POSITION = np.array([40.0, 0, 0])
FORMATTERS = {"pdb": format_pdb, "cif": format_mmcif}
PHI, PSI, OMEGA = range(3)


@pytest.fixture
def graph_from_text(tmp_path):
    def convert(text, name="model.pdb"):
        (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
        return read_graph(tmp_path / name)

    return convert


@pytest.fixture(params=FORMATTERS)
def graph_from_atoms(request, graph_from_text):
    return lambda atoms: graph_from_text(FORMATTERS[request.param](atoms), f"model.{request.param}")


def replace_atom_fields(atoms, residue_number=None, **changes):
    return [
        atom._replace(**changes) if residue_number in (None, atom.number) else atom
        for atom in atoms
    ]


def select_residues(atoms, *numbers):
    return [atom for atom in atoms if atom.number in numbers]


def translate_atoms(atoms, offset):
    return [atom._replace(pos=atom.pos + offset) for atom in atoms]


def get_ca_positions(atoms):
    return np.array([atom.pos for atom in atoms if atom.name == "CA"])


def get_undefined_angles(graph):
    pairs = graph["x"][:, 21:].reshape(-1, 3, 2)
    return {tuple(index) for index in np.argwhere(~pairs.any(axis=2)).tolist()}


def get_terminal_angles(*fragments):
    return {
        angle for first, last in fragments for angle in ((first, PHI), (last, PSI), (last, OMEGA))
    }


def assert_graphs_equal(actual, expected):
    assert actual.schema == expected.schema
    for name in expected.keys():  # noqa: SIM118
        np.testing.assert_array_equal(actual[name], expected[name], err_msg=name)


def test_fields_of_a_clean_chain(graph_from_atoms):
    graph = graph_from_atoms(CLEAN)
    specs = graph.schema
    names = [atom.residue for atom in CLEAN if atom.name == "CA"]
    assert (graph["id"], graph["sequence"]) == ("model", SEQUENCE)
    assert [specs["residue_type"].vocabulary[code] for code in graph["residue_type"]] == names
    assert [specs["x"].vocabulary[code] for code in graph["x"][:, :21].argmax(axis=1)] == names
    assert specs["pos"].unit == "angstrom"
    assert graph["residue_number"].tolist() == list(range(1, 9))
    assert graph["b_factor"].tolist() == list(range(20, 28))
    assert graph["backbone_mask"].all()
    backbone = [atom.pos for atom in CLEAN if atom.name != "CB"]
    np.testing.assert_allclose(graph["backbone"].reshape(-1, 3), backbone, atol=1e-3)
    np.testing.assert_array_equal(graph["pos"], graph["backbone"][:, 1])


def test_dihedrals_match_input_angles(graph_from_atoms):
    angles = np.random.default_rng(0).uniform(-180, 180, (40, 2))
    graph = graph_from_atoms(build_peptide("A" * 40, angles))
    radians = np.radians(np.column_stack([angles, np.full(40, 180)]))
    expected = np.stack([np.sin(radians), np.cos(radians)], axis=2)
    expected[0, PHI] = expected[-1, PSI:] = 0
    np.testing.assert_allclose(graph["x"][:, 21:], expected.reshape(40, 6), atol=5e-3)


@pytest.mark.parametrize("residue_count", [1, 2, 30, 31, 32, 80])
def test_edges_come_from_30_nearest_neighbours(graph_from_atoms, residue_count):
    graph = graph_from_atoms(
        build_peptide(
            "A" * residue_count,
            np.random.default_rng(residue_count).uniform(-180, 0, (residue_count, 2)),
        )
    )
    pos, (source, target) = graph["pos"], graph["edge_index"]
    count = min(30, residue_count - 1)
    nearest = np.sort(np.linalg.norm(pos[:, None] - pos, axis=2))[:, 1 : count + 1]
    distance, direction = graph["edge_attr"][:, :1], graph["edge_attr"][:, 1:]
    assert target.tolist() == np.repeat(range(residue_count), count).tolist()
    np.testing.assert_allclose(distance.ravel(), nearest.ravel(), atol=1e-4)
    np.testing.assert_allclose(pos[target] + distance * direction, pos[source], atol=1e-4)


def test_coincident_atoms_produce_no_self_loops_or_nan(graph_from_atoms):
    graph = graph_from_atoms(
        replace_atom_fields(build_peptide("A" * 40, [HELIX] * 40), pos=np.zeros(3))
    )
    assert graph.num_edges == 40 * 30
    assert (graph["edge_index"][0] != graph["edge_index"][1]).all()
    assert not graph["edge_attr"].any()
    assert not graph["x"][:, 21:].any()


def test_dihedrals_are_undefined_across_gap_despite_consecutive_numbers(graph_from_atoms):
    gapped = (
        select_residues(CLEAN, 1, 2, 3)
        + replace_atom_fields(select_residues(CLEAN, 5), number=4)
        + select_residues(CLEAN, 6)
    )
    assert get_undefined_angles(graph_from_atoms(gapped)) == get_terminal_angles((0, 2), (3, 4))


def test_dihedrals_are_undefined_across_adjacent_chains(graph_from_atoms):
    graph = graph_from_atoms(
        select_residues(CLEAN, 1, 2, 3)
        + replace_atom_fields(select_residues(CLEAN, 4, 5), chain="B")
    )
    assert get_undefined_angles(graph) == get_terminal_angles((0, 2), (3, 4))
    assert (graph["chain"].tolist(), list(graph["chain_name"])) == ([0, 0, 0, 1, 1], ["A", "B"])


def test_negative_residue_numbers_and_insertion_codes_are_preserved(graph_from_atoms):
    labels = [(-2, ""), (0, ""), (1, "B"), (1, "A"), (1, ""), (1, "a"), (50, ""), (9, "")]
    graph = graph_from_atoms(
        atom._replace(number=labels[atom.number - 1][0], insertion_code=labels[atom.number - 1][1])
        for atom in CLEAN
    )
    codes = graph.schema["insertion_code"].vocabulary
    actual = zip(graph["residue_number"], graph["insertion_code"], strict=True)
    assert [(number, codes[code]) for number, code in actual] == labels
    assert get_undefined_angles(graph) == get_terminal_angles((0, 7))
    assert list(graph["chain_name"]) == ["A"]


def test_missing_atoms_are_masked(graph_from_atoms):
    missing = {(3, "N"), (5, "O"), (7, "CA")}
    graph = graph_from_atoms(atom for atom in CLEAN if (atom.number, atom.name) not in missing)
    assert graph["sequence"] == "AHDCMKS"
    assert np.argwhere(~graph["backbone_mask"]).tolist() == [[2, 0], [4, 3]]
    assert not graph["backbone"][~graph["backbone_mask"]].any()
    angles_using_missing_n = {(1, PSI), (1, OMEGA), (2, PHI), (2, PSI)}
    assert (
        get_undefined_angles(graph) == get_terminal_angles((0, 5), (6, 6)) | angles_using_missing_n
    )


def test_ca_trace_keeps_modified_residue_and_excludes_calcium(graph_from_atoms):
    trace = replace_atom_fields(
        [atom for atom in CLEAN if atom.name == "CA"], 5, residue="MSE", record="HETATM"
    )
    calcium = Atom("CA", "CA", 9, trace[-1].pos + np.array([3.8, 0, 0]), element="CA")
    graph = graph_from_atoms([*trace, calcium])
    assert graph["sequence"] == SEQUENCE
    assert graph["backbone_mask"].tolist() == [[False, True, False, False]] * 8
    assert not graph["x"][:, 21:].any()


@pytest.mark.parametrize("labels", ["AB", "BA", "12", ("", "")])
@pytest.mark.parametrize(("occupancy", "expected_index"), [(0.7, 0), (0.5, 0), (0.3, 1)])
@pytest.mark.parametrize("other_type", ["ASP", "TRP"])
def test_highest_occupancy_conformer_is_selected(
    graph_from_atoms, labels, occupancy, expected_index, other_type
):
    first = select_residues(CLEAN, 3)
    second = replace_atom_fields(translate_atoms(first, 0.2), residue=other_type)
    before, after = select_residues(CLEAN, 1, 2), select_residues(CLEAN, 4, 5)
    graph = graph_from_atoms(
        before
        + replace_atom_fields(first, altloc=labels[0], occupancy=occupancy)
        + replace_atom_fields(second, altloc=labels[1], occupancy=1 - occupancy)
        + after
    )
    assert_graphs_equal(graph, graph_from_atoms(before + [first, second][expected_index] + after))


def test_conformers_listed_after_chain_are_resolved(graph_from_atoms):
    second = replace_atom_fields(translate_atoms(CLEAN, 0.2), 3, residue="TRP")
    graph = graph_from_atoms(
        replace_atom_fields(CLEAN, altloc="A", occupancy=0.4)
        + replace_atom_fields(second, altloc="B", occupancy=0.6)
    )
    assert_graphs_equal(graph, graph_from_atoms(second))


def test_residue_types_sharing_backbone_are_resolved_by_occupancy(graph_from_atoms):
    *backbone, cb = select_residues(CLEAN, 3)
    side_chains = [
        cb._replace(altloc="A", occupancy=0.2),
        cb._replace(altloc="B", occupancy=0.8, residue="TRP"),
    ]
    assert (
        graph_from_atoms(select_residues(CLEAN, 1, 2) + backbone + side_chains)["sequence"] == "AHW"
    )


@pytest.mark.parametrize(
    ("name", "letter"),
    [("MSE", "M"), ("SEP", "S"), ("SEC", "C"), ("HSD", "H"), ("HIE", "H"), ("CYX", "C"),
     ("UNK", "X"), ("ZZ9", "X"), ("trp", "W")],
)  # fmt: skip
def test_modified_residues_map_to_parent_type(graph_from_atoms, name, letter):
    graph = graph_from_atoms(replace_atom_fields(CLEAN, 2, residue=name, record="HETATM"))
    assert graph["sequence"] == f"A{letter}DCMKGS"
    assert get_undefined_angles(graph) == get_terminal_angles((0, 7))


def test_modres_record_defines_parent_type(graph_from_text):
    text = "MODRES 1ABC ZZ9 A    2  TYR\n" + format_pdb(
        replace_atom_fields(CLEAN, 2, residue="ZZ9")
    )
    assert graph_from_text(text)["sequence"] == "AYDCMKGS"


@pytest.mark.parametrize("ligand", ["GLU", "SAH"])
def test_ligands_water_and_nucleotides_are_excluded(graph_from_atoms, ligand):
    ligand_atoms = replace_atom_fields(
        select_residues(SECOND, 3), residue=ligand, number=101, record="HETATM"
    )
    others = [
        Atom("CA", "CA", 102, DISTANT_POSITION, element="CA", record="HETATM"),
        Atom("O", "HOH", 3, DISTANT_POSITION + 3, element="O", altloc="A", record="HETATM"),
        Atom("P", "DA", 1, DISTANT_POSITION + 6, chain="B", element="P"),
    ]
    assert_graphs_equal(graph_from_atoms(CLEAN + ligand_atoms + others), graph_from_atoms(CLEAN))


def test_peptide_ligand_after_ter_is_excluded(graph_from_text):
    ligand = replace_atom_fields(
        translate_atoms(select_residues(CLEAN, 7, 8), DISTANT_POSITION), record="HETATM"
    )
    text = format_pdb(select_residues(CLEAN, 1, 2, 3)) + "TER\n" + format_pdb(ligand)
    assert graph_from_text(text)["sequence"] == "AHD"


def edit_pdb_lines(edit):
    return "".join(edit(line, n) + "\n" for n, line in enumerate(format_pdb(CLEAN).splitlines(), 1))


DIALECTS = {
    "entry code in columns 73 to 80": edit_pdb_lines(lambda line, n: f"{line[:72]}1ABC{n + 95:4}"),
    "no elements": edit_pdb_lines(lambda line, _: line[:66]),
    "atom names flush left": edit_pdb_lines(
        lambda line, _: f"{line[:12]}{line[13:16]} {line[16:66]}"
    ),
    "windows": "\ufeff" + format_pdb(CLEAN).replace("\n", "\r\n"),
    "title and empty lines": "A model of Å\n\n" + format_pdb(CLEAN).replace("\n", "\n\n"),
    "two models": "".join(
        f"MODEL     {n:4}\n{format_pdb(translate_atoms(CLEAN, n - 1))}ENDMDL\n" for n in (1, 2)
    ),
    "frames that end with END": (
        f"{format_pdb(CLEAN)}END\n{format_pdb(translate_atoms(CLEAN, 5))}END\n"
    ),
    "four-letter states": format_pdb(
        replace_atom_fields(replace_atom_fields(CLEAN, 3, residue="ASPP"), 1, residue="NALA")
    ),
    "terminal oxygen": format_pdb(CLEAN).replace(" O   SER", " OT1 SER"),
    "gzip": gzip.compress(format_pdb(CLEAN).encode()),
}


@pytest.mark.parametrize("dialect", DIALECTS)
def test_pdb_dialects_match_standard_mmcif(graph_from_text, dialect):
    assert_graphs_equal(
        graph_from_text(DIALECTS[dialect]), graph_from_text(format_mmcif(CLEAN), "model.cif")
    )


@pytest.mark.parametrize("separator", ["", "TER\n"])
@pytest.mark.parametrize(
    ("chain", "segments", "names"),
    [("", ("PROA", "PROB"), ["PROA", "PROB"]), ("", ("", ""), ["", ""]),
     ("P", ("PROA", "PROB"), ["P", "P"]), ("A", ("", ""), ["A", "A"])],
)  # fmt: skip
def test_chains_without_unique_ids_are_separated(
    graph_from_text, separator, chain, segments, names
):
    graph = graph_from_text(
        format_pdb(replace_atom_fields(CLEAN, chain=chain, segment=segments[0]))
        + separator
        + format_pdb(replace_atom_fields(SECOND, chain=chain, segment=segments[1]))
    )
    assert graph["sequence"] == SEQUENCE + "GHDW"
    assert (graph["chain"].tolist(), list(graph["chain_name"])) == ([0] * 8 + [1] * 4, names)
    assert get_undefined_angles(graph) == get_terminal_angles((0, 7), (8, 11))
    np.testing.assert_allclose(graph["pos"], get_ca_positions(CLEAN + SECOND), atol=1e-3)


def test_concatenated_files_keep_all_chains(graph_from_text):
    text = f"{format_pdb(CLEAN)}END\n{format_pdb(replace_atom_fields(SECOND, chain='B'))}END\n"
    assert graph_from_text(text)["sequence"] == SEQUENCE + "GHDW"


def test_legacy_entry_code_is_not_parsed_as_chain_name(graph_from_text):
    graph = graph_from_text(edit_pdb_lines(lambda line, n: f"{line[:21]} {line[22:72]}1ABC{n:4}"))
    assert list(graph["chain_name"]) == [""]


def test_two_letter_chain_ids_are_not_protonation_states(graph_from_text):
    graph = graph_from_text(edit_pdb_lines(lambda line, _: f"{line[:20]}HA{line[22:]}"))
    assert (graph["sequence"], list(graph["chain_name"])) == (SEQUENCE, ["HA"])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("short.pdb", edit_pdb_lines(lambda line, _: line[:54])),
        ("nan.pdb", format_pdb(replace_atom_fields(CLEAN, b_factor=np.nan))),
        ("null.cif", format_mmcif(replace_atom_fields(CLEAN, b_factor=np.nan)).replace("nan", "?")),
        ("none.cif", format_mmcif(CLEAN).replace("B_iso_or_equiv", "other")),
    ],
    ids=lambda value: value[:9],
)
def test_missing_b_factor_defaults_to_zero(graph_from_text, name, text):
    assert graph_from_text(text, name)["b_factor"].tolist() == [0] * 8


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("empty.pdb", "", "no atoms"),
        ("empty.cif", "", "no atoms"),
        ("page.pdb", "<html>Not found</html>", "no atoms"),
        ("page.cif", "<html>Not found</html>", "cannot be read"),
        ("noise.pdb", np.random.default_rng(0).bytes(5000), "no atoms"),
        ("noise.cif", np.random.default_rng(0).bytes(5000), "cannot be read"),
        ("cut.pdb.gz", gzip.compress(format_pdb(CLEAN).encode())[:-20], "cannot be read"),
        ("cut.pdb", format_pdb(CLEAN)[: 79 * 2 + 40], "line 3: .* not a coordinate"),
        ("cut.cif", format_mmcif(CLEAN)[:-20], "cannot be read"),
        ("stars.pdb", format_pdb(CLEAN).replace("   1.458", "********"), "line 2: .*not a coord"),
        (
            "shifted.pdb",
            edit_pdb_lines(lambda line, _: f"{line[:22]} {line[22:]}"),
            "not a coordinate",
        ),
        (
            "nan.pdb",
            format_pdb(replace_atom_fields(CLEAN, 2, pos=DISTANT_POSITION * np.nan)),
            "residue HIS 2 of chain 'A'",
        ),
        ("huge.cif", format_mmcif(translate_atoms(CLEAN, 1e39)), "residue ALA 1 .* coordinates"),
        (
            "twice.cif",
            format_mmcif(CLEAN + translate_atoms(CLEAN, DISTANT_POSITION)),
            "ALA 1 .* listed twice",
        ),
        (
            "code.pdb",
            format_pdb(replace_atom_fields(CLEAN, 2, insertion_code="*")),
            "insertion code",
        ),
        (
            "water.pdb",
            format_pdb([Atom("O", "HOH", 1, DISTANT_POSITION, record="HETATM")]),
            "no protein",
        ),
    ],
    ids=lambda value: str(value)[:11],
)
def test_invalid_input_error_reports_file_and_cause(graph_from_text, name, text, cause):
    with pytest.raises(GraphRecordError, match=f"{name}: .*{cause}"):
        graph_from_text(text, name)
