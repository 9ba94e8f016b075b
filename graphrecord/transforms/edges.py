"""Transforms that build edges from the current node positions."""

from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphrecord.errors import GraphRecordError, validate_choice, validate_integer
from graphrecord.model.arrays import Array
from graphrecord.model.derivations import EDGE_FEATURES, NEIGHBOUR_FIELDS, Change
from graphrecord.model.roles import EDGE_SETTINGS, find_position_field, is_protein
from graphrecord.model.schema import FieldSpec, Schema
from graphrecord.transforms import derived, geometry, neighbours
from graphrecord.transforms.base import SizeBounds, Transform, validate_length
from graphrecord.transforms.neighbour_columns import MAX_COORDINATE, find_knn_edges
from graphrecord.transforms.vectors import (
    find_present_nodes,
    get_node_positions,
    get_position_sources,
)
from graphrecord.transforms.workspace import Workspace

_EDGE_INDEX = FieldSpec("edge_index", "int32", (2, "edge"), ("node", "node"))
# In the order of the converter's columns.
_EDGE_TYPES = ("covalent", "nearest", "radius", "sequence")
_STATIC_EDGE_TYPES = ("covalent", "sequence")  # These edge types do not depend on node positions.
_CELL_FIELDS = ("cell", "lattice")  # The names that ASE and pymatgen use.


class _EdgeTransform(Transform):
    @property
    def output_fields(self) -> tuple[str, ...]:
        return "pos", "edge_index", "edge_attr", "edge_type"

    def get_input_fields(self, schema: Schema) -> Iterable[str]:
        bonds = ["edge_index", "edge_type"] if _get_static_edge_types(schema) else []
        return [*get_position_sources(schema), *bonds, *_find_periodicity_fields(schema)]

    @abstractmethod
    def find_edges(self, workspace: Workspace, pos: Array, sizes: Array) -> tuple[Any, Array]:
        """Return graph-local edges between the points `pos`, and each graph's number of edges.

        The edges may be a LazyColumn.
        """

    def find_unmasked_edges(self, workspace: Workspace) -> tuple[Any, Array]:
        """Return `find_edges` for the unmasked nodes, with indices among all nodes."""
        _reject_periodic_graphs(workspace, self)
        pos, is_present = get_node_positions(workspace, MAX_COORDINATE)
        if is_present is None:
            return self.find_edges(workspace, pos, workspace.sizes["node"])
        present, sizes = find_present_nodes(workspace, is_present)
        edges, edge_counts = self.find_edges(workspace, pos[present], sizes)
        edges = workspace.evaluate(edges)
        local_indices = present - workspace.get_offsets("node")[:-1].repeat(sizes)
        edges = local_indices[edges + (sizes.cumsum() - sizes).repeat(edge_counts)]
        return edges.astype(np.int32), edge_counts


@dataclass(frozen=True)
class KNNGraph(_EdgeTransform):
    """Add an edge to each node from its `k` nearest neighbours, or from all if there are fewer.

    The new edges replace the existing ones, except a protein's covalent and sequence edges.
    If `dense` is true, they are `neighbour_index` [N, k] and `neighbour_mask`, not an edge list.
    """

    k: int
    dense: bool = False

    stream_name = "KNNGraph"
    checkpoint_format = "KNNGraph(k={0.k!r})"

    def __post_init__(self) -> None:
        object.__setattr__(self, "k", validate_integer("k", self.k, 1))
        validate_choice("dense", self.dense, (False, True))
        object.__setattr__(self, "dense", bool(self.dense))

    def get_checkpoint_text(self) -> str:
        text = super().get_checkpoint_text()
        return f"{text} dense" if self.dense else text

    @property
    def output_fields(self) -> tuple[str, ...]:
        return ("pos", *NEIGHBOUR_FIELDS.names) if self.dense else super().output_fields

    def compute_size_bounds(self, schema: Schema, input_bounds: SizeBounds) -> SizeBounds:
        if not self.dense:
            return _compute_knn_bounds(schema, input_bounds, self.k)
        if input_bounds.edges is None or _get_static_edge_types(schema):
            return input_bounds
        return SizeBounds(input_bounds.nodes, np.zeros_like(input_bounds.edges))

    def find_edges(self, workspace: Workspace, pos: Array, sizes: Array) -> tuple[Any, Array]:
        return find_knn_edges(workspace, pos, sizes, self.k)

    def apply(self, workspace: Workspace, keys: Array) -> None:
        if self.dense:
            self._add_neighbour_rows(workspace)
            return
        _replace_edges(workspace, "nearest", *self.find_unmasked_edges(workspace))
        if is_protein(workspace.schema):
            workspace.update_metadata(neighbours=str(self.k), radius="")

    def _add_neighbour_rows(self, workspace: Workspace) -> None:
        _reject_periodic_graphs(workspace, self)
        pos, _ = get_node_positions(workspace, MAX_COORDINATE)
        neighbours.require_edge_memory(max(len(pos), 1) * self.k)
        derived.add_pos(workspace)
        if "edge" in workspace.sizes and not _get_static_edge_types(workspace.schema):
            workspace.remove_set("edge")
            if is_protein(workspace.schema):
                workspace.update_metadata(**dict.fromkeys(EDGE_SETTINGS, ""))
        derived.record_change(workspace, Change.NEW_EDGES)
        labels = tuple([f"neighbour_{rank}" for rank in range(self.k)])
        for spec in NEIGHBOUR_FIELDS.specs:
            spec = spec._replace(dims=("node", self.k), vocabulary=labels)
            derived.add_derived_field(workspace, spec)


