"""Records of `arr_i` (an array's raw bytes) with `shape_i` (its shape)."""

import functools
import math
import re
from typing import Any

import numpy as np

from graphrecord.errors import MalformedError, UnreadableError
from graphrecord.external.dialect import DetectionContext, Dialect
from graphrecord.external.feature_specs import parse_feature_specs
from graphrecord.external.features import Record
from graphrecord.external.schema_inference import InferredDialect
from graphrecord.model.arrays import get_numpy_dtype
from graphrecord.model.schema import MAX_AXES

_DTYPE_BY_ITEMSIZE = {4: "float32", 8: "float64"}
_SCALAR_SHAPE = np.empty(0, np.int64)  # Writers store an empty shape as a feature with no kind.


def detect_dialect(context: DetectionContext) -> Dialect | None:
    features = context.first_record.features
    suffixes = [match[1] for name in features if (match := re.fullmatch(r"arr_(\d+)", name))]
    if (
        context.first_record.feature_lists
        or not any(f"shape_{suffix}" in features for suffix in suffixes)
        or not all(
            _is_shaped_array(features[f"arr_{suffix}"], f"shape_{suffix}" in features)
            for suffix in suffixes
        )
    ):
        return None
    types = {
        spec.name: spec.dtype for spec in parse_feature_specs(context.features) if not spec.is_text
    }
    arrays = [
        (f"arr_{suffix}", f"shape_{suffix}", types.get(f"arr_{suffix}")) for suffix in suffixes
    ]
    return InferredDialect(functools.partial(_extract_arrays, arrays), context, shares_sets=True)


def _is_shaped_array(stored: Any, has_shape: bool) -> bool:
    return type(stored) is list and (has_shape or list(map(len, stored)) in ([4], [8]))


def _extract_arrays(arrays: list[tuple[str, str, str | None]], record: Record) -> dict[str, Any]:
    features = record.features
    for name, shape_name, dtype in arrays:
        stored, shape = features.get(name), features.pop(shape_name, _SCALAR_SHAPE)
        if type(stored) is not list or len(stored) != 1:
            raise MalformedError(f"feature {name!r} is not one string of bytes")
        if type(shape) is list or shape.itemsize != 8:
            raise MalformedError(f"feature {shape_name!r} is not a shape")
        lengths = tuple(shape.tolist())
        features[name] = np.ndarray(
            lengths, _infer_dtype(name, len(stored[0]), lengths, dtype), stored[0]
        )
    return features


@functools.lru_cache(maxsize=4096)
def _infer_dtype(
    name: str, nbytes: int, shape: tuple[int, ...], dtype: str | None
) -> np.dtype[Any]:
    count = math.prod(shape)
    width, remainder = divmod(nbytes, count) if count else (4, nbytes)
    is_valid_shape = len(shape) <= MAX_AXES and min(shape, default=0) >= 0
    if remainder or not is_valid_shape or math.prod(filter(None, shape)) >> 48:
        raise MalformedError(f"the {nbytes:,} bytes of {name!r} do not make shape {list(shape)}")
    dtype = dtype or _DTYPE_BY_ITEMSIZE.get(width)
    if dtype is None or (count and get_numpy_dtype(dtype).itemsize != width):
        raise UnreadableError(
            f"{name!r} has {width} byte(s) to an element, so it is not {dtype or 'a float'}. "
            f"Give its type, as in features={{{name!r}: 'int{8 * width}'}}"
        )
    return get_numpy_dtype(dtype)
