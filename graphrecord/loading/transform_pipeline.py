"""The transform pipeline: built-in transforms run on columns, other functions on each graph."""

import contextlib
import copy
import random
import sys
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby, takewhile
from typing import Any, NamedTuple

import numpy as np
import torch

from graphrecord.dataset_io.read.catalog import Catalog
from graphrecord.errors import GraphRecordError
from graphrecord.format.index import narrow_dtype
from graphrecord.loading.batching.backends import NumpyBackend
from graphrecord.model.arrays import Array, as_byte_view, check_indices, is_tensor
from graphrecord.model.columns import Columns, unpack_graphs
from graphrecord.model.derivations import PEPTIDE_POSITION, describe_missing_field
from graphrecord.model.graph import Graph
from graphrecord.model.schema import Schema
from graphrecord.randomness import derive_key, hash_counters
from graphrecord.transforms.base import Transform, apply_transforms, pack_arrays
from graphrecord.transforms.edges import RadiusGraph, get_stored_bounds
from graphrecord.transforms.workspace import Workspace

Graphs = Columns | list[Graph]

_LARGE_FIELD_BYTES = 1 << 14  # Bytes per graph.


class TransformContext(NamedTuple):
    """Epoch indices (which seed random transforms) and stored positions of a list of graphs."""

    seed: int
    epoch: int
    epoch_indices: Sequence[int]
    catalog: Catalog
    positions: Sequence[int]  # Empty for graphs that were not read from the catalog.
    backend: NumpyBackend

    def select(self, indices: list[int]) -> "TransformContext":
        epoch_indices = [self.epoch_indices[k] for k in indices]
        positions = [self.positions[k] for k in indices] if self.positions else []
        return self._replace(epoch_indices=epoch_indices, positions=positions)

    def get_location(self, index: int) -> str:
        if not self.positions:
            return f"graph {self.epoch_indices[index]:,}"
        return self.catalog.describe_location(self.positions[index])

    def derive_seed(self, epoch_index: int, *stream: int | str) -> int:
        return derive_key("transform", self.seed, self.epoch, epoch_index, *stream)


class _Step(NamedTuple):
    function: Any
    argument: str  # "transform" or "random_transform": the calling convention.
    # The number of earlier steps of the same kind. Selects a distinct random stream.
    occurrence: int
    is_builtin: bool


