"""DataLoader construction for all PyTorch contenders, and collation for the peers.

Sparse graphs are collated by PyG's `Batch.from_data_list` and dense ones by `default_collate`. In a
worker, both write directly into shared memory. Every contender uses torch's default thread count
and Python's default start method, as a user's script would.
"""

import pickle
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, default_collate
from torch_geometric.data import Batch, Data

from ..workloads import Arrays, Workload, centre_features

# Collation only reads the arrays, so they need no writable copy. Workers inherit this filter.
warnings.filterwarnings("ignore", "The given NumPy array is not writable")


def pickle_arrays(arrays: Arrays) -> bytes:
    return pickle.dumps(arrays, protocol=5)


def _collate_padded(graphs: list[Mapping[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
    batch = {}
    for name in graphs[0]:
        values = [graph[name] for graph in graphs]
        max_shape = map(max, zip(*(value.shape for value in values), strict=True))
        batch[name] = values[0].new_zeros((len(values), *max_shape))
        for slot, value in zip(batch[name], values, strict=True):
            slot[tuple(map(slice, value.shape))] = value
    return batch


def create_data_loader(
    dataset: Any, worker_count: int, fresh: bool = False, **options: Any
) -> DataLoader[Any]:
    """Create a DataLoader. If `fresh`, workers restart each epoch, as they do by default."""
    persistent = worker_count > 0 and not fresh
    return DataLoader(dataset, num_workers=worker_count, persistent_workers=persistent, **options)


class _ShuffledBatchSampler:
    def __init__(self, workload: Workload) -> None:
        self.workload, self.rng = workload, np.random.default_rng(0)

    def __iter__(self) -> Iterator[Any]:
        order = self.rng.permutation(self.workload.graph_count)
        batch_size = self.workload.batch_size
        return (order[start : start + batch_size] for start in range(0, len(order), batch_size))


def create_batch_loader(
    dataset: Any, workload: Workload, worker_count: int, **options: Any
) -> DataLoader[Any]:
    """Create a DataLoader for a peer that returns a whole batch from `dataset[indices]`."""
    sampler = _ShuffledBatchSampler(workload)
    return create_data_loader(dataset, worker_count, batch_size=None, sampler=sampler, **options)


def create_peer_loader(
    dataset: Any, workload: Workload, worker_count: int, shuffle: bool, **options: Any
) -> DataLoader[Any]:
    collate_dense = _collate_padded if workload.padded else default_collate
    collate = collate_dense if workload.dense else Batch.from_data_list
    return create_data_loader(
        dataset,
        worker_count,
        batch_size=workload.batch_size,
        shuffle=shuffle,
        collate_fn=collate,
        **options,
    )


def make_item_from_tensors(tensors: Mapping[str, torch.Tensor], workload: Workload) -> Any:
    """Return one graph in the form that the collate function of `create_peer_loader` takes."""
    if workload.transformed:
        tensors = {**tensors, "x": torch.from_numpy(centre_features(tensors["x"].numpy()))}
    return tensors if workload.dense else Data.from_dict(tensors)


def make_item_from_arrays(arrays: Arrays, workload: Workload) -> Any:
    tensors = {k: v if type(v) is str else torch.from_numpy(v) for k, v in arrays.items()}
    return make_item_from_tensors(tensors, workload)


def make_item_from_pickle(payload: bytes, workload: Workload) -> Any:
    return make_item_from_arrays(pickle.loads(payload), workload)
