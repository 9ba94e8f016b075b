import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from samples import collect_labels, make_molecule, write_graphs
from torch.utils.data import DataLoader

from graphrecord import GraphDataset, GraphRecordError, sampling

GRAPH_COUNT = 40
GROUPS = np.array([f"cluster {number % 7}" for number in range(GRAPH_COUNT)])


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_graphs(
        tmp_path_factory.mktemp("data") / "g", map(make_molecule, range(GRAPH_COUNT))
    )


@given(
    st.lists(st.integers(0, 30), min_size=3).filter(lambda g: len(set(g)) > 2), st.integers(0, 9)
)
def test_split_partitions_graphs_without_splitting_groups(groups, seed):
    groups = np.array(groups)
    parts = sampling.split(groups, [0.8, 0.1, 0.1], seed)
    assert sorted(np.concatenate(parts)) == list(range(len(groups)))
    group_sets = [set(groups[part]) for part in parts]
    assert all(group_sets)
    assert sum(map(len, group_sets)) == len(set(groups))
    reversed_parts = sampling.split(groups[::-1], [0.8, 0.1, 0.1], seed)
    assert [set(groups[::-1][part]) for part in reversed_parts] == group_sets


def test_split_ratios_count_graphs_and_depend_on_seed():
    groups = np.random.default_rng(0).integers(0, 2000, 10_000)
    train, valid = sampling.split(groups, [0.9, 0.1])
    assert abs(len(valid) - 1000) < 10
    assert set(valid) != set(sampling.split(groups, [0.9, 0.1], seed=1)[1])
    assert sorted(np.concatenate(sampling.split(groups, [0.5, 0.5], among=train))) == list(train)


def test_sampling_results_are_stable_across_releases():
    """Checkpoints store a checksum of the epoch's selection, so it must not change."""
    assert sampling.split(GROUPS, [0.85, 0.15], 3)[1].tolist() == [1, 8, 15, 22, 29, 36]
    assert sampling.one_per_group(GROUPS, seed=3)(5).tolist() == [1, 6, 9, 12, 17, 21, 32]
    assert sampling.weighted(np.arange(GRAPH_COUNT), 5, seed=3)(5).tolist() == [30, 15, 18, 25, 35]


def test_one_per_group_samples_candidates_uniformly():
    sampler = sampling.one_per_group(GROUPS, among=np.arange(GRAPH_COUNT) < 21)
    samples = np.array([sampler(epoch) for epoch in range(900)])
    assert all(len(set(GROUPS[epoch])) == len(sampler) == 7 for epoch in samples)
    np.testing.assert_allclose(np.bincount(samples.ravel()), [300] * 21, rtol=0.2)


def test_weighted_samples_in_proportion_to_weights():
    counts = np.bincount(
        sampling.weighted([0, 1, 3, 0, 4, 9], 8000, among=range(5))(0), minlength=6
    )
    np.testing.assert_allclose(counts, [0, 1000, 3000, 0, 4000, 0], rtol=0.1)
    without_replacement = sampling.weighted([0, 1, 3, 4], 2, replace=False)
    samples = np.array([without_replacement(epoch) for epoch in range(2000)])
    assert (samples[:, 0] != samples[:, 1]).all()
    np.testing.assert_allclose(np.bincount(samples[:, 0]), [0, 250, 750, 1000], rtol=0.15)


def test_sampler_sets_dataset_length_and_inherits_dataset_seed(path):
    sampler = pickle.loads(pickle.dumps(sampling.one_per_group(GROUPS)))
    loader = DataLoader(GraphDataset(path, indices=sampler, seed=4, batch_size=2), None)
    assert len(loader) == 4 == loader.dataset.num_steps(3) // 3
    seeded_sampler = sampling.one_per_group(GROUPS, seed=4)
    assert [collect_labels(loader), collect_labels(loader)] == [
        seeded_sampler(0).tolist(),
        seeded_sampler(1).tolist(),
    ]
    assert seeded_sampler(0).tolist() != sampler(0).tolist()


@pytest.mark.parametrize("rank_options", [{}, {"rank": 1, "world_size": 2}])
def test_num_steps_predicts_shuffled_node_budget_batches(path, rank_options):
    sampler = sampling.weighted(np.ones(GRAPH_COUNT), 30)
    dataset = GraphDataset(path, indices=sampler, shuffle=True, max_nodes=20, **rank_options)
    predicted_steps = [dataset.num_steps(epochs) for epochs in range(1, 7)]
    actual_steps = [sum(1 for _ in dataset) for _ in range(6)]
    assert predicted_steps == np.cumsum(actual_steps).tolist()
    assert len(set(actual_steps)) > 1


@pytest.mark.parametrize(
    ("create_sampler", "message"),
    [
        (lambda: sampling.split(GROUPS, [0.5, 0.4]), "add up to 1"),
        (lambda: sampling.split(["a", "a"], [0.5, 0.5]), "1 group"),
        (lambda: sampling.one_per_group([1.0, np.nan]), "have nan for their group"),
        (lambda: sampling.one_per_group(["a", np.nan]), "have nan for their group"),
        (lambda: sampling.split((b"a", b"b", np.nan), [0.5, 0.5]), "have nan for their group"),
        (lambda: sampling.one_per_group(["a", ""]), "have '' for their group"),
        (lambda: sampling.one_per_group([[1], [2]]), "flat list"),
        (lambda: sampling.weighted([1, -1], 1), r"weights\[1\] is -1"),
        (lambda: sampling.weighted([1, np.nan], 1), r"weights\[1\] is nan"),
        (lambda: sampling.weighted([1, 0], 2, replace=False), "without replacement"),
        (lambda: sampling.weighted([1], 10**15), "needs .* GiB"),
    ],
)
def test_invalid_sampler_arguments_are_rejected(create_sampler, message):
    with pytest.raises(GraphRecordError, match=message):
        create_sampler()


def test_sampler_with_mismatched_graph_count_is_rejected(path):
    with pytest.raises(GraphRecordError, match="from 39 graphs, and this dataset has 40"):
        GraphDataset(path, indices=sampling.one_per_group(GROUPS[1:]))


def test_excluded_nan_and_the_string_nan_are_accepted():
    assert sampling.one_per_group(["nan", np.nan, "a"], among=[0, 2])(0).tolist() == [0, 2]
