"""The registry of derived fields that graphrecord computes: their sources, and what outdates them.

Whoever computes such a field labels its columns with the derivation's vocabulary, and
`Graph.replace` removes those labels along with the values. So a field is recomputed only if it has
both the derivation's name and its labels. `transforms.derived` has the function for each entry.
"""

from collections.abc import Callable, Collection, Container, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Flag, auto
from functools import partial

from graphrecord.model import roles
from graphrecord.model.atom_layouts import ATOM14, ATOM37, AtomLayout
from graphrecord.model.schema import FieldSpec, Schema

EDGE_FEATURES = ("distance", "direction_x", "direction_y", "direction_z")
ANGLE_FEATURES = tuple(f"{f}_{angle}" for angle in ("phi", "psi", "omega") for f in ("sin", "cos"))
# A counter along the backbone that skips a value at each chain break. It is added before noise,
# which makes breaks undetectable by distance. Unlike a break flag, it stays valid in any subgraph.
PEPTIDE_POSITION = "peptide_position"
ANGLE_SOURCES = ("backbone", "backbone_mask", "chain", PEPTIDE_POSITION)
LENGTH_UNIT = "length"  # In a FieldGroup, it stands for the unit of the coordinates.


class Change(Flag):
    """What a transform does to a graph."""

    TRANSLATION = auto()
    ROTATION = auto()
    NOISE = auto()
    CROP = auto()
    ATOM_CROP = auto()  # A crop that may keep only part of a residue.
    MUTATION = auto()
    NEW_EDGES = auto()


@dataclass(frozen=True, eq=False)
class Derivation:
    """A range of columns of the field `field`, or all of it, that is a function of other fields.

    Args:
        field: The name of the field.
        stale_after: The changes that outdate the columns.
        find_columns: Returns the columns in a schema that has `field`, or None if the field is
            the user's.
        get_sources: Returns the names of the fields that the columns are computed from, optional
            ones included, or nothing if the schema lacks a required one.
    """

    field: str
    stale_after: Change
    find_columns: Callable[[Schema], slice | None]
    get_sources: Callable[[Schema], Collection[str]]


@dataclass(frozen=True, eq=False)
class FieldGroup:
    """Whole fields that one function computes together.

    Args:
        transform: The transform that adds them, for error messages.
        stale_after: Maps each field, without its set axis, to the changes that outdate it. A move
            need not be listed for a field that has the role of points.
        get_sources: As in Derivation. The first name is that of the coordinates.
        roles: The entry that the fields add to each role's metadata.
    """

    transform: str
    stale_after: Mapping[FieldSpec, Change]
    get_sources: Callable[[Schema], Sequence[str]]
    roles: Mapping[str, str]

    @property
    def specs(self) -> tuple[FieldSpec, ...]:
        return tuple(self.stale_after)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple([spec.name for spec in self.stale_after])


def _find_whole_field(expected: FieldSpec, schema: Schema) -> slice | None:
    spec = schema[expected.name]
    has_shape = len(spec.sets) == 1 and expected.dims in ((), spec.item_shape)
    has_labels = spec.vocabulary[: len(expected.vocabulary)] == expected.vocabulary
    return slice(None) if has_shape and has_labels else None


def _find_labels(schema: Schema, name: str, set_name: str, labels: tuple[str, ...]) -> slice | None:
    spec = schema[name]
    if spec.dims != (set_name, len(spec.vocabulary)) or labels[0] not in spec.vocabulary:
        return None
    start = spec.vocabulary.index(labels[0])
    columns = slice(start, start + len(labels))
    return columns if spec.vocabulary[columns] == labels else None


def _find_one_hot_columns(schema: Schema) -> slice | None:
    """The one-hot columns precede the angles or follow the elements, unlike a user's profile."""
    types = schema["residue_type"].vocabulary if "residue_type" in schema else ()
    if not types or not (columns := _find_labels(schema, "x", "node", types)):
        return None
    labels = schema["x"].vocabulary
    has_angles = labels[columns.stop :][:1] == ANGLE_FEATURES[:1]
    return columns if has_angles or labels[: columns.start][-1:] == ("other",) else None


def _get_one_hot_sources(schema: Schema) -> list[str]:
    sets = schema["residue_type"].sets
    if sets == ("node",):
        return ["residue_type"]
    has_index = "residue" in schema and schema["residue"][2:4] == (("node",), sets)
    return ["residue_type", "residue"] if has_index else []


