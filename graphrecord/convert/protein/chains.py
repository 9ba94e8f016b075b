"""Groups a polymer's residues into chains, and aligns them to each chain's full sequence."""

from collections.abc import Callable, Iterator, Mapping
from itertools import pairwise
from typing import NamedTuple

import gemmi
import numpy as np
from numpy.typing import NDArray

from graphrecord.convert.protein.atoms import (
    AtomTable,
    Indices,
    Mask,
    decode_name,
    find_group_starts,
    group_rows,
    match_names,
)
from graphrecord.convert.protein.names import OXT_ALIASES
from graphrecord.system.limits import require_memory

Letters = NDArray[np.uint8]  # ASCII

_MAX_GAP_LENGTH = (
    500  # residues; a larger gap in numbering marks a fusion partner, not a missing loop
)
_MIN_SEQUENCE_IDENTITY = 0.8  # A sequence with a lower identity belongs to another chain.


class Chain(NamedTuple):
    name: str
    segments: frozenset[str] = frozenset()
    sequence: str = ""  # includes unmodelled residues
    entity: int = 0  # the file's number for this polymer; 0 if it states none


def build_polymer_chains(
    atoms: AtomTable,
    rows: Indices,
    starts_fragment: Mask,
    letters: Letters,
    get_letter: Callable[[str, Mapping[str, str]], str],
) -> tuple[NDArray[np.int32], NDArray[np.int32], list[Chain]]:
    """Return each residue's chain index and sequence position, and the list of chains.

    `rows` has one atom of each residue. `get_letter` maps a residue name in the header's sequences
    to its one-letter code.
    """
    chain, chains = _group_into_chains(atoms, rows, starts_fragment)
    position = np.empty(len(rows), np.int32)
    sequence_by_name: dict[str, bytes] = {}
    for chain_index, chain_rows in enumerate(group_rows(chain, len(chains))):
        name = chains[chain_index].name
        if name not in sequence_by_name:
            residue_names = atoms.header.sequences.get(name, ())
            letter_by_name = {
                residue_name: get_letter(residue_name, atoms.header.parents)
                for residue_name in set(residue_names)
            }
            sequence_by_name[name] = "".join(
                map(letter_by_name.__getitem__, residue_names)
            ).encode()
        numbers = atoms.residue_number[rows[chain_rows]].astype(np.intp)
        file_positions = atoms.sequence_position[rows[chain_rows]]
        modelled = _ModelledResidues(
            letters[chain_rows], numbers, file_positions, starts_fragment[chain_rows]
        )
        full_sequence, position[chain_rows] = _map_to_sequence(
            modelled, sequence_by_name[name], get_letter("", {})
        )
        chains[chain_index] = chains[chain_index]._replace(
            sequence=full_sequence, entity=atoms.header.entities.get(name, 0)
        )
    return chain, position, chains


def _group_into_chains(
    atoms: AtomTable, rows: Indices, starts_fragment: Mask
) -> tuple[NDArray[np.int32], list[Chain]]:
    """Create a chain for each chain name, and another wherever the residue numbering restarts.

    TER or a terminal oxygen ends an unnamed chain. A new segment starts a chain only after one of
    those, or if the residue numbers decrease.
    """
    residue_keys = (
        atoms.residue_number[rows].astype(np.int64) * 256 + atoms.insertion_code[rows]
    ).tolist()
    chain = np.empty(len(rows), np.int32)
    chains: list[Chain] = []
    latest_by_name: dict[str, tuple[int, set[int]]] = {}
    follows_end = find_group_starts(atoms.chain_part[rows])
    if (atoms.chain[rows] == b"").any() or (atoms.segment[rows] != b"").any():
        terminal_residues = atoms.residue[match_names(atoms.name, (b"OXT", *OXT_ALIASES))]
        follows_end[1:] |= np.isin(atoms.residue[rows[:-1]], terminal_residues)
    for start, stop in pairwise([*np.flatnonzero(starts_fragment).tolist(), len(rows)]):
        name, segment = (
            decode_name(atoms.chain[rows[start]]),
            decode_name(atoms.segment[rows[start]]),
        )
        chain_index, used_keys = latest_by_name.get(name, (-1, set()))
        if chain_index < 0 or not used_keys.isdisjoint(residue_keys[start:stop]):
            is_new = True
        elif segment not in chains[chain_index].segments:
            is_new = follows_end[start] or residue_keys[start] < max(used_keys)
        else:
            is_new = not name and follows_end[start]
        if is_new:
            chain_index, used_keys = latest_by_name[name] = len(chains), set()
            chains.append(Chain(name))
        chains[chain_index] = Chain(name, chains[chain_index].segments | {segment})
        chain[start:stop] = chain_index
        used_keys.update(residue_keys[start:stop])
    return chain, chains


