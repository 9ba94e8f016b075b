"""Covalent bonds: from templates in standard residues, and by distance elsewhere."""

from itertools import pairwise

import gemmi
import numpy as np

from graphrecord.convert.protein import names
from graphrecord.convert.protein.atoms import CARBON, HYDROGEN, Indices, Mask
from graphrecord.convert.protein.names import ATOM_TYPES, RESIDUE_TYPES, SIDE_CHAINS
from graphrecord.convert.protein.residue_atoms import Atoms
from graphrecord.convert.protein.residues import C, N, Residues
from graphrecord.model.arrays import Array
from graphrecord.transforms.neighbours import find_close_pairs, make_bidirectional

# Tolerance in Å above the sum of covalent radii. It is smaller between amino acids, where steric
# clashes would otherwise count as bonds.
_BOND_TOLERANCE, _CROSS_LINK_TOLERANCE = 0.45, 0.15
_SULPHUR = 16
_MIN_BOND_LENGTH = 0.4  # Å
_OVERLAP_DISTANCE = 1.0  # Å; molecules with heavy atoms this close are alternatives, and not bonded
_COVALENT_RADII = np.array([gemmi.Element(number).covalent_r for number in range(119)])
_IS_METAL = np.array([gemmi.Element(number).is_metal for number in range(119)])


def _build_templates() -> tuple[Indices, Mask, Array]:
    """Return each residue type's bonds, mask of atom types, and bond order per atom type pair.

    The bonds are [types, bonds, 2] atom types, padded with -1.
    """
    bonds = np.full((len(RESIDUE_TYPES), 16, 2), -1)
    has_atom_type = np.zeros((len(RESIDUE_TYPES), len(ATOM_TYPES)), bool)
    orders = np.full((*has_atom_type.shape, len(ATOM_TYPES)), names.SINGLE, np.int8)
    for row, name in enumerate(RESIDUE_TYPES):
        paths = [path.split("-") for path in f"N-CA-C-O C-OXT {SIDE_CHAINS.get(name, '')}".split()]
        residue_bonds = [pair for path in paths for pair in pairwise(map(ATOM_TYPES.index, path))]
        bonds[row, : len(residue_bonds)] = residue_bonds
        has_atom_type[row, np.ravel(residue_bonds)] = True
        for order, atom_names in (
            (names.DOUBLE, "C O"),
            (names.DOUBLE, names.DOUBLE_BONDS.get(name, "")),
            (names.AROMATIC, names.AROMATIC_ATOMS.get(name, "")),
        ):
            atom_types = np.array([ATOM_TYPES.index(atom) for atom in atom_names.split()], np.intp)
            orders[row, atom_types[:, None], atom_types] = order
    return bonds, has_atom_type, orders


_TEMPLATE_BONDS, _TEMPLATE_HAS_ATOM, _TEMPLATE_ORDERS = _build_templates()


def find_covalent_bonds(atoms: Atoms, residues: Residues, molecule_type: Array) -> Array:
    """Return bonds as bidirectional edges.

    `atoms` may include atoms of components, whose indices follow those of `residues`.
    """
    has_template, types = _match_templates(atoms, residues)
    rows = np.full((len(residues.type), len(ATOM_TYPES)), -1)  # the last column, "other", stays -1
    template_atoms = np.flatnonzero(_TEMPLATE_HAS_ATOM[types, atoms.type])
    rows[atoms.residue[template_atoms], atoms.type[template_atoms]] = template_atoms

    standard_residues = np.flatnonzero(np.bincount(atoms.residue[has_template]))
    intra_residue_bonds = (
        rows[standard_residues[:, None, None], _TEMPLATE_BONDS[residues.type[standard_residues]]]
        .reshape(-1, 2)
        .T
    )
    peptide_bonds = np.stack([rows[:-1, C], rows[1:, N]])[:, ~residues.starts_fragment[1:]]
    pairs = np.hstack(
        [
            intra_residue_bonds,
            peptide_bonds,
            _find_bonds_by_distance(atoms, has_template, molecule_type),
        ]
    )
    return make_bidirectional(pairs[:, (pairs >= 0).all(axis=0)].astype(np.int32))


