"""Reads a graph's stored fields into the residue, chain and atom rows of a structure file."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from graphrecord.convert.protein import names
from graphrecord.convert.protein.atoms import Header
from graphrecord.convert.protein.residues import INSERTION_CODES
from graphrecord.convert.protein.stored_names import decode_atom_names, parse_modifications
from graphrecord.errors import GraphRecordError
from graphrecord.model.arrays import Array, is_tensor, promote_to_float32, to_numpy
from graphrecord.model.graph import Graph

MAX_NAME_LENGTH = 7  # limit of gemmi's FlatStructure
STANDARD_NAMES = np.array(names.RESIDUE_TYPES, "S8")
_ATOM_NAMES = np.array([*names.ATOM_TYPES[:-1], ""], "S8")
_INSERTION_BYTES = np.array([ord(code or " ") for code in INSERTION_CODES], np.int8)
_ELEMENT_BY_INITIAL = np.zeros(256, np.int64)
_ELEMENT_BY_INITIAL[list(b"CNOS")] = 6, 7, 8, 16
_LIGAND_NAME = "LIG"  # for the molecule of --ligand


class ResidueRows(NamedTuple):
    """Parallel arrays with one row per protein residue or component."""

    name: Array  # S8
    type: Array  # index into RESIDUE_TYPES
    molecule_type: Array
    number: Array
    insertion_code: Array  # ASCII; a space for none
    chain: Array
    sequence_position: Array  # -1 outside a polymer


class AtomRows(NamedTuple):
    """Parallel arrays with one row per atom."""

    name: Array  # S8; empty if the graph has none
    element: Array
    residue: Array  # row of ResidueRows
    pos: Array
    b_factor: Array
    charge: Array


class ChainRow(NamedTuple):
    name: str
    sequence: str  # empty if unknown
    entity: int  # 0 if unknown


class Model(NamedTuple):
    """The content of one file. Each residue has atoms, and they are contiguous."""

    name: str
    header: Header
    chains: list[ChainRow]
    residues: ResidueRows
    atoms: AtomRows

    @property
    def chain_indices(self) -> list[int]:
        """The chains that have residues. A crop can leave others."""
        return np.flatnonzero(np.bincount(self.residues.chain)).tolist()


def take_rows[Rows: (ResidueRows, AtomRows)](rows: Rows, indices: Array) -> Rows:
    return type(rows)(*[column[indices] for column in rows])


def concatenate_rows[Rows: (ResidueRows, AtomRows)](first: Rows, second: Rows) -> Rows:
    return type(first)(*map(np.concatenate, zip(first, second, strict=True)))


def to_array(value: Any) -> Array:
    if is_tensor(value):
        return to_numpy(promote_to_float32(value) if value.is_floating_point() else value)
    return np.asarray(value)


def is_atom_graph(graph: Graph) -> bool:
    return graph.schema.metadata.get("nodes") == "atoms"


def read_field(graph: Graph, name: str, default: Any = None) -> Array:
    """Return the field `name` as an array. Without `default`, the field is required."""
    if name in graph.schema:
        return to_array(graph[name])
    if default is None:
        raise GraphRecordError(
            f"the graph lacks the field {name!r}. Add it to the fields= that the data is read with."
        )
    return np.asarray(default)


def _read_codes(graph: Graph, name: str, vocabulary: Sequence[str], default: Any = None) -> Array:
    """Return the class indices in the field `name`, which must have the converter's classes."""
    codes = read_field(graph, name, default)
    if name in graph.schema:
        stored_classes = graph.schema[name].vocabulary[: len(vocabulary)]
        if (
            stored_classes not in ((), tuple(vocabulary))
            or codes.dtype.kind not in "iu"
            or codes.ndim != 1
            or (len(codes) and not 0 <= codes.min() <= codes.max() < len(vocabulary))
        ):
            raise GraphRecordError(
                f"field {name!r} must hold one index per row into the converter's "
                f"{len(vocabulary)} classes: {', '.join(vocabulary[:5])}, ..."
            )
    return codes


def _encode_residue_names(residue_names: Sequence[str]) -> Array:
    encoded = np.array(
        [(_LIGAND_NAME if name == "ligand" else name).encode() for name in residue_names], bytes
    )
    if encoded.itemsize > MAX_NAME_LENGTH:
        raise GraphRecordError(
            f"the residue name {max(residue_names, key=len)!r} has more than {MAX_NAME_LENGTH} "
            "bytes. Replace it with a shorter one."
        )
    return encoded.astype("S8")


