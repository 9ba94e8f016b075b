"""Transforms that crop each graph to a subgraph."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any

import numpy as np

from graphrecord.errors import GraphRecordError, validate_choice, validate_integer
from graphrecord.model import derivations
from graphrecord.model.arrays import Array, expand_ranges
from graphrecord.model.columns import get_set_shapes, split_by_graph
from graphrecord.model.derivations import Change
from graphrecord.model.edits import find_remaining_members, select_values
from graphrecord.model.roles import get_sequence_set, is_protein
from graphrecord.model.schema import FieldSpec, Schema
from graphrecord.transforms import complexes, derived
from graphrecord.transforms.base import SizeBounds, Transform, validate_length
from graphrecord.transforms.neighbours import count_knn_edges
from graphrecord.transforms.vectors import (
    find_present_nodes,
    get_node_positions,
    get_position_sources,
)
from graphrecord.transforms.workspace import Workspace

_INPUTS_BY_CENTER: dict[str | None, tuple[str, ...]] = {
    "interface": ("chain", "component_chain"),
    "ligand": ("component_name",),
}


@dataclass(frozen=True)
class RandomCrop(Transform):
    """Keep at most `size` nodes of each graph.

    If `spatial` is false, keep a random contiguous range of nodes. If it is true, keep the nodes
    nearest to a random node, or with `center` to a random "interface" node or "ligand" atom; a
    graph that has none falls back to a random node. `partner_radius` keeps only the ligands, ions,
    nucleotides and waters that have an atom within that distance of the remaining protein.
    """

    size: int
    spatial: bool = False
    center: str | None = None
    partner_radius: float | None = None

    stream_name = "RandomCrop"
    checkpoint_format = "RandomCrop(size={0.size!r}, spatial={0.spatial!r})"

    def __post_init__(self) -> None:
        validate_choice("spatial", self.spatial, (False, True))
        object.__setattr__(self, "size", validate_integer("size", self.size, 1))
        object.__setattr__(self, "spatial", bool(self.spatial))
        validate_choice("center", self.center, (None, "interface", "ligand"))
        if self.center and not self.spatial:
            raise GraphRecordError(f"center={self.center!r} needs spatial=True.")
        if self.partner_radius is not None:
            radius = validate_length("partner_radius", self.partner_radius)
            object.__setattr__(self, "partner_radius", radius)

    def get_checkpoint_text(self) -> str:
        options = {"center": self.center, "partner_radius": self.partner_radius}
        suffix = "".join(f" {name}={value!r}" for name, value in options.items() if value)
        return super().get_checkpoint_text() + suffix

    def get_input_fields(self, schema: Schema) -> Iterable[str]:
        names = [*get_position_sources(schema), "residue"]
        names += derived.get_source_fields(schema, _get_change(schema))
        if self.center or self.partner_radius:
            names += [
                *complexes.get_partner_fields(schema),
                *_INPUTS_BY_CENTER.get(self.center, ()),
            ]
        if self.partner_radius:
            names += derivations.ATOM37_FIELDS.get_sources(schema)
        return names

    def compute_size_bounds(self, schema: Schema, input_bounds: SizeBounds) -> SizeBounds:
        nodes, edges = np.minimum(input_bounds.nodes, self.size), input_bounds.edges
        if edges is not None and input_bounds.max_in_degree is not None:
            edges = np.minimum(edges, count_knn_edges(nodes, input_bounds.max_in_degree))
        return input_bounds._replace(nodes=nodes, edges=edges)

    def apply(self, workspace: Workspace, keys: Array) -> None:
        if "node" not in workspace.sizes:
            raise GraphRecordError(
                f"{self!r} needs a set 'node'. The sets are {workspace.schema.sets}."
            )
        if self.center == "ligand" or self.partner_radius:
            complexes.require_partners(workspace.schema, self)
        if self.center == "interface":
            workspace.schema.select(["chain"])  # Raises an error that names a missing field.
        # Even if no graph is cropped: a graph's result must not depend on the rest of its batch.
        derived.record_change(workspace, _get_change(workspace.schema))
        if workspace.sizes["node"].max() > self.size:
            self._crop_nodes(workspace, keys)
        if self.partner_radius:
            keep_members(
                workspace, *complexes.find_nearby_components(workspace, self.partner_radius)
            )

    def _crop_nodes(self, workspace: Workspace, keys: Array) -> None:
        if self.spatial:
            kept_indices = _sample_spatial_crops(workspace, keys, self.size, self.center)
        else:
            kept_indices = _sample_contiguous_crops(workspace, keys, self.size)
        keep_members(workspace, kept_indices, "node")
        if is_protein(workspace.schema) and "residue" in workspace and "residue" in workspace.sizes:
            # The nodes are atoms. Remove each residue with no atoms left, and its sequence letter.
            keep_members(
                workspace,
                np.flatnonzero(np.bincount(workspace.get_global_indices("residue"))),
                "residue",
            )


def _get_change(schema: Schema) -> Change:
    return Change.CROP | Change.ATOM_CROP if complexes.has_atom_nodes(schema) else Change.CROP


def _sample_below(keys: Array, bounds: Array) -> Array:
    return (keys % np.maximum(bounds, 1).astype(np.uint64)).astype(np.int64)


def _sample_contiguous_crops(workspace: Workspace, keys: Array, size: int) -> Array:
    sizes = workspace.sizes["node"]
    counts = np.minimum(sizes, size)
    starts = workspace.get_offsets("node")[:-1] + _sample_below(keys, sizes - counts + 1)
    return expand_ranges(starts, counts)


def _sample_points(keys: Array, pos: Array, counts: Array, fallback: Array) -> Array:
    """Return one of each graph's `counts` points at random, or its `fallback` if it has none."""
    points, graphs = fallback.copy(), np.flatnonzero(counts)
    points[graphs] = pos[(counts.cumsum() - counts + _sample_below(keys, counts))[graphs]]
    return points


