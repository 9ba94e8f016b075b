"""Compatibility rules for reading files with different schemas together."""

import json
from collections.abc import Callable, Iterable

from graphrecord.dataset_io.read.catalog import log
from graphrecord.errors import GraphRecordError
from graphrecord.model.derivations import unify_labels
from graphrecord.model.roles import (
    DERIVED,
    EDGE_SETTINGS,
    INVARIANT,
    ROLES,
    add_role,
    get_entries,
    is_vector_field,
    remove_roles,
)
from graphrecord.model.schema import FieldSpec, Schema

# A JSON list of the context fields that PyG does not stack.
PYG_CONCATENATED_KEY = "pyg.concatenated"
# Metadata keys that define the elements of these sets. Other metadata is only descriptive.
_SET_DEFINING_METADATA = {
    "nodes": ("node", "edge"),
    "hydrogens": ("atom",),
    **dict.fromkeys(EDGE_SETTINGS, ("edge",)),
}


def merge_schemas(schemas: dict[str, Schema], is_required: Callable[[str], bool]) -> Schema:
    """Return the schema of the fields that are compatible across `schemas` (keyed by path).

    Raises GraphRecordError if `is_required` is true for an incompatible field.
    """
    schemas = _unify_labels(schemas)
    fields, problems = [], []
    for name in dict.fromkeys(name for schema in schemas.values() for name in schema):
        common = _merge_field(name, schemas)
        if isinstance(common, FieldSpec):
            fields.append(common)
        elif is_required(name):
            problems.append(common)
    if problems:
        compatible_names = [spec.name for spec in fields]
        advice = f", or ask only for fields that they agree on: fields={compatible_names}" * bool(
            compatible_names
        )
        if compatible_names == ["id"]:
            advice = " or, if one has more fields for the graphs of the other, pass it as join="
        raise GraphRecordError(f"{problems[0]}. Read the files separately{advice}.")
    first, *others = schemas.values()
    sets = tuple(name for name in first.sets if all(name in other.sets for other in others))
    return Schema(sets, tuple(fields), _merge_metadata(list(schemas.values())))


def find_incompatibilities(schemas: dict[str, Schema]) -> list[str]:
    """Return a message for each field that all `schemas` have but define differently."""
    schemas = _unify_labels(schemas)
    names = [n for n in next(iter(schemas.values())) if all(n in s for s in schemas.values())]
    return [result for name in names if isinstance(result := _merge_field(name, schemas), str)]


def _unify_labels(schemas: dict[str, Schema]) -> dict[str, Schema]:
    """Older releases kept the labels of `x` and `edge_attr` on values that replaced them."""
    return dict(zip(schemas, unify_labels(list(schemas.values())), strict=True))


def _merge_field(name: str, schemas: dict[str, Schema]) -> FieldSpec | str:
    """Return the spec of field `name` that fits all `schemas`, or a message if there is none."""
    paths_with_field = [path for path, schema in schemas.items() if name in schema]
    reference_path = max(paths_with_field, key=lambda path: len(schemas[path][name].vocabulary))
    for path, schema in schemas.items():
        if difference := _describe_difference(name, schema, schemas[reference_path]):
            return f"{path}: its schema differs from that of {reference_path}: {difference}"
    return schemas[reference_path][name]


