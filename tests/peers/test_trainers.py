"""Lightning and Accelerate receive every graph."""

import json
from pathlib import Path

import lightning
import pytest
import torch
from accelerate import Accelerator
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning_resume import assert_exact_resume
from samples import collect_labels, make_molecule, write_graphs
from subprocesses import run_torchrun
from torch.utils.data import DataLoader

from graphrecord import GraphDataset, GraphRecordError

GRAPH_COUNT = 200  # 100 per rank: 4 batches of up to 32, or 6 if 3 workers batch separately.


def test_two_ranks_read_each_graph_once_per_epoch(tmp_path):
    write_graphs(tmp_path / "g", map(make_molecule, range(GRAPH_COUNT)))
    run_torchrun(2, Path(__file__).with_name("trainers_program.py"), tmp_path)
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]

    def get_seen_numbers(name):
        return [number for rank in ranks for batch in rank[name] for number in batch]

    for name, steps in ("dataset", 4), ("loader", 6), ("accelerate", 4):
        first, second = get_seen_numbers(f"{name}/train/0"), get_seen_numbers(f"{name}/train/1")
        assert sorted(first) == sorted(second) == list(range(GRAPH_COUNT))
        assert first != second
        assert [len(rank[f"{name}/train/1"]) for rank in ranks] == [steps, steps]
    for name in "dataset", "loader":
        assert sorted(get_seen_numbers(f"{name}/validate/1")) == list(range(65))
    for name, graph_count in ("mesh/train/0", GRAPH_COUNT), ("mesh/validate/0", 65):
        assert ranks[0][name] == ranks[1][name]
        assert sorted(n for batch in ranks[0][name] for n in batch) == list(range(graph_count))
    assert "out of accelerator.prepare()" in ranks[0]["error"]


@pytest.mark.parametrize(("dataset_batch_size", "loader_batch_size"), [(4, None), (None, 4)])
@pytest.mark.parametrize("context", [None, "spawn"])
def test_accelerate_prepare_is_rejected_in_single_process(
    tmp_path, dataset_batch_size, loader_batch_size, context
):
    dataset = GraphDataset(
        write_graphs(tmp_path / "g", map(make_molecule, range(8))), batch_size=dataset_batch_size
    )
    workers = {"num_workers": 1, "multiprocessing_context": context} if context else {}
    with pytest.raises(GraphRecordError, match=r"out of accelerator\.prepare"):
        list(Accelerator(cpu=True).prepare(DataLoader(dataset, loader_batch_size, **workers)))


@pytest.mark.parametrize("limits", [{"max_nodes": 40}, {"batch_size": 5}], ids=str)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"estimate_steps": True},
        {"reload_dataloaders_every_n_epochs": 1},
        {"estimate_steps": True, "workers": 2},
    ],
    ids=str,
)
def test_stateful_loader_resumes_lightning_exactly_from_every_checkpoint(tmp_path, limits, options):
    path = write_graphs(tmp_path / "g", map(make_molecule, range(20)))
    assert_exact_resume(path, tmp_path, limits, **options)


def select_epoch_indices(epoch):
    return range(10 * epoch, 10 * epoch + 6)


class Model(lightning.LightningModule):
    def __init__(self, path, workers, reuse_dataset):
        super().__init__()
        self.layer, self.seen = torch.nn.Linear(4, 1), []
        self.path, self.workers = path, workers
        self.reused_dataset = reuse_dataset and GraphDataset(
            path, indices=select_epoch_indices, batch_size=2
        )

    def train_dataloader(self):
        dataset = self.reused_dataset or GraphDataset(
            self.path, indices=select_epoch_indices, batch_size=2
        )
        context = "fork" if self.workers else None  # Else each worker imports Lightning again.
        return DataLoader(dataset, None, num_workers=self.workers, multiprocessing_context=context)

    def val_dataloader(self):
        return DataLoader(GraphDataset(self.path, indices=[0], batch_size=1), None)

    def training_step(self, batch):
        self.seen += collect_labels([batch])
        return self.layer(batch["x"]).mean()

    def validation_step(self, batch):
        pass

    def configure_optimizers(self):
        if self.workers:  # As an LR scheduler would; this starts the first iteration early.
            self.steps = self.trainer.estimated_stepping_batches
        return torch.optim.SGD(self.parameters(), 0.01)


@pytest.mark.parametrize(
    "checkpoint_options", [{}, {"save_on_train_epoch_end": True}, {"every_n_train_steps": 3}]
)
@pytest.mark.parametrize(
    ("reload_interval", "workers", "reuse_dataset"),
    [(0, 0, True), (1, 0, True), (1, 2, True), (1, 0, False)],
)
def test_lightning_reads_each_epoch_once_across_resume(
    tmp_path, checkpoint_options, reload_interval, workers, reuse_dataset
):
    path, seen = write_graphs(tmp_path / "g", map(make_molecule, range(60))), []
    for epochs, checkpoint in (3, None), (5, tmp_path / "last.ckpt"):
        checkpoint_callback = ModelCheckpoint(tmp_path, save_last=True, **checkpoint_options)
        trainer = lightning.Trainer(
            accelerator="cpu",
            max_epochs=epochs,
            reload_dataloaders_every_n_epochs=reload_interval,
            callbacks=[checkpoint_callback],
            logger=False,
            enable_progress_bar=False,
        )
        trainer.fit(model := Model(path, workers, reuse_dataset), ckpt_path=checkpoint)
        seen += model.seen
    assert seen == [number for epoch in range(5) for number in select_epoch_indices(epoch)]
