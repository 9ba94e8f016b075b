"""PyG's `OnDiskDataset` on SQLite: shuffled, no checksums.

It uses a typed schema, as its manual recommends, so nothing is pickled. SQLite memory-maps the
file. Small graphs are fetched per batch, which is the default. Large graphs are fetched one by one,
which with mmap was 6 to 13 times as fast as the default query, which sorts whole rows.
"""

from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch_geometric.data import OnDiskDataset

from ..workloads import Sample, Workload
from . import SMALL_GRAPH_BYTES
from .torch_loading import create_peer_loader, make_item_from_tensors


class SqliteDataset(OnDiskDataset):  # type: ignore[misc]
    def __init__(self, workload: Workload, directory: Path) -> None:
        self.workload = workload
        schema = {
            name: {"dtype": getattr(torch, column.dtype), "size": column.shape}
            for name, column in workload.columns.items()
        }
        super().__init__(str(directory), schema=schema, log=False)

    def len(self) -> int:
        """Return the length without connecting, so that each worker opens its own connection."""
        return self.workload.graph_count

    @cached_property
    def fetch_function(self) -> Callable[[list[int]], list[Any]]:
        file_bytes = Path(self.db.path).stat().st_size
        self.db.cursor.execute(f"PRAGMA mmap_size = {file_bytes}")
        if file_bytes < SMALL_GRAPH_BYTES * len(self):
            return self.multi_get  # type: ignore[no-any-return]
        return lambda indices: [self.get(index) for index in indices]

    def __getitems__(self, indices: list[int]) -> list[Any]:
        return self.fetch_function(indices)

    def deserialize(self, data: dict[str, torch.Tensor]) -> Any:
        return make_item_from_tensors(data, self.workload)


def make_item(sample: Sample) -> dict[str, torch.Tensor]:
    return {name: torch.from_numpy(array) for name, array in sample.get_arrays().items()}


def write_dataset(
    workload: Workload, directory: Path, items: Iterable[dict[str, torch.Tensor]]
) -> None:
    dataset = SqliteDataset(workload, directory)
    remaining = iter(items)
    for start in range(0, workload.graph_count, workload.batch_size):
        rows = list(islice(remaining, workload.batch_size))
        dataset.db.multi_insert(range(start, start + len(rows)), rows)
    dataset.close()


def create_loader(workload: Workload, directory: Path, worker_count: int) -> Iterable[Any]:
    return create_peer_loader(
        SqliteDataset(workload, directory), workload, worker_count, shuffle=True
    )
