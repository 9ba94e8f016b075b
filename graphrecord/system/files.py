"""File locks, fsync and page cache hints."""

import errno
import fcntl
import os
import weakref
from typing import IO, Any

from graphrecord.system.processes import register_at_fork

# Error numbers with which Lustre, NFS, Cray's DVS (524) and FUSE report an unsupported feature.
_UNSUPPORTED_ERRNOS = errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EINVAL, 524
_parent_only_streams: weakref.WeakSet[Any] = weakref.WeakSet()


def disown_after_fork(stream: IO[bytes]) -> IO[bytes]:
    """Prevent forked children from holding the lock of `stream` or flushing its buffer on exit.

    A stream without a descriptor must have a `disown` method, which the child calls.
    """
    _parent_only_streams.add(stream)
    return stream


def _disown_streams() -> None:
    for stream in list(_parent_only_streams):
        if hasattr(stream, "disown"):
            stream.disown()
        elif not stream.closed:  # Closing it here would flush it.
            null_descriptor = os.open(os.devnull, os.O_WRONLY)
            os.dup2(null_descriptor, stream.fileno(), inheritable=False)
            os.close(null_descriptor)
    _parent_only_streams.clear()


register_at_fork(after_in_child=_disown_streams)


def try_lock(descriptor: int, wait: bool = False) -> bool | None:
    """Take an exclusive lock, which is released at process exit.

    Returns True on success, False if the file is already locked, and None if locks are unsupported.
    """
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except BlockingIOError:
        return False
    except OSError as error:
        if error.errno not in _UNSUPPORTED_ERRNOS:
            raise
        return None
    return True


def unlock(descriptor: int) -> None:
    """Release the lock. Closing is not enough: a newly forked child still shares the descriptor."""
    fcntl.flock(descriptor, fcntl.LOCK_UN)


def start_writeback(descriptor: int, offset: int, count: int) -> None:
    """Start writing a byte range to disk now, so that the final fsync is short."""
    if hasattr(os, "posix_fadvise"):  # Linux writes dirty pages back and keeps them cached.
        os.posix_fadvise(descriptor, offset, count, os.POSIX_FADV_DONTNEED)


def read_ahead(descriptor: int, offset: int, count: int) -> None:
    step, end = 1 << 20, offset + count  # Linux truncates longer requests.
    for start in range(offset, end, step) if hasattr(os, "posix_fadvise") else ():
        os.posix_fadvise(descriptor, start, min(step, end - start), os.POSIX_FADV_WILLNEED)


def sync_directory(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED_ERRNOS:
            raise
    finally:
        os.close(descriptor)
