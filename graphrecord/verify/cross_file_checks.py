"""Problems that arise only if files are read together. They are reported as notes, not issues."""

from typing import Any

import numpy as np

from graphrecord.dataset_io.read.decompressed_files import Spool, decompress_if_needed
from graphrecord.dataset_io.read.graphs import GraphCatalog
from graphrecord.dataset_io.read.indexes import load_indexed_table, load_table_by_scan
from graphrecord.dataset_io.read.keys import KeyIndex, format_keys, read_keys, scan_keys
from graphrecord.dataset_io.read.schema_compatibility import find_incompatibilities
from graphrecord.format.index_columns import TextColumn, concatenate_columns, is_single_valued
from graphrecord.format.record_layout import get_record_layout
from graphrecord.model.schema import Schema
from graphrecord.storage.files import DataFile, map_files
from graphrecord.verify.report import Report


def compare_files(reports: dict[DataFile, Report]) -> None:
    schemas = {
        file: get_record_layout(report.schema_bytes).schema
        for file, report in reports.items()
        if not (report.issues or report.check_error)
    }
    for files in _group_by_shared_fields(schemas):
        representatives = {reports[file].schema_bytes: file for file in reversed(files)}.values()
        for problem in find_incompatibilities(
            {file.path: schemas[file] for file in representatives}
        )[:1]:
            reports[files[0]].notes.append(f"not all can be read together with it. {problem}")
        files_with_ids = [
            f for f in files if "id" in schemas[f] and is_single_valued(schemas[f]["id"])
        ]
        if len(files_with_ids) > 1:
            _note_duplicate_ids(files_with_ids, reports)


def _note_duplicate_ids(files: list[DataFile], reports: dict[DataFile, Report]) -> None:
    ids_per_file = map_files(_read_ids, files)
    file_indices = np.repeat(np.arange(len(files), dtype=np.int32), list(map(len, ids_per_file)))
    ids: Any = concatenate_columns(ids_per_file)
    del ids_per_file
    first_rows, duplicate_rows = KeyIndex(ids).find_duplicates()
    is_cross_file = file_indices[first_rows] != file_indices[duplicate_rows]
    first_rows, duplicate_rows = first_rows[is_cross_file], duplicate_rows[is_cross_file]
    _, starts, counts = np.unique(
        file_indices[duplicate_rows], return_index=True, return_counts=True
    )
    for start, count in zip(starts.tolist(), counts.tolist(), strict=True):
        rows = slice(start, start + count)
        other_file_index = file_indices[first_rows[start]]
        examples = format_keys(
            ids, duplicate_rows[rows][file_indices[first_rows[rows]] == other_file_index]
        )
        reports[files[file_indices[duplicate_rows[start]]]].notes.append(
            f"{count:,} of its ids are in other files too, such as {examples} in "
            f"{files[other_file_index].path}. Reading them together repeats those graphs"
        )


def _group_by_shared_fields(schemas: dict[DataFile, Schema]) -> list[list[DataFile]]:
    """Group files that may form one dataset. A join file shares only key fields with a dataset."""
    groups: list[tuple[set[str], list[DataFile]]] = []
    for file, schema in schemas.items():
        field_names = set(schema)
        matching_groups = (
            g for g in groups if g[0] == field_names or (g[0] & field_names) - {"id", "entry"}
        )
        if group := next(matching_groups, None):
            group[1].append(file)
        else:
            groups.append((field_names, [file]))
    return [files for _, files in groups if len(files) > 1]


def _read_ids(stored_file: DataFile) -> TextColumn:
    if table := load_indexed_table(stored_file):
        return read_keys(GraphCatalog([stored_file], [table]), "id").strings
    file, _ = decompress_if_needed(stored_file, Spool())
    return scan_keys(GraphCatalog([file], [load_table_by_scan(file).table]), "id").strings