def read_residues(graph: Graph) -> ResidueRows:
    """Return the nodes of a residue graph, or the set "residue" of an atom graph."""
    if is_atom_graph(graph):
        read_field(graph, "residue")
    count = graph.sizes.get("residue" if is_atom_graph(graph) else "node", 0)
    zeros = np.zeros(count, np.int64)
    types = _read_codes(graph, "residue_type", names.RESIDUE_TYPES, zeros + names.UNKNOWN)
    chain = read_field(graph, "chain", zeros)
    position = read_field(graph, "sequence_position", np.arange(count))
    residue_names = STANDARD_NAMES[types]
    if "chain_modifications" in graph.schema and "sequence_position" in graph.schema:
        for chain_index, text in enumerate(graph["chain_modifications"]):
            for code, index, name in parse_modifications(text):
                is_match = (position == index) & (chain == chain_index) & (types == code)
                residue_names[is_match] = _encode_residue_names([name])
    molecule_type = zeros + names.PROTEIN
    if is_atom_graph(graph) and not {"keep", "ligand"}.isdisjoint(graph.schema.metadata):
        atom_types = _read_codes(graph, "molecule_type", names.MOLECULE_TYPES)
        molecule_type[read_field(graph, "residue")] = atom_types
        rows = np.flatnonzero(molecule_type != names.PROTEIN)
        residue_names[rows] = _encode_residue_names(
            read_field(graph, "component_name")[rows].tolist()
        )
    return ResidueRows(
        residue_names,
        types,
        molecule_type,
        read_field(graph, "residue_number", position + 1),
        _INSERTION_BYTES[_read_codes(graph, "insertion_code", INSERTION_CODES, zeros)],
        chain,
        position,
    )


def read_components(graph: Graph) -> ResidueRows:
    """Return the set "component" of a residue graph."""
    component_names = _encode_residue_names(read_field(graph, "component_name").tolist())
    zeros = np.zeros(len(component_names), np.int64)
    molecule_type = zeros + names.LIGAND
    atom_types = _read_codes(graph, "molecule_type", names.MOLECULE_TYPES)
    molecule_type[read_field(graph, "partner_component")] = atom_types
    return ResidueRows(
        component_names,
        zeros + names.UNKNOWN,
        molecule_type,
        read_field(graph, "component_number"),
        _INSERTION_BYTES[_read_codes(graph, "component_insertion_code", INSERTION_CODES, zeros)],
        read_field(graph, "component_chain"),
        read_field(graph, "component_sequence_position", zeros - 1),
    )


def get_standard_elements(atom_names: Array) -> Array:
    """Return the atomic numbers of atoms that have one of the 37 standard names, as S8."""
    elements: Array = _ELEMENT_BY_INITIAL[atom_names.view(np.uint8)[::8]]
    return elements


def read_atoms(graph: Graph) -> AtomRows:
    """Return the nodes of an atom graph, or the set "atom" of a residue graph."""
    prefix = "" if is_atom_graph(graph) else "atom_"
    atom_names = _ATOM_NAMES[_read_codes(graph, "atom_type", names.ATOM_TYPES)]
    is_other = atom_names == b""
    element = read_field(
        graph, f"{prefix}element", None if is_other.any() else get_standard_elements(atom_names)
    )
    if "atom_name" in graph.schema:
        atom_names[is_other] = decode_atom_names(read_field(graph, "atom_name")[is_other])
    zeros = np.zeros(len(atom_names))
    return AtomRows(
        atom_names,
        element,
        read_field(graph, f"{prefix}residue"),
        read_field(graph, f"{prefix}pos"),
        read_field(graph, f"{prefix}b_factor", zeros),
        read_field(graph, "formal_charge", zeros) if is_atom_graph(graph) else zeros,
    )


def read_partner_atoms(graph: Graph, first_residue: int) -> AtomRows:
    """Return the set "partner". Component 0 becomes the residue row `first_residue`."""
    pos = read_field(graph, "partner_pos")
    zeros = np.zeros(len(pos))
    return AtomRows(
        decode_atom_names(read_field(graph, "partner_atom_name", np.zeros((len(pos), 4)))),
        read_field(graph, "partner_element"),
        read_field(graph, "partner_component") + first_residue,
        pos,
        read_field(graph, "partner_b_factor", zeros),
        read_field(graph, "formal_charge", zeros),
    )


def read_chains(graph: Graph, count: int) -> list[ChainRow]:
    """Return `count` or more chains. Without `chain_name`, they are all named A."""
    count = max(count, graph.sizes.get("chain", 0))
    schema = graph.schema
    has_sequences = all(name in schema for name in ("chain_sequence", "sequence_position", "chain"))
    return list(
        map(
            ChainRow,
            graph["chain_name"] if "chain_name" in schema else ["A"] * count,
            graph["chain_sequence"] if has_sequences else [""] * count,
            read_field(graph, "chain_entity", [0] * count).tolist(),
        )
    )


def read_header(graph: Graph) -> Header:
    return Header(
        resolution=read_field(graph, "resolution", math.nan).item(),
        method=read_field(graph, "method", "").item(),
        deposited=read_field(graph, "deposited", "").item(),
        released=read_field(graph, "released", "").item(),
        b_factor_is_plddt=read_field(graph, "b_factor_is_plddt", False).item(),
    )
