"""Transforms that move all of a graph's points together."""

import math
from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from graphrecord.errors import GraphRecordError
from graphrecord.model.arrays import Array, expand_ranges
from graphrecord.model.derivations import ANGLE_SOURCES, PEPTIDE_POSITION, Change
from graphrecord.model.roles import (
    DIRECTIONS,
    GEOMETRIC_ROLES,
    POINTS,
    ROLES,
    add_role,
    get_fields_with_role,
    parse_entries,
)
from graphrecord.model.schema import Schema
from graphrecord.randomness import derive_key, hash_counters
from graphrecord.transforms import derived
from graphrecord.transforms.base import Transform, validate_length
from graphrecord.transforms.vectors import (
    get_mask,
    get_node_positions,
    get_position_sources,
    get_vector_fields,
    require_geometric_roles,
)
from graphrecord.transforms.workspace import Workspace

_MAX_PAIRWISE_POINTS = 4  # Up to this many points per row, comparing all pairs beats sorting.


@dataclass(frozen=True)
class Declare(Transform):
    """Record in the metadata how fields transform.

    Each argument takes a field name or a list of names. The form `"name:mask"` also names a boolean
    field that is false where a point or direction is missing.

    Args:
        points: Coordinates, which are translated, rotated and jittered.
        directions: Vectors that are only rotated, such as forces.
        derived: Fields that any change outdates. They are removed unless they can be recomputed.
        invariant: Fields whose values no translation, rotation or noise changes.
    """

    points: str | Iterable[str] = ()
    directions: str | Iterable[str] = ()
    derived: str | Iterable[str] = ()
    invariant: str | Iterable[str] = ()

    stream_name = "Declare"
    checkpoint_format = (
        "Declare(points={0.points!r}, directions={0.directions!r}, derived={0.derived!r})"
    )

    def __post_init__(self) -> None:
        for role in ROLES:
            value = getattr(self, role)
            names = [value] if isinstance(value, str) or not isinstance(value, Iterable) else value
            if not all(isinstance(name, str) for name in names):
                raise GraphRecordError(f"{role}= takes the names of fields, not {value!r}.")
            entries = {entry.strip() for name in names for entry in name.split(",")}
            object.__setattr__(self, role, tuple(sorted(entries)))
        names = [name for role in GEOMETRIC_ROLES for name in parse_entries(getattr(self, role))]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise GraphRecordError(
                f"Field {repeated[0]!r} can be in only one of points=, directions= and invariant=."
            )

    def get_checkpoint_text(self) -> str:
        """Omit `invariant`, so that a job which must declare it can resume from an older state."""
        is_only_invariant = self.invariant and not (self.points or self.directions or self.derived)
        return "" if is_only_invariant else super().get_checkpoint_text()

    def get_input_fields(self, schema: Schema) -> Iterable[str]:
        entries = [entry for role in ROLES for entry in getattr(self, role)]
        return [name for entry in entries for name in entry.split(":")]

    def apply(self, workspace: Workspace, keys: Array) -> None:
        workspace.schema.select(self.get_input_fields(workspace.schema))  # Rejects unknown names.
        derived.update_stale_fields(workspace, self.invariant)  # They are not recomputed later.
        for role in ROLES:
            workspace.set_metadata(add_role(workspace.schema.metadata, role, getattr(self, role)))


class _PointTransform(Transform):
    change: ClassVar[Change]

    @abstractmethod
    def move_points(self, workspace: Workspace, names: list[str], keys: Array) -> None:
        """Transform the points fields `names`, and any other field that moves with them."""

    def get_input_fields(self, schema: Schema) -> Iterable[str]:
        return [*get_position_sources(schema), *derived.get_source_fields(schema, self.change)]

    def apply(self, workspace: Workspace, keys: Array) -> None:
        names = get_vector_fields(workspace.schema, POINTS)
        require_geometric_roles(workspace.schema, self)
        if pending := derived.find_pending_fields(workspace, self.change):
            names = [name for name in names if name not in pending]
            masks = get_fields_with_role(workspace.schema, POINTS)
            derived.update_stale_fields(workspace, [masks[name] for name in names])
        self.move_points(workspace, names, keys)
        derived.record_change(workspace, self.change, updated=names)


