import copy
import itertools
import pickle
import time

import numpy as np
import pytest
import torch
from samples import (
    assert_raises_in_worker,
    assert_same_batch,
    collect_labels,
    get_index_path,
    make_dense_graph,
    make_molecule,
    write_graphs,
)
from torch.utils.data import DataLoader, Subset, WeightedRandomSampler, random_split

from graphrecord import Graph, GraphDataset, GraphRecordError, Reader, collate
from graphrecord.dataset_io.read.graphs import GraphCatalog

GRAPH_COUNT = 50
GRAPHS = [make_molecule(number) for number in range(GRAPH_COUNT)]
ALL_INDICES = list(range(GRAPH_COUNT))


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_graphs(tmp_path_factory.mktemp("data") / "g", GRAPHS)


def make_loader(path, batching, workers=0, options=None, **settings):
    options = {"num_workers": workers, **(options or {})}
    if batching == "dataset":
        return DataLoader(GraphDataset(path, batch_size=8, **settings), None, **options)
    return DataLoader(GraphDataset(path, **settings), batch_size=8, **options)


parametrize_batching = pytest.mark.parametrize("batching", ["dataset", "loader"])


@parametrize_batching
@pytest.mark.parametrize("workers", [0, 1, 3])
@pytest.mark.parametrize(("shard_bytes", "indexed"), [(None, True), (9000, True), (9000, False)])
def test_epoch_yields_each_graph_once(tmp_path, batching, workers, shard_bytes, indexed):
    path = write_graphs(tmp_path / "g", GRAPHS, shard_bytes=shard_bytes)
    for file in [] if indexed else tmp_path.glob("*-of-?????"):
        get_index_path(file).unlink()
    batches = list(make_loader(path, batching, workers, shuffle=True))
    assert sorted(collect_labels(batches)) == ALL_INDICES != collect_labels(batches)
    for batch in batches:
        assert_same_batch(batch, collate([GRAPHS[number] for number in batch["y"]]))


@pytest.mark.parametrize(
    ("workers", "options"),
    [
        (0, {}),
        (2, {}),
        (3, {"persistent_workers": True}),
        (2, {"persistent_workers": True, "multiprocessing_context": "spawn"}),
    ],
)
def test_epochs_advance_equally_for_any_worker_count_and_after_break(path, workers, options):
    reference = make_loader(path, "dataset", shuffle=True)
    expected = [collect_labels(reference) for _ in range(4)]
    assert len({tuple(order) for order in expected}) == 4
    loader = make_loader(path, "dataset", workers, options, shuffle=True)
    assert collect_labels(loader) == expected[0]
    assert collect_labels([next(iter(loader))]) == expected[1][:8]
    torch.manual_seed(0)  # The workers of the next two iterations get the same seeds.
    assert collect_labels(loader) == expected[2]
    torch.manual_seed(0)
    assert collect_labels(loader) == expected[3]
    loader.dataset.set_epoch(1)
    assert collect_labels(loader) == collect_labels(loader) == expected[1]


def test_concurrent_iterators_each_yield_full_epoch(path):
    loader = make_loader(path, "loader", 2, shuffle=True)
    first, second = zip(*zip(iter(loader), iter(loader), strict=True), strict=True)
    assert sorted(collect_labels(first)) == sorted(collect_labels(second)) == ALL_INDICES


def test_copies_have_independent_epoch_counters(path):
    dataset = GraphDataset(path, shuffle=True, batch_size=8)
    first = collect_labels(dataset)
    copies = copy.deepcopy(dataset), pickle.loads(pickle.dumps(dataset))
    assert (
        collect_labels(copies[0]) == collect_labels(copies[1]) == collect_labels(dataset) != first
    )


def test_seed_and_epoch_are_not_summed(path):
    dataset = GraphDataset(path, shuffle=True, batch_size=8)
    dataset.set_epoch(1)
    assert collect_labels(dataset) != collect_labels(
        GraphDataset(path, shuffle=True, seed=1, batch_size=8)
    )


def test_default_dataloader_uses_batched_reads(path, monkeypatch):
    monkeypatch.setattr(GraphCatalog, "read_graph", None)
    assert collect_labels(DataLoader(GraphDataset(path), batch_size=8)) == ALL_INDICES
    assert collect_labels(DataLoader(Reader(path), batch_size=8)) == ALL_INDICES


def test_other_consumers_receive_graph_objects(path):
    assert list(GraphDataset(path)) == GRAPHS
    assert next(iter(DataLoader(GraphDataset(path), 3, collate_fn=list))) == GRAPHS[:3]
    assert list(DataLoader(GraphDataset(path), None, num_workers=2)) == GRAPHS
    chained = GraphDataset(path, layout="padded") + GraphDataset(path, layout="padded")
    assert "adj" in next(iter(DataLoader(chained, 3)))


