"""Copies columns to a device ahead of the training loop, in bounded memory."""

import functools
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch

from graphrecord.adapters.tensors import to_tensor
from graphrecord.loading.batching.backends import DeviceBackend, get_owning_tensor
from graphrecord.loading.device import cuda
from graphrecord.model.arrays import Array
from graphrecord.model.columns import Columns
from graphrecord.model.lazy_columns import ColumnMapper, LazyColumn, create_evaluator
from graphrecord.threads import iter_popped

MAX_PENDING_DELIVERIES = 3  # How far the host may run ahead of the device, in read groups.


class DeviceTransfer:
    """One per device, because a copy can outlive the iteration that started it."""

    def __init__(self, stream: cuda.CopyStream) -> None:
        self.stream, self.device = stream, stream.device
        self._lock = threading.Lock()
        self._pending_copies: deque[tuple[Any, list[Array]]] = deque()
        self._consumer_events: deque[Any] = deque()

    def pin_columns(self, columns: Columns) -> Columns:
        """Copy the arrays of `columns` to pinned memory. Any thread may do this for `start`."""
        mapper = ColumnMapper(self._pin, LazyColumn)
        return columns._replace(values=mapper.map_values(columns.values))

    def _pin(self, array: Array) -> Array:
        if array.flags.c_contiguous and get_owning_tensor(array) is not None:
            return array
        pinned = self.stream.allocate(array.shape, array.dtype)
        pinned[...] = array
        return pinned

    def start(
        self, columns: Columns, collate: Callable[[Columns, DeviceBackend], list[Any]]
    ) -> Iterator[Any]:
        """Queue the copy or computation of `columns`, and the work of `collate` on the results.

        Each batch is ready on the stream that is current when it is taken from the iterator.
        """
        sources: list[Array] = []

        def copy_array(array: Array) -> torch.Tensor:
            sources.append(self._pin(array))
            return self.stream.copy(to_tensor(sources[-1]))

        backend = DeviceBackend(self.device, copy_array)
        with self._lock, self.stream.activate():
            while self._pending_copies and self._pending_copies[0][0].query():
                self._pending_copies.popleft()
            try:
                values = create_evaluator(backend).map_values(columns.values)
                batches = collate(columns._replace(values=values), backend)
            finally:
                # These references keep the pinned memory from being reused during the copies.
                self._pending_copies.append((event := self.stream.record_event(), sources))
        return self._hand_over(batches, backend.outputs, event)

    def _hand_over(self, batches: list[Any], tensors: list[Any], event: Any) -> Iterator[Any]:
        """`tensors` has at least one tensor of each allocation that `batches` refer to."""
        self._limit_host_lead()
        consumer_stream = None
        for batch in iter_popped(batches):
            current_stream = self.stream.get_current_stream()
            if consumer_stream is None or current_stream != consumer_stream:
                consumer_stream = current_stream
                self.stream.hand_over(event, tensors)
            yield batch

    def _limit_host_lead(self) -> None:
        """Wait if the device is several groups behind: their memory cannot be reused until then."""
        with self._lock:
            self._consumer_events.append(self.stream.record_event())
            is_ahead = len(self._consumer_events) > MAX_PENDING_DELIVERIES
            oldest_event = self._consumer_events.popleft() if is_ahead else None
        if oldest_event and not oldest_event.query():
            oldest_event.synchronize()


@functools.cache
def get_transfer(device: torch.device) -> DeviceTransfer:
    return DeviceTransfer(cuda.CopyStream(device))