@dataclass(frozen=True)
class Center(_PointTransform):
    """Translate each graph's points, so that the mean position of its nodes is the origin."""

    stream_name = "Center"
    checkpoint_format = "Center()"
    change = Change.TRANSLATION

    def move_points(self, workspace: Workspace, names: list[str], keys: Array) -> None:
        pos, is_present = get_node_positions(workspace)
        sizes = workspace.sizes["node"]
        graph_indices = np.arange(workspace.graph_count).repeat(sizes)
        sums = np.stack(
            [np.bincount(graph_indices, axis, workspace.graph_count) for axis in pos.T], axis=1
        )
        counts = sizes if is_present is None else np.bincount(graph_indices, is_present, len(sizes))
        centres = sums / np.maximum(counts, 1)[:, None]
        for name in names:
            points = workspace[name].reshape(-1, 3)
            shifts = centres.astype(points.dtype).repeat(_count_vectors(workspace, name), 0)
            _set_vectors(
                workspace,
                name,
                np.subtract(points, shifts, out=_allocate_like(workspace, points)),
            )


@dataclass(frozen=True)
class RandomRotate(_PointTransform):
    """Rotate each graph's points and directions about the origin, uniformly at random."""

    stream_name = "RandomRotate"
    checkpoint_format = "RandomRotate()"
    change = Change.ROTATION

    def move_points(self, workspace: Workspace, names: list[str], keys: Array) -> None:
        rotations = _sample_rotations(keys)
        for name in names + get_vector_fields(workspace.schema, DIRECTIONS):
            vectors = workspace[name].reshape(-1, 3)
            rotated, axes = _allocate_like(workspace, vectors), vectors.T.copy()
            matrices, counts = rotations.astype(vectors.dtype), _count_vectors(workspace, name)
            # Not a matrix product: BLAS may round the same point differently in two fields.
            for axis in range(3):
                row = matrices[:, axis].T.repeat(counts, 1)
                row *= axes
                row[0] += row[1]
                np.add(row[0], row[2], out=rotated[:, axis])
            _set_vectors(workspace, name, rotated)


@dataclass(frozen=True)
class RandomJitter(_PointTransform):
    """Add Gaussian noise with standard deviation `std` to each coordinate of each point."""

    std: float

    stream_name = "RandomJitter"
    checkpoint_format = "RandomJitter(std={0.std!r})"
    change = Change.NOISE

    def __post_init__(self) -> None:
        object.__setattr__(self, "std", validate_length("std", self.std, allow_zero=True))

    @property
    def output_fields(self) -> tuple[str, ...]:
        return (PEPTIDE_POSITION,)

    def get_input_fields(self, schema: Schema) -> Iterable[str]:
        return [*super().get_input_fields(schema), *ANGLE_SOURCES, "atom_residue"]

    def move_points(self, workspace: Workspace, names: list[str], keys: Array) -> None:
        derived.record_chain_breaks(workspace)
        original_points: dict[str, Array] = {}
        for name in sorted(names, key=lambda name: -math.prod(workspace.schema[name].item_shape)):
            points, width = workspace[name], math.prod(workspace.schema[name].item_shape)
            noise = _sample_normal(
                hash_counters(keys, derive_key(name)),
                workspace.get_row_counts(name),
                width,
                self.std,
            )
            moved = np.add(
                points, noise.reshape(points.shape), out=_allocate_like(workspace, points)
            )
            for other_name, other_original in original_points.items():
                _sync_duplicate_points(workspace, name, moved, other_name, other_original)
            _set_vectors(workspace, name, moved)
            original_points[name] = points


