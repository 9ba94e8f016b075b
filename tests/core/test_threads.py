import os
import threading
import time
import weakref

import pytest
import torch
from samples import make_molecule, write_graphs

from graphrecord import GraphDataset, threads
from graphrecord.threads import get_executor, map_ordered, run_in_parallel


def test_forked_child_inherits_no_lock_held_by_prefetch_job():
    lock, is_held = threading.Lock(), threading.Event()

    def hold_lock(item):
        if item:
            with lock:
                is_held.set()
                time.sleep(0.2)
        return item

    results = map_ordered(hold_lock, [0, 1], get_executor("test", 2), 2)
    assert next(results) == 0
    is_held.wait()
    if not (child := os.fork()):
        os._exit(lock.locked())
    assert os.waitpid(child, 0)[1] == 0
    assert list(results) == [1]


def test_jobs_run_synchronously_when_threads_cannot_start(monkeypatch):
    def fail_to_start(_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", fail_to_start)
    monkeypatch.setattr(threads, "get_executor", threads.ThreadPool)
    completed = []
    run_in_parallel(3, completed.append, [0, 1, 2])
    assert completed == [0, 1, 2]
    assert list(map_ordered(str, range(3), threads.ThreadPool("test", 2), 2)) == ["0", "1", "2"]


def test_finished_job_arguments_are_released_while_pool_is_busy():
    thread_count, release = 4, threading.Event()
    all_busy = threading.Barrier(thread_count + 1)

    def block_thread(_):
        all_busy.wait()
        release.wait()

    other_thread = threading.Thread(
        target=run_in_parallel, args=(thread_count, block_thread, list(range(thread_count)))
    )
    other_thread.start()
    all_busy.wait()
    try:
        batch_reference = weakref.ref(batch := torch.zeros(1))
        run_in_parallel(thread_count, str, [0, 1], batch)
        del batch
        assert batch_reference() is None
    finally:
        release.set()
        other_thread.join()


def test_parallel_call_waits_for_all_threads():
    started, completed = threading.Event(), []

    def process_item(item):
        if item:
            started.set()
            time.sleep(0.05)
        started.wait()
        completed.append(item)

    run_in_parallel(2, process_item, [0, 1])
    assert completed == [0, 1]


def test_exception_in_pool_thread_is_propagated():
    failed = threading.Event()

    def process_item(item):
        if item:
            failed.set()
            raise KeyError(item)
        failed.wait()

    with pytest.raises(KeyError):
        run_in_parallel(2, process_item, [0, 1])


def test_inference_mode_does_not_affect_later_batches(tmp_path):
    batches = iter(
        GraphDataset(write_graphs(tmp_path / "g", map(make_molecule, range(9))), batch_size=1)
    )
    with torch.inference_mode():
        next(batches), next(batches)
    assert not any(batch["x"].is_inference() for batch in batches)


def test_map_ordered_computes_later_results_while_the_caller_is_busy():
    computed = [threading.Event() for _ in range(10)]
    results = map_ordered(lambda item: computed[item].set(), range(10), get_executor("test", 2), 3)
    next(results)
    assert all(event.wait(30) for event in computed[:4])
    assert not computed[4].is_set()


def test_map_ordered_bounds_the_bytes_in_progress():
    sizes, started = [4, 4, 4, 50, 4], []

    def start(index):
        started.append(index)
        return index

    options = {"get_bytes": sizes.__getitem__, "max_bytes": 10}
    for index in map_ordered(start, range(5), get_executor("test", 2), 9, **options):
        assert max(started) == index or sum(sizes[index : max(started) + 1]) <= 10


def test_map_ordered_raises_an_error_after_the_preceding_results():
    results = map_ordered(lambda item: 6 // item, [3, 2, 0, 1], get_executor("test", 2), 4)
    assert [next(results), next(results)] == [2, 3]
    with pytest.raises(ZeroDivisionError):
        next(results)
