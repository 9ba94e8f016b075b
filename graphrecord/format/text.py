"""Text field encoding: a single value as raw bytes, a list as a serialized BytesList."""

import contextlib
from functools import partial
from itertools import repeat
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from graphrecord.errors import MalformedError
from graphrecord.format.example_pb2 import BytesList, StringList
from graphrecord.model.arrays import Array, compute_offsets
from graphrecord.model.columns import split_sequence
from graphrecord.model.schema import FieldSpec
from graphrecord.model.values import create_field_error

_LIST_MESSAGES: dict[str, Any] = {"str": StringList, "bytes": BytesList}
_VARINT_LIMITS = 1 << np.arange(7, 64 - 7, 7)  # The smallest numbers that need one more byte.


def encode_text(spec: FieldSpec, value: Any) -> bytes:
    try:
        if spec.dims:
            return _LIST_MESSAGES[spec.dtype](value=value).SerializeToString()  # type: ignore[no-any-return]
        return value.encode() if spec.dtype == "str" else value  # type: ignore[no-any-return]
    except (ValueError, TypeError) as error:
        raise create_field_error(spec.name, f"its text cannot be stored ({error})") from None


def decode_text(spec: FieldSpec, buffer: Any, count: int | None) -> Any:
    """Decode one graph's value. `count` is the expected length of a list."""
    try:
        if not spec.dims:
            return str(buffer, "utf-8") if spec.dtype == "str" else bytes(buffer)
        values = list(_LIST_MESSAGES[spec.dtype].FromString(bytes(buffer)).value)
    except (DecodeError, UnicodeDecodeError):
        raise MalformedError(f"field {spec.name!r} is not valid text") from None
    if len(values) != count:
        raise MalformedError(f"field {spec.name!r} has the wrong number of rows")
    return values


def decode_text_column(spec: FieldSpec, data: Array, lengths: Array, counts: Any) -> list[Any]:
    """Return `decode_text` of each graph's `lengths` bytes of `data`, with few calls."""
    # If these shortcuts fail, `decode_text` finds the cause.
    with contextlib.suppress(DecodeError, UnicodeDecodeError):
        if spec.dims:
            if (values := _parse_concatenated_lists(data, lengths, counts)) is not None:
                texts = list(map(bytes.decode, values)) if spec.dtype == "str" else values
                return split_sequence(texts, counts)
        elif spec.dtype == "str" and data.all():
            return _join_null_terminated(data, lengths).decode().split("\0")[:-1]
    buffers = split_bytes(data, lengths)
    return list(map(partial(decode_text, spec), buffers, counts if spec.dims else repeat(None)))


def split_bytes(data: Array, lengths: Array) -> list[bytes]:
    if data.all():  # No value contains NUL, and splitting on it is several times faster.
        return _join_null_terminated(data, lengths).split(b"\0")[:-1]
    return split_sequence(data.tobytes(), lengths.tolist())


def _join_null_terminated(data: Array, lengths: Array) -> bytes:
    is_data = np.ones(len(data) + len(lengths), bool)
    is_data[lengths.cumsum(dtype=np.int64) + np.arange(len(lengths))] = False
    terminated = np.zeros(len(is_data), np.uint8)
    terminated[is_data] = data
    return terminated.tobytes()


def _parse_concatenated_lists(data: Array, lengths: Array, counts: Any) -> list[bytes] | None:
    """Parse all lists as one. Returns None unless each graph's values end where its bytes do."""
    values = list(BytesList.FromString(data.tobytes()).value)
    value_lengths = np.fromiter(map(len, values), np.int64, len(values))
    header_lengths = 2 + _VARINT_LIMITS.searchsorted(value_lengths, "right")
    offsets = compute_offsets(header_lengths + value_lengths)
    is_aligned = len(values) == sum(counts) and np.array_equal(
        offsets[compute_offsets(counts)], compute_offsets(lengths)
    )
    return values if is_aligned else None
