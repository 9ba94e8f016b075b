"""Decodes many encoded graphs at once.

A *cell* is one field of one graph, numbered in a flattened [graph, field] array, and a *segment* is
a cell that is encoded and not empty. Segments are sorted so that those with the same conversion are
adjacent. The number of NumPy calls then depends only on the number of distinct conversions.
"""

import functools
from collections import Counter
from itertools import accumulate, groupby, repeat
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from graphrecord.errors import MalformedError
from graphrecord.format.field_encoding.content import (
    DELTA,
    LENGTH_MISMATCH,
    MAX_EXPONENT,
    MAX_PLANE_COUNT,
    NARROW,
    PATCH,
    RAW,
    REFERENCE,
    Content,
    RowType,
    convert_integers,
    get_row_types,
    parse_table,
)
from graphrecord.format.field_encoding.decode import (
    BAD_PATCHES,
    BAD_REFERENCE,
    INT32,
    join_planes,
    locate_patches,
)
from graphrecord.format.record_layout import RecordLayout
from graphrecord.model.arrays import Array, compute_offsets
from graphrecord.model.buffers import get_private_pool
from graphrecord.system.copying import CopyList, get_address, scatter
from graphrecord.tfrecord.framing import view_at_byte_offsets

_BYTE = np.dtype(np.uint8)
_PLANE_INDICES = np.arange(MAX_PLANE_COUNT)
_MAX_LOOPED_COLUMNS = 4
_NO_INTEGERS = 1 << 62  # As `bytes_per_integer`, it makes any length 0 integers.


class _Conversion(NamedTuple):
    """How integers become values. A reference has the method and exponent of its source."""

    row_type: RowType
    method: int
    exponent: int
    is_reference: bool

    @property
    def delta_columns(self) -> int:
        """The number of integers in a row of deltas, or 0 if the integers are not deltas."""
        return 1 if self.is_reference else self.row_type.length * (self.method == DELTA)


class _CompiledEntry(NamedTuple):
    bytes_per_integer: int = _NO_INTEGERS
    conversion_index: int = 0
    plane_count: int = 0
    source_distance: int = 0  # The index of a reference's source field minus its own.


class _Group(NamedTuple):
    """The segments with one conversion, and their ranges in the integers and the value bytes."""

    segments: slice
    integers: slice
    value_bytes: slice


@functools.lru_cache(maxsize=64)
def _list_conversions(record_layout: RecordLayout) -> list[_Conversion]:
    """Return every conversion that the schema allows, in the order of the segments."""
    conversions = [
        _Conversion(row_type, method, exponent, is_reference)
        for row_type in dict.fromkeys(filter(None, get_row_types(record_layout)))
        for method in (NARROW, DELTA)
        for exponent in range(1 + MAX_EXPONENT * (row_type.dtype.kind == "f"))
        for is_reference in (False, True)
    ]
    return sorted(conversions, key=attrgetter("delta_columns"))


@functools.lru_cache(maxsize=1 << 12)
def _compile_table(record_layout: RecordLayout, table: bytes) -> bytes:
    """Validate `table`, and return a `_CompiledEntry` for each field as int64 values."""
    entries, conversions = parse_table(record_layout, table), _list_conversions(record_layout)
    compiled = [_CompiledEntry()] * len(entries)
    for index, row_type in enumerate(get_row_types(record_layout)):
        method, plane_count, parameter = entries[index]
        if row_type and method != RAW:
            source = parameter if (is_reference := method == REFERENCE) else index
            source_method, _, exponent = entries[source]
            compiled[index] = _CompiledEntry(
                row_type.nbytes if is_reference else row_type.dtype.itemsize,
                conversions.index(_Conversion(row_type, source_method, exponent, is_reference)),
                plane_count,
                source - index,
            )
    return np.array(compiled, np.int64).tobytes()


