"""Real structures, against the manifest's counts and against Biotite."""

import csv
import gzip
import re
import shutil
from collections import defaultdict
from pathlib import Path

import biotite.structure as struc
import numpy as np
import pytest
from biotite.structure.io import pdb, pdbx

from graphrecord import GraphRecordError, Reader
from graphrecord.commands.convert import main
from graphrecord.convert.protein import read_graph, read_graphs, read_structures

pytestmark = pytest.mark.filterwarnings("ignore:Attribute .auth_")


@pytest.fixture(scope="module")
def residue_counts(shared_data):
    with (shared_data / "MANIFEST.tsv").open() as manifest:
        return {
            shared_data / row["file"]: int(row["expected"].removeprefix("residues="))
            for row in csv.DictReader(manifest, delimiter="\t")
            if row["expected"].startswith("residues=")
        }


@pytest.fixture(scope="module")
def graphs(residue_counts):
    return {path: read_graph(path) for path, count in residue_counts.items() if count}


@pytest.fixture(scope="module")
def graphs_with_biotite_atoms(graphs):
    return [
        (path.name, graph, read_biotite_protein(path))
        for path, graph in graphs.items()
        if ".bcif" not in path.name
    ]


def read_biotite_protein(path):
    options = {"model": 1, "altloc": "all", "extra_fields": ["b_factor", "occupancy"]}
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt") as file:
        if ".pdb" in path.suffixes:
            atoms = pdb.get_structure(pdb.PDBFile.read(file), **options)
        else:
            atoms = pdbx.get_structure(pdbx.CIFFile.read(file), use_author_fields=True, **options)
    # Biotite drops the atoms of alternate locations that are not named by a letter.
    altlocs = np.char.translate(atoms.altloc_id, str.maketrans("12", "AB"))
    atoms = atoms[struc.filter_highest_occupancy_altloc(atoms, altlocs, atoms.occupancy)]
    has_ca = struc.apply_residue_wise(atoms, atoms.atom_name == "CA", np.any)
    return atoms[struc.filter_amino_acids(atoms) & struc.spread_residue_wise(atoms, has_ca)]


def test_convert_command_matches_manifest_residue_counts(residue_counts, graphs, tmp_path):
    arguments = [*map(str, graphs), "-o", str(tmp_path / "out.tfrecord")]
    assert main(arguments) == 2  # Some entries exist in several formats.
    assert main([*arguments, "--allow-repeated-ids"]) == 0
    stored = list(Reader(tmp_path / "out.tfrecord"))
    assert len(stored) >= 30
    assert [graph.num_nodes for graph in stored] == [residue_counts[path] for path in graphs]
    for graph in stored:
        for name in ("x", "pos", "backbone", "b_factor", "edge_attr"):
            assert np.isfinite(graph[name]).all(), (graph["id"], name)


def test_files_without_protein_are_rejected(residue_counts):
    paths = [path for path, count in residue_counts.items() if count == 0]
    assert paths
    for path in paths:
        with pytest.raises(GraphRecordError, match=f"{path.name}: contains no protein"):
            read_graph(path)


@pytest.mark.parametrize("options", [{}, {"nodes": "atoms", "hydrogens": True}])
def test_pdb_mmcif_and_binarycif_yield_same_graph(graphs, options):
    by_id = defaultdict(list)
    for path, graph in graphs.items():
        by_id[graph["id"].lower()].append(path)
    duplicate_entries = [paths for paths in by_id.values() if len(paths) > 1]
    assert len(duplicate_entries) >= 11
    assert sum(".bcif" in path.name for paths in duplicate_entries for path in paths) == 5
    for paths in duplicate_entries:
        ignored_fields = dict.fromkeys(["id", "entry", "entity"])
        if "1LCD" in paths[0].name:  # This PDB file has no HEADER line.
            ignored_fields["deposited"] = None
        if "AF-" in paths[0].name:  # AlphaFold DB's PDB files have no REVDAT line.
            ignored_fields["released"] = None
        first, *others = [
            read_graphs(path, **options)[0].replace(**ignored_fields) for path in paths
        ]
        assert all(other == first for other in others), paths


