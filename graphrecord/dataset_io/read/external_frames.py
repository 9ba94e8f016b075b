"""Locates the records of an external file, by a scan or from a text index.

The text index format is that of DALI and the `tfrecord` package: one `offset size` line per record.
"""

import io
import logging
import os
import warnings
from array import array
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from graphrecord.errors import IntegrityIssue, MalformedError
from graphrecord.model.arrays import Array
from graphrecord.storage.files import DataFile
from graphrecord.tfrecord.framing import FRAMING_BYTES
from graphrecord.tfrecord.scanner import CorruptRegion, scan_frames

log = logging.getLogger("graphrecord")


class FrameTable(NamedTuple):
    offsets: Array
    lengths: Array  # 0 for a corrupt record.
    issues: list[IntegrityIssue]
    is_indexed: bool  # True if a text index supplied the table, and no record was read.


def load_frame_table(file: DataFile) -> FrameTable:
    lengths, issues = read_text_index(file)
    return (
        scan_frame_table(file)
        if lengths is None
        else FrameTable(_compute_offsets(lengths), lengths, issues, True)
    )


def _compute_offsets(lengths: Array) -> Array:
    starts: Array = lengths.cumsum() - lengths
    return starts


def scan_frame_table(
    file: DataFile,
    indexed_lengths: Array | None = None,
    check: Callable[[bytes], None] | None = None,
) -> FrameTable:
    """Scan the whole file. `indexed_lengths`, from a text index, help to resync after corruption.

    `check` is called with each payload whose CRC is valid. It raises MalformedError to reject one.
    """
    starts = () if indexed_lengths is None else _compute_offsets(indexed_lengths).data
    extents, issues = array("q"), []
    with file.open_stream() as stream:
        for record_index, frame in enumerate(scan_frames(stream, file.size, starts)):
            try:
                if isinstance(frame, CorruptRegion):
                    raise MalformedError(frame.cause)
                if check:
                    check(frame.payload)
                extents.extend((frame.offset, len(frame.payload) + FRAMING_BYTES))
            except MalformedError as error:
                issues.append(IntegrityIssue(file.path, str(error), record_index, frame.offset))
                extents.extend((frame.offset, 0))
    offsets, lengths = np.array(extents, np.int64).reshape(-1, 2).T
    return FrameTable(offsets, lengths, issues, False)


def get_text_index_path(path: str) -> str:
    return f"{path}_idx"


def read_text_index(file: DataFile) -> tuple[Array | None, list[IntegrityIssue]]:
    """Return frame lengths from a sidecar index that matches `file` or shows it is truncated."""
    name = os.path.basename(file.path)
    stems = dict.fromkeys([name, os.path.splitext(name)[0]])
    other_names = [stem + suffix for stem in stems for suffix in (".idx", ".tfindex", ".index")]
    for candidate in get_text_index_path(name), *other_names:
        lengths = _parse_text_index(file.read_sidecar(candidate))
        if lengths is None:
            continue
        ends = lengths.cumsum()
        if ends[-1] == file.size:
            return lengths, []
        if ends[-1] > file.size and (not file.size or file.size in ends):
            cause = (
                f"the file is cut short: {candidate} lists {ends[-1]:,} bytes, not {file.size:,}"
            )
            return lengths, [IntegrityIssue(file.path, cause)]
        log.warning("%r does not describe %r, and is not used.", candidate, file.path)
    return None, []


def _parse_text_index(text: bytes | None) -> Array | None:
    try:
        with warnings.catch_warnings(action="error"):  # NumPy only warns of an empty file.
            offsets, lengths = np.loadtxt(io.BytesIO(text or b""), np.int64, ndmin=2).T
    except (ValueError, UserWarning):
        return None
    is_plausible = lengths.min() >= FRAMING_BYTES and lengths.max() < 1 << 40
    return lengths if is_plausible and np.array_equal(offsets, _compute_offsets(lengths)) else None


def encode_text_index(lengths: Array) -> bytes:
    rows = zip(_compute_offsets(lengths).tolist(), lengths.tolist(), strict=True)
    return "".join(f"{offset} {length}\n" for offset, length in rows).encode()
