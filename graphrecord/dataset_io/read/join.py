"""Joins the graphs of a dataset to the rows of another source, by a key."""

import os
import re
import reprlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphrecord.dataset_io.read.catalog import Catalog, log
from graphrecord.dataset_io.read.in_memory import KEY_ADVICE
from graphrecord.dataset_io.read.joined import JoinedCatalog, JoinSide
from graphrecord.dataset_io.read.keys import KeyIndex, Keys, format_keys, has_key, read_keys
from graphrecord.dataset_io.read.schema_compatibility import build_joined_metadata
from graphrecord.errors import GraphRecordError, validate_choice
from graphrecord.format.index import narrow_dtype
from graphrecord.format.index_columns import TextColumn
from graphrecord.model.arrays import Array
from graphrecord.model.derivations import find_outdated_fields
from graphrecord.model.schema import INTEGER_TYPES, STRING_TYPES, FieldSpec, Schema
from graphrecord.storage.locations import redact_secrets

_PDB_ID = re.compile(rb"[0-9][0-9A-Za-z]{3}(_[0-9A-Za-z]{1,4})?")  # With an optional chain name.
_MAX_CHAIN_NAME_LENGTH = 4


@dataclass(frozen=True, eq=False, repr=False)
class Join:
    """Fields to add to each graph as it is read, from the row of `source` that has its key.

    Args:
        source: A graphrecord dataset, a table file, or a mapping of columns such as a DataFrame.
        on: The key's name, or its names in the graphs and in `source`: `("id", "PDB code")`.
        missing: "drop" excludes graphs with no matching row; "error" raises.
        replace: Let a joined field replace a stored field of the same name.
        repeat: Yield one item for each matching row.
        columns: The names of all columns of a table file that has no header.
    """

    source: Any
    on: str | tuple[str, str] = "id"
    missing: str = "error"
    replace: bool = False
    repeat: bool = False
    columns: Sequence[str] | None = None

    def __post_init__(self) -> None:
        is_pair = isinstance(self.on, tuple) and list(map(type, self.on)) == [str, str]
        if not (is_pair or isinstance(self.on, str)):
            raise GraphRecordError(
                f"on= takes one key: its name, or a tuple of its names in the graphs and in the "
                f"source. It is {self.on!r}."
            )
        validate_choice("missing", self.missing, ("error", "drop"))
        validate_choice("replace", self.replace, (False, True))
        validate_choice("repeat", self.repeat, (False, True))
        if self.columns is not None:
            self._validate_columns(self.columns)

    def _validate_columns(self, columns: Sequence[str]) -> None:
        if hasattr(self.source, "keys"):
            raise self.make_error("a mapping names its own columns. Omit columns=.")
        if not (
            isinstance(columns, list | tuple)
            and all(isinstance(name, str) and name.strip() for name in columns)
            and len(set(columns)) == len(columns)
        ):
            raise GraphRecordError(f"columns= takes a list of distinct names, not {columns!r}.")
        if self.source_key not in columns:
            raise GraphRecordError(
                f"columns={columns!r} does not include the key {self.source_key!r}. {KEY_ADVICE}"
            )

    @property
    def key(self) -> str:
        return self.on if isinstance(self.on, str) else self.on[0]

    @property
    def source_key(self) -> str:
        return self.on if isinstance(self.on, str) else self.on[1]

    @property
    def name(self) -> str:
        """A description of `source`, for messages."""
        if hasattr(self.source, "keys"):
            return f"the columns {reprlib.repr(list(self.source.keys()))}"
        paths = self.source if isinstance(self.source, list | tuple) else [self.source]
        path_strings = [os.fspath(p) if isinstance(p, os.PathLike) else str(p) for p in paths[:2]]
        return ", ".join(map(redact_secrets, path_strings)) + ", ..." * (len(paths) > 2)

    def __repr__(self) -> str:
        options = ", ".join(f"{name}={value!r}" for name, value in list(vars(self).items())[1:])
        return f"Join(<{self.name}>, {options})"

    def make_error(self, cause: str) -> GraphRecordError:
        return GraphRecordError(f"Cannot join {self.name}: {cause}")


