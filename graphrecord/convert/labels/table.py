"""The --labels table, validated once and stored in SQLite so that workers need not load it."""

import contextlib
import hashlib
import json
import os
import re
import sqlite3
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from graphrecord.convert.labels.columns import (
    LabelColumn,
    LabelType,
    normalize_class_name,
    parse_label_column,
    split_cells,
)
from graphrecord.convert.workers import get_local_path
from graphrecord.errors import GraphRecordError, validate_choice
from graphrecord.external.table_columns import Column
from graphrecord.external.tables import read_columns
from graphrecord.model.schema import Schema
from graphrecord.storage.entries import Entry

_RESIDUE = re.compile(r"([+-]?\d+)(?:\.0+)?\s*([A-Za-z]?)", re.ASCII)
_COLUMN_ADVICE = "Check --id-column and --target, and add a header if the table has none."

LabelKey = tuple[str, str, str]  # id, chain and residue; the last two may be empty
LabelRow = tuple[int, list[Any]]  # line number, and one value per LabelColumn


class LabelSettings(NamedTuple):
    table_path: str
    id_column: str
    targets: tuple[str, ...]
    classes: tuple[str, ...]
    multi_labels: tuple[str, ...]
    residue_column: str | None
    chain_column: str | None
    target_field: str
    unlabelled: str

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys([*self.targets, *self.classes, *self.multi_labels]))

    def get_field_name(self, column: str) -> str:
        """Return the name of the graph field that stores the class column `column`."""
        return column if len(self.columns) > 1 else self.target_field


class LabelTable(NamedTuple):
    settings: LabelSettings
    columns: list[LabelColumn]
    database: Entry
    digest: str
    id_count: int
    numeric_dtype: str  # of the field that stores all numeric columns

    def open_connection(self) -> "contextlib.closing[sqlite3.Connection]":
        uri = f"{get_local_path(self.database).as_uri()}?immutable=1"
        return contextlib.closing(sqlite3.connect(uri, uri=True))


def format_key(key: LabelKey) -> str:
    parts = zip(("id", "chain", "residue"), key, strict=True)
    return ", ".join(f"{name} {value!r}" for name, value in parts if value)


def load_labels(
    settings: LabelSettings, data: bytes, like: Schema | None, scratch_directory: Entry
) -> LabelTable:
    """`like` is the schema of the --like dataset, whose targets and class indices are reused."""
    validate_choice("unlabelled", settings.unlabelled, ("stop", "skip", "nan"))
    key_names = settings.id_column, settings.chain_column, settings.residue_column
    column_names = [*filter(None, key_names), *settings.columns]
    should_infer_targets = like is not None and not settings.columns
    table_columns = read_columns(
        settings.table_path, data, column_names, _COLUMN_ADVICE, include_others=should_infer_targets
    )
    columns = {column.name: column for column in table_columns}
    if like is not None and should_infer_targets:
        settings = _infer_targets(
            settings, [c for c in table_columns if c.name not in key_names], like
        )
    if not settings.columns:
        raise GraphRecordError(f"{settings.table_path}: specify the target column with --target.")
    parsed = [_parse_column(columns[name], settings, like) for name in settings.columns]
    label_columns = [label for label, _ in parsed]
    numeric_dtype = _choose_numeric_dtype(label_columns, settings, like)
    ids, chains, residues = (columns[name] if name else None for name in key_names)
    assert ids
    empty_cells = [""] * len(ids.cells)
    keys = zip(
        ids.cells,
        chains.cells if chains else empty_cells,
        _parse_residues(residues) if residues else empty_cells,
        strict=True,
    )
    values = map(list, zip(*(values for _, values in parsed), strict=True))
    rows: dict[LabelKey, LabelRow] = {}
    for row_index, (key, row) in enumerate(
        zip(keys, zip(ids.line_numbers, values, strict=True), strict=True)
    ):
        if not key[0]:
            raise ids.create_error(row_index, "the id is empty. Fill it in, or delete the row.")
        if key in rows:
            merged = _merge_rows(rows[key][1], row[1], label_columns, settings.unlabelled)
            if merged is None:
                raise ids.create_error(
                    row_index, _format_duplicate_message(key, rows[key][0], settings)
                )
            row = rows[key][0], merged
        rows[key] = row
    digest = hashlib.sha256(repr((settings, label_columns)).encode() + data).hexdigest()
    database = _write_database(rows, scratch_directory)
    return LabelTable(settings, label_columns, database, digest, len(set(ids.cells)), numeric_dtype)


def _choose_numeric_dtype(
    columns: list[LabelColumn], settings: LabelSettings, like: Schema | None
) -> str:
    name = settings.target_field
    existing_dtype = like[name].dtype if like is not None and name in like else None
    float64_names = [column.name for column in columns if column.dtype == "float64"]
    if float64_names and existing_dtype == "float32":
        raise GraphRecordError(
            f"{settings.table_path}: column {float64_names[0]!r} needs float64 to keep its values, "
            f"but field {name!r} of the --like dataset is float32. Convert all inputs again with "
            "one table, or round and scale the column so that float32 holds it."
        )
    return "float64" if float64_names or existing_dtype == "float64" else "float32"


