"""Transfer batches from DataLoader workers to their parent through pooled shared memory.

By default, torch copies each storage to a new shared file. For storages that graphrecord allocated,
a worker instead sends small ones inline, and leases large ones until the parent drops every view.
The segments are anonymous files, so a crash leaks nothing and the size of /dev/shm is no limit.
"""

import functools
import multiprocessing
import os
import weakref
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import get_worker_info

from graphrecord.adapters.tensors import is_wrapped_array, wrap_array
from graphrecord.loading.batching.batch import Batch
from graphrecord.model.arrays import NUMPY_TYPES, Array
from graphrecord.model.buffers import MIN_POOLED_BYTES, Pool, Segment, get_private_pool
from graphrecord.system.copying import get_address
from graphrecord.system.libc import create_memory_file
from graphrecord.system.limits import get_max_open_files
from graphrecord.system.processes import (
    can_share_by_path,
    exit_with_parent,
    get_descriptor_path,
    register_at_fork,
)
from graphrecord.torch_internals import get_reducer

# Header byte 0 is the segment's ownership state. Byte 1 is set once either process retires it.
_HEADER_BYTES = 64
_WORKER_OWNED, _SENT, _PARENT_OWNED = range(3)
_MAX_PARENT_LEASES = 4096  # The kernel limits the number of mappings per process.
_PLAIN_TYPES = {getattr(torch, name) for name in NUMPY_TYPES if not name.startswith("complex")}

_IpcPayload = bytearray | tuple[int, ...]  # Inline bytes, or a segment's address and a byte count.


class _Address(NamedTuple):
    pid: int
    descriptor: int
    inode: int
    nbytes: int


def _map_shared_file(descriptor: int, nbytes: int) -> Array:
    """Map a file as a shared array. Unlike Python's mmap, this keeps no file descriptor open."""
    path = get_descriptor_path(os.getpid(), descriptor)
    return torch.from_file(path, shared=True, size=nbytes, dtype=torch.uint8).numpy()


class _SharedSegment(Segment):
    def __init__(self, nbytes: int) -> None:
        descriptor, nbytes = create_memory_file(), nbytes + _HEADER_BYTES
        assert descriptor is not None  # The pool exists only where memory files are supported.
        self._file = os.fdopen(descriptor, "r+b", 0)
        mapping = _map_shared_file(descriptor, nbytes)
        super().__init__(mapping[_HEADER_BYTES:])
        self.header, self.start = mapping.data[:2], mapping.ctypes.data + _HEADER_BYTES
        self.address = _Address(os.getpid(), descriptor, os.fstat(descriptor).st_ino, nbytes)
        weakref.finalize(self, _retire_segment, self.header, self._file, os.getpid())

    def is_free(self) -> bool:
        return self.header[0] == _WORKER_OWNED and super().is_free()

    def is_retired(self) -> bool:
        return bool(self.header[1])

    def is_evictable(self) -> bool:
        return self.header[0] != _SENT  # Until the parent opens it, it needs this descriptor.


def _retire_segment(header: memoryview, file: Any, owner_pid: int) -> None:
    header[1] |= os.getpid() == owner_pid
    file.close()


