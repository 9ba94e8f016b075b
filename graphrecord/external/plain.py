"""Any Example or SequenceExample: each feature becomes a field."""

import functools
from collections import Counter
from typing import Any

import numpy as np

from graphrecord.errors import MalformedError, UnreadableError
from graphrecord.external.dialect import DetectionContext, Dialect
from graphrecord.external.features import Record, get_feature_values
from graphrecord.external.schema_inference import InferredDialect


class _FeatureListsFound(Exception):
    """Aborts schema inference that assumed the records have no feature lists."""


def detect_dialect(context: DetectionContext) -> Dialect:
    try:
        # Feature lists need an extra scan, so first try without them.
        dialect = InferredDialect(_extract_features_only, context)
        dialect.extract = _extract_uniform_fields
    except _FeatureListsFound:
        widths = {pair for pairs in context.sample_records(_get_step_widths) for pair in pairs}
        ragged_names = {name for name, count in Counter(n for n, _ in widths).items() if count > 1}
        dialect = InferredDialect(functools.partial(_extract_fields, ragged_names), context)
    return dialect


def _extract_features_only(record: Record) -> dict[str, Any]:
    if record.feature_lists:
        raise _FeatureListsFound
    return record.features


def _get_step_widths(record: Record) -> set[tuple[str, int]]:
    return {
        (name, 0 if values is None else len(values))
        for name, steps in record.feature_lists.items()
        for values in map(get_feature_values, steps.feature)
    }


def _extract_uniform_fields(record: Record) -> dict[str, Any]:
    return _extract_fields(set(), record) if record.feature_lists else record.features


def _extract_fields(ragged_names: set[str], record: Record) -> dict[str, Any]:
    fields, lists = record
    for name in lists:
        field = f"{name}_steps" if name in fields else name
        for key, value in _convert_feature_list(
            field, lists[name].feature, name in ragged_names
        ).items():
            if key in fields or (key != name and key in lists):
                raise UnreadableError(
                    f"feature list {name!r} needs the name {key!r}, which another feature has. "
                    "read_records gives the payloads as bytes"
                )
            fields[key] = value
    return fields


def _convert_feature_list(field: str, features: Any, is_ragged: bool) -> dict[str, Any]:
    """Stack steps of equal width as rows; otherwise concatenate them and add a lengths field."""
    steps = [get_feature_values(step) for step in features]
    lengths = [0 if step is None else len(step) for step in steps]
    nonempty_steps = [step for step, length in zip(steps, lengths, strict=True) if length]
    if len({getattr(step, "dtype", None) for step in nonempty_steps}) > 1:
        raise MalformedError(f"the steps of feature list {field!r} differ in kind")
    is_text, widths = bool(nonempty_steps) and type(nonempty_steps[0]) is list, set(lengths)
    needs_lengths = is_ragged or len(widths) > 1 or 0 in widths or (is_text and widths != {1})
    fields: dict[str, Any] = (
        {f"{field}_lengths": np.array(lengths, np.int64)} if needs_lengths else {}
    )
    if is_text:
        fields[field] = [value for step in nonempty_steps for value in step]
    elif nonempty_steps:
        fields[field] = (
            np.concatenate(nonempty_steps) if needs_lengths else np.array(nonempty_steps)
        )
    return fields
