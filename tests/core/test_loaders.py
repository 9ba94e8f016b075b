"""Datasets nested in other datasets, and Readers wrapped by other classes."""

import pickle
import subprocess
import sys
from itertools import islice

import numpy as np
import pytest
import torch
from samples import assert_raises_in_worker, collect_labels, make_molecule, write_graphs
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, get_worker_info

import graphrecord
from graphrecord import GraphDataset, GraphRecordError, Reader, collate, transforms

GRAPH_COUNT = 20
ALL_INDICES = list(range(GRAPH_COUNT))
FORK_OPTIONS = {"num_workers": 2, "multiprocessing_context": "fork"}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_graphs(tmp_path_factory.mktemp("data") / "g", map(make_molecule, ALL_INDICES))


class RepeatedDataset(IterableDataset):
    def __init__(self, source, repeat_count):
        self.sources, self.repeat_count = {"inner": [source]}, repeat_count

    def __iter__(self):
        for _ in range(self.repeat_count):
            yield from self.sources["inner"][0]


@pytest.mark.parametrize(
    "worker_options", [{}, FORK_OPTIONS, {**FORK_OPTIONS, "persistent_workers": True}]
)
def test_each_wrapper_iteration_advances_epoch(path, worker_options):
    reference = GraphDataset(path, shuffle=True, batch_size=5)
    loader = DataLoader(
        RepeatedDataset(GraphDataset(path, shuffle=True, batch_size=5), 3), None, **worker_options
    )
    for _ in range(2):
        assert collect_labels(loader) == [n for _ in range(3) for n in collect_labels(reference)]


def test_subclass_overriding_iter_receives_graph_objects(path):
    class EvenLabelDataset(GraphDataset):
        def __iter__(self):
            return (graph for graph in super().__iter__() if graph["y"] % 2 == 0)

    assert (
        sorted(collect_labels(DataLoader(EvenLabelDataset(path, shuffle=True), 3, **FORK_OPTIONS)))
        == ALL_INDICES[::2]
    )


class WorkerShardedDataset(RepeatedDataset):
    def __iter__(self):
        worker = get_worker_info()
        yield from islice(super().__iter__(), worker.id, None, worker.num_workers)


class WorkerSeededDataset(RepeatedDataset):
    def __iter__(self):
        torch.manual_seed(get_worker_info().id)
        yield from super().__iter__()


def test_wrapper_that_shards_by_worker_id_is_rejected(path):
    with assert_raises_in_worker("WorkerShardedDataset.__iter__ appears to shard by worker id"):
        list(DataLoader(WorkerShardedDataset(GraphDataset(path), 1), 3, **FORK_OPTIONS))
    loader = DataLoader(WorkerSeededDataset(GraphDataset(path), 1), 3, **FORK_OPTIONS)
    assert sorted(collect_labels(loader)) == ALL_INDICES


def test_assignment_to_option_is_rejected(path):
    class ScaledDataset(GraphDataset):
        def __init__(self, path):
            super().__init__(path)
            self.seed = 1

    for dataset in GraphDataset(path), ScaledDataset(path):
        with pytest.raises(AttributeError, match="Create another with transform="):
            dataset.transform = transforms.Center()
    dataset.seed += 1
    assert dataset.seed == 2


def test_repr_shows_settings_without_credentials(path):
    assert repr(GraphDataset(path)) == f"<GraphDataset of 20 graphs in {path}>"
    dataset = GraphDataset(
        path,
        shuffle=True,
        max_nodes=99,
        indices=np.arange(7),
        fields=["x", "y"],
        storage_options={"secret": "hunter2"},
    )
    assert repr(dataset).endswith(
        ": shuffle=True, max_nodes=99, fields=['x', 'y'], indices=<array of 7>, "
        "storage_options=...>"
    )


def test_misspelt_option_names_correct_one(path):
    with pytest.raises(TypeError, match="Did you mean 'max_nodes'"):
        GraphDataset(path, max_node=5)


