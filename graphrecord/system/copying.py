"""Vectored file reads and memory copies.

A copy list is an int64 array with one (address, length) row per byte range: the kernel's `iovec`.
Linux copies 1,024 ranges per call, without the GIL and without a Python object per range.
"""

import contextlib
import ctypes
import errno
import mmap
import os
import resource
import sys
import weakref
from typing import Any

import numpy as np
import numpy.typing as npt

from graphrecord.system.libc import call_libc, log_fallback

CopyList = npt.NDArray[np.int64]

MAX_BUFFERS = 1024  # IOV_MAX
_ADDRESS_SPACE = memoryview((ctypes.c_char * sys.maxsize).from_address(0)).cast("B")
_IoVec, _EmptyArray = ctypes.c_size_t * 2, ctypes.c_char * 0
_use_kernel_copy = sys.platform == "linux"  # Cleared when the kernel first rejects a call.


def read_at(descriptor: int, count: int, offset: int) -> bytes:
    """Read `count` bytes at `offset`. Returns fewer only at end of file."""
    data = os.pread(descriptor, count, offset)
    while len(data) < count and (
        more := os.pread(descriptor, count - len(data), offset + len(data))
    ):
        data += more
    return data


def read_into_at(descriptor: int, buffers: list[Any], offset: int) -> int:
    """Fill byte `buffers` in order from `offset`, up to end of file. Returns the bytes read."""
    total_bytes, bytes_read = sum(map(len, buffers)), 0
    while count := os.preadv(descriptor, buffers[:MAX_BUFFERS], offset + bytes_read):
        bytes_read += count
        if bytes_read == total_bytes:
            break
        remaining = []
        for buffer in buffers:
            if count < len(buffer):
                remaining.append(memoryview(buffer)[count:])
            count = max(count - len(buffer), 0)
        buffers = remaining
    return bytes_read


class FileMapping:
    """A read-only memory mapping of a file. It keeps no descriptor open.

    Read it only through the kernel: direct access to a truncated file's pages kills the process.
    """

    def __init__(self, descriptor: int, size: int) -> None:
        self.address = call_libc("mmap", 0, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
        self.size = size
        weakref.finalize(self, call_libc, "munmap", self.address, size).atexit = False
        call_libc("madvise", self.address, size, mmap.MADV_RANDOM, returns_int=True)


def map_file(descriptor: int, size: int) -> FileMapping | None:
    """Map a file. Returns None if mapping fails or the address space is limited (`ulimit -v`)."""
    if _use_kernel_copy and resource.getrlimit(resource.RLIMIT_AS)[0] == resource.RLIM_INFINITY:
        with contextlib.suppress(OSError):
            return FileMapping(descriptor, size)
    return None


def get_address(data: npt.NDArray[Any] | memoryview) -> int:
    """Return the address of `data`, which must be contiguous and writable."""
    data = data if isinstance(data, memoryview) else data.view(np.uint8).data
    return ctypes.addressof(_EmptyArray.from_buffer(data))


def create_views(byte_ranges: CopyList) -> list[Any]:
    """Return a memoryview for each byte range, or only its length if its address is 0.

    The views do not keep their memory alive.
    """
    memory, pairs = _ADDRESS_SPACE, zip(*byte_ranges.T.tolist(), strict=True)
    return [memory[address : address + length] if address else length for address, length in pairs]


def gather(byte_ranges: CopyList, target: memoryview) -> bool:
    """Fill `target` from ranges of mapped files. If it returns False, read the files instead."""
    return _copy_in_kernel("process_vm_writev", byte_ranges, target)


def scatter(source: memoryview, byte_ranges: CopyList) -> None:
    """Copy all of `source` into the byte ranges, in order."""
    if not _copy_in_kernel("process_vm_readv", byte_ranges, source):
        start = 0
        for address, length in byte_ranges.tolist():
            _ADDRESS_SPACE[address : address + length] = source[start : (start := start + length)]


def _copy_in_kernel(function_name: str, byte_ranges: CopyList, buffer: memoryview) -> bool:
    """Call `process_vm_readv` or `process_vm_writev` on this process. Returns True on success."""
    global _use_kernel_copy
    if not _use_kernel_copy:
        return False
    byte_ranges = np.ascontiguousarray(byte_ranges, np.int64)
    pid = os.getpid()
    list_address = get_address(byte_ranges)
    remaining = _IoVec(get_address(buffer), len(buffer))
    try:
        for start in range(0, len(byte_ranges), MAX_BUFFERS):
            count = min(len(byte_ranges) - start, MAX_BUFFERS)
            address = list_address + start * ctypes.sizeof(remaining)
            copied = call_libc(
                function_name, pid, address, count, ctypes.addressof(remaining), 1, 0
            )
            remaining[0] += copied
            remaining[1] -= copied
    except OSError as error:
        if error.errno in (errno.ENOSYS, errno.EPERM, errno.EACCES):
            _use_kernel_copy = False
            log_fallback(f"Small graphs are read by a slower loop ({error.strerror}).")
        return False
    return not remaining[1]
