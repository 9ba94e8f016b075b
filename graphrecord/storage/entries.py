"""Entry: a path on any volume, with a read-only subset of pathlib's interface."""

import contextlib
import functools
import os
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import IO, Any

from graphrecord.errors import GraphRecordError, UnreadableError
from graphrecord.storage import names
from graphrecord.storage.files import AccessDeniedError, DataFile, map_io_bound
from graphrecord.storage.locations import StorageOptions, normalize_location, redact_path
from graphrecord.storage.remote import create_volume
from graphrecord.storage.volume import Listing, Status, Volume

PathLike = str | os.PathLike[str]


_NOT_FOUND = Status("absent")


class _MetadataCache:
    """Cached listings, statuses and real paths of a volume, so that no request is repeated."""

    def __init__(self) -> None:
        self.listings: dict[str, Listing | AccessDeniedError] = {}
        self.statuses: dict[str, Status | None] = {}
        self.real_directories: dict[str, str] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _MetadataCache, ()


@functools.total_ordering
class Entry:
    """A path whose status is cached on first access. `path` holds no credentials."""

    __slots__ = ("_cache", "_status", "path", "volume")

    def __init__(
        self,
        volume: Volume,
        path: str,
        cache: _MetadataCache | None = None,
        status: Status | None = None,
    ) -> None:
        self.volume = volume
        self.path = path
        self._cache = cache or _MetadataCache()
        self._status = status

    def __str__(self) -> str:
        return self.path

    def __repr__(self) -> str:
        return f"Entry({self.path!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Entry) and self.path == other.path

    def __lt__(self, other: "Entry") -> bool:
        return self.path < other.path

    def __hash__(self) -> int:
        return hash(self.path)

    def with_path(self, path: str) -> "Entry":
        """Return an Entry for another `path` on the same volume, sharing the metadata cache."""
        return Entry(self.volume, path, self._cache)

    def __truediv__(self, name: str) -> "Entry":
        status = _NOT_FOUND if self._status and self._status.kind != "directory" else None
        return Entry(self.volume, os.path.join(self.path, name), self._cache, status)

    @property
    def parent(self) -> "Entry":
        return self.with_path(os.path.dirname(self.path))

    @property
    def name(self) -> str:
        return os.path.basename(self.path)

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def stem(self) -> str:
        return PurePosixPath(self.name).stem

    def absolute(self) -> "Entry":
        """Return this entry with a path that is independent of the working directory."""
        return Entry(
            self.volume, self.volume.get_absolute_path(self.path), self._cache, self._status
        )

    @property
    def real_path(self) -> str:
        """The canonical path, which is equal for all names of one file or directory."""
        (directory, name), real_paths = os.path.split(self.path), self._cache.real_directories
        if name in ("", ".", "..") or os.path.islink(self.path):
            return self.volume.get_real_path(self.path)
        if directory not in real_paths:
            real_paths[directory] = self.volume.get_real_path(directory)
        return os.path.join(real_paths[directory], name)

    def _get_parent_listing(self) -> Listing | None:
        """Return the parent's listing if it is cached and complete, else None."""
        listing = self._cache.listings.get(os.path.dirname(self.path))
        complete = self.volume.has_complete_listings and isinstance(listing, dict) and listing
        return listing if complete else None  # type: ignore[return-value]

    def _lookup_status(self) -> Status | None:
        if (parent_listing := self._get_parent_listing()) is not None:
            return parent_listing.get(self.name)
        if self.path not in self._cache.statuses:
            self._cache.statuses[self.path] = self.volume.get_status(self.path)
        return self._cache.statuses[self.path]

    def _get_kind(self) -> str:
        self._status = self._status or self._lookup_status() or _NOT_FOUND
        return self._status.kind

    def exists(self) -> bool:
        return self._get_kind() != _NOT_FOUND.kind

    def is_file(self) -> bool:
        return self._get_kind() == "file"

    def is_dir(self) -> bool:
        return self._get_kind() == "directory"

    def _get_full_status(self) -> Status:
        if self.is_file() and self._status and self._status.size is None:
            self._status = self.volume.get_status(self.path)
        return self._status or _NOT_FOUND

    @property
    def size(self) -> int:
        """0 for anything but a file."""
        return self._get_full_status().size or 0

    @property
    def version(self) -> str:
        """A token that changes with the file's content, as far as the volume reports it."""
        return self._get_full_status().version

    def list_directory(self) -> Listing:
        listings = self._cache.listings
        if self.path not in listings:
            try:
                listings[self.path] = self.volume.list_directory(self.path)
            except AccessDeniedError as error:
                listings[self.path] = error
        if isinstance(listing := listings[self.path], AccessDeniedError):
            raise AccessDeniedError(str(listing))
        return listing

    def get_children(self) -> dict[str, "Entry"]:
        return {
            name: Entry(self.volume, os.path.join(self.path, name), self._cache, status)
            for name, status in sorted(self.list_directory().items())
        }

    def iterdir(self) -> Iterator["Entry"]:
        return iter(self.get_children().values())

    def walk_files(self, ancestors: frozenset[str] = frozenset()) -> Iterator["Entry"]:
        """Yield this entry if it is a file, and otherwise all files below it, in order."""
        if self.is_file():
            yield self
        elif self.is_dir() and self.real_path not in ancestors:  # Symlinks can form a cycle.
            for child in self.iterdir():
                yield from child.walk_files(ancestors | {self.real_path})

    def open_data_file(self) -> DataFile:
        return self.volume.open_data_file(self.path, self._status, self._get_parent_listing())

    def open(self, mode: str = "rb") -> IO[bytes]:
        assert mode == "rb"
        return self.open_data_file().open_stream()

    def read(self, offset: int = 0, count: int | None = None) -> bytes:
        return self.volume.read(self.path, offset, count)

    @contextlib.contextmanager
    def as_local_path(self) -> Iterator[Path]:
        """Yield a local path: this one, or that of a temporary copy with the same base name."""
        if self.volume.is_local:
            yield Path(self.path)
            return
        with tempfile.TemporaryDirectory() as directory:

            def copy_file(file: Entry) -> None:
                target_directory = directory + file.parent.path.removeprefix(self.parent.path)
                os.makedirs(target_directory, exist_ok=True)
                self.volume.fetch_file(file.path, target_directory, file._status)

            list(self.volume.map_concurrently(copy_file, self.walk_files()))
            yield Path(directory, self.name)

    def is_replaced_by(self, output: "Entry") -> bool:
        """Return whether writing a dataset to `output` could replace or remove this file."""
        dataset_path = os.path.join(output.parent.real_path, output.name)
        return any(
            path.startswith(f"{dataset_path}{names.STAGING_SUFFIX}/")
            or names.filter_dataset_files(dataset_path, [path])
            for path in {self.real_path, os.path.join(self.parent.real_path, self.name)}
        )


