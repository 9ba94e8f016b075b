"""Prefetches graphs before they are read, so that many requests are in flight at once.

This is the only module above `storage` that treats remote files differently from local ones.
"""

import contextlib
import functools
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any, NamedTuple, Protocol

import numpy as np

from graphrecord.errors import UnreadableError
from graphrecord.model.arrays import Array, expand_ranges
from graphrecord.storage.fetching import READ_AHEAD_BYTES, REQUEST_BYTES, get_fetcher
from graphrecord.storage.files import DataFile
from graphrecord.storage.locations import MAX_CONNECTIONS
from graphrecord.system.limits import get_usable_memory
from graphrecord.threads import run_in_background

_MIN_BLOCKS_PER_BATCH = 32
_MAX_PREFETCH_BYTES = 1 << 30  # The rest of a larger batch is fetched on demand.
_WINDOW_BYTES = 1 << 17  # A disk or file server reads this about as fast as one page.
_SLOW_READ_SECONDS = 3e-4  # Per read. This exceeds the cost of dispatching the read to a thread.
_WARM_HIT_COUNT = 64
_CACHE_STATE_TTL_SECONDS = 60  # The page cache changes without notification.
_MAX_CHECK_INTERVAL = 8  # Groups between page cache probes while the cache is warm.


class Extents(NamedTuple):
    """The byte ranges of some graphs. Each array has one element per graph."""

    files: list[DataFile]
    file_indices: Array  # Indices into `files`.
    offsets: Array
    lengths: Array


class PrefetchSource(Protocol):
    """The part of the catalog interface that this module uses."""

    @property
    def files(self) -> list[DataFile]: ...

    def __len__(self) -> int: ...

    def get_extents(self, positions: Array) -> Iterable[Extents]:
        """Return the byte ranges for `positions`. A join returns one Extents per source read."""


def choose_shuffle_block_size(catalog: PrefetchSource, batch_size: int | None) -> int:
    """Return the default number of adjacent graphs per shuffle block, which enlarges requests."""
    if not _is_remote(catalog):
        return 1
    # A batch that starts inside a block spans one more block, never one fewer.
    max_block_size = (batch_size or 0) // _MIN_BLOCKS_PER_BATCH
    return max(1, min(max_block_size, int(REQUEST_BYTES / get_mean_graph_bytes(catalog))))


def prefetch_graphs(catalog: PrefetchSource, positions: Array) -> None:
    """Start fetching the graphs at `positions`, unless they appear to be cached."""
    if len(positions):
        _prefetch_if_cold(catalog, positions)


def iter_prefetched_groups[T](
    catalog: PrefetchSource,
    groups: Iterable[T],
    get_positions: Callable[[T], Any] = lambda group: group,
) -> Iterator[T]:
    """Yield `groups` of graphs unchanged, prefetching each some time before it is yielded."""
    pending: deque[T] = deque()
    depth = next_check = check_interval = 0
    for group_index, group in enumerate(groups):
        if group_index >= next_check and len(positions := get_positions(group)):
            is_cold = _prefetch_if_cold(catalog, positions, reset=not depth)
            depth = (
                _compute_prefetch_depth(catalog, len(positions)) if is_cold or not depth else depth
            )
            check_interval = 0 if is_cold else min(check_interval + 1, _MAX_CHECK_INTERVAL)
            next_check = group_index + check_interval
        pending.append(group)
        # The prefetch depth grows with each group consumed, because the caller may stop early.
        while len(pending) > min(depth, group_index + 1 - len(pending)):
            yield pending.popleft()
    yield from pending


def iter_prefetched_positions(catalog: PrefetchSource, positions: range) -> Iterator[int]:
    """Yield `positions` unchanged, prefetching each some time before it is yielded."""
    return chain.from_iterable(iter_prefetched_ranges(catalog, positions))


