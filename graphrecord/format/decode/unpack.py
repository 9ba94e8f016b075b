"""Reads graphs that are stored in chunks."""

import contextlib
from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import numpy as np

from graphrecord.errors import MalformedError
from graphrecord.format.chunks import (
    MAX_CHUNK_HEADER_BYTES,
    PARTIAL_ENCODED_CHUNK,
    decode_single_chunks,
    decompress,
    parse_chunk_header,
)
from graphrecord.format.decode.blocks import Block, run_blocks, split_frame
from graphrecord.format.decode.copies import CopyPlan
from graphrecord.format.decode.frames import FrameReader, allocate_discard_buffer
from graphrecord.format.decode.rows import BufferSplitter, Row
from graphrecord.format.record_layout import (
    BASE_VERSION,
    MAX_FRAME_BYTES,
    TAIL,
    TRAILER_BYTES,
    VERSION_OFFSET,
    RecordLayout,
)
from graphrecord.format.scan.spans import BAD_CHUNK_ORDER
from graphrecord.model.arrays import Array
from graphrecord.system.copying import CopyList, create_views
from graphrecord.tfrecord.framing import (
    BLOCK_BYTES,
    FOOTER,
    FRAMING_BYTES,
    HEADER,
    view_at_byte_offsets,
)
from graphrecord.tfrecord.scanner import (
    BAD_PAYLOAD,
    INDEX_MISMATCH,
    extract_payload,
    parse_frame_length,
    validate_frame_crc,
)
from graphrecord.threads import run_in_parallel

_SMALL_BODY_BYTES = 1 << 17  # Below this mean body size, graphs are decompressed in bulk.


