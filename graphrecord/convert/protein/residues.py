"""Finds the amino-acid residues of the polymer chains in an atom table."""

import string
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from graphrecord.convert.protein.atoms import (
    CARBON,
    HYDROGEN,
    AtomTable,
    Floats,
    Indices,
    Mask,
    Names,
    decode_name,
    find_group_starts,
    match_name,
    match_names,
)
from graphrecord.convert.protein.chains import Chain, build_polymer_chains
from graphrecord.convert.protein.conformers import Conformers, select_conformers
from graphrecord.convert.protein.names import (
    AMINO_ACID_ATOMS,
    CALCIUM_NAMES,
    LETTERS,
    O_ALIASES,
    RESIDUE_TYPES,
    SIMULATION_NAMES,
    UNKNOWN,
    get_amino_acid_letter,
    get_parent_type,
    get_residue_type,
)
from graphrecord.errors import GraphRecordError
from graphrecord.transforms.geometry import find_fragment_starts

BACKBONE_ATOMS = ("N", "CA", "C", "O")
N, CA, C, OXYGEN = range(4)
INSERTION_CODES = ("", *string.ascii_uppercase, *string.ascii_lowercase, *string.digits)

_NOT_AMINO_ACID = -1
_LETTER_CODES = np.frombuffer(LETTERS.encode(), np.uint8)
_LETTER_BY_NAME = dict(zip(RESIDUE_TYPES, LETTERS, strict=True))
_STANDARD_NAMES = [name.encode() for name in RESIDUE_TYPES]
_TYPE_BY_STANDARD_NAME = {name: code for code, name in enumerate(_STANDARD_NAMES[:UNKNOWN])}
_INSERTION_CODE_OF_BYTE = np.full(256, -1, np.int32)
_INSERTION_CODE_OF_BYTE[[ord(code or " ") for code in INSERTION_CODES]] = range(
    len(INSERTION_CODES)
)


@dataclass(frozen=True)
class Residues:
    """Parallel arrays with one row per residue, in file order."""

    name: Names  # as in the file
    type: NDArray[np.int64]  # index into RESIDUE_TYPES
    number: NDArray[np.int32]
    insertion_code: NDArray[np.int32]  # index into INSERTION_CODES
    chain: NDArray[np.int32]  # zero-based chain index
    sequence_position: NDArray[np.int32]  # zero-based index into the chain's full sequence
    b_factor: NDArray[np.float32]
    backbone: Floats  # [residues, 4, 3]; zero where the mask is false
    backbone_mask: Mask
    backbone_rows: Indices  # [residues, 4]: rows of the atom table; -1 where the mask is false
    starts_fragment: Mask  # not bonded to the previous residue

    @property
    def letters(self) -> str:
        return _LETTER_CODES[self.type].tobytes().decode()


class ResidueSelection(NamedTuple):
    """The atom table rows that the protein residues were extracted from."""

    conformers: Conformers
    starts: Indices  # the first atom of each residue in the table, protein or not
    backbone: Indices  # [residues, 4]; -1 for a missing atom
    type_atom: Indices  # per residue: an atom whose residue name is the selected type


def extract_protein_residues(atoms: AtomTable) -> tuple[Residues, list[Chain], ResidueSelection]:
    starts = np.flatnonzero(find_group_starts(atoms.residue))
    types = _get_residue_types(atoms, starts)
    has_ca = np.logical_or.reduceat(match_name(atoms.name, b"CA"), starts)
    is_calcium = match_names(atoms.residue_name[starts], CALCIUM_NAMES)
    conformers = select_conformers(
        atoms, starts, (types != _NOT_AMINO_ACID) | (has_ca & ~is_calcium)
    )
    rows = _find_backbone_rows(conformers)
    type_atom = np.where(conformers.type_atom < 0, rows[:, CA], conformers.type_atom)
    types = types[atoms.residue[type_atom]]

    # A residue with an unknown name is classified by its atoms.
    has_amino_acid_atoms = (rows[:, [N, C]] >= 0).all(axis=1) | (
        atoms.in_polymer[rows[:, CA]] & (atoms.element[rows[:, CA]] == CARBON)
    )
    is_amino_acid = (rows[:, CA] >= 0) & ((types != _NOT_AMINO_ACID) | has_amino_acid_atoms)
    rows, types = rows[is_amino_acid], types[is_amino_acid]
    atoms.check_atoms(rows[rows >= 0])
    starts_chain = find_group_starts(atoms.chain[rows[:, CA]])
    starts_fragment = find_fragment_starts(atoms.pos.take(rows, axis=0), rows >= 0, starts_chain)
    is_polymer = _find_polymer_residues(
        atoms, rows[:, CA], types != _NOT_AMINO_ACID, starts_fragment
    )

    rows, types, starts_fragment = rows[is_polymer], types[is_polymer], starts_fragment[is_polymer]
    ca, mask = rows[:, CA], rows >= 0
    type_atom = type_atom[is_amino_acid][is_polymer]
    names = atoms.residue_name[type_atom]
    parents = dict(atoms.header.parents)
    for row in np.flatnonzero((types == _NOT_AMINO_ACID) | (types == UNKNOWN)):
        name = decode_name(names[row])
        types[row] = get_parent_type(name)
        if name in SIMULATION_NAMES:
            if types[row] == UNKNOWN:
                types[row] = RESIDUE_TYPES.index(SIMULATION_NAMES[name])
            parents[name] = RESIDUE_TYPES[types[row]]
    chain, position, chains = build_polymer_chains(
        atoms,
        ca,
        starts_fragment,
        _LETTER_CODES[types],
        lambda name, _: _LETTER_BY_NAME.get(name) or get_amino_acid_letter(name, parents),
    )
    residues = Residues(
        name=names,
        type=types.astype(np.int64),
        number=atoms.residue_number[ca],
        insertion_code=encode_insertion_codes(atoms, ca),
        chain=chain,
        sequence_position=position,
        b_factor=atoms.b_factor[ca],
        backbone=np.where(mask[..., None], atoms.pos.take(rows, axis=0), 0.0),
        backbone_mask=mask,
        backbone_rows=rows,
        starts_fragment=starts_fragment,
    )
    return residues, chains, ResidueSelection(conformers, starts, rows, type_atom)


