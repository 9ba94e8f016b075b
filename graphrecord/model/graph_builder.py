"""Build a graph's schema and values, validating each field as it is added."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from graphrecord.errors import GraphRecordError, validate_integer
from graphrecord.model.arrays import check_indices, is_compiling
from graphrecord.model.schema import FieldSpec, Schema
from graphrecord.model.values import create_field_error, is_sparse, normalize_value

Axes = tuple[str | None, ...]
Fields = Mapping[str, Any] | None


class Field(NamedTuple):
    """A field's values and their description.

    Args:
        values: An array, a tensor, a scalar, a string, or a list.
        over: The set of each leading axis. `(None, "edge")` describes a [2, E] array.
        into: Makes this an index field: one target set for all entries, or one per row or column.
        unit: The unit of the values.
        vocabulary: The label of each integer code, in code order.
    """

    values: Any
    over: str | Sequence[str | None] = ()
    into: str | Sequence[str] = ()
    unit: str = ""
    vocabulary: Sequence[str] = ()


def _get_mapping_items(argument: str, mapping: Fields) -> Any:
    if mapping is None:
        return ()
    if not hasattr(mapping, "items"):
        raise GraphRecordError(f"{argument}= takes a dict, not {type(mapping).__name__}.")
    return mapping.items()


def _is_empty_list(row: Any) -> bool:
    return isinstance(row, list | tuple) and not row


def _as_tuple(names: Any) -> tuple[Any, ...]:
    return (names,) if isinstance(names, str) else tuple(names or ())


def _create_spec(*parts: Any) -> FieldSpec:
    spec = FieldSpec(*parts)
    if problem := spec.get_validation_error():
        raise create_field_error(spec.name, problem)
    return spec


# Caching lets graphs share spec objects, which also makes schema comparison fast.
_create_spec_cached = functools.lru_cache(maxsize=1024)(_create_spec)


class GraphBuilder:
    """A graph under construction. Each field is validated against the earlier ones."""

    def __init__(self) -> None:
        self._spec_factory = _create_spec if is_compiling() else _create_spec_cached
        self.specs: list[FieldSpec] = []
        self.values: dict[str, Any] = {}
        self.sizes: dict[str, int] = {}
        self.size_origins: dict[str, str] = {}

    def set_sizes(self, sizes: Fields) -> None:
        for name, size in _get_mapping_items("sizes", sizes):
            self.set_size(name, size, f"sizes[{name!r}]")

    def set_size(self, name: str, size: Any, origin: str) -> None:
        self._record_size(name, size if is_compiling() else validate_integer(origin, size), origin)

    def _record_size(self, name: str, size: int, origin: str) -> None:
        if name not in self.sizes:
            if not isinstance(name, str) or not name:
                raise GraphRecordError(f"{origin}: a set's name must be a string, not {name!r}.")
            self.sizes[name], self.size_origins[name] = size, origin
        elif size != self.sizes[name]:
            raise GraphRecordError(
                f"{origin} has {size:,} rows for set {name!r}, but {self.size_origins[name]} "
                f"gives it {self.sizes[name]:,}."
            )

    def add_fields(self, argument: str, fields: Fields, over: Axes | None) -> None:
        for name, value in _get_mapping_items(argument, fields):
            if not isinstance(value, Field):
                if over is None:
                    raise create_field_error(name, "fields= takes Field(values, over=...)")
                self.add_field(name, value, over)
                continue
            field_sets = _as_tuple(value.over)
            if field_sets and over is not None and field_sets != over:
                raise create_field_error(
                    name, f"over={field_sets} contradicts {argument}=; move it to fields="
                )
            if isinstance(value.vocabulary, dict | set | frozenset):
                raise create_field_error(name, "a vocabulary must be a list, indexed by code")
            description = _as_tuple(value.into), value.unit, tuple(value.vocabulary)
            if not all(isinstance(label, str) for label in (value.unit, *value.vocabulary)):
                raise create_field_error(
                    name, "a unit and the entries of a vocabulary must be strings"
                )
            self.add_field(name, value.values, field_sets if over is None else over, *description)

    def add_edge_index(self, edge_index: Any) -> None:
        weights = None
        if is_sparse(edge_index):
            entries = edge_index.tocoo()
            if len(entries.shape) != 2:
                raise create_field_error("edge_index", "a sparse adjacency must have two axes")
            for length in entries.shape:
                self._record_size("node", length, "The sparse edge_index")
            is_nonzero = entries.data != 0  # Block and diagonal formats store zeros.
            edge_index = np.array([entries.row[is_nonzero], entries.col[is_nonzero]], np.int64)
            weights = entries.data[is_nonzero]
        elif isinstance(edge_index, list | tuple) and all(
            _is_empty_list(row) for row in edge_index
        ):
            edge_index = np.empty((2, 0), np.int64)
        edge_index, _, shape = normalize_value("edge_index", edge_index)
        if len(shape) != 2 or shape[0] != 2:
            raise create_field_error(
                "edge_index", f"its shape is {list(shape)}, and must be [2, E]"
            )
        self.add_field("edge_index", edge_index, (None, "edge"), ("node", "node"))
        if weights is not None:
            self.add_field("edge_weight", weights, ("edge",))

    def add_field(
        self,
        name: str,
        raw_value: Any,
        over: Axes,
        into: tuple[str, ...] = (),
        unit: str = "",
        vocabulary: tuple[str, ...] = (),
    ) -> None:
        if name in self.values:
            raise create_field_error(name, "the name is repeated")
        value, dtype, shape = normalize_value(name, raw_value)
        if len(shape) < len(over):
            raise create_field_error(
                name, f"its shape {list(shape)} has too few axes to run over {over}"
            )
        dims: list[str | int] = list(shape)
        for axis, set_name in enumerate(over):
            if set_name is not None:
                self._record_size(set_name, shape[axis], f"Field {name!r}")
                dims[axis] = set_name
        self.specs.append(self._spec_factory(name, dtype, tuple(dims), into, unit, vocabulary))
        self.values[name] = value

    def build(
        self, metadata: Fields, layout: str | None = None
    ) -> tuple[Schema, dict[str, int], dict[str, Any]]:
        for spec in self.specs:
            if spec.name in ("batch", "ptr") and "node" in self.sizes:
                raise create_field_error(spec.name, "the name is reserved for batches")
            for target in spec.into:
                if target not in self.sizes:
                    argument = "num_nodes=" if target == "node" else "sizes="
                    cause = f"no field gives the size of set {target!r}; pass {argument}"
                    raise create_field_error(spec.name, cause)
            if spec.into:
                check_indices(spec, self.values[spec.name], self.sizes)
        metadata_dict = dict(_get_mapping_items("metadata", metadata))
        for key, value in metadata_dict.items():
            if not isinstance(key, str) or not isinstance(value, str):
                raise GraphRecordError(f"metadata= takes strings, not {key!r}: {value!r}.")
        standard_sets = [name for name in ("node", "edge") if name in self.sizes]
        sets = (*standard_sets, *sorted([name for name in self.sizes if name not in standard_sets]))
        sizes = {name: self.sizes[name] for name in sets}
        return Schema(sets, tuple(self.specs), metadata_dict, layout), sizes, self.values
