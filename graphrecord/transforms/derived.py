"""Computes the derived fields that `model.derivations` registers, and keeps them up to date."""

from collections.abc import Callable, Container, Iterable
from functools import cache, partial
from typing import Any

import numpy as np

from graphrecord.model import atom_layouts, derivations
from graphrecord.model.arrays import (
    Array,
    convert_dtype,
    get_dtype_name,
    get_namespace,
    get_numpy_dtype,
    take_rows,
)
from graphrecord.model.derivations import (
    GROUP_BY_FIELD,
    PEPTIDE_POSITION,
    Change,
    Derivation,
    FieldGroup,
)
from graphrecord.model.lazy_columns import ArrayContext, LazyColumn
from graphrecord.model.roles import (
    DERIVED,
    POINTS,
    add_role,
    find_position_field,
    get_fields_with_role,
    get_sequence_set,
    has_backbone,
)
from graphrecord.model.schema import FieldSpec, Schema
from graphrecord.transforms import geometry, neighbour_columns, residue_geometry
from graphrecord.transforms.vectors import get_backbone_mask, get_node_positions
from graphrecord.transforms.workspace import Workspace


def get_source_fields(schema: Schema, change: Change) -> list[str]:
    """Return the fields needed to recompute the derived fields that `change` outdates."""
    return [
        name
        for derivation in derivations.find_derivations(schema)
        if change & derivation.stale_after
        for name in derivation.get_sources(schema)
    ]


@cache
def _find_outdated(change: Change) -> frozenset[Derivation]:
    return frozenset(d for d in derivations.DERIVATIONS if change & d.stale_after)


def find_pending_fields(workspace: Workspace, change: Change | None = None) -> set[str]:
    """Return the fields that will be recomputed whole, given one more `change`.

    Their columns may be placeholders of any shape, so transforms must skip them.
    """
    if GROUP_BY_FIELD.keys().isdisjoint(workspace.values):
        return set()
    stale = workspace.stale.union(_find_outdated(change) if change else ())
    schema = workspace.schema
    names = {d.field for d in derivations.find_derivations(schema) if d in stale}
    groups = {GROUP_BY_FIELD[name] for name in names if name in GROUP_BY_FIELD}
    return names.intersection(
        n for group in groups if group.get_sources(schema) for n in group.names
    )


def record_change(workspace: Workspace, change: Change, updated: Container[str] = ()) -> None:
    """Mark what `change` outdates as stale, and remove derived fields that are not recomputable.

    The fields `updated` already reflect the change.
    """
    workspace.stale.update(d for d in _find_outdated(change) if d.field not in updated)
    schema = workspace.schema
    if declared := get_fields_with_role(schema, DERIVED):
        kept = derivations.find_computed_fields(schema)
        kept |= {"sequence"} if get_sequence_set(schema) else set()
        workspace.remove_fields(*(declared.keys() - kept))


def add_derived_field(workspace: Workspace, spec: FieldSpec) -> None:
    """Add or replace the field `spec`. Its values are computed with the other stale fields."""
    shape = (int(workspace.sizes[spec.sets[0]].sum()), *spec.item_shape)
    workspace.remove_roles(spec.name)
    workspace.set_field(spec, np.broadcast_to(np.zeros((), spec.dtype), shape))
    workspace.stale.update(d for d in derivations.DERIVATIONS if d.field == spec.name)


def update_stale_fields(
    workspace: Workspace, names: Iterable[str] = derivations.DERIVATION_FIELDS
) -> None:
    """Recompute the stale columns of the fields `names`. A field without its sources is removed."""
    stale = workspace.stale.intersection(d for d in derivations.DERIVATIONS if d.field in names)
    if not stale:
        return
    workspace.stale -= stale
    workspace.scratch.clear()
    columns_by_field: dict[str, dict[Derivation, slice]] = {}
    for derivation, columns in derivations.find_derivations(workspace.schema).items():
        if derivation in stale:
            columns_by_field.setdefault(derivation.field, {})[derivation] = columns
    columns_by_group: dict[FieldGroup, tuple[Any, ...]] = {}
    for name, ranges in columns_by_field.items():
        spec, group = workspace.schema[name], GROUP_BY_FIELD.get(name)
        if group not in columns_by_group and not all(
            d.get_sources(workspace.schema) for d in ranges
        ):
            workspace.remove_fields(name)
            continue
        if group:
            if group not in columns_by_group:
                columns_by_group[group] = _GROUP_FUNCTIONS[group](workspace)
            index = group.names.index(name)
            workspace.values[name] = columns_by_group[group][index]
            if spec.dtype != group.specs[index].dtype:
                workspace.values[name] = LazyColumn(
                    _cast_column, workspace.values[name], spec.dtype
                )
            continue
        shape = (int(workspace.sizes[spec.sets[0]].sum()), *spec.item_shape)
        is_partial = sum(columns.stop - columns.start for columns in ranges.values()) < shape[1]
        workspace.values[name] = LazyColumn(
            partial(_fill_columns, shape, get_numpy_dtype(spec.dtype)),
            workspace.get_argument(name) if is_partial else None,
            *[(columns, *_PREPARE_FUNCTIONS[d](workspace)) for d, columns in ranges.items()],
        )


def _cast_column(context: ArrayContext, column: Any, dtype: str) -> Any:
    result = context.allocate(tuple(column.shape), get_numpy_dtype(dtype))
    result[...] = column
    return result


def _fill_columns(
    shape: tuple[int, ...], dtype: Any, context: ArrayContext, old_values: Any, *ranges: Any
) -> Any:
    values = context.allocate(shape, dtype)
    if old_values is not None:
        values[...] = old_values
    for columns, fill, *arguments in ranges:
        fill(context, values[:, columns], *arguments)
    return values


