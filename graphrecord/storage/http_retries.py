"""The only layer that retries HTTP requests. fsspec's is disabled: it does not cover listings."""

import random
import time
from collections.abc import Callable, Mapping
from typing import Any

DEFAULT_RETRY_COUNT = 6
INITIAL_BACKOFF_SECONDS = 0.25
_MAX_BACKOFF_SECONDS = 60


def call_with_retries[T](action: Callable[[], T], options: Mapping[str, Any]) -> T:
    """Call `action`, retrying transient errors as fsspec's `retries` and `retry_wait` specify."""
    initial_backoff = options.get("retry_wait", INITIAL_BACKOFF_SECONDS)
    for retry_index in range(options.get("retries", DEFAULT_RETRY_COUNT)):
        try:
            return _call_and_unwrap_error(action)
        except Exception as error:
            if not is_transient(error):
                raise
            # SystemRandom leaves the state of the user's seeded generator unchanged.
            backoff = initial_backoff * (2**retry_index + random.SystemRandom().random())
            time.sleep(min(max(backoff, _get_retry_after(error)), _MAX_BACKOFF_SECONDS))
    return _call_and_unwrap_error(action)


def _call_and_unwrap_error[T](action: Callable[[], T]) -> T:
    try:
        return action()
    except FileNotFoundError as error:  # fsspec wraps any failure of `info` in this.
        raise error.__cause__ or error from None


def _get_retry_after(error: Exception) -> int:
    seconds = (getattr(error, "headers", None) or {}).get("Retry-After", "")
    return int(seconds) if seconds.isdecimal() else 0


def is_transient(error: BaseException) -> bool:
    """Return True for a busy server or a dropped connection, but not for a failure to connect."""
    import aiohttp

    if isinstance(error, aiohttp.ClientResponseError):
        return error.status in (408, 429) or (error.status >= 500 and error.status != 501)
    connection_errors = aiohttp.ClientConnectionError, aiohttp.ClientPayloadError
    return isinstance(error, connection_errors) and not isinstance(
        error, aiohttp.ClientConnectorError
    )
