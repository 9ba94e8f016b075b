"""Formats a dataset summary as lines for a terminal."""

from collections.abc import Iterator, Sequence

from graphrecord.errors import escape_unprintable
from graphrecord.inspection.columns import MOST_COMMON_COUNT
from graphrecord.inspection.values import JsonObject
from graphrecord.model.schema import FieldSpec

_MAX_BAR_WIDTH = 40
_MAX_COLUMN_WIDTH = 32
_MAX_VALUE_WIDTH = 24
_CONTENT_DESCRIPTIONS = {
    "graphrecord": "graphs written by graphrecord",
    "examples": "another writer's tf.train.Example or SequenceExample records",
    "other": "payloads that are not tf.train.Example or SequenceExample",
}


def format_summary(summary: JsonObject) -> Iterator[str]:
    files = summary["files"]
    name = files[0] if len(files) == 1 else f"{files[0]} and {len(files) - 1:,} more file(s)"
    yield f"{name}: {summary['records']:,} record(s), {_format_size(summary['bytes'])} on disk"
    if summary["records"]:
        yield f"Content: {_CONTENT_DESCRIPTIONS[summary['content']]}"
    if "note" in summary:
        yield summary["note"]
    yield from _format_section(
        "Schema", [(s["name"], str(FieldSpec(**s))) for s in summary["schema"]]
    )
    yield from _format_section("Metadata", list(summary["metadata"].items()))
    columns = [
        (name, _format_column(stats, summary["records"]))
        for name, stats in summary["columns"].items()
    ]
    yield from _format_section("Columns", columns)
    for name, sizes in summary["sizes"].items():
        yield from _format_histogram(name, sizes)
    if record := summary["record"]:
        rows = [_format_field_row(name, field) for name, field in record["fields"].items()]
        yield from _format_section(f"Record {record['position']:,}", rows)


def _format_size(byte_count: int) -> str:
    for unit, scale in ("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3):
        if byte_count >= scale:
            return f"{byte_count / scale:,.1f} {unit}"
    return f"{byte_count} bytes"


def _format_section(heading: str, rows: Sequence[Sequence[str]]) -> Iterator[str]:
    if not rows:
        return
    yield from ("", heading)
    cells = [[escape_unprintable(cell) for cell in row] for row in rows]
    widths = [min(max(map(len, column)), _MAX_COLUMN_WIDTH) for column in zip(*cells, strict=True)]
    for row in cells:
        yield "  " + "  ".join(map(str.ljust, row, widths)).rstrip()


def _format_column(stats: JsonObject, record_count: int) -> str:
    parts, distinct_count = [], stats.get("distinct", 0)
    is_number = "median" in stats
    has_repeats = distinct_count and (
        distinct_count <= MOST_COMMON_COUNT or (distinct_count < record_count and not is_number)
    )
    if "min" in stats and not has_repeats:
        # The summary holds infinities as strings.
        format_value = str if is_number else _abbreviate_value
        parts.append(f"{format_value(stats['min'])} to {format_value(stats['max'])}")
        parts += [f"median {stats['median']}"] if is_number else []
    parts += [f"{stats['nan']:,} NaN"] if stats.get("nan") else []
    parts += [f"{distinct_count:,} distinct"] if distinct_count > MOST_COMMON_COUNT else []
    if has_repeats or (distinct_count and "min" not in stats):
        parts += [
            f"{_abbreviate_value(entry['value'])} ({entry['records']:,})"
            for entry in stats["commonest"]
        ]
    return ", ".join(parts)


def _abbreviate_value(value: object) -> str:
    if not isinstance(value, str):
        return str(value)
    return f"'{value[:_MAX_VALUE_WIDTH]}{'...' * (len(value) > _MAX_VALUE_WIDTH)}'"


def _format_histogram(name: str, sizes: JsonObject) -> Iterator[str]:
    max_count = max(bar["records"] for bar in sizes["histogram"])
    rows = [
        (
            f"{bar['from']:,}" + (f" to {bar['to']:,}" if bar["to"] > bar["from"] else ""),
            f"{bar['records']:,}".rjust(len(f"{max_count:,}")),
            "#" * -(-_MAX_BAR_WIDTH * bar["records"] // max_count),
        )
        for bar in sizes["histogram"]
    ]
    median = f"{sizes['median']:,.1f}".removesuffix(".0")
    yield from _format_section(
        f"{name}: {sizes['total']:,} in all; per record "
        f"min {sizes['min']:,}, median {median}, max {sizes['max']:,}",
        rows,
    )


def _format_field_row(name: str, field: JsonObject) -> tuple[str, str, str]:
    template = {"str": "{!r}", "bytes": "'{}'"}.get(field["dtype"], "{}")
    values = [*map(template.format, field["values"]), *([] if field["complete"] else ["..."])]
    return name, f"{field['dtype']}{field['shape']}", " ".join(values)
