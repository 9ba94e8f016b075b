"""Reads stored bytes in blocks that fit the CPU cache. One thread copies and checksums each block.

Large byte ranges are read directly into their destinations. Small ones would need one system call
each, so their frames are read into a thread-local scratch buffer and scattered from there. In both
cases the checksum is computed on this process's copy.
"""

import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from graphrecord.errors import MalformedError
from graphrecord.format.decode.rows import BufferSplitter, ReadRequest
from graphrecord.model.arrays import Array
from graphrecord.model.buffers import get_private_pool
from graphrecord.system.copying import CopyList, gather, get_address, scatter
from graphrecord.tfrecord.framing import (
    BLOCK_BYTES,
    FOOTER,
    FRAMING_BYTES,
    HEADER,
    combine_block_crc,
    crc32c,
    write_crc_reset_blocks,
)
from graphrecord.tfrecord.scanner import TRUNCATED_FRAME
from graphrecord.threads import run_in_parallel

SCRATCH_BYTES = 2 << 20  # One huge page, which the kernel resolves much faster than 512 small ones.
_BYTE = np.dtype(np.uint8)


class _ScratchBuffer(threading.local):
    def __init__(self) -> None:
        memory = np.empty(2 * SCRATCH_BYTES, np.uint8)
        self.memory = memory.data[-get_address(memory) % SCRATCH_BYTES :][:SCRATCH_BYTES]


_scratch = _ScratchBuffer()


@dataclass(slots=True)
class Block:
    """One frame, part of a frame, or several complete frames. It can be read only once.

    `reads` fill `buffers`, where an integer means that many bytes of the scratch buffer. A block of
    several frames has one buffer. No buffer ends inside a header or footer.
    """

    reads: Iterable[ReadRequest]
    buffers: list[Any]
    # Zeroed first, which loads them into this thread's CPU cache.
    padded_views: Sequence[Array] = ()
    mapped_ranges: CopyList | None = None  # The same bytes as `reads`, as addresses in `mappings`.
    mappings: Sequence[object] = ()
    destinations: CopyList | None = None  # Where to scatter the bytes of the single buffer.
    crc_resets: tuple[Array, Array] | None = None  # Frame boundaries and their CRC reset blocks.
    begins_frame: bool = True
    ends_frame: bool = True
    crc: int = 0

    def run(self) -> None:
        for array in self.padded_views:
            fill_zeros(array)
        buffers = self.read()
        if self.destinations is not None:
            scatter(buffers[0], self.destinations)
        self.compute_checksum(buffers)

    def read(self) -> list[Any]:
        """Fill and return the buffers. Scratch views are valid until this thread's next read."""
        buffers = self.buffers
        if int in map(type, buffers):
            buffers = _allocate_scratch_buffers(buffers)
        if self.mapped_ranges is None or not gather(self.mapped_ranges, buffers[0]):
            start = 0
            for source, offset, count in self.reads:
                targets = (
                    buffers if len(buffers) > 1 else [buffers[0][start : (start := start + count)]]
                )
                if source.read_into(targets, offset) != count:
                    raise MalformedError(TRUNCATED_FRAME)
        return buffers

    def compute_checksum(self, buffers: list[Any]) -> None:
        """Set `crc`. Modifies `buffers` and overwrites the footers and headers between frames."""
        if self.crc_resets:
            write_crc_reset_blocks(buffers[0], *self.crc_resets)
        if self.ends_frame:
            buffers[-1] = buffers[-1][: -FOOTER.size]
        if self.begins_frame:
            buffers[0] = buffers[0][HEADER.size :]
        crc = 0
        for buffer in buffers:
            crc = crc32c(buffer, crc)
        self.crc = crc


def fill_zeros(array: Array) -> None:
    array.fill(0)


def _allocate_scratch_buffers(buffers: list[Any]) -> list[Any]:
    scratch, offset = _scratch.memory, 0
    if (needed_bytes := sum([count for count in buffers if type(count) is int])) > len(scratch):
        scratch = get_private_pool().allocate((needed_bytes,), _BYTE).data
    return [
        scratch[offset : (offset := offset + buffer)] if type(buffer) is int else buffer
        for buffer in buffers
    ]


def split_frame(read: ReadRequest, buffers: list[Any]) -> list[Block]:
    """Split a frame into blocks with BLOCK_BYTES of payload. The first has up to twice that."""
    source, offset, length = read
    if (extra_block_count := (length - FRAMING_BYTES) // BLOCK_BYTES - 1) <= 0:
        return [Block((read,), buffers)]
    end, splitter = offset + length, BufferSplitter(buffers)
    boundaries = range(
        end - FOOTER.size - extra_block_count * BLOCK_BYTES, end - FOOTER.size, BLOCK_BYTES
    )
    blocks = [
        Block(((source, start, stop - start),), list(splitter.take(stop - start)))
        for start, stop in pairwise([offset, *boundaries, end])
    ]
    for previous, following in pairwise(blocks):
        previous.ends_frame = following.begins_frame = False
    return blocks


def run_blocks(blocks: list[Block], thread_count: int, keep_alive: object = None) -> list[int]:
    """Run `blocks` and return the payload CRC for each block that ends a frame.

    A CRC also mismatches if an earlier frame in its block is corrupt. `keep_alive` references the
    memory of any buffers that do not own it.
    """
    run_in_parallel(thread_count, Block.run, blocks, keep_alive)
    crcs: list[int] = []
    for block in blocks:
        crcs.append(block.crc if block.begins_frame else combine_block_crc(crcs.pop(), block.crc))
    return crcs