class Pipeline:
    """A dataset's transforms in order. It is falsy if there are none."""

    def __init__(self, transform: Any, random_transform: Any, output: str) -> None:
        steps = list(_parse_steps(transform=transform, random_transform=random_transform))
        self._steps = list(takewhile(lambda step: not _is_pyg(step.function), steps))
        self.pyg_steps = steps[len(self._steps) :]  # These receive PyG Data objects.
        self._stages = [
            list(stage) for _, stage in groupby(self._steps, lambda step: step.is_builtin)
        ]
        self._builtin_transforms = [step.function for step in self._steps if step.is_builtin]
        self._temporary_fields: list[str] = []
        if self.pyg_steps and output != "pyg":
            raise GraphRecordError(
                f'{self.pyg_steps[0].function!r} is a PyG transform: pass output="pyg".'
            )
        for step in self.pyg_steps:
            if step.is_builtin:
                raise GraphRecordError(
                    f"Put {step.function!r} before {self.pyg_steps[0].function!r}. After the "
                    "first PyG transform, graphs are PyG Data objects."
                )

    def __bool__(self) -> bool:
        return bool(self._steps or self.pyg_steps)

    @property
    def is_builtin(self) -> bool:
        """Whether all transforms are built-in, which makes the pipeline thread-safe."""
        return len(self._builtin_transforms) == len(self._steps) and not self.pyg_steps

    @property
    def settings(self) -> str | None:
        """The built-in transforms as a saved state names them. Other functions are omitted."""
        texts = [transform.get_checkpoint_text() for transform in self._builtin_transforms]
        return f"[{', '.join(filter(None, texts))}]" if any(texts) else None

    def get_size_bounds(
        self, schema: Schema, nodes: Array | None, edges: Array | None, needs_edges: bool
    ) -> tuple[Array | None, Array | None]:
        """Return upper bounds on node and edge counts after built-in transforms, or None."""
        if nodes is None or not self._builtin_transforms:
            return nodes, edges
        edges_int64 = None if edges is None else edges.astype(np.int64)
        bounds = get_stored_bounds(schema, nodes.astype(np.int64), edges_int64)
        for transform in self._builtin_transforms:
            bounds = transform.compute_size_bounds(schema, bounds)
        has_radius = any(
            isinstance(transform, RadiusGraph) for transform in self._builtin_transforms
        )
        if needs_edges and has_radius and bounds.edges is None:
            raise GraphRecordError(
                "max_edges= cannot be enforced, because the edge count of RadiusGraph is "
                "not known in advance. Pass it max_neighbours=, or use max_nodes=."
            )
        return narrow_dtype(bounds.nodes), None if bounds.edges is None else narrow_dtype(
            bounds.edges
        )

    def select_fields(self, catalog: Catalog, requested: list[str]) -> tuple[Catalog, "Pipeline"]:
        """Return a catalog and a pipeline that produce only the `requested` fields.

        The inputs of built-in transforms are read too, and are dropped after the last step.
        """
        schema = catalog.schema
        generated_fields = {
            name for transform in self._builtin_transforms for name in transform.output_fields
        }
        for name in requested:
            if name not in generated_fields and (message := describe_missing_field(schema, name)):
                raise GraphRecordError(message)
        selected = schema.select(
            [name for name in requested if name in schema or name not in generated_fields]
        )
        names = {
            *selected,
            *(
                name
                for transform in self._builtin_transforms
                for name in transform.get_input_fields(schema)
            ),
        }
        # Index fields are needed to filter edges and atoms along with nodes.
        if self._builtin_transforms:
            sets = {
                set_name for spec in schema.fields if spec.name in names for set_name in spec.sets
            }
            index_fields = [spec for spec in schema.fields if spec.into and spec.sets != ("node",)]
            names |= {spec.name for spec in index_fields if sets.intersection(spec.sets)}
        pipeline = copy.copy(self)
        temporary_fields = (names.intersection(schema) - generated_fields) | (
            generated_fields & {PEPTIDE_POSITION}
        )
        pipeline._temporary_fields = sorted(temporary_fields.difference(requested))
        return catalog.select([name for name in schema if name in names]), pipeline

    def apply(self, graphs: Graphs, origin: TransformContext, defer: bool = False) -> Graphs:
        """Apply every step except `pyg_steps`. With `defer`, columns may be LazyColumns."""
        defer = defer and not self.pyg_steps
        for steps in self._stages:
            if steps[0].is_builtin:
                graphs = _apply_builtin(steps, graphs, origin, defer and steps is self._stages[-1])
            elif isinstance(graphs, Columns):
                graphs = _apply_to_views(steps, graphs, origin)
            else:
                graphs = _apply_functions(steps, graphs, origin)
        if not self._temporary_fields:
            return graphs
        if isinstance(graphs, Columns):
            workspace = Workspace(graphs)
            workspace.remove_fields(*self._temporary_fields)
            return workspace.to_columns(defer)
        return [g.replace(**dict.fromkeys(g.keys() & self._temporary_fields)) for g in graphs]

    def apply_pyg(self, items: list[Any], origin: TransformContext) -> list[Any]:
        """Apply `pyg_steps`. They use the global random generators, so seed those per graph."""
        results = []
        with _preserve_global_rng_state():
            for data, epoch_index in zip(items, origin.epoch_indices, strict=True):
                key = origin.derive_seed(epoch_index, "global generators")
                random.seed(key)
                np.random.seed(key >> 32)
                torch.default_generator.manual_seed(key)
                for step in self.pyg_steps:
                    data = _call_step(step, data, origin, epoch_index)
                results.append(data)
        return results


def as_graphs(graphs: Graphs) -> list[Graph]:
    return unpack_graphs(graphs) if isinstance(graphs, Columns) else graphs


def _parse_steps(**arguments: Any) -> Iterator[_Step]:
    kind_counts = Counter[object]()
    for argument, value in arguments.items():
        for function in value if isinstance(value, list | tuple) else [value] * (value is not None):
            if isinstance(function, type) and issubclass(function, Transform):
                raise GraphRecordError(
                    f"{argument}= takes {function.__name__}(...), not its class."
                )
            if not callable(function):
                raise GraphRecordError(
                    f"{argument}= takes a function or a list of them, not {function!r}."
                )
            # A subclass that overrides `__call__` counts as a user-defined function.
            is_builtin = type(function).__call__ is Transform.__call__
            kind = type(function) if is_builtin else argument
            yield _Step(
                function,
                "transform" if _is_pyg(function) else argument,
                kind_counts[kind],
                is_builtin,
            )
            kind_counts[kind] += 1


def _is_pyg(function: Any) -> bool:
    pyg = sys.modules.get("torch_geometric.transforms")
    return pyg is not None and isinstance(function, pyg.BaseTransform)


