"""The catalog of a join: the graphs of one catalog, with fields from another."""

import copy
import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from graphrecord.dataset_io.read.catalog import Catalog, ReadColumns
from graphrecord.dataset_io.read.read_ahead import Extents
from graphrecord.dataset_io.read.regrouping import gather_graphs
from graphrecord.format.index_columns import Column
from graphrecord.model.arrays import Array
from graphrecord.model.buffers import get_private_pool
from graphrecord.model.columns import Allocate, Columns
from graphrecord.model.graph import Graph, unchecked_graph
from graphrecord.model.schema import Schema


class JoinSide(NamedTuple):
    """One input of a join: a catalog of the fields it contributes, and each joined graph's row."""

    catalog: Catalog
    rows: Array | None  # None if each row equals the joined graph's position.
    has_repeats: bool  # Whether several joined graphs share a row.

    def get_rows(self, positions: Array) -> Array:
        return positions if self.rows is None else self.rows[positions].astype(np.int64)

    def get_row(self, position: int) -> int:
        return position if self.rows is None else self.rows.item(position)

    def align_column(self, column: Any) -> Any:
        """Reindex `column` from the catalog's rows to the joined graphs."""
        return column if self.rows is None else column[self.rows]

    def prepare_read(self, positions: Array) -> ReadColumns:
        rows, schema = self.get_rows(positions), self.catalog.schema
        get_side_reader = functools.cache(lambda: self.catalog.prepare_read(rows))
        # Without `edge_index`, a source would pad the edge fields that go into a matrix.
        can_pad = "edge_index" in schema or all("edge" not in f.dims for f in schema.fields)

        def read_slice(
            graph_slice: slice, allocate: Allocate, threads: int, padded: bool
        ) -> Columns:
            if self.has_repeats and self.catalog.files:
                unique_rows, inverse = np.unique(rows[graph_slice], return_inverse=True)
                if 2 * len(unique_rows) <= len(inverse):  # Copying is faster than reading again.
                    unique_columns = self.catalog.read_columns(
                        unique_rows, get_private_pool().allocate, threads
                    )
                    return gather_graphs([unique_columns], inverse, unique_columns.schema, allocate)
            return get_side_reader()(graph_slice, allocate, threads, padded and can_pad)

        return read_slice


class JoinedCatalog(Catalog):
    def __init__(
        self,
        main: JoinSide,
        other: JoinSide,
        schema: Schema,
        other_sets: set[str],
        fingerprint: str,
    ) -> None:
        """`other_sets` names the sets whose sizes come from `other`."""
        self._other_sets = other_sets
        self._fingerprint = fingerprint
        self.has_sizes = main.catalog.has_sizes and other.catalog.has_sizes
        self._set_sides(schema, main, other)

    def _set_sides(self, schema: Schema, main: JoinSide, other: JoinSide) -> None:
        self.schema, self._main, self._other = schema, main, other
        self._field_names = list(schema)
        self._active_sides = [side for side in (main, other) if side.catalog.schema.fields]
        self._read_sets = [
            [name for name in schema.sets if (name in self._other_sets) == (side is other)]
            for side in self._active_sides
        ]
        self._unread_sets = set(schema.sets).difference(*self._read_sets)
        self.files = [file for side in self._active_sides for file in side.catalog.files]

    def __len__(self) -> int:
        return len(self._main.catalog if self._main.rows is None else self._main.rows)

    def _get_source_side(self, name: str) -> JoinSide:
        return self._other if name in self._other.catalog.schema else self._main

    def describe_location(self, position: int) -> str:
        sides = self._other, self._main
        return ", joined to ".join(
            side.catalog.describe_location(side.get_row(position)) for side in sides
        )

    def get_stored_positions(self, positions: Array) -> Array:
        return self._main.catalog.get_stored_positions(self._main.get_rows(positions))

    def get_paths(self) -> Array:
        return self._main.align_column(self._main.catalog.get_paths())  # type: ignore[no-any-return]

    @functools.cached_property
    def sizes(self) -> dict[str, Array]:
        sides_by_set = {
            n: self._other if n in self._other_sets else self._main for n in self.schema.sets
        }
        return {
            name: side.align_column(side.catalog.sizes[name]) for name, side in sides_by_set.items()
        }

    def fingerprint(self) -> str:
        return self._fingerprint

    def select(self, fields: Iterable[str]) -> "JoinedCatalog":
        def select_side(side: JoinSide) -> JoinSide:
            names = [name for name in side.catalog.schema if name in schema]
            return side._replace(catalog=side.catalog.select(names))

        selected, schema = copy.copy(self), self.schema.select(fields)
        selected._set_sides(schema, select_side(self._main), select_side(self._other))
        return selected

    def read_graph(self, position: int) -> Graph:
        graphs = [side.catalog.read_graph(side.get_row(position)) for side in self._active_sides]
        sizes, values = self._merge_sides([(graph.sizes, graph._values) for graph in graphs])
        for name in self._unread_sets:
            sizes[name] = self.sizes[name].item(position)
        return unchecked_graph(self.schema, sizes, values)

    def prepare_read(self, positions: Array) -> ReadColumns:
        side_readers = [side_reader.prepare_read(positions) for side_reader in self._active_sides]

        def read_slice(
            graph_slice: slice, allocate: Allocate, threads: int, padded: bool
        ) -> Columns:
            parts = [
                side_reader(graph_slice, allocate, threads, padded) for side_reader in side_readers
            ]
            slice_positions = positions[graph_slice]
            sizes, values = self._merge_sides([(part.sizes, part.values) for part in parts])
            for name in self._unread_sets:
                sizes[name] = self.sizes[name][slice_positions].astype(np.int64)
            return Columns(self.schema, len(slice_positions), sizes, values)

        return read_slice

    def _merge_sides(self, parts: list[tuple[Any, Any]]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Merge the sizes and values of the sides that were read. Unread sets have size None."""
        sizes, values = dict.fromkeys(self.schema.sets), dict.fromkeys(self._field_names)
        for sets, (side_sizes, side_values) in zip(self._read_sets, parts, strict=True):
            values |= side_values
            for name in sets:
                sizes[name] = side_sizes[name]
        return sizes, values

    def estimate_graph_bytes(self, positions: Array | slice) -> Array:
        position_array = self.to_position_array(positions)
        return sum(
            (
                side.catalog.estimate_graph_bytes(side.get_rows(position_array))
                for side in self._active_sides
            ),
            np.zeros(len(position_array)),
        )

    def get_extents(self, positions: Array) -> Iterable[Extents]:
        return [
            extents
            for side in self._active_sides
            for extents in side.catalog.get_extents(side.get_rows(positions))
        ]

    def read_scalar_columns(self, names: list[str]) -> dict[str, Column]:
        columns: dict[str, Column] = {}
        for side in self._active_sides:
            if side_names := [name for name in names if name in side.catalog.schema]:
                columns |= {
                    n: side.align_column(column)
                    for n, column in side.catalog.read_scalar_columns(side_names).items()
                }
        return {name: columns[name] for name in names}

    def get_max_string_bytes(self, name: str) -> int:
        return self._get_source_side(name).catalog.get_max_string_bytes(name)
