"""Looks up and validates a batch's points and directions, their masks, and the node positions."""

from collections import Counter

import numpy as np

from graphrecord.errors import GraphRecordError
from graphrecord.model.arrays import Array
from graphrecord.model.roles import (
    DERIVED,
    DIRECTIONS,
    GEOMETRIC_ROLES,
    POINTS,
    find_position_field,
    get_fields_with_role,
    has_backbone,
    is_vector_field,
)
from graphrecord.model.schema import FieldSpec, Schema
from graphrecord.transforms.geometry import CA
from graphrecord.transforms.workspace import Workspace


def get_position_sources(schema: Schema) -> list[str]:
    """Return the fields that `get_node_positions` and `get_mask` may read."""
    masks = _get_mask_names(schema).values()
    return [*filter(None, [find_position_field(schema), *masks]), "backbone", "backbone_mask"]


def get_vector_fields(schema: Schema, role: str) -> list[str]:
    """Return the names of the fields with `role` (points or directions), after validating them."""
    names = list(get_fields_with_role(schema, role))
    if role == POINTS and not names:
        raise GraphRecordError(
            f"None of the fields {list(schema)} is declared as points. Declare them first, as in "
            'transform=[T.Declare(points="pos"), ...].'
        )
    for spec in map(schema.__getitem__, names):
        if not is_vector_field(spec) or spec.dtype not in ("float16", "float32", "float64"):
            raise GraphRecordError(
                f"Field {spec.name!r} is {spec}, but {role} are floats with a last axis of 3."
            )
    return names


def require_geometric_roles(schema: Schema, transform: object) -> None:
    """Raise unless each float field with a last axis of 3 has exactly one geometric role."""
    role_counts = Counter(
        name for role in GEOMETRIC_ROLES for name in get_fields_with_role(schema, role)
    )
    for spec in schema.fields:
        name, role_count = spec.name, role_counts.get(spec.name, 0)
        if role_count == 1 or not is_vector_field(spec):
            continue
        if role_count or name not in get_fields_with_role(schema, DERIVED):
            raise GraphRecordError(
                f"{transform!r} cannot tell how to transform field {name!r} ({spec}), which has "
                f"{'conflicting roles' if role_count else 'no declared role'}. Before it, add "
                f'T.Declare(points="{name}") for coordinates, T.Declare(directions="{name}") for '
                f'vectors that only rotate, such as forces, or T.Declare(invariant="{name}") for '
                "values that must not change."
            )


def _get_mask_names(schema: Schema) -> dict[str, str]:
    return get_fields_with_role(schema, DIRECTIONS) | get_fields_with_role(schema, POINTS)


def get_mask(workspace: Workspace, name: str) -> Array | None:
    """Return one flag per vector of field `name`, false where it is missing; None if none is."""
    schema = workspace.schema
    if not (mask_name := _get_mask_names(schema).get(name)):
        return None
    # A mask may omit trailing axes: one flag for a residue covers all of its atoms.
    dims, set_count = schema[name].dims[:-1], len(schema[name].sets)
    allowed = [("bool", dims[:count]) for count in range(set_count, len(dims) + 1)]
    if mask_name not in schema or schema[mask_name][1:3] not in allowed:
        expected = FieldSpec(mask_name, "bool", dims)
        raise GraphRecordError(f"Field {name!r} needs its mask, {mask_name!r}: {expected}.")
    mask: Array = workspace[mask_name]
    shape = workspace[name].shape[:-1]
    if mask.all():
        return None
    return mask if mask.shape == shape else np.broadcast_to(mask.T, shape[::-1]).T


def get_backbone_mask(workspace: Workspace) -> Array:
    mask: Array = workspace["backbone_mask"]
    declared_mask = get_mask(workspace, "backbone")
    return mask if declared_mask is None else mask & declared_mask


def get_node_positions(workspace: Workspace, limit: float = np.inf) -> tuple[Array, Array | None]:
    """Return the node positions as [nodes, 3], and their mask, or None if no node is masked.

    Masked nodes are at 0. Raises unless all other coordinates are below `limit` in magnitude.
    """
    name = find_position_field(workspace.schema)
    if name is None:
        get_vector_fields(workspace.schema, POINTS)
        raise GraphRecordError(
            "Cannot determine which field has the node positions. Add a points field named 'pos', "
            "with shape [node, 3]."
        )
    pos, is_present = workspace[name], None if name == "backbone" else get_mask(workspace, name)
    if name == "backbone":
        pos = pos[:, CA].copy()
    if (
        has_backbone(workspace.schema)
        and (atom_mask := get_mask(workspace, "backbone")) is not None
    ):
        is_present = atom_mask[:, CA] if is_present is None else is_present & atom_mask[:, CA]
    if is_present is not None and is_present.all():
        is_present = None
    if is_present is not None:
        pos = np.where(is_present[:, None], pos, 0)
    if not float(np.abs(pos).max(initial=0)) < limit:
        node = int((np.abs(pos, dtype=np.float64) < limit).all(axis=1).argmin())
        offsets = workspace.get_offsets("node")
        graph = int(offsets.searchsorted(node, "right")) - 1
        raise workspace.make_error(
            graph,
            f"{name!r} of node {node - offsets[graph]:,} is {pos[node].tolist()}. Declare a mask "
            f'for such nodes, as in T.Declare(points="{name}:mask"), or drop them with '
            "Graph.subgraph.",
        )
    return pos, is_present


def find_present_nodes(workspace: Workspace, is_present: Array) -> tuple[Array, Array]:
    """Return the batch-global indices of the unmasked nodes, and each graph's number of them."""
    indices = np.flatnonzero(is_present)
    return indices, np.diff(indices.searchsorted(workspace.get_offsets("node")))
