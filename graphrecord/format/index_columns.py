"""Field values duplicated in the index, so that building a table of graphs reads no records."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from graphrecord.errors import MalformedError
from graphrecord.format.record_layout import MAX_GRAPH_BYTES, FieldLayout
from graphrecord.format.text import decode_text_column, encode_text, split_bytes
from graphrecord.model.arrays import Array, expand_ranges, get_numpy_dtype
from graphrecord.model.columns import get_packed_shape
from graphrecord.model.schema import FieldSpec

MAX_INDEXED_TEXT_BYTES = 256
_VALUES_PER_STEP = 1 << 14  # Values per step. Temporary arrays take 16 bytes per byte of text.


class TextColumn:
    """Many encoded text values in one contiguous buffer, without a Python object per value."""

    def __init__(self, data: Array, lengths: Array) -> None:
        self.data = data
        offset_dtype = np.uint32 if len(data) < 1 << 31 else np.int64
        self.bounds: Array = np.zeros(len(lengths) + 1, offset_dtype)
        np.cumsum(lengths, dtype=self.bounds.dtype, out=self.bounds[1:])

    @classmethod
    def from_bytes_list(cls, encoded: Sequence[bytes]) -> "TextColumn":
        lengths = np.fromiter(map(len, encoded), np.int64, len(encoded))
        return cls(np.frombuffer(b"".join(encoded), np.uint8), lengths)

    def __len__(self) -> int:
        return len(self.bounds) - 1

    @property
    def lengths(self) -> Array:
        return np.diff(self.bounds)

    def __getitem__(self, rows: Array | slice) -> "TextColumn":
        if isinstance(rows, slice):
            start, stop, _ = rows.indices(len(self))
            bounds = self.bounds[start : stop + 1]
            return TextColumn(self.data[bounds[0] : bounds[-1]], np.diff(bounds))
        if len(rows) > _VALUES_PER_STEP:
            parts = [
                self[rows[offset : offset + _VALUES_PER_STEP]]
                for offset in range(0, len(rows), _VALUES_PER_STEP)
            ]
            return concatenate_columns(parts)  # type: ignore[return-value]
        starts = self.bounds[rows].astype(np.int64)
        lengths = self.bounds[1:][rows] - starts
        return TextColumn(self.data[expand_ranges(starts, lengths)], lengths)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, TextColumn):
            return NotImplemented
        return np.array_equal(self.bounds, other.bounds) and np.array_equal(self.data, other.data)

    def item(self, row: int) -> bytes:
        return self.data[self.bounds.item(row) : self.bounds.item(row + 1)].tobytes()

    def tobytes(self) -> bytes:
        return self.data.tobytes()

    def to_bytes_list(self) -> list[bytes]:
        return split_bytes(self.data, self.lengths)

    def decode(self, spec: FieldSpec) -> list[Any]:
        counts = [1] * len(self) if spec.dims else None
        return decode_text_column(spec, self.data, self.lengths, counts)


Column = Array | TextColumn  # A single-valued field of many graphs.


def concatenate_columns(parts: Sequence[Any]) -> Column:
    if len(parts) == 1:
        return parts[0]  # type: ignore[no-any-return]
    if not isinstance(parts[0], TextColumn):
        return np.concatenate(parts)
    data = np.concatenate([part.data for part in parts])
    return TextColumn(data, np.concatenate([part.lengths for part in parts]))


def is_single_valued(spec: FieldSpec) -> bool:
    """Return whether the field has one value per graph, as with the shapes [] and [1]."""
    return all(dim == 1 for dim in spec.dims)


def get_max_indexed_bytes(spec: FieldSpec) -> int:
    """Return the maximum byte length of a value in the index. Longer values are omitted."""
    return MAX_GRAPH_BYTES if spec.name == "id" else MAX_INDEXED_TEXT_BYTES


def to_column(spec: FieldSpec, values: Any) -> Column:
    """Convert the decoder's batch of field `values` to a Column."""
    return (
        TextColumn.from_bytes_list([encode_text(spec, value) for value in values])
        if spec.is_string
        else values
    )


def to_flat_array(spec: FieldSpec, column: Column) -> Array:
    """Return a flat array with one element per graph. Text uses the object dtype."""
    if not isinstance(column, TextColumn):
        return column.flatten()
    values = np.empty(len(column), object)
    for offset in range(0, len(column), _VALUES_PER_STEP):
        texts = column[offset : offset + _VALUES_PER_STEP].decode(spec)
        values[offset : offset + _VALUES_PER_STEP] = (
            [text for (text,) in texts] if spec.dims else texts
        )
    return values


def create_empty_column(spec: FieldSpec) -> Column:
    return (
        TextColumn.from_bytes_list([])
        if spec.is_string
        else np.empty(get_packed_shape(spec, 0), get_numpy_dtype(spec.dtype))
    )


def encode_column(spec: FieldSpec, values: Any) -> bytes:
    """Return the bytes that an index stores for the decoder's batch of field `values`."""
    if not spec.is_string:
        return values.tobytes()  # type: ignore[no-any-return]
    max_bytes = get_max_indexed_bytes(spec)
    encoded = (encode_text(spec, value) for value in values)
    return b"".join([text for text in encoded if len(text) <= max_bytes])


def decode_column(field_layout: FieldLayout, sizes: Array, data: bytes) -> Column:
    """Decode an index column. Text values that the index omits become empty."""
    lengths = (
        sizes[:, field_layout.size_columns[0]]
        if field_layout.is_text
        else np.broadcast_to(field_layout.unit_bytes, len(sizes))
    )
    if lengths.max(initial=0) > (max_bytes := get_max_indexed_bytes(field_layout.spec)):
        lengths = lengths * (lengths <= max_bytes)
    if lengths.sum(dtype=np.float64) != len(data):
        raise MalformedError(f"its column {field_layout.spec.name!r} does not fit its rows")
    if field_layout.is_text:
        return TextColumn(np.frombuffer(data, np.uint8), lengths)
    shape: Any = field_layout.spec.dims
    return np.frombuffer(data, field_layout.dtype).reshape(len(sizes), *shape)
