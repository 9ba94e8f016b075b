"""An object store, a web server or any other fsspec file system, as a volume."""

import contextlib
import functools
import os
import tempfile
from collections.abc import Callable, Iterable, Mapping
from typing import IO, Any, cast

from graphrecord.errors import GraphRecordError, UnreadableError
from graphrecord.storage.azure import AZURE_SCHEMES, wait_for_copy
from graphrecord.storage.clients import HTTP_SCHEMES, send_request, translate_errors
from graphrecord.storage.files import AccessDeniedError, DataFile, PathNotFoundError, StorageError
from graphrecord.storage.hub import HUB_SCHEME, is_cached_info_current
from graphrecord.storage.locations import MAX_CONNECTIONS, StorageOptions, is_url, redact_secrets
from graphrecord.storage.remote_files import CachedFile, RemoteFile, get_temporary_cache
from graphrecord.storage.volume import DIRECTORY, FILE, Guard, Listing, Status, Volume
from graphrecord.system.files import disown_after_fork

# These support atomic uploads, consistent listings, modification times and server-side copies.
_WRITABLE_SCHEMES = "s3", "gs", *AZURE_SCHEMES, "memory"
_CACHE_SCHEMES = "filecache", "simplecache"
_CACHE_OPTIONS = "cache_storage", "cache_check", "check_files", "expiry_time", "same_names"
# Keys of fsspec's `info` whose values change with the content. A creation time does not.
# The first match names a `filecache::` copy, so add new keys at the end.
_VERSION_KEYS = (
    *("ETag", "etag", "generation", "blob_id", "xet_hash"),
    *("LastModified", "Last-Modified", "mtime", "last_modified"),
    *("Content-MD5", "Digest", "sha", "hex", "CRC"),  # HTTP (2), GitHub, git, zip
    *("modify", "modificationTime"),  # FTP, WebHDFS
)


def create_volume(path: str, storage_options: StorageOptions = None) -> Volume:
    return RemoteVolume(path, storage_options) if is_url(path) else Volume()


