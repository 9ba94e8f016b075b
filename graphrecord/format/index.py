"""The table of a file's graphs, and its encoding as an index file."""

import hashlib
import io
import struct
from array import array
from collections.abc import Collection, Iterator, Mapping
from typing import IO, Any, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError

from graphrecord.errors import MalformedError
from graphrecord.format.index_columns import Column, decode_column, encode_column, is_single_valued
from graphrecord.format.record_layout import FieldLayout, RecordLayout, Sizes, get_record_layout
from graphrecord.format.record_pb2 import IndexHeader
from graphrecord.model.arrays import Array
from graphrecord.tfrecord.framing import FOOTER, HEADER, encode_frame_buffers
from graphrecord.tfrecord.scanner import CorruptRegion, parse_frame_length, scan_frames

INDEX_SUFFIX = ".index"
# Version 3 only adds the kind COMPRESSED. A release that does not know it scans the data instead.
BASE_INDEX_VERSION, COMPRESSED_INDEX_VERSION = 2, 3
# Not a valid frame header, so TFRecord tools reject an index instead of reading records from it.
MAGIC = b"graphrecord index\n"

# The kinds of graph. For chunks, the kind equals the format version. LOST is never stored.
PLAIN, CHUNKED, COMPRESSED, LOST = range(4)
CHUNK_BYTES = 64 << 20  # Default maximum frame size when writing.


class ShardStamp(NamedTuple):
    """Identifies a shard's set: the set's `digest`, the shard `number` and the `total` count."""

    digest: bytes
    number: int
    total: int


def encode_file_signature(size: int, last_crc: int) -> bytes:
    """Return bytes that identify a file's content: each frame includes the previous frame's CRC."""
    return struct.pack("<QI", size, last_crc)


def compute_shard_stamps(signatures: list[bytes]) -> list[ShardStamp]:
    """Return each shard's stamp, given the `encode_file_signature` result of every shard."""
    digest = hashlib.sha256(b"".join(signatures)).digest()
    return [ShardStamp(digest, number, len(signatures)) for number in range(len(signatures))]


class Table(NamedTuple):
    """One row per graph, with the total length of its frames and the CRC of its last frame."""

    record_layout: RecordLayout | None  # None only if the file has no valid graph.
    lengths: Array
    crcs: Array
    kinds: Array
    sizes: Array
    explicit_offsets: Array | None = None  # Set only if corrupt bytes lie between the rows.
    stamp: ShardStamp | None = None

    @property
    def schema_bytes(self) -> bytes:
        return self.record_layout.schema_bytes if self.record_layout else b""

    @property
    def seems_compressed(self) -> bool:
        """In format version 1, only compression puts a graph that fits one frame in a chunk."""
        is_small_chunk = (self.kinds == CHUNKED) & (self.lengths < CHUNK_BYTES)
        return bool((is_small_chunk | (self.kinds == COMPRESSED)).any())

    @property
    def file_signature(self) -> bytes:
        last_crc = self.crcs.item(-1) if len(self.crcs) else 0
        return encode_file_signature(int(self.lengths.sum(dtype=np.uint64)), last_crc)

    @property
    def offsets(self) -> Array:
        if self.explicit_offsets is not None:
            return self.explicit_offsets
        lengths = self.lengths.astype(np.int64)
        offsets: Array = lengths.cumsum() - lengths
        return offsets


def narrow_dtype(integers: Any) -> Array:
    values = np.asarray(integers)
    return values.astype(np.min_scalar_type(int(values.max(initial=0))))


class TableBuilder:
    def __init__(self, record_layout: RecordLayout | None) -> None:
        self.record_layout = record_layout
        self.offsets, self.lengths, self.sizes = array("q"), array("q"), array("q")
        self.crcs, self.kinds = array("I"), array("B")

    def __len__(self) -> int:
        return len(self.kinds)

    def add(self, offset: int, length: int, crc: int, kind: int, sizes: Sizes) -> None:
        self.offsets.append(offset)
        self.lengths.append(length)
        self.crcs.append(crc)
        self.kinds.append(kind)
        self.sizes.extend(sizes)

    def build(self) -> Table:
        sizes = narrow_dtype(self.sizes).reshape(
            len(self), self.record_layout.size_count if self.record_layout else 0
        )
        columns = narrow_dtype(self.lengths), np.array(self.crcs), np.array(self.kinds), sizes
        table, offsets = Table(self.record_layout, *columns), np.array(self.offsets)
        if np.array_equal(offsets, table.offsets):
            return table
        return table._replace(explicit_offsets=offsets)


def encode_index(table: Table, columns: Mapping[str, Any]) -> Iterator[Any]:
    """Yield the buffers of an index file. `columns` maps single-valued fields to their bytes."""
    names = list(table.record_layout.schema) if table.record_layout and len(table.kinds) else []
    header = IndexHeader(
        version=COMPRESSED_INDEX_VERSION if COMPRESSED in table.kinds else BASE_INDEX_VERSION,
        schema=table.schema_bytes,
        graphs=len(table.kinds),
        length_width=table.lengths.itemsize,
        size_width=table.sizes.itemsize,
        columns=[field_index for field_index, name in enumerate(names) if name in columns],
    )
    yield from _encode_header(header, table.stamp)
    rows = b"".join(
        column.tobytes() for column in (table.lengths, table.crcs, table.kinds, table.sizes)
    )
    for payload in rows, *(columns[names[field_index]] for field_index in header.columns):
        yield from encode_frame_buffers(payload)


