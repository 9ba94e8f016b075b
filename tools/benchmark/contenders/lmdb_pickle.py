"""LMDB with one pickle per graph: shuffled, no checksums.

Each value is a dict of NumPy arrays in pickle protocol 5, which was 2 to 5 times as fast as pickled
`Data` objects or tensors. It is read in one long transaction, with no lock and no copy before
unpickling. Disabling read-ahead made no difference on a warm cache.
"""

import pickle
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import lmdb
from torch.utils.data import Dataset

from ..workloads import Arrays, Workload
from .torch_loading import create_peer_loader, make_item_from_arrays, pickle_arrays

MAP_BYTES = 1 << 40  # address space, not disk


def encode_key(index: int) -> bytes:
    return index.to_bytes(8, "big")


def write_dataset(
    workload: Workload,
    directory: Path,
    items: Iterable[Arrays],
    dumps: Callable[[Arrays], bytes] = pickle_arrays,
) -> None:
    with (
        lmdb.open(str(directory), map_size=MAP_BYTES) as database,
        database.begin(write=True) as txn,
    ):
        for index, arrays in enumerate(items):
            txn.put(encode_key(index), dumps(arrays), append=True)


class LmdbDataset(Dataset[Any]):
    def __init__(
        self, workload: Workload, directory: Path, loads: Callable[[memoryview], Arrays]
    ) -> None:
        self.loads = loads
        self.workload = workload
        self.directory = directory

    @cached_property
    def transaction(self) -> Any:
        """The read transaction, opened lazily so that each worker opens the database itself."""
        return lmdb.open(str(self.directory), readonly=True, lock=False).begin(buffers=True)

    def __len__(self) -> int:
        return self.workload.graph_count

    def __getitem__(self, index: int) -> Any:
        return make_item_from_arrays(
            self.loads(self.transaction.get(encode_key(index))), self.workload
        )


def create_loader(
    workload: Workload, directory: Path, worker_count: int, **options: Any
) -> Iterable[Any]:
    return create_peer_loader(
        LmdbDataset(workload, directory, pickle.loads),
        workload,
        worker_count,
        shuffle=True,
        **options,
    )
