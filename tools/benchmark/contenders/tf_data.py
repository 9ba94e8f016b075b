"""`tf.data`: CRCs checked, in order.

Records are batched, parsed and decoded with one parallel call per core, and prefetched. AUTOTUNE
was no faster, and parsing records one by one was 7 times as slow on molecules. A larger read buffer
helps small graphs only. Unlike the others, it leaves `edge_index` flat and adds no node offsets.
"""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import tensorflow as tf

from ..workloads import Workload
from . import EXAMPLES_FILE, SMALL_GRAPH_BYTES


def disable_autotune(dataset: Any) -> Any:
    """Disable autotuning, whose thread can delay the end of an epoch by seconds after a pause."""
    options = tf.data.Options()
    options.autotune.enabled = False
    return dataset.with_options(options)


def create_loader(workload: Workload, directory: Path, worker_count: int) -> Iterable[Any]:
    features = {name: tf.io.FixedLenFeature([], tf.string) for name in workload.columns}

    def decode(records: Any) -> dict[str, Any]:
        batch = {}
        for name, raw in tf.io.parse_example(records, features).items():
            dtype, shape = workload.columns[name]
            if -1 in shape:
                batch[f"{name}_bytes"] = tf.strings.length(raw)
                joined = tf.io.decode_raw(tf.strings.reduce_join(raw), dtype)
                batch[name] = tf.reshape(joined, shape) if shape[0] == -1 else joined
            else:
                batch[name] = tf.reshape(tf.io.decode_raw(raw, dtype), (-1, *shape))
        return batch

    core_count = len(os.sched_getaffinity(0))
    path = directory / EXAMPLES_FILE
    has_small_graphs = path.stat().st_size < SMALL_GRAPH_BYTES * workload.graph_count
    dataset: Iterable[Any] = disable_autotune(
        tf.data.TFRecordDataset(str(path), buffer_size=8 << 20 if has_small_graphs else None)
        .batch(workload.batch_size)
        .map(decode, num_parallel_calls=core_count, deterministic=False)
        .prefetch(core_count)
    )
    return dataset