def join_catalogs(
    main: Catalog,
    other: Catalog,
    join: Join,
    fields: Collection[str] | None,
    skip_corrupt: bool,
    has_lost_rows: bool,
) -> Catalog:
    """Return the catalog of `main` joined to `other`.

    A name conflict or size mismatch is an error for the requested `fields`. Other such fields are
    omitted. If `has_lost_rows` (corrupt rows of `other` were skipped), graphs with no matching row
    are skipped too.
    """
    if not len(main):
        return main
    _check_key(main, other, join)
    left_keys = read_keys(main, join.key, skip_corrupt)
    right_keys = read_keys(other, join.source_key, skip_corrupt)
    left, right = _match_rows(main, other, join, left_keys, right_keys, has_lost_rows)
    replaces_edges = join.replace and "edge_index" in other.schema and "edge_index" in main.schema
    conflicts = _find_field_conflicts(left, right, join, left_keys.strings, replaces_edges, fields)
    specs = [spec for spec in other.schema.fields if spec.name not in (join.source_key, *conflicts)]
    joined_names = [spec.name for spec in specs]
    outdated = find_outdated_fields(main.schema, joined_names) if join.replace else {}
    for name, source in outdated.items():
        conflicts.setdefault(
            name,
            f"it replaces {source}, and the stored field {name!r} was computed from the old "
            "values. Replace that too, or leave it out of fields=.",
        )
    for name, conflict in conflicts.items():
        if fields is None or name in fields:
            raise join.make_error(conflict)
    dropped_names = conflicts if replaces_edges else outdated
    kept_specs = [spec for spec in main.schema.fields if spec.name not in dropped_names]
    schema = _build_joined_schema(main.schema, other.schema, kept_specs, specs)
    # Saved loader states hold the fingerprint, so its format must never change.
    options = f"on {join.on!r}" + ", replacing" * join.replace + ", repeated" * join.repeat
    return JoinedCatalog(
        left._replace(
            catalog=main.select([s.name for s in kept_specs if s.name not in joined_names])
        ),
        right._replace(catalog=other.select(joined_names)),
        schema,
        {*schema.sets} - {*main.schema.sets} | ({"edge"} if replaces_edges else set()),
        f"{main.fingerprint()} with {other.fingerprint()} {options}",
    )


def _check_key(main: Catalog, other: Catalog, join: Join) -> None:
    if other.files and not other.schema.fields:
        raise join.make_error("it has no valid graph.")
    advice = KEY_ADVICE
    if hasattr(join.source, "reset_index"):
        advice += " If it is the DataFrame's index, call reset_index()."
    for catalog, key, subject in (
        (main, join.key, "the graphs have"),
        (other, join.source_key, "it has"),
    ):
        if not has_key(catalog, key):
            names = list(catalog.schema)
            raise join.make_error(
                f"{subject} no field {key!r} with one value each, only {names}. {advice}"
            )
    if (dtype := main.schema[join.key].dtype) not in (*STRING_TYPES, *INTEGER_TYPES):
        raise join.make_error(f"a key must be text or an integer, and {join.key!r} is {dtype}.")


