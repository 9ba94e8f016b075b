"""Elements, residue classes, pLDDT, poses and ids, in files as real programs write them."""

import json
import shutil
import uuid

import fsspec
import numpy as np
import pytest

from graphrecord import GraphRecordError, Reader, convert_files
from graphrecord.convert.protein import read_graph, read_graphs, read_structures
from tools.make_fixtures import HELIX, Atom, build_peptide, format_mmcif, format_pdb

PEPTIDE = build_peptide("AHDS", [HELIX] * 4)
PROTEIN = format_pdb(PEPTIDE) + "TER\n"
ALL_PARTNERS = "ligands,ions,nucleic,water"
PLDDT = np.array([45.5, 70, 88, 93.75], np.float32)


def build_residue(name, atoms, record="ATOM", number=9):
    """`atoms` has the form "NAME:ELEMENT NAME ...". They form a line of 1.5 Å bonds."""
    return [
        Atom(atom_name, name, number, np.array([1.5 * index, 0, 9]), "B", element, record=record)
        for index, (atom_name, _, element) in enumerate(a.partition(":") for a in atoms.split())
    ]


def format_pdbqt(atoms):
    lines = format_pdb(atom._replace(element="") for atom in atoms).splitlines()
    return "".join(
        f"{line[:66]}     0.000 {a.element}\n" for line, a in zip(lines, atoms, strict=True)
    )


@pytest.mark.parametrize(
    ("name", "atoms", "expected_type", "expected_elements"),
    [
        ("LIG", "C1 Cl2 BR3 CA4 HG5", "ligand", [6, 17, 35, 6]),
        ("LIG", "PT1:PT CA:CA", "ligand", [78, 20]),
        ("UNK", "C:C C:C O:O", "ligand", [6, 6, 8]),
        ("UNK", "CA:C C2:C N3:N", "ligand", [6, 6, 7]),
        ("SOD", "SOD:S", "ion", [11]),
        ("NH4", "NH4", "ion", [7]),
        ("I", "I:I", "ion", [53]),
        ("OPC", "O H1 H2 EPW", "water", [8]),
        ("TIP4", "OH2 OM H1 H2", "water", [8]),
        ("ZZ9", "OW HW1 HW2 MW", "water", [8]),
        ("DADE", "P O5* C5*", "DNA", [15, 8, 6]),
    ],
)
def test_atoms_decide_element_and_molecule_type(
    write_input_file, name, atoms, expected_type, expected_elements
):
    path = write_input_file(PROTEIN + format_pdb(build_residue(name, atoms)))
    (graph,) = read_graphs(path, keep=ALL_PARTNERS)
    assert graph["partner_element"].tolist() == expected_elements
    assert {graph.schema["molecule_type"].vocabulary[code] for code in graph["molecule_type"]} == {
        expected_type
    }
    assert read_graph(path)["sequence"] == "AHDS"


@pytest.mark.parametrize(
    ("residue_name", "atom_name", "columns_77_to_79", "expected_element"),
    [
        ("LIG", "FE1 ", " F ", 26),
        ("LIG", "FE1 ", "F  ", 26),
        ("LIG", "FE1 ", " FE", 26),
        ("LIG", " FE1", " F ", 9),
        ("LIG", "SE  ", " S ", 34),
        ("LIG", " SE ", " S ", 16),
        ("LIG", "CL2 ", " C ", 17),
        ("LIG", "CL2 ", " N ", 7),
        ("LIG", "CL21", " C ", 6),
        ("LIG", "CD1 ", " C ", 6),
        ("HEM", " FE ", " F ", 26),
        ("MSE", " SE ", " S ", 34),
    ],
)
def test_truncated_element_is_completed_from_atom_name(
    write_input_file, residue_name, atom_name, columns_77_to_79, expected_element
):
    atoms = build_residue(residue_name, "N:N CA:C C:C X:C", "HETATM")
    *lines, last_line = format_pdb(atoms).splitlines()
    lines.append(last_line[:12] + atom_name + last_line[16:76] + columns_77_to_79)
    path = write_input_file(PROTEIN + "\n".join(lines) + "\n")
    (graph,) = read_graphs(path, nodes="atoms", keep=ALL_PARTNERS)
    assert graph["element"][-4:].tolist() == [7, 6, 6, expected_element]


