"""The non-protein components of a structure: nucleic acids, ligands, ions and water."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from graphrecord.convert.protein import names, omissions
from graphrecord.convert.protein.accounting import AtomAccounting
from graphrecord.convert.protein.atoms import (
    HYDROGEN,
    AtomTable,
    Indices,
    Mask,
    Names,
    decode_name,
    find_group_starts,
    match_names,
)
from graphrecord.convert.protein.chains import Chain, build_polymer_chains
from graphrecord.convert.protein.conformers import select_conformers
from graphrecord.convert.protein.names import DNA, ION, LIGAND, PROTEIN, RNA, WATER
from graphrecord.convert.protein.residue_atoms import NO_ATOMS, Atoms
from graphrecord.convert.protein.residues import (
    CA,
    Residues,
    ResidueSelection,
    encode_insertion_codes,
    find_foreign_residues,
)
from graphrecord.convert.protein.settings import Settings
from graphrecord.convert.source import Omitted

_TYPES_BY_KEEP_VALUE = {"ligands": [LIGAND], "ions": [ION], "nucleic": [DNA, RNA], "water": [WATER]}
_REASON_BY_KEEP_VALUE = {
    "ligands": omissions.LIGAND,
    "ions": omissions.ION,
    "nucleic": omissions.NUCLEIC,
    "water": omissions.WATER,
}
_CAP_NAMES = ("ACE", "NH2", "NHE", "NME")  # Terminal caps may have one heavy atom but are not ions.
_OXYGEN = 8
_MAX_PHOSPHATE_BOND_LENGTH = 2.2  # Å; the ideal is 1.6
_DUPLICATE_DISTANCE = 0.2  # Å
_AMINO_ACID, _NUCLEOTIDE, _CAP, _WATER, _OTHER = range(5)


@dataclass(frozen=True)
class Components:
    """Parallel arrays with one row per nucleotide, ligand, ion or water, in file order."""

    name: Names
    molecule_type: NDArray[np.int64]  # index into MOLECULE_TYPES
    number: NDArray[np.int32]
    insertion_code: NDArray[np.int32]
    chain: NDArray[np.int32]
    sequence_position: NDArray[np.int32]  # -1 unless it is a nucleotide

    @property
    def is_nucleotide(self) -> Mask:
        return self.sequence_position >= 0


NO_COMPONENTS = Components(np.empty(0, "S8"), np.empty(0, np.int64), *np.empty((4, 0), np.int32))


class PartnerClassifier:
    """Classifies and selects the non-protein residues of an atom table."""

    def __init__(self, selection: ResidueSelection, accounting: AtomAccounting) -> None:
        self._accounting = accounting
        self._table = selection.conformers.atoms
        self._alpha_carbons = selection.backbone[:, CA]
        self._starts = selection.starts
        position = selection.conformers.position
        is_protein = np.zeros(len(self._starts) + 1, bool)  # extra entry for position -1
        is_protein[position[self._alpha_carbons]] = True
        other_residues = np.flatnonzero(~is_protein[position[self._starts]])
        self._types = np.full(len(self._starts), PROTEIN)
        if len(other_residues):
            self._types[other_residues] = self._classify_residues(other_residues)
            is_incomplete = np.zeros(len(self._starts), bool)
            is_incomplete[other_residues] = self._types[other_residues] == PROTEIN
            if is_incomplete.any():
                accounting.exclude(is_incomplete[self._table.residue], omissions.NO_ALPHA_CARBON)

    @property
    def is_protein_atom(self) -> Mask:
        is_protein: Mask = (self._types == PROTEIN)[self._table.residue]
        return is_protein

    def _count_atoms(self, is_counted: Mask, residues: Indices) -> Indices:
        return np.bincount(self._table.residue[is_counted], minlength=len(self._starts))[residues]

    def _classify_residues(self, other_residues: Indices) -> Indices:
        table, first_atoms = self._table, self._starts[other_residues]
        residue_names = table.residue_name[first_atoms].tolist()
        categories = np.fromiter(map(_classify_residue_name, residue_names), np.intp)
        # A name is only a candidate class, which the residue's atoms must confirm.
        is_hydrogen = table.element == HYDROGEN
        is_oxygen_only = (
            self._count_atoms(~is_hydrogen & (table.element != _OXYGEN), other_residues) == 0
        )
        is_water = is_oxygen_only & (categories == _WATER)
        if is_water.all():
            return np.full(len(other_residues), WATER)
        is_repeat = ~find_group_starts(table.residue, table.name) & (table.altloc != 0)
        atom_counts = self._count_atoms(~is_repeat, other_residues)
        is_water |= (
            is_oxygen_only
            & (atom_counts == 3)
            & (self._count_atoms(is_hydrogen, other_residues) == 2)
        )
        # An ion has one atom, perhaps in several alternate locations.
        is_ion = (atom_counts == 1) & (categories != _CAP) & (categories != _AMINO_ACID)
        types = np.where(is_water, WATER, np.where(is_ion, ION, LIGAND))
        in_chain = (
            table.in_polymer[first_atoms] | ~(table.is_hetero | table.outside_polymer)[first_atoms]
        )
        if (is_amino_acid := (categories == _AMINO_ACID) & in_chain).any():
            is_amino_acid &= ~find_foreign_residues(table, self._starts)[other_residues]
            types[is_amino_acid] = PROTEIN  # It has no CA atom, so it is dropped.

        is_nucleotide = (categories == _NUCLEOTIDE) & (in_chain | ~table.is_hetero[first_atoms])
        if is_nucleotide.any():
            is_backbone = match_names(table.name, names.NUCLEOTIDE_BACKBONE_ATOMS)
            # RU is also ruthenium, I iodide and GUA glutaric acid.
            is_nucleotide &= (self._count_atoms(is_backbone, other_residues) > 0) | (
                match_names(table.residue_name[first_atoms], names.NUCLEOTIDES) & ~is_ion
            )
        if is_nucleotide.any():
            # Any residue that is linked into a nucleic acid strand counts as a nucleotide.
            is_linked = self._is_linked_to_previous(other_residues)
            strand = np.cumsum(~is_linked) - 1
            is_nucleotide = (np.bincount(strand, is_nucleotide) > 0)[strand]
            types[is_nucleotide] = self._classify_nucleotides(other_residues[is_nucleotide])
        return types

    def _find_atoms(self, *atom_names: bytes) -> Indices:
        """Return the row of each residue's first atom with one of `atom_names`, or -1."""
        rows = np.flatnonzero(match_names(self._table.name, atom_names))[::-1]
        atom_rows = np.full(len(self._starts), -1)
        atom_rows[self._table.residue[rows]] = rows
        return atom_rows

    def _is_linked_to_previous(self, residues: Indices) -> Mask:
        """Return whether each residue has a phosphodiester bond to the previous one."""
        oxygen, phosphorus = (
            self._find_atoms(b"O3'", b"O3*")[residues],
            self._find_atoms(b"P")[residues],
        )
        pos, is_linked = self._table.pos, np.zeros(len(residues), bool)
        length = np.linalg.norm(pos[oxygen[:-1]] - pos[phosphorus[1:]], axis=1)
        is_linked[1:] = (oxygen[:-1] >= 0) & (phosphorus[1:] >= 0)
        is_linked[1:] &= length < _MAX_PHOSPHATE_BOND_LENGTH
        return is_linked

    def _classify_nucleotides(self, residues: Indices) -> Indices:
        """Return DNA or RNA for each of `residues`.

        Old files and CHARMM use RNA base names for DNA, so a missing O2' atom also means DNA.
        """
        table = self._table
        residue_names = [
            decode_name(name) for name in table.residue_name[self._starts[residues]].tolist()
        ]
        parent = {
            name: names.get_parent_nucleotide(name, table.header.parents)
            for name in set(residue_names)
        }
        is_deoxy = np.array([parent[name].startswith("D") for name in residue_names])
        is_ambiguous = np.array(
            [names.is_standard_nucleotide(name) or not parent[name] for name in residue_names]
        )
        has_sugar = self._find_atoms(b"C2'", b"C2*")[residues] >= 0
        lacks_oxygen = self._find_atoms(b"O2'", b"O2*")[residues] < 0
        return np.where(is_deoxy | (is_ambiguous & has_sugar & lacks_oxygen), DNA, RNA)

    def _build_strands(
        self, residues: Indices
    ) -> tuple[NDArray[np.int32], NDArray[np.int32], list[Chain]]:
        table, first_atoms = self._table, self._starts[residues]
        starts_fragment = ~self._is_linked_to_previous(residues) | find_group_starts(
            table.chain[first_atoms]
        )
        residue_names = table.residue_name[first_atoms].tolist()
        code_by_name = {
            name: ord(names.get_base_letter(decode_name(name), table.header.parents))
            for name in set(residue_names)
        }
        letters = np.array([code_by_name[name] for name in residue_names], np.uint8)
        return build_polymer_chains(
            table, first_atoms, starts_fragment, letters, names.get_base_letter
        )

    @property
    def has_nucleotides(self) -> bool:
        return bool(np.isin(self._types, _TYPES_BY_KEEP_VALUE["nucleic"]).any())

    def count_omitted(self, settings: Settings) -> Iterator[Omitted]:
        counts = np.bincount(self._types, minlength=len(names.MOLECULE_TYPES)).tolist()
        if "ligands" not in settings.keep:
            yield Omitted("ligand", counts[LIGAND], "--keep ligands")
        if "ions" not in settings.keep:
            yield Omitted("ion", counts[ION], "--keep ions")
        if "nucleic" not in settings.keep:
            yield Omitted("nucleotide", counts[DNA] + counts[RNA], "--keep nucleic")

    def select_components(
        self, settings: Settings, residues: Residues, chains: list[Chain]
    ) -> tuple[Components, Atoms, list[Chain]]:
        """Return the components in `settings.keep`, their atoms, and `chains` plus their chains."""
        table = self._table
        is_selected = np.zeros(len(self._types), bool)
        present_types = np.bincount(self._types, minlength=len(names.MOLECULE_TYPES)).tolist()
        for keep_value, molecule_types in _TYPES_BY_KEEP_VALUE.items():
            if any(present_types[molecule_type] for molecule_type in molecule_types):
                has_type = (self._types == molecule_types[0]) | (self._types == molecule_types[-1])
                if keep_value in settings.keep:
                    is_selected |= has_type
                else:
                    self._accounting.exclude(
                        has_type[table.residue], _REASON_BY_KEEP_VALUE[keep_value]
                    )
        if not is_selected.any():
            return NO_COMPONENTS, NO_ATOMS, chains
        rows = self._select_atoms(is_selected, settings.hydrogens)
        residue_indices, component = np.unique(table.residue[rows], return_inverse=True)
        first_atoms, types = self._starts[residue_indices], self._types[residue_indices]

        chain, position = np.full((2, len(residue_indices)), -1, np.int32)
        nucleotides = np.flatnonzero((types == DNA) | (types == RNA))
        if len(nucleotides):
            chain[nucleotides], position[nucleotides], strand_chains = self._build_strands(
                residue_indices[nucleotides]
            )
            chain[nucleotides] += len(chains)
            chains = chains + strand_chains
        anchors = np.concatenate([self._alpha_carbons, first_atoms[nucleotides]])
        anchor_chain = np.concatenate([residues.chain, chain[nucleotides]])
        small_molecules = np.flatnonzero(chain < 0)
        representative_atoms = rows[find_group_starts(component)][small_molecules]
        chain[small_molecules], chains = _assign_chains_by_name(
            table, representative_atoms, anchors, anchor_chain, chains
        )

        components = Components(
            name=table.residue_name[first_atoms],
            molecule_type=types.astype(np.int64),
            number=table.residue_number[first_atoms],
            insertion_code=encode_insertion_codes(table, first_atoms),
            chain=chain,
            sequence_position=position,
        )
        atoms = replace(
            build_unnamed_atoms(table.element[rows], table.pos[rows], component),
            name=np.char.decode(table.name[rows], errors="replace"),
            b_factor=table.b_factor[rows],
            table_row=rows,
        )
        return components, atoms, chains

    def _select_atoms(self, is_selected: Mask, hydrogens: bool) -> Indices:
        """Return the atom rows of one conformer of each selected residue.

        Unlike in a protein residue, a missing atom is never taken from another conformer.
        """
        table = self._table
        is_selected_atom = is_selected[table.residue]
        is_selected_atom &= select_conformers(table, self._starts, is_selected).is_preferred
        rows = np.flatnonzero(is_selected_atom & (hydrogens | (table.element != HYDROGEN)))
        table.check_atoms(rows)
        is_copy = np.zeros(len(table.residue), bool)
        is_copy[rows] = _find_duplicate_components(table, rows)
        self._accounting.exclude(is_copy, omissions.SYMMETRY_COPY)
        return rows[~is_copy[rows]]


