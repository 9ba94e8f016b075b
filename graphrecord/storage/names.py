"""File names of shards and of staged output."""

import os
import re
from collections.abc import Iterable
from typing import NamedTuple

STAGING_SUFFIX = ".partial"
PART_SUFFIX = ".part"
# Inside a staging directory. Hidden, so that globs do not match its contents.
WORK_DIRECTORY = ".work"
# A conversion writes each task's output to .work/pieces/NUMBER-KEY/graphs.
TASK_OUTPUTS_DIRECTORY, TASK_GRAPHS_FILE = "pieces", "graphs"
_SHARD_PATTERN = re.compile(r"(.*)-(\d{5,9})-of-(\d{5,9})((?:\.[^.]*)*)", re.DOTALL | re.ASCII)
LOCK = "lock"
READY = "ready"  # Marks output as complete.
PLACING = "placing"  # Marks the files with the output's final names as not yet complete.
_STAGED_PATTERN = re.compile(rf"{LOCK}(-\w+)?|\d+\{PART_SUFFIX}|({READY}|{PLACING})-\d+", re.ASCII)


class ShardName(NamedTuple):
    stem: str
    number: int
    total: int
    extension: str

    @property
    def dataset_name(self) -> str:
        """The name without the shard suffix, which refers to all shards."""
        return self.stem + self.extension

    def __str__(self) -> str:
        return f"{self.stem}-{self.number:05}-of-{self.total:05}{self.extension}"


def parse_shard(name: str) -> ShardName | None:
    match = _SHARD_PATTERN.fullmatch(name)
    return match and ShardName(match[1], int(match[2]), int(match[3]), match[4])


def filter_dataset_files(dataset_name: str, names: Iterable[str]) -> list[str]:
    """Return those of `names` that are the file `dataset_name` or one of its shards, sorted."""
    return sorted(
        name
        for name in names
        if name == dataset_name
        or ((shard := parse_shard(name)) and shard.dataset_name == dataset_name)
    )


def get_final_names(dataset_name: str, shard_count: int) -> list[str]:
    """Return the names of a dataset's files. `shard_count` is 0 for a single file."""
    stem, extension = os.path.splitext(dataset_name)
    return [str(ShardName(stem, n, shard_count, extension)) for n in range(shard_count)] or [
        dataset_name
    ]


def get_part_name(number: int) -> str:
    return f"{number:05}{PART_SUFFIX}"


def sort_by_number(staged_names: Iterable[str]) -> list[str]:
    """Sort parts or task outputs by their leading number, keeping one name per number."""
    numbered = {
        int(match[0]): name for name in sorted(staged_names) if (match := re.match("[0-9]+", name))
    }
    return [numbered[number] for number in sorted(numbered)]


def is_staged(name: str) -> bool:
    """Return whether a writer creates files called `name` in its staging directory."""
    return bool(_STAGED_PATTERN.fullmatch(name))


def get_marker_name(marker: str, shard_count: int) -> str:
    return f"{marker}-{shard_count}"


def get_marker_shard_count(marker: str, staged_names: Iterable[str]) -> int | None:
    """Return the shard count from the file name of a `marker`, or None if there is none."""
    matches = map(re.compile(rf"{marker}-(\d{{1,9}})", re.ASCII).fullmatch, staged_names)
    return next((int(match[1]) for match in matches if match), None)
