"""Completes a ligand's bond orders and formal charges where its valences leave no doubt."""

from collections.abc import Iterator
from itertools import combinations

import gemmi
from rdkit import Chem

_HYDROGEN, _CARBON, _NITROGEN, _OXYGEN, _PHOSPHORUS, _SULPHUR = 1, 6, 7, 8, 15, 16
_MAX_VALENCE = {_CARBON: 4, _NITROGEN: 4, _PHOSPHORUS: 5, _SULPHUR: 6}
_MAX_PAIRED_NITROGENS = 12
_NEUTRAL_VALENCE = {_NITROGEN: 3, _OXYGEN: 2, _SULPHUR: 2}
_SINGLE, _DOUBLE, _AROMATIC = Chem.BondType.SINGLE, Chem.BondType.DOUBLE, Chem.BondType.AROMATIC
# Patterns select the few atoms to inspect, because a Python loop over RDKit's atoms is slow.
_ANY_HYDROGEN = Chem.MolFromSmarts("[#1]")
_GROUP_CENTER = Chem.MolFromSmarts("[$([#6,#7,#15,#16](~[#8])~[#8]),$([#6](~[#7])~[#7])]")
_AROMATIC_ATOM = Chem.MolFromSmarts("[a,$(*:*)]")
_UNSATURATED_CARBON = Chem.MolFromSmarts("[#6;!D4;+0]")
# Excludes the commonest atoms with a normal valence.
_NEUTRAL_HETEROATOM = Chem.MolFromSmarts(
    "[N,O,S;+0;!$([#8D1]=*);!$([#8D2](-*)-*);!$([#7D3](-*)(-*)-*)]"
)
# Boronates, isocyanides and phosphonium ions.
_CHARGE_BY_PATTERN = {
    Chem.MolFromSmarts("[$([#5D4](-[#6,#8,#9])(-[#6,#8,#9])(-[#6,#8,#9])-[#6,#8,#9]);+0]"): -1,
    Chem.MolFromSmarts("[$([#6D1]#[#7D2]);+0]"): -1,
    Chem.MolFromSmarts("[$([#15D4](-[#6])(-[#6])(-[#6])-[#6]);+0]"): 1,
}
_METALS = frozenset(number for number in range(119) if gemmi.Element(number).is_metal)
_CAUSE_BY_ERROR = {
    Chem.AtomValenceException: "with an impossible valence",
    Chem.KekulizeException: "with invalid aromatic bonds",
    Chem.AtomKekulizeException: "with invalid aromatic bonds",
}


def sanitize_molecule(original: Chem.Mol, infers_anions: bool) -> tuple[Chem.Mol, str]:
    """Return a sanitized copy and "", or `original` and the cause if that is impossible.

    `infers_anions` is for formats that do not state charges: if such a file lists all hydrogens,
    an atom that lacks one is an anion.
    """
    Chem.FastFindRings(original)
    molecule = Chem.RWMol(original)
    has_hydrogens = molecule.HasSubstructMatch(_ANY_HYDROGEN)
    for center in _find_atoms(molecule, _GROUP_CENTER):
        _localize_oxoanion(center)
        _localize_amidine(center, has_hydrogens)
    # The parsers flag a different set of atoms and bonds as aromatic.
    for atom in _find_atoms(molecule, _AROMATIC_ATOM):
        for bond in atom.GetBonds():
            bond.SetIsAromatic(bond.GetBondType() == _AROMATIC)
        atom.SetIsAromatic(any(bond.GetIsAromatic() for bond in atom.GetBonds()))
    for pattern, charge in _CHARGE_BY_PATTERN.items():
        for atom in _find_atoms(molecule, pattern):
            atom.SetFormalCharge(charge)
    infers_anions = infers_anions and _has_all_hydrogens(molecule)
    for atom in _find_atoms(molecule, _NEUTRAL_HETEROATOM):
        element, bond_count = atom.GetAtomicNum(), len(_get_bonds(atom))
        excess = _get_valence(atom) - _NEUTRAL_VALENCE[element]
        if excess == 1 and (element == _NITROGEN or bond_count == 3):
            atom.SetFormalCharge(1)
        elif excess == -1 and infers_anions and bond_count == atom.GetDegree():
            atom.SetFormalCharge(-1)
    _complete_aromatic_nitrogens(molecule)
    try:
        Chem.SanitizeMol(molecule)
    except Chem.MolSanitizeException as error:
        return original, _CAUSE_BY_ERROR.get(type(error), "with another error")
    return molecule, ""


def _find_atoms(molecule: Chem.RWMol, pattern: Chem.Mol) -> list[Chem.Atom]:
    matches = molecule.GetSubstructMatches(pattern, maxMatches=molecule.GetNumAtoms())
    return [molecule.GetAtomWithIdx(index) for (index,) in matches]


def _has_all_hydrogens(molecule: Chem.RWMol) -> bool:
    return molecule.HasSubstructMatch(_ANY_HYDROGEN) and all(
        _get_valence(atom) >= 4 for atom in _find_atoms(molecule, _UNSATURATED_CARBON)
    )


def _get_bonds(atom: Chem.Atom) -> list[Chem.Bond]:
    """Return the bonds to non-metals. A coordination bond implies nothing about charges."""
    return [
        bond for bond in atom.GetBonds() if bond.GetOtherAtom(atom).GetAtomicNum() not in _METALS
    ]


def _get_valence(atom: Chem.Atom) -> float:
    return sum(bond.GetBondTypeAsDouble() for bond in _get_bonds(atom))


