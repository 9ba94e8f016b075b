"""Copies valid records to a new file. The corrupt files are never modified."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from graphrecord.dataset_io.read.external_frames import get_text_index_path
from graphrecord.dataset_io.read.graphs import GraphCatalog
from graphrecord.dataset_io.read.read_ahead import iter_prefetched_groups
from graphrecord.dataset_io.records import RecordWriter
from graphrecord.dataset_io.write.writer import Writer
from graphrecord.errors import GraphRecordError, MalformedError
from graphrecord.format.index import INDEX_SUFFIX, LOST
from graphrecord.format.index_columns import to_flat_array
from graphrecord.model.arrays import Array
from graphrecord.storage.entries import Entry
from graphrecord.storage.files import DataFile
from graphrecord.storage.locations import StorageOptions
from graphrecord.tfrecord.scanner import extract_payload
from graphrecord.verify.checks import FileScan, scan_file
from graphrecord.verify.graphs import NativeScan
from graphrecord.verify.report import Report


class RepairResult(NamedTuple):
    """The outcome for one file. The fields after `report` are JSON keys of graphrecord-verify."""

    report: Report
    saved: int  # Number of records copied.
    lost: list[int]  # Record numbers.
    lost_ids: list[Any] | None  # None unless the index stores ids.
    exact: bool  # Whether `lost` is known to be complete.


def repair_files(
    files: list[DataFile],
    output: str,
    overwrite: bool,
    advance: Callable[[int], None],
    storage_options: StorageOptions = None,
) -> list[RepairResult]:
    """Copy every valid record of `files` into the new file `output`."""
    results, writer = [], None
    with contextlib.ExitStack() as stack:
        for file in files:
            file_scan = scan_file(file)
            rows, result = _find_valid_rows(file_scan)
            details = file_scan.details
            is_native = isinstance(details, NativeScan)
            if len(rows) and writer is None:
                is_compressed = isinstance(details, NativeScan) and details.table.seems_compressed
                compression = "zstd" if is_compressed else None
                writer = (Writer if is_native else RecordWriter)(
                    output, compression, overwrite=overwrite, storage_options=storage_options
                )
                stack.enter_context(writer)
            if len(rows) and isinstance(writer, Writer) != is_native:
                raise GraphRecordError(
                    f"{file.path}: graphrecord files and external files cannot be merged."
                )
            for record in _read_records(file_scan, rows):
                writer.write(record)  # type: ignore[union-attr]
            results.append(result)
            advance(file_scan.file.size)
    return results


def reject_input_as_output(inputs: Iterable[Entry], output: Entry) -> None:
    for entry in inputs:
        index_names = entry.name + INDEX_SUFFIX, get_text_index_path(entry.name)
        if entry.is_replaced_by(output) or (
            output.name in index_names and output.parent.real_path == entry.parent.real_path
        ):
            raise GraphRecordError(
                f"{output}: writing this would replace {entry} or its index. Use another output."
            )


def _find_valid_rows(file_scan: FileScan) -> tuple[Array, RepairResult]:
    details, ids = file_scan.details, None
    if isinstance(details, NativeScan):
        is_valid = details.table.kinds != LOST
        index = details.matching_index
        is_exact = details.has_valid_end
        if index:
            is_valid = np.append(is_valid, np.zeros(len(index.table.kinds), bool))[
                : len(index.table.kinds)
            ]
            if "id" in index.columns and index.table.record_layout:
                with contextlib.suppress(MalformedError):
                    ids = to_flat_array(
                        index.table.record_layout.schema["id"], index.columns["id"]
                    ).tolist()
    else:
        is_valid, is_exact = details.lengths > 0, details.indexed_lengths is not None
        if details.indexed_lengths is not None:
            offsets = details.indexed_lengths.cumsum() - details.indexed_lengths
            is_exact = bool(np.isin(details.offsets[is_valid], offsets).all())
        rows = np.flatnonzero(is_valid)
        lost = np.flatnonzero(
            ~np.isin(offsets, details.offsets[is_valid]) if is_exact else ~is_valid
        )
        return rows, RepairResult(details.report, len(rows), lost.tolist(), None, is_exact)
    rows, lost_rows = np.flatnonzero(is_valid), np.flatnonzero(~is_valid).tolist()
    lost_ids = None if ids is None else [ids[row] for row in lost_rows]
    return rows, RepairResult(
        details.report, len(rows), lost_rows, lost_ids, is_exact or bool(index)
    )


def _read_records(file_scan: FileScan, rows: Array) -> Iterable[Any]:
    file, details = file_scan
    if isinstance(details, NativeScan):
        catalog = GraphCatalog([file], [details.table])
        row_blocks = iter_prefetched_groups(
            catalog, np.split(rows, rows.searchsorted([b[0] for b in catalog.iter_blocks()]))
        )
        return (catalog.read_graph(row) for row_block in row_blocks for row in row_block.tolist())
    extents = zip(details.offsets[rows].tolist(), details.lengths[rows].tolist(), strict=True)
    return (extract_payload(file.read(offset, length)) for offset, length in extents)