def build_unnamed_atoms(
    element: NDArray[np.integer], pos: NDArray[np.float64], residue: Indices
) -> Atoms:
    return Atoms(
        name=np.full(len(pos), ""),
        type=np.full(len(pos), names.ATOM_TYPES.index("other"), np.int64),
        element=element.astype(np.int64),
        residue=residue.astype(np.int32),
        pos=pos,
        b_factor=np.zeros(len(pos), np.float32),
        table_row=np.full(len(pos), -1),
    )


@functools.lru_cache(maxsize=4096)
def _classify_residue_name(name: bytes) -> int:
    residue_name = decode_name(name)
    if residue_name in names.WATER_NAMES:
        return _WATER
    if residue_name in _CAP_NAMES:
        return _CAP
    if names.is_standard_nucleotide(residue_name):
        return _NUCLEOTIDE
    return _OTHER if names.get_residue_type(residue_name, {}) is None else _AMINO_ACID


def _find_duplicate_components(table: AtomTable, rows: Indices) -> Mask:
    """Mask the atoms of components that overlap an earlier copy, as ions on a symmetry axis do."""
    earlier, later = rows[
        KDTree(table.pos[rows]).query_pairs(_DUPLICATE_DISTANCE, output_type="ndarray").T
    ]
    is_copy = table.chain_part[earlier] != table.chain_part[later]
    for column in table.residue_name, table.residue_number, table.chain:
        is_copy &= column[earlier] == column[later]
    residue_count = table.residue[-1] + 1
    overlap_counts = np.bincount(table.residue[np.unique(later[is_copy])], minlength=residue_count)
    is_duplicate: Mask = overlap_counts == np.bincount(table.residue[rows], minlength=residue_count)
    return is_duplicate[table.residue[rows]]


def _assign_chains_by_name(
    table: AtomTable,
    rows: Indices,
    anchors: Indices,
    anchor_chain: NDArray[np.int32],
    chains: list[Chain],
) -> tuple[NDArray[np.int32], list[Chain]]:
    """Assign each small molecule to the nearest polymer with its chain name, or to a new chain.

    `rows` has one atom of each molecule, and `anchors` has one atom of each polymer residue.
    """
    chain, chains = np.empty(len(rows), np.int32), list(chains)
    molecule_chain_names, anchor_chain_names = table.chain[rows], table.chain[anchors]
    for name in dict.fromkeys(molecule_chain_names.tolist()):
        has_name, matching_anchors = (
            molecule_chain_names == name,
            np.flatnonzero(anchor_chain_names == name),
        )
        if len(matching_anchors):
            nearest = KDTree(table.pos[anchors[matching_anchors]]).query(table.pos[rows[has_name]])[
                1
            ]
            chain[has_name] = anchor_chain[matching_anchors[nearest]]
        else:
            chain[has_name] = len(chains)
            chains.append(Chain(decode_name(name)))
    return chain, chains
