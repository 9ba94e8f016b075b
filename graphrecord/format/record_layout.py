"""The byte layout of a record.

Lengths inside a record are varints padded to five bytes. That makes every offset a linear function
of the graph's sizes, which can be computed for a whole batch without parsing anything.
"""

import functools
import math
import struct
from collections.abc import Sequence
from itertools import accumulate, zip_longest
from typing import Any, NamedTuple

import numpy as np

from graphrecord.errors import MalformedError, UnreadableError
from graphrecord.format.schemas import decode_schema
from graphrecord.model.arrays import Array, get_numpy_dtype
from graphrecord.model.schema import FieldSpec
from graphrecord.tfrecord.framing import FOOTER, HEADER, encode_frame_header

# Only compressed files use version 2, so that older releases can read all other files.
BASE_VERSION, COMPRESSED_VERSION = 1, 2
VERSION_OFFSET = 1  # In the payload.
VERSION_TAG, SCHEMA_TAG, SIZES_TAG = b"\x18", b"\x22", b"\x2a"
FEATURES_TAG, CHUNK_TAG, DATA_TAG = b"\x0a", b"\x32", b"\x3a"
TAIL = struct.Struct("<BQBIBB")  # ordinal, previous_crc and last, each preceded by its tag.
TAIL_TAGS = (0x69, 0x75, 0x78)
TRAILER_BYTES = TAIL.size + FOOTER.size
FIELD_HEADER_BYTES = 6  # A tag and a padded length.
MAX_FRAME_BYTES = 1 << 30
MAX_GRAPH_BYTES = 1 << 46  # Keeps a batch's arithmetic within int64.

Sizes = tuple[int, ...]


def encode_varint(number: int) -> bytes:
    return (
        bytes([number])
        if number < 128
        else bytes([number & 127 | 128]) + encode_varint(number >> 7)
    )


def encode_padded_varint(length: Any) -> Any:
    """Encode a length, or an array of lengths, as a five-byte varint in a little-endian integer."""
    spread = length & 0x7F | (length & 0x3F80) << 1 | (length & 0x1FC000) << 2
    return spread | (length & 0xFE00000) << 3 | (length & 0x70000000) << 4 | 0x80808080


def encode_field_header(tag: bytes, length: int) -> bytes:
    """Encode the tag and five-byte padded length of a length-delimited protobuf field."""
    return tag + int.to_bytes(encode_padded_varint(length), 5, "little")


@functools.lru_cache(maxsize=1 << 14)
def encode_feature_header(name: str, is_list: bool, length: int) -> bytes:
    """Encode the bytes before a field's data: map entry, key, Feature, BytesList, value header."""
    header = b"" if is_list else encode_field_header(b"\x0a", length)
    header = encode_field_header(b"\x0a", len(header) + length) + header
    header = encode_field_header(b"\x12", len(header) + length) + header
    key = name.encode()
    header = b"\x0a" + encode_varint(len(key)) + key + header
    return encode_field_header(b"\x0a", len(header) + length) + header


class FieldLayout(NamedTuple):
    """One field's layout. Its byte length is `unit_bytes` times the sizes at `size_columns`."""

    spec: FieldSpec
    dtype: np.dtype[Any]
    unit_bytes: int
    size_columns: tuple[int, ...]
    is_text: bool
    is_list: bool
    row_count: int  # Segments stored separately in a batch: 2 for edge_index (sources and targets).
    header_bytes: int


class FrameLayout(NamedTuple):
    """The layout of the plain frame of a graph with given sizes."""

    sizes: dict[str, int]
    shapes: list[tuple[int, ...]]
    offsets: list[int]
    lengths: list[int]
    # Item 0 is the frame up to the features; item k + 1 is the bytes that precede field k.
    framing: list[bytes]
    frame_bytes: int
    body_bytes: int
    head: bytes  # The frame up to the end of the sizes. Reads compare it with the stored bytes.