def _parse_column(
    column: Column, settings: LabelSettings, like: Schema | None
) -> tuple[LabelColumn, list[Any]]:
    declared_type: LabelType | None = None
    if column.name in settings.multi_labels:
        declared_type = "classes"
    elif column.name in settings.classes:
        declared_type = "class"
    name = settings.get_field_name(column.name)
    spec = like[name] if like is not None and name in like else None
    if spec and spec.dtype == "int64":  # Its classes may be numbers, such as 0 and 1.
        declared_type = declared_type or "class"
    return parse_label_column(column, declared_type, spec and spec.vocabulary)


def _infer_targets(settings: LabelSettings, columns: list[Column], like: Schema) -> LabelSettings:
    """Infer the target columns from the --like schema, mostly by field and vocabulary names."""
    names = {column.name for column in columns}
    target_spec = next((spec for spec in like.fields if spec.name == settings.target_field), None)
    numeric_targets = (
        target_spec.vocabulary if target_spec and names.issuperset(target_spec.vocabulary) else ()
    )
    specs_by_column = {
        spec.name: spec for spec in like.fields if spec.vocabulary and spec.name in names
    }
    # A single class column is stored without its name, so match it by its values.
    if target_spec and target_spec.vocabulary and not numeric_targets:
        matching_columns = [
            c.name for c in columns if _contains_any_class(c, target_spec.vocabulary)
        ]
        specs_by_column = {matching_columns[0]: target_spec} if len(matching_columns) == 1 else {}
    return settings._replace(
        targets=numeric_targets,
        classes=tuple(name for name, spec in specs_by_column.items() if spec.dtype == "int64"),
        multi_labels=tuple(
            name
            for name, spec in specs_by_column.items()
            if spec.dtype != "int64" and name not in numeric_targets
        ),
    )


def _contains_any_class(column: Column, classes: Sequence[str]) -> bool:
    parts = (name for names in split_cells(column.cells) for name in names or ())
    names = set(map(normalize_class_name, {*column.cells, *parts}))
    return not names.isdisjoint(map(normalize_class_name, classes))


def _parse_residues(column: Column) -> Iterator[str]:
    for row, cell in enumerate(column.cells):
        if not (match := _RESIDUE.fullmatch(cell)):
            raise column.create_error(row, f"{cell!r} is not a residue number such as 52 or 52A.")
        yield f"{int(match[1])}{match[2]}"


def _merge_rows(
    first_row: list[Any], second_row: list[Any], label_columns: list[LabelColumn], unlabelled: str
) -> list[Any] | None:
    """Merge two rows with the same key, uniting class lists. None if the duplicate is an error."""
    merged = []
    for old, new, label in zip(first_row, second_row, label_columns, strict=True):
        if label.label_type == "classes":
            merged.append(old if new is None else sorted({*(old or ()), *new}))
        elif unlabelled == "stop":
            return None
        else:
            merged.append(old if old == new else None)
    return merged


def _format_duplicate_message(key: LabelKey, line: int, settings: LabelSettings) -> str:
    chain_hint = (
        "" if settings.chain_column else " If a column identifies chains, pass --chain-column."
    )
    return (
        f"{format_key(key)} is also on line {line:,}. Keep one row for each.{chain_hint} To read "
        "one "
        "graph per row, as for variants of one structure, convert without --labels and read with "
        f"join=Join({settings.table_path!r}, repeat=True)."
    )


def _write_database(rows: dict[LabelKey, LabelRow], scratch_directory: Entry) -> Entry:
    database_rows = (
        (key[0].casefold(), *key, line, json.dumps(values)) for key, (line, values) in rows.items()
    )
    with scratch_directory.volume.create_temporary_directory(
        scratch_directory.path
    ) as temporary_root:
        os.mkdir(temporary_directory := os.path.join(temporary_root, "labels"))
        try:
            with (
                contextlib.closing(
                    sqlite3.connect(Path(temporary_directory, "sqlite"))
                ) as database,
                database,
            ):
                database.execute("CREATE TABLE labels (folded, id, chain, residue, line, cells)")
                database.executemany("INSERT INTO labels VALUES (?, ?, ?, ?, ?, ?)", database_rows)
                database.execute("CREATE INDEX by_id ON labels (folded)")
        except sqlite3.OperationalError as error:  # How SQLite reports a full disk.
            raise OSError(str(error)) from error
        scratch_directory.volume.publish_directory(
            temporary_directory, (scratch_directory / "labels").path, ["sqlite"]
        )
    return scratch_directory / "labels" / "sqlite"
