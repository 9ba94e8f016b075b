"""Headers, sequences, partners, assemblies and the less usual formats, on generated structures."""

import gzip
import json
import math
import re
from pathlib import Path

import numpy as np
import pytest

from graphrecord import GraphRecordError, Reader
from graphrecord import transforms as T
from graphrecord.commands.convert import main
from graphrecord.convert.protein import read_graph, read_graphs
from tools.make_fixtures import (
    HELIX,
    STRAND,
    Atom,
    build_peptide,
    format_mmcif,
    format_pdb,
    generate_complex_files,
)

FIXTURES = Path(__file__).parents[2] / "fixtures"
FIRST = build_peptide("AHDCMKGS", [HELIX] * 8)
SECOND = build_peptide("GIDW", [STRAND] * 4, chain="B", origin=(0, 0, 30))


def make_hetero_atom(name, residue, number, pos, element, chain="A"):
    return Atom(name, residue, number, np.array(pos, float), chain, element, record="HETATM")


ETHANOL = [
    make_hetero_atom("C1", "EOH", 101, (0, 0, 4.5), "C"),
    make_hetero_atom("C2", "EOH", 101, (0, 1.5, 4.5), "C"),
    make_hetero_atom("O", "EOH", 101, (1.3, 2, 4.5), "O"),
]
ZINC = [make_hetero_atom("ZN", "ZN", 102, (0, 0, 27), "ZN", "B")]
WATER = [make_hetero_atom("O", "HOH", 103, (1.3, 2, 7.2), "O")]
DINUCLEOTIDE = [
    Atom(name, residue, number, np.array([1.5 * (3 * number + step - 3), 0, 34]), "C", name[0])
    for number, residue in enumerate(["DG", "DT"], 1)
    for step, name in enumerate(["P", "C3'", "O3'"])
]
COMPLEX = FIRST + SECOND + DINUCLEOTIDE + ETHANOL + ZINC + WATER
ALL_PARTNERS = "ligands,ions,nucleic,water"


def decode_categories(graph, name):
    return [graph.schema[name].vocabulary[code] for code in graph[name]]


def format_seqres(names, chain="A"):
    rows = [names[start : start + 13] for start in range(0, len(names), 13)]
    return "".join(
        f"SEQRES {n:3} {chain} {len(names):4}  {' '.join(row)}\n" for n, row in enumerate(rows, 1)
    )


def get_residue_names(sequence):
    return [a.residue for a in build_peptide(sequence, [HELIX] * len(sequence)) if a.name == "CA"]


def test_complex_fixtures_are_up_to_date():
    files = [path for path in (FIXTURES / "pdbbind").rglob("*") if path.is_file()]
    assert {
        str(path.relative_to(FIXTURES)): path.read_text() for path in files
    } == generate_complex_files()


def test_summary_reports_excluded_molecules_and_models(write_input_file, tmp_path, capsys):
    path = write_input_file(f"MODEL        1\n{format_pdb(COMPLEX)}ENDMDL\n" * 3)
    assert main([str(path), "-o", str(tmp_path / "a")]) == 0
    stderr = capsys.readouterr().err
    for count, option in [
        ("1 ligand", "--keep ligands"),
        ("1 ion", "--keep ions"),
        ("2 nucleotides", "--keep nucleic"),
        ("2 further models", "--per-model"),
    ]:
        assert re.search(rf"{count}\b.*{option}", stderr)
    assert main([str(path), "-o", str(tmp_path / "b"), "--per-model", "--keep", ALL_PARTNERS]) == 0
    assert "Left out" not in capsys.readouterr().err


