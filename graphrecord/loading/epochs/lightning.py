"""Follow Lightning's epochs, data-parallel mesh and checkpoints. Lightning is never imported."""

import weakref
from typing import Any, NamedTuple

from graphrecord.errors import GraphRecordError
from graphrecord.loading.epochs.trainers import iter_callers
from graphrecord.torch_internals import mark_state_finished

_PACKAGES = ("lightning.pytorch.", "pytorch_lightning.")
_EPOCH_STARTS = (("fit_loop", "setup_data"), ("training_epoch_loop", "on_run_start"))


class TrainingCall(NamedTuple):
    """A call from Lightning's training loop that begins an iteration."""

    trainer: Any
    starts_epoch: bool  # False if it restarts the shorter of several loaders within an epoch.
    # True if a checkpoint is yet to be restored, as when `estimated_stepping_batches` is read.
    precedes_restore: bool


def find_training_call() -> TrainingCall | None:
    frames = [
        (module.rpartition(".")[2], frame)
        for module, frame in iter_callers()
        if module.startswith(_PACKAGES)
    ]
    loop_names = "fit_loop", "training_epoch_loop", "evaluation_loop", "prediction_loop"
    loop, frame = next(((name, frame) for name, frame in frames if name in loop_names), ("", None))
    if frame is None or loop not in loop_names[:2]:
        return None
    calls = {outer.f_code.co_name: outer for name, outer in frames if name == "trainer"}
    has_checkpoint = "_run" in calls and bool(calls["_run"].f_locals.get("ckpt_path"))
    return TrainingCall(
        frame.f_locals["self"].trainer,
        (loop, frame.f_code.co_name) in _EPOCH_STARTS,
        has_checkpoint and "_run_stage" not in calls,
    )


def find_data_parallel_group() -> Any:
    """Return the data-parallel group of a calling Trainer with a device mesh, or None."""
    for module, frame in iter_callers():
        if module.startswith(_PACKAGES) and module.endswith(".trainer.trainer"):
            mesh = getattr(frame.f_locals["self"].strategy, "_device_mesh", None)
            if mesh is not None and "data_parallel" in (mesh.mesh_dim_names or ()):
                return mesh.get_group("data_parallel")
    return None


def get_trainer_epoch(trainer: Any) -> int:
    """Return the epoch that `trainer` is starting, or would resume in if it were saved now."""
    epochs, batches = trainer.fit_loop.epoch_progress, trainer.fit_loop.epoch_loop.batch_progress
    # After a checkpoint saved in an epoch's last step, Lightning resumes at the next epoch.
    is_last_step = batches.is_last_batch and batches.total.completed < batches.total.processed
    return int(epochs.current.started if is_last_step else epochs.current.processed)


def set_up_again_after_restore(trainer: Any) -> None:
    """Make `trainer` discard its loaders when it restores a checkpoint.

    It passes saved states only to loaders that it sets up after that point.
    """
    fit_loop = trainer.fit_loop

    def on_load_checkpoint(state: dict[str, Any]) -> None:
        del fit_loop.on_load_checkpoint
        fit_loop._combined_loader = None
        fit_loop.on_load_checkpoint(state)

    fit_loop.on_load_checkpoint = on_load_checkpoint


class TrainedStateTracker:
    """Makes a StatefulDataLoader's iterator save what Lightning has trained on, not fetched.

    Lightning fetches one batch ahead if the loader has no length. If it has one, Lightning never
    exhausts the iterator, which would then resume a finished epoch.
    """

    def __init__(self, trainer: Any, iterator: Any) -> None:
        # A reference cycle would keep the workers running until garbage collection.
        self._trainer, self._iterator = weakref.ref(trainer), weakref.ref(iterator)
        self._epoch = get_trainer_epoch(trainer)
        self._state_before_prefetch: dict[str, Any] | GraphRecordError | None = None
        iterator.state_dict = self._get_trained_state

    def prepare_fetch(self) -> None:
        trainer = self._trainer()
        fetcher: Any = trainer and trainer.fit_loop._data_fetcher
        self._state_before_prefetch = None
        if getattr(fetcher, "prefetch_batches", 0) and fetcher.length is None:
            try:
                self._state_before_prefetch = self._get_fetched_state()
            except GraphRecordError as error:  # It matters only if this step is saved.
                self._state_before_prefetch = GraphRecordError(str(error))

    def _get_fetched_state(self) -> dict[str, Any]:
        iterator: Any = self._iterator()
        state: dict[str, Any] = type(iterator).state_dict(iterator)
        return state

    def _get_trained_state(self) -> dict[str, Any]:
        state = self._state_before_prefetch or self._get_fetched_state()
        if isinstance(state, GraphRecordError):
            raise state
        if (trainer := self._trainer()) is None:
            return state
        # `max_steps` also ends Lightning's epoch, but leaves batches to resume with.
        is_exhausted = trainer.fit_loop.epoch_loop._num_ready_batches_reached()
        return mark_state_finished(state, is_exhausted and get_trainer_epoch(trainer) > self._epoch)
