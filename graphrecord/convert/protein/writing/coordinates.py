"""Combines a graph with a model's coordinates and confidence into the atoms to write."""

from collections import Counter
from typing import Any

import gemmi
import numpy as np

from graphrecord.convert.protein import names
from graphrecord.convert.protein.atoms import MAX_COORDINATE, Header, decode_name
from graphrecord.convert.protein.residues import BACKBONE_ATOMS, CA
from graphrecord.convert.protein.writing import rows
from graphrecord.convert.protein.writing.rows import AtomRows, Model, ResidueRows
from graphrecord.errors import GraphRecordError
from graphrecord.model.arrays import Array
from graphrecord.model.atom_layouts import ATOM14, ATOM37, AtomLayout
from graphrecord.model.graph import Graph
from graphrecord.model.roles import is_protein

Shape = tuple[int, ...]

_MAX_PLDDT = 100
# The fields that hold each layout's coordinates and mask, in order of preference.
_FIELDS_BY_LAYOUT = {
    "atom37": ("atom37_pos", "atom37_mask"),
    "atom14": ("atom14_pos", "atom14_mask"),
    "backbone": ("backbone", "backbone_mask"),
    "ca": ("pos", ""),
}


def _build_slot_names(layout: AtomLayout) -> Array:
    """Return [residue types, slots]: the atom names, which are empty where a type has no atom."""
    slot_names = np.zeros((len(names.RESIDUE_TYPES), len(layout.labels)), "S8")
    for row, residue_name in enumerate(names.RESIDUE_TYPES):
        columns = {**layout.shared_columns, **layout.side_chains.get(residue_name, {})}
        slot_names[row, list(columns.values())] = list(columns)
    return slot_names


_SLOT_NAMES = {"atom37": _build_slot_names(ATOM37), "atom14": _build_slot_names(ATOM14)}
_SLOT_NAMES["backbone"] = _SLOT_NAMES["atom14"][:, : len(BACKBONE_ATOMS)]
_SLOT_NAMES["ca"] = _SLOT_NAMES["atom14"][:, CA, None]


def build_model(
    graph: Graph,
    coordinates: dict[str, Any],
    mask: Any,
    plddt: Any,
    partner_pos: Any,
    partner_plddt: Any,
) -> Model:
    """`coordinates` has the coordinate keywords that were passed to `write_structure`."""
    if len(coordinates) > 1:
        raise GraphRecordError(f"pass only one of {' and '.join(f'{k}=' for k in coordinates)}.")
    layout, pos = next(iter(coordinates.items())) if coordinates else (_find_layout(graph), None)
    residues = rows.read_residues(graph)
    if layout == "atom_pos":
        atoms = _build_listed_atoms(graph, len(residues.name), pos, mask, plddt)
    else:
        atoms = _build_slot_atoms(graph, residues, layout, pos, mask, plddt)
    if layout in ("atom37", "atom14"):  # These hold the atoms of a modified residue's parent.
        has_parent = residues.type != names.UNKNOWN
        residues.name[has_parent] = rows.STANDARD_NAMES[residues.type[has_parent]]

    has_partner_values = partner_pos is not None or partner_plddt is not None
    if "partner_pos" in graph.schema or has_partner_values:
        partners = rows.read_partner_atoms(graph, len(residues.name))
        if partner_pos is not None:
            partners = partners._replace(
                pos=_validate("partner_pos", partner_pos, partners.pos.shape)
            )
        if partner_plddt is not None:
            if plddt is None:
                raise GraphRecordError("partner_plddt= needs plddt= for the protein too.")
            values = _validate_plddt("partner_plddt", partner_plddt, partners.element.shape)
            partners = partners._replace(b_factor=values)
        elif plddt is not None:  # One column must not mix B-factors with pLDDT.
            partners = partners._replace(b_factor=np.zeros(len(partners.pos)))
        residues = rows.concatenate_rows(residues, rows.read_components(graph))
        atoms = rows.concatenate_rows(atoms, partners)

    header = rows.read_header(graph)
    if coordinates or plddt is not None or has_partner_values:  # It is no longer the experiment.
        header = Header(b_factor_is_plddt=header.b_factor_is_plddt or plddt is not None)
    residues, atoms = _group_atoms(residues, atoms)
    _check_values(residues, atoms)
    _name_unnamed_atoms(atoms)
    chains = rows.read_chains(graph, int(residues.chain.max()) + 1)
    name = str(rows.read_field(graph, "id", "structure").item())
    return Model(name, header, chains, residues, atoms)