def _have_same_schema(graphs: list[Graph]) -> bool:
    return all(
        graph.schema is graphs[0].schema or graph.schema == graphs[0].schema for graph in graphs
    )


def _validate_and_pack(graphs: list[Graph], schema: Schema, origin: TransformContext) -> Columns:
    for spec in [spec for spec in schema.fields if spec.into]:
        for graph in graphs:  # A function may have changed an array in place.
            check_indices(spec, graph[spec.name], graph.sizes)
    return pack_arrays(graphs, schema, origin.backend.allocate)


def _apply_builtin(
    steps: list[_Step], graphs: Graphs, origin: TransformContext, defer: bool = False
) -> Graphs:
    if not isinstance(graphs, Columns):
        if not _have_same_schema(graphs):
            results = [_apply_builtin(steps, [g], origin.select([n])) for n, g in enumerate(graphs)]
            return [as_graphs(result)[0] for result in results]
        graphs = _validate_and_pack(graphs, graphs[0].schema, origin)
    epoch_indices = np.array(origin.epoch_indices, np.uint64)
    keys = hash_counters(epoch_indices, derive_key("transform", origin.seed, origin.epoch))
    backend = origin.backend
    workspace = Workspace(graphs, backend.allocate, backend.thread_count, origin.get_location)
    return apply_transforms(
        [(step.function, step.occurrence) for step in steps], workspace, keys, defer
    )


def _apply_functions(
    steps: list[_Step], graphs: list[Graph], origin: TransformContext
) -> list[Graph]:
    results = []
    for graph, epoch_index in zip(graphs, origin.epoch_indices, strict=True):
        for step in steps:
            graph = _call_step(step, graph, origin, epoch_index)
            if not isinstance(graph, Graph):
                raise GraphRecordError(
                    f"{step.argument}= must return a Graph, not {type(graph).__name__}."
                )
        results.append(graph)
    return results


def _apply_to_views(steps: list[_Step], columns: Columns, origin: TransformContext) -> Graphs:
    """Apply functions to views of `columns`, without copying large fields that they return as is.

    Functions do not declare the fields that they write, so arrays are compared by identity.
    """
    values, views = dict(columns.values), {}
    for spec in columns.schema.fields:
        column = values[spec.name]
        if (
            not spec.is_string
            and not spec.into
            and column.nbytes >= _LARGE_FIELD_BYTES * columns.count
        ):
            base = np.frombuffer(as_byte_view(column), np.uint8)
            values[spec.name] = base.view(column.dtype).reshape(column.shape)
            views[spec] = weakref.ref(base)  # `base` stays alive while any view of it exists.
            del base
    input_graphs = unpack_graphs(columns._replace(values=values))
    input_identities = {spec: _get_array_identities(input_graphs, spec.name) for spec in views}
    graphs = _apply_functions(steps, input_graphs, origin)
    schema = graphs[0].schema
    unchanged_fields = [
        s
        for s in views
        if s in schema.fields and _get_array_identities(graphs, s.name) == input_identities[s]
    ]
    if (
        not unchanged_fields
        or not _have_same_schema(graphs)
        or any(is_tensor(v) for g in graphs for _, v in g.items())
    ):
        return graphs
    packed = _validate_and_pack(
        graphs, schema.select([s.name for s in schema.fields if s not in unchanged_fields]), origin
    )
    del input_graphs, graphs, values
    for spec in unchanged_fields:  # Copy the column if a function still holds a view of it.
        column = columns.values[spec.name]
        packed.values[spec.name] = column if views[spec]() is None else column.copy()
    return packed._replace(schema=schema, values={name: packed.values[name] for name in schema})


def _get_array_identities(graphs: list[Graph], name: str) -> list[Any]:
    """Return each array's id, shape and dtype. The last two can be reassigned in place."""
    arrays: list[Any] = [graph._values.get(name) for graph in graphs]
    return [type(a) is np.ndarray and (id(a), a.shape, a.dtype) for a in arrays]


def _call_step(step: _Step, graph: Any, origin: TransformContext, epoch_index: int) -> Any:
    arguments = [graph]
    if step.argument != "transform":
        stream = [step.occurrence] if step.occurrence else []
        arguments.append(np.random.default_rng(origin.derive_seed(epoch_index, *stream)))
    try:
        return step.function(*arguments)
    except StopIteration as error:  # A loop over the dataset would take it for the epoch's end.
        location = origin.get_location(origin.epoch_indices.index(epoch_index))
        raise GraphRecordError(f"{location}: {step.argument}= raised StopIteration.") from error


@contextlib.contextmanager
def _preserve_global_rng_state() -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
