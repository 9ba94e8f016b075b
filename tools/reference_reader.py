"""A second reader of the format, written from docs/format.md and sharing no code with the package.

It favours simplicity over speed: it loads a whole file into memory and stops at the first error.

    python tools/reference_reader.py FILE...
"""

import hashlib
import io
import math
import struct
import sys
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import crcmod.predefined
import ml_dtypes  # noqa: F401  Gives NumPy the names of the narrow float types.
import numpy as np
import zstandard

INDEX_MAGIC = b"graphrecord index\n"
TAIL = struct.Struct("<BQBIBB")
TYPES = dict(
    enumerate(
        [
            *("str", "bytes", "bool", "int8", "int16", "int32", "int64"),
            *("uint8", "uint16", "uint32", "uint64", "float16", "float32", "float64", "bfloat16"),
            *("complex32", "complex64", "complex128", "float8_e4m3fn", "float8_e4m3fnuz"),
            *("float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu", "float4_e2m1fn_x2"),
        ],
        start=1,
    )
)
STRING_TYPES = ("str", "bytes")
ENCODABLE_TYPES = ("float32", "float64", "int16", "int32", "int64", "uint16", "uint32", "uint64")
RAW, NARROW, DELTA, REFERENCE = range(4)

crc32c = crcmod.predefined.mkCrcFun("crc-32c")


class FormatError(Exception):
    """The data violates the format specification."""


class Field(NamedTuple):
    name: str
    dtype: str
    dims: tuple[str | int, ...]
    into: tuple[str, ...]
    unit: str
    vocabulary: tuple[str, ...]


class Schema(NamedTuple):
    sets: tuple[str, ...]
    fields: tuple[Field, ...]
    metadata: dict[str, str]


class Entry(NamedTuple):
    """One graph's entry in an index."""

    length: int
    crc: int
    kind: int
    sizes: tuple[int, ...]
    singles: dict[str, bytes]  # The stored bytes of single-valued fields, by name.


class Graph(NamedTuple):
    schema: Schema
    sizes: dict[str, int]
    values: dict[str, Any]
    entry: Entry


class Index(NamedTuple):
    schema: Schema
    entries: list[Entry]
    stamp: tuple[bytes, int, int]  # Digest of all shards, this shard's number, and the shard count.


def require(condition: object, error_message: str) -> None:
    if not condition:
        raise FormatError(error_message)


class Cursor(io.BytesIO):
    """Reads bytes sequentially, and raises FormatError at an unexpected end of data."""

    def read_exactly(self, count: int) -> bytes:
        require(count <= self.count_remaining(), "unexpected end of data")
        return self.read(count)

    def count_remaining(self) -> int:
        return len(self.getvalue()) - self.tell()

    def read_integer(self, width: int) -> int:
        return int.from_bytes(self.read_exactly(width), "little")

    def read_varint(self) -> int:
        groups = [self.read_integer(1)]
        while groups[-1] & 0x80:
            groups.append(self.read_integer(1))
        return sum((group & 0x7F) << 7 * index for index, group in enumerate(groups))

    def read_delimited(self, tag: int, padded: bool = False) -> bytes:
        require(self.read_integer(1) == tag, f"tag {tag:02x} is missing")
        start, length = self.tell(), self.read_varint()
        require(not padded or self.tell() == start + 5, "a length is not padded to five bytes")
        return self.read_exactly(length)


def parse_single_field(data: bytes, tag: int) -> bytes:
    """Return the content of `tag len5 content`, which must span all of `data`."""
    cursor = Cursor(data)
    content = cursor.read_delimited(tag, padded=True)
    require(not cursor.count_remaining(), "unexpected trailing bytes")
    return content


def parse_message(data: bytes) -> dict[int, list[Any]]:
    """Parse a protobuf message of varints and delimited values into lists by field number."""
    cursor, values = Cursor(data), defaultdict(list)
    while cursor.count_remaining():
        number, wire_type = divmod(cursor.read_varint(), 8)
        require(wire_type in (0, 2), f"wire type is {wire_type}; expected 0 or 2")
        values[number].append(
            cursor.read_exactly(cursor.read_varint()) if wire_type else cursor.read_varint()
        )
    return values