def read_chunked_graphs(
    record_layout: RecordLayout,
    frames: FrameReader,
    graphs: slice,
    body_lengths: Array,
    copies: CopyPlan,
    thread_count: int,
) -> Array:
    """Read the chunked `graphs` of `frames` into `copies`. Returns each graph's tail and footer."""
    trailers = np.empty((len(body_lengths), TRAILER_BYTES), np.uint8)
    # Each part costs a hundred NumPy calls, which a single thread should repeat less often.
    parts = frames.split_for_scratch(
        graphs, thread_count, body_lengths // (1 if thread_count > 1 else 3)
    )
    threads_per_part = max(1, thread_count // len(parts))

    def read_part(item: tuple[slice, Block]) -> None:
        part, block = item
        local = slice(part.start - graphs.start, part.stop - graphs.start)
        part_copies, lengths = copies.select(np.s_[:, local]), body_lengths[local]
        if sum(lengths.tolist()) < _SMALL_BODY_BYTES * len(lengths):
            destinations = part_copies.to_copy_list()
            # The variable keeps the buffer alive during the copy.
            _discard_buffer = (
                allocate_discard_buffer(destinations) if copies.has_unselected else None
            )
            # If a graph has several chunks or is corrupt, read the graphs individually.
            with contextlib.suppress(MalformedError):
                trailers[local] = _read_single_chunks(
                    record_layout, frames, part, block, lengths, destinations
                )
                return
        buffers, bounds = create_views(part_copies.to_copy_list()), part_copies.get_graph_bounds()
        rows = map(frames.rows.table.get_row, frames.rows.positions[part].tolist())
        for trailer, row, (first, stop) in zip(
            trailers[local], rows, pairwise(bounds), strict=True
        ):
            trailer.data[:] = read_chunked_graph(
                record_layout, row, buffers[first:stop], threads_per_part, copies.targets
            )

    items = list(zip(parts, frames.build_scratch_blocks(parts), strict=True))
    run_in_parallel(thread_count, read_part, items, copies.targets)
    return trailers


def _read_single_chunks(
    record_layout: RecordLayout,
    frames: FrameReader,
    graphs: slice,
    block: Block,
    body_lengths: Array,
    destinations: CopyList,
) -> Array:
    """Read the bodies of single-frame graphs into `destinations`. Returns each frame's trailer."""
    lengths, head_bytes = frames.rows.lengths[graphs], HEADER.size + record_layout.head_bytes
    if lengths.min() < head_bytes + TRAILER_BYTES:
        raise MalformedError(INDEX_MISMATCH)
    ends = lengths.cumsum()
    buffers, starts = block.read(), ends - lengths
    scratch = np.frombuffer(buffers[0], np.uint8)
    heads, trailers = (
        view_at_byte_offsets(scratch, f"V{width}")[offset].view(np.uint8).reshape(-1, width)
        for offset, width in ((starts, head_bytes), (ends - TRAILER_BYTES, TRAILER_BYTES))
    )
    versions = frames.rows.kinds[graphs]
    # `check_framing` expects BASE_VERSION, which results only if a frame has the listed version.
    heads[:, HEADER.size + VERSION_OFFSET] ^= (versions ^ BASE_VERSION).astype(np.uint8)
    frames.check_framing(graphs, heads, trailers)
    block.compute_checksum(buffers)
    if block.crc != frames.crcs[graphs.stop - 1]:
        raise MalformedError(BAD_PAYLOAD)
    extents, sizes = (starts + head_bytes, ends - TRAILER_BYTES), frames.rows.sizes[:, graphs]
    decode_single_chunks(
        record_layout, scratch, *extents, body_lengths, sizes, versions, destinations
    )
    return np.asarray(trailers)


def read_chunked_graph(
    record_layout: RecordLayout,
    row: Row,
    buffers: Iterable[Any],
    thread_count: int,
    keep_alive: object = None,
) -> Any:
    """Read one graph's body into `buffers`, chunk by chunk. Returns its last frame's trailer."""
    source, offset, end = row.source, row.offset, row.offset + row.length
    head = record_layout.encode_head(row.kind, row.sizes)
    targets = BufferSplitter(buffers)
    prefix_bytes = HEADER.size + len(head) + MAX_CHUNK_HEADER_BYTES
    field_lengths = record_layout.compute_field_lengths(row.sizes)
    body_bytes, body_offset, crc = sum(field_lengths), 0, 0
    trailer: Any = b""
    while offset < end:
        remaining_bytes = end - offset
        frame = source.read(
            offset, remaining_bytes if remaining_bytes < BLOCK_BYTES else prefix_bytes
        )
        length = parse_frame_length(frame) + FRAMING_BYTES
        if length > min(remaining_bytes, MAX_FRAME_BYTES):
            raise MalformedError(INDEX_MISMATCH)
        try:
            if not frame.startswith(head, HEADER.size):
                raise MalformedError(INDEX_MISMATCH)
            payload_prefix = memoryview(frame)[HEADER.size :]
            chunk, data_offset = parse_chunk_header(
                payload_prefix, len(head), length - FRAMING_BYTES
            )
            if chunk.offset != body_offset or body_offset + chunk.length > body_bytes:
                raise MalformedError(BAD_CHUNK_ORDER)
            if chunk.encoded and chunk.length != body_bytes:
                raise MalformedError(PARTIAL_ENCODED_CHUNK)
        except MalformedError:
            extract_payload(source.read(offset, length))  # Report a checksum mismatch first.
            raise
        if chunk.zstd or length < BLOCK_BYTES:
            frame = frame if length <= len(frame) else source.read(offset, length)
            data = extract_payload(frame)[data_offset : -TAIL.size]
            decompressed = decompress(chunk, data, record_layout, field_lengths)
            # Most graphs have one chunk, which needs no splitting.
            is_whole = chunk.length == body_bytes
            _copy_to_buffers(decompressed, buffers if is_whole else targets.take(chunk.length))
            trailer = frame[length - TRAILER_BYTES : length]
        else:
            reread_prefix, trailer = bytearray(HEADER.size + data_offset), bytearray(TRAILER_BYTES)
            frame_buffers = [
                memoryview(reread_prefix),
                *targets.take(chunk.length),
                memoryview(trailer),
            ]
            blocks = split_frame((source, offset, length), frame_buffers)
            validate_frame_crc(trailer, *run_blocks(blocks, thread_count, keep_alive))
            # The parsed bytes must equal the checksummed bytes.
            if not frame.startswith(reread_prefix):
                raise MalformedError(BAD_PAYLOAD)
        if offset > row.offset and TAIL.unpack_from(trailer)[3] != crc:
            raise MalformedError(BAD_CHUNK_ORDER)
        crc = FOOTER.unpack_from(trailer, TAIL.size)[0]
        offset, body_offset = offset + length, body_offset + chunk.length
    if body_offset != body_bytes or crc != row.crc:
        raise MalformedError(INDEX_MISMATCH)
    return trailer


def _copy_to_buffers(data: memoryview, buffers: Iterable[Any]) -> None:
    offset = 0
    for buffer in buffers:
        if isinstance(buffer, int):
            offset += buffer
        else:
            buffer[:] = data[offset : (offset := offset + len(buffer))]
