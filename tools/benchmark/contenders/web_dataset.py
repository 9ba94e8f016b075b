"""WebDataset with one pickle per graph: shards shuffled, no checksums.

One tar member per graph costs less than one per field. There are 8 shards, so that they divide
evenly between two workers. The shuffle buffer is disabled, which saves time and memory.
"""

from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from webdataset import ShardWriter, WebDataset

from ..workloads import Arrays, Workload
from .torch_loading import create_peer_loader, make_item_from_pickle, pickle_arrays

SHARD_COUNT = 8


def write_dataset(workload: Workload, directory: Path, items: Iterable[Arrays]) -> None:
    graphs_per_shard = -(-workload.graph_count // SHARD_COUNT)
    pattern = str(directory / "%03d.tar")
    with ShardWriter(pattern, maxcount=graphs_per_shard, verbose=0, encoder=False) as writer:
        for index, arrays in enumerate(items):
            writer.write({"__key__": str(index), "pkl": pickle_arrays(arrays)})


def create_loader(workload: Workload, directory: Path, worker_count: int) -> Iterable[Any]:
    return create_shard_loader(workload, sorted(map(str, directory.glob("*.tar"))), worker_count)


def _decode_sample(workload: Workload, sample: dict[str, bytes]) -> Any:
    return make_item_from_pickle(sample["pkl"], workload)


def create_shard_loader(workload: Workload, shards: list[str], worker_count: int) -> Iterable[Any]:
    dataset = WebDataset(shards, shardshuffle=SHARD_COUNT).map(partial(_decode_sample, workload))
    return create_peer_loader(dataset, workload, worker_count, shuffle=False)
