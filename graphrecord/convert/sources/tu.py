"""TUDataset text directories, read as PyG's TUDataset reads them with all attributes enabled."""

import functools
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from graphrecord.convert.source import Item, Source
from graphrecord.convert.sources.packed import split_graphs
from graphrecord.convert.sources.text_tables import (
    get_directory_size,
    list_directory,
    read_integers,
    read_numbers,
    validate_row_count,
)
from graphrecord.errors import GraphRecordError
from graphrecord.model.arrays import Array
from graphrecord.model.graph import Field, Graph
from graphrecord.storage.entries import Entry
from graphrecord.system.limits import require_memory

_INDICATOR_SUFFIX = "_graph_indicator.txt"


class TUDirectories(Source):
    title = "TU datasets"
    expected_inputs = "TU directories (NAME_A.txt, NAME_graph_indicator.txt)"

    @classmethod
    def accepts_path(cls, path: Entry) -> bool:
        return any(_find_datasets(path))

    def create_items(self, path: Path) -> Iterable[Item]:
        for directory, prefix in _find_datasets(path):
            yield Item(
                str(directory),
                get_directory_size(directory),
                functools.partial(_read_graphs, directory, prefix),
            )


def _find_datasets[AnyPath: (Path, Entry)](path: AnyPath) -> Iterator[tuple[AnyPath, str]]:
    """Yield (directory, file prefix) for each dataset in `path` or `path`/raw.

    PyG keeps the text in raw/. Accepting its parent prevents processed/ from duplicating graphs.
    """
    for directory in path, path / "raw":
        for name in list_directory(directory):
            if name.endswith(_INDICATOR_SUFFIX):
                yield directory, name.removesuffix(_INDICATOR_SUFFIX)


def _read_graphs(directory: Path, prefix: str) -> Iterator[Graph]:
    files = {
        name.removeprefix(f"{prefix}_").removesuffix(".txt"): path
        for name, path in list_directory(directory).items()
        if name.startswith(f"{prefix}_") and name.endswith(".txt")
    }
    if "a" not in files:
        raise GraphRecordError(f"{directory}: the list of edges, {prefix}_A.txt, is missing.")
    graph_indices = _read_graph_indicator(files["graph_indicator"])
    edges = _read_edges(files["a"], graph_indices)
    graph_count = int(graph_indices[-1]) + 1
    fields = {}
    if x := _read_features(files, "node", len(graph_indices)):
        fields["x"] = x

    # As in PyG: remove self-loops, sort edges, and sum the features of duplicate edges.
    kept_edges = np.flatnonzero(edges[:, 0] != edges[:, 1])
    kept_edges = kept_edges[np.lexsort(edges[kept_edges].T[::-1])]
    unique_starts = np.flatnonzero(np.diff(edges[kept_edges], axis=0, prepend=-1).any(1))
    unique_edges = edges[kept_edges[unique_starts]]
    set_sizes = {
        "node": np.bincount(graph_indices),
        "edge": np.bincount(graph_indices[unique_edges[:, 0]], None, graph_count),
    }
    unique_edges -= (set_sizes["node"].cumsum() - set_sizes["node"])[graph_indices[unique_edges]]
    fields["edge_index"] = Field(unique_edges.T, (None, "edge"), ("node", "node"))
    if attributes := _read_features(files, "edge", len(edges)):
        summed = np.add.reduceat(attributes.values[kept_edges], unique_starts)
        fields["edge_attr"] = attributes._replace(values=summed)
    return split_graphs(
        str(directory),
        graph_count,
        fields | _read_targets(files, graph_count, len(graph_indices)),
        set_sizes,
    )


def _read_graph_indicator(path: Path) -> Array:
    graph_indices = read_integers(path, 1)[:, 0] - 1
    if not len(graph_indices):
        raise GraphRecordError(f"{path}: it lists no nodes.")
    steps = np.diff(graph_indices, prepend=-1)
    if (is_invalid := (steps < 0) | (steps > 1) | (graph_indices < 0)).any():
        row = is_invalid.argmax()
        raise GraphRecordError(
            f"{path}: row {row + 1:,} names graph {graph_indices[row] + 1:,}. Graphs must be "
            "numbered from 1 without gaps, and each graph's nodes must be consecutive."
        )
    return graph_indices


def _read_edges(path: Path, graph_indices: Array) -> Array:
    edges = read_integers(path, 2) - 1
    if not len(edges):
        raise GraphRecordError(f"{path}: it lists no edges. Check that the file is complete.")
    cause = f"names a node outside 1 to {len(graph_indices):,}"
    is_invalid = ((edges < 0) | (edges >= len(graph_indices))).any(1)
    if not is_invalid.any():
        cause = "joins two graphs"
        is_invalid = graph_indices[edges[:, 0]] != graph_indices[edges[:, 1]]
    if is_invalid.any():
        row = is_invalid.argmax()
        raise GraphRecordError(f"{path}: row {row + 1:,}, {(edges[row] + 1).tolist()}, {cause}.")
    return edges


def _read_features(files: dict[str, Path], set_name: str, row_count: int) -> Field | None:
    """Return the attributes, followed by the one-hot encoding of each label column."""
    blocks, names = [], []
    if path := files.get(f"{set_name}_attributes"):
        blocks.append(validate_row_count(path, read_numbers(path), row_count, f"{set_name}s"))
        names += [f"attribute {column}" for column in range(blocks[0].shape[1])]
    if path := files.get(f"{set_name}_labels"):
        labels = validate_row_count(path, read_integers(path), row_count, f"{set_name}s")
        for column, column_labels in enumerate(labels.T):
            codes = range(int(column_labels.min()), int(column_labels.max()) + 1)
            require_memory(5 * row_count * len(codes), f"{path}: one-hot coding of its labels")
            blocks.append(column_labels[:, None] == np.arange(codes.start, codes.stop))
            # Every record stores the vocabulary, so omit the prefix for the usual single column.
            prefix = f"label {column} = " if labels.shape[1] > 1 or len(blocks) > 1 else ""
            names += [f"{prefix}{code}" for code in codes]
    return (
        Field(np.hstack(blocks, dtype=np.float32), set_name, vocabulary=names) if blocks else None
    )


def _read_targets(files: dict[str, Path], graph_count: int, node_count: int) -> dict[str, Field]:
    targets: list[tuple[Path, Array, list[str]]] = []
    if path := files.get("graph_attributes"):
        targets.append((path, read_numbers(path).astype(np.float32), []))
    if path := files.get("graph_labels"):
        labels = read_integers(path)
        classes, codes = np.unique(labels, return_inverse=True)
        targets.append((path, codes.reshape(labels.shape), list(map(str, classes.tolist()))))
    fields = {}
    for name, (path, table, vocabulary) in zip(("y", "graph_label"), targets, strict=False):
        is_per_node = len(table) == node_count != graph_count
        table = table if is_per_node else validate_row_count(path, table, graph_count, "graphs")
        values = table[:, 0] if table.shape[1] == 1 else table
        fields[name] = Field(values, "node" if is_per_node else (), vocabulary=vocabulary)
    return fields