def _describe_difference(name: str, schema: Schema, reference: Schema) -> str:
    if name not in schema:
        return f"field {name!r} is missing"
    spec, expected = schema[name], reference[name]
    if spec[:-1] != expected[:-1] or bool(spec.vocabulary) != bool(expected.vocabulary):
        return f"field {name!r} is {spec}, not {expected}"
    # Classes appended to a vocabulary do not change the codes of the existing classes.
    for code, (class_name, expected_name) in enumerate(
        zip(spec.vocabulary, expected.vocabulary, strict=False)
    ):
        if class_name != expected_name:
            return (
                f"in the vocabulary of field {name!r}, {code} is {class_name!r}, not "
                f"{expected_name!r} (graphrecord-convert --like reuses the codes of existing data)"
            )
    # Older releases also kept the edge settings when the edges were replaced.
    ignored_keys = EDGE_SETTINGS if _has_user_edges(schema) or _has_user_edges(reference) else ()
    for key in [key for key in _get_defining_keys(spec, reference) if key not in ignored_keys]:
        if (value := schema.metadata.get(key)) != reference.metadata.get(key):
            return f"field {name!r} was made with {key}={value}, not {reference.metadata.get(key)}"
    if (name in _get_concatenated_fields(schema)) != (name in _get_concatenated_fields(reference)):
        return f"PyG concatenates field {name!r} in one and stacks it in the other"
    return ""


def _has_user_edges(schema: Schema) -> bool:
    metadata = schema.metadata
    return metadata.get("nodes") == "residues" and metadata.keys().isdisjoint(EDGE_SETTINGS)


def _get_defining_keys(spec: FieldSpec, schema: Schema) -> list[str]:
    sets = {*spec.sets, *spec.into}
    if schema.metadata.get("nodes") == "atoms" and "node" in sets:
        sets.add("atom")
    return [key for key, defined in _SET_DEFINING_METADATA.items() if sets.intersection(defined)]


def _get_concatenated_fields(schema: Schema) -> list[str]:
    return json.loads(schema.metadata.get(PYG_CONCATENATED_KEY, "[]"))  # type: ignore[no-any-return]


def _merge_metadata(schemas: list[Schema]) -> dict[str, str]:
    field_lists = _merge_field_lists(schemas)
    keys = dict.fromkeys(
        key for schema in schemas for key in schema.metadata if key not in field_lists
    )
    values = {key: {schema.metadata.get(key) for schema in schemas} for key in keys}
    if differing := [key for key in keys if len(values[key]) > 1]:
        log.warning("The files differ in the metadata %s, which the schema leaves out.", differing)
    return {key: schemas[0].metadata[key] for key in keys if key not in differing} | field_lists


def _merge_field_lists(schemas: Iterable[Schema]) -> dict[str, str]:
    """Return the metadata entries that list field names, as the union over `schemas`."""
    names: dict[str, dict[str, None]] = {key: {} for key in (*ROLES, PYG_CONCATENATED_KEY)}
    for schema in schemas:
        names[PYG_CONCATENATED_KEY] |= dict.fromkeys(_get_concatenated_fields(schema))
        for role in ROLES:
            names[role] |= dict.fromkeys(get_entries(schema.metadata, role))
    return {
        key: json.dumps(sorted(field_names))
        if key == PYG_CONCATENATED_KEY
        else ",".join(field_names)
        for key, field_names in names.items()
        if field_names
    }


def build_joined_metadata(
    main: Schema, other: Schema, joined_specs: list[FieldSpec]
) -> dict[str, str]:
    """Return the metadata of `main`, updated for the `joined_specs` that come from `other`."""
    names = [spec.name for spec in joined_specs]
    # New coordinates are still coordinates. Any other role describes the values that are replaced.
    metadata = remove_roles(main.metadata, names, [DERIVED, INVARIANT])
    metadata = remove_roles(metadata, [s.name for s in joined_specs if not is_vector_field(s)])
    for role in ROLES:
        entries = [e for e in get_entries(other.metadata, role) if e.partition(":")[0] in names]
        metadata = add_role(metadata, role, entries)
    if "edge_index" in names:
        metadata = {key: value for key, value in metadata.items() if key not in EDGE_SETTINGS}
        metadata |= {key: other.metadata[key] for key in EDGE_SETTINGS if key in other.metadata}
    other_metadata = {key: value for key, value in other.metadata.items() if key not in ROLES}
    return metadata | _merge_field_lists([Schema((), (), m) for m in (metadata, other_metadata)])
