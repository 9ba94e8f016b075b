"""Detects structure files by extension or content. `--help` imports this: avoid slow imports."""

import re

ASSEMBLY_EXTENSIONS = tuple(f".pdb{number}" for number in range(1, 100))
# In order of preference, for an archive that has an entry in several formats.
STRUCTURE_EXTENSIONS = (
    *(".pdb", ".ent", ".cif", ".mmcif", ".bcif"),
    *(*ASSEMBLY_EXTENSIONS, ".pqr", ".pdbqt", ".fcz"),
)
CHAIN_SET_EXTENSIONS = (".json", ".jsonl")
FOLDCOMP_MAGIC = b"FCMP"
FOLDCOMP_SIDECAR_SUFFIXES = (".index", ".lookup", ".dbtype", ".source")

# REMARK and SEQRES match too, because a PDB header can be longer than the inspected prefix.
_PDB = re.compile(
    rb"^(?:(?:ATOM  |HETATM).{24}[ \d-]{4}\.\d{3}|REMARK [ \d]{2}\d |SEQRES [ \d]{2}\d )",
    re.MULTILINE,
)
_MMCIF = re.compile(rb"(?:\s|#.*)*+data_.*(?:\s|#.*)++(?:loop_\s+)?_\w+\.")


def detect_extension(prefix: bytes) -> str:
    """Return the extension that matches a file's first bytes, or "" if it is not a structure."""
    prefix = prefix.removeprefix(b"\xef\xbb\xbf")
    if prefix.startswith(FOLDCOMP_MAGIC):
        return ".fcz"
    if _MMCIF.match(prefix):
        return ".cif"
    return ".pdb" if _PDB.search(prefix) else ""
