"""Splits the reads of indexed frames into blocks, and validates the frames against the index."""

from collections.abc import Iterator
from itertools import pairwise, starmap
from typing import Any

import numpy as np

from graphrecord.errors import MalformedError
from graphrecord.format.decode.blocks import (
    SCRATCH_BYTES,
    Block,
    fill_zeros,
    run_blocks,
    split_frame,
)
from graphrecord.format.decode.copies import CopyPlan
from graphrecord.format.decode.rows import ReadRequest, Rows
from graphrecord.format.record_layout import RecordLayout
from graphrecord.model.arrays import Array, compute_offsets, concatenate_rows
from graphrecord.model.buffers import get_private_pool
from graphrecord.system.copying import CopyList, create_views, get_address
from graphrecord.tfrecord.framing import (
    FOOTER,
    HEADER,
    build_crc_reset_blocks,
    encode_frame_headers,
    unmask_crc,
)
from graphrecord.threads import run_in_parallel

# The caller rereads each graph to find the record and cause.
RECORD_MISMATCH = "a record does not match"
# From this mean size, byte ranges are read directly into their arrays.
_LARGE_RANGE_BYTES = 8 << 10
_LARGE_READ_BYTES = 32 << 10  # From this mean size, a read is faster than a copy from a mapping.
_SCRATCH_FILL_BYTES = SCRATCH_BYTES * 3 // 4


