"""Encodes the numeric fields of one graph. The result depends only on that graph."""

import functools
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from graphrecord.format.field_encoding.content import (
    DELTA,
    ENTRY,
    HEADER,
    MAX_PLANE_COUNT,
    NARROW,
    PATCH,
    REFERENCE,
    WORD_BYTES,
    Entry,
    RowType,
    convert_integers,
    get_row_types,
)
from graphrecord.format.record_layout import RecordLayout
from graphrecord.model.arrays import Array

_MIN_FIELD_BYTES = 96
# If more of a body stays raw, encoding saves a few percent and slows reading by a third.
_MAX_RAW_FRACTION = 0.4
_SAMPLE_COUNT = 32
_MAX_WRITTEN_EXPONENT = 6
_MIN_WORDS_PER_PATCH = 8  # With more patches, a field is not worth encoding.
_MAX_SOURCE_COUNT = 3  # Fields tried as the source of one reference.
_MAX_SOURCE_INDEX = 0xFFFF
_DIGIT_BIAS = np.uint32(0x80808080)
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_ROW_INDEX_MASK = np.uint64(0xFFFFFFFF)
_NO_PATCHES, _NO_PLANES = np.empty(0, np.intp), np.empty((0, 0), np.uint8)


class _EncodedField(NamedTuple):
    entry: Entry
    planes: Array  # [plane, integer] bytes.
    decoded: Array  # [row, column]: the values that a reader has before it applies patches.
    patched_words: Array = _NO_PATCHES  # Indices of the 4-byte words in which `decoded` is wrong.


class EncodedSection(NamedTuple):
    buffers: list[Any]  # One per byte plane, so that each can have its own entropy code.
    raw_field_indices: list[int]


