"""The base classes for random access to a dataset's graphs by position."""

import logging
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from graphrecord.dataset_io.read.read_ahead import (
    Extents,
    iter_prefetched_groups,
    iter_prefetched_positions,
)
from graphrecord.errors import DataCorruptionError, IntegrityIssue
from graphrecord.format.index_columns import (
    Column,
    TextColumn,
    concatenate_columns,
    create_empty_column,
    is_single_valued,
    to_column,
)
from graphrecord.model.arrays import Array
from graphrecord.model.columns import Allocate, Columns
from graphrecord.model.graph import Graph
from graphrecord.model.schema import FieldSpec, Schema
from graphrecord.storage.files import DataFile
from graphrecord.system.shared_arrays import share_arrays

ReadColumns = Callable[[slice, Allocate, int, bool], Columns]

_MAX_BLOCK_GRAPHS = 4096

log = logging.getLogger("graphrecord")


def report_issues(issues: Iterable[IntegrityIssue], on_error: str) -> None:
    for issue in issues:
        if on_error == "raise":
            raise issue.to_error()
        log.warning("Skipping: %s.", issue)


def describe_files(files: list[DataFile]) -> str:
    others = f" and {len(files) - 1:,} more file(s)" if len(files) > 1 else ""
    return files[0].path + others if files else ""


class Catalog(ABC):
    """The interface that Reader and GraphDataset use for native and external datasets."""

    schema: Schema
    has_sizes = False  # Whether `sizes` is available without a full scan.
    files: list[DataFile]  # Every file that its graphs are read from.

    def __getstate__(self) -> Any:
        return share_arrays(vars(self))

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def describe_location(self, position: int) -> str:
        """Return the location of the graph at `position`, for messages."""

    def get_paths(self) -> Array:
        """Return the file path of each graph."""
        return np.full(len(self), "", object)

    def get_extents(self, positions: Array) -> Iterable[Extents]:
        """Return the byte ranges that are read for the graphs at `positions`."""
        return []

    def get_stored_positions(self, positions: Array) -> Array:
        """Map `positions` to stored graphs. A join may map several positions to one graph."""
        return positions

    def to_position_array(self, positions: Array | slice) -> Array:
        return (
            np.arange(*positions.indices(len(self))) if isinstance(positions, slice) else positions
        )

    @property
    @abstractmethod
    def sizes(self) -> dict[str, Array]:
        """Each set's size in each graph, in any integer type."""

    @abstractmethod
    def fingerprint(self) -> str:
        """Return a string that identifies the data, independently of its location."""

    @abstractmethod
    def select(self, fields: Iterable[str]) -> "Catalog":
        """Return a catalog of the same graphs with only `fields`."""

    @abstractmethod
    def read_graph(self, position: int) -> Graph: ...

    def read_columns(
        self,
        positions: Array,
        allocate: Allocate = np.empty,
        threads: int = 1,
        padded: bool = False,
    ) -> Columns:
        """Read the graphs at `positions`. Thread-safe. `padded` allows padding in place."""
        return self.prepare_read(positions)(slice(0, len(positions)), allocate, threads, padded)

    def prepare_read(self, positions: Array) -> ReadColumns:
        """Return a `read_columns` for any slice of `positions`. May do shared setup eagerly."""
        return lambda graph_slice, *options: self._read_columns(positions[graph_slice], *options)

    def _read_columns(
        self, positions: Array, allocate: Allocate, threads: int, padded: bool
    ) -> Columns:
        """Implemented by subclasses that need no setup, and so do not override `prepare_read`."""
        raise NotImplementedError

    @abstractmethod
    def estimate_graph_bytes(self, positions: Array | slice) -> Array:
        """Return the approximate in-memory size, in bytes, of each graph at `positions`."""

    def try_read_graph(self, position: int) -> Graph | None:
        """Return the graph at `position`. If it is corrupt, log a warning and return None."""
        try:
            return self.read_graph(position)
        except DataCorruptionError as error:
            report_issues([error.issue], "skip")
            return None

    def iter_blocks(self, max_bytes: int = 1 << 24, rows: range | None = None) -> Iterator[Array]:
        """Yield the positions of `rows` (default: all) in order, in blocks of about `max_bytes`."""
        rows = range(len(self)) if rows is None else rows
        for first in rows[::_MAX_BLOCK_GRAPHS]:
            sizes = self.estimate_graph_bytes(
                slice(first, min(first + _MAX_BLOCK_GRAPHS, rows.stop))
            )
            cumulative_bytes, start = np.append(0, sizes.cumsum()), 0
            while start < len(sizes):
                end = max(
                    start + 1,
                    int(cumulative_bytes.searchsorted(cumulative_bytes[start] + max_bytes)) - 1,
                )
                yield np.arange(first + start, first + end)
                start = end

    def read_scalar_columns(self, names: list[str]) -> dict[str, Column]:
        """Return the single-valued fields `names` of every graph."""
        return self._scan_scalar_columns(names, self.iter_blocks()) if names else {}

    def get_max_string_bytes(self, name: str) -> int:
        """Return the known maximum byte length of string field `name`, without reading records."""
        return 0

    def _scan_scalar_columns(self, names: list[str], blocks: Iterable[Array]) -> dict[str, Column]:
        selected = self.select(names)
        parts: dict[FieldSpec, list[Column]] = {spec: [] for spec in selected.schema.fields}
        for block in iter_prefetched_groups(self, blocks):
            values = selected.read_columns(block).values
            for spec, field_parts in parts.items():
                field_parts.append(to_column(spec, values[spec.name]))
        return {
            spec.name: concatenate_columns(field_parts or [create_empty_column(spec)])
            for spec, field_parts in parts.items()
        }

    def read_column(self, name: str) -> Any:
        selected = self.select([name])
        spec = selected.schema[name]
        if is_single_valued(spec):
            column = self.read_scalar_columns([name])[name]
            return column.decode(spec) if isinstance(column, TextColumn) else column.copy()
        if spec.sets or spec.is_string:
            return [
                selected.read_graph(position)[name]
                for position in iter_prefetched_positions(self, range(len(self)))
            ]
        return self._scan_scalar_columns([name], self.iter_blocks())[name]


class FileCatalog(Catalog):
    """The graphs of several files, concatenated in file order."""

    _offsets: Array
    _lengths: Array

    def __init__(self, files: list[DataFile], counts: list[int]) -> None:
        self.files = files
        self.file_starts = np.cumsum([0, *counts])
        self._starts: list[int] = self.file_starts.tolist()

    def __len__(self) -> int:
        return self._starts[-1]

    def locate_record(self, position: int) -> tuple[DataFile, int]:
        """Return the file of the graph at `position`, and its record index in that file."""
        file_index = bisect_right(self._starts, position) - 1
        return self.files[file_index], position - self._starts[file_index]

    def describe_location(self, position: int) -> str:
        file, record_index = self.locate_record(position)
        return f"record {record_index:,} of {file.path}"

    def get_paths(self) -> Array:
        return np.array([file.path for file in self.files], object).repeat(np.diff(self._starts))

    def get_extents(self, positions: Array) -> Iterable[Extents]:
        file_indices = self.file_starts.searchsorted(positions, "right") - 1
        return [
            Extents(self.files, file_indices, self._offsets[positions], self._lengths[positions])
        ]
