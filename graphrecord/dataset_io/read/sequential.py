"""Reads a catalog's graphs in stored order. Small graphs are decoded a block at a time."""

import contextlib
from collections.abc import Iterator

from graphrecord.dataset_io.read.catalog import Catalog
from graphrecord.dataset_io.read.read_ahead import iter_prefetched_positions, iter_prefetched_ranges
from graphrecord.errors import GraphRecordError, StrictIterator
from graphrecord.model.columns import unpack_graphs
from graphrecord.model.graph import Graph

_BLOCK_BYTES = 1 << 22
_MIN_BULK_GRAPH_COUNT = 32  # Fewer graphs do not repay the planning and the extra copy.


def iter_stored_graphs(catalog: Catalog, skip_corrupt: bool) -> Iterator[Graph]:
    """Yield every graph. An error is raised at its graph, and the iteration can continue."""
    read_graph = catalog.try_read_graph if skip_corrupt else catalog.read_graph
    positions = range(len(catalog))
    if not catalog.has_sizes:  # External records are parsed one by one anyway.
        return filter(None, map(read_graph, iter_prefetched_positions(catalog, positions)))
    blocks = StrictIterator(
        block
        for part in iter_prefetched_ranges(catalog, positions)
        for block in catalog.iter_blocks(_BLOCK_BYTES, part)
    )
    decoded: dict[int, Graph] = {}
    block_stop = 0

    def take_graph(position: int) -> Graph | None:
        nonlocal block_stop
        if position >= block_stop:
            block = next(blocks)
            block_stop = block.item(-1) + 1
            if len(block) >= _MIN_BULK_GRAPH_COUNT:
                with contextlib.suppress(GraphRecordError):  # `read_graph` will find the graph.
                    graphs = unpack_graphs(catalog.read_columns(block), copy=True)
                    decoded.update(zip(block.tolist(), graphs, strict=True))
        return decoded.pop(position, None) or read_graph(position)

    return filter(None, map(take_graph, positions))
