"""Rebuilds indexes. Data files are never modified."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import Executor
from typing import Any

from graphrecord.dataset_io.read.decompressed_files import DecompressedFile
from graphrecord.dataset_io.read.external_frames import encode_text_index, get_text_index_path
from graphrecord.dataset_io.read.graphs import GraphCatalog
from graphrecord.dataset_io.read.indexes import load_indexed_table
from graphrecord.dataset_io.read.read_ahead import iter_prefetched_groups
from graphrecord.dataset_io.read.shards import (
    compute_expected_stamps,
    find_mismatched_shards,
    group_shard_sets,
)
from graphrecord.errors import GraphRecordError
from graphrecord.format.index import INDEX_SUFFIX, ShardStamp, add_shard_stamp, encode_index
from graphrecord.format.index_columns import encode_column, is_single_valued
from graphrecord.storage.files import DataFile, map_files
from graphrecord.storage.names import parse_shard
from graphrecord.threads import ThreadPool, cancel_and_wait, map_ordered
from graphrecord.verify.checks import (
    add_mismatch_issues,
    find_indexed_shard_sets,
    read_shard_from_index,
    scan_file,
)
from graphrecord.verify.graphs import NativeScan
from graphrecord.verify.report import Report, make_error_report


def reindex_files(
    files: list[DataFile], executor: Executor | ThreadPool | None, advance: Callable[[int], None]
) -> list[Report]:
    """Rebuild each file's index, unless that would hide corruption, truncation or mixed shards."""
    reports: dict[str, Report] = {}
    for shards in find_indexed_shard_sets(files):
        if mismatch_issues := find_mismatched_shards(shards):
            reports |= {shard.path: Report(shard.path) for shard in shards}
            reports[mismatch_issues[0].path].notes.append("no index was written for this set")
            add_mismatch_issues(reports, mismatch_issues)
    remaining_files = [file for file in files if file.path not in reports]
    new_reports = map_ordered(
        _reindex_or_report, remaining_files, executor, len(files), on_close=cancel_and_wait
    )
    for file, report in zip(remaining_files, new_reports, strict=True):
        reports[file.path] = report
        advance(file.size)
    valid_files = [
        file
        for file in remaining_files
        if not (reports[file.path].issues or reports[file.path].check_error)
    ]
    _stamp_complete_sets([file for file in valid_files if parse_shard(file.path)])
    return [reports[file.path] for file in files]


def _reindex_or_report(file: DataFile) -> Report:
    try:
        return _reindex_file(file)
    except GraphRecordError as error:  # Continue with the other files.
        return make_error_report(file.path, error)


def _reindex_file(stored_file: DataFile) -> Report:
    file, details = scan_file(stored_file)
    report = details.report
    if len(report.issues) > len(details.index_issues):
        report.notes.append("no index was written, because the data is corrupt")
        return report
    if isinstance(file, DecompressedFile):
        raise GraphRecordError(f"{file.path}: a gzip or zlib file cannot have an index.")
    if isinstance(details, NativeScan):
        index_path, buffers = file.path + INDEX_SUFFIX, _build_index(file, details)
    else:
        index_path, buffers = get_text_index_path(file.path), [encode_text_index(details.lengths)]
    file.write_sidecar(os.path.basename(index_path), buffers)
    report.issues = []
    report.notes.append(f"wrote {index_path}")
    return report


def _build_index(file: DataFile, details: NativeScan) -> Iterable[Any]:
    """Keeps the old index's stamp, which alone distinguishes this shard from another write's."""
    catalog, old_table = GraphCatalog([file], [details.table]), load_indexed_table(file)
    columns = {spec.name: bytearray() for spec in catalog.schema.fields if is_single_valued(spec)}
    selected = catalog.select(columns)
    for block in iter_prefetched_groups(catalog, catalog.iter_blocks()) if columns else ():
        for name, values in selected.read_columns(block).values.items():
            columns[name] += encode_column(catalog.schema[name], values)
    return encode_index(
        details.table._replace(stamp=old_table.stamp if old_table else None), columns
    )


def _stamp_complete_sets(files: list[DataFile]) -> None:
    files_by_path = {file.path: file for file in files}
    new_stamps: dict[DataFile, ShardStamp] = {}
    for shards in group_shard_sets(map_files(read_shard_from_index, files)):
        for shard, stamp in zip(shards, compute_expected_stamps(shards) or (), strict=False):
            if shard.index_digest != stamp.digest:
                new_stamps[files_by_path[shard.path]] = stamp

    def rewrite_stamp(file: DataFile) -> None:
        name = os.path.basename(file.path) + INDEX_SUFFIX
        file.write_sidecar(name, add_shard_stamp(file.read_sidecar(name) or b"", new_stamps[file]))

    map_files(rewrite_stamp, list(new_stamps))