def iter_prefetched_ranges(catalog: PrefetchSource, positions: range) -> Iterator[range]:
    """Like `iter_prefetched_positions`, in ranges that grow to a few megabytes."""
    return iter_prefetched_groups(
        catalog,
        _iter_growing_groups(catalog, positions),
        lambda group: np.arange(group.start, group.stop, group.step),
    )


def _iter_growing_groups(catalog: PrefetchSource, positions: range) -> Iterator[range]:
    group_size = 1
    max_group_size = max(1, int(READ_AHEAD_BYTES / 16 / get_mean_graph_bytes(catalog)))
    while group := positions[:group_size]:
        yield group
        positions, group_size = positions[group_size:], min(4 * group_size, max_group_size)


def _is_remote(catalog: PrefetchSource) -> bool:
    return any(file.is_remote for file in catalog.files)


def get_mean_graph_bytes(catalog: PrefetchSource) -> float:
    return max(1, sum(file.size for file in catalog.files) / max(len(catalog), 1))


def _compute_prefetch_depth(catalog: PrefetchSource, group_size: int) -> int:
    max_depth = MAX_CONNECTIONS if _is_remote(catalog) else 2 * MAX_CONNECTIONS // group_size
    return max(
        1, min(round(READ_AHEAD_BYTES / group_size / get_mean_graph_bytes(catalog)), max_depth)
    )


def _prefetch_if_cold(catalog: PrefetchSource, positions: Array, reset: bool = False) -> bool:
    """Return whether anything needed fetching. `reset` discards earlier page cache probes."""
    with contextlib.suppress(UnreadableError):  # The actual read will report the error.
        samples = [
            sample for sample in catalog.get_extents(positions[-1:]) if len(sample.file_indices)
        ]
        cold = [_get_page_cache_state(sample.files, reset).is_cold(sample) for sample in samples]
        for extents in catalog.get_extents(positions) if any(cold) else ():
            if len(extents.file_indices):
                _request_extents(_get_page_cache_state(extents.files).plan_requests(extents))
        return any(cold)
    return False


class _PageCacheState:
    """The probed page cache state of some files, and the ranges already requested."""

    def __init__(self, files: list[DataFile]) -> None:
        self.identity, self.created_at = (id(files), len(files)), time.monotonic()
        self._hit_count = _WARM_HIT_COUNT
        self._is_probed = False
        self._windows: _WindowTracker | None = None
        for file in files:
            file.uses_fetcher = file.is_remote

    def is_cold(self, sample: Extents) -> bool:
        """Probe one graph. Warm takes many consecutive hits: even 10% misses are very slow."""
        if self._windows and not self._windows.unrequested_count:
            return False
        file = sample.files[sample.file_indices.item(0)]
        middle = sample.offsets.item(0) + sample.lengths.item(0) // 2
        self._hit_count = (
            0 if file.uses_fetcher or not file.is_in_page_cache(middle) else self._hit_count + 1
        )
        return self._hit_count < _WARM_HIT_COUNT

    def plan_requests(self, extents: Extents) -> Extents:
        files = extents.files
        if not self._is_probed and not any(file.is_remote for file in files):
            if _ignores_read_ahead(files[extents.file_indices.item(0)]):
                for file in files:
                    file.uses_fetcher = True
            elif sum(file.size for file in files) < get_usable_memory() / 2:
                self._windows = _WindowTracker(files)
        self._is_probed = True
        if self._windows and extents.lengths.mean() < _WINDOW_BYTES / 2:
            return self._windows.claim_windows(extents)
        return extents