def _match_rows(
    main: Catalog,
    other: Catalog,
    join: Join,
    left_keys: Keys,
    right_keys: Keys,
    has_lost_rows: bool,
) -> tuple[JoinSide, JoinSide]:
    lookup = _index_source_keys(right_keys.strings, join)
    if left_keys.strings == right_keys.strings and not (
        len(left_keys.corrupt_positions) or len(lookup.find_duplicates()[1])
    ):
        return JoinSide(main, None, False), JoinSide(other, None, False)
    positions, rows = lookup.find_matches(left_keys.strings)
    del lookup
    if len(left_keys.corrupt_positions):
        is_valid = ~np.isin(positions, left_keys.corrupt_positions)
        positions, rows = positions[is_valid], rows[is_valid]
    if not other.files:
        positions, rows = _add_case_insensitive_matches(
            join, left_keys.strings, right_keys.strings, positions, rows
        )
    duplicates = np.flatnonzero(positions[1:] == positions[:-1])
    if len(duplicates) and not join.repeat:
        first, second = (other.describe_location(row) for row in rows[duplicates[0] :][:2].tolist())
        raise join.make_error(
            f"it has the {join.key} {format_keys(left_keys.strings, positions[duplicates[:1]])} "
            f"twice, at {first} and at {second}. "
            "Remove one or, for an item for each row, use Join(source, repeat=True)."
        )
    unmatched = np.setdiff1d(
        _find_absent_indices(positions, len(main)), left_keys.corrupt_positions, True
    )
    _check_missing(join, left_keys, right_keys, unmatched, has_lost_rows)
    unused = _find_absent_indices(rows, len(other))
    if join.repeat and len(unused):
        log.warning(
            "%d row(s) of %s match no graph and give no item, such as %s.",
            len(unused),
            join.name,
            format_keys(right_keys.strings, unused),
        )
    is_identity = len(positions) == len(main) and not len(duplicates)
    shares_rows = len(other) - len(unused) < len(rows)
    return (
        JoinSide(main, None if is_identity else narrow_dtype(positions), bool(len(duplicates))),
        JoinSide(other, narrow_dtype(rows), shares_rows),
    )


def _index_source_keys(keys: TextColumn, join: Join) -> KeyIndex:
    lookup = KeyIndex(keys)
    # Graphs that share a repeated key have quadratically many matches, and two suffice to raise.
    if not join.repeat:
        lookup.drop_excess_duplicates()
    return lookup


def _find_absent_indices(indices: Array, count: int) -> Array:
    absent = np.ones(count, bool)
    absent[indices] = False
    return np.flatnonzero(absent)


def _add_case_insensitive_matches(
    join: Join, left_keys: TextColumn, right_keys: TextColumn, positions: Array, rows: Array
) -> tuple[Array, Array]:
    """Add case-insensitive matches between the PDB ids that are unmatched on both sides.

    Other keys are case-sensitive: c1ccccc1 is benzene, and C1CCCCC1 is cyclohexane.
    """
    unmatched = _find_absent_indices(positions, len(left_keys))
    unused = _find_absent_indices(rows, len(right_keys))
    if not len(unmatched) or not len(unused):
        return positions, rows
    matches = _index_source_keys(_fold_case(right_keys[unused]), join).find_matches(
        _fold_case(left_keys[unmatched])
    )
    extra_positions, extra_rows = unmatched[matches[0]], unused[matches[1]]
    is_pdb = np.array(
        [bool(_PDB_ID.fullmatch(key)) for key in left_keys[extra_positions].to_bytes_list()], bool
    )
    if not is_pdb.all():
        log.warning(
            "%d key(s) of %s match no graph because their letter case differs, such as %s and %s.",
            np.count_nonzero(~is_pdb),
            join.name,
            format_keys(right_keys, extra_rows[~is_pdb][:1]),
            format_keys(left_keys, extra_positions[~is_pdb][:1]),
        )
    positions = np.append(positions, extra_positions[is_pdb])
    rows = np.append(rows, extra_rows[is_pdb])
    order = positions.argsort(kind="stable")
    return positions[order], rows[order]


def _fold_case(keys: TextColumn) -> TextColumn:
    """Lowercase `keys`, except for a chain name after an underscore: chains A and a differ."""
    data, lengths = np.frombuffer(bytearray(keys.tobytes().lower()), np.uint8), keys.lengths
    for name_length in range(1, _MAX_CHAIN_NAME_LENGTH + 1):
        starts = keys.bounds[1:][lengths > name_length] - name_length
        chains = starts[keys.data[starts - 1] == ord("_"), None] + np.arange(name_length)
        data[chains] = keys.data[chains]
    return TextColumn(data, lengths)


