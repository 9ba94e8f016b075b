"""Batches are built ahead of the loop, by one route, and an error never ends an epoch quietly."""

import threading

import numpy as np
import pytest
import torch
from samples import assert_same_batch, collect_labels, make_molecule, write_graphs
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.data import DataLoader

from graphrecord import Batch, Graph, GraphDataset, GraphRecordError, collate
from graphrecord import transforms as T
from graphrecord.loading import resources
from graphrecord.loading.read_groups import ReadGroup

GRAPHS = [make_molecule(number) for number in range(60)]


@pytest.fixture
def path(tmp_path):
    return write_graphs(tmp_path / "g", GRAPHS)


def test_later_batches_are_read_while_the_loop_is_busy(path, monkeypatch):
    read, is_read = ReadGroup.read, threading.Event()

    def read_and_signal(group, *arguments):
        if group.positions[0] > 10 and threading.current_thread() is not threading.main_thread():
            is_read.set()
        return read(group, *arguments)

    monkeypatch.setattr(ReadGroup, "read", read_and_signal)
    batches = iter(GraphDataset(path, batch_size=1))
    next(batches), next(batches)
    assert is_read.wait(20)


def test_failed_group_read_is_raised_even_if_a_retry_succeeds(path, monkeypatch):
    read = ReadGroup.read

    def fail_for_groups(group, *arguments):
        if len(group.batches) > 1:
            raise KeyError("a fault in the group read")
        return read(group, *arguments)

    monkeypatch.setattr(ReadGroup, "read", fail_for_groups)
    with pytest.raises(KeyError, match="a fault"):
        list(GraphDataset(path, batch_size=2))


@pytest.mark.parametrize("thread_count", [1, 7])
def test_batches_are_independent_of_the_thread_count(path, thread_count):
    for step, batch in enumerate(GraphDataset(path, batch_size=3, num_threads=thread_count)):
        assert_same_batch(batch, collate(GRAPHS[3 * step :][:3]))
        assert all(tensor.is_contiguous() for tensor in batch.tensors().values())
    assert step == 19


def test_builtin_transform_error_is_raised_after_the_preceding_batches(tmp_path):
    positions = np.random.default_rng(0).random((30, 4, 3))
    positions[21, 2, 0] = np.nan
    graphs = [Graph({"pos": pos}, context={"y": y}) for y, pos in enumerate(positions)]
    transform = [T.Declare(points="pos"), T.KNNGraph(2)]
    dataset = GraphDataset(write_graphs(tmp_path / "g", graphs), batch_size=2, transform=transform)
    labels = []
    with pytest.raises(GraphRecordError, match="record 21 "):
        labels.extend(y for batch in dataset for y in batch["y"].tolist())
    assert labels == list(range(20))


@pytest.mark.parametrize("batch_size", [None, 4])
@pytest.mark.parametrize("error_type", [ValueError, StopIteration, KeyboardInterrupt])
def test_iterator_keeps_raising_after_an_error(path, batch_size, error_type):
    def fail_once(graph):
        if graph["y"] == 5:
            raise error_type
        return graph

    dataset = GraphDataset(path, batch_size=batch_size, transform=fail_once)
    items = iter(DataLoader(dataset, batch_size=None if batch_size else 4, collate_fn=list))
    next(items)
    with pytest.raises(GraphRecordError if error_type is StopIteration else error_type):
        next(items)
    for _ in range(3):
        with pytest.raises(GraphRecordError, match=f"cannot continue.*{error_type.__name__}"):
            next(items)


@pytest.mark.parametrize("layout", ["disjoint", "padded"])
def test_build_batch_equals_the_first_batch(tmp_path, layout):
    rng = np.random.default_rng(0)
    graphs = [
        Graph({"pos": rng.random((size, 3), np.float32), "unused": np.ones(size)}, context={"y": 1})
        for size in (5, 9, 2)
    ]
    transform = [T.Declare(points="pos"), T.RandomRotate(), T.KNNGraph(3)]
    options = {"batch_size": 3, "fields": ["pos", "y"], "layout": layout, "transform": transform}
    dataset = GraphDataset(write_graphs(tmp_path / "g", graphs), **options)
    assert_same_batch(dataset.build_batch(iter(graphs)), next(iter(dataset)))
    assert "y" not in dataset.build_batch(graphs[0].replace(y=None))
    with pytest.raises(GraphRecordError, match="at least one graph"):
        dataset.build_batch([])


def test_batch_is_a_pytree():
    batch = collate(GRAPHS[:3])
    assert sum(map(torch.is_tensor, tree_leaves(batch))) == len(batch.tensors())
    copied = tree_map_only(torch.Tensor, torch.clone, batch)
    assert type(copied) is Batch
    assert copied.num_graphs == 3
    assert collect_labels([copied]) == [0, 1, 2]
    assert [graph.num_nodes for graph in copied.unbatch()] == [g.num_nodes for g in GRAPHS[:3]]


def test_batch_repr_lists_shapes_and_no_values():
    graphs = [
        Graph({"x": np.ones((size, 2), np.float32)}, context={"id": "a"}) for size in (90, 10)
    ]
    assert " ".join(repr(collate(graphs)).split()) == (
        "Batch of 2 graph(s) on cpu: x=float32[100,2], id=list[2], batch=int64[100], ptr=int64[3]"
    )


@pytest.mark.parametrize(
    ("core_count", "local_ranks", "expected"), [(12, 4, 3), (2, 8, 1), (64, 1, 16)]
)
def test_default_thread_count_is_the_ranks_share(monkeypatch, core_count, local_ranks, expected):
    monkeypatch.setattr(resources, "get_usable_core_count", lambda: core_count)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(local_ranks))
    assert resources._get_default_thread_count() == expected


def test_groups_shrink_when_transforms_enlarge_the_batches(tmp_path, monkeypatch):
    read, batch_counts = ReadGroup.read, []

    def read_and_count(group, *arguments):
        batch_counts.append(len(group.batches))
        return read(group, *arguments)

    monkeypatch.setattr(ReadGroup, "read", read_and_count)
    graphs = [Graph({"pos": pos}) for pos in np.random.default_rng(0).random((60, 500, 3), "f4")]
    options = {"transform": [T.Declare(points="pos"), T.KNNGraph(2)], "batch_size": 1}
    path = write_graphs(tmp_path / "g", graphs)
    assert sum(1 for _ in GraphDataset(path, layout="padded", **options)) == 60
    assert max(batch_counts) <= 4  # Each batch has 5 MB, from 6 kB.
    assert sum(1 for _ in GraphDataset(path, **options)) == 60
    assert max(batch_counts) > 8
