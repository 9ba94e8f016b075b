"""Concurrent requests, on the shared thread pool."""

import threading

import pytest

from graphrecord import threads
from graphrecord.storage.files import map_io_bound


def test_error_is_raised_only_after_running_calls_finish(monkeypatch):
    has_started, is_cancelled, finished = threading.Event(), threading.Event(), []
    cancel = threads.Job.cancel
    monkeypatch.setattr(threads.Job, "cancel", lambda job: (cancel(job), is_cancelled.set()))

    def write(index):
        if index == 0:
            has_started.wait()
            raise OSError("the first write failed")
        has_started.set()
        is_cancelled.wait()
        finished.append(index)

    with pytest.raises(OSError, match="first write"):
        list(map_io_bound(write, range(2), 2))
    assert finished == [1]


def test_nested_calls_complete_when_outer_calls_occupy_every_thread():
    def sum_range(stop):
        return sum(map_io_bound(int, range(stop), 2))

    assert list(map_io_bound(sum_range, range(20), 2)) == [n * (n - 1) // 2 for n in range(20)]
