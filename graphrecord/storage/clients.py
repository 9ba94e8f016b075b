"""Requests through fsspec: client caching, error translation and log redaction."""

import contextlib
import logging
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

from graphrecord.errors import GraphRecordError, import_extra
from graphrecord.storage.files import (
    AccessDeniedError,
    PathNotFoundError,
    ServerUnavailableError,
    StorageError,
)
from graphrecord.storage.http_retries import call_with_retries, is_transient
from graphrecord.storage.hub import HUB_SCHEME, make_thread_safe
from graphrecord.storage.locations import MAX_CONNECTIONS, redact_secrets
from graphrecord.system.processes import register_at_fork

HTTP_SCHEMES = "http", "https"
# These servers allow few connections, and all memory:// clients modify one shared dict.
_SERIALIZED_SCHEMES = "ftp", "memory", "sftp", "smb", "ssh"
_EXTRAS = {"s3": ("s3fs", "s3"), "http": ("aiohttp", "http"), "https": ("aiohttp", "http")}

# A forked child keeps its parent's clients: closing those would break the parent's connections.
_clients: dict[tuple[object, ...], Any] = {}
_inherited_clients: dict[int, Any] = {}
_locks: dict[tuple[object, ...], Any] = {}


def _retain_clients() -> None:
    """Keep fsspec's cached instances alive: it drops them when a forked child creates a client."""
    for client_class in {type(client) for client in list(_clients.values())}:
        _inherited_clients.update(
            {
                id(instance): instance
                for instance in list(getattr(client_class, "_cache", {}).values())
            }
        )


register_at_fork(before=_retain_clients)


def send_request[T](url: str, options: dict[str, Any], action: Callable[[Any, str], T]) -> T:
    """Call `action(client, path)` for `url`, with an fsspec client that caches no listings."""
    scheme = url.partition("://")[0]
    with translate_errors(url, options):
        client, path = _get_client(url, scheme, options)
        if scheme in HTTP_SCHEMES:
            return call_with_retries(lambda: action(client, path), options)
        with _get_lock(scheme) if _requires_lock(url, scheme) else contextlib.nullcontext():
            return action(client, path)


@contextlib.contextmanager
def translate_errors(url: str, options: dict[str, Any]) -> Iterator[None]:
    """Convert client exceptions to StorageError (never corruption), with secrets redacted."""
    try:
        yield
    except (GraphRecordError, MemoryError):
        raise
    except Exception as error:
        is_http = url.startswith(HTTP_SCHEMES)
        status = getattr(error, "status", None) if is_http else None
        if isinstance(error, FileNotFoundError | NotADirectoryError) or status == 404:
            raise PathNotFoundError(
                f"{redact_secrets(url)}: no such file, directory or bucket."
            ) from None
        error_type = StorageError
        if is_http and is_transient(error):
            error_type = ServerUnavailableError
        elif status or isinstance(error, PermissionError):
            error_type = AccessDeniedError
        cause = redact_secrets(f"{type(error).__name__}: {error}", options).rstrip(".")
        raise error_type(
            f"{redact_secrets(url)}: the request failed ({cause}). Check the address, the "
            "connection and the credentials."
        ) from None


def _get_lock(*key: object) -> Any:
    """Return a per-process lock: a thread may have held the parent's lock during a fork."""
    return _locks.setdefault((os.getpid(), *key), threading.RLock())


def _requires_lock(url: str, scheme: str) -> bool:
    return scheme in _SERIALIZED_SCHEMES or "::" in url


def _get_client(url: str, scheme: str, storage_options: dict[str, Any]) -> tuple[Any, str]:
    import fsspec
    from fsspec.utils import tokenize

    options = {"use_listings_cache": False, **storage_options}
    if scheme == "s3":
        config = {"max_pool_connections": MAX_CONNECTIONS, **(options.get("config_kwargs") or {})}
        # Cloudflare R2 rejects an upload whose parts differ in size.
        options = {"fixed_upload_size": True, **options, "config_kwargs": config}
    elif scheme in HTTP_SCHEMES:
        options["retries"] = 0  # `call_with_retries` does that.
    elif scheme == HUB_SCHEME:
        options["skip_instance_cache"] = True  # `make_thread_safe` modifies the instance.
    try:
        if "::" in url:  # A chained URL may name a file, such as an archive, so do not cache.
            with _get_lock():
                return _create_client(url, scheme, options)
        # Asynchronous clients are thread-safe. Others are cached per thread, unless locked.
        is_locked = scheme in (*_SERIALIZED_SCHEMES, HUB_SCHEME)
        is_shared = is_locked or fsspec.get_filesystem_class(scheme).async_impl
        server = url.split("/")[2]
        key = os.getpid(), is_shared or threading.get_ident(), scheme, server, tokenize(options)
        with _get_lock():
            if key not in _clients:
                _clients[key] = _create_client(url, scheme, options)[0]
        return _clients[key], fsspec.core.strip_protocol(url)
    except ImportError as error:
        if scheme in _EXTRAS:
            import_extra(*_EXTRAS[scheme])
        raise StorageError(f"{redact_secrets(url)}: no client is installed. {error}.") from None


def _create_client(url: str, scheme: str, options: dict[str, Any]) -> tuple[Any, str]:
    import fsspec

    for logger_name in "fsspec", "fsspec.http":
        logging.getLogger(logger_name).addFilter(_redact_log_record)
    client, path = fsspec.core.url_to_fs(url, **options)
    if scheme == HUB_SCHEME:
        make_thread_safe(client)
    return client, path


def _redact_log_record(record: logging.LogRecord) -> bool:
    """Remove credentials: fsspec logs whole URLs, and exceptions that hold request headers."""
    if isinstance(record.args, tuple):
        record.args = tuple(
            type(value).__name__ if isinstance(value, BaseException) else value
            for value in record.args
        )
    record.msg, record.args, record.exc_info = redact_secrets(record.getMessage()), (), None
    return True
