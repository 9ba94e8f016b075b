"""The mutable view of a batch that built-in transforms operate on."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from graphrecord.errors import GraphRecordError, escape_unprintable
from graphrecord.model.arrays import (
    Array,
    as_unsigned,
    compute_offsets,
    is_tensor,
    split_index_field,
    to_numpy,
)
from graphrecord.model.columns import Allocate, Columns
from graphrecord.model.derivations import Derivation
from graphrecord.model.lazy_columns import HostContext, LazyColumn, create_evaluator
from graphrecord.model.roles import forget_fields
from graphrecord.model.schema import FieldSpec


class Workspace:
    """A batch's columns. Transforms replace columns, so unchanged ones keep their identity.

    An entry of `values` may be a LazyColumn or a tensor. `workspace[name]` gives it on the host.
    """

    def __init__(
        self,
        columns: Columns,
        allocate: Allocate = np.empty,
        threads: int = 1,
        locate: Callable[[int], str] | None = None,
    ) -> None:
        """`locate` maps a graph's index in the batch to its location, for error messages."""
        self.schema, self.graph_count = columns.schema, columns.count
        self.sizes = {name: np.asarray(sizes, np.int64) for name, sizes in columns.sizes.items()}
        self.values = dict(columns.values)
        self.allocate, self.thread_count, self._locate = allocate, threads, locate
        # Derived features to recompute before the columns are returned. This is deferred, because
        # a later transform may change their source fields again.
        self.stale: set[Derivation] = set()
        self.host_copies: dict[str, Array] = {}  # Of the tensors that have been read.
        self.scratch: dict[Any, Any] = {}  # Shared by the derivations of one update.
        self._evaluator = create_evaluator(HostContext(allocate, threads))

    def to_columns(self, defer: bool = False) -> Columns:
        """With `defer`, LazyColumns are left for a device to compute."""
        values = self.values if defer else {name: self[name] for name in self.values}
        return Columns(self.schema, self.graph_count, self.sizes, values)

    def __contains__(self, name: str) -> bool:
        return name in self.values

    def __getitem__(self, name: str) -> Any:
        return self.evaluate(self.get_argument(name))

    def evaluate(self, value: Any) -> Any:
        """Return `value`, computed on the host if it is a LazyColumn."""
        return self._evaluator.map_value(value) if isinstance(value, LazyColumn) else value

    def get_argument(self, name: str) -> Any:
        """Return the column `name` as an argument for a LazyColumn, without computing it."""
        if not is_tensor(value := self.values[name]):
            return value
        if name not in self.host_copies:
            self.host_copies[name] = to_numpy(value)
        return self.host_copies[name]

    def set_field(self, spec: FieldSpec, column: Any) -> None:
        """Add the field `spec`, or replace the field with the same name."""
        specs = {field.name: field for field in self.schema.fields} | {spec.name: spec}
        self.schema = replace(self.schema, fields=tuple(specs.values()))
        self.values[spec.name] = column

    def copy_column(self, name: str) -> Array:
        """Replace the column `name` with a writable copy, and return the copy."""
        column = self.allocate(self[name].shape, self[name].dtype)
        column[...] = self[name]
        self.values[name] = column
        return column

    def remove_roles(self, *names: str) -> None:
        self.set_metadata(forget_fields(self.schema, names))

    def remove_fields(self, *names: str) -> None:
        if not names:
            return
        self.remove_roles(*names)
        self.values = {name: value for name, value in self.values.items() if name not in names}
        kept_fields = tuple([spec for spec in self.schema.fields if spec.name in self.values])
        self.schema = replace(self.schema, fields=kept_fields)

    def remove_set(self, name: str) -> None:
        """Remove the set `name`, with the fields that run over it or point into it."""
        self.remove_fields(*[s.name for s in self.schema.fields if name in (*s.sets, *s.into)])
        del self.sizes[name]
        self.schema = replace(self.schema, sets=tuple([s for s in self.schema.sets if s != name]))

    def resize_set(self, name: str, sizes: Array) -> None:
        """Add the set `name`, or change its sizes. The caller must replace the set's fields."""
        self.sizes[name] = sizes
        order = sorted(self.sizes, key=lambda name: (name != "node", name != "edge", name))
        if name not in self.schema.sets:
            self.sizes = {name: self.sizes[name] for name in order}
            self.schema = replace(self.schema, sets=tuple(order))

    def update_metadata(self, **metadata: str) -> None:
        """Set these metadata entries. An empty string removes an entry."""
        entries = self.schema.metadata | metadata
        kept_entries = {
            key: value for key, value in entries.items() if value or key not in metadata
        }
        self.set_metadata(kept_entries)

    def set_metadata(self, metadata: dict[str, str]) -> None:
        if metadata != self.schema.metadata:
            self.schema = replace(self.schema, metadata=metadata)

    def get_row_counts(self, name: str) -> Array:
        """Return each graph's number of rows in the column of field `name`."""
        counts = np.ones(self.graph_count, np.int64)
        for set_name in self.schema[name].sets:
            counts = counts * self.sizes[set_name]
        return counts

    def get_offsets(self, name: str) -> Array:
        """Return each graph's start offset in the set `name`, followed by the total size."""
        return compute_offsets(self.sizes[name])

    def get_categories(self, name: str) -> Array:
        """Return the field `name` as int64, after checking that each value is in its vocabulary."""
        spec, values = self.schema[name], self[name].astype(np.int64, copy=False)
        if as_unsigned(values).max(initial=0) >= len(spec.vocabulary):
            row = int((as_unsigned(values) >= len(spec.vocabulary)).argmax())
            graph = int(self.get_row_counts(name).cumsum().searchsorted(row, "right"))
            raise self.make_error(graph, f"{name!r} {values[row]} is not in its vocabulary.")
        categories: Array = values
        return categories

    def get_global_indices(self, name: str) -> Array:
        """Return a copy of the index field `name` with batch-global indices (a disjoint batch)."""
        column: Array = self[name].astype(np.int64)
        self._shift_indices(name, column, 1)
        return column

    def set_global_indices(self, spec: FieldSpec, column: Array) -> None:
        """Store batch-global indices as graph-local indices. Modifies `column` in place."""
        self.set_field(spec, column)
        self._shift_indices(spec.name, column, -1)
        self.values[spec.name] = column.astype(spec.dtype, copy=False)

    def _shift_indices(self, name: str, column: Array, sign: int) -> None:
        spec = self.schema[name]
        if self.graph_count > 1:
            for part, target in split_index_field(spec, column):
                rows = part if spec.set_axis else part.T
                rows += (sign * self.get_offsets(target)[:-1]).repeat(self.get_row_counts(name))

    def make_error(self, graph_index: int, cause: str) -> GraphRecordError:
        """Return an error that identifies the graph at `graph_index` in the batch."""
        locations = [self._locate(graph_index)] if self._locate else []
        if "id" in self and not self.schema["id"].dims:
            locations.append(f"id {str(self['id'][graph_index])!r}")
        return GraphRecordError(
            escape_unprintable(": ".join(filter(None, [", ".join(locations), cause])))
        )