def test_misread_symbols_in_amino_acids_are_corrected(write_input_file):
    atoms = [*PEPTIDE, PEPTIDE[-1]._replace(name="HG", pos=PEPTIDE[-1].pos + 1)]
    text = format_mmcif(atom._replace(element=atom.name.replace("CB", "C")) for atom in atoms)
    (structure,) = read_structures(write_input_file(text, "a.cif"), hydrogens=True)
    assert structure.atoms.element.tolist() == [7, 6, 6, 8, 6] * 4 + [1]


@pytest.mark.parametrize("blank_line_count", [0, 100_000])
def test_unknown_element_error_names_line_only_if_atom_is_kept(write_input_file, blank_line_count):
    text = "\n" * blank_line_count + PROTEIN + format_pdb(build_residue("LIG", "C1 J2"))
    assert read_graph(write_input_file(text)).num_nodes == 4
    with pytest.raises(
        GraphRecordError, match=f"line {blank_line_count + 23}: atom J2 .* no element"
    ):
        read_graphs(write_input_file(text), keep="ligands")


def test_unknown_element_error_names_line_of_mmcif_file(write_input_file):
    text = format_mmcif([*PEPTIDE, *build_residue("LIG", "C1:C J2:? C3:C", "HETATM")])
    line_number = text.count("\n", 0, text.index("J2")) + 1
    with pytest.raises(GraphRecordError, match=f"line {line_number}: atom J2 .* no element"):
        read_graphs(write_input_file(text, "a.cif"), keep="ligands")


@pytest.mark.parametrize(
    ("name", "text"), [("a.pqr", PROTEIN), ("a.cif", format_mmcif(PEPTIDE))], ids=["pqr", "cif"]
)
def test_carriage_returns_end_lines(write_input_file, name, text):
    expected = read_graph(write_input_file(text, name))
    assert read_graph(write_input_file(text.replace("\n", "\r"), name)) == expected


@pytest.mark.parametrize(("side_chain", "letter"), [("C3", "S"), ("CB", "H")])
def test_hse_is_homoserine_or_histidine(write_input_file, side_chain, letter):
    atoms = [
        atom._replace(residue="HSE", name=atom.name.replace("CB", side_chain))
        if atom.number == 2
        else atom
        for atom in PEPTIDE
    ]
    graph = read_graph(
        write_input_file("SEQRES   1 A    5  ALA HSE ASP SER HSE\n" + format_pdb(atoms))
    )
    assert graph["chain_sequence"] == [f"A{letter}DS{letter}"]


@pytest.mark.parametrize(("name", "model_count"), [("a.pdb", 1), ("a.pdb", 2), ("a.pdb1", 2)])
def test_ligand_after_last_endmdl_is_in_each_graph_once(write_input_file, name, model_count):
    ligand = format_pdb(build_residue("LIG", "C1:C O2:O", "HETATM"))
    path = write_input_file(f"MODEL        1\n{PROTEIN}ENDMDL\n" * model_count + ligand, name)
    graphs = read_graphs(path, keep="ligands", per_model=True)
    assert [graph["component_name"] for graph in graphs] == [["LIG"]] * (
        1 if name == "a.pdb1" else model_count
    )


def replace_b_factors(values):
    return [atom._replace(b_factor=values[atom.number - 1]) for atom in PEPTIDE]


def test_plddt_fraction_is_scaled_but_b_factor_is_not(write_input_file):
    text = format_pdb(replace_b_factors([0.45, 0.7, 0.88, 1]))
    assert read_graph(write_input_file("PARENT N/A\n" + text))["b_factor"].tolist() == [
        45,
        70,
        88,
        100,
    ]
    assert read_graph(write_input_file(text))["b_factor"].max() == 1
    placeholder = read_graph(
        write_input_file("PARENT N/A\n" + format_pdb(replace_b_factors([1] * 4)))
    )
    assert not placeholder["b_factor_is_plddt"]


@pytest.mark.parametrize("divisor", [1, 100])
def test_local_metric_replaces_placeholder_b_factors(write_input_file, divisor):
    text = format_mmcif(replace_b_factors([1] * 4))
    text += "loop_\n_ma_qa_metric.id\n_ma_qa_metric.type\n1 RMSD\n2 pLDDT\nloop_\n"
    for tag in "model_id", "label_asym_id", "label_seq_id", "metric_id", "metric_value":
        text += f"_ma_qa_metric_local.{tag}\n"
    for number, value in enumerate(PLDDT.tolist(), 1):
        text += f"1 A {number} 2 {value / divisor}\n1 A {number} 1 3.5\n"
    (graph,) = read_graphs(write_input_file(text, "a.cif"), all_atoms=True)
    assert graph["b_factor_is_plddt"]
    np.testing.assert_array_equal(graph["atom_b_factor"], PLDDT.repeat(5))


