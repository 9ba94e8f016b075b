"""ctypes bindings for C library functions that only some Python builds wrap."""

import ctypes
import errno
import functools
import logging
import os
from typing import Any

log = logging.getLogger("graphrecord")

_library = ctypes.CDLL(None, use_errno=True)
_CLOSE_ON_EXEC = 1  # MFD_CLOEXEC
_NO_WAIT = 8  # RWF_NOWAIT


@functools.cache
def _load_function(name: str, argument_count: int) -> Any:
    try:
        function = _library[name]
    except AttributeError:
        raise OSError(errno.ENOSYS, f"this system has no {name}") from None
    function.argtypes, function.restype = [ctypes.c_ssize_t] * argument_count, ctypes.c_ssize_t
    return function


def call_libc(name: str, *arguments: int, returns_int: bool = False) -> int:
    """Call the C function `name` with integer or address `arguments`, releasing the GIL."""
    result: int = _load_function(name, len(arguments))(*arguments)
    if returns_int:  # The upper half of the register is then undefined.
        result = ctypes.c_int(result).value
    if result == -1:
        error_number = ctypes.get_errno()
        raise OSError(error_number, f"{name}: {os.strerror(error_number)}")
    return result


@functools.cache
def log_fallback(message: str) -> None:
    """Warn that a slower fallback is in use, once per distinct `message`."""
    log.warning(message)


def create_memory_file() -> int | None:
    """Create an anonymous in-memory file and return its descriptor, or None if unsupported."""
    name = ctypes.create_string_buffer(b"graphrecord")
    try:
        return call_libc("memfd_create", ctypes.addressof(name), _CLOSE_ON_EXEC, returns_int=True)
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.EPERM, errno.EACCES):
            raise
        log_fallback(f"Batches leave workers by torch's slower shared memory ({error.strerror}).")
        return None


def is_cached(descriptor: int, offset: int) -> bool:
    """Return whether the byte at `offset` can be read without blocking; False if unknown."""
    byte = ctypes.c_char()
    vector = (ctypes.c_size_t * 2)(ctypes.addressof(byte), 1)
    try:
        call_libc("preadv2", descriptor, ctypes.addressof(vector), 1, offset, _NO_WAIT)
    except OSError:
        return False
    return True