def test_len_is_exact_or_raises_type_error(path):
    for settings in {"batch_size": 8}, {"batch_size": 8, "drop_last": True}, {"max_nodes": 30}:
        loader = DataLoader(GraphDataset(path, **settings, rank=1, world_size=3), None)
        assert len(loader) == sum(1 for _ in loader)
    for settings in {}, {"max_nodes": 30, "shuffle": True}:
        dataset = GraphDataset(path, **settings)
        assert dataset.num_graphs == GRAPH_COUNT
        with pytest.raises(TypeError, match=r"num_graphs.*batch_size=32"):
            len(dataset)


@pytest.mark.parametrize(
    ("settings", "expected_counts", "distinct_count"),
    [
        ({"shuffle": True}, [17, 17, 17], 50),
        ({}, [17, 17, 16], 50),
        ({"remainder": "pad"}, [17, 17, 17], 50),
        ({"remainder": "drop", "shuffle": True}, [16, 16, 16], 48),
    ],
)
def test_remainder_sets_graph_count_per_rank(path, settings, expected_counts, distinct_count):
    rank_indices = [
        collect_labels(make_loader(path, "loader", rank=r, world_size=3, **settings))
        for r in range(3)
    ]
    assert list(map(len, rank_indices)) == expected_counts
    assert len(set().union(*rank_indices)) == distinct_count


def test_rank_defaults_to_environment_variables(path, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert collect_labels(make_loader(path, "loader")) == ALL_INDICES[1::2]
    assert collect_labels(make_loader(path, "loader", world_size=1)) == ALL_INDICES


@parametrize_batching
def test_fields_selects_batch_keys(path, batching):
    batch = next(iter(make_loader(path, batching, fields=["y", "x"])))
    assert list(batch) == ["x", "y", "batch", "ptr", "edge_ptr"]
    padded = next(iter(make_loader(path, batching, fields=["edge_attr"], layout="padded")))
    assert torch.equal(padded["edge_attr"], collate(GRAPHS[:8], "padded")["edge_attr"])


def test_fields_do_not_change_the_default_layout(tmp_path):
    path = write_graphs(tmp_path / "g", [make_dense_graph(0, 2), make_dense_graph(1, 3)])
    assert next(iter(GraphDataset(path, batch_size=2, fields=["x"])))["x"].shape == (2, 3, 3)


def select_three_indices(epoch):
    return range(epoch, epoch + 3)


@pytest.mark.parametrize(
    ("selection", "expected"),
    [
        ({"ids": ["m7", "m2"]}, [[7, 2]] * 2),
        ({"ids": {"m7", "m2"}}, [[2, 7]] * 2),
        ({"indices": torch.tensor([4, 4, 1])}, [[4, 4, 1]] * 2),
        ({"indices": np.arange(GRAPH_COUNT) % 25 == 1}, [[1, 26]] * 2),
        ({"indices": []}, [[], []]),
        ({"indices": select_three_indices}, [[0, 1, 2], [1, 2, 3]]),
    ],
)
def test_ids_and_indices_select_graphs(path, selection, expected):
    loader = make_loader(path, "dataset", 2, **selection)
    assert [collect_labels(loader), collect_labels(loader)] == expected


def sample_without_seed(_):
    return np.random.permutation(GRAPH_COUNT)[:20]


def test_nondeterministic_indices_function_is_rejected(path):
    loader = make_loader(path, "loader", 2, indices=sample_without_seed)
    with assert_raises_in_worker("epoch alone"):
        list(loader)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"ids": ["m1", "M2"]}, r"unknown, such as \['M2'\]"),
        ({"ids": ["m1", "m1"]}, "twice"),
        ({"ids": 5}, "list of ids"),
        ({"ids": [["m1"]]}, "list of ids"),
        ({"indices": [[1], [2, 3]]}, "flat list"),
        ({"transform": [3]}, "a function or a list of them"),
        ({"ids": "m1"}, "list of ids"),
        ({"indices": [50]}, "has 50, outside"),
        ({"indices": [-1]}, "has -1, outside"),
        ({"indices": [True]}, "mask of length 1, not 50"),
        ({"indices": [0.5]}, "integers"),
        ({"indices": [1], "ids": ["m1"]}, "not both"),
        ({"fields": ["z"]}, "no field 'z'"),
        ({"batch_size": 0}, "at least 1"),
        ({"batch_size": 1, "rank": 0, "world_size": 3}, "same number of steps"),
        ({"batch_size": 51, "drop_last": True}, "drop them all"),
        ({"batch_size": 2, "remainder": "pad"}, "when the DataLoader batches"),
        ({"drop_last": True}, "need batch_size"),
        ({"rank": 1}, "together"),
        ({"rank": 2, "world_size": 2}, "less than"),
        ({"transform": lambda graph: None}, "must return a Graph"),
    ],
)
def test_invalid_arguments_are_rejected(path, settings, message):
    with pytest.raises(GraphRecordError, match=message):
        list(GraphDataset(path, **settings))


