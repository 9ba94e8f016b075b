"""Reads the molecule of a --ligand file: SDF and MOL2 with RDKit, or a PDB or PDBQT pose."""

import io
import re
from dataclasses import dataclass
from pathlib import PurePath

import numpy as np
from numpy.typing import NDArray

from graphrecord.convert.protein import names, omissions
from graphrecord.convert.protein.accounting import AtomAccounting
from graphrecord.convert.protein.atoms import (
    HYDROGEN,
    MAX_COORDINATE,
    Floats,
    Mask,
    find_group_starts,
)
from graphrecord.convert.protein.bonds import find_ligand_bonds
from graphrecord.convert.protein.conformers import select_conformers
from graphrecord.convert.protein.formats.reading import read_models
from graphrecord.convert.protein.partners import build_unnamed_atoms
from graphrecord.convert.protein.settings import parse_settings
from graphrecord.convert.source import Omitted, get_file_extension
from graphrecord.errors import GraphRecordError, import_extra
from graphrecord.external.compressed import decompress

_BOND_ORDER_BY_NAME = {
    "SINGLE": names.SINGLE,
    "DOUBLE": names.DOUBLE,
    "TRIPLE": names.TRIPLE,
    "AROMATIC": names.AROMATIC,
}
_MOLECULE_MARKER = re.compile(r"^(?:M  END|@<TRIPOS>MOLECULE)", re.MULTILINE)
_POSE_SETTINGS = parse_settings({"all_atoms": True})


@dataclass(frozen=True)
class Ligand:
    """Parallel arrays with one row per atom, in file order."""

    element: NDArray[np.int64]
    pos: Floats
    formal_charge: NDArray[np.int32]
    is_aromatic: Mask
    bonds: NDArray[np.int32]  # [2, bonds]: bidirectional, sorted by target and then source
    bond_order: NDArray[np.int64]  # per bond: index into BOND_ORDERS


def read_ligand(name: str, data: bytes, hydrogens: bool) -> tuple[Ligand, list[Omitted]]:
    """Return the file's first molecule, and the counts for the summary."""
    is_pose = get_file_extension(PurePath(name)) in (".pdb", ".pdbqt")
    # These readers return all atoms, and each bond in one direction.
    ligand, is_3d, counts = (_read_pose if is_pose else _read_molecule)(name, data)
    if not (np.abs(ligand.pos) <= MAX_COORDINATE).all() or not (ligand.element > HYDROGEN).any():
        raise GraphRecordError("it needs heavy atoms, all with coordinates. Correct the file.")
    if not is_3d or (len(ligand.pos) > 1 and (ligand.pos == ligand.pos[0]).all()):
        raise GraphRecordError(
            "it has no 3D coordinates: every z is 0, or all atoms coincide. Use a file with the "
            "ligand's bound or docked pose."
        )
    is_kept = (ligand.element > HYDROGEN) | (hydrogens & (ligand.element == HYDROGEN))
    pairs, order = np.hstack([ligand.bonds, ligand.bonds[::-1]]), np.tile(ligand.bond_order, 2)
    rows = np.flatnonzero(is_kept[pairs].all(axis=0))
    rows = rows[np.lexsort(pairs[:, rows])]
    return Ligand(
        element=ligand.element[is_kept],
        pos=ligand.pos[is_kept],
        formal_charge=ligand.formal_charge[is_kept],
        is_aromatic=ligand.is_aromatic[is_kept],
        bonds=(is_kept.cumsum() - 1)[pairs[:, rows]].astype(np.int32),
        bond_order=order[rows],
    ), counts


def _count_further_poses(count: int) -> Omitted:
    return Omitted("further ligand pose", count, "a --ligand file for each")


