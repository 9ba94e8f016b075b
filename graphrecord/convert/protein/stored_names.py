"""Encodes the names that `residue_type` and `atom_type` cannot express.

Neither field has a string per residue or atom, which every batch would have to decode.
"""

import re
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from graphrecord.convert.protein.atoms import Names, decode_name
from graphrecord.convert.protein.names import ATOM_TYPES, LETTERS, RESIDUE_TYPES, SIMULATION_NAMES
from graphrecord.convert.protein.residue_atoms import Atoms
from graphrecord.convert.protein.residues import Residues

_ATOM_NAME_LENGTH = 4  # the limit of the PDB format and of the Chemical Component Dictionary
_STANDARD_NAMES = np.array(RESIDUE_TYPES, "S8")
_MODIFICATION = re.compile(r"([A-Z])(\d+):(\S+)")


def encode_modifications(residues: Residues, chain_count: int) -> list[str]:
    """List each chain's modified residues by parent and 1-based position: "M1:MSE S20:SEP".

    Positions do not change in a crop, and the parent's letter reveals a later mutation.
    """
    entries: list[list[str]] = [[] for _ in range(chain_count)]
    for row in np.flatnonzero(residues.name != _STANDARD_NAMES[residues.type]).tolist():
        name, code = decode_name(residues.name[row]), residues.type[row]
        if SIMULATION_NAMES.get(name) != RESIDUE_TYPES[code]:
            entry = f"{LETTERS[code]}{residues.sequence_position[row] + 1}:{name}"
            entries[residues.chain[row]].append(entry)
    return list(map(" ".join, entries))


def parse_modifications(text: str) -> Iterator[tuple[int, int, str]]:
    """Yield the parent's residue type, the 0-based sequence position and the name of each entry."""
    for letter, number, name in _MODIFICATION.findall(text):
        yield LETTERS.find(letter), int(number) - 1, name


def encode_atom_names(atoms: Atoms) -> NDArray[np.uint8]:
    """Return [atoms, 4] ASCII codes for the atoms of type "other", and zeros for the rest.

    A name that does not fit is all zeros too, because a truncated one may not be unique.
    """
    rows = np.flatnonzero(atoms.type == ATOM_TYPES.index("other"))
    encoded = np.zeros(len(atoms.type), f"S{_ATOM_NAME_LENGTH}")
    encoded[rows] = [
        name if len(name) <= _ATOM_NAME_LENGTH and name.isascii() else ""
        for name in atoms.name[rows].tolist()
    ]
    return encoded.view(np.uint8).reshape(-1, _ATOM_NAME_LENGTH)


def decode_atom_names(codes: NDArray[np.integer]) -> Names:
    return np.ascontiguousarray(codes, np.uint8).view(f"S{_ATOM_NAME_LENGTH}")[:, 0].astype("S8")