class RemoteVolume(Volume):
    """A remote file system. Paths are URLs without login and query, so they are safe to log."""

    is_local = False
    thread_count = MAX_CONNECTIONS

    def __init__(self, url: str, storage_options: StorageOptions) -> None:
        if not isinstance(storage_options, Mapping | None):
            raise GraphRecordError("storage_options must be a dict of the file system's settings.")
        redacted_url, (cache, _, inner) = redact_secrets(url), url.partition("::")
        if cache in ("blockcache", "cached"):
            raise GraphRecordError(
                f"{redacted_url}: workers cannot share that cache. Use filecache::."
            )
        url = inner if cache in _CACHE_SCHEMES else url
        root_end = f"{redacted_url}/".index("/", redacted_url.rindex("://") + 3)
        self._root, rest = redacted_url[:root_end], redacted_url[root_end:]
        address, self.query = url, ""
        self._scheme = url.partition("://")[0]
        if self._scheme in HTTP_SCHEMES and "?" in url:
            address, self.query = url[: url.index("?")], url[url.index("?") :]
        self._login = address.removesuffix(rest)
        if self._scheme in ("s3", "gs") and redact_secrets(url) != url:
            raise GraphRecordError(
                f"{redacted_url}: give credentials in storage_options, not here."
            )
        self._options, directory = _split_options(storage_options or {}, self._scheme)
        self._cache = None if cache not in _CACHE_SCHEMES else directory or get_temporary_cache()
        self.is_visible_to_other_processes = self._scheme != "memory"
        # An index page may omit files.
        self.has_complete_listings = self._scheme not in HTTP_SCHEMES
        # S3 does so without list permission, and a signed URL authorizes only its own object.
        self.may_deny_missing_paths = self._scheme not in HTTP_SCHEMES or bool(self.query)
        self.server_key = self._root, self._login, self.query

    def _get_url(self, path: str) -> str:
        return self._login + path.removeprefix(self._root) + self.query

    def _send_request[T](self, path: str, action: Callable[[Any, str], T]) -> T:
        return send_request(self._get_url(path), self._options, action)

    def get_absolute_path(self, path: str) -> str:
        return path

    def get_real_path(self, path: str) -> str:
        return redact_secrets(self._get_url(path))

    def get_status(self, path: str) -> Status | None:
        def request_status(client: Any, client_path: str) -> Status:
            # Hugging Face's client ignores use_listings_cache=False.
            if self._scheme != HUB_SCHEME or not is_cached_info_current(client, client_path):
                client.invalidate_cache(client_path)
            status = _parse_status(client.info(client_path))
            if status.kind == "file" and not status.version:
                with contextlib.suppress(NotImplementedError):
                    return status._replace(version=str(client.modified(client_path)))
            return status

        try:
            status = (
                self._send_request(path, request_status) if path.startswith(self._root) else None
            )
        except PathNotFoundError:
            return None
        if status and status.kind == "file" and status.size is None:
            raise StorageError(
                f"{path}: the server does not report the file size. Download it first."
            )
        return status

    def list_directory(self, directory: str) -> Listing:
        def list_entries(client: Any, client_path: str) -> Listing:
            client.invalidate_cache(client_path)
            infos = {info["name"].strip("/"): info for info in client.ls(client_path, detail=True)}
            # The path itself: a file, or a directory marker.
            infos.pop(client_path.strip("/"), None)
            if not self.has_complete_listings:  # Drop an index page's sort links and nested links.
                child_names = (
                    name for name in infos if os.path.dirname(name) == client_path.strip("/")
                )
                infos = {name: infos[name] for name in child_names if not {"?", "#"} & {*name}}
            statuses = {os.path.basename(name): _parse_status(info) for name, info in infos.items()}
            # FILE has no size, so a file without a version gets one from `get_status` when used.
            return {
                name: status if status.version or status == DIRECTORY else FILE
                for name, status in statuses.items()
            }

        if self.query:
            raise AccessDeniedError(
                f"{directory}: a URL with a query cannot be listed. Name each file."
            )
        with contextlib.suppress(PathNotFoundError):
            listed = (
                self._send_request(directory.rstrip("/"), list_entries)
                if directory.startswith(self._root)
                else {}
            )
            # Object names are arbitrary, and these could escape the directory of a local copy.
            return {name: listed[name] for name in listed if name not in ("", ".", "..")}
        return {}

    def open_data_file(
        self, path: str, status: Status | None = None, parent_listing: Listing | None = None
    ) -> DataFile:
        file = self._open_uncached(path, status, parent_listing)
        return CachedFile(file, self.get_real_path(path), self._cache) if self._cache else file

    def _open_uncached(
        self, path: str, status: Status | None, parent_listing: Listing | None
    ) -> RemoteFile:
        status = status if status and status.size is not None else self.get_status(path)
        if status is None or status.kind != "file":
            raise PathNotFoundError(f"{path}: no such file.")
        parent_listing = parent_listing if self.has_complete_listings else None
        read_range = functools.partial(self.read_range, path, size=status.size)
        return RemoteFile(self, path, status, parent_listing, read_range)

    def read(self, path: str, offset: int = 0, count: int | None = None) -> bytes:
        if count is None:
            return bytes(
                self._send_request(path, lambda client, client_path: client.cat_file(client_path))
            )[offset:]
        return self.read_range(path, offset, offset + count) if count else b""

    def read_range(self, path: str, start: int, end: int, size: int | None = None) -> bytes:
        from fsspec import AbstractFileSystem

        def request_range(client: Any, client_path: str) -> bytes:
            options: dict[str, Any] = {}
            # The default `cat_file` opens the file, which requests its size and reads 5 MiB ahead.
            if getattr(client.cat_file, "__func__", None) is AbstractFileSystem.cat_file:
                options = {"cache_type": "none", "size": size}
            try:
                return bytes(client.cat_file(client_path, start=start, end=end, **options))
            except ValueError:  # Over HTTP, this means that the response ignored the range.
                if self._scheme not in HTTP_SCHEMES:
                    raise
                return b""

        if len(data := self._send_request(path, request_range)) != end - start:
            raise StorageError(
                f"{path}: the response is not the {end - start:,} bytes requested at offset "
                f"{start:,}. The server must support range requests."
            )
        return data

    def fetch_file(self, path: str, directory: str, status: Status | None = None) -> str:
        with open(local_path := os.path.join(directory, os.path.basename(path)), "wb") as output:
            self._open_uncached(path, status, None).copy_to(output)
        return local_path

    def require_writable(self, path: str) -> None:
        if self._scheme not in _WRITABLE_SCHEMES:
            raise GraphRecordError(
                f"{path}: this file system does not support atomic writes. Write to a disk, "
                "s3://, gs:// or az://, and upload the files."
            )
        if "//" in path.rpartition("://")[2]:
            raise GraphRecordError(
                f"{path}: object stores treat a doubled slash inconsistently. Remove one."
            )

    def make_directory(self, directory: str, mode: int = 0o777) -> None:
        """Do nothing: object stores need no directories, and would create a mistyped bucket."""

    def create(self, path: str, mode: int = 0o666, guard: Guard | None = None) -> IO[bytes]:
        file = self._send_request(
            path, lambda client, client_path: client.open(client_path, "wb", autocommit=False)
        )
        return disown_after_fork(cast(IO[bytes], _Upload(self, path, file, guard)))

    def start_writeback(self, stream: IO[bytes], offset: int, count: int) -> None:
        pass

    def finish(self, stream: IO[bytes]) -> None:
        stream.close()

    def replace(self, path: str, mode: int, guard: Guard, scratch: str) -> IO[bytes]:
        return self.create(path, mode, guard)

    def touch(self, path: str) -> None:
        self._send_request(path, lambda client, client_path: client.pipe_file(client_path, b"\n"))

    def get_modified_time(self, path: str) -> float:
        return float(
            self._send_request(
                path, lambda client, client_path: client.modified(client_path)
            ).timestamp()
        )

    def get_mode(self, path: str) -> int:
        return 0o666

    def move(self, path: str, target: str) -> None:
        target_path = self._send_request(target, lambda _, client_path: client_path)
        # `mv` expands patterns.
        self._send_request(
            path, lambda client, client_path: client.cp_file(client_path, target_path)
        )
        if self._scheme in AZURE_SCHEMES:
            self._send_request(target, wait_for_copy)
        self.remove(path)

    def remove(self, path: str) -> None:
        with contextlib.suppress(PathNotFoundError):
            self._send_request(path, lambda client, client_path: client.rm_file(client_path))

    def remove_tree(self, directory: str) -> None:
        def list_files(client: Any, client_path: str) -> list[str]:
            return [directory + name.removeprefix(client_path) for name in client.find(client_path)]

        with contextlib.suppress(UnreadableError):
            list(self.map_concurrently(self.remove, self._send_request(directory, list_files)))

    def remove_directory(self, directory: str) -> None:
        pass

    def sync_directory(self, directory: str) -> None:
        pass

    def create_temporary_directory(
        self, parent_directory: str
    ) -> "tempfile.TemporaryDirectory[str]":
        return tempfile.TemporaryDirectory()

    def publish_directory(self, local_directory: str, directory: str, names: Iterable[str]) -> None:
        def upload(client: Any, client_path: str) -> None:
            for name in names:
                client.put_file(os.path.join(local_directory, name), f"{client_path}/{name}")

        self._send_request(directory, upload)


