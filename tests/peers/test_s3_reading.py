"""Reading from a real S3 server."""

import json
import threading
import traceback

import numpy as np
import pytest
from slow_proxy import Proxy
from torch.utils.data import DataLoader

from graphrecord import Graph, GraphDataset, GraphRecordError, Reader, Writer
from graphrecord.commands import inspect, verify
from graphrecord.dataset_io.read import read_ahead
from graphrecord.errors import UnreadableError

GRAPH_COUNT = 400


def upload_dataset(s3, directory, graph_count, node_count, shard_bytes, url=None, seed=0):
    rng = np.random.default_rng(seed)
    with Writer(directory / "g.tfrecord", shard_bytes=shard_bytes, overwrite=True) as writer:
        for number in range(graph_count):
            writer.write(Graph(nodes={"x": rng.random((node_count, 8))}, context={"n": number}))
    url = url or s3.make_directory_url()
    for path in directory.iterdir():  # SeaweedFS can fail on many first uploads at once.
        s3.fs.pipe(f"{url}/{path.name}", path.read_bytes())
    return url


@pytest.fixture(scope="module")
def url(s3, tmp_path_factory):
    return upload_dataset(s3, tmp_path_factory.mktemp("graphs"), GRAPH_COUNT, 1000, 4 << 20)


@pytest.fixture
def proxy(s3):
    with Proxy(s3.port, 0.02) as proxy:
        proxy.options = s3.options | {"endpoint_url": proxy.url}
        yield proxy


@pytest.fixture
def minimal_read_ahead(monkeypatch):
    """Limit read-ahead, which would otherwise fetch the whole dataset before the first batch."""
    monkeypatch.setattr(read_ahead, "READ_AHEAD_BYTES", 1)


def add_retry_limit(options, max_attempts):
    retries = {"total_max_attempts": max_attempts, "mode": "legacy"}
    return options | {"config_kwargs": {"retries": retries}}


def make_shuffled_dataset(url, options, **dataset_options):
    return GraphDataset(
        url, shuffle=True, batch_size=16, storage_options=options, **dataset_options
    )


def get_sorted_numbers(batches):
    return sorted(n for batch in batches for n in batch["n"].tolist())


@pytest.mark.parametrize("start_method", ["fork", "forkserver"])
def test_workers_read_each_graph_once(s3, url, start_method):
    dataset = make_shuffled_dataset(url, s3.options)
    # The parent now has connections and threads.
    assert get_sorted_numbers(dataset) == [*range(GRAPH_COUNT)]
    loader = DataLoader(
        dataset, batch_size=None, num_workers=2, multiprocessing_context=start_method
    )
    assert get_sorted_numbers(loader) == get_sorted_numbers(dataset) == [*range(GRAPH_COUNT)]
    assert s3.fs.ls(url)  # Clients created outside graphrecord also work after the fork.
    assert "dummy" not in repr(dataset) + repr(dataset.state_dict())


@pytest.mark.parametrize("by_loader", [False, True])
def test_ranks_fetch_each_byte_once(s3, url, proxy, by_loader):
    seen = []
    for rank in range(2):
        batch_options = {} if by_loader else {"batch_size": 20}
        rank_options = {"rank": rank, "world_size": 2, "storage_options": proxy.options}
        dataset = GraphDataset(url, shuffle=True, shuffle_block=5, **batch_options, **rank_options)
        seen += get_sorted_numbers(DataLoader(dataset, batch_size=20 if by_loader else None))
    assert sorted(seen) == [*range(GRAPH_COUNT)]
    ranges = [
        r for r in proxy.get_requested_ranges() if r[0].endswith(".tfrecord") and r[2] - r[1] > 4
    ]
    total = sum(map(s3.fs.size, s3.fs.glob(f"{url}/*.tfrecord")))
    assert sum(end - start for _, start, end in ranges) == total
    assert len(ranges) < GRAPH_COUNT / 2


def test_shards_are_opened_concurrently(s3, proxy, tmp_path):
    reader = Reader(
        f"{upload_dataset(s3, tmp_path, 40, 1, 1)}/g.tfrecord", storage_options=proxy.options
    )
    assert len(reader) == 40
    assert len(proxy.requests) <= 2 * 40 + 6
    assert proxy.max_pending_requests >= 4


