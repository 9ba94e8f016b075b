"""Parses and applies the dtypes and shapes in the `features=` option."""

import functools
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphrecord.errors import GraphRecordError, UnreadableError
from graphrecord.external.dialect import escape_reserved_name
from graphrecord.external.features import decode_raw_array, strip_tensor_header
from graphrecord.model.arrays import NUMBER_TYPES, get_dtype_name, get_numpy_dtype
from graphrecord.model.schema import STRING_TYPES, FieldSpec

RAGGED = "ragged"

# The format in which a schema prints a field: int64[2, edge] into node, node
_FIELD_PATTERN = re.compile(r"(\w+)\s*(?:\[([^][]*)\]\s*(?:into\s+(.+))?)?")


@dataclass(frozen=True)
class FeatureSpec:
    name: str
    dtype: str
    dims: tuple[str | int, ...] | None  # None: infer the shape from the records.
    into: tuple[str, ...] = ()

    @property
    def is_text(self) -> bool:
        return self.dtype in STRING_TYPES

    @functools.cached_property
    def spec(self) -> FieldSpec:
        is_edges = (self.dims, self.into) == ((2, "edge"), ("node", "node"))
        field = (
            self.name if is_edges and self.name == "edge_index" else escape_reserved_name(self.name)
        )
        return FieldSpec(field, self.dtype, self.dims or (), self.into)

    def decode_values(self, stored: Any) -> Any:
        """Convert a feature's `stored` values to an array of `dtype`, or a list of str or bytes."""
        if type(stored) is not list:
            if get_dtype_name(stored) != self.dtype:
                raise self._create_mismatch_error(f"is a list of {stored.dtype.name}")
            return stored
        if self.dtype == "bytes":
            return list(map(bytes, stored))
        if self.dtype == "str":
            try:
                return [str(text, "utf-8") for text in stored]
            except UnicodeDecodeError:
                raise self._create_mismatch_error("is not UTF-8") from None
        parts = [strip_tensor_header(self.name, part, self.dtype) for part in stored]
        return decode_raw_array(self.name, parts, get_numpy_dtype(self.dtype))

    def decode_field(self, stored: Any, sizes: dict[str, int]) -> Any:
        """Return the field's value. A set size that is -1 in `sizes` is inferred and updated."""
        values, dims = self.decode_values(stored), self.spec.dims
        count = len(values) if self.is_text else values.size
        shape = [sizes[dim] if type(dim) is str else int(dim) for dim in dims]
        if -1 in shape:
            unknown_dims = [dim for dim, length in zip(dims, shape, strict=True) if length < 0]
            if len(set(unknown_dims)) > 1:
                raise self._create_mismatch_error(
                    f"has the axes {unknown_dims}, whose sizes no other feature gives"
                )
            known_count = abs(math.prod(shape))
            size = round((count / known_count) ** (1 / len(unknown_dims))) if known_count else 0
            sizes[str(unknown_dims[0])] = size
            shape = [size if length < 0 else length for length in shape]
        if math.prod(shape) != count:
            raise self._create_mismatch_error(
                f"has {count:,} values, which do not make the shape {shape}"
            )
        if self.is_text:
            return values if dims else values[0]
        return values.reshape(shape)

    def _create_mismatch_error(self, cause: str) -> UnreadableError:
        expected = self.dtype if self.dims is None else self.spec
        return UnreadableError(
            f"feature {self.name!r} {cause}. features= says that it is {expected}"
        )


def parse_feature_arguments(arguments: Iterable[str]) -> dict[str, Any]:
    """Parse command-line NAME=KIND arguments into a `features=` mapping."""
    pairs = [text.rsplit("=", 1) for text in arguments]
    if not all(len(pair) == 2 for pair in pairs):
        raise GraphRecordError("Give features as NAME=KIND, such as 'pos=float32[node,3]'.")
    return dict(pairs)


def parse_feature_specs(features: Mapping[str, Any]) -> list[FeatureSpec]:
    return [
        _parse_feature_spec(name, declaration)
        for name, declaration in features.items()
        if declaration != RAGGED
    ]


def _parse_feature_spec(name: str, declaration: Any) -> FeatureSpec:
    try:
        dtype, dims, into = _parse_declaration(declaration)
    except (TypeError, ValueError):
        raise GraphRecordError(
            f"features= gives {name!r} the unknown type {declaration!r}. Write it as "
            f"{RAGGED!r}, 'int32' or 'float32[node, 3]'."
        ) from None
    if dims is None:
        return FeatureSpec(name, dtype, () if dtype in STRING_TYPES else None)
    default_set = "edge" if name == "edge_index" else escape_reserved_name(name)
    dims = tuple([default_set if dim == -1 else dim for dim in dims])
    if name == "edge_index" and dims == (2, "edge") and into in ((), ("node",)):
        into = "node", "node"
    declared = FeatureSpec(name, dtype, dims, into)
    if problem := declared.spec.get_validation_error():
        raise GraphRecordError(f"features= cannot make {name!r} {declared.spec}: {problem}.")
    return declared


def _parse_declaration(declaration: Any) -> tuple[str, Any, tuple[str, ...]]:
    """Return (dtype, dims, target sets) from a string, a NumPy dtype or a (dtype, shape) pair."""
    if isinstance(declaration, tuple | list):
        kind, shape = declaration
        axes = ",".join("-1" if length is None else str(length) for length in shape)
        declaration = f"{_parse_declaration(kind)[0]}[{axes}]"
    match = _FIELD_PATTERN.fullmatch(
        declaration.strip() if isinstance(declaration, str) else np.dtype(declaration).name
    )
    if not match or match[1] not in (*NUMBER_TYPES, *STRING_TYPES):
        raise ValueError
    dims = [int(dim) if dim[0] in "-0123456789" else dim for dim in _split_names(match[2])]
    if any(type(dim) is int and not -1 <= dim < 1 << 40 for dim in dims):
        raise ValueError
    return match[1], None if match[2] is None else dims, tuple(_split_names(match[3]))


def _split_names(text: str | None) -> list[str]:
    return (text or "").replace(",", " ").split()
