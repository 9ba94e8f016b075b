"""Real complexes, assemblies and training sets, against Biotite, gemmi, RDKit and Foldcomp."""

import gzip
import json
import shutil
import tarfile
from collections import Counter

import biotite.structure as struc
import foldcomp
import gemmi
import numpy as np
import pytest
from biotite.structure.io import pdbx
from rdkit import Chem

from graphrecord import GraphRecordError, Reader
from graphrecord import transforms as T
from graphrecord.commands.convert import main
from graphrecord.convert.protein import read_graph, read_graphs
from tools.make_fixtures import HELIX, build_peptide, format_pdb

pytestmark = pytest.mark.filterwarnings("ignore:Attribute .auth_")

ALL_PARTNER_TYPES = "ligands,ions,nucleic,water"
POCKETS = {"1imx": (60, 15, 114, 3.52), "1k9q": (46, 15, 132, 3.15), "1nlo": (84, 17, 158, 5.47)}


def decode_labels(graph, name):
    return np.array(graph.schema[name].vocabulary)[graph[name]]


def read_cif(path):
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt") as file:
        return pdbx.CIFFile.read(file)


def index_bonds_by_coordinates(pos, pairs, labels):
    coordinates = [tuple(point) for point in np.asarray(pos, np.float32).round(2).tolist()]
    return {
        frozenset([coordinates[a], coordinates[b]]): n
        for (a, b), n in zip(pairs, labels, strict=True)
    }


@pytest.mark.parametrize(
    "name",
    ["biotite_5ugo.cif", "biopython_1LCD.cif", "biopandas_1ehz.cif", "biotite_1igy.cif",
     "biotite_4i39.cif", "biopandas_3eiy.cif.gz", "prody_mmcif_1ake_chimerax.cif"],
)  # fmt: skip
def test_partners_and_bonds_match_biotite(shared_data, name):
    path = shared_data / "structures" / name
    atoms = pdbx.get_structure(read_cif(path), model=1, altloc="occupancy", include_bonds=True)
    atoms = atoms[atoms.element != "H"]
    (graph,) = read_graphs(path, nodes="atoms", keep=ALL_PARTNER_TYPES)
    kinds = np.select(
        [
            struc.filter_amino_acids(atoms),
            struc.filter_nucleotides(atoms),
            struc.filter_monoatomic_ions(atoms),
            struc.filter_solvent(atoms),
        ],
        ["protein", "RNA" if "1ehz" in name else "DNA", "ion", "water"],
        "ligand",
    )
    atomic_numbers = [gemmi.Element(symbol).atomic_number for symbol in atoms.element]
    component_names = np.array(graph["component_name"])[graph["residue"]]
    actual = zip(
        decode_labels(graph, "molecule_type"), component_names, graph["element"], strict=True
    )
    assert Counter(actual) == Counter(zip(kinds, atoms.res_name, atomic_numbers, strict=True))

    reference_bonds = atoms.bonds.as_array()
    reference_bonds = reference_bonds[reference_bonds[:, 2] != struc.BondType.COORDINATION]
    # 1IGY lists a longer S-S.
    reference_bonds = reference_bonds[struc.index_distance(atoms, reference_bonds[:, :2]) < 2.9]
    expected = index_bonds_by_coordinates(
        atoms.coord, reference_bonds[:, :2], reference_bonds[:, 2]
    )
    edges = graph["edge_index"].T
    actual = index_bonds_by_coordinates(
        graph["pos"], edges, decode_labels(graph, "atom_type")[edges].tolist()
    )
    assert actual.keys() == expected.keys()


def test_headers_and_sequence_positions_match_gemmi(shared_data, tmp_path):
    paths = [p for p in (shared_data / "structures").glob("*.cif") if "1ehz" not in p.name]
    assert len(paths) >= 12
    for path in paths:
        graph, structure = read_graph(path), gemmi.read_structure(str(path))
        assert np.nan_to_num(graph["resolution"]) == pytest.approx(structure.resolution, abs=0.006)
        assert graph["method"] == dict(structure.info).get("_exptl.method", "")
        assert graph["b_factor_is_plddt"] == ("AF-" in path.name)
        # PDB files do not store sequence positions, so the converter infers them.
        structure.write_pdb(str(tmp_path / "same.pdb"))
        actual = read_graph(tmp_path / "same.pdb")["sequence_position"]
        np.testing.assert_array_equal(actual, graph["sequence_position"], path.name)
        for row, (chain, position) in enumerate(
            zip(graph["chain"], graph["sequence_position"], strict=True)
        ):
            number = f"{graph['residue_number'][row]}{decode_labels(graph, 'insertion_code')[row]}"
            polymer = structure[0][graph["chain_name"][chain]].get_polymer()
            assert polymer[number][0].label_seq == position + 1, path.name
            full = graph["chain_sequence"][chain]
            assert full[position] == graph["sequence"][row]
            assert len(full) == len(structure.get_entity_of(polymer).full_sequence)


