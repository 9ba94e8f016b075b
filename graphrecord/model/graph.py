"""Graph: named sets, and fields whose axes are indexed by them."""

import dataclasses
import reprlib
from collections.abc import Container, ItemsView, Iterator, KeysView, Mapping
from typing import Any

import numpy as np

from graphrecord.errors import GraphRecordError, escape_unprintable
from graphrecord.model.arrays import check_indices, get_numpy_dtype
from graphrecord.model.derivations import (
    DERIVATION_FIELDS,
    describe_missing_field,
    find_computed_fields,
    remove_labels,
    unify_labels,
)
from graphrecord.model.edits import extract_subgraph
from graphrecord.model.graph_builder import Field, Fields, GraphBuilder
from graphrecord.model.interop import Interop
from graphrecord.model.roles import EDGE_SETTINGS, ROLES, forget_fields
from graphrecord.model.schema import FieldSpec, Schema
from graphrecord.model.values import (
    create_field_error,
    is_bitwise_equal,
    is_cast_of,
    normalize_value,
)
from graphrecord.torch_internals import pending_collations, register_pending_collations

__all__ = ["Field", "Graph", "as_field", "conform_empty_fields", "unchecked_graph", "unify_roles"]


class Graph(Interop):
    """A validated collection of fields. Arrays and tensors are stored without copying.

    It is not a Mapping, because `default_collate` would stack one without offsetting its edges.

    Args:
        nodes: Fields of shape [nodes, ...], by name.
        edge_index: A [2, edges] integer array, or a SciPy sparse adjacency matrix.
        edges: Fields of shape [edges, ...], by name. Requires `edge_index`.
        pairs: Fields of shape [nodes, nodes, ...], by name.
        context: Graph-level fields, by name.
        num_nodes: The node count, if no field determines it.
        fields: `Field` objects over any sets, by name.
        sizes: The sizes of sets that no field determines, by set name.
        metadata: String keys and values, which become part of the schema.
    """

    __slots__ = ("_values", "schema", "sizes")

    schema: Schema
    sizes: dict[str, int]
    _values: dict[str, Any]

    def __init__(
        self,
        nodes: Fields = None,
        edge_index: Any = None,
        edges: Fields = None,
        pairs: Fields = None,
        context: Fields = None,
        num_nodes: int | None = None,
        *,
        fields: Mapping[str, Field] | None = None,
        sizes: Mapping[str, int] | None = None,
        metadata: Mapping[str, str] | None = None,
    ) -> None:
        if pending_collations:  # torch may have been imported since graphrecord was.
            register_pending_collations()
        builder = GraphBuilder()
        builder.set_sizes(sizes)
        if num_nodes is not None:
            builder.set_size("node", num_nodes, "num_nodes")
        builder.add_fields("nodes", nodes, ("node",))
        if edge_index is not None:
            builder.add_edge_index(edge_index)
        elif edges:
            raise GraphRecordError("edges= needs edge_index= to define the edges.")
        builder.add_fields("edges", edges, ("edge",))
        builder.add_fields("pairs", pairs, ("node", "node"))
        builder.add_fields("fields", fields, None)
        builder.add_fields("context", context, ())
        self.schema, self.sizes, self._values = builder.build(metadata)

    @property
    def num_nodes(self) -> int:
        return sum([self.sizes[name] for name in self.schema.node_sets])

    @property
    def num_edges(self) -> int:
        return sum([self.sizes[name] for name in self.schema.edge_sets])

    def keys(self) -> KeysView[str]:
        return self._values.keys()

    def items(self) -> ItemsView[str, Any]:
        return self._values.items()

    def replace(self, /, **changes: Any) -> "Graph":
        """Return a Graph with `changes` applied by field name. None removes; a Field may add.

        A field keeps its role as it keeps its unit: if it gets plain values of the same width.
        New values in the built-in `x` or `edge_attr` lose their labels, and are never recomputed.
        """
        schema = _disown_replaced_fields(self.schema, self._values, changes)
        if all(
            _has_same_shape_and_dtype(self._values.get(name), value)
            for name, value in changes.items()
        ):
            for spec in schema.fields:
                if spec.into and spec.name in changes:
                    check_indices(spec, changes[spec.name], self.sizes)
            return unchecked_graph(schema, self.sizes, {**self._values, **changes})
        builder, redefined = GraphBuilder(), []
        for name, value in {**self._values, **changes}.items():
            old_spec = schema[name] if name in self._values else None
            if name == "edge_index" and old_spec is None and not isinstance(value, Field | None):
                builder.add_edge_index(value)
            elif value is not None or old_spec is None:
                builder.add_fields("fields", {name: as_field(name, value, old_spec)}, None)
            if (
                old_spec
                and name in changes
                and (
                    isinstance(value, Field | None)
                    or not _has_same_width(builder.specs[-1].item_shape, old_spec)
                )
            ):
                redefined.append(name)
        builder.sizes = {**self.sizes, **builder.sizes}
        if "edge_index" in self._values and not any("edge" in f.dims for f in builder.specs):
            del builder.sizes["edge"]
        return unchecked_graph(*builder.build(forget_fields(schema, redefined), schema.layout))

    def subgraph(self, kept: Any, over: str = "node") -> "Graph":
        """Return a Graph with only the `kept` members of the set `over`.

        `kept` is a mask, or indices in their new order. Edges, faces and other members that point
        to a dropped member are dropped too, and the remaining ones are reindexed.
        """
        parts = extract_subgraph(self.schema, self.sizes, self._values, kept, over)
        return unchecked_graph(self.schema, *parts)

    def __getitem__(self, name: str) -> Any:
        try:
            return self._values[name]
        except KeyError:
            raise KeyError(describe_missing_field(self.schema, name) or name) from None

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __eq__(self, other: object) -> bool:
        """Compare bit for bit, so a NaN equals itself."""
        if not isinstance(other, Graph):
            return NotImplemented
        return (
            not self.schema.describe_difference(other.schema)
            and self.sizes == other.sizes
            and all(is_bitwise_equal(value, other[name]) for name, value in self.items())
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return unchecked_graph, (self.schema, self.sizes, self._values)

    def __repr__(self) -> str:
        """One line for the graph and one per field, including scalar values."""
        sizes = ", ".join(f"{size:,} in {name}" for name, size in self.sizes.items())
        lines = [f"Graph({sizes})"]
        for spec in self.schema.fields:
            value = self._values[spec.name]
            lines.append(f"  {spec.name}: {spec}")
            if not spec.dims:
                lines[-1] += f" = {reprlib.repr(value) if spec.is_string else value}"
        return "\n".join(map(escape_unprintable, lines))


def unchecked_graph(schema: Schema, sizes: dict[str, int], values: dict[str, Any]) -> Graph:
    """Build a Graph without validation. Pickles refer to this function by name."""
    if pending_collations:
        register_pending_collations()
    graph = Graph.__new__(Graph)
    graph.schema, graph.sizes, graph._values = schema, sizes, values
    return graph


def conform_empty_fields(graph: Graph, schema: Schema) -> Graph:
    """Give zero-row fields the dtype and dims from `schema`, since `[]` specifies neither."""
    specs, values = list(graph.schema.fields), dict(graph.items())
    for index, graph_spec in enumerate(specs):
        if graph_spec.name in schema and 0 in [graph.sizes[name] for name in graph_spec.sets]:
            spec = schema[graph_spec.name]
            if (spec.over, spec.into) == (graph_spec.over, graph_spec.into):
                shape: Any = [graph.sizes.get(dim, dim) for dim in spec.dims]  # type: ignore[arg-type]
                specs[index] = graph_spec._replace(dtype=spec.dtype, dims=spec.dims)
                if spec.name in DERIVATION_FIELDS and "float" in spec.dtype:
                    specs[index] = spec  # No values tell whether these are computed or replaced.
                values[graph_spec.name] = (
                    [] if spec.is_string else np.empty(shape, get_numpy_dtype(spec.dtype))
                )
    new_schema = Schema(graph.schema.sets, tuple(specs), graph.schema.metadata, graph.schema.layout)
    return unchecked_graph(new_schema, graph.sizes, values)


def as_field(name: str, value: Any, old_spec: FieldSpec | None) -> Field:
    """Wrap `value` in a Field, keeping the parts of `old_spec` that still apply."""
    if isinstance(value, Field):
        keeps_sets = not value.over and not value.into
        return (
            value._replace(over=old_spec.over, into=old_spec.into)
            if old_spec and keeps_sets
            else value
        )
    if old_spec is None:
        raise create_field_error(
            name, "there is none to replace; add one as Field(values, over=...)"
        )
    if old_spec.is_string and isinstance(value, list) and not value:  # `[]` has no type of its own.
        value = np.empty(0, old_spec.dtype)
        return Field(value, old_spec.over, old_spec.into, old_spec.unit, old_spec.vocabulary)
    value, _, shape = normalize_value(name, value)
    # A vocabulary or unit may describe columns, so drop both if the item shape has changed.
    if not _has_same_width(shape[len(old_spec.over) :], old_spec):
        return Field(value, old_spec.over, old_spec.into)
    return Field(value, old_spec.over, old_spec.into, old_spec.unit, old_spec.vocabulary)


def unify_roles(graphs: list[Graph]) -> list[Graph]:
    """Return `graphs` with only the roles and edge settings that they all share.

    They differ if, for example, a function replaced `x` or the edges in only some of the graphs.
    """
    schemas = unify_labels([graph.schema for graph in graphs])
    keys = [k for k in (*ROLES, *EDGE_SETTINGS) if len({s.metadata.get(k) for s in schemas}) > 1]
    return [
        unchecked_graph(_remove_metadata(schema, keys), graph.sizes, graph._values)
        for graph, schema in zip(graphs, schemas, strict=True)
    ]


def _disown_replaced_fields(
    schema: Schema, values: dict[str, Any], changes: dict[str, Any]
) -> Schema:
    """Return `schema` without its record that graphrecord computed what `changes` replaces."""
    names = [name for name in changes if name in DERIVATION_FIELDS and name in values]
    if names := [name for name in names if schema[name].vocabulary]:
        computed = find_computed_fields(schema).intersection(names)
        schema = remove_labels(
            schema, [n for n in computed if not is_cast_of(changes[n], values[n])]
        )
    # An atom graph keeps its settings, because without them all of its edges would count as bonds.
    if (
        changes.get("edge_index") is not None
        and schema.metadata.get("nodes") == "residues"
        and not is_cast_of(changes["edge_index"], values.get("edge_index"))
    ):
        schema = _remove_metadata(schema, EDGE_SETTINGS)
    return schema


def _remove_metadata(schema: Schema, keys: Container[str]) -> Schema:
    metadata = {key: value for key, value in schema.metadata.items() if key not in keys}
    return dataclasses.replace(schema, metadata=metadata)


def _has_same_width(item_shape: tuple[int, ...], spec: FieldSpec) -> bool:
    return [n for n in item_shape if n != 1] == [n for n in spec.item_shape if n != 1]


def _has_same_shape_and_dtype(old: Any, new: Any) -> bool:
    if type(old) is not np.ndarray or type(new) is not np.ndarray:
        return False
    return (old.shape, old.dtype) == (new.shape, new.dtype)
