"""Subgraph extraction."""

from typing import Any

import numpy as np

from graphrecord.errors import GraphRecordError
from graphrecord.model.arrays import Array, is_tensor, split_index_field, to_numpy
from graphrecord.model.roles import get_sequence_set
from graphrecord.model.schema import FieldSpec, Schema
from graphrecord.model.values import create_field_error


def parse_positions(selection: Any, count: int, label: str) -> Array:
    """Convert integers, or a mask of length `count`, to positions. `label` prefixes errors."""
    if isinstance(selection, set | frozenset):
        selection = sorted(selection)
    try:
        array = to_numpy(selection) if is_tensor(selection) else np.asarray(selection)
    except ValueError:
        array = np.array(selection, object)  # Ragged.
    if array.ndim != 1 or (array.size and array.dtype.kind not in "biu"):
        raise GraphRecordError(
            f"{label} must be a flat list of integers or a mask, not {array.dtype}{[*array.shape]}."
        )
    if array.dtype.kind == "b":
        if len(array) != count:
            raise GraphRecordError(f"{label} is a mask of length {len(array):,}, not {count:,}.")
        return np.flatnonzero(array)
    for extreme in (array.min(), array.max()) if array.size else ():
        if not 0 <= extreme < count:
            raise GraphRecordError(f"{label} has {extreme:,}, outside 0 to {count - 1:,}.")
    return array.astype(np.int64)


def extract_subgraph(
    schema: Schema, sizes: dict[str, int], values: dict[str, Any], kept: Any, over: str
) -> tuple[dict[str, int], dict[str, Any]]:
    if over not in sizes:
        raise GraphRecordError(f"There is no set {over!r}. The sets are {schema.sets}.")
    kept = parse_positions(kept, sizes[over], "kept")
    if np.count_nonzero(_create_index_map(kept, sizes[over]) >= 0) < len(kept):
        raise GraphRecordError("kept contains a duplicate index.")
    members = find_remaining_members(schema, sizes, values, kept, over)
    new_sizes = {name: len(members[name]) if name in members else n for name, n in sizes.items()}
    return new_sizes, select_values(schema, sizes, values, members)


def find_remaining_members(
    schema: Schema, sizes: dict[str, int], values: dict[str, Any], kept: Array, over: str
) -> dict[str, Array]:
    """Return the remaining indices of each set that shrinks.

    Removal cascades through index fields: dropping a residue drops its atoms, then their bonds.
    """
    members, pending_sets = {over: kept}, [over]
    index_fields = [spec for spec in schema.fields if spec.into and spec.sets not in ((), (over,))]
    while pending_sets:
        target = pending_sets.pop()
        is_kept = np.zeros(sizes[target], bool)
        is_kept[members[target]] = True
        for spec in [spec for spec in index_fields if target in spec.into]:
            (source_set,) = spec.sets
            is_valid = np.ones(sizes[source_set], bool)
            for part, into in split_index_field(spec, to_numpy(values[spec.name])):
                if into == target:
                    indices = (part if spec.set_axis else part.T).astype(np.intp, copy=False)
                    is_target_kept = is_kept.take(indices)
                    is_valid &= is_target_kept.all(tuple(range(is_target_kept.ndim - 1)))
            remaining = (
                members[source_set][is_valid[members[source_set]]]
                if source_set in members
                else np.flatnonzero(is_valid)
            )
            if len(remaining) < (
                len(members[source_set]) if source_set in members else sizes[source_set]
            ):
                members[source_set] = remaining
                pending_sets.append(source_set)
    return members


def select_values(
    schema: Schema, sizes: dict[str, int], values: dict[str, Any], members: dict[str, Array]
) -> dict[str, Any]:
    """Return the field values, restricted to the indices that `members` lists for each set."""
    targets = {target for spec in schema.fields for target in spec.into if target in members}
    index_maps = {name: _create_index_map(members[name], sizes[name]) for name in targets}
    selected = {
        spec.name: _select_field_values(spec, values[spec.name], members, index_maps)
        for spec in schema.fields
    }
    sequence_set_name = get_sequence_set(schema)
    if sequence_set_name in members and len(selected["sequence"]) == sizes[sequence_set_name]:
        letters = np.frombuffer(selected["sequence"].encode("utf-32-le"), np.uint32)
        selected["sequence"] = letters[members[sequence_set_name]].tobytes().decode("utf-32-le")
    return selected


def _create_index_map(kept: Array, size: int) -> Array:
    index_map = np.full(size, -1)
    index_map[kept] = np.arange(len(kept))
    return index_map


def _remap_indices(spec: FieldSpec, value: Any, index_maps: dict[str, Array]) -> Array:
    """Return an index field's values after reindexing, with -1 for dropped members."""
    result = to_numpy(value).astype(np.int64)
    for part, target in split_index_field(spec, result):
        if target in index_maps:
            part[...] = index_maps[target].take(part)
    return result


def _select_field_values(
    spec: FieldSpec, value: Any, members: dict[str, Array], index_maps: dict[str, Array]
) -> Any:
    for axis, dim in enumerate(spec.dims):
        if isinstance(dim, str) and dim in members:
            kept = members[dim]
            if spec.is_string:
                value = [value[k] for k in kept.tolist()]
            elif is_tensor(value):
                value = value[(*[slice(None)] * axis, kept)]
            else:
                value = value.take(kept, axis)
    if index_maps.keys().isdisjoint(spec.into):
        return value
    remapped = _remap_indices(spec, value, index_maps)
    if remapped.size and remapped.min() < 0:
        cause = f"it points to a dropped member; remove it first with replace({spec.name}=None)"
        raise create_field_error(spec.name, cause)
    if remapped.size and remapped.max() > np.iinfo(spec.dtype).max:
        raise create_field_error(spec.name, f"its new indices do not fit {spec.dtype}")
    return value.new_tensor(remapped) if is_tensor(value) else remapped.astype(value.dtype)
