"""Generates the golden files: data files with their expected contents as JSON.

They represent data that users have already stored, so existing files are never overwritten.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from graphrecord import Field, Graph, Writer
from graphrecord.model.arrays import NUMBER_TYPES, get_numpy_dtype


def make_ring(index: int) -> Graph:
    node_indices = np.arange(3 * index)
    return Graph(
        nodes={"pos": Field(np.outer(node_indices, [1, 0.5, -2]).astype("f4"), unit="angstrom")},
        edge_index=np.stack([node_indices, np.roll(node_indices, -1)]).astype("i4"),
        edges={"order": Field(node_indices % 2, vocabulary=["single", "double"])},
        context={"y": index / 4, "id": f"ring-{index}"},
        metadata={"shape": "ring"},
    )


def make_grid(index: int) -> Graph:
    """The larger graph is byte-shuffled before compression; its size is not a multiple of 4."""
    node_indices = np.arange(2 + 31 * index, dtype="i4")
    return Graph(
        pairs={"gap": node_indices[:, None] - node_indices}, context={"id": index, "odd": True}
    )


def make_heterogeneous_graph(index: int) -> Graph:
    author_count, paper_count = index + 1, 2
    writes = np.array(
        [range(author_count), [author % paper_count for author in range(author_count)]]
    )
    fields = {
        "name": Field(["é" * author for author in range(author_count)], over="author"),
        "writes": Field(writes, (None, "writing"), into=("author", "paper")),
        "credit": Field(writes.T.astype("u1"), "writing", into=("author", "paper")),
        "affinity": Field(np.ones((author_count, paper_count), "f2"), over=("author", "paper")),
    }
    return Graph(fields=fields, context={"tags": [b"\0\xff", b""], "best": Field(1, into="paper")})


def make_all_dtypes_graph(index: int) -> Graph:
    bits = np.arange(16, dtype="u1") + index
    arrays = {name: bits.view(get_numpy_dtype(name)) for name in NUMBER_TYPES}
    return Graph(context=arrays | {"bool": bits % 2 == 1})


def make_long_string_graph(index: int) -> Graph:
    """The index stores every id and the 255- and 256-byte notes, but not the 257-byte note."""
    strings = {"id": "é" * 100 * index, "note": "n" * (255 + index), "tag": [b"\0" * index]}
    return Graph(context={"y": np.full(1, index, "f2"), "pair": [index, 1], **strings})


def make_decimal_graph(index: int) -> Graph:
    """Graph 0 is too small to encode. The others have every method, plane count and kind of patch.

    Graph 2 also has enough floats that are not decimals for its raw fields to be shuffled.
    """
    steps = np.arange([2, 120, 260][index])
    pos = (np.outer(steps**2 % 997, [1503, -7, 40]) - 90_000).astype("f4") / np.float32(1000)
    pos[1] = np.array([0x7FC01234, 0x80000000, 0xFF800000], "u4").view("f4")
    corners = pos[: len(steps) // 4 * 4].reshape(-1, 4, 3)[:, :2].copy()
    corners[-1:, 0] = np.pi
    nodes = {
        "pos": pos,
        "weight": np.where(steps == 7, 1 / 3, (steps * 25 - 300) / 100),
        "label": steps**3 % 19,
        "number": (steps - 100).astype("i2"),
        "hash": (steps**5 * 2_654_435_761).astype("i4").astype("i8"),
        "zero": np.zeros(len(steps), "i4"),
        "noise": (np.outer(steps + 1, [1, 2, 4, 8]) / 7919).astype("f4"),
        "flag": steps % 3 == 0,
    }
    fields = {"corners": Field(corners, "cell")}
    return Graph(nodes=nodes, fields=fields, context={"id": f"decimal-{index}"})


FileSpecs = dict[str, tuple[Callable[[int], Graph], int, dict[str, Any]]]

UNCOMPRESSED_FILES: FileSpecs = {
    "plain": (make_ring, 4, {}),
    "chunked": (make_ring, 6, {"chunk_bytes": 384}),
    "heterogeneous": (make_heterogeneous_graph, 3, {}),
    "types": (make_all_dtypes_graph, 1, {}),
    "sharded": (make_ring, 4, {"shard_bytes": 1000}),
    "columns": (make_long_string_graph, 3, {}),
}
COMPRESSED_FILES: FileSpecs = {
    "encoded": (make_decimal_graph, 3, {"compression": "zstd"}),
    "chunked": (make_grid, 2, {"compression": "zstd", "chunk_bytes": 4300}),
}


def describe_graph(graph: Any) -> dict[str, Any]:
    """Describe `graph` as JSON. Arrays are little-endian hex, so that comparison is bitwise."""

    def encode_value(value: Any) -> Any:
        if isinstance(value, list):
            return [encode_value(item) for item in value]
        if isinstance(value, str | bytes):
            return value if isinstance(value, str) else value.hex()
        return {"shape": list(value.shape), "hex": value.tobytes().hex()}

    return {"sizes": graph.sizes, "values": {name: encode_value(graph[name]) for name in graph}}


def describe_graphs(graphs: list[Graph]) -> Any:
    schema = graphs[0].schema
    fields = [spec._asdict() for spec in schema.fields]
    description = {
        "fields": fields,
        "metadata": schema.metadata,
        "graphs": list(map(describe_graph, graphs)),
    }
    return json.loads(json.dumps(description))


def write_missing_files(directory: Path, files: FileSpecs) -> None:
    for name, (make_graph, count, options) in files.items():
        if (directory / f"{name}.json").exists():
            continue
        graphs = [make_graph(index) for index in range(count)]
        with Writer(directory / f"{name}.tfrecord", **options) as writer:
            for graph in graphs:
                writer.write(graph)
        (directory / f"{name}.json").write_text(
            json.dumps(describe_graphs(graphs), indent=1) + "\n"
        )
