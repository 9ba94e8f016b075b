"""Determine which ranks share a dataset: by its arguments, a process group or the environment."""

import logging
import os

from graphrecord.errors import GraphRecordError
from graphrecord.loading.epochs.lightning import find_data_parallel_group
from graphrecord.loading.epochs.ranks import (
    Group,
    Ranks,
    describe_group,
    get_default_group,
    get_environment_ranks,
    get_launcher_world_size,
    has_group,
    is_group_inherited,
)

log = logging.getLogger("graphrecord")


class RankResolver:
    """Resolves the ranks at each use, since a dataset may be built before the process group."""

    def __init__(self, explicit_ranks: Ranks | None, group: Group | None) -> None:
        self._explicit_ranks, self._group = explicit_ranks, group
        self._has_iterated = self._has_synchronized = self._has_warned = False
        # The world size that "len" and "num_steps" assumed before a process group existed.
        self._assumed_world_sizes: dict[str, int] = {}

    def get_ranks(self) -> Ranks:
        if self._explicit_ranks:
            return self._explicit_ranks
        group = self._get_group()
        return group.get_ranks() if group else get_environment_ranks()

    def predict_world_size(self, caller: str) -> int:
        """Return the world size for `caller`: "len" or "num_steps". Iterating checks it."""
        world_size = self.get_ranks().world_size
        if self._explicit_ranks or has_group():
            if caller == "num_steps":  # Trainers call `len` themselves, which corrects nothing.
                self._assumed_world_sizes.pop(caller, None)
            return world_size
        if not self._has_iterated and "RANK" not in os.environ:
            world_size = get_launcher_world_size()
            # Lightning's launcher sets this only in the ranks that rank 0 starts. Unequal results
            # are safe only where the check raises.
            if caller == "num_steps":
                world_size = int(os.environ.get("WORLD_SIZE", world_size))
        self._assumed_world_sizes[caller] = world_size
        return world_size

    def begin_iteration(self) -> Group | None:
        """Return the group that must agree on the iteration, if any.

        Raises or warns if the rank is implicit and cannot be checked against the other ranks.
        """
        ranks, group = self.get_ranks(), self._get_group()
        self._verify_predictions(ranks.world_size)
        self._has_iterated = True
        if ranks.world_size == 1:
            return None
        if group and ranks == group.get_ranks() and not is_group_inherited():
            self._has_synchronized = True
            return group
        if self._explicit_ranks:
            return None
        if group or self._has_synchronized:
            cause = "was forked from a rank" if group else "has left its process group"
            raise GraphRecordError(
                f"This process {cause}, so it cannot synchronize with the other ranks. Create a "
                "dataset with world_size=1 to read all graphs, or with rank= and world_size=."
            )
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                "Reading only the partition of rank %d of %d, as set by RANK and WORLD_SIZE. No "
                "process group exists to verify them. Pass world_size=1 to read all graphs.",
                *ranks,
            )
        return None

    def _get_group(self) -> Group | None:
        if not has_group():
            return None
        if self._group is None and (mesh_group := find_data_parallel_group()) is not None:
            self._group = describe_group(mesh_group)
        return self._group or get_default_group()

    def _verify_predictions(self, world_size: int) -> None:
        while self._assumed_world_sizes:
            caller, assumed = self._assumed_world_sizes.popitem()
            if assumed == world_size:
                continue
            message = (
                f"{caller}() counted the steps for {assumed} rank(s), but {world_size} read this "
                "dataset. Call it once the process group exists (with Lightning, in "
                "configure_optimizers), or pass world_size=1 if each process reads all graphs."
            )
            # A script may only have printed the length, and a trainer asks again in the group.
            if caller == "num_steps" or not has_group():
                raise GraphRecordError(message)
            log.warning(message)
