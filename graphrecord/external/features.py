"""Parses an Example's features into Python values."""

import functools
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from graphrecord.errors import MalformedError, UnreadableError
from graphrecord.format.example_pb2 import Feature, FeatureList, SequenceExample
from graphrecord.format.record_layout import encode_varint
from graphrecord.model.arrays import Array

NOT_AN_EXAMPLE = "its payload is not a tf.train.Example or SequenceExample"
# Below this count, values convert to NumPy faster through a list.
_SHORT_LIST_LENGTH = 32
_BYTES, _FLOATS, _ = Feature.DESCRIPTOR.fields
_FLOAT32, _INT64 = np.dtype("float32"), np.dtype("int64")

# Patterns for the protobuf wire format, to locate values that parsing would copy twice.
_VARINT = rb"[\x80-\xff]{0,4}+[\x00-\x7f]"
# An Example's map entry up to its values: entry length, name length, name, Feature length and,
# unless the Feature is empty, its kind, list length and first item length.
_ENTRY_PATTERN = rb"\n(%b)\n(%b)([^\x12]*+)\x12(%b)(?:([\n\x12\x1a])(%b)\n(%b))?" % ((_VARINT,) * 5)
_ENTRY_WITH_GROUPS = re.compile(_ENTRY_PATTERN)
# Twice as fast without groups.
_ENTRY_WITHOUT_GROUPS = re.compile(re.sub(rb"\((?!\?)", b"(?:", _ENTRY_PATTERN))
_BYTES_LIST, _FLOAT_LIST, _INT64_LIST = b"\n\x12\x1a"
# A TensorProto holds a dtype number, a shape and, unless the tensor is empty, the content.
_TENSOR = re.compile(rb"\x08([\x01-\x17])\x12(%b)(?=\x12|\x22|\Z)" % _VARINT)
_CONTENT = re.compile(rb"\x22(%b)" % _VARINT)
_TENSOR_TYPES = {
    1: "float32", 2: "float64", 14: "bfloat16", 19: "float16", 8: "complex64", 18: "complex128",
    6: "int8", 5: "int16", 3: "int32", 9: "int64", 10: "bool",
    4: "uint8", 17: "uint16", 22: "uint32", 23: "uint64",
}  # fmt: skip


class Record(NamedTuple):
    """A parsed SequenceExample. An Example has no feature lists."""

    # Arrays and lists of bytes. Either may be a view of the payload.
    features: dict[str, Any]
    feature_lists: Mapping[str, FeatureList]

    def get_required(self, name: str) -> Any:
        if name not in self.features:
            raise MalformedError(f"feature {name!r} is missing")
        return self.features[name]


def parse_record(payload: bytes | memoryview) -> Record:
    example = _parse_example(payload)
    features, parsed = example.context.feature, {}
    for name in features:
        if (values := get_feature_values(features[name])) is not None:
            parsed[name] = values
    lists = example.feature_lists.feature_list if example.HasField("feature_lists") else {}
    return Record(parsed, lists)


def has_mostly_contiguous_values(record: Record) -> bool:
    """Return whether most features are a single byte string or a long float array."""
    is_contiguous = [
        len(value) == 1
        if type(value) is list
        else value.dtype is _FLOAT32 and len(value) >= _SHORT_LIST_LENGTH
        for value in record.features.values()
    ]
    return not record.feature_lists and 2 * sum(is_contiguous) > len(is_contiguous)


def parse_record_zero_copy(payload: bytes | memoryview) -> Record:
    """Like `parse_record`, but faster for large records and if `has_mostly_contiguous_values`."""
    header = _encode_example_header(total_bytes := len(payload))
    if not header or payload[: (offset := len(header))] != header:
        return parse_record(payload)  # It has feature lists.
    features: dict[str, Any] = {}
    try:
        while offset < total_bytes and (head := _ENTRY_WITHOUT_GROUPS.match(payload, offset)):
            name, kind, feature_start, values_start, length = _parse_entry_header(head[0])
            values = payload[offset + values_start : (end := offset + length)]
            if kind == _BYTES_LIST:
                features[name] = [values]
            elif kind == _FLOAT_LIST:
                features[name] = np.frombuffer(values, _FLOAT32)
            elif kind == _INT64_LIST and bytes(values).isascii():  # Each varint is one byte.
                features[name] = np.frombuffer(values, np.uint8).astype(_INT64)
            else:
                feature: Any = payload[offset + feature_start : end]
                features[name] = get_feature_values(Feature.FromString(feature))
                if features[name] is None:
                    del features[name]
            offset = end
    except (ValueError, DecodeError):
        offset = -1
    # Fall back to protobuf, which handles unusual encodings and reports invalid ones.
    return Record(features, {}) if offset == total_bytes else parse_record(payload)


