"""Streams, pinned memory and other libraries on a real GPU."""

import os
import socket

import pytest
import torch
from samples import assert_same_batch, collect_labels, make_molecule, write_graphs
from test_device import (  # noqa: F401
    GRAPHS,
    path,
    test_batches_of_one_group_are_independent_for_autograd,
    test_consumed_batches_are_freed_without_garbage_collection,
    test_corruption_is_raised_after_the_preceding_batches_or_skipped,
    test_custom_transform_runs_before_the_transfer,
    test_repeated_edge_is_rejected_in_a_padded_batch,
    test_state_resumes_on_another_device,
    test_static_shapes_arrive_unchanged,
    test_stored_graphs_arrive_unchanged,
)
from torch.utils.data import DataLoader

from graphrecord import GraphDataset
from graphrecord.loading import batch_builder

STATIC = {"static_shapes": True, "batch_size": 4, "max_nodes": 200, "max_edges": 500}


@pytest.fixture
def large_path(tmp_path):
    return write_graphs(tmp_path / "large", [make_molecule(n, 2000, 200) for n in range(120)])


def delay_stream():
    torch.cuda._sleep(10_000_000)  # About 5 ms.


@pytest.mark.parametrize("pinned_by_loader", [False, True])
def test_batches_are_intact_on_a_busy_stream(large_path, pinned_by_loader):
    dataset = GraphDataset(large_path, batch_size=1, device=None if pinned_by_loader else "cuda")
    copies = []
    with torch.cuda.stream(torch.cuda.Stream()):
        for batch in DataLoader(dataset, None, pin_memory=True):
            assert batch["x"].is_pinned() == pinned_by_loader
            delay_stream()
            copies.append(batch.cuda(non_blocking=True)["x"].clone())
    torch.cuda.synchronize()
    for copy, expected in zip(copies, GraphDataset(large_path, batch_size=1), strict=True):
        assert copy.cpu().equal(expected["x"])


@pytest.mark.parametrize("layout", ["disjoint", "padded"])
@pytest.mark.parametrize("name", GRAPHS)
def test_pinned_batches_equal_unpinned_ones(tmp_path, name, layout):
    dataset = GraphDataset(write_graphs(tmp_path / "g", GRAPHS[name]), batch_size=3, layout=layout)
    pinned = list(DataLoader(dataset, None, pin_memory=True))
    for actual, expected in zip(pinned, dataset, strict=True):
        assert all(tensor.is_pinned() for tensor in actual.tensors().values() if tensor.numel())
        assert_same_batch(actual, expected)


def test_device_memory_is_bounded_when_the_gpu_is_behind(large_path, monkeypatch):
    monkeypatch.setattr(batch_builder, "_GROUP_BYTES", 0)
    torch.cuda.empty_cache()
    reserved_before = torch.cuda.memory_reserved()
    for _ in GraphDataset(large_path, batch_size=1, device="cuda"):
        delay_stream()
    assert torch.cuda.memory_reserved() - reserved_before < large_path.stat().st_size / 4


@pytest.mark.parametrize("options", [{}, {"layout": "padded"}, {"output": "pyg"}, STATIC])
def test_delivery_never_synchronizes(path, options):  # noqa: F811
    dataset = GraphDataset(path, device="cuda", **{"batch_size": 4, **options})
    torch.cuda.set_sync_debug_mode("error")
    try:
        batches = list(dataset)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert collect_labels(batches)[:4] == [0, 1, 2, 3]


def test_pyg_batches_unbatch_on_the_device(path):  # noqa: F811
    from torch_geometric.loader import PrefetchLoader

    options = {"batch_size": 4, "output": "pyg"}
    prefetched = PrefetchLoader(DataLoader(GraphDataset(path, **options), None))
    for actual, expected in zip(
        GraphDataset(path, device="cuda", **options), prefetched, strict=True
    ):
        assert actual.ptr.equal(expected.ptr)
        for graph, expected_graph in zip(
            actual.to_data_list(), expected.to_data_list(), strict=True
        ):
            assert graph.x.equal(expected_graph.x)
            assert graph.edge_index.equal(expected_graph.edge_index)


def test_cuda_graph_is_captured_while_threads_read(large_path):
    limits = {"static_shapes": True, "batch_size": 1, "max_nodes": 2001, "max_edges": 20_000}
    batches = iter(GraphDataset(large_path, device="cuda", **limits))
    static_x, graph = torch.zeros_like(next(batches)["x"]), torch.cuda.CUDAGraph()
    expected = [batch["x"].max() for batch in GraphDataset(large_path, **limits)]
    maxima = []
    for step, batch in enumerate(batches):
        if step < 8:  # While the threads are still allocating pinned memory.
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                for _ in range(500):
                    maximum = static_x.max()
        static_x.copy_(batch["x"])
        graph.replay()
        maxima.append(maximum.cpu())
    assert maxima == expected[1:]


def test_distributed_data_parallel_takes_the_batches(path, tmp_path):  # noqa: F811
    class Model(torch.nn.Linear):
        def forward(self, batch):
            return super().forward(batch["x"]).sum() / batch.num_graphs

    os.environ["NCCL_SOCKET_IFNAME"] = socket.if_indextoname(1)
    torch.distributed.init_process_group("nccl", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        model = torch.nn.parallel.DistributedDataParallel(Model(4, 1).cuda(), device_ids=[0])
        for batch in GraphDataset(path, batch_size=7, device="cuda"):
            model(batch).backward()
        expected = sum(torch.tensor(graph["x"]).sum(0) for graph in GRAPHS["molecules"]) / 7
        torch.testing.assert_close(
            model.module.weight.grad[0].cpu(), expected, atol=1e-3, rtol=1e-4
        )
    finally:
        torch.distributed.destroy_process_group()


def test_lightning_trains_on_every_graph(path, tmp_path):  # noqa: F811
    import lightning

    batches = []

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)

        def training_step(self, batch):
            batches.append(batch)
            return self.layer(batch["x"]).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    dataset = GraphDataset(path, shuffle=True, max_nodes=100, device="cuda")
    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="gpu", devices=1, max_epochs=2, **options)
    trainer.fit(Model(), DataLoader(dataset, batch_size=None))
    assert sorted(collect_labels(batches)) == sorted([*range(70)] * 2)
