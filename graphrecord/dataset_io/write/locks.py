"""Mutual exclusion between writers in a staging directory."""

import contextlib
import os
import threading
import uuid
from typing import IO

from graphrecord.errors import GraphRecordError, UnreadableError
from graphrecord.storage.names import LOCK
from graphrecord.storage.volume import Volume
from graphrecord.system.files import disown_after_fork, try_lock, unlock
from graphrecord.system.libc import log_fallback

LEASE_SECONDS = 60


def acquire_lock(volume: Volume, directory: str, output_path: str) -> "FileLock | Lease":
    """Lock `directory` with a file lock if `volume` supports them, otherwise with a lease."""
    conflict_message = f"Output path {output_path} is locked by another writer."
    try:
        lock = _acquire_file_lock(directory, conflict_message) if volume.is_local else None
        # Another machine may have mounted this disk without locks.
        if lock and not any(name.startswith(f"{LOCK}-") for name in volume.list_names(directory)):
            return lock
        if lock:
            lock.release()
        return Lease(volume, directory, conflict_message)
    except FileNotFoundError:
        if not volume.is_local:
            raise
        # The previous writer has just removed the directory.
        raise GraphRecordError(conflict_message) from None


def _acquire_file_lock(directory: str, conflict_message: str) -> "FileLock | None":
    with contextlib.suppress(FileExistsError):  # `exist_ok` fails on a concurrent removal.
        os.mkdir(directory)
    with contextlib.ExitStack() as exit_stack:
        file = disown_after_fork(
            exit_stack.enter_context(open(os.path.join(directory, LOCK), "ab"))
        )
        lock, is_acquired = FileLock(file), try_lock(file.fileno())
        if is_acquired and lock.is_held():
            exit_stack.pop_all()
            return lock
    if is_acquired is not None:
        raise GraphRecordError(conflict_message)
    log_fallback("This file system has no locks, so writers use a lease for mutual exclusion.")
    with contextlib.suppress(FileNotFoundError):
        os.remove(file.name)  # This stops any writer on a machine where the lock does work.
    return None


class FileLock:
    """A file lock, which is released when its process exits."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def is_held(self) -> bool:
        """Compare inodes: if the directory was deleted, another writer may have recreated it."""
        with contextlib.suppress(FileNotFoundError):
            return os.path.samestat(os.stat(self._file.name), os.fstat(self._file.fileno()))
        return False

    def release(self) -> None:
        with self._file:
            try:
                with contextlib.suppress(OSError):
                    # Remove before unlocking, or another writer could lock the file being removed.
                    if self.is_held():
                        os.remove(self._file.name)
            finally:
                unlock(self._file.fileno())


class Lease:
    """A file whose modification time its writer renews, for volumes that have no locks.

    Each writer creates its lease before listing the others, so at least one of two concurrent
    writers sees the other. Ages use the volume's clock. Removing an expired lease stops its writer.
    """

    def __init__(self, volume: Volume, directory: str, conflict_message: str) -> None:
        lease_name = f"{LOCK}-{uuid.uuid4().hex}"
        self._volume, self._path = volume, os.path.join(directory, lease_name)
        self._released, self._renewal_lock = threading.Event(), threading.Lock()
        try:
            volume.touch(self._path)
            for name in volume.list_names(directory):
                if name.startswith(f"{LOCK}-") and name != lease_name:
                    self._remove_if_expired(os.path.join(directory, name), conflict_message)
        except BaseException:
            self.release()
            raise
        threading.Thread(target=self._renew, daemon=True).start()

    def _remove_if_expired(self, other_lease: str, conflict_message: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            if (
                self._volume.get_modified_time(self._path)
                - self._volume.get_modified_time(other_lease)
                <= LEASE_SECONDS
            ):
                raise GraphRecordError(
                    f"{conflict_message} If it was killed, try again in {LEASE_SECONDS} seconds."
                )
            self._volume.remove(other_lease)

    def _renew(self) -> None:
        while not self._released.wait(LEASE_SECONDS / 6):
            with self._renewal_lock, contextlib.suppress(OSError, UnreadableError):
                if self._released.is_set() or not self.is_held():
                    return
                self._volume.touch(self._path)

    def is_held(self) -> bool:
        return self._volume.get_status(self._path) is not None

    def release(self) -> None:
        self._released.set()
        with self._renewal_lock, contextlib.suppress(OSError, UnreadableError):
            self._volume.remove(self._path)
