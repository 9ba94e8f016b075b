"""Benchmark settings, creation and caching of input files, and loader timing."""

import importlib
import os
import shutil
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from .cases import Case
from .contenders import NATIVE_FILE
from .processes import TimedJob, run_in_subprocess, time_jobs
from .timing import Timer, call_forever, consume_epoch, consume_forever
from .workloads import Sample, Workload


@dataclass(frozen=True)
class Result:
    case: Case
    rates: list[float]  # graphs per second in each pass
    peak_bytes: int  # excluding imports

    @property
    def rate(self) -> float:
        return statistics.median(self.rates)


@dataclass(frozen=True)
class BenchmarkContext:
    data_directory: Path
    real_directory: Path | None
    scale: float
    timer: Timer
    workloads: Sequence[Workload]
    shapes: Sequence[Workload]
    cases: Sequence[Case]
    compile_backend: str
    rows: list[Any] = field(default_factory=list)  # all loader results, for JSON and the chart

    def get_or_create_directory(
        self, name: str, populate: Callable[[Path], object], spawned: bool = False
    ) -> Path:
        """Return the data subdirectory `name`. If it is missing, `populate` creates its files."""
        directory = self.data_directory / name
        if not directory.exists():
            staging_directory = directory.with_name(f"{directory.name}.unfinished")
            shutil.rmtree(staging_directory, ignore_errors=True)
            staging_directory.mkdir(parents=True)
            run_in_subprocess(populate, staging_directory, spawned=spawned)
            os.sync()  # otherwise write-back could happen during a timed pass
            staging_directory.rename(directory)
        return directory

    def prepare_dataset(self, workload: Workload, writer_name: str) -> Path:
        """Return the directory of the files written by `writer_name`, loaded into the page cache.

        The files are evicted and reloaded by one sequential read. The access pattern that loads a
        file determines its page size in the cache, which can halve the read rate.
        """
        name = f"{workload.name}-{workload.graph_count}/{writer_name}"
        directory = self.get_or_create_directory(
            name, partial(_write_dataset, writer_name, workload)
        )
        evict_page_cache(directory)
        _read_directory(directory)
        return directory

    def prepare_native_file(self, workload: Workload) -> Path:
        return self.prepare_dataset(workload, "native") / NATIVE_FILE

    def time_loaders(
        self, cases: Sequence[Case], workload: Workload, measure_memory: bool
    ) -> list[Result]:
        """Time `cases`. If `measure_memory`, first run one epoch of each and record its peak."""
        jobs = {}
        for case in cases:
            directory = (
                self.prepare_dataset(workload, case.writer_name)
                if case.writer_name
                else self.data_directory
            )
            jobs[case.name] = TimedJob(
                partial(iter_batch_sizes, case, workload, directory),
                spawned=not case.uses_torch,
                prefetches=(bool(case.worker_count) or case.is_native or not case.uses_torch)
                and not case.options.get("fresh"),
                warm_up_amount=workload.graph_count
                if measure_memory or case.is_native
                else workload.batch_size,
                import_modules=partial(import_contender, case.contender)
                if measure_memory
                else None,
                worker_modules=get_worker_modules(case.contender) if case.worker_count else (),
                # Some virtual machines evict cached pages that are idle while other jobs run.
                before_pass=partial(_read_directory, directory) if case.writer_name else None,
            )
        timings = time_jobs(jobs, self.timer).values()
        return [Result(c, t.rates, t.peak_bytes) for c, t in zip(cases, timings, strict=True)]


def import_contender(name: str) -> ModuleType:
    return importlib.import_module(f".contenders.{name}", __package__)


def get_worker_modules(contender: str) -> list[str]:
    """Return the modules that a user's script would import to load with `contender`."""
    return [f"{__package__}.contenders.{contender}"]


def iter_items(writer_name: str, workload: Workload) -> Iterator[Any]:
    return map(
        getattr(import_contender(writer_name), "make_item", Sample.get_arrays),
        workload.iter_samples(),
    )


def _write_dataset(writer_name: str, workload: Workload, directory: Path) -> None:
    import_contender(writer_name).write_dataset(
        workload, directory, iter_items(writer_name, workload)
    )


def iter_batch_sizes(case: Case, workload: Workload, directory: Path) -> Iterator[int]:
    loader = import_contender(case.contender).create_loader(
        workload, directory, case.worker_count, **case.options
    )
    if case.options.get("fresh"):  # Time whole epochs, so that each pass includes worker startup.
        return call_forever(lambda: sum(consume_epoch(loader, workload.graph_count)))
    return consume_forever(loader, workload.graph_count)


def list_files(directory: Path) -> list[Path]:
    return [path for path in directory.rglob("*") if path.is_file()]


def evict_page_cache(directory: Path) -> None:
    for path in list_files(directory):
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _read_directory(directory: Path) -> None:
    for path in list_files(directory):
        read_sequentially(path)


def read_sequentially(path: Path) -> None:
    buffer = bytearray(4 << 20)
    with open(path, "rb", buffering=0) as file:
        while file.readinto(buffer):
            pass
