"""Formats a model as PDB, and rejects what that format's columns cannot hold."""

import datetime
import math
import re
import string
from collections.abc import Iterator
from typing import NoReturn

import gemmi
import numpy as np

from graphrecord.convert.protein.atoms import decode_name
from graphrecord.convert.protein.formats.headers import MONTHS
from graphrecord.convert.protein.writing.hierarchy import build_structure, make_chain_names_unique
from graphrecord.convert.protein.writing.rows import Model
from graphrecord.errors import GraphRecordError

_MAX_ATOMS = 99_999
_MAX_SEQUENCE_LENGTH = 9_999
_CONTINUED_LINE = re.compile(r".{1,59}(?: |$)")
_CHAIN_IDS = string.ascii_uppercase + string.ascii_lowercase + string.digits


def format_model(model: Model) -> str:
    chain_names = make_chain_names_unique(model, _generate_chain_ids)
    _check_limits(model, chain_names)
    structure = build_structure(model, chain_names, has_labels=False)
    # A TER record takes a serial number only if the atoms leave enough of them.
    has_spare_serials = len(model.atoms.name) + len(structure[0]) <= _MAX_ATOMS
    text = structure.make_pdb_string(gemmi.PdbWriteOptions(numbered_ter=has_spare_serials))
    return "".join(f"{line:80}\n" for line in _generate_header(model, chain_names)) + text


def _reject(subject: str, limit: str) -> NoReturn:
    raise GraphRecordError(
        f"the PDB format cannot hold {subject}; it allows {limit}. Write mmCIF instead, with the "
        "extension .cif."
    )


def _generate_chain_ids(_: str) -> Iterator[str]:
    yield from _CHAIN_IDS
    _reject("this many chains", f"{len(_CHAIN_IDS)} chain ids")


def _check_limits(model: Model, chain_names: list[str]) -> None:
    residues, atoms = model.residues, model.atoms
    if len(atoms.name) > _MAX_ATOMS:
        _reject(f"{len(atoms.name):,} atoms", f"{_MAX_ATOMS:,}")
    for index in model.chain_indices:
        if len(chain_names[index].encode()) > 1:
            _reject(f"the chain id {chain_names[index]!r}", "one character")
        if (length := len(model.chains[index].sequence)) > _MAX_SEQUENCE_LENGTH:
            _reject(f"a sequence of {length:,} residues", f"{_MAX_SEQUENCE_LENGTH:,}")
    for subject, column, width in ("residue name", residues.name, 3), ("atom name", atoms.name, 4):
        if (is_long := column.view(np.uint8)[width::8]).any():
            name = decode_name(column[is_long.argmax()])
            _reject(f"the {subject} {name!r}", f"{width} characters")
    for subject, values, minimum, maximum in (
        ("residue number", residues.number, -999, 9999),
        ("coordinate", atoms.pos, -999.999, 9999.999),
        ("B-factor", atoms.b_factor, -99.99, 999.99),
    ):
        for value in values.min().item(), values.max().item():
            if not minimum <= round(value, 3) <= maximum:
                _reject(f"the {subject} {round(value, 3)}", f"{minimum} to {maximum}")


def _format_date(text: str) -> str:
    date = datetime.date.fromisoformat(text)
    return f"{date.day:02}-{MONTHS[date.month - 1]}-{date.year % 100:02}"


def _continue_record(record: str, texts: list[str]) -> Iterator[str]:
    lines = [line.strip() for text in texts for line in _CONTINUED_LINE.findall(text)]
    for number, line in enumerate(lines, 1):
        yield f"{record:10}{line}" if number == 1 else f"{record:7}{number:3} {line}"


def _generate_header(model: Model, chain_names: list[str]) -> Iterator[str]:
    header = model.header
    yield f"{'HEADER':50}{header.deposited and _format_date(header.deposited)}"
    chains_by_entity: dict[int, list[str]] = {}
    for index in model.chain_indices:
        if (entity := model.chains[index].entity) and chain_names[index]:
            chains_by_entity.setdefault(entity, []).append(chain_names[index])
    yield from _continue_record(
        "COMPND",
        [
            text
            for entity, entity_chains in sorted(chains_by_entity.items())
            for text in (f"MOL_ID: {entity};", f"CHAIN: {', '.join(entity_chains)};")
        ],
    )
    yield from _continue_record("EXPDTA", [header.method])
    if header.released:
        yield f"REVDAT   1   {_format_date(header.released)}         0"
    if not math.isnan(header.resolution):
        yield f"REMARK   2 RESOLUTION. {header.resolution:7.2f} ANGSTROMS."
    if header.b_factor_is_plddt:
        yield "REMARK  99 THE B-FACTOR COLUMN HOLDS PLDDT."