def _sync_duplicate_points(
    workspace: Workspace, name: str, moved: Array, other_name: str, other_original: Array
) -> None:
    """Give points of field `name` that are also in `other_name` the same noise as they got there.

    For example, a CA atom is in both `pos` and `backbone`. Points are compared within one member
    of a set, or between a member and the member of another set that it belongs to.
    """
    schema, other_moved = workspace.schema, workspace[other_name]
    sets, other_sets = schema[name].sets, schema[other_name].sets
    if not moved.size or not other_moved.size:
        return
    if (mask := get_mask(workspace, other_name)) is not None:
        other_original = np.where(mask[..., None], other_original, np.nan)  # NaN equals nothing.
    if sets != other_sets:
        index_fields = [
            spec.name for spec in schema.fields if (spec.dims, spec.into) == (sets, other_sets)
        ]
        if not index_fields or len(sets) != 1 or len(other_sets) != 1:
            return
        parent_indices = workspace.get_global_indices(index_fields[0])
        other_original, other_moved = (
            column.take(parent_indices, 0) for column in (other_original, other_moved)
        )
    row_count = len(moved)
    original, moved, other_original, other_moved = (
        array.reshape(row_count, -1, 3)
        for array in (workspace[name], moved, other_original, other_moved)
    )
    if original.shape[1] > _MAX_PAIRWISE_POINTS:
        rows, indices, other_indices = _match_points(original, other_original)
        moved[rows, indices] = other_moved[rows, other_indices]
        return
    for index, other_index in np.ndindex(original.shape[1], other_original.shape[1]):
        is_same = original[:, index, 0] == other_original[:, other_index, 0]
        for axis in 1, 2:
            is_same &= original[:, index, axis] == other_original[:, other_index, axis]
        copies = slice(None) if is_same.all() else np.flatnonzero(is_same)
        moved[copies, index] = other_moved[copies, other_index]


def _match_points(points: Array, others: Array) -> tuple[Array, Array, Array]:
    """Match each of `points` [rows, M, 3] to the last equal one in its row of `others`.

    Returns the row, the index in `points` and the index in `others` of each match.
    """
    both, other_count = np.concatenate([others, points], axis=1), others.shape[1]
    # The sort is stable, so a point follows the equal ones of `others`.
    order = np.lexsort(both.transpose(2, 0, 1))
    is_other = order < other_count
    last_other = np.maximum.accumulate(is_other * np.arange(order.shape[1]), axis=1)
    rows, ranks = np.nonzero(~is_other)
    indices, candidates = order[rows, ranks], order[rows, last_other[rows, ranks]]
    is_match = (candidates < other_count) & (both[rows, indices] == both[rows, candidates]).all(1)
    return rows[is_match], indices[is_match] - other_count, candidates[is_match]


def _count_vectors(workspace: Workspace, name: str) -> Array:
    """Return each graph's number of vectors in the field `name`."""
    return workspace.get_row_counts(name) * math.prod(workspace.schema[name].item_shape[:-1])


def _allocate_like(workspace: Workspace, column: Array) -> Array:
    return workspace.allocate(column.shape, column.dtype)


def _set_vectors(workspace: Workspace, name: str, vectors: Array) -> None:
    if (mask := get_mask(workspace, name)) is not None:
        missing = np.flatnonzero(~mask)
        vectors.reshape(-1, 3)[missing] = workspace[name].reshape(-1, 3)[missing]
    workspace.values[name] = vectors.reshape(workspace[name].shape)


def _sample_normal(keys: Array, row_counts: Array, width: int, std: float = 1.0) -> Array:
    """Return normal samples: float32 [row_count, width] for each graph, concatenated.

    Each sample depends only on its graph's key and its index within the graph.
    """
    draw_counts = row_counts * -(-width // 2)
    draw_indices = expand_ranges(np.zeros_like(draw_counts), draw_counts)
    bits = hash_counters(draw_indices.view(np.uint64), keys.repeat(draw_counts))
    # The Box-Muller transform converts the two halves of each 64-bit draw to two normal samples.
    uniform = (bits.view(np.uint32) >> 1).view(np.int32).astype(np.float32)
    radius = np.sqrt(np.abs(np.log((uniform[::2] + 0.5) * 2.0**-31)) * (2 * std**2))
    angle = uniform[1::2] * (math.tau * 2.0**-31)
    np.multiply(radius, np.cos(angle), out=uniform[::2])
    np.multiply(radius, np.sin(angle), out=uniform[1::2])
    return uniform.reshape(-1, width + width % 2)[:, :width]


def _sample_rotations(keys: Array) -> Array:
    """Return [graphs, 3, 3] rotations. Four normal samples, normalized, are a random quaternion."""
    quaternions = _sample_normal(keys, np.ones(len(keys), np.int64), 4).astype(np.float64).T
    w, x, y, z = quaternions / np.sqrt(sum(quaternions**2))
    half_matrix = [
        [0.5 - y * y - z * z, x * y - z * w, x * z + y * w],
        [x * y + z * w, 0.5 - x * x - z * z, y * z - x * w],
        [x * z - y * w, y * z + x * w, 0.5 - x * x - y * y],
    ]
    return np.multiply(2, half_matrix).transpose(2, 0, 1)
