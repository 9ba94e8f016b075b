"""Encodes Graphs as frames."""

import functools
import struct
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any

import numpy as np

from graphrecord.errors import GraphRecordError
from graphrecord.format import chunks
from graphrecord.format.decode.rows import BufferSplitter
from graphrecord.format.index import CHUNKED, COMPRESSED, PLAIN, TableBuilder, encode_index
from graphrecord.format.index_columns import get_max_indexed_bytes, is_single_valued
from graphrecord.format.record_layout import (
    TAIL,
    TAIL_TAGS,
    TRAILER_BYTES,
    FrameLayout,
    RecordLayout,
    Sizes,
)
from graphrecord.format.record_pb2 import Chunk
from graphrecord.format.text import encode_text
from graphrecord.model.arrays import Array, as_byte_view, check_indices, to_numpy
from graphrecord.model.graph import Graph
from graphrecord.model.schema import FieldSpec
from graphrecord.model.values import create_field_error
from graphrecord.tfrecord.framing import FOOTER, HEADER, crc32c, encode_frame_header, mask_crc

_SMALL_FRAME_BYTES = 1 << 16
_WRITE_BLOCK_BYTES = 1 << 20  # Checksummed and written while still in the CPU's cache.
_ORDINAL_TAG, _PREVIOUS_TAG, _LAST_TAG = TAIL_TAGS
_TAIL_PREFIX = struct.Struct(TAIL.format[:-1])
_ARRAY, _HEADER_BYTES = np.ndarray, HEADER.size


# A validated graph's sizes, layout and values. Writing it can fail only with an I/O error.
PreparedGraph = tuple[Sizes, FrameLayout, list[Any]]


def prepare_graph(record_layout: RecordLayout, graph: Graph) -> PreparedGraph:
    """Revalidate `graph`, whose values may have been modified in place, and compute its layout."""
    field_values, set_sizes = graph._values, graph.sizes
    values, sizes = [], tuple(set_sizes.values())
    actual_shapes: list[Any] = []
    for name, dtype, is_index, spec in _get_field_tuples(record_layout):
        value = field_values[name]
        if dtype is None:
            actual_shapes.append((len(value),) if spec.dims else ())
            value = encode_text(spec, value)
            sizes += (len(value),)
        else:
            if type(value) is not _ARRAY:
                value = to_numpy(value)
            actual_shapes.append(
                value.shape if value.dtype is dtype or value.dtype == dtype else None
            )
            if is_index:
                check_indices(spec, value, set_sizes)
        values.append(value)
    frame_layout = record_layout.get_frame_layout(sizes)
    if actual_shapes != frame_layout.shapes:
        comparisons = zip(record_layout.schema, actual_shapes, frame_layout.shapes, strict=True)
        name = next(name for name, actual, expected in comparisons if actual != expected)
        raise create_field_error(name, "its shape or type changed after the Graph was made")
    return sizes, frame_layout, values


@functools.lru_cache(maxsize=8)
def _get_field_tuples(record_layout: RecordLayout) -> list[tuple[str, Any, bool, FieldSpec]]:
    """Return plain tuples, which unpack several times faster than FieldLayout. Text: dtype None."""
    return [
        (field.spec.name, None if field.is_text else field.dtype, bool(field.spec.into), field.spec)
        for field in record_layout.field_layouts
    ]


def compute_chunk_capacity(record_layout: RecordLayout, chunk_bytes: int) -> int:
    overhead = (
        HEADER.size + record_layout.head_bytes + chunks.MAX_CHUNK_HEADER_BYTES + TRAILER_BYTES
    )
    if chunk_bytes <= overhead:
        raise GraphRecordError(
            f"chunk_bytes={chunk_bytes:,} leaves no room for data: each frame of this schema "
            f"needs {overhead:,} bytes of metadata. Increase chunk_bytes."
        )
    return chunk_bytes - overhead


