"""The benchmark's command-line interface."""

import argparse
import json
import multiprocessing
import sys
import tempfile
import time
import traceback
from collections.abc import Sequence
from dataclasses import asdict
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from . import chart, conversion, report
from .cases import CASES, DEFAULT_CASES
from .checksums import measure_checksum_rates
from .measurements import HEADER
from .runner import BenchmarkContext
from .sections import SECTIONS
from .timing import Timer
from .workloads import SHAPES, WORKLOADS

CHECKSUM_SECTION = "crc"
SECTION_NAMES = (*SECTIONS, CHECKSUM_SECTION, conversion.SECTION_NAME)


def _parse_arguments() -> argparse.Namespace:
    workloads = [workload.name for workload in (*WORKLOADS, *SHAPES)]
    cases = [case.name for case in CASES]
    parser = argparse.ArgumentParser(
        prog="python -m tools.benchmark",
        description="Measure graphrecord and its peers, and report which goals are met.",
        epilog=f"Cases, as name/workers: {', '.join(cases)}.",
    )
    add = parser.add_argument
    add("sections", nargs="*", metavar="SECTION", help=f"{', '.join(SECTION_NAMES)} (default: all)")
    add("-w", "--workloads", nargs="+", choices=workloads, default=workloads)
    default_cases = [case.name for case in DEFAULT_CASES]
    add(
        "-c",
        "--cases",
        nargs="+",
        default=default_cases,
        help="such as lmdb, '*/0', or '*' for every peer",
    )
    add("--scale", type=float, default=1.0, help="multiplier for the dataset sizes")
    add("--passes", type=int, default=3, help="timed passes per case (default: %(default)s)")
    add("--seconds", type=float, default=0.3, help="duration of a pass (default: %(default)s)")
    add("--data", type=Path, help="cache directory for the data; clear it when a format changes")
    add("--real", type=Path, metavar="DIR", help="contains graphs/MUTAG and structures, for zstd")
    add("--compile-backend", default="inductor", help="for torch.compile (default: %(default)s)")
    add(
        "--start-method",
        choices=["forkserver", "fork"],
        default="forkserver",
        help="for DataLoader workers (default: %(default)s, as in Python)",
    )
    add("--json", type=Path, help="also write the measurements to this file")
    add("--chart", type=Path, metavar="FILE", help="plot the loading section as .svg or .png")
    add("--from-json", type=Path, metavar="FILE", help="plot --chart from earlier --json output")
    conversion.add_arguments(parser)
    arguments = parser.parse_args()
    arguments.sections = arguments.sections or SECTION_NAMES
    for name in arguments.sections:
        if name not in SECTION_NAMES:
            parser.error(f"there is no section {name!r}; choose from {', '.join(SECTION_NAMES)}")
    for pattern in arguments.cases:
        if not any(_matches_any(name, [pattern]) for name in cases):
            parser.error(f"no case matches {pattern!r}; choose from {', '.join(cases)}")
    if min(arguments.scale, arguments.passes, arguments.seconds) <= 0:
        parser.error("--scale, --passes and --seconds must be greater than 0")
    for output in filter(None, (arguments.json, arguments.chart)):
        if not output.parent.is_dir():
            parser.error(f"directory {output.parent} for {output.name} does not exist")
    if arguments.real and not arguments.real.is_dir():
        parser.error(f"--real: directory {arguments.real} does not exist")
    if arguments.chart and arguments.chart.suffix.lower() not in chart.SUFFIXES:
        parser.error("--chart must end in .svg or .png")
    if arguments.chart and "loading" not in arguments.sections:
        parser.error("--chart requires the section 'loading'")
    if arguments.from_json and not (arguments.chart and arguments.from_json.is_file()):
        parser.error("--from-json requires --chart and an existing file written by --json")
    return arguments


def _matches_any(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name, p) or fnmatchcase(name, f"{p}/*") for p in patterns)


def _run_section(
    name: str, context: BenchmarkContext, arguments: argparse.Namespace, results: dict[str, Any]
) -> None:
    if name == CHECKSUM_SECTION:
        results["crc_bytes_per_second"] = rates = measure_checksum_rates(context.timer)
        for library, rate in rates.items():
            print(f"CRC-32C with {library}: {rate / 1e9:.2f} GB/s")
    elif name == conversion.SECTION_NAME:
        results["structures_per_cpu_second"] = conversion.compare_conversion_rates(arguments)
    else:
        measurements = results["sections"][name] = []
        for measurement in SECTIONS[name](context):
            print(measurement if measurements else f"{HEADER}\n{measurement}", flush=True)
            measurements.append(measurement.to_json())


def _run_sections(arguments: argparse.Namespace, data_directory: Path) -> dict[str, Any]:
    workloads, shapes = (
        [w.scale_graph_count(arguments.scale) for w in group if w.name in arguments.workloads]
        for group in (WORKLOADS, SHAPES)
    )
    timer = Timer(arguments.passes, arguments.seconds)
    cases = [case for case in CASES if _matches_any(case.name, arguments.cases)]
    scale, backend = arguments.scale, arguments.compile_backend
    context = BenchmarkContext(
        data_directory, arguments.real, scale, timer, workloads, shapes, cases, backend
    )
    machine = report.get_machine_info()
    print(", ".join(f"{key} {value}" for key, value in machine.items()))
    results: dict[str, Any] = {"machine": machine, "clock": asdict(timer), "scale": scale}
    results |= {"sections": {}, "failed": []}
    for name in arguments.sections:
        print(f"\n== {name}", flush=True)
        start = time.perf_counter()
        try:
            _run_section(name, context, arguments, results)
        except (Exception, SystemExit):  # Report the failure and run the remaining sections.
            traceback.print_exc()
            results["failed"].append(name)
        print(f"({time.perf_counter() - start:.0f} s)")
        results["rows"] = [asdict(row) for row in context.rows]
        if arguments.json:
            arguments.json.write_text(json.dumps(results, indent=2) + "\n")
    goals_met = [
        measurement["met"]
        for measurements in results["sections"].values()
        for measurement in measurements
    ]
    print(f"\nGoals met: {goals_met.count(True)}, missed: {goals_met.count(False)}.")
    if results["failed"]:
        print(f"Sections that failed: {', '.join(results['failed'])}.", file=sys.stderr)
    return results


def main() -> int:
    """Return 1 if a section raised an exception, otherwise 0, even if goals were missed."""
    arguments = _parse_arguments()
    multiprocessing.set_start_method(arguments.start_method)
    if arguments.from_json:
        results = json.loads(arguments.from_json.read_text())
    else:
        with tempfile.TemporaryDirectory() as temporary_directory:
            results = _run_sections(
                arguments, (arguments.data or Path(temporary_directory)).absolute()
            )
    if arguments.chart:
        rows = [row for row in results["rows"] if row["workload"] in [w.name for w in WORKLOADS]]
        if not rows:
            sys.exit("Cannot plot --chart: the results have no rows from the section 'loading'.")
        chart.plot_results(rows, arguments.chart)
    return int(bool(results["failed"]) and not arguments.from_json)


if __name__ == "__main__":
    sys.exit(main())