def test_each_model_matches_biotite_in_pdb_and_binarycif(shared_data):
    path = shared_data / "structures" / "biotite_1l2y.pdb"
    models = pdb.get_structure(pdb.PDBFile.read(path))
    graphs = read_graphs(path, per_model=True)
    assert [graph["id"] for graph in graphs] == [f"biotite_1l2y_model{n}" for n in range(1, 39)]
    expected = models.coord[:, models.atom_name == "CA"]
    np.testing.assert_array_equal([graph["pos"] for graph in graphs], expected)
    assert read_graphs(path.with_suffix(".bcif"), per_model=True) == graphs


def test_corrupt_binarycif_is_rejected(shared_data, tmp_path):
    data = (shared_data / "structures" / "biotite_1aki.bcif").read_bytes()
    for corrupt_data in (
        b"",
        data[:5000],
        b"data_1aki\n",
        b"\x80",
        data.replace(b"ByteArray", b"ByteArrow"),
    ):
        (tmp_path / "bad.bcif").write_bytes(corrupt_data)
        with pytest.raises(GraphRecordError, match=r"bad.bcif: cannot be read as a \.bcif"):
            read_graph(tmp_path / "bad.bcif")


def test_all_atoms_option_leaves_residue_fields_unchanged(graphs):
    for path, graph in graphs.items():
        (with_atoms,) = read_graphs(path, all_atoms=True)
        for name, values in graph.items():
            np.testing.assert_array_equal(with_atoms[name], values, f"{path.name} {name}")


@pytest.mark.parametrize(
    ("name", "disulfides"),
    [("biotite_1aki.pdb", 4), ("biopython_1A8O.cif", 1), ("biotite_3o5r.pdb", 0),
     ("biotite_1k6p.pdb", 0), ("biopython_3JQH.cif", 0), ("biopython_2BEG.pdb", 0),
     ("biotite_5ugo.cif", 0), ("biopandas_AF-Q5VSL9-F1-model_v4.pdb", 0), ("graphein_4hhb.pdb", 0)],
)  # fmt: skip
def test_atoms_and_bonds_match_biotite(shared_data, name, disulfides):
    path = shared_data / "structures" / name
    atoms = read_biotite_protein(path)
    (graph,) = read_graphs(path, nodes="atoms", hydrogens=True)
    (structure,) = read_structures(path, hydrogens=True)
    np.testing.assert_array_equal(graph["pos"], atoms.coord)
    assert structure.atoms.name.tolist() == atoms.atom_name.tolist()
    symbols = np.array(graph.schema["x"].vocabulary)[graph["x"][:, :8].argmax(axis=1)]
    assert np.char.upper(symbols).tolist() == atoms.element.tolist()
    assert graph["residue_number"][graph["residue"]].tolist() == atoms.res_id.tolist()

    bonds = struc.connect_via_residue_names(atoms).as_array()[:, :2].tolist()
    expected = {(a, b) for pair in bonds for a, b in (pair, pair[::-1])}
    actual = set(map(tuple, graph["edge_index"].T.tolist()))
    assert expected <= actual
    extra = [atoms.atom_name[list(pair)].tolist() for pair in actual - expected]
    assert extra == [["SG", "SG"]] * 2 * disulfides


