"""Collate in-memory or stored graphs into a Batch."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from torch.utils.data import default_collate, get_worker_info

from graphrecord.adapters.tensors import reject_double_collation
from graphrecord.dataset_io.read.catalog import Catalog
from graphrecord.dataset_io.read.lazy_graph import find_unread_positions
from graphrecord.errors import GraphRecordError
from graphrecord.loading.batching.backends import NumpyBackend, TorchBackend
from graphrecord.loading.batching.batch import Batch
from graphrecord.loading.batching.layouts import assemble_batches, check_padded_size, choose_layout
from graphrecord.loading.batching.shared_memory import get_current_pool
from graphrecord.model.arrays import Array, check_indices, is_compiling, is_tensor
from graphrecord.model.columns import Columns, are_packed_indices_in_range, pack_graphs
from graphrecord.model.graph import Graph, conform_empty_fields, unify_roles
from graphrecord.threads import get_thread_count
from graphrecord.transforms.base import pack_arrays


def collate(graphs: Iterable[Graph], layout: str | None = None) -> Batch:
    """Combine `graphs` of one schema into a Batch. Tensors keep their dtype, device and gradients.

    `layout` is "disjoint" or "padded". By default it is that of the graphs' dataset, or else
    depends on the schema.
    """
    graphs = list(graphs)
    if not graphs:
        raise GraphRecordError("There are no graphs to collate.")
    if unread := find_unread_positions(graphs):
        catalog, positions = unread
        return _read_batch(catalog, np.array(positions), choose_layout(catalog.schema, layout))
    columns, backend = pack_in_memory(graphs, None)
    layout = choose_layout(columns.schema, layout or columns.schema.layout)
    return assemble_batches(columns, [columns.count], layout, backend)[0]


def is_standard_collate_fn(collate_fn: Any) -> bool:
    return collate_fn is default_collate or collate_fn is collate


def pack_in_memory(
    graphs: list[Graph], backend: NumpyBackend | None, keeps_tensors: bool = True
) -> tuple[Columns, NumpyBackend]:
    """Return the columns of `graphs` and their backend, which is torch's if they hold tensors."""
    graphs = _unify_schemas(graphs)
    schema = graphs[0].schema
    tensors = [value for graph in graphs for _, value in graph.items() if is_tensor(value)]
    if tensors and keeps_tensors:
        backend = TorchBackend(tensors[0].device)
    backend = backend or create_numpy_backend()
    if tensors and not keeps_tensors:
        columns = pack_arrays(graphs, schema, backend.allocate)
    else:
        columns = pack_graphs(graphs, schema, backend.concatenate)
    for spec in schema.fields:  # An array may have been changed in place since it was checked.
        column = columns.values[spec.name]
        if spec.into and (
            tensors or not are_packed_indices_in_range(spec, column, columns.sizes, len(graphs))
        ):
            for graph in graphs:
                check_indices(spec, graph[spec.name], graph.sizes)
    return columns, backend


def _read_batch(catalog: Catalog, positions: Array, layout: str) -> Batch:
    """Read the graphs at `positions` directly into a batch's buffers."""
    padded, backend = layout == "padded", create_numpy_backend()
    if padded:
        check_stored_padded_size(catalog, positions)
    columns = catalog.read_columns(positions, backend.allocate, backend.thread_count, padded)
    return assemble_batches(columns, [columns.count], layout, backend)[0]


def check_stored_padded_size(catalog: Catalog, positions: Array) -> None:
    """Raise, before any data is read, if these graphs make too large a padded batch."""
    if catalog.has_sizes:
        max_sizes = {name: int(sizes[positions].max()) for name, sizes in catalog.sizes.items()}
        check_padded_size(catalog.schema, len(positions), max_sizes)


def create_numpy_backend() -> NumpyBackend:
    worker = get_worker_info()
    thread_count = get_thread_count(worker.num_workers + 1 if worker else 1)
    return NumpyBackend(get_current_pool().allocate, thread_count)


def _unify_schemas(graphs: list[Graph]) -> list[Graph]:
    for index, graph in enumerate(graphs):
        if not isinstance(graph, Graph):
            if isinstance(graph, Batch):
                reject_double_collation()
            raise GraphRecordError(f"Item {index} is a {type(graph).__name__}, not a Graph.")
    first = graphs[0].schema
    if is_compiling():
        if not any(graph.schema.describe_difference(first) for graph in graphs):
            return graphs
    elif all(graph.schema is first or graph.schema == first for graph in graphs):
        return graphs
    reference_index = next((n for n, graph in enumerate(graphs) if all(graph.sizes.values())), 0)
    reference_schema = graphs[reference_index].schema
    graphs = unify_roles([conform_empty_fields(graph, reference_schema) for graph in graphs])
    for index, graph in enumerate(graphs):
        if difference := graph.schema.describe_difference(graphs[reference_index].schema):
            raise GraphRecordError(
                f"Graph {index} differs from graph {reference_index}: {difference}."
            )
    return graphs
