"""Checked TFRecord storage and a fast PyTorch reader for graph tensors."""

from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

from graphrecord.dataset_io.read.join import Join
from graphrecord.dataset_io.read.reader import Reader
from graphrecord.dataset_io.records import RecordWriter, read_records
from graphrecord.dataset_io.write.writer import Writer
from graphrecord.errors import GraphRecordError
from graphrecord.model import interop
from graphrecord.model.graph import Field, Graph
from graphrecord.torch_internals import register_collation

if TYPE_CHECKING:
    from graphrecord import sampling, transforms
    from graphrecord.convert.job import convert_files
    from graphrecord.convert.protein.writing import write_structure
    from graphrecord.inspection.plot import plot
    from graphrecord.loading.batching.batch import Batch
    from graphrecord.loading.batching.collation import collate
    from graphrecord.loading.dataset import GraphDataset

__all__ = [
    "Batch",
    "Field",
    "Graph",
    "GraphDataset",
    "GraphRecordError",
    "Join",
    "Reader",
    "RecordWriter",
    "Writer",
    "collate",
    "convert_files",
    "plot",
    "read_records",
    "sampling",
    "transforms",
    "write_structure",
]

# Most of these import torch, which takes seconds.
_ON_FIRST_USE = {
    "Batch": "loading.batching.batch",
    "GraphDataset": "loading.dataset",
    "collate": "loading.batching.collation",
    "convert_files": "convert.job",
    "plot": "inspection.plot",
    "write_structure": "convert.protein.writing",
}


def __getattr__(name: str) -> Any:
    if name in ("sampling", "transforms"):
        return import_module(f"{__name__}.{name}")
    if name not in _ON_FIRST_USE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"{__name__}.{_ON_FIRST_USE[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__


def _collate_graphs(graphs: list[Graph], **_: Any) -> Any:
    from graphrecord.loading.batching.collation import collate

    return collate(graphs)


for _library in "dgl", "pyg", "spektral":
    interop.adapters[_library] = partial(import_module, f"{__name__}.adapters.{_library}")
register_collation(Graph, _collate_graphs)