@pytest.mark.parametrize(("serialize", "name"), [(format_pdb, "a.pdb"), (format_mmcif, "a.cif")])
def test_partners_are_stored_as_nodes_or_as_separate_set(write_input_file, serialize, name):
    path = write_input_file(serialize(COMPLEX), name)
    (atoms,) = read_graphs(path, nodes="atoms", keep=ALL_PARTNERS)
    count, types = len(FIRST + SECOND), ["DNA"] * 6 + ["ligand"] * 3 + ["ion", "water"]
    assert decode_categories(atoms, "molecule_type") == ["protein"] * count + types
    assert [atoms["component_name"][row] for row in atoms["residue"]] == [
        a.residue for a in COMPLEX
    ]
    assert [atoms["chain_name"][c] for c in atoms["chain"][atoms["residue"]]] == [
        atom.chain for atom in COMPLEX
    ]
    assert atoms["sequence"] == "AHDCMKGSGIDWgt..."
    assert atoms["sequence_position"][12:].tolist() == [0, 1, -1, -1, -1]
    bonds = {(0, 1), (1, 2), (2, 3), (3, 4), (4, 5), (6, 7), (7, 8)}
    bonds |= {(second, first) for first, second in bonds}
    partner_edges = atoms["edge_index"][:, (atoms["edge_index"] >= count).any(axis=0)] - count
    assert set(map(tuple, partner_edges.T.tolist())) == bonds

    (residue_graph,) = read_graphs(path, keep=ALL_PARTNERS)
    assert decode_categories(residue_graph, "molecule_type") == types
    assert residue_graph["component_name"] == ["DG", "DT", "EOH", "ZN", "HOH"]
    assert residue_graph["partner_element"].tolist() == [15, 6, 8, 15, 6, 8, 6, 6, 8, 30, 8]
    assert set(map(tuple, residue_graph["partner_bond"].T.tolist())) == bonds
    np.testing.assert_array_equal(residue_graph["partner_pos"], atoms["pos"][count:])
    np.testing.assert_array_equal(residue_graph["x"], read_graph(path)["x"])
    assert read_graphs(path, keep="ions")[0]["component_name"] == ["ZN"]
    assert (
        read_graphs(write_input_file(format_pdb(FIRST)), keep=ALL_PARTNERS)[0].schema
        == residue_graph.schema
    )


def test_per_chain_keeps_molecules_in_contact_with_chain(write_input_file):
    path = write_input_file(format_pdb(COMPLEX))
    first, second = read_graphs(path, per_chain=True, keep="ligands,ions,nucleic")
    assert (first["component_name"], first["chain_name"]) == (["EOH"], ["A"])
    assert (second["component_name"], second["chain_name"]) == (["DG", "DT", "ZN"], ["B", "C"])
    (selected,) = read_graphs(path, chains="A,C", keep="nucleic")
    assert selected["chain_sequence"] == ["AHDCMKGS", "gt"]


def test_pocket_keeps_complete_residues_near_ligand(write_input_file):
    path = write_input_file(format_pdb(COMPLEX))
    (pocket,) = read_graphs(path, nodes="atoms", keep="ligands,ions,water", pocket=5)
    nearby_residues = {a.number for a in FIRST for b in ETHANOL if math.dist(a.pos, b.pos) <= 5}
    assert 0 < len(nearby_residues) < 8
    kept = [atom for atom in FIRST if atom.number in nearby_residues] + ETHANOL + WATER
    np.testing.assert_allclose(pocket["pos"], [atom.pos for atom in kept], atol=1e-3)
    assert pocket["chain_sequence"] == ["AHDCMKGS"]
    with pytest.raises(GraphRecordError, match="no residue is within 1 Å"):
        read_graphs(path, keep="ligands", pocket=1)
    with pytest.raises(GraphRecordError, match="has no ligand"):
        read_graphs(write_input_file(format_pdb(FIRST)), keep="ligands", pocket=6)


def test_nucleic_acid_without_protein_requires_atom_nodes(write_input_file):
    path = write_input_file(format_pdb(DINUCLEOTIDE))
    with pytest.raises(GraphRecordError, match=r"no protein.*--nodes atoms --keep nucleic"):
        read_graph(path)
    (graph,) = read_graphs(path, nodes="atoms", keep="nucleic", per_chain=True)
    assert (graph["id"], graph["sequence"], graph.num_edges) == ("model_C", "gt", 10)


def test_simulation_ion_elements_are_inferred(write_input_file):
    names = ["SOD", "CLA", "NA", "CA"]
    ions = [Atom(name, name, 20 + n, np.full(3, 40.0 + 5 * n)) for n, name in enumerate(names)]
    text = "".join(line[:66] + "\n" for line in format_pdb(FIRST + ions).splitlines())
    assert read_graphs(write_input_file(text), keep="ions")[0]["partner_element"].tolist() == [
        11,
        17,
        11,
        20,
    ]


def test_malformed_line_is_rejected_only_if_its_atom_is_kept(write_input_file):
    shifted = [line[:22] + " " + line[22:] for line in format_pdb(ZINC + WATER).splitlines(True)]
    path = write_input_file(format_pdb(FIRST + ETHANOL) + "".join(shifted))
    assert read_graphs(path, keep="ligands")[0]["component_name"] == ["EOH"]
    with pytest.raises(GraphRecordError, match="atom ZN in residue ZN"):
        read_graphs(path, keep="ions")


