"""graphrecord-verify and graphrecord-inspect. Only the `startup` section includes import time."""

import contextlib
import io
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path

import numpy as np

from ..contenders import SMALL_GRAPH_BYTES
from ..measurements import Measurement
from ..processes import TimedJob, run_in_subprocess, time_jobs
from ..runner import BenchmarkContext, import_contender
from ..timing import call_forever, time_call
from ..workloads import WORKLOADS

SMALL_WORKLOAD = replace(WORKLOADS[0], graph_count=100)
GARBAGE_BYTES = 8_000_000
_import_verify = partial(import_module, "graphrecord.commands.verify")


def measure_startup(context: BenchmarkContext) -> Iterator[Measurement]:
    path = context.prepare_native_file(SMALL_WORKLOAD)
    for name in "graphrecord-verify", "graphrecord-inspect":
        command = [Path(sys.executable).with_name(name), path]
        job = partial(subprocess.run, command, check=True, capture_output=True)
        seconds = statistics.median(time_call(job) for _ in range(context.timer.passes + 2))
        yield Measurement(f"{name}, {SMALL_WORKLOAD.graph_count} graphs", "s", seconds, maximum=0.5)


def _run_verify(path: Path, *options: str, expected: int = 0) -> int:
    """Return the number of bytes checked."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        status = _import_verify().main([str(path), "--json", *options])
    if status != expected:
        raise RuntimeError(f"graphrecord-verify exited with {status}: {output.getvalue()}")
    return path.stat().st_size


def _scan_with_tf_data(path: Path, graph_count: int) -> Iterator[int]:
    """Count the records, which checks their CRCs and parses nothing."""
    import tensorflow as tf

    size = path.stat().st_size
    has_small_graphs = size < SMALL_GRAPH_BYTES * graph_count
    records = tf.data.TFRecordDataset(str(path), buffer_size=8 << 20 if has_small_graphs else None)
    batches = import_contender("tf_data").disable_autotune(
        records.batch(1024 if has_small_graphs else 1)
    )
    count_records = tf.function(
        lambda: batches.reduce(0, lambda total, batch: total + tf.size(batch))
    )
    while (record_count := int(count_records())) == graph_count:
        yield size
    raise RuntimeError(f"tf.data found {record_count:,} records instead of {graph_count:,}")


def measure_verify(context: BenchmarkContext) -> Iterator[Measurement]:
    for workload in context.workloads:
        path = context.prepare_native_file(workload)
        start_verify = partial(call_forever, partial(_run_verify, path))
        jobs = {
            "graphrecord": TimedJob(
                start_verify,
                spawned=True,
                warm_up_amount=path.stat().st_size,
                import_modules=_import_verify,
            ),
            "tf.data": TimedJob(
                partial(_scan_with_tf_data, path, workload.graph_count), spawned=True
            ),
        }
        timing, peer_timing = time_jobs(jobs, context.timer).values()
        name, goal = workload.name, 1.5 if workload.name == "molecules" else 3
        yield Measurement(
            f"{name}, verify", "MB/s", timing.rate / 1e6, "tf.data", peer_timing.rate / 1e6, goal
        )
        yield Measurement(f"{name}, sampled peak above the imports", "MB", timing.peak_bytes / 1e6)


def _time_repair(valid_path: Path, kind: str, size: int, passes: int) -> float:
    data = valid_path.read_bytes()
    garbage = np.random.default_rng(0).bytes(size) if kind == "random" else bytes(size)
    with tempfile.TemporaryDirectory() as directory:
        corrupt_path, middle = Path(directory, "damaged.tfrecord"), len(data) // 2
        corrupt_path.write_bytes(data[:middle] + garbage + data[middle:])
        options = ["--repair", "-o", f"{directory}/repaired.tfrecord", "--overwrite"]
        job = partial(_run_verify, corrupt_path, *options, expected=1)
        job()
        return statistics.median(time_call(job) for _ in range(passes))


def measure_repair(context: BenchmarkContext) -> Iterator[Measurement]:
    """Check that repair is linear: 10 times the garbage may take at most 15 times as long."""
    path, size = context.prepare_native_file(SMALL_WORKLOAD), round(GARBAGE_BYTES * context.scale)
    for kind in "random", "zero":
        small_seconds, large_seconds = (
            run_in_subprocess(_time_repair, path, kind, n, context.timer.passes)
            for n in (size, 10 * size)
        )
        label = f"{size / 1e5:g} MB of {kind} bytes"
        yield Measurement(
            label, "s", large_seconds, f"repair of {size / 1e6:g} MB", small_seconds, maximum=15
        )
