"""CPU, memory and file descriptor limits of this process."""

import contextlib
import functools
import math
import os
import resource
from collections.abc import Iterator
from pathlib import Path

from graphrecord.errors import UnreadableError

PROC_DIRECTORY = Path("/proc/self")


def get_usable_core_count() -> int:
    """Return the number of cores in the affinity mask, capped by any cgroup CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([cores or 1, *_read_cpu_quotas(PROC_DIRECTORY)])


def get_max_open_files() -> int:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return 1 << 16 if limit == resource.RLIM_INFINITY else limit


def get_usable_memory() -> int:
    """Return the physical memory in bytes, capped by any cgroup memory limit."""
    return min(
        [
            os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
            *_read_memory_limits(PROC_DIRECTORY),
        ]
    )


@functools.cache
def _read_cpu_quotas(proc_directory: Path) -> list[int]:
    """Return each cgroup's CPU quota in cores. cgroup v1 stores quota and period in two files."""
    pairs = (
        _read_integers(cgroup, "cpu.max")
        or _read_integers(cgroup, "cpu.cfs_quota_us", "cpu.cfs_period_us")
        for cgroup in _find_cgroups(proc_directory, "cpu")
    )
    return [math.ceil(pair[0] / pair[1]) for pair in pairs if pair and pair[0] > 0]


@functools.cache
def _read_memory_limits(proc_directory: Path) -> list[int]:
    names = "memory.max", "memory.limit_in_bytes"
    return [
        n
        for cgroup in _find_cgroups(proc_directory, "memory")
        for name in names
        for n in _read_integers(cgroup, name)
    ]


def _read_integers(cgroup: Path, *names: str) -> list[int]:
    with contextlib.suppress(OSError, ValueError):  # The setting is absent or "max".
        return [int(word) for name in names for word in (cgroup / name).read_text().split()]
    return []


def _find_cgroups(proc_directory: Path, controller: str) -> Iterator[Path]:
    """Yield the directories of this process's cgroup and its ancestors: any may set a limit."""
    try:
        memberships = [line.split(":", 2) for line in _read_lines(proc_directory / "cgroup")]
        mounts = [line.split() for line in _read_lines(proc_directory / "mountinfo")]
    except OSError:
        return
    for _, controllers, cgroup in memberships:
        for _, _, _, root, mount_point, *_, filesystem_type, _, options in mounts:
            is_version_1 = controller in {*controllers.split(",")} & {*options.split(",")}
            if (filesystem_type == "cgroup2" and not controllers) or (
                filesystem_type == "cgroup" and is_version_1
            ):
                # A container sees only its subtree of the hierarchy.
                relative_path = (
                    Path(cgroup).relative_to(root) if Path(cgroup).is_relative_to(root) else Path()
                )
                yield from (
                    mount_point / directory for directory in (relative_path, *relative_path.parents)
                )


def _read_lines(path: Path) -> list[str]:
    return os.fsdecode(path.read_bytes()).splitlines()


def _get_allocation_limit() -> int:
    """Return the maximum size of a single allocation, in bytes."""
    setting = os.environ.get("GRAPHRECORD_MAX_BYTES")
    if setting is None:
        address_space_limit = resource.getrlimit(resource.RLIMIT_AS)[0]
        return (
            get_usable_memory()
            if address_space_limit < 0
            else min(address_space_limit, get_usable_memory())
        )
    if not setting.isdecimal():
        raise UnreadableError(f"GRAPHRECORD_MAX_BYTES must be a byte count, not {setting!r}.")
    return int(setting)


def exceeds_memory(nbytes: float) -> bool:
    return nbytes >= 1 << 20 and nbytes > _get_allocation_limit()


def require_memory(nbytes: float, description: str, advice: str = "") -> None:
    """Raise UnreadableError, naming `description`, if `nbytes` exceeds the memory limit."""
    if exceeds_memory(nbytes):
        limit = _get_allocation_limit()
        raise UnreadableError(
            f"{description} needs {nbytes / 2**30:,.3f} GiB, more than the limit of "
            f"{limit / 2**30:,.3f} GiB (the memory available, or GRAPHRECORD_MAX_BYTES). "
            f"{advice}".strip()
        )