HEADER = f"""\
HEADER    {"HYDROLASE":40}19-MAY-97   1ABC
EXPDTA    X-RAY DIFFRACTION; NEUTRON DIFFRACTION
REMARK   2 RESOLUTION.    1.90 ANGSTROMS.
REMARK 200 STARTING MODEL: ALPHAFOLD
"""
CATEGORIES = """\
_pdbx_database_status.recvd_initial_deposition_date 1997-05-19
loop_
_exptl.method
'X-RAY DIFFRACTION' 'NEUTRON DIFFRACTION'
_refine.ls_d_res_high 1.897
"""


def test_header_fields_are_parsed(write_input_file):
    for path in (
        write_input_file(HEADER + format_pdb(FIRST)),
        write_input_file(format_mmcif(FIRST) + CATEGORIES, "model.cif"),
    ):
        (graph,) = read_graphs(path, per_chain=True, per_model=True)
        assert (graph["id"], graph["entry"]) == ("model_model1_A", "model")
        assert graph["method"] == "X-RAY DIFFRACTION; NEUTRON DIFFRACTION"
        assert (graph["resolution"], graph["deposited"]) == (np.float32(1.9), "1997-05-19")
        assert not graph["b_factor_is_plddt"]
    headerless = read_graph(write_input_file(format_pdb(FIRST)))
    assert math.isnan(headerless["resolution"])
    assert (headerless["method"], headerless["deposited"], headerless["b_factor_is_plddt"]) == (
        "",
        "",
        False,
    )


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.pdb", "TITLE     ESMFOLD V1 PREDICTION\n" + format_pdb(FIRST)),
        ("AF-P12345-F1-model_v4.pdb", format_pdb(FIRST)),
        ("job_unrelaxed_rank_001_alphafold2_model_3.pdb", format_pdb(FIRST)),
        ("a.cif", format_mmcif(FIRST) + "_ma_qa_metric.type pLDDT\n"),
    ],
    ids=lambda value: value[:8],
)
def test_predicted_models_are_marked(write_input_file, name, text):
    assert read_graph(write_input_file(text, name))["b_factor_is_plddt"]


@pytest.mark.parametrize("seed", range(12))
def test_residues_align_to_seqres_regardless_of_numbering(write_input_file, seed):
    rng = np.random.default_rng(seed)
    full_sequence = "".join(rng.choice(list("ACDEFHIKLMNPQRSTVWY"), 60))
    observed_indices = [
        *range(rng.integers(5), 18),
        *range(rng.integers(20, 25), 38),
        *range(44, 55),
    ]
    numbers = [
        np.arange(60) + 1,
        np.arange(60) + 100,
        np.cumsum(np.isin(range(60), observed_indices)),
    ][seed % 3]
    modelled = full_sequence if seed < 6 else f"{full_sequence[:30]}G{full_sequence[31:]}"
    atoms = [
        atom._replace(number=numbers[atom.number - 1])
        for atom in build_peptide(modelled, [HELIX] * 60)
        if atom.number - 1 in observed_indices
    ]
    graph = read_graph(
        write_input_file(format_seqres(get_residue_names(full_sequence)) + format_pdb(atoms))
    )
    assert (graph["chain_sequence"], graph["sequence_position"].tolist()) == (
        [modelled],
        observed_indices,
    )


@pytest.mark.parametrize("header", ["", format_seqres(get_residue_names("WWWWYYYYPPPP"))])
def test_gap_length_uses_residue_numbers_without_matching_seqres(write_input_file, header):
    graph = read_graph(
        write_input_file(header + format_pdb(a for a in FIRST if a.number not in (1, 4, 5)))
    )
    assert graph["chain_sequence"] == ["HDXXKGS"]
    assert graph["sequence_position"].tolist() == [0, 1, 4, 5, 6]


def test_mmcif_label_seq_id_locates_residues_in_repeat(write_input_file):
    sequence_rows = "".join(f"1 {n} ALA\n" for n in range(1, 11))
    entity = "_entity.id 1\n_entity.type polymer\n_struct_asym.id A\n_struct_asym.entity_id 1\n"
    entity += "loop_\n_entity_poly_seq.entity_id\n_entity_poly_seq.num\n_entity_poly_seq.mon_id\n"
    text = format_mmcif(build_peptide("AAA", [HELIX] * 3, first_number=5))
    graph = read_graph(
        write_input_file(
            re.sub(r" (\d) A 1\n", r" 10\1 A 1\n", text) + entity + sequence_rows, "a.cif"
        )
    )
    assert graph["residue_number"].tolist() == [105, 106, 107]
    assert (graph["chain_sequence"], graph["sequence_position"].tolist()) == (["A" * 10], [4, 5, 6])


