"""The real hf:// client, against a Hub server on loopback."""

import collections
import hashlib
import http.server
import json
import re
import threading
import urllib.parse

import pytest
from huggingface_hub import constants, hf_hub_url
from samples import collect_labels, make_molecule, write_graphs
from torch.utils.data import DataLoader

from graphrecord import GraphDataset, GraphRecordError, Reader
from graphrecord.errors import UnreadableError

URL = "hf://datasets/someone/graphs/data"


class HubHandler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        path = urllib.parse.unquote(urllib.parse.urlsplit(self.path).path)
        match = re.search("/(resolve|tree)/main/?(.*)", path)
        self.server.request_kinds.append(kind := match[1] if match else "repository")
        if kind == "resolve":
            first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
            body = (self.server.root / match[2]).read_bytes()[first : last + 1]
        elif kind == "tree":
            files = (self.server.root / match[2]).iterdir()
            body = json.dumps(list(map(self.describe_file, files))).encode()
        else:
            body = b'{"id": "someone/graphs"}'
        self.send_response(206 if kind == "resolve" else 200)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)

    def do_HEAD(self):
        self.server.request_kinds.append("resolve")
        path = self.server.root / self.path.partition("/resolve/main/")[2]
        self.send_response(200 if path.exists() else 404)
        if not path.exists():
            self.send_header("X-Error-Code", "EntryNotFound")
        elif lfs := (entry := self.describe_file(path)).get("lfs"):
            self.send_header("X-Linked-Etag", f'"{lfs["oid"]}"')
        else:
            self.send_header("ETag", f'"{entry["oid"]}"')
        self.send_header("Content-Length", 0)
        self.end_headers()

    def describe_file(self, path):
        content = path.read_bytes() if path.is_file() else b""
        entry = {
            "type": "file" if path.is_file() else "directory",
            "path": str(path.relative_to(self.server.root)),
            "size": len(content),
            "oid": hashlib.sha1(content).hexdigest(),
        }
        if path.suffix == ".tfrecord":
            digest = hashlib.sha256(content).hexdigest()
            entry["lfs"] = {"oid": digest, "size": len(content), "pointerSize": 130}
        return entry

    def log_message(self, *_):
        pass


class HubServer(http.server.ThreadingHTTPServer):
    request_queue_size = 128


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with HubServer(("127.0.0.1", 0), HubHandler) as server:
        endpoint = f"http://127.0.0.1:{server.server_port}"
        server.root, server.request_kinds = tmp_path, []
        server.options = {"endpoint": endpoint, "token": False}
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        assert hf_hub_url("someone/graphs", "g", endpoint=endpoint).startswith(endpoint)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10)
        monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 10)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


def test_each_worker_makes_two_api_requests(hub, tmp_path):
    write_graphs(tmp_path / "data/g.tfrecord", map(make_molecule, range(40)), shard_bytes=1)
    dataset = GraphDataset(URL, shuffle=True, batch_size=20, storage_options=hub.options)
    assert len(hub.request_kinds) - hub.request_kinds.count("resolve") <= 4
    hub.request_kinds.clear()
    # Forked workers inherit the constants that the fixture patches.
    loader = DataLoader(dataset, batch_size=None, num_workers=2, multiprocessing_context="fork")
    assert sorted(collect_labels(loader)) == [*range(40)]
    assert collections.Counter(hub.request_kinds) == {"repository": 2, "tree": 2, "resolve": 40}


def test_version_checks_of_downloads_make_no_api_requests(hub, tmp_path):
    write_graphs(tmp_path / "data/g.tfrecord", map(make_molecule, range(10)), shard_bytes=1)
    options = {**hub.options, "cache_storage": str(tmp_path / "cache")}
    assert len(list(Reader(f"filecache::{URL}", storage_options=options))) == 10
    assert len(hub.request_kinds) - hub.request_kinds.count("resolve") <= 4


@pytest.mark.parametrize("name", ["g", "g.tfrecord"])
def test_changes_are_detected_despite_cached_metadata(hub, tmp_path, name):
    path, url = write_graphs(tmp_path / "data" / name, [make_molecule(1)]), f"{URL}/{name}"
    reader = Reader(url, on_error="skip", storage_options=hub.options)
    write_graphs(path, graphs := [make_molecule(1).replace(y=2)], overwrite=True)
    with pytest.raises(UnreadableError, match="replaced"):
        list(reader)
    assert list(Reader(url, storage_options=hub.options)) == graphs
    path.unlink()
    with pytest.raises(GraphRecordError, match="no such file"):
        Reader(url, storage_options=hub.options)
