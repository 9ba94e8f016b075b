"""A remote file, read by ranges or from a copy on a local disk."""

import atexit
import functools
import hashlib
import io
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO, Any

from graphrecord.errors import UnreadableError
from graphrecord.storage.fetching import READ_AHEAD_BYTES, REQUEST_BYTES
from graphrecord.storage.files import (
    AccessDeniedError,
    DataFile,
    PositionedStream,
    ServerUnavailableError,
    StorageError,
    write_atomically,
)
from graphrecord.storage.locations import MAX_CONNECTIONS
from graphrecord.storage.volume import Listing, Status, Volume
from graphrecord.system.files import disown_after_fork, try_lock

# Its digest names a `filecache::` copy, so any change makes users download their data again.
_COPY_KEY_FORMAT = "Status(kind='file', size={size}, version={version!a})"


class RemoteFile(DataFile):
    is_remote = uses_fetcher = True
    thread_count = MAX_CONNECTIONS
    _last_confirmed_time = 0.0  # When the object's version was last checked and found unchanged.
    _stream_confirms = True

    def __init__(
        self,
        volume: Volume,
        path: str,
        status: Status,
        parent_listing: Listing | None,
        read_range: Callable[[int, int], bytes],
    ) -> None:
        self.path = self.absolute_path = path
        self.size, self.status = status.size or 0, status
        self._volume, self._parent_listing = volume, parent_listing
        self._read_range = read_range

    def __getstate__(self) -> dict[str, Any]:
        return {
            **vars(self),
            "_parent_listing": None,
            "_last_arrival_time": 0.0,
            "_last_confirmed_time": 0.0,
        }

    def fetch(self, start: int, end: int) -> bytes:
        try:
            return self._read_range(start, end)
        except UnreadableError as error:
            if not isinstance(error, ServerUnavailableError):
                self.confirm_unchanged()  # The object may have shrunk or been deleted.
            raise StorageError(str(error)) from None

    def confirm_unchanged(self) -> None:
        request_time = time.monotonic()
        if self._volume.get_status(self.path) != self.status:
            raise self._create_changed_error()
        self._last_confirmed_time = request_time

    def confirm_read(self) -> None:
        """Check the object's version if any bytes have arrived since the last check."""
        if self._last_arrival_time > self._last_confirmed_time:
            self.confirm_unchanged()

    def read_unchanged(self, offset: int, count: int, extra_count: int = 0) -> bytes:
        data = self.read(offset, count)
        self.confirm_read()
        return data

    def open_stream(self) -> IO[bytes]:
        return io.BufferedReader(_ReadAheadStream(self), 1 << 18)

    def copy_to(self, output: IO[bytes]) -> None:
        for start in range(0, self.size, REQUEST_BYTES):
            self.prefetch_range(start, READ_AHEAD_BYTES)
            output.writelines(self._fetch_views(start, REQUEST_BYTES))
        self.confirm_read()

    def _get_sidecar_path(self, name: str) -> str:
        return f"{os.path.dirname(self.path)}/{name}"

    def open_sidecar(self, name: str) -> tuple[IO[bytes], int]:
        if self._parent_listing is not None and name not in self._parent_listing:
            raise FileNotFoundError(name)
        try:
            file = self._volume.open_data_file(
                self._get_sidecar_path(name), (self._parent_listing or {}).get(name)
            )
        except AccessDeniedError:
            # Treat the sidecar as missing if this file is still readable.
            if not self._volume.may_deny_missing_paths:
                raise
            self.confirm_unchanged()
            raise FileNotFoundError(name) from None
        if isinstance(file, RemoteFile):
            # Version checks would double the requests to open a file.
            file._stream_confirms = False
        return file.open_stream(), file.size

    def write_sidecar(self, name: str, buffers: Iterable[bytes]) -> None:
        self._volume.require_writable(self._get_sidecar_path(name))
        self._volume.write(self._get_sidecar_path(name), buffers)


class _ReadAheadStream(PositionedStream):
    """A stream whose read-ahead grows with the bytes read, so that reading a header is cheap."""

    def __init__(self, file: RemoteFile) -> None:
        super().__init__(file.read_into, file.size)
        self._file, self._bytes_read, self._prefetch_end = file, 0, 0

    def readinto(self, buffer: Any) -> int:
        start, read_ahead_bytes = self._position, min(4 * self._bytes_read, READ_AHEAD_BYTES)
        if read_ahead_bytes and self._prefetch_end <= start + read_ahead_bytes * 3 // 4:
            first = max(start, self._prefetch_end)
            self._file.prefetch_range(first, start + read_ahead_bytes - first)
            self._prefetch_end = start + read_ahead_bytes
        count = super().readinto(buffer)
        self._bytes_read += count
        if self._file._stream_confirms:
            self._file.confirm_read()
        return count


class CachedFile(DataFile):
    """A remote file that is downloaded on the first read, and then read as a local file.

    This replaces fsspec's caches, which let one process read a file that another is still writing.
    """

    thread_count = MAX_CONNECTIONS // 4  # Each download makes many requests at once.

    def __init__(self, remote: RemoteFile, url: str, cache_directory: str) -> None:
        self.path, self.size, self._remote = remote.path, remote.size, remote
        copy_key = _COPY_KEY_FORMAT.format(size=remote.size, version=remote.status.version)
        self.absolute_path = os.path.join(
            cache_directory, _compute_digest(ascii(url)), _compute_digest(copy_key)
        )
        # Without a version, an earlier copy of the same size may be stale.
        self._min_copy_time = 0.0 if remote.status.version else time.time()

    def _open(self) -> Any:
        if not self._is_copied():
            try:
                self._download()
            except OSError as error:
                raise StorageError(
                    f"{self.path}: cannot keep a copy at {self.absolute_path}: {error.strerror}. "
                    "Set cache_storage in storage_options to another directory."
                ) from error
        return super()._open()

    def _is_copied(self) -> bool:
        try:
            copy = os.stat(self.absolute_path)
        except OSError:
            return False
        return copy.st_size == self.size and copy.st_mtime >= self._min_copy_time

    def _download(self) -> None:
        directory = Path(self.absolute_path).parent
        directory.mkdir(parents=True, exist_ok=True)
        with disown_after_fork(open(directory / "lock", "ab")) as lock:
            locked = try_lock(lock.fileno(), wait=True)  # If unsupported, downloads may repeat.
            if self._is_copied():
                return
            for path in {*directory.iterdir()} - {directory / "lock"} if locked else ():
                path.unlink()  # An older version, or a killed process's partial download.
            with write_atomically(self.absolute_path, 0o666) as output:
                self._remote.copy_to(output)

    def open_sidecar(self, name: str) -> tuple[IO[bytes], int]:
        return self._remote.open_sidecar(name)

    def write_sidecar(self, name: str, buffers: Iterable[bytes]) -> None:
        self._remote.write_sidecar(name, buffers)


def _compute_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


@functools.cache
def get_temporary_cache() -> str:
    """Return a cache directory that workers share. It is removed when its creator exits."""
    directory, owner_pid = tempfile.mkdtemp(prefix="graphrecord-"), os.getpid()

    @atexit.register
    def remove_directory() -> None:
        if os.getpid() == owner_pid:
            shutil.rmtree(directory, ignore_errors=True)

    return directory
