"""Infers `over` and `into` for the attributes of PyG objects, since PyG records neither."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from graphrecord.adapters.common import (
    Over,
    SetOptionError,
    get_edge_set_name,
    get_node_set_name,
    make_ambiguity_error,
    parse_over,
    require_known_names,
)
from graphrecord.adapters.pyg_classes import Data, HeteroData, geometric, get_rules
from graphrecord.errors import GraphRecordError
from graphrecord.model.arrays import to_numpy
from graphrecord.model.graph import Field
from graphrecord.model.graph_builder import Axes
from graphrecord.model.schema import INTEGER_TYPES, FieldSpec
from graphrecord.model.values import normalize_value

Into = Mapping[str, str | Sequence[str] | None] | None
AxisLayout = tuple[Axes, tuple[int, ...]]  # The sets of the leading axes, and the trailing shape.


@dataclass
class PygContents:
    """The attributes of one PyG object, keyed by field name."""

    values: dict[str, Any] = field(default_factory=dict)
    sizes: dict[str, int] = field(default_factory=dict)
    metadata: dict[str, str] = field(default_factory=dict)
    # From the schema that `to_pyg` attached.
    schema_fields: dict[str, Field] = field(default_factory=dict)
    builtin_fields: dict[str, Field] = field(default_factory=dict)  # Names that PyG defines.
    axis_options: dict[str, list[Axes]] = field(default_factory=dict)
    # The sets whose sizes PyG would add to the attribute in a batch.
    offset_sets: dict[str, tuple[str, ...]] = field(default_factory=dict)
    custom_offset_names: set[str] = field(default_factory=set)  # Offset by a subclass's `__inc__`.
    stacked_names: set[str] = field(default_factory=set)  # Stacked by a subclass's `__cat_dim__`.


def extract_contents(data: Any) -> PygContents:
    if isinstance(data, geometric.Batch):
        raise GraphRecordError("This is a PyG Batch. Convert the graphs of its to_data_list().")
    if not isinstance(data, Data | HeteroData):
        raise GraphRecordError(f"Expected PyG's Data or HeteroData, not {type(data).__name__}.")
    contents, rules = PygContents(), get_rules(data)
    contents.metadata = rules.schema.metadata if rules else {}
    for store in data.stores:
        values = {}
        for key, value in store.items():
            value = value.as_tensor() if hasattr(value, "as_tensor") else value
            attribute = rules.attributes.get((store._key, key)) if rules else None
            if rules and attribute and key in rules.counted:
                contents.sizes[rules.counted[key]] = int(value)
            elif attribute:
                spec = attribute.spec
                contents.values[spec.name] = value
                contents.schema_fields[spec.name] = Field(None, spec.over, *spec[3:])
            elif key != "num_nodes":
                values[key] = value
        _add_store(contents, data, store, values)
    for spec in rules.schema.fields if rules else ():
        if spec.name in contents.schema_fields:
            contents.values[spec.name] = _restore_value(spec, contents.values[spec.name], contents)
    return contents


def _restore_value(spec: FieldSpec, value: Any, contents: PygContents) -> Any:
    """Reverse `to_pyg`, which widens indices to int64 and flattens pair fields."""
    if spec.into and torch.equal((narrow := value.to(getattr(torch, spec.dtype))).long(), value):
        return narrow
    if len(spec.sets) > 1:
        if not all(name in contents.sizes for name in spec.sets):
            raise GraphRecordError(
                f"Field {spec.name!r} was flattened, and PyG has lost its shape."
            )
        return value.unflatten(0, [contents.sizes[name] for name in spec.sets])
    return value


def _has_node_count(store: Any) -> bool:
    """If False, PyG infers the node count from the maximum index, which loses isolated nodes."""
    if getattr(store.get("edge_index"), "num_rows", None) is not None:
        return True
    return any(key in geometric.storage.N_KEYS or key == "adj" or "node" in key for key in store)


def _add_store(contents: PygContents, data: Any, store: Any, values: dict[str, Any]) -> None:
    is_heterogeneous = isinstance(data, HeteroData)
    store_key, node_set, edge_set = store._key, None, None
    endpoint_sets: tuple[str, ...] = ()
    if isinstance(store_key, tuple):
        edge_set, endpoint_sets = get_edge_set_name(store_key), (store_key[0], store_key[2])
    elif store_key is not None:
        node_set = get_node_set_name(store_key)
    elif not is_heterogeneous and (
        _has_node_count(store) or "edge_index" in store or "face" in store
    ):
        node_set = "node"
        edge_set = "edge" if "edge_index" in store else None
        endpoint_sets = ("node", "node")
    prefix = f"{node_set or edge_set}." if store_key is not None else ""
    axis_options: list[Axes] = []
    builtin_fields: dict[str, Field] = {}
    if node_set:
        if not _has_node_count(store):
            store_expression = "data" if store_key is None else f"data[{store_key!r}]"
            raise GraphRecordError(
                f"The number of nodes is unknown. Set {store_expression}.num_nodes."
            )
        contents.sizes[node_set] = int(store.num_nodes)
        axis_options += [(node_set,), (node_set, node_set)]
        builtin_fields |= dict.fromkeys(("x", "pos", "node_type", "n_id"), Field(None, (node_set,)))
    if edge_set and "edge_index" in store and values:
        contents.sizes[edge_set] = store["edge_index"].shape[-1]
        axis_options.append((edge_set,))
        builtin_fields |= dict.fromkeys(geometric.storage.E_KEYS, Field(None, (edge_set,)))
        builtin_fields["edge_index"] = Field(None, (None, edge_set), endpoint_sets)
    for key, set_name, into in (
        ("face", "face", endpoint_sets[:1]),
        ("edge_label_index", "edge_label", endpoint_sets),
    ):
        if into and getattr(values.get(key), "ndim", 0) == 2:
            contents.sizes[prefix + set_name] = values[key].shape[1]
            axis_options.append((prefix + set_name,))
            builtin_fields[set_name] = Field(None, (prefix + set_name,))
            builtin_fields[key] = Field(None, (None, prefix + set_name), into)
    for key, value in values.items():
        name = prefix + key
        contents.values[name], contents.axis_options[name] = value, axis_options
        if type(data) not in (Data, HeteroData) and torch.is_tensor(value):
            _add_subclass_rules(contents, name, data, (key, value, store))
        if key in builtin_fields:
            contents.builtin_fields[name] = builtin_fields[key]
        elif "index" in key and endpoint_sets:
            contents.offset_sets[name] = endpoint_sets if is_heterogeneous else endpoint_sets[:1]


def _add_subclass_rules(
    contents: PygContents, name: str, data: Any, hook_args: tuple[Any, ...]
) -> None:
    base = HeteroData if isinstance(data, HeteroData) else Data
    custom_increment, default_increment = (
        torch.as_tensor(data_class.__inc__(data, *hook_args)) for data_class in (type(data), base)
    )
    if custom_increment.any() and not torch.equal(custom_increment, default_increment):
        contents.custom_offset_names.add(name)
    if data.__cat_dim__(*hook_args) is None:
        contents.stacked_names.add(name)


class AxisInference:
    """Tracks the candidate layouts of each attribute that match every graph added so far."""

    def __init__(self, over: Over, into: Into) -> None:
        self.over = parse_over(over)
        self.into = {
            name: (sets,) if isinstance(sets, str) else tuple(sets or ())
            for name, sets in (into or {}).items()
        }
        self.first: PygContents | None = None
        self.candidates: dict[str, set[AxisLayout]] = {}
        self.non_index_names: set[str] = set()

    def add_graph(self, contents: PygContents) -> None:
        self.first = first = self.first or contents
        if mismatched_names := sorted(contents.values.keys() ^ first.values.keys()):
            raise GraphRecordError(
                f"Attributes {mismatched_names} are in only one of this graph and graph 0."
            )
        if undeclared_names := sorted(contents.custom_offset_names - self.into.keys()):
            raise SetOptionError(
                f"Its class offsets {undeclared_names} in batches with a custom __inc__. Name the "
                f"set that each points into, as in into={{{undeclared_names[0]!r}: 'node'}}."
            )
        for name, axis_options in contents.axis_options.items():
            if name in contents.builtin_fields:
                continue
            value, dtype, shape = normalize_value(name, contents.values[name])
            if name in contents.offset_sets and not _is_valid_index(value, dtype, name, contents):
                self.non_index_names.add(name)
            if name in self.over:
                continue
            set_name = name if "." in name or "node" in contents.sizes else f"graph.{name}"
            if self.into.get(name) and name in contents.offset_sets and len(shape) == 2:
                # PyG concatenates attributes with "index" in their name along the last axis.
                matching_layouts: set[AxisLayout] = {((None, set_name), shape[:1])}
            elif name in contents.stacked_names:
                matching_layouts = {((), shape)}
            else:
                matching_layouts = {((), shape), *([((set_name,), shape[1:])] if shape else [])}
                for axes in axis_options:
                    if shape[: len(axes)] == tuple(contents.sizes[str(s)] for s in axes):
                        matching_layouts.add((axes, shape[len(axes) :]))
            self.candidates[name] = self.candidates.get(name, matching_layouts) & matching_layouts
            if not self.candidates[name]:
                raise SetOptionError(
                    f"Attribute {name!r} has shape {list(shape)}, which is inconsistent with the "
                    "earlier graphs. Only its leading axes may vary; name their sets in over=."
                )

    def resolve_fields(self, advice: str = "") -> dict[str, Field]:
        """Return a Field without values for each attribute. `advice` extends ambiguity errors."""
        if not (first := self.first):
            return {}
        require_known_names("over", self.over, first.values)
        require_known_names("into", self.into, first.values)
        fields = {}
        for name in first.values:
            if (
                name in first.offset_sets
                and name not in self.non_index_names
                and name not in self.into
            ):
                targets = first.offset_sets[name]
                raise SetOptionError(
                    f"PyG offsets {name!r} in batches because of its name. If it holds node "
                    f"numbers, pass into={{{name!r}: {targets if targets[1:] else targets[0]!r}}};"
                    f" if not, pass into={{{name!r}: None}}."
                )
            template = (
                first.schema_fields.get(name) or first.builtin_fields.get(name) or Field(None)
            )
            if name in self.over:
                template = template._replace(over=self.over[name])
            elif name in self.candidates:
                template = template._replace(
                    over=self._choose_axes(name, first.axis_options[name], advice)
                )
            fields[name] = template._replace(into=self.into.get(name, template.into))
        return fields

    def _choose_axes(self, name: str, axis_options: list[Axes], advice: str) -> Axes:
        candidates = dict(self.candidates[name])
        choices = [axes for axes in candidates if axes in axis_options]
        if not choices:
            return () if () in candidates else next(iter(candidates))
        if candidates.get((), ())[:1] == (1,):  # PyG's convention for one value per graph.
            choices.append(())
        if len(choices) > 1:
            raise make_ambiguity_error(name, choices, advice)
        return choices[0]


def _is_valid_index(value: Any, dtype: str, name: str, contents: PygContents) -> bool:
    if dtype not in INTEGER_TYPES:
        return False
    indices = to_numpy(value)
    size = max(contents.sizes.get(target, 0) for target in contents.offset_sets[name])
    return bool(((indices >= 0) & (indices < size)).all())
