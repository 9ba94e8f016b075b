"""PyG's Data and HeteroData, batched by a schema and not by attribute names."""

import json
from typing import Any, NamedTuple

import torch

from graphrecord.adapters.common import EdgeType, infer_types
from graphrecord.adapters.tensors import reject_double_collation
from graphrecord.dataset_io.read.schema_compatibility import PYG_CONCATENATED_KEY
from graphrecord.errors import GraphRecordError, import_extra
from graphrecord.model.schema import FieldSpec, Schema
from graphrecord.torch_internals import register_collation

geometric = import_extra("torch_geometric.data", "pyg")
Data: Any = geometric.Data
HeteroData: Any = geometric.HeteroData

StoreKey = str | EdgeType | None


class Attribute(NamedTuple):
    spec: FieldSpec
    store: StoreKey
    key: str
    axis: int | None  # The concatenation axis in a batch, or None to stack on a new axis.


class PygRules:
    """Maps each schema field to a PyG store and key, and defines how it is batched."""

    def __init__(self, schema: Schema) -> None:
        self.schema, self.types = schema, (types := infer_types(schema))
        self.stores: dict[str | None, StoreKey] = {}
        if types.heterogeneous:
            self.stores.update({name: name for name in types.nodes})
            self.stores.update(types.edges.items())
        concatenated = json.loads(schema.metadata.get(PYG_CONCATENATED_KEY, "[]"))
        self.attributes: dict[tuple[StoreKey, str], Attribute] = {}
        for spec in schema.fields:
            is_concatenated = spec.sets or (spec.dims and spec.name in concatenated)
            self._add_attribute(
                spec, *types.locate_field(spec), spec.set_axis if is_concatenated else None
            )
        # To offset an index into a set that is not a node type, PyG needs that set's size.
        targets = {name for spec in schema.fields for name in spec.into}
        self.counted = {f"{name}_size": name for name in sorted(targets - set(types.nodes))}
        for key in self.counted:
            self._add_attribute(FieldSpec(key, "int64"), None, key, None)
        # PyG batches strings as one list per graph. An offset index needs them flattened.
        self.indexed_text = {
            spec.name
            for spec in schema.fields
            if spec.is_string and spec.sets and spec.sets[0] in self.counted.values()
        }
        self.uncountable = [name for name in types.nodes if not self._can_infer_node_count(name)]

    def _add_attribute(
        self, spec: FieldSpec, owner: str | None, key: str, axis: int | None
    ) -> None:
        store = self.stores.get(owner)
        if (store, key) in self.attributes or key in ("num_nodes", "batch", "ptr"):
            raise GraphRecordError(
                f"Field {spec.name!r} would be PyG's {key!r}, which is taken. Rename it, or "
                "exclude it with fields=."
            )
        self.attributes[store, key] = Attribute(spec, store, key, axis)

    def _can_infer_node_count(self, node_set: str) -> bool:
        """PyG infers the node count from the first attribute whose name is in `N_KEYS`."""
        store = self.stores.get(node_set)
        sets_by_key = {a.key: a.spec.sets for a in self.attributes.values() if a.store == store}
        node_key_sets = [sets_by_key[key] for key in geometric.storage.N_KEYS if key in sets_by_key]
        return ("x" in sets_by_key or "pos" in sets_by_key) and all(
            sets == (node_set,) for sets in node_key_sets
        )

    def create_data(self, batch: bool = False) -> Any:
        data_class = GraphRecordHeteroData if self.types.heterogeneous else GraphRecordData
        data = geometric.Batch(_base_cls=data_class) if batch else data_class()
        data.__dict__["_rules"] = self
        for key in self.stores.values():
            get_store(data, key)
        return data


def get_store(data: Any, key: StoreKey) -> Any:
    if key is None:
        return data.stores[0]
    return data.get_node_store(key) if isinstance(key, str) else data.get_edge_store(*key)


def get_rules(data: Any) -> PygRules | None:
    rules: PygRules | None = vars(data).get("_rules")
    return rules


def combine_index_offsets(spec: FieldSpec, offsets: list[Any]) -> Any:
    """Combine the `offsets` of the field's target sets into the increment that PyG adds."""
    if len(set(spec.into)) == 1:
        return offsets[0]
    stacked = torch.stack([torch.as_tensor(offset) for offset in offsets], -1)
    return stacked[..., None] if spec.set_axis else stacked


class _BySchema:
    """Batches by the schema. Other attributes, such as a PyG transform's, follow PyG's rules."""

    def _find_attribute(self, key: str, store: Any) -> Attribute | None:
        rules = get_rules(self)
        return rules.attributes.get((getattr(store, "_key", None), key)) if rules else None

    def __getattr__(self, key: str) -> Any:
        return self._flatten_strings(key, super().__getattr__(key))  # type: ignore[misc]

    def __getitem__(self, key: Any) -> Any:
        return self._flatten_strings(key, super().__getitem__(key))  # type: ignore[misc]

    def _flatten_strings(self, key: Any, value: Any) -> Any:
        if type(value) is list and isinstance(self, geometric.Batch):
            rules = get_rules(self)
            if rules and key in rules.indexed_text and value and isinstance(value[0], list):
                return [text for texts in value for text in texts]
        return value

    def __cat_dim__(self, key: str, value: Any, store: Any = None, *args: Any) -> Any:
        if attribute := self._find_attribute(key, store):
            return attribute.axis
        return super().__cat_dim__(key, value, store, *args)  # type: ignore[misc]

    def __inc__(self, key: str, value: Any, store: Any = None, *args: Any) -> Any:
        if not (attribute := self._find_attribute(key, store)):
            return super().__inc__(key, value, store, *args)  # type: ignore[misc]
        spec = attribute.spec
        return (
            combine_index_offsets(spec, [self._get_set_size(name) for name in spec.into])
            if spec.into
            else 0
        )

    def _get_set_size(self, name: str) -> int:
        rules = vars(self)["_rules"]
        if name in rules.types.nodes:
            return int(get_store(self, rules.stores.get(name)).num_nodes)
        return int(get_store(self, None)[f"{name}_size"])

    def stores_as(self, data: Any) -> Any:
        """PyG calls this on each new object when it collates or separates a batch."""
        if isinstance(self, geometric.Batch) and isinstance(data, geometric.Batch):
            reject_double_collation()
        self.__dict__["_rules"] = get_rules(data)
        return super().stores_as(data)  # type: ignore[misc]


class GraphRecordData(_BySchema, Data):  # type: ignore[misc]
    pass


class GraphRecordHeteroData(_BySchema, HeteroData):  # type: ignore[misc]
    pass


def _collate(items: list[Any], **_: Any) -> Any:
    return geometric.Batch.from_data_list(items)


register_collation(GraphRecordData, _collate)
register_collation(GraphRecordHeteroData, _collate)
