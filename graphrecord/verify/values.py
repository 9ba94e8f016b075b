"""Counts NaN and infinite values."""

import numpy as np

from graphrecord.model.arrays import Array, get_dtype_name
from graphrecord.verify.report import Report


def count_nonfinite(report: Report, name: str, values: Array) -> None:
    dtype_name = get_dtype_name(values)
    if (
        not values.size
        or not dtype_name.startswith(("float", "bfloat", "complex"))
        or values.dtype.names
    ):
        return
    if dtype_name in ("float32", "float64"):
        # Fast path: NaN and infinity propagate to the sum. Overflow only triggers the full count.
        with np.errstate(all="ignore"):
            if np.isfinite(np.einsum("i->", values.reshape(-1))):
                return
    with np.errstate(invalid="ignore"):
        for counts, predicate in (report.nan_counts, np.isnan), (report.infinity_counts, np.isinf):
            if count := np.count_nonzero(predicate(values)):
                counts[name] += int(count)
