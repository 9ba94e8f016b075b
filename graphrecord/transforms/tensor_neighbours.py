"""The nearest-neighbour search for tensors. It reads no value, so it never waits for a GPU."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from graphrecord.model.arrays import Array, compute_offsets, get_namespace, promote_to_float32
from graphrecord.model.lazy_columns import ArrayContext

MAX_POINTS = 1 << 15  # The search compares all pairs. For larger graphs, a k-d tree is faster.
_DISTANCES_PER_BLOCK = 1 << 25  # Bounds the working memory, whatever the graph size.
_MIN_DISTANCES_PER_BLOCK = 1 << 22  # A smaller block costs less than launching its kernels.


def find_nearest_neighbours(context: ArrayContext, pos: Any, sizes: Array, k: int) -> Any:
    """The counterpart of `neighbours.find_nearest_neighbours`."""
    torch, starts = get_namespace(pos), compute_offsets(sizes)
    k = min(k, int(sizes.max(initial=1)) - 1)
    degrees = np.clip(sizes - 1, 0, k)
    edges = context.allocate((2, int(sizes @ degrees)), np.dtype(np.int32))
    if not k:
        return edges
    nearest = find_neighbour_rows(context, pos, sizes, k)
    node_degrees, graph_starts = degrees.repeat(sizes), starts[:-1].repeat(sizes)
    targets = context.repeat(np.arange(len(pos)), node_degrees)
    ranks = torch.arange(len(targets), device=pos.device)
    ranks -= context.upload(compute_offsets(node_degrees))[targets]
    edges[0], edges[1] = nearest[targets, ranks], targets - context.upload(graph_starts)[targets]
    return edges


def find_neighbour_rows(context: ArrayContext, pos: Any, sizes: Array, k: int) -> Any:
    """Return int32 [points, k] neighbours. Entries beyond a graph's other points are undefined."""
    torch, starts = get_namespace(pos), compute_offsets(sizes)
    # Padding refers to one extra point at infinity, which also receives the padding's results.
    pos = promote_to_float32(pos.detach())
    axes = torch.cat([pos, pos.new_full((1, 3), math.inf)]).T
    nearest = pos.new_empty((len(pos) + 1, k), dtype=torch.int32)
    for graphs in _group_by_size(sizes):
        columns = np.arange(max(int(sizes[graphs[0]]), k))
        is_point = columns < sizes[graphs, None]
        points = context.upload(np.where(is_point, starts[graphs, None] + columns, len(pos)))
        coordinates = axes[:, points]
        row_count = max(1, _DISTANCES_PER_BLOCK // is_point.size)
        for first in range(0, len(columns), row_count):
            rows = slice(first, first + row_count)
            nearest[points[:, rows]] = _search_rows(coordinates, rows, k)
    return nearest[:-1]


def _group_by_size(sizes: Array) -> Iterator[Array]:
    """Yield graph indices, largest graph first, in groups that are padded to one size."""
    order = np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes > 1)]
    while len(order):
        size = int(sizes[order[0]])
        similar_count = int(np.count_nonzero(sizes[order] * 3 > size * 2))
        count = max(similar_count, _MIN_DISTANCES_PER_BLOCK // size**2)
        yield order[:count]
        order = order[count:]


def _search_rows(coordinates: Any, rows: slice, k: int) -> Any:
    """Return int32 [graphs, rows, k] neighbours, from `coordinates`, [3, graphs, points]."""
    torch = get_namespace(coordinates)
    distances = None
    for axis in coordinates:
        squares = (axis[:, rows, None] - axis[:, None]).square_()
        distances = squares if distances is None else distances.add_(squares)
    assert distances is not None
    distances.diagonal(rows.start, 1, 2).fill_(math.inf)
    # Among equal distances at rank k, CUDA's `topk` takes the lowest indices, as the host does.
    nearest_distances, indices = distances.topk(k, largest=False, sorted=False)
    # Positive floats have the order of their bit patterns.
    keys = nearest_distances.float().view(torch.int32).long() << 32 | indices
    return keys.sort().values.int()
