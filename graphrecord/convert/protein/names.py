"""Lookup tables for residue names and atom names."""

import functools
from collections.abc import Mapping
from importlib import resources

import gemmi

LETTERS = "ACDEFGHIKLMNPQRSTVWYX"
RESIDUE_TYPES = tuple(gemmi.expand_one_letter_sequence(LETTERS, gemmi.ResidueKind.AA))
UNKNOWN = LETTERS.index("X")
_TYPE_OF_NAME = {name: code for code, name in enumerate(RESIDUE_TYPES)}

# Protonation and bonding states as Amber, CHARMM and GROMACS name them.
_PROTONATION_STATES = {
    "ARG": "ARN AR0 ARGN",
    "ASP": "ASH AS4 ASPH ASPP",
    "CYS": "CYX CYM CYS1 CYS2 CYSH",
    "GLU": "GLH GL4 GLUH GLUP",
    "HIS": "HID HIE HIP HSD HSE HSP HIS1 HISA HISB HISD HISE HISH HISP",
    "LYS": "LYN LYP LSN LYSH LYSN",
    "TYR": "TYM",
}
SIMULATION_NAMES = {
    name: parent for parent, names in _PROTONATION_STATES.items() for name in names.split()
}
# Amber marks the ends of a chain with a prefix: NALA, CHIE.
SIMULATION_NAMES |= {
    end + name: SIMULATION_NAMES.get(name, name)
    for name in (*RESIDUE_TYPES[:UNKNOWN], "HID", "HIE", "HIP", "CYX")
    for end in "NC"
}
_PARENTS = SIMULATION_NAMES | {"SEC": "CYS", "PYL": "LYS"}

# The heavy atoms of each side chain, as paths of bonds.
SIDE_CHAINS = {
    "ALA": "CA-CB",
    "ARG": "CA-CB-CG-CD-NE-CZ-NH1 CZ-NH2",
    "ASN": "CA-CB-CG-OD1 CG-ND2",
    "ASP": "CA-CB-CG-OD1 CG-OD2",
    "CYS": "CA-CB-SG",
    "GLN": "CA-CB-CG-CD-OE1 CD-NE2",
    "GLU": "CA-CB-CG-CD-OE1 CD-OE2",
    "GLY": "",
    "HIS": "CA-CB-CG-ND1-CE1-NE2-CD2-CG",
    "ILE": "CA-CB-CG1-CD1 CB-CG2",
    "LEU": "CA-CB-CG-CD1 CG-CD2",
    "LYS": "CA-CB-CG-CD-CE-NZ",
    "MET": "CA-CB-CG-SD-CE",
    "PHE": "CA-CB-CG-CD1-CE1-CZ-CE2-CD2-CG",
    "PRO": "CA-CB-CG-CD-N",
    "SER": "CA-CB-OG",
    "THR": "CA-CB-OG1 CB-CG2",
    "TRP": "CA-CB-CG-CD1-NE1-CE2-CZ2-CH2-CZ3-CE3-CD2-CG CD2-CE2",
    "TYR": "CA-CB-CG-CD1-CE1-CZ-CE2-CD2-CG CZ-OH",
    "VAL": "CA-CB-CG1 CB-CG2",
}
DOUBLE_BONDS = {"ARG": "CZ NH2", "ASN": "CG OD1", "ASP": "CG OD1", "GLN": "CD OE1", "GLU": "CD OE1"}
AROMATIC_ATOMS = {
    "HIS": "CG ND1 CD2 CE1 NE2",
    "PHE": "CG CD1 CD2 CE1 CE2 CZ",
    "TRP": "CG CD1 CD2 NE1 CE2 CE3 CZ2 CZ3 CH2",
    "TYR": "CG CD1 CD2 CE1 CE2 CZ",
}
_SIDE_CHAIN_ATOMS = sorted(
    set(" ".join(SIDE_CHAINS.values()).replace("-", " ").split()) - {"N", "CA"}
)
ATOM_TYPES = ("N", "CA", "C", "O", "OXT", *_SIDE_CHAIN_ATOMS, "other")

MOLECULE_TYPES = ("protein", "DNA", "RNA", "ligand", "ion", "water")
PROTEIN, DNA, RNA, LIGAND, ION, WATER = range(len(MOLECULE_TYPES))
BOND_ORDERS = ("none", "unknown", "single", "double", "triple", "aromatic")
NO_BOND, UNKNOWN_ORDER, SINGLE, DOUBLE, TRIPLE, AROMATIC = range(len(BOND_ORDERS))

