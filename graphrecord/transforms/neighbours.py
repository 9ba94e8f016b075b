"""Edges between points that are close in space or along a chain.

An edge array is int32 [2, E]: sources, then targets.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from graphrecord.model.arrays import Array
from graphrecord.model.columns import Allocate
from graphrecord.system.limits import require_memory
from graphrecord.threads import run_in_parallel

_WORKING_BYTES_PER_EDGE = 120
_MAX_STACKED_POINTS = 96  # Graphs up to this size are stacked, because call overhead dominates.
_MAX_BRUTE_FORCE_POINTS = 1200  # Up to this size, computing all pairwise distances is fastest.
_COLUMN_INDICES = np.arange(1 << 14)  # With more points than this, a k-d tree is as fast as tiling.
_COLUMN_MASK = len(_COLUMN_INDICES) - 1
_TILE_SIZE = 32  # Approximate number of nearby points that share one candidate set.
# A block of this size fits the CPU cache, and is too small for BLAS to start its own threads.
_DISTANCES_PER_BLOCK = 50_000
_QUERIES_PER_BLOCK = 2048
_MAX_FULL_SORT_LENGTH = 256  # Up to this row length, a full sort is faster than partitioning first.
_LEAF_SIZE = 32
# A matrix product gives squared distances with an error of about 2**-52 times a graph's squared
# extent. Up to this ratio of that to the squared point spacing, it is below float32's rounding.
_MAX_SQUARED_EXTENT_RATIO = 2.0**28
_MAX_SQUARED_SPACING = 16.0  # Caps the estimate, in case no two consecutive points are close.


def count_knn_edges(sizes: Array, k: int) -> Array:
    """Return the number of edges that `find_nearest_neighbours` gives graphs of these sizes."""
    edge_counts: Array = sizes * np.minimum(sizes - 1, k)
    return edge_counts


def find_nearest_neighbours(
    pos: Array, sizes: Array, k: int, allocate: Allocate = np.empty, thread_count: int = 1
) -> Array:
    """Return an edge to each point from its `k` nearest neighbours in its graph, nearest first.

    `sizes` has the number of points in each graph. Node indices are local to each graph.
    """
    edge_counts = count_knn_edges(sizes, k)
    require_edge_memory(int(edge_counts.sum()))
    edges = allocate((2, int(edge_counts.sum())), np.dtype(np.int32))
    starts, edge_starts = sizes.cumsum() - sizes, edge_counts.cumsum() - edge_counts
    left, right = _compute_distance_factors(pos, sizes)
    is_imprecise = _find_imprecise_graphs(right, sizes)
    targets = np.arange(sizes.max(initial=0), dtype=np.int32)[:, None]

    def get_graph_edges(graph: int) -> Array:
        first = edge_starts.item(graph)
        return edges[:, first : first + edge_counts.item(graph)].reshape(2, sizes.item(graph), -1)

    def search_graphs(graphs: list[int]) -> None:
        size, start = sizes.item(graphs[0]), starts.item(graphs[0])
        if size <= _MAX_STACKED_POINTS and not is_imprecise[graphs[0]]:
            keys = _select_smallest(
                _compute_stacked_distances(left, right, starts[graphs], sizes[graphs]), k
            )
            padded_edges = np.empty((len(graphs), 2, *keys.shape[1:]), np.int32)
            padded_edges[:, 0], padded_edges[:, 1] = keys, _COLUMN_INDICES[: keys.shape[1], None]
            padded_edges &= _COLUMN_MASK
            for graph_edges, padded in zip(map(get_graph_edges, graphs), padded_edges, strict=True):
                graph_edges[...] = padded[:, : graph_edges.shape[1], : graph_edges.shape[2]]
            return
        points, graph_edges = slice(start, start + size), get_graph_edges(graphs[0])
        graph_edges[1] = targets[:size]
        factors = None if is_imprecise[graphs[0]] else (left[points], right[:, points])
        if factors and size <= _MAX_BRUTE_FORCE_POINTS:
            _search_brute_force(*factors, graph_edges[0])
        else:
            _search_with_tree(pos[points], factors, graph_edges[0], thread_count)

    run_in_parallel(thread_count, search_graphs, _plan_tasks(sizes, is_imprecise))
    return edges


def _find_imprecise_graphs(right: Array, sizes: Array) -> list[bool]:
    """Flag the graphs that are too wide for `_compute_distance_factors`, as with a distant point.

    The shortest nonzero step between consecutive points estimates a graph's point spacing.
    """
    is_imprecise, graphs = np.zeros(len(sizes), bool), np.flatnonzero(sizes)
    ends = sizes.cumsum()[graphs]
    starts, steps = ends - sizes[graphs], np.square(right[:3, 1:] - right[:3, :-1]).sum(0)
    steps[steps == 0] = steps[ends - 1] = _MAX_SQUARED_SPACING
    limits = _MAX_SQUARED_EXTENT_RATIO * np.minimum.reduceat(steps, starts)
    is_imprecise[graphs] = np.maximum.reduceat(right[4, :-1], starts) > limits
    flags: list[bool] = is_imprecise.tolist()
    return flags


def _plan_tasks(sizes: Array, is_imprecise: list[bool]) -> list[list[int]]:
    """Group graph indices into tasks: small graphs of similar size together, and others alone."""
    tasks: list[list[int]] = []
    open_tasks: dict[int, list[int]] = {}
    for graph, size in enumerate(sizes.tolist()):
        if size > _MAX_STACKED_POINTS or is_imprecise[graph]:
            tasks.append([graph])
        elif size > 1:
            padded_size = _get_padded_size(size)
            if (
                padded_size not in open_tasks
                or len(open_tasks[padded_size]) * padded_size**2 > _DISTANCES_PER_BLOCK
            ):
                open_tasks[padded_size] = []
                tasks.append(open_tasks[padded_size])
            open_tasks[padded_size].append(graph)
    return tasks


def _get_padded_size(size: int) -> int:
    return size + -size % 16


def _compute_distance_factors(pos: Array, sizes: Array) -> tuple[Array, Array]:
    """Return [N + 1, 5] and [5, N + 1] matrices whose product has each graph's squared distances.

    The last point is padding: it is far from every point, including itself.
    """
    left, right = np.ones((2, 5, len(pos) + 1))
    points = right[:3, :-1]
    points[...] = pos.T
    # Subtract each graph's first point, so that squared lengths keep all of float32's precision.
    points -= points.take((sizes.cumsum() - sizes).repeat(sizes), 1)
    np.multiply(right[:3], -2, out=left[:3])
    left[3] = right[4] = np.square(right[:3]).sum(0)
    left[3, -1] = right[4, -1] = 1e300
    return left.T, right


def _compute_stacked_distances(left: Array, right: Array, starts: Array, sizes: Array) -> Array:
    """Return the squared distance matrices of several small graphs, padded to one size."""
    indices = _COLUMN_INDICES[: _get_padded_size(int(sizes[0]))]
    points = np.where(indices < sizes[:, None], starts[:, None] + indices, len(left) - 1)
    distances: Array = left.T.take(points, 1).transpose(1, 2, 0) @ right.take(points, 1).swapaxes(
        0, 1
    )
    distances[:, indices, indices] = np.inf
    return distances


def _iter_distance_blocks(left: Array, right: Array) -> Iterator[tuple[slice, Array]]:
    """Yield row blocks of the squared distance matrix in a reused buffer. The diagonal is inf."""
    size = len(left)
    block_count = -(-size * size // _DISTANCES_PER_BLOCK)
    rows_per_block = -(-size // block_count)
    buffer = np.empty((rows_per_block, size))
    for start in range(0, size, rows_per_block):
        rows = slice(start, start + rows_per_block)
        block = np.matmul(left[rows], right, out=buffer[: size - start])
        block.reshape(-1)[start :: size + 1] = np.inf
        yield rows, block


def _search_brute_force(left: Array, right: Array, nearest: Array) -> None:
    for rows, block in _iter_distance_blocks(left, right):
        nearest[rows] = _select_smallest(block, nearest.shape[1])
    nearest &= _COLUMN_MASK


def _select_smallest(distances: Array, k: int, sort: bool = True) -> Array:
    """Return each row's `k` smallest distances as int64 keys. Overwrites `distances`.

    The `_COLUMN_MASK` bits of a key hold its column index. Positive floats have the same order as
    their bit patterns, and sorting integers is many times faster than argsort.
    """
    keys = distances.view(np.int64)
    keys &= ~_COLUMN_MASK
    keys |= _COLUMN_INDICES[: keys.shape[-1]]
    if keys.shape[-1] > _MAX_FULL_SORT_LENGTH or not sort:
        keys.partition(k - 1)
        keys = keys[..., :k]
    if sort:
        keys.sort()
    return keys[..., :k]


def _search_with_tree(
    pos: Array, factors: tuple[Array, Array] | None, nearest: Array, thread_count: int
) -> None:
    """Search a k-d tree, after trying tiles if the distance `factors` are given."""
    k = nearest.shape[1]
    # A tree cannot split coincident points, so each query would scan all of them.
    candidates = _limit_duplicates(pos, max(k + 1, _LEAF_SIZE))
    tree, unresolved = build_kd_tree(pos.take(candidates, 0)), np.arange(len(pos))
    if factors and len(candidates) == len(pos):
        unresolved = tree.indices[_search_by_tiles(*factors, tree.indices, nearest, thread_count)]

    def query_tree(start: int) -> None:
        points = unresolved[start : start + _QUERIES_PER_BLOCK]
        matches = candidates.take(tree.query(pos[points], k + 1)[1])
        # With coincident points, a point may not be its own first match, or a match at all.
        is_other = matches != points[:, None]
        is_other[is_other.all(axis=1), -1] = False
        nearest[points] = matches[is_other].reshape(-1, k)

    run_in_parallel(thread_count, query_tree, list(range(0, len(unresolved), _QUERIES_PER_BLOCK)))


def _limit_duplicates(pos: Array, max_copies: int) -> Array:
    """Return the indices of the points, with only the first `max_copies` at any one position."""
    is_kept, sorted_x = np.ones(len(pos), bool), np.sort(pos[:, 0])
    if (sorted_x[max_copies:] == sorted_x[:-max_copies]).any():  # Much faster than the full sort.
        order = np.lexsort(pos.T)
        is_kept[order[max_copies:]] = (pos[order[max_copies:]] != pos[order[:-max_copies]]).any(1)
    return np.flatnonzero(is_kept)


def _search_by_tiles(
    left: Array, right: Array, order: Array, nearest: Array, thread_count: int
) -> Array:
    """Search each tile of nearby points only in a ball around it, which is faster than the tree.

    `order` is the point order of a balanced k-d tree, so repeated halving gives the tiles. Returns
    a mask, in that order, of the points that may have a nearer neighbour outside their ball.
    """
    size, k = nearest.shape
    ball_size = round((k ** (1 / 3) + 1.25 * _TILE_SIZE ** (1 / 3)) ** 3)
    is_unresolved = np.ones(size, bool)
    if not 2 * ball_size < size <= len(_COLUMN_INDICES):
        return is_unresolved
    bounds = np.array([0, size])
    while bounds[1] > 1.4 * _TILE_SIZE:
        bounds = np.sort([*bounds, *(bounds[:-1] + bounds[1:]) // 2])
    tiles = np.minimum(bounds[:-1, None] + np.arange(bounds[1] + 1), bounds[1:, None] - 1)
    left, columns = left.copy(), right.T.copy()
    tiles_per_block = max(1, 4 * _DISTANCES_PER_BLOCK // max(size, tiles.shape[1] * ball_size))

    def search_tiles(start: int) -> None:
        tile_indices = tiles[start : start + tiles_per_block]
        points = order[tile_indices]
        tile_factors = left[points]
        centres = tile_factors.mean(1, keepdims=True)
        centres[..., 3] = np.square(centres[..., :3] / 2).sum(-1)
        ball_keys = _select_smallest((centres @ right)[:, 0], ball_size, sort=False)
        candidates = ball_keys & _COLUMN_MASK
        nearest_keys = _select_smallest(
            tile_factors @ columns.take(candidates, 0).swapaxes(1, 2), k + 1
        )
        rows = np.arange(0, candidates.size, ball_size)[:, None, None]
        sources = candidates.take((nearest_keys & _COLUMN_MASK) + rows)
        nearest[points] = sources[..., 1:]
        search_radius = np.sqrt(np.abs(nearest_keys[..., -1].view(np.float64)))
        search_radius += np.linalg.norm(tile_factors[..., :3] - centres[..., :3], axis=-1) / 2
        is_inside = np.square(search_radius) * 1.001 < ball_keys[:, -1:].view(np.float64)
        is_unresolved[tile_indices] = ~is_inside | (sources[..., 0] != points)

    run_in_parallel(thread_count, search_tiles, list(range(0, len(tiles), tiles_per_block)))
    return is_unresolved


def build_kd_tree(pos: Array) -> Any:
    from scipy.spatial import KDTree  # Slow to import, and most proteins are too small to need it.

    return KDTree(pos, leafsize=_LEAF_SIZE)


def find_radius_neighbours(
    pos: Array, sizes: Array, radius: float, thread_count: int = 1
) -> list[Array]:
    """Return each graph's bidirectional edges within `radius`, sorted by target and then source."""
    left, right = _compute_distance_factors(pos, sizes)
    # Add a tolerance, so that rounding cannot keep only one edge of a pair at exactly `radius`.
    max_squared_distance = min(radius, 1e99) ** 2 * (1 + 1e-10)
    starts, is_imprecise = sizes.cumsum() - sizes, _find_imprecise_graphs(right, sizes)
    edges = [np.empty((2, 0), np.int32)] * len(sizes)

    def search_graphs(graphs: list[int]) -> None:
        size, start = int(sizes[graphs[0]]), int(starts[graphs[0]])
        points = slice(start, start + size)
        # Comparing distances costs half as much as selecting the smallest.
        if size > 2 * _MAX_BRUTE_FORCE_POINTS or is_imprecise[graphs[0]]:
            edges[graphs[0]] = make_bidirectional(find_close_pairs(pos[points], radius))
            return
        if size <= _MAX_STACKED_POINTS:
            is_close = (
                _compute_stacked_distances(left, right, starts[graphs], sizes[graphs])
                <= max_squared_distance
            )
        else:
            is_close = np.empty((1, size, size), bool)
            for rows, block in _iter_distance_blocks(left[points], right[:, points]):
                np.less_equal(block, max_squared_distance, out=is_close[0, rows])
        padded_size, flat_indices = is_close.shape[1], np.flatnonzero(is_close).astype(np.int32)
        flat_rows = flat_indices // padded_size
        task_edges = np.stack(
            [
                flat_indices - flat_rows * padded_size,
                flat_rows - flat_rows // padded_size * padded_size,
            ]
        )
        bounds = flat_rows.searchsorted(
            np.arange(len(graphs) + 1, dtype=np.int32) * padded_size
        ).tolist()
        for graph, (first, last) in zip(graphs, pairwise(bounds), strict=True):
            edges[graph] = task_edges[:, first:last]

    run_in_parallel(thread_count, search_graphs, _plan_tasks(sizes, is_imprecise))
    return edges