def _find_layout(graph: Graph) -> str:
    """Return the layout of the most complete coordinates in `graph`."""
    if rows.is_atom_graph(graph) or "atom_pos" in graph.schema:
        return "atom_pos"
    has_residues = is_protein(graph.schema) or "residue_type" in graph.schema
    for layout, (field, _) in _FIELDS_BY_LAYOUT.items():
        if field in graph.schema and (layout != "ca" or has_residues):
            return layout
    raise GraphRecordError(
        f"the graph has no protein coordinates among its fields {list(graph.schema)}. Pass ca=, "
        "backbone=, atom37= or atom14=."
    )


def _validate(keyword: str, value: Any, *shapes: Shape) -> Array:
    array = rows.to_array(value)
    if array.shape not in shapes or array.dtype.kind not in "biuf":
        expected = " or ".join(str(list(shape)) for shape in dict.fromkeys(shapes))
        raise GraphRecordError(
            f"{keyword} is {array.dtype}{list(array.shape)}, but this graph needs numbers of shape "
            f"{expected}. To split the output for a batch, use batch.unbatch(output=Field(values, "
            'over="node")).'
        )
    return array


def _validate_plddt(keyword: str, value: Any, *shapes: Shape) -> Array:
    """Return the values on the scale from 0 to 100, by the rule that the converter reads with."""
    values = _validate(keyword, value, *shapes).astype(np.float64)
    if not ((values >= 0) & (values <= _MAX_PLDDT)).all():
        raise GraphRecordError(
            f"{keyword} must be from 0 to 100, or from 0 to 1, but it is from {values.min():g} to "
            f"{values.max():g}."
        )
    return values * _MAX_PLDDT if values.max(initial=0) <= 1 else values


def _build_listed_atoms(
    graph: Graph, residue_count: int, pos: Any, mask: Any, plddt: Any
) -> AtomRows:
    atoms = rows.read_atoms(graph)
    shape = atoms.element.shape
    if pos is not None:
        atoms = atoms._replace(pos=_validate("atom_pos", pos, (*shape, 3)))
    if plddt is not None:
        values = _validate_plddt("plddt", plddt, (residue_count,), shape)
        atoms = atoms._replace(b_factor=values if values.shape == shape else values[atoms.residue])
    return atoms if mask is None else rows.take_rows(atoms, _validate("mask", mask, shape) != 0)


def _build_slot_atoms(
    graph: Graph, residues: ResidueRows, layout: str, pos: Any, mask: Any, plddt: Any
) -> AtomRows:
    """Return the atoms of a layout with a fixed number of slots per residue."""
    if layout in ("atom37", "atom14"):
        rows.read_field(graph, "residue_type")
    count, slot_names = len(residues.name), _SLOT_NAMES[layout][residues.type]
    pos_field, mask_field = _FIELDS_BY_LAYOUT[layout]
    shapes: dict[str, list[Shape]] = {
        "ca": [(count, 3)],
        "backbone": [(count, 4, 3), (count, 3, 3)],
    }
    is_stored = pos is None
    pos = _validate(
        pos_field if is_stored else layout,
        graph[pos_field] if is_stored else pos,
        *shapes.get(layout, [(*slot_names.shape, 3)]),
    )
    shape = pos.shape[:-1]
    slot_count = shape[1] if len(shape) > 1 else 1
    pos, slot_names = pos.reshape(count, slot_count, 3), slot_names[:, :slot_count]

    is_protein_residue = residues.molecule_type == names.PROTEIN
    is_written = (slot_names != b"") & is_protein_residue[:, None]
    is_present = rows.read_field(graph, mask_field, slot_names != b"OXT")[:, :slot_count] != 0
    if mask is not None:
        is_written &= _validate("mask", mask, shape).reshape(count, slot_count) != 0
    if is_stored:
        is_written &= is_present
    elif mask is None:
        # A model may build an atom that the graph lacks. One that is still 0 is a placeholder.
        is_written &= is_present | (pos.any(axis=2) & (slot_names != b"OXT"))
    residue, slot = is_written.nonzero()

    if plddt is not None:
        values = _validate_plddt("plddt", plddt, (count,), shape)
    else:
        values = _read_residue_b_factors(graph, count)
    atom_names = slot_names[residue, slot]
    atoms = AtomRows(
        atom_names,
        rows.get_standard_elements(atom_names),
        residue,
        pos[residue, slot],
        values[residue] if values.ndim == 1 else values[residue, slot],
        np.zeros(len(residue)),
    )
    if is_protein_residue.all():
        return atoms
    # The components of an atom graph keep their stored atoms.
    stored = rows.read_atoms(graph)
    if plddt is not None:
        stored = stored._replace(b_factor=values.reshape(count, -1)[stored.residue, 0])
    return rows.concatenate_rows(atoms, rows.take_rows(stored, ~is_protein_residue[stored.residue]))


