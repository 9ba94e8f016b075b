"""Reads Foldcomp's compressed structures, from a single .fcz file or from a database.

A database is a file of concatenated entries. Each line of NAME.index has an entry's key, offset and
length. Each line of NAME.lookup, which is sorted by key, has an entry's key and name.
"""

import bisect
import contextlib
import mmap
import os
import struct
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path, PurePath
from typing import IO

from graphrecord.convert.protein.formats.file_types import FOLDCOMP_MAGIC, STRUCTURE_EXTENSIONS
from graphrecord.convert.protein.formats.spans import FileSpan, iter_line_spans
from graphrecord.convert.source import get_file_extension, get_file_id
from graphrecord.errors import GraphRecordError, import_extra

# The numbers of residues, anchors and side-chain angles, and the length of the title.
_HEADER = struct.Struct("<4xH6xB3xI4xI48x")
# Side-chain angle count for each residue type that Foldcomp can decompress: ALA to VAL, and UNK.
_ANGLE_COUNTS = dict(enumerate([2, 8, 5, 5, 3, 6, 6, 1, 7, 5, 5, 6, 5, 8, 4, 3, 4, 11, 9, 4])) | {
    23: 0
}
_INDEX_BYTES_PER_SPAN = 1 << 9  # a few dozen entries
_COST_PER_INDEX_BYTE = 1 << 11  # cost, as the equivalent number of bytes of PDB text
_CORRUPT_FILE_ADVICE = "Download or copy it again."


def convert_fcz_to_pdb(data: bytes) -> bytes:
    foldcomp = import_extra("foldcomp", "foldcomp")
    length = _validate_entry(data)
    try:
        text: str = foldcomp.decompress(data[:length])[1]
    except foldcomp.error as error:
        raise ValueError(str(error)) from error
    return text.encode()


def _validate_entry(data: bytes) -> int:
    """Validate an entry and return its length. foldcomp crashes the process on invalid counts."""
    residue_count, anchor_count, angle_count, title_length = _HEADER.unpack_from(
        data.ljust(_HEADER.size)
    )
    residue_offset = _HEADER.size + 40 * anchor_count + title_length + 13
    length: int = residue_offset + 9 * residue_count + angle_count + 8
    if data[length + 1 :].startswith(FOLDCOMP_MAGIC):
        raise GraphRecordError(
            "is a Foldcomp database. Give it a name with no extension, outside any archive, with "
            "its .index and .lookup files in the same directory."
        )
    if data.startswith(FOLDCOMP_MAGIC) and len(data) - length in (0, 1) and anchor_count >= 2:
        anchor_indices = [
            0,
            *struct.unpack_from(f"<{anchor_count}I", data, _HEADER.size),
            residue_count - 1,
        ]
        types = [
            byte >> 3 for byte in data[residue_offset : residue_offset + 8 * residue_count : 8]
        ]
        required_angle_count = sum([_ANGLE_COUNTS.get(code, angle_count + 1) for code in types])
        if anchor_indices == sorted(anchor_indices) and required_angle_count <= angle_count:
            return length
    raise GraphRecordError(f"is not a valid Foldcomp entry. {_CORRUPT_FILE_ADVICE}")


def split_file(path: Path) -> Iterator[FileSpan]:
    """Yield byte spans of complete lines of the .index file."""
    for suffix in ".index", ".lookup":
        if not os.path.isfile(f"{path}{suffix}") or not os.path.getsize(f"{path}{suffix}"):
            raise GraphRecordError(
                f"a Foldcomp database needs its {path.name}{suffix} in the same directory. "
                "Copy that file too."
            )
    for start, stop in iter_line_spans(Path(f"{path}.index"), _INDEX_BYTES_PER_SPAN):
        yield FileSpan(start, stop, (stop - start) * _COST_PER_INDEX_BYTE)


def iter_entries(
    path: Path, span: FileSpan
) -> Iterator[tuple[str, Callable[[], tuple[str, bytes]]]]:
    """Yield each entry's location, for error messages, and a callable for its name and bytes."""
    with contextlib.ExitStack() as stack:
        data, index, lookup = (
            stack.enter_context(open(f"{path}{suffix}", "rb"))
            for suffix in ("", ".index", ".lookup")
        )
        lookup_map = stack.enter_context(mmap.mmap(lookup.fileno(), 0, access=mmap.ACCESS_READ))
        index.seek(span.start)
        for line in index.read(span.stop - span.start).splitlines():
            if tokens := line.split():
                location = f"entry {tokens[0].decode(errors='replace')}"
                yield location, partial(_read_entry, data, lookup_map, tokens)


def _read_entry(data: IO[bytes], lookup_map: mmap.mmap, tokens: list[bytes]) -> tuple[str, bytes]:
    if len(tokens) != 3 or not all(token.isdigit() for token in tokens):
        raise GraphRecordError(
            f"its line in the .index is not a key, offset and length. {_CORRUPT_FILE_ADVICE}"
        )
    key, offset, length = map(int, tokens)
    if offset + length > os.fstat(data.fileno()).st_size:
        raise GraphRecordError(f"the database ends before this entry does. {_CORRUPT_FILE_ADVICE}")
    data.seek(offset)
    return _find_entry_name(lookup_map, key), data.read(length)


def _find_entry_name(lookup: mmap.mmap, key: int) -> str:
    """Binary-search the memory-mapped .lookup file for the name of `key`.

    The file is not loaded: AlphaFold DB's takes gigabytes, and a subset's lists every entry too.
    """

    def read_line_at(offset: int) -> tuple[int, bytes]:
        lookup.seek(lookup.rfind(b"\n", 0, offset) + 1)
        line_key, name, *_ = *lookup.readline().rstrip(b"\r\n").split(b"\t"), b""
        return int(line_key) if line_key.isdigit() else key + 1, name

    offset = bisect.bisect_left(range(len(lookup)), key, key=lambda offset: read_line_at(offset)[0])
    line_key, name = read_line_at(offset)
    if line_key != key or not name:
        raise GraphRecordError(
            f"the .lookup has no name for it, or is not sorted by key. {_CORRUPT_FILE_ADVICE}"
        )
    path = PurePath(name.decode(errors="backslashreplace"))
    return get_file_id(path) if get_file_extension(path) in STRUCTURE_EXTENSIONS else str(path)
