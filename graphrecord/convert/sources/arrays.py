"""NumPy files: one graph each, or many graphs stacked or concatenated along the first axis."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from graphrecord.convert.source import Item, Option, Source, get_file_id
from graphrecord.convert.sources.array_files import DEFAULT_ARRAY_NAME, LazyArrays, list_npy_files
from graphrecord.errors import GraphRecordError, validate_choice
from graphrecord.model.graph import Field, Graph
from graphrecord.model.values import is_sparse
from graphrecord.storage.entries import Entry
from graphrecord.system.limits import require_memory

_ITEM_BYTES = 4 << 20
_ARRAY_DIRECTORY_EXTENSIONS = (".npy", ".txt", ".md", ".json", ".csv", ".tsv", "")
_FIELD_ROLES = {
    "node_array": "an array with one row per node",
    "edge_array": "an array with one row per edge, or [N, N, ...] with a dense --adjacency",
    "pair_array": "an [N, N, ...] array, kept dense",
    "graph_array": "an array with one value for the whole graph",
    "ignore_array": "an array to skip",
}
_SINGLE_ROLES = {
    "adjacency": "the [N, N] array or CSR matrix whose nonzero entries are the edges",
    "edge_index": "the [2, E] array of sources and targets",
    "edge_list": "the [E, 2] array with one row per edge",
    "node_count": "the array of each graph's number of nodes, or its node mask",
}
# Minimum `ndim` of a single graph's array, by role.
_MIN_NDIM = {"node_array": 1, "edge_array": 1, "graph_array": 0, "node_count": 0}
_NODE_ROLES = ("node_array", "pair_array", "adjacency")
_CONNECTIVITY_ROLES = ("adjacency", "edge_index", "edge_list")
# The array names of cora.npz and similar citation datasets.
_CITATION_ROLES = {
    "adj": ("adjacency", ""),
    "adj_matrix": ("adjacency", ""),
    "attr": ("node_array", "x"),
    "attr_matrix": ("node_array", "x"),
    "labels": ("node_array", "y"),
    "node_names": ("node_array", "node_names"),
    "class_names": ("vocabulary", "y"),
    "attr_names": ("vocabulary", "x"),
}


class _ArrayBinding(NamedTuple):
    array: str
    role: str
    field: str


class ArrayFiles(Source):
    title = "NumPy arrays"
    expected_inputs = "NumPy files (.npz, .npy)"
    options = (
        *[
            Option(n, text, repeated=True, metavar="[FIELD=]NAME")
            for n, text in _FIELD_ROLES.items()
        ],
        *[Option(name, text, metavar="NAME") for name, text in _SINGLE_ROLES.items()],
        Option("stacked", "the arrays contain multiple graphs", False),
        Option("unpickle_arrays", "unpickle object arrays, which can run arbitrary code", False),
    )

    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__(settings)
        for flag in "stacked", "unpickle_arrays":
            validate_choice(flag, settings[flag], (True, False))
        if sum(bool(settings[role]) for role in _CONNECTIVITY_ROLES) > 1:
            raise GraphRecordError("Pass only one of --adjacency, --edge-index and --edge-list.")
        self._bindings = [
            _ArrayBinding(settings[role], role, "") for role in _SINGLE_ROLES if settings[role]
        ]
        for role in _FIELD_ROLES:
            specs = settings[role] or ()
            for spec in [specs] if isinstance(specs, str) else specs:
                field, _, array = str(spec).rpartition("=")
                self._bindings.append(_ArrayBinding(array, role, field or array))
        fields = [
            binding.field
            for binding in self._bindings
            if binding.field and binding.role != "ignore_array"
        ]
        if len(set(fields)) < len(fields):
            raise GraphRecordError(f"Two arrays have one field name: {fields}. Use FIELD=NAME.")

    @classmethod
    def accepts_path(cls, path: Entry) -> bool:
        if not path.is_dir():
            return path.suffix.lower() in (".npz", ".npy")
        entries = [entry for entry in path.iterdir() if not entry.name.startswith(".")]
        is_array_directory = all(
            e.suffix.lower() in _ARRAY_DIRECTORY_EXTENSIONS and not e.is_dir() for e in entries
        )
        return is_array_directory and bool(list_npy_files(path))

    def create_items(self, path: Path) -> Iterable[Item]:
        files = list_npy_files(path) if path.is_dir() else [path]
        if path.is_dir() and {binding.array for binding in self._bindings} == {DEFAULT_ARRAY_NAME}:
            return [item for file in files for item in self.create_items(file)]
        total_bytes = sum(file.stat().st_size for file in files)
        graph_count = self._count_mapped_graphs(path) if total_bytes > _ITEM_BYTES else 0
        if not graph_count:
            return [
                Item(
                    str(path), total_bytes, functools.partial(self._read_graphs, path, slice(None))
                )
            ]
        graphs_per_item = max(1, graph_count * _ITEM_BYTES // total_bytes)
        return [
            Item(
                f"{path}, graphs {start:,} to {min(start + graphs_per_item, graph_count) - 1:,}",
                total_bytes * graphs_per_item // graph_count,
                functools.partial(self._read_graphs, path, slice(start, start + graphs_per_item)),
            )
            for start in range(0, graph_count, graphs_per_item)
        ]

    def _count_mapped_graphs(self, path: Path) -> int:
        """Return the number of stacked graphs if they can be read in slices, otherwise 0."""
        try:
            arrays = LazyArrays(path, self.settings["unpickle_arrays"])
            is_splittable = self.settings["stacked"] and arrays.is_mapped
            return _unstack_arrays(self._load_arrays(arrays))[0] if is_splittable else 0
        except GraphRecordError:
            return 0  # The error is reported when the single item is loaded.

    def _load_arrays(self, arrays: LazyArrays) -> dict[_ArrayBinding, Any]:
        bindings = self._bindings
        if all(binding.role == "ignore_array" for binding in bindings) and arrays.has_matrix(
            "adj", "adj_matrix"
        ):
            unbound_names = [
                n for n in arrays.names if n not in [binding.array for binding in bindings]
            ]
            bindings = bindings + [
                _ArrayBinding(n, *role) for n, role in _CITATION_ROLES.items() if n in unbound_names
            ]
        if unassigned := [
            name for name in arrays.names if name not in [binding.array for binding in bindings]
        ]:
            raise GraphRecordError(
                f"specify the role of the arrays {unassigned} with --node-array, --adjacency, "
                "--edge-index, --edge-list, --edge-array, --pair-array, --graph-array or "
                "--ignore-array. Add --stacked if they contain multiple graphs."
            )
        return {
            binding: arrays[binding.array] for binding in bindings if binding.role != "ignore_array"
        }

    def _read_graphs(self, path: Path, graph_slice: slice) -> Iterator[Graph]:
        location = str(path)
        try:
            arrays = self._load_arrays(LazyArrays(path, self.settings["unpickle_arrays"]))
            if not self.settings["stacked"]:
                yield _build_graph(arrays, {"id": get_file_id(path)})
                return
            graph_count, getters = _unstack_arrays(arrays)
            for graph_index in range(graph_count)[graph_slice]:
                location = f"{path}: graph {graph_index:,}"
                yield _build_graph(
                    {binding: getter(graph_index) for binding, getter in getters.items()}, {}
                )
        except GraphRecordError as error:
            raise GraphRecordError(f"{location}: {error}") from None


def _unstack_arrays(
    arrays: dict[_ArrayBinding, Any],
) -> tuple[int, dict[_ArrayBinding, Callable[[int], Any]]]:
    """Return the graph count, and for each array a function from graph index to its slice."""
    node_offsets = _get_node_offsets(arrays)
    shared = _find_shared_arrays(arrays) if node_offsets is None else []
    getters: dict[_ArrayBinding, Callable[[int], Any]] = {}
    row_counts = set()
    for binding, array in arrays.items():
        if node_offsets is not None and binding.role == "node_array":
            getters[binding] = functools.partial(_slice_rows, array, node_offsets)
        elif binding in shared or (binding.role == "graph_array" and not array.ndim):
            getters[binding] = functools.partial(
                _get_shared_array, _normalize_array(binding, array)
            )
        else:
            row_counts.add(len(array) if _may_be_stacked(binding, array) else 0)
            if node_offsets is None or binding.role != "node_count":
                getters[binding] = array.__getitem__
    if len(row_counts) != 1 or not min(row_counts):
        shapes = {binding.array: list(array.shape) for binding, array in arrays.items()}
        raise GraphRecordError(
            f"--stacked requires one row per graph, but the shapes are {shapes}. Node arrays may "
            "instead be shared by all graphs, or have as many rows as the sum of --node-count."
        )
    return min(row_counts), getters


def _slice_rows(array: Any, node_offsets: Any, graph_index: int) -> Any:
    return array[node_offsets[graph_index] : node_offsets[graph_index + 1]]


def _get_shared_array(array: Any, graph_index: int) -> Any:
    return array


def _may_be_stacked(binding: _ArrayBinding, array: Any) -> bool:
    extra_axes = array.ndim - _MIN_NDIM.get(binding.role, 2)
    return bool(array.ndim and not is_sparse(array) and (extra_axes > 0 or array.dtype == object))


def _get_node_offsets(arrays: dict[_ArrayBinding, Any]) -> Any:
    """Return each graph's first node offset if the node arrays are concatenated, otherwise None."""
    node_counts = next(
        (array for binding, array in arrays.items() if binding.role == "node_count"), None
    )
    node_arrays = {
        binding: array for binding, array in arrays.items() if binding.role == "node_array"
    }
    if (
        not node_arrays
        or node_counts is None
        or node_counts.shape[1:] not in ((), (1,))
        or not node_counts.ndim
    ):
        return None
    if node_counts.dtype.kind not in "iu" or node_counts.min(initial=0) < 0:
        return None
    node_offsets = np.append(0, node_counts.cumsum(dtype=np.int64))
    if any(array.shape[:1] != (node_offsets[-1],) for array in node_arrays.values()):
        return None
    # If the node and graph counts are equal, only an array without an extra axis rules out padding.
    is_padded = node_offsets[-1] == len(node_counts) and all(
        map(_may_be_stacked, node_arrays, node_arrays.values())
    )
    return None if is_padded else node_offsets