def _prepare_one_hot(workspace: Workspace) -> tuple[Any, ...]:
    types, spec = workspace.get_categories("residue_type"), workspace.schema["residue_type"]
    if spec.sets != ("node",):
        types = types[workspace.get_global_indices("residue")]
    return _fill_one_hot, types, np.eye(len(spec.vocabulary), dtype="f4")


def _fill_one_hot(context: ArrayContext, out: Any, types: Any, identity: Any) -> None:
    out[...] = take_rows(identity, types)


def _prepare_backbone_angles(workspace: Workspace) -> tuple[Any, ...]:
    masks = get_backbone_mask(workspace), _find_fragment_starts(workspace)
    return _fill_backbone_angles, workspace.get_argument("backbone"), *masks


def _fill_backbone_angles(context: ArrayContext, out: Any, *arguments: Any) -> None:
    out[...] = geometry.compute_backbone_angles(*arguments)


def _prepare_edge_geometry(workspace: Workspace) -> tuple[Any, ...]:
    _, is_present = get_node_positions(workspace)
    fill = partial(_fill_edge_geometry, workspace.get_offsets("node")[:-1], workspace.sizes["edge"])
    return (
        fill,
        _defer_positions(workspace, is_present),
        workspace.get_argument("edge_index"),
        is_present,
    )


def _fill_edge_geometry(
    node_starts: Array,
    edge_counts: Array,
    context: ArrayContext,
    out: Any,
    pos: Any,
    edges: Any,
    is_present: Any,
) -> None:
    edges = convert_dtype(edges, get_namespace(edges).int64) + context.repeat(
        node_starts, edge_counts
    )
    if get_dtype_name(out) == "float32":
        geometry.compute_edge_geometry(pos, edges, out, context.thread_count)
    else:
        out[...] = geometry.compute_edge_geometry(pos, edges, None, context.thread_count)
    if is_present is not None:
        is_valid = is_present[edges[0]] & is_present[edges[1]]
        out[...] = get_namespace(out).where(is_valid[:, None], out, 0)


# Each function validates on the host, and returns `fill` and its arguments. Then
# `fill(context, out, *arguments)` writes the derivation's columns, on the host or on a device.
_PREPARE_FUNCTIONS: dict[Derivation, Callable[[Workspace], tuple[Any, ...]]] = {
    derivations.ONE_HOT: _prepare_one_hot,
    derivations.BACKBONE_ANGLES: _prepare_backbone_angles,
    derivations.EDGE_GEOMETRY: _prepare_edge_geometry,
}
# Each function validates on the host, and returns an array or a LazyColumn for each of the fields.
_GROUP_FUNCTIONS: dict[FieldGroup, Callable[[Workspace], tuple[Any, ...]]] = {
    derivations.ATOM37_FIELDS: partial(residue_geometry.prepare_atom_array, atom_layouts.ATOM37),
    derivations.ATOM14_FIELDS: partial(residue_geometry.prepare_atom_array, atom_layouts.ATOM14),
    derivations.FRAME_FIELDS: residue_geometry.prepare_frames,
    derivations.CHI_FIELDS: residue_geometry.prepare_chi_angles,
    derivations.NEIGHBOUR_FIELDS: neighbour_columns.prepare_neighbour_rows,
}


def _defer_positions(workspace: Workspace, is_present: Array | None) -> LazyColumn:
    """Return the positions of `get_node_positions`, as a function of the stored field."""
    name = str(find_position_field(workspace.schema))
    return LazyColumn(_select_positions, workspace.get_argument(name), is_present)


def _select_positions(context: ArrayContext, points: Any, is_present: Any) -> Any:
    xp = get_namespace(points)
    pos = points if points.ndim == 2 else xp.stack([points[:, geometry.CA]])[0]  # A copy.
    return pos if is_present is None else xp.where(is_present[:, None], pos, 0)


def add_pos(workspace: Workspace) -> None:
    """Add the CA coordinates as `pos` to lean graphs, which store only `backbone`."""
    if "pos" not in workspace and find_position_field(workspace.schema) == "backbone":
        spec = workspace.schema["backbone"]
        pos = _defer_positions(workspace, get_node_positions(workspace)[1])
        workspace.set_field(FieldSpec("pos", spec.dtype, ("node", 3), unit=spec.unit), pos)
        if "pos" not in get_fields_with_role(workspace.schema, POINTS):
            workspace.set_metadata(add_role(workspace.schema.metadata, POINTS, ["pos"]))


def _find_fragment_starts(workspace: Workspace) -> Array:
    """Mask the residues that are not bonded to the previous residue."""
    residue_count = len(workspace["backbone"])
    starts = np.zeros(residue_count + 1, bool)
    starts[workspace.get_offsets("node")] = True
    starts = starts[:residue_count]
    if PEPTIDE_POSITION in workspace:
        starts[1:] |= np.diff(workspace[PEPTIDE_POSITION]) != 1
        return starts
    if "chain" in workspace and workspace.schema["chain"].dims == ("node",):
        starts[1:] |= workspace["chain"][1:] != workspace["chain"][:-1]
    mask = get_backbone_mask(workspace)
    return geometry.find_fragment_starts(workspace["backbone"], mask, starts)


def record_chain_breaks(workspace: Workspace) -> None:
    if has_backbone(workspace.schema) and PEPTIDE_POSITION not in workspace:
        position = np.cumsum(_find_fragment_starts(workspace) + 1)
        position -= position[workspace.get_offsets("node")[:-1].repeat(workspace.sizes["node"])]
        workspace.set_field(
            FieldSpec(PEPTIDE_POSITION, "int32", ("node",)), position.astype(np.int32)
        )
