"""A table column as strings, with type inference and number parsing."""

import contextlib
import decimal
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from graphrecord.errors import GraphRecordError
from graphrecord.model.arrays import Array

_MISSING_MARKERS = {"", "-", "?", "#n/a", "<na>", "n/a", "na", "nan", "null"}
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.ASCII | re.IGNORECASE)
_NUMBER_LIKE = re.compile(r"\W*(\d|inf(inity)?$)", re.IGNORECASE)
_COMMA_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}(,\d{3})+")
_PERIOD_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}\.\d{3}")
_LEADING_ZERO = re.compile(r"\n0\d")
_PYTHON_SYNTAX = str.maketrans("\N{MINUS SIGN},", "-.")
_MAX_FLOAT32_INTEGER = 1 << 24  # Above this, float32 cannot represent every integer.
MAX_FLOAT64_INTEGER = 1 << 53
_FLOAT32_MAX = float(np.finfo(np.float32).max)


class Column(NamedTuple):
    path: str
    name: str
    line_numbers: Sequence[int]  # The 1-based line number at which each row starts.
    cells: list[str]  # The original strings, stripped of surrounding whitespace.
    table_has_decimal_commas: bool = False  # Whether any column of the table uses decimal commas.
    typed_values: Array | list[str] | None = None  # The values, if the file declares their type.
    is_type_exact: bool = False  # Whether `typed_values` has the declared type itself.

    def create_error(self, row: int, cause: str) -> GraphRecordError:
        return GraphRecordError(
            f"{self.path}: line {self.line_numbers[row]:,}, column {self.name!r}: {cause}"
        )

    def normalize_missing(self) -> list[str]:
        """Return the cells, with missing-value markers such as "NA" replaced by ""."""
        return ["" if cell.lower() in _MISSING_MARKERS else cell for cell in self.cells]

    def is_categorical(self) -> bool:
        """Return whether no cell looks numeric: one stray word must not make numbers classes."""
        cells = self.normalize_missing()
        return any(cells) and not any(map(_NUMBER_LIKE.match, cells))

    def parse_numbers(self, advice: str) -> Array:
        """Parse the cells as float64, with NaN for missing values.

        If a cell is not a number within float32 range, the error message ends with `advice`.
        """
        numbers = self._try_parse_floats()
        if numbers is not None and not (np.abs(numbers) > _FLOAT32_MAX).any():
            return numbers
        if (row := self._find_ambiguous_period()) is not None:
            raise self.create_error(
                row,
                f"the point in {self.cells[row]!r} may mark thousands, since the table also has "
                "decimal commas. Write all its numbers in one way, without thousands separators.",
            )
        row = next(
            row
            for row, cell in enumerate(self._normalize_numbers())
            if cell and not (_NUMBER.fullmatch(cell) and abs(float(cell)) <= _FLOAT32_MAX)
        )
        cause = f"{self.cells[row]!r} is not a plain, finite number such as 1234.5. {advice}"
        raise self.create_error(row, cause)

    def infer_values(self) -> Array | list[str]:
        """Return the first type that fits all cells: int64, bool, float64 (NaN if missing) or str.

        Integers that would not round-trip, such as 007 or one of 20 digits, stay strings.
        """
        if self.typed_values is not None:
            return self.typed_values
        if _contains_only(self.cells, b"0123456789+-"):
            if _LEADING_ZERO.search("\n" + "\n".join(self.cells)):
                return self.cells
            try:
                return np.fromiter(map(int, self.cells), np.int64, len(self.cells))
            except OverflowError:
                return self.cells
            except ValueError:  # A cell may be empty, or a dash.
                pass
        if all(cell.lower() in ("true", "false") for cell in self.cells):
            return np.array([cell.lower() == "true" for cell in self.cells])
        numbers = self._try_parse_floats()
        return self.cells if numbers is None else numbers

    def find_lost_value(self, numbers: Array) -> tuple[int, str] | None:
        """Return the row and a description of a value that `numbers`, the parsed cells, lose."""
        for row in np.flatnonzero(np.abs(numbers) >= MAX_FLOAT64_INTEGER).tolist():
            cell = self.cells[row]
            if cell.lstrip("+-").isdecimal() and decimal.Decimal(cell) != numbers.item(row):
                return row, f"float64 would round the integer {cell!r}"
        order = numbers.argsort()
        is_repeated = numbers[order[1:]] == numbers[order[:-1]]
        if not is_repeated.any():
            return None
        # Comparing hashes in NumPy is several times faster than a dict of the cells.
        hashes = np.fromiter(map(hash, self.cells), np.int64, len(self.cells))[order]
        respelled_numbers = numbers[order[1:][is_repeated & (hashes[1:] != hashes[:-1])]]
        if not len(respelled_numbers):
            return None
        # In a column with a sign or an exponent, 2.5 and 2.50 are two spellings of one number.
        may_be_codes = all(
            not cell.strip("0123456789.") or cell.lower() in _MISSING_MARKERS for cell in self.cells
        )
        context = decimal.Context(decimal.MAX_PREC, traps=[])
        first_values: dict[tuple[float, bool], tuple[str, object]] = {}
        rows = np.flatnonzero(np.isin(numbers, respelled_numbers)).tolist()
        for cell in dict.fromkeys(map(self.cells.__getitem__, rows)):
            number = context.create_decimal(cell.translate(_PYTHON_SYNTAX))
            value = cell if may_be_codes else number
            key = float(number), may_be_codes and "." in cell  # 7 and 7.0 are one number.
            first_cell, first_value = first_values.setdefault(key, (cell, value))
            if value != first_value:
                cause = f"{cell!r} and {first_cell!r} would become the same number"
                return self.cells.index(cell), cause
        return None

    def _try_parse_floats(self) -> Array | None:
        if self._find_ambiguous_period() is not None:
            return None
        numbers = _parse_floats(self.cells)
        # The first cells identify a non-numeric column, which avoids two scans of the rest.
        if numbers is None and not self._replace(cells=self.cells[:100])._has_non_numeric_cells():
            numbers = _parse_floats(self._normalize_numbers())
        return numbers

    def _find_ambiguous_period(self) -> int | None:
        """Return the first row with a ".", if every "." could be a thousands separator."""
        cells = self.cells if self.table_has_decimal_commas else []
        rows = [row for row, cell in enumerate(cells) if "." in cell]
        return (
            rows[0] if rows and all(_PERIOD_THOUSANDS.fullmatch(cells[r]) for r in rows) else None
        )

    def _has_non_numeric_cells(self) -> bool:
        return not _contains_only(self._normalize_numbers(), b"0123456789+-.eE,")

    def _normalize_numbers(self) -> list[str]:
        """Return the cells in Python number syntax. Commas stay if all may separate thousands."""
        cells = [cell.replace("\N{MINUS SIGN}", "-") for cell in self.normalize_missing()]
        has_decimal_commas = any(
            "," in cell and not _COMMA_THOUSANDS.fullmatch(cell) for cell in cells
        )
        if has_decimal_commas and not any("." in cell for cell in cells):
            return [cell.replace(",", ".") for cell in cells]
        return cells