class _Segments:
    """The positions of a batch's segments in its buffers of integers and of values."""

    def __init__(self, record_layout: RecordLayout, tables: Any, lengths: Array) -> None:
        compiled = b"".join(map(_compile_table, repeat(record_layout), tables))
        columns = np.frombuffer(compiled, np.int64).reshape(len(lengths), -1).T
        bytes_per_integer, conversion_indices, self.plane_counts, self.source_distances = columns
        # These arrays have an item for each cell.
        self.lengths, self.integer_counts = lengths, lengths // bytes_per_integer
        self.value_offsets = np.full(len(lengths), -1)  # Negative if the cell is no segment.
        # These have an item for each segment.
        self.stored_cells = self.integer_counts.nonzero()[0]
        conversion_indices = conversion_indices[self.stored_cells]
        self.order = conversion_indices.argsort(kind="stable")
        self.cells = self.stored_cells[self.order]
        self.integer_offsets = compute_offsets(self.integer_counts[self.cells])
        value_offsets = compute_offsets(lengths[self.cells])
        self.value_offsets[self.cells] = value_offsets[:-1]
        self.value_bytes = value_offsets.item(-1)
        conversions, stop = _list_conversions(record_layout), 0
        self.groups: dict[_Conversion, _Group] = {}
        for conversion_index, count in sorted(Counter(conversion_indices.tolist()).items()):
            start, stop = stop, stop + count
            self.groups[conversions[conversion_index]] = _Group(
                slice(start, stop),
                slice(self.integer_offsets.item(start), self.integer_offsets.item(stop)),
                slice(value_offsets.item(start), value_offsets.item(stop)),
            )


def decode_batch(
    record_layout: RecordLayout, contents: list[Content], sizes: Array, destinations: CopyList
) -> None:
    """Decode graphs whose [size, graph] array is `sizes`, and copy them to `destinations`.

    `destinations` covers the bodies in order, and none of its ranges spans two fields. It is not
    written to unless all `contents` are valid.
    """
    tables, plane_buffers, patch_buffers, raw_buffers = zip(*contents, strict=True)
    lengths = record_layout.compute_length_matrix(sizes)
    segments = _Segments(record_layout, tables, lengths.ravel())
    plane_lengths = (segments.plane_counts * segments.integer_counts).reshape(lengths.shape).sum(1)
    raw_lengths = lengths.sum(1, where=segments.value_offsets.reshape(lengths.shape) < 0)
    if (plane_lengths.tolist(), raw_lengths.tolist()) != (
        list(map(len, plane_buffers)),
        list(map(len, raw_buffers)),
    ):
        raise MalformedError(LENGTH_MISMATCH)
    values = _decode_segments(segments, plane_buffers)
    if any(map(len, patch_buffers)):
        _apply_patches(segments, patch_buffers, lengths.sum(1), values)
    # Sort the destinations like their bytes: the raw fields in stored order, then the segments.
    range_cells = segments.lengths.cumsum().searchsorted(destinations[:, 1].cumsum())
    source_offsets = segments.value_offsets[range_cells]
    destinations = destinations.take(source_offsets.argsort(kind="stable"), 0)
    raw_range_count = np.count_nonzero(source_offsets < 0)
    scatter(memoryview(bytearray().join(raw_buffers)), destinations[:raw_range_count])
    scatter(values.data, destinations[raw_range_count:])


def _decode_segments(segments: _Segments, plane_buffers: Any) -> Array:
    """Return the value bytes of all segments, before patches."""
    count = segments.integer_offsets.item(-1)
    plane_counts = segments.plane_counts[segments.cells].tolist()
    plane_count = max([1, *plane_counts])
    deltas, sums, values, planes = _allocate_buffers(
        *[INT32.itemsize * count] * 2, segments.value_bytes, plane_count * count
    )
    deltas = deltas.view(INT32)
    sums = sums.view(INT32)
    planes = planes.view(np.int8).reshape(plane_count, count)
    _scatter_planes(segments, plane_buffers, planes)
    for column_count, members in groupby(segments.groups, attrgetter("delta_columns")):
        groups = {conversion: segments.groups[conversion] for conversion in members}
        first, *_, last = 2 * [*groups.values()]
        span = slice(first.integers.start, last.integers.stop)
        segment_span = slice(first.segments.start, last.segments.stop)
        integers = planes[0]
        if (used_planes := max([1, *plane_counts[segment_span]])) > 1 or column_count:
            join_planes(planes[:used_planes, span], (integers := deltas)[span])
        if column_count:
            first_rows = (segments.integer_offsets[segment_span] - span.start) // column_count
            _accumulate_rows(
                deltas[span].reshape(-1, column_count), first_rows, (integers := sums)[span]
            )
        for conversion, group in groups.items():
            if not conversion.is_reference:
                out = values[group.value_bytes].view(conversion.row_type.dtype)
                convert_integers(integers[group.integers], conversion.exponent, out)
    for conversion, group in segments.groups.items():
        if conversion.is_reference:
            _copy_referenced_rows(segments, conversion, sums[group.integers], values)
    return values