def find_ligand_bonds(atoms: Atoms) -> Array:
    """Return [2, bonds]: each bond of one small molecule once, found by distance."""
    atom_count = len(atoms.pos)
    return _find_bonds_by_distance(
        atoms, np.zeros(atom_count, bool), np.full(atom_count, names.LIGAND)
    )


def get_bond_orders(atoms: Atoms, residues: Residues, bonds: Array) -> Array:
    """Return an index into BOND_ORDERS for each of `bonds`.

    The order is known within and between standard residues, and for bonds to hydrogen.
    """
    has_template, types = _match_templates(atoms, residues)
    is_intra_residue = atoms.residue[bonds[0]] == atoms.residue[bonds[1]]
    template_orders = _TEMPLATE_ORDERS[types[bonds[0]], atoms.type[bonds[0]], atoms.type[bonds[1]]]
    is_known = has_template[bonds].all(axis=0) | (atoms.element[bonds] == HYDROGEN).any(axis=0)
    return np.where(
        is_known, np.where(is_intra_residue, template_orders, names.SINGLE), names.UNKNOWN_ORDER
    )


def find_aromatic_atoms(atoms: Atoms, residues: Residues) -> Mask:
    """Mask the atoms in the aromatic rings of standard residues."""
    has_template, types = _match_templates(atoms, residues)
    is_aromatic: Mask = has_template & (
        _TEMPLATE_ORDERS[types, atoms.type, atoms.type] == names.AROMATIC
    )
    return is_aromatic


def _match_templates(atoms: Atoms, residues: Residues) -> tuple[Mask, Indices]:
    """Return, per atom, whether it is a heavy atom of a standard residue, and the residue type."""
    types = np.append(residues.type, names.UNKNOWN).take(atoms.residue, mode="clip")
    is_heavy = atoms.element != HYDROGEN
    is_standard = np.bincount(atoms.residue, is_heavy & ~_TEMPLATE_HAS_ATOM[types, atoms.type]) == 0
    return is_heavy & is_standard[atoms.residue], types


def _find_bonds_by_distance(atoms: Atoms, has_template: Mask, molecule_type: Array) -> Array:
    """Find bonds of hydrogens, modified residues and components, and cross-links (disulfides)."""
    non_ions = np.flatnonzero(molecule_type != names.ION)
    radius = _COVALENT_RADII[atoms.element]
    pairs = non_ions[
        find_close_pairs(atoms.pos[non_ions], 2 * radius[non_ions].max(initial=0) + _BOND_TOLERANCE)
    ]
    length = np.linalg.norm(atoms.pos[pairs[0]] - atoms.pos[pairs[1]], axis=1)
    excess = length - radius[pairs].sum(axis=0)
    is_close = excess <= _BOND_TOLERANCE
    pairs, length, excess = pairs[:, is_close], length[is_close], excess[is_close]
    element, residue = atoms.element[pairs], atoms.residue[pairs].astype(np.int64)
    hydrogen_count, metal_count = (element == HYDROGEN).sum(axis=0), _IS_METAL[element].sum(axis=0)

    is_intra_residue_bond = (
        ~has_template[pairs].all(axis=0) & (hydrogen_count < 2) & (metal_count < 2)
    )
    has_partner = (molecule_type[pairs] != names.PROTEIN).any(axis=0)
    tolerance = np.where(
        has_partner | (element >= _SULPHUR).all(axis=0), _BOND_TOLERANCE, _CROSS_LINK_TOLERANCE
    )
    # Side chains cross-link through N, O or S. Two carbons that close are a clash.
    is_clash = has_template[pairs].all(axis=0) & (element == CARBON).all(axis=0)
    is_clash |= (molecule_type[pairs] == names.WATER).any(axis=0)
    residue_pair = residue[0] << 32 | residue[1]
    overlaps = (hydrogen_count == 0) & (length < _OVERLAP_DISTANCE) & has_partner
    is_clash |= np.isin(residue_pair, residue_pair[overlaps])
    is_cross_link = (hydrogen_count == 0) & (metal_count == 0) & ~is_clash & (excess <= tolerance)
    is_bond = np.where(residue[0] == residue[1], is_intra_residue_bond, is_cross_link)
    return pairs[:, is_bond & (length > _MIN_BOND_LENGTH)]
