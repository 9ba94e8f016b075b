"""Open Graph Benchmark directories of CSV files, read as OGB's PyG datasets read them."""

import csv
import functools
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from graphrecord.convert.source import Item, Option, Source
from graphrecord.convert.sources.packed import split_graphs
from graphrecord.convert.sources.text_tables import (
    get_directory_size,
    is_integer_valued,
    list_directory,
    read_integers,
    read_lines,
    read_numbers,
    validate_row_count,
)
from graphrecord.errors import GraphRecordError, validate_choice
from graphrecord.model.arrays import Array
from graphrecord.model.graph import Field, Graph
from graphrecord.storage.entries import Entry

# The files do not record whether edges are undirected. OGB looks this up by dataset name, and a
# directory has either that name or the name of the download.
_UNDIRECTED = re.compile(
    r"ogbg.mol\w+|(ogb..)?(ppa|collab|ddi|proteins|products)|ppassoc|ogbg_ppi_medium|bace|bbbp"
    r"|clintox|muv|pcba|sider|tox21|toxcast|hiv|esol|freesolv|lipophilicity|chembl"
)
_DIRECTED = re.compile(r"(ogb..)?(code2|citation2|wikikg2|biokg|arxiv|mag)|(citation|wikikg)-v2")
_REGRESSION = re.compile(r"(ogbg.mol)?(esol|freesolv|lipo|lipophilicity)")
_SPLITS = ("train", "valid", "test", "none")


class OGBDirectories(Source):
    title = "OGB datasets"
    expected_inputs = "OGB directories (raw/edge.csv.gz, raw/num-node-list.csv.gz)"
    options = (
        Option(
            "inverse_edges",
            "add each edge's reverse (default: as OGB does for a directory of this name)",
            choices=("yes", "no"),
        ),
    )

    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__(settings)
        validate_choice(
            "inverse_edges", settings["inverse_edges"], (None, "yes", "no", True, False)
        )

    @classmethod
    def accepts_path(cls, path: Entry) -> bool:
        return _find_raw_directory(path) is not None

    def create_items(self, path: Path) -> Iterable[Item]:
        raw_directory = _find_raw_directory(path) or path
        load = functools.partial(_read_graphs, raw_directory, self.settings["inverse_edges"])
        return [Item(str(raw_directory), get_directory_size(raw_directory), load)]


def _find_raw_directory[AnyPath: (Path, Entry)](path: AnyPath) -> AnyPath | None:
    marker_files = {"num-node-list.csv", "num-node-dict.csv"}
    return next(
        (
            candidate
            for candidate in (path, path / "raw")
            if marker_files & list_directory(candidate).keys()
        ),
        None,
    )


def _read_graphs(raw_directory: Path, inverse_edges: str | bool | None) -> Iterator[Graph]:
    root = (
        raw_directory.resolve().parent
        if raw_directory.resolve().name == "raw"
        else raw_directory.resolve()
    )
    name = root.name.lower()
    is_known_name = _UNDIRECTED.fullmatch(name) or _DIRECTED.fullmatch(name)
    if inverse_edges is None:
        if not is_known_name:
            raise GraphRecordError(
                f"{raw_directory}: OGB stores an undirected edge once, and {root.name!r} is not a "
                "name that shows whether these are undirected. Pass --inverse-edges yes or no."
            )
        inverse_edges = bool(_UNDIRECTED.fullmatch(name))
    task_type = (
        "regression" if _REGRESSION.fullmatch(name) else "classification" if is_known_name else None
    )
    dataset = _OGBDataset(raw_directory, root, inverse_edges in ("yes", True), task_type)
    return split_graphs(str(raw_directory), dataset.graph_count, dataset.fields, dataset.set_sizes)


