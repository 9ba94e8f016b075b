"""--shuffle: an external shuffle that repartitions the task outputs into a random order.

Each graph's output position depends only on the seed and the graph count. A partition is a range of
positions and the files that contain them. Each round splits every partition of several files into
smaller partitions, so a task reads and writes at most `MAX_FAN_OUT` files, whatever their total.
"""

import math
import os
import uuid
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from graphrecord.convert.shards import GraphCopier, TaskOutputRows
from graphrecord.convert.workers import ProgressFactory, TaskRunner
from graphrecord.format.index import INDEX_SUFFIX, narrow_dtype
from graphrecord.model.arrays import Array
from graphrecord.randomness import Permutation, derive_key
from graphrecord.storage.names import TASK_GRAPHS_FILE

MAX_FAN_OUT = 64
_POSITIONS_FILE = "places"


class _ShuffleFile(NamedTuple):
    """A repartitioned file stores its positions on disk; a task output has an `input_range`."""

    path: str
    input_range: range | None = None  # indices of its graphs in input order


class _ShufflePartition(NamedTuple):
    positions: range
    files: list[_ShuffleFile]


@dataclass(frozen=True)
class _Repartitioner:
    copier: GraphCopier
    scratch_directory: str
    graph_count: int
    seed: int

    def get_positions(self, file: _ShuffleFile) -> Array:
        if file.input_range is None:
            stored = self.copier.volume.read(os.path.join(file.path, _POSITIONS_FILE))
            return np.frombuffer(stored, np.int64)
        order = Permutation(self.graph_count, derive_key("stored order", self.seed))
        return order[np.arange(file.input_range.start, file.input_range.stop)].astype(np.int64)

    def repartition(
        self, files: list[_ShuffleFile], ranges: list[range]
    ) -> list[_ShuffleFile | None]:
        """For each range of positions, write a file of the graphs in it (None if it has none)."""
        volume, new_files = self.copier.volume, list[_ShuffleFile | None]()
        positions = list(volume.map_concurrently(self.get_positions, files))
        with self.copier.open_task_outputs([file.path for file in files]) as open_files:
            for position_range in ranges:
                rows = [
                    np.flatnonzero((p >= position_range.start) & (p < position_range.stop))
                    for p in positions
                ]
                if not any(map(len, rows)):
                    new_files.append(None)
                    continue
                volume.make_directory(
                    directory := os.path.join(self.scratch_directory, uuid.uuid4().hex)
                )
                # No fsync: a resumed conversion does not reuse these files.
                with volume.create(path := os.path.join(directory, TASK_GRAPHS_FILE)) as stream:
                    index = self.copier.copy_rows(zip(open_files, rows, strict=True), stream)
                with volume.create(path + INDEX_SUFFIX) as stream:
                    stream.writelines(index)
                with volume.create(os.path.join(directory, _POSITIONS_FILE)) as stream:
                    stream.writelines(
                        p[file_rows].tobytes() for p, file_rows in zip(positions, rows, strict=True)
                    )
                new_files.append(_ShuffleFile(directory))
        return new_files


def shuffle_task_outputs(
    task_outputs: list[TaskOutputRows],
    seed: int,
    copier: GraphCopier,
    scratch_directory: str,
    run_tasks: TaskRunner,
    progress: ProgressFactory,
) -> list[TaskOutputRows]:
    """Shuffle `task_outputs` into new files, and return their rows in output order."""
    volume, ends = copier.volume, [0, *accumulate(len(rows) for _, rows in task_outputs)]
    repartitioner = _Repartitioner(copier, scratch_directory, ends[-1], seed)
    initial_files = zip(task_outputs, pairwise(ends), strict=True)
    partitions = [
        _ShufflePartition(
            range(ends[-1]),
            [_ShuffleFile(file, range(*bounds)) for (file, _), bounds in initial_files],
        )
    ]
    while (max_file_count := max(len(partition.files) for partition in partitions)) > 1:
        # Minimize the number of rounds, then maximize the number of tasks.
        round_count = math.ceil(math.log(max_file_count, MAX_FAN_OUT))
        fan_out = min(math.ceil(max_file_count ** (1 / round_count)), MAX_FAN_OUT)
        plan = [
            (_split_range(partition.positions, fan_out), _group_files(partition.files, fan_out))
            for partition in partitions
        ]
        new_files = run_tasks(
            partial(repartitioner.repartition, g, ranges) for ranges, groups in plan for g in groups
        )
        obsolete_paths = [
            file.path
            for partition in partitions
            for file in partition.files
            if file.input_range is None
        ]
        partitions = []
        with progress("Shuffling", len(plan)) as advance:
            for ranges, groups in plan:
                for positions, *files in zip(
                    ranges, *(next(new_files) for _ in groups), strict=True
                ):
                    partitions.append(_ShufflePartition(positions, list(filter(None, files))))
                advance(1)
        list(volume.map_concurrently(volume.remove_tree, obsolete_paths))
    final_files = [partition.files[0] for partition in partitions]
    rows = volume.map_concurrently(
        lambda file: narrow_dtype(repartitioner.get_positions(file).argsort()), final_files
    )
    return list(map(TaskOutputRows, (file.path for file in final_files), rows))


def _split_range(positions: range, part_count: int) -> list[range]:
    ends = (len(positions) * part // part_count for part in range(part_count + 1))
    return [positions[start:end] for start, end in pairwise(ends) if end > start]


def _group_files(files: list[_ShuffleFile], size: int) -> list[list[_ShuffleFile]]:
    return [files[start : start + size] for start in range(0, len(files), size)]
