"""Conversion to and from DGL. DGL layers mutate their graph, so each call returns a new one."""

import shlex
import sysconfig
from collections.abc import Mapping
from typing import Any

import torch

from graphrecord.adapters.common import (
    get_edge_set_name,
    get_node_set_name,
    get_pointer_key,
    infer_types,
    to_torch_value,
)
from graphrecord.errors import GraphRecordError, import_extra
from graphrecord.model.graph import Field, Graph
from graphrecord.model.schema import FieldSpec, Schema

# DGL's wheel is tagged for Python 3.11, so pip installs it only with these options.
_INSTALL_COMMAND = (
    "pip install --no-deps --upgrade --python-version 3.11 "
    f"--target {shlex.quote(sysconfig.get_path('platlib'))} dgl==1.1.3"
)
dgl = import_extra("dgl", "dgl", _INSTALL_COMMAND)

_DEFAULT_NODE_TYPE, _DEFAULT_EDGE_TYPE = "_N", ("_N", "_E", "_N")
_EDGES_ONLY_SCHEMA = Schema(
    ("node", "edge"), (FieldSpec("edge_index", "int64", (2, "edge"), ("node", "node")),), {}
)


def to_dgl(graph: Graph) -> Any:
    return _build_graph(graph.schema, graph, graph.sizes)[0]


def batch_to_dgl(batch: Any, schema: Schema | None = None) -> Any:
    """Return the equivalent of `dgl.batch`. With `schema=None`, it has edges but no features."""
    schema = schema or _EDGES_ONLY_SCHEMA
    if missing := [
        key for key in (*schema, *map(get_pointer_key, schema.sets)) if key not in batch
    ]:
        raise GraphRecordError(
            f"This batch lacks {missing}. DGL needs a disjoint batch with edges, and for "
            "heterogeneous graphs their schema: batch.to_dgl(dataset.schema)."
        )
    counts = {name: batch[get_pointer_key(name)].diff() for name in schema.sets}
    dgl_graph, node_types, edge_types = _build_graph(
        schema, batch, {name: int(c.sum()) for name, c in counts.items()}
    )
    dgl_graph.set_batch_num_nodes({dgl_type: counts[name] for name, dgl_type in node_types.items()})
    dgl_graph.set_batch_num_edges({dgl_type: counts[name] for name, dgl_type in edge_types.items()})
    return dgl_graph


def _build_graph(
    schema: Schema, values: Graph | Any, sizes: dict[str, int]
) -> tuple[Any, Any, Any]:
    """Return the DGL graph, and the DGL type of each node set and of each edge set."""
    types = infer_types(schema)
    if not types.edge_index_fields:
        raise GraphRecordError("DGL needs edges, and there is no edge_index or field like it.")
    node_types = {name: name if types.heterogeneous else _DEFAULT_NODE_TYPE for name in types.nodes}
    edge_types = {
        n: types.edges[n] if types.heterogeneous else _DEFAULT_EDGE_TYPE
        for n in types.edge_index_fields
    }
    endpoints = {
        edge_types[name]: tuple(
            to_torch_value(schema[index_field], values[index_field]).contiguous()
        )
        for name, index_field in types.edge_index_fields.items()
    }
    dgl_graph = dgl.heterograph(
        endpoints, {dgl_type: sizes[name] for name, dgl_type in node_types.items()}
    )
    for spec in schema.fields:
        owner, key = types.locate_field(spec)
        if spec.sets != (owner,) or spec.is_string or spec.set_axis:
            continue
        if owner in node_types:
            dgl_graph.nodes[node_types[owner]].data[key] = to_torch_value(spec, values[spec.name])
        elif owner in edge_types:
            dgl_graph.edges[edge_types[owner]].data[key] = to_torch_value(spec, values[spec.name])
    return dgl_graph, node_types, edge_types


def from_dgl(graph: Any, context: Mapping[str, Any] | None = None) -> Graph:
    if not isinstance(graph, dgl.DGLGraph):
        raise GraphRecordError(f"Expected a DGLGraph, not {type(graph).__name__}.")
    if graph.is_block or graph.batch_size != 1:
        raise GraphRecordError("This is a DGL batch or block. Convert whole graphs: dgl.unbatch.")
    is_homogeneous = graph.ntypes == [_DEFAULT_NODE_TYPE] and graph.canonical_etypes == [
        _DEFAULT_EDGE_TYPE
    ]
    fields: dict[str, Field] = {}
    sizes = {}

    def add_field(owner: str, key: str, field: Field) -> None:
        name = key if is_homogeneous else f"{owner}.{key}"
        if name in fields:
            raise GraphRecordError(f"The name {name!r} is used for nodes and edges. Rename one.")
        fields[name] = field

    for dgl_type in graph.ntypes:
        name = "node" if is_homogeneous else get_node_set_name(dgl_type)
        sizes[name] = graph.num_nodes(dgl_type)
        for key, value in graph.nodes[dgl_type].data.items():
            add_field(name, key, Field(value, name))
    for dgl_type in graph.canonical_etypes:
        name, into = (
            ("edge", ("node", "node"))
            if is_homogeneous
            else (get_edge_set_name(dgl_type), dgl_type[::2])
        )
        endpoints = torch.stack(graph.edges(order="eid", etype=dgl_type))
        add_field(name, "edge_index", Field(endpoints, (None, name), into))
        for key, value in graph.edges[dgl_type].data.items():
            add_field(name, key, Field(value, name))
    return Graph(context=context, fields=fields, sizes=sizes)