def _get_position_sources(schema: Schema) -> list[str]:
    name = roles.find_position_field(schema)
    return _get_point_sources(schema, name) if name else []


def _get_edge_geometry_sources(schema: Schema) -> list[str]:
    sources = _get_position_sources(schema)
    return ["edge_index", *sources] if sources and "edge_index" in schema else []


def _get_point_sources(schema: Schema, name: str) -> list[str]:
    return [name, roles.get_fields_with_role(schema, roles.POINTS).get(name, "")]


def _get_backbone_sources(schema: Schema) -> list[str]:
    if not roles.has_backbone(schema):
        return []
    return [*_get_point_sources(schema, "backbone"), "backbone_mask"]


def _get_atom_sources(schema: Schema) -> list[str]:
    if atoms := roles.find_atom_fields(schema):
        return [*_get_point_sources(schema, atoms.pos), *atoms[1:], "atom_type", "residue_type"]
    # If the atoms' fields were dropped, recomputing from the backbone would lose the side chains.
    return [] if "atom" in schema.sets else _get_backbone_sources(schema)


def _create_atom_group(prefix: str, layout: AtomLayout) -> FieldGroup:
    width, changes = len(layout.labels), Change.ATOM_CROP | Change.MUTATION
    pos = FieldSpec(f"{prefix}_pos", "float32", (width, 3), (), LENGTH_UNIT, layout.labels)
    mask = FieldSpec(f"{prefix}_mask", "bool", (width,), vocabulary=layout.labels)
    return FieldGroup(
        f"T.{prefix.title()}",
        {pos: changes | Change.NOISE, mask: changes},
        _get_atom_sources,
        {roles.POINTS: f"{pos.name}:{mask.name}"},
    )


_AXES, _CHI_NAMES = ("x", "y", "z"), ("chi1", "chi2", "chi3", "chi4")
_FLAG_LABELS = ("missing", "present")
ATOM37_FIELDS = _create_atom_group("atom37", ATOM37)
ATOM14_FIELDS = _create_atom_group("atom14", ATOM14)
FRAME_FIELDS = FieldGroup(
    "T.BackboneFrames",
    {
        FieldSpec("frame_rotation", "float32", (3, 3), vocabulary=_AXES): (
            Change.ATOM_CROP | Change.NOISE | Change.ROTATION
        ),
        FieldSpec("frame_translation", "float32", (3,), (), LENGTH_UNIT, _AXES): (
            Change.ATOM_CROP | Change.NOISE
        ),
        FieldSpec("frame_mask", "bool", vocabulary=_FLAG_LABELS): Change.ATOM_CROP,
    },
    lambda schema: _get_backbone_sources(schema) or _get_atom_sources(schema),
    # The basis vectors are columns, so `frame_rotation` does not rotate as directions do.
    {roles.POINTS: "frame_translation:frame_mask", roles.DERIVED: "frame_rotation"},
)
CHI_FIELDS = FieldGroup(
    "T.ChiAngles",
    {
        FieldSpec("chi", "float32", (4,), (), "radian", _CHI_NAMES): (
            Change.ATOM_CROP | Change.MUTATION | Change.NOISE
        ),
        FieldSpec("chi_mask", "bool", (4,), vocabulary=_CHI_NAMES): (
            Change.ATOM_CROP | Change.MUTATION
        ),
    },
    _get_atom_sources,
    {},
)
NEIGHBOUR_FIELDS = FieldGroup(  # The transform gives these their width, and a label per column.
    "T.KNNGraph(k, dense=True)",
    dict.fromkeys(
        [
            FieldSpec("neighbour_index", "int32", into=("node",), vocabulary=("neighbour_0",)),
            FieldSpec("neighbour_mask", "bool", vocabulary=("neighbour_0",)),
        ],
        Change.CROP | Change.MUTATION | Change.NOISE,  # A mutation removes nodes of an atom graph.
    ),
    _get_position_sources,
    {},
)
_GROUPS = (ATOM37_FIELDS, ATOM14_FIELDS, FRAME_FIELDS, CHI_FIELDS, NEIGHBOUR_FIELDS)
GROUP_BY_FIELD = {name: group for group in _GROUPS for name in group.names}

