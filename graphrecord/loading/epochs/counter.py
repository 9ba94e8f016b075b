"""Determine the epoch of the next iteration."""

from dataclasses import dataclass
from typing import NamedTuple


class Iteration(NamedTuple):
    """One iteration over a dataset, by all its workers and ranks."""

    epoch: int
    start: int = 0  # The first epoch index to read; nonzero after a resume.
    selection: str = ""  # Description of the epoch's graphs; empty until they are selected.


@dataclass
class EpochCounter:
    next_epoch: int = 0
    pinned_epoch: int | None = None
    # From a loaded state; cleared once its epoch is read or skipped.
    resumed: Iteration | None = None
    # The number of iterations before a trainer's first epoch, such as a peek to size a layer. A
    # resumed script repeats them, so they offset the trainer's epoch numbers. None until known.
    _peek_count: int | None = None
    # The trainer's epoch and the dataset's epoch in the latest iteration.
    _last_trainer_iteration: tuple[int, int] | None = None

    def get_next_iteration(self) -> Iteration:
        epoch = self.next_epoch if self.pinned_epoch is None else self.pinned_epoch
        return self.resumed if self.resumed and self.resumed.epoch == epoch else Iteration(epoch)

    def resume(self, iteration: Iteration, moves_pin: bool = True) -> None:
        self.next_epoch = iteration.epoch
        self.resumed = iteration
        self._peek_count = 0
        self._last_trainer_iteration = None
        if self.pinned_epoch is not None and moves_pin:
            self.pinned_epoch = iteration.epoch

    def begin(self, trainer_epoch: int | None, interrupted: Iteration | None) -> Iteration:
        """Begin the next iteration. An `interrupted` one takes precedence over the pinned epoch."""
        if trainer_epoch is not None and not interrupted:
            self._sync_with_trainer(trainer_epoch)
        iteration = interrupted or self.get_next_iteration()
        self.next_epoch = iteration.epoch + 1
        self.resumed = iteration if iteration.start else None
        # Lightning never discards an iterator of epoch 0, so a second one is from another trainer.
        may_be_discarded = trainer_epoch and not interrupted
        self._last_trainer_iteration = (
            (trainer_epoch or 0, iteration.epoch) if may_be_discarded else None
        )
        return iteration

    def _sync_with_trainer(self, trainer_epoch: int) -> None:
        if self._last_trainer_iteration and self._last_trainer_iteration[0] == trainer_epoch:
            # The trainer discarded that iterator; reuse the epoch.
            self.next_epoch = self._last_trainer_iteration[1]
        if self._peek_count is None:
            self._peek_count = self.next_epoch
        self.next_epoch = max(self.next_epoch, trainer_epoch + self._peek_count)
