"""Accounts for each heavy atom of a model: it is in a graph, or is counted with a reason."""

from collections.abc import Iterator

import numpy as np

from graphrecord.convert.protein.atoms import HYDROGEN, AtomTable, Indices, Mask
from graphrecord.convert.source import Omitted


class AtomAccounting:
    """Counts each excluded row of an atom table once, under the first reason that excludes it."""

    def __init__(self, table: AtomTable) -> None:
        self._counts = dict(table.omitted_atoms)
        self._is_pending = table.element != HYDROGEN

    def exclude(self, is_excluded: Mask, reason: str) -> None:
        is_excluded = is_excluded & self._is_pending
        self._counts[reason] = self._counts.get(reason, 0) + int(np.count_nonzero(is_excluded))
        self._is_pending ^= is_excluded

    def exclude_all_except(self, kept_rows: list[Indices], reason: str) -> None:
        is_excluded = np.ones(len(self._is_pending), bool)
        for rows in kept_rows:
            is_excluded[rows] = False
        self.exclude(is_excluded, reason)

    def iter_omitted(self) -> Iterator[Omitted]:
        for reason, count in self._counts.items():
            if count:
                yield Omitted.for_counter("omitted_atoms", reason, count)