@dataclass(frozen=True)
class RadiusGraph(_EdgeTransform):
    """Add edges in both directions between nodes within distance `r`.

    If `max_neighbours` is set, each node keeps only the edges from that many nearest neighbours.
    The new edges replace the existing ones, except a protein's covalent and sequence edges.
    """

    r: float
    max_neighbours: int | None = None

    stream_name = "RadiusGraph"
    checkpoint_format = "RadiusGraph(r={0.r!r}, max_neighbours={0.max_neighbours!r})"

    def __post_init__(self) -> None:
        object.__setattr__(self, "r", validate_length("r", self.r))
        if self.max_neighbours is not None:
            max_neighbours = validate_integer("max_neighbours", self.max_neighbours, 1)
            object.__setattr__(self, "max_neighbours", max_neighbours)

    def compute_size_bounds(self, schema: Schema, input_bounds: SizeBounds) -> SizeBounds:
        if self.max_neighbours is None:
            return SizeBounds(input_bounds.nodes, None)
        return _compute_knn_bounds(schema, input_bounds, self.max_neighbours)

    def find_edges(self, workspace: Workspace, pos: Array, sizes: Array) -> tuple[Array, Array]:
        if self.max_neighbours is None:
            parts = neighbours.find_radius_neighbours(pos, sizes, self.r, workspace.thread_count)
            return np.hstack(parts), np.array([part.shape[1] for part in parts])
        edges, edge_counts = find_knn_edges(workspace, pos, sizes, self.max_neighbours)
        edges = workspace.evaluate(edges)
        global_edges = edges + (sizes.cumsum() - sizes).repeat(edge_counts)
        kept = np.flatnonzero(geometry.compute_edge_geometry(pos, global_edges)[:, 0] <= self.r)
        return edges.take(kept, 1), np.diff(kept.searchsorted([0, *edge_counts.cumsum()]))

    def apply(self, workspace: Workspace, keys: Array) -> None:
        _replace_edges(workspace, "radius", *self.find_unmasked_edges(workspace))
        if is_protein(workspace.schema):
            workspace.update_metadata(neighbours="", radius=str(self.r))


def get_stored_bounds(schema: Schema, nodes: Array, edges: Array | None) -> SizeBounds:
    stored_k = schema.metadata.get("neighbours", "")
    has_other_edges = _get_static_edge_types(schema) or "radius" in schema.metadata
    has_only_knn_edges = is_protein(schema) and stored_k.isdecimal() and not has_other_edges
    # Older releases kept `neighbours` when the edges were replaced, so check it against them.
    if has_only_knn_edges and edges is not None:
        k = min(int(stored_k), int(nodes.max(initial=0)))
        if np.array_equal(edges, neighbours.count_knn_edges(nodes, k)):
            return SizeBounds(nodes, edges, k)
    return SizeBounds(nodes, edges)


def _compute_knn_bounds(schema: Schema, input_bounds: SizeBounds, k: int) -> SizeBounds:
    edges = neighbours.count_knn_edges(input_bounds.nodes, k)
    if not _get_static_edge_types(schema):
        return SizeBounds(input_bounds.nodes, edges, k)
    return SizeBounds(
        input_bounds.nodes, None if input_bounds.edges is None else input_bounds.edges + edges
    )


def _find_periodicity_fields(schema: Schema) -> list[str]:
    """Return the graph-level fields that are nonzero in a periodic graph: `pbc`, or else a cell."""
    specs = [spec for spec in schema.fields if not spec.sets and not spec.is_string]
    return [spec.name for spec in specs if spec.name == "pbc"] or [
        spec.name for spec in specs if spec.name in _CELL_FIELDS and spec.dims[-2:] == (3, 3)
    ]


