"""A shuffled epoch from a cold page cache, on local disk and on a mount with 1 ms read latency.

A virtual machine's host may still cache the file.
"""

import contextlib
import gc
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path

from tests.slow_mount import mount_with_latency

from ..measurements import Measurement
from ..processes import run_in_subprocess
from ..runner import BenchmarkContext, evict_page_cache, import_contender, read_sequentially
from ..timing import consume_epoch, time_call
from ..workloads import Workload

DELAY_SECONDS = 0.001
MOUNTS = {"1 ms a read": True, "1 ms a read, no page cache": False}


def _measure_rates(workload: Workload, path: Path, passes: int) -> list[float]:
    def time_epoch() -> float:
        loader = import_contender("native").create_loader(
            workload, path.parent, 0, dataset_batches=True
        )
        evict_page_cache(path.parent)
        return time_call(lambda: sum(consume_epoch(loader, workload.graph_count)))

    def time_sequential_read() -> float:
        gc.collect()  # Pages stay in the cache while a loader has them mapped.
        evict_page_cache(path.parent)
        return time_call(lambda: read_sequentially(path))

    seconds = [job() for job in (time_epoch, time_sequential_read) * passes]
    return [path.stat().st_size / 1e6 / statistics.median(seconds[n::2]) for n in range(2)]


def run_section(context: BenchmarkContext) -> Iterator[Measurement]:
    for workload in context.workloads:
        path, passes = context.prepare_native_file(workload), context.timer.passes
        rate, sequential_rate = run_in_subprocess(_measure_rates, workload, path, passes)
        goal = None if workload.name == "molecules" else 0.7
        yield Measurement(
            f"{workload.name}, shuffled", "MB/s", rate, "sequential read", sequential_rate, goal
        )
        for name, cached in MOUNTS.items():
            with contextlib.ExitStack() as stack:
                try:
                    mount_point = stack.enter_context(
                        mount_with_latency(path.parent, DELAY_SECONDS, cached)
                    )
                except OSError as error:
                    print(f"{name}: not measured, FUSE is unavailable: {error}", file=sys.stderr)
                    continue
                # Cache the backing file, so that only the added latency counts.
                read_sequentially(path)
                rate, sequential_rate = run_in_subprocess(
                    _measure_rates, workload, mount_point / path.name, 1
                )
            yield Measurement(
                f"{workload.name}, shuffled, {name}",
                "MB/s",
                rate,
                "sequential read",
                sequential_rate,
            )
