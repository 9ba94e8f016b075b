"""Schema inference from feature shapes, for records that declare no schema."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from graphrecord.errors import GraphRecordError, UnreadableError
from graphrecord.external.dialect import DetectionContext, escape_reserved_name, sort_set_names
from graphrecord.external.feature_specs import RAGGED, FeatureSpec, parse_feature_specs
from graphrecord.external.features import Record
from graphrecord.model.arrays import check_indices, get_dtype_name, get_numpy_dtype
from graphrecord.model.graph import Graph, unchecked_graph
from graphrecord.model.schema import FieldSpec, Schema

FeatureExtractor = Callable[[Record], dict[str, Any]]  # Returns arrays and lists of bytes, by name.
Signature = tuple[str, tuple[int, ...]]


def _get_signature(value: Any) -> Signature:
    return ("bytes", (len(value),)) if type(value) is list else (get_dtype_name(value), value.shape)


def _get_record_signature(features: dict[str, Any]) -> tuple[Any, ...]:
    return tuple(
        [
            (name, None, (len(value),)) if type(value) is list else (name, value.dtype, value.shape)
            for name, value in features.items()
        ]
    )


def _normalize_signature(dtype: Any, shape: tuple[int, ...]) -> Signature:
    return "bytes" if dtype is None else get_dtype_name(np.empty(0, dtype)), shape


class InferredDialect:
    """A feature with a constant shape becomes a context field; axes that vary become sets.

    With `shares_sets`, axes whose lengths always match share one set, and the first is `node`.
    """

    def __init__(
        self, extract: FeatureExtractor, context: DetectionContext, shares_sets: bool = False
    ) -> None:
        self.extract = extract
        declared = parse_feature_specs(context.features)
        self._dtype_specs = [feature_spec for feature_spec in declared if feature_spec.dims is None]
        # Decode features with one set first: features with several sets may need those sizes.
        self._shape_specs = sorted(
            [feature_spec for feature_spec in declared if feature_spec.dims is not None],
            key=_count_sets,
        )
        # Most records repeat a few combinations of shapes, so deduplicate them.
        observed = context.sample_records(
            lambda record: _get_record_signature(self._extract_typed_features(record))
        )
        records = [
            {name: _normalize_signature(kind, shape) for name, kind, shape in signatures}
            for signatures in dict.fromkeys(observed)
        ]
        names = {name for record in records for name in record}
        for name in context.features:
            if name not in names:
                available = sorted(names)
                raise GraphRecordError(
                    f"features= names {name!r}, but the features are {available}."
                )
        names -= {feature_spec.name for feature_spec in self._shape_specs}
        inferred = dict(_infer_specs(names, records, context.features, shares_sets))
        specs = (*inferred.values(), *[feature_spec.spec for feature_spec in self._shape_specs])
        sets = sort_set_names(name for spec in specs for name in spec.sets)
        self._schema = Schema(sets, specs, {})
        self._index_specs = [spec for spec in specs if spec.into]
        for spec in self._index_specs:
            if missing_sets := [name for name in spec.into if name not in sets]:
                raise GraphRecordError(
                    f"{spec.name!r} points into the set {missing_sets[0]!r}, so features= must "
                    f"also give a feature over that set, such as 'float32[{missing_sets[0]}, 3]'."
                )
        if len(set(self._schema)) < len(specs):
            raise GraphRecordError(f"Two features would share a field name: {list(self._schema)}.")
        self._unknown_sizes = dict.fromkeys(sets, -1)
        self._inferred_fields = [
            (
                name,
                spec,
                spec.name,
                spec.dims,
                None if spec.is_string else get_numpy_dtype(spec.dtype),
            )
            for name, spec in inferred.items()
        ]

    def _extract_typed_features(self, record: Record) -> dict[str, Any]:
        features = self.extract(record)
        for feature_spec in self._dtype_specs:
            if feature_spec.name in features:
                features[feature_spec.name] = feature_spec.decode_values(
                    features[feature_spec.name]
                )
        return features

    def decode_graph(self, record: Record) -> Graph:
        features = (
            self._extract_typed_features(record) if self._dtype_specs else self.extract(record)
        )
        values, sizes = {}, self._unknown_sizes.copy()
        for name, spec, field, dims, dtype in self._inferred_fields:
            value = features.pop(name, None)
            # Fast paths for the common cases, which dominate the decoding time of small records.
            if type(value) is list:
                if dtype is None and not dims and len(value) == 1:
                    values[field] = bytes(value[0]) if type(value[0]) is memoryview else value[0]
                    continue
            elif value is not None and value.dtype is dtype:
                if value.shape == dims:
                    values[field] = value
                    continue
                if value.ndim == 1 and dims == (field,):
                    values[field], sizes[field] = value, len(value)
                    continue
            values[field] = _conform_to_spec(name, spec, value, sizes)
        for feature_spec in self._shape_specs:
            values[feature_spec.spec.name] = feature_spec.decode_field(
                features.pop(feature_spec.name, []), sizes
            )
        for spec in self._index_specs:
            check_indices(spec, values[spec.name], sizes)
        for name, value in features.items():
            if len(value):
                raise UnreadableError(_format_mismatch(name, "is here", "none"))
        return unchecked_graph(self._schema, sizes, values)


def _count_sets(feature_spec: FeatureSpec) -> int:
    return len(set(feature_spec.spec.sets))


def _conform_to_spec(name: str, spec: FieldSpec, value: Any, sizes: dict[str, int]) -> Any:
    if value is None or not (len(value) if type(value) is list else value.size):
        value = _create_empty_value(spec, value)
    dtype, shape = _get_signature(value)
    if dtype != spec.dtype:
        raise UnreadableError(f"feature {name!r} is {dtype}, but elsewhere {spec.dtype}")
    _update_sizes(name, spec, shape, sizes)
    return list(map(bytes, value)) if spec.is_string else value


def _update_sizes(
    name: str, spec: FieldSpec, shape: tuple[int, ...], sizes: dict[str, int]
) -> None:
    dims = spec.dims or ((1,) if spec.is_string else ())
    for dim, length in zip(dims, shape, strict=False):
        if isinstance(dim, str) and sizes[dim] < 0:
            sizes[dim] = length
    if shape != tuple([sizes[dim] if isinstance(dim, str) else dim for dim in dims]):
        raise UnreadableError(_format_mismatch(name, f"has shape {list(shape)}", str(spec)))


def _format_mismatch(name: str, actual: str, expected: str) -> str:
    return (
        f"feature {name!r} {actual}, but the sampled records had {expected}. Pass "
        f"features={{{name!r}: {RAGGED!r}}}, or remove the text index to have all records surveyed"
    )


def _create_empty_value(spec: FieldSpec, value: Any) -> Any:
    """Return an empty value of the field's type, for an absent or empty feature."""
    if spec.is_string:
        return []
    shape = getattr(value, "shape", ())
    if len(shape) != len(spec.dims):
        shape = (0, *[0 if isinstance(dim, str) else dim for dim in spec.dims[1:]])
    return np.empty(shape, get_numpy_dtype(spec.dtype))


