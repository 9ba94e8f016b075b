"""Normalize user-supplied field values to arrays, tensors or strings."""

import sys
from typing import Any

import numpy as np

from graphrecord.errors import GraphRecordError
from graphrecord.model.arrays import (
    NUMBER_TYPES,
    PLAIN_TYPES,
    Array,
    get_dtype_name,
    is_compiling,
    is_tensor,
    to_numpy,
)

_PYTHON_PRECISION = {"float64": np.float32, "complex128": np.complex64}


def is_sparse(value: object) -> bool:
    return hasattr(value, "tocoo")


def create_field_error(name: str, cause: str) -> GraphRecordError:
    return GraphRecordError(f"Field {name!r}: {cause}.")


def normalize_value(name: str, value: Any) -> tuple[Any, str, tuple[int, ...]]:
    """Return `value` as a Graph stores it, its dtype and its shape. Arrays are not copied."""
    if type(value) is np.ndarray and (plain_dtype := PLAIN_TYPES.get(value.dtype)):
        return value, plain_dtype, value.shape
    if is_tensor(value):
        if value.is_nested or str(value.layout) != "torch.strided":
            raise create_field_error(
                name, "sparse and nested tensors are not fields; pass edge_index="
            )
    elif isinstance(value, str):
        return str(value), "str", ()
    elif isinstance(value, bytes | bytearray):
        return bytes(value), "bytes", ()
    elif is_compiling():  # The compiler cannot trace NumPy dtypes.
        value = sys.modules["torch"].as_tensor(value)
    else:
        if type(value) is not np.ndarray:
            if isinstance(value, list | tuple) and any(isinstance(v, str | bytes) for v in value):
                return _normalize_string_list(name, value)
            value = _as_array(name, value)
        if value.dtype.kind in "UST":
            return _normalize_string_array(name, value)
        if not value.dtype.isnative:
            value = value.astype(value.dtype.newbyteorder("="))
    dtype = get_dtype_name(value)
    if dtype == "object":
        raise create_field_error(
            name,
            "it has dtype object, as ragged lists, None and arrays of sparse matrices do. Pass "
            "numbers of one shape, a list of strings, or a SciPy sparse adjacency as edge_index=",
        )
    if dtype not in NUMBER_TYPES:
        raise create_field_error(name, f"dtype {dtype} is not a numeric type that torch supports")
    return value, dtype, tuple(value.shape)


def _normalize_string_list(name: str, values: Any) -> tuple[Any, str, tuple[int, ...]]:
    for kind in str, bytes:
        if all(isinstance(value, kind) for value in values):
            return list(values), kind.__name__, (len(values),)
    raise create_field_error(name, "a list of strings must hold only str or only bytes")


def _normalize_string_array(name: str, array: Array) -> tuple[Any, str, tuple[int, ...]]:
    if array.ndim > 1:
        raise create_field_error(name, "a string field must be one value or a flat list")
    return array.tolist(), "bytes" if array.dtype.kind == "S" else "str", array.shape


def _as_array(name: str, value: Any) -> Array:
    if is_sparse(value):
        raise create_field_error(
            name,
            "it is a SciPy sparse matrix, and those are never densified here. Pass an adjacency "
            "as edge_index=, or call .toarray() on features",
        )
    if hasattr(value, "filled") and np.ma.is_masked(value):
        raise create_field_error(
            name, "it has masked entries; fill them and store the mask as a field"
        )
    leaf = value
    while isinstance(leaf, list | tuple) and leaf:
        leaf = leaf[0]
    if is_tensor(leaf):
        raise create_field_error(name, "it is a list of tensors; combine them with torch.stack")
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise create_field_error(
            name, "its rows differ in length (it would have dtype object)"
        ) from error
    if hasattr(leaf, "__array__") or array.dtype.name not in _PYTHON_PRECISION:
        return array
    if (
        array.size
        and isinstance(leaf, int)
        and all(isinstance(number, int) for number in np.array(value, object).flat)
    ):
        if array.min() < 0:  # NumPy inferred floats, because no integer dtype holds all values.
            raise create_field_error(name, "its integers fit neither int64 nor uint64")
        return np.array(value, np.uint64)
    try:
        with np.errstate(over="raise"):
            return array.astype(_PYTHON_PRECISION[array.dtype.name])
    except FloatingPointError as error:
        cause = "a Python float is too large for float32; pass a float64 array"
        raise create_field_error(name, cause) from error


def is_bitwise_equal(first: Any, second: Any) -> bool:
    if isinstance(first, str | bytes | list):
        return bool(first == second)
    return to_numpy(first).tobytes() == to_numpy(second).tobytes()


def is_cast_of(new: Any, old: Any) -> bool:
    """Whether the array or tensor `new` is `old` converted to another dtype or library.

    `old` itself is not, because it may have been modified in place.
    """
    if not all(isinstance(value, np.ndarray) or is_tensor(value) for value in (new, old)):
        return False
    if new.shape != old.shape or (type(new) is type(old) and new.dtype == old.dtype):
        return False
    new_array = to_numpy(new)
    return np.array_equal(new_array, to_numpy(old).astype(new_array.dtype))
