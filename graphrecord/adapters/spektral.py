"""Conversion to and from Spektral, which orders edge features by row-major adjacency entry."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.sparse

from graphrecord.adapters.common import (
    Over,
    make_ambiguity_error,
    parse_over,
    require_known_names,
)
from graphrecord.errors import GraphRecordError, import_extra
from graphrecord.model.arrays import Array, to_numpy
from graphrecord.model.graph import Field, Graph
from graphrecord.model.graph_builder import Axes
from graphrecord.model.values import is_sparse, normalize_value

spektral = import_extra("spektral.data", "spektral")

Names = str | Sequence[str] | None
_NODES, _EDGES, _PAIRS = ("node",), ("edge",), ("node", "node")


def to_spektral(
    graph: Graph, x: Names = None, a: str | None = None, e: Names = None, y: Names = None
) -> Any:
    if "node" not in graph.sizes:
        raise GraphRecordError('Spektral needs graphs with one set of nodes, named "node".')
    is_sparse_graph = "edge_index" in graph.schema
    features, _ = _concatenate_fields(graph, "x", x, "x", [_NODES])
    labels, _ = _concatenate_fields(graph, "y", y, "y", [(), _NODES])
    edge_features, over = _concatenate_fields(
        graph, "e", e, "edge_attr", [_EDGES, _PAIRS][not is_sparse_graph :]
    )
    if not is_sparse_graph:
        adjacency, _ = _concatenate_fields(graph, "a", a, "adj", [_PAIRS])
    else:
        weights, _ = _concatenate_fields(graph, "a", a, "edge_weight", [_EDGES])
        adjacency, order = _build_adjacency(graph, weights)
        if over == _EDGES:
            edge_features = edge_features[order]
        if edge_features is not None and not adjacency.data.all():
            raise GraphRecordError(
                "An edge has weight 0. Spektral would drop it and keep its features, which "
                "misplaces those of later edges. Remove such edges, or pass e=()."
            )
    if adjacency is not None and not is_sparse_graph:
        adjacency = _squeeze_weights(adjacency)
    return spektral.Graph(x=features, a=adjacency, e=edge_features, y=labels)


def _concatenate_fields(
    graph: Graph, argument: str, field_names: Names, default_name: str, allowed_axes: Sequence[Axes]
) -> tuple[Any, Axes | None]:
    """Return the fields `field_names` concatenated on one feature axis, and their sets."""
    if field_names is None:
        field_names = [default_name] if default_name in graph.schema else []
    names = [field_names] if isinstance(field_names, str) else list(field_names)
    require_known_names(argument, names, graph.keys())
    if not names:
        return None, None
    over, columns = graph.schema[names[0]].over, []
    for name in names:
        spec = graph.schema[name]
        if spec.is_string or spec.into or spec.over != over or over not in allowed_axes:
            raise GraphRecordError(
                f"Field {name!r} is {spec}, but {argument}= takes plain numbers that all run over "
                f"{' or '.join(map(str, allowed_axes))}."
            )
        value = to_numpy(graph[name])
        columns.append(
            value.reshape(*value.shape[: len(over)], np.prod(spec.item_shape, dtype=int))
        )
    # NumPy would promote float32 with integers to float64, but Keras computes in float32.
    float_dtypes = [column.dtype for column in columns if column.dtype.kind == "f"]
    return np.concatenate(columns, -1, dtype=np.result_type(*(float_dtypes or columns))), over


def _squeeze_weights(weights: Array) -> Array:
    if weights.shape[-1] != 1:
        raise GraphRecordError(f"a= takes one number per edge, not {weights.shape[-1]}.")
    return weights[..., 0]


def _build_adjacency(graph: Graph, weights: Array | None) -> tuple[Any, Array]:
    """Return the sparse adjacency matrix, and the edge indices in the order of its entries."""
    source, target = to_numpy(graph["edge_index"])
    order = np.lexsort((target, source))
    entries = np.ones(len(order), np.float32) if weights is None else _squeeze_weights(weights)
    if entries.dtype == np.float16 or entries.dtype.kind == "V":  # SciPy has no narrow floats.
        entries = entries.astype(np.float32)
    adjacency = scipy.sparse.csr_matrix((entries, (source, target)), (graph.sizes["node"],) * 2)
    if adjacency.nnz != len(order):
        raise GraphRecordError("Spektral's adjacency cannot hold a repeated edge. Merge repeats.")
    return adjacency, order


def from_spektral(graph: Any, over: Over = None) -> Graph:
    if not isinstance(graph, spektral.Graph):
        raise GraphRecordError(f"Expected Spektral's Graph, not {type(graph).__name__}.")
    extra_attributes = {key: graph[key] for key in graph.keys if key not in ("x", "a", "e")}
    declared = parse_over(over)
    require_known_names("over", declared, extra_attributes)
    fields = {} if graph.x is None else {"x": Field(graph.x, _NODES)}
    sizes = {} if graph.n_nodes is None else {"node": graph.n_nodes}
    adjacency, has_edge_rows = None, graph.e is not None and graph.e.ndim == 2
    if graph.a is not None:
        weights = graph.a if is_sparse(graph.a) else normalize_value("a", graph.a)[0]
        if is_sparse(weights) or has_edge_rows:
            adjacency = scipy.sparse.csr_matrix(weights, copy=True)
            adjacency.sum_duplicates()
            adjacency.eliminate_zeros()
            sizes["edge"] = adjacency.nnz
        else:
            fields["adj"] = Field(weights, _PAIRS)
    if graph.e is not None:
        fields["edge_attr"] = Field(graph.e, _EDGES if has_edge_rows else _PAIRS)
    for name, value in extra_attributes.items():
        axes = declared[name] if name in declared else _infer_axes(name, value, sizes)
        fields[name] = Field(value, axes)
    return Graph(edge_index=adjacency, fields=fields, sizes=sizes)


def _infer_axes(name: str, value: Any, sizes: dict[str, int]) -> Axes:
    """Spektral defines `y` as [labels] or [nodes, labels]. Users also write [nodes]."""
    shape = normalize_value(name, value)[2]
    sets = [s for s, size in sizes.items() if shape[:1] == (size,) and (name != "y" or s == "node")]
    if not sets:
        return ()
    if len(sets) == 1 and len(shape) > 1 and shape[0] != 1:
        return (sets[0],)
    raise make_ambiguity_error(name, [(), *[(s,) for s in sets]])
