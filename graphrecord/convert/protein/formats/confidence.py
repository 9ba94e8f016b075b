"""Puts a predicted model's pLDDT into its B-factors, on the scale from 0 to 100."""

from dataclasses import replace

import gemmi
import numpy as np

from graphrecord.convert.protein.atoms import AtomTable, match_name

CATEGORIES = ("ma_qa_metric", "ma_qa_metric_local")

LocalMetrics = dict[tuple[str, str, str], float]  # by model number, label_asym_id and label_seq_id


def has_placeholder_b_factors(model: gemmi.Model) -> bool:
    b_factors = (site.atom.b_iso for site in model.all())
    first = next(b_factors, 0)
    return all(b_factor == first for b_factor in b_factors)


def read_local_plddt(block: gemmi.cif.Block) -> LocalMetrics:
    """Return the per-residue pLDDT values of a ModelCIF block."""
    metric_ids = {
        row.str(0)
        for row in block.find("_ma_qa_metric.", ["id", "?type", "?name"])
        if "PLDDT" in " ".join(row[column] for column in (1, 2) if row.has(column)).upper()
    }
    tags = ["metric_id", "metric_value", "label_asym_id", "label_seq_id", "?model_id"]
    return {
        (row.str(4) if row.has(4) else "", row.str(2), row.str(3)): gemmi.cif.as_number(row[1])
        for row in block.find("_ma_qa_metric_local.", tags)
        if row.str(0) in metric_ids
    }


def set_b_factors(model: gemmi.Model, metrics: LocalMetrics, is_only_model: bool) -> None:
    """Set each atom's B-factor to its residue's value in `metrics`, or to 0 if it has none."""
    model_ids = {model_id for model_id, _, _ in metrics}
    # A file with one model may number it differently in the two categories.
    model_id = model_ids.pop() if is_only_model and len(model_ids) == 1 else str(model.num)
    for chain in model:
        for residue in chain:
            value = metrics.get((model_id, residue.subchain, str(residue.label_seq)), 0)
            for atom in residue:
                atom.b_iso = value


def rescale_plddt(table: AtomTable) -> AtomTable:
    """Convert pLDDT from the scale of 0 to 1. A constant 0 or 1 is a placeholder, not pLDDT."""
    if not table.header.b_factor_is_plddt:
        return table
    # A ligand that was added to a prediction may have other values, so the protein decides.
    values = table.b_factor[match_name(table.name, b"CA") & ~table.is_hetero]
    values = values if len(values) else table.b_factor
    if values.max() > 1:
        return table
    if len(values) > 1 and values.min() == values.max() and values[0] in (0, 1):
        return replace(table, header=replace(table.header, b_factor_is_plddt=False))
    # Rounded, so that 0.7 gives exactly 70.
    scaled = (table.b_factor.astype(np.float64) * 100).round(4).astype(np.float32)
    return replace(table, b_factor=np.where(table.b_factor <= 1, scaled, table.b_factor))
