"""device="cuda" gives the batches of the CPU. tests/gpu runs the first tests on a real GPU."""

import gc
import weakref

import numpy as np
import pytest
import torch
from late_stream import simulate_gpu
from samples import (
    WRITER_OPTIONS,
    assert_same_batch,
    collect_labels,
    make_dense_graph,
    make_heterogeneous_graph,
    make_molecule,
    read_frames,
    write_graphs,
)
from torch.utils.data import DataLoader

from graphrecord import Graph, GraphDataset, GraphRecordError
from graphrecord.loading import batch_builder

GRAPHS = {
    "molecules": [make_molecule(number) for number in range(70)],
    "pairs": [make_dense_graph(number, [0, 3, 50, 20][number % 4]) for number in range(30)],
    "sets": [make_heterogeneous_graph(number) for number in range(30)],
}


@pytest.fixture
def gpu(monkeypatch):
    with simulate_gpu(monkeypatch) as stream:
        yield stream


@pytest.fixture
def path(tmp_path):
    return write_graphs(tmp_path / "g", GRAPHS["molecules"])


def assert_same_as_on_cpu(gpu, path, **options):
    options = {"batch_size": 4, "shuffle": True, **options}
    batches = list(GraphDataset(path, device="cuda", **options))
    assert batches
    for actual, expected in zip(batches, GraphDataset(path, **options), strict=True):
        assert {tensor.device for tensor in actual.tensors().values()} == {gpu.device}
        assert_same_batch(actual.cpu(), expected)


@pytest.mark.parametrize("layout", ["disjoint", "padded"])
@pytest.mark.parametrize("kind", ["plain", "zstd"])
@pytest.mark.parametrize("name", GRAPHS)
def test_stored_graphs_arrive_unchanged(gpu, tmp_path, name, kind, layout):
    path = write_graphs(tmp_path / "g", GRAPHS[name], **WRITER_OPTIONS[kind])
    assert_same_as_on_cpu(gpu, path, layout=layout)


def test_static_shapes_arrive_unchanged(gpu, path):
    assert_same_as_on_cpu(gpu, path, static_shapes=True, max_nodes=200, max_edges=500)


@pytest.mark.parametrize("convert", [np.asarray, torch.tensor])
def test_custom_transform_runs_before_the_transfer(gpu, path, convert):
    assert_same_as_on_cpu(gpu, path, transform=lambda graph: graph.replace(x=convert(-graph["x"])))


def test_state_resumes_on_another_device(gpu, path):
    on_gpu, on_cpu = (
        GraphDataset(path, batch_size=4, shuffle=True, device=device) for device in ("cuda", "cpu")
    )
    batches = iter(DataLoader(on_gpu, batch_size=None))
    for _ in range(3):
        next(batches)
    on_cpu.load_state_dict(on_gpu.state_dict())
    assert collect_labels(on_cpu) == collect_labels(batches) != []


def test_corruption_is_raised_after_the_preceding_batches_or_skipped(gpu, path):
    frames, labels = read_frames(path), []
    frames[31] = frames[31][:-1] + bytes([frames[31][-1] ^ 1])
    path.write_bytes(b"".join(frames))
    batches = GraphDataset(path, batch_size=2, device="cuda")
    with pytest.raises(GraphRecordError, match="record 31 "):
        labels.extend(y for batch in batches for y in batch["y"].tolist())
    assert labels == list(range(30))
    assert_same_as_on_cpu(gpu, path, on_error="skip")


def test_repeated_edge_is_rejected_in_a_padded_batch(gpu, tmp_path):
    graphs = [Graph({"x": np.ones(3)}, edge_index=[[0, 1], [2, 2]])] * 2
    graphs.append(Graph({"x": np.ones(3)}, edge_index=[[0, 1, 0], [2, 2, 2]]))
    path = write_graphs(tmp_path / "g", graphs)
    batches = iter(GraphDataset(path, batch_size=2, layout="padded", device="cuda"))
    assert next(batches)["adj"].sum() == 4
    with pytest.raises(GraphRecordError, match="repeated edge"):
        next(batches)


def test_batches_of_one_group_are_independent_for_autograd(gpu, path):
    token, losses = torch.ones(4, device=gpu.device, requires_grad=True), []
    for batch in GraphDataset(path, batch_size=2, device="cuda"):
        batch["x"] -= 1
        losses.append((batch["x"] * token).sum())
    sum(losses).backward()
    for batch in GraphDataset(path, batch_size=2, device="cuda"):
        token.grad, batch["x"][0] = None, token
        batch["x"].sum().backward()
        assert token.grad.tolist() == [1] * 4


def test_each_batch_is_recorded_on_the_stream_that_receives_it(gpu, path):
    batches = iter(GraphDataset(path, batch_size=2, device="cuda"))
    for step in range(35):
        gpu.current_stream = step
        assert all(map(gpu.is_recorded, next(batches).tensors().values()))


def test_workers_are_rejected_before_they_start(gpu, path):
    loader = DataLoader(GraphDataset(path, batch_size=4, device="cuda"), None, num_workers=1)
    with pytest.raises(GraphRecordError, match="num_workers=0"):
        iter(loader)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "cuda"}, "needs batch_size="),
        ({"device": "cuda:99", "batch_size": 2}, "torch finds"),
        ({"device": "meta", "batch_size": 2}, "batch.to"),
        ({"device": "gpu", "batch_size": 2}, "not a torch device"),
        ({"num_threads": 0}, "num_threads"),
    ],
)
def test_invalid_options_are_rejected(gpu, path, options, message):
    with pytest.raises(GraphRecordError, match=message):
        GraphDataset(path, **options)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_consumed_batches_are_freed_without_garbage_collection(gpu, path, device, request):
    gc.disable()
    request.addfinalizer(gc.enable)
    activations, storages = [], []
    for batch in GraphDataset(path, batch_size=1, device=device):
        batch["activation"] = torch.ones(1)
        activations.append(weakref.ref(batch["activation"]))
        storages.append(weakref.ref(batch["x"].untyped_storage()))
        assert sum(reference() is not None for reference in activations) <= 2
    del batch
    assert [reference() for reference in storages] == [None] * 70


def test_buffers_are_bounded_and_reused_only_after_their_copies(monkeypatch, path):
    monkeypatch.setattr(batch_builder, "_GROUP_BYTES", 0)
    with simulate_gpu(monkeypatch) as stream:
        dataset = GraphDataset(path, batch_size=2, shuffle=True, device="cuda", num_threads=2)
        for _ in range(8):
            next(iter(dataset))  # An abandoned iteration leaves copies in progress.
            assert sorted(collect_labels(dataset)) == list(range(70))
        assert stream.pending
        assert stream.buffer_count < stream.started_count / 4
