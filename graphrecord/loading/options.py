"""Validate GraphDataset's arguments."""

import inspect
import logging
import os
import reprlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch.distributed as dist

from graphrecord.dataset_io.read import read_ahead
from graphrecord.dataset_io.read.catalog import Catalog
from graphrecord.errors import GraphRecordError, validate_choice, validate_integer
from graphrecord.loading.batch_builder import Output
from graphrecord.loading.batching.static_shapes import StaticShapes, compute_static_shapes
from graphrecord.loading.epochs.partition import RankResolver
from graphrecord.loading.epochs.ranks import Ranks, describe_group
from graphrecord.loading.plan.epoch import PlanConfig, Population
from graphrecord.loading.transform_pipeline import Pipeline
from graphrecord.model.arrays import Array
from graphrecord.sampling import Sampler
from graphrecord.storage.locations import redact_path

log = logging.getLogger("graphrecord")

_MAX_DESCRIBED_ITEMS = 8


def describe_arguments(function: Callable[..., Any], arguments: Mapping[str, Any]) -> str:
    """Return a short description of `function`'s optional `arguments`, omitting defaults."""
    descriptions = []
    for name, parameter in inspect.signature(function).parameters.items():
        value = arguments[name]
        default = parameter.default
        if default is parameter.empty or (type(value) is type(default) and value == default):
            continue
        if name == "storage_options":  # May hold credentials.
            text = "..."
        elif isinstance(value, np.ndarray):
            text = f"<array of {value.size:,}>"
        else:
            text = _describe_value(value)
        descriptions.append(f"{name}={text}")
    return ", ".join(descriptions)


def _describe_value(value: Any) -> str:
    if isinstance(value, list | tuple):
        items = [*map(_describe_value, value[:_MAX_DESCRIBED_ITEMS])]
        return f"[{', '.join(items + ['...'] * (len(value) > len(items)))}]"
    if isinstance(value, str | os.PathLike):
        return repr(redact_path(os.fspath(value)))
    return reprlib.Repr(maxother=160).repr(value)


def create_rank_resolver(
    rank: int | None, world_size: int | None, process_group: Any
) -> RankResolver:
    if process_group is None:
        return RankResolver(_validate_ranks(rank, world_size), None)
    if rank is not None or world_size is not None:
        raise GraphRecordError("Pass process_group=, or rank= and world_size=, not both.")
    if not isinstance(process_group, dist.ProcessGroup):
        raise GraphRecordError(
            "process_group must be a ProcessGroup that includes this rank, such as "
            f'mesh.get_group("data"), not {process_group!r}.'
        )
    return RankResolver(None, describe_group(process_group))


def _validate_ranks(rank: int | None, world_size: int | None) -> Ranks | None:
    if rank is None and world_size in (None, 1):
        return None if world_size is None else Ranks()
    if rank is None or world_size is None:
        raise GraphRecordError("Pass rank= and world_size= together, or neither.")
    rank, world_size = validate_integer("rank", rank), validate_integer("world_size", world_size, 1)
    if rank >= world_size:
        raise GraphRecordError(f"rank must be less than world_size, not {rank} of {world_size}.")
    return Ranks(rank, world_size)


def validate_plan_config(
    shuffle: bool,
    seed: int,
    batch_size: int | None,
    max_nodes: int | None,
    max_edges: int | None,
    bucket: bool,
    layout: str,
    drop_last: bool,
    remainder: str | None,
) -> PlanConfig:
    validate_choice("remainder", remainder, (None, "pad", "drop", "keep"))
    rules = PlanConfig(
        bool(shuffle),
        validate_integer("seed", seed),
        _validate_limit("batch_size", batch_size),
        _validate_limit("max_nodes", max_nodes),
        _validate_limit("max_edges", max_edges),
        bool(bucket),
        layout == "padded",
        bool(drop_last),
        remainder or ("pad" if shuffle else "keep"),
    )
    if rules.is_batched and remainder:
        raise GraphRecordError(
            "remainder= applies when the DataLoader batches. When the dataset batches, the last "
            "batches are made smaller, or dropped with drop_last=True."
        )
    if not rules.is_batched and (bucket or drop_last):
        raise GraphRecordError("bucket= and drop_last= need batch_size=, max_nodes= or max_edges=.")
    return rules


