"""Runs each job in a separate process, and times jobs in round-robin order."""

import ctypes
import multiprocessing
import os
import platform
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import psutil

from .memory import measure_baseline_bytes, measure_peak_bytes
from .timing import Timer

ENVIRONMENT = {
    "TF_CPP_MIN_LOG_LEVEL": "3",
    "TF_ENABLE_ONEDNN_OPTS": "0",  # no op here uses it, and it logs a notice
    "LITDATA_DISABLE_VERSION_CHECK": "1",  # the check makes a network request
}
# Exceeds the number of batches that two workers, or tf.data, can prefetch between passes.
MAX_PREFETCHED_BATCHES = 6
# Each glibc malloc setting: its environment variable, its `mallopt` parameter and its value.
_MALLOC_SETTINGS = ("MALLOC_TRIM_THRESHOLD_", -1, 1 << 30), ("MALLOC_MMAP_THRESHOLD_", -3, 32 << 20)


@dataclass(frozen=True)
class TimedJob:
    start: Callable[[], Iterator[int]]  # returns an infinite iterator of amounts processed
    spawned: bool = False  # run in a process without torch, as TensorFlow and the commands do
    prefetches: bool = False
    warm_up_amount: int = 1  # the amount to process before timing
    # If set, the peak memory of the warm-up is measured, excluding these imports.
    import_modules: Callable[[], object] | None = None
    worker_modules: Sequence[str] = ()  # for `start_fork_server`, if the job uses workers
    before_pass: Callable[[], object] | None = None


@dataclass(frozen=True)
class Timing:
    rates: list[float]  # amount per second in each pass
    peak_bytes: int  # excluding imports

    @property
    def rate(self) -> float:
        return statistics.median(self.rates)


def start_fork_server(modules: Sequence[str]) -> None:
    """Start the server that forks this process's DataLoader workers, and wait until it is ready.

    Python's fork server imports the main script, so workers inherit a user's top-level imports.
    `modules` replaces those imports, because a job has no main script.
    """
    multiprocessing.set_forkserver_preload(list(modules))
    process = multiprocessing.Process()
    process.start()
    process.join()


def _create_executor(spawned: bool) -> ProcessPoolExecutor:
    os.environ.update(ENVIRONMENT)
    # Forking from a server that has imported these saves seconds for each job.
    preload = ["torch", "torch_geometric", "litdata", "graphrecord.loading.dataset"]
    multiprocessing.set_forkserver_preload(preload)
    context = multiprocessing.get_context("spawn" if spawned else "forkserver")
    worker_start_method = multiprocessing.get_start_method()  # for the job's DataLoader workers
    return ProcessPoolExecutor(
        1, context, multiprocessing.set_start_method, (worker_start_method, True)
    )


def run_in_subprocess[T](function: Callable[..., T], *arguments: Any, spawned: bool = False) -> T:
    with _create_executor(spawned) as executor:
        return executor.submit(function, *arguments).result()


# holds the job's iterator between passes, in its process
_active_iterators: list[Iterator[int]] = []


def _keep_freed_memory() -> None:
    """Stop glibc from releasing freed memory, which halves the rate of peers that allocate."""
    if platform.libc_ver()[0] == "glibc":
        for variable, parameter, value in _MALLOC_SETTINGS:
            ctypes.CDLL(None).mallopt(parameter, value)
            os.environ[variable] = str(value)  # for the fork server and its workers


def _start_job(job: TimedJob) -> int:
    _keep_freed_memory()
    if job.worker_modules:
        start_fork_server(job.worker_modules)
    baseline = measure_baseline_bytes() if job.import_modules and job.import_modules() else 0
    amounts = job.start()
    _active_iterators.append(amounts)
    first_amount = next(amounts)  # starts any workers

    def warm_up() -> None:
        total = first_amount
        while total <= job.warm_up_amount:
            total += next(amounts)

    if baseline:
        return max(0, measure_peak_bytes(warm_up) - baseline)
    warm_up()
    return 0


def _time_pass(timer: Timer, prefetches: bool) -> float:
    if prefetches:  # Discard what was built between passes. Threads prefetch many small batches.
        sum(islice(_active_iterators[0], MAX_PREFETCHED_BATCHES))
        replace(timer, seconds=timer.seconds / 4).measure_rate(_active_iterators[0])
    rate = timer.measure_rate(_active_iterators[0])
    if prefetches:
        _wait_until_idle()
    return rate


def _wait_until_idle() -> None:
    """Wait up to one second for prefetching to stop, so that it does not slow the next job."""
    current_process = psutil.Process()
    tree, previous_times = [current_process, *current_process.children(recursive=True)], None
    for _ in range(40):
        if (cpu_times := [process.cpu_times() for process in tree]) == previous_times:
            return
        previous_times = cpu_times
        time.sleep(0.025)


def _stop_job() -> None:
    _active_iterators.clear()


def time_jobs(jobs: Mapping[str, TimedJob], timer: Timer) -> dict[str, Timing]:
    """Time `jobs` in round-robin passes, so that background load affects all of them equally."""
    with ExitStack() as stack:
        executors, peaks = {}, {}
        for name, job in jobs.items():
            executors[name] = executor = stack.enter_context(_create_executor(job.spawned))
            peaks[name] = executor.submit(_start_job, job).result()
            if job.prefetches:
                executor.submit(_wait_until_idle).result()
        rates: dict[str, list[float]] = {name: [] for name in jobs}
        for name in [*jobs] * timer.passes:
            if before_pass := jobs[name].before_pass:
                before_pass()
            future = executors[name].submit(_time_pass, timer, jobs[name].prefetches)
            rates[name].append(future.result())
        for executor in executors.values():
            executor.submit(_stop_job).result()
    return {name: Timing(rates[name], peaks[name]) for name in jobs}