def _find_shared_arrays(arrays: dict[_ArrayBinding, Any]) -> list[_ArrayBinding]:
    """Return the arrays shared by all graphs, such as the elements of a trajectory's atoms.

    Each has the shape of one graph's array, with as many nodes as the stacked arrays have.
    """
    node_arrays = {b: a for b, a in arrays.items() if b.role in _NODE_ROLES}
    stacked_arrays = [a for b, a in node_arrays.items() if _may_be_stacked(b, a) and a.ndim > 1]
    if not stacked_arrays:
        return []
    graph_count, node_count = max(stacked_arrays, key=np.ndim).shape[:2]
    shared = [
        binding
        for binding, array in node_arrays.items()
        if array.shape[:1] == (node_count,)
        and array.dtype != object
        and not (_may_be_stacked(binding, array) and array.shape[:2] == (graph_count, node_count))
    ]
    connectivity = [
        b for b, a in arrays.items() if b.role in _CONNECTIVITY_ROLES and not _may_be_stacked(b, a)
    ]
    edge_bindings = [
        binding
        for binding, array in arrays.items()
        if binding.role == "edge_array"
        and not (_may_be_stacked(binding, array) and len(array) == graph_count)
    ]
    return shared + connectivity + (edge_bindings if connectivity else [])


def _build_graph(arrays: dict[_ArrayBinding, Any], context: dict[str, Any]) -> Graph:
    roles: dict[str, dict[str, Any]] = {role: {} for role in (*_FIELD_ROLES, *_SINGLE_ROLES)}
    vocabularies = {
        b.field: list(map(str, a.tolist())) for b, a in arrays.items() if b.role == "vocabulary"
    }
    for binding, value in arrays.items():
        if binding.role != "vocabulary":
            roles[binding.role][binding.field] = _normalize_array(binding, value)
    nodes, edges, pairs = roles["node_array"], roles["edge_array"], roles["pair_array"]
    adjacency, edge_index = roles["adjacency"].get(""), roles["edge_index"].get("")
    if roles["edge_list"]:
        edge_index = np.transpose(roles["edge_list"][""])
    node_indices = _get_node_indices(roles["node_count"].get(""))
    node_count = None
    weights: dict[str, Any] = {}
    if adjacency is not None:
        edge_index, node_count, weights = _adjacency_to_edges(adjacency)
        for name, value in {} if is_sparse(adjacency) else edges.items():
            if getattr(value, "shape", ())[:2] != (node_count, node_count):
                raise GraphRecordError(f"with a dense adjacency, {name!r} must be [N, N, ...].")
            edges[name] = value[edge_index[0], edge_index[1]]
    elif edge_index is not None:
        if np.ndim(edge_index) != 2 or len(edge_index) != 2 or edge_index.dtype.kind not in "iu":
            raise GraphRecordError("--edge-index takes integers [2, E], and --edge-list [E, 2].")
        if not nodes and not pairs:
            used_nodes = (
                edge_index.ravel() if node_indices is None else np.append(edge_index, node_indices)
            )
            node_count = int(used_nodes.max()) + 1 if used_nodes.size else 0
    nodes = {
        name: Field(value, vocabulary=vocabularies.get(name, ())) for name, value in nodes.items()
    }
    graph = Graph(
        nodes, edge_index, weights | edges, pairs, context | roles["graph_array"], node_count
    )
    return graph if node_indices is None else graph.subgraph(node_indices)