def test_dir_lists_public_names():
    assert dir(graphrecord) == sorted(graphrecord.__all__)


def test_chain_with_world_size_1_is_partitioned_across_workers(path):
    chain = GraphDataset(path, world_size=1) + GraphDataset(path, world_size=1)
    assert sorted(collect_labels(DataLoader(chain, 3, **FORK_OPTIONS))) == sorted(ALL_INDICES * 2)


def test_world_size_1_dataset_inside_worker_reads_all_graphs(path):
    inner = GraphDataset(path, world_size=1)

    class CountingDataset(Dataset):
        def __getitem__(self, _):
            return len(list(inner))

    assert list(DataLoader(CountingDataset(), None, sampler=range(2), **FORK_OPTIONS)) == [
        GRAPH_COUNT,
        GRAPH_COUNT,
    ]
    outer = GraphDataset(path, transform=lambda g: g.replace(y=np.array(len(list(inner)))))
    assert set(collect_labels(DataLoader(outer, 10, **FORK_OPTIONS))) == {GRAPH_COUNT}


def test_ambiguous_worker_partition_is_rejected_unless_rank_is_set(path):
    captured = GraphDataset(path)

    class ClosureDataset(IterableDataset):
        def __iter__(self):
            return iter(captured)

    for wrapper in ClosureDataset(), RepeatedDataset(GraphDataset(path, world_size=1), 1):
        with assert_raises_in_worker("split its graphs or each read all"):
            list(DataLoader(wrapper, 3, **FORK_OPTIONS))
    with_explicit_rank = RepeatedDataset(GraphDataset(path, rank=0, world_size=1), 1)
    assert sorted(collect_labels(DataLoader(with_explicit_rank, 3, **FORK_OPTIONS))) == ALL_INDICES


@pytest.mark.parametrize("drop_last", [False, True])
def test_batched_reads_match_dataloader_batch_boundaries(path, drop_last):
    def read_batch_ids(collate_fn):
        dataset = GraphDataset(path, shuffle=True)
        loader = DataLoader(dataset, 3, collate_fn=collate_fn, drop_last=drop_last, **FORK_OPTIONS)
        return [batch["id"] for batch in loader]

    assert read_batch_ids(None) == read_batch_ids(lambda graphs: collate(graphs))


class LastThreeReader(Reader):
    def __len__(self):
        return 3

    def __getitem__(self, index):
        return super().__getitem__(GRAPH_COUNT - 3 + index)


class DelegatingReader:
    def __init__(self, path):
        self.reader = Reader(path)

    def __getattr__(self, name):
        return getattr(self.reader, name)

    def __len__(self):
        return 3

    def __getitem__(self, index):
        return self.reader[GRAPH_COUNT - 3 + index]


@pytest.mark.parametrize("reader_class", [LastThreeReader, DelegatingReader])
def test_overridden_getitem_is_not_bypassed(path, reader_class):
    assert collect_labels(DataLoader(reader_class(path), 2)) == ALL_INDICES[-3:]
    assert collect_labels(DataLoader(Subset(reader_class(path), [2, 0]), 2)) == [
        GRAPH_COUNT - 1,
        GRAPH_COUNT - 3,
    ]
    assert [int(graph["y"]) for graph in reader_class(path)] == ALL_INDICES[-3:]


def test_nested_subsets(path):
    nested = Subset(Subset(Reader(path), [9, 7, 5, 3]), [3, 0])
    assert collect_labels(DataLoader(nested, 2)) == [3, 9]
    assert collect_labels(DataLoader(nested, 2, collate_fn=lambda graphs: collate(graphs))) == [
        3,
        9,
    ]