def get_last_value(values: list[Any], default: Any = 0) -> Any:
    return values[-1] if values else default


def parse_packed_varints(values: list[bytes]) -> Iterator[int]:
    cursor = Cursor(b"".join(values))
    while cursor.count_remaining():
        yield cursor.read_varint()


def compute_masked_crc(data: bytes) -> int:
    crc: int = crc32c(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32


def read_frames(data: bytes) -> Iterator[tuple[bytes, int]]:
    """Yield each frame's payload and CRC."""
    cursor = Cursor(data)
    while cursor.count_remaining():
        length = cursor.read_exactly(8)
        require(
            cursor.read_integer(4) == compute_masked_crc(length), "a length's CRC does not match"
        )
        payload, crc = cursor.read_exactly(int.from_bytes(length, "little")), cursor.read_integer(4)
        require(crc == compute_masked_crc(payload), "a payload's CRC does not match")
        yield payload, crc


def parse_schema(data: bytes) -> Schema:
    schema, fields = parse_message(data), []
    sets = tuple(name.decode() for name in schema[1])
    for field in map(parse_message, schema[2]):
        # In zigzag coding, 2n is the length n and 2s + 1 is -1 - s, the size of set s.
        dims = tuple(
            sets[code // 2] if code % 2 else code // 2 for code in parse_packed_varints(field[3])
        )
        into = tuple(sets[number] for number in parse_packed_varints(field[4]))
        name, unit = get_last_value(field[1], b"").decode(), get_last_value(field[5], b"").decode()
        vocabulary = tuple(word.decode() for word in field[6])
        fields.append(Field(name, TYPES[get_last_value(field[2])], dims, into, unit, vocabulary))
    pairs = [
        [get_last_value(pair[k], b"").decode() for k in (1, 2)]
        for pair in map(parse_message, schema[3])
    ]
    return Schema(sets, tuple(fields), dict(pairs))


def get_dtype(field: Field) -> np.dtype[Any]:
    """Packed pairs of narrow floats map to integers, as not every NumPy has dtypes for them."""
    return np.dtype({"float4_e2m1fn_x2": "u1", "complex32": "u4"}.get(field.dtype, field.dtype))


def get_shape(field: Field, sizes: dict[str, int]) -> list[int]:
    return [sizes[dim] if isinstance(dim, str) else dim for dim in field.dims]


def compute_field_lengths(schema: Schema, sizes: tuple[int, ...]) -> list[int]:
    string_field_count = sum(field.dtype in STRING_TYPES for field in schema.fields)
    require(
        len(sizes) == len(schema.sets) + string_field_count, "the sizes do not match the schema"
    )
    set_sizes = dict(zip(schema.sets, sizes, strict=False))
    string_sizes = iter(sizes[len(schema.sets) :])
    return [
        next(string_sizes)
        if field.dtype in STRING_TYPES
        else math.prod(get_shape(field, set_sizes)) * get_dtype(field).itemsize
        for field in schema.fields
    ]


def parse_plain_body(middle: bytes, schema: Schema, lengths: list[int]) -> bytes:
    entries, parts = Cursor(parse_single_field(middle, 0x0A)), []
    for field in schema.fields:
        entry = Cursor(entries.read_delimited(0x0A, padded=True))
        require(entry.read_delimited(0x0A) == field.name.encode(), "a feature has the wrong name")
        values = parse_single_field(parse_single_field(entry.read(), 0x12), 0x0A)
        parts.append(
            values
            if field.dtype in STRING_TYPES and field.dims
            else parse_single_field(values, 0x0A)
        )
    require(
        not entries.count_remaining(), "the record has more features than the schema has fields"
    )
    require(list(map(len, parts)) == lengths, "the feature lengths do not match the sizes")
    return b"".join(parts)


def unshuffle_bytes(data: bytes) -> bytes:
    planes, restored = Cursor(data), bytearray(len(data))
    for first in range(4):
        restored[first::4] = planes.read_exactly(len(range(first, len(data), 4)))
    return bytes(restored)


def get_row_length(field: Field) -> int:
    return field.dims[-1] if len(field.dims) > 1 and isinstance(field.dims[-1], int) else 1


def read_plane_integers(planes: Cursor, plane_count: int, count: int) -> Any:
    """The result is int64. Its low 32 bits stay correct in sums, so the caller wraps it last."""
    integers = np.zeros(count, np.int64)
    for k in range(plane_count):
        integers += np.frombuffer(planes.read_exactly(count), np.int8).astype(np.int64) * 256**k
    return integers


def decode_encoded_body(data: bytes, shuffled: bool, schema: Schema, lengths: list[int]) -> bytes:
    cursor = Cursor(data)
    plane_bytes, patch_count = cursor.read_integer(4), cursor.read_integer(4)
    table = [[cursor.read_integer(width) for width in (1, 1, 2)] for _ in schema.fields]
    planes, patches = (Cursor(cursor.read_exactly(n)) for n in (plane_bytes, 8 * patch_count))
    raw = Cursor(unshuffle_bytes(cursor.read()) if shuffled else cursor.read())
    parts: list[Any] = []
    for field, length, entry in zip(schema.fields, lengths, table, strict=True):
        method, plane_count, parameter = entry
        if not any(entry):
            parts.append(raw.read_exactly(length))
            continue
        require(field.dtype in ENCODABLE_TYPES and 0 not in field.dims, "a field must be raw")
        require(method in (NARROW, DELTA, REFERENCE) and plane_count <= 4, "an entry is invalid")
        dtype, row_length = get_dtype(field), get_row_length(field)
        row_count = length // dtype.itemsize // row_length
        if method == REFERENCE:
            parts.append(read_plane_integers(planes, plane_count, row_count).cumsum().astype("i4"))
            continue
        require(parameter <= (9 if dtype.kind == "f" else 0), "an exponent is invalid")
        rows = read_plane_integers(planes, plane_count, row_count * row_length).reshape(
            -1, row_length
        )
        values = (rows.cumsum(0) if method == DELTA else rows).astype("i4").astype(dtype)
        parts.append(values / dtype.type(10**parameter) if dtype.kind == "f" else values)
    require(not planes.count_remaining() + raw.count_remaining(), "a chunk has trailing bytes")
    for number, (field, (method, _, source)) in enumerate(zip(schema.fields, table, strict=True)):
        if method == REFERENCE:
            row_types = {(f.dtype, get_row_length(f)) for f in (field, schema.fields[source])}
            require(
                table[source][0] in (NARROW, DELTA) and len(row_types) == 1, "a source is invalid"
            )
            require(np.all(parts[number] >= 0), "a row number is negative")
            parts[number] = parts[source][parts[number]]
    body = bytearray().join(part if isinstance(part, bytes) else part.tobytes() for part in parts)
    ends, previous_end = list(accumulate(lengths)), 0
    for _ in range(patch_count):
        offset = patches.read_integer(4)
        number = bisect_right(ends, offset)
        is_inside = table[number][0] != RAW and offset + 4 <= ends[number]
        require(is_inside and offset >= previous_end, "a patch has an invalid offset")
        body[offset : (previous_end := offset + 4)] = patches.read_exactly(4)
    return bytes(body)


def decode_chunk(
    middle: bytes, version: int, expected_offset: int, schema: Schema, lengths: list[int]
) -> bytes:
    cursor = Cursor(middle)
    chunk = parse_message(cursor.read_delimited(0x32))
    offset, length, zstd, shuffled, encoded = (get_last_value(chunk[n]) for n in range(1, 6))
    data = parse_single_field(cursor.read(), 0x3A)
    require(offset == expected_offset, f"chunk offset is {offset}; expected {expected_offset}")
    require(length <= min(2**30, 2**15 * len(data)), "a chunk is too long")
    require(zstd or not (shuffled or encoded), "a chunk header is invalid")
    if zstd:
        size = zstandard.frame_content_size(data)
        require(
            0 <= size < length if encoded else size == length, "a zstd frame has the wrong size"
        )
        data = zstandard.ZstdDecompressor().decompress(data, allow_extra_data=False)
    if encoded:
        require((version, length) == (2, sum(lengths)), "this chunk cannot be encoded")
        return decode_encoded_body(data, shuffled, schema, lengths)
    require(len(data) == length, "a chunk's data has the wrong length")
    return unshuffle_bytes(data) if shuffled else data


def decode_field(field: Field, stored: bytes, sizes: dict[str, int]) -> Any:
    shape = get_shape(field, sizes)
    if field.dtype in STRING_TYPES:
        strings = parse_message(stored)[1] if shape else [stored]
        require(len(strings) == math.prod(shape), "a string list has the wrong length")
        strings = [text.decode() if field.dtype == "str" else text for text in strings]
        return strings if shape else strings[0]
    array = np.frombuffer(stored, get_dtype(field)).reshape(shape)
    by_row = [isinstance(dim, str) for dim in field.dims] == [False, True]
    for k, target in enumerate(field.into):
        part = array if len(field.into) == 1 else array[k] if by_row else array[..., k]
        require(np.all((part >= 0) & (part < sizes[target])), "an index is out of range")
    return array


def is_stored_in_index(field: Field, length: int) -> bool:
    """Return whether the index stores a value of `field` that is `length` bytes long."""
    return length <= 256 or field.name == "id"


def make_graph(schema: Schema, body: bytes, entry: Entry) -> Graph:
    sizes, cursor, values = dict(zip(schema.sets, entry.sizes, strict=False)), Cursor(body), {}
    for field, length in zip(
        schema.fields, compute_field_lengths(schema, entry.sizes), strict=True
    ):
        stored = cursor.read_exactly(length)
        values[field.name] = decode_field(field, stored, sizes)
        if set(field.dims) <= {1}:
            entry.singles[field.name] = stored if is_stored_in_index(field, length) else b""
    require(not cursor.count_remaining(), "the chunks extend past the end of the body")
    return Graph(schema, sizes, values, entry)


def read_data(data: bytes) -> Iterator[Graph]:
    first_schema, first_head = None, None
    ordinal, previous_crc, body, length = 0, 0, b"", 0
    for payload, crc in read_frames(data):
        cursor = Cursor(payload[: -TAIL.size])
        require(cursor.read_integer(1) == 0x18, "this is not a graph record")
        version = cursor.read_varint()
        require(version in (1, 2), "unsupported format version; upgrade the reader")
        schema_bytes, size_bytes = cursor.read_delimited(0x22), cursor.read_delimited(0x2A)
        middle, tail = cursor.read(), TAIL.unpack(payload[-TAIL.size :])
        require(tail[::2] == (0x69, 0x75, 0x78) and tail[5] < 2, "the tail is malformed")
        require(
            (tail[1], tail[3]) == (ordinal, previous_crc),
            "a frame is missing, duplicated or reordered",
        )
        if first_schema is None:
            first_schema, schema = schema_bytes, parse_schema(schema_bytes)
        require(schema_bytes == first_schema, "the schema differs between records")
        sizes = tuple(np.frombuffer(size_bytes, "<u8").tolist())
        lengths = compute_field_lengths(schema, sizes)
        chunked = middle[:1] == b"\x32"
        require(chunked or version == 1, "a plain record must have version 1")
        is_last = tail[5]
        if not length:
            first_head = version, sizes
        require(
            not length or (chunked and (version, sizes) == first_head),
            "a graph's chunks are inconsistent",
        )
        body += (
            decode_chunk(middle, version, len(body), schema, lengths)
            if chunked
            else parse_plain_body(middle, schema, lengths)
        )
        previous_crc, length = crc, length + len(payload) + 16
        if len(body) >= sum(lengths):
            yield make_graph(schema, body, Entry(length, crc, chunked * version, sizes, {}))
            ordinal, body, length = ordinal + 1, b"", 0
        if is_last:
            require(not length, "a record sequence ends inside a graph")
            ordinal, previous_crc = 0, 0
    require(not ordinal and not length, "the file is truncated")


def read_index(data: bytes) -> Index:
    require(data.startswith(INDEX_MAGIC), "this is not an index")
    frames = [payload for payload, _ in read_frames(data[len(INDEX_MAGIC) :])]
    require(frames, "the index has no header")
    header = parse_message(frames[0])
    version, count, length_width, size_width, has_ids = (
        get_last_value(header[n]) for n in (1, 3, 4, 5, 6)
    )
    require(version in (1, 2, 3), f"index version is {version}; expected 1, 2 or 3")
    schema = parse_schema(get_last_value(header[2], b""))
    names = [field.name for field in schema.fields]
    field_indices = [names.index("id")] if has_ids else list(parse_packed_varints(header[7]))
    require(len(frames) == 2 + len(field_indices), "the index has the wrong number of frames")
    columns = Cursor(frames[1])
    sizes_per_graph = len(schema.sets) + sum(field.dtype in STRING_TYPES for field in schema.fields)
    lengths, crcs, kinds = (
        [columns.read_integer(w) for _ in range(count)] for w in (length_width, 4, 1)
    )
    sizes = [
        tuple(columns.read_integer(size_width) for _ in range(sizes_per_graph))
        for _ in range(count)
    ]
    require(not columns.count_remaining(), "the index has trailing bytes")
    require(max(kinds, default=0) <= 1 + (version == 3), "a kind is invalid")
    singles: list[dict[str, bytes]] = [{} for _ in range(count)]
    for number, stored in zip(field_indices, map(Cursor, frames[2:]), strict=True):
        field = schema.fields[number]
        for graph_sizes, graph_singles in zip(sizes, singles, strict=True):
            length = compute_field_lengths(schema, graph_sizes)[number]
            graph_singles[field.name] = stored.read_exactly(
                length if is_stored_in_index(field, length) else 0
            )
        require(not stored.count_remaining(), "an index column has trailing bytes")
    entries = list(map(Entry, lengths, crcs, kinds, sizes, singles))
    return Index(
        schema,
        entries,
        (get_last_value(header[8], b""), get_last_value(header[9]), get_last_value(header[10])),
    )


def read_file(path: str | Path) -> list[Graph]:
    """Return all graphs in `path`. If it has an index, that must describe exactly these graphs."""
    data, index = Path(path).read_bytes(), Path(f"{path}.index")
    try:
        graphs = list(read_data(data))
        require(graphs or index.exists(), "the file is empty and has no index")
        if index.exists():
            schema, entries, _ = read_index(index.read_bytes())
            require(len(entries) == len(graphs), "the index has the wrong graph count")
            for expected, (*_, actual) in zip(entries, graphs, strict=True):
                matches = (
                    expected[:-1] == actual[:-1]
                    and expected.singles.items() <= actual.singles.items()
                )
                require(matches, "an index entry does not match its graph")
            require(not graphs or schema == graphs[0].schema, "the index has a different schema")
    except (LookupError, ValueError, struct.error, zstandard.ZstdError) as error:
        raise FormatError(f"the content is malformed: {error!r}") from error
    return graphs


def check_shards(paths: list[Path]) -> None:
    """Check that `paths`, in order, are the shard set that each of their indexes describes."""
    files = [path.read_bytes() for path in paths]
    endings = [struct.pack("<Q4s", len(data), data[-4:]) for data in files]
    digest = hashlib.sha256(b"".join(endings)).digest()
    for number, path in enumerate(paths):
        stamp = read_index(Path(f"{path}.index").read_bytes()).stamp
        require(
            stamp in ((b"", 0, 0), (digest, number, len(paths))),
            f"{path} belongs to a different shard set",
        )


if __name__ == "__main__":
    for name in sys.argv[1:]:
        try:
            print(f"{name}: {len(read_file(name)):,} graphs")
        except (FormatError, OSError) as error:
            sys.exit(f"{name}: {error}")