@pytest.mark.parametrize("name", ["biotite_5ugo", "biotite_1k6p", "biotite_3o5r"])
def test_pdb_and_mmcif_yield_same_complex(shared_data, name):
    options = {"nodes": "atoms", "keep": "ligands,ions,nucleic", "assembly": 1}
    path = shared_data / "structures" / name
    first, second = (
        read_graphs(path.with_suffix(suffix), **options) for suffix in (".pdb", ".cif")
    )
    assert first == second


@pytest.mark.parametrize(("name", "residues"), [("1", 35400), ("4", 3540), ("6", 35400)])
def test_assemblies_match_biotite(shared_data, name, residues):
    path = shared_data / "training" / "1f2n.cif.gz"
    atoms = pdbx.get_assembly(read_cif(path), name, model=1)
    (graph,) = read_graphs(path, assembly=name, lean=True)
    assert (graph.num_nodes, graph["resolution"]) == (residues, np.float32(2.8))
    expected = atoms.coord[(atoms.atom_name == "CA") & (atoms.element == "C")]
    np.testing.assert_allclose(graph["backbone"][:, 1], expected, atol=1e-3)
    assert len(graph["chain_name"]) == 3 * residues // 590


def test_capsid_assembly_matches_gemmi_from_pdb_and_mmcif(shared_data, tmp_path):
    path = shared_data / "training" / "1f2n.cif.gz"
    structure = gemmi.read_structure(str(path))
    structure.write_pdb(str(tmp_path / "1f2n.pdb"))
    structure.transform_to_assembly("1", gemmi.HowToNameCopiedChain.AddNumber)
    structure.make_mmcif_document().write_file(str(tmp_path / "built.cif"))
    options = {"lean": True, "keep": "ions"}
    (built,) = read_graphs(tmp_path / "built.cif", **options)
    for source in path, tmp_path / "1f2n.pdb":
        (graph,) = read_graphs(source, assembly=1, **options)
        assert graph.sizes == built.sizes
        for name in "backbone", "partner_pos":
            np.testing.assert_allclose(graph[name], built[name], atol=2e-3)


@pytest.mark.parametrize("archived", [False, True])
def test_pdbbind_converts_in_one_command(shared_data, tmp_path, monkeypatch, archived):
    directory = shared_data / "training" / "pdbbind"
    monkeypatch.chdir(directory)
    inputs = "*/*_protein.pdb"
    if archived:
        with tarfile.open(inputs := tmp_path / "set.tar.gz", "w:gz") as archive:
            for path in sorted([*directory.glob("*/*_protein.pdb"), *directory.glob("*/*.sdf")]):
                archive.add(path, path.relative_to(directory))
    arguments = [str(inputs), "-o", str(tmp_path / "out"), "--id-pattern", "(.*)_protein"]
    arguments += ["--ligand", "{id}_ligand.sdf", "--pocket", "6", "--nodes", "atoms"]
    arguments += ["--labels", "INDEX_general_PL_data.2013", "--id-column", "PDB code"]
    assert main([*arguments, "--target=-logKd/Ki"]) == 0
    graphs = list(Reader(tmp_path / "out"))
    assert [graph["id"] for graph in graphs] == list(POCKETS)
    for graph, (ligand, residues, atoms, affinity) in zip(graphs, POCKETS.values(), strict=True):
        assert Counter(decode_labels(graph, "molecule_type")) == {
            "protein": atoms,
            "ligand": ligand,
        }
        assert graph["component_name"].index("ligand") == residues
        assert graph["y"].tolist() == [np.float32(affinity)]


