"""The thread pool and the ordered prefetch.

Reads, copies and checksums release the GIL, but every reacquisition can cost a sleep. So threads
scale only if each job is large and runs little Python.
"""

import atexit
import contextlib
import functools
import math
import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from queue import SimpleQueue
from typing import Any

from graphrecord.system.limits import get_usable_core_count
from graphrecord.system.processes import register_at_fork

_MAX_THREADS_PER_CALL = 4  # More threads do not speed up a single read or copy.

_get_core_count = functools.cache(get_usable_core_count)


class Job[R]:
    """A call that runs once: in a pool thread, or in the first thread that needs its result.

    Unlike a `concurrent.futures.Future`, it therefore completes in a forked child and where no
    thread can start, and a KeyboardInterrupt cannot leave its lock held.
    """

    _result: R

    def __init__(self, call: Callable[[], R]) -> None:
        self._call: Callable[[], R] | None = call
        self._error: BaseException | None = None
        self._lock = threading.Lock()

    def run(self) -> None:
        """Make the call unless it is done or cancelled. If it is running, wait for it."""
        with self._lock:
            try:
                if call := self._call:
                    self._result = call()
            except BaseException as error:
                self._error = error
            self._call = None
        _prefetching_jobs.discard(self)

    def done(self) -> bool:
        return self._call is None

    def cancel(self) -> None:
        """Drop the call and its arguments. A call that is running continues."""
        self._call = None

    def exception(self) -> BaseException | None:
        self.run()
        return self._error

    def result(self) -> R:
        self.run()
        if self._error:
            raise self._error
        return self._result

    def take_result(self) -> R:
        """Return the result, and release it: the pool's queue may still refer to this job."""
        try:
            return self.result()
        finally:
            vars(self).pop("_result", None)
            self._error = None


class ThreadPool:
    """Up to `thread_count` daemon threads, which start as jobs are submitted."""

    def __init__(self, purpose: str, thread_count: int) -> None:
        self._name, self.thread_count = f"graphrecord-{purpose}", thread_count
        self._queue: SimpleQueue[Job[Any]] = SimpleQueue()
        self._started_count, self._pid = 0, os.getpid()

    def submit[R](self, function: Callable[..., R], /, *arguments: Any) -> Job[R]:
        job = Job(functools.partial(function, *arguments))
        if self._pid != os.getpid():  # Threads do not survive a fork.
            self._queue, self._started_count, self._pid = SimpleQueue(), 0, os.getpid()
        # No thread can start during shutdown or at the process limit. `Job.result` then runs it.
        with contextlib.suppress(RuntimeError):
            if self._started_count < self.thread_count:
                threading.Thread(target=self._run_jobs, name=self._name, daemon=True).start()
                self._started_count += 1
        if self._started_count:
            self._queue.put(job)
        return job

    def _run_jobs(self) -> None:
        while True:
            self._queue.get().run()


@functools.cache
def get_executor(purpose: str, thread_count: int) -> ThreadPool:
    """Return the pool for `purpose`. Separate pools keep slow jobs from delaying other kinds."""
    return ThreadPool(purpose, thread_count)


