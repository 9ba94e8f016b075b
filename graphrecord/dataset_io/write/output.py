"""The base class of Writer and RecordWriter: `close` commits the output, unless a write failed."""

import contextlib
import logging
import os
import threading
from types import TracebackType
from typing import IO, Self

from graphrecord.dataset_io.write.staging import Staging
from graphrecord.errors import GraphRecordError, UnreadableError
from graphrecord.storage.locations import StorageOptions
from graphrecord.storage.paths import PathLike
from graphrecord.system.processes import register_at_fork

log = logging.getLogger("graphrecord")
_current_pid = os.getpid()  # Cached, because each write checks it and `getpid` is a system call.


def _update_current_pid() -> None:
    global _current_pid
    _current_pid = os.getpid()


register_at_fork(after_in_child=_update_current_pid)


class StagedWriter:
    _is_open = False

    def __init__(
        self, path: PathLike, overwrite: bool, sharded: bool, storage_options: StorageOptions
    ) -> None:
        self._staging, self._sharded = Staging(path, overwrite, storage_options), sharded
        self._part: IO[bytes] | None = None
        self._owner_pid = os.getpid()
        self._write_lock = threading.RLock()  # Frames from two threads must not interleave.
        self._is_open, self._has_failed = True, False

    def _finish_part(self) -> None:
        """Complete, sync and close the current part."""
        raise NotImplementedError

    def _flush_incomplete_part(self) -> None:
        """Write any buffered data, without marking the part as complete."""

    def _require_open(self) -> None:
        if not self._is_open:
            state = "stopped by an earlier error" if self._has_failed else "closed"
            raise GraphRecordError(f"{self._staging.path}: the writer is {state}.")
        if _current_pid != self._owner_pid:
            raise GraphRecordError(
                f"{self._staging.path}: the writer belongs to another process. "
                "Give each process a file of its own."
            )

    def _handle_failure(self, error: BaseException) -> BaseException:
        """Abort the writer, since a write may be partial, and return the exception to raise."""
        self._part, part = None, self._part
        self._abort(part)
        return self._staging.make_write_error(error) if isinstance(error, OSError) else error

    def _abort(self, part: IO[bytes] | None) -> None:
        self._is_open, self._has_failed = False, True
        try:
            with contextlib.suppress(OSError, GraphRecordError):
                if part:
                    part.close()
        finally:
            self._staging.release()

    def close(self) -> None:
        """Sync the output and give it its final name."""
        with self._write_lock:
            if not self._is_open and not self._has_failed:
                return
            self._require_open()
            try:
                self._finish_part()
                self._staging.commit(self._sharded)
            except BaseException as error:
                raise self._handle_failure(error) from error.__cause__
            self._is_open = False
            self._staging.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error_type is None:
            self.close()
        elif self._is_open and os.getpid() == self._owner_pid:
            with self._write_lock:
                try:
                    with contextlib.suppress(OSError, UnreadableError):
                        self._flush_incomplete_part()
                finally:
                    self._abort(self._part)

    def __del__(self) -> None:
        if self._is_open and os.getpid() == self._owner_pid:
            log.warning("%r was not written: its writer was never closed.", self._staging.path)
            self.__exit__(GraphRecordError, None, None)
