"""External Example files, read in order without conversion, against the `tfrecord` package."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from ..contenders import EXAMPLES_FILE
from ..measurements import Measurement
from ..processes import TimedJob, time_jobs
from ..runner import BenchmarkContext
from ..workloads import TARGET, WORKLOADS, Workload


def _write_number_lists(workload: Workload, directory: Path) -> None:
    from tfrecord import TFRecordWriter

    writer = TFRecordWriter(str(directory / EXAMPLES_FILE))
    feature_types = {"f": "float", "i": "int"}
    for sample in workload.iter_samples():
        arrays = sample.get_arrays().items()
        writer.write(
            {name: (a.ravel().tolist(), feature_types[a.dtype.kind]) for name, a in arrays}
        )
    writer.close()


def read_records_forever(path: Path, reader_name: str) -> Iterator[int]:
    from tfrecord.reader import tfrecord_loader

    import graphrecord

    native_reader = None if reader_name == "tfrecord" else getattr(graphrecord, reader_name)(path)
    while True:
        for record in tfrecord_loader(str(path), None) if native_reader is None else native_reader:
            record["x"]
            yield 1


def _read_batches(workload: Workload, directory: Path, is_native: bool) -> Iterator[int]:
    """Decode the bytes to typed arrays and collate them, with graphrecord or with `tfrecord`."""
    from graphrecord import GraphDataset

    from ..contenders import tfrecord_package

    features = {}
    for name, (dtype, shape) in workload.columns.items():
        set_name = "edge" if name.startswith("edge") else "node"
        features[name] = dtype, [set_name if length < 0 else length for length in shape]
    if is_native:
        loader = GraphDataset(
            directory / EXAMPLES_FILE, features=features, batch_size=workload.batch_size
        )
    else:
        loader = tfrecord_package.create_loader(workload, directory, 0)
    while True:
        for batch in loader:
            yield len(batch[TARGET])


def run_section(context: BenchmarkContext) -> Iterator[Measurement]:
    list_workload = WORKLOADS[0].scale_graph_count(context.scale / 10)
    directories = {
        "number lists": context.get_or_create_directory(
            f"lists-{list_workload.graph_count}", partial(_write_number_lists, list_workload)
        )
    }
    for workload in context.workloads:
        directories[f"{workload.name} as bytes"] = context.prepare_dataset(
            workload, "tfrecord_package"
        )
    for name, directory in directories.items():
        path, reader_names = directory / EXAMPLES_FILE, ("Reader", "GraphDataset", "tfrecord")
        timings = time_jobs(
            {
                reader_name: TimedJob(partial(read_records_forever, path, reader_name))
                for reader_name in reader_names
            },
            context.timer,
        )
        peer_rate = timings.pop("tfrecord").rate
        for reader_name, timing in timings.items():
            yield Measurement(
                f"{name}, {reader_name}",
                "graphs/s",
                timing.rate,
                "tfrecord",
                peer_rate,
                minimum=1.2,
            )
    for workload in context.workloads:
        directory = context.prepare_dataset(workload, "tfrecord_package")
        jobs = {
            is_native: TimedJob(
                partial(_read_batches, workload, directory, is_native), prefetches=True
            )
            for is_native in (True, False)
        }
        rate, peer_rate = (timing.rate for timing in time_jobs(jobs, context.timer).values())
        name = f"{workload.name} as batches"
        yield Measurement(name, "graphs/s", rate, "tfrecord", peer_rate, minimum=1.2)