def _read_pose(name: str, data: bytes) -> tuple[Ligand, bool, list[Omitted]]:
    """These formats have no bond orders, so they are unknown, as for a ligand in the structure."""
    table, further_models = read_models(name, data, _POSE_SETTINGS)
    assert not isinstance(table, Omitted)
    assert isinstance(further_models, Omitted)
    starts = np.flatnonzero(find_group_starts(table.residue))
    is_preferred = select_conformers(table, starts, np.ones(len(starts), bool)).is_preferred
    accounting, rows = AtomAccounting(table), np.flatnonzero(is_preferred)
    accounting.exclude(~is_preferred, omissions.CONFORMER)
    table.check_atoms(rows)
    atoms = build_unnamed_atoms(table.element[rows], table.pos[rows], np.zeros_like(rows))
    bonds = find_ligand_bonds(atoms)
    has_hydrogen = (atoms.element[bonds] == HYDROGEN).any(axis=0)
    ligand = Ligand(
        element=atoms.element,
        pos=atoms.pos,
        formal_charge=table.charge[rows].astype(np.int32),
        is_aromatic=np.zeros(len(rows), bool),
        bonds=bonds,
        bond_order=np.where(has_hydrogen, names.SINGLE, names.UNKNOWN_ORDER).astype(np.int64),
    )
    counts = [_count_further_poses(further_models.amount), *accounting.iter_omitted()]
    return ligand, bool(atoms.pos[:, 2].any()), counts


def _read_molecule(name: str, data: bytes) -> tuple[Ligand, bool, list[Omitted]]:
    extension = get_file_extension(PurePath(name))
    import_extra("rdkit", "ligands")
    from rdkit import Chem, rdBase

    from graphrecord.convert.protein.formats.mol2 import parse_mol2
    from graphrecord.convert.protein.valences import sanitize_molecule

    text = io.TextIOWrapper(io.BytesIO(decompress(data)), "utf-8-sig", "replace").read()
    with rdBase.BlockLogs():
        parsed = (
            parse_mol2(text)
            if extension == ".mol2"
            else Chem.MolFromMolBlock(text, sanitize=False, removeHs=False, strictParsing=False)
        )
        if not parsed or not parsed.GetNumConformers():
            raise GraphRecordError(
                f"it has no molecule when read as a {extension} file. Correct the file, "
                "or use the ligand's file in another format."
            )
        molecule, failure = sanitize_molecule(parsed, infers_anions=extension == ".mol2")
    atoms = [molecule.GetAtomWithIdx(row) for row in range(molecule.GetNumAtoms())]
    bonds = [molecule.GetBondWithIdx(row) for row in range(molecule.GetNumBonds())]
    pairs = np.array([(b.GetBeginAtomIdx(), b.GetEndAtomIdx()) for b in bonds], np.int32)
    pairs = pairs.reshape(-1, 2).T
    order = np.array(
        [_BOND_ORDER_BY_NAME.get(b.GetBondType().name, names.UNKNOWN_ORDER) for b in bonds],
        np.int64,
    )
    is_aromatic = np.zeros(len(atoms), bool)
    in_ring = np.array([bond.IsInRing() for bond in bonds], bool)
    is_aromatic[pairs[:, in_ring & (order == names.AROMATIC)]] = True
    ligand = Ligand(
        element=np.array([atom.GetAtomicNum() for atom in atoms], np.int64),
        pos=molecule.GetConformer().GetPositions(),
        formal_charge=np.array([atom.GetFormalCharge() for atom in atoms], np.int32),
        is_aromatic=is_aromatic,
        bonds=pairs,
        bond_order=order,
    )
    counts = [_count_further_poses(max(0, len(_MOLECULE_MARKER.findall(text)) - 1))]
    if dummy_count := int(np.count_nonzero(ligand.element == 0)):  # such as * and R
        counts.append(Omitted.for_counter("omitted_atoms", omissions.PSEUDO_ATOM, dummy_count))
    if failure:
        counts.append(Omitted.for_counter("unsanitized_ligands", failure, 1))
    return ligand, molecule.GetConformer().Is3D(), counts
