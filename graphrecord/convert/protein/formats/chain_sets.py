"""Reads JSON backbone sets: CATH's and ProteinMPNN's (an entry per line), and lists (ts50.json)."""

import codecs
import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from graphrecord.convert.protein.atoms import AtomTable, Floats, Header
from graphrecord.convert.protein.formats import INVALID_FILE_ADVICE
from graphrecord.convert.protein.formats.spans import FileSpan, iter_line_spans
from graphrecord.convert.protein.names import LETTERS, RESIDUE_TYPES
from graphrecord.convert.protein.residues import BACKBONE_ATOMS, CA
from graphrecord.errors import GraphRecordError
from graphrecord.external.compressed import iter_decompressed_blocks

_SPAN_BYTES = 1 << 19
_MAX_CHAIN_BYTES = 1 << 26  # Titin would take 4 MB.
_TOKEN = re.compile(rb'[{}"]')
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"')
_PDB_CHAIN = re.compile(r"(\d[A-Za-z\d]{3})[._]?([A-Za-z\d]+)")
_NAME_BY_LETTER = dict(zip(LETTERS, RESIDUE_TYPES, strict=True)) | {"U": "SEC", "O": "PYL"}
_BACKBONE_ELEMENTS = np.array([7, 6, 6, 8], np.uint8)


def split_file(path: Path) -> Iterator[FileSpan]:
    """Split the file into spans. A compressed file is not seekable: it has one, with stop=-1."""
    size = path.stat().st_size
    with path.open("rb") as stream:
        is_uncompressed = _get_first_character(stream.read(1 << 10)) in (b"[", b"{")
        stream.seek(0)
        if not is_uncompressed:
            yield FileSpan(0, -1, 4 * size)
        elif _is_json_list(path):
            start = 0
            for offset, _ in _iter_objects(_read_blocks(stream, size), 0, False):
                if offset - start >= _SPAN_BYTES:
                    yield FileSpan(start, offset, offset - start)
                    start = offset
            yield FileSpan(start, size, size - start)
        else:
            for start, stop in iter_line_spans(path, _SPAN_BYTES):
                yield FileSpan(start, stop, stop - start)


def iter_entries(path: Path, span: FileSpan) -> Iterator[tuple[str, bytes]]:
    """Yield each chain's location, for error messages, and its JSON text."""
    with path.open("rb") as stream:
        stream.seek(span.start)
        is_whole_file = span.stop < 0
        blocks = (
            iter_decompressed_blocks(stream)
            if is_whole_file
            else _read_blocks(stream, span.stop - span.start)
        )
        if _is_json_list(path):
            records = _iter_objects(
                blocks, span.start, is_whole_file or span.stop == path.stat().st_size
            )
        else:
            records = _iter_lines(blocks, span.start)
        for offset, text in records:
            yield f"the chain at byte {offset:,}", text


def split_chain_name(name: str) -> tuple[str, str]:
    """Split a name such as 12as.A or 1eteA into its Protein Data Bank entry and chain."""
    parts = _PDB_CHAIN.fullmatch(name)
    return (parts[1], parts[2]) if parts else (name, "")


def _get_first_character(prefix: bytes) -> bytes:
    return prefix.removeprefix(codecs.BOM_UTF8).lstrip()[:1]


def _is_json_list(path: Path) -> bool:
    with path.open("rb") as stream:
        return _get_first_character(next(iter_decompressed_blocks(stream, 1 << 10), b"")) == b"["


def _read_blocks(stream: IO[bytes], length: int) -> Iterator[bytes]:
    while length > 0 and (block := stream.read(min(length, 1 << 20))):
        length -= len(block)
        yield block


def _iter_lines(blocks: Iterable[bytes], offset: int) -> Iterator[tuple[int, bytes]]:
    buffer = b""
    for block in chain(blocks, [b"\n"]):
        *lines, buffer = (buffer + block).split(b"\n")
        for line in lines:
            if line.removeprefix(codecs.BOM_UTF8).strip():
                yield offset, line
            offset += len(line) + 1
        _check_chain_size(buffer, offset)


def _iter_objects(
    blocks: Iterable[bytes], offset: int, is_last_span: bool
) -> Iterator[tuple[int, bytes]]:
    """Yield the offset and text of each object in a span of a JSON list, by matching braces."""
    buffer = b""
    for block in blocks:
        buffer += block
        cursor = start = depth = consumed = 0
        while token := _TOKEN.search(buffer, cursor):
            cursor = token.end()
            if token[0] == b'"':
                if not (string := _STRING.match(buffer, token.start())):
                    break
                cursor = string.end()
            elif token[0] == b"{":
                start, depth = start if depth else token.start(), depth + 1
            elif (depth := depth - 1) <= 0:
                yield offset + start, buffer[start:cursor]
                start, depth, consumed = cursor, 0, cursor
        buffer, offset = buffer[consumed:], offset + consumed
        _check_chain_size(buffer, offset)
    if buffer.strip(b" \t\r\n,[]"):
        yield offset, buffer  # An incomplete object; parsing it reports the error.
    elif is_last_span and b"]" not in buffer:
        raise GraphRecordError("its list of chains is truncated. Download or copy it again.")


