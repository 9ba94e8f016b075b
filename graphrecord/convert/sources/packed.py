"""Splits fields that are concatenated over all graphs into individual graphs."""

from collections.abc import Iterator, Mapping

import numpy as np

from graphrecord.errors import GraphRecordError
from graphrecord.model.arrays import Array
from graphrecord.model.graph import Field, Graph


def split_graphs(
    name: str, graph_count: int, fields: Mapping[str, Field], set_sizes: Mapping[str, Array]
) -> Iterator[Graph]:
    """Yield each graph. A field with no set has one row per graph. Indices are graph-local."""
    starts = {
        set_name: [0, *np.cumsum(per_graph).tolist()] for set_name, per_graph in set_sizes.items()
    }
    for graph_index in range(graph_count):
        set_slices = {
            set_name: slice(per_graph[graph_index], per_graph[graph_index + 1])
            for set_name, per_graph in starts.items()
        }
        graph_fields = {}
        for key, field in fields.items():
            axes = [field.over] if isinstance(field.over, str) else field.over
            slices = tuple([set_slices[axis] if axis else slice(None) for axis in axes]) or (
                graph_index,
            )
            # String fields are lists, which cannot be indexed with a tuple.
            graph_fields[key] = field._replace(
                values=field.values[slices if slices[1:] else slices[0]]
            )
        sizes = {
            set_name: set_slice.stop - set_slice.start for set_name, set_slice in set_slices.items()
        }
        try:
            yield Graph(fields=graph_fields, sizes=sizes)
        except GraphRecordError as error:
            raise GraphRecordError(f"{name}: graph {graph_index:,}: {error}") from None
