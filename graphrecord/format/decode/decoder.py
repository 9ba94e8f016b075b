"""Decodes the graphs at given positions of a RowTable into validated Graphs or Columns."""

from itertools import accumulate
from typing import Any

import numpy as np

from graphrecord.errors import GraphRecordError, IntegrityIssue, MalformedError, UnreadableError
from graphrecord.format.chunks import MAX_COMPRESSION_RATIO
from graphrecord.format.decode.batch_reader import BatchReader
from graphrecord.format.decode.blocks import run_blocks, split_frame
from graphrecord.format.decode.copies import ReadPlanner
from graphrecord.format.decode.rows import Row, RowTable
from graphrecord.format.decode.unpack import read_chunked_graph
from graphrecord.format.index import LOST, PLAIN
from graphrecord.format.record_layout import TRAILER_BYTES, FrameLayout, RecordLayout
from graphrecord.format.text import decode_text
from graphrecord.model.arrays import Array, check_indices
from graphrecord.model.graph import Graph, unchecked_graph
from graphrecord.model.schema import Schema
from graphrecord.system.limits import require_memory
from graphrecord.tfrecord.framing import FOOTER, FRAMING_BYTES, HEADER, crc32c
from graphrecord.tfrecord.scanner import (
    INDEX_MISMATCH,
    TRUNCATED_FRAME,
    create_memory_error,
    parse_frame_length,
    validate_frame_crc,
)
from graphrecord.threads import get_thread_count

# Below this size, reading a whole record and copying its fields is faster than a vectored read.
_SMALL_RECORD_BYTES = 48 << 10
_SMALL_BODY_BYTES = 128 << 10  # The same limit for a chunked graph.


class Decoder:
    """Decodes the fields in `schema`, a subset of the stored fields, and checksums every byte.

    Corrupt data raises DataCorruptionError. File system errors propagate unchanged.
    """

    def __init__(self, table: RowTable, record_layout: RecordLayout, schema: Schema) -> None:
        self.table, self.record_layout, self.schema = table, record_layout, schema
        self._planner, names = ReadPlanner(record_layout, schema), set(schema)
        self._selected_fields = [
            (index, field.spec.name, None if field.is_text else field.dtype)
            for index, field in enumerate(record_layout.field_layouts)
            if field.spec.name in names
        ]
        self._checked_fields = self._planner.checked_fields

    def create_batch_reader(self, positions: Array) -> BatchReader:
        return BatchReader(self._planner, self.table.get_rows(positions), self.read_graph)

    def read_graph(self, position: int) -> Graph:
        """Decode one graph without the batch planner, which would cost more than the read."""
        row = self.table.get_row(position)
        try:
            frame_layout = self.record_layout.get_frame_layout(row.sizes)
            if row.kind == PLAIN and row.length < _SMALL_RECORD_BYTES:
                values = self._read_and_copy(row, frame_layout)
            else:
                values = self._read_in_place(row, frame_layout)
            sizes = frame_layout.sizes.copy()
            for field_layout in self._checked_fields:
                spec = field_layout.spec
                if spec.into:
                    check_indices(spec, values[spec.name], sizes)
                else:
                    count: Any = sizes[spec.sets[0]] if spec.sets else next(iter(spec.dims), None)
                    values[spec.name] = decode_text(spec, values[spec.name], count)
        except UnreadableError:
            raise
        except MemoryError:
            raise create_memory_error(f"{row.source.path}: record {row.record:,}") from None
        except GraphRecordError as error:
            cause = str(error).rstrip(".")
            raise IntegrityIssue(
                row.source.path, cause, row.record, row.offset
            ).to_error() from None
        return unchecked_graph(self.schema, sizes, values)

    def _read_and_copy(self, row: Row, frame_layout: FrameLayout) -> dict[str, Any]:
        frame = row.source.read(row.offset, row.length)
        if len(frame) < row.length:
            raise MalformedError(TRUNCATED_FRAME)
        crc = crc32c(memoryview(frame)[HEADER.size : -FOOTER.size])
        _check_plain_frame(row, frame_layout, frame, crc, frame)
        return self._copy_fields(bytearray(frame), frame_layout.offsets, frame_layout)

    def _copy_fields(
        self, data: bytearray, offsets: list[int], frame_layout: FrameLayout
    ) -> dict[str, Any]:
        values: dict[str, Any] = {}
        shapes, lengths = frame_layout.shapes, frame_layout.lengths
        for index, name, dtype in self._selected_fields:
            # Slicing a bytearray makes an aligned copy, twice as fast as NumPy.
            field = data[(offset := offsets[index]) : offset + lengths[index]]
            values[name] = field if dtype is None else np.ndarray(shapes[index], dtype, field)
        return values

    def _read_in_place(self, row: Row, frame_layout: FrameLayout) -> dict[str, Any]:
        if row.kind == LOST:
            raise MalformedError("the graph is lost to data corruption")
        is_plain = row.kind == PLAIN
        if frame_layout.body_bytes > row.length * MAX_COMPRESSION_RATIO or (
            is_plain and row.length != frame_layout.frame_bytes
        ):
            raise MalformedError(INDEX_MISMATCH)
        require_memory(frame_layout.body_bytes, f"{row.source.path}: record {row.record:,}")
        if row.length >= _SMALL_RECORD_BYTES:  # It may take several reads.
            row.source.prefetch_range(row.offset, row.length)
        if not is_plain and frame_layout.body_bytes < _SMALL_BODY_BYTES:
            body = bytearray(frame_layout.body_bytes)
            read_chunked_graph(self.record_layout, row, [memoryview(body)], 1)
            return self._copy_fields(body, [0, *accumulate(frame_layout.lengths)], frame_layout)
        values: dict[str, Any] = {}
        fields: list[Any] = frame_layout.lengths.copy()
        shapes = frame_layout.shapes
        for index, name, dtype in self._selected_fields:
            data = np.empty(fields[index], np.uint8)
            values[name] = data if dtype is None else np.ndarray(shapes[index], dtype, data)
            fields[index] = data.data
        if not is_plain:
            read_chunked_graph(self.record_layout, row, fields, get_thread_count())
            return values
        prefix, suffix = bytearray(len(frame_layout.framing[0])), bytearray(TRAILER_BYTES)
        buffers: list[Any] = [memoryview(prefix), *[memoryview(suffix)] * (2 * len(fields) + 1)]
        buffers[1:-1:2] = [memoryview(bytearray(framing)) for framing in frame_layout.framing[1:]]
        buffers[2:-1:2] = fields
        blocks = split_frame((row.source, row.offset, row.length), buffers)
        (crc,) = run_blocks(blocks, get_thread_count())
        _check_plain_frame(row, frame_layout, prefix, crc, suffix)
        return values


def _check_plain_frame(
    row: Row, frame_layout: FrameLayout, prefix: Any, crc: int, suffix: Any
) -> None:
    """Check a plain frame's first and last bytes and its computed payload `crc` against `row`."""
    matches_index = prefix.startswith(frame_layout.head) and row.length == frame_layout.frame_bytes
    if not matches_index and parse_frame_length(prefix) + FRAMING_BYTES != row.length:
        raise MalformedError(INDEX_MISMATCH)
    if validate_frame_crc(suffix, crc) != row.crc or not matches_index:
        raise MalformedError(INDEX_MISMATCH)
