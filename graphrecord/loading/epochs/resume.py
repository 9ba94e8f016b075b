"""Save and restore a dataset's progress as a checkpoint state."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import get_worker_info

from graphrecord.errors import GraphRecordError, validate_integer
from graphrecord.loading.epochs.counter import Iteration
from graphrecord.loading.epochs.iteration import Cursor, IterationTracker
from graphrecord.loading.plan.epoch import StepPlan
from graphrecord.loading.schedule import Schedule

_STATE_AT_ADVICE = "Use state_at(step), or torchdata's StatefulDataLoader with the same workers."
_EXPLICIT_EPOCH_ADVICE = (
    "Peek at the data through a second dataset, or use state_at(step, epoch=n)."
)


def get_current_state(iterations: IterationTracker, loader_saves_end: bool) -> dict[str, Any]:
    upcoming = iterations.counter.get_next_iteration()
    cursor = iterations.loaded_cursor or _find_training_cursor(iterations, 0)
    if (
        cursor
        and cursor.worker_count
        and not (iterations.has_parent_config or iterations.loaded_state)
    ):
        raise GraphRecordError(f"state_dict cannot see the workers' progress. {_STATE_AT_ADVICE}")
    # A loader that saves the end of an iteration advances to the next epoch by itself.
    if cursor is None or (cursor.ended and not loader_saves_end):
        return _create_portable_state(iterations.schedule, upcoming)
    cursor_state = cursor.worker_id, cursor.worker_count, cursor.consumed
    return {
        **_create_portable_state(iterations.schedule, cursor.iteration),
        **_get_rank_state(iterations),
        "cursor": cursor_state,
    }


def state_at(iterations: IterationTracker, step: int, epoch: int | None) -> dict[str, Any]:
    schedule, step = iterations.schedule, validate_integer("step", step)
    if not schedule.rules.is_batched:
        raise GraphRecordError("state_at needs the dataset to batch: pass it batch_size=.")
    counter = iterations.counter
    if epoch is None:
        cursor = _find_training_cursor(iterations, step)
        iteration = cursor.iteration if cursor else counter.get_next_iteration()
        if (
            cursor
            and cursor.wrapped
            and counter.pinned_epoch is None
            and counter.next_epoch > iteration.epoch + 1
        ):
            raise GraphRecordError(
                "A wrapper has read the dataset more than once in this iteration. Pass the epoch, "
                "and count the steps within it: state_at(step, epoch=n)."
            )
    else:
        cursor = next((c for c in reversed(iterations.cursors) if c.iteration.epoch == epoch), None)
        upcoming = counter.get_next_iteration()
        fallback = (
            upcoming if upcoming.epoch == epoch else Iteration(validate_integer("epoch", epoch))
        )
        iteration = cursor.iteration if cursor else fallback
    if cursor and cursor.uncountable_reason:
        raise GraphRecordError(
            f"state_at cannot tell which graphs {step:,} steps have read: "
            f"{cursor.uncountable_reason}."
        )
    steps = StepPlan(
        schedule.plan_epoch(iteration.epoch), iterations.get_ranks().world_size, iteration.start
    )
    if step > steps.count:
        raise GraphRecordError(f"step is {step:,}, but the iteration has {steps.count:,} steps.")
    if epoch is None and cursor and not _has_reached(cursor, step):
        raise GraphRecordError(
            f"step is {step:,}, but the latest iteration has yielded {cursor.consumed:,} "
            "batch(es). "
            "If it was only a peek, the previous iteration is no longer known. "
            f"{_EXPLICIT_EPOCH_ADVICE}"
        )
    if step == steps.count:
        return _create_portable_state(schedule, Iteration(iteration.epoch + 1))
    return _create_portable_state(
        schedule, iteration._replace(start=int(steps.get_resume_index(step)))
    )


def _has_reached(cursor: Cursor, step: int) -> bool:
    return cursor.wrapped or cursor.consumed >= step


def _find_training_cursor(iterations: IterationTracker, step: int) -> Cursor | None:
    """Return the training loop's cursor, which is not the latest if a peek has interrupted it.

    This is the most recently used cursor, unless another open cursor is the only one to have
    reached `step`. Raises if another is open and the latest was discarded or is behind it.
    """
    if not iterations.cursors:
        return None
    *earlier, latest = sorted(iterations.cursors, key=lambda cursor: cursor.last_used)
    other_open_cursors = [
        cursor for cursor in earlier if cursor.is_open and _has_reached(cursor, step)
    ]
    if len(other_open_cursors) == 1 and not _has_reached(latest, step):
        return other_open_cursors[0]
    was_discarded = not latest.ended and not latest.is_open
    if other_open_cursors and (
        was_discarded
        or any(other_cursor.consumed > latest.consumed for other_cursor in other_open_cursors)
    ):
        raise GraphRecordError(
            f"Iterations of epochs {other_open_cursors[-1].iteration.epoch} and "
            f"{latest.iteration.epoch} are both in progress, so the state is ambiguous. "
            f"{_EXPLICIT_EPOCH_ADVICE}"
        )
    return latest


def load_state(iterations: IterationTracker, state: Mapping[str, Any]) -> None:
    if not isinstance(state, Mapping):
        raise GraphRecordError(f"state must be a dict, not {state!r}.")
    if not {"epoch", "start"} <= state.keys():
        raise GraphRecordError(
            f"This is not a GraphDataset's state: its keys begin with {list(state)[:3]}. "
            "Pass a StatefulDataLoader's state to that loader's load_state_dict."
        )
    epoch, start = (validate_integer(f'state["{key}"]', state[key]) for key in ("epoch", "start"))
    schedule = iterations.schedule
    # The default depends on the storage type and on the release.
    if schedule.uses_default_shuffle_block:
        shuffle_block = validate_integer('state["shuffle_block"]', state.get("shuffle_block"), 1)
        schedule = schedule.with_shuffle_block(shuffle_block)
    _require_match(state, schedule.get_identity(schedule.get_selection(epoch)))
    if start and start > (size := schedule.get_population(epoch).size):
        raise GraphRecordError(
            f'state["start"] is {start:,}, but epoch {epoch} has only {size:,} graphs.'
        )
    is_mid_iteration = "cursor" in state
    if is_mid_iteration and not get_worker_info():  # A worker's rank is not yet known here.
        _require_match(state, _get_rank_state(iterations), _STATE_AT_ADVICE)
    iterations.schedule, iterations.loaded_state = schedule, dict(state)
    iterations.resume(Iteration(epoch, start), moves_pin=not is_mid_iteration)


def validate_loaded_cursor(iterations: IterationTracker) -> None:
    """Raise unless the workers and ranks match the loaded cursor, which is per-worker."""
    if iterations.loaded_state and (loaded := iterations.loaded_cursor):
        info = get_worker_info() if iterations.has_parent_config else None
        saved = {
            **iterations.loaded_state,
            "num_workers": loaded.worker_count,
            "worker": loaded.worker_id,
        }
        current = {"num_workers": info.num_workers if info else 0, "worker": info.id if info else 0}
        _require_match(saved, current | _get_rank_state(iterations), _STATE_AT_ADVICE)


def find_interrupted_iterations(saved: Any, schedule: Schedule) -> Iterator[Iteration]:
    """Yield this dataset's iterations from the worker states nested anywhere in `saved`."""
    if (
        isinstance(saved, Mapping)
        and "cursor" in saved
        and saved.get("data") == schedule.data_fingerprint
    ):
        yield Iteration(saved["epoch"], saved["start"])
    elif isinstance(saved, Mapping | list | tuple):
        for part in saved.values() if isinstance(saved, Mapping) else saved:
            yield from find_interrupted_iterations(part, schedule)


def _get_rank_state(iterations: IterationTracker) -> dict[str, int]:
    """Return the world size, plus the rank if skipping corrupt records makes states per-rank."""
    schedule, ranks = iterations.schedule, iterations.get_ranks()
    is_rank_specific = (
        schedule.skip_corrupt and ranks.world_size > 1 and not schedule.rules.has_equal_steps
    )
    return {"world_size": ranks.world_size, **({"rank": ranks.rank} if is_rank_specific else {})}


def _create_portable_state(schedule: Schedule, iteration: Iteration) -> dict[str, Any]:
    selection = iteration.selection or schedule.get_selection(iteration.epoch)
    return {"epoch": iteration.epoch, "start": iteration.start, **schedule.get_identity(selection)}


def _require_match(saved: Mapping[str, Any], current: Mapping[str, Any], advice: str = "") -> None:
    differences = [
        f"{name} is {saved.get(name)!r} in the state and {value!r} here"
        for name, value in current.items()
        if saved.get(name) != value
    ]
    if differences:
        raise GraphRecordError(
            f"The state does not match this dataset: {'; '.join(differences)}. {advice}".strip()
        )
