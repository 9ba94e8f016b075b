"""The epoch plan: a pure function from sizes, seed, epoch and world size to batches.

An epoch puts the selected graphs in one order, independent of ranks and workers. An *epoch index*
is an index into that order; a *position* is an index into the stored order. Batches are ranges of
epoch indices, and are assigned to the ranks round-robin.
"""

import heapq
from bisect import bisect_right
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from graphrecord.errors import GraphRecordError
from graphrecord.loading.plan.packing import Budget, pack_batches
from graphrecord.model.arrays import Array
from graphrecord.randomness import Permutation, derive_key

_WINDOW_SIZE = 1 << 16  # Maximum number of graphs that are packed together.
_BUCKET_BATCHES = 32  # Number of batches whose graphs are sorted together.
_LOOKAHEAD_SIZE = 1 << 13


class PlanConfig(NamedTuple):
    """Settings that determine the batches and their order. `Schedule.get_identity` saves them."""

    shuffle: bool = False
    seed: int = 0
    batch_size: int | None = None
    max_nodes: int | None = None
    max_edges: int | None = None
    bucket: bool = False
    padded: bool = False
    drop_last: bool = False
    remainder: str = "keep"
    shuffle_block: int = 1  # Number of consecutive graphs that stay together when shuffling.

    @property
    def has_budget(self) -> bool:
        return bool(self.max_nodes or self.max_edges)

    @property
    def has_equal_steps(self) -> bool:
        """Whether all ranks take the same number of steps."""
        return self.is_batched or self.remainder != "keep"

    @property
    def is_batched(self) -> bool:
        return bool(self.batch_size) or self.has_budget


class Population(NamedTuple):
    """The graphs of an epoch. `selected` holds positions below `total`, or is None for all."""

    total: int
    selected: Array | None = None
    node_counts: Array | None = None  # Node count by position; needed for budgets and buckets.
    edge_counts: Array | None = None

    @property
    def size(self) -> int:
        return self.total if self.selected is None else len(self.selected)


