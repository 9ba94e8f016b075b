"""Share large, constant arrays with spawned processes, which would otherwise each get a copy."""

import mmap
import os
import weakref
from multiprocessing.context import get_spawning_popen
from typing import Any

import numpy as np

from graphrecord.system.libc import create_memory_file
from graphrecord.system.processes import wrap_descriptor_for_spawn

_MIN_SHARED_BYTES = 1 << 20
_MAX_SHARED_ARRAYS = 64  # Each holds file descriptors, and forkserver passes at most 256.


class _SharedArray:
    """A copy of an array in an anonymous file. It unpickles as an array that maps the file."""

    def __init__(self, array: Any, descriptor: int) -> None:
        self._descriptor, self._dtype, self._shape = descriptor, array.dtype, array.shape
        weakref.finalize(self, os.close, descriptor)
        os.ftruncate(descriptor, array.nbytes)
        # While this mapping exists, the pages are attributed to this process, which keeps them.
        self._mapping = mmap.mmap(descriptor, 0)
        np.frombuffer(self._mapping, array.dtype).reshape(array.shape)[...] = array

    def __reduce__(self) -> tuple[Any, ...]:
        return _map_array, (wrap_descriptor_for_spawn(self._descriptor), self._dtype, self._shape)


_shared_arrays: dict[int, _SharedArray] = {}  # By the id of the original, while that exists.


def _map_array(wrapped_descriptor: Any, dtype: Any, shape: tuple[int, ...]) -> Any:
    with open(wrapped_descriptor.detach(), "rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    return np.frombuffer(mapping, dtype).reshape(shape)


def share_arrays(state: Any) -> Any:
    """Return `state` for pickling. While spawning, its large arrays are passed as shared memory.

    They are found in dicts, lists and named tuples, and must never change.
    """
    if get_spawning_popen() is None:
        return state
    if type(state) is dict:
        return {name: share_arrays(value) for name, value in state.items()}
    if type(state) is list:
        return list(map(share_arrays, state))
    if isinstance(state, tuple) and hasattr(state, "_make"):
        return state._make(map(share_arrays, state))
    if type(state) is np.ndarray and state.dtype.kind in "biuf":
        return _share_array(state) if state.nbytes >= _MIN_SHARED_BYTES else state
    return state


def _share_array(array: Any) -> Any:
    key = id(array)
    if key not in _shared_arrays:
        if len(_shared_arrays) >= _MAX_SHARED_ARRAYS or (file := create_memory_file()) is None:
            return array
        _shared_arrays[key] = _SharedArray(array, file)
        weakref.finalize(array, _shared_arrays.pop, key)
    return _shared_arrays[key]
