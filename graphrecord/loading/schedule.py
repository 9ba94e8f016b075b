"""The graphs that a dataset reads in each epoch, and the settings that identify it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from graphrecord.loading.plan.epoch import EpochPlan, PlanConfig, Population, StepPlan
from graphrecord.model.arrays import Array
from graphrecord.model.edits import parse_positions
from graphrecord.sampling import Sampler
from graphrecord.system.shared_arrays import share_arrays
from graphrecord.tfrecord.framing import crc32c


@dataclass(frozen=True)
class Schedule:
    data_fingerprint: str  # The files' fingerprint.
    rules: PlanConfig
    population: Population
    index_function: Callable[[int], Any] | None
    transforms: str | None  # The repr of the built-in transforms.
    skip_corrupt: bool
    uses_default_shuffle_block: bool

    def __getstate__(self) -> Any:
        return share_arrays(vars(self))

    @property
    def order_varies(self) -> bool:
        return self.rules.shuffle or self.index_function is not None

    @functools.cached_property
    def fixed_selection(self) -> str:
        """The description of the selected graphs; empty if they depend on the epoch."""
        return (
            "" if self.index_function is not None else describe_selection(self.population.selected)
        )

    def with_shuffle_block(self, shuffle_block: int) -> "Schedule":
        if shuffle_block == self.rules.shuffle_block:
            return self
        return replace(self, rules=self.rules._replace(shuffle_block=shuffle_block))

    def get_population(self, epoch: int) -> Population:
        if self.index_function is None:
            return self.population
        selected = parse_positions(
            self.index_function(epoch), self.population.total, f"indices({epoch})"
        )
        return self.population._replace(selected=selected)

    def get_selection(self, epoch: int) -> str:
        return self.fixed_selection or describe_selection(self.get_population(epoch).selected)

    def plan_epoch(self, epoch: int) -> EpochPlan:
        return EpochPlan(self.get_population(epoch), self.rules, epoch)

    @property
    def has_constant_steps(self) -> bool:
        if self.rules.has_budget:
            return not self.order_varies
        return self.index_function is None or isinstance(self.index_function, Sampler)

    def count_steps(self, epoch: int, world_size: int) -> int:
        if self.rules.has_budget:
            return StepPlan(self.plan_epoch(epoch), world_size).count
        # Without a size budget only the graph count matters, so skip shuffling and bucketing.
        size = (
            len(self.index_function)
            if isinstance(self.index_function, Sampler)
            else self.get_population(epoch).size
        )
        sequential_rules = self.rules._replace(shuffle=False, bucket=False)
        return StepPlan(EpochPlan(Population(size), sequential_rules, epoch), world_size).count

    def get_identity(self, selection: str) -> dict[str, Any]:
        """Return the settings that ranks and saved states must share. The keys are stored."""
        rules = self.rules
        return {
            "data": self.data_fingerprint,
            "selection": selection,
            "transforms": self.transforms,
            "shuffle": rules.shuffle,
            "seed": rules.seed,
            "batch_size": rules.batch_size,
            "max_nodes": rules.max_nodes,
            "max_edges": rules.max_edges,
            "bucket": rules.bucket,
            "padded": rules.padded,
            "drop_last": rules.drop_last,
            "remainder": rules.remainder,
            "shuffle_block": rules.shuffle_block,
        }


def describe_selection(selected: Array | None) -> str:
    return (
        "all graphs" if selected is None else f"{len(selected)} graphs, CRC {crc32c(selected):08x}"
    )
