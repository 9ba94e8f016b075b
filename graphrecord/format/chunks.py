"""Chunk frames, which store a slice of a graph's body, optionally compressed, not features."""

import functools
import threading
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import zstandard
from google.protobuf.message import DecodeError

from graphrecord.errors import MalformedError
from graphrecord.format.field_encoding.content import split_contents
from graphrecord.format.field_encoding.decode import decode_body
from graphrecord.format.field_encoding.decode_batch import decode_batch
from graphrecord.format.field_encoding.encode import encode_fields
from graphrecord.format.record_layout import (
    CHUNK_TAG,
    COMPRESSED_VERSION,
    DATA_TAG,
    FIELD_HEADER_BYTES,
    MAX_FRAME_BYTES,
    TAIL,
    VERSION_OFFSET,
    RecordLayout,
    encode_field_header,
    encode_padded_varint,
)
from graphrecord.format.record_pb2 import Chunk
from graphrecord.model.arrays import Array
from graphrecord.system.copying import CopyList, scatter
from graphrecord.tfrecord.framing import view_at_byte_offsets

PARTIAL_ENCODED_CHUNK = "an encoded chunk is not its graph's whole body"
_BAD_HEADER = "its chunk header is not well formed"
# Only a chunk with no offset can be `encoded`, so that flag adds nothing to the maximum.
MAX_CHUNK_HEADER_BYTES = 2 + 11 + 6 + 2 + 2 + FIELD_HEADER_BYTES
_FIRST_HEADER_BYTES = 2 + 6 + 2 + 2 + 2  # A first chunk's header omits the offset.
# Missing from builds that use the system's zstd.
_BATCH_DECOMPRESS_FEATURE = "multi_decompress_to_buffer"
_PLANE_COUNT = 4
_MIN_SHUFFLE_BYTES = 1 << 12  # Smaller bodies compress better without byte shuffling.
_MIN_ENCODED_BYTES = 1 << 12  # For smaller bodies, encoding costs more time than it is worth.
_MIN_BLOCK_BYTES = 400  # A shorter zstd block does not repay a separate entropy code.
_ZSTD, _SHUFFLED, _ENCODED = 1, 2, 4
MAX_COMPRESSION_RATIO = 1 << 15  # zstd needs 4 bytes for a block of at most 128 KiB.


class _Codecs(threading.local):
    def __init__(self) -> None:
        self.compressor = zstandard.ZstdCompressor(level=6)
        # Deltas are mostly noise, in which short matches cost more bits than literals.
        self.delta_compressor = zstandard.ZstdCompressor(
            compression_params=zstandard.ZstdCompressionParameters.from_level(
                1, min_match=7, write_content_size=True
            )
        )
        self.decompressor = zstandard.ZstdDecompressor()


_codecs = _Codecs()


def encode_chunk_header(chunk: Chunk, data_bytes: int) -> bytes:
    """Encode the bytes between a record's head and its chunk data."""
    message = chunk.SerializeToString()
    return CHUNK_TAG + bytes([len(message)]) + message + encode_field_header(DATA_TAG, data_bytes)


def parse_chunk_header(
    payload_prefix: Any, head_bytes: int, payload_bytes: int
) -> tuple[Chunk, int]:
    """Parse the start of a payload. Returns the Chunk and the offset of its data."""
    remaining = memoryview(payload_prefix)[head_bytes:]
    chunk = _parse_header(remaining)
    header_bytes = 2 + remaining[1] + FIELD_HEADER_BYTES
    stored_bytes = payload_bytes - head_bytes - header_bytes - TAIL.size
    if stored_bytes < 0 or remaining[:header_bytes] != encode_chunk_header(chunk, stored_bytes):
        raise MalformedError(_BAD_HEADER)
    if chunk.encoded and payload_prefix[VERSION_OFFSET] != COMPRESSED_VERSION:
        raise MalformedError(_BAD_HEADER)
    max_length = min(stored_bytes * MAX_COMPRESSION_RATIO, MAX_FRAME_BYTES)
    if chunk.length > max_length or (not chunk.zstd and chunk.length != stored_bytes):
        raise MalformedError(
            f"{stored_bytes:,} stored bytes cannot hold a chunk of {chunk.length:,}"
        )
    return chunk, head_bytes + header_bytes


def _parse_header(data: Any) -> Chunk:
    try:
        chunk = Chunk.FromString(bytes(data[2 : 2 + data[1]]))
    except (DecodeError, IndexError):
        raise MalformedError("its chunk header does not parse") from None
    if (chunk.shuffled or chunk.encoded) and not chunk.zstd:
        raise MalformedError(_BAD_HEADER)
    return chunk


