"""TF-GNN's GraphTensor records, described by a graph_schema.pbtxt."""

import math
from collections import Counter
from typing import Any, NamedTuple

import numpy as np
from google.protobuf import text_format

from graphrecord.errors import GraphRecordError, MalformedError, UnreadableError
from graphrecord.external.dialect import (
    DetectionContext,
    Dialect,
    escape_reserved_name,
    sort_set_names,
)
from graphrecord.external.features import Record
from graphrecord.format.graph_schema_pb2 import GnnSchema
from graphrecord.model.arrays import check_indices, get_numpy_dtype
from graphrecord.model.graph import Graph, unchecked_graph
from graphrecord.model.schema import FieldSpec, Schema

_DTYPE_NAMES = {"string": "bytes", "half": "float16", "float": "float32", "double": "float64"}


class _Column(NamedTuple):
    """A flat feature and the field that it is decoded into."""

    key: str
    spec: FieldSpec
    row_set: str | None  # The set that its rows belong to; None for the context.
    width: int  # Values per member of that set.
    ragged_set: str | None = None  # For a row-lengths feature: the set whose size is their sum.


def detect_dialect(context: DetectionContext) -> Dialect | None:
    size_keys = [
        key for key in context.first_record.features if key.endswith(".#size") and "nodes/" in key
    ]
    if not size_keys or not (
        file := context.find_schema_file("graph_schema.pbtxt", "schema.pbtxt")
    ):
        return None
    try:
        text = file.content.decode("utf-8-sig")
        schema = text_format.Parse(text, GnnSchema(), True, allow_unknown_field=True)
    except (text_format.ParseError, UnicodeDecodeError) as error:
        raise GraphRecordError(f"{file.description} is not valid: {error}") from None
    for key in sorted(size_keys, key=len):
        prefix, _, node_set = key.removesuffix(".#size").partition("nodes/")
        if node_set in schema.node_sets:
            return _GraphTensorDialect(schema, prefix)
    raise GraphRecordError(
        f"{file.description} has the node sets {sorted(schema.node_sets)}, and the records have "
        f"{sorted(size_keys)}. Pass the matching schema file with schema= or --schema."
    )


class _GraphTensorDialect:
    def __init__(self, schema: GnnSchema, prefix: str) -> None:
        is_homogeneous = len(schema.node_sets) == 1 and len(schema.edge_sets) <= 1
        node_set_names = {
            name: "node" if is_homogeneous else escape_reserved_name(name)
            for name in sorted(schema.node_sets)
        }
        parts: list[tuple[str | None, str, GnnSchema.Part]] = [
            (set_name, f"{prefix}nodes/{name}.", schema.node_sets[name])
            for name, set_name in node_set_names.items()
        ]
        self._edge_indices: list[tuple[FieldSpec, _Column, _Column]] = []
        for name, part in sorted(schema.edge_sets.items()):
            if part.source not in node_set_names or part.target not in node_set_names:
                raise GraphRecordError(f"edge set {name!r} joins node sets that its schema lacks.")
            endpoints = (node_set_names[part.source], node_set_names[part.target])
            key_prefix = f"{prefix}edges/{name}."
            set_name = "edge" if is_homogeneous else f"{endpoints[0]}__{name}__{endpoints[1]}"
            edge_spec = FieldSpec(
                "edge_index" if is_homogeneous else f"{set_name}.edge_index",
                "int64",
                (2, set_name),
                endpoints,
            )
            endpoint_spec = FieldSpec(edge_spec.name, "int64", (set_name,))
            source, target = (
                _Column(key_prefix + end, endpoint_spec, set_name, 1)
                for end in ("#source", "#target")
            )
            self._edge_indices.append((edge_spec, source, target))
            parts.append((set_name, key_prefix, part))
        self._size_keys = {
            set_name: f"{key_prefix}#size" for set_name, key_prefix, _ in parts if set_name
        }
        parts.append((None, f"{prefix}context/", schema.context))
        name_counts = Counter(name for _, _, part in parts for name in part.features)
        self._columns: list[_Column] = []
        for row_set, key_prefix, part in parts:
            for name, item in sorted(part.features.items()):
                is_unqualified = not row_set or (is_homogeneous and name_counts[name] == 1)
                field = escape_reserved_name(name) if is_unqualified else f"{row_set}.{name}"
                self._columns += _build_columns(key_prefix + name, field, row_set, item)
        specs = (
            *[edge_spec for edge_spec, _, _ in self._edge_indices],
            *[column.spec for column in self._columns],
        )
        for spec in specs:
            if problem := spec.get_validation_error():
                raise GraphRecordError(f"its schema's feature {spec.name!r}: {problem}.")
        sets = [*self._size_keys, *[name for spec in specs for name in spec.sets]]
        self._schema = Schema(sort_set_names(sets), specs, {})
        if len(set(self._schema)) < len(specs):
            raise GraphRecordError(f"two features would share a field name: {list(self._schema)}.")

    def decode_graph(self, record: Record) -> Graph:
        features, values = record.features, {}
        sizes = dict.fromkeys(self._schema.sets, 0)
        for name, key in self._size_keys.items():
            size = features.get(key, ())
            if len(size) > 1:
                raise UnreadableError(f"it has {len(size)} components. Write one graph to a record")
            if len(size):
                if type(size) is list or size.dtype.kind != "i" or size[0] < 0:
                    raise MalformedError(f"feature {key!r} is not a size")
                sizes[name] = size.item()
        for edge_spec, *ends in self._edge_indices:
            values[edge_spec.name] = np.array([_read_column(end, features, sizes) for end in ends])
            check_indices(edge_spec, values[edge_spec.name], sizes)
        for column in self._columns:
            values[column.spec.name] = _read_column(column, features, sizes)
        return unchecked_graph(self._schema, sizes, values)


