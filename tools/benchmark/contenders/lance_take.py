"""Lance with `take`: shuffled, no checksums.

It uses the Arrow contender's columns, uncompressed, and its collation. It runs without workers,
because it uses its own threads.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import lance
import pyarrow as pa

from ..workloads import Arrays, Workload
from . import arrow
from .torch_loading import create_batch_loader

FILE_NAME = "graphs.lance"


def write_dataset(workload: Workload, directory: Path, items: Iterable[Arrays]) -> None:
    graphs = arrow.build_table(items)
    no_compression = {"lance-encoding:compression": "none"}
    schema = pa.schema([field.with_metadata(no_compression) for field in graphs.schema])
    lance.write_dataset(graphs.cast(schema), str(directory / FILE_NAME))


class LanceBatchDataset:
    def __init__(self, workload: Workload, directory: Path) -> None:
        self.workload, self.graphs = workload, lance.dataset(str(directory / FILE_NAME))

    def __getitem__(self, indices: Any) -> Any:
        # With sorted indices, Lance does not have to reorder the result.
        (record_batch,) = self.graphs.take(sorted(indices.tolist())).combine_chunks().to_batches()
        return arrow.decode_batch(record_batch, self.workload)


def create_loader(workload: Workload, directory: Path, worker_count: int) -> Iterable[Any]:
    return create_batch_loader(LanceBatchDataset(workload, directory), workload, worker_count)
