"""Convert columns to a disjoint or padded Batch. Every entry point uses this module."""

import math
from typing import Any

import numpy as np

from graphrecord.adapters.common import get_pointer_key
from graphrecord.errors import GraphRecordError, validate_choice
from graphrecord.loading.batching.backends import NumpyBackend
from graphrecord.loading.batching.batch import Batch, create_batch
from graphrecord.model.arrays import (
    check_condition,
    compute_offsets,
    expand_ranges,
    get_numpy_dtype,
    is_compiling,
    split_index_field,
)
from graphrecord.model.columns import (
    Columns,
    count_items_per_part,
    get_set_shapes,
    split_columns,
    split_sequence,
)
from graphrecord.model.schema import FieldSpec, Schema
from graphrecord.system.limits import require_memory

_REPEATED_EDGE = (
    "A graph has a repeated edge, which a padded batch cannot hold. Merge repeated edges, or use "
    "the disjoint layout."
)


def choose_layout(schema: Schema, layout: str | None) -> str:
    if layout is not None:
        validate_choice("layout", layout, ("disjoint", "padded"))
        return layout
    pair_fields = [spec.name for spec in schema.fields if len(spec.sets) > 1]
    if pair_fields and schema.edge_sets:
        raise GraphRecordError(
            f"These graphs have both edges and pair fields ({', '.join(pair_fields)}). Choose "
            'layout="disjoint" or layout="padded", in GraphDataset or collate.'
        )
    return "padded" if pair_fields else "disjoint"


def assemble_batches(
    columns: Columns, batch_sizes: list[int], layout: str, backend: NumpyBackend
) -> list[Batch]:
    """Build batches of `batch_sizes` graphs. The arrays are reused or modified in place."""
    if layout == "padded" and len(batch_sizes) > 1:
        parts = split_columns(columns, batch_sizes)
        return [assemble_batches(part, [part.count], layout, backend)[0] for part in parts]
    schema, values = columns.schema, dict(columns.values)
    for spec in schema.fields:
        if spec.into:
            values[spec.name] = backend.as_int64(values[spec.name])
    if layout == "padded":
        generated = _apply_padded_layout(columns, values, backend)
    else:
        generated = _apply_disjoint_layout(columns, values, batch_sizes, backend)
    for name, value in generated:
        if name in values:
            raise GraphRecordError(
                f"A {layout} batch adds the key {name!r}, which conflicts with the field or set "
                "of that name. Rename it, or exclude it with fields=."
            )
        values[name] = value
    if len(batch_sizes) > 1:
        return _split_disjoint_batches(columns, values, batch_sizes, backend)
    tensors = {name: backend.to_tensor(value) for name, value in values.items()}
    return [create_batch(tensors, columns.count, schema, columns.sizes)]


def _apply_disjoint_layout(
    columns: Columns, values: dict[str, Any], batch_sizes: list[int], backend: NumpyBackend
) -> list[Any]:
    """Convert `values` to the disjoint layout in place, and return the (key, value)s to add.

    Indices and pointers restart at each batch, so that the batches are slices of the results.
    """
    sizes, generated, starts, ones = columns.sizes, [], {}, [1] * columns.count
    for name, counts in sizes.items():
        if name == "node":
            _check_allocation_size(8 * backend.sum_counts(counts), "The `batch` vector")
            if len(batch_sizes) == 1:
                graph_numbers = backend.arange(columns.count)
            else:
                graph_numbers = expand_ranges(
                    np.zeros(len(batch_sizes), int), np.array(batch_sizes)
                )
            generated.append(("batch", backend.repeat(graph_numbers, counts)))
        starts[name], pointers = backend.compute_pointers(counts, batch_sizes)
        generated.append((get_pointer_key(name), pointers))
    for spec in columns.schema.fields:
        if spec.is_string and spec.sets:
            values[spec.name] = [text for texts in values[spec.name] for text in texts]
        elif spec.into:
            counts = sizes[spec.sets[0]] if spec.sets else ones
            for part, target in split_index_field(spec, values[spec.name]):
                backend.offset_indices(part, spec.set_axis, counts, starts[target])
        elif len(spec.sets) > 1:
            counts = [math.prod(shape) for shape in get_set_shapes(spec, sizes)]
            generated.append((f"{spec.name}_ptr", backend.compute_pointers(counts, batch_sizes)[1]))
    return generated


def _split_disjoint_batches(
    columns: Columns, values: dict[str, Any], batch_sizes: list[int], backend: NumpyBackend
) -> list[Batch]:
    schema, parts = columns.schema, []
    item_counts = count_items_per_part(columns, batch_sizes)
    for name, value in values.items():
        if name in schema:
            lengths, axis = item_counts[schema[name].sets], schema[name].set_axis
        elif name == "batch":
            lengths, axis = item_counts["node",], 0
        else:
            lengths, axis = [size + 1 for size in batch_sizes], 0
        if isinstance(value, list):
            parts.append(split_sequence(value, lengths))
        else:
            parts.append(backend.split(value, lengths, axis))
    sizes = {name: split_sequence(counts, batch_sizes) for name, counts in columns.sizes.items()}
    return [
        create_batch(
            {name: part[index] for name, part in zip(values, parts, strict=True)},
            graph_count,
            schema,
            {name: counts[index] for name, counts in sizes.items()},
        )
        for index, graph_count in enumerate(batch_sizes)
    ]


