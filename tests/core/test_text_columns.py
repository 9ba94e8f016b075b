"""Decoding many graphs' text at once equals decoding each graph's."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from graphrecord.errors import MalformedError
from graphrecord.format.text import decode_text_column, encode_text
from graphrecord.model.schema import FieldSpec

TEXTS = st.text(max_size=3) | st.sampled_from([127, 128, 16_383, 16_384]).map("a".__mul__)
LIST_SPEC = FieldSpec("name", "str", ("chain",))


def decode_buffers(spec, buffers, counts):
    data = np.frombuffer(b"".join(buffers), np.uint8)
    return decode_text_column(spec, data, np.array(list(map(len, buffers)), np.int64), counts)


@given(st.lists(st.lists(TEXTS, max_size=3), min_size=1, max_size=4), st.booleans())
def test_lists_and_single_values_round_trip(lists, is_bytes):
    spec = LIST_SPEC._replace(dtype="bytes" if is_bytes else "str")
    lists = [[text.encode() for text in texts] for texts in lists] if is_bytes else lists
    buffers = [encode_text(spec, texts) for texts in lists]
    assert decode_buffers(spec, buffers, list(map(len, lists))) == lists
    spec, values = spec._replace(dims=()), [text for texts in lists for text in texts]
    assert decode_buffers(spec, [encode_text(spec, value) for value in values], None) == values


@pytest.mark.parametrize(
    ("buffers", "counts", "message"),
    [
        ([b"\n\1a\n\1b", b"\n\1c"], [1, 2], "wrong number of rows"),
        ([b"\n\2a", b"b\n\1c"], [1, 1], "not valid text"),  # A value spans two graphs.
        ([b"\n\1\xff", b""], [1, 0], "not valid text"),
    ],
)
def test_lists_that_are_valid_only_when_concatenated_are_rejected(buffers, counts, message):
    with pytest.raises(MalformedError, match=message):
        decode_buffers(LIST_SPEC, buffers, counts)


def test_character_that_spans_two_graphs_is_rejected():
    with pytest.raises(MalformedError, match="not valid text"):
        decode_buffers(LIST_SPEC._replace(dims=()), [b"\xc3", b"\xa9"], None)