# Most of these are also the names of ligands: SOL is sorbose. The atoms decide.
WATER_NAMES = (
    *("HOH", "DOD", "H2O", "WAT", "SOL", "SPC", "SPE", "OPC", "OP3", "FB3", "FB4", "HO4", "HO5"),
    *("T3P", "T4P", "T4E", "T5P", "TIP", "TP3", "TP4", "TP5"),
    *("TIP3", "TIP4", "TIP5", "TP3M", "SPCE", "OPC3"),
)
NUCLEOTIDES = ("A", "C", "G", "U", "I", "N", "DA", "DC", "DG", "DT", "DU", "DI", "DN")
GROMOS_NUCLEOTIDES = {"DADE": "DA", "DCYT": "DC", "DGUA": "DG", "DTHY": "DT"}
# CHARMM uses three-letter base names, and Amber marks a strand's ends with the suffixes 5 and 3.
_NUCLEOTIDE_PARENTS = (
    {"ADE": "A", "CYT": "C", "GUA": "G", "URA": "U", "THY": "DT", "T": "DT"}
    | GROMOS_NUCLEOTIDES
    | {name + end: name for name in NUCLEOTIDES for end in ("", "5", "3")}
    | {f"R{base}{end}": base for base in "ACGU" for end in ("", "5", "3")}
)

CALCIUM_NAMES = (b"CA", b"CAL", b"CA2")
# Simulation programs' names for the C-terminal atoms O and OXT.
O_ALIASES, OXT_ALIASES = (b"OT1", b"OC1", b"O1"), (b"OT2", b"OC2", b"O2")
# The heavy atoms that a standard amino acid can have, with those of CHARMM's terminal patches.
AMINO_ACID_ATOMS = (
    *ATOM_TYPES[:-1],
    *(name.decode() for name in O_ALIASES + OXT_ALIASES),
    *("SE", "OT", "CAY", "CY", "OY", "NT", "CAT"),
)
NUCLEOTIDE_BACKBONE_ATOMS = (
    "P",
    *(name + prime for name in ("O5", "C3", "O3", "C1") for prime in "'*"),
)


def get_residue_type(name: str, parents: Mapping[str, str]) -> int | None:
    """Return the index into RESIDUE_TYPES, or None if `name` is not a known amino acid."""
    if name in _TYPE_OF_NAME:
        return _TYPE_OF_NAME[name]
    for candidate in (parents.get(name), _PARENTS.get(name)):
        if candidate in _TYPE_OF_NAME:
            return _TYPE_OF_NAME[candidate]
    residue_info = gemmi.find_tabulated_residue(name)
    if not residue_info.is_amino_acid():
        return None
    letter = residue_info.one_letter_code.upper()
    return LETTERS.index(letter) if letter in LETTERS else UNKNOWN


def get_parent_type(name: str) -> int:
    """Return the type of the standard parent of a residue that is known to be in a protein chain.

    The wwPDB also assigns parents to many ligands, so its list cannot identify amino acids.
    """
    return _TYPE_OF_NAME.get(_load_wwpdb_parents().get(name, ""), UNKNOWN)


def get_amino_acid_letter(name: str, parents: Mapping[str, str]) -> str:
    code = get_residue_type(name, parents)
    return LETTERS[get_parent_type(name) if code is None or code == UNKNOWN else code]


def get_base_letter(name: str, parents: Mapping[str, str]) -> str:
    """Return the one-letter base code, in lower case to distinguish it from amino acid codes."""
    return (get_parent_nucleotide(name, parents) or "N")[-1].lower()


def is_standard_nucleotide(name: str) -> bool:
    return name in _NUCLEOTIDE_PARENTS


def get_parent_nucleotide(name: str, parents: Mapping[str, str]) -> str:
    """Return a nucleotide's standard name, such as DA or U, or "" if none is known."""
    for candidate in (name, parents.get(name), _load_wwpdb_parents().get(name)):
        if candidate in _NUCLEOTIDE_PARENTS:
            return _NUCLEOTIDE_PARENTS[candidate]
    return ""


@functools.cache
def _load_wwpdb_parents() -> dict[str, str]:
    text = resources.files(__package__).joinpath("parents.txt").read_text("ascii")
    rows = [line.split() for line in text.splitlines() if not line.startswith("#")]
    return {name: parent for parent, *names in rows for name in names}