class FrameReader:
    """The frames of `rows`, with the values that reading any slice of them needs precomputed."""

    def __init__(self, record_layout: RecordLayout, rows: Rows) -> None:
        self.rows, self._prefix = rows, record_layout.prefix
        self._starts = compute_offsets(rows.lengths)  # Offsets if the frames were concatenated.
        self.crcs = unmask_crc(rows.crcs.astype(np.uint32))
        self._crc_reset_blocks = build_crc_reset_blocks(self.crcs)
        self._headers = encode_frame_headers(rows.lengths)
        self._sizes, self._footers = np.ascontiguousarray(rows.sizes.T), rows.crcs.astype("<u4")
        files, offsets = rows.files, rows.offsets
        needs_seek = (offsets[:-1] + rows.lengths[:-1] != offsets[1:]) | (files[:-1] != files[1:])
        # Cumulative number of seeks before each frame.
        self._seek_counts = compute_offsets(needs_seek)

    def read(self, graphs: slice, copies: CopyPlan, thread_count: int) -> None:
        """Read plain frames into `copies`, and check each payload against its CRC in the index."""
        byte_ranges, discard_buffer = copies.to_copy_list(), None
        total_bytes = self._starts.item(graphs.stop) - self._starts.item(graphs.start)
        if total_bytes >= len(byte_ranges) * _LARGE_RANGE_BYTES:
            blocks, crcs = self._build_direct_blocks(graphs, copies, byte_ranges), self.crcs[graphs]
            # Zero here and not per block: several blocks may fill one graph's padded region.
            run_in_parallel(
                thread_count,
                fill_zeros,
                [padded_row for padded_view in copies.padded_views for padded_row in padded_view],
            )
        else:
            discard_buffer = allocate_discard_buffer(byte_ranges) if copies.has_unselected else None
            blocks, crcs = self._build_scatter_blocks(graphs, copies, byte_ranges, thread_count)
        thread_count = (
            thread_count if total_bytes > _SCRATCH_FILL_BYTES or copies.padded_views else 1
        )
        if run_blocks(blocks, thread_count, (copies, discard_buffer)) != crcs.tolist():
            raise MalformedError(RECORD_MISMATCH)

    def _build_direct_blocks(
        self, graphs: slice, copies: CopyPlan, byte_ranges: CopyList
    ) -> list[Block]:
        buffers, bounds, blocks = create_views(byte_ranges), pairwise(copies.get_graph_bounds()), []
        for read, (start, stop) in zip(self.rows.iter_reads(graphs), bounds, strict=True):
            blocks += split_frame(read, buffers[start:stop])
        return blocks

    def _build_scatter_blocks(
        self, graphs: slice, copies: CopyPlan, byte_ranges: CopyList, thread_count: int
    ) -> tuple[list[Block], Array]:
        """Return blocks that read through the scratch buffer, and the expected CRC of each."""
        parts = self.split_for_scratch(
            graphs, thread_count, sum([padded_view.shape[1] for padded_view in copies.padded_views])
        )
        blocks, bounds = self.build_scratch_blocks(parts), copies.get_graph_bounds()
        for part, block in zip(parts, blocks, strict=True):
            start, stop = part.start - graphs.start, part.stop - graphs.start
            block.destinations = byte_ranges[bounds[start] : bounds[stop]]
            block.padded_views = [padded_view[start:stop] for padded_view in copies.padded_views]
        return blocks, self.crcs.take([part.stop - 1 for part in parts])

    def split_for_scratch(
        self, graphs: slice, thread_count: int, extra_bytes: Any = 0
    ) -> list[slice]:
        """Split `graphs` into slices that fit the scratch buffer, with `extra_bytes` per frame."""
        first, stop = graphs.start, graphs.stop
        totals = (self.rows.lengths[graphs] + extra_bytes).cumsum()
        if (count := -(-(total := totals.item(-1)) // _SCRATCH_FILL_BYTES)) < 2:
            return [graphs]
        count += -count % thread_count  # Round up, so that all threads finish together.
        boundaries = totals.searchsorted([total * k // count for k in range(1, count)]) + first
        return list(starmap(slice, pairwise(dict.fromkeys([first, *boundaries.tolist(), stop]))))

    def build_scratch_blocks(self, parts: list[slice]) -> list[Block]:
        """Return the blocks that read the consecutive slices `parts` into the scratch buffer."""
        first, stop, starts = parts[0].start, parts[-1].stop, self._starts
        seek_count = self._seek_counts.item(stop - 1) - self._seek_counts.item(first)
        is_scattered = (
            seek_count
            and starts.item(stop) - starts.item(first) < (seek_count + 1) * _LARGE_READ_BYTES
        )
        mappings, mapped_ranges = (
            _map_frames(self.rows, slice(first, stop)) if is_scattered else ([], None)
        )
        blocks = []
        for part in parts:
            start, inner = starts.item(part.start), slice(part.start, part.stop - 1)
            count = starts.item(part.stop) - start
            blocks.append(block := Block(self._merge_reads(part, seek_count, count), [count]))
            if inner.stop > inner.start:
                block.crc_resets = starts[1:][inner] - start, self._crc_reset_blocks[inner]
            if mapped_ranges is not None:
                block.mapped_ranges = mapped_ranges[part.start - first : part.stop - first]
                block.mappings = mappings
        return blocks

    def _merge_reads(self, part: slice, seek_count: int, total_bytes: int) -> Iterator[ReadRequest]:
        """Yield the reads for `part`, merging frames that are adjacent in a file."""
        if not seek_count:
            source, start, _ = next(self.rows.iter_reads(slice(part.start, part.start + 1)))
            yield source, start, total_bytes
            return
        reads = self.rows.iter_reads(part)
        source, start, count = next(reads)
        for next_source, offset, length in reads:
            if next_source is not source or offset != start + count:
                yield source, start, count
                source, start, count = next_source, offset, 0
            count += length
        yield source, start, count

    def check_framing(self, graphs: slice, heads: Array, trailers: Array) -> None:
        """Compare each frame's header, schema, sizes and footer with the index.

        `heads` and `trailers` are [graph, byte] arrays of each frame's first and last bytes.
        """
        sizes, sizes_offset = self._sizes[graphs], HEADER.size + len(self._prefix)
        if (
            concatenate_rows(heads[:, : HEADER.size]) != self._headers[graphs].tobytes()
            or concatenate_rows(heads[:, HEADER.size : sizes_offset]) != self._prefix * len(heads)
            or concatenate_rows(heads[:, sizes_offset : sizes_offset + 8 * sizes.shape[1]])
            != sizes.tobytes()
            or concatenate_rows(trailers[:, -FOOTER.size :]) != self._footers[graphs].tobytes()
        ):
            raise MalformedError(RECORD_MISMATCH)


def _map_frames(rows: Rows, graphs: slice) -> tuple[list[Any], CopyList | None]:
    """Return the file mappings and the frames' byte ranges in them, or ([], None) if unmapped."""
    sources, files = rows.table.sources, rows.files[graphs]
    if not rows.table.is_worth_mapping:
        return [], None
    used_files = np.bincount(files).nonzero()[0].tolist() if len(sources) > 1 else [0]
    mappings: list[Any] = [sources[file].get_mapping() for file in used_files]
    if None in mappings:
        return [], None
    addresses = np.empty(len(sources), np.int64)
    addresses[used_files] = [mapping.address for mapping in mappings]
    byte_ranges = np.empty((len(files), 2), np.int64)
    byte_ranges[:, 0] = addresses.take(files) + rows.offsets[graphs]
    byte_ranges[:, 1] = rows.lengths[graphs]
    return mappings, byte_ranges


def allocate_discard_buffer(byte_ranges: CopyList) -> Array:
    """Point the ranges of unselected fields into a new discard buffer, and return that buffer."""
    unselected = (byte_ranges[:, 0] == 0).nonzero()[0]
    lengths = byte_ranges[unselected, 1]
    discard_buffer = get_private_pool().allocate((int(lengths.sum()),), np.dtype(np.uint8))
    byte_ranges[unselected, 0] = get_address(discard_buffer) + lengths.cumsum() - lengths
    return discard_buffer
