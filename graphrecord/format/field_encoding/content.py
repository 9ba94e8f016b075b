"""The content of an encoded chunk: a header, a table, byte planes, patches and the raw fields."""

import functools
import struct
from typing import Any, NamedTuple

import numpy as np

from graphrecord.errors import MalformedError
from graphrecord.format.record_layout import FieldLayout, RecordLayout
from graphrecord.model.arrays import Array

RAW, NARROW, DELTA, REFERENCE = range(4)
MAX_PLANE_COUNT = 4
MAX_EXPONENT = 9
HEADER = struct.Struct("<II")  # The byte count of the planes, and the patch count.
ENTRY = struct.Struct("<BBH")
PATCH = np.dtype([("offset", "<u4"), ("word", "<u4")])
WORD_BYTES = PATCH["word"].itemsize
LENGTH_MISMATCH = "its encoded fields do not match its sizes"
_ENCODABLE_TYPES = (
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (16, 32, 64)),
    *("float32", "float64"),
)


class Entry(NamedTuple):
    """A field's entry in the table."""

    method: int = RAW
    plane_count: int = 0
    parameter: int = 0  # For REFERENCE, the index of the source field; otherwise the exponent.


class RowType(NamedTuple):
    """A field is encoded as a matrix with rows of `length` values."""

    dtype: np.dtype[Any]
    length: int
    nbytes: int


# The table, planes, patches and raw fields. A plain tuple is several times faster to create.
Content = tuple[bytes, Any, Any, Any]


def split_contents(
    record_layout: RecordLayout, buffers: Any, is_encoded: list[bool]
) -> list[Content]:
    """Split decompressed chunks. In a chunk that is not encoded, every field is raw."""
    raw_table = bytes(ENTRY.size * len(record_layout.field_layouts))
    planes_start = HEADER.size + len(raw_table)
    contents: list[Content] = []
    for buffer, encoded in zip(buffers, is_encoded, strict=True):
        view = memoryview(buffer)
        if not encoded:
            contents.append((raw_table, b"", b"", view))
            continue
        if len(view) < planes_start:
            raise MalformedError(LENGTH_MISMATCH)
        plane_bytes, patch_count = HEADER.unpack_from(view)
        patches_start = planes_start + plane_bytes
        if (raw_start := patches_start + patch_count * PATCH.itemsize) > len(view):
            raise MalformedError(LENGTH_MISMATCH)
        table, planes = view[HEADER.size : planes_start].tobytes(), view[planes_start:patches_start]
        contents.append((table, planes, view[patches_start:raw_start], view[raw_start:]))
    return contents


def _get_row_type(field_layout: FieldLayout) -> RowType | None:
    spec, dtype = field_layout.spec, field_layout.dtype
    if spec.dtype not in _ENCODABLE_TYPES or not field_layout.unit_bytes:
        return None
    length = spec.dims[-1] if len(spec.dims) > 1 and isinstance(spec.dims[-1], int) else 1
    return RowType(dtype, length, length * dtype.itemsize)


@functools.lru_cache(maxsize=64)
def get_row_types(record_layout: RecordLayout) -> list[RowType | None]:
    """Return each field's row type, or None if the field is always raw."""
    return list(map(_get_row_type, record_layout.field_layouts))


@functools.lru_cache(maxsize=1 << 10)
def parse_table(record_layout: RecordLayout, table: bytes) -> list[Entry]:
    """Parse `table` and validate its entries against the schema."""
    entries = list(map(Entry._make, ENTRY.iter_unpack(table)))
    row_types = get_row_types(record_layout)
    for name, entry, row_type in zip(record_layout.schema, entries, row_types, strict=True):
        method, plane_count, parameter = entry
        if row_type is None or not RAW < method <= REFERENCE:
            is_valid = entry == Entry()
        elif method == REFERENCE:
            is_valid = (
                parameter < len(entries)
                and entries[parameter].method in (NARROW, DELTA)
                and row_types[parameter] == row_type
            )
        else:
            is_valid = parameter <= MAX_EXPONENT * (row_type.dtype.kind == "f")
        if not is_valid or plane_count > MAX_PLANE_COUNT:
            raise MalformedError(f"field {name!r} has an invalid encoding, {tuple(entry)}")
    return entries


def convert_integers(integers: Array, exponent: int, out: Array) -> None:
    """Set `out` to `integers` / 10 ** `exponent`. Multiplying by the inverse would be inexact."""
    if exponent:
        np.divide(integers, 10**exponent, out, dtype=out.dtype)
    else:
        out[...] = integers
