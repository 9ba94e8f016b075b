import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from graphrecord import GraphRecordError
from graphrecord.loading.plan.epoch import EpochPlan, PlanConfig, Population, StepPlan
from graphrecord.randomness import Permutation


def make_population(count, seed=0, node_limit=40):
    nodes = np.random.default_rng(seed).integers(0, node_limit, count)
    return Population(count, None, nodes, nodes * 3 % 50)


def plan_batches(epoch, world_size, start=0):
    steps = StepPlan(epoch, world_size, start)
    index_ranges = [
        steps.get_index_range(step, rank)
        for step in range(steps.count)
        for rank in range(world_size)
    ]
    return steps, [epoch.get_range_positions(*index_range).tolist() for index_range in index_ranges]


rules_strategy = st.builds(
    PlanConfig,
    shuffle=st.booleans(),
    seed=st.integers(0, 9),
    batch_size=st.none() | st.integers(1, 9),
    max_nodes=st.none() | st.integers(10, 200),
    max_edges=st.none() | st.integers(10, 200),
    bucket=st.booleans(),
    padded=st.booleans(),
    drop_last=st.booleans(),
    remainder=st.just("keep"),
    shuffle_block=st.sampled_from([1, 1, 3, 500]),
).filter(lambda rules: rules.is_batched)


@settings(max_examples=600)
@given(st.integers(1, 400), rules_strategy, st.integers(1, 7), st.integers(1, 7), st.floats(0, 1))
def test_plan_invariants_hold_for_any_rules(count, rules, world_size, resumed_world_size, progress):
    graphs = make_population(count)
    epoch = EpochPlan(graphs, rules, 3)
    order = epoch.get_range_positions(0, count).tolist()
    assert sorted(order) == list(range(count))
    batch_count = len(epoch.starts)
    if rules.drop_last:
        full_batch_count = batch_count if rules.has_budget else count // rules.batch_size
        is_feasible = full_batch_count >= world_size
    else:
        is_feasible = count >= batch_count + -batch_count % world_size
    if not is_feasible:
        with pytest.raises(GraphRecordError):
            StepPlan(epoch, world_size)
        return
    steps, batches = plan_batches(epoch, world_size)
    yielded = [graph for batch in batches for graph in batch]
    assert yielded == (order[: len(yielded)] if rules.drop_last else order)
    assert steps.count == (
        full_batch_count // world_size if rules.drop_last else -(-batch_count // world_size)
    )
    for batch in batches:
        assert 1 <= len(batch) <= (rules.batch_size or count)
        if rules.drop_last and not rules.has_budget:
            assert len(batch) == rules.batch_size
        nodes = graphs.node_counts[batch]
        cost = nodes.max() * len(batch) if rules.padded else nodes.sum()
        assert len(batch) == 1 or cost <= (rules.max_nodes or cost)
        assert len(batch) == 1 or graphs.edge_counts[batch].sum() <= (rules.max_edges or 10**9)

    step = int(progress * (steps.count - 1))
    start = steps.get_resume_index(step)
    assert start == sum(map(len, batches[: step * world_size]))
    if step and (rules.drop_last or count >= batch_count + -batch_count % resumed_world_size):
        resumed, remaining = plan_batches(epoch, resumed_world_size, start)
        yielded = [graph for batch in remaining for graph in batch]
        assert all(remaining)
        assert 0 <= start - resumed.start < resumed_world_size or rules.has_budget
        assert yielded == order[resumed.start :][: len(yielded) if rules.drop_last else None]
        if resumed_world_size == world_size and step < steps.count - 2 and not rules.has_budget:
            assert remaining == batches[step * world_size :]


@pytest.mark.parametrize("count", [1, 2, 1000, 65537, 131072, 300_001])
def test_permutation_is_bijective_and_uniform(count):
    order = Permutation(count, 7)[np.arange(count)]
    assert np.array_equal(np.sort(order), np.arange(count))
    if count >= 1000:
        other = Permutation(count, 8)[np.arange(count)]
        for first, second in (order, np.arange(count)), (order[1:], order[:-1]), (order, other):
            assert abs(np.corrcoef(first, second)[0, 1]) < 4 / count**0.5
        cells = np.bincount(order * 10 // count * 10 + np.arange(count) * 10 // count)
        assert ((cells - count / 100) ** 2).sum() / (count / 100) < 130  # Chi-squared, 81 d.o.f.


@pytest.mark.parametrize("limits", [{"max_nodes": 1500}, {"max_nodes": 9000}, {"max_edges": 60000}])
def test_size_budgets_are_filled_for_protein_sizes(limits):
    nodes = np.random.default_rng(0).lognormal(5.45, 0.6, 3000).clip(30, 1500).astype(int)
    graphs = Population(3000, None, nodes, nodes * 30)
    _, batches = plan_batches(EpochPlan(graphs, PlanConfig(shuffle=True, **limits), 0), 2)
    budget = limits.get("max_nodes") or limits["max_edges"] / 30
    assert nodes.sum() / (len(batches) * budget) > 0.93


@pytest.mark.parametrize("limits", [{"batch_size": 16}, {"max_nodes": 4000}])
def test_bucketing_reduces_padding_and_stays_shuffled(limits):
    graphs = make_population(5000, node_limit=500)
    rules = PlanConfig(shuffle=True, bucket=True, padded=True, **limits)
    (_, batches), (_, next_epoch_batches) = (
        plan_batches(EpochPlan(graphs, rules, epoch), 1) for epoch in (0, 1)
    )
    max_node_counts = np.array([graphs.node_counts[batch].max() for batch in batches])
    assert graphs.node_counts.sum() / (max_node_counts * list(map(len, batches))).sum() > 0.93
    assert abs(np.corrcoef(max_node_counts[1:], max_node_counts[:-1])[0, 1]) < 0.25
    assert not {frozenset(batch) for batch in batches} & {
        frozenset(batch) for batch in next_epoch_batches if len(batch) > 3
    }


def test_shuffle_blocks_are_contiguous_and_shift_each_epoch():
    rules = PlanConfig(shuffle=True, batch_size=32, shuffle_block=4)
    orders = np.array(
        [EpochPlan(Population(1003), rules, n).get_range_positions(0, 1000) for n in range(20)]
    )
    assert (np.diff(orders.reshape(-1, 4)) % 1003 == 1).all()
    assert abs(np.corrcoef(orders[0, ::4], np.arange(250))[0, 1]) < 0.25
    assert len(set(orders[:, ::4].ravel())) > 980  # Nearly every graph has started a block.


def test_grouping_by_size_spans_multiple_windows():
    graphs = make_population(70_000, node_limit=400)
    for limits in {"max_nodes": 900}, {"batch_size": 5000, "bucket": True}:
        _, batches = plan_batches(EpochPlan(graphs, PlanConfig(shuffle=True, **limits), 0), 3)
        assert np.array_equal(np.sort(np.concatenate(batches)), np.arange(70_000))
        assert max(graphs.node_counts[batch].sum() for batch in batches) <= limits.get(
            "max_nodes", 1e9
        )