class RecordLayout:
    """The layout shared by all records of one schema."""

    def __init__(self, schema_bytes: bytes) -> None:
        self.schema_bytes = schema_bytes
        self.schema = schema = decode_schema(schema_bytes)
        self.size_count = len(schema.sets)
        set_indices = {name: index for index, name in enumerate(schema.sets)}
        self.field_layouts = [self._build_field_layout(spec, set_indices) for spec in schema.fields]
        self.sizes_struct = struct.Struct(f"<{self.size_count}Q")
        suffix = SCHEMA_TAG + encode_varint(len(schema_bytes)) + schema_bytes
        suffix += SIZES_TAG + encode_varint(self.sizes_struct.size)
        # The payload up to the sizes, by format version.
        self.prefixes = {
            version: VERSION_TAG + encode_varint(version) + suffix
            for version in (BASE_VERSION, COMPRESSED_VERSION)
        }
        self.prefix = self.prefixes[BASE_VERSION]
        self.head_bytes = len(self.prefix) + self.sizes_struct.size
        self._features_offset = HEADER.size + self.head_bytes + FIELD_HEADER_BYTES
        starts = accumulate(
            (field_layout.header_bytes for field_layout in self.field_layouts),
            initial=self._features_offset,
        )
        # A field's offset is its entry in this list plus the lengths of the preceding fields.
        _, *self.framing_offsets = all_starts = list(starts)
        self.framing_bytes = all_starts[-1] + TRAILER_BYTES
        self.get_frame_layout = functools.lru_cache(maxsize=2048)(self._compute_frame_layout)

    def _build_field_layout(self, spec: FieldSpec, set_indices: dict[str, int]) -> FieldLayout:
        if spec.is_string:
            dtype, unit_bytes, size_columns = np.dtype(np.uint8), 1, [self.size_count]
            self.size_count += 1
        else:
            dtype = get_numpy_dtype(spec.dtype)
            fixed_dims = [dim for dim in spec.dims if isinstance(dim, int)]
            if math.prod(filter(None, fixed_dims)) > MAX_GRAPH_BYTES:
                raise MalformedError(f"field {spec.name!r} declares an impossible shape")
            unit_bytes = dtype.itemsize * math.prod(fixed_dims)
            size_columns = [set_indices[name] for name in spec.sets]
        is_list = spec.is_string and bool(spec.dims)
        rows = int(spec.dims[0]) if spec.set_axis else 1
        header_bytes = len(encode_feature_header(spec.name, is_list, 0))
        return FieldLayout(
            spec,
            dtype,
            unit_bytes,
            tuple(size_columns),
            spec.is_string,
            is_list,
            rows,
            header_bytes,
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return get_record_layout, (self.schema_bytes,)

    def compute_field_lengths(self, sizes: Sequence[Any]) -> list[Any]:
        """Return each field's byte length. `sizes` holds integers (one graph) or arrays (many)."""
        lengths = []
        for field_layout in self.field_layouts:
            length = field_layout.unit_bytes
            for column in field_layout.size_columns:
                length = length * sizes[column]
            lengths.append(length)
        return lengths

    def compute_length_matrix(self, sizes: Array) -> Array:
        """Return the [graph, field] byte lengths for [size, graph] `sizes`, in a few calls."""
        unit_bytes, columns = self._length_factors
        factors = np.ones((sizes.shape[1], self.size_count + 1), np.int64)
        factors[:, :-1] = sizes.T
        return math.prod([factors.take(column, 1) for column in columns], start=unit_bytes)

    @functools.cached_property
    def _length_factors(self) -> tuple[Array, Array]:
        """Each field's `unit_bytes`, and its size columns as [axis, field], padded with -1."""
        units, columns = zip(
            *[(f.unit_bytes, f.size_columns) for f in self.field_layouts], strict=True
        )
        return np.array(units), np.array([*zip_longest(*columns, fillvalue=-1)] or [[-1]])

    def encode_head(self, version: int, sizes: Sizes) -> bytes:
        return self.prefixes[version] + self.sizes_struct.pack(*sizes)

    def check_sizes(self, sizes: Sequence[int]) -> None:
        # A field with an empty axis has no bytes, but its other axes must still not overflow.
        total = 0
        for field_layout in self.field_layouts:
            fixed_dims = [
                dim
                for dim in field_layout.spec.dims
                if isinstance(dim, int) and not field_layout.is_text
            ]
            axes = *fixed_dims, *(sizes[column] for column in field_layout.size_columns)
            total += field_layout.dtype.itemsize * math.prod(filter(None, axes))
        if max([total, *sizes]) > MAX_GRAPH_BYTES:
            raise MalformedError(f"it declares impossible sizes, {tuple(sizes)}")

    def _compute_frame_layout(self, sizes: Sizes) -> FrameLayout:
        set_sizes = dict(zip(self.schema.sets, sizes, strict=False))
        lengths = self.compute_field_lengths(sizes)
        shapes, offsets, framing, body_bytes = [], [], [b""], 0
        for field_layout, length, offset in zip(
            self.field_layouts, lengths, self.framing_offsets, strict=True
        ):
            dims: Any = field_layout.spec.dims
            shapes.append(tuple([set_sizes.get(dim, dim) for dim in dims]))
            offsets.append(offset + body_bytes)
            framing.append(
                encode_feature_header(field_layout.spec.name, field_layout.is_list, length)
            )
            body_bytes += length
        if body_bytes > MAX_GRAPH_BYTES or max(sizes, default=0) >> 31 or not all(lengths):
            self.check_sizes(sizes)
        frame_bytes = self.framing_bytes + body_bytes
        head = encode_frame_header(frame_bytes - HEADER.size - FOOTER.size)
        head += self.encode_head(BASE_VERSION, sizes)
        framing[0] = head + self.encode_features_header(frame_bytes)
        return FrameLayout(
            set_sizes, shapes, offsets, lengths, framing, frame_bytes, body_bytes, head
        )

    def encode_features_header(self, frame_bytes: int) -> bytes:
        return encode_field_header(
            FEATURES_TAG, frame_bytes - self._features_offset - TRAILER_BYTES
        )


@functools.lru_cache(maxsize=64)
def get_record_layout(schema_bytes: bytes) -> RecordLayout:
    return RecordLayout(schema_bytes)


def check_version(version: int, path: str) -> None:
    if version > COMPRESSED_VERSION:
        raise UnreadableError(
            f"{path}: written in format version {version}, and this graphrecord reads up to "
            f"version {COMPRESSED_VERSION}. Upgrade graphrecord."
        )
