"""Determines each atom's element: from the file's symbol if it has one, else from the name."""

import functools
import re
from dataclasses import replace

import gemmi
import numpy as np

from graphrecord.convert.protein import names
from graphrecord.convert.protein.atoms import (
    CARBON,
    HYDROGEN,
    AtomTable,
    Names,
    decode_name,
    find_group_starts,
    match_name,
)
from graphrecord.convert.protein.omissions import PSEUDO_ATOM

UNKNOWN_ELEMENT, NOT_AN_ATOM = 0, 255

_CALIFORNIUM = 98  # No heavier element occurs in a structure: NH and SG are not symbols.
_IS_ORGANIC = np.isin(np.arange(256), (HYDROGEN, CARBON, 7, 8, 15, 16))
_ION_SYMBOLS = {"SOD": "Na", "POT": "K", "CLA": "Cl", "CAL": "Ca", "CES": "Cs", "LIT": "Li"}
_ION_SYMBOLS |= {"RUB": "Rb", "BAR": "Ba"}
# Elements that an upper-case name can start with. CA, CD, NA, HG and the like are C, N and H.
_NAME_PREFIX = re.compile(r"AG|AL|AS|AU|BR|CL|FE|LI|MG|MN|MO|RH|RU|SE|SI|TE|ZN|[BCDFHIKNOPSVW]")
_LETTERS = re.compile(r"\d*([A-Za-z]*)")
# Virtual sites of water models, lone pairs, and the dummy atoms of docking programs.
_PSEUDO_ATOM_NAME = re.compile(r"(?:M|MW|EPW?|TZ|DUM?)\d*|LP\w*")
_PLACEHOLDER_RESIDUES = ("DUM", "UNX")
# The atom of a common residue whose name is its symbol, in whichever column the name starts.
_SYMBOL_ATOMS = {"MSE": "SE", "SEC": "SE"} | dict.fromkeys(("HEM", "HEA", "HEB", "HEC"), "FE")


@functools.lru_cache(maxsize=1 << 14)
def determine_element(
    stated_element: int,
    atom_name: str,
    residue_name: str = "",
    is_alone: bool = False,
    has_backbone: bool = False,
) -> int:
    """Return an atom's atomic number, UNKNOWN_ELEMENT or NOT_AN_ATOM.

    `stated_element` is from the element column or the format's atom type, or is UNKNOWN_ELEMENT.
    It is overruled only where it is evidently the writer's misreading of the name: calcium for an
    alpha carbon, mercury for a serine's HG, sulfur for CHARMM's sodium ion SOD, or fluorine for a
    heme's FE.

    `atom_name` has its original case. `is_alone` is whether its residue has no other atom, and
    `has_backbone` whether the residue has atoms named N and C.
    """
    name, letters = atom_name.upper(), _LETTERS.findall(atom_name)[0]
    initial = letters[:1].upper()
    is_amino_acid = names.get_residue_type(residue_name, {}) is not None
    is_standard = residue_name in names.RESIDUE_TYPES or residue_name in names.SIMULATION_NAMES
    is_standard |= names.is_standard_nucleotide(residue_name) and not is_alone
    if residue_name in _PLACEHOLDER_RESIDUES and stated_element == UNKNOWN_ELEMENT:
        return NOT_AN_ATOM
    is_misread = gemmi.Element(stated_element).name.upper() == letters[:2].upper()
    if (is_misread or stated_element == UNKNOWN_ELEMENT) and (
        ((is_amino_acid or has_backbone) and name in names.ATOM_TYPES)
        or (is_standard and initial == "H")
    ):
        return parse_symbol(initial)
    if _SYMBOL_ATOMS.get(residue_name) == name and stated_element == parse_symbol(initial):
        return parse_symbol(name)
    if is_alone:
        ion_name = residue_name.strip("0123456789+-")
        is_named_alike = letters.upper() == ion_name
        ion = parse_symbol(_ION_SYMBOLS.get(ion_name, ion_name)) if is_named_alike else 0
        if ion and stated_element in (UNKNOWN_ELEMENT, parse_symbol(initial)):
            return ion
    if stated_element != UNKNOWN_ELEMENT:
        return gemmi.Element(stated_element).atomic_number  # 1 for deuterium

    if (
        _PSEUDO_ATOM_NAME.fullmatch(name)
        or (residue_name in names.WATER_NAMES and name == "OM")
        or (is_standard and initial in ("M", "Q"))  # of GROMACS, and of NMR restraints
        or (residue_name in ("ASX", "GLX") and initial in ("A", "X"))  # either N or O
    ):
        return NOT_AN_ATOM
    if is_alone and (name != "CA" or residue_name in _ION_SYMBOLS):  # Else it is a CA trace.
        symbol = _ION_SYMBOLS.get(residue_name, letters)
    else:
        symbol = letters[:2] if letters[:2].istitle() and name != "CA" else ""
    if element := parse_symbol(symbol):
        return element
    prefix = _NAME_PREFIX.match(letters.upper())
    return parse_symbol(prefix[0]) if prefix else UNKNOWN_ELEMENT


def parse_symbol(symbol: str) -> int:
    """Return the atomic number of an element symbol in any case, or UNKNOWN_ELEMENT."""
    is_symbol = len(symbol) <= 2 and symbol.isascii() and symbol.isalpha()
    number = gemmi.Element(symbol).atomic_number if is_symbol else UNKNOWN_ELEMENT
    return number if number <= _CALIFORNIUM else UNKNOWN_ELEMENT


def assign_elements(table: AtomTable, original_names: Names) -> AtomTable:
    """Return `table` with the result of `determine_element`, and without its pseudo-atoms.

    `table.element` has the stated elements, and `original_names` the names in their original case.
    """
    starts = np.flatnonzero(find_group_starts(table.residue))
    ends = np.append(starts[1:], len(table.residue))
    # A residue is one atom, perhaps with altlocs, if all of its atoms have one name.
    is_alone = (table.name[starts] == table.name[ends - 1]) & ~match_name(
        table.residue_name[starts], b"HOH"
    )
    # For all other atoms, determine_element would return the stated element.
    is_suspect = ~_IS_ORGANIC.take(table.element) | match_name(table.name, b"SE")
    if not (is_alone.any() or is_suspect.any()):
        return table
    is_alone &= np.add.reduceat(find_group_starts(table.residue, table.name), starts) == 1
    is_alone = is_alone[table.residue]
    rows = np.flatnonzero(is_alone | is_suspect)
    has_nitrogen, has_carbon = (
        np.logical_or.reduceat(match_name(table.name, name), starts) for name in (b"N", b"C")
    )
    columns = table.element, original_names, table.residue_name, is_alone
    has_backbone = (has_nitrogen & has_carbon)[table.residue[rows]].tolist()
    keys = list(zip(*(column[rows].tolist() for column in columns), has_backbone, strict=True))
    element_by_key = {
        key: determine_element(key[0], decode_name(key[1]), decode_name(key[2]), *key[3:])
        for key in set(keys)
    }
    element = table.element.copy()
    element[rows] = list(map(element_by_key.__getitem__, keys))
    return replace(table, element=element).drop_atoms(element == NOT_AN_ATOM, PSEUDO_ATOM)
