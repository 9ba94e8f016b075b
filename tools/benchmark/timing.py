"""The batch consumer and the timer, shared by all contenders."""

import mmap
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from .workloads import TARGET


class DeliveryError(Exception):
    """A loader dropped or duplicated graphs, so its measured rate is invalid."""


@dataclass(frozen=True)
class Timer:
    passes: int
    seconds: float

    def measure_rate(self, amounts: Iterator[int]) -> float:
        """Consume the infinite iterator `amounts` for `seconds`; return the amount per second."""
        total, start = 0, time.perf_counter()
        while True:
            total += next(amounts)
            elapsed = time.perf_counter() - start
            if elapsed >= self.seconds:
                return total / elapsed

    def measure_rates(self, amounts: Iterator[int]) -> list[float]:
        return [self.measure_rate(amounts) for _ in range(self.passes)]


def touch_pages(batch: Any) -> None:
    """Read one byte of every page, so that the timing includes page faults of lazy mappings."""
    for value in batch.values():
        if not isinstance(value, list):
            # `asarray` is a view for torch and TensorFlow alike; TensorFlow's `numpy()` copies.
            np.asarray(value).ravel("K").view(np.uint8)[:: mmap.PAGESIZE].sum()


def consume_epoch(batches: Iterable[Any], graph_count: int) -> Iterator[int]:
    """Touch each batch and yield its size, then check that each graph was yielded exactly once."""
    delivered = []
    for batch in batches:
        touch_pages(batch)
        # A copy, because a view would keep the whole batch alive.
        delivered.append(np.asarray(batch[TARGET]).ravel().astype(np.int64))
        yield len(delivered[-1])
    graph_indices = np.concatenate(delivered) if delivered else np.empty(0, np.int64)
    if (
        len(graph_indices) != graph_count
        or not np.bincount(graph_indices, minlength=graph_count)[:graph_count].all()
    ):
        raise DeliveryError(
            f"an epoch gave {len(graph_indices):,} graphs, "
            f"{len(np.unique(graph_indices)):,} of them distinct, "
            f"but the dataset has {graph_count:,}"
        )


def consume_forever(loader: Iterable[Any], graph_count: int) -> Iterator[int]:
    while True:
        yield from consume_epoch(loader, graph_count)


def call_forever(function: Callable[[], int]) -> Iterator[int]:
    while True:
        yield function()


def time_call(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start
