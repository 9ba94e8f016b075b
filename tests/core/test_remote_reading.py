"""Reading through fsspec, on its in-memory file system."""

import gzip
import json
import pickle
import subprocess
import sys
import uuid
import zipfile
import zlib
from itertools import islice

import fsspec
import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from graphrecord import (
    Graph,
    GraphDataset,
    GraphRecordError,
    Reader,
    RecordWriter,
    Writer,
    read_records,
)
from graphrecord.commands import inspect, verify
from graphrecord.errors import DataCorruptionError, UnreadableError
from graphrecord.format.example_pb2 import Example
from graphrecord.storage import fetching
from graphrecord.storage.locations import redact_secrets
from graphrecord.storage.paths import find_files

MEMORY_FILESYSTEM = fsspec.filesystem("memory")


def write_graphs(directory, count=60, nodes=50, first=0, **options):
    rng = np.random.default_rng(first)
    with Writer(directory / "g.tfrecord", overwrite=True, **options) as writer:
        for number in range(first, first + count):
            writer.write(Graph(nodes={"x": rng.random((nodes, 8))}, context={"id": str(number)}))


def upload_directory(directory, url=None):
    url = url or f"memory://{uuid.uuid4().hex}/set"
    for path in directory.iterdir():
        MEMORY_FILESYSTEM.pipe(f"{url}/{path.name}", path.read_bytes())
    return url


def read_contents(source, **options):
    return [(graph["id"], graph["x"].tobytes()) for graph in Reader(source, **options)]


@pytest.fixture
def fetched_ranges(monkeypatch):
    ranges, cat_file = [], MemoryFileSystem.cat_file

    def record_range(self, path, start=None, end=None):
        ranges.append((path, start, end))
        return cat_file(self, path, start, end)

    monkeypatch.setattr(MemoryFileSystem, "cat_file", record_range)
    return ranges


@pytest.mark.parametrize("name", ["", "/", "/g.tfrecord", "/g-*", "/../s?t/*", "/../**/g-*"])
def test_all_url_forms_resolve_to_dataset(tmp_path, name):
    write_graphs(tmp_path, shard_bytes=40_000)
    url = (upload_directory(tmp_path) + name).replace("/set/..", "")
    assert read_contents(url) == read_contents(tmp_path) == read_contents(f"file://{tmp_path}")
    assert read_contents([*find_files(url).entries]) == read_contents(tmp_path)
    assert Reader(url).column("id") == [str(number) for number in range(60)]
    assert list(read_records(url)) == list(read_records(tmp_path))


@pytest.mark.parametrize("indexed", [True, False])
@pytest.mark.parametrize("options", [{}, {"compression": "zstd"}, {"chunk_bytes": 1 << 21}])
def test_large_graphs_are_read_from_url(tmp_path, options, indexed):
    write_graphs(tmp_path, 2, 150_000, **options)
    if not indexed:
        (tmp_path / "g.tfrecord.index").unlink()
    url = upload_directory(tmp_path)
    assert read_contents(url) == read_contents(tmp_path)
    assert Reader(url)[1]["x"].tobytes() == read_contents(tmp_path)[1][1]
    assert verify.main([url]) == 0


@pytest.mark.parametrize("nodes", [50, 3000])
@pytest.mark.parametrize(
    "scan", [read_contents, lambda u: list(read_records(u)), lambda u: verify.main([u])]
)
def test_full_scan_uses_few_requests_and_fetches_each_byte_once(
    tmp_path, fetched_ranges, scan, nodes
):
    write_graphs(tmp_path, 300, nodes)
    scan(upload_directory(tmp_path))
    request_sizes = [
        end - start for path, start, end in fetched_ranges if path.endswith(".tfrecord")
    ]
    assert 1 <= sum(request_sizes) / (tmp_path / "g.tfrecord").stat().st_size < 1.01
    assert len(request_sizes) < 40


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 299), st.integers(1, 200)), max_size=30))
def test_any_sequence_of_reads_and_prefetches_returns_correct_bytes(operations):
    data = np.random.default_rng(0).bytes(500)

    class Source:
        def fetch(self, start, end):
            return data[start:end]

    with pytest.MonkeyPatch.context() as patch:
        for name in "REQUEST_BYTES", "_MAX_UNREAD_BYTES", "_MAX_CONSUMED_BYTES":
            patch.setattr(fetching, name, 64)
        fetcher, source = fetching.Fetcher(), Source()
        for is_prefetch, start, count in operations:
            if is_prefetch:
                fetcher.prefetch([(source, start, start + count)])
            else:
                views = [view for view, _ in fetcher.read(source, start, start + count)]
                assert b"".join(views) == data[start:][:count]


