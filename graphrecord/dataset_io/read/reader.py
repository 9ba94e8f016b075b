"""Random access to stored graphs."""

import contextlib
import functools
import operator
import sys
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, SupportsIndex, overload

import numpy as np

from graphrecord.dataset_io.read.catalog import Catalog, describe_files
from graphrecord.dataset_io.read.catalog_factory import open_catalog
from graphrecord.dataset_io.read.keys import (
    KeyIndex,
    encode_key,
    has_key,
    make_ambiguous_id_error,
    read_ids,
)
from graphrecord.dataset_io.read.lazy_graph import LazyGraph
from graphrecord.dataset_io.read.read_ahead import (
    iter_prefetched_positions,
    prefetch_graphs,
)
from graphrecord.dataset_io.read.sequential import iter_stored_graphs
from graphrecord.errors import (
    DataCorruptionError,
    GraphRecordError,
    escape_unprintable,
)
from graphrecord.format.index_columns import MAX_INDEXED_TEXT_BYTES, is_single_valued, to_flat_array
from graphrecord.model.arrays import Array
from graphrecord.model.graph import Graph
from graphrecord.model.schema import Schema
from graphrecord.storage.locations import StorageOptions
from graphrecord.storage.paths import PathLike, Sources
from graphrecord.torch_internals import register_pending_collations

_MAX_REPR_CHARACTERS = 200  # Characters of field names in a repr.


class Reader(Sequence[Graph]):
    """Random access to stored graphs, which have writable NumPy arrays.

    `source` is a file, directory, glob, URL or list of them. An integer key is a position, and a
    string key is an id. `fields` names the only fields to read, and `join` adds fields by id: see
    `Join`. With `on_error="skip"`, opening and iterating log and skip corrupt records, but indexing
    a corrupt graph raises. External Examples are read without conversion; `features` maps a feature
    to its type and shape, such as "float32[node, 3]", and `schema` names a TF-GNN schema, meta.json
    or metadata.json that is not beside the data. `storage_options` go to fsspec.
    """

    def __init__(
        self,
        source: Sources,
        *,
        fields: Iterable[str] | None = None,
        join: Any = None,
        on_error: str = "raise",
        features: Mapping[str, Any] | None = None,
        schema: PathLike | None = None,
        storage_options: StorageOptions = None,
    ) -> None:
        names = None if fields is None else [fields] if isinstance(fields, str) else list(fields)
        self._full_catalog = open_catalog(
            source, on_error, features, storage_options, schema, fields=names, join=join
        )
        self._catalog = self._full_catalog if names is None else self._full_catalog.select(names)
        self._graph_count = len(self._catalog)
        self._skip_corrupt = on_error == "skip"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_ids"}

    @property
    def schema(self) -> Schema:
        return self._catalog.schema

    @property
    def sizes(self) -> dict[str, Array]:
        """For each set, its size in each graph. Native files store this in their index."""
        return {name: sizes.astype(np.int64) for name, sizes in self._catalog.sizes.items()}

    def __len__(self) -> int:
        return self._graph_count

    @functools.cached_property
    def _ids(self) -> KeyIndex:
        return KeyIndex(read_ids(self._full_catalog, self._skip_corrupt))

    def _resolve_position(self, key: SupportsIndex | str | bytes) -> int:
        if isinstance(key, str | bytes):
            if len(rows := self._ids.find_rows(encode_key(key))) > 1:
                raise make_ambiguous_id_error(key, rows)
            if not rows:
                raise KeyError(f"No graph has the id {key!r}.")
            return rows[0]
        position, graph_count = operator.index(key), self._graph_count
        if not -graph_count <= position < graph_count:
            raise IndexError(f"There is no graph {position:,} among {graph_count:,}.")
        return position % graph_count

    @overload
    def __getitem__(self, key: SupportsIndex | str | bytes) -> Graph: ...

    @overload
    def __getitem__(self, key: slice) -> list[Graph]: ...

    def __getitem__(self, key: SupportsIndex | str | bytes | slice) -> Graph | list[Graph]:
        if type(key) is int and 0 <= key < self._graph_count:
            return self._catalog.read_graph(key)
        if isinstance(key, slice):
            positions = iter_prefetched_positions(self._catalog, range(self._graph_count)[key])
            return list(map(self._catalog.read_graph, positions))
        return self._catalog.read_graph(self._resolve_position(key))

    @property
    def __getitems__(self) -> Callable[[Sequence[Any]], list[Graph]] | None:
        """The function with which a DataLoader fetches a batch. If None, it indexes each graph.

        It must not bypass the `__getitem__` of a subclass, or of a wrapper whose `__getattr__`
        forwards to this Reader.
        """
        register_pending_collations()
        is_forwarded = sys._getframe(1).f_code.co_name in ("__getattr__", "__getattribute__")
        return None if is_forwarded or self._overrides_getitem() else self._fetch_batch

    def _fetch_batch(self, keys: Sequence[Any]) -> list[Graph]:
        catalog, graph_count = self._catalog, self._graph_count
        positions = [
            key if type(key) is int and 0 <= key < graph_count else self._resolve_position(key)
            for key in keys
        ]
        prefetch_graphs(catalog, np.array(positions, np.int64))
        if not self._skip_corrupt:
            return [LazyGraph(catalog, position) for position in positions]
        if graphs := list(filter(None, map(catalog.try_read_graph, positions))):
            return graphs
        raise GraphRecordError(
            "Every graph of this batch is corrupt, and a DataLoader cannot skip a batch of a "
            "Reader. Use GraphDataset, or run graphrecord-verify on the data."
        )

    def _overrides_getitem(self) -> bool:
        """Return whether a subclass overrides `__getitem__`."""
        return type(self).__getitem__ is not Reader.__getitem__

    def __contains__(self, item: object) -> bool:
        if not isinstance(item, str | bytes):
            return super().__contains__(item)
        if not has_key(self._full_catalog, "id"):
            return False
        if self._overrides_getitem():
            ids = (np.asarray(graph["id"], object).item() for graph in self)
            return encode_key(item) in map(encode_key, ids)
        return bool(self._ids.find_rows(encode_key(item)))

    def __iter__(self) -> Iterator[Graph]:
        if self._overrides_getitem():
            return (self[position] for position in range(len(self)))
        return iter_stored_graphs(self._catalog, self._skip_corrupt)

    def column(self, name: str) -> Any:
        """Return field `name` of every graph: an array for a numeric context field, else a list."""
        with _require_all_graphs():
            return self._catalog.read_column(name)

    def table(self) -> dict[str, Array]:
        """Return a flat array for each single-valued number and short string, one row per graph.

        The result also has `num_nodes`, `num_edges` and `file`. The indexes hold all of this, so no
        record is read.
        """
        with _require_all_graphs():
            return _build_table(self._catalog)

    def __repr__(self) -> str:
        location = describe_files(self._full_catalog.files)
        fields = textwrap.shorten(", ".join(self.schema), _MAX_REPR_CHARACTERS, placeholder=" ...")
        return escape_unprintable(
            f"<Reader of {self._graph_count:,} graphs in {location}: {fields or 'no fields'}>"
        )


