"""Split a batch back into graphs."""

from collections.abc import Mapping
from typing import Any

import torch

from graphrecord.adapters.common import get_pointer_key
from graphrecord.errors import GraphRecordError
from graphrecord.model.arrays import split_index_field
from graphrecord.model.graph import Field, Graph, as_field
from graphrecord.model.schema import FieldSpec, Schema


def unbatch(
    batch: Mapping[str, Any], schema: Schema, count: int, added: Mapping[str, Any]
) -> list[Graph]:
    """Return the first `count` graphs. `added` holds extra fields, in the layout of `batch`."""
    if missing := [name for name in schema if name not in batch and name != "edge_index"]:
        raise GraphRecordError(f"The batch lacks the schema's field {missing[0]!r}.")
    is_disjoint = all(get_pointer_key(name) in batch for name in schema.sets)
    splitter = _DisjointSplitter(batch, schema) if is_disjoint else _PaddedSplitter(batch, schema)
    specs = {spec.name: spec for spec in schema.fields}
    for name, added_field in added.items():
        if not isinstance(added_field, Field) or added_field.into:
            raise GraphRecordError(
                f'unbatch takes {name}=Field(values, over="node"), or over another set or none.'
            )
        sets = (
            (added_field.over,)
            if isinstance(added_field.over, str)
            else tuple(map(str, added_field.over))
        )
        if unknown := set(sets) - set(schema.sets):
            raise GraphRecordError(
                f"There is no set {unknown.pop()!r}. The sets are {schema.sets}."
            )
        if sets == ("edge",) and not is_disjoint and "edge_index" in schema:
            raise GraphRecordError(
                f'unbatch cannot add {name!r} over="edge", because a padded batch does not keep '
                'the order of the edges. Use layout="disjoint", or pass over=("node", "node") and '
                f"index the result with the stored edges: graph[{name!r}][tuple(edge_index)]."
            )
        specs[name] = FieldSpec(name, "", sets)
    values = {**batch, **{name: added_field.values for name, added_field in added.items()}}
    graphs = []
    for graph_index in range(count):
        fields = {}
        for name, spec in specs.items():
            graph_value = splitter.extract_field(spec, values, graph_index)
            if spec.into:
                graph_value = graph_value.to(getattr(torch, spec.dtype))
            is_added = name in added
            fields[name] = (
                added[name]._replace(values=graph_value)
                if is_added
                else as_field(name, graph_value, spec)
            )
        graphs.append(
            Graph(fields=fields, sizes=splitter.get_sizes(graph_index), metadata=schema.metadata)
        )
    return graphs


def _require_length(spec: FieldSpec, length: int, expected: int) -> None:
    if length != expected:
        raise GraphRecordError(
            f"Field {spec.name!r} has {length:,} rows, and the batch has {expected:,} for "
            f"{' and '.join(spec.sets) or 'its graphs'}."
        )


class _DisjointSplitter:
    def __init__(self, batch: Mapping[str, Any], schema: Schema) -> None:
        self._starts = {name: batch[get_pointer_key(name)].tolist() for name in schema.sets}

    def get_sizes(self, graph_index: int) -> dict[str, int]:
        return {
            name: starts[graph_index + 1] - starts[graph_index]
            for name, starts in self._starts.items()
        }

    def extract_field(self, spec: FieldSpec, values: Mapping[str, Any], graph_index: int) -> Any:
        value = values[spec.name]
        if not spec.sets:
            for starts in self._starts.values():
                _require_length(spec, len(value), len(starts) - 1)
            graph_value = value[graph_index]
        elif len(spec.sets) > 1:
            if get_pointer_key(spec.name) not in values:
                raise GraphRecordError(
                    f"A disjoint batch cannot split the pair field {spec.name!r}."
                )
            start, end = values[get_pointer_key(spec.name)][graph_index : graph_index + 2].tolist()
            graph_value = value[start:end].unflatten(
                0, [self.get_sizes(graph_index)[name] for name in spec.sets]
            )
        else:
            starts = self._starts[spec.sets[0]]
            _require_length(spec, value.shape[1] if spec.set_axis else len(value), starts[-1])
            rows = slice(starts[graph_index], starts[graph_index + 1])
            graph_value = value[:, rows] if spec.set_axis else value[rows]
        if spec.into:
            graph_value = graph_value.clone()
            for part, target in split_index_field(spec, graph_value):
                part -= self._starts[target][graph_index]
        return graph_value


class _PaddedSplitter:
    def __init__(self, batch: Mapping[str, Any], schema: Schema) -> None:
        self._edge_indices = (
            [a.nonzero().T for a in batch["adj"]] if "edge_index" in schema else None
        )
        masked = [name for name in schema.sets if f"{name}_mask" in batch]
        self._masks = {name: batch[f"{name}_mask"] for name in masked}
        self._counts = {name: mask.sum(1).tolist() for name, mask in self._masks.items()}

    def get_sizes(self, graph_index: int) -> dict[str, int]:
        return {name: counts[graph_index] for name, counts in self._counts.items()}

    def extract_field(self, spec: FieldSpec, values: Mapping[str, Any], graph_index: int) -> Any:
        if self._edge_indices is not None and spec.name == "edge_index":
            return self._edge_indices[graph_index]
        for mask in self._masks.values():
            _require_length(spec._replace(dims=()), len(values[spec.name]), len(mask))
        graph_value = values[spec.name][graph_index]
        if self._edge_indices is not None and spec.sets == ("edge",):
            if spec.is_string:
                raise GraphRecordError(f"A padded batch has lost which edges {spec.name!r} is for.")
            graph_value = graph_value[tuple(self._edge_indices[graph_index])]
            return graph_value.T if spec.set_axis else graph_value
        if spec.is_string or not spec.sets:
            return graph_value
        for axis, name in enumerate(spec.sets, spec.set_axis):
            _require_length(spec, graph_value.shape[axis], self._masks[name].shape[1])
        return graph_value[
            (
                *[slice(None)] * spec.set_axis,
                *[slice(self._counts[s][graph_index]) for s in spec.sets],
            )
        ]
