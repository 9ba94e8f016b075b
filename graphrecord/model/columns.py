"""Columns: graphs with each field's values concatenated, the step between graphs and a batch."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from graphrecord.model.arrays import Array, as_unsigned, split_index_field
from graphrecord.model.graph import Graph, unchecked_graph
from graphrecord.model.schema import FieldSpec, Schema

Allocate = Callable[[tuple[int, ...], np.dtype[Any]], Array]


class Columns(NamedTuple):
    """Each of `values` is an array of `get_packed_shape`, or a per-graph list for strings."""

    schema: Schema
    count: int  # type: ignore[assignment]
    sizes: dict[str, Any]  # For each set, its size in each graph.
    values: dict[str, Any]


def get_packed_shape(spec: FieldSpec, item_count: int) -> tuple[int, ...]:
    """Return a column's shape. An item is a graph (context field), a set member, or a pair."""
    rows: Sequence[Any] = spec.dims[: spec.set_axis]
    return (*rows, item_count, *spec.item_shape)


def is_padded_in_place(spec: FieldSpec, schema: Schema) -> bool:
    """Return whether the decoder pads this field while reading, when padding is requested.

    Each graph then occupies as many items as the maximum sizes of the field's sets require.
    """
    goes_into_matrix = spec.sets == ("edge",) and "edge_index" in schema
    return 0 < len(spec.sets) <= 2 and not (spec.is_string or spec.into or goes_into_matrix)


def get_set_shapes(spec: FieldSpec, sizes: dict[str, Any]) -> list[tuple[int, ...]]:
    """Return the sizes of the field's sets in each graph."""
    return list(zip(*[sizes[name] for name in spec.sets], strict=True))


def split_by_graph(
    column: Any, shapes: list[tuple[int, ...]], item_shape: tuple[int, ...]
) -> list[Any]:
    """Split `column` into one view per graph, of shape `(*shapes[i], *item_shape)`."""
    if shapes and len(shapes[0]) == 1 and column.shape[1:] == item_shape:  # No reshape is needed.
        return split_sequence(column, [length for (length,) in shapes])
    blocks, start = [], 0
    for shape in shapes:
        end = start + math.prod(shape)
        blocks.append(column[start:end].reshape((*shape, *item_shape)))
        start = end
    return blocks


def are_packed_indices_in_range(
    spec: FieldSpec, packed: Array, sizes: dict[str, Any], count: int
) -> bool:
    """Return whether every value of a packed index field is in range for its graph."""
    if not packed.size:
        return True
    item_counts = np.asarray(sizes[spec.sets[0]]) if spec.sets else np.ones(count, np.int64)
    starts = item_counts.cumsum() - item_counts
    non_empty = slice(None) if np.count_nonzero(item_counts) == count else item_counts > 0
    for part, target in split_index_field(spec, packed):
        indices = as_unsigned(part) if spec.set_axis else as_unsigned(part).T
        max_indices = np.maximum.reduceat(indices, starts[non_empty], -1)
        limits = np.asarray(sizes[target])[non_empty]
        if part.dtype.kind == "i" and part.itemsize < 8:
            limits = np.minimum(limits, 1 << 31)
        if np.count_nonzero(max_indices >= limits.view(np.uint64)):
            return False
    return True


def concatenate_arrays(parts: list[Array], axis: int, allocate: Allocate = np.empty) -> Array:
    shape = list(parts[0].shape)
    shape[axis] = sum([part.shape[axis] for part in parts])
    return np.concatenate(parts, axis, out=allocate(tuple(shape), parts[0].dtype))


def pack_graphs(graphs: list[Graph], schema: Schema, join: Callable[[Any, int], Any]) -> Columns:
    values: dict[str, Any] = {}
    for spec in schema.fields:
        name, axes = spec.name, len(spec.sets)
        parts = [graph[name] for graph in graphs]
        if spec.is_string:
            values[name] = [list(part) for part in parts] if spec.dims else parts
            continue
        if not axes:
            parts = [part[None] for part in parts]
        elif axes > 1:
            parts = [p.reshape(get_packed_shape(spec, math.prod(p.shape[:axes]))) for p in parts]
        values[name] = join(parts, spec.set_axis)
    sizes = {name: [graph.sizes[name] for graph in graphs] for name in schema.sets}
    return Columns(schema, len(graphs), sizes, values)


def split_sequence(sequence: Any, lengths: list[int]) -> list[Any]:
    return [sequence[start:stop] for start, stop in pairwise([0, *accumulate(lengths)])]


def count_items_per_part(columns: Columns, counts: list[int]) -> dict[tuple[str, ...], list[int]]:
    """For parts of `counts[i]` graphs, return each part's item count, keyed by a field's sets."""
    starts = [0, *accumulate(counts[:-1])]
    item_counts: dict[tuple[str, ...], list[int]] = {(): counts}
    for sets in {*(spec.sets for spec in columns.schema.fields), *zip(columns.sizes)} - {()}:
        first, *others = [np.asarray(columns.sizes[name], np.int64) for name in sets]
        item_counts[sets] = np.add.reduceat(math.prod(others, start=first), starts).tolist()
    return item_counts


def split_columns(columns: Columns, counts: list[int]) -> list[Columns]:
    """Split `columns` into views of `counts[i]` graphs each."""
    if len(counts) == 1:
        return [columns]
    item_counts, values = count_items_per_part(columns, counts), {}
    for spec in columns.schema.fields:
        column = columns.values[spec.name]
        lengths = item_counts[() if spec.is_string else spec.sets]
        if spec.set_axis:
            values[spec.name] = [part.T for part in split_sequence(column.T, lengths)]
        else:
            values[spec.name] = split_sequence(column, lengths)
    sizes = {name: split_sequence(np.asarray(s), counts) for name, s in columns.sizes.items()}
    parts = counts, _columns_to_rows(sizes, len(counts)), _columns_to_rows(values, len(counts))
    return list(map(partial(Columns, columns.schema), *parts))


def unpack_graphs(columns: Columns, copy: bool = False) -> list[Graph]:
    """The inverse of `pack_graphs`. Without `copy`, an array may be a view of its column."""
    schema, count = columns.schema, columns.count
    sizes = {name: np.asarray(counts).tolist() for name, counts in columns.sizes.items()}
    values = {s.name: _unpack_column(s, columns.values[s.name], sizes) for s in schema.fields}
    for spec in schema.fields if copy else ():
        if not spec.is_string and not spec.set_axis:
            values[spec.name] = [view.copy() for view in values[spec.name]]
    return list(
        map(
            partial(unchecked_graph, schema),
            _columns_to_rows(sizes, count),
            _columns_to_rows(values, count),
        )
    )


def _columns_to_rows(columns: dict[str, list[Any]], count: int) -> list[dict[str, Any]]:
    rows = zip(*columns.values(), strict=True) if columns else [()] * count
    return [dict(zip(columns, row, strict=True)) for row in rows]


def _unpack_column(spec: FieldSpec, packed: Any, sizes: dict[str, list[int]]) -> list[Any]:
    if spec.is_string:
        return list(packed)
    if not spec.sets:
        return [packed[graph, ...] for graph in range(len(packed))]
    column = packed.T if spec.set_axis else packed
    blocks = split_by_graph(column, get_set_shapes(spec, sizes), column.shape[1:])
    return [block.T.copy() for block in blocks] if spec.set_axis else blocks
