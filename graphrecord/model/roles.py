"""Field roles declared in a schema's metadata: points, directions, invariant and derived.

Each role's metadata key holds comma-separated entries of the form `name` or `name:mask`. Names
that a graph lacks are ignored.
"""

import functools
from collections.abc import Container, Iterable, Mapping
from typing import NamedTuple

from graphrecord.model.schema import FieldSpec, Schema

POINTS, DIRECTIONS, INVARIANT, DERIVED = ROLES = "points", "directions", "invariant", "derived"
GEOMETRIC_ROLES = POINTS, DIRECTIONS, INVARIANT  # A field has at most one of these.
EDGE_SETTINGS = ("neighbours", "radius", "sequence_neighbours")  # How a protein's edges were made.

# Version 0.1 of the protein converter wrote no `points`.
_PROTEIN_POINTS = {"pos": "", "backbone": "backbone_mask", "atom_pos": "", "partner_pos": ""}


def is_protein(schema: Schema) -> bool:
    return schema.metadata.get("source") == "protein"


def is_vector_field(spec: FieldSpec) -> bool:
    """Whether `spec` holds floats with a last axis of 3, and so needs a geometric role."""
    return spec.dims[-1:] == (3,) and "float" in spec.dtype


def parse_entries(entries: Iterable[str]) -> dict[str, str]:
    """Map the field name of each entry to its mask's name, or to ""."""
    masks: dict[str, str] = {}
    for entry in filter(None, entries):
        name, _, mask = entry.partition(":")
        masks[name] = mask or masks.get(name, "")
    return masks


def get_entries(metadata: Mapping[str, str], role: str) -> list[str]:
    return [entry for entry in metadata.get(role, "").split(",") if entry]


def get_fields_with_role(schema: Schema, role: str) -> dict[str, str]:
    """Map each field with `role` to its mask field, or to ""."""
    metadata = schema.metadata
    if role == POINTS and is_protein(schema):
        masks = _parse_protein_points(*[metadata.get(key, "") for key in GEOMETRIC_ROLES])
    elif not (masks := _parse_role(metadata.get(role, ""))):
        return {}
    return {spec.name: masks[spec.name] for spec in schema.fields if spec.name in masks}


@functools.lru_cache(maxsize=256)  # Transforms look roles up dozens of times for each batch.
def _parse_role(entries: str) -> Mapping[str, str]:
    return parse_entries(entries.split(","))


@functools.lru_cache(maxsize=256)
def _parse_protein_points(points: str, directions: str, invariant: str) -> Mapping[str, str]:
    masks, others = dict(_parse_role(points)), _parse_role(f"{directions},{invariant}")
    for name, mask in _PROTEIN_POINTS.items():
        if name not in others:
            masks[name] = masks.get(name) or mask
    return masks


def add_role(metadata: Mapping[str, str], role: str, entries: Iterable[str]) -> dict[str, str]:
    """Return `metadata` with `entries` declared as `role`, instead of any other geometric role."""
    if not (entries := list(entries)):
        return dict(metadata)
    other_roles = [other for other in GEOMETRIC_ROLES if other != role] if role != DERIVED else []
    joined = ",".join(dict.fromkeys([*get_entries(metadata, role), *entries]))
    return remove_roles(metadata, parse_entries(entries), other_roles) | {role: joined}


def remove_roles(
    metadata: Mapping[str, str], names: Container[str], roles: Iterable[str] = ROLES
) -> dict[str, str]:
    """Return `metadata` without any of `roles` for the fields `names`."""
    result = dict(metadata)
    for role in metadata.keys() & roles:
        entries = get_entries(metadata, role)
        if kept := [entry for entry in entries if entry.partition(":")[0] not in names]:
            result[role] = ",".join(kept)
        elif entries:
            del result[role]
    return result


def forget_fields(schema: Schema, names: Iterable[str]) -> dict[str, str]:
    """Return the metadata without the roles of the fields `names`, which are removed or redefined.

    The converter's coordinates keep their role: a lean graph declares `pos` before it has one.
    """
    names = set(names)
    vectors = names.difference(_PROTEIN_POINTS) if is_protein(schema) else names
    return remove_roles(remove_roles(schema.metadata, vectors, [POINTS]), names, ROLES[1:])


def has_backbone(schema: Schema) -> bool:
    if "backbone" not in schema or "backbone_mask" not in schema:
        return False
    spec = schema["backbone"]
    return spec.vocabulary[:3] == ("N", "CA", "C") and spec.dims[::2] == ("node", 3)


class AtomFields(NamedTuple):
    """The names of the fields over a protein's atoms, beside `atom_type`."""

    pos: str
    residue: str
    element: str  # The graphs may lack this one.


def find_atom_fields(schema: Schema) -> AtomFields | None:
    """Return the fields of `--all-atoms` or `--nodes atoms`, if all required ones are there."""
    specs = {spec.name: spec for spec in schema.fields}
    if not all(name in specs and specs[name].vocabulary for name in ("atom_type", "residue_type")):
        return None
    atom_dims, residue_dims = specs["atom_type"].dims, specs["residue_type"].dims
    prefix = "" if atom_dims == ("node",) else "atom_"
    fields = AtomFields(*(prefix + name for name in AtomFields._fields))
    has_pos = fields.pos in specs and specs[fields.pos].dims == (*atom_dims, 3)
    has_index = fields.residue in specs and specs[fields.residue][2:4] == (atom_dims, residue_dims)
    return fields if has_pos and has_index else None


def find_position_field(schema: Schema) -> str | None:
    """Return the field with the node positions: `pos`, `backbone`, or the only per-node points."""
    points = get_fields_with_role(schema, POINTS).keys() - {"frame_translation"}
    names = [name for name in points if schema[name].dims == ("node", 3)]
    if "pos" in names:
        return "pos"
    if has_backbone(schema):
        return "backbone"
    return names[0] if len(names) == 1 else None


def get_sequence_set(schema: Schema) -> str | None:
    """Return the set that has one member per character of the field `sequence`, or None."""
    if "sequence" not in schema or schema["sequence"][1:3] != ("str", ()):
        return None
    if not is_protein(schema) and "sequence" not in get_fields_with_role(schema, DERIVED):
        return None
    if "residue_type" in schema and schema["residue_type"].sets:
        return schema["residue_type"].sets[0]
    return "residue" if "residue" in schema.sets else "node"
