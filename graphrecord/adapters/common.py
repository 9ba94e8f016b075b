"""Helpers shared by the adapters: node and edge types, and `over=` parsing."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from graphrecord.errors import GraphRecordError
from graphrecord.model.graph_builder import Axes
from graphrecord.model.schema import FieldSpec, Schema

EdgeType = tuple[str, str, str]
Over = Mapping[str, str | Sequence[str | None]] | None


class SetOptionError(GraphRecordError):
    """`over=` or `into=` is missing or wrong. The converter adds the names of its own options."""


def to_torch_value(spec: FieldSpec, value: Any) -> Any:
    """Convert a field's value for a torch library. Writable contiguous arrays are not copied."""
    from graphrecord.adapters.tensors import to_tensor  # Lazy: Spektral does not need torch.

    if isinstance(value, np.ndarray):
        value = to_tensor(np.require(value, requirements=("C", "W")))
    return value.long() if spec.into else value


def get_pointer_key(name: str) -> str:
    """Return the key of a disjoint Batch that holds the offsets of set or pair field `name`."""
    return "ptr" if name == "node" else f"{name}_ptr"


def get_edge_set_name(edge_type: EdgeType) -> str:
    if any("__" in part or "." in part for part in edge_type):
        raise GraphRecordError(f"Edge type {edge_type} has '__' or '.' in a name. Rename it.")
    return "__".join(edge_type)


def get_node_set_name(node_type: str) -> str:
    if "__" in node_type or "." in node_type:
        raise GraphRecordError(f"Node type {node_type!r} has '__' or '.' in its name. Rename it.")
    return node_type


class Types(NamedTuple):
    """A schema's sets as node and edge types. A set with "." in its name is neither."""

    heterogeneous: bool
    nodes: tuple[str, ...]
    edges: dict[str, EdgeType]  # Keyed by set name.
    edge_index_fields: dict[str, str]  # For each edge set, the name of its [2, E] edge index field.

    def locate_field(self, spec: FieldSpec) -> tuple[str | None, str]:
        """Return the node or edge set that owns field `spec` (or None) and its attribute name."""
        owners = (*self.nodes, *self.edges)
        owner = spec.sets[0] if spec.sets and spec.sets[0] in owners else None
        if owner and self.edge_index_fields.get(owner) == spec.name:
            return owner, "edge_index"
        prefix, _, rest = spec.name.partition(".")
        if self.heterogeneous and rest and prefix in owners:
            return prefix, rest
        return owner, spec.name


def infer_types(schema: Schema) -> Types:
    nodes: tuple[str, ...] = ("node",) if "node" in schema.sets else ()
    has_types = any(name.count("__") == 2 for name in schema.sets)
    has_types |= any(name.startswith("node.") for name in schema)
    if (nodes and not has_types) or all("." in name for name in schema.sets):
        if "edge_index" not in schema:
            return Types(False, nodes, {}, {})
        return Types(False, nodes, {"edge": ("node", "edge", "node")}, {"edge": "edge_index"})
    edges: dict[str, EdgeType] = {}
    index_fields = {}
    for spec in sorted(schema.fields, key=lambda spec: not spec.name.endswith("edge_index")):
        if spec.set_axis and spec.dims[0] == 2 and "." not in (name := spec.sets[0]):
            source, target = spec.into[0], spec.into[-1]
            relation = name.removeprefix(f"{source}__").removesuffix(f"__{target}")
            if name not in edges:
                edges[name], index_fields[name] = (source, relation, target), spec.name
    for name in schema.sets:
        if name not in edges and len(parts := name.split("__")) == 3 and "." not in name:
            edges[name] = (parts[0], parts[1], parts[2])  # fields= excluded its edge_index.
    nodes = tuple(name for name in schema.sets if name not in edges and "." not in name)
    return Types(True, nodes, edges, index_fields)


def parse_over(over: Over) -> dict[str, Axes]:
    """Convert `over=` to the axes that `Field` takes. "graph" means no set."""
    return {
        name: () if axes == "graph" else (axes,) if isinstance(axes, str) else tuple(axes)
        for name, axes in (over or {}).items()
    }


def require_known_names(
    argument: str, requested_names: Collection[str], known_names: Collection[str]
) -> None:
    if unknown := [name for name in requested_names if name not in known_names]:
        raise SetOptionError(
            f"{argument}= names {unknown}, but there are only {list(known_names)}."
        )


def make_ambiguity_error(
    name: str, choices: Collection[Axes], advice: str = ""
) -> GraphRecordError:
    choice_reprs = sorted(repr(c if len(c) > 1 else c[0] if c else "graph") for c in choices)
    return SetOptionError(
        f"Attribute {name!r} could run over {' or '.join(choice_reprs)}. "
        f"Say which, as in over={{{name!r}: {choice_reprs[-1]}}}{advice}."
    )
