"""LitData with one pickle per graph: shuffled by chunk and within chunks, no checksums.

Chunks are uncompressed and 64 MB, as its manual recommends. They are written by `Cache`, which
`optimize` also uses in its worker processes. Each pickle is stored as bytes, so there is one item
to decode per graph instead of one per field.
"""

from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from litdata import StreamingDataset
from litdata.streaming.cache import Cache

from ..workloads import Arrays, Workload
from .torch_loading import create_peer_loader, make_item_from_pickle, pickle_arrays


def write_dataset(workload: Workload, directory: Path, items: Iterable[Arrays]) -> None:
    write_items(directory, map(pickle_arrays, items))


def write_items(directory: Path, items: Iterable[Any]) -> None:
    cache = Cache(str(directory), chunk_bytes="64MB")
    for index, item in enumerate(items):
        cache[index] = item
    cache.done()
    cache.merge()


def create_loader(
    workload: Workload, directory: Path | str, worker_count: int, **options: Any
) -> Iterable[Any]:
    dataset = StreamingDataset(
        str(directory),
        shuffle=True,
        drop_last=False,
        transform=partial(make_item_from_pickle, workload=workload),
        **options,
    )
    return create_peer_loader(dataset, workload, worker_count, shuffle=False)