class _ModelledResidues(NamedTuple):
    """The residues of one chain that have coordinates."""

    letters: Letters
    numbers: Indices
    file_positions: Indices  # sequence positions from the file, or -1
    starts_fragment: Mask


def _map_to_sequence(
    modelled: _ModelledResidues, full_sequence: bytes, unknown_letter: str
) -> tuple[str, Indices]:
    """Return the full sequence and each residue's position in it.

    Where `full_sequence` and the model differ, the model's letter is used.
    """
    if full_sequence:
        sequence = np.frombuffer(full_sequence, np.uint8).copy()
        for position, min_identity in _generate_candidate_positions(modelled, full_sequence):
            is_in_bounds = position[0] >= 0 and position[-1] < len(full_sequence)
            if not (is_in_bounds and (position[1:] > position[:-1]).all()):
                continue
            if np.count_nonzero(sequence[position] == modelled.letters) >= min_identity * len(
                position
            ):
                sequence[position] = modelled.letters
                return sequence.tobytes().decode(), position
        if aligned := _align_to_sequence(modelled, full_sequence):
            return aligned
    steps = np.ones(len(modelled.numbers), np.intp)
    increments = modelled.numbers[1:] - modelled.numbers[:-1]
    is_gap = modelled.starts_fragment[1:] & (increments > 1) & (increments <= _MAX_GAP_LENGTH + 1)
    steps[1:][is_gap] = increments[is_gap]
    position = steps.cumsum() - 1
    sequence = np.full(position[-1] + 1, ord(unknown_letter), np.uint8)
    sequence[position] = modelled.letters
    return sequence.tobytes().decode(), position


def _generate_candidate_positions(
    modelled: _ModelledResidues, full_sequence: bytes
) -> Iterator[tuple[Indices, float]]:
    """Yield positions to try before aligning, each with its minimum sequence identity."""
    yield modelled.file_positions, _MIN_SEQUENCE_IDENTITY
    yield modelled.numbers - 1, 1
    letters = modelled.letters.tobytes()
    bounds = pairwise([*np.flatnonzero(modelled.starts_fragment).tolist(), len(letters)])
    start, stop = max(bounds, key=lambda fragment: fragment[1] - fragment[0])
    yield modelled.numbers - modelled.numbers[start] + full_sequence.find(letters[start:stop]), 1
    yield np.arange(len(letters)) + full_sequence.find(letters), 1


def _align_to_sequence(
    modelled: _ModelledResidues, full_sequence: bytes
) -> tuple[str, Indices] | None:
    """Align the modelled residues to `full_sequence`, inserting any that it lacks.

    A gap has no penalty only at a chain break. Returns None if the identity is too low.
    """
    reference, query = full_sequence.decode(), modelled.letters.tobytes().decode()
    description = f"Aligning {len(query):,} residues to a sequence of {len(reference):,}"
    require_memory(len(reference) * len(query), description, "Remove the file from the inputs.")
    scoring = gemmi.AlignmentScoring("p")  # for a partial model
    gap_open_scores = np.where(
        [*modelled.starts_fragment, True], scoring.good_gapo, scoring.bad_gapo
    )
    result = gemmi.align_string_sequences(
        list(reference), list(query), gap_open_scores.tolist(), scoring
    )
    if result.match_count < _MIN_SEQUENCE_IDENTITY * len(query):
        return None
    aligned_reference = np.frombuffer(result.add_gaps(reference, 1).encode(), np.uint8)
    aligned_query = np.frombuffer(result.add_gaps(query, 2).encode(), np.uint8)
    is_modelled = aligned_query != ord("-")
    return np.where(
        is_modelled, aligned_query, aligned_reference
    ).tobytes().decode(), np.flatnonzero(is_modelled)
