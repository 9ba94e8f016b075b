"""Writing to a real S3 server, with a simulated kill before each mutating request."""

import itertools
import json
import signal
import subprocess
import sys
import tarfile
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import s3fs

from graphrecord import Graph, GraphRecordError, Reader, Writer, convert_files
from graphrecord.commands.convert import main
from graphrecord.dataset_io.write import locks

STRUCTURES = Path(__file__).parents[2] / "fixtures" / "structures"
MUTATING_METHODS = "put_object", "complete_multipart_upload", "copy_object", "delete_object"


def make_graph(name, node_count=3):
    return Graph(nodes={"x": np.full(node_count, ord(name), np.float32)}, context={"id": name})


def write_letter_graphs(s3, url, graph_ids, shard_bytes):
    with Writer(url, shard_bytes=shard_bytes, overwrite=True, storage_options=s3.options) as writer:
        for graph_id in graph_ids:
            writer.write(make_graph(graph_id))


def read_ids(s3, url):
    return "".join(graph["id"] for graph in Reader(url, storage_options=s3.options))


def run_until_killed(operation, step):
    """Simulate a kill by failing every request from mutating request number `step` onwards.

    Return False if `operation` finished before that request.
    """
    original_call, mutation_counter = s3fs.S3FileSystem._call_s3, itertools.count()
    failed_requests = []

    async def call_s3(self, method, *args, **options):
        if failed_requests or (method in MUTATING_METHODS and next(mutation_counter) == step):
            failed_requests.append(method)
            raise RuntimeError("killed")
        return await original_call(self, method, *args, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(s3fs.S3FileSystem, "_call_s3", call_s3)
        patch.setattr(s3fs.S3FileSystem, "call_s3", s3fs.core.sync_wrapper(call_s3), raising=False)
        try:
            operation()
        except GraphRecordError:
            assert failed_requests
    return bool(failed_requests)


@pytest.fixture
def expired_leases(monkeypatch):
    monkeypatch.setattr(locks, "LEASE_SECONDS", -1)
    monkeypatch.setattr(locks.Lease, "_renew", lambda self: None)


@pytest.mark.parametrize(("old_shard_bytes", "new_shard_bytes"), [(1, 1), (None, None), (None, 1)])
def test_overwrite_interrupted_at_any_step_reads_as_old_or_new(
    s3, expired_leases, old_shard_bytes, new_shard_bytes
):
    url, seen = f"{s3.make_directory_url()}/g.tfrecord", []
    for step in itertools.count():
        write_letter_graphs(s3, url, "ab", old_shard_bytes)
        assert read_ids(s3, url) == "ab"
        stopped = run_until_killed(
            lambda: write_letter_graphs(s3, url, "xy", new_shard_bytes), step
        )
        seen.append(read_ids(s3, url))
        if not stopped:
            break
    assert [graph_ids for graph_ids, _ in itertools.groupby(seen)] == ["ab", "xy"]
    assert len(s3.fs.find(url.rpartition("/")[0])) == (4 if new_shard_bytes else 2)


def test_interrupted_conversion_resumes(s3, expired_leases, tmp_path):
    for graph_id in "ab":
        (tmp_path / graph_id).write_text(graph_id)
    options = {"read": lambda path: make_graph(path.name), "resume_key": "1", "workers": 1}
    options |= {"overwrite": True, "storage_options": s3.options}
    resumed = set()
    for step in itertools.count(0, 2):
        url = f"{s3.make_directory_url()}/g.tfrecord"
        if not run_until_killed(lambda url=url: convert_files(tmp_path, url, **options), step):
            break
        try:
            actual_ids = read_ids(s3, url)
        except GraphRecordError:
            actual_ids = None
        assert actual_ids in (None, "ab")
        resumed.add(convert_files(tmp_path, url, **options).resumed)
        assert read_ids(s3, url) == "ab"
    assert resumed == {0, 1, 2}


KILLED_WRITER_SCRIPT = """
import json, os, signal, sys
from graphrecord import Graph, Writer

writer = Writer(sys.argv[1], shard_bytes=1, overwrite=True, storage_options=json.loads(sys.argv[2]))
for letter in "xyz":
    writer.write(Graph(nodes={"x": [1.0]}, context={"id": letter}))
os.kill(os.getpid(), signal.SIGKILL)
"""


def test_killed_writer_excludes_other_writers_until_lease_expires(s3, request):
    url = f"{s3.make_directory_url()}/g.tfrecord"
    write_letter_graphs(s3, url, "ab", None)
    child = subprocess.run(
        [sys.executable, "-c", KILLED_WRITER_SCRIPT, url, json.dumps(s3.options)]
    )
    assert child.returncode == -signal.SIGKILL
    assert read_ids(s3, url) == "ab"
    with pytest.raises(GraphRecordError, match="locked by another writer"):
        write_letter_graphs(s3, url, "cd", None)
    request.getfixturevalue("expired_leases")
    write_letter_graphs(s3, url, "cd", None)
    assert read_ids(s3, url) == "cd"


def test_large_upload_uses_bounded_memory(s3):
    url, block_size = f"{s3.make_directory_url()}/g.tfrecord", 5 << 20
    large = make_graph("a", 1 << 18)
    with Writer(url, storage_options={**s3.options, "default_block_size": block_size}) as writer:
        tracemalloc.start()
        for _ in range(64):
            writer.write(large)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 8 * block_size
    assert Reader(url, storage_options=s3.options)[63] == large


@pytest.fixture
def s3_requests(monkeypatch):
    """Record the method and keyword arguments of each S3 request."""
    original_call, requests = s3fs.S3FileSystem._call_s3, []

    async def call_s3(self, method, *args, **options):
        requests.append((method, options))
        return await original_call(self, method, *args, **options)

    monkeypatch.setattr(s3fs.S3FileSystem, "_call_s3", call_s3)
    monkeypatch.setattr(
        s3fs.S3FileSystem, "call_s3", s3fs.core.sync_wrapper(call_s3), raising=False
    )
    return requests


def test_multipart_upload_parts_have_equal_size(s3, s3_requests):
    url, block_size = f"{s3.make_directory_url()}/g.tfrecord", 5 << 20
    with Writer(url, storage_options={**s3.options, "default_block_size": block_size}) as writer:
        for number in range(8):
            writer.write(make_graph("a", 500_000 + 50_000 * number))
    parts = [
        o for method, o in s3_requests if method == "upload_part" and o["Key"].endswith(".part")
    ]
    assert len(parts) > 3
    assert {len(part["Body"]) for part in parts[:-1]} == {block_size}


@pytest.mark.parametrize("shard_bytes", [None, 1])
def test_conversion_uploads_each_byte_twice(s3, s3_requests, tmp_path, shard_bytes):
    for graph_id in "ab":
        (tmp_path / graph_id).write_text(graph_id)
    url, size = f"{s3.make_directory_url()}/g.tfrecord", 2 * 4 * 100_000
    options = {"workers": 1, "shard_bytes": shard_bytes, "storage_options": s3.options}
    convert_files(tmp_path, url, read=lambda path: make_graph(path.name, 100_000), **options)
    assert 2 * size < sum(len(o.get("Body", b"")) for _, o in s3_requests) < 2.1 * size
    assert all(o["Key"].endswith(".index") for method, o in s3_requests if "copy" in method)
    assert read_ids(s3, url) == "ab"


def test_convert_command_reads_and_writes_s3(s3, tmp_path, capsys):
    url = s3.make_directory_url()
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        archive.add(STRUCTURES, "inner")
    s3.fs.put_file(tmp_path / "a.tar", f"{url}/in/a.tar")
    s3.fs.pipe(f"{url}/in/bad.pdb", b"nothing")
    command = [f"{url}/in", "-o", f"{url}/out/g.tfrecord", "--skip-bad", "--workers", "1"]
    invalid_options = json.dumps({**s3.options, "secret": "a-wrong-secret"})
    assert main([*command, "--storage-options", invalid_options]) == 2
    assert main([*command, "--storage-options", json.dumps(s3.options)]) == 0
    convert_files(tmp_path / "a.tar", tmp_path / "g.tfrecord", workers=1)
    files = {name.rpartition("/")[2]: s3.fs.cat(name) for name in s3.fs.find(f"{url}/out")}
    skipped = files.pop("g.tfrecord.skipped.txt").decode()
    assert files == {path.name: path.read_bytes() for path in tmp_path.glob("g.*")}
    assert skipped.startswith(f"{url}/in/bad.pdb\t")
    output = skipped + "".join(capsys.readouterr())
    assert not any(text in output for text in ("a-wrong-secret", s3.options["secret"]))
