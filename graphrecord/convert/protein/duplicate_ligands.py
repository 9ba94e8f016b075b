"""Removes a structure's own copy of the molecule that --ligand supplies."""

import numpy as np
from scipy.spatial import KDTree

from graphrecord.convert.protein import omissions
from graphrecord.convert.protein.atoms import HYDROGEN, AtomTable, Indices
from graphrecord.convert.protein.formats.ligand_files import Ligand

_SAME_ATOM_DISTANCE = 0.5  # Å
_OVERLAP_DISTANCE = 1.0  # Å; shorter than any bond between heavy atoms
_OXYGEN = 8


def remove_duplicate_ligand(table: AtomTable, ligand: Ligand) -> AtomTable:
    """Drop each residue that is `ligand`, or a part of it, in one of its conformers.

    Either each of its heavy atoms coincides with a ligand atom of the same element, or it overlaps
    the ligand and has the same heavy atoms, as the crystal pose of a redocked ligand does.
    """
    is_heavy = ligand.element != HYDROGEN
    ligand_elements, tree = ligand.element[is_heavy], KDTree(ligand.pos[is_heavy])
    lower, upper = tree.mins - _OVERLAP_DISTANCE, tree.maxes + _OVERLAP_DISTANCE
    is_in_bounds = ((table.pos >= lower) & (table.pos <= upper)).all(axis=1)
    rows = np.flatnonzero(is_in_bounds & (table.element != HYDROGEN))
    distance, nearest = tree.query(table.pos[rows])
    is_matched = np.zeros(len(table.residue), bool)
    is_matched[rows] = distance <= _SAME_ATOM_DISTANCE
    is_matched[rows] &= table.element[rows] == ligand_elements[nearest]

    def is_duplicate(conformer: Indices) -> bool:
        elements = np.sort(table.element[conformer])
        if elements.tolist() == [_OXYGEN]:  # A water is not a part of the ligand that displaces it.
            return False
        return bool(is_matched[conformer].all()) or np.array_equal(
            elements, np.sort(ligand_elements)
        )

    is_dropped = np.zeros(len(table.residue), bool)
    for residue in np.unique(table.residue[rows[distance <= _OVERLAP_DISTANCE]]):
        start, stop = np.searchsorted(table.residue, [residue, residue + 1])
        heavy_rows = start + np.flatnonzero(table.element[start:stop] != HYDROGEN)
        altloc = table.altloc[heavy_rows]
        is_dropped[start:stop] = any(
            is_duplicate(heavy_rows[(altloc == 0) | (altloc == label)])
            for label in set(altloc.tolist()) - {0} or {0}
        )
    return table.drop_atoms(is_dropped, omissions.REPLACED)