def _validate_limit(name: str, value: int | None) -> int | None:
    return None if value is None else validate_integer(name, value, 1)


def resolve_shuffle_block(catalog: Catalog, rules: PlanConfig, requested: int | None) -> int:
    if requested is not None:
        return validate_integer("shuffle_block", requested, 1)
    return read_ahead.choose_shuffle_block_size(
        catalog, None if rules.has_budget else rules.batch_size
    )


def create_population(
    catalog: Catalog, rules: PlanConfig, selected: Array | None, pipeline: Pipeline, must_fit: bool
) -> Population:
    if not len(catalog) or not (rules.has_budget or rules.bucket):
        return Population(len(catalog), selected)
    nodes, edges = (
        _sum_set_sizes(catalog, s) for s in (catalog.schema.node_sets, catalog.schema.edge_sets)
    )
    nodes, edges = pipeline.get_size_bounds(catalog.schema, nodes, edges, bool(rules.max_edges))
    for dimension, sizes, limit in (
        ("nodes", nodes, rules.max_nodes),
        ("edges", edges, rules.max_edges),
    ):
        if limit and sizes is None:
            raise GraphRecordError(
                f"max_{dimension}= cannot apply: these graphs have no {dimension}."
            )
        if limit and sizes is not None:
            oversized_count = np.count_nonzero(
                (sizes if selected is None else sizes[selected]) > limit
            )
            if oversized_count and must_fit:
                raise GraphRecordError(
                    f"{oversized_count:,} graph(s) have more than the {limit:,} {dimension} that "
                    f"static shapes allow. Increase max_{dimension}, crop them, or exclude them "
                    "with indices=."
                )
            if oversized_count:
                log.warning(
                    "%d graph(s) exceed max_%s; each forms its own batch.",
                    oversized_count,
                    dimension,
                )
    if rules.bucket and nodes is None:
        raise GraphRecordError("bucket= cannot apply: these graphs have no nodes.")
    return Population(len(catalog), selected, nodes, edges)


def _sum_set_sizes(catalog: Catalog, sets: tuple[str, ...]) -> Array | None:
    sizes = [catalog.sizes[name] for name in sets]
    return np.stack(sizes).astype(np.int64).sum(0) if len(sizes) > 1 else next(iter(sizes), None)


def create_output_converter(output: str, layout: str) -> Output | None:
    if output == "torch":
        return None
    if layout != "disjoint":
        raise GraphRecordError(
            'output="pyg" makes disjoint batches, so layout="padded" cannot apply.'
        )
    from graphrecord.adapters import pyg

    return Output(pyg.to_pyg, pyg.batch_to_pyg)


def validate_static_shapes(catalog: Catalog, rules: PlanConfig, pipeline: Pipeline) -> StaticShapes:
    if rules.padded or pipeline.pyg_steps:
        cause = 'needs layout="disjoint"' if rules.padded else "cannot follow PyG's transforms"
        raise GraphRecordError(f"static_shapes=True {cause}.")
    generated_edges = pipeline.get_size_bounds(catalog.schema, np.ones(1, np.int64), None, False)[1]
    needs_edges = (catalog.schema.edge_sets or generated_edges is not None) and not rules.max_edges
    if not rules.batch_size or not rules.max_nodes or rules.max_nodes < 2 or needs_edges:
        raise GraphRecordError(
            "static_shapes=True needs batch_size=, max_nodes= (at least 2) and, for graphs with "
            "edges, max_edges=."
        )
    limits = rules.batch_size, rules.max_nodes, rules.max_edges
    return compute_static_shapes(catalog.sizes, *limits, keeps_sizes=not pipeline)


def get_index_function(indices: Any, graph_count: int, seed: int) -> Callable[[int], Any] | None:
    """Return `indices` as a function of the epoch, or None if it is a fixed selection."""
    if not isinstance(indices, Sampler):
        return indices if callable(indices) else None
    if indices.graph_count != graph_count:
        raise GraphRecordError(
            f"indices= samples from {indices.graph_count:,} graphs, and this dataset has "
            f"{graph_count:,}. Take its column from a Reader with the same source and join=."
        )
    return indices.with_default_seed(seed)
