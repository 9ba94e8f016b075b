"""A memory-mapped Arrow file with `take`: shuffled, no checksums.

The file is uncompressed IPC with one record batch and one `large_binary` column per field. Edge
sources and targets are separate columns. A batch costs one `take`, views of its buffers, and adding
node offsets to the edges. Unlike the others, it builds no `batch` vector and validates no indices.
"""

from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from ..workloads import Arrays, Workload
from .torch_loading import create_batch_loader

FILE_NAME = "graphs.arrow"
EDGE_COLUMNS = ("sources", "targets")


def build_table(items: Iterable[Arrays]) -> Any:
    columns: dict[str, list[bytes]] = {}
    for arrays in items:
        fields = dict(arrays)
        fields.update(zip(EDGE_COLUMNS, fields.pop("edge_index", ()), strict=False))
        for name, array in fields.items():
            columns.setdefault(name, []).append(array.tobytes())
    return pa.table({name: pa.array(values, pa.large_binary()) for name, values in columns.items()})


def write_dataset(workload: Workload, directory: Path, items: Iterable[Arrays]) -> None:
    graphs = build_table(items)
    with pa.ipc.new_file(str(directory / FILE_NAME), graphs.schema) as writer:
        writer.write_table(graphs)


def _decode_column(column: Any, dtype: str) -> tuple[Any, Any]:
    """Return a column's concatenated values and the start index of each graph."""
    _, offsets, data = column.buffers()
    starts = np.frombuffer(offsets, np.int64, len(column) + 1) // np.dtype(dtype).itemsize
    return np.frombuffer(data, dtype, starts[-1]), starts


def decode_batch(record_batch: Any, workload: Workload) -> dict[str, torch.Tensor]:
    batch, pointers = {}, None
    for name, (dtype, shape) in workload.columns.items():
        if name != "edge_index":
            values, starts = _decode_column(record_batch.column(name), dtype)
            batch[name] = values.reshape(shape if shape[0] == -1 else (-1, *shape))
            if name == "pos":
                batch["ptr"] = pointers = starts // shape[1]
    if pointers is not None and "edge_index" in workload.columns:
        (sources, starts), (targets, _) = (
            _decode_column(record_batch.column(edge_column), "int64")
            for edge_column in EDGE_COLUMNS
        )
        node_offsets = pointers[:-1].repeat(starts[1:] - starts[:-1])
        batch["edge_index"] = edges = np.empty((2, len(node_offsets)), np.int64)
        np.add(sources, node_offsets, out=edges[0])
        np.add(targets, node_offsets, out=edges[1])
    return {name: torch.from_numpy(array) for name, array in batch.items()}


class ArrowBatchDataset:
    def __init__(self, workload: Workload, directory: Path) -> None:
        self.workload, self.directory = workload, directory

    @cached_property
    def graphs(self) -> Any:
        """The record batch, opened lazily so that each worker maps the file itself."""
        return pa.ipc.open_file(pa.memory_map(str(self.directory / FILE_NAME))).get_batch(0)

    def __getitem__(self, indices: Any) -> dict[str, torch.Tensor]:
        return decode_batch(self.graphs.take(indices), self.workload)


def create_loader(
    workload: Workload, directory: Path, worker_count: int, **options: Any
) -> Iterable[Any]:
    return create_batch_loader(
        ArrowBatchDataset(workload, directory), workload, worker_count, **options
    )