class _WindowTracker:
    """Expands requests for small graphs to aligned windows. Used if the files fit in memory."""

    def __init__(self, files: list[DataFile]) -> None:
        self._first_windows = np.cumsum([0, *(-(-file.size // _WINDOW_BYTES) for file in files)])
        self.unrequested_count = int(self._first_windows[-1])
        self._is_requested = np.zeros(self.unrequested_count, bool)

    def claim_windows(self, extents: Extents) -> Extents:
        """Return the windows that contain `extents` and have not been requested before."""
        starts = (
            extents.offsets.astype(np.int64)
            + self._first_windows[extents.file_indices] * _WINDOW_BYTES
        )
        first = starts // _WINDOW_BYTES
        counts = (starts + extents.lengths.astype(np.int64) - 1) // _WINDOW_BYTES + 1 - first
        windows = expand_ranges(first, counts)
        # An index may list offsets beyond the end of a truncated file.
        windows = windows[windows < len(self._is_requested)]
        windows = np.unique(windows[~self._is_requested[windows]])
        self._is_requested[windows] = True
        self.unrequested_count -= len(windows)
        file_indices = self._first_windows.searchsorted(windows, "right") - 1
        offsets = (windows - self._first_windows[file_indices]) * _WINDOW_BYTES
        return Extents(extents.files, file_indices, offsets, np.full(len(windows), _WINDOW_BYTES))


_page_cache_states: weakref.WeakKeyDictionary[DataFile, _PageCacheState] = (
    weakref.WeakKeyDictionary()
)


def _get_page_cache_state(files: list[DataFile], reset: bool = False) -> _PageCacheState:
    state = None if reset else _page_cache_states.get(files[0])
    if (
        not state
        or state.identity != (id(files), len(files))
        or time.monotonic() > state.created_at + _CACHE_STATE_TTL_SECONDS
    ):
        state = _page_cache_states[files[0]] = _PageCacheState(files)
    return state


def _ignores_read_ahead(file: DataFile) -> bool:
    """Return whether reads stay slow after a read-ahead hint, as with direct I/O."""

    def time_read(offset: int, count: int) -> float:
        start = time.perf_counter()
        file.fetch(offset, offset + count)
        return time.perf_counter() - start

    def is_slow(offset: int) -> bool:
        # If other threads hold the GIL, even a zero-byte read is slow.
        return time_read(offset, 0) < _SLOW_READ_SECONDS < time_read(offset, 1)

    first, *others = (file.size * sixth // 6 for sixth in range(1, 6))
    for offset in others:
        file.read_ahead(offset, 1)
    # Reading the first offset gives the hints time to take effect.
    return all(map(is_slow, [first, *others]))


def _request_extents(extents: Extents) -> None:
    fetch_ranges: list[Any] = []
    advise_ranges: list[Any] = []
    remaining_bytes = _MAX_PREFETCH_BYTES
    for file, start, end in _merge_extents(extents):
        if start < (end := min(end, file.size, start + remaining_bytes)):
            (fetch_ranges if file.uses_fetcher else advise_ranges).append((file, start, end))
            remaining_bytes -= end - start
    if fetch_ranges:
        get_fetcher().prefetch(fetch_ranges)
    # For large ranges, issuing the hints takes longer than dispatching them to a thread.
    if advise_ranges and extents.lengths.mean() > _WINDOW_BYTES:
        run_in_background(functools.partial(_advise_ranges, advise_ranges))
    else:
        _advise_ranges(advise_ranges)


def _advise_ranges(ranges: list[tuple[DataFile, int, int]]) -> None:
    for file, start, end in ranges:
        file.read_ahead(start, end - start)


def _merge_extents(extents: Extents) -> Iterable[tuple[DataFile, int, int]]:
    """Return byte ranges in stored order, with adjacent and duplicate ranges merged."""
    if not len(order := np.lexsort((extents.offsets, extents.file_indices))):
        return ()
    file_indices, starts = extents.file_indices[order], extents.offsets[order].astype(np.int64)
    ends = starts + extents.lengths[order].astype(np.int64)
    has_gap = (file_indices[1:] != file_indices[:-1]) | (starts[1:] > ends[:-1])
    is_range_start, is_range_end = np.append(True, has_gap), np.append(has_gap, True)
    files = map(extents.files.__getitem__, file_indices[is_range_start].tolist())
    return zip(files, starts[is_range_start].tolist(), ends[is_range_end].tolist(), strict=True)
