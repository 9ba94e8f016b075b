"""Rejects an id that two inputs produce, since the inputs are most likely duplicates."""

from collections.abc import Collection, Iterable, Iterator
from itertools import islice

import numpy as np

from graphrecord.convert.archives import MemberBundle
from graphrecord.convert.source import Item, hash_ids
from graphrecord.convert.task_outputs import Task, iter_items, read_task_result
from graphrecord.errors import GraphRecordError

ItemIds = Iterator[tuple[str, Item]]


def find_duplicate_hashes(hashes: bytearray) -> set[bytes]:
    """Return the hashes that occur more than once. Sorts in place, as they may take gigabytes."""
    sorted_hashes = np.frombuffer(hashes, np.uint64)
    sorted_hashes.sort()
    return {value.tobytes() for value in sorted_hashes[1:][sorted_hashes[1:] == sorted_hashes[:-1]]}


def iter_file_name_ids(entries: list[Item | MemberBundle], hashes: bytearray) -> ItemIds:
    """Yield ids derived from file names, to detect duplicates before any conversion work.

    `hashes` contains the hashes of the bundles' ids. Only ids with a duplicate hash are yielded.
    """
    hashes += hash_ids(entry.id for entry in entries if isinstance(entry, Item) and entry.id)
    if duplicate_hashes := find_duplicate_hashes(hashes):
        yield from (
            (i.id, i) for i in iter_items(entries) if i.id and hash_ids([i.id]) in duplicate_hashes
        )
    hashes.clear()


def iter_converted_ids(
    tasks: Iterable[Task], task_outputs: Iterable[str], duplicate_ids: Collection[str]
) -> ItemIds:
    for task, task_output in zip(tasks, task_outputs, strict=True) if duplicate_ids else ():
        task_result = read_task_result(task.config.volume, task_output)
        ids = iter(task_result.ids)
        for item, count in zip(iter_items(task.entries), task_result.id_counts, strict=True):
            yield from (
                (graph_id, item) for graph_id in islice(ids, count) if graph_id in duplicate_ids
            )


def reject_duplicate_ids(item_ids: ItemIds) -> None:
    first_items: dict[str, Item] = {}
    duplicate_items: dict[str, Item] = {}
    for graph_id, item in item_ids:
        if first_items.setdefault(graph_id, item).origin != item.origin:
            duplicate_items.setdefault(graph_id, item)
    for graph_id, item in duplicate_items.items():
        count_note = (
            f", and {len(duplicate_items) - 1:,} more id(s) repeat"
            if len(duplicate_items) > 1
            else ""
        )
        raise GraphRecordError(
            f"{first_items[graph_id].name} and {item.name} both have the id {graph_id!r}"
            f"{count_note}. Select one of each with a glob such as 'DIRECTORY/*.cif' or with "
            "--list-file, pass --id-from-directory if only their directories name them, or pass "
            "--allow-repeated-ids to keep both."
        )
