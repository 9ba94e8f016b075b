"""All-atom transforms and crops of complexes on real structures, against Biotite and SciPy."""

from pathlib import Path

import biotite.structure as struc
import numpy as np
import pytest
from biotite.structure import info
from biotite.structure.io import pdb
from samples import write_graphs
from scipy.spatial.distance import cdist

from graphrecord import GraphDataset, GraphRecordError
from graphrecord import transforms as T
from graphrecord.convert.protein import read_graphs

ROOT = Path(__file__).resolve().parents[2]
HAEMOGLOBIN, POLYMERASE = "graphein_4hhb.pdb", "biotite_5ugo.pdb"
ENTRIES = ["biotite_1aki.pdb", HAEMOGLOBIN, "biopython_1A8O.pdb"]
KEEP = ["ligands", "ions", "nucleic", "water"]


@pytest.fixture
def structures(shared_data):
    return shared_data / "structures"


def read_protein_atoms(path):
    atoms = pdb.PDBFile.read(path).get_structure(model=1)
    atoms = atoms[struc.filter_amino_acids(atoms) & (atoms.element != "H")]
    atoms.atom_name[atoms.atom_name == "SE"], atoms.res_name[atoms.res_name == "MSE"] = "SD", "MET"
    return atoms


@pytest.mark.parametrize("options", [{"all_atoms": True}, {"nodes": "atoms"}], ids=str)
@pytest.mark.parametrize("name", ENTRIES)
def test_atom_arrays_and_chi_angles_agree_with_biotite(structures, name, options):
    atoms = read_protein_atoms(structures / name)
    graph = T.ChiAngles()(T.Atom14()(T.Atom37()(read_graphs(structures / name, **options)[0])))
    expected = struc.dihedral_side_chain(atoms)
    np.testing.assert_array_equal(graph["chi_mask"], ~np.isnan(expected))
    np.testing.assert_allclose(graph["chi"], np.nan_to_num(expected), atol=1e-4)
    assert graph["atom37_mask"].sum() == len(atoms)
    labels = graph.schema["atom37_pos"].vocabulary
    for row, residue in enumerate(struc.residue_iter(atoms)):
        columns = [labels.index(atom_name) for atom_name in residue.atom_name]
        np.testing.assert_array_equal(graph["atom37_pos"][row, columns], residue.coord)
        # The atom14 order is that of the Chemical Component Dictionary.
        template = info.residue(residue.res_name[0])
        order = template.atom_name[(template.element != "H") & (template.atom_name != "OXT")]
        residue = residue[residue.atom_name != "OXT"]
        columns = [order.tolist().index(atom_name) for atom_name in residue.atom_name]
        np.testing.assert_array_equal(graph["atom14_pos"][row, columns], residue.coord)
        assert graph["atom14_mask"][row].sum() == len(residue)


@pytest.mark.parametrize("name", ENTRIES)
def test_frames_rebuild_the_backbone_from_ideal_coordinates(structures, name):
    graph = T.BackboneFrames()(read_graphs(structures / name, lean=True)[0])
    rotation, angle = graph["frame_rotation"], np.radians(111)  # The angle N-CA-C.
    ideal = np.array([[1.46 * np.cos(angle), 1.46 * np.sin(angle), 0], [0, 0, 0], [1.525, 0, 0]])
    rebuilt = np.einsum("nij,aj->nai", rotation, ideal) + graph["frame_translation"][:, None]
    errors = np.linalg.norm(rebuilt - graph["backbone"][:, :3], axis=-1)
    assert graph["frame_mask"].all()
    assert np.median(errors, axis=0).max() < 0.2
    np.testing.assert_allclose(np.linalg.det(rotation), 1, atol=1e-5)
    offsets = graph["backbone"] - graph["frame_translation"][:, None]
    local = np.einsum("nij,nai->naj", rotation, offsets)
    np.testing.assert_allclose(local[:, [0, 2, 2], [2, 1, 2]], 0, atol=1e-5)


def test_components_of_an_atom_graph_are_masked(structures):
    # Has an ion named CA.
    (graph,) = read_graphs(structures / POLYMERASE, nodes="atoms", keep=KEEP)
    graph = T.BackboneFrames()(T.Atom37()(graph))
    is_protein = np.bincount(graph["residue"], get_molecule_types(graph) == "protein") > 0
    assert not is_protein.all()
    np.testing.assert_array_equal(graph["atom37_mask"].any(1), is_protein)
    np.testing.assert_array_equal(graph["frame_mask"], is_protein)


def test_pyg_output_offsets_dense_neighbours(structures, tmp_path):
    from torch_geometric.data import Batch

    path = write_graphs(
        tmp_path / "g", read_graphs(structures / HAEMOGLOBIN, all_atoms=True, per_chain=True)
    )
    steps = [T.Atom37(), T.BackboneFrames(), T.ChiAngles(), T.KNNGraph(8, dense=True)]
    (expected,) = GraphDataset(path, transform=steps, batch_size=4)
    (direct,) = GraphDataset(path, transform=steps, batch_size=4, output="pyg")
    collated = Batch.from_data_list(list(GraphDataset(path, transform=steps, output="pyg")))
    for name in (name for step in steps for name in step.output_fields):
        assert direct[name].equal(expected[name])
        assert collated[name].equal(expected[name])


