"""Rewrites PQR and PDBQT files as PDB, line for line."""

import re

_ATOM = re.compile(rb"^(?:ATOM|HETATM)[^\r\n]*", re.MULTILINE)
_MISALIGNED_ATOM = re.compile(rb"^(?=ATOM|HETATM)(?!.{34}\..{7}\..{7}\.)", re.MULTILINE)
_PQR_FIELDS = re.compile(
    rb"(ATOM|HETATM)\s*\S+\s+(\S{1,4})\s+(\S{1,4})\s+"  # record, serial, atom and residue
    rb"([A-Za-z]{1,2}|\d(?=\s)|)\s*(-?\d+)\s*([A-Za-z]?)\s+"  # chain, number and insertion code
    + rb"(-?\d+\.\d+)\s*"
    * 3
)
# AutoDock's types for aromatic and ring-closing carbons, acceptors and donors. Others are elements.
_ELEMENTS = {b"NA": b"N", b"NS": b"N", b"OA": b"O", b"OS": b"O", b"SA": b"S", b"HD": b"H"}
_ELEMENTS |= {b"HS": b"H"} | dict.fromkeys(b"A G GA J Q CG0 CG1 CG2 CG3".split(), b"C")
# The pseudo-atoms of zinc sites and of opened macrocycles.
_PSEUDO_ATOM_TYPES = (b"TZ", b"G0", b"G1", b"G2", b"G3")


def convert_pqr_to_pdb(text: bytes) -> bytes:
    """Drop the charge and radius, which occupy PDB's occupancy and B-factor columns."""
    if _MISALIGNED_ATOM.search(text):
        return _ATOM.sub(_align_columns, text)
    return _ATOM.sub(_drop_charge_and_radius, text)


def _drop_charge_and_radius(match: re.Match[bytes]) -> bytes:
    line = match[0]
    if line[16:17] != b" " and line[20:21] == b" ":  # PDB2PQR starts TP3M in the altloc column.
        return b"%s %s%s" % (line[:16], line[16:20], line[21:54])
    return line[:54]


def _align_columns(line: re.Match[bytes]) -> bytes:
    if not (match := _PQR_FIELDS.match(line[0])):
        return line[0][:54]
    record, name, residue, chain, number, insertion_code, *pos = match.groups()
    return b"%-6s%5d %-4s %3s%*s%4s%1s   %s" % (
        record,
        1,
        name if len(name) == 4 else b" " + name,
        residue,
        1 if len(residue) == 4 else 2,
        chain,
        number[-4:],
        insertion_code,
        b"".join([(b"%8.3f" % float(value))[:8] for value in pos]),
    )


def convert_pdbqt_to_pdb(text: bytes) -> bytes:
    """Drop the charge, and convert AutoDock's atom type to an element."""

    def convert_line(line: re.Match[bytes]) -> bytes:
        atom_type = line[0][77:].strip()
        is_docking_water = atom_type == b"W" and b"WAT" in line[0][12:20]  # not tungsten
        if atom_type in _PSEUDO_ATOM_TYPES or is_docking_water:
            return b"%s DUM%s" % (line[0][:12], line[0][16:66])
        symbol = _ELEMENTS.get(atom_type, atom_type)
        return b"%-76s%2s" % (line[0][:66], symbol if len(symbol) <= 2 else b"")

    return _ATOM.sub(convert_line, text)
