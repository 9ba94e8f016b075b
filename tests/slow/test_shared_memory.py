"""Reuse of batch memory must never change data that the caller still references."""

import gc
import itertools
import multiprocessing
import os
import resource
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from samples import assert_same_batch, make_molecule, write_graphs
from torch.utils.data import DataLoader

from graphrecord import GraphDataset, Reader, collate
from graphrecord.loading.batching import shared_memory

GRAPHS = [make_molecule(number, 200 + number % 7 * 40, 64) for number in range(120)]
parametrize_workers = pytest.mark.parametrize("workers", [0, 2])


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_graphs(tmp_path_factory.mktemp("data") / "g", GRAPHS)


def make_loader(path, workers, **options):
    return DataLoader(GraphDataset(path, batch_size=2), None, num_workers=workers, **options)


def make_expected_batch(step):
    return collate(GRAPHS[2 * step : 2 * step + 2])


def count_shared_mappings():
    return Path("/proc/self/maps").read_text().count("memfd:graphrecord")


@pytest.mark.parametrize("max_held", [5, 4096])
@parametrize_workers
def test_retained_batches_are_not_overwritten(path, workers, max_held, monkeypatch):
    monkeypatch.setattr(shared_memory, "_MAX_PARENT_LEASES", max_held)
    loader = make_loader(path, workers, persistent_workers=bool(workers))
    retained = list(loader)
    for batch in loader:
        batch["x"].zero_()
    for step, batch in enumerate(retained):
        assert_same_batch(batch, make_expected_batch(step))


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[3:],
        lambda x: x.numpy().T[::2],
        lambda x: np.from_dlpack(x),
        lambda x: x.detach().view(torch.int32),
        lambda x: memoryview(x.numpy()),
    ],
)
@parametrize_workers
def test_retained_views_are_not_overwritten(path, workers, view):
    retained = [view(batch["x"]) for batch in make_loader(path, workers)]
    for step, values in enumerate(retained):
        np.testing.assert_array_equal(values, view(make_expected_batch(step)["x"]))


def get_base_address(tensor):
    """Return the address of the backing array, which small batches of a read group share."""
    return tensor.untyped_storage().graphrecord_memory.base.ctypes.data


@parametrize_workers
def test_memory_is_reused_and_then_released(path, workers):
    gc.collect()
    initial_mappings = count_shared_mappings()
    initial_descriptors = len(os.listdir("/proc/self/fd"))
    loader = make_loader(path, workers, persistent_workers=bool(workers))
    addresses, peak_mappings = set(), 0
    for _ in range(3):
        for batch in loader:
            addresses.add(get_base_address(batch["x"]))
            peak_mappings = max(peak_mappings, count_shared_mappings() - initial_mappings)
    assert len(addresses) < 30
    assert 0 < peak_mappings < 30 if workers else not peak_mappings
    del loader, batch
    gc.collect()
    assert count_shared_mappings() == initial_mappings
    assert len(os.listdir("/proc/self/fd")) <= initial_descriptors + 2


def collate_with_extras(graphs, cache={}):  # noqa: B006 - each worker keeps its first batch
    batch = collate(graphs)
    first = cache.setdefault(os.getpid(), batch["x"])
    return batch["x"], batch["x"][1:], batch["x"] + 1, first, torch.empty(0)


def test_collate_fn_can_return_views_copies_and_earlier_tensors(path):
    items = list(DataLoader(Reader(path), 2, num_workers=1, collate_fn=collate_with_extras))
    for step, (x, view, plus_one, first, _) in enumerate(items):
        assert torch.equal(x, make_expected_batch(step)["x"])
        assert view.data_ptr() == x[1:].data_ptr()
        assert torch.equal(plus_one, x + 1)
        assert torch.equal(first, make_expected_batch(0)["x"])


def test_batch_in_forked_child_is_not_overwritten(path):
    context, batches = multiprocessing.get_context("fork"), iter(make_loader(path, 1))
    retained = [next(batches)["x"].numpy()]
    parent_finished = context.Event()
    original = make_expected_batch(0)["x"].numpy()

    def check_batch():
        parent_finished.wait()
        sys.exit(not np.array_equal(retained[0], original))

    child = context.Process(target=check_batch)
    child.start()
    retained.clear()
    assert sum(1 for _ in batches) == 59
    parent_finished.set()
    child.join()
    assert child.exitcode == 0


def test_workers_need_few_descriptors_and_no_dev_shm_files(path):
    script = """
import multiprocessing, resource, sys, torch
from graphrecord import GraphDataset
multiprocessing.set_forkserver_preload(["graphrecord.loading.dataset"])
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
dataset = GraphDataset(sys.argv[1], batch_size=1)
batches = list(torch.utils.data.DataLoader(dataset, None, num_workers=2))
assert [batch["y"].item() for batch in batches] == list(range(120))
assert "/dev/shm/torch" not in open("/proc/self/maps").read()
"""
    subprocess.run([sys.executable, "-c", script, path], check=True, timeout=120)


@parametrize_workers
def test_numpy_view_stays_valid_after_share_memory(path, workers):
    batches = iter(make_loader(path, workers))
    batch = next(batches)
    retained = batch["x"].numpy()
    batch["x"].share_memory_()
    del batch
    assert sum(1 for _ in batches) == 59
    np.testing.assert_array_equal(retained, make_expected_batch(0)["x"])


def test_repeated_forks_do_not_leak_mappings(path):
    loader, counts = make_loader(path, 1, persistent_workers=True), []
    for _ in range(12):
        retained = list(itertools.islice(loader, 3))
        child = multiprocessing.get_context("fork").Process()
        child.start()
        child.join()
        del retained
        counts.append(count_shared_mappings())
    assert counts[-1] <= counts[2] + 6


TABLE = torch.ones(1000, 100)


def collate_with_table_row(graphs):
    return collate(graphs), TABLE[int(graphs[0]["y"])]


def test_views_of_user_tensor_share_one_storage(path):
    loader = DataLoader(Reader(path), 30, num_workers=1, collate_fn=collate_with_table_row)
    rows = [row for _, row in loader]
    assert len({row.untyped_storage().data_ptr() for row in rows}) == 1 < len(rows)


def test_custom_storage_reducer_is_preserved_by_fork_and_collate(path):
    script = """
import sys, torch, graphrecord
from multiprocessing.reduction import ForkingPickler
def reduce_to_sevens(storage):
    return torch.UntypedStorage, ([7] * storage.nbytes(),)
ForkingPickler.register(torch.UntypedStorage, reduce_to_sevens)
extra = lambda graphs: (graphrecord.collate(graphs), torch.zeros(2, dtype=torch.uint8))
data = graphrecord.GraphDataset(sys.argv[1], indices=[5])
options = dict(num_workers=1, collate_fn=extra, multiprocessing_context="fork")
((batch, custom),) = torch.utils.data.DataLoader(data, **options)
assert (batch["y"].tolist(), custom.tolist()) == ([5], [7, 7])
"""
    subprocess.run([sys.executable, "-c", script, path], check=True, timeout=120)


def test_dataset_count_can_exceed_descriptor_limit(path):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    descriptor_limit = 2 * len(os.listdir("/proc/self/fd")) + 50
    resource.setrlimit(resource.RLIMIT_NOFILE, (descriptor_limit, limits[1]))
    try:
        retained = [
            GraphDataset(path, indices=[number % 120]) for number in range(descriptor_limit)
        ]
        assert [next(iter(dataset)) for dataset in retained][:3] == GRAPHS[:3]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
