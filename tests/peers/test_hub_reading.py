"""Reading from a fake hf:// file system with the base classes and behaviour of the real client."""

import hashlib
import threading
import time

import fsspec
import numpy as np
import pytest
from fsspec.spec import AbstractBufferedFile, AbstractFileSystem
from samples import collect_labels, make_molecule, write_graphs

from graphrecord import GraphDataset, Reader
from graphrecord.errors import UnreadableError


class FakeHubFile(AbstractBufferedFile):
    def _fetch_range(self, start, end):
        filesystem_class = type(self.fs)
        filesystem_class.active_requests.add(self)
        filesystem_class.peak_concurrency = max(
            filesystem_class.peak_concurrency, len(filesystem_class.active_requests)
        )
        time.sleep(0.005)
        filesystem_class.active_requests.remove(self)
        with (filesystem_class.root / self.path).open("rb") as file:
            file.seek(start)
            filesystem_class.response_sizes.append(len(data := file.read(end - start)))
        return data

    __hash__, __eq__ = object.__hash__, object.__eq__


class FakeHubFileSystem(AbstractFileSystem):
    """Synchronous, uses the default `cat_file`, and caches listings regardless of options."""

    protocol = "fakehub"

    def __init__(self, **options):
        super().__init__(**options)
        self.dircache, self.thread_id = {}, threading.get_ident()

    def ls(self, path, detail=True):
        if not (self.root / path).is_dir():
            raise FileNotFoundError(path)
        if path not in self.dircache:
            self.listed_paths.append(path)
            self.dircache[path] = list(map(self._describe, (self.root / path).iterdir()))
        return self.dircache[path]

    def _describe(self, path):
        name = str(path.relative_to(self.root))
        if path.is_dir():
            return {"name": name, "type": "directory", "size": 0}
        blob_id = hashlib.sha1(path.read_bytes()).hexdigest()
        return {"name": name, "type": "file", "size": path.stat().st_size, "blob_id": blob_id}

    def invalidate_cache(self, path=None):
        self.dircache.clear()

    def _open(self, path, **options):
        assert self.thread_id == threading.get_ident()
        return FakeHubFile(self, path, **options)


@pytest.fixture
def hub_url(tmp_path):
    fsspec.register_implementation(FakeHubFileSystem.protocol, FakeHubFileSystem, clobber=True)
    FakeHubFileSystem.root = tmp_path
    FakeHubFileSystem.response_sizes = []
    FakeHubFileSystem.listed_paths = []
    FakeHubFileSystem.active_requests = set()
    FakeHubFileSystem.peak_concurrency = 0
    return f"{FakeHubFileSystem.protocol}://datasets/someone/graphs"


def test_shuffled_epoch_fetches_each_byte_once_and_concurrently(hub_url, tmp_path):
    directory = tmp_path / "datasets/someone/graphs"
    write_graphs(
        directory / "g.tfrecord",
        (make_molecule(n, 200, 32) for n in range(400)),
        shard_bytes=6 << 20,
    )
    assert sorted(collect_labels(GraphDataset(hub_url, shuffle=True, batch_size=32))) == [
        *range(400)
    ]
    assert sum(FakeHubFileSystem.response_sizes) < 1.02 * sum(
        path.stat().st_size for path in directory.iterdir()
    )
    assert FakeHubFileSystem.peak_concurrency >= 4
    assert len(FakeHubFileSystem.listed_paths) <= 2


def test_changed_blob_id_is_detected_as_replacement(hub_url, tmp_path):
    path = write_graphs(tmp_path / "datasets/someone/graphs/g", [make_molecule(1)])
    reader, size = Reader(f"{hub_url}/g", on_error="skip"), path.stat().st_size
    assert (
        write_graphs(path, [make_molecule(1).replace(y=2)], overwrite=True).stat().st_size == size
    )
    with pytest.raises(UnreadableError, match="replaced"):
        list(reader)
    assert np.array_equal(Reader(f"{hub_url}/g").column("y"), [2])
