"""TFRecord frames: length, masked CRC of the length, payload, masked CRC of the payload."""

import functools
import struct
from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt
from fastcrc import crc32

HEADER = struct.Struct("<QI")
FOOTER = struct.Struct("<I")
FRAMING_BYTES = HEADER.size + FOOTER.size
BLOCK_BYTES = 1 << 20
_MASK_DELTA = 0xA282EAD8
_HEADER_TYPE = np.dtype([("length", "<u8"), ("crc", "<u4")])
_RESET_BLOCK_TYPE = np.dtype(f"V{FRAMING_BYTES}")
_CRC_RESET_WORD = 0x641F6454  # Changes an all-zeros CRC register to all ones, its initial state.

# crc32c(data), or crc32c(data, crc) to continue from the CRC of the preceding bytes.
crc32c: Callable[..., int] = crc32.iscsi


def mask_crc(crc: Any) -> Any:
    """Apply the TFRecord mask to one CRC or to an array of CRCs."""
    return ((crc >> 15 | crc << 17) + _MASK_DELTA) & 0xFFFFFFFF


@functools.lru_cache(maxsize=4096)
def encode_frame_header(length: int) -> bytes:
    return HEADER.pack(length, mask_crc(crc32c(length.to_bytes(8, "little"))))


def has_frame_header(data: bytes) -> bool:
    return data[: HEADER.size] == encode_frame_header(int.from_bytes(data[:8], "little"))


def encode_frame_buffers(payload: Any) -> tuple[bytes, memoryview, bytes]:
    view = memoryview(payload)
    return encode_frame_header(view.nbytes), view, FOOTER.pack(mask_crc(crc32c(view)))


def unmask_crc(masked: Any) -> Any:
    rotated = (masked - _MASK_DELTA) & 0xFFFFFFFF
    return (rotated >> 17 | rotated << 15) & 0xFFFFFFFF


@functools.cache
def _build_length_crc_table() -> npt.NDArray[np.uint32]:
    """Tabulate each 16-bit word's contribution to a length's CRC, which is linear in the bits."""
    zero_crc = crc32c(bytes(8))
    table = np.zeros((4, 1 << 16), np.uint32)
    table[0, 0] = zero_crc
    for word_index, row in enumerate(table):
        for bit in range(16):
            contribution = crc32c((1 << 16 * word_index + bit).to_bytes(8, "little")) ^ zero_crc
            row[1 << bit : 2 << bit] = row[: 1 << bit] ^ np.uint32(contribution)
    return table


def compute_length_crcs(lengths: npt.NDArray[Any]) -> Any:
    """Return the masked CRC of each length, as stored in a frame header."""
    table = _build_length_crc_table()
    crcs = table[0].take(lengths & 0xFFFF)
    for word_index in range(1, (int(lengths.max(initial=0)).bit_length() + 15) // 16):
        crcs ^= table[word_index].take(lengths >> 16 * word_index & 0xFFFF)
    return mask_crc(crcs)


def encode_frame_headers(frame_bytes: npt.NDArray[Any]) -> npt.NDArray[Any]:
    """Return the headers of frames whose total lengths, with framing, are `frame_bytes`."""
    headers, lengths = np.empty(len(frame_bytes), _HEADER_TYPE), frame_bytes - FRAMING_BYTES
    headers["length"], headers["crc"] = lengths, compute_length_crcs(lengths)
    return headers.view(f"V{HEADER.size}")


def view_at_byte_offsets(data: npt.NDArray[np.uint8] | memoryview, dtype: Any) -> npt.NDArray[Any]:
    """Return an overlapping view of `data`: element i is the `dtype` value at byte offset i."""
    dtype = np.dtype(dtype)
    return np.ndarray(max(len(data) - dtype.itemsize + 1, 0), dtype, data, 0, (1,))


def build_crc_reset_blocks(crcs: npt.NDArray[Any]) -> npt.NDArray[Any]:
    """Return a 16-byte CRC reset block for each expected uint32 payload CRC.

    Placed after a payload, the block resets the running CRC to 0 only if the payload has that CRC.
    """
    reset_blocks = np.zeros((len(crcs), 4), "<u4")
    reset_blocks[:, 0] = ~crcs  # After this, the CRC's register is all zeros.
    reset_blocks[:, 3] = _CRC_RESET_WORD
    return reset_blocks.view(_RESET_BLOCK_TYPE)[:, 0]


def write_crc_reset_blocks(frames: memoryview, ends: npt.NDArray[Any], reset_blocks: Any) -> None:
    """Overwrite the footer before each offset in `ends`, and the next header, with a reset block.

    If all payloads are intact, one checksum from the first to the last equals the last one's CRC.
    """
    view_at_byte_offsets(frames, _RESET_BLOCK_TYPE)[ends - FOOTER.size] = reset_blocks


@functools.cache
def _build_crc_shift_tables() -> list[list[int]]:
    """Tabulate the linear effect of each byte of an initial CRC on the CRC after BLOCK_BYTES."""
    zeros = bytes(BLOCK_BYTES)
    base = crc32c(zeros)
    tables = [[0] for _ in range(4)]
    for bit in range(32):
        contribution, table = crc32c(zeros, 1 << bit) ^ base, tables[bit // 8]
        table += [entry ^ contribution for entry in table]
    return tables


def combine_block_crc(crc: int, block_crc: int) -> int:
    """Compute `crc32c(block, crc)` from `block_crc`, so blocks can be checksummed in parallel."""
    a, b, c, d = _build_crc_shift_tables()
    return a[crc & 255] ^ b[crc >> 8 & 255] ^ c[crc >> 16 & 255] ^ d[crc >> 24] ^ block_crc
