"""Distances, directions, angles and frames, shared by the converter and the transforms.

Every function takes the concatenated values of many graphs. Each graph's result is bit-identical
to the result for that graph alone. The `compute_` functions take NumPy arrays or tensors.
"""

from typing import Any

import numpy as np

from graphrecord.model.arrays import (
    Array,
    convert_dtype,
    get_namespace,
    is_tensor,
    promote_to_float32,
    take_rows,
)
from graphrecord.model.derivations import ANGLE_FEATURES as ANGLE_FEATURES
from graphrecord.model.derivations import EDGE_FEATURES as EDGE_FEATURES
from graphrecord.threads import run_in_parallel

EDGE_UNITS = "{}, 1, 1, 1"
N, CA, C = range(3)

_MAX_PEPTIDE_BOND_LENGTH = 2.0  # Å; the ideal is 1.33
_MAX_CA_DISTANCE = 4.3  # Å; the ideal is 3.8
_MIN_FRAME_HEIGHT = 1e-3  # Å, of N above the line through CA and C; the ideal is 1.36
_EDGES_PER_BLOCK = 1 << 15  # Their temporary arrays stay in the CPU's cache.


def compute_edge_geometry(pos: Any, edge_index: Any, out: Any = None, thread_count: int = 1) -> Any:
    """Return float32 [E, 4]: each edge's length and unit vector from its target to its source."""
    xp, edge_count, pos = get_namespace(pos), edge_index.shape[1], promote_to_float32(pos)
    geometry = (
        xp.empty((edge_count, 4), dtype=xp.float32, device=pos.device) if out is None else out
    )
    # Rows of four numbers are gathered several times faster than rows of three.
    padded = xp.zeros((len(pos), 4), dtype=pos.dtype, device=pos.device)
    padded[:, 1:] = pos
    block_size = max(edge_count, 1) if is_tensor(pos) else _EDGES_PER_BLOCK

    def compute_block(start: int) -> None:
        source, target = edge_index[:, start : start + block_size]
        vectors = take_rows(padded, source)
        vectors -= take_rows(padded, target)
        vectors = convert_dtype(vectors, xp.float32)
        squares = convert_dtype(vectors * vectors, pos.dtype)
        distance, divisor = _compute_length(squares[:, 1] + squares[:, 2] + squares[:, 3])
        block = geometry[start : start + block_size]
        block[:, 0] = distance
        for axis in 1, 2, 3:
            block[:, axis] = vectors[:, axis] / divisor

    run_in_parallel(thread_count, compute_block, list(range(0, edge_count, block_size)))
    return geometry


def _compute_length(squared_length: Any) -> tuple[Any, Any]:
    """Return the length, and the same with 1 in place of 0. Both have finite gradients at 0."""
    xp, is_zero = get_namespace(squared_length), squared_length == 0
    if not is_tensor(is_zero) and not is_zero.any():
        return (np.sqrt(squared_length),) * 2
    divisor = xp.sqrt(xp.where(is_zero, 1, squared_length))
    return xp.where(is_zero, 0, divisor), divisor


def find_fragment_starts(backbone: Array, mask: Array, starts_chain: Array) -> Array:
    """Mask the residues that are not bonded to the previous residue.

    Chain breaks are detected by distance, because residue numbers can skip without a break and can
    be consecutive across one.
    """

    def is_longer(first: int, second: int, limit: float) -> Any:
        step = np.subtract(backbone[:-1, first].T, backbone[1:, second].T, order="C")
        return _dot(step, step) > limit**2

    has_bond_atoms = mask[:-1, C] & mask[1:, N]
    is_break = is_longer(C, N, _MAX_PEPTIDE_BOND_LENGTH)
    if not has_bond_atoms.all():
        is_break = np.where(has_bond_atoms, is_break, is_longer(CA, CA, _MAX_CA_DISTANCE))
    starts = starts_chain.copy()
    starts[1:] |= is_break
    return starts


