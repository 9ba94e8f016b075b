"""zstd on real graphs. graphrecord's sizes include the index; the gzip file has only the fields."""

import math
import subprocess
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ..measurements import Measurement
from ..processes import TimedJob, time_jobs
from ..runner import BenchmarkContext, import_contender
from ..timing import touch_pages

PLAIN_FILE, ZSTD_FILE, GZIP_FILE = "plain.tfrecord", "zstd.tfrecord", "examples.gz"
COPY_COUNT = 8  # of the residue graphs, so that an epoch has several batches
BATCH_SIZE = 32


def _write_datasets(
    sources: list[Path], copy_count: int, directory: Path, options: Sequence[str] = ()
) -> None:
    from graphrecord import Reader, Writer

    converted = directory / "converted.tfrecord"
    executable = Path(sys.executable).with_name("graphrecord-convert")
    command = [executable, *sources, "-o", converted, "--skip-bad", "--workers", "1", *options]
    process = subprocess.run(command, capture_output=True, text=True)
    if process.returncode:
        raise RuntimeError(process.stderr)
    for name, compression in (PLAIN_FILE, None), (ZSTD_FILE, "zstd"):
        with Writer(directory / name, compression) as writer:
            for graph in list(Reader(converted)) * copy_count:
                writer.write(graph)


def _encode_value(value: Any) -> list[bytes]:
    if hasattr(value, "tobytes"):
        return [value.tobytes()]
    strings = value if isinstance(value, list) else [value]
    return ["\n".join(strings).encode()]


def _read_with_tf_data(directory: Path) -> Iterator[int]:
    """Write the gzipped file if it is missing, then decode it as `contenders.tf_data` would."""
    import tensorflow as tf

    from graphrecord import Reader

    reader, path = Reader(directory / PLAIN_FILE), directory / GZIP_FILE
    if not path.exists():
        with tf.io.TFRecordWriter(f"{path}.unfinished", "GZIP") as writer:
            for graph in reader:
                example = tf.train.Example()
                for name, value in graph.items():
                    example.features.feature[name].bytes_list.value.extend(_encode_value(value))
                writer.write(example.SerializeToString())
        Path(f"{path}.unfinished").rename(path)
    first = reader[0]
    features = {name: tf.io.FixedLenFeature([], tf.string) for name in first}
    dtypes = {name: value.dtype.name for name, value in first.items() if hasattr(value, "dtype")}

    def decode(records: Any) -> dict[str, Any]:
        raw = tf.io.parse_example(records, features)
        return {k: tf.io.decode_raw(tf.strings.reduce_join(raw[k]), t) for k, t in dtypes.items()}

    records = tf.data.TFRecordDataset(str(path), "GZIP").repeat().batch(BATCH_SIZE)
    batches = records.map(decode, num_parallel_calls=2, deterministic=False).prefetch(2)
    for batch in import_contender("tf_data").disable_autotune(batches):
        touch_pages(batch)
        yield BATCH_SIZE


def _read_with_graphrecord(path: Path, batch_size: int = BATCH_SIZE) -> Iterator[int]:
    from graphrecord import GraphDataset

    dataset = GraphDataset(path, shuffle=True, batch_size=batch_size)
    while True:
        for batch in dataset:
            touch_pages(batch)
            yield batch.num_graphs


def _get_kilobytes(directory: Path, name: str) -> float:
    return sum(path.stat().st_size for path in directory.glob(f"{name}*")) / 1e3


def _compare_with_uncompressed(
    context: BenchmarkContext, label: str, directory: Path, batch_size: int
) -> Measurement:
    jobs = {
        name: TimedJob(
            partial(_read_with_graphrecord, directory / name, batch_size), prefetches=True
        )
        for name in (ZSTD_FILE, PLAIN_FILE)
    }
    zstd_rate, plain_rate = (timing.rate for timing in time_jobs(jobs, context.timer).values())
    return Measurement(f"{label}, reading", "graphs/s", zstd_rate, "plain", plain_rate, minimum=0.3)


def run_section(context: BenchmarkContext) -> Iterator[Measurement]:
    if not context.real_directory:
        print("Not measured: it needs --real DIR, with graphs/MUTAG and structures in DIR.")
        return
    mutag_directory = context.get_or_create_directory(
        "real-mutag",
        partial(
            _write_datasets,
            [context.real_directory / "graphs" / "MUTAG"],
            math.ceil(200 * context.scale),
        ),
    )
    get_size = partial(_get_kilobytes, mutag_directory)
    yield Measurement(
        "MUTAG, size", "kB", get_size(ZSTD_FILE), "plain", get_size(PLAIN_FILE), maximum=0.2
    )
    yield _compare_with_uncompressed(context, "MUTAG", mutag_directory, 256)

    # Deduplicate entries that are present in several file formats.
    entries = {
        path.name.split(".")[0]: path
        for path in sorted(context.real_directory.glob("structures/*"))
    }
    write_lean = partial(
        _write_datasets, list(entries.values()), math.ceil(200 * context.scale), options=["--lean"]
    )
    lean_directory = context.get_or_create_directory("real-lean", write_lean)
    yield _compare_with_uncompressed(context, "lean proteins", lean_directory, BATCH_SIZE)

    directory = context.get_or_create_directory(
        "real-residues", partial(_write_datasets, list(entries.values()), COPY_COUNT)
    )
    jobs = {
        "graphrecord": TimedJob(
            partial(_read_with_graphrecord, directory / ZSTD_FILE), prefetches=True
        ),
        "tf.data": TimedJob(partial(_read_with_tf_data, directory), spawned=True, prefetches=True),
    }
    rate, peer_rate = (timing.rate for timing in time_jobs(jobs, context.timer).values())
    get_size, label = partial(_get_kilobytes, directory), "real residue graphs"
    yield Measurement(f"{label}, size", "kB", get_size(ZSTD_FILE), "plain", get_size(PLAIN_FILE))
    yield Measurement(
        f"{label}, size",
        "kB",
        get_size(ZSTD_FILE),
        "gzipped TFRecord",
        get_size(GZIP_FILE),
        maximum=1,
    )
    yield Measurement(f"{label}, reading", "graphs/s", rate, "tf.data, gzip", peer_rate, minimum=3)
