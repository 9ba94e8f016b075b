"""Runs tasks, in this process or in worker processes, and yields their results in order."""

import contextlib
import functools
import operator
import os
import signal
import threading
import time
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Executor
from pathlib import Path
from typing import Any

from graphrecord.errors import GraphRecordError
from graphrecord.storage.entries import Entry
from graphrecord.threads import cancel_and_wait, map_ordered

TaskRunner = Callable[[Iterable[Callable[[], Any]]], Iterator[Any]]
# Takes a description and a total; returns a context manager that yields an `advance(amount)`.
ProgressFactory = Callable[[str, int], contextlib.AbstractContextManager[Callable[[int], None]]]

_MAX_PENDING_TASKS = 1 << 14  # Enough to keep a few thousand workers busy behind a slow task.
# One thread per worker, since the workers already use all cores.
_SINGLE_THREAD_ENV = dict.fromkeys(
    ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1"
)


def get_local_path(shared_file: Entry) -> Path:
    """Return a local path of `shared_file`, which the driver wrote for all tasks."""
    return _get_local_copy(shared_file).path


class _LocalCopy:
    def __init__(self, shared_file: Entry) -> None:
        weakref.finalize(self, (stack := contextlib.ExitStack()).close)
        self.path = stack.enter_context(shared_file.as_local_path())


_get_local_copy = functools.lru_cache(maxsize=2)(_LocalCopy)  # One copy per process, not per task.


@contextlib.contextmanager
def open_process_pool(worker_count: int) -> Iterator[Executor | None]:
    """Uses loky, which pickles lambdas and notebook functions and needs no `__main__` guard."""
    if worker_count <= 1:
        yield None
        return
    import loky

    pool = loky.ProcessPoolExecutor(
        worker_count,
        initializer=_initialize_worker,
        initargs=(os.getpid(),),
        env=_SINGLE_THREAD_ENV,
    )
    try:
        yield pool
    except BaseException:
        pool.shutdown(kill_workers=True)
        raise
    pool.shutdown()


def _initialize_worker(driver_pid: int) -> None:
    """Ignore SIGINT, which the driver handles, and exit if the driver process dies."""

    def exit_with_driver() -> None:
        while os.getppid() == driver_pid:
            time.sleep(0.2)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=exit_with_driver, daemon=True).start()


def iter_task_results[T](
    executor: Executor | None, tasks: Iterable[Callable[[], T]], cancel_pending: bool
) -> Generator[T, None, None]:
    """Yield results in task order, so that the first error is independent of the worker count."""
    # A local pool is killed instead, and loky fails to kill one that has cancelled futures.
    on_close = cancel_and_wait if cancel_pending else lambda futures: None
    try:
        yield from map_ordered(
            operator.call, tasks, executor, _MAX_PENDING_TASKS, on_close=on_close
        )
    except BrokenExecutor as error:
        raise GraphRecordError(
            "A worker process died, possibly out of memory. Finished work is kept: "
            "run the conversion again, with fewer --workers."
        ) from error