def compute_backbone_angles(backbone: Any, mask: Any, starts_fragment: Any) -> Any:
    """Return float32 [N, 6]: sine and cosine of phi, psi and omega; both 0 if undefined."""
    xp = get_namespace(backbone)
    # Along N, CA, C, N, CA, C..., each four consecutive atoms give the next of phi, psi, omega.
    path = [promote_to_float32(backbone[:, : C + 1, axis].reshape(-1)) for axis in range(3)]
    is_present = mask[:, : C + 1].reshape(-1)
    is_bond = is_present[:-1] & is_present[1:]
    is_bond[2::3] &= ~starts_fragment[1:]
    # A missing bond gets zero length, which leaves its three angles undefined.
    bonds = [xp.where(is_bond, axis[1:] - axis[:-1], 0) for axis in path]
    before, after = [axis[:-1] for axis in bonds], [axis[1:] for axis in bonds]
    normals = _cross(before, after)
    earlier, later = [axis[:-1] for axis in normals], [axis[1:] for axis in normals]
    bond_lengths, _ = _compute_length(_dot(bonds, bonds))
    sine = bond_lengths[1:-1] * _dot([axis[:-2] for axis in bonds], later)
    cosine = _dot(earlier, later)
    length, divisor = _compute_length(sine * sine + cosine * cosine)

    angles = xp.zeros((3 * len(backbone), 2), dtype=xp.float32, device=backbone.device)
    for column, value in enumerate([sine, cosine]):
        angles[1:-2, column] = xp.where(length <= 1e-6, 0, value / divisor)
    return angles.reshape(-1, 6)


def compute_dihedrals(corners: Any) -> Any:
    """Return the angles in radians for `corners`, [4, angles, 3]; 0 if the points are collinear."""
    xp = get_namespace(corners)
    first, middle, last = map(_split_axes, corners[1:] - corners[:-1])
    later_normal = _cross(middle, last)
    sine = _compute_length(_dot(middle, middle))[0] * _dot(first, later_normal)
    cosine = _dot(_cross(first, middle), later_normal)
    return xp.atan2(sine, xp.where((sine == 0) & (cosine == 0), 1, cosine))


def compute_frames(backbone: Any, has_atoms: Any) -> tuple[Any, Any, Any]:
    """Return float32 rotations and translations, and their mask, by Gram-Schmidt from N, CA, C.

    The frame is the identity, and masked, if `has_atoms` is false or the atoms are collinear.
    """
    xp, backbone = get_namespace(backbone), promote_to_float32(backbone)
    if is_tensor(has_atoms) or not has_atoms.all():
        backbone = xp.where(has_atoms[:, None, None], backbone, 0)
    origin = _split_axes(backbone[:, CA])
    to_carbon, to_nitrogen = (
        [axis - start for axis, start in zip(_split_axes(backbone[:, atom]), origin, strict=True)]
        for atom in (C, N)
    )
    x_axis, _ = _normalize(to_carbon)
    z_axis, normal_length = _normalize(_cross(x_axis, to_nitrogen))
    mask = normal_length > _MIN_FRAME_HEIGHT
    entries = [
        entry for row in zip(x_axis, _cross(z_axis, x_axis), z_axis, strict=True) for entry in row
    ]
    if is_tensor(mask) or not mask.all():
        entries = [
            xp.where(mask, entry, int(index % 4 == 0)) for index, entry in enumerate(entries)
        ]
        origin = [xp.where(mask, axis, 0) for axis in origin]
    rotation, translation = (convert_dtype(xp.stack(a, 1), xp.float32) for a in (entries, origin))
    return rotation.reshape(-1, 3, 3), translation, mask


def _split_axes(vectors: Any) -> list[Any]:
    return [vectors[:, axis] for axis in range(3)]


def _normalize(vector: list[Any]) -> tuple[list[Any], Any]:
    length, divisor = _compute_length(_dot(vector, vector))
    return [axis / divisor for axis in vector], length


def _cross(first: Any, second: Any) -> list[Any]:
    return [first[i] * second[j] - first[j] * second[i] for i, j in ((1, 2), (2, 0), (0, 1))]


def _dot(first: Any, second: Any) -> Any:
    """Return the dot products of vectors that are stored as one row each for x, y and z."""
    return first[0] * second[0] + first[1] * second[1] + first[2] * second[2]