def is_in_float32_range(numbers: Array) -> bool:
    """Return whether `numbers` has no value like 1e-60 or 20240101, which float32 may lose."""
    magnitudes = np.abs(numbers[(numbers != 0) & ~np.isnan(numbers)])
    return bool(
        magnitudes.max(initial=0) <= _MAX_FLOAT32_INTEGER
        and magnitudes.min(initial=1) >= np.finfo(np.float32).tiny
    )


def needs_float64(numbers: Array) -> bool:
    """Return whether float32, which models expect, would lose a value or make two values equal."""
    if not is_in_float32_range(numbers):
        return True
    ordered = np.sort(numbers, axis=None)
    rounded = ordered.astype(np.float32)
    return bool(((rounded[1:] == rounded[:-1]) & (ordered[1:] != ordered[:-1])).any())


def _contains_only(cells: list[str], characters: bytes) -> bool:
    return not "".join(cells).encode().translate(None, characters)


def _parse_floats(cells: list[str]) -> Array | None:
    # `float` alone also accepts 1_000 and "infinity".
    if _contains_only(cells, b"0123456789+-.eE"):
        with contextlib.suppress(ValueError):
            filled = cells if all(cells) else [cell or "nan" for cell in cells]
            return np.fromiter(map(float, filled), np.float64, len(cells))
    return None
