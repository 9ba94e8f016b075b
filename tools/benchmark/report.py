"""Computes ratios between results and formats them as a table."""

import multiprocessing
import os
import platform
import re
from dataclasses import dataclass
from importlib.metadata import packages_distributions, version
from pathlib import Path

import psutil

from .cases import TF_DATA
from .runner import Result
from .workloads import Workload

PACKAGES = (
    "graphrecord",
    "numpy",
    "fastcrc",
    "torch",
    "torch_geometric",
    "tensorflow",
    "tfrecord",
    "lmdb",
    "pyarrow",
    "lance",
    "atompack",
    "array_record",
    "webdataset",
    "litdata",
)


@dataclass(frozen=True)
class Row:
    workload: str
    graphs: int
    batch_size: int
    case: str
    workers: int
    graphs_per_second: float
    passes: list[float]
    best_peer: str | None  # the fastest on-disk PyTorch peer with the same worker count
    to_best_peer: float | None
    to_tf_data: float | None
    peak_bytes: int


def compare_results(workload: Workload, results: list[Result]) -> list[Row]:
    """Return one row per result. A ratio is None if its denominator was not measured."""
    tf_data = next((result for result in results if result.case == TF_DATA), None)
    peers = [result for result in results if result.case.on_disk_torch_peer]
    rows = []
    for result in results:
        comparable_peers = [
            peer for peer in peers if peer.case.worker_count == result.case.worker_count
        ]
        best = max(comparable_peers, key=lambda peer: peer.rate, default=None)
        rows.append(
            Row(
                workload=workload.name,
                graphs=workload.graph_count,
                batch_size=workload.batch_size,
                case=result.case.label,
                workers=result.case.worker_count,
                graphs_per_second=result.rate,
                passes=result.rates,
                best_peer=best.case.label if best else None,
                to_best_peer=result.rate / best.rate if best else None,
                to_tf_data=result.rate / tf_data.rate if tf_data else None,
                peak_bytes=result.peak_bytes,
            )
        )
    return rows


def format_table(workload: Workload, rows: list[Row]) -> str:
    def format_ratio(value: float | None) -> str:
        return "-" if value is None else f"{value:.2f}"

    format_row = "{:<24}{:>8}{:>11}{:>8}{:>13}{:>11}{:>9}".format
    lines = [
        f"{workload.name}: {workload.graph_count:,} graphs in batches of {workload.batch_size}",
        format_row("case", "workers", "graphs/s", "spread", "x best peer", "x tf.data", "peak MB"),
    ]
    lines += [
        format_row(
            row.case,
            row.workers,
            f"{row.graphs_per_second:,.0f}",
            f"{(max(row.passes) - min(row.passes)) / row.graphs_per_second:.0%}",
            format_ratio(row.to_best_peer),
            format_ratio(row.to_tf_data),
            f"{row.peak_bytes / 1e6:,.0f}",
        )
        for row in rows
    ]
    return "\n".join(lines)


LEGEND = """\
graphs/s: median of the passes, warm cache. spread: (fastest pass - slowest pass) / median.
best peer: the fastest on-disk PyTorch peer measured with the same worker count.
peak MB: sampled memory with workers and shared memory, excluding imports and page cache.
graphrecord shuffles and checks CRCs. tf.data checks CRCs, but reads in order and offsets no edges.
array-record checks hashes; the other peers check nothing.
tfrecord reads in order, and webdataset shuffles only its shards."""


def get_machine_info() -> dict[str, str]:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    installed = packages_distributions()
    return {
        "cpu": model[1] if model else platform.machine(),
        "cores": str(len(os.sched_getaffinity(0))),
        "memory": f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
        "python": platform.python_version(),
        "start_method": multiprocessing.get_start_method(),
    } | {name: version(installed[name][0]) for name in PACKAGES if name in installed}
