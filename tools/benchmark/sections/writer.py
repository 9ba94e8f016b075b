"""Write throughput for prebuilt graphs, including fsync."""

import gc
import os
import random
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ..measurements import Measurement
from ..processes import run_in_subprocess
from ..runner import BenchmarkContext, import_contender, iter_items, list_files
from ..timing import time_call
from ..workloads import Workload

WORKLOAD_FRACTION = 0.25  # of each workload, which every writer holds in memory
PLAIN_WRITER, CHECKSUM_WRITER = "plain_file", "checksummed_file"


def _measure_write_rate(
    writer_name: str, workload: Workload, items: list[object], data_directory: Path
) -> float:
    def write_and_sync() -> None:
        import_contender(writer_name).write_dataset(workload, Path(directory), items)
        for path in [*list_files(Path(directory)), directory]:
            descriptor = os.open(path, os.O_RDONLY)
            os.fsync(descriptor)
            os.close(descriptor)

    os.sync()
    with tempfile.TemporaryDirectory(dir=data_directory) as directory:
        return workload.graph_count / time_call(write_and_sync)


def _measure_median_rates(
    writer_names: list[str], workload: Workload, data_directory: Path, passes: int
) -> dict[str, float]:
    items = {writer_name: list(iter_items(writer_name, workload)) for writer_name in writer_names}
    _ = workload.columns, workload.dense  # compute the cached properties before timing
    gc.freeze()  # otherwise garbage collections would traverse every writer's graphs
    rates: dict[str, list[float]] = {writer_name: [] for writer_name in writer_names}
    for pass_index in range(passes):
        # Randomize the order: the heap state left by the previous writer can halve a rate.
        for writer_name in random.Random(pass_index).sample(writer_names, len(writer_names)):
            rates[writer_name].append(
                _measure_write_rate(writer_name, workload, items[writer_name], data_directory)
            )
    return {writer_name: statistics.median(samples) for writer_name, samples in rates.items()}


def run_section(context: BenchmarkContext) -> Iterator[Measurement]:
    """Meeting either of two goals is sufficient, so only the lower target rate is checked."""
    peers = {case.writer_name: case.label for case in context.cases if case.on_disk_torch_peer}
    context.data_directory.mkdir(parents=True, exist_ok=True)
    for workload in (
        workload.scale_graph_count(WORKLOAD_FRACTION) for workload in context.workloads
    ):
        writer_names = ["native", PLAIN_WRITER, CHECKSUM_WRITER, *peers]
        rates = run_in_subprocess(
            _measure_median_rates,
            writer_names,
            workload,
            context.data_directory,
            context.timer.passes,
        )
        goals = {PLAIN_WRITER: 0.8} | ({max(peers, key=rates.get): 2} if peers else {})
        goal_writer = min(goals, key=lambda writer_name: goals[writer_name] * rates[writer_name])
        for writer_name, label in {
            PLAIN_WRITER: "write + fsync",
            CHECKSUM_WRITER: "bare loop",
            **peers,
        }.items():
            goal = goals[writer_name] if writer_name == goal_writer else None
            description = f"{workload.name}, Writer"
            yield Measurement(
                description, "graphs/s", rates["native"], label, rates[writer_name], minimum=goal
            )
