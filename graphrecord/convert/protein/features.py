"""Builds residue and atom graphs: features, edges, units and vocabularies."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from graphrecord.convert.protein import bonds, names
from graphrecord.convert.protein.atoms import decode_name, find_group_starts
from graphrecord.convert.protein.chains import Chain
from graphrecord.convert.protein.names import ATOM_TYPES, RESIDUE_TYPES
from graphrecord.convert.protein.partners import Components, build_unnamed_atoms
from graphrecord.convert.protein.residue_atoms import NO_ATOMS, Atoms
from graphrecord.convert.protein.residues import BACKBONE_ATOMS, CA, INSERTION_CODES, Residues
from graphrecord.convert.protein.settings import Settings
from graphrecord.convert.protein.stored_names import encode_atom_names, encode_modifications
from graphrecord.convert.protein.structures import Structure, concatenate_tables, take_rows
from graphrecord.model.arrays import Array
from graphrecord.model.graph import Field, Graph
from graphrecord.transforms import geometry, neighbours

RESIDUE_FEATURES = (*RESIDUE_TYPES, *geometry.ANGLE_FEATURES)
ELEMENTS = {"H": 1, "C": 6, "N": 7, "O": 8, "P": 15, "S": 16, "Se": 34}
ATOM_FEATURES = (*ELEMENTS, "other", *RESIDUE_TYPES)
_B_FACTOR_UNIT = "angstrom^2 or pLDDT"
_ONE_HOT = np.eye(len(RESIDUE_TYPES), dtype=np.float32)
_LIGAND_NAME = b"ligand"  # Cannot collide with names from structure files, which are upper case.

Fields = dict[str, Field]


class _Molecules(NamedTuple):
    """The atoms of protein residues, then of the kept components, then of the ligand file."""

    atoms: Atoms  # `residue` indexes the residues followed by the components
    components: Components
    chains: list[Chain]
    molecule_type: Array  # per atom
    bonds: Array
    chemistry: dict[str, Array]  # per atom; empty without a ligand file
    bond_order: Array | None  # None without a ligand file


def build_graph(structure: Structure, settings: Settings) -> Graph:
    build_fields = _build_atom_graph if settings.nodes == "atoms" else _build_residue_graph
    fields, chains, sequence = build_fields(structure, settings)
    header, residues = structure.header, structure.residues
    has_plddt = header.b_factor_is_plddt and len(residues.b_factor)
    mean_plddt = residues.b_factor.mean(dtype=np.float64) if has_plddt else np.nan
    return Graph(
        fields=fields
        | {
            "chain_name": Field([chain.name for chain in chains], "chain"),
            "chain_sequence": Field([chain.sequence for chain in chains], "chain"),
            "chain_entity": Field(np.array([chain.entity for chain in chains], np.int32), "chain"),
            "chain_modifications": Field(encode_modifications(residues, len(chains)), "chain"),
        },
        context={
            "id": structure.id,
            "sequence": sequence,
            "entry": structure.entry,
            "entity": _format_entity(structure),
            "resolution": Field(np.array(header.resolution, np.float32), unit="angstrom"),
            "method": header.method,
            "deposited": header.deposited,
            "released": header.released,
            "b_factor_is_plddt": np.array(header.b_factor_is_plddt),
            "mean_plddt": np.array(mean_plddt, np.float32),
        },
        metadata=settings.to_metadata(),
    )


def _format_entity(structure: Structure) -> str:
    """Return the id that RCSB gives the graph's protein, or else its strands, if there is one."""
    protein_chain_count = structure.residues.chain.max(initial=-1) + 1
    chains = structure.chains[:protein_chain_count] or structure.chains
    entities = {chain.entity for chain in chains if chain.sequence}
    return f"{structure.entry}_{entities.pop()}" if len(entities) == 1 and all(entities) else ""


