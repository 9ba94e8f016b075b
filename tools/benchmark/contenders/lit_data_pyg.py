"""LitData with its built-in serializer for PyG's `Data`, otherwise configured like `lit_data`."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from litdata import StreamingDataset
from torch_geometric.data import Data

from ..workloads import Sample, Workload
from .lit_data import write_items
from .torch_loading import create_peer_loader


def make_item(sample: Sample) -> Any:
    return Data.from_dict({name: torch.from_numpy(v) for name, v in sample.get_arrays().items()})


def write_dataset(workload: Workload, directory: Path, items: Iterable[Any]) -> None:
    write_items(directory, items)


def create_loader(workload: Workload, directory: Path, worker_count: int) -> Iterable[Any]:
    dataset = StreamingDataset(
        str(directory),
        shuffle=True,
        drop_last=False,
        allow_pickle=True,  # It pickles each graph's list of fields.
        transform=Data.to_dict if workload.dense else None,
    )
    return create_peer_loader(dataset, workload, worker_count, shuffle=False)
