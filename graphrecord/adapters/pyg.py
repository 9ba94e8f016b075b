"""Conversion to and from PyTorch Geometric."""

import copy
import functools
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from graphrecord.adapters.common import Over, get_pointer_key, to_torch_value
from graphrecord.adapters.pyg_classes import (
    Attribute,
    PygRules,
    combine_index_offsets,
    get_store,
)
from graphrecord.adapters.pyg_inference import AxisInference, Into, extract_contents
from graphrecord.adapters.tensors import to_tensor
from graphrecord.dataset_io.read.schema_compatibility import PYG_CONCATENATED_KEY
from graphrecord.errors import GraphRecordError, prefix_errors
from graphrecord.model.arrays import compute_offsets
from graphrecord.model.graph import Graph
from graphrecord.model.schema import FieldSpec, Schema


@functools.lru_cache(maxsize=64)
def _build_rules(
    sets: tuple[str, ...], fields: tuple[FieldSpec, ...], metadata: tuple[tuple[str, str], ...]
) -> tuple[PygRules, Any]:
    """Return the rules and an empty batch to copy: PyG defines a class for every new batch."""
    rules = PygRules(Schema(sets, fields, dict(metadata)))
    return rules, rules.create_data(batch=True)


def _get_rules(schema: Schema) -> tuple[PygRules, Any]:
    return _build_rules(schema.sets, schema.fields, tuple(schema.metadata.items()))


def to_pyg(graph: Graph) -> Any:
    rules, _ = _get_rules(graph.schema)
    data = rules.create_data()
    for spec, store, key, _ in rules.attributes.values():
        if spec.name in rules.counted:
            value = torch.tensor(graph.sizes[rules.counted[spec.name]])
        else:
            value = to_torch_value(spec, graph[spec.name])
        if len(spec.sets) > 1:
            value = value.flatten(0, len(spec.sets) - 1)
        get_store(data, store)[key] = value
    for name in rules.uncountable:
        get_store(data, rules.stores.get(name))["num_nodes"] = graph.sizes[name]
    return data


def batch_to_pyg(batch: Any) -> Any:
    """Wrap a disjoint batch's tensors in a PyG Batch, with the slice tables for unbatching."""
    rules, empty_batch = _get_rules(schema := batch._schema)
    # PyG keeps its tables on the host, and reading pointers back from a device would wait for it.
    tensors, device = batch, next(iter(batch.tensors().values()), torch.empty(0)).device
    if device.type != "cpu":
        batch = {**batch, **_compute_host_pointers(batch._sizes, schema)}
    pyg_batch, graph_count = copy.copy(empty_batch), tensors.num_graphs
    # NumPy-backed tensors transfer from a worker much faster than tensors that torch allocates.
    unit_offsets = to_tensor(np.arange(graph_count + 1))
    stores = {store._key: store for store in pyg_batch.stores}
    slices: dict[Any, Any] = {key: {} for key in stores}
    offsets: dict[Any, Any] = {key: {} for key in stores}
    for attribute in rules.attributes.values():
        spec, store, key, _ = attribute
        if spec.name in rules.counted:
            collated = (
                tensors[get_pointer_key(rules.counted[spec.name])].diff(),
                unit_offsets,
            )
        else:
            collated = _collate_attribute(attribute, batch, unit_offsets)
        stores[store][key], slices[store][key] = collated
        starts = {name: batch[get_pointer_key(name)][:-1] for name in set(spec.into)}
        offsets[store][key] = (
            combine_index_offsets(spec, [starts[name] for name in spec.into]) if spec.into else None
        )
    for name in rules.types.nodes:
        node_store, pointers = stores[rules.stores.get(name)], batch[get_pointer_key(name)]
        if name in rules.uncountable:
            node_store._num_nodes = pointers.diff().tolist()
            node_store["num_nodes"] = int(pointers[-1])
        node_store["ptr"] = tensors[get_pointer_key(name)]
        node_store["batch"] = (
            batch["batch"]
            if name == "node"
            else torch.repeat_interleave(node_store["ptr"].diff(), output_size=int(pointers[-1]))
        )
    for name in batch.keys() - schema:
        if name.endswith("_mask"):  # Of static shapes.
            pyg_batch[name] = batch[name]
    pyg_batch._num_graphs = graph_count
    pyg_batch._slice_dict = {**slices.pop(None), **slices}
    pyg_batch._inc_dict = {**offsets.pop(None), **offsets}
    return pyg_batch


def _compute_host_pointers(sizes: dict[str, Any], schema: Schema) -> dict[str, Any]:
    counts = dict(sizes)
    for spec in schema.fields:
        if len(spec.sets) > 1:
            counts[spec.name] = np.prod([sizes[name] for name in spec.sets], 0)
    return {get_pointer_key(name): to_tensor(compute_offsets(c)) for name, c in counts.items()}


def _collate_attribute(attribute: Attribute, batch: Any, unit_offsets: Any) -> tuple[Any, Any]:
    """Return a field's value as PyG collates it, and each graph's start offset in that value."""
    spec, value = attribute.spec, batch[attribute.spec.name]
    if not spec.sets:
        if attribute.axis is None or spec.is_string:
            return value, unit_offsets
        return value.flatten(0, 1), to_tensor(unit_offsets.numpy() * spec.dims[0])
    pointers = batch[get_pointer_key(spec.sets[0] if len(spec.sets) == 1 else spec.name)]
    if spec.is_string:
        return [value[a:b] for a, b in itertools.pairwise(pointers.tolist())], unit_offsets
    return value, pointers


def from_pyg(data: Any, over: Over = None, into: Into = None) -> Graph:
    inference = AxisInference(over, into)
    inference.add_graph(extract_contents(data))
    advice = ", or convert a dataset with Graph.from_pyg_dataset"
    return _convert_data(data, inference.resolve_fields(advice))


def from_pyg_dataset(
    dataset: Iterable[Any], over: Over = None, into: Into = None
) -> Iterator[Graph]:
    """Iterate `dataset` twice: immediately to infer each attribute's axes, then to convert."""
    if iter(dataset) is dataset:
        raise GraphRecordError("The dataset is read twice, so pass a list, not an iterator.")
    inference = AxisInference(over, into)
    for _ in _map_graphs(lambda data: inference.add_graph(extract_contents(data)), dataset):
        pass
    fields = inference.resolve_fields()
    return _map_graphs(lambda data: _convert_data(data, fields), dataset)


def _map_graphs(convert: Any, dataset: Iterable[Any]) -> Iterator[Any]:
    for index, data in enumerate(dataset):
        with prefix_errors(f"Graph {index:,}"):
            yield convert(data)


def _convert_data(data: Any, field_templates: Mapping[str, Any]) -> Graph:
    contents = extract_contents(data)
    if contents.values.keys() != field_templates.keys():
        raise GraphRecordError("The dataset returned different attributes when it was read again.")
    metadata = dict(contents.metadata)
    concatenated = {
        name
        for name, value in contents.values.items()
        if torch.is_tensor(value) and value.ndim
        if not field_templates[name].over
        and name not in contents.schema_fields
        and name not in contents.stacked_names
    }
    if concatenated:
        concatenated.update(json.loads(metadata.get(PYG_CONCATENATED_KEY, "[]")))
        metadata[PYG_CONCATENATED_KEY] = json.dumps(sorted(concatenated))
    fields = {
        name: field._replace(values=contents.values[name])
        for name, field in field_templates.items()
    }
    return Graph(fields=fields, sizes=contents.sizes, metadata=metadata)
