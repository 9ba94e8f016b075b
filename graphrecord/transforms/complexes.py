"""Finds the interfaces, ligands and nearby components of the converter's complexes, for crops."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from graphrecord.errors import GraphRecordError
from graphrecord.model.arrays import Array
from graphrecord.model.roles import find_atom_fields, has_backbone
from graphrecord.model.schema import Schema
from graphrecord.transforms.neighbours import build_kd_tree, find_close_pairs
from graphrecord.transforms.vectors import get_backbone_mask, get_mask, get_node_positions
from graphrecord.transforms.workspace import Workspace

_RESIDUE_CONTACT_DISTANCE = 10.0  # Å from a CA atom, as in AlphaFold-Multimer
_ATOM_CONTACT_DISTANCE = 5.0  # Å
_POLYMER_TYPES = ("protein", "DNA", "RNA")


class PointSet(NamedTuple):
    """Points of all graphs in a batch, ordered by graph."""

    pos: Array
    indices: Array  # Each point's batch-global index in the set that it is from.
    offsets: Array  # Each graph's start, followed by the total.

    def iter_graph_slices(self) -> Iterator[slice]:
        return (slice(*bounds) for bounds in pairwise(self.offsets.tolist()))


def has_atom_nodes(schema: Schema) -> bool:
    return "residue" in schema.sets


def get_partner_fields(schema: Schema) -> list[str]:
    """Return the fields that locate the partners and their components."""
    if has_atom_nodes(schema):
        return ["molecule_type", "pos", "residue"]
    return ["molecule_type", "partner_pos", "partner_component"]


def require_partners(schema: Schema, transform: object) -> None:
    if missing := [name for name in get_partner_fields(schema) if name not in schema]:
        raise GraphRecordError(
            f"{transform!r} needs the field {missing[0]!r}. Convert the structures with --keep "
            "or --ligand."
        )


def select_points(workspace: Workspace, name: str, is_selected: Array | bool = True) -> PointSet:
    """Return the selected, unmasked points of the field `name`, which is [set, 3]."""
    mask = get_mask(workspace, name)
    indices = np.flatnonzero(np.ones(len(workspace[name]), bool) & is_selected)
    indices = indices if mask is None else indices[mask[indices]]
    offsets = indices.searchsorted(workspace.get_offsets(workspace.schema[name].sets[0]))
    return PointSet(workspace[name].take(indices, 0), indices, offsets)


def _has_molecule_type(workspace: Workspace, names: tuple[str, ...]) -> Array:
    vocabulary = workspace.schema["molecule_type"].vocabulary
    return np.array([name in names for name in vocabulary])[
        workspace.get_categories("molecule_type")
    ]


def find_ligand_atoms(workspace: Workspace) -> PointSet:
    """Return the atoms of the ligands. The molecule of `--ligand` excludes any others."""
    _, pos_name, component_field = get_partner_fields(workspace.schema)
    is_ligand = _has_molecule_type(workspace, ("ligand",))
    if "component_name" in workspace:
        names_by_graph = workspace["component_name"]
        is_preferred = [
            name == "ligand" or not has_ligand_file
            for names in names_by_graph
            for has_ligand_file in ["ligand" in names]
            for name in names
        ]
        is_ligand &= np.array(is_preferred, bool)[workspace.get_global_indices(component_field)]
    return select_points(workspace, pos_name, is_ligand)


def find_interface_nodes(workspace: Workspace, graphs: Array) -> PointSet:
    """Return the polymer nodes that are in contact with another chain, in the graphs `graphs`."""
    schema, offsets = workspace.schema, workspace.get_offsets("node")
    pos, is_present = get_node_positions(workspace)
    is_candidate = np.ones(len(pos), bool) if is_present is None else is_present.copy()
    chains, distance = workspace.get_global_indices("chain"), _RESIDUE_CONTACT_DISTANCE
    strands, strand_chains = PointSet(pos[:0], chains[:0], 0 * offsets), chains[:0]
    if has_atom_nodes(schema):
        chains, distance = chains[workspace.get_global_indices("residue")], _ATOM_CONTACT_DISTANCE
        if "molecule_type" in workspace:
            is_candidate &= _has_molecule_type(workspace, _POLYMER_TYPES)
    elif all(name in workspace for name in [*get_partner_fields(schema), "component_chain"]):
        is_polymer = _has_molecule_type(workspace, _POLYMER_TYPES)
        strands = select_points(workspace, "partner_pos", is_polymer)
        components = workspace.get_global_indices("partner_component")[strands.indices]
        strand_chains = workspace.get_global_indices("component_chain")[components]
    is_interface = np.zeros(len(pos), bool)
    for graph in graphs.tolist():
        nodes = offsets[graph] + np.flatnonzero(is_candidate[offsets[graph] : offsets[graph + 1]])
        strand_atoms = slice(*strands.offsets[graph : graph + 2])
        labels = np.concatenate([chains[nodes], strand_chains[strand_atoms]])
        if (labels[1:] != labels[:-1]).any():
            pairs = find_close_pairs(
                np.concatenate([pos[nodes], strands.pos[strand_atoms]]), distance
            )
            contacts = pairs[:, labels[pairs[0]] != labels[pairs[1]]]
            is_interface[nodes[contacts[contacts < len(nodes)]]] = True
    indices = np.flatnonzero(is_interface)
    return PointSet(pos[indices], indices, indices.searchsorted(offsets))


def _get_protein_atoms(workspace: Workspace, is_partner: Array) -> PointSet:
    schema = workspace.schema
    if has_atom_nodes(schema):
        return select_points(workspace, "pos", ~is_partner)
    if atoms := find_atom_fields(schema):
        return select_points(workspace, atoms.pos)
    if not has_backbone(schema):
        return select_points(workspace, "pos")
    mask = get_backbone_mask(workspace)
    indices = np.flatnonzero(mask)
    offsets = indices.searchsorted(workspace.get_offsets("node") * mask.shape[1])
    return PointSet(workspace["backbone"].reshape(-1, 3).take(indices, 0), indices, offsets)


def find_nearby_components(workspace: Workspace, radius: float) -> tuple[Array, str]:
    """Return the components with an atom within `radius` of a protein atom, and their set.

    In an atom graph, that set also has the protein's residues, which are all returned. A graph
    without protein atoms keeps its components.
    """
    _, pos_name, component_field = get_partner_fields(workspace.schema)
    (component_set,) = workspace.schema[component_field].into
    is_partner = ~_has_molecule_type(workspace, ("protein",))
    protein = _get_protein_atoms(workspace, is_partner)
    partners = select_points(workspace, pos_name, is_partner)
    is_near = ~is_partner
    for atoms, others in zip(
        protein.iter_graph_slices(), partners.iter_graph_slices(), strict=True
    ):
        if atoms.start == atoms.stop:
            is_near[partners.indices[others]] = True
        elif others.start < others.stop:
            tree = build_kd_tree(protein.pos[atoms])
            distances = tree.query(partners.pos[others], distance_upper_bound=2 * radius)[0]
            is_near[partners.indices[others]] = distances <= radius
    return np.unique(workspace.get_global_indices(component_field)[is_near]), component_set