class EpochPlan:
    """The order of one epoch. `starts` holds the first epoch index of each batch."""

    def __init__(self, population: Population, rules: PlanConfig, epoch: int) -> None:
        self.rules, self.size = rules, population.size
        self._key = derive_key(rules.seed, epoch)
        self._selected = population.selected
        if self._selected is not None and rules.shuffle and rules.shuffle_block > 1:
            self._selected = np.sort(self._selected)
        self._block_count = self.size // rules.shuffle_block
        self._permutation = Permutation(self._block_count, self._key) if rules.shuffle else None
        self._window_size = _WINDOW_SIZE
        # Offset by which grouping by size moved each epoch index within its window.
        self._displacements: Array | None = None
        self._cached_range = 0, np.empty(0, np.int64)
        self.starts: Sequence[int] = range(0, self.size, rules.batch_size or 1)
        if self.size and (rules.has_budget or rules.bucket):
            self._group_by_size(population)

    def get_positions(self, epoch_indices: Array) -> Array:
        if self._displacements is not None:
            offsets = epoch_indices % self._window_size
            epoch_indices = (
                epoch_indices
                - offsets
                + (offsets + self._displacements[epoch_indices]) % _WINDOW_SIZE
            )
        permuted = self._shuffle(epoch_indices)
        return permuted if self._selected is None else self._selected[permuted]

    def _shuffle(self, epoch_indices: Array) -> Array:
        block_size = self.rules.shuffle_block
        if self._permutation is None or block_size == 1:
            return epoch_indices if self._permutation is None else self._permutation[epoch_indices]
        block_indices, offsets = np.divmod(epoch_indices, block_size)
        in_full_block = block_indices < self._block_count  # A final partial block is not permuted.
        block_indices[in_full_block] = self._permutation[block_indices[in_full_block]]
        # Rotate the order, so that block boundaries and the partial block vary between epochs.
        rotation = derive_key(self._key, "turn") % max(self.size, 1)
        permuted: Array = (block_indices * block_size + offsets + rotation) % max(self.size, 1)
        return permuted

    def get_range_positions(self, start: int, end: int) -> Array:
        """Return the positions for epoch indices `start` to `end`, computed ahead in bulk."""
        first, cached = self._cached_range
        if not first <= start <= end <= first + len(cached):
            is_sequential = 0 <= start - first - len(cached) < _LOOKAHEAD_SIZE // 8
            stop = min(max(end, start + _LOOKAHEAD_SIZE * is_sequential), self.size)
            self._cached_range = first, cached = start, self.get_positions(np.arange(start, stop))
        return cached[start - first : end - first]

    def _group_by_size(self, population: Population) -> None:
        rules, nodes = self.rules, population.node_counts
        assert nodes is not None
        if rules.bucket:
            typical_size = min(_estimate_batch_size(population, rules), _WINDOW_SIZE)
            self._window_size = typical_size * min(_BUCKET_BATCHES, _WINDOW_SIZE // typical_size)
        # Unwritten zero pages use no memory, and a budget without buckets seldom reorders graphs.
        displacements, starts = np.zeros(self.size, np.uint16), []
        for first in range(0, self.size, self._window_size):
            positions = self.get_range_positions(first, min(first + self._window_size, self.size))
            identity = np.arange(len(positions))
            order = nodes[positions].argsort(kind="stable") if rules.bucket else identity
            budgets = _create_budgets(population, rules, positions[order])
            permuted, counts = pack_batches(budgets, may_reorder=rules.shuffle and not rules.bucket)
            # Both sorting and gap filling put the larger graphs last, so shuffle the batches.
            if rules.shuffle and (rules.bucket or (permuted != identity).any()):
                permuted, counts = _shuffle_batches(permuted, counts, derive_key(self._key, first))
            if (displacement := order[permuted] - identity).any():
                displacements[first : first + len(displacement)] = displacement % _WINDOW_SIZE
            starts.append(first + counts.cumsum() - counts)
        self._displacements, self._cached_range = displacements, (0, np.empty(0, np.int64))
        self.starts = np.concatenate(starts).data


def _create_budgets(population: Population, rules: PlanConfig, positions: Array) -> list[Budget]:
    budgets = []
    if rules.max_nodes and population.node_counts is not None:
        costs = population.node_counts[positions].astype(np.int64)
        budgets.append(Budget(costs, rules.max_nodes, rules.padded))
    if rules.max_edges and population.edge_counts is not None:
        budgets.append(Budget(population.edge_counts[positions].astype(np.int64), rules.max_edges))
    if rules.batch_size:
        budgets.append(Budget(np.ones(len(positions), np.int64), rules.batch_size))
    return budgets


def _estimate_batch_size(population: Population, rules: PlanConfig) -> int:
    sample = np.arange(0, population.size, -(-population.size // _WINDOW_SIZE))
    positions = sample if population.selected is None else population.selected[sample]
    budgets = _create_budgets(population, rules, positions)
    return max(1, min(int(b.limit / max(b.costs.mean(), 1)) for b in budgets))


def _shuffle_batches(permuted: Array, counts: Array, key: int) -> tuple[Array, Array]:
    """Shuffle all batches but the last, because `drop_last` expects a partial batch there."""
    full_count = len(counts) - 1
    batch_order = np.append(Permutation(full_count, key)[np.arange(full_count)], full_count)
    return permuted[batch_order.repeat(counts).argsort(kind="stable")], counts[
        batch_order.argsort()
    ]


class StepPlan:
    """The batches from epoch index `start` on, split so that all ranks have equal step counts."""

    start: int
    _batch_count: int

    def __init__(self, epoch: EpochPlan, world_size: int, start: int = 0) -> None:
        self._world_size, self._starts, self._end = world_size, epoch.starts, epoch.size
        self._set_start(start)
        rules = epoch.rules
        if rules.drop_last:
            if self._batch_count and not rules.has_budget:
                self._batch_count -= (
                    self._end - self._get_planned_start(self._batch_count - 1) != rules.batch_size
                )
            full_batch_count = self._batch_count - self._batch_count % world_size
            self._end = self._get_planned_start_or_end(full_batch_count, epoch.size)
            self._batch_count = full_batch_count
            if not full_batch_count and not start:
                raise GraphRecordError(
                    f"{epoch.size:,} graph(s) do not make a full batch for each of {world_size} "
                    "rank(s), so drop_last=True would drop them all."
                )
        # If a resumed epoch has too few graphs left for this world size, repeat earlier graphs.
        while self._end - self.start < self._batch_count + -self._batch_count % world_size:
            if not self.start:
                raise GraphRecordError(
                    f"{epoch.size:,} graph(s) in {self._batch_count:,} batch(es) cannot be split "
                    "so "
                    f"that {world_size} ranks take the same number of steps. Use larger batches, "
                    "drop_last=True, or let the DataLoader batch and choose remainder=."
                )
            self._set_start(self.start - 1)
        self._unsplit_count, self._tail_boundaries = self._split_tail(
            -self._batch_count % world_size
        )
        self.count = -(-self._batch_count // world_size)

    def _set_start(self, start: int) -> None:
        self.start = start
        self._first_batch = bisect_right(self._starts, start) - 1
        self._batch_count = len(self._starts) - self._first_batch if start < self._end else 0

    def _get_planned_start(self, batch: int) -> int:
        return max(self._starts[self._first_batch + batch], self.start)

    def _get_planned_start_or_end(self, batch: int, end: int) -> int:
        is_past_end = self._first_batch + batch >= len(self._starts) or self.start == end
        return end if is_past_end else self._get_planned_start(batch)

    def _split_tail(self, extra: int) -> tuple[int, list[int]]:
        """Split the largest of the last batches to add `extra` batches.

        Returns the number of unchanged batches, and the boundaries of the batches after them.
        """
        tail_count = min(self._world_size, self._batch_count) if extra else 0
        while (
            extra
            and self._end - self._get_planned_start(self._batch_count - tail_count)
            < tail_count + extra
        ):
            tail_count = min(2 * tail_count, self._batch_count)
        unsplit_count = self._batch_count - tail_count
        ranges = list(
            pairwise(
                [*map(self._get_planned_start, range(unsplit_count, self._batch_count)), self._end]
            )
        )
        part_counts = [1] * tail_count
        largest = [(float(start - end), -index) for index, (start, end) in enumerate(ranges)]
        heapq.heapify(largest)
        for _ in range(extra):
            index = -largest[0][1]
            part_counts[index] += 1
            heapq.heapreplace(
                largest, ((ranges[index][0] - ranges[index][1]) / part_counts[index], -index)
            )
        boundaries = [
            start + (end - start) * part // count
            for (start, end), count in zip(ranges, part_counts, strict=True)
            for part in range(count)
        ]
        return unsplit_count, [*boundaries, self._end]

    def _get_boundary(self, batch: int) -> int:
        return (
            self._get_planned_start(batch)
            if batch < self._unsplit_count
            else self._tail_boundaries[batch - self._unsplit_count]
        )

    def get_index_range(self, step: int, rank: int) -> tuple[int, int]:
        batch = step * self._world_size + rank
        return self._get_boundary(batch), self._get_boundary(batch + 1)

    def get_resume_index(self, steps: int) -> int:
        """Return the first unread epoch index after every rank has taken `steps` steps."""
        return self._get_boundary(steps * self._world_size)


def partition_range(indices: range, part: int, part_count: int, contiguous: bool) -> range:
    """Return partition `part` of `part_count`. Lengths differ by at most 1, longer ones first."""
    if not contiguous:
        return indices[part::part_count]
    length, remainder = divmod(len(indices), part_count)
    start = part * length + min(part, remainder)
    return indices[start : start + length + (part < remainder)]


def get_rank_indices(size: int, rules: PlanConfig, rank: int, world_size: int) -> range:
    """Return a rank's epoch indices when the DataLoader batches.

    Indices of `size` and above are padding, and wrap around.
    """
    adjustment = {"keep": 0, "pad": -size % world_size, "drop": -(size % world_size)}[
        rules.remainder
    ]
    if size and not size + adjustment:
        raise GraphRecordError(
            f"{size} graph(s) are fewer than {world_size} ranks, so "
            'remainder="drop" would drop all.'
        )
    return partition_range(range(size + adjustment), rank, world_size, rules.shuffle_block > 1)
