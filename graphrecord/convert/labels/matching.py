"""Joins targets to each graph from the label table rows that have its id."""

import json
import re
import sqlite3
from typing import Any, NamedTuple

import numpy as np

from graphrecord.convert.labels.columns import LabelColumn
from graphrecord.convert.labels.table import LabelKey, LabelRow, LabelTable, format_key
from graphrecord.convert.source import get_graph_id
from graphrecord.errors import GraphRecordError
from graphrecord.model.arrays import Array
from graphrecord.model.graph import Field, Graph

NO_CLASS = -100  # The default `ignore_index` of torch's cross_entropy.
# SMILES and formulas are case-sensitive: c1ccccc1 differs from C1CCCCC1, and Co from CO.
_MOLECULE_PATTERNS = (
    re.compile(r"(?:(?:Cl|Br|[BCNOPSFIbcnops]|\[[^\]]+\])[\d()=#/\\.%-]*){2,}"),
    re.compile(r"(?:[A-Z][a-z]?\d*)+"),
)


class LabelError(GraphRecordError):
    """An error in the label table, not in the input, so --skip-bad does not skip it."""


class LabelResult(NamedTuple):
    graph: Graph | None
    matched_ids: tuple[str, str] | None  # the id in the table and in the graph; case may differ
    missing_label: str  # describes the first missing label; empty if there is none


def _are_molecules(*ids: str) -> bool:
    return any(all(map(pattern.fullmatch, ids)) for pattern in _MOLECULE_PATTERNS)


