"""GraphDataset, the PyTorch IterableDataset."""

import dataclasses
import inspect
import logging
import os
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch.utils.data import get_worker_info

from graphrecord.dataset_io.read.catalog import describe_files
from graphrecord.dataset_io.read.catalog_factory import open_catalog
from graphrecord.dataset_io.read.keys import find_id_positions
from graphrecord.errors import (
    GraphRecordError,
    StrictIterator,
    escape_unprintable,
    validate_choice,
    validate_integer,
)
from graphrecord.loading import iterator
from graphrecord.loading.batch_builder import BatchBuilder
from graphrecord.loading.batching.layouts import choose_layout
from graphrecord.loading.epochs import resume
from graphrecord.loading.epochs.iteration import IterationTracker
from graphrecord.loading.loaders import GraphDatasetBase, LoaderSettings
from graphrecord.loading.options import (
    create_output_converter,
    create_population,
    create_rank_resolver,
    describe_arguments,
    get_index_function,
    resolve_shuffle_block,
    validate_plan_config,
    validate_static_shapes,
)
from graphrecord.loading.plan.epoch import EpochPlan, StepPlan, get_rank_indices
from graphrecord.loading.resources import attach_resources, validate_device
from graphrecord.loading.schedule import Schedule
from graphrecord.loading.transform_pipeline import Pipeline
from graphrecord.model.edits import parse_positions
from graphrecord.model.graph import Graph
from graphrecord.model.schema import Schema
from graphrecord.storage.paths import Sources

log = logging.getLogger("graphrecord")

TransformArgument = Callable[..., Any] | Sequence[Callable[..., Any]] | None