def _get_length(bond: Chem.Bond) -> float:
    get_position = bond.GetOwningMol().GetConformer().GetAtomPosition
    offset = get_position(bond.GetBeginAtomIdx()) - get_position(bond.GetEndAtomIdx())
    return round(float(offset.Length()), 3)


def _iter_bonds_to(center: Chem.Atom, element: int) -> Iterator[tuple[Chem.Bond, Chem.Atom]]:
    for bond in center.GetBonds():
        if (neighbour := bond.GetOtherAtom(center)).GetAtomicNum() == element:
            yield bond, neighbour


def _is_delocalized(bond: Chem.Bond) -> bool:
    return bond.GetBondType() == _AROMATIC and not bond.IsInRing()


def _localize_oxoanion(center: Chem.Atom) -> None:
    """Rewrite a carboxylate, nitro, phosphate or sulfonate group with aromatic or excess bonds.

    The shortest bonds become double, so that all files of one pose give the same resonance form.
    """
    oxygen_bonds = [
        bond for bond, oxygen in _iter_bonds_to(center, _OXYGEN) if len(_get_bonds(oxygen)) == 1
    ]
    element = center.GetAtomicNum()
    is_overbonded = len(oxygen_bonds) > 1 and _get_valence(center) > _MAX_VALENCE[element]
    is_uncharged_nitro = (
        element == _NITROGEN
        and len(oxygen_bonds) > 1
        and center.GetDegree() == 3
        and not center.GetFormalCharge()
    )
    if not (is_overbonded or is_uncharged_nitro or any(map(_is_delocalized, oxygen_bonds))):
        return
    for bond, _ in _iter_bonds_to(center, _OXYGEN):
        if _is_delocalized(bond):
            bond.SetBondType(_SINGLE)
    double_count = 2 if element == _SULPHUR and center.GetDegree() == 4 else 1
    for rank, bond in enumerate(sorted(oxygen_bonds, key=_get_length)):
        bond.SetBondType(_DOUBLE if rank < double_count else _SINGLE)
        bond.GetOtherAtom(center).SetFormalCharge(0 if rank < double_count else -1)
    center.SetFormalCharge(int(element == _NITROGEN))


def _localize_amidine(center: Chem.Atom, has_hydrogens: bool) -> None:
    """Rewrite an amidine or guanidine with aromatic or excess bonds, or a charge on its carbon."""
    pairs = list(_iter_bonds_to(center, _NITROGEN))
    if center.GetAtomicNum() != _CARBON or len(pairs) < 2:
        return
    bond_types = [bond.GetBondType() for bond, _ in pairs]
    if not (
        center.GetFormalCharge() == 1
        or any(_is_delocalized(bond) for bond, _ in pairs)
        or (bond_types.count(_DOUBLE) > 1 and center.GetDegree() > 2)
    ):
        return
    is_cation = any(atom.GetFormalCharge() == 1 for atom in (center, *(n for _, n in pairs)))
    center.SetFormalCharge(0)
    for bond, nitrogen in pairs:
        bond.SetBondType(_SINGLE)
        nitrogen.SetFormalCharge(0)

    def get_priority(pair: tuple[Chem.Bond, Chem.Atom]) -> tuple[float, int, float]:
        heavy_count = sum(atom.GetAtomicNum() != _HYDROGEN for atom in pair[1].GetNeighbors())
        return _get_valence(pair[1]), heavy_count, _get_length(pair[0])

    bond, nitrogen = min(pairs, key=get_priority)
    bond.SetBondType(_DOUBLE)
    nitrogen.SetFormalCharge(int(is_cation and not has_hydrogens))  # Else its valence decides.


def _complete_aromatic_nitrogens(molecule: Chem.RWMol) -> None:
    """Make each aromatic system kekulizable by one charged or up to two protonated nitrogens."""
    while failed_atoms := _find_unkekulized_atoms(molecule):
        has_all_hydrogens = _has_all_hydrogens(molecule)
        nitrogens = [
            atom
            for atom in map(molecule.GetAtomWithIdx, _expand_to_neighbours(molecule, failed_atoms))
            if atom.GetAtomicNum() == _NITROGEN and atom.GetIsAromatic()
            if not (atom.GetFormalCharge() or atom.GetNumExplicitHs())
        ]
        # A missing hydrogen, as in a pyrrole, is preferred to a cation, as in a pyridinium.
        nitrogens.sort(key=lambda atom: atom.GetDegree())
        unprotonated = [n for n in nitrogens if n.GetDegree() == 2 and not has_all_hydrogens]
        pairs = combinations(unprotonated[:_MAX_PAIRED_NITROGENS], 2)  # as in uracil
        for atoms in [*combinations(nitrogens, 1), *pairs]:
            for atom in atoms:
                if atom.GetDegree() == 2 and not has_all_hydrogens:
                    atom.SetNumExplicitHs(1)
                else:
                    atom.SetFormalCharge(-1 if atom.GetDegree() == 2 else 1)
            if failed_atoms.isdisjoint(_find_unkekulized_atoms(molecule)):
                break
            for atom in atoms:
                atom.SetNumExplicitHs(0)
                atom.SetFormalCharge(0)
        else:
            return


def _expand_to_neighbours(molecule: Chem.RWMol, indices: set[int]) -> list[int]:
    atoms = map(molecule.GetAtomWithIdx, indices)
    return sorted(indices.union(other.GetIdx() for atom in atoms for other in atom.GetNeighbors()))


def _find_unkekulized_atoms(molecule: Chem.RWMol) -> set[int]:
    return {
        index
        for problem in Chem.DetectChemistryProblems(molecule)
        if problem.GetType() == "KekulizeException"
        for index in problem.GetAtomIndices()
    }
