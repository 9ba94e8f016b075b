"""PyG graphs saved with `torch.save`."""

import functools
import pickle
import re
from collections.abc import Iterable, Iterator, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

from graphrecord.adapters.common import SetOptionError
from graphrecord.convert.source import Item, Option, Source, get_file_id
from graphrecord.errors import GraphRecordError, escape_unprintable, import_extra, validate_choice
from graphrecord.model.arrays import to_numpy
from graphrecord.model.graph import Field, Graph, unchecked_graph
from graphrecord.storage.entries import Entry

_NON_GRAPH_FILES = ("pre_transform.pt", "pre_filter.pt")  # PyG puts these in processed/.


class PygFiles(Source):
    title = "PyG files"
    expected_inputs = "PyG files (.pt)"
    options = (
        Option(
            "pyg_over",
            "the set that an attribute's rows belong to, if ambiguous: node, edge or graph",
            repeated=True,
            metavar="NAME=SET",
        ),
        Option(
            "pyg_into",
            "the set that an attribute's values index, such as node, or none",
            repeated=True,
            metavar="NAME=SET",
        ),
        Option("unpickle_torch", "fully unpickle .pt files, which can run arbitrary code", False),
    )

    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__(settings)
        validate_choice("unpickle_torch", settings["unpickle_torch"], (True, False))
        self._over = _parse_set_option(settings, "pyg_over")
        self._into = _parse_set_option(settings, "pyg_into")

    @classmethod
    def accepts_path(cls, path: Entry) -> bool:
        return path.suffix.lower() == ".pt" and path.name not in _NON_GRAPH_FILES and path.is_file()

    def create_items(self, path: Path) -> Iterable[Item]:
        return [Item(str(path), path.stat().st_size, functools.partial(self._read_graphs, path))]

    def _read_graphs(self, path: Path) -> Iterator[Graph]:
        try:
            saved = _load_torch_file(path, self.settings["unpickle_torch"])
            is_single_graph = hasattr(saved, "stores") and not hasattr(saved, "to_data_list")
            dataset = [saved] if is_single_graph else _to_dataset(saved)
            for graph in Graph.from_pyg_dataset(dataset, over=self._over, into=self._into):
                values = {name: to_numpy(value) for name, value in graph.items()}
                numpy_graph = unchecked_graph(graph.schema, graph.sizes, values)
                yield (
                    numpy_graph.replace(id=Field(get_file_id(path)))
                    if is_single_graph and "id" not in values
                    else numpy_graph
                )
        except GraphRecordError as error:
            hint = " Here, over= is --pyg-over NAME=SET and into= is --pyg-into NAME=SET."
            advice = hint if isinstance(error, SetOptionError) else ""
            raise GraphRecordError(f"{path}: {error}{advice}") from None


def _parse_set_option(settings: Mapping[str, Any], option: str) -> dict[str, Any]:
    specs, sets_by_name = settings[option] or (), {}
    if isinstance(specs, Mapping):
        return dict(specs)
    for text in [specs] if isinstance(specs, str) else specs:
        name, _, sets = str(text).partition("=")
        if not sets:
            raise GraphRecordError(f"{option} takes NAME=SET, such as y=node, not {text!r}.")
        sets_by_name[name] = () if sets in ("graph", "none") else tuple(sets.split(","))
    return sets_by_name


def _load_torch_file(path: Path, allow_pickle: bool) -> Any:
    import torch

    pyg = import_extra("torch_geometric.data", "pyg")
    storage, attributes = pyg.storage, (pyg.data.DataEdgeAttr, pyg.data.DataTensorAttr)
    # PyG registers Data and HeteroData as safe, but not the plain containers inside them.
    stores = storage.BaseStorage, storage.GlobalStorage, storage.NodeStorage, storage.EdgeStorage
    try:
        if allow_pickle:
            return torch.load(path, map_location="cpu", weights_only=False)
        with torch.serialization.safe_globals([*stores, *attributes]):
            return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # Unpickling can raise any exception type.
        # torch reports an I/O error as a corrupt file, so read the file to raise the real OSError.
        with path.open("rb") as file:
            while file.read(1 << 20):
                pass
        rejected_global = re.search(r"GLOBAL (\S+)", str(error))
        if isinstance(error, pickle.UnpicklingError) and rejected_global:
            raise GraphRecordError(
                f"loading it would run {escape_unprintable(rejected_global[1])}. If you trust "
                "the file, pass --unpickle-torch."
            ) from None
        cause = escape_unprintable(
            str(error).strip().rpartition("WeightsUnpickler error:")[2].strip()[:120]
        )
        raise GraphRecordError(f"torch cannot load it ({type(error).__name__}: {cause}).") from None


def _to_dataset(saved: Any) -> Any:
    pyg = import_module("torch_geometric.data")
    graph_types = pyg.Data, pyg.HeteroData
    if isinstance(saved, pyg.Dataset):
        return saved
    if hasattr(saved, "to_data_list"):
        return saved.to_data_list()
    if isinstance(saved, list | tuple) and saved:
        if all(isinstance(item, graph_types) for item in saved):
            return saved
        if len(saved) > 1 and isinstance(saved[1], dict | None):  # (data, slices, ...)
            data, slices = saved[:2]
            if isinstance(data, dict):
                data_type: Any = saved[-1] if isinstance(saved[-1], type) else pyg.Data
                data = data_type.from_dict(data) if issubclass(data_type, graph_types) else None
            if isinstance(data, graph_types):
                dataset = pyg.InMemoryDataset()
                dataset._data, dataset.slices = data, slices
                return dataset
    raise GraphRecordError(
        f"it contains a {type(saved).__name__}, not a Data, a list of them or a saved dataset."
    )