ONE_HOT = Derivation("x", Change.MUTATION, _find_one_hot_columns, _get_one_hot_sources)
BACKBONE_ANGLES = Derivation(
    "x",
    Change.NOISE | Change.CROP,
    lambda schema: _find_labels(schema, "x", "node", ANGLE_FEATURES),
    lambda schema: ANGLE_SOURCES if roles.has_backbone(schema) else (),
)
EDGE_GEOMETRY = Derivation(
    "edge_attr",
    Change.ROTATION | Change.NOISE | Change.NEW_EDGES,
    lambda schema: _find_labels(schema, "edge_attr", "edge", EDGE_FEATURES),
    _get_edge_geometry_sources,
)
DERIVATIONS = (  # In the order of computation.
    ONE_HOT,
    BACKBONE_ANGLES,
    EDGE_GEOMETRY,
    *(
        Derivation(spec.name, changes, partial(_find_whole_field, spec), group.get_sources)
        for group in _GROUPS
        for spec, changes in group.stale_after.items()
    ),
)
DERIVATION_FIELDS = frozenset(derivation.field for derivation in DERIVATIONS)

_TRANSFORM_BY_FIELD = {
    "pos": "T.KNNGraph, T.RadiusGraph or T.ResidueFeatures",
    "x": "T.ResidueFeatures",
    **dict.fromkeys(("edge_index", "edge_attr"), "T.KNNGraph or T.RadiusGraph"),
    **{name: group.transform for name, group in GROUP_BY_FIELD.items()},
}


def find_derivations(schema: Schema) -> dict[Derivation, slice]:
    """Map each derivation that `schema` holds to its columns. Invariant fields hold none."""
    names = set(schema).difference(roles.get_entries(schema.metadata, roles.INVARIANT))
    return {
        derivation: columns
        for derivation in DERIVATIONS
        if derivation.field in names and (columns := derivation.find_columns(schema))
    }


def find_computed_fields(schema: Schema) -> set[str]:
    """Return the names of the fields that the built-in transforms recompute."""
    return {derivation.field for derivation in find_derivations(schema)}


def remove_labels(schema: Schema, names: Container[str]) -> Schema:
    """Return `schema` without the unit and vocabulary of the fields `names`."""
    fields = [s._replace(unit="", vocabulary=()) if s.name in names else s for s in schema.fields]
    return replace(schema, fields=tuple(fields))


def unify_labels(schemas: Sequence[Schema]) -> list[Schema]:
    """Return `schemas`, with each field that is the user's in one of them the user's in all."""
    computed = [find_computed_fields(schema) for schema in schemas]
    shared = set.intersection(*computed)
    specs = {s[name] for s, names in zip(schemas, computed, strict=True) for name in names - shared}
    if not specs:
        return list(schemas)
    return [remove_labels(s, {spec.name for spec in specs & {*s.fields}}) for s in schemas]


def find_outdated_fields(schema: Schema, replaced: Collection[str]) -> dict[str, str]:
    """Map each derived field that replacing the fields `replaced` outdates to one such source."""
    sources: list[tuple[str, Collection[str]]] = []  # Each field follows its own sources.
    if roles.is_protein(schema) and roles.has_backbone(schema):
        sources.append(("pos", ["backbone"]))
    sources += [(d.field, d.get_sources(schema)) for d in find_derivations(schema)]
    declared = roles.get_fields_with_role(schema, roles.DERIVED).keys() - dict(sources)
    if roles.get_sequence_set(schema):
        declared.discard("sequence")
        sources.append(("sequence", ["residue_type"]))
    points = roles.get_fields_with_role(schema, roles.POINTS)
    sources += [(name, [*points, "edge_index", "residue_type"]) for name in sorted(declared)]
    outdated: dict[str, str] = {}
    for name, source_names in sources:
        causes = [s for s in source_names if s in outdated or (s in replaced and s in schema)]
        if causes and name in schema and name not in replaced:
            outdated[name] = outdated.get(causes[0], causes[0])
    return outdated


def describe_missing_field(schema: Schema, name: str) -> str:
    """Return a message that names the transform which adds the field `name`, or "" if none does."""
    if name in schema or name not in _TRANSFORM_BY_FIELD or not roles.has_backbone(schema):
        return ""
    return (
        f"There is no field {name!r}. To compute it from 'backbone', apply "
        f"{_TRANSFORM_BY_FIELD[name]} (from graphrecord import transforms as T)."
    )
