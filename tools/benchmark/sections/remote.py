"""Whole shuffled epochs from S3 on loopback, behind a proxy that adds 20 ms to each request."""

import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from tests.s3_server import ENVIRONMENT, S3Server
from tests.slow_proxy import Proxy

from ..contenders import NATIVE_FILE
from ..measurements import Measurement
from ..processes import TimedJob, time_jobs
from ..runner import BenchmarkContext, import_contender, list_files
from ..timing import call_forever, consume_epoch
from ..workloads import WORKLOADS, Workload

DELAY_SECONDS = 0.02
PART_BYTES, CONNECTION_COUNT = 8 << 20, 32  # The AWS CLI's default part size.
SHUFFLE_BLOCKS = {"full shuffle": None, "shuffle_block=8": 8}
StorageOptions = dict[str, Any]


def _create_client(options: StorageOptions) -> Any:
    import s3fs

    return s3fs.S3FileSystem(**options, config_kwargs={"max_pool_connections": CONNECTION_COUNT})


def _download_file(workload: Workload, url: str, options: StorageOptions) -> Iterator[int]:
    """Download the file in parallel parts, and discard the bytes."""
    file_system, path = _create_client(options), f"{url}/{NATIVE_FILE}"
    size, pool = file_system.size(path), ThreadPoolExecutor(CONNECTION_COUNT)

    def download_part(start: int) -> int:
        return len(file_system.cat_file(path, start=start, end=min(start + PART_BYTES, size)))

    return call_forever(
        lambda: (
            sum(pool.map(download_part, range(0, size, PART_BYTES))) * workload.graph_count // size
        )
    )


def _consume_epochs(workload: Workload, loader: Iterable[Any]) -> Iterator[int]:
    return call_forever(lambda: sum(consume_epoch(loader, workload.graph_count)))


def _read_with_graphrecord(
    shuffle_block: int | None, workload: Workload, url: str, options: StorageOptions
) -> Iterator[int]:
    from graphrecord import GraphDataset

    from ..contenders.torch_loading import create_data_loader

    dataset = GraphDataset(
        url,
        shuffle=True,
        shuffle_block=shuffle_block,
        batch_size=workload.batch_size,
        storage_options=options,
    )
    return _consume_epochs(workload, create_data_loader(dataset, 0, batch_size=None))


def _read_with_webdataset(workload: Workload, url: str, options: StorageOptions) -> Iterator[int]:
    """Stream the shards from presigned URLs; WebDataset uses curl."""
    file_system = _create_client(options)
    shards = [file_system.url(path) for path in file_system.ls(url)]
    return _consume_epochs(
        workload, import_contender("web_dataset").create_shard_loader(workload, shards, 0)
    )


def _read_with_litdata(workload: Workload, url: str, options: StorageOptions) -> Iterator[int]:
    """Start each epoch with an empty cache, to simulate a dataset larger than the disk."""
    from litdata.streaming import downloader

    downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # There is no public setting for this.
    storage_options = {"endpoint_url": options["endpoint_url"]}

    def run_epoch() -> int:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache_directory:
            create_loader = import_contender("lit_data").create_loader
            loader = create_loader(
                workload, url, 0, cache_dir=cache_directory, storage_options=storage_options
            )
            return sum(consume_epoch(loader, workload.graph_count))

    return call_forever(run_epoch)


def _start_job(job: Callable[..., Iterator[int]], *arguments: Any) -> Iterator[int]:
    endpoint = arguments[-1]["endpoint_url"]
    os.environ.update(ENVIRONMENT, AWS_ENDPOINT_URL=endpoint)
    os.environ["no_proxy"] = "127.0.0.1"
    return job(*arguments)


JOBS = {
    **{
        name: (partial(_read_with_graphrecord, shuffle_block), "native")
        for name, shuffle_block in SHUFFLE_BLOCKS.items()
    },
    "plain download": (_download_file, "native"),
    "webdataset": (_read_with_webdataset, "web_dataset"),
    "litdata": (_read_with_litdata, "lit_data"),
}


def run_section(context: BenchmarkContext) -> Iterator[Measurement]:
    workload = next(w for w in WORKLOADS if w.name == "residues").scale_graph_count(context.scale)
    with (
        tempfile.TemporaryDirectory() as directory,
        S3Server(directory) as server,
        Proxy(server.port, DELAY_SECONDS) as proxy,
    ):
        urls = {writer_name: server.make_directory_url() for _, writer_name in JOBS.values()}
        for writer_name, url in urls.items():
            for path in list_files(context.prepare_dataset(workload, writer_name)):
                server.fs.put_file(str(path), f"{url}/{path.name}")
        os.sync()
        options = server.options | {"endpoint_url": proxy.url}
        jobs = {
            name: TimedJob(partial(_start_job, job, workload, urls[writer_name], options))
            for name, (job, writer_name) in JOBS.items()
        }
        timings = time_jobs(jobs, context.timer)
    for name, rate in [(name, timings.pop(name).rate) for name in SHUFFLE_BLOCKS]:
        label = f"residues from S3, 20 ms a request, {name}"
        for peer, timing in timings.items():
            goal = 0.7 if peer == "plain download" else None
            yield Measurement(label, "graphs/s", rate, peer, timing.rate, goal)