@pytest.mark.parametrize(
    ("options", "loader_batch_size"),
    [({"batch_size": 8}, None), ({"batch_size": 128}, None), ({"max_nodes": 64}, None), ({}, 64)],
)
def test_shuffled_batch_spans_many_ranges(tmp_path, options, loader_batch_size):
    write_graphs(tmp_path, 4096, 1)
    dataset = GraphDataset(upload_directory(tmp_path), shuffle=True, **options)
    range_counts = []
    for batch in islice(DataLoader(dataset, batch_size=loader_batch_size), 8):
        numbers = list(map(int, batch["id"]))
        range_counts.append(1 + np.count_nonzero(np.diff(numbers) != 1))
    assert np.median(range_counts) >= min(32, len(numbers))


def write_examples(path, first):
    with RecordWriter(path, overwrite=True) as writer:
        for number in range(first, first + 9):
            example = Example()
            example.features.feature["n"].int64_list.value.append(number)
            writer.write(example.SerializeToString())


def test_external_files_are_read_from_url(tmp_path):
    write_examples(tmp_path / "a", 0)
    (tmp_path / "b").write_bytes(gzip.compress((tmp_path / "a").read_bytes()))
    url = upload_directory(tmp_path)
    reader = Reader(url)
    assert [graph["n"].item() for graph in reader] == [*range(9)] * 2
    assert verify.main([f"{url}/a", "--reindex"]) == 0
    assert MEMORY_FILESYSTEM.cat(f"{url}/a_idx").count(b"\n") == 9
    write_examples(tmp_path / "a", 10)
    upload_directory(tmp_path, url)
    with pytest.raises(UnreadableError, match="replaced"):
        list(reader)


def register_filesystem(version_key):
    """Register a scheme for memory:// that reports a version only under `version_key`, if any."""

    class VersionedFileSystem(MemoryFileSystem):
        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.rpartition("://")[2])

        def info(self, path):
            info = {**super().info(path), "created": 1.0}
            if version_key and info["type"] == "file":
                info[version_key] = zlib.crc32(self.cat_file(path))
            return info

        def modified(self, path):
            raise NotImplementedError

    scheme = f"store{uuid.uuid4().hex}"
    fsspec.register_implementation(scheme, VersionedFileSystem)
    return scheme


@pytest.mark.parametrize("version_key", ["etag", "modify", "modificationTime", "sha", "Digest"])
def test_replacement_of_equal_size_is_detected_by_version(tmp_path, version_key):
    write_examples(tmp_path / "a", 0)
    url = upload_directory(tmp_path)
    reader = Reader(url.replace("memory", register_filesystem(version_key)))
    write_examples(tmp_path / "a", 10)
    upload_directory(tmp_path, url)
    with pytest.raises(UnreadableError, match="replaced"):
        list(reader)


def test_replaced_zip_member_is_detected(tmp_path):
    def write_archive(first):
        write_examples(tmp_path / "a", first)
        with MEMORY_FILESYSTEM.open(url, "wb") as file, zipfile.ZipFile(file, "w") as archive:
            archive.writestr(zipfile.ZipInfo("a"), (tmp_path / "a").read_bytes())

    url = f"memory://{uuid.uuid4().hex}/set.zip"
    write_archive(0)
    reader = Reader(f"zip://a::{url}")
    write_archive(10)
    with pytest.raises(UnreadableError, match="replaced"):
        list(reader)


@pytest.mark.parametrize("version_key", ["etag", None])
def test_cached_copy_is_not_reused_after_replacement_of_equal_size(tmp_path, version_key):
    url, scheme = f"memory://{uuid.uuid4().hex}/set", register_filesystem(version_key)
    options = {"cache_storage": str(tmp_path / "cache")}
    for first in 0, 10:
        write_examples(tmp_path / "source" / "a", first)
        upload_directory(tmp_path / "source", url)
        reader = Reader(url.replace("memory", f"filecache::{scheme}"), storage_options=options)
        assert [graph["n"].item() for graph in reader] == [*range(first, first + 9)]


def test_cached_copy_has_same_path_as_in_release_0_2_0(tmp_path, monkeypatch):
    def get_info(self, path):
        return {**info(self, path), "etag": "é'1"}

    info, url = MemoryFileSystem.info, "memory://cached-copy/größe"
    monkeypatch.setattr(MemoryFileSystem, "info", get_info)
    with RecordWriter(url, overwrite=True) as writer:
        writer.write(b"abc")
    options = {"cache_storage": str(tmp_path)}
    assert list(read_records(f"filecache::{url}", storage_options=options)) == [b"abc"]
    copy = tmp_path / "1395c47259d256ca3c34e6c4d8e26b2f" / "b3d37b42864b02c0bc11bfc41d73ef41"
    assert copy.stat().st_size == 19


