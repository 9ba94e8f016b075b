"""Passes gemmi only the mmCIF categories that are used, adding any columns that it requires."""

import re
from collections.abc import Collection, Iterable

import gemmi

CATEGORIES = (
    *("atom_site", "entity", "entity_poly", "entity_poly_seq"),
    *("struct_asym", "pdbx_struct_mod_residue"),
)
# gemmi finds no atoms if one of the first four is missing, and its default B-factor is 20.
_COLUMN_DEFAULTS = {
    "id": "1",
    "type_symbol": "?",
    "label_alt_id": ".",
    "label_asym_id": "?",
    "B_iso_or_equiv": "0",
}
_SECTION = re.compile(
    rb"""\n(?:
        ;(?s:.*?)\n;  # a text value, whose lines may look like anything
      | [ \t]*(?:
            (?P<block>[dD][aA][tT][aA]_)
          | (?:[lL][oO][oO][pP]_(?:\s|\#.*)++)?_(?P<category>\w+)[. \t].*(?:\n_(?P=category)\..*)*
    ))""",
    re.VERBOSE,
)


def read_blocks(text: bytes, categories: Collection[str]) -> Iterable[gemmi.cif.Block]:
    """Parse only `categories`, so that a syntax error in another category cannot fail the file.

    Removed sections keep their newlines, so the line numbers in gemmi's messages stay correct.
    """
    parts, start, is_used = [], 0, True
    for section in _SECTION.finditer(text):
        if section.lastgroup:
            category = section["category"]
            starts_used = category is None or category.decode().lower() in categories
            if starts_used != is_used:
                part = text[start : section.start()]
                parts.append(part if is_used else b"\n" * part.count(b"\n"))
                start, is_used = section.start(), starts_used
    parts.append(text[start:] if is_used else b"")
    return gemmi.cif.read_string(b"".join(parts), check_level=0)


def find_atom_lines(text: bytes, serials: list[int]) -> list[int]:
    """Return the line number of the atom with each `_atom_site.id`, or 0 if it is ambiguous."""
    tags: list[bytes] = []
    line_by_serial: dict[bytes, int] = {}
    for line_number, line in enumerate(text.split(b"\n"), 1):
        if (fields := line.split()) and fields[0].startswith(b"_"):
            tags = [*tags, fields[0]] if fields[0].startswith(b"_atom_site.") else []
        elif len(fields) == len(tags) and b"_atom_site.id" in tags:
            serial = fields[tags.index(b"_atom_site.id")]
            line_by_serial[serial] = 0 if serial in line_by_serial else line_number
    return [line_by_serial.get(b"%d" % serial, 0) for serial in serials]


def build_structure(block: gemmi.cif.Block) -> gemmi.Structure:
    if column := block.find_values("_atom_site.B_iso_or_equiv"):
        values = list(column)
        if "?" in values or "." in values:
            for row, value in enumerate(values):
                column[row] = "0" if value in ("?", ".") else value
    for name, value in _COLUMN_DEFAULTS.items():
        if not block.find_values(f"_atom_site.{name}"):
            table = block.find_mmcif_category("_atom_site.")
            table.ensure_loop()
            table.loop.add_columns([f"_atom_site.{name}"], value)
    return gemmi.make_structure_from_block(block)
