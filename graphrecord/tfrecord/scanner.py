"""The frame scanner, used by every sequential read of a TFRecord stream."""

from collections.abc import Iterator, Sequence
from typing import IO, Any, NamedTuple

from graphrecord.errors import MalformedError, UnreadableError
from graphrecord.system.limits import require_memory
from graphrecord.tfrecord.framing import (
    FOOTER,
    FRAMING_BYTES,
    HEADER,
    crc32c,
    encode_frame_header,
    mask_crc,
)
from graphrecord.tfrecord.resync import find_next_frame

BAD_LENGTH = "length checksum does not match"
BAD_PAYLOAD = "payload checksum does not match"
TRUNCATED_FRAME = "the file ends inside this record"
INDEX_MISMATCH = "it is not the record that the index lists: the file has changed"
CHANGED_SIZE = "the file's size changed while it was being read"


def create_memory_error(description: str) -> UnreadableError:
    """Create the error for an allocation that passed `require_memory` but still failed."""
    return UnreadableError(f"{description} needs more memory than this process has left.")


class Frame(NamedTuple):
    offset: int
    payload: bytes
    crc: int


class CorruptRegion(NamedTuple):
    """An unreadable region that starts at `offset`, and the `cause`."""

    offset: int
    cause: str


def scan_frames(
    stream: IO[bytes], size: int | None, indexed_offsets: Sequence[int] = ()
) -> Iterator[Frame | CorruptRegion]:
    """Validate and yield each frame, from the start of `stream`.

    After a corrupt region the scan resumes at the next valid frame, using `indexed_offsets` as
    hints. That requires seeking, so it stops instead if `size` is None (a compressed stream).
    """
    read, offset = stream.read, 0
    while True:
        try:
            header = read(HEADER.size)
            if size is not None and bool(header) != (offset < size):
                yield CorruptRegion(offset, CHANGED_SIZE)
                return
            if not header:
                return
            length = parse_frame_length(header)
            end = offset + length + FRAMING_BYTES
            if size is not None and end > size:
                raise MalformedError(TRUNCATED_FRAME)
            if length > 1 << 20:
                require_memory(length, f"The record at byte {offset:,}")
            payload, footer = read(length), read(FOOTER.size)
            if len(footer) < FOOTER.size:
                raise MalformedError(TRUNCATED_FRAME)
            crc = validate_frame_crc(footer, crc32c(payload))
        except MalformedError as error:
            yield CorruptRegion(offset, str(error))
            if size is None:
                return
            offset = stream.seek(find_next_frame(stream, offset, size, indexed_offsets))
        except MemoryError:
            raise create_memory_error(f"The record at byte {offset:,}") from None
        else:
            yield Frame(offset, payload, crc)
            offset = end


def parse_frame_length(header: Any) -> int:
    """Validate the frame header at the start of `header` and return the payload length."""
    if len(header) < HEADER.size:
        raise MalformedError(TRUNCATED_FRAME)
    length: int = HEADER.unpack_from(header)[0]
    if header[: HEADER.size] != encode_frame_header(length):
        raise MalformedError(BAD_LENGTH)
    return length


def validate_frame_crc(frame_end: Any, payload_crc: int) -> int:
    """Check the footer at the end of `frame_end` against `payload_crc`; return the masked CRC."""
    stored_crc: int = FOOTER.unpack(frame_end[-FOOTER.size :])[0]
    if stored_crc != mask_crc(payload_crc):
        raise MalformedError(BAD_PAYLOAD)
    return stored_crc


def extract_payload(data: Any, indexed_length: int | None = None) -> memoryview:
    """Validate the frame at the start of `data` and return its payload.

    `indexed_length` is the frame length according to the index, if known.
    """
    length = parse_frame_length(data) + FRAMING_BYTES
    if indexed_length is not None and length != indexed_length:
        raise MalformedError(INDEX_MISMATCH)
    if len(data) < length:
        raise MalformedError(TRUNCATED_FRAME)
    payload = memoryview(data)[HEADER.size : length - FOOTER.size]
    validate_frame_crc(data[length - FOOTER.size : length], crc32c(payload))
    return payload
