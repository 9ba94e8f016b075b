"""Directories of headerless numeric tables."""

import gzip
import re
import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from graphrecord.errors import GraphRecordError, escape_unprintable
from graphrecord.model.arrays import Array
from graphrecord.storage.entries import Entry

_SEPARATOR = re.compile(r"[,;\s]+")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?|[-+]?inf|nan", re.IGNORECASE)
_EMPTY_CELL = re.compile(r"(?<![^,])\s*(?![^,])")
_PADDING_CHARACTERS = ' \t\r\n,;"'


def list_directory[AnyPath: (Path, Entry)](directory: AnyPath) -> dict[str, AnyPath]:
    """Return the non-hidden entries of `directory`, by lowercase name without a final `.gz`."""
    # Sources detect inputs by Entry and read them by Path.
    paths = sorted(directory.iterdir()) if directory.is_dir() else []
    return {p.name.lower().removesuffix(".gz"): p for p in paths if not p.name.startswith(".")}


def get_directory_size(directory: Path) -> int:
    return sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())


def read_lines(path: Path) -> Iterator[str]:
    try:
        opener = gzip.open if path.suffix.lower() == ".gz" else open
        with opener(path, "rt", encoding="utf-8-sig") as file:
            yield from file
    except UnicodeError:
        raise GraphRecordError(f"{path}: it is not UTF-8 text. Save it as UTF-8.") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise GraphRecordError(f"{path}: it cannot be read ({error}).") from None


def read_numbers(path: Path, allow_missing: bool = False) -> Array:
    """Read a [rows, columns] table: int64 if all cells are written as integers, else float64.

    With `allow_missing`, an empty cell is NaN.
    """
    current_line, is_last_column_empty = (0, ""), allow_missing

    def iter_rows() -> Iterator[str]:
        nonlocal current_line, is_last_column_empty
        separator = ""
        for line_number, line in enumerate(read_lines(path), 1):
            row = (
                line.strip("\r\n ")
                if allow_missing
                else line.rstrip(_PADDING_CHARACTERS).lstrip(" ")
            )
            if not row:
                continue
            if not separator:
                cells = _SEPARATOR.split(row.replace('"', "").strip(_PADDING_CHARACTERS))
                if cells[0] and not any(map(_NUMBER.fullmatch, cells)):
                    continue  # A title or a header.
                separator = ";" if ";" in line else next((s for s in "\t," if s in row), " ")
            current_line = line_number, line
            if '"' in row and separator == "," and "," in "".join(row.split('"')[1::2]):
                raise ValueError  # A quoted "1,250" is ambiguous: 1250 or 1.25.
            row = row.replace('"', "")
            if separator == " ":
                row = ",".join(row.split(" ") if "  " not in row else row.split())
            elif separator != ",":  # With another separator, a comma is the decimal mark.
                row = row.replace(",", ".").replace(separator, ",")
            is_last_column_empty = is_last_column_empty and row.endswith(",")
            yield _EMPTY_CELL.sub("nan", row) if allow_missing else row

    for dtype in np.int64, np.float64:
        try:
            with warnings.catch_warnings(action="ignore"):  # A table may have no rows.
                table = np.loadtxt(iter_rows(), dtype, delimiter=",", comments=None, ndmin=2)
        except ValueError:
            continue
        if is_last_column_empty and table.size:
            raise GraphRecordError(
                f"{path}: every row ends in a separator. Remove those or, if the last column is "
                "meant to have no values, write nan in it."
            )
        return table
    raise GraphRecordError(
        f"{path}: line {current_line[0]:,} is not a full row of numbers: "
        f"{escape_unprintable(current_line[1].strip()[:80])!r}. Correct or remove the line."
    )


def read_integers(path: Path, column_count: int | None = None) -> Array:
    table = read_numbers(path)
    if column_count and not table.size:
        return np.empty((0, column_count), np.int64)
    if column_count and table.shape[1] != column_count:
        raise GraphRecordError(
            f"{path}: it has {table.shape[1]} columns, and must have {column_count}."
        )
    if table.dtype.kind == "f" and not (is_integer := is_integer_valued(table)).all():
        raise GraphRecordError(f"{path}: expected integers, got {table[~is_integer][0]}.")
    return table.astype(np.int64, copy=False)


def is_integer_valued(table: Array) -> Array:
    is_integer: Array = (np.abs(table) < 2**53) & (table == np.round(table))
    return is_integer


def validate_row_count(
    path: Path, table: Array, expected_count: int, row_description: str
) -> Array:
    if len(table) != expected_count:
        raise GraphRecordError(
            f"{path}: it has {len(table):,} rows, and the dataset has {expected_count:,} "
            f"{row_description}. Check that the files are complete and from the same dataset."
        )
    return table