def _check_missing(
    join: Join, left_keys: Keys, right_keys: Keys, unmatched: Array, has_lost_rows: bool
) -> None:
    unmatched_count, graph_count = len(unmatched), len(left_keys.strings)
    if not unmatched_count or (join.missing == "drop" and unmatched_count < graph_count):
        return
    if (has_lost_rows and unmatched_count < graph_count) or unmatched_count <= len(
        right_keys.corrupt_positions
    ):
        log.warning(
            "Skipping %d graph(s) with no row in what is left of %s, such as %s.",
            unmatched_count,
            join.name,
            format_keys(left_keys.strings, unmatched),
        )
        return
    examples = (
        format_keys(
            right_keys.strings,
            _find_absent_indices(right_keys.corrupt_positions, len(right_keys.strings)),
        )
        or "none at all"
    )
    advice = 'To leave those graphs out, use Join(source, missing="drop").'
    raise join.make_error(
        f"{unmatched_count:,} of the {graph_count:,} graphs have no row, such as those with the "
        f"{join.key} {format_keys(left_keys.strings, unmatched)}. "
        f"Its own keys begin with {examples}. "
        + (advice if unmatched_count < graph_count else "Check on=, and how the keys are spelt.")
    )


def _find_field_conflicts(
    main: JoinSide,
    other: JoinSide,
    join: Join,
    keys: TextColumn,
    replaces_edges: bool,
    fields: Collection[str] | None,
) -> dict[str, str]:
    """Map unusable field names to error messages. With `replaces_edges`, `other`'s edges apply."""
    left_schema, right_schema = main.catalog.schema, other.catalog.schema
    shared_sets = {name for spec in right_schema.fields for name in (*spec.sets, *spec.into)} & {
        *left_schema.sets
    }
    mismatches = {name: _describe_size_mismatch(name, main, other, keys) for name in shared_sets}
    conflicts = {}
    if replaces_edges:
        mismatches["edge"] = ""
        conflicts = {
            spec.name: f"it replaces edge_index, and the stored field {spec.name!r} belongs to the "
            "old edges. Replace that too, or leave it out of fields=."
            for spec in left_schema.fields
            if "edge" in (*spec.sets, *spec.into) and spec.name not in right_schema
        }
    elif "edge_index" in left_schema and "edge_index" in right_schema:
        edge_field_names = {spec.name for spec in left_schema.fields if "edge" in spec.sets}
        if fields is None or not edge_field_names.isdisjoint(fields):
            mismatches["edge"] = (
                "belongs to its own edge_index, whose order may differ. A source that adds fields "
                "to the stored edges must have no edge_index"
            )
    for spec in right_schema.fields:
        if spec.name in left_schema and spec.name != join.source_key and not join.replace:
            conflicts[spec.name] = (
                f"the graphs have a field {spec.name!r} already. Rename it, leave it out of "
                "fields=, or replace the stored field with Join(source, replace=True)."
            )
        elif mismatch := next(filter(None, map(mismatches.get, (*spec.sets, *spec.into))), None):
            conflicts[spec.name] = (
                f"its field {spec.name!r} {mismatch}. Write it again from these graphs, or put "
                "the field over a separate set."
            )
    return conflicts


def _describe_size_mismatch(
    set_name: str, main: JoinSide, other: JoinSide, keys: TextColumn
) -> str:
    left_sizes, right_sizes = (
        side.align_column(side.catalog.sizes[set_name]) for side in (main, other)
    )
    if not len(mismatched := np.flatnonzero(left_sizes != right_sizes)):
        return ""
    return (
        f"has {right_sizes[mismatched[0]]:,} in set {set_name!r} for "
        f"{format_keys(keys, main.get_rows(mismatched[:1]))}, and that "
        f"graph has {left_sizes[mismatched[0]]:,}. "
        f"The sizes differ for {len(mismatched):,} graph(s)"
    )


def _build_joined_schema(
    main: Schema, other: Schema, kept_specs: list[FieldSpec], joined_specs: list[FieldSpec]
) -> Schema:
    fields = {spec.name: spec for spec in (*kept_specs, *joined_specs)}
    names = {*main.sets, *(name for spec in joined_specs for name in (*spec.sets, *spec.into))}
    sets = sorted(names, key=lambda name: (name != "node", name != "edge", name))
    return Schema(
        tuple(sets), tuple(fields.values()), build_joined_metadata(main, other, joined_specs)
    )
