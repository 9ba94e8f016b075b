"""Verifies native graphrecord files."""

from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from graphrecord.dataset_io.read import indexes
from graphrecord.dataset_io.read.graphs import GraphCatalog
from graphrecord.dataset_io.read.read_ahead import iter_prefetched_groups
from graphrecord.errors import DataCorruptionError, IntegrityIssue, MalformedError
from graphrecord.format.index import INDEX_SUFFIX, LOST, Index, Table
from graphrecord.format.scan.audit import has_valid_framing
from graphrecord.format.scan.sequence import UnverifiedEndIssue
from graphrecord.model.arrays import Array
from graphrecord.model.buffers import get_private_pool
from graphrecord.model.columns import Columns
from graphrecord.model.roles import is_protein
from graphrecord.storage.files import DataFile
from graphrecord.verify.report import Report
from graphrecord.verify.values import count_nonfinite

_BLOCK_BYTES = 1 << 23
_MAX_WINDOW_GRAPHS = 8192  # Graphs whose frame layouts are computed and validated together.
# The converter writes NaN for a structure that has no such value, which is valid.
_OPTIONAL_PROTEIN_FIELDS = "resolution", "mean_plddt"
_REINDEX_ADVICE = "Rebuild it with --reindex"


def check_by_index(file: DataFile, slice_index: int, slice_count: int) -> Report | None:
    """Quickly verify slice `slice_index` of `slice_count` of an indexed file.

    Return None if there is no matching index or a check fails; `scan_native_file` then has details.
    """
    try:
        index = indexes.read_index(file, None)
        if not index or not indexes.matches_file(index.table, file):
            return None
        table = index.table
        report = Report(file.path, schema_bytes=table.schema_bytes)
        catalog = GraphCatalog([file], [table])
        bounds = [(file.size + 1) * k // slice_count for k in (slice_index, slice_index + 1)]
        rows = range(*table.offsets.searchsorted(bounds).tolist())
        window_size = max(
            1, min(_MAX_WINDOW_GRAPHS, _BLOCK_BYTES // catalog.decoder.record_layout.framing_bytes)
        )
        windows = (
            rows[first_row : first_row + window_size]
            for first_row in range(0, len(rows), window_size)
        )
        blocks = (
            (window, block)
            for window in windows
            for block in catalog.iter_blocks(_BLOCK_BYTES, window)
        )
        for window, window_blocks in groupby(
            iter_prefetched_groups(catalog, blocks, itemgetter(1)), itemgetter(0)
        ):
            read_plan = catalog.decoder.create_batch_reader(np.arange(window.start, window.stop))
            framing_blocks = []
            for _, block in window_blocks:
                start, stop = block.item(0), block.item(-1) + 1
                graph_slice = slice(start - window.start, stop - window.start)
                columns, framing_bytes = read_plan.read_columns(
                    graph_slice, get_private_pool().allocate, 1
                )
                _count_nonfinite_columns(columns, report)
                if not index.matches_values(slice(start, stop), columns.values):
                    return None
                framing_blocks.append(framing_bytes)
                del columns  # The next block then reuses this memory, which is in the CPU cache.
            framing_bytes = (
                np.concatenate(framing_blocks) if len(framing_blocks) > 1 else framing_bytes
            )
            if not has_valid_framing(catalog.decoder.record_layout, read_plan.rows, framing_bytes):
                return None
        report.record_count = len(rows)
    except (MalformedError, DataCorruptionError):
        return None
    return report


def _count_nonfinite_columns(columns: Columns, report: Report) -> None:
    exempt_names = _OPTIONAL_PROTEIN_FIELDS if is_protein(columns.schema) else ()
    for name, column in columns.values.items():
        if not isinstance(column, list) and name not in exempt_names:
            count_nonfinite(report, name, column)


class NativeScan(NamedTuple):
    report: Report
    table: Table  # Rows that fail to decode are also marked LOST.
    matching_index: Index | None  # The file's index, if it agrees with all valid records.
    index_issues: list[IntegrityIssue]  # The issues in `report` that reindexing would fix.
    has_valid_end: bool  # Whether the last record is valid and end-marked, and each loss has a row.


def scan_native_file(file: DataFile) -> NativeScan:
    """Scan and decode the whole file, without trusting its index."""
    index, index_issues, index_path = None, [], file.path + INDEX_SUFFIX
    try:
        index = indexes.read_index(file, None)
    except MalformedError as error:
        index_issues.append(
            IntegrityIssue(index_path, f"the index is corrupt: {error}. {_REINDEX_ADVICE}")
        )
    table, issues = indexes.scan_table(file, index)
    if index and not file.size and indexes.matches_file(index.table, file):
        issues = []
    report = Report(file.path, len(table.kinds), issues=issues)
    report.schema_bytes = table.schema_bytes
    index_matches = bool(index and _has_matching_rows(index.table, table))
    for rows, values in _decode_valid_rows(GraphCatalog([file], [table]), table, report):
        index_matches = bool(index_matches and index and index.matches_values(rows, values))
    if index:
        if truncation := indexes.detect_truncation(index.table, table, file):
            issues.append(truncation)
        elif not index_matches or (not issues and len(index.table.kinds) != len(table.kinds)):
            index = None
            cause = f"the index does not describe its file. {_REINDEX_ADVICE}"
            index_issues.append(IntegrityIssue(index_path, cause))
    issues.sort(key=lambda issue: file.size if issue.offset is None else issue.offset)
    issues += index_issues
    has_valid_end = bool(len(table.kinds)) and table.kinds[-1] != LOST
    has_valid_end = has_valid_end and not any(
        isinstance(issue, UnverifiedEndIssue) for issue in issues
    )
    return NativeScan(report, table, index, index_issues, bool(has_valid_end))


def _decode_valid_rows(
    catalog: GraphCatalog, table: Table, report: Report
) -> Iterator[tuple[Array, Any]]:
    for block in iter_prefetched_groups(catalog, catalog.iter_blocks(_BLOCK_BYTES)):
        pending = [block[table.kinds[block] != LOST]]
        while pending:
            if not len(rows := pending.pop()):
                continue
            try:
                columns = catalog.read_columns(rows, get_private_pool().allocate)
            except DataCorruptionError as error:
                if len(rows) > 1:
                    pending = list(rows[::-1, None])
                else:
                    report.issues.append(error.issue)
                    table.kinds[rows] = LOST
            else:
                _count_nonfinite_columns(columns, report)
                yield rows, columns.values


def _has_matching_rows(indexed: Table, scanned: Table) -> bool:
    valid_rows = np.flatnonzero(scanned.kinds != LOST)
    if not len(valid_rows):
        return True
    if valid_rows[-1] >= len(indexed.kinds) or indexed.schema_bytes != scanned.schema_bytes:
        return False
    columns = zip(indexed[1:5], scanned[1:5], strict=True)
    return all(
        np.array_equal(indexed_column[valid_rows], scanned_column[valid_rows])
        for indexed_column, scanned_column in columns
    )
