"""The atom table: the common output of all structure file readers."""

import functools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphrecord.errors import GraphRecordError

Indices = NDArray[np.intp]
Mask = NDArray[np.bool_]
Names = NDArray[np.bytes_]
Floats = NDArray[np.float64]

HYDROGEN, CARBON = 1, 6
MAX_COORDINATE = 1e6  # Å; beyond it float32 no longer resolves a bond
_INTEGER_TYPES = {np.dtype(f"S{size}"): np.dtype(f"u{size}") for size in (1, 2, 4, 8)}
_MAX_LINEAR_KEYS = 8  # For more, a binary search is faster.


@dataclass(frozen=True)
class Header:
    """Entry-level metadata of a structure file."""

    resolution: float = math.nan
    method: str = ""
    deposited: str = ""  # ISO date, such as 2001-05-11
    released: str = ""
    b_factor_is_plddt: bool = False
    sequences: Mapping[str, Sequence[str]] = field(default_factory=dict)  # residue names, by chain
    parents: Mapping[str, str] = field(default_factory=dict)  # of modified residues: MSE -> MET
    entities: Mapping[str, int] = field(default_factory=dict)  # entity numbers, by polymer chain


@dataclass(frozen=True)
class AtomTable:
    """One model as parallel arrays with one row per atom. Each residue's atoms are contiguous."""

    residue: Indices  # zero-based index; two residue types at one position are two residues
    chain_part: Indices  # index of the contiguous chain section in the file
    chain: Names  # the author's chain id, or the segment name where that is blank
    segment: Names
    residue_name: Names  # upper case
    residue_number: NDArray[np.int32]
    insertion_code: NDArray[np.uint8]  # ASCII; a space for none
    sequence_position: Indices  # index into the chain's full sequence; -1 if not in the file
    name: Names  # upper case
    element: NDArray[np.uint8]  # atomic number; 0 if unknown
    charge: NDArray[np.int8]  # formal charge; 0 if the file states none
    altloc: NDArray[np.uint8]  # ASCII; 0 for none
    occupancy: NDArray[np.float32]
    b_factor: NDArray[np.float32]
    pos: Floats
    is_hetero: Mask
    in_polymer: Mask  # this and outside_polymer are both false if the file has no entity type
    outside_polymer: Mask
    line_number: NDArray[np.int32]  # of a PDB line without an element or coordinates; else 0
    header: Header
    # The number of the model's heavy atoms that have no row, by reason.
    omitted_atoms: Counter[str] = field(default_factory=Counter)

    def drop_atoms(self, is_dropped: Mask, reason: str) -> "AtomTable":
        """Return the table without the rows `is_dropped`, and count them in `omitted_atoms`."""
        if not is_dropped.any():
            return self
        if is_dropped.all():
            raise GraphRecordError(
                f"has only atoms {reason}. Correct the file, or remove it from the inputs."
            )
        columns: dict[str, Any] = {
            name: column[~is_dropped]
            for name, column in vars(self).items()
            if isinstance(column, np.ndarray)
        }
        columns["residue"] = find_group_starts(columns["residue"]).cumsum() - 1
        count = int(np.count_nonzero(self.element[is_dropped] != HYDROGEN))
        return replace(self, **columns, omitted_atoms=self.omitted_atoms + Counter({reason: count}))

    def check_atoms(self, rows: Indices) -> None:
        """Raise if one of the atoms `rows` has invalid coordinates or an unknown element."""
        is_valid = np.abs(self.pos.take(rows, axis=0)) <= MAX_COORDINATE
        if not is_valid.all():
            atom = rows[is_valid.all(axis=1).argmin()]
            advice = " A PDB file has them in columns 31 to 54." if self.line_number[atom] else ""
            raise GraphRecordError(
                f"{self._describe_atom(atom)} has the coordinates {self.pos[atom].tolist()}; "
                f"each must be a number within ±{MAX_COORDINATE:,.0f} Å.{advice}"
            )
        for atom in rows[self.element[rows] == 0]:
            raise GraphRecordError(
                f"{self._describe_atom(atom)} has no element symbol, and its name implies none. "
                "Add the symbol: in columns 77 and 78 of a PDB file, or as _atom_site.type_symbol."
            )

    def _describe_atom(self, atom: int) -> str:
        prefix = f"line {self.line_number[atom]}: " if self.line_number[atom] else ""
        return f"{prefix}atom {decode_name(self.name[atom])} in {self.describe_residue(atom)}"

    def describe_residue(self, atom: int) -> str:
        """Describe the residue of row `atom`, for an error message."""
        number = f"{self.residue_number[atom]}{chr(self.insertion_code[atom]).strip()}"
        name, chain = decode_name(self.residue_name[atom]), decode_name(self.chain[atom])
        return f"residue {name} {number} of chain {chain!r}"


def decode_name(name: bytes) -> str:
    return name.decode(errors="replace")


def _view_as_integers(column: NDArray[np.generic]) -> NDArray[np.generic]:
    """View short byte strings as integers, which NumPy compares many times faster."""
    integer_type = _INTEGER_TYPES.get(column.dtype)
    return column if integer_type is None else column.view(integer_type)


@functools.lru_cache(maxsize=256)
def _encode_keys(names: tuple[str | bytes, ...], dtype: np.dtype[np.bytes_]) -> NDArray[np.generic]:
    return np.sort(_view_as_integers(np.array(names, dtype)))


def match_name(names: Names, name: bytes) -> Mask:
    """Compute `names == name` quickly. `name` must fit the item size of `names`."""
    is_equal: Mask = _view_as_integers(names) == _encode_keys((name,), names.dtype)[0]
    return is_equal


def match_names(names: Names, candidates: tuple[str | bytes, ...]) -> Mask:
    """Compute `np.isin(names, candidates)` quickly. Each must fit the item size of `names`."""
    keys, values = _encode_keys(candidates, names.dtype), _view_as_integers(names)
    if len(keys) <= _MAX_LINEAR_KEYS:
        is_member: Mask = (keys[:, None] == values).any(axis=0)
    else:
        is_member = keys.take(keys.searchsorted(values), mode="clip") == values
    return is_member


def find_group_starts(*columns: NDArray[np.generic]) -> Mask:
    """Mask the first row, and each row where any of `columns` differs from the previous row."""
    is_start = np.zeros(len(columns[0]), bool)
    is_start[:1] = True
    for column in map(_view_as_integers, columns):
        is_start[1:] |= column[1:] != column[:-1]
    return is_start


def group_rows(group: NDArray[np.integer], group_count: int) -> list[Indices]:
    """Return, for each value in `range(group_count)`, the rows of `group` with that value."""
    ends = np.bincount(group, minlength=group_count).cumsum().tolist()
    rows = np.argsort(group, kind="stable")
    return [rows[start:end] for start, end in zip([0, *ends], ends, strict=False)]
