"""Determine this process's rank, and verify that all ranks begin the same iteration."""

import json
import logging
import os
import threading
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch.distributed as dist

from graphrecord.errors import GraphRecordError
from graphrecord.randomness import derive_key
from graphrecord.system.processes import register_at_fork
from graphrecord.torch_internals import get_default_store, get_group_by_name, is_placeholder_store

log = logging.getLogger("graphrecord")

WARN_AFTER_SECONDS = 30.0
_TIMEOUT_ADVICE = (
    "Every rank must begin every iteration, including a peek such as next(iter(loader)). To read "
    "on one rank only, create a dataset with world_size=1. To restart a loader within a "
    'synchronized loop, give the ranks equal steps with remainder="pad".'
)
_ADVICE = {
    "data": "Give all ranks the same files, in the same order.",
    "selection": "Give all ranks the same indices= or ids=, from a generator with one seed.",
    "epoch": f"Call set_epoch and load_state_dict identically on every rank. {_TIMEOUT_ADVICE}",
    "start": "Load the same state on every rank.",
}

_collective_lock = threading.Lock()

# A forked child must not use its parent's connection to the store.
_inherited_groups: list[Any] = []
register_at_fork(after_in_child=lambda: _inherited_groups.extend([dist.group.WORLD] * has_group()))


class Ranks(NamedTuple):
    rank: int = 0
    world_size: int = 1


class Group(NamedTuple):
    """A process group as picklable values: its registered name and its members' global ranks."""

    name: str
    members: Sequence[int]

    def get_ranks(self) -> Ranks:
        return Ranks(self.members.index(dist.get_rank()), len(self.members))


def has_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def describe_group(process_group: Any) -> Group:
    return Group(process_group.group_name, dist.get_process_group_ranks(process_group))


def get_default_group() -> Group | None:
    world: Any = dist.group.WORLD if has_group() else None
    return None if world is None else Group(world.group_name, range(dist.get_world_size()))


def get_environment_ranks() -> Ranks:
    """Return the ranks from torchrun's RANK and WORLD_SIZE, or rank 0 of 1 if they are unset."""
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return Ranks(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
    return Ranks()


def get_launcher_world_size() -> int:
    """Return the number of tasks that srun or mpirun started, which may form a group later."""
    names = ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE"]
    # With `srun --ntasks=8 --pty bash`, only the interactive shell runs the script. The tasks of
    # an srun in that shell inherit the variable, but not the terminal.
    if not ("SLURM_PTY_PORT" in os.environ and any(map(os.isatty, range(3)))):
        names.append("SLURM_STEP_NUM_TASKS")
        if os.environ.get("SLURM_PROCID", "0") != "0":  # A batch script has these too, as task 0.
            names.append("SLURM_NTASKS")
    return max(int(os.environ.get(name, 1)) for name in names)


def is_group_inherited() -> bool:
    return any(group is dist.group.WORLD for group in _inherited_groups)


def require_agreement(group: Group, settings: Mapping[str, Any], value: int = 0) -> int:
    """Collective: raise in all of `group` if `settings` differ, else return the maximum `value`.

    The first rank publishes a random round ID, the others write their settings under it, and the
    first publishes the result. A new ID per round excludes keys left in the store before a restart.
    """
    store, rank = get_default_store(), group.get_ranks().rank
    # The nonce makes each payload unique.
    payload = json.dumps([settings, value, uuid.uuid4().hex])
    with _collective_lock:
        if is_placeholder_store(store):
            payloads = [payload] * len(group.members)
            dist.all_gather_object(payloads, payload, get_group_by_name(group.name))
            result = _compare_payloads(group, payloads)
        elif rank:
            result = _join_round(store, group, payload)
        else:
            result = _coordinate_round(store, group, payload)
    difference, maximum = json.loads(result)
    if difference:
        raise GraphRecordError(difference)
    return int(maximum)


def _compare_payloads(group: Group, payloads: Sequence[str | bytes]) -> str:
    rank_settings, values, _ = zip(*map(json.loads, payloads), strict=True)
    return json.dumps([_describe_difference(group, rank_settings), max(values)])


def _get_announcement_key(group: Group) -> str:
    """Return the key under which `group` announces its rounds. Other groups use the same store."""
    return f"graphrecord/call/{derive_key(str(list(group.members))):x}"


def _coordinate_round(store: Any, group: Group, payload: str) -> str:
    round_key = f"graphrecord/{uuid.uuid4().hex}"
    keys = {rank: f"{round_key}/{rank}" for rank in group.members[1:]}

    def describe_missing() -> str:
        return f"rank(s) {[rank for rank, key in keys.items() if not store.check([key])][:8]}"

    store.set(_get_announcement_key(group), round_key)
    _wait_until(store, lambda: store.check(list(keys.values())), describe_missing)
    result = _compare_payloads(group, [payload, *map(store.get, keys.values())])
    store.set(f"{round_key}/result", result)
    # This process may host the store, so it must not exit before the others have read the result.
    _wait_until(
        store,
        lambda: store.add(f"{round_key}/read", 0) == len(keys),
        lambda: "the other ranks",
    )
    return result


def _join_round(store: Any, group: Group, payload: str) -> str:
    rank, announcement_key = dist.get_rank(), _get_announcement_key(group)
    joined_round = None

    def has_result() -> bool:
        nonlocal joined_round
        if (
            store.check([announcement_key])
            and (round_key := store.get(announcement_key).decode()) != joined_round
        ):
            # If the key already has a value, the round belongs to an earlier iteration.
            is_new = store.compare_set(f"{round_key}/{rank}", "", payload).decode() == payload
            joined_round = round_key if is_new else None
        return bool(joined_round and store.check([f"{joined_round}/result"]))

    _wait_until(
        store, has_result, lambda: "the other ranks" if joined_round else f"rank {group.members[0]}"
    )
    result: str = store.get(f"{joined_round}/result").decode()
    store.add(f"{joined_round}/read", 1)
    return result


def _wait_until(
    store: Any, is_done: Callable[[], bool], describe_missing: Callable[[], str]
) -> None:
    start_time, warned = time.monotonic(), False
    while not is_done():
        elapsed = time.monotonic() - start_time
        timed_out = elapsed > store.timeout.total_seconds()  # The process group's timeout.
        if timed_out or (elapsed > WARN_AFTER_SECONDS and not warned):
            message = (
                f"Rank {dist.get_rank()} has waited {elapsed:.0f} s for {describe_missing()} "
                "to begin an iteration"
            )
            if timed_out:
                raise GraphRecordError(
                    f"{message}, which is the process group's timeout. {_TIMEOUT_ADVICE}"
                )
            log.warning(
                "%s, as is normal during validation or a checkpoint. %s", message, _TIMEOUT_ADVICE
            )
            warned = True
        time.sleep(min(0.001 + elapsed / 20, 0.2))


def _describe_difference(group: Group, rank_settings: Sequence[dict[str, Any]]) -> str:
    first = rank_settings[0]
    for rank, settings in zip(group.members, rank_settings, strict=True):
        for name in {**first, **settings}:
            if settings.get(name) != first.get(name):
                return (
                    f"The ranks differ in their {name}: {first.get(name)!r} on rank "
                    f"{group.members[0]} and {settings.get(name)!r} on rank {rank}, so graphs "
                    "would be repeated or missed. "
                    + _ADVICE.get(name, "Give all ranks the same settings.")
                )
    return ""
