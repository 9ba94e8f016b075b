"""Iterates over one process's share of an epoch, and advances its cursor."""

from collections.abc import Iterator
from operator import attrgetter
from typing import Any

import numpy as np

from graphrecord.dataset_io.read.read_ahead import iter_prefetched_groups
from graphrecord.loading.batch_builder import BatchBuilder
from graphrecord.loading.epochs.iteration import Cursor
from graphrecord.loading.loaders import LoaderSettings
from graphrecord.loading.plan.epoch import EpochPlan, StepPlan, partition_range
from graphrecord.loading.read_groups import BatchIndices

_MIN_PREFETCH_GRAPHS = 16
_BATCHES_PER_LOOKUP = 64


def iter_planned_batches(
    builder: BatchBuilder, epoch: EpochPlan, steps: StepPlan, rank: int, cursor: Cursor
) -> Iterator[Any]:
    """Yield the dataset's own batches. The cursor counts steps."""

    def iter_indices() -> Iterator[BatchIndices]:
        for step in _get_remaining(range(steps.count), cursor, contiguous=False):
            start, end = steps.get_index_range(step, rank)
            yield BatchIndices(epoch.get_range_positions(start, end), range(start, end))

    for batch, _ in builder.iter_batches(iter_indices()):
        cursor.advance()
        if batch is not None:
            yield batch
    cursor.ended = True


def iter_loader_batches(
    builder: BatchBuilder, epoch: EpochPlan, share: range, loader: LoaderSettings, cursor: Cursor
) -> Iterator[Any]:
    """Yield the batches that the loader would collate. The cursor counts epoch indices."""
    assert loader.batch_size
    remaining = _get_remaining(share, cursor, contiguous=epoch.rules.shuffle_block > 1)
    dropped_count = len(remaining) % loader.batch_size if loader.drop_last else 0
    kept = remaining[: len(remaining) - dropped_count]
    for batch, indices in builder.iter_batches(_iter_chunks(epoch, kept, loader.batch_size)):
        cursor.advance(len(indices.positions))
        yield batch
    cursor.advance(dropped_count)
    cursor.ended = True


def iter_graphs(
    builder: BatchBuilder, epoch: EpochPlan, share: range, loader: LoaderSettings, cursor: Cursor
) -> Iterator[Any]:
    """Yield single graphs. The cursor counts epoch indices."""
    remaining = _get_remaining(share, cursor, contiguous=epoch.rules.shuffle_block > 1)
    chunks = _iter_chunks(epoch, remaining, max(loader.batch_size or 0, _MIN_PREFETCH_GRAPHS))
    for chunk in iter_prefetched_groups(builder.catalog, chunks, attrgetter("positions")):
        for position, epoch_index in zip(
            chunk.positions.tolist(), chunk.epoch_indices, strict=True
        ):
            graph = builder.build_graph(position, epoch_index)
            cursor.advance()
            if graph is not None:
                yield graph
    cursor.ended = True


def _get_remaining(share: range, cursor: Cursor, contiguous: bool) -> range:
    # A DataLoader polls its workers in turn, so interleaved steps arrive in order.
    worker_share = partition_range(share, cursor.worker_id, cursor.worker_count or 1, contiguous)
    return worker_share[cursor.consumed :]


def _iter_chunks(epoch: EpochPlan, indices: range, chunk_size: int) -> Iterator[BatchIndices]:
    for first in range(0, len(indices), chunk_size * _BATCHES_PER_LOOKUP):
        part = indices[first : first + chunk_size * _BATCHES_PER_LOOKUP]
        positions = epoch.get_positions(np.arange(part.start, part.stop, part.step) % epoch.size)
        for start in range(0, len(part), chunk_size):
            chunk = slice(start, start + chunk_size)
            yield BatchIndices(positions[chunk], part[chunk])
