"""The few array operations that batching needs, for NumPy and for torch.

NumPy is several times faster on small arrays. torch preserves devices and gradients, and compiles.
"""

import math
from collections.abc import Callable
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch

from graphrecord.adapters.tensors import to_tensor
from graphrecord.model.arrays import (
    Array,
    compute_offsets,
    expand_ranges,
    get_dtype_name,
    get_numpy_dtype,
    is_tensor,
)
from graphrecord.model.columns import Allocate, concatenate_arrays, split_by_graph
from graphrecord.threads import run_in_parallel

# Items per graph from which a per-graph loop is faster than a temporary array.
_MIN_ITEMS_FOR_LOOP = 2048
_MIN_ITEMS_FOR_THREADS = 1 << 16  # Items per graph.


class NumpyBackend:
    """NumPy operations. `allocate` provides the buffers for a batch's fields."""

    can_read_values = True  # Without waiting for a device.

    def __init__(self, allocate: Allocate, thread_count: int) -> None:
        self.allocate, self.thread_count = allocate, thread_count

    def to_tensor(self, value: Any) -> Any:
        return to_tensor(value)

    def split(self, array: Any, lengths: list[int], axis: int) -> list[Any]:
        """Return contiguous tensors with these `lengths` along `axis`, which is 0 or 1."""
        bounds = pairwise([0, *accumulate(lengths)])
        if axis:
            return [self.to_tensor(self.copy(array[:, start:stop])) for start, stop in bounds]
        return [self.to_tensor(array[start:stop]) for start, stop in bounds]

    def copy(self, array: Any, dtype: Any = None) -> Any:
        copied = self.allocate(array.shape, np.dtype(dtype or array.dtype))
        copied[...] = array
        return copied

    def create_int64_array(self, values: Any) -> Any:
        return np.asarray(values, np.int64)

    def sum_counts(self, counts: Any) -> int:
        return int(np.add.reduce(counts))

    def get_max_count(self, counts: Any) -> int:
        return int(np.maximum.reduce(counts))

    def arange(self, count: int) -> Any:
        return np.arange(count)

    def compute_pointers(self, counts: Any, batch_sizes: list[int]) -> tuple[Any, Any]:
        """Return each graph's offset within its batch, and the batches' pointer arrays joined."""
        offsets = compute_offsets(counts)
        if len(batch_sizes) == 1:
            return offsets[:-1], offsets
        bounds = compute_offsets(batch_sizes)
        starts = offsets[:-1] - offsets[bounds[:-1]].repeat(batch_sizes)
        return starts, np.insert(starts, bounds[1:], np.diff(offsets[bounds]))

    def repeat(self, values: Any, counts: Any) -> Any:
        return values.repeat(counts)

    def zeros(self, shape: tuple[int, ...], dtype: str, like: Any = None) -> Any:
        zeros = self.allocate(shape, get_numpy_dtype(dtype))
        zeros.reshape(-1).view(np.uint8).fill(0)
        return zeros

    def pad(self, column: Any, set_sizes: list[Any], shape: tuple[int, ...], dtype: str) -> Any:
        """Return `column` with one zero-padded block per graph. `set_sizes` is per padded axis."""
        set_shapes = list(zip(*set_sizes, strict=True))
        blocks = split_by_graph(column, set_shapes, shape[len(set_sizes) + 1 :])
        if type(column) is not np.ndarray or math.prod(shape[1:]) < _MIN_ITEMS_FOR_THREADS:
            padded = self.zeros(shape, dtype, column)
            for graph_index, block in enumerate(blocks):
                padded[(graph_index, *[slice(0, length) for length in block.shape])] = block
            return padded
        padded = self.allocate(shape, get_numpy_dtype(dtype))

        def copy_block(graph_index: int) -> None:
            padded[graph_index].view(np.uint8).fill(0)  # Just before the copy, for cache locality.
            padded[graph_index][tuple(map(slice, blocks[graph_index].shape))] = blocks[graph_index]

        run_in_parallel(self.thread_count, copy_block, list(range(len(blocks))))
        return padded

    def concatenate(self, parts: list[Any], axis: int) -> Any:
        return concatenate_arrays(parts, axis, self.allocate)

    def put(self, target: Any, indices: Any, values: Any) -> None:
        target[indices] = values

    def as_int64(self, array: Any) -> Any:
        is_ready = array.dtype == np.int64 and array.flags.c_contiguous
        return array if is_ready else self.copy(array, np.int64)

    def offset_indices(self, part: Array, axis: int, counts: Any, starts: Any) -> None:
        """Add each graph's start to its `counts` items along `axis`, in place."""
        items = part if axis else part.T  # Put the set's axis last, for broadcasting.
        if items.shape[-1] < _MIN_ITEMS_FOR_LOOP * len(counts):
            items += starts.repeat(counts)
            return
        bounds = pairwise(compute_offsets(counts).tolist())
        for (first, stop), start in zip(bounds, starts.tolist(), strict=True):
            if start:
                items[..., first:stop] += start


def get_owning_tensor(array: Array) -> torch.Tensor | None:
    """Return the tensor whose memory `array` views, as for an array in pinned memory."""
    owner: Any = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    return owner if isinstance(owner, torch.Tensor) else None


def _make_independent(view: torch.Tensor) -> torch.Tensor:
    """Hide from autograd that batches share memory, or a change to one would invalidate all."""
    return view if view.requires_grad else view.data


def _split_rows(tensor: torch.Tensor, lengths: list[int]) -> list[torch.Tensor]:
    return list(map(_make_independent, tensor.split_with_sizes(lengths)))


