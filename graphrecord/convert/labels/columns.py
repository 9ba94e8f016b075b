"""Parses a label column as numbers, one class per cell, or a list of classes per cell."""

import logging
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

from graphrecord.external.table_columns import Column, needs_float64

log = logging.getLogger("graphrecord")
_BRACKETED = re.compile(r"\[[^\[\]]*\]|\{[^{}]*\}")
_CODES = re.compile(r"\S*\d\S*(\s+\S*\d\S*)*")  # Each token has a digit: GO:0005524 GO:0016301
_QUOTED = re.compile(r"'([^']*)'|\"([^\"]*)\"")

LabelType = Literal["numbers", "class", "classes"]


class LabelColumn(NamedTuple):
    name: str
    label_type: LabelType
    classes: tuple[str, ...] = ()
    # Classes absent from the --like dataset. Their indices follow those of `classes`.
    new_classes: tuple[str, ...] = ()
    dtype: str = "float32"  # For numbers: the narrowest type that keeps their values distinct.


def parse_label_column(
    column: Column, declared_type: LabelType | None, existing_classes: Sequence[str] | None
) -> tuple[LabelColumn, list[Any]]:
    """Parse each cell to a number, a class index, a list of class indices, or None if missing.

    `existing_classes` are those of the --like dataset, whose indices must be preserved.
    """
    if not declared_type and not column.is_categorical():
        return _parse_numeric_column(column)
    column = column._replace(cells=list(map(normalize_class_name, column.cells)))
    if declared_type == "classes":
        class_lists = split_cells(column.normalize_missing())
        label, class_indices = _assign_class_indices(
            column, "classes", (n for ns in class_lists for n in ns or ()), existing_classes
        )
        return label, [
            names and sorted({class_indices[name] for name in names}) for names in class_lists
        ]
    cells = column.cells if declared_type else column.normalize_missing()
    _reject_class_lists(column, cells)
    label, class_indices = _assign_class_indices(column, "class", cells, existing_classes)
    if not declared_type:
        _reject_inconsistent_spellings(column, cells)
    return label, [class_indices.get(cell) for cell in cells]


def normalize_class_name(name: str) -> str:
    """Return the NFC form: macOS may save "é" as two code points, where others save one."""
    return unicodedata.normalize("NFC", name)


def _parse_numeric_column(column: Column) -> tuple[LabelColumn, list[Any]]:
    advice = (
        "if the column contains class names, pass it to --classes, or to --multi-label if a cell "
        "may have several."
    )
    numbers = column.parse_numbers(f"Correct it or, {advice}")
    if loss := column.find_lost_value(numbers):
        row, cause = loss
        raise column.create_error(row, f"{cause}. Write the number in another way or, {advice}")
    label = LabelColumn(
        column.name, "numbers", dtype="float64" if needs_float64(numbers) else "float32"
    )
    return label, [None if math.isnan(value) else value for value in numbers.tolist()]


def split_cells(cells: list[str]) -> list[list[str] | None]:
    """Split each cell into class names (None if empty), with one separator for the whole column."""
    distinct = set(cells) - {""}
    unbracketed = {
        cell: cell[1:-1].strip() if _BRACKETED.fullmatch(cell) else cell for cell in distinct
    }
    separator = next((s for s in ";|," if any(s in text for text in unbracketed.values())), None)
    is_space_separated = not separator and all(
        _CODES.fullmatch(text) for text in unbracketed.values() if text
    )

    def split_names(text: str) -> list[str]:
        if text[:1] in "'\"" and not _QUOTED.sub("", text).strip(" ,;\n"):  # Python list repr.
            return [single or double for single, double in _QUOTED.findall(text)]
        parts = text.split(separator) if separator or is_space_separated else [text]
        return [part.strip() for part in parts if part.strip()]

    names_by_cell = {cell: split_names(text) for cell, text in unbracketed.items()}
    return [names_by_cell.get(cell) for cell in cells]


def _assign_class_indices(
    column: Column,
    label_type: LabelType,
    names: Iterable[str],
    existing_classes: Sequence[str] | None,
) -> tuple[LabelColumn, dict[str, int]]:
    existing_names = list(map(normalize_class_name, existing_classes or ()))
    unseen_classes = sorted(set(names) - {""} - set(existing_names))
    if all(name.isdecimal() for name in unseen_classes):
        unseen_classes.sort(key=int)
    # New class indices are compatible with existing graphs, but a longer multi-hot row is not.
    classes, new_classes = (
        (existing_classes, unseen_classes)
        if existing_classes and label_type == "classes"
        else ([*(existing_classes or ()), *unseen_classes], [])
    )
    class_indices = {name: index for index, name in enumerate([*existing_names, *unseen_classes])}
    return LabelColumn(column.name, label_type, tuple(classes), tuple(new_classes)), class_indices


def _reject_class_lists(column: Column, cells: list[str]) -> None:
    """Reject cells that look like class lists.

    A class name may contain a comma, so a cell is rejected only if it is bracketed or shares a part
    with another cell.
    """
    distinct = list(dict.fromkeys(cells))
    names_by_cell = dict(zip(distinct, split_cells(distinct), strict=True))
    name_counts = Counter(name for names in names_by_cell.values() for name in set(names or ()))
    list_cells = {cell: names for cell, names in names_by_cell.items() if names and len(names) > 1}
    for cell, names in list_cells.items():
        if _BRACKETED.fullmatch(cell) or any(name_counts[name] > 1 for name in names):
            raise column.create_error(
                cells.index(cell),
                f"{cell!r} looks like a list of classes. Pass the column to --multi-label or, if "
                "each cell is one class, join the parts of its name with underscores.",
            )
    for cell in list(list_cells)[:1]:
        cause = f"{cell!r} is treated as one class. If it lists several, use --multi-label."
        log.warning("%s", column.create_error(cells.index(cell), cause))


def _reject_inconsistent_spellings(column: Column, cells: list[str]) -> None:
    spellings: dict[str, str] = {}
    for name in sorted(set(cells)):
        normalized = unicodedata.normalize("NFKC", name).casefold().rstrip(". ")
        if (other := spellings.setdefault(normalized, name)) != name:
            raise column.create_error(
                cells.index(name),
                f"{name!r} is also spelt {other!r}. Use one spelling or, if they are two "
                "classes, pass the column to --classes.",
            )