def _check_chain_size(text: bytes, offset: int) -> None:
    if len(text) > _MAX_CHAIN_BYTES:
        raise GraphRecordError(
            f"the chain at byte {offset:,} exceeds the limit of {_MAX_CHAIN_BYTES:,} bytes. "
            + INVALID_FILE_ADVICE
        )


class ChainSetEntry(NamedTuple):
    name: str
    table: AtomTable
    is_single_chain: bool  # whether `name` identifies a chain, not a whole structure


def read_entry(text: bytes) -> ChainSetEntry:
    """Parse the JSON text of one chain, or of one structure of ProteinMPNN's parsed_pdbs.jsonl."""
    try:
        record = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise GraphRecordError(f"it is not valid JSON ({error}). {INVALID_FILE_ADVICE}") from None
    name = _get_value(record, "name", str)
    suffixes = {
        key.removeprefix("seq_chain_"): key.removeprefix("seq")
        for key in record
        if key.startswith("seq_chain_") and "coords" not in record
    }
    chains = {}
    for chain_name, suffix in (suffixes or {split_chain_name(name)[1]: ""}).items():
        sequence = _get_value(record, f"seq{suffix}", str).upper()
        backbone = _parse_backbone(_get_value(record, f"coords{suffix}", dict | list), suffix)
        if backbone is None or len(backbone) != len(sequence):
            raise GraphRecordError(
                f"{name!r} needs 'coords{suffix}' with x, y and z of N, CA, C and O for each of "
                f"the {len(sequence):,} letters in its 'seq{suffix}'. {INVALID_FILE_ADVICE}"
            )
        chains[chain_name] = [_NAME_BY_LETTER.get(letter, "UNK") for letter in sequence], backbone
    return ChainSetEntry(name, _build_atom_table(chains), not suffixes)


def _get_value(record: Any, key: str, expected_type: Any) -> Any:
    if not isinstance(record, dict) or not isinstance(record.get(key), expected_type):
        raise GraphRecordError(
            f"key {key!r} is missing or has the wrong type; expected the format of CATH's "
            f"chain_set.jsonl or ProteinMPNN's parsed_pdbs.jsonl. {INVALID_FILE_ADVICE}"
        )
    return record[key]


def _parse_backbone(coords: Any, suffix: str) -> Floats | None:
    """Return [residues, 4, 3] with NaN for a missing atom, or None if `coords` is malformed."""
    try:
        if isinstance(coords, dict) and suffix and coords.keys() == {f"CA{suffix}"}:  # --ca_only
            alpha_carbons = np.array(coords[f"CA{suffix}"], float).reshape(-1, 3)
            backbone = np.full((len(alpha_carbons), 4, 3), np.nan)
            backbone[:, CA] = alpha_carbons
        elif isinstance(coords, dict):
            backbone = np.stack(
                [np.array(coords[atom + suffix], float) for atom in BACKBONE_ATOMS], axis=1
            )
        else:
            backbone = np.array(coords, float)
    except (KeyError, TypeError, ValueError, OverflowError):
        return None
    return backbone if backbone.shape[1:] == (4, 3) else None


def _build_atom_table(chains: dict[str, tuple[list[str], Floats]]) -> AtomTable:
    """`chains` has each chain's residue names and backbone."""
    sequences = {chain_name: names for chain_name, (names, _) in chains.items()}
    backbone = np.concatenate([backbone for _, backbone in chains.values()])
    lengths = np.array([len(names) for names in sequences.values()])
    row, atom = np.nonzero(~np.isnan(backbone).any(axis=2))
    chain_index = np.repeat(np.arange(len(chains)), lengths)[row]
    position = row - (lengths.cumsum() - lengths)[chain_index]
    if not (atom_count := len(position)):
        raise GraphRecordError(f"it has no atom with coordinates. {INVALID_FILE_ADVICE}")
    return AtomTable(
        residue=np.unique(row, return_inverse=True)[1],
        chain_part=chain_index,
        chain=np.array([chain_name.encode() for chain_name in chains])[chain_index],
        segment=np.zeros(atom_count, "S1"),
        residue_name=np.array(list(chain(*sequences.values())), "S8")[row],
        residue_number=position.astype(np.int32) + 1,
        insertion_code=np.full(atom_count, ord(" "), np.uint8),
        sequence_position=position,
        name=np.array(BACKBONE_ATOMS, "S8")[atom],
        element=_BACKBONE_ELEMENTS[atom],
        charge=np.zeros(atom_count, np.int8),
        altloc=np.zeros(atom_count, np.uint8),
        occupancy=np.ones(atom_count, np.float32),
        b_factor=np.zeros(atom_count, np.float32),
        pos=backbone[row, atom],
        is_hetero=np.zeros(atom_count, bool),
        in_polymer=np.ones(atom_count, bool),
        outside_polymer=np.zeros(atom_count, bool),
        line_number=np.zeros(atom_count, np.int32),
        header=Header(sequences=sequences),
    )
