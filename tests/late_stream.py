"""A stand-in for the CUDA stream. It runs on the CPU, and its copies end as late as possible."""

import contextlib
import ctypes
import math
import weakref
from collections import deque

import numpy as np
import torch

from graphrecord.loading import resources
from graphrecord.loading.device import cuda
from graphrecord.loading.device.transfer import DeviceTransfer


class LateEvent:
    """Completes only when the host waits for it, or for a later event."""

    def __init__(self, stream):
        self.stream, self.copy_count = stream, stream.started_count

    def query(self):
        return self.stream.started_count - len(self.stream.pending) >= self.copy_count

    def synchronize(self):
        while not self.query():
            address, expected = self.stream.pending.popleft()
            assert ctypes.string_at(address, len(expected)) == expected, "reused during its copy"


class LateStream:
    device = torch.device("cpu")

    def __init__(self):
        self.pending, self.started_count = deque(), 0
        self.current_stream, self.recorded = 0, {}
        self.free_buffers, self.buffer_count = {}, 0

    def allocate(self, shape, dtype):
        """Reuse a buffer as soon as no view of it is left, as torch's pinned allocator does."""
        nbytes = math.prod(shape) * dtype.itemsize
        free = self.free_buffers.setdefault(capacity := 1 << nbytes.bit_length(), [])
        try:
            buffer = free.pop()
        except IndexError:
            buffer, self.buffer_count = np.empty(capacity, np.uint8), self.buffer_count + 1
        array = torch.from_numpy(buffer).numpy()
        weakref.finalize(array, lambda: (buffer.fill(0xAB), free.append(buffer)))
        return array[:nbytes].view(dtype).reshape(shape)

    def activate(self):
        return contextlib.nullcontext()

    def copy(self, source):
        self.pending.append((source.data_ptr(), ctypes.string_at(source.data_ptr(), source.nbytes)))
        self.started_count += 1
        return source.clone()

    def record_event(self):
        return LateEvent(self)

    def hand_over(self, event, tensors):
        addresses = {tensor.untyped_storage().data_ptr() for tensor in tensors}
        self.recorded.setdefault(self.current_stream, set()).update(addresses)

    def get_current_stream(self):
        return self.current_stream

    def is_recorded(self, tensor):
        return tensor.untyped_storage().data_ptr() in self.recorded.get(self.current_stream, ())


@contextlib.contextmanager
def simulate_gpu(monkeypatch):
    """Make device="cuda" use a LateStream, and check every copy's source on exit."""
    transfer = DeviceTransfer(stream := LateStream())
    monkeypatch.setattr(cuda, "get_device_count", lambda: 1)
    monkeypatch.setattr(cuda, "is_available", lambda: True)
    monkeypatch.setattr(cuda, "resolve_device", lambda device: device)
    monkeypatch.setattr(resources, "get_transfer", lambda device: transfer)
    yield stream
    stream.record_event().synchronize()