def _infer_specs(
    names: set[str],
    records: list[dict[str, Signature]],
    feature_options: Mapping[str, Any],
    shares_sets: bool,
) -> Iterable[tuple[str, FieldSpec]]:
    sets: dict[Any, str] = {}
    for name in sorted(names, key=lambda name: (len(name) if shares_sets else 0, name)):
        dtype, shapes = _unify_signatures(name, [record.get(name) for record in records])
        axes = list(zip(*shapes, strict=True))
        varying_axes = [axis for axis, lengths in enumerate(axes) if len(set(lengths)) > 1]
        dims: list[str | int] = list(shapes[0])
        field = escape_reserved_name(name)
        if feature_options.get(name) == RAGGED:
            varying_axes.append(0)
        for axis in range(min(max(varying_axes, default=-1) + 1, len(dims))):
            set_name = f"{field}_axis{axis}" if axis else field
            dims[axis] = (
                sets.setdefault(axes[axis], set_name if sets else "node")
                if shares_sets
                else set_name
            )
        yield name, FieldSpec(field, dtype, () if (dtype, dims) == ("bytes", [1]) else tuple(dims))


def _unify_signatures(
    name: str, signatures: list[Signature | None]
) -> tuple[str, list[tuple[int, ...]]]:
    """Return the feature's dtype and its shape in each record. An absent feature has 0 rows."""
    present = [signature for signature in signatures if signature]
    informative = [signature for signature in present if all(signature[1])] or present[:1]
    kinds = sorted({(dtype, len(shape)) for dtype, shape in informative})
    if len(kinds) > 1:
        description = " and ".join(f"{dtype} with {axes} axes" for dtype, axes in kinds)
        raise GraphRecordError(f"Feature {name!r} differs between records: it is {description}.")
    dtype, shape = informative[0]
    if not shape and len(present) < len(signatures):
        raise GraphRecordError(f"Feature {name!r} is a single value that some records lack.")
    shapes = [
        signature[1] if signature and len(signature[1]) == len(shape) else None
        for signature in signatures
    ]
    return dtype, [
        (0, *shape[1:]) if record_shape is None else record_shape for record_shape in shapes
    ]
