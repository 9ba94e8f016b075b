"""Converts stored values to JSON-serializable values."""

import math
from typing import Any

import numpy as np

JsonObject = dict[str, Any]

_MAX_VALUES = 12
_MAX_CHARACTERS = 120


def summarize_field(value: Any, full: bool) -> JsonObject:
    """Return a field's dtype, shape and leading values in C order, or all values if `full`."""
    max_values, max_characters = (None, None) if full else (_MAX_VALUES, _MAX_CHARACTERS)
    if value is None or isinstance(value, str | bytes | list):
        is_scalar = isinstance(value, str | bytes)
        items: Any = [value] if is_scalar else value or []
        strings = [text if isinstance(text, str) else bytes(text) for text in items]
        truncated = [text[:max_characters] for text in strings[:max_values]]
        return {
            "dtype": type(strings[0]).__name__ if strings else "empty",
            "shape": [] if is_scalar else [len(strings)],
            "values": list(map(to_json_string, truncated)),
            "complete": truncated == strings,
        }
    numbers = [to_json_number(number) for number in value.flat[:max_values]]
    return {
        "dtype": value.dtype.name,
        "shape": list(value.shape),
        "values": numbers,
        "complete": len(numbers) == value.size,
    }


def to_json_number(number: np.generic) -> Any:
    """JSON has no NaN, infinities or complex numbers, so these are converted to strings."""
    python_value = number.item()
    if isinstance(python_value, tuple):  # A dtype that NumPy lacks, wrapped in a structured dtype.
        return python_value[0]
    if isinstance(python_value, int):
        return python_value
    if isinstance(python_value, complex) or not math.isfinite(python_value):
        return str(number)
    return float(str(number))  # The shortest decimal that round-trips in the number's dtype.


def to_json_string(text: str | bytes) -> str:
    return text if isinstance(text, str) else repr(text)[2:-1]