def _allocate_buffers(*lengths: int) -> list[Array]:
    """Return aligned byte arrays that share one pooled allocation."""
    *offsets, total = accumulate((length + -length % 64 for length in lengths), initial=0)
    memory = get_private_pool().allocate((total,), _BYTE)
    return [memory[start : start + length] for start, length in zip(offsets, lengths, strict=True)]


def _scatter_planes(segments: _Segments, plane_buffers: Any, planes: Array) -> None:
    """Fill the [plane, integer] array `planes`, with zeros for the planes that a segment lacks."""
    cells = segments.stored_cells
    addresses = np.empty_like(cells)
    addresses[segments.order] = segments.integer_offsets[:-1] + get_address(planes)
    indices, plane_indices = (segments.plane_counts[cells, None] > _PLANE_INDICES).nonzero()
    byte_ranges = np.empty((len(indices), 2), np.int64)
    byte_ranges[:, 0] = addresses[indices] + plane_indices * planes.shape[1]
    byte_ranges[:, 1] = segments.integer_counts[cells[indices]]
    planes.fill(0)
    scatter(memoryview(bytearray().join(plane_buffers)), byte_ranges)


def _accumulate_rows(deltas: Array, first_rows: Array, out: Array) -> None:
    """Set `out` to cumulative sums of the rows of `deltas`, restarting at `first_rows`."""
    # Cancel each segment's total in the next one, so that one cumulative sum serves them all.
    deltas[first_rows[1:]] -= np.add.reduceat(deltas, first_rows, dtype=INT32)[:-1]
    sums = out.reshape(deltas.shape)
    if deltas.shape[1] > _MAX_LOOPED_COLUMNS:
        np.add.accumulate(deltas, 0, INT32, sums)
    else:  # NumPy releases the GIL for a long vector, but not for a narrow matrix.
        for column in range(deltas.shape[1]):
            np.add.accumulate(deltas[:, column], 0, INT32, sums[:, column])


def _copy_referenced_rows(
    segments: _Segments, conversion: _Conversion, row_indices: Array, values: Array
) -> None:
    group, row_type = segments.groups[conversion], conversion.row_type
    cells = segments.cells[group.segments]
    source_cells = cells + segments.source_distances[cells]
    starts = segments.integer_offsets[group.segments] - group.integers.start
    max_indices = np.maximum.reduceat(row_indices.view(np.uint32), starts)
    if (max_indices >= segments.lengths[source_cells] // row_type.nbytes).any():
        raise MalformedError(BAD_REFERENCE)
    source_bytes = segments.groups[conversion._replace(is_reference=False)].value_bytes
    first_rows = (segments.value_offsets[source_cells] - source_bytes.start) // row_type.nbytes
    source_indices = first_rows.repeat(segments.integer_counts[cells])
    source_indices += row_indices
    source, target = (
        values[byte_range].view(row_type.dtype).reshape(-1, row_type.length)
        for byte_range in (source_bytes, group.value_bytes)
    )
    source.take(source_indices, 0, target, "clip")  # The default mode copies `target`.


def _apply_patches(
    segments: _Segments, patch_buffers: Any, body_lengths: Array, values: Array
) -> None:
    patches = np.frombuffer(b"".join(patch_buffers), PATCH)
    counts = [len(buffer) // PATCH.itemsize for buffer in patch_buffers]
    if (patches["offset"] >= body_lengths.repeat(counts)).any():
        raise MalformedError(BAD_PATCHES)
    offsets = compute_offsets(body_lengths)[:-1].repeat(counts) + patches["offset"]
    cells, offsets = locate_patches(offsets, segments.lengths, segments.value_offsets >= 0)
    view_at_byte_offsets(values, "<u4")[segments.value_offsets[cells] + offsets] = patches["word"]
