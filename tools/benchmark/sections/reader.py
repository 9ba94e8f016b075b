"""Single graphs as NumPy arrays, at random and in order, against LMDB + pickle."""

import pickle
import random
from collections.abc import Iterator
from functools import partial
from itertools import cycle
from pathlib import Path

from ..measurements import Measurement
from ..processes import TimedJob, time_jobs
from ..runner import BenchmarkContext, import_contender
from ..workloads import Workload


def _cycle_shuffled_indices(count: int) -> Iterator[int]:
    return cycle(random.Random(0).sample(range(count), count))


def _read_with_graphrecord(path: Path, in_order: bool) -> Iterator[int]:
    from graphrecord import Reader

    reader = Reader(path)
    while True:
        for graph in (
            reader if in_order else map(reader.__getitem__, _cycle_shuffled_indices(len(reader)))
        ):
            graph["x"]
            yield 1


def _read_with_lmdb(directory: Path, in_order: bool) -> Iterator[int]:
    import lmdb

    database = lmdb.open(str(directory), readonly=True, lock=False)
    transaction = database.begin(buffers=True)
    keys = map(
        import_contender("lmdb_pickle").encode_key,
        _cycle_shuffled_indices(database.stat()["entries"]),
    )
    while True:
        cursor = transaction.cursor()
        for value in cursor.iternext(keys=False) if in_order else map(transaction.get, keys):
            pickle.loads(value)["x"]
            yield 1


def make_lmdb_job(context: BenchmarkContext, workload: Workload, in_order: bool) -> TimedJob:
    """Return a job that warms up on every graph, so that the file is mapped before timing."""
    directory = context.prepare_dataset(workload, "lmdb_pickle")
    return TimedJob(
        partial(_read_with_lmdb, directory, in_order), warm_up_amount=workload.graph_count
    )


def run_section(context: BenchmarkContext) -> Iterator[Measurement]:
    for workload in context.workloads:
        path = context.prepare_native_file(workload)
        goal = 1 if workload.name == "molecules" else 0.8
        for method, in_order in ("Reader[i]", False), ("Reader iteration", True):
            jobs = {
                "graphrecord": TimedJob(
                    partial(_read_with_graphrecord, path, in_order), prefetches=True
                ),
                "lmdb": make_lmdb_job(context, workload, in_order),
            }
            rate, peer_rate = (timing.rate for timing in time_jobs(jobs, context.timer).values())
            yield Measurement(
                f"{workload.name}, {method}", "graphs/s", rate, "lmdb", peer_rate, goal
            )
