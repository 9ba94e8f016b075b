"""Verify TFRecord files. Exits 0 if all are valid, 1 if not, and 2 if the check is incomplete."""

import argparse
import contextlib
import json
from collections.abc import Iterator, Sequence
from concurrent.futures import BrokenExecutor, Executor
from itertools import groupby
from typing import Any

from graphrecord.commands.cluster import open_dask_executor
from graphrecord.commands.terminal import (
    add_storage_options,
    print_stderr,
    print_stdout,
    run_command,
    show_progress,
)
from graphrecord.dataset_io.read.indexes import load_indexed_table
from graphrecord.errors import GraphRecordError, IntegrityIssue, validate_integer
from graphrecord.format.index import PLAIN
from graphrecord.storage.entries import create_entry
from graphrecord.storage.files import DataFile, get_io_thread_count
from graphrecord.storage.locations import redact_secrets
from graphrecord.storage.paths import UnfinishedOutput, find_files
from graphrecord.system.limits import get_usable_core_count
from graphrecord.tfrecord.framing import HEADER
from graphrecord.tfrecord.scanner import parse_frame_length
from graphrecord.threads import ThreadPool, get_executor
from graphrecord.verify.checks import verify_files
from graphrecord.verify.reindex import reindex_files
from graphrecord.verify.repair import RepairResult, reject_input_as_output, repair_files
from graphrecord.verify.report import Report

_EXIT_STATUSES = {"sound": 0, "unfinished": 1, "damaged": 1, "unchecked": 2}
_MIN_BYTES_FOR_PROCESSES = 1 << 26  # Less data is verified before worker processes could start.
# Records of this size or more are verified about `_LARGE_SPEEDUP` times faster per byte.
_LARGE_RECORD_BYTES, _LARGE_RECORD_SPEEDUP = 1 << 17, 8
# Plain graphs are decoded in bulk, and reach that speed at this size.
_LARGE_PLAIN_GRAPH_BYTES = 1 << 10


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="graphrecord-verify", description=__doc__)
    add = parser.add_argument
    add("paths", nargs="+", metavar="PATH", help="files, directories, globs or URLs")
    add("--json", action="store_true", help="print the results as JSON")
    add("--finite", action="store_true", help="treat NaN and infinity as errors")
    add(
        "--workers",
        type=int,
        default=get_usable_core_count(),
        help="processes (default: all cores)",
    )
    add("--scheduler", metavar="ADDRESS", help="verify on the workers of this Dask scheduler")
    add_storage_options(parser)
    add_exclusive = parser.add_mutually_exclusive_group().add_argument
    add_exclusive(
        "--repair", action="store_true", help="copy every valid record to the file named by -o"
    )
    add_exclusive("--reindex", action="store_true", help="rebuild the index of each valid file")
    add("-o", "--output", help="the output file of --repair")
    add("--overwrite", action="store_true", help="let --repair replace an existing output file")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = _build_parser()
    options = parser.parse_args(argv)
    if options.repair != bool(options.output):
        parser.error("--repair and -o must be used together")
    if options.repair and options.scheduler:
        parser.error("--repair runs on this machine; omit --scheduler")
    return run_command(lambda: _run_verification(options))


def _should_use_processes(files: list[DataFile]) -> bool:
    total_bytes = sum(file.size for file in files)
    largest_file = max(files, key=lambda file: file.size)
    if (
        _MIN_BYTES_FOR_PROCESSES <= total_bytes < _MIN_BYTES_FOR_PROCESSES * _LARGE_RECORD_SPEEDUP
        and get_io_thread_count(files) == 1
    ):
        with contextlib.suppress(GraphRecordError):  # Verification reports the error.
            table = load_indexed_table(largest_file)
            is_plain = table is not None and (table.kinds == PLAIN).all()
            large_record_bytes = _LARGE_PLAIN_GRAPH_BYTES if is_plain else _LARGE_RECORD_BYTES
            return parse_frame_length(largest_file.read(0, HEADER.size)) < large_record_bytes
    return total_bytes >= _MIN_BYTES_FOR_PROCESSES


@contextlib.contextmanager
def _create_executor(
    worker_count: int, files: list[DataFile]
) -> Iterator[Executor | ThreadPool | None]:
    if worker_count == 1 or not _should_use_processes(files):
        thread_count = max(get_io_thread_count(files), worker_count)
        yield get_executor("verify", thread_count) if worker_count > 1 else None
        return
    from concurrent.futures import ProcessPoolExecutor

    executor = ProcessPoolExecutor(worker_count)
    try:
        executor.submit(int).result()  # Fork before the progress bar starts its thread.
        yield executor
    except BrokenExecutor:  # An uncaught exception would exit with 1, which means corruption.
        raise GraphRecordError("A worker process was killed. Try fewer --workers.") from None
    finally:
        executor.shutdown(cancel_futures=True)


