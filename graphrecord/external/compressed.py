"""Whole-file decompression for gzip, bzip2, xz and zstd."""

import contextlib
import io
from collections.abc import Iterator
from typing import IO

from graphrecord.errors import GraphRecordError

COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst")
MAX_DECOMPRESSED_BYTES = 1 << 30


def iter_decompressed_blocks(stream: IO[bytes], block_bytes: int = 1 << 20) -> Iterator[bytes]:
    """Yield the content of `stream`, decompressed if necessary. Errors do not include the path.

    The format is detected from the content: browsers may decompress a download but keep its name.
    """
    from xopen import xopen

    # Hide the file name, or xopen would infer the format from it.
    unnamed_stream = (
        stream if isinstance(stream, io.BytesIO) else io.BufferedReader(_UnnamedStream(stream))
    )
    with contextlib.closing(xopen(unnamed_stream, "rb", threads=0)) as reader:
        try:
            while block := reader.read(block_bytes):
                yield block
        except (GraphRecordError, MemoryError):
            raise
        except Exception as error:  # Each decompressor raises different exception types.
            if isinstance(error, OSError) and error.errno:
                raise
            cause = str(error).rstrip(".")
            raise GraphRecordError(
                f"cannot be read: its compressed data is corrupt or truncated ({cause}). "
                "Download or copy it again."
            ) from error


def decompress(data: bytes) -> bytes:
    """Return `data`, decompressed if necessary."""
    blocks, size = [], 0
    # With this block size, uncompressed data is returned as one block, without a copy.
    for block in iter_decompressed_blocks(io.BytesIO(data), max(len(data), 1 << 20)):
        blocks.append(block)
        size += len(block)
        if size > max(MAX_DECOMPRESSED_BYTES, len(data)):
            raise GraphRecordError(
                f"decompresses to more than {MAX_DECOMPRESSED_BYTES:,} bytes, the limit for "
                "compressed files. Decompress it first."
            )
    return b"".join(blocks)


class _UnnamedStream(io.RawIOBase):
    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: "memoryview") -> int:  # type: ignore[override]
        data = self._stream.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)