def test_ambiguous_id_is_rejected(tmp_path):
    path = write_graphs(tmp_path / "g", [Graph(context={"id": name}) for name in "aba"])
    assert [graph["id"] for graph in GraphDataset(path, ids=["b"])] == ["b"]
    with pytest.raises(GraphRecordError, match="graphs 0 and 2"):
        GraphDataset(path, ids=["a"])


def test_batched_dataset_requires_loader_batch_size_none(path):
    with pytest.raises(GraphRecordError, match="batch_size=None"):
        next(iter(DataLoader(GraphDataset(path, batch_size=8))))


def double_features(graph):
    graph["x"][:] *= 2
    return graph


def randomize_features(graph, rng):
    return graph.replace(x=rng.random(graph["x"].shape, np.float32))


@parametrize_batching
def test_transform_is_applied(path, batching):
    batch = next(iter(make_loader(path, batching, transform=double_features)))
    assert torch.equal(batch["x"], 2 * collate(GRAPHS[:8])["x"])


def test_random_transform_depends_only_on_seed_epoch_and_index(path):
    def collect_noise(loaders):
        batches = [batch for loader in loaders for batch in loader]
        first_values = torch.cat([batch["x"][batch["ptr"][:-1], 0] for batch in batches])
        return dict(zip(collect_labels(batches), first_values.tolist(), strict=True))

    settings = {"shuffle": True, "random_transform": randomize_features}
    loader = make_loader(path, "dataset", **settings)
    first, second = collect_noise([loader]), collect_noise([loader])
    assert len({*first.values(), *second.values()}) == 2 * GRAPH_COUNT
    ranks = [make_loader(path, "loader", 2, rank=r, world_size=2, **settings) for r in range(2)]
    assert collect_noise(ranks) == first


def test_reader_works_as_map_style_dataset(path):
    reader = Reader(path)
    subsets = random_split(reader, [40, 10], torch.Generator().manual_seed(0))
    loaders = [DataLoader(subset, 8, shuffle=True, num_workers=2) for subset in subsets]
    assert sorted(collect_labels(loaders[0]) + collect_labels(loaders[1])) == ALL_INDICES
    assert collect_labels(DataLoader(Subset(reader, np.array([9, 3])), 2)) == [9, 3]
    sampler = WeightedRandomSampler([0, 1] + [0] * 48, 3)
    assert collect_labels(DataLoader(reader, 2, sampler=sampler)) == [1, 1, 1]


@parametrize_batching
def test_shuffle_blocks_stay_contiguous_across_ranks_and_workers(path, batching):
    settings = {"shuffle": True, "shuffle_block": 4, "world_size": 2}
    rank_indices = [
        collect_labels(make_loader(path, batching, 2, rank=rank, **settings)) for rank in range(2)
    ]
    assert sorted(rank_indices[0] + rank_indices[1]) == ALL_INDICES
    assert all(np.mean(np.diff(share) == 1) > 0.55 for share in rank_indices)


def delay_worker_start(worker_id):
    time.sleep(0.3 * worker_id)


@parametrize_batching
def test_delayed_worker_joins_current_iteration(path, batching):
    options = {"persistent_workers": True, "worker_init_fn": delay_worker_start}
    loader = make_loader(path, batching, 2, options, shuffle=True)
    for _ in range(2):
        next(iter(loader))
        assert sorted(collect_labels(loader)) == ALL_INDICES


def test_chained_dataset_restarts_after_only_one_worker_advanced(path):
    # Worker 1 gets one batch fewer.
    first_dataset = GraphDataset(path, batch_size=1, indices=[0] * 9)
    chain = first_dataset + GraphDataset(path, shuffle=True, batch_size=8)
    loader = DataLoader(chain, None, num_workers=2, persistent_workers=True)
    for step_count in range(3, 9):
        assert len(list(itertools.islice(loader, step_count))) == step_count
        assert sorted(collect_labels(loader)) == [0] * 9 + ALL_INDICES


@pytest.mark.parametrize("workers", [0, 2])
def test_loaded_state_applies_to_one_iteration(path, workers):
    loader = make_loader(path, "dataset", workers, shuffle=True)
    loader.dataset.set_epoch(0)
    loader.dataset.load_state_dict(loader.dataset.state_at(3))
    assert [len(collect_labels(loader)) for _ in range(2)] == [GRAPH_COUNT - 24, GRAPH_COUNT]