def find_close_pairs(pos: Array, radius: float) -> Array:
    """Return each pair of one graph's points within `radius` once, with the lower index first."""
    tree = build_kd_tree(pos)
    if len(pos) > _MAX_BRUTE_FORCE_POINTS:  # With fewer points, all pairs always fit in memory.
        sample = pos[:: len(pos) // 256]
        mean_neighbour_count = tree.query_ball_point(sample, radius, return_length=True).mean()
        require_edge_memory(int(mean_neighbour_count * len(pos)))
    pairs: Array = tree.query_pairs(radius, output_type="ndarray").T.astype(np.int32)
    return pairs


def find_sequence_pairs(starts_fragment: Array, max_separation: int) -> Array:
    """Return each pair of residues up to `max_separation` apart once, not across chain breaks."""
    fragment = np.cumsum(starts_fragment)
    max_separation = min(max_separation, int(np.bincount(fragment).max()) - 1)
    require_edge_memory(2 * max_separation * len(fragment))
    padded = np.pad(fragment, (0, max_separation))
    earlier = np.arange(len(fragment))[:, None]
    later = earlier + np.arange(1, max_separation + 1)
    is_same_fragment = padded[later] == padded[earlier]
    return np.stack([is_same_fragment.nonzero()[0], later[is_same_fragment]]).astype(np.int32)


def make_bidirectional(pairs: Array) -> Array:
    """Return two edges for each unique pair, sorted by target and then source."""
    keys = np.sort(_encode_edges(np.hstack([pairs, pairs[::-1]])))
    return _decode_edges(keys[np.diff(keys, prepend=-1) > 0])


def merge_edge_types(edge_arrays: list[Array]) -> tuple[Array, Array]:
    """Return the unique edges, sorted by target and then source, and their [E, types] mask.

    `edge_arrays` has one edge array for each of up to four edge types.
    """
    keys = np.sort(
        np.concatenate(
            [_encode_edges(edges) | type_index for type_index, edges in enumerate(edge_arrays)]
        )
    )
    is_new = np.diff(keys >> 2, prepend=-1) > 0
    edges = _decode_edges(keys[is_new])
    types = np.zeros((edges.shape[1], len(edge_arrays)), bool)
    types.reshape(-1)[(is_new.cumsum() - 1) * len(edge_arrays) + (keys & 3)] = True
    return edges, types


def find_edge_indices(merged_edges: Array, edges: Array) -> Array:
    """Return the index of each of `edges` in `merged_edges`, a result of `merge_edge_types`."""
    return _encode_edges(merged_edges).searchsorted(_encode_edges(edges))


def _encode_edges(edges: Array) -> Array:
    """Encode each edge as one int64 sort key, whose two low bits are zero."""
    source, target = edges.astype(np.int64, copy=False)
    keys: Array = target << 33 | source << 2
    return keys


def _decode_edges(keys: Array) -> Array:
    return np.stack([keys >> 2 & 0x7FFFFFFF, keys >> 33], dtype=np.int32)


def require_edge_memory(edge_count: int) -> None:
    advice = "Use fewer neighbours or a smaller radius."
    require_memory(edge_count * _WORKING_BYTES_PER_EDGE, f"A graph of {edge_count:,} edges", advice)
