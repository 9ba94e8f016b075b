"""Resuming without StatefulDataLoader."""

import json
from itertools import islice

import pytest
from samples import collect_labels, make_molecule, write_graphs
from torch.utils.data import DataLoader

from graphrecord import GraphDataset, GraphRecordError

GRAPH_COUNT = 60
BATCH_OPTIONS = [{"batch_size": 4}, {"max_nodes": 30}, {"batch_size": 4, "bucket": True}]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_graphs(
        tmp_path_factory.mktemp("data") / "g", map(make_molecule, range(GRAPH_COUNT))
    )


def make_rank_datasets(path, batch_options, world_size, state=None):
    ranks = [
        GraphDataset(path, shuffle=True, rank=r, world_size=world_size, **batch_options)
        for r in range(world_size)
    ]
    for dataset in ranks if state else []:
        dataset.load_state_dict(json.loads(json.dumps(state)))
    return ranks


def read_steps(ranks, steps=None, workers=0):
    rank_batches = [list(islice(DataLoader(d, None, num_workers=workers), steps)) for d in ranks]
    return collect_labels(batch for step in zip(*rank_batches, strict=True) for batch in step)


@pytest.mark.parametrize("batch_options", BATCH_OPTIONS, ids=str)
@pytest.mark.parametrize(("old_world_size", "new_world_size"), [(1, 1), (2, 3), (3, 1)])
def test_resume_at_every_step_with_different_world_size(
    path, caplog, batch_options, old_world_size, new_world_size
):
    single_rank = make_rank_datasets(path, batch_options, 1)
    first, second = read_steps(single_rank), read_steps(single_rank)
    steps = sum(1 for _ in make_rank_datasets(path, batch_options, old_world_size)[0])
    for step in range(steps + 1):
        ranks = make_rank_datasets(path, batch_options, old_world_size)
        seen = read_steps(ranks, step)
        states = [dataset.state_at(step) for dataset in ranks]
        assert states == states[:1] * old_world_size
        resumed = make_rank_datasets(path, batch_options, new_world_size, states[0])
        if step < steps:
            caplog.clear()
            remaining = read_steps(resumed)
            repeat_count = max(0, new_world_size - (GRAPH_COUNT - len(seen)))
            assert seen + remaining[repeat_count:] == first
            assert ("Repeating" in caplog.text) == bool(repeat_count)
        assert read_steps(resumed) == second


@pytest.mark.parametrize("batch_options", BATCH_OPTIONS, ids=str)
def test_worker_count_and_world_size_can_change_twice_in_one_epoch(path, batch_options):
    single_rank = make_rank_datasets(path, batch_options, 1)
    _, second, third = read_steps(single_rank), read_steps(single_rank), read_steps(single_rank)
    ranks = make_rank_datasets(path, batch_options, 2)
    read_steps(ranks)
    seen = read_steps(ranks, 2, workers=2)
    ranks = make_rank_datasets(path, batch_options, 3, ranks[0].state_at(2))
    seen += read_steps(ranks, 1, workers=1)
    ranks = make_rank_datasets(path, batch_options, 2, ranks[2].state_at(1))
    assert seen + read_steps(ranks, workers=3) == second
    assert read_steps(ranks) == third


def test_resume_with_explicit_set_epoch(path):
    single_rank = make_rank_datasets(path, BATCH_OPTIONS[0], 1)
    orders = [read_steps(single_rank) for _ in range(4)]
    resumed = make_rank_datasets(path, BATCH_OPTIONS[0], 1, single_rank[0].state_at(5, epoch=2))
    for epoch, expected in (2, orders[2][20:]), (3, orders[3]):
        resumed[0].set_epoch(epoch)
        assert read_steps(resumed) == expected


def test_resume_with_fewer_graphs_than_ranks_repeats_graphs_and_warns(path, caplog):
    batch_options = {"batch_size": 59}
    single_rank = make_rank_datasets(path, batch_options, 1)
    state = single_rank[0].state_at(1)
    assert (
        read_steps(make_rank_datasets(path, batch_options, 3, state))
        == read_steps(single_rank)[-3:]
    )
    assert "Repeating 2 graph(s)" in caplog.text


