"""Formats a model as mmCIF."""

import itertools
import math

import gemmi

from graphrecord.convert.protein.writing.hierarchy import build_structure, make_chain_names_unique
from graphrecord.convert.protein.writing.rows import Model

_OUTPUT_GROUPS = gemmi.MmcifOutputGroups(
    True, auth_all=True, cell=False, symmetry=False, scale=False
)


def format_model(model: Model) -> str:
    # The wwPDB's assembly files name the copies of chain A in this way too.
    chain_names = make_chain_names_unique(
        model, lambda name: (f"{name}-{number}" for number in itertools.count(2))
    )
    structure = build_structure(model, chain_names, has_labels=True)
    document = gemmi.cif.Document()
    block, header, entry = document.add_new_block(structure.name), model.header, structure.name
    structure.update_mmcif_block(block, _OUTPUT_GROUPS)

    def set_category(name: str, /, **columns: object) -> None:
        block.set_mmcif_category(f"_{name}.", {tag: [value] for tag, value in columns.items()})

    if header.method:
        methods = header.method.split("; ")
        block.set_mmcif_category("_exptl.", {"entry_id": [entry] * len(methods), "method": methods})
    if not math.isnan(header.resolution):
        set_category("refine", entry_id=entry, ls_d_res_high=f"{header.resolution:.2f}")
    if header.deposited:
        set_category(
            "pdbx_database_status", entry_id=entry, recvd_initial_deposition_date=header.deposited
        )
    if header.released:
        set_category(
            "pdbx_audit_revision_history",
            ordinal=1,
            data_content_type="Structure model",
            major_revision=1,
            minor_revision=0,
            revision_date=header.released,
        )
    if header.b_factor_is_plddt:
        set_category("ma_qa_metric", id=1, name="pLDDT", type="pLDDT", mode="local")
    return document.as_string()
