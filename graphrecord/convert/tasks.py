"""Groups items into tasks. The grouping does not depend on the number of workers."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

from graphrecord.convert.archives import MemberBundle
from graphrecord.convert.items import WorkEntries, compute_digest, fingerprint_paths
from graphrecord.convert.source import Item
from graphrecord.convert.task_outputs import (
    Task,
    TaskConfig,
)
from graphrecord.storage.entries import create_entry

# Input bytes per task: the minimum amortizes `fsync`; the maximum limits work lost on interruption.
MIN_TASK_BYTES, _MAX_TASK_BYTES = 1 << 20, 1 << 24
_TARGET_TASK_COUNT = 64
# Above 1 TB of input, tasks grow instead, because the driver reads the output of every task.
_MAX_TASK_COUNT = 1 << 16
_MAX_TASK_ITEMS = 2048


def plan_tasks(
    work_entries: WorkEntries,
    options: Mapping[str, Any],
    task_config: TaskConfig,
    task_output_directory: str,
    code_key: str | None,
) -> list[Task]:
    """`code_key` identifies the user's `read` and `featurise` functions; None without them."""
    settings = sorted((name, value) for name, value in options.items() if name != "read")
    file_fingerprints = [
        fingerprint_paths(create_entry(v))
        for _, v in settings
        if isinstance(v, str | Path) and os.path.isfile(v)
    ]
    labels_digest = task_config.labels and task_config.labels.digest
    reference_digest = task_config.reference and task_config.reference.digest
    shared_key = (
        version("graphrecord"),
        settings,
        file_fingerprints,
        task_config.compression,
        labels_digest,
        reference_digest,
        code_key,
    )
    # Round to a power of two, so that adding or removing an input rarely moves earlier boundaries.
    total_bytes = sum(entry.size for entry, _ in work_entries)
    target_bytes, bytes_at_max_count = (
        1 << (total_bytes // count).bit_length() for count in (_TARGET_TASK_COUNT, _MAX_TASK_COUNT)
    )
    min_bytes = MIN_TASK_BYTES if code_key is None else 1  # A user-defined function may be slow.
    tasks: list[Task] = []
    for group in _group_entries(
        work_entries, max(min(max(target_bytes, min_bytes), _MAX_TASK_BYTES), bytes_at_max_count)
    ):
        name = compute_digest(
            [
                shared_key,
                *(
                    (e.name, e.size, _get_entry_fingerprint(e), fingerprint)
                    for e, fingerprint in group
                ),
            ]
        )
        name = f"{len(tasks)}-{name}"
        tasks.append(
            Task(
                os.path.join(task_output_directory, name),
                [entry for entry, _ in group],
                task_config,
            )
        )
    return tasks


def _get_entry_fingerprint(entry: Item | MemberBundle) -> str:
    return (
        entry.fingerprint
        if isinstance(entry, Item)
        else hashlib.sha256(entry.serialized_members).hexdigest()
    )


def _group_entries(work_entries: WorkEntries, max_bytes: int) -> Iterator[WorkEntries]:
    group: WorkEntries = []
    group_bytes = 0
    for unsplit_entry, fingerprint in work_entries:
        entries: Iterable[Item | MemberBundle]
        entries = (
            unsplit_entry.split(max_bytes)
            if isinstance(unsplit_entry, MemberBundle)
            else [unsplit_entry]
        )
        for entry in entries:
            group.append((entry, fingerprint))
            group_bytes += entry.size
            if group_bytes >= max_bytes or len(group) == _MAX_TASK_ITEMS:
                yield group
                group, group_bytes = [], 0
    if group:
        yield group
