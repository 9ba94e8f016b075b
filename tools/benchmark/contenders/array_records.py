"""ArrayRecord with one pickle per graph: shuffled, hashes verified.

It recommends `group_size:1` for random access. Compression is off, as for the other contenders.
Records are read one at a time, as Grain does, because the batched read starts a thread pool on
each call.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from array_record.python.array_record_data_source import ArrayRecordDataSource
from array_record.python.array_record_module import ArrayRecordWriter
from torch.utils.data import Dataset

from ..workloads import Arrays, Workload
from .torch_loading import create_peer_loader, make_item_from_pickle, pickle_arrays

FILE_NAME = "graphs.array_record"


def write_dataset(workload: Workload, directory: Path, items: Iterable[Arrays]) -> None:
    writer = ArrayRecordWriter(str(directory / FILE_NAME), "group_size:1,uncompressed")
    for arrays in items:
        writer.write(pickle_arrays(arrays))
    writer.close()


class ArrayRecordDataset(Dataset[Any]):
    def __init__(self, workload: Workload, directory: Path) -> None:
        self.workload = workload
        # A read of one record has no use for its thread pool.
        self.source = ArrayRecordDataSource(str(directory / FILE_NAME), {"max_parallelism": "0"})

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, index: int) -> Any:
        return make_item_from_pickle(self.source[index], self.workload)


def create_loader(workload: Workload, directory: Path, worker_count: int) -> Iterable[Any]:
    return create_peer_loader(
        ArrayRecordDataset(workload, directory), workload, worker_count, shuffle=True
    )