def _build_residue_graph(
    structure: Structure, settings: Settings
) -> tuple[Fields, list[Chain], str]:
    """Derived fields depend only on stored fields, so transforms can reproduce them exactly."""
    residues, chains = structure.residues, structure.chains
    backbone, mask = residues.backbone.astype(np.float32), residues.backbone_mask
    fields = {
        "backbone": Field(backbone, "node", unit="angstrom", vocabulary=BACKBONE_ATOMS),
        "backbone_mask": Field(mask, "node", vocabulary=BACKBONE_ATOMS),
        "b_factor": Field(residues.b_factor, "node", unit=_B_FACTOR_UNIT),
    } | _build_residue_fields(residues, "node")
    if not settings.lean:
        pos = backbone[:, CA].copy()
        starts = geometry.find_fragment_starts(backbone, mask, find_group_starts(residues.chain))
        x = np.hstack(
            [_ONE_HOT[residues.type], geometry.compute_backbone_angles(backbone, mask, starts)]
        )
        nodes = {"x": Field(x, "node", vocabulary=RESIDUE_FEATURES)}
        nodes["pos"] = Field(pos, "node", unit="angstrom")
        edges_by_type = _find_spatial_edges(pos, settings)
        if max_separation := settings.sequence_neighbours:
            edges_by_type["sequence"] = neighbours.make_bidirectional(
                neighbours.find_sequence_pairs(starts, max_separation)
            )
        fields = nodes | _build_edge_fields(pos, edges_by_type) | fields
    if settings.all_atoms:
        atom_fields = _build_atom_fields(structure.atoms, "atom", "node")
        fields |= {f"atom_{name.removeprefix('atom_')}": atom_fields[name] for name in atom_fields}
    if settings.has_partners:
        partners = _combine_molecules(structure, take_rows(residues, np.arange(0)), NO_ATOMS)
        fields, chains = fields | _build_partner_fields(partners), partners.chains
    return fields, chains, residues.letters


def _build_atom_graph(structure: Structure, settings: Settings) -> tuple[Fields, list[Chain], str]:
    residues = structure.residues
    molecules = _combine_molecules(structure, residues, structure.atoms)
    atoms, components, chains = molecules[:3]
    residue_fields = _build_residue_fields(residues, "residue")
    component_columns = vars(components) | {"type": np.full(len(components.name), names.UNKNOWN)}
    for name, field in residue_fields.items():
        column = component_columns[name.removeprefix("residue_")]
        residue_fields[name] = field._replace(values=np.concatenate([field.values, column]))

    element = atoms.element[:, None] == list(ELEMENTS.values())
    one_hot = _ONE_HOT[residue_fields["residue_type"].values[atoms.residue]]
    x = np.hstack([element, ~element.any(axis=1, keepdims=True), one_hot], dtype=np.float32)
    fields = {"x": Field(x, "node", vocabulary=ATOM_FEATURES)}
    fields |= _build_atom_fields(atoms, "node", "residue")
    pos = fields["pos"].values
    fields |= (
        _build_edge_fields(pos, {"covalent": molecules.bonds} | _find_spatial_edges(pos, settings))
        | residue_fields
    )
    if settings.has_partners:
        fields |= _build_chemistry_fields(molecules, "node")
        fields["component_name"] = _build_name_field(
            np.concatenate([residues.name, components.name]), "residue"
        )
    if molecules.bond_order is not None:
        order = np.full(fields["edge_index"].values.shape[1], names.NO_BOND, np.int64)
        # Merging the edge types preserves the relative order of the bonds.
        is_bond = fields["edge_type"].values[:, 0] if "edge_type" in fields else slice(None)
        order[is_bond] = molecules.bond_order
        fields["bond_order"] = Field(order, "edge", vocabulary=names.BOND_ORDERS)
    chain_positions = zip(
        components.chain.tolist(), components.sequence_position.tolist(), strict=True
    )
    letters = [
        chains[chain].sequence[position] if position >= 0 else "."
        for chain, position in chain_positions
    ]
    return fields, chains, residues.letters + "".join(letters)


def _combine_molecules(
    structure: Structure, residues: Residues, protein_atoms: Atoms
) -> _Molecules:
    components, chains, ligand = structure.components, structure.chains, structure.ligand
    partner_atoms, residue_count = structure.partner_atoms, len(residues.type)
    atoms = concatenate_tables(
        protein_atoms,
        replace(partner_atoms, residue=partner_atoms.residue + np.int32(residue_count)),
    )
    types = np.append(
        np.full(len(protein_atoms.pos), names.PROTEIN),
        components.molecule_type[partner_atoms.residue],
    )
    pairs = bonds.find_covalent_bonds(atoms, residues, types)
    if ligand is None:
        return _Molecules(atoms, components, chains, types, pairs, {}, None)

    ligand_atom_count, ligand_start = len(ligand.pos), len(atoms.pos)
    component = Components(
        np.array([_LIGAND_NAME]),
        np.array([names.LIGAND], np.int64),
        *np.array([[1], [0], [len(chains)], [-1]], np.int32),
    )
    row = np.full(ligand_atom_count, residue_count + len(components.name))
    chemistry = {
        "formal_charge": np.append(np.zeros(ligand_start, np.int32), ligand.formal_charge),
        "is_aromatic": np.append(bonds.find_aromatic_atoms(atoms, residues), ligand.is_aromatic),
    }
    return _Molecules(
        concatenate_tables(atoms, build_unnamed_atoms(ligand.element, ligand.pos, row)),
        concatenate_tables(components, component),
        [*chains, Chain("")],
        np.append(types, np.full(ligand_atom_count, names.LIGAND)),
        np.hstack([pairs, ligand.bonds + np.int32(ligand_start)]),
        chemistry,
        np.append(bonds.get_bond_orders(atoms, residues, pairs), ligand.bond_order),
    )