def _run_verification(options: argparse.Namespace) -> int:
    worker_count = validate_integer("--workers", options.workers, 1)
    discovered = find_files(options.paths, options.storage_options, repair=True)
    if options.repair:
        output = create_entry(options.output, options.storage_options)
        reject_input_as_output(discovered.entries.values(), output)
    files = discovered.open_all()
    total_bytes, repair_results = sum(file.size for file in files), []
    with (
        open_dask_executor(options.scheduler)
        if options.scheduler
        else _create_executor(1 if options.repair else worker_count, files) as executor,
        show_progress("Checking", total_bytes) as advance,
    ):
        if options.repair:
            repair_results = repair_files(
                files, options.output, options.overwrite, advance, options.storage_options
            )
            reports = [repair_result.report for repair_result in repair_results]
        elif options.reindex:
            reports = reindex_files(files, executor, advance)
        else:
            reports = verify_files(files, executor, worker_count, advance)
    for report in reports:
        messages = _describe_nonfinite(report)
        if options.finite:
            report.issues += [IntegrityIssue(report.path, message) for message in messages]
        else:
            report.notes += messages
    issues = [*discovered.missing, *(issue for report in reports for issue in report.issues)]
    status = _get_status(issues, reports)
    if options.json:
        print(
            json.dumps(
                _build_json_report(status, issues, reports, repair_results), indent=2, default=repr
            )
        )
    else:
        _print_reports(status, issues, reports)
        _print_repair_results(repair_results, redact_secrets(options.output or ""))
    return _EXIT_STATUSES[status]


def _get_status(issues: list[IntegrityIssue], reports: list[Report]) -> str:
    if any(report.check_error for report in reports):
        return "unchecked"
    if not issues:
        return "sound"
    return (
        "unfinished" if all(isinstance(issue, UnfinishedOutput) for issue in issues) else "damaged"
    )


def _describe_nonfinite(report: Report) -> list[str]:
    return [
        f"field {name!r} has {report.nan_counts[name]:,} NaN and "
        f"{report.infinity_counts[name]:,} infinite "
        "value(s)"
        for name in sorted(report.nan_counts | report.infinity_counts)
    ]


def _print_reports(status: str, issues: list[IntegrityIssue], reports: list[Report]) -> None:
    for issue in issues:
        print_stdout(f"{issue}.")
    for report in reports:
        for note in report.notes:
            print_stdout(f"{report.path}: note: {note}.")
        if report.check_error:
            print_stderr(f"error: {report.check_error}")
    status_text = {
        "sound": "OK",
        "unfinished": "UNFINISHED, and no damage found",
        "damaged": f"DAMAGED, {len(issues):,} fault(s)",
        "unchecked": "NOT ALL CHECKED",
    }[status]
    record_count = sum(report.record_count for report in reports)
    print_stdout(f"{status_text}: {record_count:,} record(s) in {len(reports):,} file(s).")


def _print_repair_results(repair_results: list[RepairResult], output: str) -> None:
    for report, _, lost, lost_ids, exact in repair_results:
        if lost:
            ids_text = f" Their ids: {', '.join(map(repr, lost_ids))}." if lost_ids else ""
            print_stdout(
                f"{report.path}: lost {len(lost):,} record(s): {_format_ranges(lost)}.{ids_text}"
            )
        if not exact and report.issues:
            print_stdout(
                f"{report.path}: the original record count is unknown, so more may be lost."
            )
    if repair_results:
        saved_count = sum(repair_result.saved for repair_result in repair_results)
        print_stdout(
            f"Saved {saved_count:,} record(s) to {output}."
            if saved_count
            else "No record could be saved."
        )


def _format_ranges(numbers: list[int]) -> str:
    ranges = (
        [n for _, n in group] for _, group in groupby(enumerate(numbers), lambda x: x[1] - x[0])
    )
    return ", ".join(
        f"{group[0]}-{group[-1]}" if len(group) > 1 else str(group[0]) for group in ranges
    )


def _build_json_report(
    status: str,
    issues: list[IntegrityIssue],
    reports: list[Report],
    repair_results: list[RepairResult],
) -> dict[str, Any]:
    files: list[dict[str, Any]] = [
        {
            "path": report.path,
            "records": report.record_count,
            "notes": report.notes,
            "nan": report.nan_counts,
            "infinite": report.infinity_counts,
            "error": report.check_error,
        }
        for report in reports
    ]
    for file, repair_result in zip(files, repair_results, strict=False):
        file["repair"] = {name: getattr(repair_result, name) for name in RepairResult._fields[1:]}
    return {
        "status": status,
        "faults": [issue._asdict() for issue in issues],
        "files": files,
    }