@pytest.mark.parametrize("name", POCKETS)
@pytest.mark.parametrize("options", [{}, {"nodes": "atoms", "radius": 4}])
def test_ligand_matches_rdkit(shared_data, name, options):
    directory = shared_data / "training" / "pdbbind" / name
    molecule = Chem.RemoveAllHs(Chem.MolFromMolFile(str(directory / f"{name}_ligand.sdf")))
    (graph,) = read_graphs(
        directory / f"{name}_protein.pdb", ligand=f"{name}_ligand.sdf", **options
    )
    prefix, edges = ("", graph["edge_index"]) if options else ("partner_", graph["partner_bond"])
    is_ligand = decode_labels(graph, "molecule_type") == "ligand"
    atoms = list(molecule.GetAtoms())
    assert graph[f"{prefix}element"][is_ligand].tolist() == [atom.GetAtomicNum() for atom in atoms]
    assert graph["formal_charge"][is_ligand].tolist() == [atom.GetFormalCharge() for atom in atoms]
    aromatic = [any(bond.GetIsAromatic() for bond in atom.GetBonds()) for atom in atoms]
    assert graph["is_aromatic"][is_ligand].tolist() == aromatic
    pairs = [(bond.GetBeginAtomIdx(), bond.GetEndAtomIdx()) for bond in molecule.GetBonds()]
    orders = [bond.GetBondType().name.lower() for bond in molecule.GetBonds()]
    is_bond = is_ligand[edges].any(axis=0) & (graph["bond_order"] > 0)
    assert is_bond.sum() == 2 * len(pairs)
    actual = index_bonds_by_coordinates(
        graph[f"{prefix}pos"], edges.T[is_bond], decode_labels(graph, "bond_order")[is_bond]
    )
    assert actual == index_bonds_by_coordinates(
        molecule.GetConformer().GetPositions(), pairs, orders
    )


def test_protein_bond_orders_match_biotite(shared_data):
    path = shared_data / "structures" / "biotite_1aki.cif"
    atoms = pdbx.get_structure(read_cif(path), model=1, include_bonds=True)
    ligand = shared_data / "training" / "pdbbind" / "1imx" / "1imx_ligand.sdf"
    (graph,) = read_graphs(path, nodes="atoms", ligand=ligand)
    reference_bonds = atoms.bonds.as_array()
    orders = [struc.BondType(code).name.lower().partition("_")[0] for code in reference_bonds[:, 2]]
    is_protein = graph["molecule_type"][graph["edge_index"][0]] == 0
    edges = graph["edge_index"].T[is_protein]
    actual = decode_labels(graph, "bond_order")[is_protein]
    expected = index_bonds_by_coordinates(atoms.coord, reference_bonds[:, :2], orders)
    assert index_bonds_by_coordinates(graph["pos"], edges, actual) == expected
    in_rings = np.unique(edges[actual == "aromatic"])
    assert np.flatnonzero(graph["is_aromatic"][:1001]).tolist() == in_rings.tolist()


MOL2 = """\
@<TRIPOS>MOLECULE
crowded
6 5 0 0 0
SMALL
NO_CHARGES

@<TRIPOS>ATOM
1 C1 0.0 0.0 9.0 C.3
2 F1 1.4 0.0 9.0 F
3 F2 0.0 1.4 9.0 F
4 F3 0.0 0.0 7.6 F
5 O1 -1.2 0.0 9.0 O.2
6 H1 0.0 -1.0 9.0 H
@<TRIPOS>BOND
1 1 2 1
2 1 3 1
3 1 4 1
4 1 5 2
5 1 6 1
"""


@pytest.mark.parametrize("name", ["a.mol2", "a.sdf"])
def test_ligand_with_invalid_valence_is_stored_unchanged(tmp_path, capfd, name):
    (tmp_path / "a.pdb").write_text(format_pdb(build_peptide("AG", [HELIX] * 2)))
    molecule = Chem.MolFromMol2Block(MOL2, False, False, False)
    text = MOL2 if name == "a.mol2" else Chem.MolToMolBlock(molecule, kekulize=False) + "$$$$\n"
    (tmp_path / name).write_text(text * 2)
    (graph,) = read_graphs(tmp_path / "a.pdb", ligand=name)
    assert graph["partner_element"].tolist() == [6, 9, 9, 9, 8]
    assert decode_labels(graph, "bond_order")[:4].tolist() == ["single"] * 3 + ["double"]
    assert read_graphs(tmp_path / "a.pdb", ligand=name, hydrogens=True)[0].sizes["partner"] == 6
    assert capfd.readouterr().err == ""
    assert main([str(tmp_path / "a.pdb"), "-o", str(tmp_path / "out"), "--ligand", name]) == 0
    assert "1 further ligand pose" in capfd.readouterr().err

    (tmp_path / name).write_text(text[:60])
    with pytest.raises(GraphRecordError, match=rf"a\.pdb: its ligand {name}: it has no molecule"):
        read_graphs(tmp_path / "a.pdb", ligand=name)
    with pytest.raises(GraphRecordError, match=r"its ligand a_b\.sdf: no such file"):
        read_graphs(tmp_path / "a.pdb", ligand="{id}_b.sdf")