def _build_columns(
    key: str, field: str, row_set: str | None, item: GnnSchema.Item
) -> list[_Column]:
    """Return the row-lengths column of each ragged axis, followed by the values column."""
    kind = GnnSchema.Type.Name(item.dtype).removeprefix("DT_").lower()
    if kind == "invalid":
        raise GraphRecordError(f"its schema gives feature {key!r} no dtype.")
    columns: list[_Column] = []
    fixed_dims: list[int] = []

    def add_column(key: str, name: str, dtype: str, ragged_set: str | None = None) -> None:
        dims: tuple[str | int, ...] = (row_set, *fixed_dims) if row_set else tuple(fixed_dims)
        if dtype == "bytes" and len(dims) > 1:  # Text is a flat list.
            dims = (f"{name}.items",) if row_set else (math.prod(fixed_dims),)
        columns.append(
            _Column(key, FieldSpec(name, dtype, dims), row_set, math.prod(fixed_dims), ragged_set)
        )

    for axis, dim in enumerate(item.shape.dim, 1):
        if dim.size >= 0:
            fixed_dims.append(dim.size)
        else:
            inner_set = f"{field}.axis{axis}"
            add_column(f"{key}.d{axis}", f"{field}.d{axis}", "int64", inner_set)
            row_set, fixed_dims = inner_set, []
    add_column(key, field, _DTYPE_NAMES.get(kind, kind))
    return columns


def _read_column(column: _Column, features: dict[str, Any], sizes: dict[str, int]) -> Any:
    key, spec, row_set, width, ragged_set = column
    flat, count = features.get(key, ()), sizes[row_set] if row_set else 1
    if len(flat) != count * width:
        raise MalformedError(
            f"feature {key!r} has {len(flat):,} values, and its schema calls for {count * width:,}"
        )
    stored_kind = (
        "bytes" if type(flat) is list else "float" if len(flat) and flat.dtype.kind == "f" else ""
    )
    expected_kind = "bytes" if spec.is_string else "float" if "float" in spec.dtype else ""
    if len(flat) and stored_kind != expected_kind:
        raise UnreadableError(f"feature {key!r} does not hold the {spec.dtype} of its schema")
    if spec.is_string:
        if row_set:
            sizes[spec.sets[0]] = len(flat)
        return list(map(bytes, flat)) if spec.dims else bytes(flat[0])
    array = np.asarray(flat).astype(get_numpy_dtype(spec.dtype), copy=False)
    if ragged_set:
        if array.min(initial=0) < 0:
            raise MalformedError(f"feature {key!r} has a negative length")
        sizes[ragged_set] = sum(array.tolist())
    return array.reshape((count, *spec.dims[1:]) if row_set else spec.dims)
