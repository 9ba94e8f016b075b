"""Pad disjoint batches to identical shapes, as compilers require."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from graphrecord.errors import GraphRecordError
from graphrecord.loading.batching.backends import NumpyBackend
from graphrecord.loading.batching.batch import GRAPH_MASK, Batch
from graphrecord.loading.batching.layouts import assemble_batches
from graphrecord.model.arrays import Array, get_numpy_dtype
from graphrecord.model.columns import Columns, get_packed_shape
from graphrecord.model.schema import FieldSpec, Schema
from graphrecord.system.limits import require_memory


class StaticShapes(NamedTuple):
    """The padded sizes. The last graph holds all the padding; other padding graphs are empty."""

    graph_count: int
    set_sizes: dict[str, int]

    def assemble_batch(self, columns: Columns, backend: NumpyBackend) -> Batch:
        schema = columns.schema
        used_sizes = {name: backend.sum_counts(counts) for name, counts in columns.sizes.items()}
        self._check_capacity(schema, used_sizes)
        masks = {GRAPH_MASK: np.arange(self.graph_count) < columns.count}
        sizes = {}
        for name, count in used_sizes.items():
            masks[f"{name}_mask"] = np.arange(self.set_sizes[name]) < count
            sizes[name] = counts = np.zeros(self.graph_count, np.int64)
            counts[: columns.count], counts[-1] = columns.sizes[name], self.set_sizes[name] - count
        if conflicts := sorted(columns.values.keys() & masks.keys()):
            raise GraphRecordError(
                f"static_shapes=True adds the key {conflicts[0]!r}, which conflicts with the field "
                "of that name. Rename the field, or exclude it with fields=."
            )
        values = {
            spec.name: self._pad_field(spec, columns.values[spec.name], sizes, backend)
            for spec in schema.fields
        }
        padded = Columns(schema, self.graph_count, sizes, values)
        (batch,) = assemble_batches(padded, [self.graph_count], "disjoint", backend)
        batch.update({name: backend.to_tensor(mask) for name, mask in masks.items()})
        return batch

    def _check_capacity(self, schema: Schema, used_sizes: dict[str, int]) -> None:
        if pair_fields := [spec.name for spec in schema.fields if len(spec.sets) > 1]:
            raise GraphRecordError(
                f"static_shapes=True cannot pad the pair field {pair_fields[0]!r}. Exclude it with "
                "fields=."
            )
        targets = {name for spec in schema.fields for name in spec.into}
        for name, count in used_sizes.items():
            # A set that index fields point into needs one padding member as their target.
            if (
                count > (capacity := self.set_sizes.get(name, 0) - (name in targets))
                or name not in self.set_sizes
            ):
                raise GraphRecordError(
                    f"A batch has {count:,} members in set {name!r}, but static_shapes=True allows "
                    f"{max(capacity, 0):,}. Increase max_nodes or max_edges, or crop the graphs. A "
                    "custom transform must not make graphs larger."
                )

    def _pad_field(
        self, spec: FieldSpec, column: Any, sizes: dict[str, Array], backend: NumpyBackend
    ) -> Any:
        """Pad with zeros. In an index field, 0 points to the first member of the padding."""
        if spec.is_string:
            empty: Any = "" if spec.dtype == "str" else b""
            lengths: Any = (
                sizes[spec.sets[0]].tolist() if spec.sets else [*spec.dims] * self.graph_count
            )
            if not spec.dims:
                return column + [empty] * (self.graph_count - len(column))
            return column + [[empty] * length for length in lengths[len(column) :]]
        length = self.set_sizes[spec.sets[0]] if spec.sets else self.graph_count
        shape, dtype = get_packed_shape(spec, length), "int64" if spec.into else spec.dtype
        nbytes = get_numpy_dtype(dtype).itemsize * float(math.prod(shape))
        require_memory(nbytes, "A batch of static shapes")
        padded = backend.zeros(shape, dtype)
        padded[(*[slice(None)] * spec.set_axis, slice(column.shape[spec.set_axis]))] = column
        return padded


def compute_static_shapes(
    sizes: Mapping[str, Array],
    batch_size: int,
    max_nodes: int,
    max_edges: int | None,
    keeps_sizes: bool,
) -> StaticShapes:
    """Size nodes and edges by their budgets, and other sets by their maximum in any batch."""
    sets = {}
    for name, counts in sizes.items():
        # A sampler may repeat the largest graph.
        max_size = batch_size * int(counts.max(initial=0))
        if keeps_sizes and "node" in sizes and len(counts) and sizes["node"].all():
            max_size = min(max_size, int(np.ceil((counts / sizes["node"]).max() * max_nodes)))
        sets[name] = max_size + 1
    budgets = {"node": max_nodes} | ({"edge": max_edges} if max_edges else {})
    return StaticShapes(batch_size + 1, sets | budgets)