def _build_residue_fields(residues: Residues, set_name: str) -> Fields:
    return {
        "residue_type": Field(residues.type, set_name, vocabulary=RESIDUE_TYPES),
        "residue_number": Field(residues.number, set_name),
        "sequence_position": Field(residues.sequence_position, set_name),
        "insertion_code": Field(residues.insertion_code, set_name, vocabulary=INSERTION_CODES),
        "chain": Field(residues.chain, set_name, into="chain"),
    }


def _build_atom_fields(atoms: Atoms, set_name: str, residue_set: str) -> Fields:
    return {
        "pos": Field(atoms.pos.astype(np.float32), set_name, unit="angstrom"),
        "element": Field(atoms.element, set_name, unit="atomic number"),
        "atom_type": Field(atoms.type, set_name, vocabulary=ATOM_TYPES),
        "atom_name": Field(encode_atom_names(atoms), set_name),
        "b_factor": Field(atoms.b_factor, set_name, unit=_B_FACTOR_UNIT),
        "residue": Field(atoms.residue, set_name, into=residue_set),
    }


def _build_partner_fields(partners: _Molecules) -> Fields:
    atom_fields, components = (
        _build_atom_fields(partners.atoms, "partner", "component"),
        partners.components,
    )
    fields = {
        f"partner_{name}": atom_fields[name] for name in ("pos", "element", "atom_name", "b_factor")
    } | {
        "partner_component": atom_fields["residue"],
        "partner_bond": Field(partners.bonds, (None, "bond"), into=("partner", "partner")),
        "component_name": _build_name_field(components.name, "component"),
        "component_number": Field(components.number, "component"),
        "component_insertion_code": Field(
            components.insertion_code, "component", vocabulary=INSERTION_CODES
        ),
        "component_sequence_position": Field(components.sequence_position, "component"),
        "component_chain": Field(components.chain, "component", into="chain"),
    }
    if partners.bond_order is not None:
        fields["bond_order"] = Field(partners.bond_order, "bond", vocabulary=names.BOND_ORDERS)
    return fields | _build_chemistry_fields(partners, "partner")


def _build_chemistry_fields(molecules: _Molecules, set_name: str) -> Fields:
    types = Field(molecules.molecule_type, set_name, vocabulary=names.MOLECULE_TYPES)
    return {"molecule_type": types} | {
        name: Field(values, set_name) for name, values in molecules.chemistry.items()
    }


def _build_name_field(encoded_names: Array, set_name: str) -> Field:
    unique_names, inverse = np.unique(encoded_names, return_inverse=True)
    # An array, because the string dtype cannot be inferred from an empty list.
    return Field(np.array([decode_name(name) for name in unique_names], str)[inverse], set_name)


def _find_spatial_edges(pos: Array, settings: Settings) -> dict[str, Array]:
    edges_by_type, sizes = {}, np.array([len(pos)])
    if settings.neighbours:
        edges_by_type["nearest"] = neighbours.find_nearest_neighbours(
            pos, sizes, settings.neighbours
        )
    if settings.radius:
        (edges_by_type["radius"],) = neighbours.find_radius_neighbours(pos, sizes, settings.radius)
    return edges_by_type


def _build_edge_fields(pos: Array, edges_by_type: dict[str, Array]) -> Fields:
    if not edges_by_type:
        return {}
    edge_index, fields = next(iter(edges_by_type.values())), {}
    if len(edges_by_type) > 1:
        edge_index, types = neighbours.merge_edge_types(list(edges_by_type.values()))
        fields["edge_type"] = Field(types, "edge", vocabulary=tuple(edges_by_type))
    values, unit = (
        geometry.compute_edge_geometry(pos, edge_index),
        geometry.EDGE_UNITS.format("angstrom"),
    )
    return {
        "edge_index": Field(edge_index, (None, "edge"), into=("node", "node")),
        "edge_attr": Field(values, "edge", unit=unit, vocabulary=geometry.EDGE_FEATURES),
    } | fields