Sources = PathLike | Entry | Iterable[PathLike | Entry]


def create_entry(source: PathLike | Entry, storage_options: StorageOptions = None) -> Entry:
    return source if isinstance(source, Entry) else create_entries([source], storage_options)[0]


def create_entries(paths: Iterable[PathLike], storage_options: StorageOptions) -> list[Entry]:
    """Return an Entry per path or pattern. Entries on one server share a metadata cache."""
    root_by_server: dict[object, Entry] = {}

    def parse_entry(name: str) -> Entry:
        if not name:
            raise GraphRecordError('A path is empty. For the current directory, pass ".".')
        volume = create_volume(name, storage_options)
        root = root_by_server.setdefault(volume.server_key, Entry(volume, ""))
        return root.with_path(redact_path(name).rstrip("/") or name)

    return [parse_entry(normalize_location(path)) for path in paths]


def prefetch_statuses(entries: list[Entry], suffix: str) -> None:
    """Cache the status of remote `entries`, with and without `suffix`, by concurrent requests."""

    def call_ignoring_errors(request: Any) -> None:
        with contextlib.suppress(UnreadableError):  # Raised again when the status is needed.
            request()

    remote_entries = [entry for entry in entries if entry.volume.thread_count > 1]
    if len(remote_entries) > 1:
        parents = Counter(
            (e._cache, e.parent) for e in remote_entries if e.volume.has_complete_listings
        )
        thread_count = remote_entries[0].volume.thread_count
        listings = [parent.list_directory for (_, parent), count in parents.items() if count > 1]
        list(map_io_bound(call_ignoring_errors, listings, thread_count))
        stat_calls = [
            entry.with_path(entry.path + ending).exists
            for entry in remote_entries
            for ending in ("", suffix)
        ]
        list(map_io_bound(call_ignoring_errors, stat_calls, thread_count))
