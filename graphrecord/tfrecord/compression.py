"""TFRecord files compressed as a single gzip or zlib stream."""

import io
import zlib
from typing import IO, Any

from graphrecord.errors import MalformedError
from graphrecord.tfrecord.framing import has_frame_header

WINDOW_BITS = {"gzip": 16 + zlib.MAX_WBITS, "zlib": zlib.MAX_WBITS}


def detect_compression(prefix: bytes) -> str | None:
    """Return "gzip", "zlib" or None, given the first 12 bytes of a file."""
    # An uncompressed file's first length field can match either signature, so check its CRC first.
    if has_frame_header(prefix):
        return None
    if prefix.startswith(b"\x1f\x8b\x08"):
        return "gzip"
    is_zlib = len(prefix) > 2 and prefix[0] & 0x8F == 8 and int.from_bytes(prefix[:2]) % 31 == 0
    return "zlib" if is_zlib else None


def open_decompressed(stream: IO[bytes], compression: str) -> IO[bytes]:
    return io.BufferedReader(_DecompressingReader(stream, compression), 1 << 16)


class _DecompressingReader(io.RawIOBase):
    """Decompresses concatenated members. The standard library has no file object for zlib."""

    def __init__(self, stream: IO[bytes], compression: str) -> None:
        self._stream, self._compression = stream, compression
        self._member = zlib.decompressobj(WINDOW_BITS[compression])

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            member = self._member
            pending = member.unused_data if member.eof else member.unconsumed_tail
            pending = pending or self._stream.read(1 << 16)
            if member.eof:
                if not pending:
                    return 0
                member = self._member = zlib.decompressobj(WINDOW_BITS[self._compression])
            try:
                data = member.decompress(pending, len(buffer))
            except zlib.error as error:
                raise MalformedError(
                    f"the {self._compression} stream is corrupt ({error})"
                ) from None
            if data:
                buffer[: len(data)] = data
                return len(data)
            if not pending and not member.eof:
                raise MalformedError(f"the {self._compression} stream is truncated")
