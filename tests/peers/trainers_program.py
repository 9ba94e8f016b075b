"""Per-rank program for test_trainers.py."""

import json
import os
from collections import defaultdict
from pathlib import Path

import lightning
import torch
from accelerate import Accelerator
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning_resume import assert_exact_resume
from samples import collect_labels
from torch.utils.data import DataLoader

from graphrecord import GraphDataset, GraphRecordError

seen = defaultdict(list)


def make_loader(batched_by, workers, **settings):
    if batched_by == "dataset":
        return DataLoader(GraphDataset("g", batch_size=32, **settings), None, num_workers=workers)
    return DataLoader(GraphDataset("g", **settings), 32, num_workers=workers)


class Model(lightning.LightningModule):
    def __init__(self, batched_by):
        super().__init__()
        self.batched_by, self.layer = batched_by, torch.nn.Linear(4, 1)

    def training_step(self, batch):
        seen[f"{self.batched_by}/train/{self.current_epoch}"].append(collect_labels([batch]))
        return self.layer(batch["x"]).mean()

    def validation_step(self, batch):
        if not self.trainer.sanity_checking:
            assert batch.num_graphs == len(batch["y"])
            seen[f"{self.batched_by}/validate/{self.current_epoch}"].append(collect_labels([batch]))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


class TensorParallelModel(Model):
    def configure_model(self):
        pass


def main():
    for batched_by in "dataset", "loader":
        quiet_options = {
            "logger": False,
            "enable_checkpointing": False,
            "enable_progress_bar": False,
        }
        trainer = lightning.Trainer(
            accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, **quiet_options
        )
        train_loader = make_loader(batched_by, 3, shuffle=True)
        trainer.fit(Model(batched_by), train_loader, make_loader(batched_by, 0, indices=range(65)))

    for limits in {"max_nodes": 40}, {"batch_size": 5}:
        directory = Path(next(iter(limits)))
        assert_exact_resume("g", directory, limits, estimate_steps=True, devices=2, strategy="ddp")

    strategy = ModelParallelStrategy(data_parallel_size=1, tensor_parallel_size=2)
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy=strategy, max_epochs=1, **quiet_options
    )
    train_loader = make_loader("dataset", 0, shuffle=True)
    trainer.fit(
        TensorParallelModel("mesh"), train_loader, make_loader("dataset", 0, indices=range(65))
    )

    accelerator = Accelerator(cpu=True)
    model = accelerator.prepare(torch.nn.Linear(4, 1))
    loader = make_loader("dataset", 1, shuffle=True)
    for epoch in range(2):
        for batch in loader:
            accelerator.backward(model(batch.to(accelerator.device)["x"]).mean())
            seen[f"accelerate/train/{epoch}"].append(collect_labels([batch]))
    if accelerator.is_main_process:
        try:
            next(iter(accelerator.prepare(make_loader("dataset", 0))))
        except GraphRecordError as error:
            seen["error"] = str(error)
    Path(f"{os.environ['RANK']}.json").write_text(json.dumps(seen))
    accelerator.end_training()


if __name__ == "__main__":
    main()
