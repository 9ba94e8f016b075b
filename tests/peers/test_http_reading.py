"""Reading from a web server on loopback."""

import functools
import http.server
import json
import logging
import os
import pickle
import re
import shutil
import threading
import zipfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from samples import collect_labels, make_molecule, write_graphs
from torch.utils.data import DataLoader

from graphrecord import GraphDataset, GraphRecordError, Reader, RecordWriter, Writer, convert_files
from graphrecord.errors import UnreadableError
from graphrecord.format.example_pb2 import Example
from graphrecord.storage import http_retries

GRAPHS = [make_molecule(number) for number in range(3)]
SHARDS = [f"set/g-0000{number}-of-00003.tfrecord" for number in range(3)]


class Handler(http.server.SimpleHTTPRequestHandler):
    """`server.injected_responses` maps a path suffix to the failures for its next requests."""

    def inject_failure(self):
        path, _, query = self.path.partition("?")
        self.server.requests.append((self.command, self.path, self.headers.get("Range")))
        injected = self.server.injected_responses.items()
        responses = next((queued for suffix, queued in injected if path.endswith(suffix)), None)
        unsigned = self.server.requires_signature and query != f"signature={Path(path).name}"
        if unsigned or "list-type" in query:  # "list-type" marks an S3 listing request.
            responses = [403]
        if (response := responses.pop() if responses else None) not in (None, "drop"):
            self.send_error(response)
        return response is not None

    def send_error(self, code, *_):
        super().send_error(self.server.not_found_status if code == 404 else code)

    def log_message(self, *_):
        pass

    def do_HEAD(self):
        if not self.inject_failure():
            super().do_HEAD()

    def do_GET(self):
        if self.inject_failure():
            return None
        path = Path(self.translate_path(self.path))
        byte_range = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if not (byte_range and self.server.supports_ranges and path.is_file()):
            return super().do_GET()
        data = path.read_bytes()[int(byte_range[1]) : int(byte_range[2]) + 1]
        self.send_response(206)
        self.send_header("Content-Length", len(data))
        self.end_headers()
        return self.wfile.write(data)

    def list_directory(self, path):
        error_status = self.server.listing_error_status
        return self.send_error(error_status) if error_status else super().list_directory(path)


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setattr(http_retries, "INITIAL_BACKOFF_SECONDS", 0)
    write_graphs(tmp_path / "set" / "g.tfrecord", GRAPHS, shard_bytes=1)
    handler = functools.partial(Handler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.supports_ranges, server.listing_error_status = True, None
        server.requests, server.injected_responses = [], {}
        server.requires_signature, server.not_found_status = False, 404
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("name", ["set", "set/", "set/g.tfrecord", "set/g-*"])
def test_shard_set_is_found_by_directory_name_or_glob(server, name):
    assert list(Reader(f"{server.url}/{name}")) == GRAPHS


@pytest.mark.parametrize("query", ["", "?signature={}"])
@pytest.mark.parametrize("error_status", [403, 404])
def test_explicit_shard_urls_need_no_listing(server, convert, error_status, query):
    server.listing_error_status = error_status
    urls = [f"{server.url}/{name}{query.format(n)}" for n, name in enumerate(SHARDS)]
    assert list(Reader(urls)) == convert(urls) == GRAPHS
    assert list(Reader(urls[:2])) == GRAPHS[:2]


def test_missing_shard_is_reported(server, tmp_path):
    (tmp_path / SHARDS[2]).unlink()
    with pytest.raises(GraphRecordError, match=r"00002-of-00003\.tfrecord: this shard is missing"):
        Reader([f"{server.url}/{name}" for name in SHARDS[:2]])


def test_server_without_range_support_is_reported(server):
    server.supports_ranges = False
    with pytest.raises(GraphRecordError, match="must support range requests"):
        list(Reader(f"{server.url}/{SHARDS[0]}"))


def test_urls_differing_only_in_query_are_rejected(server, convert, tmp_path):
    shutil.copy(Path(__file__).parents[2] / "fixtures/structures/helix.pdb", tmp_path / "get.pdb")
    with pytest.raises(GraphRecordError, match="different query strings"):
        convert([f"{server.url}/get.pdb?id={n}" for n in range(2)])


@pytest.fixture
def meshes(tmp_path):
    """Records whose dtype and shape are declared only in the sidecar meta.json."""
    shape = {"type": "static", "shape": [1, -1, 2], "dtype": "float32"}
    meta = {"trajectory_length": 1, "field_names": ["mesh_pos"], "features": {"mesh_pos": shape}}
    example = Example()
    example.features.feature["mesh_pos"].bytes_list.value.append(np.ones(6, "f4").tobytes())
    with RecordWriter(tmp_path / "mesh" / "train.tfrecord") as writer:
        writer.write(example.SerializeToString())
    inferred_schema = Reader(tmp_path / "mesh").schema
    (tmp_path / "mesh" / "meta.json").write_text(json.dumps(meta))
    assert Reader(tmp_path / "mesh").schema != inferred_schema
    return list(Reader(tmp_path / "mesh"))


@pytest.mark.parametrize("response", [429, 500, 503, "drop"])
def test_transient_failure_is_retried(server, meshes, response):
    server.injected_responses = {
        suffix: [response] * 4 for suffix in ("meta.json", ".index", ".tfrecord", "set/")
    }
    assert list(Reader(f"{server.url}/mesh/train.tfrecord")) == meshes
    assert list(Reader(f"{server.url}/set")) == GRAPHS
    assert not any(server.injected_responses.values())


@pytest.mark.parametrize(("options", "request_count"), [({}, 7), ({"retries": 2}, 3)])
def test_only_one_layer_retries(server, options, request_count):
    reader = Reader(f"{server.url}/{SHARDS[0]}", storage_options=options)
    server.requests.clear()
    server.injected_responses = {".tfrecord": [503] * 1000}
    with pytest.raises(UnreadableError, match="503"):
        reader[0]
    assert len(server.requests) == request_count


def test_retry_after_header_sets_delay(server, monkeypatch):
    delays, end_headers = [], Handler.end_headers
    monkeypatch.setattr(http_retries, "time", SimpleNamespace(sleep=delays.append))
    monkeypatch.setattr(
        Handler, "end_headers", lambda self: (self.send_header("Retry-After", 9), end_headers(self))
    )
    server.injected_responses = {"set/": [429] * 2}
    assert list(Reader(f"{server.url}/set")) == GRAPHS
    assert set(delays) == {9}


@pytest.mark.parametrize("is_chained", [False, True])
def test_no_credential_is_logged_at_any_level(server, tmp_path, caplog, is_chained):
    with zipfile.ZipFile(tmp_path / "g.zip", "w") as archive:
        archive.write(tmp_path / SHARDS[0], "g")
    options = {"headers": {"Authorization": "Bearer secret-token"}, "retry_wait": 0}
    url = f"zip://g::{server.url}/g.zip" if is_chained else f"{server.url}/{SHARDS[0]}"
    server.injected_responses = {suffix: [503] * 4 for suffix in (".tfrecord", ".zip")}
    with caplog.at_level(logging.DEBUG):
        reader = Reader(
            f"{url}?signature=secret-query",
            storage_options={"http": options} if is_chained else options,
        )
        assert list(reader) == GRAPHS[:1]
    assert server.url in caplog.text
    assert "secret" not in caplog.text


@pytest.mark.parametrize("response", [403, 429, 503])
@pytest.mark.parametrize(
    ("name", "sidecar_file"), [("mesh/train.tfrecord", "meta.json"), (SHARDS[0], ".index")]
)
def test_only_404_means_sidecar_file_is_absent(server, meshes, name, sidecar_file, response):
    server.injected_responses = {sidecar_file: [response] * 1000}
    with pytest.raises(UnreadableError, match=f"{sidecar_file}: the request failed.*{response}"):
        Reader(f"{server.url}/{name}", on_error="skip")


def test_sidecar_files_are_found_for_url_with_query(server, meshes):
    assert list(Reader(f"{server.url}/mesh/train.tfrecord?download=true")) == meshes
    assert list(Reader(f"{server.url}/{SHARDS[0]}?download=true")) == GRAPHS[:1]
    assert ("GET", f"/{SHARDS[0]}.index?download=true") in [r[:2] for r in server.requests]


def test_signed_urls_are_read_without_access_to_sidecar_files(server):
    server.requires_signature = True
    assert list(Reader([f"{server.url}/{n}?signature={Path(n).name}" for n in SHARDS])) == GRAPHS


def test_changed_modification_time_is_detected_as_replacement(server, tmp_path):
    os.utime(path := write_graphs(tmp_path / "g", [make_molecule(1)]), (1, 1))
    reader = Reader(f"{server.url}/g", on_error="skip")
    size = path.stat().st_size
    assert (
        write_graphs(path, [make_molecule(1).replace(y=2)], overwrite=True).stat().st_size == size
    )
    with pytest.raises(UnreadableError, match="replaced"):
        list(reader)


def test_truncated_object_is_reported_as_replaced(server, tmp_path):
    reader = Reader(f"{server.url}/{SHARDS[0]}", on_error="skip")
    os.truncate(tmp_path / SHARDS[0], 10)
    with pytest.raises(UnreadableError, match="replaced"):
        reader[0]


def test_s3_read_needs_only_get_object_permission(server, meshes, tmp_path):
    """The server emulates such a bucket by returning 403 for listings and for missing keys."""
    server.not_found_status = server.listing_error_status = 403
    options = {"storage_options": {"anon": True, "endpoint_url": server.url}}
    (tmp_path / f"{SHARDS[1]}.index").unlink()
    assert list(Reader([f"s3://{name}" for name in SHARDS], **options)) == GRAPHS
    assert list(Reader("s3://mesh/train.tfrecord", **options)) == meshes
    convert_files([f"s3://{name}" for name in SHARDS], tmp_path / "copy", workers=1, **options)
    assert list(Reader(tmp_path / "copy")) == GRAPHS
    with pytest.raises(UnreadableError, match=r"s3://set/absent: .*PermissionError"):
        Reader("s3://set/absent", **options)


def test_unsupported_output_scheme_is_rejected_before_any_request(server):
    for url in f"{server.url}/out", "sftp://127.0.0.1:1/out", "hf://datasets/a/b/out":
        with pytest.raises(GraphRecordError, match="not support atomic writes"):
            Writer(url)
    assert not server.requests


def count_downloaded_bytes(server):
    byte_ranges = (
        byte_range
        for _, path, byte_range in server.requests
        if byte_range and path.endswith(".tfrecord")
    )
    return sum(int(end) + 1 - int(start) for start, end in (s[6:].split("-") for s in byte_ranges))


@pytest.mark.parametrize(
    ("cache", "start_method"),
    [("filecache", "fork"), ("simplecache", "fork"), ("filecache", "spawn")],
)
def test_workers_share_one_cached_copy(server, tmp_path, cache, start_method):
    write_graphs(
        tmp_path / "big" / "g.tfrecord", map(make_molecule, range(200)), shard_bytes=30_000
    )
    size = sum(path.stat().st_size for path in (tmp_path / "big").glob("*.tfrecord"))
    options = {cache: {"cache_storage": str(tmp_path / "cache")}}
    url = f"{cache}::{server.url}/big"
    dataset = GraphDataset(url, shuffle=True, batch_size=8, storage_options=options)
    assert count_downloaded_bytes(server) == size
    dataset = pickle.loads(pickle.dumps(dataset))
    shutil.rmtree(tmp_path / "cache")  # Simulates unpickling on another machine.
    loader = DataLoader(
        dataset, batch_size=None, num_workers=2, multiprocessing_context=start_method
    )
    assert sorted(collect_labels(loader)) == [*range(200)]
    assert len(list(Reader(url, storage_options=options))) == 200
    assert count_downloaded_bytes(server) == 2 * size


def test_cached_copy_is_refreshed_when_source_changes(server, tmp_path):
    url, options = f"filecache::{server.url}/g", {"cache_storage": str(tmp_path / "cache")}
    for number in 1, 2:
        graphs = [make_molecule(1).replace(y=number)]
        os.utime(write_graphs(tmp_path / "g", graphs, overwrite=True), (number, number))
        os.utime(tmp_path / "g.index", (number, number))
        assert list(Reader(url, storage_options=options)) == list(Reader(url)) == graphs
    assert sum(path.stat().st_size > 0 for path in (tmp_path / "cache").glob("*/*")) == 2
