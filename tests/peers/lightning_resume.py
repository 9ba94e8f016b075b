"""Checks that Lightning with a StatefulDataLoader resumes exactly, on any number of ranks."""

import lightning
import torch
from samples import collect_labels
from torchdata.stateful_dataloader import StatefulDataLoader

from graphrecord import GraphDataset

EPOCH_COUNT = 3


class CheckpointingModel(lightning.LightningModule):
    """Records its batches. With a `directory`, it saves a checkpoint in each hook that may."""

    def __init__(self, make_loader, estimate_steps, directory=None):
        super().__init__()
        self.layer, self.seen, self.checkpoints = torch.nn.Linear(4, 1), [], []
        self.make_loader, self.estimate_steps = make_loader, estimate_steps
        self.directory = directory

    def train_dataloader(self):
        return self.make_loader()

    def val_dataloader(self):
        return [0]

    def training_step(self, batch):
        self.seen.append((self.current_epoch, collect_labels([batch])))
        return self.layer(batch["x"]).mean()

    def validation_step(self, batch):
        pass

    def configure_optimizers(self):
        if self.estimate_steps:
            self.step_count = self.trainer.estimated_stepping_batches
        return torch.optim.SGD(self.parameters(), 0.01)

    def save(self, hook):
        if self.directory and self.current_epoch < EPOCH_COUNT - 1:
            path = self.directory / f"{hook}-{len(self.seen)}.ckpt"
            self.trainer.save_checkpoint(path)
            self.checkpoints.append((path, len(self.seen)))

    def on_train_batch_end(self, *_):
        self.save("batch_end")

    def on_validation_end(self):
        self.save("validation_end")

    def on_train_epoch_end(self):
        self.save("epoch_end")


def assert_exact_resume(path, directory, limits, estimate_steps=False, workers=0, **options):
    def make_loader():
        dataset = GraphDataset(path, shuffle=True, indices=range(20), **limits)
        context = "fork" if workers else None  # There are dozens of iterations to start.
        return StatefulDataLoader(
            dataset, batch_size=None, num_workers=workers, multiprocessing_context=context
        )

    def train(model, checkpoint=None):
        lightning.Trainer(
            accelerator="cpu",
            max_epochs=EPOCH_COUNT,
            num_sanity_val_steps=0,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            **options,
        ).fit(model, ckpt_path=checkpoint)
        return model.seen

    expected = train(original := CheckpointingModel(make_loader, estimate_steps, directory))
    assert len(original.checkpoints) >= 8
    for checkpoint, step in original.checkpoints:
        resumed = train(CheckpointingModel(make_loader, estimate_steps), checkpoint)
        assert resumed == expected[step:], checkpoint.name
