"""Reduces alternate locations and residue types to one set of atoms per position."""

from dataclasses import dataclass

import numpy as np

from graphrecord.convert.protein.atoms import (
    AtomTable,
    Indices,
    Mask,
    find_group_starts,
    match_name,
)
from graphrecord.errors import GraphRecordError

# Unlabelled CA atoms further apart than this (Å) are two residues, not two conformers.
_SAME_RESIDUE_DISTANCE = 2.5


@dataclass(frozen=True)
class Conformers:
    """The atoms of the highest-occupancy conformer at each position in a chain."""

    atoms: AtomTable
    position: Indices  # per atom; -1 for an excluded atom
    is_preferred: Mask  # per atom: shared by all conformers, or part of the selected one
    type_atom: Indices  # per position: an atom of the selected conformer, or -1 without altlocs

    def find_atoms(self, name: bytes) -> Indices:
        """Return each position's atom row for `name`, or -1. Falls back to other conformers."""
        rows = match_name(self.atoms.name, name).nonzero()[0]
        rows = rows[self.position[rows] >= 0]
        position = self.position[rows]
        if (position[1:] <= position[:-1]).any():  # Otherwise positions are unique and sorted.
            rows = rows[
                np.lexsort((-self.atoms.occupancy[rows], ~self.is_preferred[rows], position))
            ]
            if name == b"CA":
                self._reject_merged_residues(rows)
            return _get_first_row_per_position(rows, self.position, len(self.type_atom))
        first_rows = np.full(len(self.type_atom), -1)
        first_rows[position] = rows
        return first_rows

    def _reject_merged_residues(self, rows: Indices) -> None:
        repeats = np.flatnonzero(~find_group_starts(self.position[rows], self.atoms.altloc[rows]))
        distance = np.linalg.norm(
            self.atoms.pos[rows[repeats]] - self.atoms.pos[rows[repeats - 1]], axis=1
        )
        for atom in rows[repeats[distance > _SAME_RESIDUE_DISTANCE]]:
            raise GraphRecordError(
                f"{self.atoms.describe_residue(atom)} is listed twice, with different coordinates; "
                "each residue needs a unique chain id and number."
            )


def select_conformers(atoms: AtomTable, starts: Indices, is_selected: Mask) -> Conformers:
    """Select the highest-occupancy conformer at each position.

    For each residue, `starts` has its first atom and `is_selected` whether to include it.
    """
    position = _assign_positions(atoms, starts, is_selected)[atoms.residue]
    rows = np.flatnonzero((atoms.altloc != 0) & (position >= 0))
    is_preferred = np.ones(len(position), bool)
    if not len(rows):
        return Conformers(atoms, position, is_preferred, np.full(len(starts), -1))
    _, first, conformer = np.unique(
        position[rows] * 256 + atoms.altloc[rows], return_index=True, return_inverse=True
    )
    # Rounded, so that equal occupancies tie and the first in the file wins.
    occupancy = (np.bincount(conformer, atoms.occupancy[rows]) / np.bincount(conformer)).round(4)
    first_atoms = rows[first]
    first_atoms = first_atoms[np.lexsort((first_atoms, -occupancy, position[first_atoms]))]
    type_atom = _get_first_row_per_position(first_atoms, position, len(starts))
    is_preferred[rows] = atoms.altloc[rows] == atoms.altloc[type_atom[position[rows]]]
    return Conformers(atoms, position, is_preferred, type_atom)


def _assign_positions(atoms: AtomTable, starts: Indices, is_selected: Mask) -> Indices:
    """Map each residue to the first residue that has the same position in the chain."""
    position = np.where(is_selected, np.arange(len(starts)), -1)
    occupancy = np.maximum.reduceat(atoms.occupancy, starts)
    has_altloc = np.maximum.reduceat(atoms.altloc, starts) > 0
    partial_residues = np.flatnonzero(
        is_selected & (has_altloc | ((occupancy > 0) & (occupancy < 1)))
    )
    columns = (
        atoms.chain_part,
        atoms.chain,
        atoms.residue_number,
        atoms.insertion_code,
        atoms.outside_polymer,
    )
    position_keys = zip(
        *(column[starts[partial_residues]].tolist() for column in columns), strict=True
    )
    first_residue_by_key: dict[tuple[object, ...], int] = {}
    for residue, key in zip(partial_residues.tolist(), position_keys, strict=True):
        position[residue] = first_residue_by_key.setdefault(key, residue)
    return position


def _get_first_row_per_position(rows: Indices, position: Indices, position_count: int) -> Indices:
    rows = rows[find_group_starts(position[rows])]
    first_rows = np.full(position_count, -1)
    first_rows[position[rows]] = rows
    return first_rows
