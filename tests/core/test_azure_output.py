"""Writing to az://, on a mock with adlfs's asynchronous `cp_file`."""

import contextlib
import uuid
from types import SimpleNamespace

import fsspec
import pytest
from fsspec.asyn import get_loop
from fsspec.implementations.memory import MemoryFileSystem
from fsspec.registry import _registry
from samples import make_molecule

from graphrecord import GraphRecordError, Reader, Writer
from graphrecord.storage import azure

GRAPHS = [make_molecule(number) for number in range(3)]


class MockAzureFileSystem(MemoryFileSystem):
    """A copy's target is empty until the third request for its status."""

    final_status = "success"

    def __init__(self, **options):
        super().__init__(**options)
        self.loop, self.service_client, self.copies = get_loop(), self, {}

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("az://"))

    def split_path(self, path):
        return *path.strip("/").split("/", 1), None

    def cp_file(self, source, target):
        self.info(source)
        self.pipe_file(target, b"")
        self.copies[target] = source, iter(["pending", "pending", self.final_status])

    @contextlib.asynccontextmanager
    async def get_blob_client(self, container, blob):
        async def get_blob_properties():
            source, statuses = self.copies[target := f"/{container}/{blob}"]
            if (status := next(statuses)) == "success":
                self.pipe_file(target, self.cat_file(source))
            return SimpleNamespace(copy=SimpleNamespace(status=status, status_description="500"))

        yield SimpleNamespace(get_blob_properties=get_blob_properties)


@pytest.fixture
def url(monkeypatch):
    monkeypatch.setitem(_registry, "az", MockAzureFileSystem)
    monkeypatch.setattr(azure, "POLL_INTERVAL_SECONDS", 0)
    return f"az://{uuid.uuid4().hex}/g.tfrecord"


def write_shards(url):
    with Writer(url, shard_bytes=1) as writer:
        for graph in GRAPHS:
            writer.write(graph)


def test_source_is_removed_only_after_copy_completes(url):
    write_shards(url)
    assert list(Reader(url)) == GRAPHS
    assert not fsspec.filesystem("az").find(f"{url}.partial")


@pytest.mark.parametrize("status", ["failed", "aborted"])
def test_failed_copy_raises_and_loses_no_graph(url, monkeypatch, status):
    monkeypatch.setattr(MockAzureFileSystem, "final_status", status)
    with pytest.raises(GraphRecordError, match=f"copy has status '{status}': 500"):
        write_shards(url)
    assert list(Reader(url)) == GRAPHS
