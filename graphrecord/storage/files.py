"""Read access to one file. An I/O error does not imply corruption, so it is a StorageError."""

import contextlib
import functools
import io
import os
import stat
import time
import uuid
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

from graphrecord.errors import UnreadableError
from graphrecord.storage.fetching import get_fetcher
from graphrecord.system.copying import FileMapping, map_file, read_at, read_into_at
from graphrecord.system.files import disown_after_fork, read_ahead
from graphrecord.system.libc import is_cached
from graphrecord.system.limits import get_max_open_files
from graphrecord.threads import cancel_and_wait, get_executor, map_ordered

_PROBE_FILE_COUNT, _SLOW_MOUNT_THREAD_COUNT = 4, 8

_open_files: deque[weakref.ref["DataFile"]] = deque()


class StorageError(UnreadableError):
    """A file cannot be read, or a request failed. The message starts with the path."""


class PathNotFoundError(StorageError, FileNotFoundError):
    """The path does not exist."""


class AccessDeniedError(StorageError):
    """The request is not permitted, so a retry would not help."""


class ServerUnavailableError(StorageError):
    """Every retry failed, so further requests are likely to fail as slowly."""


def translate_os_error(path: str, error: OSError) -> StorageError:
    """Convert an OSError from opening or listing `path` to a StorageError."""
    error_types = {FileNotFoundError: PathNotFoundError, NotADirectoryError: PathNotFoundError}
    error_type = {**error_types, PermissionError: AccessDeniedError}.get(type(error), StorageError)
    return error_type(f"{path}: {error.strerror or error}.")


def create_file(path: str, mode: int) -> IO[bytes]:
    opener = functools.partial(os.open, mode=mode)
    return disown_after_fork(open(path, "xb", 1 << 20, opener=opener))