def test_documented_example_builds_padded_batches_from_3gb1(shared_data, tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "proteins.md").read_text()
    blocks = re.findall(r"^```python\n(.*?)^```$", page, re.DOTALL | re.MULTILINE)
    (code,) = [block for block in blocks if "3gb1.pdb" in block]
    shutil.copy(shared_data / "structures" / "posfai_3gb1.pdb", tmp_path / "3gb1.pdb")
    monkeypatch.chdir(tmp_path)
    namespace = {}
    exec(re.sub(r'path = ".*?"', 'path = "3gb1.pdb"', code, count=1), namespace)
    shapes = [tuple(namespace[name].shape) for name in ("x", "adj", "relative", "y")]
    assert shapes == [(2, 855, 29), (2, 855, 855), (2, 855, 855, 3), (2, 1)]
    last = pdb.get_structure(pdb.PDBFile.read("3gb1.pdb"), model=32).coord
    np.testing.assert_allclose(namespace["relative"][1], last[None] - last[:, None], atol=1e-4)
    # 855 connected atoms, plus one bond per ring: 2 PHE, 3 TYR and 1 TRP (two rings).
    assert namespace["adj"].sum((1, 2)).tolist() == [2 * (854 + 7)] * 2


def test_residues_match_biotite(graphs_with_biotite_atoms):
    for name, graph, atoms in graphs_with_biotite_atoms:
        ca = atoms[atoms.atom_name == "CA"]
        vocabularies = {spec.name: np.array(spec.vocabulary) for spec in graph.schema.fields}
        vocabularies["chain"] = np.array(graph["chain_name"])
        standard = struc.filter_canonical_amino_acids(ca)
        types = vocabularies["residue_type"][graph["residue_type"]]
        assert types[standard].tolist() == ca.res_name[standard].tolist(), name
        assert set(types[ca.res_name == "MSE"]) <= {"MET"}, name
        assert vocabularies["chain"][graph["chain"]].tolist() == ca.chain_id.tolist(), name
        assert (
            vocabularies["insertion_code"][graph["insertion_code"]].tolist() == ca.ins_code.tolist()
        )
        assert graph["residue_number"].tolist() == ca.res_id.tolist(), name
        np.testing.assert_allclose(graph["b_factor"], ca.b_factor, atol=1e-4, err_msg=name)
        backbone = struc.util.coord_for_atom_name_per_residue(atoms, ("N", "CA", "C", "O"))
        backbone = backbone.swapaxes(0, 1)
        np.testing.assert_array_equal(graph["backbone_mask"], ~np.isnan(backbone[..., 0]), name)
        np.testing.assert_array_equal(graph["backbone"], np.nan_to_num(backbone), name)


def test_dihedrals_match_biotite_within_each_fragment(graphs_with_biotite_atoms):
    for name, graph, atoms in graphs_with_biotite_atoms:
        if (atoms.atom_name == "CA").all():
            assert not graph["x"][:, 21:].any(), name
            continue
        # Biotite's dihedral_backbone also omits the angles at 4HHB's distorted peptide bonds.
        n, ca, c = struc.util.coord_for_atom_name_per_residue(atoms, ("N", "CA", "C"))
        angles = np.full((len(ca), 3), np.nan)
        bonded = np.flatnonzero(struc.distance(c[:-1], n[1:]) <= 1.8)
        following = bonded + 1
        angles[following, 0] = struc.dihedral(c[bonded], n[following], ca[following], c[following])
        angles[bonded, 1] = struc.dihedral(n[bonded], ca[bonded], c[bonded], n[following])
        angles[bonded, 2] = struc.dihedral(ca[bonded], c[bonded], n[following], ca[following])
        expected = np.nan_to_num(np.stack([np.sin(angles), np.cos(angles)], axis=2)).reshape(-1, 6)
        np.testing.assert_allclose(graph["x"][:, 21:], expected, atol=1e-3, err_msg=name)


def test_neighbours_match_biotite_distances(graphs_with_biotite_atoms):
    for name, graph, atoms in graphs_with_biotite_atoms:
        ca = atoms.coord[atoms.atom_name == "CA"]
        distances = struc.distance(ca[:, None], ca[None])
        nearest = np.sort(distances)[:, 1:31].ravel()
        source, target = graph["edge_index"]
        assert len(set(zip(source, target, strict=True))) == len(nearest), name
        np.testing.assert_allclose(distances[target, source], nearest, atol=1e-3, err_msg=name)
        np.testing.assert_allclose(graph["edge_attr"][:, 0], nearest, atol=1e-3, err_msg=name)
