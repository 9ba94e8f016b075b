"""Builds batches from planned positions: read, host transforms, transfer, derived fields, collate.

Pool threads run only steps without side effects. Logging, raising, custom transforms and CUDA
calls happen in the consumer's thread, in order.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, pairwise
from operator import attrgetter
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from graphrecord.dataset_io.read.catalog import Catalog
from graphrecord.dataset_io.read.read_ahead import iter_prefetched_groups
from graphrecord.errors import DataCorruptionError, GraphRecordError, UnreadableError
from graphrecord.loading.batching.backends import DeviceBackend, NumpyBackend
from graphrecord.loading.batching.batch import Batch
from graphrecord.loading.batching.collation import check_stored_padded_size, pack_in_memory
from graphrecord.loading.batching.layouts import assemble_batches, check_unique_edges
from graphrecord.loading.batching.static_shapes import StaticShapes
from graphrecord.loading.device.transfer import DeviceTransfer
from graphrecord.loading.read_groups import BatchIndices, ReadGroup, iter_read_groups
from graphrecord.loading.transform_pipeline import Graphs, Pipeline, TransformContext, as_graphs
from graphrecord.model.arrays import Array
from graphrecord.model.buffers import get_private_pool
from graphrecord.model.columns import Columns, split_columns
from graphrecord.model.graph import Graph, unchecked_graph
from graphrecord.model.schema import Schema
from graphrecord.randomness import derive_key
from graphrecord.system.limits import exceeds_memory
from graphrecord.threads import ThreadPool, get_thread_count, iter_popped, map_ordered

log = logging.getLogger("graphrecord")

MAX_PREFETCH_BYTES = 1 << 29  # A larger batch is built alone, by several threads.
_GROUP_BYTES = 8 << 20
# With derived fields and padding, batches can be thousands of times as large as their stored bytes.
_GROUP_OUTPUT_BYTES, _DEVICE_GROUP_OUTPUT_BYTES = 16 << 20, 128 << 20
_MAX_TRANSFORM_INPUT_BYTES = 1 << 28  # Larger batches are read by graph: a transform may crop them.


class Output(NamedTuple):
    """Converters to another library's graph and batch classes."""

    convert_graph: Callable[[Graph], Any]
    convert_batch: Callable[[Batch], Any]


class _Result(NamedTuple):
    """A read group, and either its value after some step or the error of that step."""

    group: ReadGroup
    value: Any = None
    error: Exception | None = None