def test_ligand_also_present_in_structure_is_stored_once(shared_data, tmp_path):
    path = shared_data / "structures" / "biotite_3o5r.pdb"
    lines = [x for x in path.read_text().splitlines(True) if x.startswith("HETATM") and "FK5" in x]
    Chem.MolToMolFile(Chem.MolFromPDBBlock("".join(lines)), str(tmp_path / "fk5.sdf"))
    (graph,) = read_graphs(path, keep="ligands", ligand=tmp_path / "fk5.sdf")
    assert (graph["component_name"], graph.sizes["partner"]) == (["ligand"], 57)


def test_ts50_chains_match_json_records(shared_data):
    path = shared_data / "training" / "ts50.json"
    graphs = read_graphs(path)
    assert (len(graphs), sum(graph.num_nodes for graph in graphs)) == (50, 6861)
    for graph, record in zip(graphs, json.loads(path.read_text()), strict=True):
        assert (graph["id"], graph["sequence"]) == (record["name"], record["seq"])
        np.testing.assert_array_equal(graph["backbone"], np.float32(record["coords"]))


def test_foldcomp_database_matches_decompressed_files(shared_data, tmp_path):
    directory = shared_data / "training" / "foldcomp"
    assert main([str(directory), "-o", str(tmp_path / "out"), "--all-atoms"]) == 0
    graphs = list(Reader(tmp_path / "out"))
    assert (len(graphs), sum(graph.num_nodes for graph in graphs)) == (24, 3472)
    with foldcomp.open(str(directory / "example_db")) as database:
        for graph, (name, text) in zip(graphs, database, strict=True):
            (tmp_path / f"{name}.pdb").write_text(text)
            assert [graph] == read_graphs(tmp_path / f"{name}.pdb", all_atoms=True)
    (tmp_path / "one.fcz").write_bytes(foldcomp.compress(name, text))
    assert read_graph(tmp_path / "one.fcz")["sequence"] == graph["sequence"]


@pytest.mark.parametrize("offset", [4, 79, 83, 480])
def test_foldcomp_entry_with_invalid_counts_is_rejected(shared_data, tmp_path, offset):
    entry = bytearray((shared_data / "training" / "foldcomp" / "example_db").read_bytes()[:2306])
    entry[offset] ^= 0xD8
    (tmp_path / "bad.fcz").write_bytes(entry)
    with pytest.raises(GraphRecordError, match=r"bad\.fcz: is not a valid Foldcomp entry"):
        read_graph(tmp_path / "bad.fcz")


def test_truncated_foldcomp_subset_is_rejected_unless_skip_bad(shared_data, tmp_path, capsys):
    for path in (shared_data / "training" / "foldcomp").iterdir():
        shutil.copyfile(path, tmp_path / path.name)
    path, index = tmp_path / "example_db", tmp_path / "example_db.index"
    names = [graph["id"] for graph in read_graphs(path)]
    index.write_text("".join(index.read_text().splitlines(True)[1::2]))
    path.write_bytes(path.read_bytes()[:-100])
    arguments = [str(path), "-o", str(tmp_path / "out")]
    assert main(arguments) == 2
    assert "example_db: entry 23: the database ends before" in capsys.readouterr().err
    assert main([*arguments, "--skip-bad"]) == 0
    assert Reader(tmp_path / "out").column("id") == names[1:-1:2]
    index.unlink()
    with pytest.raises(GraphRecordError, match=r"needs its example_db\.index"):
        read_graphs(path)


@pytest.mark.parametrize("inputs", ["structures/*.cif", "training/ts50.json", "training/foldcomp"])
def test_lean_chains_use_at_most_50_bytes_per_residue(shared_data, tmp_path, inputs):
    arguments = [str(shared_data / inputs), "--per-chain", "--skip-bad", "--workers", "1", "-o"]
    assert main([*arguments, str(tmp_path / "lean"), "--lean"]) == 0
    assert main([*arguments, str(tmp_path / "full")]) == 0
    full = list(Reader(tmp_path / "full"))
    assert (tmp_path / "lean").stat().st_size <= 50 * sum(graph.num_nodes for graph in full)
    assert [T.ResidueFeatures()(T.KNNGraph(30)(g)) for g in Reader(tmp_path / "lean")] == full
