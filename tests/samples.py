"""Sample graphs and file helpers shared by test modules."""

import contextlib
import struct
import traceback
from pathlib import Path

import numpy as np
import pytest
import torch

from graphrecord import Field, Graph, GraphRecordError, Writer

WRITER_OPTIONS = {"plain": {}, "chunked": {"chunk_bytes": 400}, "zstd": {"compression": "zstd"}}


def make_molecule(index, node_count=None, feature_count=4):
    rng = np.random.default_rng(index)
    node_count = int(rng.integers(1, 12)) if node_count is None else node_count
    edge_count = int(rng.integers(0, 2 * node_count + 1))
    flat_edges = rng.choice(
        node_count * node_count, min(edge_count, node_count * node_count), replace=False
    )
    return Graph(
        nodes={"x": rng.standard_normal((node_count, feature_count), np.float32)},
        edge_index=np.stack(np.divmod(flat_edges, max(node_count, 1))),
        edges={"edge_attr": rng.standard_normal((len(flat_edges), 2), np.float32)},
        context={"y": index, "id": f"m{index}"},
    )


def make_dense_graph(index, node_count=None):
    rng = np.random.default_rng(index)
    node_count = int(rng.integers(1, 9)) if node_count is None else node_count
    return Graph(
        nodes={"x": rng.random((node_count, 3), np.float32)},
        pairs={
            "adj": rng.random((node_count, node_count), np.float32),
            "d": rng.random((node_count, node_count, 2)),
        },
        context={"y": [float(index)]},
    )


def make_heterogeneous_graph(index):
    """Return a heterogeneous graph with every kind of index field and string field."""
    rng = np.random.default_rng(index)
    author_count, paper_count, link_count = rng.integers(1, 6, 3).tolist()
    writes = np.stack(
        [rng.integers(0, author_count, link_count), rng.integers(0, paper_count, link_count)]
    )
    return Graph(
        fields={
            "name": Field([f"é{k}" * k for k in range(author_count)], over="author"),
            "year": Field(
                rng.integers(1990, 2020, paper_count).astype("i2"), over="paper", unit="a"
            ),
            "writes": Field(writes.astype("i4"), (None, "writing"), into=("author", "paper")),
            "credit": Field(writes.T.astype("u1"), "writing", into=("author", "paper")),
            "cites": Field(rng.integers(0, paper_count, (paper_count, 3)), "paper", into="paper"),
            "affinity": Field(rng.random((author_count, paper_count)), over=("author", "paper")),
        },
        context={
            "best": Field(paper_count - 1, into="paper"),
            "kind": Field(index % 2, vocabulary=["even", "odd"]),
            "blob": b"\0\xff" * index,
            "tags": [b"a", b""],
        },
        metadata={"made by": "samples"},
    )


def write_graphs(path, graphs, **options):
    with Writer(path, **options) as writer:
        for graph in graphs:
            writer.write(graph)
    return Path(path)


def get_index_path(path):
    return Path(f"{path}.index")


def read_frames(path):
    """Split a file into frames by their length headers, without checking CRCs."""
    data, frames = Path(path).read_bytes(), []
    while data:
        end = struct.unpack_from("<Q", data)[0] + 16
        frames.append(data[:end])
        data = data[end:]
    return frames


def assert_same_batch(actual, expected):
    assert list(actual) == list(expected)
    assert actual.num_graphs == expected.num_graphs
    for name, value in expected.items():
        if isinstance(value, torch.Tensor):
            torch.testing.assert_close(actual[name], value, rtol=0, atol=0, msg=name)
        else:
            assert actual[name] == value, name


def collect_labels(batches):
    """Return the `y` label of each molecule in `batches`, which is its index."""
    return [label for batch in batches for label in batch["y"].tolist()]


@contextlib.contextmanager
def assert_raises_in_worker(message):
    """Expect a GraphRecordError that matches `message`, then release the DataLoader.

    The traceback references the loader. If it is left to the garbage collector, the workers take
    seconds to exit.
    """
    with pytest.raises(GraphRecordError, match=message) as exception_info:
        yield
    traceback.clear_frames(exception_info.tb)
