"""Distinguish URLs from paths, and redact credentials from messages."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

StorageOptions = Mapping[str, Any] | None

MAX_CONNECTIONS = 32  # Requests in flight in one process.

_SCHEME_ALIASES = {"s3a": "s3", "gcs": "gs"}  # Normalized, so that a duplicate object is detected.
_URL = re.compile(r"(?:\w+::)*[A-Za-z][A-Za-z0-9+.-]+://")
# A password may contain a slash. Azure's container@account is not a secret.
_LOGIN = re.compile(r"(?<=://)(?<!abfs://)(?<!abfss://)(?:[^/:\s]*:(?!\d+/)[^@\s]*|[^/\s]*)@")
_QUERY = re.compile(r"(https?://[^?\s]*)\?[^\s'\"]*")
_SECRET_NAME = re.compile("key|secret|token|pass|credential|auth|signature|connection_str", re.I)


def normalize_location(source: str | os.PathLike[str]) -> str:
    """Resolve `~` and `file://` in a local path, or normalize the scheme of a URL."""
    scheme, separator, rest = os.path.expanduser(source).removeprefix("file://").partition("://")
    return (_SCHEME_ALIASES.get(scheme, scheme) if separator else scheme) + separator + rest


def is_url(source: object) -> bool:
    return isinstance(source, str) and bool(_URL.match(source))


def redact_path(path: str) -> str:
    """Return `path` without credentials, as volumes and messages use it."""
    return redact_secrets(path) if is_url(path) else path


def redact_secrets(text: str, storage_options: StorageOptions = None) -> str:
    """Remove logins, query strings and the secrets in `storage_options` from `text`."""
    for secret in _find_secrets(storage_options or {}):
        text = text.replace(secret, "***")
    return _QUERY.sub(r"\1", _LOGIN.sub("", text))


def _find_secrets(options: Mapping[str, Any], parent_is_secret: bool = False) -> Iterator[str]:
    for name, value in options.items():
        is_secret = parent_is_secret or bool(_SECRET_NAME.search(str(name)))
        if isinstance(value, Mapping):
            yield from _find_secrets(value, is_secret)
        elif is_secret and isinstance(value, str) and len(value) > 3:
            yield value
