"""Selects the atoms of protein residues: one conformer each, with standard names and elements."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from graphrecord.convert.protein.atoms import (
    HYDROGEN,
    Floats,
    Indices,
    decode_name,
    find_group_starts,
)
from graphrecord.convert.protein.names import ATOM_TYPES, OXT_ALIASES
from graphrecord.convert.protein.residues import CA, OXYGEN, ResidueSelection


@dataclass(frozen=True)
class Atoms:
    """Parallel arrays with one row per atom, grouped by residue."""

    name: NDArray[np.str_]
    type: NDArray[np.int64]  # index into ATOM_TYPES
    element: NDArray[np.int64]  # atomic number
    residue: NDArray[np.int32]  # row index into the residue table
    pos: Floats
    b_factor: NDArray[np.float32]
    table_row: Indices  # row of the atom table; -1 for an atom of the --ligand file


NO_ATOMS = Atoms(
    np.empty(0, "U8"),
    np.empty(0, np.int64),
    np.empty(0, np.int64),
    np.empty(0, np.int32),
    np.empty((0, 3)),
    np.empty(0, np.float32),
    np.empty(0, np.intp),
)


def extract_residue_atoms(selection: ResidueSelection, hydrogens: bool) -> Atoms:
    table = selection.conformers.atoms
    rows, residue, element = _select_atoms(selection, hydrogens)
    table.check_atoms(rows)
    name = table.name[rows]
    name[rows == selection.backbone[residue, OXYGEN]] = b"O"
    is_renamed = table.name[selection.backbone[residue, OXYGEN]] != b"O"
    name[is_renamed & np.isin(name, OXT_ALIASES)] = b"OXT"
    name[(name == b"CD") & np.isin(table.residue_name[rows], (b"ILE", b"NILE", b"CILE"))] = b"CD1"
    unique_names, inverse = np.unique(name, return_inverse=True)
    decoded_names = [decode_name(name) for name in unique_names]
    types = [
        ATOM_TYPES.index(atom_name if atom_name in ATOM_TYPES else "other")
        for atom_name in decoded_names
    ]
    return Atoms(
        name=np.array(decoded_names, str)[inverse],
        type=np.array(types, np.int64)[inverse],
        element=element.astype(np.int64),
        residue=residue.astype(np.int32),
        pos=table.pos[rows],
        b_factor=table.b_factor[rows],
        table_row=rows,
    )


def _select_atoms(selection: ResidueSelection, hydrogens: bool) -> Indices:
    """Return [3, atoms]: each selected atom's row in the atom table, residue index and element."""
    conformers, table = selection.conformers, selection.conformers.atoms
    residue_by_position = np.full(len(conformers.type_atom) + 1, -1)  # extra entry for position -1
    residue_by_position[conformers.position[selection.backbone[:, CA]]] = np.arange(
        len(selection.backbone)
    )
    residue, element = residue_by_position[conformers.position], table.element

    is_backbone = np.zeros(len(residue), bool)
    is_backbone[selection.backbone[selection.backbone >= 0]] = True
    type_atom = selection.type_atom[residue]
    is_shared = (table.altloc == 0) & (table.altloc[type_atom] != 0)
    matches_residue_type = (
        is_backbone | is_shared | (table.residue_name == table.residue_name[type_atom])
    )
    # Another conformer may supply a missing heavy atom, but its hydrogens belong to another state.
    passes_hydrogen_filter = (element != HYDROGEN) | (hydrogens & conformers.is_preferred)
    rows = np.flatnonzero((residue >= 0) & matches_residue_type & passes_hydrogen_filter)

    sort_keys = (-table.occupancy, ~conformers.is_preferred, ~is_backbone, table.name, residue)
    rows = rows[np.lexsort([key[rows] for key in sort_keys])]
    # Some programs give all hydrogens one name. Keep those with no altloc and distinct coordinates.
    is_fully_occupied = (table.altloc[rows] == 0) & np.isin(table.occupancy[rows], (0, 1))
    is_distinct_hydrogen = (
        is_fully_occupied & find_group_starts(*table.pos[rows].T) & (element[rows] == HYDROGEN)
    )
    rows = rows[find_group_starts(residue[rows], table.name[rows]) | is_distinct_hydrogen]
    rows = rows[np.lexsort((rows, residue[rows]))]
    return np.stack([rows, residue[rows], element[rows]])
