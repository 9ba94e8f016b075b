"""Parses the entry metadata of PDB and mmCIF files into one normalized form."""

import contextlib
import datetime
import math
import re
from collections import defaultdict
from collections.abc import Iterable

import gemmi

from graphrecord.convert.protein.atoms import Header

CATEGORIES = (
    *("exptl", "refine", "reflns", "em_3d_reconstruction"),
    *("pdbx_database_status", "database_pdb_rev", "pdbx_audit_revision_history", "ma_qa_metric"),
)
_RESOLUTION_TAGS = (
    "_em_3d_reconstruction.resolution",
    "_refine.ls_d_res_high",
    "_reflns.d_resolution_high",
)
_DATE_TAGS = (
    "_pdbx_database_status.recvd_initial_deposition_date",
    "_database_PDB_rev.date_original",
)
_REVISION_DATE_TAGS = ("_pdbx_audit_revision_history.revision_date", "_database_PDB_rev.date")
_PDB_RECORD = re.compile(
    r"\n(SEQRES|MODRES|HEADER|EXPDTA|COMPND|REVDAT   1"
    r"|REMARK   (?:2 RESOLUTION\.|3   RESOLUTION RANGE HIGH))(.*)"
)
_ENTITY_NUMBER = re.compile(r"[0-9]{1,9}")
_PDB_MOLECULE = re.compile(rf"MOL_ID: *({_ENTITY_NUMBER.pattern})|\bCHAIN:([^;]*)")
MONTHS = ("JAN", "FEB", "MAR", "APR", "MAY", "JUN", "JUL", "AUG", "SEP", "OCT", "NOV", "DEC")
_PDB_DATE = re.compile(rf"(\d\d)-({'|'.join(MONTHS)})-(\d\d)\b")
_FIRST_YEAR = 1970  # The Protein Data Bank opened in 1971.
_NUMBER = re.compile(r"\d+\.?\d*|\.\d+")
# "PARENT N/A" is the first line of the headerless PDB files of OpenFold and ESMFold.
_PREDICTOR = re.compile(r"PLDDT|(?:ALPHA|COLAB|ESM|OMEGA|OPEN)FOLD|\nPARENT N/A")
# File name patterns of AlphaFold DB, the ESM Atlas, AlphaFold and ColabFold.
_PREDICTED_NAME = re.compile(r"\bAF-\w+-F\d+|\bMGYP\d+|\branked_\d+|relaxed_(?:model|rank)_\d")


def parse_pdb_header(text: str, file_name: str) -> Header:
    """Parse `text`, the part of the PDB file `file_name` that precedes the first atom."""
    records = defaultdict(list)
    for record, content in _PDB_RECORD.findall(text):
        records[record].append(content)
    sequences = defaultdict[str, list[str]](list)
    for content in records["SEQRES"]:
        sequences[content[4:6].strip()] += content[13:64].upper().split()
    methods = " ".join([content[4:66] for content in records["EXPDTA"]]).split(";")
    # Old files add a note, as in "NMR, 20 STRUCTURES".
    method = _normalize_method(method.partition(",")[0] for method in methods)
    resolution_records = (
        records["REMARK   2 RESOLUTION."] + records["REMARK   3   RESOLUTION RANGE HIGH"]
    )
    resolution = _parse_resolution(content[:50] for content in resolution_records)
    parents = {content[6:9].strip(): content[18:21].strip() for content in records["MODRES"]}
    return Header(
        resolution=resolution,
        method=method,
        deposited=_parse_pdb_date(records["HEADER"]),
        released=_parse_pdb_date(records["REVDAT   1"]),
        b_factor_is_plddt=_is_plddt(method, resolution, text, file_name),
        sequences=dict(sequences),
        parents=parents,
        entities=_parse_pdb_entities(records["COMPND"]),
    )


def _parse_pdb_date(contents: list[str]) -> str:
    if not (date := _PDB_DATE.search("".join(contents).upper())):
        return ""
    year = _FIRST_YEAR + (int(date[3]) - _FIRST_YEAR) % 100
    return _parse_date([f"{year}-{MONTHS.index(date[2]) + 1:02}-{date[1]}"])


def _parse_pdb_entities(contents: list[str]) -> dict[str, int]:
    """Return each chain's MOL_ID, which the wwPDB sets to its entity id."""
    entities: dict[str, int] = {}
    entity = 0
    for number, chain_list in _PDB_MOLECULE.findall(" ".join([text[4:] for text in contents])):
        entity = int(number or entity)
        entities |= dict.fromkeys(chain_list.replace(",", " ").split(), entity)
    return entities


def parse_mmcif_header(block: gemmi.cif.Block, structure: gemmi.Structure, name: str) -> Header:
    def get_values(*tags: str) -> list[str]:
        return [gemmi.cif.as_string(value) for tag in tags for value in block.find_values(tag)]

    entity_by_subchain = {
        subchain: entity
        for entity in structure.entities
        for subchain in entity.subchains
        if entity.entity_type != gemmi.EntityType.NonPolymer
    }
    sequences: dict[str, list[str]] = {}
    entities: dict[str, int] = {}
    for chain in structure[0]:
        for subchain_span in chain.subchains():
            if (entity := entity_by_subchain.get(subchain_span.subchain_id())) is None:
                continue
            is_polymer = entity.entity_type == gemmi.EntityType.Polymer
            if is_polymer and _ENTITY_NUMBER.fullmatch(entity.name):
                entities.setdefault(chain.name, int(entity.name))
            if chain.name not in sequences and (names := entity.full_sequence):
                # A position with several types lists them all.
                sequences[chain.name] = [name.partition(",")[0].upper() for name in names]
    method, resolution = (
        _normalize_method(get_values("_exptl.method")),
        _parse_resolution(get_values(*_RESOLUTION_TAGS)),
    )
    metric_description = " ".join(get_values("_ma_qa_metric.type", "_ma_qa_metric.name"))
    return Header(
        resolution=resolution,
        method=method,
        deposited=_parse_date(get_values(*_DATE_TAGS)),
        released=_parse_date(sorted(get_values(*_REVISION_DATE_TAGS))),
        b_factor_is_plddt=_is_plddt(method, resolution, metric_description, name),
        sequences=sequences,
        parents={entry.res_id.name: entry.parent_comp_id for entry in structure.mod_residues},
        entities=entities,
    )


def _normalize_method(methods: Iterable[str]) -> str:
    return "; ".join(filter(None, [" ".join(method.upper().split()) for method in methods]))


def _parse_resolution(texts: Iterable[str]) -> float:
    """Return the first valid resolution, rounded to two decimals as in PDB files, or NaN."""
    for text in texts:
        if (number := _NUMBER.search(text)) and 0 < float(number[0]) < 1000:
            return round(float(number[0]), 2)
    return math.nan


def _parse_date(texts: Iterable[str]) -> str:
    for text in texts:
        with contextlib.suppress(ValueError):
            return datetime.date.fromisoformat(text[:10]).isoformat()
    return ""


def _is_plddt(method: str, resolution: float, description: str, file_name: str) -> bool:
    """Detect pLDDT from metadata, because many experimental B-factors are in the same range."""
    if (method and "THEORETICAL" not in method) or not math.isnan(resolution):
        return False
    return bool(_PREDICTED_NAME.search(file_name) or _PREDICTOR.search(description.upper()))