def encode_fields(
    record_layout: RecordLayout, values: Sequence[Any], lengths: Sequence[int]
) -> EncodedSection | None:
    """Encode the field `values`, of `lengths` bytes each. Returns None if that saves little."""
    row_types = get_row_types(record_layout)
    fields: dict[int, _EncodedField] = {}
    sources: dict[RowType, list[int]] = {}
    remaining_raw_bytes = sum(lengths) * _MAX_RAW_FRACTION - sum(
        [length for length, row_type in zip(lengths, row_types, strict=True) if not row_type]
    )
    with np.errstate(all="ignore"):
        # Longest first, because a field refers to one that has at least as many rows.
        for index in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
            if remaining_raw_bytes < 0:
                return None
            if lengths[index] < _MIN_FIELD_BYTES:
                break
            if (row_type := row_types[index]) is None:
                continue
            rows = np.ascontiguousarray(values[index]).reshape(-1, row_type.length)
            if row_type.dtype.kind != "f":
                field = _encode_integers(rows)
            else:
                for source in sources.get(row_type, [])[:_MAX_SOURCE_COUNT]:
                    if field := _encode_reference(rows, source, fields[source].decoded):
                        break
                else:
                    field = _encode_decimals(rows)
                    if field and row_type.length > 1 and index <= _MAX_SOURCE_INDEX:
                        sources.setdefault(row_type, []).append(index)
            if field:
                fields[index] = field
            else:
                remaining_raw_bytes -= lengths[index]
    table, saved_bytes = bytearray(ENTRY.size * len(lengths)), 0
    planes: list[bytes] = []
    patches: list[bytes] = []
    offsets = [0, *accumulate(lengths)]
    for index, field in sorted(fields.items()):
        ENTRY.pack_into(table, ENTRY.size * index, *field.entry)
        planes += map(np.ndarray.tobytes, field.planes)
        saved_bytes += lengths[index]
        if len(field.patched_words):
            patches.append(_encode_patches(values[index], field.patched_words, offsets[index]))
    header = HEADER.pack(sum(map(len, planes)), sum(map(len, patches)) // PATCH.itemsize)
    buffers = [header + table, *planes, *patches]
    if remaining_raw_bytes < 0 or sum(map(len, buffers)) >= saved_bytes:
        return None
    raw_field_indices = [index for index in range(len(lengths)) if index not in fields]
    return EncodedSection(buffers, raw_field_indices)


def _encode_integers(rows: Array) -> _EncodedField | None:
    integers = rows.astype(np.int32, copy=False)
    if rows.itemsize > integers.itemsize and np.count_nonzero(integers != rows.view(np.int64)):
        return None
    method, planes = _choose_planes(integers)
    return (
        _EncodedField(Entry(method, len(planes)), planes, rows)
        if len(planes) < rows.itemsize
        else None
    )


def _encode_decimals(rows: Array) -> _EncodedField | None:
    if (exponent := _choose_exponent(rows.ravel())) is None:
        return None
    scaled = rows * 10**exponent
    integers, decoded = np.rint(scaled, scaled).astype(np.int32), np.empty_like(rows)
    convert_integers(integers, exponent, decoded)
    patched_words = _find_different_words(rows, decoded)
    if len(patched_words):
        # This also discards casts of NaN and infinity, whose results depend on the platform.
        integers.ravel()[patched_words // (rows.itemsize // WORD_BYTES)] = 0
        convert_integers(integers, exponent, decoded)
        patched_words = _find_different_words(rows, decoded)
    if _has_too_many_patches(rows, patched_words):
        return None
    method, planes = _choose_planes(integers)
    return _EncodedField(Entry(method, len(planes), exponent), planes, decoded, patched_words)


def _choose_exponent(values: Array) -> int | None:
    """Return the smallest exponent that fits the most sampled values, or None if few fit."""
    # An odd step visits every column of 2, 4 or 8; most steps also visit every column of 3.
    sample = values[:: len(values) // _SAMPLE_COUNT | 1]
    scales = _get_scales(values.dtype)
    scaled = np.rint(sample * scales)
    # Above this magnitude, a float32 fits by chance.
    counts = ((scaled / scales == sample) & (np.abs(scaled) < 1 << 22)).sum(1).tolist()
    return counts.index(max(counts)) if 6 * max(counts) >= 5 * len(sample) else None


@functools.cache
def _get_scales(dtype: np.dtype[Any]) -> Array:
    return np.array([[10**exponent] for exponent in range(_MAX_WRITTEN_EXPONENT + 1)], dtype)


def _encode_reference(rows: Array, source: int, source_rows: Array) -> _EncodedField | None:
    """Encode each of `rows` as the index of the first equal row in `source_rows`."""
    keys = _hash_rows(source_rows) | np.arange(len(source_rows), dtype=np.uint64)
    keys.sort()
    matches = keys.take(keys.searchsorted(_hash_rows(rows)), mode="clip")
    row_indices = (matches & _ROW_INDEX_MASK).astype(np.int32)
    decoded = source_rows.take(row_indices, 0)
    patched_words = _find_different_words(rows, decoded)
    if _has_too_many_patches(rows, patched_words):
        return None
    planes = _split_planes(_subtract_rows(row_indices))
    return _EncodedField(Entry(REFERENCE, len(planes), source), planes, decoded, patched_words)


def _hash_rows(rows: Array) -> Array:
    """Return a hash of each row's bits in the high half of a uint64."""
    words = rows.view(np.uint32)
    hashes: Array = words @ np.full(words.shape[1], _HASH_MULTIPLIER).cumprod()
    return hashes & ~_ROW_INDEX_MASK


def _find_different_words(rows: Array, decoded: Array) -> Array:
    indices: Array = (rows.view(np.uint32) != decoded.view(np.uint32)).ravel().nonzero()[0]
    return indices


def _has_too_many_patches(rows: Array, patched_words: Array) -> bool:
    return len(patched_words) * _MIN_WORDS_PER_PATCH > rows.nbytes // WORD_BYTES


def _encode_patches(value: Array, patched_words: Array, field_offset: int) -> bytes:
    patches = np.empty(len(patched_words), PATCH)
    patches["offset"] = field_offset + WORD_BYTES * patched_words
    patches["word"] = value.ravel().view(np.uint32)[patched_words]
    return patches.tobytes()


def _choose_planes(integers: Array) -> tuple[int, Array]:
    """Return NARROW or DELTA, whichever should compress better, and its byte planes."""
    if not (nonzero_count := np.count_nonzero(integers)):
        return NARROW, _NO_PLANES
    deltas = _subtract_rows(integers)
    # An isolated nonzero value becomes two nonzero deltas.
    if 2 * np.count_nonzero(deltas) > 3 * nonzero_count:
        return NARROW, _split_planes(integers.copy())
    planes = _split_planes(deltas)
    if (
        len(planes) == 1
        and len(narrow_planes := _split_planes(integers.copy())) == 1
        and _count_equal_pairs(narrow_planes[0]) >= _count_equal_pairs(planes[0])
    ):
        return NARROW, narrow_planes
    return DELTA, planes


def _count_equal_pairs(plane: Array) -> int:
    """The more pairs of bytes are equal, the lower is their entropy."""
    histogram = np.bincount(plane)
    return int(histogram.dot(histogram))


def _subtract_rows(integers: Array) -> Array:
    deltas = integers.copy()
    deltas[1:] -= integers[:-1]
    return deltas


def _split_planes(integers: Array) -> Array:
    """Return the [plane, integer] digits of `integers`, and overwrite `integers`."""
    # With digits from -128 to 127, a small integer of either sign has zeros in its high planes.
    digits = integers.view(np.uint32).ravel()
    digits += _DIGIT_BIAS
    digits ^= _DIGIT_BIAS
    plane_count = (digits.item(digits.argmax()).bit_length() + 7) // 8
    return digits.view(np.uint8).reshape(-1, MAX_PLANE_COUNT).T[:plane_count]