class _OGBDataset:
    """The fields of all graphs, concatenated."""

    def __init__(
        self, raw_directory: Path, root: Path, add_inverse_edges: bool, task_type: str | None
    ) -> None:
        self._add_inverse_edges, self._task_type = add_inverse_edges, task_type
        self.fields: dict[str, Field] = {}
        self.set_sizes: dict[str, Array] = {}
        self.graph_count = -1
        files = list_directory(raw_directory)
        if "num-node-dict.csv" in files:
            self._add_heterogeneous_fields(raw_directory, root)
        else:
            self._add_set_sizes("node", files["num-node-list.csv"])
            self._add_nodes(raw_directory, "node", "")
            self._add_edges(raw_directory, "edge", ("node", "node"), "")
            if path := files.get("node-label.csv"):
                self.fields["y"] = Field(self._read_labels(path, "node"), "node")
                self._add_splits(root, "", "node", "")
        if path := files.get("graph-label.csv"):
            self._add_graph_labels(path)
            self._add_splits(root, "", None, "")

    def _add_heterogeneous_fields(self, raw_directory: Path, root: Path) -> None:
        path = _require_file(raw_directory, "num-node-dict.csv")
        node_types, table = _read_csv_rows(path)[0], read_integers(path)
        if table.shape[1] != len(node_types):
            raise GraphRecordError(f"{path}: expected a count for each of {node_types}.")
        for name, counts in zip(node_types, table.T, strict=True):
            self._add_set_sizes(name, path, counts)
            self._add_nodes(raw_directory / "node-feat" / name, name, f"{name}.")
            if labels := list_directory(raw_directory / "node-label" / name).get("node-label.csv"):
                self.fields[f"{name}.y"] = Field(self._read_labels(labels, name), name)
                self._add_splits(root, name, name, f"{name}.")
        path = _require_file(raw_directory, "triplet-type-list.csv")
        for triplet in sorted(_read_csv_rows(path)):
            if len(triplet) != 3 or not {triplet[0], triplet[2]} <= set(node_types):
                raise GraphRecordError(f"{path}: {triplet} is not a relation between {node_types}.")
            set_name, endpoint_sets = "__".join(triplet), (triplet[0], triplet[2])
            if self._add_inverse_edges and endpoint_sets[0] != endpoint_sets[1]:
                raise GraphRecordError(f"{path}: {triplet} joins two types, so has no inverse.")
            self._add_edges(
                raw_directory / "relations" / "___".join(triplet),
                set_name,
                endpoint_sets,
                f"{set_name}.",
            )

    def _add_set_sizes(self, set_name: str, path: Path, sizes: Array | None = None) -> None:
        counts = read_integers(path, 1)[:, 0] if sizes is None else sizes
        if not len(counts) or counts.min() < 0:
            raise GraphRecordError(f"{path}: expected a count of 0 or more for each graph.")
        self.graph_count = len(counts) if self.graph_count < 0 else self.graph_count
        self.set_sizes[set_name] = validate_row_count(path, counts, self.graph_count, "graphs")

    def _get_row_count(self, set_name: str | None) -> int:
        return int(self.set_sizes[set_name].sum()) if set_name else self.graph_count

    def _validate_rows(self, path: Path, table: Array, set_name: str | None) -> Array:
        return validate_row_count(
            path,
            table,
            self._get_row_count(set_name),
            f"in set {set_name!r}" if set_name else "graphs",
        )

    def _read_features(
        self, directory: Path, file_prefix: str, set_name: str, main_field: str
    ) -> dict[str, Array]:
        names = {f"{file_prefix}-feat.csv": main_field} | (
            {"species.csv": "node_species"} if main_field == "x" else {}
        )
        features = {}
        for name, path in list_directory(directory).items():
            if name in names or re.fullmatch(rf"{file_prefix}_.*\.csv", name):
                table = self._validate_rows(path, read_numbers(path), set_name)
                key = names.get(name, name.removesuffix(".csv"))
                features[key] = table if table.dtype.kind == "i" else table.astype(np.float32)
        return features

    def _add_nodes(self, directory: Path, set_name: str, prefix: str) -> None:
        for name, table in self._read_features(directory, "node", set_name, "x").items():
            self.fields[prefix + name] = Field(table, set_name)

    def _add_edges(
        self, directory: Path, set_name: str, endpoint_sets: tuple[str, str], prefix: str
    ) -> None:
        self._add_set_sizes(set_name, _require_file(directory, "num-edge-list.csv"))
        path = _require_file(directory, "edge.csv")
        edges = self._validate_rows(path, read_integers(path, 2), set_name)
        features = self._read_features(directory, "edge", set_name, "edge_attr")
        if self._add_inverse_edges:
            edges = np.hstack([edges, edges[:, ::-1]]).reshape(-1, 2)
            features = {name: table.repeat(2, 0) for name, table in features.items()}
            self.set_sizes[set_name] = 2 * self.set_sizes[set_name]
        self.fields[f"{prefix}edge_index"] = Field(edges.T, (None, set_name), endpoint_sets)
        self.fields |= {prefix + name: Field(table, set_name) for name, table in features.items()}

    def _read_labels(self, path: Path, set_name: str | None) -> Array:
        """Read labels. An empty cell is a missing label for that task, which OGB stores as NaN."""
        table = read_numbers(path, allow_missing=True)
        nonempty_rows = table[~np.isnan(table).all(1)]  # Rows with only separators may be padding.
        table = self._validate_rows(
            path,
            nonempty_rows if len(nonempty_rows) == self._get_row_count(set_name) else table,
            set_name,
        )
        has_integer_labels = (
            is_integer_valued(table).all() if self._task_type else table.dtype.kind == "i"
        )
        return table.astype(
            np.int64 if has_integer_labels and self._task_type != "regression" else np.float32
        )

    def _add_graph_labels(self, path: Path) -> None:
        if "node_dfs_order" not in self.fields:
            self.fields["y"] = Field(self._read_labels(path, None))
            return
        # In ogbg-code2, the label is the list of words in a method name.
        labels = [row[0].split(" ") for row in _read_csv_rows(path)]
        self._add_set_sizes("y.words", path, np.array(list(map(len, labels))))
        self.fields["y"] = Field([word for label in labels for word in label], "y.words")

    def _add_splits(self, root: Path, subdirectory: str, set_name: str | None, prefix: str) -> None:
        row_count = self._get_row_count(set_name)
        schemes = {
            n: list_directory(path / subdirectory)
            for n, path in list_directory(root / "split").items()
        }
        schemes = {name: files for name, files in schemes.items() if "train.csv" in files}
        for scheme, files in schemes.items():
            codes = np.full(row_count, _SPLITS.index("none"), np.int8)
            for code, split in enumerate(_SPLITS):
                if path := files.get(f"{split}.csv"):
                    rows = read_integers(path, 1)[:, 0]
                    if ((rows < 0) | (rows >= row_count)).any() or (codes[rows] < code).any():
                        raise GraphRecordError(
                            f"{path}: a row is outside 0 to {row_count - 1:,} or in another split."
                        )
                    codes[rows] = code
            name = "split" if len(schemes) == 1 else f"split_{scheme}"
            self.fields[prefix + name] = Field(codes, set_name or (), vocabulary=_SPLITS)


def _require_file(directory: Path, name: str) -> Path:
    if path := list_directory(directory).get(name):
        return path
    raise GraphRecordError(f"{directory}: {name}.gz is missing. Download the dataset again.")


def _read_csv_rows(path: Path) -> list[list[str]]:
    if rows := [row for row in csv.reader(read_lines(path), skipinitialspace=True) if row]:
        return rows
    raise GraphRecordError(f"{path}: it is empty.")
