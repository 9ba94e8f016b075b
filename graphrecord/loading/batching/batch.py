"""Batch: several graphs as one dict of tensors."""

import functools
import textwrap
from collections.abc import Callable, Iterable
from typing import Any

import torch

from graphrecord.adapters.common import get_pointer_key
from graphrecord.adapters.tensors import reject_double_collation
from graphrecord.errors import GraphRecordError, escape_unprintable
from graphrecord.format.schemas import decode_schema, encode_schema
from graphrecord.loading.batching.unbatch import unbatch
from graphrecord.model.arrays import get_dtype_name
from graphrecord.model.derivations import describe_missing_field
from graphrecord.model.graph import Field, Graph
from graphrecord.model.schema import Schema
from graphrecord.torch_internals import register_collation, register_mapping_pytree

GRAPH_MASK = "graph_mask"  # Only in a batch of static shapes.


class Batch(dict[str, Any]):
    """A batch of graphs: a dict with a tensor per numeric field and a list per string field."""

    _num_graphs: int | None = None
    _schema: Schema | None = None
    _sizes: dict[str, Any] | None = None  # Each set's size in each graph, on the host.

    @property
    def num_graphs(self) -> int:
        if self._num_graphs is not None:
            return self._num_graphs
        # DistributedDataParallel and others rebuild a dict from its items alone.
        pointers = [name for name in self if name == "ptr" or name.endswith("_ptr")]
        return len(self[pointers[-1]]) - 1 if pointers else len(next(iter(self.values())))

    def __missing__(self, name: str) -> Any:
        raise KeyError((self._schema and describe_missing_field(self._schema, name)) or name)

    def to(self, device: Any, non_blocking: bool = False) -> "Batch":
        """Return a Batch with its tensors on `device`. `non_blocking` is as in `Tensor.to`."""
        device = torch.device(device)
        return self._map_tensors(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def cuda(self, device: Any = None, non_blocking: bool = False) -> "Batch":
        """Return a Batch with its tensors on the GPU `device`, by default the current one."""
        return self.to("cuda" if device is None else device, non_blocking)

    def cpu(self) -> "Batch":
        """Return a Batch with its tensors on the CPU."""
        return self.to("cpu")

    def pin_memory(self) -> "Batch":
        """Return a Batch with its CPU tensors in pinned memory."""
        return self._map_tensors(lambda tensor: tensor.pin_memory() if tensor.is_cpu else tensor)

    def record_stream(self, stream: Any) -> None:
        """Call `Tensor.record_stream(stream)` on each tensor that is not on the CPU."""
        for tensor in self.tensors().values():
            if not tensor.is_cpu:
                tensor.record_stream(stream)

    def _map_tensors(self, function: Callable[[torch.Tensor], torch.Tensor]) -> "Batch":
        mapped = {name: function(tensor) for name, tensor in self.tensors().items()}
        return create_batch({**self, **mapped}, self.num_graphs, self._schema)

    def __repr__(self) -> str:
        devices = ", ".join(sorted({str(tensor.device) for tensor in self.tensors().values()}))
        fields = [
            f"{name}={get_dtype_name(value)}{list(value.shape)}".replace(" ", "")
            if isinstance(value, torch.Tensor)
            else f"{name}=list[{len(value)}]"
            if isinstance(value, list)
            else f"{name}={type(value).__name__}"
            for name, value in self.items()
        ]
        heading = f"Batch of {self.num_graphs if self else 0:,} graph(s) on {devices or 'cpu'}:"
        return textwrap.fill(
            escape_unprintable(f"{heading} {', '.join(fields)}"), 100, subsequent_indent="  "
        )

    def _repr_pretty_(self, printer: Any, is_cycle: bool) -> None:
        printer.text(repr(self))  # IPython would otherwise print it as a dict.

    def tensors(self) -> dict[str, torch.Tensor]:
        """Return a plain dict without the string fields, as `torch.jit.trace` requires."""
        return {name: value for name, value in self.items() if isinstance(value, torch.Tensor)}

    def to_dgl(self, schema: Schema | None = None) -> Any:
        """Return a new batched DGLGraph. With `schema`, it includes the node and edge fields."""
        from graphrecord.adapters import dgl

        return dgl.batch_to_dgl(self, schema)

    def unbatch(self, schema: Schema | None = None, /, **added: Field) -> list[Graph]:
        """Return the graphs without padding. Each keyword adds a Field, such as a model's output.

        `schema` is needed only if the batch was rebuilt from its items, as by a model's wrapper.
        """
        if (schema := schema or self._schema) is None:
            raise GraphRecordError("This batch was rebuilt. Call batch.unbatch(dataset.schema).")
        unknown = self._find_added_keys(schema)
        if unknown and not self._schema:
            raise GraphRecordError(
                f"The schema lacks {unknown[0]!r}. If a transform added it, call unbatch on the "
                "original batch from the loader."
            )
        is_static = GRAPH_MASK in self and GRAPH_MASK not in schema and "graph" not in schema.sets
        count = int(self[GRAPH_MASK].sum()) if is_static else self.num_graphs
        return unbatch(self, schema, count, added)

    def _find_added_keys(self, schema: Schema) -> list[str]:
        """Return the keys that neither `schema` nor collation accounts for."""
        pair_fields = [spec.name for spec in schema.fields if len(spec.sets) > 1]
        known = {*schema, "batch", "adj", GRAPH_MASK, *[f"{name}_mask" for name in schema.sets]}
        known.update(map(get_pointer_key, [*schema.sets, *pair_fields]))
        return [name for name in self if name not in known]

    def copy(self) -> "Batch":
        return create_batch(self, self.num_graphs, self._schema)

    __copy__ = copy

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored, (
            dict(self),
            self.num_graphs,
            self._schema and _serialize_schema(self._schema),
        )


def create_batch(
    values: dict[str, Any],
    num_graphs: int | None,
    schema: Schema | None = None,
    sizes: dict[str, Any] | None = None,
) -> Batch:
    batch = Batch()
    batch.update(values)
    batch._num_graphs, batch._schema, batch._sizes = num_graphs, schema, sizes
    return batch


def _serialize_schema(schema: Schema) -> str:
    """A hex string pickles much faster than a Schema, and `torch.load` accepts it as safe."""
    global _last_serialized_schema
    cached_schema, encoded = _last_serialized_schema
    if cached_schema is not schema and cached_schema != schema:
        _last_serialized_schema = schema, (encoded := encode_schema(schema).hex())
    return encoded


_last_serialized_schema: tuple[Schema | None, str] = None, ""


@functools.lru_cache(maxsize=16)
def _deserialize_schema(encoded: str) -> Schema:
    return decode_schema(bytes.fromhex(encoded))


def _restored(values: dict[str, Any], num_graphs: int, schema: str | None) -> Batch:
    return create_batch(values, num_graphs, _deserialize_schema(schema) if schema else None)


def _flatten(batch: Batch) -> tuple[list[Any], Any]:
    """The graph count is left out, so that batches of different sizes have one tree structure."""
    return list(batch.values()), (tuple(batch), batch._schema and _serialize_schema(batch._schema))


def _unflatten(values: Iterable[Any], context: Any) -> Batch:
    names, schema = context
    fields = dict(zip(names, values, strict=True))
    return create_batch(fields, None, _deserialize_schema(schema) if schema else None)


register_mapping_pytree(Batch, _flatten, _unflatten)
register_collation(Batch, reject_double_collation)
torch.serialization.add_safe_globals([_restored])