@contextlib.contextmanager
def _require_all_graphs() -> Iterator[None]:
    try:
        yield
    except DataCorruptionError as error:
        raise error.issue.to_error("A column needs every graph. Run graphrecord-verify.") from None


def _build_table(catalog: Catalog) -> dict[str, Array]:
    """Build the table. A stored field named `file`, `num_nodes` or `num_edges` takes precedence."""
    schema = catalog.schema
    scalar_specs = [spec for spec in schema.fields if is_single_valued(spec)]
    string_names = [spec.name for spec in scalar_specs if spec.is_string and spec.name != "id"]
    # If the index has string lengths, long strings are excluded without being read.
    long_string_names = [
        name for name in string_names if catalog.get_max_string_bytes(name) > MAX_INDEXED_TEXT_BYTES
    ]
    columns = catalog.read_scalar_columns(
        [spec.name for spec in scalar_specs if spec.name not in long_string_names]
    )
    table = {}
    for name in list(columns):
        column = columns.pop(name)
        if name not in string_names or column.lengths.max(initial=0) <= MAX_INDEXED_TEXT_BYTES:  # type: ignore[union-attr]
            table[name] = to_flat_array(schema[name], column)
    for name, sets in ("num_nodes", schema.node_sets), ("num_edges", schema.edge_sets):
        sizes = (catalog.sizes[set_name].astype(np.int64) for set_name in sets)
        table.setdefault(name, sum(sizes, np.zeros(len(catalog), np.int64)))
    table.setdefault("file", catalog.get_paths())
    return table
