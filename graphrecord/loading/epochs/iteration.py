"""Begin an iteration. The loader's main process chooses the epoch, checks it against the other
ranks, and publishes an IterationConfig that its workers follow.
"""

import logging
import multiprocessing
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any, NamedTuple

from torch.utils.data import get_worker_info

from graphrecord.errors import GraphRecordError
from graphrecord.loading.epochs import lightning
from graphrecord.loading.epochs.counter import EpochCounter, Iteration
from graphrecord.loading.epochs.partition import RankResolver
from graphrecord.loading.epochs.ranks import Group, Ranks, require_agreement
from graphrecord.loading.epochs.trainers import reject_accelerate
from graphrecord.loading.plan.epoch import Population
from graphrecord.loading.schedule import Schedule, describe_selection
from graphrecord.randomness import derive_key

log = logging.getLogger("graphrecord")

_logical_clock = count()


@dataclass(eq=False)
class Cursor:
    """The progress of an iteration in one process.

    In a process that reads graphs, `consumed` counts the steps or epoch indices of its partition.
    In the parent of workers, it counts the batches that the loader has yielded.
    """

    iteration: Iteration
    worker_id: int = 0
    worker_count: int = 0
    consumed: int = 0
    ended: bool = False
    # Why a step count does not identify the graphs read; empty if it does.
    uncountable_reason: str = ""
    wrapped: bool = False  # Whether the workers read through a wrapper dataset.
    iterator: Callable[[], object] = lambda: None  # A weak reference to the iterator.
    last_used: int = field(default_factory=_logical_clock.__next__)

    def advance(self, amount: int = 1) -> None:
        self.consumed += amount
        self.last_used = next(_logical_clock)

    @property
    def is_open(self) -> bool:
        return not self.ended and self.iterator() is not None


class IterationConfig(NamedTuple):
    epoch: int
    start: int
    pinned: bool
    rank: int
    world_size: int
    shuffle_block: int
    selection_hash: int


class SharedIterationConfig:
    """Shared memory that holds the IterationConfig, and the next epoch of each worker.

    It is needed because persistent workers never see changes to the parent's dataset object.
    """

    def __init__(self, worker_count: int) -> None:
        self.worker_count = worker_count
        self._config = multiprocessing.RawArray("Q", len(IterationConfig._fields))
        self._next_epochs = multiprocessing.RawArray("Q", worker_count)

    def write_config(self, config: IterationConfig) -> None:
        self._config[:], self._next_epochs[:] = list(config), [0] * self.worker_count

    def read_config(self) -> IterationConfig:
        return IterationConfig(*self._config)

    def report_iteration(self, worker: int, iteration: Iteration) -> None:
        self._next_epochs[worker] = iteration.epoch + 1

    def get_next_epoch(self) -> int:
        """Return the workers' highest next epoch, or 0 if none has read the dataset.

        A wrapper dataset may iterate it any number of times per loader iteration.
        """
        return int(max(self._next_epochs))


class _PublishedIteration(NamedTuple):
    """The latest iteration, if this process began it for the workers of a wrapper dataset."""

    pid: int
    shared_config: SharedIterationConfig
    cursor: Cursor
    previous_counter: EpochCounter