def get_thread_count(process_count: int = 1) -> int:
    """Return how many threads to split one call among, in each of `process_count` processes."""
    return max(1, min(_MAX_THREADS_PER_CALL, _get_core_count() // process_count))


def run_in_background(function: Callable[[], object]) -> None:
    """Call `function` in another thread, and ignore its result or exception."""
    get_executor("background", _MAX_THREADS_PER_CALL).submit(function)


def run_in_parallel[T](
    thread_count: int, function: Callable[[T], object], items: list[T], keep_alive: object = None
) -> None:
    """Call `function` on each item, in this thread and up to `thread_count - 1` others.

    `keep_alive` is referenced while any of them works, even if this thread is interrupted.
    """
    if thread_count == 1 or len(items) < 2:
        for item in items:
            function(item)
        return
    # This thread takes from the front and the others from the back. From one batch to the next,
    # each then writes to the same part of pooled memory, which is still in its core's cache.
    remaining = deque(items)

    def process_items(pop_item: Callable[[], T], _keep_alive: object) -> None:
        while True:
            try:
                item = pop_item()
            except IndexError:
                return
            function(item)

    pool, jobs = get_executor("parallel", thread_count - 1), []
    try:
        for _ in range(min(thread_count, len(items)) - 1):
            jobs.append(pool.submit(process_items, remaining.pop, keep_alive))
        process_items(remaining.popleft, keep_alive)
    finally:
        remaining.clear()
        for job in jobs:
            job.run()
    for job in jobs:
        job.take_result()


def iter_popped[T](items: list[T]) -> Iterator[T]:
    """Yield and remove each item, so that prefetched results are freed once they are consumed."""
    while items:
        yield items.pop(0)


def _cancel_jobs(jobs: list[Any]) -> None:
    for job in jobs:
        job.cancel()


def cancel_and_wait(jobs: list[Any]) -> None:
    """Cancel `jobs`, and wait for those that are running in a ThreadPool."""
    _cancel_jobs(jobs)
    for job in jobs:
        if isinstance(job, Job):
            job.run()


def map_ordered[T, R](
    function: Callable[[T], R],
    items: Iterable[T],
    executor: Any,
    depth: int,
    *,
    ramp_up: bool = False,
    get_bytes: Callable[[T], float] = lambda item: 0,
    max_bytes: float = math.inf,
    on_close: Callable[[list[Any]], None] = _cancel_jobs,
) -> Generator[R, None, None]:
    """Like `map`, with up to `depth` later results in progress on `executor`.

    `executor` is a ThreadPool, a `concurrent.futures.Executor`, or None for the calling thread.
    The items in progress total at most `max_bytes`; a larger item runs alone. With `ramp_up`, the
    depth grows from 0 as results are consumed, so that a caller who stops early wastes little.
    After an error or `close`, `on_close` gets the remaining jobs, and by default cancels them.
    """
    if executor is None:
        for item in items:
            yield function(item)
        return
    pending: deque[tuple[Any, float]] = deque()
    pending_bytes, current_depth = 0.0, 0 if ramp_up else depth

    def pop_result() -> Any:
        nonlocal pending_bytes, current_depth
        future, nbytes = pending.popleft()
        pending_bytes, current_depth = pending_bytes - nbytes, min(depth, 2 * current_depth + 2)
        return future.take_result() if isinstance(future, Job) else future.result()

    try:
        for item in items:
            item_bytes = min(get_bytes(item), max_bytes)
            while pending and pending_bytes + item_bytes > max_bytes:
                yield pop_result()
            pending.append((submitted := executor.submit(function, item), item_bytes))
            pending_bytes += item_bytes
            if isinstance(submitted, Job):
                _prefetching_jobs.add(submitted)
                if submitted.done():
                    _prefetching_jobs.discard(submitted)
            if len(pending) > current_depth:
                yield pop_result()
        while pending:
            yield pop_result()
    finally:
        on_close([future for future, _ in pending])


_prefetching_jobs: set[Job[Any]] = set()  # Jobs that run while their owner does something else.


def _finish_prefetching_jobs() -> None:
    """Run before a fork: the child would inherit a running job's locks, held forever."""
    for job in list(_prefetching_jobs):
        job.run()


def _reset_after_fork() -> None:
    while _prefetching_jobs:  # Another thread submitted it just before the fork.
        _prefetching_jobs.pop()._lock = threading.Lock()


@atexit.register
def _cancel_prefetching_jobs() -> None:
    """torch can abort if the interpreter exits while a daemon thread is inside it."""
    for job in list(_prefetching_jobs):
        job.cancel()
    _finish_prefetching_jobs()


register_at_fork(before=_finish_prefetching_jobs, after_in_child=_reset_after_fork)
