"""Loads a file's record table: from its index if that is valid, otherwise by a scan."""

import contextlib
import os
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from graphrecord.errors import IntegrityIssue, MalformedError, UnreadableError
from graphrecord.format.index import INDEX_SUFFIX, LOST, Index, Table, decode_index
from graphrecord.format.scan.sequence import build_table
from graphrecord.format.scan.spans import scan_graphs
from graphrecord.storage.files import DataFile, StorageError
from graphrecord.tfrecord.framing import FOOTER
from graphrecord.tfrecord.scanner import create_memory_error, scan_frames


class ScanResult(NamedTuple):
    table: Table
    issues: list[IntegrityIssue]
    has_stale_index: bool  # Whether the file has an index that lists different graphs.
    warning: str = ""  # Why the index was not used, unless the integrity issues explain it.


def load_indexed_table(file: DataFile) -> Table | None:
    with contextlib.suppress(MalformedError):
        if (index := read_index(file)) and matches_file(index.table, file):
            return index.table
    return None


def load_table_by_scan(file: DataFile) -> ScanResult:
    """Scan `file`. An index that does not match it may still show that it was truncated."""
    index_path, warning = file.path + INDEX_SUFFIX, ""
    try:
        index = read_index(file)
    except MalformedError as error:
        index, warning = None, f"{index_path!r}: {error}. Scanned the data instead."
    table, issues = scan_table(file, index)
    if not index:
        return ScanResult(table, issues, False, warning)
    index_table = index.table
    if truncation := detect_truncation(index_table, table, file):
        issues, valid_rows = issues or [truncation], np.flatnonzero(table.kinds != LOST)
        if np.array_equal(index_table.offsets[valid_rows], table.offsets[valid_rows]):
            return ScanResult(index_table, issues, False)
    if not issues:
        warning = f"{index_path!r} does not describe its file. Scanned the data instead."
    elif _matches_valid_rows(index_table, table):
        return ScanResult(table._replace(stamp=index_table.stamp), issues, False)
    return ScanResult(table, issues, True, warning)


def read_index(file: DataFile, names: Collection[str] | None = ()) -> Index | None:
    """Read the index of `file` with the columns `names` (None for all). None if it has no index."""
    try:
        stream, size = file.open_sidecar(os.path.basename(file.path) + INDEX_SUFFIX)
    except FileNotFoundError:
        return None
    with stream, add_path_to_errors(file.path + INDEX_SUFFIX):
        return decode_index(stream, size, names)


def scan_table(file: DataFile, index: Index | None) -> tuple[Table, list[IntegrityIssue]]:
    indexed_offsets = index.table.offsets.data if index else ()
    with file.open_stream() as stream, add_path_to_errors(file.path):
        spans = scan_graphs(scan_frames(stream, file.size, indexed_offsets), file.path)
        return build_table(spans, file.path, file.size)


@contextlib.contextmanager
def add_path_to_errors(path: str) -> Iterator[None]:
    """Add `path` to the scanner's errors, since the scanner has no file name."""
    try:
        yield
    except MemoryError:
        raise create_memory_error(f"{path}: its table of records") from None
    except StorageError:
        raise
    except UnreadableError as error:
        raise StorageError(f"{path}: {error}") from None


def matches_file(table: Table, file: DataFile) -> bool:
    """Compare the size and the last CRC. Frames chain their CRCs, so that covers the whole file."""
    if int(table.lengths.sum(dtype=np.uint64)) != file.size:
        return False
    if not file.size:
        return True
    return file.read(file.size - FOOTER.size, FOOTER.size) == FOOTER.pack(table.crcs[-1])


def detect_truncation(indexed: Table, scanned: Table, file: DataFile) -> IntegrityIssue | None:
    """Return an issue if `file` is a prefix of what its index lists.

    For concatenated files, this is the only way to detect truncation.
    """
    indexed_bytes = int(indexed.lengths.sum())
    if indexed_bytes <= file.size or not _matches_valid_rows(indexed, scanned):
        return None
    cause = (
        f"the file is cut short: its index lists {len(indexed.crcs):,} graphs in "
        f"{indexed_bytes:,} bytes, and it has {file.size:,}"
    )
    return IntegrityIssue(file.path, cause)


def _matches_valid_rows(indexed: Table, scanned: Table) -> bool:
    valid_rows = np.flatnonzero(scanned.kinds != LOST)
    if len(valid_rows) and valid_rows[-1] >= len(indexed.crcs):
        return False
    return np.array_equal(indexed.crcs[valid_rows], scanned.crcs[valid_rows])