@dataclass(frozen=True)
class BatchBuilder:
    catalog: Catalog
    layout: str
    pipeline: Pipeline
    output: Output | None = None
    static_shapes: StaticShapes | None = None
    skip_corrupt: bool = False
    seed: int = 0
    # The rest is set for each iteration.
    epoch: int = 0
    selected: Array | None = None
    # Whether to repeat a graph, to keep the ranks' step counts equal.
    replace_skipped: bool = False
    backend: NumpyBackend = NumpyBackend(np.empty, 1)  # noqa: RUF009
    executor: ThreadPool | None = None
    transfer: DeviceTransfer | None = None

    def iter_batches(self, planned: Iterator[BatchIndices]) -> Iterator[tuple[Any, BatchIndices]]:
        """Yield each batch, or None if all its graphs were skipped, with its indices."""
        expansion = 0.0  # The largest ratio so far of a batch's bytes to its stored bytes.
        groups = iter_read_groups(
            self.catalog,
            planned,
            lambda: self._choose_group_bytes(expansion),
            self._pads_while_reading,
        )
        results: Iterator[_Result] = map_ordered(
            self._prefetch,
            iter_prefetched_groups(self.catalog, groups, attrgetter("positions")),
            self.executor,
            self.executor.thread_count if self.executor else 0,
            ramp_up=True,
            get_bytes=lambda group: group.nbytes * (1 if self.transfer else max(expansion, 1)),
            max_bytes=MAX_PREFETCH_BYTES,
        )
        if self.transfer:
            # Start each group's copy one group early, so that it overlaps with the training steps.
            started = chain(map(self._start_transfer, results), [None])
            results = (result for result, _ in pairwise(started) if result)
        for result in results:
            stored_bytes = result.group.batch_bytes[0]
            for batch, indices in self._deliver(result):
                if batch is not None and indices is result.group.batches[0]:
                    nbytes = sum([tensor.nbytes for tensor in _get_tensors(batch)])
                    expansion = max(expansion, nbytes / max(stored_bytes, 1), 1)
                yield batch, indices
            del result, batch  # Their buffers are then free for the group that is submitted next.

    def build_batch(self, graphs: list[Graph]) -> Any:
        """Transform and collate graphs that are in memory."""
        graphs = [self._select_fields(graph, index) for index, graph in enumerate(graphs)]
        if not graphs:
            raise GraphRecordError("build_batch needs at least one graph.")
        context = self._create_context([], range(len(graphs)))
        return self._finish_batch(self._transform(graphs, context), context)

    def build_graph(self, position: int, epoch_index: int) -> Any:
        """Return one transformed graph, or None if it was skipped."""
        if (graph := self._read_graph(position, epoch_index)) is None:
            if not self.replace_skipped:
                return None
            graph = self._read_replacement(position, epoch_index)
        if self.output:
            return self._convert_graphs([graph], self._create_context([position], [epoch_index]))[0]
        # `collate` reads the layout from the schema, whatever is done to the graph before it.
        is_stored = graph.schema is self.catalog.schema
        schema = (
            self._schema_with_layout if is_stored else replace(graph.schema, layout=self.layout)
        )
        return unchecked_graph(schema, graph.sizes, graph._values)

    def _select_fields(self, graph: Graph, index: int) -> Graph:
        """Return the stored fields that `graph` has. It may lack others, such as labels."""
        if not isinstance(graph, Graph):
            raise GraphRecordError(f"Item {index} is a {type(graph).__name__}, not a Graph.")
        schema = graph.schema.select([name for name in graph.schema if name in self.catalog.schema])
        sizes = {name: graph.sizes[name] for name in schema.sets}
        return unchecked_graph(schema, sizes, {name: copy(graph[name]) for name in schema})

    @cached_property
    def _schema_with_layout(self) -> Schema:
        return replace(self.catalog.schema, layout=self.layout)

    @property
    def _pads_while_reading(self) -> bool:
        return self.layout == "padded" and not self.pipeline

    def _choose_group_bytes(self, expansion: float) -> float:
        """Return the stored bytes for a group, or 0 for one batch. `expansion` is 0 if unknown."""
        # Under a tight memory limit, a group must not be rejected if each of its batches fits.
        if not expansion or self._pads_while_reading or exceeds_memory(2 * MAX_PREFETCH_BYTES):
            return 0
        output_bytes = _DEVICE_GROUP_OUTPUT_BYTES if self.transfer else _GROUP_OUTPUT_BYTES
        return min(_GROUP_BYTES, output_bytes / expansion)

    def _prefetch(self, group: ReadGroup) -> _Result:
        return _capture_error(self._run_host_steps, group)

    def _run_host_steps(self, group: ReadGroup) -> Any:
        """Run the steps that are safe in any thread. Returns None if the group is too large."""
        if self.pipeline and group.nbytes > _MAX_TRANSFORM_INPUT_BYTES:
            return None
        backend = self.backend
        if self.executor and (group.is_outermost or group.nbytes >= MAX_PREFETCH_BYTES):
            # Few or no other groups are in progress, so several threads can share this one.
            thread_count = min(self.executor.thread_count, get_thread_count())
            backend = type(backend)(backend.allocate, thread_count)
        elif len(group.batches) > 1 and not self.executor:
            # A worker's shared memory is lent to its parent one whole array at a time.
            backend = NumpyBackend(get_private_pool().allocate, backend.thread_count)
        if self._pads_while_reading:
            check_stored_padded_size(self.catalog, group.positions)
        columns = group.read(backend.allocate, backend.thread_count, self._pads_while_reading)
        batch_sizes = [len(batch.positions) for batch in group.batches]
        if not self.pipeline.is_builtin:
            return split_columns(columns, batch_sizes)
        if self.pipeline:
            epoch_indices = [index for batch in group.batches for index in batch.epoch_indices]
            context = self._create_context(group.positions.tolist(), epoch_indices, backend)
            columns = cast(Columns, self._transform(columns, context))
        if self.transfer:
            return self._stage(columns)
        return iter_popped(self._collate(columns, batch_sizes, backend))

    def _transform(self, graphs: Graphs, context: TransformContext) -> Graphs:
        return self.pipeline.apply(graphs, context, defer=self.transfer is not None)

    def _stage(self, columns: Columns) -> Columns:
        """Prepare `columns` on the host, so that the device steps never wait for a value."""
        assert self.transfer
        if self.layout == "padded":
            check_unique_edges(columns)
        return self.transfer.pin_columns(columns)

    def _start_transfer(self, result: _Result) -> _Result:
        """Queue the device steps, unless a custom transform must run first."""
        if result.value is None or not (self.transfer and self.pipeline.is_builtin):
            return result
        batch_sizes = [len(batch.positions) for batch in result.group.batches]
        return _capture_error(
            lambda _: self._run_device_steps(result.value, batch_sizes), result.group
        )

    def _run_device_steps(self, columns: Columns, batch_sizes: list[int]) -> Iterator[Any]:
        def collate(uploaded: Columns, backend: DeviceBackend) -> list[Any]:
            batches = self._collate(uploaded, batch_sizes, backend)
            for batch in batches if self.output else ():  # The conversion may allocate tensors.
                backend.outputs += _get_tensors(batch)
            return batches

        assert self.transfer
        return self.transfer.start(columns, collate)

    def _deliver(self, result: _Result) -> Iterator[tuple[Any, BatchIndices]]:
        group, value, error = result
        if error and len(group.batches) > 1 and not isinstance(error, UnreadableError):
            # Find the failing batch, so that the batches before it are still yielded.
            parts = [group.select(k, k + 1) for k in range(len(group.batches))]
            results = [self._start_transfer(self._prefetch(part)) for part in parts]
            if not any(batch_result.error for batch_result in results):
                raise error
            for batch_result in results:
                yield from self._deliver(batch_result)
        elif error and not (self.skip_corrupt and isinstance(error, DataCorruptionError)):
            raise error
        elif value is None:
            for indices in group.batches:
                graphs, context = self._read_individually(indices)
                yield self._finish_batch(graphs, context) if graphs else None, indices
        elif self.pipeline.is_builtin:
            yield from zip(value, group.batches, strict=True)
        else:
            for indices in group.batches:
                context = self._create_context(indices.positions.tolist(), indices.epoch_indices)
                yield (
                    self._finish_batch(self._transform(value.pop(0), context), context),
                    indices,
                )

    def _finish_batch(self, graphs: Graphs, context: TransformContext) -> Any:
        """Collate one batch of transformed graphs in the consumer's thread."""
        if self.pipeline.pyg_steps:
            from graphrecord.adapters.pyg_classes import geometric

            batch = geometric.Batch.from_data_list(self._convert_graphs(as_graphs(graphs), context))
            return batch.to(self.transfer.device, non_blocking=True) if self.transfer else batch
        backend = self.backend
        if not isinstance(graphs, Columns):
            keeps_tensors = not (self.transfer or self.static_shapes)
            graphs, backend = pack_in_memory(graphs, backend, keeps_tensors)
        if self.transfer:
            return next(self._run_device_steps(self._stage(graphs), [graphs.count]))
        return self._collate(graphs, [graphs.count], backend)[0]

    def _collate(
        self, columns: Columns, batch_sizes: list[int], backend: NumpyBackend
    ) -> list[Any]:
        if self.static_shapes:
            parts = split_columns(columns, batch_sizes)
            batches = [self.static_shapes.assemble_batch(part, backend) for part in parts]
        else:
            batches = assemble_batches(columns, batch_sizes, self.layout, backend)
        return list(map(self.output.convert_batch, batches)) if self.output else batches

    def _convert_graphs(self, graphs: list[Graph], context: TransformContext) -> list[Any]:
        assert self.output
        converted = list(map(self.output.convert_graph, graphs))
        return self.pipeline.apply_pyg(converted, context) if self.pipeline.pyg_steps else converted

    def _create_context(
        self,
        positions: list[int],
        epoch_indices: Sequence[int],
        backend: NumpyBackend | None = None,
    ) -> TransformContext:
        return TransformContext(
            self.seed, self.epoch, epoch_indices, self.catalog, positions, backend or self.backend
        )

    def _read_individually(self, indices: BatchIndices) -> tuple[list[Graph], TransformContext]:
        """Read and transform one graph at a time. Returns the graphs that were not skipped."""
        graphs, positions, epoch_indices = [], [], []
        for position, epoch_index in zip(indices.positions.tolist(), indices[1], strict=True):
            if (graph := self._read_graph(position, epoch_index)) is not None:
                graphs.append(graph)
                positions.append(position)
                epoch_indices.append(epoch_index)
        if not graphs and self.replace_skipped:
            positions, epoch_indices = [indices.positions.item(0)], [indices.epoch_indices[0]]
            graphs = [self._read_replacement(positions[0], epoch_indices[0])]
        return graphs, self._create_context(positions, epoch_indices)

    def _read_graph(self, position: int, epoch_index: int) -> Graph | None:
        read = self.catalog.try_read_graph if self.skip_corrupt else self.catalog.read_graph
        if (graph := read(position)) is None or not self.pipeline:
            return graph
        context = self._create_context([position], [epoch_index])
        return as_graphs(self.pipeline.apply([graph], context))[0]

    def _read_replacement(self, skipped_position: int, epoch_index: int) -> Graph:
        """Return a valid graph from the same selection, so that no other split leaks in."""
        candidates: Any = range(len(self.catalog)) if self.selected is None else self.selected
        start = derive_key(self.seed, self.epoch, epoch_index)
        for attempt in range(len(candidates)):
            position = int(candidates[(start + attempt) % len(candidates)])
            if position != skipped_position and (graph := self._read_graph(position, epoch_index)):
                log.warning(
                    "Repeating graph %d in place of graph %d, to keep the ranks in step.",
                    position,
                    skipped_position,
                )
                return graph
        raise GraphRecordError("Every selected graph is corrupt. Run graphrecord-verify.")


def _get_tensors(batch: Any) -> list[torch.Tensor]:
    mappings = [batch] if isinstance(batch, Batch) else batch.stores  # PyG's classes have stores.
    values = [value for mapping in mappings for value in mapping.values()]
    return [value for value in values if torch.is_tensor(value) and value.layout is torch.strided]


def _capture_error(step: Callable[[ReadGroup], Any], group: ReadGroup) -> _Result:
    """Run a step ahead of its turn. Its error is raised when the group is delivered."""
    if torch.is_inference_mode_enabled():  # The batches may be consumed outside that mode.
        with torch.inference_mode(False):
            return _capture_error(step, group)
    try:
        return _Result(group, step(group))
    except Exception as error:
        return _Result(group, error=error)
