"""Real structures, written back and read again by the converter and by Biotite."""

import biotite.structure as struc
import numpy as np
import pytest
from biotite.structure.io import pdb, pdbx
from structure_files import assert_graphs_equal, write_and_read

from graphrecord import GraphRecordError, write_structure
from graphrecord.convert.protein import read_graphs, read_structures

KEEP_ALL = "ligands,ions,nucleic,water"
OPTIONS = {
    "backbone": {"lean": True},
    "all_atoms": {"lean": True, "all_atoms": True, "keep": KEEP_ALL},
    "atom_graph": {"nodes": "atoms", "hydrogens": True, "keep": KEEP_ALL},
}
NUCLEIC_ONLY = ("1ehz", "1bna")
ANNOTATIONS = ("chain_id", "res_id", "ins_code", "res_name", "atom_name", "element", "b_factor")


@pytest.fixture(scope="module")
def paths(shared_data):
    paths = sorted((shared_data / "structures").iterdir())
    return [path for path in paths if ".bcif" not in path.name]


def read_with_biotite(path):
    options = {"model": 1, "extra_fields": ["b_factor"]}
    if path.suffix == ".pdb":
        return pdb.get_structure(pdb.PDBFile.read(path), **options)
    return pdbx.get_structure(pdbx.CIFFile.read(path), use_author_fields=True, **options)


@pytest.mark.parametrize("extension", [".cif", ".pdb"])
@pytest.mark.parametrize("kind", OPTIONS)
def test_converting_a_written_file_gives_the_same_graph(paths, tmp_path, kind, extension):
    for path in paths:
        if kind == "atom_graph" or not any(entry in path.name for entry in NUCLEIC_ONLY):
            (graph,) = read_graphs(path, **OPTIONS[kind])
            actual = write_and_read(graph, tmp_path, extension, **OPTIONS[kind])
            assert_graphs_equal(actual, graph)


@pytest.mark.parametrize("extension", [".cif", ".pdb"])
def test_biotite_reads_the_atoms_of_the_original_file(shared_data, tmp_path, extension):
    # These have modified residues, heme, DNA, modified RNA, insertion codes and no altlocs.
    for name in "biopython_1A8O.cif", "graphein_4hhb.pdb", "biopandas_1ehz.cif", "biotite_1igy.cif":
        original, path = shared_data / "structures" / name, tmp_path / f"{name}{extension}"
        (graph,) = read_graphs(original, nodes="atoms", hydrogens=True, keep=KEEP_ALL)
        write_structure(graph, path)
        actual, expected = read_with_biotite(path), read_with_biotite(original)
        actual, expected = (atoms[np.lexsort(atoms.coord.T)] for atoms in (actual, expected))
        np.testing.assert_array_equal(actual.coord, expected.coord)
        for column in ANNOTATIONS:
            np.testing.assert_array_equal(*(a.get_annotation(column) for a in (actual, expected)))


def test_mmcif_labels_index_the_written_sequence(shared_data, tmp_path):
    original = shared_data / "structures" / "biotite_5ugo.cif"
    write_structure(read_graphs(original, all_atoms=True, keep=KEEP_ALL)[0], tmp_path / "out.cif")
    actual, expected = (pdbx.CIFFile.read(path) for path in (tmp_path / "out.cif", original))
    sequences = actual.block["entity_poly_seq"]
    keys = zip(*(sequences[tag].as_array() for tag in ("entity_id", "num", "mon_id")), strict=True)

    def get_polymer_labels(file):
        tags = "label_entity_id", "label_seq_id", "label_comp_id"
        labels = zip(*(file.block["atom_site"][tag].as_array() for tag in tags), strict=True)
        return {label for label in labels if label[1] != "."}

    assert get_polymer_labels(actual) == get_polymer_labels(expected) <= set(keys)
    entity_ids = actual.block["entity"]["id"].as_array(int)
    assert sorted(entity_ids) == list(range(1, len(entity_ids) + 1))


def test_ligand_file_is_written_with_its_elements_and_charges(shared_data, tmp_path):
    path = shared_data / "training" / "pdbbind" / "1imx" / "1imx_protein.pdb"
    for options in {"nodes": "atoms"}, {"all_atoms": True}:
        (graph,) = read_graphs(path, ligand="1imx_ligand.sdf", **options)
        ligand = read_structures(path, ligand="1imx_ligand.sdf")[0].ligand
        for extension, module, file_type in (
            (".pdb", pdb, pdb.PDBFile),
            (".cif", pdbx, pdbx.CIFFile),
        ):
            write_structure(graph, output := tmp_path / f"out{extension}", overwrite=True)
            atoms = module.get_structure(file_type.read(output), model=1, extra_fields=["charge"])
            atoms = atoms[atoms.res_name == "LIG"]
            np.testing.assert_allclose(atoms.coord, ligand.pos, atol=6e-4)
            assert atoms.charge.tolist() == ligand.formal_charge.tolist()
            assert (atoms.element == "O").tolist() == (ligand.element == 8).tolist()
            assert len(set(atoms.atom_name)) == len(atoms)


def test_assembly_copies_get_distinct_chain_ids(shared_data, tmp_path):
    path = shared_data / "training" / "1f2n.cif.gz"
    (graph,) = read_graphs(path, lean=True, assembly=1)
    actual = write_and_read(graph, tmp_path, ".cif", lean=True)
    assert actual["chain_name"][:4] == ["A", "B", "C", "A-2"]
    assert len(set(actual["chain_name"])) == 180
    np.testing.assert_array_equal(actual["chain"], graph["chain"])
    np.testing.assert_allclose(actual["backbone"], graph["backbone"], atol=6e-4)
    with pytest.raises(GraphRecordError, match=r"cannot hold this many chains.*mmCIF"):
        write_structure(graph, tmp_path / "capsid.pdb")

    trimers = graph.subgraph(graph["chain"] < 6)
    write_structure(trimers, tmp_path / "trimers.pdb")
    assert struc.get_chains(read_with_biotite(tmp_path / "trimers.pdb")).tolist() == list("ABCDEF")


@pytest.mark.parametrize(
    ("name", "released", "entities"),
    [
        ("biotite_1aki", "1997-11-19", [1]),
        ("biopython_1LCD", "1994-01-31", [3, 1, 2]),
        ("biotite_1k6p", "2002-02-06", [1, 1]),
        ("biotite_5ugo", "2017-07-26", [4, 1, 2, 3]),
    ],
)
def test_release_date_and_entities_agree_across_formats(shared_data, name, released, entities):
    for extension in ".pdb", ".cif":
        path = shared_data / "structures" / f"{name}{extension}"
        (graph,) = read_graphs(path, lean=True, keep="nucleic")
        assert (graph["released"], graph["chain_entity"].tolist()) == (released, entities)
        assert graph["entity"] == f"{name}_{entities[0]}"
        assert np.isnan(graph["mean_plddt"])


def test_mean_plddt_is_the_mean_over_alpha_carbons(shared_data):
    path = shared_data / "structures" / "biopandas_AF-Q5VSL9-F1-model_v4.cif"
    atoms = read_with_biotite(path)
    expected = atoms.b_factor[atoms.atom_name == "CA"].mean()
    for options in {"lean": True}, {"nodes": "atoms"}:
        assert read_graphs(path, **options)[0]["mean_plddt"] == pytest.approx(expected)