def format_remark_350(shifts):
    lines = ["BIOMOLECULE: 1", "APPLY THE FOLLOWING TO CHAINS: A"] + [
        f"  BIOMT{row + 1}{n:4}{row == 0:10.6f}{row == 1:10.6f}{row == 2:10.6f}{shift:15.5f}"
        for n, shift in enumerate(shifts, 1)
        for row in range(3)
    ]
    return "".join(f"REMARK 350 {line}\n" for line in lines)


def format_assembly_categories(expression, shifts):
    tags = [f"matrix[{i}][{j}]" for i in "123" for j in "123"] + [f"vector[{i}]" for i in "123"]
    return (
        "_pdbx_struct_assembly_gen.assembly_id 1\n_pdbx_struct_assembly_gen.asym_id_list A\n"
        f"_pdbx_struct_assembly_gen.oper_expression '{expression}'\nloop_\n"
        + "".join(f"_pdbx_struct_oper_list.{tag}\n" for tag in ["id", *tags])
        + "".join(f"{n} 1 0 0 0 1 0 0 0 1 {s} {s} {s}\n" for n, s in enumerate(shifts, 1))
    )


def test_assembly_is_equal_across_formats(write_input_file):
    atoms, shifts = FIRST + ETHANOL, [0, 40, 20, 60]
    copies = [format_pdb(atom._replace(pos=atom.pos + shift) for atom in atoms) for shift in shifts]
    paths = [
        write_input_file(format_remark_350(shifts) + format_pdb(atoms + SECOND)),
        write_input_file(
            format_mmcif(atoms + SECOND) + format_assembly_categories("(1-2)(1,3)", [0, 20, 40]),
            "a.cif",
        ),
        write_input_file("".join(f"MODEL\n{copy}ENDMDL\n" for copy in copies), "a.pdb1"),
    ]
    first = read_graphs(write_input_file(format_pdb(FIRST), "first.pdb"))[0]["pos"]
    for path in paths:
        (graph,) = read_graphs(path, assembly=1, keep="ligands")
        assert graph["chain_name"] == ["A"] * 4
        assert graph["component_chain"].tolist() == [0, 1, 2, 3]
        np.testing.assert_allclose(graph["pos"], np.vstack([first + s for s in shifts]), atol=2e-3)
        assert read_graphs(path, assembly=1, per_chain=True)[3]["id"] == f"{path.stem}_A.4"
        with pytest.raises(GraphRecordError, match=r"no assembly '?2"):
            read_graphs(path, assembly=2)


def test_ion_on_symmetry_axis_is_deduplicated(write_input_file):
    ion = make_hetero_atom("ZN", "ZN", 102, (0, 0, -9), "ZN")
    twofold_rotation = format_remark_350([0, 0]).replace("2  1.000000", "2 -1.000000")
    twofold_rotation = twofold_rotation.replace("2  0.000000  1.000000", "2  0.000000 -1.000000")
    (graph,) = read_graphs(
        write_input_file(twofold_rotation + format_pdb([*FIRST, ion])), assembly=1, keep="ions"
    )
    assert (graph.num_nodes, graph["component_name"]) == (16, ["ZN"])


def test_assembly_exceeding_memory_limit_is_rejected(write_input_file):
    text = format_mmcif(FIRST) + format_assembly_categories("(1-50)" * 8, range(50))
    with pytest.raises(
        GraphRecordError, match=r"a\.cif: Assembly 1, of 1,523,437,500,000,000 atoms"
    ):
        read_graphs(write_input_file(text, "a.cif"), assembly=1)


def edit_pdb_lines(edit, atoms=FIRST):
    return "".join(edit(line) + "\n" for line in format_pdb(atoms).splitlines())


def format_mmcif_columns(*names):
    lines = format_mmcif(FIRST).splitlines()
    tags = [line for line in lines if line.startswith("_")]
    indices = [tags.index(f"_atom_site.{name}") for name in names]
    rows = [[line.split()[index] for index in indices] for line in lines[2 + len(tags) :]]
    return "\n".join(["data_a", "loop_", *(tags[i] for i in indices), *map(" ".join, rows)])