class PinnedBackend(NumpyBackend):
    """Returns views of the pinned tensors behind its arrays, so that torch tracks their copies."""

    def to_tensor(self, value: Any) -> Any:
        if not isinstance(value, np.ndarray):
            return value
        if (owner := get_owning_tensor(value)) is None or not value.flags.c_contiguous:
            return self.to_tensor(self.copy(value))
        offset = (value.ctypes.data - owner.data_ptr()) // value.itemsize if value.size else 0
        view: Any = owner.new_empty(0, dtype=getattr(torch, get_dtype_name(value)))
        return view.set_(owner.untyped_storage(), offset, value.shape)

    def split(self, array: Any, lengths: list[int], axis: int) -> list[Any]:
        if axis:
            return super().split(array, lengths, axis)
        return _split_rows(self.to_tensor(array), lengths)


class _TensorBackend(NumpyBackend):
    def __init__(self, device: torch.device) -> None:
        self.device = device

    def zeros(self, shape: tuple[int, ...], dtype: str, like: Any = None) -> Any:
        device = self.device if like is None else like.device
        is_byte = dtype.startswith("float4")  # CUDA cannot fill that dtype.
        zeros = torch.zeros(
            shape, dtype=getattr(torch, "uint8" if is_byte else dtype), device=device
        )
        return zeros.view(getattr(torch, dtype)) if is_byte else zeros

    def put(self, target: Any, indices: Any, values: Any) -> None:
        if get_dtype_name(target).startswith(("uint", "float8", "float4")):  # Not indexable.
            signed = getattr(torch, f"int{8 * target.element_size()}")
            target, values = target.view(signed), values.view(signed)
        target[indices] = values

    def as_int64(self, array: Any) -> Any:
        return array.to(torch.int64).contiguous()

    def offset_indices(self, part: Any, axis: int, counts: Any, starts: Any) -> None:
        offsets = self.repeat(starts, counts).to(part.device)
        part += offsets if axis else offsets.reshape([-1] + [1] * (part.ndim - 1))


class TorchBackend(_TensorBackend):
    """Collates one batch. Sizes stay Python numbers, so a compiler sees no dependent shapes."""

    def create_int64_array(self, values: Any) -> Any:
        return torch.tensor(values, dtype=torch.int64, device=self.device)

    def sum_counts(self, counts: Any) -> int:
        return sum(counts)

    def get_max_count(self, counts: Any) -> int:
        return max(counts)  # type: ignore[no-any-return]

    def arange(self, count: int) -> Any:
        return torch.arange(count, device=self.device)

    def compute_pointers(self, counts: Any, batch_sizes: list[int]) -> tuple[Any, Any]:
        pointers = self.create_int64_array([0, *counts]).cumsum(0)
        return pointers[:-1], pointers

    def repeat(self, values: Any, counts: Any) -> Any:
        return torch.cat([values[index].expand(count) for index, count in enumerate(counts)])

    def concatenate(self, parts: list[Any], axis: int) -> Any:
        tensors = [p if is_tensor(p) else to_tensor(p.copy()).to(self.device) for p in parts]
        return torch.cat(tensors, axis)


def _allocate_tensor(device: torch.device, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
    return torch.empty(shape, dtype=getattr(torch, dtype.name), device=device)


class DeviceBackend(_TensorBackend):
    """Values are on a device and sizes on the host, so that no operation waits for the device."""

    can_read_values = False

    def __init__(self, device: torch.device, copy_array: Callable[[Array], Any]) -> None:
        self.device, self._copy_array = device, copy_array
        # A bound method would be a reference cycle, which delays freeing the device's memory.
        self.allocate, self.thread_count = partial(_allocate_tensor, device), 1
        self.outputs: list[torch.Tensor] = []
        self._padded_rows: tuple[Any, Any] = None, None

    def upload(self, value: Any) -> Any:
        return self._copy_array(value) if isinstance(value, np.ndarray) else value

    def to_tensor(self, value: Any) -> Any:
        if is_tensor(tensor := self.upload(value)):
            self.outputs.append(tensor := _make_independent(tensor))
        return tensor

    def split(self, array: Any, lengths: list[int], axis: int) -> list[Any]:
        if not axis:
            return _split_rows(self.to_tensor(array), lengths)
        # One kernel makes every batch's rows adjacent.
        rows = [row.split_with_sizes(lengths) for row in array.unbind()]
        joined = torch.cat([row for batch_rows in zip(*rows, strict=True) for row in batch_rows])
        parts = self.split(joined, [len(rows) * length for length in lengths], 0)
        return [
            part.view(len(rows), length).data for part, length in zip(parts, lengths, strict=True)
        ]

    def repeat(self, values: Any, counts: Any) -> Any:
        repeats = self.upload(self.create_int64_array(counts))
        return self.upload(values).repeat_interleave(repeats, output_size=self.sum_counts(counts))

    def pad(self, column: Any, set_sizes: list[Any], shape: tuple[int, ...], dtype: str) -> Any:
        if len(set_sizes) > 1:
            return super().pad(column, set_sizes, shape, dtype)
        counts, row_count = set_sizes[0], shape[1]
        if self._padded_rows[0] is not counts:  # Consecutive fields usually share a set.
            rows = expand_ranges(np.arange(len(counts)) * row_count, np.asarray(counts))
            self._padded_rows = counts, self.upload(rows)
        padded = self.zeros(shape, dtype)
        self.put(padded.flatten(0, 1), self._padded_rows[1], column)
        return padded
