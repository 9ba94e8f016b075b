"""Only the system calls and checksums of the read path, with all copy lists precomputed.

These loops read no index, validate nothing and build no batch, so their rates are upper bounds for
the real reader. Each is compared with the peer that the corresponding goal refers to.
"""

import operator
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np

from graphrecord import Reader
from graphrecord.system.copying import gather, get_address, map_file, scatter
from graphrecord.tfrecord.framing import BLOCK_BYTES, crc32c

from ..cases import CASES
from ..contenders import EXAMPLES_FILE, SMALL_GRAPH_BYTES
from ..measurements import Measurement
from ..processes import TimedJob, time_jobs
from ..runner import BenchmarkContext, iter_batch_sizes
from ..workloads import Workload
from . import external, reader

ReadFunction = Callable[[Any], None]  # Reads the graphs at the given file offsets.

_ROUND_BYTES = 1 << 26  # Bytes that each thread reads between two timer checks.
_TARGET_BYTES = 1 << 24  # Size of the output ring buffer, which simulates recycled batch buffers.
# Byte ranges in a molecule's frame: six fields and the framing bytes between them.
_RANGES_PER_FRAME = 12


def _make_large_reader(
    descriptor: int, length: int, buffer_bytes: int = _TARGET_BYTES
) -> ReadFunction:
    target = np.empty(buffer_bytes + length, np.uint8).data
    target_offsets = cycle(range(0, buffer_bytes, length))

    def read_graphs(offsets: Any) -> None:
        for offset, target_offset in zip(offsets.tolist(), target_offsets, strict=False):
            for block_offset in range(0, length, BLOCK_BYTES):
                block_end = min(block_offset + BLOCK_BYTES, length)
                block = target[target_offset + block_offset : target_offset + block_end]
                os.preadv(descriptor, [block], offset + block_offset)
                crc32c(block)

    return read_graphs


def _make_small_reader(descriptor: int, length: int, batch: int) -> ReadFunction:
    mapping = map_file(descriptor, os.fstat(descriptor).st_size)
    range_bytes = length // _RANGES_PER_FRAME
    batch_bytes = batch * _RANGES_PER_FRAME * range_bytes
    staging_buffer = _allocate_staging_buffer(batch_bytes)
    target = np.empty(_TARGET_BYTES + batch_bytes, np.uint8)
    target_offsets = (
        np.arange(batch)[:, None] + batch * np.arange(_RANGES_PER_FRAME)
    ).ravel() * range_bytes
    copy_lists = cycle(
        _make_byte_ranges(target, batch_offset + target_offsets, range_bytes)
        for batch_offset in range(0, _TARGET_BYTES, batch_bytes)
    )

    def read_graphs(offsets: Any, _: object = target) -> None:
        assert mapping
        frames = np.stack(
            [mapping.address + offsets, np.full(len(offsets), _RANGES_PER_FRAME * range_bytes)], 1
        )
        for batch_frames in frames.reshape(-1, batch, 2):
            gather(batch_frames, staging_buffer)
            scatter(staging_buffer, next(copy_lists))
            crc32c(staging_buffer)

    return read_graphs


def _make_padded_reader(descriptor: int, length: int, nodes: int, growth: float) -> ReadFunction:
    """Simulate padded batches: two pair fields, with the mean size and mean padding per graph."""
    row_bytes, stride = length // (2 * nodes), int(length * growth) // (2 * nodes)
    staging_buffer = _allocate_staging_buffer(2 * nodes * row_bytes)
    slot_count = _TARGET_BYTES // (2 * nodes * stride) + 1
    slots = np.empty((slot_count, 2 * nodes * stride), np.uint8)
    copy_lists = cycle(
        (slot, _make_byte_ranges(slot, np.arange(2 * nodes) * stride, row_bytes)) for slot in slots
    )

    def read_graphs(offsets: Any) -> None:
        for offset, (slot, row_ranges) in zip(offsets.tolist(), copy_lists, strict=False):
            slot.fill(0)
            os.preadv(descriptor, [staging_buffer], offset)
            scatter(staging_buffer, row_ranges)
            crc32c(staging_buffer)

    return read_graphs


