"""Gathers graphs from several Columns into one, in any order and with repeats."""

import math
from itertools import accumulate, chain
from typing import Any

import numpy as np

from graphrecord.model.arrays import Array, expand_ranges
from graphrecord.model.columns import Allocate, Columns, get_packed_shape
from graphrecord.model.schema import FieldSpec, Schema

# From this many items per graph, slicing is faster than indexing each item.
_MIN_ITEMS_TO_SLICE = 128


def gather_graphs(
    parts: list[Columns], indices: Array, schema: Schema, allocate: Allocate
) -> Columns:
    """Gather the graphs at `indices`, which index the concatenation of `parts`."""
    sizes = {name: np.concatenate([part.sizes[name] for part in parts]) for name in schema.sets}
    graph_counts = [part.count for part in parts]
    values: dict[str, Any] = {}
    for spec in schema.fields:
        part_values = [part.values[spec.name] for part in parts]
        if spec.is_string:
            strings = map(list(chain(*part_values)).__getitem__, indices.tolist())
            # Copy each list: a graph may be selected twice, and a transform may mutate its list.
            values[spec.name] = list(map(list, strings) if spec.dims else strings)
        else:
            item_counts = math.prod(
                [sizes[name] for name in spec.sets], start=np.ones(sum(graph_counts), "i8")
            )
            values[spec.name] = _gather_field(
                spec, part_values, graph_counts, item_counts, indices, allocate
            )
    selected_sizes = {name: set_sizes[indices] for name, set_sizes in sizes.items()}
    return Columns(schema, len(indices), selected_sizes, values)


def _gather_field(
    spec: FieldSpec,
    arrays: list[Array],
    graph_counts: list[int],
    item_counts: Array,
    indices: Array,
    allocate: Allocate,
) -> Array:
    """`arrays[k]` holds `graph_counts[k]` graphs. `item_counts` has one entry per graph."""
    axis, starts, lengths = spec.set_axis, item_counts.cumsum() - item_counts, item_counts[indices]
    total = int(lengths.sum())
    result = allocate(get_packed_shape(spec, total), arrays[0].dtype)
    if total < _MIN_ITEMS_TO_SLICE * len(indices):
        combined = np.concatenate(arrays, axis) if len(arrays) > 1 else arrays[0]
        return combined.take(expand_ranges(starts[indices], lengths), axis, result, "clip")
    array_indices = np.repeat(np.arange(len(arrays)), graph_counts)[indices]
    local_starts = starts[indices] - starts[[0, *accumulate(graph_counts[:-1])]][array_indices]
    leading = (slice(None),) * axis
    ranges = zip(
        array_indices.tolist(),
        local_starts.tolist(),
        (local_starts + lengths).tolist(),
        strict=True,
    )
    slices = [
        arrays[array_index][(*leading, slice(start, end))] for array_index, start, end in ranges
    ]
    return np.concatenate(slices, axis, out=result)
