"""Pack graphs into batches by size. Python loops run once per batch, not once per graph."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from graphrecord.model.arrays import Array

_TARGET_FILL_RATIO = 0.95
# Fixed-point value of a full budget, so that different budgets are comparable.
_BUDGET_SCALE = 1 << 20
_MAX_UNSPLIT_GRAPHS = 16  # With this many graphs or fewer, none are reserved to fill gaps.


class Budget(NamedTuple):
    """`costs` has one entry per graph. A padded batch costs its count times its largest cost."""

    costs: Array
    limit: int
    padded: bool = False


def pack_batches(budgets: Sequence[Budget], may_reorder: bool) -> tuple[Array, Array]:
    """Return the graph indices in batch order, and the graph count of each batch.

    A graph that exceeds a budget on its own forms a single-graph batch.
    """
    graphs = np.arange(len(budgets[0].costs))
    counts = np.diff([0, *(end for end, _ in _pack_sequentially(budgets, graphs))])
    min_batch_count = max(budget.costs.sum() / budget.limit for budget in budgets)
    if (
        not may_reorder
        or budgets[0].padded
        or min_batch_count >= _TARGET_FILL_RATIO * (len(counts) - 1)
    ):
        return graphs, counts
    order: list[int] = []
    ends = [0]
    while len(graphs):
        graphs = _pack_and_fill_gaps(budgets, graphs, order, ends)
    return np.array(order), np.diff(ends)


def _pack_sequentially(budgets: Sequence[Budget], graphs: Array) -> Iterator[tuple[int, int]]:
    """Yield each batch's end index, and the unused fraction of its tightest budget."""
    prefix_sums = [([0, *b.costs[graphs].cumsum().tolist()], b.limit) for b in budgets]
    padded = [(b.costs[graphs], b.limit) for b in budgets if b.padded]
    counts, start = np.arange(1, len(graphs) + 1), 0
    while start < len(graphs):
        end, slack = len(graphs), _BUDGET_SCALE
        for prefix_sum, limit in prefix_sums:
            end = bisect_right(prefix_sum, prefix_sum[start] + limit, start, end + 1) - 1
        for costs, limit in padded:
            used = np.maximum.accumulate(costs[start:end]) * counts[: end - start]
            end = start + int(used.searchsorted(limit, "right"))
        end = end if end > start else start + 1
        for prefix_sum, limit in prefix_sums:
            slack = min(
                slack, (limit - prefix_sum[end] + prefix_sum[start]) * _BUDGET_SCALE // limit
            )
        yield end, slack
        start = end


def _pack_and_fill_gaps(
    budgets: Sequence[Budget], graphs: Array, order: list[int], ends: list[int]
) -> Array:
    """Batch half the graphs in order, and fill each gap with the largest of the rest that fit.

    Appends to `order` and `ends`, and returns the remaining graphs.
    """
    half = len(graphs) // 2 if len(graphs) > _MAX_UNSPLIT_GRAPHS else len(graphs)
    first, rest = graphs[:half].tolist(), graphs[half:]
    fractions = np.max([-(-b.costs[rest] * _BUDGET_SCALE // b.limit) for b in budgets], 0)
    by_size = fractions.argsort(kind="stable")
    filler_costs, fillers, start = fractions[by_size].tolist(), rest[by_size].tolist(), 0
    for end, slack in _pack_sequentially(budgets, graphs[:half]):
        order += first[start:end]
        while fit_count := bisect_right(filler_costs, slack):
            slack -= filler_costs.pop(fit_count - 1)
            order.append(fillers.pop(fit_count - 1))
        ends.append(len(order))
        start = end
    return np.sort(np.array(fillers, np.int64))
