"""Nearest neighbours as LazyColumns: as an edge list, or as one row for each node."""

from functools import partial
from typing import Any

import numpy as np

from graphrecord.model.arrays import Array, compute_offsets, is_tensor
from graphrecord.model.derivations import NEIGHBOUR_FIELDS
from graphrecord.model.lazy_columns import ArrayContext, LazyColumn, put_rows
from graphrecord.transforms import neighbours, tensor_neighbours
from graphrecord.transforms.vectors import find_present_nodes, get_node_positions
from graphrecord.transforms.workspace import Workspace

MAX_COORDINATE = 1e18  # Larger ones may overflow the float32 squared lengths of edges.


def find_knn_edges(workspace: Workspace, pos: Array, sizes: Array, k: int) -> tuple[Any, Array]:
    """Return the edges of `neighbours.find_nearest_neighbours`, and each graph's number of them."""
    edge_counts = neighbours.count_knn_edges(sizes, k)
    neighbours.require_edge_memory(int(edge_counts.sum()))
    return _defer_search(workspace, _search_edges, pos, sizes, k), edge_counts


def _defer_search(workspace: Workspace, search: Any, pos: Array, sizes: Array, k: int) -> Any:
    column = LazyColumn(partial(search, sizes, k), pos)
    fits_device = sizes.max(initial=0) <= tensor_neighbours.MAX_POINTS
    return column if fits_device else workspace.evaluate(column)


def _search_edges(sizes: Array, k: int, context: ArrayContext, pos: Any) -> Any:
    if is_tensor(pos):
        return tensor_neighbours.find_nearest_neighbours(context, pos, sizes, k)
    return neighbours.find_nearest_neighbours(pos, sizes, k, context.allocate, context.thread_count)


def _search_rows(sizes: Array, k: int, context: ArrayContext, pos: Any) -> Any:
    """Return int32 [points, k] graph-local neighbours. A short row is filled with its own point."""
    degrees, starts = np.clip(sizes - 1, 0, k), compute_offsets(sizes)
    rows = context.allocate((len(pos), k), np.dtype(np.int32))
    own_indices = (np.arange(len(pos)) - starts[:-1].repeat(sizes))[:, None]
    if is_tensor(pos):
        rows[...] = context.upload(own_indices)
        if width := int(degrees.max(initial=0)):
            nearest = tensor_neighbours.find_neighbour_rows(context, pos, sizes, width)
            ranks = context.upload(np.arange(width))
            is_valid = ranks < context.upload(degrees.repeat(sizes))[:, None]
            rows[:, :width] = nearest.where(is_valid, rows[:, :width])
        return rows
    sources = neighbours.find_nearest_neighbours(pos, sizes, k, np.empty, context.thread_count)[0]
    if len(sources) == rows.size:
        rows[...] = sources.reshape(rows.shape)
    else:
        rows[...] = own_indices
        rows[np.arange(k) < degrees.repeat(sizes)[:, None]] = sources
    return rows


def prepare_neighbour_rows(workspace: Workspace) -> tuple[Any, ...]:
    """Return `neighbour_index` and `neighbour_mask`, at the width that the schema gives them."""
    schema, sizes = workspace.schema, workspace.sizes["node"]
    (k,) = next(
        schema[name].item_shape
        for name in NEIGHBOUR_FIELDS.names
        if name in workspace and schema[name].vocabulary
    )
    pos, is_present = get_node_positions(workspace, MAX_COORDINATE)
    neighbours.require_edge_memory(len(pos) * k)
    if is_present is None:
        rows = _defer_search(workspace, _search_rows, pos, sizes, k)
        degrees = (sizes - 1).repeat(sizes)
    else:
        present, counts = find_present_nodes(workspace, is_present)
        own_indices = np.arange(len(pos)) - workspace.get_offsets("node")[:-1].repeat(sizes)
        rows = LazyColumn(
            _insert_masked_rows,
            _defer_search(workspace, _search_rows, pos[present], counts, k),
            compute_offsets(counts)[:-1].repeat(counts),
            present,
            own_indices.astype(np.int32),
        )
        degrees = (counts - 1).repeat(sizes) * is_present
    mask = np.ones((len(pos), k), bool)
    short_rows = np.flatnonzero(degrees < k)
    mask[short_rows] = np.arange(k) < degrees[short_rows, None]
    return rows, mask


def _insert_masked_rows(
    context: ArrayContext, rows: Any, graph_starts: Any, present: Any, own_indices: Any
) -> Any:
    """Convert `rows`, which cover only the nodes `present`, to rows and indices of all nodes."""
    result = context.allocate((len(own_indices), rows.shape[1]), np.dtype(np.int32))
    result[...] = own_indices[:, None]
    put_rows(result, present, own_indices[present][rows + graph_starts[:, None]])
    return result
