"""Graphs that a DataLoader has requested, and that are not read yet."""

from typing import Any

from graphrecord.dataset_io.read.catalog import Catalog
from graphrecord.errors import GraphRecordError
from graphrecord.model.graph import Graph


class LazyGraph(Graph):
    """A stored graph that is read on first access.

    If all its graphs are still unread, `collate` reads them directly into the batch's buffers.
    """

    __slots__ = ("catalog", "position")

    def __init__(self, catalog: Catalog, position: int) -> None:
        self.catalog: Catalog | None = catalog  # None once the graph is read.
        self.position = position

    def __getattr__(self, name: str) -> Any:
        if name not in Graph.__slots__ or self.catalog is None:
            raise AttributeError(f"'Graph' object has no attribute {name!r}")
        graph = self.catalog.read_graph(self.position)
        self.schema, self.sizes, self._values = graph.schema, graph.sizes, graph._values
        self.catalog = None
        return getattr(self, name)

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            return super().__reduce__()
        except (GraphRecordError, OSError) as error:
            # A worker pickles its results in a thread whose exceptions never reach the parent.
            return _FailedGraph, (error,)


class _FailedGraph(Graph):
    """A LazyGraph that could not be read for pickling. It raises that error on access."""

    __slots__ = ("_error",)

    def __init__(self, error: Exception) -> None:
        self._error = error

    def __getattr__(self, name: str) -> Any:
        if name not in Graph.__slots__:
            raise AttributeError(f"'Graph' object has no attribute {name!r}")
        raise self._error


def find_unread_positions(graphs: list[Any]) -> tuple[Catalog, list[int]] | None:
    """Return the catalog and positions of `graphs`, if all are unread graphs of one catalog."""
    if type(graphs[0]) is not LazyGraph or (catalog := graphs[0].catalog) is None:
        return None
    positions = [g.position for g in graphs if type(g) is LazyGraph and g.catalog is catalog]
    return (catalog, positions) if len(positions) == len(graphs) else None