def add_shard_stamp(index: bytes, stamp: ShardStamp) -> list[Any]:
    """Return the buffers of a copy of the index file `index` that has `stamp` in its header."""
    stream = io.BytesIO(index)
    header = _read_header(stream, len(index))
    return [*_encode_header(header, stamp), memoryview(index)[stream.tell() :]]


def _encode_header(header: IndexHeader, stamp: ShardStamp | None) -> list[Any]:
    if stamp:
        header.shards_digest, header.shard, header.shards = stamp
    return [MAGIC, *encode_frame_buffers(header.SerializeToString())]


class Index(NamedTuple):
    table: Table
    columns: dict[str, Column]  # The requested columns that the index contains.

    def matches_values(self, rows: Array | slice, values: Mapping[str, Any]) -> bool:
        """Return whether the columns match `values`, the decoded fields of the graphs in `rows`."""
        assert self.table.record_layout
        schema = self.table.record_layout.schema
        return all(
            column[rows].tobytes() == encode_column(schema[name], values[name])
            for name, column in self.columns.items()
        )


def decode_index(stream: IO[bytes], size: int, names: Collection[str] | None = ()) -> Index:
    """Read the rows and the columns in `names`. `names=None` reads and checks the entire index."""
    header = _read_header(stream, size)
    table = _decode_rows(header, _read_payload(stream, size))
    if header.shards:
        table = table._replace(stamp=ShardStamp(header.shards_digest, header.shard, header.shards))
    columns: dict[str, Column] = {}
    if names is not None and not names:
        return Index(table, columns)
    for field_layout in _get_indexed_fields(header, table.record_layout):
        if names is None or field_layout.spec.name in names:
            columns[field_layout.spec.name] = decode_column(
                field_layout, table.sizes, _read_payload(stream, size)
            )
        else:
            length = parse_frame_length(stream.read(HEADER.size))
            stream.seek(min(stream.tell() + length + FOOTER.size, size))
    if names is None and stream.read(1):
        raise MalformedError("it has trailing bytes after its last frame")
    return Index(table, columns)


def _read_payload(stream: IO[bytes], size: int) -> bytes:
    frame = next(scan_frames(stream, size - stream.tell()), CorruptRegion(size, "it is truncated"))
    if isinstance(frame, CorruptRegion):
        raise MalformedError(frame.cause)
    return frame.payload


def _read_header(stream: IO[bytes], size: int) -> IndexHeader:
    if stream.read(len(MAGIC)) != MAGIC:
        raise MalformedError("it is not a graphrecord index")
    try:
        header = IndexHeader.FromString(_read_payload(stream, size))
    except DecodeError:
        raise MalformedError("its header does not parse") from None
    if not 1 <= header.version <= COMPRESSED_INDEX_VERSION:
        raise MalformedError(f"it has index version {header.version}")
    return header


def _get_indexed_fields(
    header: IndexHeader, record_layout: RecordLayout | None
) -> list[FieldLayout]:
    field_layouts = record_layout.field_layouts if record_layout else []
    field_indices = list(header.columns)
    if header.has_ids:
        field_indices = [
            k for k, field_layout in enumerate(field_layouts) if field_layout.spec.name == "id"
        ] or [len(field_layouts)]
    if not all(
        k < len(field_layouts) and is_single_valued(field_layouts[k].spec) for k in field_indices
    ):
        raise MalformedError("it lists a column that the graphs do not have")
    return [field_layouts[k] for k in field_indices]


def _decode_rows(header: IndexHeader, rows: bytes) -> Table:
    count = header.graphs
    record_layout = get_record_layout(header.schema) if count else None
    width = record_layout.size_count if record_layout else 0
    if not {header.length_width, header.size_width} <= {1, 2, 4, 8}:
        raise MalformedError("its columns have impossible widths")
    widths = header.length_width, 4, 1, header.size_width * width
    if len(rows) != count * sum(widths):
        raise MalformedError(f"its rows are not those of {count:,} graphs")
    read = io.BytesIO(rows).read
    lengths, crcs, kinds, flat_sizes = (
        np.frombuffer(read(count * row_bytes), f"<u{item_bytes}")
        for row_bytes, item_bytes in zip(widths, (*widths[:3], header.size_width), strict=True)
    )
    sizes = flat_sizes.reshape(count, width)
    if record_layout:
        record_layout.check_sizes([int(column.max()) for column in sizes.T])
        overflows = lengths.itemsize == 8 and lengths.sum(dtype=np.float64) > 2.0**62
        max_kind = COMPRESSED if header.version >= COMPRESSED_INDEX_VERSION else CHUNKED
        if kinds.max() > max_kind or lengths.min() < record_layout.head_bytes or overflows:
            raise MalformedError("it has an impossible row")
    return Table(record_layout, lengths, crcs, kinds, sizes)
