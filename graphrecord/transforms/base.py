"""The base class of the built-in transforms, and applying a sequence of them to columns."""

import functools
import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable
from numbers import Real
from typing import Any, ClassVar, NamedTuple

import numpy as np

from graphrecord.errors import GraphRecordError
from graphrecord.model.arrays import Array, is_tensor, to_numpy
from graphrecord.model.columns import (
    Allocate,
    Columns,
    concatenate_arrays,
    pack_graphs,
    unpack_graphs,
)
from graphrecord.model.graph import Graph, unchecked_graph
from graphrecord.model.schema import Schema
from graphrecord.randomness import derive_key, hash_counters
from graphrecord.transforms.derived import update_stale_fields
from graphrecord.transforms.workspace import Workspace


class SizeBounds(NamedTuple):
    """Upper bounds on each graph's node and edge counts, for planning batch budgets."""

    nodes: Array
    edges: Array | None  # None if unknown.
    max_in_degree: int | None = None  # Maximum in-degree; None if unknown.


class Transform(ABC):
    """A built-in transform. It processes a whole batch, and its `repr` has all its parameters."""

    # Saved states depend on these two strings, so their values must never change.
    stream_name: ClassVar[str]  # Seeds the random stream.
    checkpoint_format: ClassVar[str]  # Formatted with the transform, and compared when resuming.

    def __init_subclass__(cls) -> None:
        if "stream_name" not in vars(cls):  # A user's subclass must not share its parent's noise.
            cls.stream_name, cls.checkpoint_format = cls.__name__, "{0!r}"

    def get_checkpoint_text(self) -> str:
        """Return the text that identifies this transform in a saved state, or "" to omit it."""
        return self.checkpoint_format.format(self)

    @property
    def output_fields(self) -> tuple[str, ...]:
        """The fields that this transform may add."""
        return ()

    @abstractmethod
    def apply(self, workspace: Workspace, keys: Array) -> None:
        """Transform the batch in `workspace`.

        `keys` has 64 random bits for each graph, and is the only source of randomness.
        """

    def get_input_fields(self, schema: Schema) -> Iterable[str]:
        """Return the names of the fields that this transform reads, if the graphs have them."""
        return ()

    def compute_size_bounds(self, schema: Schema, input_bounds: SizeBounds) -> SizeBounds:
        return input_bounds

    def __call__(self, graph: Any, rng: np.random.Generator | int | None = None) -> Any:
        """Return a transformed copy of `graph`, which is a Graph, or a Batch on any device.

        `rng` is a NumPy generator or an integer seed. If it is None, each call uses a new seed.
        """
        return transform_item(graph, self, rng)


@functools.singledispatch
def transform_item(item: Any, transform: Transform, rng: Any) -> Any:
    raise GraphRecordError(f"{transform!r} takes a Graph or a Batch, not {type(item).__name__}.")


@transform_item.register
def _transform_graph(graph: Graph, transform: Transform, rng: Any) -> Graph:
    input_columns = pack_arrays([graph], graph.schema)
    columns = apply_transforms([(transform, 0)], Workspace(input_columns), draw_keys(rng, 1))
    (result,) = unpack_graphs(columns)
    values = dict(result.items())
    for name in values.keys() & graph.keys():
        if columns.values[name] is input_columns.values[name]:
            values[name] = graph[name]
        elif is_tensor(graph[name]):
            values[name] = sys.modules["torch"].tensor(values[name], device=graph[name].device)
    return unchecked_graph(result.schema, result.sizes, values)


def draw_keys(rng: np.random.Generator | int | None, graph_count: int) -> Array:
    return np.random.default_rng(rng).integers(1 << 64, size=graph_count, dtype=np.uint64)


def apply_transforms(
    steps: Iterable[tuple[Transform, int]], workspace: Workspace, keys: Array, defer: bool = False
) -> Columns:
    """Apply `steps` in order, and return the resulting columns.

    A step is a transform and the number of earlier transforms of the same class, which gives each
    one a different random stream. With `defer`, derived fields are returned as LazyColumns.
    """
    for transform, occurrence in steps:
        stream_key = derive_key(transform.stream_name, occurrence)
        transform.apply(workspace, hash_counters(keys, stream_key))
    update_stale_fields(workspace)
    return workspace.to_columns(defer)


def pack_arrays(graphs: list[Graph], schema: Schema, allocate: Allocate = np.empty) -> Columns:
    """Pack the fields in `schema` of `graphs` into new NumPy columns."""

    def concatenate_parts(parts: list[Any], axis: int) -> Array:
        return concatenate_arrays([to_numpy(part) for part in parts], axis, allocate)

    return pack_graphs(graphs, schema, concatenate_parts)


def validate_length(name: str, value: Any, allow_zero: bool = False) -> float:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not is_number or not (0 < value < math.inf or (allow_zero and value == 0)):
        requirement = "0 or more" if allow_zero else "above 0"
        raise GraphRecordError(f"{name} must be a number, {requirement}, not {value!r}.")
    return float(value)
