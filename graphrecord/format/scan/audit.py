"""Validates the record bytes that decoding ignores: tails and the framing between fields.

A scan checks them one record at a time. With an index, they can be checked in bulk.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from graphrecord.format.decode.rows import Rows
from graphrecord.format.index import PLAIN
from graphrecord.format.record_layout import (
    FIELD_HEADER_BYTES,
    TAIL_TAGS,
    TRAILER_BYTES,
    RecordLayout,
    encode_feature_header,
)
from graphrecord.model.arrays import Array, concatenate_rows
from graphrecord.tfrecord.framing import HEADER

_TRAILER_TYPE = np.dtype(
    [
        *[("a", "u1"), ("ordinal", "<u8"), ("b", "u1"), ("previous_crc", "<u4")],
        *[("c", "u1"), ("last", "u1"), ("crc", "<u4")],
    ]
)


def has_valid_framing(record_layout: RecordLayout, rows: Rows, framing: Array) -> bool:
    """Return whether `framing`, read from consecutive `rows` of one file, follows the format."""
    is_plain = rows.kinds == PLAIN
    selection = slice(None) if is_plain.all() else is_plain  # A slice avoids a copy.
    return _has_valid_tails(rows, framing) and _has_valid_feature_headers(
        record_layout, rows.select(selection), framing[selection]
    )


def _has_valid_tails(rows: Rows, framing: Array) -> bool:
    source, record, offset, *_ = rows.table.get_row(rows.positions.item(0))
    sequence_end_trailer = np.array((0, 0, 0, 0, 0, 1, 0), _TRAILER_TYPE).tobytes()
    preceding_trailer = (
        source.read(offset - TRAILER_BYTES, TRAILER_BYTES) if record else sequence_end_trailer
    )
    if len(preceding_trailer) < TRAILER_BYTES:
        return False
    trailers = np.frombuffer(
        preceding_trailer + concatenate_rows(framing[:, -TRAILER_BYTES:]), _TRAILER_TYPE
    )
    previous, current = trailers[:-1], trailers[1:]
    continues_sequence = previous["last"] == 0
    ends_file = rows.positions[-1] + 1 == len(rows.table.kinds)
    return not (
        any((current[name] != tag).any() for name, tag in zip("abc", TAIL_TAGS, strict=True))
        or (current["ordinal"] != (previous["ordinal"] + np.uint64(1)) * continues_sequence).any()
        or current["last"].max() > 1
        or (ends_file and not current["last"][-1])
        # A multi-chunk graph links to its previous chunk, so it fails here and must be scanned.
        or (current["previous_crc"] != previous["crc"] * continues_sequence).any()
    )


def _has_valid_feature_headers(record_layout: RecordLayout, rows: Rows, framing: Array) -> bool:
    def matches_headers(
        end: int, width: int, encode_header: Callable[[int], bytes], lengths: Array
    ) -> bool:
        lengths, inverse = np.unique(np.broadcast_to(lengths, len(framing)), return_inverse=True)
        headers = np.frombuffer(b"".join(map(encode_header, lengths.tolist())), f"V{width}")
        return concatenate_rows(framing[:, end - width : end]) == headers[inverse].tobytes()

    features_offset = HEADER.size + record_layout.head_bytes + FIELD_HEADER_BYTES
    fields = (
        record_layout.field_layouts,
        record_layout.framing_offsets,
        record_layout.compute_field_lengths(list(rows.sizes)),
    )
    return matches_headers(
        features_offset, FIELD_HEADER_BYTES, record_layout.encode_features_header, rows.lengths
    ) and all(
        matches_headers(
            end,
            field.header_bytes,
            partial(encode_feature_header, field.spec.name, field.is_list),
            length,
        )
        for field, end, length in zip(*fields, strict=True)
    )
