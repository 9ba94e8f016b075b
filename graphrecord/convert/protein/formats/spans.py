"""Splits multi-entry files into byte spans, so that workers can convert one file in parallel."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_MAX_SPANS = 1 << 16  # The driver process keeps all spans in memory.


class FileSpan(NamedTuple):
    start: int
    stop: int
    cost: int  # estimated cost, in the unit of `Item.size`


def iter_line_spans(path: Path, min_bytes: int) -> Iterator[tuple[int, int]]:
    """Yield byte ranges of complete lines. All but the first start with a non-empty line."""
    size, start = path.stat().st_size, 0
    with path.open("rb") as stream:
        while start < size:
            stream.seek(start + max(min_bytes, size // _MAX_SPANS))
            stream.readline()
            while stream.peek(1)[:1].isspace():
                stream.read(1)
            stop = min(stream.tell(), size)
            yield start, stop
            start = stop
