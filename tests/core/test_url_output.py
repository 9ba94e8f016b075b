"""Writing and converting on memory://. tests/peers/test_s3_output.py uses a real server."""

import functools
import shutil
import tarfile
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsspec
import numpy as np
import pytest

from graphrecord import (
    Graph,
    GraphRecordError,
    Reader,
    RecordWriter,
    Writer,
    convert_files,
    read_records,
)
from graphrecord.commands import verify
from graphrecord.convert import archives, summary
from graphrecord.convert import tasks as planning
from graphrecord.dataset_io.write import locks
from graphrecord.dataset_io.write.staging import Staging

STRUCTURES = Path(__file__).parents[2] / "fixtures" / "structures"
MEMORY_FS = fsspec.filesystem("memory")


@pytest.fixture
def url(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(planning, "MIN_TASK_BYTES", 1)
    return f"memory://{uuid.uuid4().hex}"


def make_graph(name):
    return Graph(nodes={"x": np.full((3, 2), ord(name), np.float32)}, context={"id": name})


def write_letter_graphs(path, graph_ids, **options):
    with Writer(path, **options) as writer:
        for graph_id in graph_ids:
            writer.write(make_graph(graph_id))


def read_ids(path):
    return "".join(graph["id"] for graph in Reader(path))


def read_files(directory):
    fs, path = fsspec.url_to_fs(directory)
    return {name.removeprefix(path): fs.cat_file(name) for name in fs.find(path)}


def create_archive(name, mode="w"):
    with tarfile.open(name, mode) as archive:
        archive.add(STRUCTURES, "inner")


@pytest.mark.parametrize("graph_ids", ["", "abc"])
@pytest.mark.parametrize("options", [{}, {"shard_bytes": 1, "compression": "zstd"}])
def test_url_output_is_byte_identical_to_local_output(url, graph_ids, options):
    for directory in url, "local":
        write_letter_graphs(f"{directory}/g[1].tfrecord", "vwxyz", shard_bytes=1)
        with pytest.raises(GraphRecordError, match="the file exists"):
            write_letter_graphs(f"{directory}/g[1].tfrecord", graph_ids, **options)
        write_letter_graphs(f"{directory}/g[1].tfrecord", graph_ids, overwrite=True, **options)
    assert read_files(url) == read_files("local")


def test_record_writer_and_repair_write_to_url(url):
    with RecordWriter(f"{url}/r", "gzip") as writer:
        writer.write(b"one")
    assert list(read_records(f"{url}/r")) == [b"one"]
    write_letter_graphs("g.tfrecord", "abc")
    Path("g.tfrecord").write_bytes(Path("g.tfrecord").read_bytes()[:-5])
    assert verify.main(["g.tfrecord", "--repair", "-o", f"{url}/saved"]) == 1
    assert read_ids(f"{url}/saved") == "ab"


def test_writer_renews_lease_and_excludes_other_writers(url, monkeypatch):
    monkeypatch.setattr(locks, "LEASE_SECONDS", 0.06)
    with Writer(f"{url}/g") as first:
        monkeypatch.setattr(locks, "LEASE_SECONDS", 6)
        first.write(make_graph("a"))
        (lease,) = MEMORY_FS.glob(f"{url}/g.partial/lock-*")
        initial_mtime, deadline = MEMORY_FS.modified(lease), time.monotonic() + 30
        while MEMORY_FS.modified(lease) == initial_mtime:
            assert time.monotonic() < deadline
            time.sleep(0.01)
        with pytest.raises(GraphRecordError, match="locked by another writer"):
            Writer(f"{url}/g", overwrite=True)
    assert read_ids(f"{url}/g") == "a"


@pytest.mark.parametrize("shard_bytes", [None, 1])
def test_conversion_output_is_unreadable_until_commit(url, monkeypatch, shard_bytes):
    def interrupt(*_):
        raise KeyboardInterrupt

    write_letter_graphs("in", "abc")
    write_letter_graphs(f"{url}/z", "z")
    options = {"shard_bytes": shard_bytes, "workers": 1}
    with monkeypatch.context() as patch:
        patch.setattr(Staging, "stage_sidecar", interrupt)
        with pytest.raises(KeyboardInterrupt):
            convert_files("in", f"{url}/g", **options)
    output_files = [
        name for name in MEMORY_FS.ls(url, detail=False) if MEMORY_FS.isfile(name) and "/g" in name
    ]
    assert output_files
    for source in url, f"{url}/g", f"{url}/*", f"memory:/{output_files[0]}":
        with pytest.raises(GraphRecordError, match=r"unfinished|writer is moving them"):
            Reader(source)
    assert verify.main([f"{url}/g.partial", "--repair", "-o", "saved"]) == 1
    assert read_ids("saved") == "abc"
    assert convert_files("in", f"{url}/g", **options).resumed == 3
    assert read_ids(url) == "abcz"


def test_writer_with_expired_lease_does_not_corrupt_output(url, monkeypatch):
    with pytest.raises(GraphRecordError, match="took it over"), Writer(f"{url}/g") as stalled:  # noqa: PT012
        stalled.write(make_graph("a"))
        monkeypatch.setattr(locks.Lease, "_renew", lambda self: None)
        monkeypatch.setattr(locks, "LEASE_SECONDS", -1)
        second = Writer(f"{url}/g", shard_bytes=1)
        second.write(make_graph("x"))
        second.write(make_graph("y"))
    second.close()
    assert read_ids(f"{url}/g") == "xy"


@pytest.mark.parametrize("source", ["in/s", "in/s/*.pdb", "in/a.tar", "in/a.tgz", "in/g.tfrecord"])
def test_url_conversion_equals_local_conversion(url, source):
    convert_files(STRUCTURES, "in/g.tfrecord", shard_bytes=1, workers=1)
    fsspec.filesystem("file").copy(str(STRUCTURES), "in/s", recursive=True)
    create_archive("in/a.tar")
    create_archive("in/a.tgz", "w:gz")
    rows = "".join(f"{path.stem},{n}\n" for n, path in enumerate(STRUCTURES.iterdir()))
    Path("in/labels.csv").write_text(f"id,t\n{rows}")
    MEMORY_FS.put("in", f"{url}/in", recursive=True)
    for root in url, ".":
        options = {"labels": f"{root}/in/labels.csv", "target": "t", "shard_bytes": 20000}
        convert_files(
            f"{root}/{source}", f"{root}/out/g.tfrecord", workers=2 if root == url else 1, **options
        )
    assert read_files(f"{url}/out") == read_files("out") != {}


def test_array_directory_at_url_converts_like_local_directory(url):
    Path("set").mkdir()
    np.save("set/x.npy", np.eye(3, dtype=np.float32))
    np.save("set/pos.npy", np.ones((3, 3)))
    MEMORY_FS.put("set", f"{url}/set", recursive=True)
    for source, output in (f"{url}/set", "a/g"), ("set", "b/g"):
        convert_files(source, output, node_array=["x", "pos"], workers=1)
    assert read_files("a") == read_files("b")


def test_output_that_is_also_input_is_rejected(url):
    write_letter_graphs(f"{url}/g.tfrecord", "ab", shard_bytes=1)
    with pytest.raises(GraphRecordError, match="also an input"):
        convert_files(url, f"{url}/g.tfrecord", overwrite=True, workers=1)


def test_failed_request_is_not_skipped_and_redacts_secret(url, monkeypatch):
    MEMORY_FS.put(str(STRUCTURES), url, recursive=True)

    def deny_access(*args, **options):
        raise PermissionError("hunter22 is not accepted")

    monkeypatch.setattr(type(MEMORY_FS), "cat_file", deny_access)
    with pytest.raises(GraphRecordError, match=r"request failed.*\*\*\* is not"):
        convert_files(url, "g", skip_bad=True, workers=1, storage_options={"secret": "hunter22"})


class DuplicatingExecutor(ThreadPoolExecutor):
    def submit(self, function, *arguments):
        task = functools.partial(function, *arguments)
        self.duplicate_futures.append(super().submit(task))
        return super().submit(task)


@pytest.mark.parametrize("remote", [False, True])
def test_concurrent_duplicate_tasks_write_each_graph_once(url, remote):
    def add_random_id_suffix(graph):
        return graph.replace(id=graph["id"] + "." + "x" * (uuid.uuid4().int % 50))

    output = f"{url if remote else '.'}/g.tfrecord"
    with DuplicatingExecutor(2) as executor:
        executor.duplicate_futures = []
        convert_files(STRUCTURES, output, featurise=add_random_id_suffix, executor=executor)
    assert any(not future.exception() for future in executor.duplicate_futures)
    ids = [graph["id"].partition(".")[0] for graph in Reader(output)]
    assert ids == sorted(path.stem for path in STRUCTURES.iterdir())
    assert verify.main([output]) == 0


def test_worker_without_output_directory_raises_error(url):
    class UnsharedStorageExecutor(ThreadPoolExecutor):
        def submit(self, function, *arguments):
            task = functools.partial(function, *arguments)
            shutil.rmtree("g.partial/.work", ignore_errors=True)
            return super().submit(task)

    with (
        UnsharedStorageExecutor(1) as executor,
        pytest.raises(GraphRecordError, match="all workers share"),
    ):
        convert_files(STRUCTURES / "helix.pdb", "g", executor=executor)


def test_omitted_archive_members_beyond_name_limit_are_counted(url, monkeypatch):
    for module in archives, summary:
        monkeypatch.setattr(module, "MAX_LISTED_NAMES", 6)
    Path("note").touch()
    create_archive("a.tar")
    with tarfile.open("a.tar", "a") as archive:
        for number in range(9):
            archive.add("note", f"{number}.json")
    result = convert_files("a.tar", "g", workers=1)
    assert len(result.left_out) == 6
    assert any(note.endswith("a.tar/4.json and 4 more.") for note in result.iter_notes())
