"""graphrecord with its defaults: uncompressed, every CRC checked. It is always shuffled."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from graphrecord import Graph, GraphDataset, Writer

from ..workloads import Sample, Workload, centre_features
from . import NATIVE_FILE
from .torch_loading import create_data_loader


def make_item(sample: Sample) -> Graph:
    return Graph(**vars(sample))


def write_dataset(workload: Workload, directory: Path, items: Iterable[Graph]) -> None:
    with Writer(directory / NATIVE_FILE) as writer:
        for graph in items:
            writer.write(graph)


def _centre_graph(graph: Graph) -> Graph:
    return graph.replace(x=centre_features(graph["x"]))


def create_loader(
    workload: Workload,
    directory: Path,
    worker_count: int,
    dataset_batches: bool,
    fresh: bool = False,
    **options: Any,
) -> Iterable[Any]:
    batch_size = workload.batch_size
    dataset_batch_size, loader_batch_size = (
        (batch_size, None) if dataset_batches else (None, batch_size)
    )
    options = {"batch_size": dataset_batch_size, **options}
    if workload.transformed:
        options["transform"] = _centre_graph
    dataset = GraphDataset(directory / NATIVE_FILE, shuffle=True, seed=0, **options)
    return create_data_loader(dataset, worker_count, fresh, batch_size=loader_batch_size)