class FileEncoder:
    """Writes the frames of one file and accumulates its index.

    The last payload byte of a frame marks the end of the file, so that byte and the CRC after it
    are buffered until the next frame or `finish`.
    """

    def __init__(self, write: Callable[[Any], object], record_layout: RecordLayout) -> None:
        self._write, self._record_layout = write, record_layout
        self.table = TableBuilder(record_layout)
        specs = record_layout.schema.fields
        self.columns = {spec.name: bytearray() for spec in specs if is_single_valued(spec)}
        self._indexed_fields = [
            (field_index, self.columns[spec.name], get_max_indexed_bytes(spec))
            for field_index, spec in enumerate(specs)
            if spec.name in self.columns
        ]
        # The pending bytes, the head, each field's framing and value, and the tail.
        self._small_frame_buffers: list[Any] = [b""] * (2 * len(specs) + 3)
        self.file_bytes = 0
        self._pending_bytes = b""
        self._crc_before_mark = self._crc = 0

    def add(self, graph: PreparedGraph, chunk_bytes: int, compress: bool) -> None:
        sizes, frame_layout, values = graph
        start, frame_bytes, kind = self.file_bytes, frame_layout.frame_bytes, PLAIN
        if compress or frame_bytes > chunk_bytes:
            kind = COMPRESSED if compress else CHUNKED
            self._add_chunks(graph, compute_chunk_capacity(self._record_layout, chunk_bytes), kind)
        elif frame_bytes < _SMALL_FRAME_BYTES:
            # Equivalent to `add_frame`, with one copy, one checksum and one write.
            buffers = self._small_frame_buffers.copy()
            buffers[0], buffers[-1] = self._pending_bytes, self._encode_tail_prefix()
            buffers[1], *buffers[2:-1:2] = frame_layout.framing
            buffers[3:-1:2] = values
            try:
                frame = b"".join(buffers)
            except TypeError:  # An array is not contiguous.
                frame = b"".join(map(_to_bytes, buffers))
            self._write(frame)
            self._end_frame(crc32c(frame[len(buffers[0]) + _HEADER_BYTES :]), frame_bytes)
        else:
            prefix, *framing = frame_layout.framing
            parts = (part for pair in zip(framing, values, strict=True) for part in pair)
            self.add_frame(prefix, chain.from_iterable(map(_iter_blocks, parts)), frame_bytes)
        self.table.add(start, self.file_bytes - start, self._crc, kind, sizes)
        for field_index, column, max_bytes in self._indexed_fields:
            if frame_layout.lengths[field_index] <= max_bytes:
                column.extend(_to_bytes(values[field_index]))

    def _add_chunks(self, graph: PreparedGraph, capacity: int, kind: int) -> None:
        sizes, frame_layout, values = graph
        head, body_bytes = self._record_layout.encode_head(kind, sizes), frame_layout.body_bytes
        if kind == COMPRESSED and body_bytes <= capacity:
            chunk = Chunk(length=body_bytes)
            if data := chunks.compress_fields(
                chunk, self._record_layout, values, frame_layout.lengths
            ):
                self._add_chunk(head, chunk, [data], len(data))
                return
        body = BufferSplitter(buffer for value in values for buffer in _iter_blocks(value))
        for offset in range(0, body_bytes or 1, capacity):
            chunk = Chunk(offset=offset, length=min(capacity, body_bytes - offset))
            buffers = body.take(chunk.length)
            if kind == COMPRESSED:
                data = chunks.compress(chunk, b"".join(buffers))
                self._add_chunk(head, chunk, [data], len(data))
            else:
                self._add_chunk(head, chunk, buffers, chunk.length)

    def _add_chunk(
        self, head: bytes, chunk: Chunk, buffers: Iterable[Any], data_bytes: int
    ) -> None:
        prefix = head + chunks.encode_chunk_header(chunk, data_bytes)
        length = len(prefix) + data_bytes + TAIL.size
        self.add_frame(
            encode_frame_header(length) + prefix, buffers, HEADER.size + length + FOOTER.size
        )

    def add_frame(self, prefix: bytes, buffers: Iterable[Any], frame_bytes: int) -> None:
        """Write `prefix`, which includes the frame header, then `buffers`, then the record tail."""
        write = self._write
        write(self._pending_bytes + prefix)
        crc = crc32c(prefix[HEADER.size :])
        for buffer in buffers:
            crc = crc32c(buffer, crc)
            write(buffer)
        write(tail := self._encode_tail_prefix())
        self._end_frame(crc32c(tail, crc), frame_bytes)

    def _encode_tail_prefix(self) -> bytes:
        """Encode the record tail without its last byte."""
        ordinal = len(self.table.kinds)
        return _TAIL_PREFIX.pack(_ORDINAL_TAG, ordinal, _PREVIOUS_TAG, self._crc, _LAST_TAG)

    def _end_frame(self, crc: int, frame_bytes: int, last: bytes = b"\0") -> None:
        """Buffer the frame's last bytes. `crc` covers the payload except for its last byte."""
        self._crc_before_mark, self._crc = crc, mask_crc(crc32c(last, crc))
        self._pending_bytes = last + FOOTER.pack(self._crc)
        self.file_bytes += frame_bytes

    def end_graph(self, start: int, kind: int, sizes: Sizes) -> None:
        self.table.add(start, self.file_bytes - start, self._crc, kind, sizes)

    def finish(self, complete: bool = True) -> None:
        """Write the buffered bytes. With `complete=False` the file reads as valid but truncated."""
        if complete and self._pending_bytes:
            self._end_frame(self._crc_before_mark, 0, last=b"\1")
            self.table.crcs[-1] = self._crc
        self._write(self._pending_bytes)
        self._pending_bytes = b""

    def encode_index(self) -> Iterator[Any]:
        """Return the buffers of the finished file's index."""
        return encode_index(self.table.build(), self.columns)


def _to_bytes(value: Array | bytes) -> bytes:
    return value if isinstance(value, bytes) else value.tobytes()


def _iter_blocks(value: Array | bytes) -> Iterator[memoryview]:
    """Yield a value's C-order bytes in blocks, so that a strided array is never fully copied."""
    array = np.frombuffer(value, np.uint8) if isinstance(value, bytes) else value
    if array.flags.c_contiguous or array.nbytes <= _WRITE_BLOCK_BYTES:
        view = as_byte_view(np.ascontiguousarray(array))
        for start in range(0, len(view), _WRITE_BLOCK_BYTES):
            yield view[start : start + _WRITE_BLOCK_BYTES]
    elif len(array) == 1:
        yield from _iter_blocks(array[0])
    else:
        step = max(1, _WRITE_BLOCK_BYTES * len(array) // array.nbytes)
        for start in range(0, len(array), step):
            yield from _iter_blocks(array[start : start + step])