def _make_example_reader(descriptor: int, length: int) -> ReadFunction:
    """Simulate parsing Examples, where each bytes feature needs a second copy into `bytes`."""

    def read_graphs(offsets: Any) -> None:
        for offset in offsets.tolist():
            crc32c(payload := memoryview(os.pread(descriptor, length, offset)))
            payload[1:].tobytes()

    return read_graphs


def _allocate_staging_buffer(byte_count: int) -> memoryview:
    # NumPy requests huge pages for allocations of at least 4 MiB.
    return np.empty(max(byte_count, 4 << 20), np.uint8).data[:byte_count]


def _make_byte_ranges(target: Any, target_offsets: Any, length: int) -> Any:
    return np.stack([get_address(target) + target_offsets, np.full(len(target_offsets), length)], 1)


def _read_forever(
    make_reader: Callable[..., ReadFunction], path: Path, workload: Workload, thread_count: int
) -> Iterator[int]:
    descriptor, length = os.open(path, os.O_RDONLY), path.stat().st_size // workload.graph_count
    graphs_per_thread = -(-_ROUND_BYTES // length // workload.batch_size) * workload.batch_size
    read_functions = [make_reader(descriptor, length) for _ in range(thread_count)]
    rng = np.random.default_rng(0)
    with ThreadPoolExecutor(thread_count) as pool:
        while True:
            offsets = (
                rng.integers(workload.graph_count, size=(thread_count, graphs_per_thread)) * length
            )
            list(pool.map(operator.call, read_functions, offsets))
            yield thread_count * graphs_per_thread


def _make_loader_job(context: BenchmarkContext, workload: Workload, label: str) -> TimedJob:
    case = next(case for case in CASES if case.name == f"{label}/0")
    directory = context.prepare_dataset(workload, case.contender)
    return TimedJob(
        partial(iter_batch_sizes, case, workload, directory), warm_up_amount=workload.graph_count
    )


def _iter_comparisons(
    context: BenchmarkContext,
) -> Iterator[tuple[str, Workload, Any, Path, int, str, TimedJob]]:
    for workload in context.workloads:
        path = context.prepare_native_file(workload)
        length = path.stat().st_size // workload.graph_count
        is_small = length < SMALL_GRAPH_BYTES
        make_reader = (
            partial(_make_small_reader, batch=workload.batch_size)
            if is_small
            else _make_large_reader
        )
        arrow_job = _make_loader_job(context, workload, "arrow")
        for thread_count in 1, 2:
            yield (
                f"batches, {thread_count} thread(s)",
                workload,
                make_reader,
                path,
                thread_count,
                "arrow",
                arrow_job,
            )
        if not is_small and length < 2 * BLOCK_BYTES:  # Longer records are read by several threads.
            lmdb_job = reader.make_lmdb_job(context, workload, in_order=False)
            read_single = partial(_make_large_reader, buffer_bytes=1)
            yield "single graphs", workload, read_single, path, 1, "lmdb", lmdb_job
        if not is_small:
            path = context.prepare_dataset(workload, "tfrecord_package") / EXAMPLES_FILE
            tfrecord_job = TimedJob(partial(external.read_records_forever, path, "tfrecord"))
            yield "Examples", workload, _make_example_reader, path, 1, "tfrecord", tfrecord_job
    for workload in (shape for shape in context.shapes if shape.padded):
        path, batch_size = context.prepare_native_file(workload), workload.batch_size
        nodes = Reader(path).sizes["node"]
        max_nodes = np.maximum.reduceat(nodes, range(0, len(nodes), batch_size))
        growth = (max_nodes**2).mean() / (nodes**2).mean()
        make_reader = partial(_make_padded_reader, nodes=int(nodes.mean()), growth=max(growth, 1))
        yield (
            "batches, 2 thread(s)",
            workload,
            make_reader,
            path,
            2,
            "lmdb",
            _make_loader_job(context, workload, "lmdb"),
        )


def run_section(context: BenchmarkContext) -> Iterator[Measurement]:
    for label, workload, make_reader, path, thread_count, peer, peer_job in _iter_comparisons(
        context
    ):
        baseline_job = TimedJob(partial(_read_forever, make_reader, path, workload, thread_count))
        rate, peer_rate = (
            timing.rate
            for timing in time_jobs({"bare": baseline_job, peer: peer_job}, context.timer).values()
        )
        yield Measurement(f"{workload.name}, bare loop, {label}", "graphs/s", rate, peer, peer_rate)
