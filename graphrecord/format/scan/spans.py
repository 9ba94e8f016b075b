"""Groups frames into graphs: the scan that is used when a file has no index."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from graphrecord.errors import MalformedError
from graphrecord.format.chunks import PARTIAL_ENCODED_CHUNK, parse_chunk_header
from graphrecord.format.index import PLAIN
from graphrecord.format.record_layout import (
    BASE_VERSION,
    FEATURES_TAG,
    FIELD_HEADER_BYTES,
    SCHEMA_TAG,
    TAIL,
    TAIL_TAGS,
    VERSION_OFFSET,
    VERSION_TAG,
    RecordLayout,
    Sizes,
    check_version,
    encode_varint,
    get_record_layout,
)
from graphrecord.tfrecord.framing import FRAMING_BYTES, HEADER
from graphrecord.tfrecord.scanner import CorruptRegion, Frame

BAD_CHUNK_ORDER = "a chunk of this graph is lost, repeated or out of order"
NOT_NATIVE_RECORD = "it is not a graphrecord record"


class Span(NamedTuple):
    """The location and metadata of one graph's valid frames."""

    offset: int
    length: int
    crc: int
    kind: int
    sizes: Sizes
    record_layout: RecordLayout
    ordinal: int
    previous_crc: int
    last: bool


def is_graph_record(payload: bytes) -> bool:
    """Check for the version number and schema with which every format version starts."""
    return payload[:1] == VERSION_TAG and payload[2:3] == SCHEMA_TAG


def parse_record_layout(payload: bytes, path: str) -> RecordLayout:
    if not is_graph_record(payload):
        raise MalformedError(NOT_NATIVE_RECORD)
    check_version(payload[VERSION_OFFSET], path)
    length = 0
    for index, byte in enumerate(payload[3:8]):
        length |= (byte & 127) << 7 * index
        if byte < 128:
            break
    start = 3 + len(encode_varint(length))
    record_layout = get_record_layout(payload[start : start + length])
    if not _has_prefix(payload, record_layout):
        raise MalformedError("its head is not well formed")
    return record_layout


def _has_prefix(payload: bytes, record_layout: RecordLayout) -> bool:
    return payload.startswith(tuple(record_layout.prefixes.values()))


def scan_graphs(
    frames: Iterable[Frame | CorruptRegion], path: str
) -> Iterator[Span | CorruptRegion]:
    """Group chunks into graphs. The remaining chunks of a corrupt graph are silently skipped."""
    record_layout: RecordLayout | None = None
    unfinished: Span | None = None
    body_offset, after_corruption = 0, False
    for frame in frames:
        if isinstance(frame, CorruptRegion):
            yield frame
            unfinished, after_corruption = None, True
            continue
        try:
            if record_layout is None or not _has_prefix(frame.payload, record_layout):
                record_layout = parse_record_layout(frame.payload, path)
            span, start, end, total = _parse_frame(frame, record_layout)
        except MalformedError as error:
            yield CorruptRegion(frame.offset, str(error))
            unfinished, after_corruption = None, True
            continue
        if unfinished and start == body_offset and _is_continuation(unfinished, span):
            length = unfinished.length + span.length
            span = unfinished._replace(length=length, crc=span.crc, last=span.last)
        elif unfinished or start:
            if unfinished or not after_corruption:
                yield CorruptRegion((unfinished or span).offset, BAD_CHUNK_ORDER)
            if start:
                unfinished, after_corruption = None, True
                continue
        after_corruption = False
        if end < total:
            unfinished, body_offset = span, end
        else:
            unfinished = None
            yield span
    if unfinished:
        yield CorruptRegion(unfinished.offset, "the file ends before this graph's last chunk")


def _is_continuation(previous: Span, span: Span) -> bool:
    same_graph = previous[3:7] == span[3:7]  # Kind, sizes, record layout and ordinal.
    return same_graph and span.previous_crc == previous.crc and not previous.last


def _parse_frame(frame: Frame, record_layout: RecordLayout) -> tuple[Span, int, int, int]:
    """Return a frame's Span, its start and end offsets in the graph's body, and the body size."""
    offset, payload, crc = frame
    length = len(payload) + FRAMING_BYTES
    if len(payload) <= record_layout.head_bytes + TAIL.size:
        raise MalformedError("it is too short to be a record")
    sizes = record_layout.sizes_struct.unpack_from(payload, len(record_layout.prefix))
    tail = TAIL.unpack_from(payload, len(payload) - TAIL.size)
    if tail[::2] != TAIL_TAGS or tail[5] > 1:
        raise MalformedError("its tail is not well formed")
    frame_layout = record_layout.get_frame_layout(sizes)
    start, end, kind = 0, frame_layout.body_bytes, PLAIN
    if payload[record_layout.head_bytes] != FEATURES_TAG[0]:
        chunk = parse_chunk_header(payload, record_layout.head_bytes, len(payload))[0]
        start, end, kind = chunk.offset, chunk.offset + chunk.length, payload[VERSION_OFFSET]
        if end > frame_layout.body_bytes:
            raise MalformedError("its chunk reaches past the end of its graph")
        if chunk.encoded and chunk.length != frame_layout.body_bytes:
            raise MalformedError(PARTIAL_ENCODED_CHUNK)
    elif payload[VERSION_OFFSET] != BASE_VERSION:
        raise MalformedError("it has features, which only format version 1 allows")
    elif length != frame_layout.frame_bytes:
        raise MalformedError("its length does not match the sizes that it states")
    else:
        ends = len(frame_layout.framing[0]), *frame_layout.offsets
        framing = frame_layout.framing[0][-FIELD_HEADER_BYTES:], *frame_layout.framing[1:]
        for expected, end_offset in zip(framing, ends, strict=True):
            if not payload.endswith(expected, 0, end_offset - HEADER.size):
                raise MalformedError("its features are not those of its schema")
    span = Span(offset, length, crc, kind, sizes, record_layout, tail[1], tail[3], bool(tail[5]))
    return span, start, end, frame_layout.body_bytes
