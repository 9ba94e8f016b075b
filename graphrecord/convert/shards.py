"""The last stage of a conversion: each task copies rows of task outputs into one shard."""

import contextlib
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

import numpy as np

from graphrecord.convert.task_outputs import read_output_index
from graphrecord.dataset_io.read.reader import Reader
from graphrecord.dataset_io.write.splice import splice_graphs
from graphrecord.dataset_io.write.staging import PartSlot
from graphrecord.errors import DataCorruptionError, GraphRecordError, MalformedError
from graphrecord.format.encode import FileEncoder, prepare_graph
from graphrecord.format.index import CHUNK_BYTES, Index
from graphrecord.format.record_layout import get_record_layout
from graphrecord.model.arrays import Array
from graphrecord.storage.entries import Entry
from graphrecord.storage.files import DataFile
from graphrecord.storage.names import TASK_GRAPHS_FILE
from graphrecord.storage.volume import Volume


class TaskOutputRows(NamedTuple):
    task_output: str
    rows: range | Array


class _OpenTaskOutput(NamedTuple):
    path: str
    file_index: Index
    file: DataFile


def plan_shards(
    volume: Volume, output_rows: list[TaskOutputRows], shard_bytes: int | None
) -> Iterator[list[TaskOutputRows]]:
    """Fill shards greedily, so that the result is independent of task output boundaries."""
    if shard_bytes is None:
        yield output_rows
        return
    shard: list[TaskOutputRows] = []
    remaining_bytes = shard_bytes
    indexes = volume.map_concurrently(
        lambda selection: read_output_index(volume, selection.task_output), output_rows
    )
    for (task_output, rows), index in zip(output_rows, indexes, strict=True):
        end_offsets = index.table.lengths[rows].cumsum(dtype=np.int64)
        start = consumed_bytes = 0
        while start < len(end_offsets):
            end = max(
                int(end_offsets.searchsorted(consumed_bytes + remaining_bytes, "right")),
                start + (not shard),
            )
            if end > start:
                shard.append(TaskOutputRows(task_output, rows[start:end]))
                remaining_bytes -= int(end_offsets[end - 1]) - consumed_bytes
                start, consumed_bytes = end, int(end_offsets[end - 1])
            else:
                yield shard
                shard, remaining_bytes = [], shard_bytes
    yield shard


@dataclass(frozen=True)
class GraphCopier:
    """Copies graphs from task outputs into new files, without decoding them where possible."""

    schema_bytes: bytes
    compress: bool
    volume: Volume

    def write_shard(self, slot: PartSlot, output_rows: list[TaskOutputRows]) -> None:
        def open_sequentially() -> Generator[tuple[_OpenTaskOutput, range | Array], None, None]:
            for task_output, rows in output_rows:
                with self.open_task_outputs([task_output]) as (open_output,):
                    yield open_output, rows

        with contextlib.closing(open_sequentially()) as selections, slot.create() as stream:
            index = self.copy_rows(selections, stream)
        slot.write_index(index)

    @contextlib.contextmanager
    def open_task_outputs(self, task_outputs: Sequence[str]) -> Iterator[list[_OpenTaskOutput]]:
        def open_output(task_output: str) -> _OpenTaskOutput:
            with self._delete_on_corruption(task_output):
                index = read_output_index(self.volume, task_output)
            local_copy = stack.enter_context(
                (Entry(self.volume, task_output) / TASK_GRAPHS_FILE).as_local_path()
            )
            return _OpenTaskOutput(task_output, index, DataFile(str(local_copy)))

        with contextlib.ExitStack() as stack:
            yield list(self.volume.map_concurrently(open_output, task_outputs))

    def copy_rows(
        self, selections: Iterable[tuple[_OpenTaskOutput, range | Array]], stream: IO[bytes]
    ) -> Iterable[Any]:
        """Write a complete file to `stream`, and return its encoded index."""
        record_layout = get_record_layout(self.schema_bytes)
        encoder = FileEncoder(stream.write, record_layout)
        for (task_output, index, file), selected_rows in selections:
            rows = np.asarray(selected_rows).tolist()
            with self._delete_on_corruption(task_output):
                if index.table.schema_bytes == self.schema_bytes:
                    splice_graphs(encoder, file, index, rows)
                else:  # The same fields in another order.
                    for graph in map(Reader(file.path).__getitem__, rows):
                        encoder.add(prepare_graph(record_layout, graph), CHUNK_BYTES, self.compress)
        encoder.finish()
        return encoder.encode_index()

    @contextlib.contextmanager
    def _delete_on_corruption(self, task_output: str) -> Iterator[None]:
        try:
            yield
        except (DataCorruptionError, MalformedError) as error:
            self.volume.remove_tree(task_output)
            raise GraphRecordError(
                f"{task_output}: this intermediate file was corrupt and has been deleted. "
                "Run the conversion again to recreate it."
            ) from error