def _split_options(
    storage_options: Mapping[str, Any], scheme: str
) -> tuple[dict[str, Any], str | None]:
    """Return the client options and the cache directory. Either may be nested under a scheme."""
    options = dict(storage_options)
    for name in *_CACHE_SCHEMES, scheme, "target_options":
        options |= options.pop(name, None) or {}
    directory = options.get("cache_storage", "TMP")
    directory = directory[-1] if isinstance(directory, list | tuple) else directory
    options = {name: value for name, value in options.items() if name not in _CACHE_OPTIONS}
    return options, None if directory == "TMP" else os.path.abspath(os.path.expanduser(directory))


def _parse_status(info: Mapping[str, Any]) -> Status:
    if info["type"] == "directory" or info.get("url", "").endswith("/"):  # The HTTP convention.
        return DIRECTORY
    version = next((info[key] for key in _VERSION_KEYS if info.get(key)), "")
    if hasattr(version, "timestamp"):  # `info` may return a datetime where `ls` returns a number.
        version = version.timestamp()
    version = f"{version:.3f}" if isinstance(version, float) else str(version).strip('"')
    return Status("file", info["size"], version)


class _Upload:
    """A streaming upload that buffers one block. The object appears atomically on `close`."""

    def __init__(self, volume: RemoteVolume, name: str, file: Any, guard: Guard | None) -> None:
        self._volume, self.name, self._file = volume, name, file
        self._guard, self._failed, self.closed = guard, False, False

    def write(self, data: Any) -> None:
        try:
            self._file.write(data)
        except BaseException:
            self._failed = True  # A block may be missing from the middle.
            with translate_errors(self.name, self._volume._options):
                raise

    def writelines(self, buffers: Iterable[Any]) -> None:
        for buffer in buffers:
            self.write(buffer)

    def disown(self) -> None:
        """Prevent further uploads, including when the client's file is garbage-collected."""
        self.closed = True
        with contextlib.suppress(AttributeError):  # A file of memory:// sends nothing anyway.
            self._file.closed = True

    def close(self) -> None:
        try:
            if not self.closed and not self._failed:
                # Some clients publish on close and others on commit, so call the guard before both.
                for step in self._file.close, self._file.commit:
                    if self._guard:
                        self._guard()
                    self._volume._send_request(self.name, lambda *_, step=step: step())
                self.closed = True
        finally:
            if not self.closed:
                with contextlib.suppress(Exception):
                    self._file.discard()
                self.disown()

    def __enter__(self) -> "_Upload":
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._failed |= any(exc_info)
        self.close()
