"""Protein structures as graphs: file -> atom table -> cleaned structure -> features and edges."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, Protocol

from graphrecord.convert.protein.settings import get_stored_options
from graphrecord.convert.protein.source import ProteinSource
from graphrecord.convert.source import Omitted
from graphrecord.dataset_io.read.reader import Reader
from graphrecord.errors import GraphRecordError
from graphrecord.model.graph import Graph, unchecked_graph
from graphrecord.model.schema import Schema
from graphrecord.storage.paths import Sources

if TYPE_CHECKING:
    from graphrecord.convert.protein.structures import Structure

__all__ = ["ProteinSource", "read_graph", "read_graphs", "read_structures"]

type StructureFile = str | os.PathLike[str] | IO[bytes] | IO[str]

_DEFAULT_NAME = "structure"


class _OpenDataset(Protocol):
    """A Reader or a GraphDataset."""

    @property
    def schema(self) -> Schema: ...


class _StructureSource(ProteinSource):
    def convert_structure(self, structure: "Structure") -> "Structure":
        return structure


def read_graphs(
    source: StructureFile,
    *,
    like: Sources | _OpenDataset | None = None,
    name: str | None = None,
    **options: Any,
) -> list[Graph]:
    """Return the graphs that graphrecord-convert builds from one structure file.

    Args:
        source: A path, or a file that is open in binary or text mode.
        like: A converted dataset, by path or opened. The graphs get its options, and those of its
            fields that the converter makes.
        name: The file name that gives an open file's id and format. Defaults to `source.name`.
        **options: The protein options of graphrecord-convert, spelled with underscores, such as
            `nodes="atoms"` or `per_chain=True`. They override those of `like`.
    """
    if like is None:
        return _read_file(ProteinSource(options), source, name)
    schema = like.schema if hasattr(like, "schema") else Reader(like).schema
    if (stored_options := get_stored_options(schema)) is None:
        raise GraphRecordError(
            "like= names a dataset that was not converted from protein structures, or whose files "
            "differ in their options. Pass one of its files, or the options themselves."
        )
    graphs = _read_file(ProteinSource(stored_options | options), source, name)
    return [_select_stored_fields(graph, schema) for graph in graphs]


def read_graph(path: str | os.PathLike[str]) -> Graph:
    """Return the residue graph of the structure file at `path`, built with default options."""
    return read_graphs(path)[0]


def read_structures(source: StructureFile, **options: Any) -> list["Structure"]:
    """Return the cleaned residues and atoms of the file `source`, as NumPy arrays.

    `options` are the same as for `read_graphs`, except that `all_atoms` defaults to true. The
    result has one `Structure` for each graph that `read_graphs` would return.
    """
    return _read_file(_StructureSource({"all_atoms": True, **options}), source)


def _read_file(reader: ProteinSource, source: StructureFile, name: str | None = None) -> list[Any]:
    results: Iterable[Any]
    if isinstance(source, str | os.PathLike):
        if name is not None:
            raise GraphRecordError("name= is for an open file. A path has its own name.")
        results = (result for item in reader.create_items(Path(source)) for result in item.load())
    elif hasattr(source, "read"):
        file_name = name or getattr(source, "name", None)  # It may be a file descriptor.
        data = source.read()
        results = reader.load_bytes(
            file_name if isinstance(file_name, str) and file_name else _DEFAULT_NAME,
            data.encode() if isinstance(data, str) else data,
        )
    else:
        raise GraphRecordError(
            f"source must be a path or an open file, not a {type(source).__name__}. Wrap a file's "
            "content in io.BytesIO."
        )
    return [result for result in results if not isinstance(result, Omitted)]


def _select_stored_fields(graph: Graph, stored: Schema) -> Graph:
    """Return the fields of `graph` that `stored` has, in its order. Labels cannot be recreated."""
    specs = tuple(graph.schema[name] for name in stored if name in graph.schema)
    for spec in specs:
        if spec != stored[spec.name]:
            raise GraphRecordError(
                f"field {spec.name!r} is {stored[spec.name]} in the like= dataset, but the "
                f"converter makes {spec}. Omit like=, and repeat the steps that made that field."
            )
    sets = tuple(name for name in graph.schema.sets if name in stored.sets)
    return unchecked_graph(
        Schema(sets, specs, graph.schema.metadata),
        {name: graph.sizes[name] for name in sets},
        {spec.name: graph[spec.name] for spec in specs},
    )
