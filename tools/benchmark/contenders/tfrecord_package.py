"""The `tfrecord` package: in order, no CRC checks.

Fields are raw bytes, viewed without a copy. It uses an index, without which each worker would read
the whole file. Its shuffle queue is disabled, which saves time and memory.
"""

from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from tfrecord import TFRecordWriter
from tfrecord.tools.tfrecord2idx import create_index
from tfrecord.torch.dataset import TFRecordDataset

from ..workloads import Arrays, Workload
from . import EXAMPLES_FILE
from .torch_loading import create_peer_loader, make_item_from_arrays

INDEX_FILE = "examples.index"


def write_dataset(workload: Workload, directory: Path, items: Iterable[Arrays]) -> None:
    writer = TFRecordWriter(str(directory / EXAMPLES_FILE))
    for arrays in items:
        writer.write({name: (array.tobytes(), "byte") for name, array in arrays.items()})
    writer.close()
    create_index(str(directory / EXAMPLES_FILE), str(directory / INDEX_FILE))


def _decode_features(workload: Workload, features: dict[str, bytes]) -> Any:
    arrays = {
        name: np.frombuffer(features[name], column.dtype).reshape(column.shape)
        for name, column in workload.columns.items()
    }
    return make_item_from_arrays(arrays, workload)


def create_loader(workload: Workload, directory: Path, worker_count: int) -> Iterable[Any]:
    decode = partial(_decode_features, workload)
    # Without workers the index is not needed, and would be parsed again in each epoch.
    index = str(directory / INDEX_FILE) if worker_count else None
    dataset = TFRecordDataset(str(directory / EXAMPLES_FILE), index, transform=decode)
    return create_peer_loader(dataset, workload, worker_count, shuffle=False)