def test_explicit_shard_list_needs_no_extra_requests(s3, proxy, tmp_path):
    url = upload_dataset(s3, tmp_path, 40, 1, 1)
    urls = [f"{url}/{path.name}" for path in sorted(tmp_path.glob("*.tfrecord"))]
    assert len(Reader(urls, storage_options=proxy.options)) == 40
    assert len(proxy.requests) <= 2 * 40 + 6


def test_explicit_file_list_needs_one_listing(s3, proxy, tmp_path):
    directory = s3.make_directory_url()
    with Writer(tmp_path / "g") as writer:
        writer.write(Graph(context={"n": 1}))
    urls = [f"{directory}/{number}.tfrecord" for number in range(20)]
    for name in urls:
        for suffix in "", ".index":
            s3.fs.put_file(f"{tmp_path}/g{suffix}", name + suffix)
    assert len(Reader(urls, storage_options=proxy.options)) == 20
    assert sum("list-type" in request for request in proxy.requests) == 1
    assert len(proxy.requests) == 1 + 2 * 20


@pytest.mark.parametrize("cache", ["filecache", "simplecache"])
def test_workers_read_cached_copy(s3, url, proxy, cache):
    dataset = make_shuffled_dataset(f"{cache}::{url}", {"s3": proxy.options})
    proxy.requests.clear()
    assert get_sorted_numbers(DataLoader(dataset, batch_size=None, num_workers=2)) == [
        *range(GRAPH_COUNT)
    ]
    assert not proxy.requests


def test_dropped_connections_and_busy_servers_are_retried(url, proxy):
    dataset = make_shuffled_dataset(url, proxy.options)
    proxy.injected_failures += ["drop", "503"] * 3
    assert get_sorted_numbers(dataset) == [*range(GRAPH_COUNT)]
    assert not proxy.injected_failures


@pytest.mark.usefixtures("minimal_read_ahead")
def test_persistent_failure_raises_instead_of_truncating_epoch(url, proxy):
    batches = iter(make_shuffled_dataset(url, add_retry_limit(proxy.options, 1), on_error="skip"))
    next(batches)
    proxy.injected_failures += ["503"] * 1000
    with pytest.raises(UnreadableError, match=r"s3://.*tfrecord: the request failed"):
        list(batches)


@pytest.mark.usefixtures("minimal_read_ahead")
def test_epoch_continues_after_server_restart(s3, url):
    batches = iter(make_shuffled_dataset(url, add_retry_limit(s3.options, 9)))
    first = next(batches)
    s3.stop()
    restart_thread = threading.Thread(target=s3.start)
    restart_thread.start()
    try:
        assert get_sorted_numbers([first, *batches]) == [*range(GRAPH_COUNT)]
    finally:
        restart_thread.join()


@pytest.mark.parametrize("graph_count", [64, 3])
def test_replaced_object_raises_error(s3, tmp_path, graph_count):
    url = upload_dataset(s3, tmp_path, 64, 10, None)
    dataset = make_shuffled_dataset(url, s3.options, on_error="skip")
    upload_dataset(s3, tmp_path, graph_count, 10, None, url, seed=1)
    with pytest.raises(UnreadableError, match="replaced"):
        list(dataset)


def test_errors_do_not_expose_credentials(s3, url):
    invalid_options = s3.options | {"secret": "hunter2"}
    for source, options in (url, invalid_options), (url.replace("//", "//me:hunter2@"), s3.options):
        with pytest.raises(GraphRecordError, match="credentials") as caught:
            Reader(source, storage_options=options)
        assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def test_inspect_and_verify_commands_read_s3(s3, url, capsys):
    arguments = [url, "--json", "--storage-options", json.dumps(s3.options)]
    assert inspect.main(arguments) == 0
    assert json.loads(capsys.readouterr().out)["records"] == GRAPH_COUNT
    assert verify.main(arguments) == 0
    assert (
        sum(file["records"] for file in json.loads(capsys.readouterr().out)["files"]) == GRAPH_COUNT
    )


def test_verify_reads_s3_on_dask_cluster(s3, url, capsys):
    from distributed import LocalCluster

    cluster_options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "n_workers": 1}
    with LocalCluster(**cluster_options, worker_dashboard_address="127.0.0.1:0") as cluster:
        storage_arguments = ["--storage-options", json.dumps(s3.options)]
        assert verify.main([url, *storage_arguments, "--scheduler", cluster.scheduler_address]) == 0
        assert any(event[-1] for event in cluster.scheduler.transition_log)
    assert f"OK: {GRAPH_COUNT} record(s)" in capsys.readouterr().out
