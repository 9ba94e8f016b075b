"""Conversions to and from other graph libraries, which are imported on first use."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, cast

SetsByAttribute = Mapping[str, Any] | None  # Set names, by attribute.

# Maps each library to a function that imports its adapter. Populated by `graphrecord/__init__.py`.
adapters: dict[str, Callable[[], Any]] = {}


class Interop:
    """Graph's conversion methods. docs/libraries.md describes how fields map to each library."""

    __slots__ = ()

    @classmethod
    def from_pyg(
        cls, data: Any, *, over: SetsByAttribute = None, into: SetsByAttribute = None
    ) -> Self:
        """Convert `data`, a PyG Data or HeteroData, to a Graph.

        `over` and `into` map attribute names to sets, as in `Field`, where those are ambiguous.
        """
        return cast("Self", adapters["pyg"]().from_pyg(data, over, into))

    @classmethod
    def from_pyg_dataset(
        cls, dataset: Iterable[Any], *, over: SetsByAttribute = None, into: SetsByAttribute = None
    ) -> Iterator[Self]:
        """Convert a PyG `dataset` to Graphs of one schema, inferred from all of its graphs.

        `over` and `into` are as in `from_pyg`.
        """
        return cast("Iterator[Self]", adapters["pyg"]().from_pyg_dataset(dataset, over, into))

    def to_pyg(self) -> Any:
        """Return a Data or HeteroData whose batches offset only the declared index fields."""
        return adapters["pyg"]().to_pyg(self)

    @classmethod
    def from_dgl(cls, graph: Any, *, context: Mapping[str, Any] | None = None) -> Self:
        """Convert a DGL `graph`. DGL stores labels separately, so pass those as `context`."""
        return cast("Self", adapters["dgl"]().from_dgl(graph, context))

    def to_dgl(self) -> Any:
        """Return a new DGLGraph with the numeric node and edge fields."""
        return adapters["dgl"]().to_dgl(self)

    @classmethod
    def from_spektral(cls, graph: Any, *, over: SetsByAttribute = None) -> Self:
        """Convert a Spektral `graph`. `over={"y": "node"}` marks a target of shape [nodes]."""
        return cast("Self", adapters["spektral"]().from_spektral(graph, over))

    def to_spektral(
        self,
        *,
        x: str | Sequence[str] | None = None,
        a: str | None = None,
        e: str | Sequence[str] | None = None,
        y: str | Sequence[str] | None = None,
    ) -> Any:
        """Return a Spektral Graph. `x`, `a`, `e` and `y` name the fields for those attributes.

        The defaults are "x", "edge_weight" or "adj", "edge_attr", and "y".
        """
        return adapters["spektral"]().to_spektral(self, x, a, e, y)
