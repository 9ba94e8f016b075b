"""Stored graphs onto the GPU, beside a mapped Arrow file that threads read and pin."""

import warnings
from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from graphrecord import GraphDataset
from graphrecord.threads import get_executor, map_ordered

from ..contenders import NATIVE_FILE, arrow, native
from ..workloads import TARGET, WORKLOADS, Workload
from .timing import compare_rates, print_ratio

ARROW_THREAD_COUNTS = 2, 6, 14


def write_datasets(workload: Workload, options: Namespace) -> Path:
    directory = options.data / f"{workload.name}-{options.scale}"
    if not (directory / NATIVE_FILE).exists():
        directory.mkdir(parents=True, exist_ok=True)
        samples = list(workload.iter_samples())
        arrow.write_dataset(workload, directory, [s.get_arrays() for s in samples] * options.scale)
        native.write_dataset(workload, directory, [*map(native.make_item, samples)] * options.scale)
    return directory


def count_graphs(batches: Any) -> int:
    return sum(len(batch[TARGET]) for batch in batches)


def move_batches(batches: Any) -> int:
    return count_graphs(
        {name: tensor.to("cuda", non_blocking=True) for name, tensor in batch.items()}
        for batch in batches
    )


def read_arrow(dataset: arrow.ArrowBatchDataset, thread_count: int) -> int:
    def take_and_pin(indices: Any) -> dict[str, torch.Tensor]:
        batch = {}
        for name, tensor in dataset[indices].items():
            batch[name] = torch.empty_like(tensor, pin_memory=True)
            np.copyto(batch[name].numpy(), tensor.numpy())  # `pin_memory()` would wake OpenMP.
        return batch

    order = np.random.default_rng().permutation(len(dataset.graphs))
    batches = order.reshape(-1, dataset.workload.batch_size)
    executor = get_executor("arrow", thread_count)
    return move_batches(map_ordered(take_and_pin, batches, executor, 2 * thread_count))


def saturate_bus(source: torch.Tensor, nbytes: int, graph_count: int) -> int:
    for _ in range(round(nbytes / source.nbytes)):
        source.to("cuda", non_blocking=True)
    return graph_count


def measure_delivery(options: Namespace) -> None:
    warnings.filterwarnings("ignore", "The given NumPy array is not writable")
    pinned = torch.empty(1 << 25, dtype=torch.uint8, pin_memory=True)
    for workload in WORKLOADS:
        path = write_datasets(workload, options) / NATIVE_FILE
        create_dataset = partial(GraphDataset, path, shuffle=True, batch_size=workload.batch_size)
        peer = arrow.ArrowBatchDataset(workload, path.parent)
        contenders = {
            'device="cuda"': partial(count_graphs, create_dataset(device="cuda")),
            "pinned": partial(move_batches, DataLoader(create_dataset(), None, pin_memory=True)),
            "not pinned": partial(move_batches, DataLoader(create_dataset(), None)),
            **{f"Arrow, {n} threads": partial(read_arrow, peer, n) for n in ARROW_THREAD_COUNTS},
            "the bus alone": partial(saturate_bus, pinned, path.stat().st_size, len(peer.graphs)),
        }
        rates = compare_rates(f"{workload.name} onto the GPU", contenders, options.passes)
        print_ratio("device= over Arrow", rates, 'device="cuda"', "Arrow")
        print_ratio("pinned over not pinned", rates, "pinned", "not pinned")


def measure_thread_scaling(options: Namespace) -> None:
    for workload in WORKLOADS:
        path = write_datasets(workload, options) / NATIVE_FILE
        create_dataset = partial(GraphDataset, path, shuffle=True, batch_size=workload.batch_size)
        contenders = {
            f"{count:>2} thread(s)": partial(count_graphs, create_dataset(num_threads=count))
            for count in (1, 2, 4, 8, 16)
        }
        rates = compare_rates(f"{workload.name} on the host", contenders, options.passes)
        print_ratio("16 threads over 1", rates, "16 thread(s)", " 1 ")