@contextlib.contextmanager
def write_atomically(path: str, mode: int, scratch: str | None = None) -> Iterator[IO[bytes]]:
    """Write `path` atomically, via a hidden temporary file in `scratch` or the same directory."""
    temporary = os.path.join(scratch or os.path.dirname(path), f".{uuid.uuid4().hex}")
    try:
        with create_file(temporary, mode) as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        os.replace(temporary, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.remove(temporary)
        raise


def _get_size_and_mtime(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns


class _Descriptor:
    """Closes when its last reference is dropped, so never while another thread is using it."""

    __slots__ = ("number",)

    def __init__(self, number: int) -> None:
        self.number = number

    def __del__(self, close: Any = os.close) -> None:
        try:  # noqa: SIM105 - at exit, contextlib may be gone
            close(self.number)
        except OSError:  # A disconnected mount fails here too. The file is read-only, so ignore it.
            pass


class DataFile:
    """Positioned reads, which are thread-safe and fork-safe, and handle truncation cleanly."""

    is_remote = False
    uses_fetcher = False  # Whether reads go through the Fetcher's threads, which hides latency.
    _last_arrival_time = 0.0  # The latest arrival time of the fetched bytes that have been read.
    thread_count = 1  # The preferred number of such files to open concurrently.
    _size_and_mtime: tuple[int, int] | None = None  # None for a private copy, which never changes.
    _descriptor: _Descriptor | None = None
    _mapping: tuple[FileMapping | None] | None = None

    def __init__(self, path: str) -> None:
        self.path = path
        self.absolute_path = os.path.abspath(path)
        try:
            status = os.stat(path)
        except OSError as error:
            raise translate_os_error(path, error) from error
        if not stat.S_ISREG(status.st_mode):  # Opening a pipe could block indefinitely.
            raise StorageError(f"{path}: not a regular file.")
        self.size, self._inode = status.st_size, status.st_ino
        self._size_and_mtime = _get_size_and_mtime(status)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_descriptor": None, "_mapping": None}

    def _open(self) -> _Descriptor:
        # Use at most a quarter of the process's descriptor limit, by closing the oldest files.
        with contextlib.suppress(IndexError):
            while len(_open_files) >= get_max_open_files() // 4:
                if oldest := _open_files.popleft()():
                    oldest._descriptor = None
        self._descriptor = descriptor = _Descriptor(os.open(self.absolute_path, os.O_RDONLY))
        _open_files.append(weakref.ref(self))
        return descriptor

    def _call_with_descriptor[T](self, function: Callable[..., T], *arguments: Any) -> T:
        """Call a function whose first argument is the file's descriptor."""
        try:
            descriptor = self._descriptor or self._open()
            return function(descriptor.number, *arguments)
        except OSError as error:
            self._descriptor = None  # A stale handle never recovers, but reopening may work.
            raise self._create_read_error(error) from error

    def _create_read_error(self, error: OSError) -> StorageError:
        return StorageError(
            f"{self.path}: cannot be read: {error.strerror or error}. Check that the file is "
            "still there, and its disk or mount."
        )

    def read(self, offset: int, count: int) -> bytes:
        """Read `count` bytes at `offset`. A short result means end of file."""
        if self.uses_fetcher:
            return b"".join(self._fetch_views(offset, count))
        return self._call_with_descriptor(read_at, count, offset)

    def read_into(self, buffers: list[Any], offset: int) -> int:
        if self.uses_fetcher:
            return _scatter_views(self._fetch_views(offset, sum(map(len, buffers))), buffers)
        return self._call_with_descriptor(read_into_at, buffers, offset)

    def fetch(self, start: int, end: int) -> bytes:
        """Read one byte range for the Fetcher."""
        return self._call_with_descriptor(read_at, end - start, start)

    def _fetch_views(self, offset: int, count: int) -> Iterator[memoryview]:
        start, end = int(offset), min(int(offset + count), self.size)
        for view, arrival_time in get_fetcher().read(self, start, end) if start < end else ():
            self._last_arrival_time = max(self._last_arrival_time, arrival_time)
            yield view

    def read_unchanged(self, offset: int, count: int, extra_count: int = 0) -> bytes:
        """Read, and raise if the file has changed. External formats cannot detect that otherwise.

        Returns up to `extra_count` additional bytes if they are cheap to read.
        """
        data = self.read(offset, count if self.uses_fetcher else count + extra_count)
        if (
            self._size_and_mtime
            and _get_size_and_mtime(self._call_with_descriptor(os.fstat)) != self._size_and_mtime
        ):
            raise self._create_changed_error()
        return data

    def get_mapping(self) -> FileMapping | None:
        """Return a memory mapping, or None if unsupported. A mapping holds no descriptor."""
        if self.uses_fetcher:
            return None
        mapping = self._mapping = self._mapping or (
            self._call_with_descriptor(map_file, self.size),
        )
        return mapping[0]

    def open_stream(self) -> IO[bytes]:
        return io.BufferedReader(PositionedStream(self.read_into, self.size), 1 << 18)

    def is_in_page_cache(self, offset: int) -> bool:
        """Return whether `offset` is in the page cache, so that `read_ahead` is unnecessary."""
        return self._call_with_descriptor(is_cached, offset)

    def read_ahead(self, offset: int, count: int) -> None:
        """Advise the kernel to bring a range into the page cache."""
        self._call_with_descriptor(read_ahead, offset, count)

    def prefetch_range(self, offset: int, count: int) -> None:
        """Prefetch a range that will be read in several calls, so that one request serves all."""
        if self.uses_fetcher:
            get_fetcher().prefetch([(self, offset, min(offset + count, self.size))])

    def open_sidecar(self, name: str) -> tuple[IO[bytes], int]:
        """Return the stream and size of sibling file `name`, or raise FileNotFoundError."""
        path = os.path.join(os.path.dirname(self.absolute_path), name)
        with contextlib.suppress(PathNotFoundError):
            if not os.path.isdir(path):
                file = DataFile(path)
                return file.open_stream(), file.size
        self.confirm_unchanged()  # On a disconnected mount, every file appears to be missing.
        raise FileNotFoundError(name)

    def read_sidecar(self, name: str, max_bytes: int = -1) -> bytes | None:
        """Return the content of sibling file `name`, or None if it does not exist."""
        try:
            stream, size = self.open_sidecar(name)
        except FileNotFoundError:
            return None
        with stream:
            return stream.read(size if max_bytes < 0 else max_bytes)

    def write_sidecar(self, name: str, buffers: Iterable[bytes]) -> None:
        """Write sibling file `name` atomically, with the permissions of this file."""
        mode = os.stat(self.absolute_path).st_mode & 0o666
        with write_atomically(
            os.path.join(os.path.dirname(self.absolute_path), name), mode
        ) as stream:
            with contextlib.suppress(OSError):  # Some mounts have one mode for all files.
                os.chmod(stream.name, mode)
            stream.writelines(buffers)

    def confirm_unchanged(self) -> None:
        """Raise if the file was replaced. Call this before reporting invalid bytes as corrupt."""
        if not self._size_and_mtime:
            return
        try:
            status = os.stat(self.absolute_path)
        except OSError as error:
            raise self._create_read_error(error) from error
        # Check both: inodes differ between machines, and in-place corruption changes the mtime.
        if status.st_ino != self._inode and _get_size_and_mtime(status) != self._size_and_mtime:
            raise self._create_changed_error()

    def _create_changed_error(self) -> StorageError:
        return StorageError(
            f"{self.path}: the file has changed, or was replaced or deleted, since it was opened. "
            "Open the dataset again."
        )

    def close_if_unlinked(self) -> None:
        """Close the file if it was replaced or deleted, so that the next read reopens its path."""
        if (self._descriptor or self._mapping) and not self._call_with_descriptor(
            os.fstat
        ).st_nlink:
            self._descriptor = self._mapping = None


def _scatter_views(views: Iterable[memoryview], buffers: list[Any]) -> int:
    """Copy the concatenated `views` into `buffers` in order, and return the byte count."""
    targets = [memoryview(buffer).cast("B") for buffer in reversed(buffers) if len(buffer)]
    total = 0
    for view in views:
        total += len(view)
        while view:
            target = targets.pop()
            count = min(len(target), len(view))
            target[:count], view = view[:count], view[count:]
            if count < len(target):
                targets.append(target[count:])
    return total


class PositionedStream(io.RawIOBase):
    """A seekable stream over a file's positioned reads."""

    def __init__(self, read_into: Callable[[list[Any], int], int], size: int) -> None:
        self._read_into, self._size, self._position = read_into, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        count = self._read_into([memoryview(buffer)[: 1 << 30]], self._position)
        self._position += count
        return count

    def readall(self) -> bytes:
        """Read to the end in one call. The base class reads 8 kB at a time."""
        buffer = bytearray(max(self._size - self._position, 0))
        view = memoryview(buffer)
        while view and (count := self.readinto(view)):
            view = view[count:]
        return bytes(memoryview(buffer)[: len(buffer) - len(view)])


def get_io_thread_count(files: Iterable[DataFile]) -> int:
    """Return how many of `files` to process concurrently: more than 1 if they are I/O-bound."""
    return max((file.thread_count for file in files), default=1)


def map_io_bound[T, R](
    function: Callable[[T], R], items: Iterable[T], thread_count: int
) -> Iterator[R]:
    """Like `map`, on `thread_count` threads. No call outlives an error: a call may be a write."""
    executor = get_executor("io", thread_count) if thread_count > 1 else None
    return map_ordered(function, items, executor, 4 * thread_count, on_close=cancel_and_wait)


def map_files[T](function: Callable[[DataFile], T], files: list[DataFile]) -> list[T]:
    """Like `map`; concurrent for remote files, or if the first few local files are I/O-bound.

    Neither fixed choice serves: threads open shards 4 times as fast on a mount with 1 ms reads,
    but take 1.5 times as long on a local disk.
    """
    results: list[T] = []
    thread_count, io_bound_count = get_io_thread_count(files), 0
    for file in files[:_PROBE_FILE_COUNT] if thread_count == 1 else ():
        wall_start, cpu_start = time.perf_counter(), time.thread_time()
        results.append(function(file))
        io_bound_count += time.perf_counter() - wall_start > 2 * (time.thread_time() - cpu_start)
    if io_bound_count == _PROBE_FILE_COUNT:
        thread_count = _SLOW_MOUNT_THREAD_COUNT
    return [*results, *map_io_bound(function, files[len(results) :], thread_count)]