@pytest.mark.parametrize("worker_options", [{}, {**FORK_OPTIONS, "timeout": 60}])
def test_corruption_is_raised_when_collate_fn_returns_graphs(tmp_path, worker_options):
    path = write_graphs(tmp_path / "g", map(make_molecule, ALL_INDICES))
    data = bytearray(path.read_bytes())
    data[data.index(make_molecule(7)["x"].tobytes())] ^= 1
    path.write_bytes(data)
    batches = list(DataLoader(Reader(path), 4, collate_fn=list, **worker_options))
    assert batches[1][2] == make_molecule(6)
    with pytest.raises(GraphRecordError, match="record 7"):
        batches[1][3]["x"]


def test_dataloader_is_patched_only_once_a_dataset_exists(path):
    script = """
import pickle, sys
meta_path = list(sys.meta_path)
from graphrecord import Reader
reader = Reader(sys.argv[1])
assert "torch" not in sys.modules and sys.meta_path == meta_path
from torch.utils.data import DataLoader, dataloader
def is_patched():
    return hasattr(dataloader._BaseDataLoaderIter.__next__, "__wrapped__")
assert next(iter(DataLoader(reader, batch_size=3)))["id"] == ["m0", "m1", "m2"]
from graphrecord import GraphDataset
assert not is_patched()
pickle.load(sys.stdin.buffer)
assert is_patched()
"""
    pickled_dataset = pickle.dumps(GraphDataset(path))
    subprocess.run([sys.executable, "-c", script, path], input=pickled_dataset, check=True)


def test_layout_is_preserved_across_edits_and_workers(path):
    dataset = GraphDataset(path, layout="padded")
    graphs = next(iter(DataLoader(dataset, 3, collate_fn=list, **FORK_OPTIONS)))
    edits = [
        lambda graph: graph,
        lambda graph: graph.replace(x=graph["x"] * 2),
        lambda graph: graph.replace(x=torch.as_tensor(graph["x"][:, :1])),
        lambda graph: graph.subgraph([0]),
    ]
    for edit in edits:
        assert "adj" in collate(map(edit, graphs))
    assert graphs[0] == make_molecule(0)


def get_epoch_order(path, epoch, **settings):
    dataset = GraphDataset(path, shuffle=True, batch_size=5, **settings)
    dataset.set_epoch(epoch)
    return collect_labels(dataset)


def test_unread_dataset_in_wrapper_keeps_its_state(path):
    unread = GraphDataset(path, shuffle=True, batch_size=5)
    unread.load_state_dict(unread.state_at(1, epoch=3))
    wrapper = RepeatedDataset(GraphDataset(path), 1)
    wrapper.unread = unread
    assert sorted(collect_labels(DataLoader(wrapper, 4, **FORK_OPTIONS))) == ALL_INDICES
    assert collect_labels(unread) == get_epoch_order(path, 3)[5:]


def test_set_epoch_in_worker_init_fn(path):
    def set_worker_epoch(_):
        torch.utils.data.get_worker_info().dataset.set_epoch(5)

    dataset = GraphDataset(path, shuffle=True, batch_size=5)
    assert collect_labels(
        DataLoader(dataset, None, worker_init_fn=set_worker_epoch, **FORK_OPTIONS)
    ) == get_epoch_order(path, 5)


def test_persistent_workers_apply_shuffle_block_from_loaded_state(path):
    dataset = GraphDataset(path, shuffle=True, batch_size=5)
    loader = DataLoader(dataset, None, persistent_workers=True, **FORK_OPTIONS)
    next(iter(loader))
    checkpointed = GraphDataset(path, shuffle=True, batch_size=5, shuffle_block=3)
    dataset.load_state_dict(checkpointed.state_at(1))
    assert collect_labels(loader) == get_epoch_order(path, 0, shuffle_block=3)[5:]


def test_dataloader_of_unrelated_dataset_is_unaffected():
    nested = []
    for _ in range(5000):
        nested = [nested]
    wrapper = RepeatedDataset(range(3), 1)
    wrapper.nested, wrapper.itself = nested, wrapper
    assert list(DataLoader(wrapper, 3, collate_fn=sum)) == [3]