class GraphDataset(GraphDatasetBase):
    """An IterableDataset that yields each graph once per epoch, across all workers and ranks.

    With `batch_size`, `max_nodes` or `max_edges` it yields batches, and its DataLoader needs
    `batch_size=None`. Otherwise it yields graphs. docs/training.md has the details.

    Args:
        source: A path, URL, directory or glob pattern, or a list of them.
        shuffle: Whether to read each epoch in a different random order.
        seed: Seed for shuffling, sampling and random transforms.
        shuffle_block: Number of consecutive graphs that stay together when shuffling.
        batch_size: Maximum number of graphs per batch.
        max_nodes: Maximum number of nodes per batch.
        max_edges: Maximum number of edges per batch.
        bucket: Whether to batch graphs of similar size together.
        static_shapes: Whether to pad all disjoint batches to the same shapes.
        drop_last: Whether to drop the last batches if they do not fill a step on every rank.
        remainder: "pad", "drop" or "keep" the graphs that do not divide evenly among the ranks.
            Applies only when the DataLoader does the batching.
        fields: Names of the fields to read. The default is all fields.
        join: Tables or datasets whose fields are added to each graph. See `Join`.
        indices: Positions or a mask of the graphs to read, a sampler, or a function of the epoch.
        ids: IDs of the graphs to read. Cannot be combined with `indices`.
        transform: A function `graph -> graph`, a built-in transform, or a list of them.
        random_transform: Like `transform`, but functions are called as `function(graph, rng)`.
        layout: Batch layout, "disjoint" or "padded". The default depends on the schema.
        output: "torch" for Graph and Batch objects, or "pyg" for PyG's classes.
        device: The device that batches arrive on, such as "cuda". It needs no workers.
        num_threads: Number of threads that build batches. The default is this rank's share of the
            usable cores, up to 16.
        on_error: "raise" or "skip" when a record is corrupt.
        features: Feature specifications, for TFRecord files from other writers.
        schema: Path of a schema file, for TFRecord files from other writers.
        storage_options: fsspec options for remote sources.
        rank: Rank of this process. The default comes from the process group or the environment.
        world_size: Number of ranks. Pass 1 to read all graphs in this process.
        process_group: The ranks that divide the graphs among them. The default is all ranks, or
            Lightning's data-parallel mesh.
    """

    def __init__(
        self,
        source: Sources,
        *,
        shuffle: bool = False,
        seed: int = 0,
        shuffle_block: int | None = None,
        batch_size: int | None = None,
        max_nodes: int | None = None,
        max_edges: int | None = None,
        bucket: bool = False,
        static_shapes: bool = False,
        drop_last: bool = False,
        remainder: str | None = None,
        fields: Iterable[str] | None = None,
        join: Any = None,
        indices: Any = None,
        ids: Iterable[Any] | None = None,
        transform: TransformArgument = None,
        random_transform: TransformArgument = None,
        layout: str | None = None,
        output: str = "torch",
        device: Any = None,
        num_threads: int | None = None,
        on_error: str = "raise",
        features: Mapping[str, Any] | None = None,
        schema: str | os.PathLike[str] | None = None,
        storage_options: Mapping[str, Any] | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        process_group: Any = None,
    ) -> None:
        arguments = describe_arguments(GraphDataset.__init__, locals())
        validate_choice("output", output, ("torch", "pyg"))
        pipeline = Pipeline(transform, random_transform, output)
        rank_resolver = create_rank_resolver(rank, world_size, process_group)
        skip_corrupt = on_error == "skip"
        if fields is not None:
            fields = [fields] if isinstance(fields, str) else list(fields)
        catalog = open_catalog(
            source, on_error, features, storage_options, schema, fields=fields, join=join
        )
        layout = choose_layout(catalog.schema, layout or ("disjoint" if output == "pyg" else None))
        rules = validate_plan_config(
            shuffle, seed, batch_size, max_nodes, max_edges, bucket, layout, drop_last, remainder
        )
        rules = rules._replace(shuffle_block=resolve_shuffle_block(catalog, rules, shuffle_block))
        if ids is not None and indices is not None:
            raise GraphRecordError("Pass ids= or indices=, not both.")
        index_function = get_index_function(indices, len(catalog), rules.seed)
        selected = None if ids is None else find_id_positions(catalog, ids, skip_corrupt)
        if indices is not None and index_function is None:
            selected = parse_positions(indices, len(catalog), "indices=")
        shapes = validate_static_shapes(catalog, rules, pipeline) if static_shapes else None
        if shapes:  # Reserve one node as the endpoint of the padding edges.
            rules = rules._replace(max_nodes=shapes.set_sizes["node"] - 1)
        population = create_population(
            catalog, rules, selected, pipeline, bool(shapes and index_function is None)
        )
        schedule = Schedule(
            catalog.fingerprint(),
            rules,
            population,
            index_function,
            pipeline.settings,
            skip_corrupt,
            shuffle_block is None,
        )
        self._iterations = IterationTracker(schedule, rank_resolver)
        location = f"{len(catalog):,} graphs in {describe_files(catalog.files)}"
        self._description = f"{location}: {arguments}" if arguments else location
        self._reads_all = rank is None and world_size == 1
        self._loader_saves_end = False
        if fields is not None:
            catalog, pipeline = pipeline.select_fields(
                catalog, _add_required_edge_index(catalog.schema, fields, layout)
            )
        self._device = validate_device(device, rules.is_batched)
        self._thread_count = (
            None if num_threads is None else validate_integer("num_threads", num_threads, 1)
        )
        converter = create_output_converter(output, layout)
        self._batch_builder = BatchBuilder(
            catalog, layout, pipeline, converter, shapes, skip_corrupt, rules.seed
        )

    def __repr__(self) -> str:
        return escape_unprintable(f"<{type(self).__name__} of {self._description}>")

    def __setattr__(self, name: str, value: Any) -> None:
        # A subclass may define an attribute of its own with an option's name.
        is_option = name in _OPTION_NAMES and name not in vars(self)
        if is_option and sys._getframe(1).f_locals.get("self") is not self:
            raise AttributeError(
                f"Cannot assign to {name!r}: a GraphDataset's options are fixed when it is built. "
                f"Create another with {name}=."
            )
        super().__setattr__(name, value)

    @property
    def schema(self) -> Schema:
        return self._batch_builder.catalog.schema

    @property
    def num_graphs(self) -> int:
        """The number of graphs in the next epoch, across all ranks."""
        return self._iterations.schedule.get_population(
            self._iterations.counter.get_next_iteration().epoch
        ).size

    def __len__(self) -> int:
        """The number of steps per epoch on this rank. Raises TypeError if it is not constant."""
        schedule, ranks = self._iterations.schedule, self._iterations.get_ranks()
        rules = schedule.rules
        if not rules.is_batched:
            reason = "when the DataLoader batches, each worker makes its own last batch"
        elif not schedule.has_constant_steps:
            reason = (
                "the number of batches differs between epochs, and num_steps(epochs) adds them up"
            )
        elif schedule.skip_corrupt and ranks.world_size == 1:
            reason = 'on_error="skip" may skip whole batches'
        else:
            return schedule.count_steps(0, self._iterations.predict_world_size("len"))
        raise TypeError(
            f"This GraphDataset has no exact length: {reason}. Use num_graphs, or batch in the "
            "dataset: DataLoader(GraphDataset(..., batch_size=32), batch_size=None)."
        )

    def num_steps(self, epochs: int) -> int:
        """Return this rank's step count for epochs 0 to `epochs` - 1, for an LR scheduler."""
        schedule = self._iterations.schedule
        if not schedule.rules.is_batched:
            raise GraphRecordError("num_steps needs the dataset to batch: pass it batch_size=.")
        epochs = validate_integer("epochs", epochs)
        world_size = self._iterations.predict_world_size("num_steps")
        if schedule.has_constant_steps:
            return epochs * schedule.count_steps(0, world_size)
        return sum(schedule.count_steps(epoch, world_size) for epoch in range(epochs))

    def __bool__(self) -> bool:
        return True  # Otherwise bool() would call `__len__`, which may raise.

    def set_epoch(self, epoch: int) -> None:
        """Use `epoch` for all later iterations. By default, each iteration is the next epoch."""
        self._iterations.pin_epoch(validate_integer("epoch", epoch))

    def state_dict(self) -> dict[str, Any]:
        """Return this process's state, for `StatefulDataLoader` or a loader without workers."""
        return resume.get_current_state(self._iterations, self._loader_saves_end)

    def state_at(self, step: int, epoch: int | None = None) -> dict[str, Any]:
        """Return a state from which any number of workers and ranks can resume.

        `step` is the number of batches that this rank has consumed in `epoch`, which defaults to
        that of the latest iteration.
        """
        return resume.state_at(self._iterations, step, epoch)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume the next iteration from `state`, a result of `state_dict` or `state_at`."""
        resume.load_state(self._iterations, state)

    def build_batch(self, graphs: Graph | Iterable[Graph]) -> Any:
        """Return `graphs` as one batch, with this dataset's transforms, layout, output and device.

        Fields that the dataset does not read are dropped. Random transforms draw as they do for
        the first graphs of epoch 0.
        """
        graphs = [graphs] if isinstance(graphs, Graph) else list(graphs)
        builder = attach_resources(self._batch_builder, self._device, self._thread_count)
        return builder.build_batch(graphs)

    def __iter__(self) -> Iterator[Any]:
        # Not a generator: the iteration must begin now, even if `next` is never called.
        resume.validate_loaded_cursor(self._iterations)
        try:
            return self._begin_iteration()
        except GraphRecordError as error:
            if not get_worker_info():
                raise
            # Defer to `next`: raising here would kill a persistent worker without a message.
            return StrictIterator(_raise_on_next(error))

    def _overrides_iter(self) -> bool:
        return type(self).__iter__ is not GraphDataset.__iter__

    def _begin_iteration(self) -> Iterator[Any]:
        iterations, loader = self._iterations, self._loader_settings
        if not iterations.has_parent_config:
            self._loader_settings = LoaderSettings()
        self._loader_saves_end = loader.saves_state
        self._validate_worker_partition()
        builder = attach_resources(
            self._batch_builder, self._device, self._thread_count, loader.pin_memory
        )
        cursor, population = iterations.begin()
        rules = iterations.schedule.rules
        ranks = iterations.get_ranks()
        iteration = cursor.iteration
        replace_skipped = ranks.world_size > 1 and rules.has_equal_steps
        builder = dataclasses.replace(
            builder,
            epoch=iteration.epoch,
            selected=population.selected,
            replace_skipped=replace_skipped,
        )
        epoch = EpochPlan(population, rules, iteration.epoch)
        if rules.is_batched:
            steps = StepPlan(epoch, ranks.world_size, iteration.start)
            if (repeat_count := iteration.start - steps.start) and not (
                ranks.rank or cursor.worker_id
            ):
                log.warning(
                    "Repeating %d graph(s): too few are left for %d ranks.",
                    repeat_count,
                    ranks.world_size,
                )
            items = iterator.iter_planned_batches(builder, epoch, steps, ranks.rank, cursor)
        else:
            rank_indices = get_rank_indices(epoch.size, rules, *ranks)
            iterate = (
                iterator.iter_loader_batches if loader.delegates_batching else iterator.iter_graphs
            )
            items = iterate(builder, epoch, rank_indices, loader, cursor)
        items = StrictIterator(items)
        cursor.iterator = weakref.ref(items)
        return items


_OPTION_NAMES = frozenset(inspect.signature(GraphDataset.__init__).parameters)


def _raise_on_next(error: GraphRecordError) -> Iterator[Any]:
    raise error
    yield


def _add_required_edge_index(schema: Schema, names: list[str], layout: str) -> list[str]:
    """Add `edge_index` to `names` if a padded batch needs it to scatter edge fields."""
    has_edge_fields = any(schema[name].sets == ("edge",) for name in names if name in schema)
    needs_edge_index = layout == "padded" and has_edge_fields and "edge_index" in schema
    return [*names, "edge_index"] if needs_edge_index else names