UNUSED_CATEGORIES = (
    "loop_\n_citation.id\n_citation.title\n1\n_audit.note 'it is open\n_cell.a 1\n_cell.a 2\n"
)
MULTILINE_TEXT = "_entity.details\n;A text\n_atom_site.id that looks like a tag\n;\n"
FORMAT_VARIANTS = {
    "serials.pdb": edit_pdb_lines(lambda line: f"ATOM  1{int(line[6:11]):05}{line[11:]}"),
    "columns.pqr": edit_pdb_lines(lambda line: f"{line[:54]} -0.3000 1.8500"),
    "spaces.pqr": edit_pdb_lines(lambda line: " ".join([*line[:54].split(), "-0.3", "1.85"])),
    "types.pdbqt": edit_pdb_lines(lambda line: f"{line[:66]}    -0.271 {line[77].strip('C')}A"),
    "d1abc.1": format_pdb(FIRST),
    "mmcif": "# no extension\n" + format_mmcif(FIRST),
    "unused.cif": format_mmcif(FIRST).replace(
        "loop_\n", UNUSED_CATEGORIES + MULTILINE_TEXT + "loop_\n"
    )
    + UNUSED_CATEGORIES,
    "minimal.cif": format_mmcif_columns(
        "label_atom_id", "label_comp_id", "auth_seq_id", "Cartn_x", "Cartn_y", "Cartn_z"
    ),
    "long.cif": format_mmcif(atom._replace(chain="heavy_chain") for atom in FIRST),
}


@pytest.mark.parametrize("name", FORMAT_VARIANTS)
def test_format_variants_match_standard_pdb(write_input_file, name):
    (graph,) = read_graphs(write_input_file(FORMAT_VARIANTS[name], name), nodes="atoms")
    (expected,) = read_graphs(write_input_file(format_pdb(FIRST)), nodes="atoms")
    for field in "x", "pos", "element", "edge_index", "residue_number", "sequence":
        np.testing.assert_array_equal(graph[field], expected[field], field)
    assert graph["chain_name"] == [{"minimal.cif": "", "long.cif": "heavy_chain"}.get(name, "A")]
    assert graph["b_factor"].any() == (not name.endswith((".pqr", "minimal.cif")))


def test_atom_site_parse_error_reports_original_line_number(write_input_file):
    text = (
        format_mmcif(FIRST)
        .replace("loop_\n", UNUSED_CATEGORIES + "loop_\n")
        .replace("ATOM 3 ", "ATOM '3 ")
    )
    line = text[: text.index("'3")].count("\n") + 1
    with pytest.raises(GraphRecordError, match=rf"cannot be read .*:{line}:"):
        read_graph(write_input_file(text, "a.cif"))


@pytest.mark.parametrize(("number_offset", "expected_chains"), [(51, ["A"]), (-9, ["A", "A"])])
def test_segment_splits_chain_only_if_residue_numbers_decrease(
    write_input_file, number_offset, expected_chains
):
    atoms = [atom._replace(segment="A") for atom in FIRST]
    atoms += [a._replace(chain="A", segment="B", number=a.number + number_offset) for a in SECOND]
    assert read_graph(write_input_file(format_pdb(atoms)))["chain_name"] == expected_chains


def test_modified_residues_map_to_parent_type_without_modres(write_input_file):
    renamed = {2: "HY3", 4: "CSP"}
    atoms = [atom._replace(residue=renamed.get(atom.number, atom.residue)) for atom in FIRST]
    assert read_graph(write_input_file(format_pdb(atoms)))["sequence"] == "APDCMKGS"


def make_chain_record(name, length, by_atom=True):
    atoms = build_peptide("G" * length, [HELIX] * length)
    backbone = np.array([atom.pos for atom in atoms]).reshape(length, 4, 3).round(3)
    backbone[1], backbone[3, 3] = np.nan, np.nan
    coords = dict(zip(["N", "CA", "C", "O"], backbone.swapaxes(0, 1).tolist(), strict=True))
    sequence = ("ACDEF" * length)[:length]
    return {"seq": sequence, "coords": coords if by_atom else backbone.tolist(), "name": name}


