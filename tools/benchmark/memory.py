"""Measures the memory of a job, including its DataLoader workers."""

import gc
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

SAMPLE_INTERVAL_SECONDS = 0.01


def read_proc_bytes(pid: int | str, file: str, *keys: str) -> int:
    """Return the sum in bytes of the entries `keys` in /proc/`pid`/`file`."""
    lines = (line.split() for line in Path(f"/proc/{pid}/{file}").read_text().splitlines())
    return 1024 * sum(int(words[1]) for words in lines if words[0].rstrip(":") in keys)


def get_process_tree_bytes(root: psutil.Process) -> int:
    """Return the anonymous and shared PSS of `root` and its descendants, without mapped files."""
    total = 0
    for process in (root, *root.children(recursive=True)):
        with suppress(ProcessLookupError, FileNotFoundError):
            total += read_proc_bytes(process.pid, "smaps_rollup", "Pss_Anon", "Pss_Shmem")
    return total


def get_parent_tree_bytes() -> int:
    """Return the memory of the parent's process tree.

    PSS counts each page exactly once only if it includes the parent, which forked this process.
    """
    return get_process_tree_bytes(psutil.Process(psutil.Process().ppid()))


def measure_baseline_bytes() -> int:
    gc.freeze()  # otherwise a collection would copy the pages shared with the fork server
    return get_parent_tree_bytes()


def measure_peak_bytes(function: Callable[[], object]) -> int:
    """Return the peak of `get_parent_tree_bytes` while `function` runs.

    The other jobs must be idle. Sampling adds overhead, so do not also time `function`.
    """
    samples, done, current_process = [], threading.Event(), psutil.Process()

    def sample_memory() -> None:
        while not done.wait(SAMPLE_INTERVAL_SECONDS):
            samples.append(get_process_tree_bytes(current_process))

    sampler = threading.Thread(target=sample_memory)
    sampler.start()
    try:
        function()
    finally:
        done.set()
        sampler.join()
    return get_parent_tree_bytes() + max(
        0, max(samples, default=0) - get_process_tree_bytes(current_process)
    )


def start_peak_tracking() -> Callable[[], int]:
    """Reset the peak RSS, and return a function that returns the peak above the current RSS."""
    Path("/proc/self/clear_refs").write_text("5")
    initial_bytes = read_proc_bytes("self", "status", "VmRSS")
    return lambda: read_proc_bytes("self", "status", "VmHWM") - initial_bytes