@functools.cache
def _get_shared_pool() -> Pool:
    # Inline payloads fill the pipe, so an orphaned worker would block forever flushing its queue.
    exit_with_parent()
    if not can_share_by_path():
        return get_private_pool()
    default_reducer = get_reducer(torch.UntypedStorage)
    ForkingPickler.register(
        torch.UntypedStorage, functools.partial(_reduce_storage, default_reducer)
    )
    ForkingPickler.register(Batch, _reduce_batch)
    return Pool(_SharedSegment, min(256, get_max_open_files() // 4))


def get_current_pool() -> Pool:
    return _get_shared_pool() if get_worker_info() else get_private_pool()


def _reduce_storage(default_reducer: Callable[[Any], Any], storage: torch.UntypedStorage) -> Any:
    """Pickle a storage. Those that graphrecord did not allocate go to `default_reducer`."""
    if is_wrapped_array(storage) and storage.nbytes() and not storage.is_shared():
        data = torch.empty(0, dtype=torch.uint8).set_(storage).numpy()
        if (ipc_payload := _create_ipc_payload(data)) is not None:
            return _rebuild_storage, (ipc_payload,)
    return default_reducer(storage)


def _reduce_batch(batch: Batch) -> Any:
    """Pickle unmodified tensors as NumPy arrays, which is much faster than torch's reducer."""
    restore, (values, *rest) = batch.__reduce__()
    arrays = {}
    for name, tensor in values.items():
        if type(tensor) is torch.Tensor and tensor.is_cpu and _is_plain(tensor):
            array = tensor.numpy()
            if (ipc_payload := _create_ipc_payload(array.reshape(-1).view(np.uint8))) is not None:
                arrays[name], values[name] = (ipc_payload, array.dtype.str, array.shape), None
    return _rebuild_batch, (restore, values, arrays, rest)


def _is_plain(tensor: torch.Tensor) -> bool:
    return (
        tensor.dtype in _PLAIN_TYPES
        and tensor.layout is torch.strided
        and tensor.is_contiguous()
        and not (tensor.requires_grad or tensor.is_neg() or tensor.untyped_storage().is_shared())
        and is_wrapped_array(tensor.untyped_storage())
    )


def _create_ipc_payload(data: Array) -> _IpcPayload | None:
    """Return the payload from which the parent reads `data`; None if no segment is available."""
    if len(data) < MIN_POOLED_BYTES:
        return bytearray(data.data)
    pool = _get_shared_pool()
    segment = _mark_segment_sent(pool, get_address(data))
    if segment is None and (lease := pool.lease(len(data))) is not None:
        lease[:] = data  # `data` is part of a read group, a transform's output, or already sent.
        segment = _mark_segment_sent(pool, get_address(lease))
    return segment and (*segment.address, len(data))


def _mark_segment_sent(pool: Pool, start: int) -> Any:
    """Mark the worker-owned segment at address `start` as sent and return it, or return None."""
    with pool.lock:
        segments: list[Any] = pool.segments
        for segment in reversed(segments):
            if segment.start == start and segment.header[0] == _WORKER_OWNED:
                segment.header[0] = _SENT
                return segment
    return None


# Parent process state. A worker's mappings are released when the DataLoader drops that worker.
_mappings: weakref.WeakKeyDictionary[Any, dict[_Address, Array]] = weakref.WeakKeyDictionary()
_parent_leases: "dict[int, weakref.finalize[Any, Any]]" = {}


def _rebuild_storage(ipc_payload: _IpcPayload) -> torch.UntypedStorage:
    return wrap_array(_open_ipc_payload(ipc_payload)).untyped_storage()


def _rebuild_batch(restore: Any, values: dict[str, Any], arrays: dict[str, Any], rest: Any) -> Any:
    for name, (ipc_payload, dtype, shape) in arrays.items():
        values[name] = wrap_array(_open_ipc_payload(ipc_payload).view(dtype).reshape(shape))
    return restore(values, *rest)


def _open_ipc_payload(ipc_payload: _IpcPayload) -> Array:
    if isinstance(ipc_payload, bytearray):
        return np.frombuffer(ipc_payload, np.uint8)
    address, nbytes = _Address(*ipc_payload[:-1]), ipc_payload[-1]
    mapping = _get_mapping(address)
    lease = np.frombuffer(mapping.data, np.uint8, nbytes, _HEADER_BYTES)
    if len(_parent_leases) < _MAX_PARENT_LEASES:
        mapping[0] = _PARENT_OWNED
        _parent_leases[id(lease)] = finalizer = weakref.finalize(
            lease, _release_lease, id(lease), mapping
        )
        finalizer.atexit = False
    else:
        lease = lease.copy()
        mapping[0] = _WORKER_OWNED
    return lease


def _release_lease(key: int, mapping: Array) -> None:
    _parent_leases.pop(key, None)
    mapping[0] = _WORKER_OWNED


def _get_mapping(address: _Address) -> Array:
    for worker_mappings in list(_mappings.values()):
        if (mapping := worker_mappings.get(address)) is not None:
            return mapping
    descriptor = os.open(get_descriptor_path(address.pid, address.descriptor), os.O_RDWR)
    try:
        if os.fstat(descriptor).st_ino != address.inode:
            raise FileNotFoundError(f"DataLoader worker {address.pid} has exited.")
        mapping = _map_shared_file(descriptor, address.nbytes)
    finally:
        os.close(descriptor)
    for worker in multiprocessing.active_children():
        if worker.pid == address.pid:
            _mappings[worker] = {**_remove_retired(_mappings.get(worker, {})), address: mapping}
    return mapping


def _retire_leased_segments() -> None:
    """Retire all held segments before a fork: the child may keep using them indefinitely."""
    while _parent_leases:
        if detached := _parent_leases.popitem()[1].detach():
            _, _, (_, mapping), _ = detached
            mapping[1] = True
    for worker, worker_mappings in list(_mappings.items()):
        _mappings[worker] = _remove_retired(worker_mappings)


def _remove_retired(worker_mappings: dict[_Address, Array]) -> dict[_Address, Array]:
    return {address: mapping for address, mapping in worker_mappings.items() if not mapping[1]}


def _reset_after_fork() -> None:
    _mappings.clear()
    _get_shared_pool.cache_clear()


register_at_fork(before=_retire_leased_segments, after_in_child=_reset_after_fork)