def test_resolution_may_start_with_decimal_point(write_input_file):
    path = write_input_file(format_mmcif(PEPTIDE) + "_refine.ls_d_res_high .98\n", "a.cif")
    assert read_graph(path)["resolution"] == np.float32(0.98)


@pytest.mark.parametrize("atom_names", [["N", "CA", "C", "O"], ["CA"]])
def test_proteinmpnn_entry_has_all_chains(write_input_file, convert, atom_names):
    record = {"name": "1abc", "num_of_chains": 2, "seq": "A-DSGHKL"}
    for chain, sequence in ("A", "A-DS"), ("B", "GHKL"):
        coordinates = {
            name: np.array([a.pos for a in PEPTIDE if a.name == name]) for name in atom_names
        }
        for values in coordinates.values():
            values[[letter == "-" for letter in sequence]] = np.nan
        record[f"seq_chain_{chain}"] = sequence
        record[f"coords_chain_{chain}"] = {
            f"{name}_chain_{chain}": (values[:, None] if len(atom_names) == 1 else values).tolist()
            for name, values in coordinates.items()
        }
    path = write_input_file(json.dumps(record), "parsed_pdbs.jsonl")
    (graph,) = convert(path)
    assert (graph["id"], graph["chain_sequence"]) == ("1abc", ["AXDS", "GHKL"])
    assert graph["sequence_position"].tolist() == [0, 2, 3, 0, 1, 2, 3]
    np.testing.assert_allclose(graph["pos"][3:], coordinates["CA"], atol=1e-5)
    assert [chain["id"] for chain in read_graphs(path, per_chain=True)] == ["1abc_A", "1abc_B"]


@pytest.mark.parametrize("location", ["directory", "archive", "url"])
def test_ids_come_from_directories_and_poses_from_wildcards(tmp_path, location):
    pose = format_pdbqt(build_residue("UNL", "C:A C:CG0 O:OA G:G0"))
    for name in "1abc__1.A", "2abc__1.B":
        (directory := tmp_path / "in" / name).mkdir(parents=True)
        (directory / "receptor.pdb").write_text(PROTEIN)
        (directory / f"{name}_out.pdbqt").write_text(f"MODEL 1\nROOT\n{pose}ENDROOT\nENDMDL\n" * 3)
    source = tmp_path / "in"
    if location == "archive":
        source = shutil.make_archive(tmp_path / "in", "tar", source)
    elif location == "url":
        source = f"memory://{uuid.uuid4().hex}"
        fsspec.filesystem("memory").put(str(tmp_path / "in"), source, recursive=True)
    with pytest.raises(GraphRecordError, match="--id-from-directory"):
        convert_files(source, tmp_path / "out", ligand="*.pdbqt", workers=1)
    summary = convert_files(
        source, tmp_path / "out", ligand="*.pdbqt", id_from_directory=True, workers=1
    )
    graphs = list(Reader(tmp_path / "out"))
    assert [graph["id"] for graph in graphs] == ["1abc__1.A", "2abc__1.B"]
    assert graphs[1]["partner_element"].tolist() == [6, 6, 8]
    assert graphs[1]["partner_bond"].tolist() == [[1, 0, 2, 1], [0, 1, 1, 2]]
    assert (summary.omitted["further ligand pose"], summary.left_out) == (4, [])


def test_top_level_archive_member_takes_id_from_archive(tmp_path, convert):
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "model.pdb").write_text(PROTEIN)
    archives = [shutil.make_archive(tmp_path / name, "zip", tmp_path / "in") for name in "ab"]
    assert [graph["id"] for graph in convert(archives, id_from_directory=True)] == ["a", "b"]


def test_ligand_wildcard_must_match_one_other_file(write_input_file):
    path, pose = write_input_file(PROTEIN), format_pdb(build_residue("LIG", "C1:C O2:O"))
    with pytest.raises(GraphRecordError, match=r"\*\.pdb: no such file"):
        read_graphs(path, ligand="*.pdb")
    write_input_file(pose, "a.pdb")
    assert read_graphs(path, ligand="*.pdb")[0].sizes["partner"] == 2
    write_input_file(pose, "b.pdb")
    with pytest.raises(GraphRecordError, match=r"matches 2 files, such as a\.pdb and b\.pdb"):
        read_graphs(path, ligand="*.pdb")


def test_unsupported_file_type_error_mentions_read(write_input_file, convert):
    with pytest.raises(GraphRecordError, match="read="):
        convert(write_input_file("3\n", "a.xyz"))