def _read_residue_b_factors(graph: Graph, residue_count: int) -> Array:
    b_factors = np.zeros(residue_count)
    if not rows.is_atom_graph(graph):
        return rows.read_field(graph, "b_factor", b_factors)
    atoms = rows.read_atoms(graph)
    is_alpha_carbon = atoms.name == b"CA"
    b_factors[atoms.residue[is_alpha_carbon]] = atoms.b_factor[is_alpha_carbon]
    return b_factors


def _group_atoms(residues: ResidueRows, atoms: AtomRows) -> tuple[ResidueRows, AtomRows]:
    """Sort the atoms by residue, and drop the residues that have none."""
    if not len(atoms.residue):
        raise GraphRecordError("there are no atoms to write: the graph is empty, or all masked.")
    if (atoms.residue[1:] < atoms.residue[:-1]).any():
        atoms = rows.take_rows(atoms, atoms.residue.argsort(kind="stable"))
    has_atoms = np.bincount(atoms.residue, minlength=len(residues.name)) > 0
    if has_atoms.all():
        return residues, atoms
    new_index = has_atoms.cumsum() - 1
    return rows.take_rows(residues, has_atoms), atoms._replace(residue=new_index[atoms.residue])


def _check_values(residues: ResidueRows, atoms: AtomRows) -> None:
    is_valid = np.abs(atoms.pos, dtype=np.float64) <= MAX_COORDINATE
    if not is_valid.all():
        atom = is_valid.all(axis=1).argmin()
        row = atoms.residue[atom]
        raise GraphRecordError(
            f"atom {decode_name(atoms.name[atom])} in residue {decode_name(residues.name[row])} "
            f"{residues.number[row]} (row {row}) has the coordinates {atoms.pos[atom].tolist()}; "
            f"each must be a number within ±{MAX_COORDINATE:,.0f} Å. Exclude the atom with mask=."
        )
    if not np.isfinite(atoms.b_factor).all():
        raise GraphRecordError("a B-factor is not finite. Replace the field, or pass plddt=.")


def _name_unnamed_atoms(atoms: AtomRows) -> None:
    """Number the atoms that have no name by element, as C1, C2, N1, within each residue."""
    unnamed_rows = np.flatnonzero(atoms.name == b"")
    if not len(unnamed_rows):
        return
    residue = atoms.residue[unnamed_rows]
    is_neighbour = np.isin(atoms.residue, residue)
    used = set(
        zip(atoms.residue[is_neighbour].tolist(), atoms.name[is_neighbour].tolist(), strict=True)
    )
    counts = Counter[tuple[int, int]]()
    keys = zip(residue.tolist(), atoms.element[unnamed_rows].tolist(), strict=True)
    for row, key in zip(unnamed_rows.tolist(), keys, strict=True):
        symbol, name = gemmi.Element(key[1]).name.upper(), b""
        while (key[0], name) in used:
            counts[key] += 1
            name = f"{symbol}{counts[key]}".encode()
        atoms.name[row] = name
