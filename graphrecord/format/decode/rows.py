"""The decoder's input: the file locations and index entries of stored graphs."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from graphrecord.format.index import Table, narrow_dtype
from graphrecord.format.record_layout import Sizes
from graphrecord.model.arrays import Array
from graphrecord.system.copying import FileMapping
from graphrecord.system.limits import get_usable_memory
from graphrecord.system.shared_arrays import share_arrays

_MAX_MAPPINGS = 1 << 14  # A quarter of the Linux per-process limit.


class Readable(Protocol):
    """An open file. A read returns fewer bytes than requested only at end of file."""

    path: str
    size: int

    def read(self, offset: int, count: int) -> bytes: ...

    def read_into(self, buffers: list[Any], offset: int) -> int: ...

    def prefetch_range(self, offset: int, count: int) -> None: ...

    def get_mapping(self) -> FileMapping | None: ...


ReadRequest = tuple[Readable, int, int]  # (file, offset, byte count)


class Row(NamedTuple):
    """One graph's location and index entry."""

    source: Readable
    record: int
    offset: int
    length: int
    crc: int
    kind: int
    sizes: Sizes


class Rows:
    """The `Row` values of many graphs, as int64 columns. `sizes` has shape [size, graph]."""

    def __init__(self, table: "RowTable", matrix: Array) -> None:
        self.table, self._matrix, self.sizes = table, matrix, matrix[6:]
        self.positions, self.files, self.offsets, self.lengths, self.crcs, self.kinds = matrix[:6]

    def select(self, selection: Any) -> "Rows":
        return Rows(self.table, self._matrix[:, selection])

    def iter_reads(self, graphs: slice) -> Iterator[ReadRequest]:
        files, offsets, lengths = self._matrix[1:4, graphs].tolist()
        return zip(map(self.table.sources.__getitem__, files), offsets, lengths, strict=True)


class RowTable:
    """The concatenated tables of several files. Each column uses the narrowest possible dtype."""

    def __init__(self, sources: Sequence[Readable], tables: Sequence[Table]) -> None:
        self.sources = sources
        self.file_ends = np.cumsum([len(table.kinds) for table in tables])
        self._file_starts: list[int] = [0, *self.file_ends.tolist()]
        self.offsets = np.concatenate([narrow_dtype(table.offsets) for table in tables])
        self.lengths = np.concatenate([table.lengths for table in tables])
        self.crcs = np.concatenate([table.crcs for table in tables])
        self.kinds = np.concatenate([table.kinds for table in tables])
        width = max(
            table.record_layout.size_count if table.record_layout else 0 for table in tables
        )
        self.sizes = [_concatenate_size_column(tables, column) for column in range(width)]
        self._columns = [self.offsets, self.lengths, self.crcs, self.kinds, *self.sizes]
        # Mapping is faster only while the files stay in the page cache.
        fits_in_cache = sum(source.size for source in sources) <= get_usable_memory() // 4
        self.is_worth_mapping = fits_in_cache and len(sources) <= _MAX_MAPPINGS

    def __getstate__(self) -> Any:
        return share_arrays(vars(self))

    def get_row(self, position: int) -> Row:
        file = bisect_right(self._file_starts, position) - 1
        offset, length, crc, kind, *sizes = [column.item(position) for column in self._columns]
        record = position - self._file_starts[file]
        return Row(self.sources[file], record, offset, length, crc, kind, tuple(sizes))

    def get_rows(self, positions: Array) -> Rows:
        selected = [column.take(positions) for column in self._columns]
        files = self.file_ends.searchsorted(positions, "right")
        return Rows(self, np.array([positions, files, *selected], np.int64))


def _concatenate_size_column(tables: Sequence[Table], column: int) -> Array:
    """Concatenate one size column in its narrowest dtype: edges may need 4 bytes, chains 1."""
    columns = [
        narrow_dtype(table.sizes[:, column]) if table.record_layout else np.zeros_like(table.kinds)
        for table in tables
    ]
    return np.concatenate(columns)


class BufferSplitter:
    """Splits a sequence of buffers, or integer placeholder lengths, into parts of a given size."""

    def __init__(self, buffers: Iterable[Any]) -> None:
        self._buffers = iter(buffers)
        self._remainder: Any = 0

    def take(self, count: int) -> Iterator[Any]:
        while count:
            buffer = self._remainder or next(self._buffers)
            if isinstance(buffer, int):
                size = taken = min(buffer, count)
                self._remainder = buffer - size
            else:
                taken, self._remainder = buffer[:count], buffer[count:]
                size = len(taken)
            count -= size
            yield taken
