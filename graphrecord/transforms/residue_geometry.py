"""Per-residue arrays of atoms, frames and chi angles, as LazyColumns.

The host finds which atom goes where, from integer fields alone. Coordinates are only touched by
functions that take NumPy arrays or tensors.
"""

import functools
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from graphrecord.model.arrays import Array, convert_dtype, get_namespace, take_rows
from graphrecord.model.atom_layouts import CHI_PATH, FRAME_ATOMS, AtomLayout
from graphrecord.model.lazy_columns import ArrayContext, LazyColumn, put_rows
from graphrecord.model.roles import AtomFields, find_atom_fields, has_backbone
from graphrecord.transforms import geometry
from graphrecord.transforms.vectors import get_backbone_mask, get_mask
from graphrecord.transforms.workspace import Workspace

_SELENIUM = 34
_FLOAT32 = np.dtype(np.float32)


class _AtomAssignment(NamedTuple):
    """Point `sources[i]` of `points` belongs at the flat index `targets[i]` of `shape`."""

    points: Any
    sources: Array | None  # None stands for all points.
    targets: Array
    shape: tuple[int, int]  # Residues and columns.

    def create_mask(self) -> Array:
        mask = np.zeros(self.shape, bool)
        mask.reshape(-1)[self.targets] = True
        return mask


@functools.lru_cache(maxsize=64)
def _build_column_table(
    layout: AtomLayout, residue_names: tuple[str, ...], atom_names: tuple[str, ...]
) -> Array:
    rows = [[layout.get_column(residue, atom) for atom in atom_names] for residue in residue_names]
    return np.array(rows, np.int64)


def _assign_backbone(workspace: Workspace, layout: AtomLayout) -> _AtomAssignment:
    (columns,) = _build_column_table(layout, ("",), workspace.schema["backbone"].vocabulary)
    mask, width = get_backbone_mask(workspace), len(layout.labels)
    sources = np.flatnonzero(mask & (columns >= 0))
    targets = np.add.outer(np.arange(len(mask)) * width, columns).take(sources)
    return _AtomAssignment(workspace.get_argument("backbone"), sources, targets, (len(mask), width))


def _classify_atoms(workspace: Workspace, fields: AtomFields) -> tuple[Array, Array]:
    """Return each atom's batch-global residue index, and its flat index in a column table."""
    residue_names, atom_names = (
        workspace.schema[n].vocabulary for n in ("residue_type", "atom_type")
    )
    residues = workspace.get_global_indices(fields.residue)
    residue_types = workspace.get_categories("residue_type")
    keys = take_rows(residue_types * len(atom_names), residues)
    keys += workspace.get_categories("atom_type")
    if fields.element in workspace and "MET" in residue_names and "SD" in atom_names:
        # As in AlphaFold, the selenium of selenomethionine takes the column of the sulphur.
        atoms = np.flatnonzero(workspace[fields.element] == _SELENIUM)
        methionine = residue_names.index("MET")
        atoms = atoms[residue_types[residues[atoms]] == methionine]
        keys[atoms] = methionine * len(atom_names) + atom_names.index("SD")
    return residues, keys


def _assign_atoms(workspace: Workspace, layout: AtomLayout) -> _AtomAssignment:
    schema, width = workspace.schema, len(layout.labels)
    if (fields := find_atom_fields(schema)) is None:
        return _assign_backbone(workspace, layout)
    if fields not in workspace.scratch:
        workspace.scratch[fields] = _classify_atoms(workspace, fields)
    residues, keys = workspace.scratch[fields]
    vocabularies = schema["residue_type"].vocabulary, schema["atom_type"].vocabulary
    columns = take_rows(_build_column_table(layout, *vocabularies).reshape(-1), keys)
    is_assigned = columns >= 0
    if (mask := get_mask(workspace, fields.pos)) is not None:
        is_assigned &= mask
    targets = residues * width
    targets += columns
    sources = None if is_assigned.all() else np.flatnonzero(is_assigned)
    return _AtomAssignment(
        workspace.get_argument(fields.pos),
        sources,
        targets if sources is None else take_rows(targets, sources),
        (len(workspace["residue_type"]), width),
    )


def _defer_atom_array(atoms: _AtomAssignment) -> LazyColumn:
    return LazyColumn(partial(_scatter_points, atoms.shape), *atoms[:3])


def _scatter_points(
    shape: tuple[int, int], context: ArrayContext, points: Any, sources: Any, targets: Any
) -> Any:
    points = _flatten_points(points)
    result = context.allocate((*shape, 3), _FLOAT32)
    result[...] = 0
    put_rows(
        result.reshape(-1, 3), targets, points if sources is None else take_rows(points, sources)
    )
    return result


def _flatten_points(points: Any) -> Any:
    return convert_dtype(points.reshape(-1, 3), get_namespace(points).float32)


def prepare_atom_array(layout: AtomLayout, workspace: Workspace) -> tuple[Any, ...]:
    """Return float32 [residues, columns, 3] positions, 0 for a missing atom, and their mask."""
    atoms = _assign_atoms(workspace, layout)
    return _defer_atom_array(atoms), atoms.create_mask()


def prepare_frames(workspace: Workspace) -> tuple[Any, ...]:
    """Return the columns of `geometry.compute_frames`."""
    if has_backbone(workspace.schema):
        points, mask = workspace.get_argument("backbone"), get_backbone_mask(workspace)
    else:
        points, mask = prepare_atom_array(FRAME_ATOMS, workspace)
    has_atoms = mask[:, geometry.N] & mask[:, geometry.CA] & mask[:, geometry.C]
    frames = LazyColumn(lambda _, *inputs: geometry.compute_frames(*inputs), points, has_atoms)
    return tuple(LazyColumn(lambda _, parts, i: parts[i], frames, index) for index in range(3))


def prepare_chi_angles(workspace: Workspace) -> tuple[Any, ...]:
    """Return float32 [residues, 4] angles, 0 if undefined, and their mask."""
    atoms = _assign_atoms(workspace, CHI_PATH)
    # Windows that span two residues end up in the three columns that the mask leaves out.
    is_present = np.append(atoms.create_mask(), [False] * 3)
    has_bond = is_present[:-1] & is_present[1:]
    mask = (has_bond[:-2] & has_bond[2:]).reshape(atoms.shape)[:, :4].copy()
    angles = np.flatnonzero(mask)
    point_indices = np.empty(len(is_present), np.int64)
    point_indices[atoms.targets] = (
        np.arange(len(atoms.targets)) if atoms.sources is None else atoms.sources
    )
    corners = point_indices.take(angles + (angles >> 2) * 3 + np.arange(4)[:, None])
    return LazyColumn(partial(_compute_chi_angles, mask.shape), atoms.points, corners, angles), mask


def _compute_chi_angles(
    shape: tuple[int, int], context: ArrayContext, points: Any, corners: Any, angles: Any
) -> Any:
    corner_points = take_rows(_flatten_points(points), corners.reshape(-1))
    result = context.allocate(shape, _FLOAT32)
    result[...] = 0
    result.reshape(-1)[angles] = geometry.compute_dihedrals(
        corner_points.reshape(4, len(angles), 3)
    )
    return result
