"""Column statistics for a dataset's table: the range or the most common values."""

from collections import Counter
from typing import Any

import numpy as np

from graphrecord.inspection.values import JsonObject, to_json_number, to_json_string
from graphrecord.model.arrays import Array
from graphrecord.model.schema import INTEGER_TYPES, FieldSpec

MOST_COMMON_COUNT = 5


def summarize_column(spec: FieldSpec, column: Array) -> JsonObject:
    if spec.is_string:
        counts = Counter(column.tolist())
        extremes = {"min": to_json_string(min(counts)), "max": to_json_string(max(counts))}
        return extremes | _summarize_counts(
            len(counts), counts.most_common(MOST_COMMON_COUNT), to_json_string
        )
    if spec.dtype in ("bool", *INTEGER_TYPES):
        values, value_counts = np.unique(column, return_counts=True)
        top_indices = np.argsort(-value_counts, kind="stable")[:MOST_COMMON_COUNT]
        pairs = list(
            zip(values[top_indices].tolist(), value_counts[top_indices].tolist(), strict=True)
        )
        class_names = dict(enumerate(spec.vocabulary))
        common = _summarize_counts(len(values), pairs, lambda code: class_names.get(code, code))
        return common if class_names or spec.dtype == "bool" else _summarize_range(column) | common
    if "complex" in spec.dtype or column.dtype.names:  # These dtypes are unordered.
        return {}
    non_nan = column[~np.isnan(column)]
    return (_summarize_range(non_nan) if len(non_nan) else {}) | {"nan": len(column) - len(non_nan)}


def _summarize_range(numbers: Array) -> JsonObject:
    """Return min, median and max. The lower median is used, so that it keeps the column's dtype."""
    ranks = {"min": 0, "median": (len(numbers) - 1) // 2, "max": len(numbers) - 1}
    ordered = np.partition(numbers, list(ranks.values()))
    return {name: to_json_number(ordered[rank]) for name, rank in ranks.items()}


def _summarize_counts(
    distinct_count: int, pairs: list[tuple[Any, int]], format_value: Any
) -> JsonObject:
    entries = [
        {"value": format_value(value), "records": record_count} for value, record_count in pairs
    ]
    return {"distinct": distinct_count, "commonest": entries}
