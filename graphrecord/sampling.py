"""Selects graphs for `GraphDataset(indices=...)`, from columns of `reader.table()`.

No library random generator is used, so results are identical on every rank and in every job.
"""

import copy
import zlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from graphrecord.errors import GraphRecordError, validate_integer
from graphrecord.model.arrays import Array, compute_offsets, to_numpy
from graphrecord.model.edits import parse_positions
from graphrecord.randomness import derive_key, hash_counters
from graphrecord.system.limits import require_memory

__all__ = ["Sampler", "one_per_group", "split", "weighted"]


def split(
    groups: Any, fractions: Sequence[float], seed: int = 0, *, among: Any = None
) -> list[Array]:
    """Split the graphs into parts, such as train and validation, without dividing any group.

    `groups` has a label for each graph, such as its cluster. `fractions` are the approximate shares
    of the parts, and must sum to 1. `among` restricts the split to the graphs at these positions.

    Returns an array of positions for each fraction. The result depends on the labels and `seed`,
    and not on the order in which the graphs are stored.
    """
    shares = _validate_non_negative(fractions, "fractions")
    if not np.isclose(shares.sum(), 1) or not shares.all():
        raise GraphRecordError(f"fractions must be positive and add up to 1, not {fractions!r}.")
    positions, labels, group_indices = _group_by_label(groups, among)
    if len(labels) < len(shares):
        raise GraphRecordError(f"{len(labels)} group(s) cannot be split into {len(shares)} parts.")
    hashes = [zlib.crc32(str(label).encode(errors="backslashreplace")) for label in labels.tolist()]
    key = derive_key("split", validate_integer("seed", seed))
    order = hash_counters(np.array(hashes, np.uint64), key).argsort(kind="stable")
    cumulative_counts = compute_offsets(np.bincount(group_indices)[order])
    part_by_group, boundary = np.zeros(len(labels), np.int64), 0
    for part, share in enumerate(shares.cumsum()[:-1], 1):
        nearest = int(np.abs(cumulative_counts - share * len(positions)).argmin())
        # Clamp the boundary, so that no part is empty.
        boundary = min(max(nearest, boundary + 1), len(labels) - len(shares) + part)
        part_by_group[order[boundary:]] = part
    return [positions[part_by_group[group_indices] == part] for part in range(len(shares))]


class Sampler(ABC):
    """A function from an epoch to `len(sampler)` positions among `total` graphs."""

    def __init__(self, total: int, count: int, seed: int | None) -> None:
        self.graph_count, self._sample_count = total, count
        self.seed = None if seed is None else validate_integer("seed", seed)

    def __len__(self) -> int:
        return self._sample_count

    def __repr__(self) -> str:
        return (
            f"<{type(self).__name__}: {len(self):,} of {self.graph_count:,} graphs in each epoch>"
        )

    @abstractmethod
    def __call__(self, epoch: int) -> Array: ...

    def with_default_seed(self, seed: int) -> Self:
        seeded = copy.copy(self)
        seeded.seed = seed if self.seed is None else self.seed
        return seeded

    def _sample_uniform(self, count: int, epoch: int) -> Array:
        """Return `count` uniform samples in [0, 1), determined by the seed and `epoch`."""
        key = derive_key("sample", self.seed or 0, validate_integer("epoch", epoch))
        samples: Array = (
            hash_counters(np.arange(count, dtype=np.uint64), key) >> np.uint64(11)
        ) / 2**53
        return samples


class OnePerGroup(Sampler):
    def __init__(self, groups: Any, among: Any = None, seed: int | None = None) -> None:
        positions, labels, group_indices = _group_by_label(groups, among)
        super().__init__(len(groups), len(labels), seed)
        self._members = positions[group_indices.argsort(kind="stable")]
        self._sizes = np.bincount(group_indices)

    def __call__(self, epoch: int) -> Array:
        sampled_indices = (self._sample_uniform(len(self), epoch) * self._sizes).astype(np.int64)
        return np.sort(self._members[self._sizes.cumsum() - self._sizes + sampled_indices])