def _reject_periodic_graphs(workspace: Workspace, transform: Transform) -> None:
    for name in _find_periodicity_fields(workspace.schema):
        if len(graphs := workspace[name].nonzero()[0]):
            raise workspace.make_error(
                int(graphs[0]),
                f"{transform!r} does not support periodic cells, and field {name!r} is nonzero. "
                "Store edges from a periodic neighbour list, such as ASE's. If the graph is not "
                "periodic, give it a graph-level field 'pbc' that is false.",
            )


def _get_static_edge_types(schema: Schema) -> list[str]:
    """Return the position-independent edge types that the graphs have.

    The converter stores `edge_type` only if there are several edge types.
    """
    if not is_protein(schema) or "edge_index" not in schema:
        return []
    if "edge_type" in schema:
        return [
            edge_type
            for edge_type in _STATIC_EDGE_TYPES
            if edge_type in schema["edge_type"].vocabulary
        ]
    if schema.metadata.get("nodes") == "atoms":
        edge_types = ["covalent"]
    else:
        edge_types = ["sequence"] if "sequence_neighbours" in schema.metadata else []
    if edge_types and schema.metadata.keys() & {"neighbours", "radius"}:
        raise GraphRecordError(
            f"Without the field 'edge_type', the {edge_types[0]} edges cannot be distinguished "
            "from the others."
        )
    return edge_types


def _replace_edges(workspace: Workspace, edge_type: str, edges: Any, edge_counts: Array) -> None:
    """Replace all edges with `edges`, except a protein's covalent and sequence edges."""
    derived.add_pos(workspace)
    derived.record_change(workspace, Change.NEW_EDGES)
    schema = workspace.schema
    old_edge_fields = [spec.name for spec in schema.fields if "edge" in (*spec.sets, *spec.into)]
    if _get_static_edge_types(schema):
        _merge_edges(
            workspace,
            edge_type,
            workspace.evaluate(edges) + workspace.get_offsets("node")[:-1].repeat(edge_counts),
        )
    else:
        workspace.remove_fields(*old_edge_fields)
        workspace.resize_set("edge", edge_counts)
        workspace.set_field(_EDGE_INDEX, edges)
    unit = schema[str(find_position_field(schema))].unit
    unit = unit and geometry.EDGE_UNITS.format(unit)
    spec = FieldSpec("edge_attr", "float32", ("edge", 4), (), unit, EDGE_FEATURES)
    derived.add_derived_field(workspace, spec)


def _merge_edges(workspace: Workspace, edge_type: str, edges: Array) -> None:
    schema, old_edges = workspace.schema, workspace.get_global_indices("edge_index")
    rows_by_type = {}
    for type_name in _get_static_edge_types(schema):
        if "edge_type" in workspace:
            column = schema["edge_type"].vocabulary.index(type_name)
            rows_by_type[type_name] = np.flatnonzero(workspace["edge_type"][:, column])
        else:
            rows_by_type[type_name] = np.arange(old_edges.shape[1])
    edge_types = tuple(
        type_name
        for type_name in _EDGE_TYPES
        if type_name in rows_by_type or type_name == edge_type
    )
    edge_arrays = [
        old_edges.take(rows_by_type[type_name], 1) if type_name in rows_by_type else edges
        for type_name in edge_types
    ]
    merged_edges, type_mask = neighbours.merge_edge_types(edge_arrays)
    edge_count = merged_edges.shape[1]

    workspace.remove_fields("edge_attr", "edge_type", "edge_index")
    for spec in workspace.schema.fields:
        if spec.sets == ("edge",) and not spec.into and not spec.is_string:
            old_values = workspace[spec.name]
            new_values = np.zeros((edge_count, *spec.item_shape), workspace[spec.name].dtype)
            # A new edge gets 0, which for `bond_order` means no bond.
            kept_rows = np.concatenate(list(rows_by_type.values()))
            new_values[neighbours.find_edge_indices(merged_edges, old_edges.take(kept_rows, 1))] = (
                old_values[kept_rows]
            )
            workspace.values[spec.name] = new_values
        elif "edge" in (*spec.sets, *spec.into):
            workspace.remove_fields(spec.name)
    workspace.resize_set(
        "edge", np.diff(merged_edges[1].searchsorted(workspace.get_offsets("node")))
    )
    workspace.set_global_indices(_EDGE_INDEX, merged_edges)
    workspace.set_field(
        FieldSpec("edge_type", "bool", ("edge", len(edge_types)), vocabulary=edge_types), type_mask
    )
