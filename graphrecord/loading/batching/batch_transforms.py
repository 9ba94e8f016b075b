"""Applies a built-in transform to a Batch, on the Batch's device."""

from typing import Any

import numpy as np
import torch

from graphrecord.adapters.common import get_pointer_key
from graphrecord.adapters.tensors import to_tensor
from graphrecord.errors import GraphRecordError
from graphrecord.loading.batching.backends import DeviceBackend
from graphrecord.loading.batching.batch import GRAPH_MASK, Batch
from graphrecord.loading.batching.collation import pack_in_memory
from graphrecord.loading.batching.layouts import assemble_batches
from graphrecord.model.arrays import compute_offsets, split_index_field, to_numpy
from graphrecord.model.columns import Columns, split_sequence
from graphrecord.model.lazy_columns import create_evaluator
from graphrecord.transforms.base import Transform, apply_transforms, draw_keys, transform_item
from graphrecord.transforms.workspace import Workspace


@transform_item.register
def _transform_batch(batch: Batch, transform: Transform, rng: Any) -> Batch:
    """The transform sees host copies of the fields that it reads. Derived fields are computed from
    the tensors themselves, so they stay on the device and carry gradients."""
    device = next(iter(batch.tensors().values())).device
    backend = DeviceBackend(device, lambda array: to_tensor(array.copy()).to(device))
    columns, layout = _extract_columns(batch, transform, backend)
    workspace = Workspace(columns, locate=lambda index: f"graph {index} of the batch")
    keys = draw_keys(rng, columns.count)
    # NumPy is faster on the CPU, and gives the same bits as for single graphs.
    defer = any(t.requires_grad or not t.is_cpu for t in batch.tensors().values())
    result = apply_transforms([(transform, 0)], workspace, keys, defer)
    evaluator = create_evaluator(backend)
    for name, tensor in columns.values.items():
        if name in workspace.host_copies:
            evaluator.set_result(workspace.host_copies[name], tensor)
        if getattr(tensor, "requires_grad", False) and isinstance(
            result.values.get(name), np.ndarray
        ):
            raise GraphRecordError(
                f"{transform!r} changes {name!r} outside autograd, and that tensor requires grad. "
                "Detach it, or apply the transform before the model does."
            )
    values = evaluator.map_values(result.values)
    return assemble_batches(result._replace(values=values), [result.count], layout, backend)[0]


def _extract_columns(
    batch: Batch, transform: Transform, backend: DeviceBackend
) -> tuple[Columns, str]:
    """The inverse of `assemble_batches`. Returns the columns and the layout."""
    if (schema := batch._schema) is None:
        raise GraphRecordError(
            f"{transform!r} needs the batch's schema, which was lost when the batch was rebuilt "
            "from its items. Apply it to the batch from the loader, or to a `batch.copy()`."
        )
    if GRAPH_MASK in batch and GRAPH_MASK not in schema:
        raise GraphRecordError(
            f"{transform!r} cannot keep static shapes. Apply it to collate(batch.unbatch())."
        )
    if unknown := batch._find_added_keys(schema):
        raise GraphRecordError(
            f"{transform!r} cannot tell how to transform the added key {unknown[0]!r}. Remove it "
            "from the batch first, or make it a field with batch.unbatch and collate."
        )
    if not all(get_pointer_key(name) in batch for name in schema.sets):
        return pack_in_memory(batch.unbatch(), None)[0], "padded"
    schema = schema.select([name for name in schema if name in batch])
    sizes = {name: np.diff(to_numpy(batch[get_pointer_key(name)])) for name in schema.sets}
    values = {name: batch[name] for name in schema}
    for spec in schema.fields:
        counts = sizes[spec.sets[0]] if spec.sets else np.ones(batch.num_graphs, np.int64)
        if spec.is_string and spec.sets:
            values[spec.name] = split_sequence(batch[spec.name], counts.tolist())
        elif spec.into:
            local_indices = batch[spec.name].clone()
            for part, target in split_index_field(spec, local_indices):
                starts = compute_offsets(sizes[target])[:-1]
                backend.offset_indices(part, spec.set_axis, counts, -starts)
            values[spec.name] = local_indices.to(getattr(torch, spec.dtype))
    return Columns(schema, batch.num_graphs, sizes, values), "disjoint"