@pytest.mark.parametrize("count", [60, 10])
def test_replaced_object_is_not_skipped(tmp_path, count):
    write_graphs(tmp_path)
    reader = Reader(url := upload_directory(tmp_path), on_error="skip")
    write_graphs(tmp_path, count, first=1)
    upload_directory(tmp_path, url)
    with pytest.raises(UnreadableError, match="replaced"):
        list(reader)


def test_remote_corruption_raises_corruption_error(tmp_path):
    write_graphs(tmp_path)
    data = bytearray((tmp_path / "g.tfrecord").read_bytes())
    data[1000] ^= 1
    (tmp_path / "g.tfrecord").write_bytes(data)
    url = upload_directory(tmp_path)
    with pytest.raises(DataCorruptionError, match="record 0"):
        read_contents(url)
    assert len(read_contents(url, on_error="skip")) == 59
    assert verify.main([url, "--repair", "-o", str(tmp_path / "saved")]) == 1
    assert read_contents(tmp_path / "saved") == read_contents(url, on_error="skip")


def test_missing_shard_and_missing_file_are_rejected(tmp_path):
    write_graphs(tmp_path, shard_bytes=40_000)
    url = upload_directory(tmp_path)
    MEMORY_FILESYSTEM.rm([*find_files(url).entries][1])
    with pytest.raises(DataCorruptionError, match="shard is missing"):
        Reader(url)
    with pytest.raises(GraphRecordError, match="no such file"):
        Reader(f"{url}/absent/g.tfrecord")


def test_request_failure_is_not_corruption_and_redacts_secrets(tmp_path, monkeypatch):
    write_graphs(tmp_path)
    url = upload_directory(tmp_path)
    reader = Reader(url, on_error="skip", storage_options={"token": "hunter2"})

    def fail_request(*_, **__):
        raise OSError("hunter2 was refused")

    with monkeypatch.context() as patch:
        patch.setattr(MemoryFileSystem, "cat_file", fail_request)
        with pytest.raises(UnreadableError, match=r"g.tfrecord: the request failed.*\*\*\* was"):
            list(reader)
        assert verify.main([url]) == 2
    assert len(list(reader)) == len(list(pickle.loads(pickle.dumps(reader)))) == 60


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("sftp://me:pass/word@host:22/a", "sftp://host:22/a"),
        ("https://token@host/a?signature=1", "https://host/a"),
        ("http://host:80/a@b", "http://host:80/a@b"),
        ("s3://bucket/a@b-?", "s3://bucket/a@b-?"),
        ("abfs://box@account/a", "abfs://box@account/a"),
    ],
)
def test_url_credentials_are_redacted(url, expected):
    assert redact_secrets(url) == expected


def test_url_credentials_are_sent_but_not_displayed(tmp_path):
    class AuthenticatedFileSystem(MemoryFileSystem):
        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.rpartition("@")[2])

        @staticmethod
        def _get_kwargs_from_urls(url):
            logins.add(url.partition("@")[0])
            return {}

    logins = set()
    fsspec.register_implementation("guarded", AuthenticatedFileSystem, clobber=True)
    write_graphs(tmp_path)
    url = upload_directory(tmp_path).replace("memory://", "guarded://me:hunter2@")
    assert read_contents(url) == read_contents(tmp_path)
    assert logins == {"guarded://me:hunter2"}
    assert "hunter2" not in str(find_files(url))


def test_inspect_and_verify_accept_urls(tmp_path, capsys):
    write_graphs(tmp_path)
    url = upload_directory(tmp_path)
    index = MEMORY_FILESYSTEM.cat(f"{url}/g.tfrecord.index")
    MEMORY_FILESYSTEM.rm(f"{url}/g.tfrecord.index")
    assert inspect.main([url, "--json", "--storage-options", "{}"]) == 0
    assert json.loads(capsys.readouterr().out)["records"] == 60
    assert verify.main([url, "--reindex"]) == 0
    assert MEMORY_FILESYSTEM.cat(f"{url}/g.tfrecord.index") == index
    with pytest.raises(SystemExit):
        verify.main([url, "--storage-options", "{secret: hunter2}"])
    assert "hunter2" not in capsys.readouterr().err


def test_local_reads_do_not_import_fsspec(tmp_path):
    write_graphs(tmp_path)
    code = "import sys, graphrecord as g; list(g.Reader('.')); assert 'fsspec' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