def _normalize_array(binding: _ArrayBinding, value: Any) -> Any:
    """Unbox object arrays and densify sparse features."""
    if isinstance(value, np.ndarray) and value.dtype == object:
        value = value.tolist()
    if isinstance(value, list) and len(set(map(np.shape, value))) == 1:
        value = np.array(value)
    if is_sparse(value) and binding.role != "adjacency":
        require_memory(math.prod(value.shape) * value.dtype.itemsize, f"dense {binding.array!r}")
        return value.toarray()
    return value


def _adjacency_to_edges(adjacency: Any) -> tuple[Any, int, dict[str, Any]]:
    """Return the edge index in row-major order, the node count and the edge weight field."""
    shape: Any = getattr(adjacency, "shape", ())
    if len(shape) != 2 or shape[0] != shape[1]:
        raise GraphRecordError(
            f"the adjacency has shape {list(shape)}, and must be [N, N]. Add --stacked if it "
            "contains multiple graphs, or use --pair-array if it has channels."
        )
    if is_sparse(adjacency):
        entries = adjacency.tocoo()
        is_nonzero = entries.data != 0
        edge_index = np.array([entries.row, entries.col])[:, is_nonzero]
        weights = entries.data[is_nonzero]
    else:
        edge_index, weights = np.array(adjacency.nonzero()), adjacency[adjacency != 0]
    return edge_index.astype(np.int64), shape[0], {"edge_weight": weights}


def _get_node_indices(count_or_mask: Any) -> Any:
    if count_or_mask is None:
        return None
    count_or_mask = np.asarray(count_or_mask)
    if (
        count_or_mask.ndim == 1
        and count_or_mask.dtype.kind in "biuf"
        and np.isin(count_or_mask, (0, 1)).all()
    ):
        return np.flatnonzero(count_or_mask)
    if count_or_mask.size != 1 or count_or_mask.dtype.kind not in "iu" or count_or_mask.item() < 0:
        raise GraphRecordError(
            "--node-count must name an integer or a mask for each graph. Add --stacked if the "
            "arrays contain multiple graphs."
        )
    require_memory(8 * count_or_mask.item(), "--node-count")
    return np.arange(count_or_mask.item())