def compress(chunk: Chunk, raw: bytes) -> bytes:
    """Return the bytes to store for `raw`, and set `chunk.zstd` and `chunk.shuffled` to match."""
    shuffled, compressor = len(raw) >= _MIN_SHUFFLE_BYTES, _codecs.compressor
    compressed = (
        _compress_buffers(compressor, _shuffle(raw)) if shuffled else compressor.compress(raw)
    )
    if len(compressed) >= len(raw):
        return raw
    chunk.zstd, chunk.shuffled = True, shuffled
    return compressed


def compress_fields(
    chunk: Chunk, record_layout: RecordLayout, values: Sequence[Any], lengths: Sequence[int]
) -> bytes | None:
    """Like `compress`, for a whole body, with its fields encoded. None if encoding does not pay."""
    if chunk.length < _MIN_ENCODED_BYTES or not (
        section := encode_fields(record_layout, values, lengths)
    ):
        return None
    field_layouts, raw_indices = record_layout.field_layouts, section.raw_field_indices
    raw = b"".join(
        [values[k] if field_layouts[k].is_text else values[k].tobytes() for k in raw_indices]
    )
    word_bytes = sum([lengths[k] for k in raw_indices if field_layouts[k].dtype.itemsize > 1])
    if shuffled := word_bytes >= _MIN_SHUFFLE_BYTES:
        compressed = _compress_buffers(_codecs.compressor, [*section.buffers, *_shuffle(raw)])
    else:
        compressed = _compress_buffers(_codecs.delta_compressor, [*section.buffers, raw])
    # Readers reject a higher ratio, which bounds what a small file can make them allocate.
    if not len(compressed) < chunk.length <= len(compressed) * MAX_COMPRESSION_RATIO:
        return None
    chunk.zstd, chunk.shuffled, chunk.encoded = True, shuffled, True
    return compressed


def _shuffle(raw: bytes) -> list[bytes]:
    """Group bytes by their offset within 4-byte words: high bytes repeat, and low ones don't."""
    source = np.frombuffer(raw, np.uint8)
    return [source[plane::_PLANE_COUNT].tobytes() for plane in range(_PLANE_COUNT)]


def _compress_buffers(compressor: zstandard.ZstdCompressor, buffers: Sequence[Any]) -> bytes:
    """Return one zstd frame in which each long buffer has its own entropy code or is stored raw."""
    stream, blocks = compressor.compressobj(size=sum(map(len, buffers))), []
    for buffer in buffers:
        if is_long := len(buffer) >= _MIN_BLOCK_BYTES:
            blocks.append(stream.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK))
        blocks.append(stream.compress(buffer))
        if is_long:
            blocks.append(stream.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK))
    return b"".join([*blocks, stream.flush()])


def decompress(
    chunk: Chunk, data: memoryview, record_layout: RecordLayout, field_lengths: list[int]
) -> memoryview:
    """Return the range of the body that `data` holds."""
    if not chunk.zstd:
        return data
    buffers = _decompress_all([data], [chunk.length], [chunk.encoded])
    if not chunk.encoded:
        return _unshuffle(buffers)[0] if chunk.shuffled else memoryview(buffers[0])
    ((table, planes, patches, raw),) = split_contents(record_layout, buffers, [True])
    content = table, planes, patches, _unshuffle([raw])[0] if chunk.shuffled else raw
    return memoryview(decode_body(record_layout, content, field_lengths))


def _decompress_all(compressed: list[Any], lengths: list[int], is_encoded: Iterable[Any]) -> Any:
    """Decompress chunks of `lengths` bytes. The content of an encoded chunk must be shorter."""
    try:
        content_lengths = list(map(zstandard.frame_content_size, compressed))
        if content_lengths != lengths or any(is_encoded):
            for content_length, length, encoded in zip(
                content_lengths, lengths, is_encoded, strict=True
            ):
                if not (0 < content_length < length if encoded else content_length == length):
                    raise MalformedError("its zstd data is not as long as its chunk header says")
        decompressor = _codecs.decompressor
        if (
            len(compressed) > 1
            and all(lengths)
            and _BATCH_DECOMPRESS_FEATURE in zstandard.backend_features
        ):
            return decompressor.multi_decompress_to_buffer(compressed)  # Releases the GIL once.
        return [decompressor.decompress(data, allow_extra_data=False) for data in compressed]
    except zstandard.ZstdError as error:
        raise MalformedError(f"its zstd data is invalid ({error})") from None


