"""Memory growth over 50 epochs: the last ten may use at most 5% more than the first ten."""

import gc
from collections.abc import Iterator
from pathlib import Path

from ..measurements import Measurement
from ..memory import get_parent_tree_bytes
from ..processes import run_in_subprocess, start_fork_server
from ..runner import BenchmarkContext, get_worker_modules, import_contender
from ..timing import consume_epoch
from ..workloads import Workload

EPOCH_COUNT, COMPARED_EPOCHS = 50, 10
WORKLOAD_FRACTION = 0.125  # of each workload


def _measure_megabytes(
    workload: Workload, directory: Path, worker_count: int
) -> tuple[float, float]:
    gc.freeze()
    if worker_count:
        start_fork_server(get_worker_modules("native"))
    loader = import_contender("native").create_loader(
        workload, directory, worker_count, dataset_batches=True
    )
    samples = []
    for epoch in range(EPOCH_COUNT):
        sum(consume_epoch(loader, workload.graph_count))
        if not COMPARED_EPOCHS <= epoch < EPOCH_COUNT - COMPARED_EPOCHS:
            samples.append(get_parent_tree_bytes() / 1e6)
    return max(samples[:COMPARED_EPOCHS]), max(samples[COMPARED_EPOCHS:])


def run_section(context: BenchmarkContext) -> Iterator[Measurement]:
    for workload in (
        workload.scale_graph_count(WORKLOAD_FRACTION) for workload in context.workloads
    ):
        for worker_count in 0, 2:
            directory = context.prepare_dataset(workload, "native")
            first_peak, last_peak = run_in_subprocess(
                _measure_megabytes, workload, directory, worker_count
            )
            label = f"{workload.name}, {worker_count} workers, last {COMPARED_EPOCHS} epochs"
            yield Measurement(
                label, "MB", last_peak, f"first {COMPARED_EPOCHS} epochs", first_peak, maximum=1.05
            )