def check_unique_edges(columns: Columns) -> None:
    """Raise if a graph repeats an edge. For columns that a device will pad without reading them."""
    if isinstance(columns.values.get("edge_index"), np.ndarray):  # A neighbour search repeats none.
        node_counts = np.asarray(columns.sizes["node"], np.int64)
        sources, targets = columns.values["edge_index"]
        keys = compute_offsets(node_counts)[:-1].repeat(columns.sizes["edge"]) + sources
        keys = np.sort(keys * node_counts.max() + targets)
        check_condition((keys[1:] != keys[:-1]).all(), _REPEATED_EDGE)


def _apply_padded_layout(
    columns: Columns, values: dict[str, Any], backend: NumpyBackend
) -> list[Any]:
    """Convert `values` to the padded layout in place, and return the (key, value)s to add."""
    schema, count, sizes, _ = columns
    max_sizes = {name: backend.get_max_count(counts) for name, counts in sizes.items()}
    check_padded_size(schema, count, max_sizes)
    generated, edge_coordinates = [], None
    for name, counts in sizes.items():
        if not (name == "edge" and "edge_index" in values):
            mask = backend.arange(max_sizes[name]) < backend.create_int64_array(counts)[:, None]
            generated.append((f"{name}_mask", mask))
    if "edge_index" in values:
        edge_index = values.pop("edge_index")
        edge_coordinates = (
            backend.repeat(backend.arange(count), sizes["edge"]),
            edge_index[0],
            edge_index[1],
        )
        adjacency = backend.zeros((count, max_sizes["node"], max_sizes["node"]), "float32")
        adjacency[edge_coordinates] = backend.zeros((), "float32") + 1
        if backend.can_read_values:
            check_condition((adjacency != 0).sum() == edge_index.shape[1], _REPEATED_EDGE)
        generated.append(("adj", adjacency))
    for spec in schema.fields:
        if spec.is_string or not spec.sets or spec.name not in values:
            continue
        column = values[spec.name]
        if spec.set_axis:
            column = column.T  # Padded as [B, items, rows], and transposed back below.
        shape = _get_padded_shape(schema, spec, count, max_sizes)
        if edge_coordinates is not None and spec.sets == ("edge",):
            padded = backend.zeros(shape, _get_batched_dtype(spec), column)
            backend.put(padded, edge_coordinates, column)
        else:
            padded = _pad_column(spec, column, shape, sizes, backend)
        values[spec.name] = padded.swapaxes(1, -1) if spec.set_axis and padded.ndim == 3 else padded
    return generated


def _pad_column(
    spec: FieldSpec, column: Any, shape: tuple[int, ...], sizes: Any, backend: NumpyBackend
) -> Any:
    axes = len(spec.sets)
    if not is_compiling() and len(column) == math.prod(shape[: axes + 1]):
        return column.reshape(shape)
    return backend.pad(column, [sizes[name] for name in spec.sets], shape, _get_batched_dtype(spec))


def _get_batched_dtype(spec: FieldSpec) -> str:
    return "int64" if spec.into else spec.dtype


def _get_padded_shape(
    schema: Schema, spec: FieldSpec, count: int, max_sizes: dict[str, int]
) -> tuple[int, ...]:
    sets = ("node", "node") if spec.sets == ("edge",) and "edge_index" in schema else spec.sets
    rows: Any = spec.dims[: spec.set_axis]
    return (count, *[max_sizes[name] for name in sets], *rows, *spec.item_shape)


def estimate_padded_bytes(schema: Schema, count: Any, max_sizes: dict[str, Any]) -> Any:
    """Return a padded batch's size in bytes. Accepts scalars, or arrays with one per batch."""
    total = 9 * count * sum(max_sizes.values())  # The masks, and the int64 ranges that build them.
    for spec in schema.fields:
        if spec.name == "edge_index":
            total = total + 4 * count * max_sizes["node"] ** 2
        elif not spec.is_string:
            shape = _get_padded_shape(schema, spec, count, max_sizes)
            total = total + math.prod(shape) * get_numpy_dtype(_get_batched_dtype(spec)).itemsize
    return total


def check_padded_size(schema: Schema, count: int, max_sizes: dict[str, int]) -> None:
    """Raise if a padded batch exceeds the memory limit. Its size is quadratic in the node count."""
    if is_compiling():
        return
    total = estimate_padded_bytes(schema, count, max_sizes)
    sizes = ", ".join(f"{length:,} in set {name!r}" for name, length in max_sizes.items())
    description = f"A padded batch of {count:,} graph(s) with up to {sizes}"
    require_memory(total, description, 'Use layout="disjoint" or smaller batches.')


def _check_allocation_size(nbytes: int, description: str) -> None:
    if not is_compiling():
        require_memory(nbytes, description)
