"""Verifies whole datasets in parallel."""

import contextlib
import functools
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any, NamedTuple

from graphrecord.dataset_io.read.contents import detect_content_type
from graphrecord.dataset_io.read.decompressed_files import Spool, decompress_if_needed
from graphrecord.dataset_io.read.external_frames import read_text_index
from graphrecord.dataset_io.read.indexes import load_indexed_table, load_table_by_scan
from graphrecord.dataset_io.read.shards import (
    MIXED_SHARDS_ADVICE,
    Shard,
    describe_shard,
    find_mismatched_shards,
    group_shard_sets,
)
from graphrecord.errors import GraphRecordError, IntegrityIssue, UnreadableError
from graphrecord.format.record_layout import get_record_layout
from graphrecord.format.scan.sequence import EmptyFileIssue, describe_schema_conflict
from graphrecord.storage import names
from graphrecord.storage.files import DataFile, map_files
from graphrecord.tfrecord.file_type_detection import detect_other_file_type
from graphrecord.tfrecord.scanner import create_memory_error
from graphrecord.threads import ThreadPool, map_ordered
from graphrecord.verify.cross_file_checks import compare_files
from graphrecord.verify.diagnosis import diagnose_corruption
from graphrecord.verify.external_files import NO_INDEX_NOTE, ExternalScan, scan_external_file
from graphrecord.verify.graphs import NativeScan, check_by_index, scan_native_file
from graphrecord.verify.report import Report, make_error_report

_SLICE_BYTES = 1 << 25


class FileScan(NamedTuple):
    file: DataFile  # Decompressed, if the stored file is compressed.
    details: NativeScan | ExternalScan


def scan_file(source: DataFile | str) -> FileScan:
    """Fully scan one file, native or external."""
    stored_file = DataFile(source) if isinstance(source, str) else source
    file, stream_issues = decompress_if_needed(stored_file, Spool())
    is_compressed_stream = file is not stored_file
    # An empty file counts as corrupt native data, unless a text index or gzip marks it as external.
    is_empty = not (file.size or is_compressed_stream or read_text_index(file)[0] is not None)
    content = detect_content_type(file)
    is_native = is_empty or content == "graphrecord"
    details = (
        scan_native_file(file)
        if is_native
        else scan_external_file(file, is_compressed_stream, content)
    )
    report = details.report
    report.issues += stream_issues
    if len(report.issues) > len(details.index_issues):
        if file_type_problem := detect_other_file_type(file.read(0, 64)):
            report.issues, report.notes = [IntegrityIssue(file.path, file_type_problem, 0, 0)], []
        else:
            report.notes = diagnose_corruption(file)
    return FileScan(file, details)


def _run_quick_check(task: tuple[DataFile, int, int]) -> Report | None:
    try:
        return check_by_index(*task)
    except (GraphRecordError, MemoryError):
        return None


def _run_full_check(file: DataFile) -> Report:
    try:
        return scan_file(file).details.report
    except MemoryError:
        return make_error_report(file.path, create_memory_error("checking it"))
    except GraphRecordError as error:
        return make_error_report(file.path, error)


def verify_files(
    files: list[DataFile],
    executor: Executor | ThreadPool | None = None,
    workers: int = 1,
    advance: Callable[[int], None] = lambda byte_count: None,
) -> list[Report]:
    """Return a report for each of `files`. `advance` is called with each byte count verified."""
    slice_counts = {file: max(1, min(file.size // _SLICE_BYTES, 4 * workers)) for file in files}
    tasks = [
        (file, slice_index, slice_count)
        for file, slice_count in slice_counts.items()
        for slice_index in range(slice_count)
    ]
    slice_reports: dict[DataFile, list[Any]] = {file: [] for file in files}
    quick_reports = map_ordered(_run_quick_check, tasks, executor, len(tasks))
    for (file, _, slice_count), slice_report in zip(tasks, quick_reports, strict=True):
        slice_reports[file].append(slice_report)
        advance(file.size // slice_count if slice_report else 0)
    reports = {
        file: functools.reduce(_merge_reports, file_reports)
        for file, file_reports in slice_reports.items()
        if all(file_reports)
    }
    unverified_files = [file for file in files if file not in reports]
    full_reports = map_ordered(_run_full_check, unverified_files, executor, len(files))
    for file, report in zip(unverified_files, full_reports, strict=True):
        reports[file] = report
        advance(file.size // slice_counts[file] * slice_reports[file].count(None))
    _compare_shards([reports[file] for file in files])
    reports_by_path = {report.path: report for report in reports.values()}
    native_files = [file for file in files if reports[file].schema_bytes]
    for shards in find_indexed_shard_sets(native_files):
        add_mismatch_issues(reports_by_path, find_mismatched_shards(shards))
    compare_files({file: reports[file] for file in native_files})
    return [reports[file] for file in files]


def find_indexed_shard_sets(files: list[DataFile]) -> list[list[Shard]]:
    """Return the shard sets in `files` in which at least one shard has a matching index."""
    files_by_path = {file.path: file for file in files if names.parse_shard(file.path)}
    sets = group_shard_sets(map_files(read_shard_from_index, list(files_by_path.values())))
    return [
        [shard if shard.ending else _scan_shard(files_by_path[shard.path]) for shard in shards]
        for shards in sets
        if any(shard.index_digest is not None for shard in shards)
    ]


def read_shard_from_index(file: DataFile) -> Shard:
    with contextlib.suppress(UnreadableError):  # The file's report already contains this error.
        if table := load_indexed_table(file):
            return describe_shard(file.path, table)
    return Shard(file.path, None, None)


def _scan_shard(file: DataFile) -> Shard:
    with contextlib.suppress(UnreadableError):
        return describe_shard(file.path, load_table_by_scan(decompress_if_needed(file, Spool())[0]))
    return Shard(file.path, None, None)


def add_mismatch_issues(reports: dict[str, Report], issues: list[IntegrityIssue]) -> None:
    """Add the issues of a shard set that mixes several writes to the reports of its files."""
    for issue in issues:
        reports[issue.path].issues.append(issue)
    for issue in issues[:1]:
        reports[issue.path].notes.append(MIXED_SHARDS_ADVICE.rstrip("."))


def _merge_reports(report: Report, slice_report: Report) -> Report:
    report.merge(slice_report)
    return report


def _compare_shards(reports: list[Report]) -> None:
    reports_by_set: dict[Any, list[Report]] = {}
    for report in reports:
        if shard := names.parse_shard(report.path):
            reports_by_set.setdefault(shard._replace(number=0), []).append(report)
    for shard_reports in reports_by_set.values():
        native_reports = [report for report in shard_reports if report.schema_bytes]
        if not native_reports and any(report.is_external for report in shard_reports):
            for report in shard_reports:  # External writers may produce empty shards.
                if [type(issue) for issue in report.issues] == [EmptyFileIssue]:
                    report.issues, report.notes = [], [NO_INDEX_NOTE]
        for report in shard_reports if native_reports else ():
            first = native_reports[0]
            if report.is_external and not report.issues:
                cause = f"it is an external file, unlike {first.path}"
                report.issues.append(IntegrityIssue(report.path, cause))
            elif report.schema_bytes not in (b"", first.schema_bytes):
                conflict = describe_schema_conflict(
                    *(get_record_layout(r.schema_bytes) for r in (report, first))
                )
                cause = f"its schema differs from that of {first.path}: {conflict}"
                report.issues.append(IntegrityIssue(report.path, cause))