def _sample_spatial_crops(
    workspace: Workspace, keys: Array, size: int, center: str | None
) -> Array:
    """Return the indices of the nodes nearest to a random centre. Masked nodes rank last."""
    sizes, starts = workspace.sizes["node"], workspace.get_offsets("node")[:-1]
    pos, is_present = get_node_positions(workspace)
    centres = np.zeros((len(sizes), 3), pos.dtype)  # Any centre serves if all nodes are masked.
    if is_present is None:
        centres = _sample_points(keys, pos, sizes, centres)
    else:
        present, present_counts = find_present_nodes(workspace, is_present)
        centres = _sample_points(keys, pos[present], present_counts, centres)
    if center:
        sites = (
            complexes.find_ligand_atoms(workspace)
            if center == "ligand"
            else complexes.find_interface_nodes(workspace, np.flatnonzero(sizes > size))
        )
        centres = _sample_points(keys, sites.pos, np.diff(sites.offsets), centres)
    counts = np.minimum(sizes, size)
    kept_indices, ends = expand_ranges(starts, counts), counts.cumsum()
    for graph in np.flatnonzero(sizes > size).tolist():
        nodes = slice(starts[graph], starts[graph] + sizes[graph])
        distances = np.square((pos[nodes] - centres[graph]).T, order="C").sum(0)
        if is_present is not None:
            distances[~is_present[nodes]] = np.inf
        nearest = np.sort(distances.argsort(kind="stable")[:size])
        kept_indices[ends[graph] - size : ends[graph]] = starts[graph] + nearest
    return kept_indices


def keep_members(workspace: Workspace, kept_indices: Array, set_name: str) -> None:
    """Apply `Graph.subgraph` to the whole batch as one disjoint graph.

    `kept_indices` are batch-global indices into the set `set_name`, in ascending order.
    """
    schema, old_sizes = workspace.schema, dict(workspace.sizes)
    starts = {name: workspace.get_offsets(name) for name in old_sizes}
    totals = {name: int(indices[-1]) for name, indices in starts.items()}
    pair_fields = [spec for spec in schema.fields if len(spec.sets) > 1]
    sequence_set_name = get_sequence_set(schema)
    if (
        sequence_set_name
        and [*map(len, workspace["sequence"])] != old_sizes[sequence_set_name].tolist()
    ):
        sequence_set_name = None
    values: dict[str, Any] = {}
    pending = derived.find_pending_fields(workspace)
    for spec in schema.fields:
        if spec.name in pending:
            continue
        if spec.into:
            values[spec.name] = workspace.get_global_indices(spec.name)
        elif len(spec.sets) == 1:
            values[spec.name] = (
                [*chain(*workspace[spec.name])] if spec.is_string else workspace[spec.name]
            )
    if sequence_set_name:
        values["sequence"] = "".join(workspace["sequence"])
    flat_schema = schema.select(values)
    members = find_remaining_members(flat_schema, totals, values, kept_indices, set_name)
    for name, indices in members.items():
        workspace.resize_set(name, np.diff(indices.searchsorted(starts[name])))

    # Use int64, because batch-global indices may overflow an index field's smaller dtype.
    int64_fields = tuple(
        spec._replace(dtype="int64") if spec.into else spec for spec in flat_schema.fields
    )
    selected_values = select_values(
        Schema(flat_schema.sets, int64_fields, flat_schema.metadata), totals, values, members
    )
    for spec in flat_schema.fields:
        if not members.keys() & {*spec.sets, *spec.into, None if spec.sets else sequence_set_name}:
            continue
        if spec.into:
            workspace.set_global_indices(spec, selected_values[spec.name])
        elif spec.is_string:
            bounds = workspace.get_offsets(
                spec.sets[0] if spec.sets else str(sequence_set_name)
            ).tolist()
            workspace.values[spec.name] = [
                selected_values[spec.name][start:stop] for start, stop in pairwise(bounds)
            ]
        else:
            workspace.values[spec.name] = selected_values[spec.name]
    for spec in pair_fields:
        members_by_graph = {
            name: np.split(
                indices - starts[name][:-1].repeat(workspace.sizes[name]),
                workspace.get_offsets(name)[1:],
            )
            for name, indices in members.items()
            if name in spec.sets
        }
        workspace.values[spec.name] = _crop_pair_field(
            spec, workspace[spec.name], old_sizes, members_by_graph
        )


def _crop_pair_field(
    spec: FieldSpec, column: Array, sizes: dict[str, Array], members: dict[str, list[Array]]
) -> Array:
    parts = []
    for graph, block in enumerate(
        split_by_graph(column, get_set_shapes(spec, sizes), spec.item_shape)
    ):
        for axis, name in enumerate(spec.sets):
            block = block.take(members[name][graph], axis) if name in members else block
        parts.append(block.reshape(np.prod(block.shape[: len(spec.sets)]), *spec.item_shape))
    return np.concatenate(parts)
