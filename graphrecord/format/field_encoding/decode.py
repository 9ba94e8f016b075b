"""Decodes one encoded graph, and provides the steps that batch decoding shares."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from graphrecord.errors import MalformedError
from graphrecord.format.field_encoding.content import (
    DELTA,
    LENGTH_MISMATCH,
    PATCH,
    RAW,
    REFERENCE,
    WORD_BYTES,
    Content,
    convert_integers,
    get_row_types,
    parse_table,
)
from graphrecord.format.record_layout import RecordLayout
from graphrecord.model.arrays import Array, compute_offsets
from graphrecord.tfrecord.framing import view_at_byte_offsets

BAD_REFERENCE = "an encoded field refers to a row that its source does not have"
INT32 = np.dtype(np.int32)
BAD_PATCHES = "its patches overlap, are out of order or lie outside its encoded fields"


def decode_body(record_layout: RecordLayout, content: Content, lengths: Sequence[int]) -> bytearray:
    """Return the body of a graph whose fields have `lengths` bytes."""
    table, plane_data, patch_data, raw_data = content
    entries, row_types = parse_table(record_layout, table), get_row_types(record_layout)
    all_planes, plane_offset, raw_offset = np.frombuffer(plane_data, np.int8), 0, 0
    fields: list[Any] = []
    references = []
    for entry, row_type, length in zip(entries, row_types, lengths, strict=True):
        method, plane_count, parameter = entry
        if method == RAW or row_type is None:
            fields.append(raw_data[raw_offset : (raw_offset := raw_offset + length)])
            continue
        dtype, row_length, row_bytes = row_type
        count = length // (row_bytes if method == REFERENCE else dtype.itemsize)
        planes = all_planes[plane_offset : (plane_offset := plane_offset + plane_count * count)]
        if plane_offset > len(all_planes):
            raise MalformedError(LENGTH_MISMATCH)
        if method == REFERENCE:
            references.append((len(fields), parameter, row_length))
            fields.append(_decode_integers(planes, count, 1))
        else:
            integers = _decode_integers(planes, count, row_length * (method == DELTA))
            convert_integers(integers, parameter, values := np.empty(count, dtype))
            fields.append(values)
    if (plane_offset, raw_offset) != (len(plane_data), len(raw_data)):
        raise MalformedError(LENGTH_MISMATCH)
    for index, source, row_length in references:
        row_indices, source_rows = fields[index], fields[source].reshape(-1, row_length)
        if len(row_indices) and row_indices.view(np.uint32).max() >= len(source_rows):
            raise MalformedError(BAD_REFERENCE)
        fields[index] = source_rows.take(row_indices, 0)
    body = bytearray().join(fields)
    if len(patch_data):
        patches = np.frombuffer(patch_data, PATCH)
        is_encoded = np.array([entry.method != RAW for entry in entries])
        locate_patches(patches["offset"], np.array(lengths), is_encoded)
        view_at_byte_offsets(memoryview(body), "<u4")[patches["offset"]] = patches["word"]
    return body


def _decode_integers(planes: Array, count: int, delta_columns: int) -> Array:
    """Join flat `planes` into `count` integers. Accumulate rows of `delta_columns`, if not 0."""
    if not len(planes):
        return np.zeros(count, INT32)
    integers = planes
    if len(planes) > count:
        join_planes(planes.reshape(-1, count), integers := np.empty(count, INT32))
    if delta_columns > 1:
        return np.add.accumulate(integers.reshape(-1, delta_columns), 0, INT32).ravel()
    return np.add.accumulate(integers, 0, INT32) if delta_columns else integers


def join_planes(planes: Array, integers: Array) -> None:
    """Set `integers` to the numbers whose signed base-256 digits are [plane, integer] `planes`."""
    integers[:] = planes[-1]
    for index in reversed(range(len(planes) - 1)):
        integers <<= 8
        integers += planes[index]


def locate_patches(offsets: Array, lengths: Array, is_encoded: Array) -> tuple[Array, Array]:
    """Validate `offsets` in consecutive fields. Returns their field indices and local offsets."""
    offsets, field_offsets = offsets.astype(np.int64), compute_offsets(lengths)
    indices = field_offsets[1:-1].searchsorted(offsets, "right")
    local_offsets = offsets - field_offsets[indices]
    is_inside = is_encoded[indices] & (local_offsets + WORD_BYTES <= lengths[indices])
    if not is_inside.all() or (np.diff(offsets) < WORD_BYTES).any():
        raise MalformedError(BAD_PATCHES)
    return indices, local_offsets
