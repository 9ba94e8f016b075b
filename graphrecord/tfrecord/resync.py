"""Finds the next frame after corrupt data, ignoring TFRecord frames nested inside a payload.

A *chain* is a sequence of contiguous frames. Following one reads only the headers; the scanner
checks the payloads afterwards.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import IO

import numpy as np

from graphrecord.tfrecord.framing import (
    FOOTER,
    FRAMING_BYTES,
    HEADER,
    compute_length_crcs,
    crc32c,
    has_frame_header,
    mask_crc,
)

_INITIAL_WINDOW_BYTES, _MAX_WINDOW_BYTES = 1 << 9, 1 << 18
_MAX_CANDIDATE_CHAINS = 16  # Limits how often each byte is examined, which keeps the scan linear.


def find_next_frame(
    stream: IO[bytes], corrupt_offset: int, size: int, indexed_offsets: Sequence[int] = ()
) -> int:
    """Return the offset at which to resume after the corrupt frame at `corrupt_offset`.

    `indexed_offsets` are the frame offsets from the file's index, if it has one.
    """
    file = _HeaderScanner(stream, size)
    end = file.read_frame_end(corrupt_offset)
    if end is not None:
        if end >= size or file.read_frame_end(end):
            return min(end, size)
        # Either the next header is also corrupt, or this frame is missing bytes. In the second
        # case, later frames start before its declared end and extend past it, unlike nested frames.
        for start, last_start, chain_end in file.iter_chains(corrupt_offset + HEADER.size, end):
            if last_start >= end or chain_end == size:
                return start
        return end
    row = bisect_left(indexed_offsets, corrupt_offset)
    if (
        row + 1 < len(indexed_offsets)
        and indexed_offsets[row] == corrupt_offset
        and file.read_frame_end(indexed_offsets[row + 1])
    ):
        return indexed_offsets[row + 1]
    return _resync_after_corrupt_header(file, corrupt_offset)


def _resync_after_corrupt_header(file: "_HeaderScanner", corrupt_offset: int) -> int:
    """Find the end of a frame with a corrupt header by its payload CRC, or use the first chain."""
    first, checked_offset, crc = None, corrupt_offset + HEADER.size, 0
    for start in islice(file.iter_chain_starts(corrupt_offset + 1), _MAX_CANDIDATE_CHAINS):
        first = start if first is None else first
        if start - FOOTER.size < checked_offset:
            continue
        while checked_offset < start - FOOTER.size:
            data = file.read(
                checked_offset, min(start - FOOTER.size - checked_offset, _MAX_WINDOW_BYTES)
            )
            crc = crc32c(data, crc)
            checked_offset = checked_offset + (len(data) or _MAX_WINDOW_BYTES)
        if file.read(checked_offset, FOOTER.size) == FOOTER.pack(mask_crc(crc)):
            return start
    return file.size if first is None else first


class _HeaderScanner:
    def __init__(self, stream: IO[bytes], size: int) -> None:
        self._stream, self.size = stream, size

    def read(self, offset: int, count: int) -> bytes:
        self._stream.seek(offset)
        return self._stream.read(count)

    def read_frame_end(self, offset: int) -> int | None:
        """Return the end offset of the frame at `offset`, or None if its header is invalid."""
        header = self.read(offset, HEADER.size)
        return (
            offset + HEADER.unpack(header)[0] + FRAMING_BYTES if has_frame_header(header) else None
        )

    def iter_chains(self, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """Yield (start, last frame's start, end) for each chain that starts in [start, stop).

        A chain is followed only until it passes `stop`.
        """
        while (first := self._find_header(start, stop)) is not None:
            last = start = first
            while last < stop and start < self.size and (end := self.read_frame_end(start)):
                last, start = start, end
            yield first, last, start
            if start > self.size:
                start = last + 1

    def iter_chain_starts(self, start: int) -> Iterator[int]:
        """Yield the offsets of chains from `start` on, except protobuf values, then the size."""
        while (first := self._find_header(start, self.size)) is not None:
            if value_end := self._find_protobuf_value_end(first):
                start = value_end
                continue
            yield first
            start = max(next(self.iter_chains(first, self.size))[2], first + 1)
        yield self.size

    def _find_protobuf_value_end(self, start: int) -> int | None:
        """Return the end of the bytes feature whose tag and length precede `start`, or None."""
        preceding = self.read(max(start - 6, 0), min(start, 6))
        for width in range(1, len(preceding)):
            tag, *varint = preceding[-1 - width :]
            if tag == 0x0A and varint[-1] < 128 <= min(varint[:-1], default=128):
                end = start + sum((byte & 127) << 7 * k for k, byte in enumerate(varint))
                # A footer can resemble a tag and length, but rarely one that the frames fill.
                if start < end <= self.size - FOOTER.size and self._is_filled_by_frames(start, end):
                    return end
        return None

    def _is_filled_by_frames(self, start: int, end: int) -> bool:
        while start < end and (frame_end := self.read_frame_end(start)):
            start = frame_end
        return start == end and not self.read_frame_end(end)

    def _find_header(self, start: int, stop: int) -> int | None:
        """Return the first offset in [start, stop) with a plausible length and a matching CRC."""
        stop, step = min(stop, self.size - FRAMING_BYTES + 1), _INITIAL_WINDOW_BYTES
        while start < stop:
            window = self.read(start, min(step, stop - start) + HEADER.size - 1)
            count = len(window) - HEADER.size + 1
            if count < 1:
                break
            lengths = np.ndarray(count, "<u8", window, 0, (1,))
            crcs = np.ndarray(count, "<u4", window, 8, (1,))
            candidates = np.flatnonzero((lengths < self.size - start) & (crcs != 0))
            matches = candidates[
                compute_length_crcs(lengths[candidates].astype(np.int64)) == crcs[candidates]
            ]
            if len(matches):
                return start + int(matches[0])
            start, step = start + count, min(2 * step, _MAX_WINDOW_BYTES)
        return None
