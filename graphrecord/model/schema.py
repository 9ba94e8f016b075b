"""The schema that all graphs of a dataset share."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from graphrecord.errors import GraphRecordError

STRING_TYPES = ("str", "bytes")
INTEGER_TYPES = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
MAX_AXES = 31  # NumPy functions support 32 axes, and batching adds one.
MAX_ROWS = 256


class FieldSpec(NamedTuple):
    """A field's description, without values. Each of `dims` is a set name or a fixed length."""

    name: str
    dtype: str
    dims: tuple[str | int, ...] = ()
    into: tuple[str, ...] = ()
    unit: str = ""
    vocabulary: tuple[str, ...] = ()

    @property
    def sets(self) -> tuple[str, ...]:
        return tuple([dim for dim in self.dims if isinstance(dim, str)])

    @property
    def is_string(self) -> bool:
        return self.dtype in STRING_TYPES

    @property
    def set_axis(self) -> int:
        """1 for fields shaped like edge_index, [rows, set]; otherwise 0."""
        dims = self.dims
        return int(len(dims) > 1 and not isinstance(dims[0], str) and isinstance(dims[1], str))

    @property
    def over(self) -> tuple[str | None, ...]:
        """The field's leading axes, as `Field` takes them."""
        return (None, *self.sets) if self.set_axis else self.sets

    @property
    def item_shape(self) -> tuple[int, ...]:
        """The fixed axes after the sets."""
        fixed = [dim for dim in self.dims if not isinstance(dim, str)]
        return tuple(fixed[self.set_axis :])

    def get_validation_error(self) -> str:
        """Return the reason that this spec is invalid, or an empty string if it is valid."""
        dims, sets, axis = self.dims, self.sets, self.set_axis
        if not isinstance(self.name, str) or not self.name:
            return "a name must be a non-empty string"
        if len(dims) > MAX_AXES:
            return f"it has {len(dims)} axes, and the limit is {MAX_AXES}"
        if dims[axis : axis + len(sets)] != sets or (axis and (len(dims) != 2 or not self.into)):
            return "sets must be its leading axes, except in an index field of shape [rows, set]"
        if axis and not 0 < dims[0] <= MAX_ROWS:  # type: ignore[operator]
            return f"it has {dims[0]} rows, and must have 1 to {MAX_ROWS}"
        if self.is_string and len(dims) > 1:
            return "a string field must be one value or a flat list"
        if self.into and self.dtype not in INTEGER_TYPES:
            return f"an index field must hold integers, not {self.dtype}"
        if self.into and len(sets) > 1:
            return "an index field can run over one set at most"
        if len(self.into) > 1 and (not dims or dims[0 if axis else -1] != len(self.into)):
            return f"it points into {len(self.into)} sets, so it needs a row or column for each"
        if self.name == "edge_index" and (dims, self.into) != ((2, "edge"), ("node", "node")):
            return "the name is reserved for the [2, E] array given as edge_index="
        return ""

    def __str__(self) -> str:
        text = f"{self.dtype}[{', '.join(map(str, self.dims))}]"
        if self.into:
            text += f" into {', '.join(self.into)}"
        if self.unit:
            text += f" in {self.unit}"
        if self.vocabulary:
            text += f" with a vocabulary of {len(self.vocabulary)}"
        return text


@dataclass(frozen=True)
class Schema:
    """The sets, fields and metadata of a graph."""

    sets: tuple[str, ...]
    fields: tuple[FieldSpec, ...]
    metadata: dict[str, str]
    # The batch layout of the dataset that yielded the graph. It is not serialized.
    layout: str | None = field(default=None, compare=False, repr=False)

    def __getitem__(self, name: str) -> FieldSpec:
        for spec in self.fields:
            if spec.name == name:
                return spec
        raise KeyError(name)

    def __iter__(self) -> Iterator[str]:
        return iter([spec.name for spec in self.fields])

    def __str__(self) -> str:
        return "\n".join(f"{spec.name}: {spec}" for spec in self.fields)

    @property
    def edge_sets(self) -> tuple[str, ...]:
        """The sets that count as edges: "edge", or else those of the [2, set] index fields.

        If a set "node" exists, index fields that do not point into it (ligand bonds) are excluded.
        """
        if "edge" in self.sets:
            return ("edge",)
        index_fields = [spec for spec in self.fields if spec.set_axis and spec.dims[0] == 2]
        edge_set_names = [
            s.sets[0] for s in index_fields if "node" in s.into or "node" not in self.sets
        ]
        return tuple([name for name in self.sets if name in edge_set_names])

    @property
    def node_sets(self) -> tuple[str, ...]:
        """The sets that count as nodes: "node", or else all non-edge sets without a dot."""
        if "node" in self.sets:
            return ("node",)
        return tuple([name for name in self.sets if name not in self.edge_sets and "." not in name])

    def select(self, names: Iterable[str]) -> "Schema":
        """Return this schema with only the fields in `names`, in their stored order."""
        selected = [names] if isinstance(names, str) else list(names)
        for name in selected:
            if name not in self:
                raise GraphRecordError(f"There is no field {name!r}. The fields are {list(self)}.")
        return Schema(self.sets, tuple(f for f in self.fields if f.name in selected), self.metadata)

    def describe_difference(self, expected: "Schema") -> str:
        """Describe the first difference from `expected`, ignoring field order; "" if equal."""
        for spec in expected.fields:
            if spec.name not in self:
                return f"field {spec.name!r} is missing"
            actual = self[spec.name]
            if actual[:-1] != spec[:-1]:
                message = f"field {spec.name!r} is {actual}, not {spec}"
                if actual.dims != spec.dims and not spec.sets:
                    message += " (a field whose length varies needs a set: Field(values, over=...))"
                return message
            if actual != spec:
                return f"field {spec.name!r} has a different vocabulary"
        for name in self:
            if name not in expected:
                return f"field {name!r} is new"
        if self.sets != expected.sets:
            return f"the sets are {self.sets}, not {expected.sets}"
        if self.metadata != expected.metadata:
            return f"the metadata is {self.metadata}, not {expected.metadata}"
        return ""
