"""Every CUDA call that graphrecord makes."""

import contextlib
import ctypes
import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from graphrecord.model.arrays import Array

_RELAXED_CAPTURE_MODE = 2  # CU_STREAM_CAPTURE_MODE_RELAXED


def resolve_device(device: torch.device) -> torch.device:
    """Give "cuda" the index of the current device, which a trainer may have set only just now."""
    return device if device.index is not None else torch.device("cuda", torch.cuda.current_device())


def get_device_count() -> int:
    return torch.cuda.device_count()


def is_available() -> bool:
    """Unlike `get_device_count`, this checks the driver, after which a fork cannot use CUDA."""
    return torch.cuda.is_available()


def allocate_pinned(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Return an array in page-locked memory. torch reuses the memory once no view of it is left."""
    nbytes = math.prod(shape) * dtype.itemsize
    with _ignore_graph_capture():
        memory = torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)
    return memory.numpy().view(dtype).reshape(shape)


@contextlib.contextmanager
def _ignore_graph_capture() -> Iterator[None]:
    """By default, an allocation in any thread aborts a CUDA graph that the loop is capturing."""
    exchange_mode, mode = _load_capture_mode_function(), ctypes.c_int(_RELAXED_CAPTURE_MODE)
    status = exchange_mode(ctypes.byref(mode)) if exchange_mode else None
    try:
        yield
    finally:
        if status == 0:
            exchange_mode(ctypes.byref(mode))


@functools.cache
def _load_capture_mode_function() -> Any:
    """torch does not expose this driver function. PyDLL keeps the GIL, as the call is short."""
    return torch.version.cuda and ctypes.PyDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode


class CopyStream:
    """A side stream of one device. Tests replace it with a stream that runs on the CPU."""

    allocate = staticmethod(allocate_pinned)

    def __init__(self, device: torch.device) -> None:
        self.device = device
        # High priority lets short kernels here start beside a long training kernel.
        self._stream = torch.cuda.Stream(device, priority=-1)  # type: ignore[no-untyped-call]

    @contextlib.contextmanager
    def activate(self) -> Iterator[None]:
        """Within this context, torch queues its work on this stream."""
        # Restoring the stream of another current device would create a CUDA context there.
        with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
            yield

    def copy(self, source: torch.Tensor) -> torch.Tensor:
        """Queue a copy to the device. `source` must not change until a later event completes."""
        return source.to(self.device, non_blocking=True)

    def get_current_stream(self) -> Any:
        return torch.cuda.current_stream(self.device)

    def record_event(self) -> Any:
        """Return an event that completes after the work queued so far on the current stream."""
        return self.get_current_stream().record_event()

    def hand_over(self, event: Any, tensors: list[torch.Tensor]) -> None:
        """Make the current stream wait for `event`, and keep `tensors` until it has used them."""
        consumer_stream = self.get_current_stream()
        consumer_stream.wait_event(event)
        for tensor in tensors:
            tensor.record_stream(consumer_stream)
