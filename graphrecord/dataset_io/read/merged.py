"""One catalog over files with different schemas, such as a dataset that gained fields."""

import copy
import functools
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from graphrecord.dataset_io.read.catalog import FileCatalog
from graphrecord.dataset_io.read.graphs import GraphCatalog
from graphrecord.dataset_io.read.read_ahead import Extents
from graphrecord.dataset_io.read.regrouping import gather_graphs
from graphrecord.dataset_io.read.schema_compatibility import merge_schemas
from graphrecord.format.index import Table
from graphrecord.format.index_columns import Column, concatenate_columns
from graphrecord.model.arrays import Array
from graphrecord.model.buffers import get_private_pool
from graphrecord.model.columns import Allocate, Columns
from graphrecord.model.graph import Graph, unchecked_graph
from graphrecord.storage.files import DataFile
from graphrecord.tfrecord.framing import crc32c


class MergedCatalog(FileCatalog):
    """Each range of consecutive files with one schema is a subcatalog with its own decoder.

    The schema has the fields that are compatible across all files. An incompatible field is an
    error if `is_required` is true for it.
    """

    has_sizes = True

    def __init__(
        self, files: list[DataFile], tables: list[Table], is_required: Callable[[str], bool]
    ) -> None:
        super().__init__(files, [len(table.kinds) for table in tables])
        # A file with no valid graph may have rows but has no schema, so it joins an adjacent range.
        file_schemas = [
            (file_index, table.schema_bytes)
            for file_index, table in enumerate(tables)
            if table.record_layout
        ]
        boundaries = [
            file_index
            for (_, previous), (file_index, schema_bytes) in pairwise(file_schemas)
            if schema_bytes != previous
        ]
        file_ranges = pairwise([0, *boundaries, len(files)])
        self._subcatalogs = [
            GraphCatalog(files[start:end], tables[start:end]) for start, end in file_ranges
        ]
        self._subcatalog_starts = np.cumsum([0, *map(len, self._subcatalogs)])
        self.schema = merge_schemas(
            {p.files[0].path: p.schema for p in self._subcatalogs}, is_required
        )
        self._subcatalogs = [subcatalog.select(self.schema) for subcatalog in self._subcatalogs]
        self._crc = functools.reduce(lambda crc, table: crc32c(table.crcs, crc), tables, 0)

    @functools.cached_property
    def sizes(self) -> dict[str, Array]:
        sizes_by_part = [subcatalog.sizes for subcatalog in self._subcatalogs]
        return {
            name: np.concatenate([part_sizes[name] for part_sizes in sizes_by_part])
            for name in self.schema.sets
        }

    def fingerprint(self) -> str:
        return f"{len(self)} graphs, CRC {self._crc:08x}"

    def select(self, fields: Iterable[str]) -> "MergedCatalog":
        selected = copy.copy(self)
        selected.schema = self.schema.select(fields)
        selected._subcatalogs = [
            subcatalog.select(selected.schema) for subcatalog in self._subcatalogs
        ]
        return selected

    def _group_by_subcatalog(self, positions: Array) -> Iterator[tuple[GraphCatalog, Array, Array]]:
        """Yield each subcatalog with graphs at `positions`, their indices there, and their rows."""
        subcatalog_indices = self._subcatalog_starts.searchsorted(positions, "right") - 1
        for subcatalog_index in np.flatnonzero(np.bincount(subcatalog_indices)).tolist():
            indices = np.flatnonzero(subcatalog_indices == subcatalog_index)
            yield (
                self._subcatalogs[subcatalog_index],
                indices,
                positions[indices] - self._subcatalog_starts[subcatalog_index],
            )

    def read_graph(self, position: int) -> Graph:
        subcatalog_index = int(self._subcatalog_starts.searchsorted(position, "right")) - 1
        graph = self._subcatalogs[subcatalog_index].read_graph(
            position - self._subcatalog_starts.item(subcatalog_index)
        )
        sizes = {name: graph.sizes[name] for name in self.schema.sets}
        return unchecked_graph(self.schema, sizes, {name: graph[name] for name in self.schema})

    def _read_columns(
        self, positions: Array, allocate: Allocate, threads: int, padded: bool
    ) -> Columns:
        groups = list(self._group_by_subcatalog(positions))
        if len(groups) == 1:
            subcatalog, _, rows = groups[0]
            _, count, sizes, values = subcatalog.read_columns(rows, allocate, threads, padded)
            sizes = {name: sizes[name] for name in self.schema.sets}
            return Columns(self.schema, count, sizes, {name: values[name] for name in self.schema})
        allocate_scratch = get_private_pool().allocate
        parts = [
            subcatalog.read_columns(rows, allocate_scratch, threads)
            for subcatalog, _, rows in groups
        ]
        order = np.concatenate([indices for _, indices, _ in groups]).argsort()
        return gather_graphs(parts, order, self.schema, allocate)

    def estimate_graph_bytes(self, positions: Array | slice) -> Array:
        positions = self.to_position_array(positions)
        result = np.zeros(len(positions))
        for subcatalog, indices, rows in self._group_by_subcatalog(positions):
            result[indices] = subcatalog.estimate_graph_bytes(rows)
        return result

    def get_extents(self, positions: Array) -> Iterable[Extents]:
        return [
            extents
            for subcatalog, _, rows in self._group_by_subcatalog(positions)
            for extents in subcatalog.get_extents(rows)
        ]

    def read_scalar_columns(self, names: list[str]) -> dict[str, Column]:
        parts: list[Any] = [
            subcatalog.read_scalar_columns(names) for subcatalog in self._subcatalogs
        ]
        return {
            name: concatenate_columns([subcatalog.pop(name) for subcatalog in parts])
            for name in names
        }

    def get_max_string_bytes(self, name: str) -> int:
        return max(subcatalog.get_max_string_bytes(name) for subcatalog in self._subcatalogs)
