"""Pooled memory for batches. Faulting in new pages costs more than reading and checking data."""

import functools
import math
import threading
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from graphrecord.model.arrays import Array
from graphrecord.system.processes import register_at_fork

MIN_POOLED_BYTES = 1 << 15
_MAX_PRIVATE_BYTES = 1 << 28  # A larger buffer is not worth keeping idle.
# A segment is evicted after being idle for this many leases per pooled segment.
_MAX_IDLE_LEASES = 8


class Segment:
    """Memory that is leased to one array at a time, and is free once no view of it remains."""

    def __init__(self, memory: Array) -> None:
        self.memory = memory.data
        self.lease: Callable[[], Array | None] = lambda: None
        self.last_leased = 0

    def create_lease(self, nbytes: int) -> Array:
        # NumPy makes this array the base of all its views, since its own base is not an array.
        lease = np.frombuffer(self.memory, np.uint8, nbytes)
        self.lease = weakref.ref(lease)
        return lease

    def is_free(self) -> bool:
        return self.lease() is None

    def is_retired(self) -> bool:
        return False

    def is_evictable(self) -> bool:
        return True


class Pool:
    """A pool of segments. One that stays leased for long is evicted, and its array then owns it."""

    def __init__(
        self, create_segment: Callable[[int], Segment | None], max_segments: int = 256
    ) -> None:
        self._create_segment, self._max_segments = create_segment, max_segments
        self.segments: list[Segment] = []
        self._lease_count = 0
        self.lock = threading.Lock()

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        nbytes = math.prod(shape) * dtype.itemsize
        lease = self.lease(nbytes) if nbytes >= MIN_POOLED_BYTES else None
        return np.empty(shape, dtype) if lease is None else lease.view(dtype).reshape(shape)

    def lease(self, nbytes: int) -> Array | None:
        with self.lock:
            self._lease_count += 1
            # Try the most recently used first: its pages are the most likely to be in CPU cache.
            for segment in reversed(self.segments):
                if nbytes <= len(segment.memory) <= 3 * nbytes and segment.is_free():
                    self.segments.remove(segment)
                    break
            else:
                self.segments = [s for s in self.segments if not s.is_retired()]
                if len(self.segments) >= self._max_segments:
                    self.segments = [s for s in self.segments if not s.is_evictable()]
                # Untouched pages use no memory, so over-allocate to fit a larger batch later.
                new_segment = (
                    self._create_segment(nbytes * 3 // 2)
                    if len(self.segments) < self._max_segments
                    else None
                )
                if new_segment is None:
                    return None
                segment = new_segment
            segment.last_leased = self._lease_count
            self.segments.append(segment)
            oldest = self.segments[0]
            idle_leases = self._lease_count - oldest.last_leased
            if idle_leases > _MAX_IDLE_LEASES * len(self.segments) and oldest.is_evictable():
                del self.segments[0]
            return segment.create_lease(nbytes)


def _create_private_segment(nbytes: int) -> Segment | None:
    return Segment(np.empty(nbytes, np.uint8)) if nbytes <= _MAX_PRIVATE_BYTES else None


@functools.cache
def get_private_pool() -> Pool:
    return Pool(_create_private_segment)


register_at_fork(after_in_child=get_private_pool.cache_clear)