@pytest.mark.parametrize(("dataset_batch_size", "loader_batch_size"), [(8, None), (None, 8)])
def test_state_dict_resumes_with_standard_dataloader(path, dataset_batch_size, loader_batch_size):
    def make_loader(state=None):
        dataset = GraphDataset(path, shuffle=True, batch_size=dataset_batch_size)
        if state:
            dataset.load_state_dict(state)
        return DataLoader(dataset, loader_batch_size)

    loader = make_loader()
    batches = iter(loader)
    next(batches)
    mid_epoch_state = loader.dataset.state_dict()
    assert collect_labels(make_loader(mid_epoch_state)) == collect_labels(batches)
    end_of_epoch_state = loader.dataset.state_dict()
    assert collect_labels(make_loader(end_of_epoch_state)) == collect_labels(loader) != []


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"seed": 3}, "seed is 0 in the state and 3 here"),
        ({"batch_size": 5}, "batch_size is 4 in the state and 5 here"),
        ({"shuffle": True}, "shuffle is False in the state and True here"),
        ({"indices": [1, 2]}, "selection is 'all graphs' in the state and '2 graphs, CRC"),
    ],
)
def test_state_with_different_settings_is_rejected(path, settings, message):
    state = GraphDataset(path, batch_size=4).state_at(1)
    with pytest.raises(GraphRecordError, match=message):
        GraphDataset(path, **{"batch_size": 4, **settings}).load_state_dict(state)


def test_state_from_different_data_is_rejected(path, tmp_path):
    other = write_graphs(tmp_path / "g", map(make_molecule, range(1, GRAPH_COUNT + 1)))
    state = GraphDataset(path, batch_size=4).state_at(1)
    with pytest.raises(GraphRecordError, match=r"data is '60 .*' in the state and '60 .*' here"):
        GraphDataset(other, batch_size=4).load_state_dict(state)


def test_on_error_skip_requires_per_rank_state(path):
    first, second = (GraphDataset(path, on_error="skip", rank=r, world_size=2) for r in range(2))
    next(iter(first))
    with pytest.raises(GraphRecordError, match="rank is 0 in the state and 1 here"):
        second.load_state_dict(first.state_dict())


def test_state_is_rejected_when_position_cannot_be_determined(path):
    dataset = GraphDataset(path, batch_size=4)
    with pytest.raises(GraphRecordError, match="step is 16, but the iteration has 15"):
        dataset.state_at(16)
    with pytest.raises(GraphRecordError, match="needs the dataset to batch"):
        GraphDataset(path).state_at(1)
    read_steps([dataset], 1, workers=1)
    with pytest.raises(GraphRecordError, match=r"cannot see the workers.*state_at"):
        dataset.state_dict()


@pytest.mark.parametrize("workers", [0, 2])
def test_peek_during_epoch_does_not_change_state(path, workers):
    (dataset,) = make_rank_datasets(path, BATCH_OPTIONS[0], 1)
    (reference,) = make_rank_datasets(path, BATCH_OPTIONS[0], 1)
    for step, _ in enumerate(DataLoader(dataset, None, num_workers=workers), 1):
        if step in (3, 6):
            next(iter(dataset))
        if step in (5, 6):
            assert dataset.state_at(step) == reference.state_at(step)
        if step == 6:
            with pytest.raises(GraphRecordError, match="epochs 0 and 2 are both in progress"):
                dataset.state_dict()


def test_state_at_rejects_ambiguous_step(path):
    (dataset,) = make_rank_datasets(path, BATCH_OPTIONS[0], 1)
    list(islice(DataLoader(dataset, None), 5))
    next(iter(dataset))
    with pytest.raises(GraphRecordError, match="step is 5, but the latest iteration has yielded 1"):
        dataset.state_at(5)
    assert dataset.state_at(5, epoch=0)["start"] == 20
    loader = DataLoader(dataset, None, num_workers=2, in_order=False)
    next(iter(loader))
    with pytest.raises(GraphRecordError, match="in_order=False"):
        dataset.state_at(1)


def test_default_shuffle_block_is_restored_from_state(path):
    (dataset,) = make_rank_datasets(path, {"batch_size": 4, "shuffle_block": 2}, 1)
    state = dataset.state_at(3)
    assert (
        read_steps(make_rank_datasets(path, BATCH_OPTIONS[0], 1, state))
        == read_steps([dataset])[12:]
    )
    with pytest.raises(GraphRecordError, match="shuffle_block is 2 in the state and 1 here"):
        make_rank_datasets(path, {"batch_size": 4, "shuffle_block": 1}, 1, state)
