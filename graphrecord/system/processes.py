"""Memory, locks and file descriptors shared between processes."""

import contextlib
import fcntl
import multiprocessing
import os
import threading
from collections.abc import Iterator
from multiprocessing.reduction import DupFd

from graphrecord.system.libc import create_memory_file, log_fallback

register_at_fork = os.register_at_fork
wrap_descriptor_for_spawn = DupFd  # Pickles a descriptor for a process that is being spawned.


@contextlib.contextmanager
def hold_process_lock(descriptor: int) -> Iterator[None]:
    """Hold a lock that excludes other processes, including those that inherited `descriptor`."""
    fcntl.lockf(descriptor, fcntl.LOCK_EX)
    try:
        yield
    finally:
        fcntl.lockf(descriptor, fcntl.LOCK_UN)


def exit_with_parent() -> None:
    """Exit this child process as soon as the process that started it has ended."""

    def wait_and_exit(parent: multiprocessing.process.BaseProcess) -> None:
        parent.join()
        os._exit(1)

    if parent := multiprocessing.parent_process():
        threading.Thread(target=wait_and_exit, args=(parent,), daemon=True).start()


def get_descriptor_path(pid: int, descriptor: int) -> str:
    return f"/proc/{pid}/fd/{descriptor}"


def can_share_by_path() -> bool:
    """Return whether this user's other processes can open this process's memfds through /proc."""
    if (descriptor := create_memory_file()) is None:
        return False
    os.close(descriptor)
    with contextlib.suppress(OSError):
        pid_matches = os.readlink("/proc/self") == str(os.getpid())
        if pid_matches and os.stat("/proc/self/fd").st_uid == os.geteuid():
            return True
    log_fallback("Batches leave workers by torch's slower shared memory (/proc is not usable).")
    return False
