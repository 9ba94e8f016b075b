"""10 million graphs in 1,000 shards, with at most 256 open files.

The shards are hard links to one file of tiny graphs, and each has its own copy of the index.
"""

import multiprocessing
import resource
import shutil
import time
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from ..measurements import Measurement
from ..memory import read_proc_bytes, start_peak_tracking
from ..processes import run_in_subprocess, start_fork_server
from ..runner import BenchmarkContext
from ..timing import time_call, touch_pages

SHARD_COUNT, GRAPHS_PER_SHARD, MAX_OPEN_FILES = 1_000, 10_000, 256
BATCH_COUNT = 40  # enough to reach every shard

WORKER_MODULES = ["graphrecord.loading.dataset"]


def _write_shards(graph_count: int, directory: Path) -> None:
    from graphrecord import Graph, Writer

    rng = np.random.default_rng(0)
    first_path, *other_paths = (
        directory / f"g-{n:05}-of-{SHARD_COUNT:05}.tfrecord" for n in range(SHARD_COUNT)
    )
    with Writer(directory / "one.tfrecord") as writer:
        for node_count in rng.integers(2, 12, graph_count):
            x = rng.random((node_count, 4), np.float32)
            edge_index = rng.integers(node_count, size=(2, node_count))
            writer.write(Graph(nodes={"x": x}, edge_index=edge_index))
    for suffix in "", ".index":
        (directory / f"one.tfrecord{suffix}").rename(f"{first_path}{suffix}")
    for path in other_paths:
        path.hardlink_to(first_path)
        shutil.copy(f"{first_path}.index", f"{path}.index")


def _measure_reading(directory: Path, worker_count: int) -> tuple[int, float, int, int]:
    """Return the graph count, first-batch seconds, parent's peak and a worker's private bytes."""
    from torch.utils.data import DataLoader

    from graphrecord import GraphDataset

    resource.setrlimit(resource.RLIMIT_NOFILE, (MAX_OPEN_FILES, MAX_OPEN_FILES))
    if worker_count:
        start_fork_server(WORKER_MODULES)
    initial_bytes = read_proc_bytes("self", "status", "RssAnon", "RssShmem", "VmPTE")
    get_peak_bytes, start = start_peak_tracking(), time.perf_counter()
    dataset = GraphDataset(directory, shuffle=True, batch_size=256)
    # Later, the peak RSS would include mapped files, which are page cache.
    open_bytes = get_peak_bytes()
    batches = iter(DataLoader(dataset, batch_size=None, num_workers=worker_count))
    touch_pages(next(batches))
    seconds = time.perf_counter() - start
    for batch in islice(batches, min(BATCH_COUNT, len(dataset) // 2)):
        touch_pages(batch)
    private_bytes = [
        read_proc_bytes(worker.pid, "smaps_rollup", "Private_Dirty")
        for worker in multiprocessing.active_children()
    ]
    read_bytes = read_proc_bytes("self", "status", "RssAnon", "RssShmem", "VmPTE") - initial_bytes
    return dataset.num_graphs, seconds, max(open_bytes, read_bytes), max(private_bytes, default=0)


def run_section(context: BenchmarkContext) -> Iterator[Measurement]:
    graphs_per_shard = max(1, round(GRAPHS_PER_SHARD * context.scale))
    directory = context.get_or_create_directory(
        f"shards-{graphs_per_shard}", partial(_write_shards, graphs_per_shard)
    )
    seconds = run_in_subprocess(time_call, partial(start_fork_server, WORKER_MODULES))
    yield Measurement("starting the fork server, once per program", "s", seconds)
    for worker_count in 0, 2:
        graph_count, seconds, parent_bytes, worker_bytes = run_in_subprocess(
            _measure_reading, directory, worker_count
        )
        label = f"{graph_count:,} graphs, {worker_count} workers"
        yield Measurement(f"{label}, first batch", "s", seconds, maximum=2)
        yield Measurement(
            f"{label}, parent's peak", "B/graph", parent_bytes / graph_count, maximum=32
        )
        if worker_count:
            yield Measurement(
                f"{label}, in a worker", "B/graph", worker_bytes / graph_count, maximum=32
            )