class IterationTracker:
    """Tracks the iterations of one dataset in this process."""

    def __init__(self, schedule: Schedule, rank_resolver: RankResolver) -> None:
        self.schedule, self._rank_resolver = schedule, rank_resolver
        self._counter = EpochCounter()
        self.cursors: list[Cursor] = []  # Earlier iterations that were open, then the latest.
        # Cleared when an iteration resumes from it.
        self.loaded_state: Mapping[str, Any] | None = None
        self._published: _PublishedIteration | None = None
        self._has_logged_padding = False
        # These two are set only in a worker.
        self._parent_config: tuple[IterationConfig, SharedIterationConfig] | None = None
        self._is_pinned_in_worker = False

    def __getstate__(self) -> dict[str, Any]:
        counter = self.counter
        return {**vars(self), "_counter": counter, "cursors": [], "_published": None}

    @property
    def counter(self) -> EpochCounter:
        """The epoch counter, updated with the progress of all iterations so far."""
        if (published := self._published) and published.pid == os.getpid():
            if next_epoch := published.shared_config.get_next_epoch():
                self._counter.next_epoch = max(self._counter.next_epoch, next_epoch)
            elif (
                not published.cursor.is_open and published.cursor in self.cursors
            ):  # It was never read.
                self._counter = replace(
                    published.previous_counter, pinned_epoch=self._counter.pinned_epoch
                )
                self.cursors.remove(published.cursor)
        if self.cursors and (self.cursors[-1].ended or self.cursors[-1].consumed > 1):
            # Clear the resume point even if the epoch is pinned. Only a peek preserves it.
            self._counter.resumed = None
        return self._counter

    @property
    def needs_epoch_count(self) -> bool:
        """Whether an iteration's order depends on the number of earlier iterations."""
        return self.schedule.order_varies and self.counter.pinned_epoch is None

    @property
    def has_parent_config(self) -> bool:
        return self._parent_config is not None

    @property
    def loaded_cursor(self) -> Cursor | None:
        """The cursor of the loaded state, if `state_dict` saved it during an iteration."""
        state = self.loaded_state or {}
        cursor_state = state.get("cursor")
        return cursor_state and Cursor(Iteration(state["epoch"], state["start"]), *cursor_state)

    def get_ranks(self) -> Ranks:
        if self._parent_config:
            return Ranks(self._parent_config[0].rank, self._parent_config[0].world_size)
        return self._rank_resolver.get_ranks()

    def predict_world_size(self, caller: str) -> int:
        if self._parent_config:
            return self.get_ranks().world_size
        return self._rank_resolver.predict_world_size(caller)

    def pin_epoch(self, epoch: int) -> None:
        self.counter.pinned_epoch, self._is_pinned_in_worker = epoch, get_worker_info() is not None

    def resume(self, iteration: Iteration, moves_pin: bool) -> None:
        self._published, self.cursors = None, []
        self._counter.resume(iteration, moves_pin)

    def begin(self) -> tuple[Cursor, Population]:
        """Begin an iteration that this process reads."""
        info = get_worker_info() if self._parent_config else None
        worker, worker_count = (info.id, info.num_workers) if info else (0, 0)
        cursor, population = self._begin(worker, worker_count, self.loaded_cursor)
        if self._parent_config:
            (config, shared_config), (epoch, _, selection) = self._parent_config, cursor.iteration
            shared_config.report_iteration(worker, cursor.iteration)
            if epoch == config.epoch and derive_key(selection) != config.selection_hash:
                raise GraphRecordError(
                    f"indices({epoch}) gave two processes different graphs. It must depend on the "
                    "epoch alone: seed its generator with the epoch."
                )
        return cursor, population

    def begin_for_workers(
        self, shared_config: SharedIterationConfig, wrapped: bool, saved: Iteration | None
    ) -> Cursor:
        """Begin an iteration that workers read. They resume from `saved`, if it is not None."""
        if self.loaded_cursor:
            raise GraphRecordError(
                "This state was made by state_dict, and cannot be split among workers. Use "
                "state_at(step), or torchdata's StatefulDataLoader with the same workers."
            )
        if saved:
            self.resume(saved, moves_pin=False)
        previous_counter = replace(self.counter)
        cursor, _ = self._begin(0, shared_config.worker_count, saved and Cursor(saved))
        epoch, start, selection = cursor.iteration
        pinned = previous_counter.pinned_epoch is not None
        shuffle_block = self.schedule.rules.shuffle_block
        shared_config.write_config(
            IterationConfig(
                epoch, start, pinned, *self.get_ranks(), shuffle_block, derive_key(selection)
            )
        )
        cursor.wrapped = wrapped
        self._published = (
            _PublishedIteration(os.getpid(), shared_config, cursor, previous_counter)
            if wrapped
            else None
        )
        return cursor

    def apply_parent_config(self, shared_config: SharedIterationConfig) -> None:
        """Apply the parent's IterationConfig. Called in a worker before each iteration."""
        config = shared_config.read_config()
        # StatefulDataLoader loads each worker's state just before its first iteration.
        if self._parent_config or not self.loaded_state:
            self.loaded_state = None
            self.schedule = self.schedule.with_shuffle_block(config.shuffle_block)
            self.resume(Iteration(config.epoch, config.start), moves_pin=False)
        if not self._is_pinned_in_worker:
            self._counter.pinned_epoch = self._counter.next_epoch if config.pinned else None
        self._parent_config = config, shared_config

    def _begin(
        self, worker: int, worker_count: int, loaded_cursor: Cursor | None
    ) -> tuple[Cursor, Population]:
        is_main, counter = get_worker_info() is None, self.counter
        group = call = trainer_epoch = None
        if is_main:
            reject_accelerate()
            group, call = self._rank_resolver.begin_iteration(), lightning.find_training_call()
        if call and call.precedes_restore:
            lightning.set_up_again_after_restore(call.trainer)
            counter = replace(counter)  # The trainer will discard this iteration.
        elif call and call.starts_epoch:
            trainer_epoch = lightning.get_trainer_epoch(call.trainer)
        if group and self._published and self.needs_epoch_count:
            # The number of epochs that a wrapper read depends on its workers' progress.
            counter.next_epoch = require_agreement(
                group, {"loader": "with a wrapper"}, counter.next_epoch
            )
        iteration = counter.begin(trainer_epoch, loaded_cursor.iteration if loaded_cursor else None)
        population = self.schedule.get_population(iteration.epoch)
        selection = self.schedule.fixed_selection or describe_selection(population.selected)
        cursor = Cursor(iteration._replace(selection=selection), worker, worker_count)
        if loaded_cursor:
            cursor.consumed = loaded_cursor.consumed
            cursor.uncountable_reason = "this iteration resumed from a state of state_dict"
        if group:
            start = "a saved step" if loaded_cursor else iteration.start
            self._verify_ranks_agree(group, cursor.iteration, start)
        if is_main:
            self._log_padding(population.size)
        if not (call and call.precedes_restore):
            self.cursors = [*(earlier for earlier in self.cursors if earlier.is_open), cursor]
            self.loaded_state = self._published = None
        return cursor, population

    def _verify_ranks_agree(self, group: Group, iteration: Iteration, start: int | str) -> None:
        # Only the first difference is reported, so these root causes precede the selection.
        causes = {
            "data": self.schedule.data_fingerprint,
            "epoch": iteration.epoch * self.schedule.order_varies,
            "start": start,
        }
        require_agreement(group, causes | self.schedule.get_identity(iteration.selection))

    def _log_padding(self, graph_count: int) -> None:
        rules, (rank, world_size) = self.schedule.rules, self.get_ranks()
        is_padded = not rules.is_batched and rules.remainder == "pad" and graph_count % world_size
        if is_padded and rank == 0 and not self._has_logged_padding:
            self._has_logged_padding = True
            log.warning(
                'remainder="pad" repeats %d of %d graphs per epoch, so that %d ranks take equal '
                'steps. To repeat none, batch in the dataset, or pass remainder="drop" or "keep".',
                -graph_count % world_size,
                graph_count,
                world_size,
            )
