"""Helpers for both NumPy arrays and torch tensors, without importing torch."""

import functools
import sys
from typing import Any

import numpy as np
import numpy.typing as npt

from graphrecord.errors import GraphRecordError
from graphrecord.model.schema import INTEGER_TYPES, FieldSpec
from graphrecord.torch_internals import assert_at_runtime

Array = npt.NDArray[Any]

NUMPY_TYPES = ("bool", *INTEGER_TYPES, "float16", "float32", "float64", "complex64", "complex128")
_FLOAT8_TYPES = tuple(f"float8_{v}" for v in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"))
# If ml_dtypes lacks one of these, its bits are stored in a structured dtype with that field name.
_FALLBACK_STORAGE_TYPES = {"complex32": "u4", "float4_e2m1fn_x2": "u1"}
NUMBER_TYPES = (*NUMPY_TYPES, "bfloat16", "complex32", *_FLOAT8_TYPES, "float4_e2m1fn_x2")

PLAIN_TYPES = {np.dtype(name): name for name in NUMPY_TYPES}
_UNSIGNED_TYPES = {np.dtype(f"{kind}{n}"): np.dtype(f"u{n}") for kind in "iu" for n in (4, 8)}


@functools.cache
def get_numpy_dtype(name: str) -> np.dtype[Any]:
    if name in NUMPY_TYPES:
        return np.dtype(name)
    import ml_dtypes

    dtype: np.dtype[Any] = np.dtype(
        getattr(ml_dtypes, name, None) or [(name, _FALLBACK_STORAGE_TYPES[name])]
    )
    return dtype


def is_tensor(value: object) -> bool:
    return hasattr(value, "requires_grad")


def get_dtype_name(array: Any) -> str:
    if is_tensor(array):
        return str(array.dtype).removeprefix("torch.")
    dtype = array.dtype
    if plain_name := PLAIN_TYPES.get(dtype):
        return plain_name
    return next(
        (name for name in _FALLBACK_STORAGE_TYPES if dtype.names == (name,)), str(dtype.name)
    )


def to_numpy(array: Any) -> Array:
    if not is_tensor(array):
        return array  # type: ignore[no-any-return]
    name = get_dtype_name(array)
    if name not in NUMPY_TYPES:
        unsigned_dtype = getattr(sys.modules["torch"], f"uint{8 * array.element_size()}")
        array = array.detach().resolve_conj().resolve_neg().view(unsigned_dtype)
    return array.numpy(force=True).view(get_numpy_dtype(name))  # type: ignore[no-any-return]


def get_namespace(array: Any) -> Any:
    """Return torch for a tensor and NumPy otherwise, for functions that both define alike."""
    return sys.modules["torch"] if is_tensor(array) else np


def convert_dtype(array: Any, dtype: Any) -> Any:
    return array.to(dtype) if is_tensor(array) else array.astype(dtype, copy=False)


def promote_to_float32(array: Any) -> Any:
    namespace = get_namespace(array)
    return convert_dtype(array, namespace.promote_types(array.dtype, namespace.float32))


def take_rows(array: Any, indices: Any) -> Any:
    """Return `array[indices]` for valid, one-dimensional `indices`."""
    return (
        array.index_select(0, indices) if is_tensor(array) else array.take(indices, 0, mode="wrap")
    )


def is_compiling() -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and torch.compiler.is_compiling()


def check_condition(condition: Any, message: str) -> None:
    """Raise unless `condition` holds. Compiled code cannot branch on values, so it asserts."""
    if is_tensor(condition) and is_compiling():
        assert_at_runtime(condition, message)
    elif not condition:
        raise GraphRecordError(message)


def split_index_field(spec: FieldSpec, array: Any) -> list[tuple[Any, str]]:
    """Split an index field into (view, set) pairs, where each view points into one set."""
    if spec.into.count(spec.into[0]) == len(spec.into):
        return [(array, spec.into[0])]
    return [(array[k] if spec.set_axis else array[..., k], s) for k, s in enumerate(spec.into)]


def as_byte_view(array: Array) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def concatenate_rows(rows: Array) -> bytes:
    """Concatenate the rows of a 2-D byte array. Copying each as one void item is much faster."""
    return rows.view(f"V{rows.shape[1]}").tobytes() if rows.size else b""


def compute_offsets(counts: Any) -> Array:
    """Return the cumulative sums of `counts`, with a leading 0."""
    totals = np.zeros(len(counts) + 1, np.int64)
    np.add.accumulate(counts, dtype=np.int64, out=totals[1:])
    return totals


def expand_ranges(starts: Array, lengths: Array) -> Array:
    """Return the concatenation of `arange(start, start + length)` for each range."""
    indices = np.repeat(starts + lengths - lengths.cumsum(), lengths)
    indices += np.arange(len(indices))
    return indices


def as_unsigned(array: Array) -> Array:
    """Cast to unsigned, so that negatives wrap and one maximum checks both bounds of a range."""
    unsigned_dtype = _UNSIGNED_TYPES.get(array.dtype)
    return array.astype(np.uint32) if unsigned_dtype is None else array.view(unsigned_dtype)


def check_indices(spec: FieldSpec, array: Any, sizes: dict[str, int]) -> None:
    into = spec.into
    if type(array) is np.ndarray and 0 < array.size < 4096 and len(into) <= 2:
        # Fast path for small graphs: a third of the time of the full check below.
        indices = as_unsigned(array)
        max_index = indices.item(indices.argmax())
        if max_index < sizes[into[0]] and max_index < sizes[into[-1]] and max_index < 1 << 31:
            return
    for part, target in split_index_field(spec, array):
        size = sizes[target]
        if type(part) is not np.ndarray:
            if is_compiling():
                message = f"Field {spec.name}: an index is out of range for set {target}."
                check_condition(((part >= 0) & (part < size)).all(), message)
                continue
            if part.is_meta:
                continue
            part = to_numpy(part)
        if not part.size or as_unsigned(part).max() < size < 1 << 31:
            continue
        for extreme in int(part.min()), int(part.max()):
            if not 0 <= extreme < size:
                raise GraphRecordError(
                    f"Field {spec.name!r}: index {extreme:,} is out of range for set {target!r}, "
                    f"which has {size:,} members."
                )