class Weighted(Sampler):
    def __init__(
        self, weights: Any, count: int, among: Any, replace: bool, seed: int | None
    ) -> None:
        weights = _validate_non_negative(weights, "weights")
        super().__init__(len(weights), validate_integer("count", count, 1), seed)
        require_memory(32 * count, f"A sample of {count:,} graphs")
        positions = _get_candidate_positions(among, len(weights))
        self._positions, self._replace = positions[weights[positions] > 0], replace
        if len(self._positions) < (1 if replace else count):
            raise GraphRecordError(
                f"{count:,} graph(s) cannot be drawn from {len(self._positions):,} with a weight "
                f"above 0{'' if replace else ' without replacement'}."
            )
        self._weights = weights[self._positions] / weights[self._positions].max()

    def __call__(self, epoch: int) -> Array:
        if self._replace:
            cumulative_weights = self._weights.cumsum()
            sampled_indices = cumulative_weights[:-1].searchsorted(
                self._sample_uniform(len(self), epoch) * cumulative_weights[-1], "right"
            )
        else:  # Draw an exponential variate per graph, with its weight as rate; keep the smallest.
            variates = -np.log1p(-self._sample_uniform(len(self._weights), epoch)) / self._weights
            sampled_indices = variates.argsort(kind="stable")[: len(self)]
        positions: Array = self._positions[sampled_indices]
        return positions


def one_per_group(groups: Any, among: Any = None, *, seed: int | None = None) -> Sampler:
    """Return a sampler that selects one random graph from each group in each epoch.

    `groups` has a label for each graph. `among` restricts the selection to the graphs at these
    positions. If `seed` is None, the dataset's seed is used.
    """
    return OnePerGroup(groups, among, seed)


def weighted(
    weights: Any, count: int, among: Any = None, *, replace: bool = True, seed: int | None = None
) -> Sampler:
    """Return a sampler that draws `count` graphs in each epoch, in proportion to `weights`.

    `weights` has a non-negative number for each graph. A graph may be drawn several times unless
    `replace` is false. `among` restricts the selection to the graphs at these positions. If `seed`
    is None, the dataset's seed is used.
    """
    return Weighted(weights, count, among, replace, seed)


def _get_candidate_positions(among: Any, total: int) -> Array:
    return np.arange(total) if among is None else np.unique(parse_positions(among, total, "among="))


def _validate_column(values: Any, name: str) -> Array:
    column = np.asarray(to_numpy(values))
    if column.ndim != 1:
        raise GraphRecordError(f"{name} must be a flat list, not of shape {list(column.shape)}.")
    return column


def _validate_non_negative(values: Any, name: str) -> Array:
    column = _validate_column(values, name)
    if column.dtype.kind not in "biuf":
        raise GraphRecordError(f"{name} must be numbers, not {column.dtype}.")
    if len(invalid := np.flatnonzero(~(np.isfinite(column) & (column >= 0)))):
        raise GraphRecordError(
            f"{name} must be finite and not negative, but {name}[{invalid[0]}] is "
            f"{column[invalid[0]]}."
        )
    return column.astype(np.float64)


def _is_missing_label(label: Any) -> bool:
    try:
        return bool(label != label or label in (None, "", b""))
    except TypeError:  # pandas.NA has no truth value.
        return True


def _group_by_label(groups: Any, among: Any) -> tuple[Array, Array, Array]:
    """Return the candidate positions, their unique labels, and each candidate's label index."""
    column = _validate_column(groups, "groups")
    positions = _get_candidate_positions(among, len(column))
    graph_labels = column[positions].tolist()
    unique_labels = original_labels = set(graph_labels)
    if column.dtype.kind in "US" and column is not groups:  # NumPy has converted any NaN to "nan".
        original_labels = set(np.asarray(groups, object)[positions].tolist())
    # Reject missing labels: as one group, all unlabelled graphs would count as a single graph.
    if missing := list(filter(_is_missing_label, original_labels)):
        raise GraphRecordError(
            f"Some graphs have {missing[0]!r} for their group. Give each a unique group label, or "
            "exclude them with among=."
        )
    labels = sorted(unique_labels, key=str)
    index_by_label = dict(zip(labels, range(len(labels)), strict=True))
    group_indices = np.fromiter(
        map(index_by_label.__getitem__, graph_labels), np.int64, len(graph_labels)
    )
    return positions, np.array(labels, object), group_indices