class Labeller:
    def __init__(self, table: LabelTable, database: sqlite3.Connection) -> None:
        self._settings, self._columns, self._database = table.settings, table.columns, database
        self._numeric_dtype = table.numeric_dtype

    def label_graph(self, graph: Graph) -> LabelResult:
        if (full_id := get_graph_id(graph)) is None:
            raise LabelError("its graphs have no `id` field, so labels cannot be joined to them.")
        match, rows = self._find_rows(graph, full_id)
        keys = self._build_keys(graph, match[0] if match else full_id)
        missing_label = self._describe_missing_label(list(filter(None, keys)), rows, full_id)
        if missing_label and self._settings.unlabelled == "stop":
            raise LabelError(
                f"{missing_label}. Correct the table, or pass --unlabelled skip or "
                "--unlabelled nan."
            )
        if missing_label and self._settings.unlabelled == "skip":
            return LabelResult(None, match, missing_label)
        empty_row = 0, [None] * len(self._columns)
        fields = self._build_fields(
            graph, [rows.get(key, empty_row) if key else empty_row for key in keys]
        )
        return LabelResult(graph.replace(**fields), match, missing_label)

    def _find_rows(
        self, graph: Graph, full_id: str
    ) -> tuple[tuple[str, str] | None, dict[LabelKey, LabelRow]]:
        """Return the matched ids and the rows for `full_id`, or else for the graph's entry id."""
        settings, entry_id = self._settings, get_graph_id(graph, "entry") or full_id
        # Without a chain column, residue 52 of an entry could belong to any of its chains.
        can_match_entry = settings.chain_column or not settings.residue_column
        query = "SELECT id, chain, residue, line, cells FROM labels WHERE folded = ?"
        for candidate_id in dict.fromkeys([full_id, entry_id] if can_match_entry else [full_id]):
            query_rows = self._database.execute(query, (candidate_id.casefold(),)).fetchall()
            # Chains A and a are distinct, so the suffix after the entry id is case-sensitive.
            chain_suffix = (
                candidate_id.removeprefix(entry_id) if candidate_id.startswith(entry_id) else ""
            )
            label_ids = {row[0] for row in query_rows if row[0].endswith(chain_suffix)}
            if candidate_id in label_ids or (
                len(label_ids) == 1 and not _are_molecules(candidate_id, *label_ids)
            ):
                label_id = candidate_id if candidate_id in label_ids else label_ids.pop()
                rows = {
                    row[:3]: (row[3], json.loads(row[4]))
                    for row in query_rows
                    if row[0] == label_id
                }
                return (label_id, candidate_id), rows
        return None, {}

    def _build_keys(self, graph: Graph, label_id: str) -> list[LabelKey | None]:
        """Return one key per residue with --residue-column, otherwise one key for the graph."""
        if self._settings.residue_column:
            return self._build_residue_keys(graph, label_id)
        if not self._settings.chain_column:
            return [(label_id, "", "")]
        if "chain_name" not in graph.schema or len(graph["chain_name"]) != 1:
            raise LabelError(
                "--chain-column requires one graph per chain or one row per residue. "
                "Pass --per-chain or --residue-column."
            )
        return [(label_id, graph["chain_name"][0], "")]

    def _build_residue_keys(self, graph: Graph, label_id: str) -> list[LabelKey | None]:
        required_fields = "residue_number", "insertion_code", "chain", "chain_name"
        if not all(field in graph.schema for field in required_fields):
            raise LabelError(
                f"--residue-column requires graphs with the fields {', '.join(required_fields)}."
            )
        insertion_codes = graph.schema["insertion_code"].vocabulary
        chain_names, by_chain = graph["chain_name"], bool(self._settings.chain_column)
        # Ligands, ions and water also have residue numbers, but must not match table rows.
        residue_count, fields = len(graph["chain"]), dict(graph.items())
        in_polymer = fields.get("sequence_position", np.zeros(residue_count)) >= 0
        # Copies of a chain in an assembly have the same name and sequence, and share its rows.
        sequences = fields.get("chain_sequence") if by_chain else None
        keys: list[LabelKey | None] = [None] * residue_count
        chains_by_key: dict[LabelKey, object] = {}
        residue_numbers, insertions, chains = (
            graph[field].tolist() for field in required_fields[:3]
        )
        for row in np.flatnonzero(in_polymer).tolist():
            insertion_code = insertion_codes[insertions[row]] if insertions[row] else ""
            residue = f"{residue_numbers[row]}{insertion_code}"
            keys[row] = key = label_id, chain_names[chains[row]] if by_chain else "", residue
            chain_identity = sequences[chains[row]] if sequences else chains[row]
            if chains_by_key.setdefault(key, chain_identity) != chain_identity:
                advice = "Use distinct chain names" if by_chain else "Pass --chain-column"
                raise LabelError(f"several chains have {format_key(key)}. {advice}.")
        return keys

    def _describe_missing_label(
        self, keys: list[LabelKey], rows: dict[LabelKey, LabelRow], full_id: str
    ) -> str:
        table = self._settings.table_path
        if keys and not rows:
            query = "SELECT DISTINCT id FROM labels WHERE folded = ? LIMIT 2"
            similar_ids = self._database.execute(query, (full_id.casefold(),)).fetchall()
            example_ids = (
                similar_ids or self._database.execute("SELECT id FROM labels LIMIT 1").fetchall()
            )
            examples = " and ".join(repr(example) for (example,) in example_ids)
            return f"{table} has no row for id {full_id!r} (it has ids such as {examples})"
        for key in keys:
            if key not in rows:
                return f"{table} has no row for {format_key(key)}"
            line, values = rows[key]
            if None in values:
                column = self._columns[values.index(None)]
                hint = " (write [] for no class)" if column.label_type == "classes" else ""
                return (
                    f"{table}, line {line:,}, has no single value of {column.name!r} for "
                    f"{format_key(key)}{hint}"
                )
        return ""

    def _build_fields(self, graph: Graph, rows: list[LabelRow]) -> dict[str, Field]:
        settings, columns = self._settings, self._columns
        over = graph.schema["residue_number"].sets if settings.residue_column else ()
        arrays: dict[str, tuple[Array, tuple[str, ...]]] = {}
        if numeric_indices := [
            index for index, column in enumerate(columns) if column.label_type == "numbers"
        ]:
            numbers = np.array(
                [[values[index] for index in numeric_indices] for _, values in rows],
                self._numeric_dtype,
            )
            names = tuple(columns[index].name for index in numeric_indices)
            arrays[settings.target_field] = numbers.reshape(len(rows), len(numeric_indices)), names
        for index, column in enumerate(columns):
            if column.label_type != "numbers":
                if (name := settings.get_field_name(column.name)) in arrays:
                    raise LabelError(f"two targets would be {name!r}. Pass --target-field NAME.")
                cells = [(line, values[index]) for line, values in rows]
                arrays[name] = self._encode_classes(column, cells), column.classes
        for name in arrays.keys() & graph.keys():
            advice = (
                "Pass --target-field NAME" if name == settings.target_field else "Rename the column"
            )
            raise LabelError(f"its graphs have a field {name!r} already. {advice}.")
        return {
            name: Field(values if over else values[0], over, vocabulary=vocabulary)
            for name, (values, vocabulary) in arrays.items()
        }

    def _encode_classes(self, column: LabelColumn, cells: list[tuple[int, Any]]) -> Array:
        """Return a class index per cell, or a multi-hot row per cell for a multi-label column."""
        if column.label_type == "class":
            return np.array([NO_CLASS if cell is None else cell for _, cell in cells], np.int64)
        class_count = len(column.classes)
        for line, cell in cells:
            if cell and cell[-1] >= class_count:
                raise LabelError(
                    f"{self._settings.table_path}, line {line:,}: the --like dataset has "
                    f"no column for the class {column.new_classes[cell[-1] - class_count]!r}. "
                    "Convert all inputs again with one table."
                )
        multi_hot = np.zeros((len(cells), class_count), np.float32)
        for row, (_, cell) in zip(multi_hot, cells, strict=True):
            row[slice(None) if cell is None else cell] = np.nan if cell is None else 1
        return multi_hot
