"""The Hugging Face Hub, which limits API requests much more tightly than downloads."""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

HUB_SCHEME = "hf"
_METADATA_METHODS = "info", "invalidate_cache", "ls", "resolve_path"


def make_thread_safe(client: Any) -> None:
    """Lock `client`'s metadata cache. A client per thread would repeat its API requests."""
    lock = threading.RLock()

    def call_with_lock(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with lock:
            return method(*args, **kwargs)

    for name in _METADATA_METHODS:
        setattr(client, name, functools.partial(call_with_lock, getattr(client, name)))


def is_cached_info_current(client: Any, path: str) -> bool:
    """Compare the file's cached hashes with the ETag of its download, which is no API request."""
    from huggingface_hub import constants, get_hf_file_metadata
    from huggingface_hub.errors import EntryNotFoundError

    with contextlib.suppress(FileNotFoundError, EntryNotFoundError):
        if "blob_id" in (info := client.info(path)):  # Directories and bucket files have none.
            etag = get_hf_file_metadata(
                client.url(path),
                token=client.token,
                timeout=constants.HF_HUB_ETAG_TIMEOUT,
                retry_on_errors=True,
            ).etag
            return bool(etag == (info["lfs"].sha256 if info["lfs"] else info["blob_id"]))
    return False
