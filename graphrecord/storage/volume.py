"""The file system interface. `Volume` implements it for a local disk; RemoteVolume overrides it.

Metadata requests and reads raise UnreadableError. Writes to a disk raise OSError.
"""

import contextlib
import os
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any, NamedTuple

from graphrecord.storage import files
from graphrecord.storage.files import DataFile, map_io_bound, translate_os_error
from graphrecord.system.files import start_writeback, sync_directory

Guard = Callable[[], None]


class Status(NamedTuple):
    """A path's metadata. Size and version together change when a file is replaced."""

    kind: str  # "file", "directory" or "other"
    size: int | None = None  # None if the listing does not include it.
    version: str = ""


Listing = dict[str, Status]

DIRECTORY, FILE, OTHER = Status("directory"), Status("file"), Status("other")


class Volume:
    """A local or mounted disk."""

    is_local = True  # Whether paths are operating system paths, and moving a file is cheap.
    is_visible_to_other_processes = True
    has_complete_listings = False  # Whether a directory listing can replace a stat of each entry.
    may_deny_missing_paths = False  # Whether a missing path may raise AccessDeniedError.
    server_key: tuple[str, ...] = ()  # Equal for volumes with the same endpoint and credentials.
    thread_count = 1  # The preferred number of concurrent requests.

    def get_absolute_path(self, path: str) -> str:
        """Return `path` in a form that is independent of the working directory."""
        return os.path.abspath(path)

    def get_real_path(self, path: str) -> str:
        """Return the canonical path, which is equal for all names of one file."""
        return os.path.realpath(path)

    def get_status(self, path: str) -> Status | None:
        """Return the status of `path`, or None if it does not exist."""
        try:
            stat_result = os.stat(path or ".")
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise translate_os_error(path, error) from error
        if not stat.S_ISREG(stat_result.st_mode):
            return DIRECTORY if stat.S_ISDIR(stat_result.st_mode) else OTHER
        # Copying a file with its timestamps preserved changes only the ctime.
        return Status(
            "file", stat_result.st_size, f"{stat_result.st_mtime_ns} {stat_result.st_ctime_ns}"
        )

    def list_directory(self, directory: str) -> Listing:
        """Return the entries of `directory` by name; empty if it does not exist."""
        try:
            with os.scandir(directory or ".") as entries:
                return {
                    entry.name: FILE if entry.is_file() else DIRECTORY if entry.is_dir() else OTHER
                    for entry in entries
                }
        except (FileNotFoundError, NotADirectoryError):
            return {}
        except OSError as error:
            raise translate_os_error(directory, error) from error

    def open_data_file(
        self, path: str, status: Status | None = None, parent_listing: Listing | None = None
    ) -> DataFile:
        """Open `path`. A known `status` and `parent_listing` save metadata requests."""
        return DataFile(path)

    def read(self, path: str, offset: int = 0, count: int | None = None) -> bytes:
        file = self.open_data_file(path)
        return file.read(offset, file.size - offset if count is None else count)

    def get_size(self, path: str) -> int:
        return self.open_data_file(path).size

    def list_names(self, directory: str) -> list[str]:
        return list(self.list_directory(directory))

    def fetch_file(self, path: str, directory: str, status: Status | None = None) -> str:
        """Return a local path with the file's content. A remote file is copied to `directory`."""
        return path

    def map_concurrently[T, R](
        self, function: Callable[[T], R], values: Iterable[T]
    ) -> Iterator[R]:
        """Like `map`, with this volume's concurrency, for I/O-bound work."""
        return map_io_bound(function, values, self.thread_count)

    def require_writable(self, path: str) -> None:
        """Raise if output cannot be written atomically at `path`."""

    def make_directory(self, directory: str, mode: int = 0o777) -> None:
        os.makedirs(directory, mode, exist_ok=True)

    def create(self, path: str, mode: int = 0o666, guard: Guard | None = None) -> IO[bytes]:
        """Create a file for `finish`. If it appears only then, `guard` may raise to abort."""
        return files.create_file(path, mode)

    def start_writeback(self, stream: IO[bytes], offset: int, count: int) -> None:
        start_writeback(stream.fileno(), offset, count)

    def finish(self, stream: IO[bytes]) -> None:
        with stream:
            stream.flush()
            os.fsync(stream.fileno())

    def write(self, path: str, buffers: Iterable[Any], *create_args: Any) -> None:
        with self.create(path, *create_args) as stream:
            stream.writelines(buffers)
            self.finish(stream)

    def replace(
        self, path: str, mode: int, guard: Guard, scratch: str
    ) -> contextlib.AbstractContextManager[IO[bytes]]:
        """Write a file atomically, if `scratch` still exists or `guard` does not raise."""
        return files.write_atomically(path, mode, scratch)

    def touch(self, path: str) -> None:
        """Create or rewrite a small file, so that its modification time is the current time."""
        with open(path, "wb") as stream:
            stream.write(b"\n")

    def get_modified_time(self, path: str) -> float:
        """Return the modification time in seconds, by the storage server's clock."""
        with open(path, "rb") as stream:  # NFS would serve a plain stat from its cache.
            return os.fstat(stream.fileno()).st_mtime

    def get_mode(self, path: str) -> int:
        return os.stat(path).st_mode & 0o666

    def move(self, path: str, target: str) -> None:
        os.replace(path, target)

    def remove(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.remove(path)

    def remove_tree(self, directory: str) -> None:
        """Remove `directory` recursively, ignoring errors."""
        shutil.rmtree(directory, ignore_errors=True)

    def remove_directory(self, directory: str) -> None:
        """Remove `directory` if it is empty. Otherwise, raise or do nothing."""
        os.rmdir(directory)

    def sync_directory(self, directory: str) -> None:
        sync_directory(directory)

    def create_temporary_directory(
        self, parent_directory: str
    ) -> "tempfile.TemporaryDirectory[str]":
        """Create a local temporary directory to pass to `publish_directory`."""
        return tempfile.TemporaryDirectory(dir=parent_directory)

    def publish_directory(self, local_directory: str, directory: str, names: Iterable[str]) -> None:
        """Publish a local directory's files at `directory`, atomically or in `names` order."""
        os.rename(local_directory, directory)
