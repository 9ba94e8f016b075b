"""Builds a JSON-serializable summary of a dataset."""

from array import array
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from graphrecord.dataset_io.read.contents import detect_payload_type
from graphrecord.dataset_io.read.indexes import read_index
from graphrecord.dataset_io.read.reader import Reader
from graphrecord.dataset_io.records import read_records
from graphrecord.errors import DataCorruptionError, GraphRecordError, UnreadableError
from graphrecord.external.features import get_feature_values, is_example, parse_record
from graphrecord.format.index_columns import is_single_valued
from graphrecord.inspection.columns import summarize_column
from graphrecord.inspection.values import JsonObject, summarize_field
from graphrecord.model.arrays import Array
from graphrecord.model.graph import Graph
from graphrecord.storage.files import DataFile
from graphrecord.storage.paths import find_files

_HISTOGRAM_BINS = 10
_MAX_COLUMN_SCAN_BYTES = 1 << 30


def summarize_dataset(
    paths: list[str], position: int | None, full: bool, **options: Any
) -> tuple[JsonObject, Graph | None]:
    """Return the summary, and the graph at `position` (default 0) if the records are graphs.

    `full` disables truncation of the record's values. `options` are passed to Reader.
    """
    storage_options = options.get("storage_options")
    files = find_files(paths, storage_options).open_all()
    read_payloads = partial(read_records, paths, storage_options=storage_options)
    content = detect_payload_type(read_payloads()) or "other"
    summary: JsonObject = {
        "files": [file.path for file in files],
        "bytes": sum(file.size for file in files),
        "content": content,
    }
    has_schema_hints = bool(options.get("features") or options.get("schema"))
    if content != "other" or has_schema_hints:
        try:
            reader = Reader(paths, **options)
            sizes = reader.sizes
        except GraphRecordError as error:
            is_read_error = isinstance(error, DataCorruptionError | UnreadableError)
            if content == "graphrecord" or has_schema_hints or is_read_error:
                raise
            summary["note"] = f"Not readable as graphs: {error}"
        else:
            record_position = _resolve_position(position, len(reader))
            graph = None if record_position is None else reader[record_position]
            summary |= _summarize_schema(reader, sizes)
            native_file = files[0] if content == "graphrecord" else None
            summary |= _summarize_table(reader, native_file, summary["bytes"])
            return summary | {
                "record": _summarize_record(record_position, _get_graph_values(graph), full)
            }, graph
    return summary | _summarize_payloads(read_payloads, position, full), None


def _summarize_table(reader: Reader, native_file: DataFile | None, total_bytes: int) -> JsonObject:
    """Summarize the columns, unless an old index would force a full scan of a large dataset."""
    names = [spec.name for spec in reader.schema.fields if is_single_valued(spec)]
    if native_file and total_bytes > _MAX_COLUMN_SCAN_BYTES:
        index = read_index(native_file, names)
        if names and (not index or len(index.columns) < len(names)):
            note = "Its index has no columns to show. graphrecord-verify --reindex adds them."
            return {"columns": {}, "note": note}
    table = reader.table() if names and len(reader) else {}
    specs = [spec for spec in reader.schema.fields if spec.name in names and spec.name in table]
    columns = {spec.name: summarize_column(spec, table[spec.name]) for spec in specs}
    return {"columns": {name: stats for name, stats in columns.items() if stats}}


def _resolve_position(position: int | None, record_count: int) -> int | None:
    if position is None:
        return 0 if record_count else None
    if not -record_count <= position < record_count:
        raise GraphRecordError(
            f"There is no record {position:,} among {record_count:,}. --record counts from 0."
        )
    return position % record_count


def _summarize_schema(reader: Reader, sizes: dict[str, Array]) -> JsonObject:
    return {
        "records": len(reader),
        "schema": [spec._asdict() for spec in reader.schema.fields],
        "metadata": reader.schema.metadata,
        "sizes": {
            name: _summarize_distribution(counts) for name, counts in sizes.items() if len(counts)
        },
    }


def _summarize_payloads(
    read_payloads: Callable[[], Iterator[bytes]], position: int | None, full: bool
) -> JsonObject:
    lengths = np.frombuffer(array("q", map(len, read_payloads())), np.int64)
    record_position = _resolve_position(position, len(lengths))
    values: dict[str, Any] = {}
    if record_position is not None:
        payload = next(
            data for index, data in enumerate(read_payloads()) if index == record_position
        )
        values = _parse_example_values(payload) if is_example(payload) else {"payload": payload}
    return {
        "records": len(lengths),
        "schema": [],
        "metadata": {},
        "columns": {},
        "sizes": {"payload bytes": _summarize_distribution(lengths)} if len(lengths) else {},
        "record": _summarize_record(record_position, values, full),
    }


def _get_graph_values(graph: Graph | None) -> dict[str, Any]:
    return {} if graph is None else dict(graph.items())


def _parse_example_values(payload: bytes) -> dict[str, Any]:
    record = parse_record(payload)
    values = dict(sorted(record.features.items()))
    for name, steps in sorted(record.feature_lists.items()):
        values |= {f"{name}[{n}]": get_feature_values(step) for n, step in enumerate(steps.feature)}
    return values


def _summarize_distribution(counts: Array) -> JsonObject:
    minimum, maximum = int(counts.min()), int(counts.max())
    bin_width = (maximum - minimum) // _HISTOGRAM_BINS + 1
    return {
        "total": int(counts.sum(dtype=object)),
        "min": minimum,
        "median": float(np.median(counts)),
        "max": maximum,
        "histogram": [
            {"from": start, "to": min(start + bin_width - 1, maximum), "records": records}
            for start, records in zip(
                range(minimum, maximum + 1, bin_width),
                np.bincount((counts - minimum) // bin_width).tolist(),
                strict=True,
            )
        ],
    }


def _summarize_record(
    position: int | None, values: dict[str, Any], full: bool
) -> JsonObject | None:
    if position is None:
        return None
    return {
        "position": position,
        "fields": {n: summarize_field(v, full) for n, v in values.items()},
    }