@functools.lru_cache(maxsize=1 << 14)
def _encode_example_header(total_bytes: int) -> bytes:
    """Return the tag and length that start an Example of `total_bytes` bytes."""
    candidates = (
        b"\n" + encode_varint(total_bytes - size) for size in range(2, min(total_bytes, 6) + 1)
    )
    return next((header for size, header in enumerate(candidates, 2) if len(header) == size), b"")


@functools.lru_cache(maxsize=1 << 14)
def _parse_entry_header(head: bytes) -> tuple[str, int, int, int, int]:
    """Return a map entry's (name, kind, Feature offset, values offset, length).

    The kind is 0 unless the values are one contiguous byte range.
    """
    match = _ENTRY_WITH_GROUPS.match(head)
    assert match
    length, name = match.end(1) + _decode_varint(match[1]), match[3]
    ends = [match[n] and match.end(n) + _decode_varint(match[n]) for n in (4, 6, 7)]
    if _decode_varint(match[2]) != len(name) or ends[0] != length:
        raise ValueError
    kind = match[5][0] if ends == [length] * 3 else 0
    return name.decode(), kind, match.end(4), len(head), length


@functools.lru_cache(maxsize=1 << 14)
def _decode_varint(encoded: bytes) -> int:
    return sum([(byte & 127) << 7 * index for index, byte in enumerate(encoded)])


def is_example(payload: bytes) -> bool:
    """Check strictly for an Example, because protobuf parses many unrelated messages as one."""
    try:
        example = _parse_example(payload)
    except MalformedError:
        return False
    size = example.ByteSize()
    example.DiscardUnknownFields()
    names = [*example.context.feature, *example.feature_lists.feature_list]
    return example.ByteSize() == size and all(name and name.isprintable() for name in names)


def get_feature_values(feature: Feature) -> Any:
    """Return a float32 or int64 array, a list of bytes, or None if the feature has no kind."""
    for field, value_list in feature.ListFields():
        if field is _BYTES:
            return value_list.value[:]
        values, dtype = value_list.value, _FLOAT32 if field is _FLOATS else _INT64
        return np.array(values[:] if len(values) < _SHORT_LIST_LENGTH else values, dtype)
    return None


def decode_raw_array(name: str, stored: Any, dtype: np.dtype[Any]) -> Array:
    """Concatenate the byte strings in `stored` and interpret them as an array of `dtype`."""
    if type(stored) is not list or any(len(part) % dtype.itemsize for part in stored):
        raise UnreadableError(f"feature {name!r} is not the bytes of {dtype.name} numbers")
    return np.frombuffer(stored[0] if len(stored) == 1 else b"".join(stored), dtype)


def strip_tensor_header(name: str, stored: Any, dtype: str) -> Any:
    """Strip the header that tf.io.serialize_tensor adds to `stored`, if present."""
    if not (header := _TENSOR.match(stored)):
        return stored
    content = _CONTENT.match(stored, end := header.end() + _decode_varint(header[2]))
    if (content.end() + _decode_varint(content[1]) if content else end) != len(stored):
        return stored
    if (stored_dtype := _TENSOR_TYPES.get(header[1][0], "another type")) != dtype:
        raise UnreadableError(
            f"feature {name!r} is a serialized tensor of {stored_dtype}, not of {dtype}"
        )
    return stored[content.end() if content else end :]


def _parse_example(payload: Any) -> SequenceExample:
    try:
        example = SequenceExample.FromString(payload)
    except DecodeError:
        raise MalformedError(NOT_AN_EXAMPLE) from None
    if len(UnknownFieldSet(example)):
        raise MalformedError(NOT_AN_EXAMPLE)
    return example
