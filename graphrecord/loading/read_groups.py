"""Divides the planned batches into the groups that are read together.

Planning a read and running it both have a cost that hardly depends on its size. So a window of
many batches is planned at once, and then read in groups of a few megabytes.
"""

import functools
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from graphrecord.dataset_io.read.catalog import Catalog, ReadColumns
from graphrecord.loading.batching.layouts import estimate_padded_bytes
from graphrecord.model.arrays import Array
from graphrecord.model.columns import Allocate, Columns
from graphrecord.threads import Job

_MAX_WINDOW_GRAPHS, _MAX_WINDOW_BATCHES = 16_384, 64


class BatchIndices(NamedTuple):
    """The stored position and the epoch index of each graph in a batch."""

    positions: Array
    epoch_indices: Sequence[int]


class ReadGroup(NamedTuple):
    """Consecutive batches that one thread reads, transforms and collates at once."""

    batches: list[BatchIndices]
    batch_bytes: list[float]
    positions: Array
    get_window_reader: Callable[[], ReadColumns]
    batch_offsets: list[int]  # Where each batch starts in the window, and where the last ends.
    # Whether it is an iteration's first or last group, beside which the other threads are idle.
    is_outermost: bool = False

    @property
    def nbytes(self) -> float:
        return sum(self.batch_bytes)

    def read(self, allocate: Allocate, thread_count: int, padded: bool) -> Columns:
        graphs = slice(self.batch_offsets[0], self.batch_offsets[-1])
        return self.get_window_reader()(graphs, allocate, thread_count, padded)

    def select(self, start: int, stop: int) -> "ReadGroup":
        """Return the group of the batches from `start` to `stop`."""
        first, last = self.batch_offsets[start], self.batch_offsets[stop]
        return ReadGroup(
            self.batches[start:stop],
            self.batch_bytes[start:stop],
            self.positions[first - self.batch_offsets[0] : last - self.batch_offsets[0]],
            self.get_window_reader,
            self.batch_offsets[start : stop + 1],
        )


def iter_read_groups(
    catalog: Catalog,
    batches: Iterator[BatchIndices],
    get_target_bytes: Callable[[], float],
    padded: bool,
) -> Iterator[ReadGroup]:
    """Yield groups of about `get_target_bytes()`. The first are smaller, for lower latency."""
    max_batch_count, is_first = 1, True
    while window := _take_window(catalog, batches, padded):
        offsets, start = [0, *accumulate(window.batch_bytes)], 0
        while start < len(window.batches):
            # Divide the rest evenly, so that the window does not end with a small group.
            remaining_bytes = offsets[-1] - offsets[start]
            group_count = max(round(remaining_bytes / max(get_target_bytes(), 1)), 1)
            end_offset = offsets[start] + remaining_bytes / group_count
            stop = bisect_left(offsets, end_offset - window.batch_bytes[start] / 2, start + 1)
            stop = min(stop, start + max_batch_count, len(window.batches))
            group = window.select(start, stop)
            is_last = stop == len(window.batches) and not _is_full(window.batch_offsets)
            yield group._replace(is_outermost=True) if is_first or is_last else group
            is_first = False
            start, max_batch_count = stop, min(4 * (stop - start), _MAX_WINDOW_BATCHES)


def _is_full(batch_offsets: list[int]) -> bool:
    return len(batch_offsets) > _MAX_WINDOW_BATCHES or batch_offsets[-1] >= _MAX_WINDOW_GRAPHS


def _take_window(
    catalog: Catalog, batches: Iterator[BatchIndices], padded: bool
) -> ReadGroup | None:
    window, offsets = [], [0]
    for batch in batches:
        window.append(batch)
        offsets.append(offsets[-1] + len(batch.positions))
        if _is_full(offsets):
            break
    if not window:
        return None
    positions = np.concatenate([batch.positions for batch in window])
    sizes = np.add.reduceat(catalog.estimate_graph_bytes(positions), offsets[:-1], dtype=float)
    if padded and catalog.has_sizes:
        max_sizes = {
            name: np.maximum.reduceat(set_sizes[positions], offsets[:-1]).astype(float)
            for name, set_sizes in catalog.sizes.items()
        }
        sizes = estimate_padded_bytes(catalog.schema, np.diff(offsets), max_sizes)
    # The first thread that reads from the window plans it.
    planning = Job(functools.partial(catalog.prepare_read, positions))
    return ReadGroup(window, sizes.tolist(), positions, planning.result, offsets)
