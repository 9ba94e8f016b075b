"""Fetch byte ranges of remote objects in the background, and cache them until they are read."""

import os
import threading
import time
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

from graphrecord.storage.locations import MAX_CONNECTIONS
from graphrecord.threads import Job, get_executor

READ_AHEAD_BYTES = 96 << 20  # Enough bytes in flight to hide request latency.
REQUEST_BYTES = 8 << 20
_MAX_UNREAD_BYTES = 4 * READ_AHEAD_BYTES
_MAX_CONSUMED_BYTES = 16 << 20  # Integrity checks re-read recently consumed bytes.


class Fetchable(Protocol):
    def fetch(self, start: int, end: int) -> bytes: ...


@dataclass(eq=False)
class _Span:
    source: Fetchable
    start: int
    end: int
    unread_bytes: int
    job: Job[tuple[bytes, float]]  # The bytes and their arrival time.

    @property
    def failed(self) -> bool:
        return self.job.done() and self.job.exception() is not None


class _RangeCache:
    """Spans in insertion order, with their total size."""

    def __init__(self) -> None:
        self.spans: dict[_Span, None] = {}
        self.total_bytes = 0

    def add(self, span: _Span) -> None:
        self.spans[span] = None
        self.total_bytes += span.end - span.start

    def remove(self, span: _Span) -> bool:
        if is_present := span in self.spans:
            del self.spans[span]
            self.total_bytes -= span.end - span.start
        return is_present


class Fetcher:
    """A per-process range fetcher. An evicted range is fetched again when it is read."""

    def __init__(self) -> None:
        self._pool = get_executor("fetch", MAX_CONNECTIONS)
        self._lock = threading.Lock()
        # Sorted by offset, and never overlapping.
        self._spans_by_source: dict[Fetchable, list[_Span]] = {}
        self._unread, self._consumed = _RangeCache(), _RangeCache()
        self._capacity = _MAX_UNREAD_BYTES

    def prefetch(self, ranges: list[tuple[Fetchable, int, int]]) -> None:
        """Start fetching ranges that will each be read once."""
        with self._lock:
            # Grow the capacity, so that a large batch does not evict its own ranges.
            self._capacity = max(self._capacity, 3 * sum(end - start for _, start, end in ranges))
            for source, start, end in ranges:
                for span in self._find_overlapping(source, start, end):
                    if span.unread_bytes <= 0:
                        self._evict_span(span)
                self._request_missing(source, start, end)
            self._trim_cache(self._unread, self._capacity)

    def read(self, source: Fetchable, start: int, end: int) -> Iterator[tuple[memoryview, float]]:
        """Yield the bytes in parts, each with its `time.monotonic()` arrival time."""
        with self._lock:
            spans = self._request_missing(source, start, end)
            for span in spans:
                span.unread_bytes -= min(end, span.end) - max(start, span.start)
                if span.unread_bytes <= 0 and self._unread.remove(span):
                    self._consumed.add(span)
            self._trim_cache(self._consumed, _MAX_CONSUMED_BYTES)
        for span in spans:
            try:
                data, arrival_time = span.job.result()
            except BaseException:
                with self._lock:  # Cancel queued requests, which would probably fail too.
                    self._trim_cache(self._unread, 0)
                raise
            yield memoryview(data)[max(start - span.start, 0) : end - span.start], arrival_time

    def _find_overlapping(self, source: Fetchable, start: int, end: int) -> list[_Span]:
        cached_spans = self._spans_by_source.get(source, [])
        first = bisect_right(cached_spans, start, key=lambda span: span.end)
        return cached_spans[
            first : bisect_right(cached_spans, end - 1, first, key=lambda span: span.start)
        ]

    def _request_missing(self, source: Fetchable, start: int, end: int) -> list[_Span]:
        spans = []
        for span in self._find_overlapping(source, start, end):
            if span.failed:
                self._evict_span(span)
            else:
                spans += [*self._request_range(source, start, span.start), span]
                start = span.end
        return [*spans, *self._request_range(source, start, end)]

    def _request_range(self, source: Fetchable, start: int, end: int) -> Iterator[_Span]:
        for remaining_requests in range(-((start - end) // REQUEST_BYTES), 0, -1):
            stop = start + (end - start) // remaining_requests
            job = self._pool.submit(_fetch_with_timestamp, source, start, stop)
            span = _Span(source, start, stop, stop - start, job)
            cached_spans = self._spans_by_source.setdefault(source, [])
            cached_spans.insert(
                bisect_right(cached_spans, start, key=lambda span: span.start), span
            )
            self._unread.add(span)
            yield span
            start = stop

    def _trim_cache(self, cache: _RangeCache, max_bytes: int) -> None:
        while cache.total_bytes > max_bytes:
            self._evict_span(next(iter(cache.spans)))

    def _evict_span(self, span: _Span) -> None:
        self._unread.remove(span)
        self._consumed.remove(span)
        self._spans_by_source[span.source].remove(span)
        if not self._spans_by_source[span.source]:
            del self._spans_by_source[span.source]
        if span.unread_bytes == span.end - span.start:  # Otherwise a reader may be waiting for it.
            span.job.cancel()


def _fetch_with_timestamp(source: Fetchable, start: int, end: int) -> tuple[bytes, float]:
    return source.fetch(start, end), time.monotonic()


_fetchers: dict[int, Fetcher] = {}


def get_fetcher() -> Fetcher:
    """Return this process's Fetcher. A forked child gets a new one, since locks may be held."""
    pid = os.getpid()
    return _fetchers.get(pid) or _fetchers.setdefault(pid, Fetcher())