def decode_single_chunks(
    record_layout: RecordLayout,
    frames: Array,
    starts: Array,
    ends: Array,
    lengths: Array,
    sizes: Array,
    versions: Array,
    destinations: CopyList,
) -> None:
    """Decode the bodies of single-chunk graphs, of `lengths` bytes each, into `destinations`.

    The chunk header and data of graph i are `frames[starts[i] : ends[i]]`, its sizes are
    `sizes[:, i]`, and its format version is `versions[i]`.
    """
    header_bytes = frames[starts + 1].astype(np.int64) + 2
    headers = (
        view_at_byte_offsets(frames, f"V{_FIRST_HEADER_BYTES}")[starts]
        .view(np.uint8)
        .reshape(len(starts), -1)
    )
    # NumPy strips trailing zeros.
    headers *= np.arange(_FIRST_HEADER_BYTES) < header_bytes[:, None]
    packed_headers = np.array(
        list(map(_pack_header_fields, headers.view(f"S{_FIRST_HEADER_BYTES}")[:, 0].tolist()))
    )
    starts = starts + header_bytes + FIELD_HEADER_BYTES
    stored_bytes, is_compressed = ends - starts, packed_headers & _ZSTD != 0
    is_encoded = packed_headers & _ENCODED != 0
    if (packed_headers >> 8 != lengths).any() or (packed_headers >> 3 & 31 != header_bytes).any():
        raise MalformedError("a chunk is not its graph's whole body")
    data_headers = view_at_byte_offsets(frames, "<u8")[starts - 8] >> np.uint64(16)
    if (
        (data_headers.view(np.int64) != encode_padded_varint(stored_bytes) << 8 | DATA_TAG[0])
        | np.where(
            is_compressed, stored_bytes * MAX_COMPRESSION_RATIO < lengths, stored_bytes != lengths
        )
        | is_encoded & (versions != COMPRESSED_VERSION)
    ).any():
        raise MalformedError(_BAD_HEADER)
    data, encoded_flags = frames.data, is_encoded.tolist()
    buffers: Any = [
        data[start:end] for start, end in zip(starts.tolist(), ends.tolist(), strict=True)
    ]
    if is_compressed.all():
        buffers = _decompress_all(buffers, lengths.tolist(), encoded_flags)
    else:
        indices = is_compressed.nonzero()[0].tolist()
        decompressed = _decompress_all(
            [buffers[k] for k in indices], lengths[indices].tolist(), is_encoded[indices].tolist()
        )
        for k, content in zip(indices, decompressed, strict=True):
            buffers[k] = content
    shuffled_indices = (packed_headers & _SHUFFLED).nonzero()[0].tolist()
    if any(encoded_flags):
        contents = split_contents(record_layout, buffers, encoded_flags)
        unshuffled = _unshuffle([contents[k][-1] for k in shuffled_indices])
        for k, raw in zip(shuffled_indices, unshuffled, strict=True):
            table, planes, patches, _ = contents[k]
            contents[k] = table, planes, patches, raw
        decode_batch(record_layout, contents, sizes, destinations)
        return
    if shuffled_indices:
        buffers = list(buffers)
        unshuffled = _unshuffle([buffers[k] for k in shuffled_indices])
        for k, raw in zip(shuffled_indices, unshuffled, strict=True):
            buffers[k] = raw
    scatter(memoryview(bytearray().join(buffers)), destinations)


@functools.lru_cache(maxsize=1 << 14)
def _pack_header_fields(header: bytes) -> int:
    """Pack a first chunk's length, header length and three flags into one integer."""
    chunk = _parse_header(header)
    if (
        chunk.offset
        or header != encode_chunk_header(chunk, 0)[:-FIELD_HEADER_BYTES]
        or chunk.length >> 31
    ):
        raise MalformedError("its chunk header is not that of a first chunk")
    flags = chunk.zstd * _ZSTD | chunk.shuffled * _SHUFFLED | chunk.encoded * _ENCODED
    return chunk.length << 8 | len(header) << 3 | flags


def _unshuffle(buffers: list[Any]) -> list[memoryview]:
    """Undo byte shuffling for all buffers at once: per-call overhead dominates for small ones."""
    if not buffers:
        return []
    planes: list[list[Any]] = [[] for _ in range(_PLANE_COUNT)]
    slices, total = [], 0
    for raw in [memoryview(raw) for raw in buffers]:
        (word_count, remainder), offset = divmod(len(raw), _PLANE_COUNT), 0
        for plane_index, plane in enumerate(planes):
            plane.append(raw[offset : (offset := offset + word_count + (plane_index < remainder))])
            if 0 < remainder <= plane_index:  # Pad the last word.
                plane.append(b"\0")
        slices.append(slice(total, total + len(raw)))
        total += (word_count + (remainder > 0)) * _PLANE_COUNT
    target = np.empty(total, np.uint8)
    for plane_index, plane in enumerate(planes):
        source = plane[0] if len(plane) == 1 else b"".join(plane)
        target[plane_index::_PLANE_COUNT] = np.frombuffer(source, np.uint8)
    return list(map(target.data.__getitem__, slices))
