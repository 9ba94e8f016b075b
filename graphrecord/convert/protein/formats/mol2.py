"""Parses a MOL2 molecule. RDKit's parser rejects GAFF types and invents formal charges."""

import re

from rdkit import Chem

from graphrecord.convert.protein.elements import (
    NOT_AN_ATOM,
    UNKNOWN_ELEMENT,
    determine_element,
    parse_symbol,
)
from graphrecord.errors import GraphRecordError

_Records = list[tuple[int, list[str]]]  # line number and fields

_BOND_TYPES = {
    "1": Chem.BondType.SINGLE,
    "2": Chem.BondType.DOUBLE,
    "3": Chem.BondType.TRIPLE,
    "am": Chem.BondType.SINGLE,
    "ar": Chem.BondType.AROMATIC,
}
_CATION_TYPES = ("N.4", "C.cat")
_PSEUDO_ATOM_TYPES = ("lp", "du", "du.c", "ep")
_GAFF_SYMBOL = re.compile(r"br|cl|fe|zn|mg|[chnospfi]")


def parse_mol2(text: str) -> Chem.RWMol | None:
    """Return the first molecule, unsanitized and with only the charges that the file states."""
    sections = _split_sections(text)
    if not sections.get("ATOM") or len(sections.get("MOLECULE", [])) < 2:
        return None
    molecule, index_by_id = Chem.RWMol(), dict[str, int | None]()
    atom_types, positions, line_number = [], [], 0
    all_types = [fields[5] for _, fields in sections["ATOM"] if len(fields) > 5]
    is_sybyl = any("." in atom_type for atom_type in all_types)
    try:
        line_number, counts = sections["MOLECULE"][1]
        for section, count in zip(("ATOM", "BOND"), counts, strict=False):
            if int(count) != (actual := len(sections.get(section, []))):
                raise GraphRecordError(
                    f"line {line_number} declares {count} {section} records, but the molecule has "
                    f"{actual}. Correct the file, or copy it again."
                )
        for line_number, (atom_id, name, x, y, z, atom_type, *_) in sections["ATOM"]:
            element = _get_element(name, atom_type, is_sybyl)
            if element == UNKNOWN_ELEMENT:
                raise GraphRecordError(
                    f"line {line_number}: neither the atom type {atom_type!r} nor the name "
                    f"{name!r} implies an element. Use SYBYL or GAFF atom types."
                )
            index_by_id[atom_id] = None
            if element != NOT_AN_ATOM:
                atom = Chem.Atom(element)
                atom.SetFormalCharge(int(atom_type in _CATION_TYPES))
                index_by_id[atom_id] = molecule.AddAtom(atom)
                atom_types.append(atom_type)
                positions.append((float(x), float(y), float(z)))
        for line_number, (_, *atom_ids, bond_type) in (  # noqa: B007
            (number, fields[:4]) for number, fields in sections.get("BOND", [])
        ):
            first, second = (index_by_id[atom_id] for atom_id in atom_ids)
            if first is None or second is None or bond_type == "nc":
                continue
            if not molecule.GetBondBetweenAtoms(first, second):
                order = _BOND_TYPES.get(bond_type.lower(), Chem.BondType.UNSPECIFIED)
                molecule.AddBond(first, second, order)
        atom_index = None
        for line_number, (key, value, *_) in sections.get("UNITY_ATOM_ATTR", []):  # noqa: B007
            if key.isdecimal():
                atom_index = index_by_id[key]
            elif key in ("charge", "AtomExpr") and atom_index is not None:
                charge = int(value.partition("=")[0])
                molecule.GetAtomWithIdx(atom_index).SetFormalCharge(charge)
    except (ValueError, KeyError, RuntimeError, OverflowError):
        raise GraphRecordError(
            f"line {line_number} is not a valid MOL2 record. Correct the file, or copy it again."
        ) from None
    _mark_delocalized_oxygens(molecule, atom_types)
    conformer = Chem.Conformer(len(positions))
    for index, position in enumerate(positions):
        conformer.SetAtomPosition(index, position)
    conformer.Set3D(any(z for _, _, z in positions))
    molecule.AddConformer(conformer)
    return molecule


def _split_sections(text: str) -> dict[str, _Records]:
    sections: dict[str, _Records] = {}
    name, records = "", _Records()
    for line_number, line in enumerate(text.split("\n"), 1):
        if line.lstrip().startswith("@<TRIPOS>"):
            name = line.strip().removeprefix("@<TRIPOS>")
            if name == "MOLECULE" and name in sections:
                break
            records = sections.setdefault(name, [])
        elif (name == "MOLECULE" and not records) or line.strip()[:1] not in ("", "#"):
            records.append((line_number, line.split()))  # The molecule's name may be blank.
    return sections


def _get_element(name: str, atom_type: str, is_sybyl: bool) -> int:
    if atom_type.lower() in _PSEUDO_ATOM_TYPES:
        return NOT_AN_ATOM
    symbol = atom_type.partition(".")[0]
    if not is_sybyl and (gaff_symbol := _GAFF_SYMBOL.match(atom_type)):
        symbol = gaff_symbol[0]
    elif not is_sybyl and not symbol.istitle():
        symbol = ""  # Amber's CA, HO and NA are not calcium, holmium and sodium.
    return determine_element(parse_symbol(symbol), name)


def _mark_delocalized_oxygens(molecule: Chem.RWMol, atom_types: list[str]) -> None:
    """Mark the bonds of equivalent oxygens as aromatic, whichever orders the writer chose."""
    for atom in molecule.GetAtoms():
        bonds = [
            bond
            for bond in atom.GetBonds()
            if atom_types[bond.GetOtherAtomIdx(atom.GetIdx())] in ("O.co2", "o")
            and bond.GetOtherAtom(atom).GetDegree() == 1
        ]
        for bond in bonds if len(bonds) > 1 else ():
            bond.SetBondType(Chem.BondType.AROMATIC)