def get_molecule_types(graph):
    return np.array(graph.schema["molecule_type"].vocabulary)[graph["molecule_type"]]


@pytest.mark.parametrize("name", [HAEMOGLOBIN, POLYMERASE])
def test_interface_crops_centre_on_residues_near_another_chain(structures, tmp_path, name):
    (graph,) = read_graphs(structures / name, keep=KEEP)
    is_contact = (cdist(graph["pos"], graph["pos"]) <= 10) & (
        graph["chain"][:, None] != graph["chain"]
    )
    dna = graph["partner_pos"][get_molecule_types(graph) == "DNA"]
    is_interface = is_contact.any(1) | (cdist(graph["pos"], dna) <= 10).any(1)
    crop = T.RandomCrop(1, spatial=True, center="interface")
    stored = write_graphs(tmp_path / "g", [graph])
    options = {"indices": [0] * 100, "batch_size": 100, "fields": ["pos"]}
    (batch,) = GraphDataset(stored, transform=crop, **options)
    centres = cdist(batch["pos"], graph["pos"]).argmin(1)
    assert is_interface[centres].all()
    assert not is_interface.all()
    assert len(set(centres)) > 30


def test_interface_crops_of_atom_graphs_have_two_chains(structures):
    (graph,) = read_graphs(structures / HAEMOGLOBIN, nodes="atoms", keep=KEEP)
    for seed in range(5):
        crop = T.RandomCrop(100, spatial=True, center="interface")(graph, seed)
        assert len(set(crop["chain"][crop["residue"]][get_molecule_types(crop) == "protein"])) > 1


@pytest.mark.parametrize("nodes", ["residues", "atoms"])
def test_ligand_crops_are_the_nodes_nearest_to_a_ligand_atom(structures, nodes):
    (graph,) = read_graphs(structures / HAEMOGLOBIN, nodes=nodes, keep=KEEP)
    ligand = graph["pos" if nodes == "atoms" else "partner_pos"][
        get_molecule_types(graph) == "ligand"
    ]
    pockets = graph["pos"][np.sort(cdist(ligand, graph["pos"]).argsort(1)[:, :12])]
    for seed in range(10):
        crop = T.RandomCrop(12, spatial=True, center="ligand")(graph, seed)
        assert (pockets == crop["pos"]).all((1, 2)).any()


def test_ligand_file_takes_precedence_over_other_ligands(structures):
    (graph,) = read_graphs(structures / HAEMOGLOBIN, nodes="atoms", keep=KEEP)
    names = list(graph["component_name"])
    names[component := names.index("HEM")] = "ligand"
    graph, crop = graph.replace(component_name=names), T.RandomCrop(1, True, "ligand")
    centres = np.concatenate([crop(graph, seed)["pos"] for seed in range(10)])
    assert not cdist(centres, graph["pos"][graph["residue"] == component]).min(1).any()


@pytest.mark.parametrize("center", ["interface", "ligand"])
def test_graph_without_such_a_site_gets_an_ordinary_crop(structures, center):
    (graph,) = read_graphs(structures / "biotite_1aki.pdb", keep=["water"])
    assert T.RandomCrop(20, True, center)(graph, 3) == T.RandomCrop(20, True)(graph, 3)


@pytest.mark.parametrize(
    "options", [{"all_atoms": True}, {"lean": True}, {"nodes": "atoms"}], ids=str
)
@pytest.mark.parametrize("size", [128, 9999])
def test_partner_radius_keeps_whole_nearby_components(structures, tmp_path, options, size):
    graphs = [
        read_graphs(structures / name, keep=KEEP, **options)[0]
        for name in (HAEMOGLOBIN, POLYMERASE)
    ]
    path = write_graphs(tmp_path / "g", graphs)
    (batch,) = GraphDataset(
        path, transform=T.RandomCrop(size, True, partner_radius=3), batch_size=2
    )
    whole_graphs = GraphDataset(path, transform=T.RandomCrop(size, True))
    for actual, whole in zip(batch.unbatch(), whole_graphs, strict=True):
        is_protein = get_molecule_types(whole) == "protein"
        if "nodes" in options:
            name, components, protein = "pos", whole["residue"], whole["pos"][is_protein]
        else:
            name, components = "partner_pos", whole["partner_component"]
            protein = whole["atom_pos" if "all_atoms" in options else "backbone"].reshape(-1, 3)
        is_kept = np.isin(components, components[(cdist(whole[name], protein) <= 3).any(1)])
        np.testing.assert_array_equal(actual[name], whole[name][is_kept])
        assert len(actual["component_name"]) == len(set(components[is_kept]))
        assert size == 128 or not is_kept.all()


def test_invalid_crop_options_are_rejected():
    (graph,) = read_graphs(ROOT / "fixtures" / "structures" / "helix.pdb")
    with pytest.raises(GraphRecordError, match="needs spatial=True"):
        T.RandomCrop(5, center="ligand")
    with pytest.raises(GraphRecordError, match="partner_radius must be"):
        T.RandomCrop(5, partner_radius=0)
    with pytest.raises(GraphRecordError, match="--keep or --ligand"):
        T.RandomCrop(5, partner_radius=4)(graph)