def test_chain_set_preserves_positions_of_missing_residues(write_input_file):
    record = make_chain_record("12as.B", 5)
    (graph,) = read_graphs(write_input_file(json.dumps(record) + "\n", "set.jsonl"), per_chain=True)
    assert (graph["id"], graph["entry"], graph["chain_name"]) == ("12as.B", "12as", ["B"])
    assert (graph["sequence"], graph["chain_sequence"]) == ("ADEF", ["ACDEF"])
    assert graph["sequence_position"].tolist() == [0, 2, 3, 4]
    assert np.argwhere(~graph["backbone_mask"]).tolist() == [[2, 3]]
    np.testing.assert_allclose(graph["pos"], np.array(record["coords"]["CA"])[[0, 2, 3, 4]])


@pytest.fixture(scope="module")
def records():
    """Enough records for more than two tasks, with braces and quotes inside strings."""
    record = make_chain_record("", 20) | {"note": '"}{\\' * 5000}
    return [record | {"name": f"chain{n}"} for n in range(45)]


@pytest.mark.parametrize(
    ("name", "serialize"),
    [
        ("a.jsonl", lambda rows: "\ufeff" + "\r\n\r\n".join(map(json.dumps, rows)) + "\n\n"),
        ("a.json", json.dumps),
        ("pretty.json", lambda rows: json.dumps(rows, indent=1)),
        ("a.json.gz", lambda rows: gzip.compress(json.dumps(rows).encode(), 1)),
    ],
    ids=["lines", "list", "pretty", "gzip"],
)
def test_large_chain_set_yields_each_chain_once(write_input_file, records, name, serialize):
    graphs = read_graphs(write_input_file(serialize(records), name), lean=True)
    assert [graph["id"] for graph in graphs] == [record["name"] for record in records]


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize("end", [-1, -40])
def test_truncated_chain_list_is_rejected(write_input_file, compress, end):
    text = json.dumps([make_chain_record(name, 5, by_atom=False) for name in "ab"]).encode()
    with pytest.raises(GraphRecordError, match=r"a\.json: .*(truncated|not valid)"):
        read_graphs(write_input_file(compress(text[:end]), "a.json"))


def test_skip_bad_skips_only_invalid_chain(write_input_file, tmp_path, capsys):
    valid, invalid = make_chain_record("1abcA", 5), make_chain_record("2abcA", 5) | {"seq": "AA"}
    lines = [
        json.dumps(valid),
        json.dumps(invalid),
        '{"seq": ',
        json.dumps(valid | {"name": "3abcA"}),
    ]
    write_input_file("\n".join(lines), "chain_set.jsonl")
    write_input_file('{"train": ["1abcA"]}', "chain_set_splits.json")
    arguments = [str(tmp_path), "-o", str(tmp_path / "out"), "--workers", "1"]
    assert main(arguments) == 2
    assert f"byte {len(lines[0]) + 1}: '2abcA' needs 'coords'" in capsys.readouterr().err
    assert main([*arguments, "--skip-bad"]) == 0
    assert Reader(tmp_path / "out").column("id") == ["1abcA", "3abcA"]


@pytest.mark.parametrize("options", [[], ["--all-atoms", "--keep", ALL_PARTNERS, "--per-chain"]])
def test_transforms_restore_fields_omitted_by_lean(write_input_file, tmp_path, options):
    inputs = [
        str(FIXTURES / "structures"),
        str(write_input_file(format_pdb(COMPLEX))),
        "--workers",
        "1",
    ]
    assert main([*inputs, "-o", str(tmp_path / "lean"), "--lean", *options]) == 0
    assert main([*inputs, "-o", str(tmp_path / "full"), *options]) == 0
    lean, full = Reader(tmp_path / "lean"), Reader(tmp_path / "full")
    assert not any(graph.num_edges for graph in lean)  # Partner bonds are not counted as edges.
    assert set(full.schema) - set(lean.schema) == {"x", "pos", "edge_index", "edge_attr"}
    assert [T.ResidueFeatures()(T.KNNGraph(30)(graph)) for graph in lean] == list(full)


@pytest.mark.parametrize(
    "options",
    [{"keep": "ligand"}, {"pocket": 6}, {"pocket": -1, "keep": "ligands"}, {"ligand": "a.cif"},
     {"assembly": 0}, {"lean": True, "radius": 8}, {"lean": True, "nodes": "atoms"}],
    ids=str,
)  # fmt: skip
def test_invalid_option_error_names_option(write_input_file, options):
    with pytest.raises(GraphRecordError, match=next(iter(options))):
        read_graphs(write_input_file(format_pdb(FIRST)), **options)
