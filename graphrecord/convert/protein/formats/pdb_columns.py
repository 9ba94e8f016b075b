"""Normalizes the PDB dialects that gemmi would misread to the standard columns."""

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import gemmi
import numpy as np
from numpy.typing import NDArray

from graphrecord.convert.protein import omissions
from graphrecord.convert.protein.atoms import (
    Indices,
    Mask,
    Names,
    decode_name,
    find_group_starts,
    match_name,
    match_names,
)
from graphrecord.convert.protein.names import (
    GROMOS_NUCLEOTIDES,
    RESIDUE_TYPES,
    SIMULATION_NAMES,
    WATER_NAMES,
)
from graphrecord.errors import GraphRecordError
from graphrecord.system.limits import require_memory

Characters = NDArray[np.uint8]  # [lines, columns]

_LINE_WIDTH = 81  # 80 columns and the newline
_SPACE = ord(" ")
_RECORD = slice(0, 4)
_SERIAL = slice(6, 11)
_AFTER_SERIAL = 11
_ATOM_NAME = slice(12, 16)
_ALTLOC = slice(16, 17)
_RESIDUE_NAME = slice(17, 21)
_RESIDUE_ID = slice(21, 27)  # chain, number and insertion code
_RESIDUE_LABEL = slice(21, 29)  # the same, widened to the eight bytes that compare quickly
_CHAIN = slice(21, 22)
_LONG_CHAIN = slice(20, 22)
_COORDINATES = slice(30, 54)
_X_DECIMAL_POINT = 34  # the decimal point of x
_SEGMENT = slice(72, 76)
_ELEMENT = slice(76, 78)
_CHARGE = slice(78, 80)
_LEGACY_LABEL = slice(72, 80)
_ENTRY_CODE_AND_LINE_NUMBER = re.compile(rb"\d\w{3}[ \w][ \d]{2}\d")
_BOUNDARY = re.compile(rb"\n(END(?!\S)|ENDMDL|MODEL(?![A-Z]))")
_ATOM_LINE = re.compile(rb"(?:ATOM|HETA).{8}(.{15})")  # with its atom's and residue's labels
_NEXT_ATOM_LINE = re.compile(b"\n" + _ATOM_LINE.pattern)  # Far faster to search for than "^".
_IS_SIDE_CHAIN_LETTER = np.isin(np.arange(256), list(b"BGDEZH"))
_IS_SIDE_CHAIN_ELEMENT = np.isin(np.arange(256), list(b"CNOS"))
_STANDARD_NAMES = tuple(f"{name} " for name in RESIDUE_TYPES if name != "UNK")
_SHORT_NAMES = SIMULATION_NAMES | GROMOS_NUCLEOTIDES | {name: name[:3] for name in WATER_NAMES}
# PDB2PQR gives the atoms that a CHARMM patch changes the name of the patch.
_PATCH_NAMES = frozenset(b"TER NTER CTER 5TER 3TER DISU GLYP PROP ASPP GLUP DEO1 DEO2".split())
_SYMBOLS = [gemmi.Element(number).name.upper() for number in range(1, 120)]  # the last is D
_IS_SYMBOL = np.zeros(1 << 16, bool)  # by the two bytes of the element columns
_IS_SYMBOL[
    np.array(
        [
            text
            for s in _SYMBOLS
            for text in (s.rjust(2), s.ljust(2), s.title(), s.lower().rjust(2))
        ],
        "S2",
    ).view(np.uint16)
] = True
# Two-letter symbols, less those that also begin common names of H, C, N, O and P, as HG and CD do.
_UNAMBIGUOUS_SYMBOLS = [s for s in _SYMBOLS[:98] if re.fullmatch("(?!H|[CNOP][ABDEH])..", s)]
_IS_UNAMBIGUOUS_SYMBOL = np.zeros(1 << 16, bool)
_IS_UNAMBIGUOUS_SYMBOL[np.array(_UNAMBIGUOUS_SYMBOLS, "S2").view(np.uint16)] = True
_NAME_SYMBOL = slice(12, 14)  # the columns of the atom name that hold the element symbol
_CHARGES = tuple(f"{digit}{sign}" for digit in range(1, 10) for sign in "+-")
_BASE_36_DIGITS = np.frombuffer(b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZ", np.uint8)
_AROUND_RESIDUE_NAME = slice(13, 26)  # contains the residue name even in a shifted line
_WATER = re.compile("|".join(WATER_NAMES).encode())
_AMINO_ACID = re.compile("|".join([*RESIDUE_TYPES, *SIMULATION_NAMES, "MSE"]).encode())
_NAN_COORDINATES = np.frombuffer(
    (b"     nan" * 3).ljust(_LINE_WIDTH - 1 - _COORDINATES.start), np.uint8
)


def get_header_length(text: bytes) -> int:
    """Return the number of bytes before the first atom record."""
    atom = _find_first_atom(text, 0, len(text))
    return atom.start() if atom else len(text)


def find_model_spans(text: bytes, start: int) -> tuple[list[slice], list[slice]]:
    """Return each model's byte span, and the span of any atoms that follow the last ENDMDL.

    MODEL starts a model. After END or ENDMDL alone, a model starts only if the first atom repeats,
    as in a trajectory. Other atoms there were appended: a chain in a joined file, or a ligand.
    """
    spans, first_atom, is_new, is_closed, trailer_start = [], None, False, False, None
    for begin, end, record in _iter_sections(text, start):
        is_new |= record == b"MODEL"
        is_closed |= record == b"ENDMDL"
        if atom := _find_first_atom(text, begin, end):
            if first_atom and (is_new or atom[1] == first_atom):
                spans.append(slice(start, begin))
                start, first_atom, trailer_start = begin, None, None
            elif first_atom and is_closed:
                trailer_start = trailer_start or begin
            first_atom, is_new, is_closed = first_atom or atom[1], False, False
    if first_atom:
        spans.append(slice(start, trailer_start or len(text)))
    return spans, [slice(trailer_start, len(text))] if trailer_start else []


def _find_first_atom(text: bytes, begin: int, end: int) -> re.Match[bytes] | None:
    return _ATOM_LINE.match(text, begin, end) or _NEXT_ATOM_LINE.search(text, begin, end)


def _iter_sections(text: bytes, begin: int) -> Iterator[tuple[int, int, bytes]]:
    """Yield the bounds of each section, and the record that starts it."""
    record = b""
    # D is the third letter of each such record. Finding it first takes half the time of finditer.
    characters = np.frombuffer(text, np.uint8)[begin:]
    offsets = np.flatnonzero(characters[3:] == ord("D"))
    offsets = offsets[characters[offsets] == ord("\n")] + begin
    for boundary in filter(None, (_BOUNDARY.match(text, offset) for offset in offsets.tolist())):
        yield begin, boundary.start(), record
        begin, record = boundary.start(), boundary[1]
    yield begin, len(text), record


class NormalizedLines(NamedTuple):
    text: bytes
    splits_on_ter: bool  # whether each TER record must start a new chain
    dropped_atoms: dict[str, Names]  # by reason: the chain id of each heavy atom that was removed


def normalize_model(text: bytes, span: slice, all_atoms: bool) -> NormalizedLines:
    """Normalize the lines in `span`. If `all_atoms` is false, remove side chains and water."""
    first_line = span.start + (text[span.start] == ord("\n"))
    table = _to_character_table(text[first_line : span.stop + 1])
    record = _get_column(table, _RECORD).copy()
    atoms = np.flatnonzero(match_names(record, ("ATOM", "HETA")))
    _shorten_serials(table, atoms)
    starts_residue = find_group_starts(_gather_column(table, _RESIDUE_LABEL, atoms))
    changes_name = find_group_starts(_gather_column(table, _RESIDUE_NAME, atoms))
    if (changes_name > starts_residue).any():
        _rename_patches(table, atoms, starts_residue, changes_name & ~starts_residue)
    # Parsing takes most of the time, so gemmi gets only the lines that are used.
    used_atoms, dropped_atoms = (
        (atoms, {}) if all_atoms else _drop_side_chains(table, atoms, starts_residue | changes_name)
    )
    # The last line is always checked, to detect a truncated file.
    for line, value in _find_invalid_coordinates(table, np.append(used_atoms, atoms[-1])).items():
        if not _try_mask_coordinates(table[line]):
            line_number = text.count(b"\n", 0, first_line) + line + 1
            raise GraphRecordError(
                f"line {line_number}: {decode_name(value)!r} is not a coordinate; "
                "a PDB file has x, y and z in columns 31 to 54."
            )
    if _ENTRY_CODE_AND_LINE_NUMBER.match(table[atoms[0], _LEGACY_LABEL].tobytes()):
        table[:, _LEGACY_LABEL] = _SPACE
    _complete_truncated_elements(table, used_atoms)
    # gemmi rejects the other values that programs write in the charge columns.
    charge = _get_column(table, _CHARGE)
    if (charged_lines := np.flatnonzero(~match_name(charge, b"  "))).size:
        charge[charged_lines[~match_names(charge[charged_lines], _CHARGES)]] = b"  "
    # Serials are replaced with line numbers, or with 0: gemmi stops reading at the space.
    table[:, _SERIAL.start], table[:, _SERIAL.start + 1] = ord("0"), _SPACE
    symbols = _get_column(table, _ELEMENT).view(np.uint16)[used_atoms]
    if len(unmarked_atoms := used_atoms[~_IS_SYMBOL.take(symbols)]):
        _mark_missing_elements(table, unmarked_atoms)
        _write_serials(table, unmarked_atoms, unmarked_atoms + text.count(b"\n", 0, first_line) + 1)
    _shorten_residue_names(table, used_atoms)
    restarts = _find_numbering_restarts(table, used_atoms)
    is_used = match_name(record, b"TER ")
    ends_segment = _has_segment_terminator(table, atoms, np.flatnonzero(is_used))
    is_used[used_atoms] = True
    lines = table.take(np.flatnonzero(is_used), axis=0).view(f"S{_LINE_WIDTH}")[:, 0]
    if restarts:
        insert_indices = np.searchsorted(np.flatnonzero(is_used), restarts)
        lines = np.insert(lines, insert_indices, b"TER".ljust(_LINE_WIDTH - 1) + b"\n")
    is_unnamed = (table[atoms[0], _CHAIN] == _SPACE).all()
    return NormalizedLines(
        lines.tobytes(), bool(restarts or is_unnamed or ends_segment), dropped_atoms
    )


def _complete_truncated_elements(table: Characters, atoms: Indices) -> None:
    """Complete an element column that has only the first letter of the symbol in the atom's name.

    The second letter was either omitted or shifted into the charge column.
    """
    prefixes = _get_column(table, _NAME_SYMBOL)[atoms]
    rows = np.flatnonzero(_IS_UNAMBIGUOUS_SYMBOL.take(prefixes.view(np.uint16)))
    if not len(rows):
        return
    lines, symbols = atoms[rows], prefixes[rows]
    is_truncated = np.strings.strip(_get_column(table, _ELEMENT)[lines]) == symbols.astype("S1")
    if is_truncated.any():
        shifted = _get_column(table, slice(_ELEMENT.start + 1, _ELEMENT.stop + 1))[lines]
        is_truncated &= _has_symbol_in_name(table, atoms)[rows] | (
            np.strings.upper(shifted) == symbols
        )
        _get_column(table, _ELEMENT)[lines[is_truncated]] = symbols[is_truncated]


def _mark_missing_elements(table: Characters, atoms: Indices) -> None:
    """Stop gemmi from guessing the elements of `atoms`, and keep what their names' columns imply.

    A two-letter symbol in a name is rewritten in title case, which survives parsing.
    """
    _get_column(table, _ELEMENT)[atoms] = b" X"
    table[atoms[_has_symbol_in_name(table, atoms)], _ATOM_NAME.start + 1] |= ord("a") - ord("A")


def _has_symbol_in_name(table: Characters, atoms: Indices) -> Mask:
    """Return whether each name begins with a two-letter symbol.

    Such a name starts in column 13, in a residue whose other names start in column 14.
    """
    first, second, last = (table[atoms, _ATOM_NAME.start + offset] for offset in (0, 1, 3))
    starts = find_group_starts(_get_column(table, _RESIDUE_LABEL)[atoms])
    is_aligned = np.logical_or.reduceat(first == _SPACE, np.flatnonzero(starts))[
        starts.cumsum() - 1
    ]
    has_symbol = is_aligned & (first >= ord("A")) & (second >= ord("A")) & (last == _SPACE)
    has_symbol &= (first != ord("H")) | (second == ord("G"))  # Many programs start HO3 there.
    return np.asarray(has_symbol)


def _write_serials(table: Characters, atoms: Indices, numbers: Indices) -> None:
    """Write `numbers` as the serials of `atoms`, in hybrid-36 from 100,000."""
    base = np.where(numbers < 100_000, 10, 36).astype(np.int32)
    remainder = np.where(base == 10, numbers, numbers - 100_000 + 10 * 36**4).astype(np.int32)
    for column in reversed(range(_SERIAL.start, _SERIAL.stop)):
        remainder, digit = np.divmod(remainder, base)
        table[atoms, column] = _BASE_36_DIGITS[digit]


def _rename_patches(
    table: Characters, atoms: Indices, starts_residue: Mask, changes_name: Mask
) -> None:
    """Give the atoms that are named after a patch the name of the rest of their residue."""
    starts = np.flatnonzero(starts_residue)
    bounds = list(pairwise([*starts.tolist(), len(atoms)]))
    labels = _get_column(table, slice(_ALTLOC.start, _RESIDUE_NAME.stop))
    for residue in np.flatnonzero(np.logical_or.reduceat(changes_name, starts)):
        lines = atoms[slice(*bounds[residue])]
        is_patch = np.array([label.strip() in _PATCH_NAMES for label in labels[lines].tolist()])
        is_patch &= table[lines, 0] == ord("A")  # As HETATM, TER is spermine.
        if is_patch.any() and not is_patch.all():
            labels[lines[is_patch]] = labels[lines[~is_patch][0]]
            atom_names = _get_column(table, _ATOM_NAME)
            for line in lines[is_patch]:
                if (name := atom_names[line].strip()) in (b"1CB", b"1SG", b"2CB", b"2SG"):
                    atom_names[line] = b" %s " % name[1:]


def _to_character_table(text: bytes) -> Characters:
    """Return the lines as a byte matrix, each padded or truncated to 80 columns."""
    table = np.frombuffer(text, np.uint8, len(text) // _LINE_WIDTH * _LINE_WIDTH).reshape(
        -1, _LINE_WIDTH
    )
    # Fast path: wwPDB lines already have that width, and no control character except the newline.
    is_fixed_width = len(text) % _LINE_WIDTH == 0 and (table[:, -1] == ord("\n")).all()
    if is_fixed_width and np.count_nonzero(table < _SPACE) == len(table):
        return table.copy()
    rows = text.splitlines()
    description = f"A model of {len(rows):,} lines"
    require_memory(len(rows) * 3 * _LINE_WIDTH, description, "Remove the file from the inputs.")
    table = np.fromiter(rows, f"S{_LINE_WIDTH}", len(rows)).view(np.uint8).reshape(-1, _LINE_WIDTH)
    np.maximum(table, _SPACE, out=table)
    table[:, -1] = ord("\n")
    return table


def _drop_side_chains(
    table: Characters, atoms: Indices, starts_residue: Mask
) -> tuple[Indices, dict[str, Names]]:
    """Drop water and standard side chains, but keep each residue's first atom and altlocs.

    Returns the remaining lines, and `NormalizedLines.dropped_atoms`.
    """
    record, prefix, element, remoteness, altloc = (
        table[:, column][atoms] for column in (0, 12, 13, 14, _ALTLOC.start)
    )
    starts = np.flatnonzero(starts_residue)
    sizes = np.append(starts[1:], len(atoms)) - starts
    names = _get_column(table, _RESIDUE_NAME)[atoms[starts]]
    is_removable = match_names(names, _STANDARD_NAMES).repeat(sizes) & ~starts_residue
    is_removable &= (altloc == _SPACE) & (record == ord("A"))
    # Keep the first of consecutive waters, which marks the end of the polymer.
    is_water = match_name(names, b"HOH ")
    is_water = (is_water & ~find_group_starts(is_water)).repeat(sizes)
    is_aligned = prefix == _SPACE
    is_side_chain = is_removable & is_aligned & _IS_SIDE_CHAIN_ELEMENT.take(element)
    is_side_chain &= _IS_SIDE_CHAIN_LETTER.take(remoteness)
    is_water_oxygen = is_water & is_aligned & (element == ord("O"))
    is_hydrogen = (prefix == ord("H")) | ((prefix < ord("A")) & (element == ord("H")))
    is_dropped = is_side_chain | is_water_oxygen | (is_hydrogen & (is_removable | is_water))
    chains = _gather_column(table, _LONG_CHAIN, atoms)
    return atoms[~is_dropped], {
        omissions.SIDE_CHAIN: chains[is_side_chain],
        omissions.WATER: chains[is_water_oxygen],
    }


def _get_column(table: Characters, columns: slice) -> Names:
    return table[:, columns].view(f"S{columns.stop - columns.start}")[:, 0]


def _gather_column(table: Characters, columns: slice, lines: Indices) -> Names:
    """Return `_get_column(table, columns)[lines]`. Integers are gathered faster than strings."""
    size = columns.stop - columns.start
    return table[:, columns].view(f"u{size}")[:, 0][lines].view(f"S{size}")


def _shorten_serials(table: Characters, atoms: Indices) -> None:
    """Undo the right shift that many programs apply to lines with serial numbers from 100,000."""
    while len(atoms := atoms[table[:, _AFTER_SERIAL][atoms] != _SPACE]):
        atoms = atoms[table[atoms, _X_DECIMAL_POINT] != ord(".")]
        table[atoms, _AFTER_SERIAL:-2] = table[atoms, _AFTER_SERIAL + 1 : -1]
        table[atoms, -2] = _SPACE


def _find_invalid_coordinates(table: Characters, atoms: Indices) -> dict[int, bytes]:
    """Return each line's first non-numeric coordinate, which gemmi would silently misread."""
    fields = table.take(atoms, axis=0)[:, _COORDINATES].reshape(-1, 8).T.copy()
    is_blank, is_minus, is_point = fields == _SPACE, fields == ord("-"), fields == ord(".")
    is_digit = (fields >= ord("0")) & (fields <= ord("9"))
    is_standard = (
        (is_blank | is_minus | is_point | is_digit).all(axis=0)
        & ~((is_blank | is_minus)[1:] & ~is_blank[:-1]).any(axis=0)
        & is_point[4]
        & is_digit[-1]
    )
    invalid_values: dict[int, bytes] = {}
    for field in np.flatnonzero(~is_standard):
        value = fields[:, field].tobytes()
        try:
            float(value)
        except ValueError:
            invalid_values.setdefault(int(atoms[field // 3]), value)
    return invalid_values


def _try_mask_coordinates(line: Characters) -> bool:
    """Set an invalid line's coordinates to NaN, which is an error only if its atom is kept.

    Returns False, without a change, for an amino acid or an empty record: a shifted line could
    silently drop a residue from its chain.
    """
    names = line[_AROUND_RESIDUE_NAME].tobytes()
    if _AMINO_ACID.search(names) or (line[_RESIDUE_NAME.start : -1] == _SPACE).all():
        return False
    if _WATER.search(names):
        line[_ALTLOC.start : _RESIDUE_NAME.stop] = list(b" HOH ")
    line[_COORDINATES.start : -1] = _NAN_COORDINATES
    return True


def _has_segment_terminator(table: Characters, atoms: Indices, terminators: Indices) -> bool:
    """Return whether a TER record separates two segments with the same chain id."""
    next_atoms = np.searchsorted(atoms, terminators)
    for index in next_atoms[(next_atoms > 0) & (next_atoms < len(atoms))].tolist():
        last, first = table[atoms[index - 1]].tobytes(), table[atoms[index]].tobytes()
        is_same_chain = first.startswith(b"ATOM") and first[_CHAIN] == last[_CHAIN]
        if is_same_chain and first[_SEGMENT] != last[_SEGMENT]:
            return True
    return False


def _shorten_residue_names(table: Characters, atoms: Indices) -> None:
    """Shorten names such as ASPP, whose fourth letter gemmi would read as part of the chain id."""
    names = _get_column(table, _RESIDUE_NAME)
    long_name_rows = atoms[table[:, _RESIDUE_NAME.stop - 1][atoms] != _SPACE]
    long_names = {decode_name(name) for name in set(names[long_name_rows].tolist())}
    if any(name.startswith(("ALA", "GLY", "LEU", "SER", "VAL")) for name in long_names):
        return  # these have no four-letter states, so the chain ids do have two letters
    for name in long_names & _SHORT_NAMES.keys():
        names[long_name_rows[names[long_name_rows] == name.encode()]] = (
            f"{_SHORT_NAMES[name]:>3} ".encode()
        )


def _find_numbering_restarts(table: Characters, atoms: Indices) -> list[int]:
    """Return the lines where a chain's numbering restarts; gemmi would merge those residues."""
    names = _gather_column(table, _ATOM_NAME, atoms)
    alpha_carbons = table.take(atoms[match_names(names, (" CA ", "CA  "))], axis=0)
    labels = np.hstack([alpha_carbons[:, part] for part in (_ALTLOC, _RESIDUE_ID, _SEGMENT)])
    if len(set(_get_column(labels, slice(0, labels.shape[1])).tolist())) == len(labels):
        return []

    restarts = []
    seen: set[tuple[bytes, bytes]] = set()
    previous_residue = b""
    for line_index in atoms.tolist():
        line = table[line_index].tobytes()
        residue, atom = line[_RESIDUE_ID] + line[_SEGMENT], line[_ATOM_NAME] + line[_ALTLOC]
        if residue != previous_residue and (residue, atom) in seen:
            restarts.append(line_index)
            seen.clear()
        seen.add((residue, atom))
        previous_residue = residue
    return restarts
