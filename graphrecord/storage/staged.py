"""The reader's view of a directory in which a writer is active or was interrupted.

`dataset_io/write/staging.py` describes the writer's side.
"""

import contextlib

from graphrecord.errors import GraphRecordError, IntegrityIssue
from graphrecord.format.index import INDEX_SUFFIX
from graphrecord.storage import names
from graphrecord.storage.entries import Entry
from graphrecord.storage.files import AccessDeniedError
from graphrecord.storage.names import PLACING, READY, STAGING_SUFFIX


class UnfinishedOutput(IntegrityIssue):
    """Output that is incomplete, as opposed to corrupt."""

    @classmethod
    def from_entry(cls, staging: Entry) -> IntegrityIssue:
        return cls(
            staging.path,
            "this output is unfinished: it is still being written, or its writer stopped early",
        )

    def to_error(self, advice: str = "") -> GraphRecordError:  # type: ignore[override]
        return GraphRecordError(
            f"{self}. Wait for it, run its command again or remove this directory. To read the "
            "rest meanwhile, list the finished files."
        )


def is_staging(directory: Entry) -> bool:
    """Return whether `directory` belongs to a writer, judging by its name and its contents."""
    if not directory.name.endswith(STAGING_SUFFIX) or not directory.is_dir():
        return False
    contents = [name for name in directory.list_directory() if not name.startswith(".")]
    return not contents or any(map(names.is_staged, contents))


def list_committed(directory: Entry) -> dict[str, Entry]:
    """Return a directory's entries by name, as they will be once committed output is moved.

    A staging directory is included only if its output is unfinished and replaces no dataset.
    """
    if is_staging(directory):
        return {}
    entries = directory.get_children()
    staging_directories = list(filter(is_staging, entries.values()))
    for staging in staging_directories:
        dataset_name, contents = staging.name.removesuffix(STAGING_SUFFIX), staging.get_children()
        shard_count = names.get_marker_shard_count(READY, contents)
        committed = shard_count is not None and shard_count <= len(contents) + len(entries)
        previous_files = names.filter_dataset_files(dataset_name, entries)
        if committed or names.get_marker_shard_count(PLACING, contents) is not None:
            for name in previous_files:
                del entries[name]
                entries.pop(name + INDEX_SUFFIX, None)
        if committed:
            for number, name in enumerate(names.get_final_names(dataset_name, shard_count or 0)):
                entries[name] = contents.get(names.get_part_name(number)) or directory / name
        if names.filter_dataset_files(dataset_name, entries):
            del entries[staging.name]
    return dict(sorted(entries.items())) if staging_directories else entries


def is_stable(file: Entry) -> bool:
    """Return whether no writer is replacing or moving `file`. Raises for a shard being moved."""
    if (shard := names.parse_shard(file.path)) and _is_being_moved(
        file.with_path(shard.dataset_name)
    ):
        # A shell glob may have matched only the shards that were already moved.
        raise GraphRecordError(
            f"{shard.dataset_name}: some shards are missing, because a writer is moving them or "
            "was "
            "interrupted while doing so. Pass this name instead of its shards."
        )
    return not _is_being_moved(file)


def _is_being_moved(dataset_path: Entry) -> bool:
    staging = dataset_path.with_path(dataset_path.path + STAGING_SUFFIX)
    # Explicit paths must work without list permission.
    with contextlib.suppress(AccessDeniedError):
        contents = staging.list_directory() if staging.is_dir() else {}
        return any(
            names.get_marker_shard_count(marker, contents) is not None
            for marker in (READY, PLACING)
        )
    return False


def find_unfinished_parts(staging: Entry) -> list[Entry]:
    """Return the data files that an interrupted writer left in `staging`."""
    contents = staging.list_directory()
    if names.get_marker_shard_count(READY, contents) is not None:
        dataset_path = staging.path.removesuffix(STAGING_SUFFIX)
        raise GraphRecordError(f"{staging}: this output is complete. Pass {dataset_path} instead.")
    # A conversion's parts are copies of its task outputs, and may cover only some of them.
    directory = staging / names.WORK_DIRECTORY / names.TASK_OUTPUTS_DIRECTORY
    task_outputs = [
        directory / n / names.TASK_GRAPHS_FILE
        for n in names.sort_by_number(directory.list_directory())
    ]
    parts = names.sort_by_number(name for name in contents if name.endswith(names.PART_SUFFIX))
    if found := list(filter(Entry.is_file, task_outputs)) or [staging / part for part in parts]:
        return found
    raise GraphRecordError(f"{staging}: it holds no graphs to recover.")