def _get_residue_types(atoms: AtomTable, starts: Indices) -> Indices:
    names = atoms.residue_name[starts]
    encoded_names = names.tolist()
    types, ambiguous_names = dict(_TYPE_BY_STANDARD_NAME), []
    for encoded_name in set(encoded_names) - types.keys():
        code = get_residue_type(name := decode_name(encoded_name), atoms.header.parents)
        types[encoded_name] = _NOT_AMINO_ACID if code is None else code
        # These names are also used for other molecules: HSE is homoserine, and UNK any ligand.
        if (name == "UNK" or name in SIMULATION_NAMES) and name not in atoms.header.parents:
            ambiguous_names.append(encoded_name)
    residue_types = np.fromiter(map(types.get, encoded_names), np.intp, len(names))
    if ambiguous_names:
        is_ambiguous = match_names(names, tuple(ambiguous_names))
        residue_types[is_ambiguous & find_foreign_residues(atoms, starts)] = _NOT_AMINO_ACID
    return residue_types


def find_foreign_residues(atoms: AtomTable, starts: Indices) -> Mask:
    """Mask the residues whose heavy atoms cannot be those of one standard amino acid."""
    is_foreign = ~match_names(atoms.name, AMINO_ACID_ATOMS) & (atoms.element != HYDROGEN)
    # Open Babel names each atom after its element.
    is_carbon = match_name(atoms.name, b"C") & (atoms.altloc == 0) & (atoms.occupancy % 1 == 0)
    has_foreign_atom: Mask = np.logical_or.reduceat(is_foreign, starts)
    return has_foreign_atom | (np.add.reduceat(is_carbon, starts) > 1)


def _find_backbone_rows(conformers: Conformers) -> Indices:
    """Return [positions, 4]: the atom table rows of N, CA, C and O, or -1 where missing."""
    rows = np.stack([conformers.find_atoms(name.encode()) for name in BACKBONE_ATOMS], axis=1)
    for name in O_ALIASES:
        lacks_oxygen = (rows[:, OXYGEN] < 0) & (rows[:, C] >= 0)
        if lacks_oxygen.any():
            rows[lacks_oxygen, OXYGEN] = conformers.find_atoms(name)[lacks_oxygen]
    return rows


def _find_polymer_residues(
    atoms: AtomTable, ca: Indices, is_known: Mask, starts_fragment: Mask
) -> Mask:
    """Mask the residues of polymer chains, excluding free amino acids and similar ligands."""
    fragment = np.cumsum(starts_fragment) - 1
    is_hetero, is_outside = atoms.is_hetero[ca], atoms.outside_polymer[ca]
    is_chain = np.bincount(fragment, ~(is_hetero & is_outside)) > 0
    # A modified residue is HETATM even in a chain; a standard one is HETATM only as a ligand.
    is_free_amino_acid = is_hetero.copy()
    is_free_amino_acid[is_hetero] = [
        name in _STANDARD_NAMES for name in atoms.residue_name[ca[is_hetero]]
    ]
    is_single_residue_polymer = is_known & (
        atoms.in_polymer[ca] | ~(is_outside | is_free_amino_acid)
    )
    return np.where(
        np.bincount(fragment)[fragment] > 1, is_chain[fragment], is_single_residue_polymer
    )


def encode_insertion_codes(atoms: AtomTable, rows: Indices) -> NDArray[np.int32]:
    codes = _INSERTION_CODE_OF_BYTE[atoms.insertion_code[rows]]
    if (codes < 0).any():
        raise GraphRecordError(
            f"{atoms.describe_residue(rows[codes.argmin()])} has an insertion code "
            "that is not a letter or a digit."
        )
    return codes
