"""Reads user-provided tables: delimited text, spreadsheets and Parquet.

Every format yields string cells, so labels are interpreted identically in all of them.
"""

import contextlib
import csv
import io
import re
import unicodedata
import zipfile
from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np

from graphrecord.errors import GraphRecordError, import_extra, prefix_errors
from graphrecord.external import compressed
from graphrecord.external.table_columns import MAX_FLOAT64_INTEGER, Column
from graphrecord.model.arrays import Array
from graphrecord.system.limits import require_memory

_SPREADSHEET_SUFFIXES, _PARQUET_SUFFIXES = (".xlsx", ".xlsm"), (".parquet", ".pq")
_TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", *_SPREADSHEET_SUFFIXES, *_PARQUET_SUFFIXES)
_SEPARATORS = "\t,;|"
_DECIMAL_COMMA = re.compile(r"[;\t|] *-?\d+,\d+ *[;\t|\n]")
_MAX_HEADER_SEARCH_ROWS = 100
_CELL_BYTES = 64  # Memory for a short Python string and its list entry.

Rows = Iterator[tuple[int, list[str]]]  # (first line number, cells)


def is_table(name: str) -> bool:
    return _strip_compression_suffix(name).endswith(_TABLE_SUFFIXES)


def _strip_compression_suffix(name: str) -> str:
    stem, dot, suffix = name.lower().rpartition(".")
    return stem if dot + suffix in compressed.COMPRESSED_SUFFIXES else name.lower()


def read_columns(
    path: str,
    data: bytes,
    names: Sequence[str],
    advice: str,
    *,
    include_others: bool = False,
    header: Sequence[str] | None = None,
) -> list[Column]:
    """Parse the columns `names` from `data`. `include_others` appends the rest in table order.

    The header is the first row with all of `names`. If none exists, the error ends with `advice`.
    For a table without a header row, `header` names every column, including `names`.
    """
    if _strip_compression_suffix(path).endswith(_PARQUET_SUFFIXES):
        if header:
            raise GraphRecordError(f"{path}: a Parquet file names its own columns. Omit columns=.")
        return _read_parquet_columns(path, _decompress(path, data), names, advice, include_others)
    has_decimal_commas = False
    if _strip_compression_suffix(path).endswith(_SPREADSHEET_SUFFIXES):
        header, rows = _parse_spreadsheet(path, _decompress(path, data), names, advice, header)
    else:
        text = decode_utf8(path, data)
        header, rows = (
            _parse_headerless(path, text, list(header))
            if header
            else _parse_delimited(path, text, names, advice)
        )
        has_decimal_commas = bool(_DECIMAL_COMMA.search(text, 0, 1 << 20))
    column_indices = _find_column_indices(path, header, names, include_others)
    lines, cells = _read_body(path, header, rows, list(column_indices.values()))
    return [
        Column(
            path,
            name,
            lines,
            list(map(str.strip, cells[index :: len(column_indices)])),
            has_decimal_commas,
        )
        for index, name in enumerate(column_indices)
    ]


def decode_utf8(path: str, data: bytes) -> str:
    """Decompress `data` if necessary and decode it as UTF-8."""
    with contextlib.suppress(UnicodeError):
        text = io.TextIOWrapper(io.BytesIO(_decompress(path, data)), "utf-8-sig").read()
        if "\0" not in text:
            return text
    raise GraphRecordError(f"{path}: not UTF-8 text. Save it again as text, encoded as UTF-8.")


def _decompress(path: str, data: bytes) -> bytes:
    with prefix_errors(path):
        return compressed.decompress(data)


def _normalize_name(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFC", name)).strip("# ").casefold()


def _find_headers(
    path: str, candidates: Iterable[Rows], names: Sequence[str], advice: str
) -> Iterator[tuple[int, list[str], Rows]]:
    """Yield (candidate index, header, remaining rows) for each candidate parse with a header."""
    expected = set(map(_normalize_name, names))
    closest: tuple[int, int, list[str]] = (0, 0, [])
    for candidate_index, rows in enumerate(candidates):
        for _, row in islice(rows, _MAX_HEADER_SEARCH_ROWS):
            found = expected.intersection(map(_normalize_name, row))
            if (len(found), len(row)) > closest[:2]:
                closest = len(found), len(row), [cell.strip() for cell in row]
            if found == expected:
                yield candidate_index, row, rows
                break
    for name in names:
        if _normalize_name(name) not in map(_normalize_name, closest[2]):
            raise GraphRecordError(
                f"{path}: no header has a column {name!r}. The likeliest header is "
                f"{closest[2][:30]}. {advice}"
            )


def _find_column_indices(
    path: str, header: list[str], names: Sequence[str], include_others: bool
) -> dict[str, int]:
    header = [cell.strip() for cell in header]
    header[0] = header[0].lstrip("# ")

    def find_column(name: str) -> int:
        exact_matches = [n for n, cell in enumerate(header) if cell == name]
        matches = exact_matches or [
            n for n, cell in enumerate(header) if _normalize_name(cell) == _normalize_name(name)
        ]
        if len(matches) > 1:
            raise GraphRecordError(
                f"{path}: {len(matches)} columns are called {name!r}. Rename one."
            )
        return matches[0]

    requested = {name: find_column(name) for name in names}
    other_names = (name for n, name in enumerate(header) if name and n not in requested.values())
    return requested | {name: find_column(name) for name in other_names if include_others}


def _read_body(
    path: str, header: list[str], rows: Rows, column_indices: list[int]
) -> tuple[Sequence[int], list[str]]:
    """Return the rows' line numbers, and their cells at `column_indices` as one flat list."""
    lines, cells = array("q"), list[str]()
    width = max(index for index, name in enumerate(header) if name.strip()) + 1
    selects_all = column_indices == list(range(width))
    for line, row in rows:
        if row == header:  # Concatenated tables repeat the header.
            continue
        if len(row) != width or not row[0].strip():
            if _is_blank_or_comment(row):
                continue
            if "".join(row[width:]).strip():
                raise GraphRecordError(
                    f"{path}: line {line:,} has more cells than the header's {width}. "
                    "Put quotes around a cell that holds the separator."
                )
            row = row[:width] + [""] * (width - len(row))
        lines.append(line)
        cells += row if selects_all else map(row.__getitem__, column_indices)
    if not lines:
        raise GraphRecordError(f"{path}: the table has no data rows.")
    return lines, cells


def _is_blank_or_comment(row: list[str]) -> bool:
    """Return whether `row` is blank or a comment."""
    return not "".join(row[1:]).strip() and "".join(row).strip()[:1] in ("", "#")


def _parse_delimited(
    path: str, text: str, names: Sequence[str], advice: str
) -> tuple[list[str], Rows]:
    """Parse delimited text, detecting the separator from the header.

    Spaces are tried last, because column names may contain them.
    """

    def iter_candidates() -> Iterator[Rows]:
        yield from (_iter_csv_rows(path, text, separator) for separator in _SEPARATORS)
        yield enumerate((line.lstrip("#").split() for line in io.StringIO(text)), 1)

    advice += " Commas, tabs, semicolons or spaces must separate the cells."
    candidate_index, header, rows = next(_find_headers(path, iter_candidates(), names, advice))
    first = next((pair for pair in rows if not _is_blank_or_comment(pair[1])), None)
    if first is None:
        return header, rows
    line, cells = first
    # PDBbind's header is a comma-separated comment, but its rows are space-separated.
    in_comment = header[0].startswith("#") and len(cells) < len(header) and " " in cells[0].strip()
    if in_comment or candidate_index == len(_SEPARATORS):
        return header, _iter_whitespace_rows(path, text, line, len(header), in_comment)
    return header, chain([first], rows)


def _parse_headerless(path: str, text: str, header: list[str]) -> tuple[list[str], Rows]:
    """Parse delimited text whose separator is the one that yields a cell for each of `header`."""
    samples = {s: _sample_rows(_iter_csv_rows(path, text, s)) for s in _SEPARATORS}
    match_counts = {
        separator: sum(_has_width(row, len(header)) for _, row in sample)
        for separator, sample in samples.items()
    }
    best_count = max(match_counts.values())
    separator, *ties = (s for s, count in match_counts.items() if count == best_count)
    if any(len(row) > 1 for _, row in samples["\t"][:1]):  # Unlike commas, tabs are never in cells.
        separator = "\t"
    elif not best_count and all(len(row) == 1 for _, row in samples[","] + samples[";"]):
        return header, _iter_whitespace_rows(path, text, 1, len(header), False)
    elif not best_count:
        separator = max(",;", key=lambda s: sum(len(row) for _, row in samples[s]))
    elif ties and len(header) > 1:
        raise GraphRecordError(
            f"{path}: both {separator!r} and {ties[0]!r} split its rows into {len(header)} cells. "
            "Separate the cells with tabs, or add a header."
        )
    return header, _require_width(path, _iter_csv_rows(path, text, separator), header)


def _sample_rows(rows: Rows) -> list[tuple[int, list[str]]]:
    data_rows = (pair for pair in rows if not _is_blank_or_comment(pair[1]))
    return list(islice(data_rows, _MAX_HEADER_SEARCH_ROWS))


def _has_width(row: list[str], width: int) -> bool:
    """Return whether `row` has `width` cells, ignoring empty cells after them."""
    return len(row) == width or (len(row) > width and not "".join(row[width:]).strip())


def _require_width(path: str, rows: Rows, header: list[str]) -> Rows:
    """Yield `rows`. Without a header row, a row of another width suggests misnamed columns."""
    for line, row in rows:
        if not _has_width(row, len(header)) and not _is_blank_or_comment(row):
            raise GraphRecordError(
                f"{path}: line {line:,} has {len(row)} cell(s), but columns={header} names "
                f"{len(header)}. Name every column, and remove or complete any other line."
            )
        yield line, row


def _iter_csv_rows(path: str, text: str, separator: str) -> Rows:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    line = 1
    try:
        for row in reader:
            if reader.line_num > line and "\n" in row[-1] and text.endswith(row[-1]):
                raise csv.Error("a quote is never closed")
            yield line, row
            line = reader.line_num + 1
    except csv.Error as error:
        raise GraphRecordError(f"{path}: line {line:,}: {error}. Check its quotes.") from None


def _iter_whitespace_rows(
    path: str, text: str, start: int, width: int, last_has_spaces: bool
) -> Rows:
    """Split lines on whitespace, dropping PDBbind's "//" marker.

    With `last_has_spaces`, the last cell may contain spaces.
    """
    for line_number, line in islice(enumerate(io.StringIO(text), 1), start - 1, None):
        if _is_blank_or_comment([line]):
            continue
        row = line.replace(" // ", " ").split(None, width - 1 if last_has_spaces else -1)
        if len(row) != width:
            raise GraphRecordError(
                f"{path}: line {line_number:,} has {len(row)} cells between spaces, but there are "
                f"{width} column names. Write NA for an empty cell, or separate the cells with "
                "tabs or commas."
            )
        yield line_number, row


@contextlib.contextmanager
def _import_reader(path: str, module: str, extra: str, kind: str) -> Iterator[Any]:
    """Import and yield the optional `module`, converting its exceptions to GraphRecordError."""
    with prefix_errors(path):
        library = import_extra(module, extra)
    try:
        yield library
    except (GraphRecordError, MemoryError):
        raise
    except Exception as error:
        cause = str(error).strip().rstrip(".")
        raise GraphRecordError(f"{path}: cannot be read as {kind}: {cause}.") from error


def _parse_spreadsheet(
    path: str, data: bytes, names: Sequence[str], advice: str, header: Sequence[str] | None
) -> tuple[list[str], Rows]:
    with _import_reader(path, "python_calamine", "xlsx", "a spreadsheet") as calamine:
        size = sum(part.file_size for part in zipfile.ZipFile(io.BytesIO(data)).infolist())
        if size > compressed.MAX_DECOMPRESSED_BYTES:
            raise GraphRecordError(
                f"{path}: decompresses to more than {compressed.MAX_DECOMPRESSED_BYTES:,} bytes, "
                "the limit for compressed files. Save it as CSV."
            )
        book = calamine.CalamineWorkbook.from_filelike(io.BytesIO(data))
        titles = book.sheet_names
        worksheets = (book.get_sheet_by_name(title, load_merged_cells=False) for title in titles)
        sheets = [sheet.to_python(skip_empty_area=False) for sheet in worksheets]
    candidates = (enumerate((list(map(_format_cell, row)) for row in sheet), 1) for sheet in sheets)
    matches: Iterable[tuple[int, list[str], Rows]]
    if header:
        matches = [
            (index, list(header), _require_width(path, rows, list(header)))
            for index, rows in enumerate(candidates)
            if sheets[index] or not (index or any(sheets))
        ]
    else:
        matches = _find_headers(path, candidates, names, advice)
    (first, header, rows), *other_matches = matches
    if other_matches:
        raise GraphRecordError(
            f"{path}: the sheets {titles[first]!r} and {titles[other_matches[0][0]]!r} both "
            "have these columns. Save the one that you mean in a file of its own."
        )
    return header, rows


def _format_cell(value: object) -> str:
    """Format a cell without a trailing ".0": spreadsheets store integer ids as floats too."""
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def _read_parquet_columns(
    path: str, data: bytes, names: Sequence[str], advice: str, include_others: bool
) -> list[Column]:
    with _import_reader(path, "pyarrow.parquet", "parquet", "Parquet") as parquet:
        import pyarrow

        file = parquet.ParquetFile(pyarrow.BufferReader(data))
        # pandas stores an unnamed index as an extra column.
        stored_names = [
            name for name in file.schema_arrow.names if not name.startswith("__index_level_")
        ]
        next(_find_headers(path, [iter([(0, stored_names)])], names, advice))
        column_indices = _find_column_indices(path, stored_names, names, include_others)
        row_count = file.metadata.num_rows
        if not row_count:
            raise GraphRecordError(f"{path}: the table has no data rows.")
        require_memory(row_count * len(column_indices) * _CELL_BYTES, f"{path}: the table")
        table = file.read([stored_names[index] for index in column_indices.values()])
        columns = []
        for name, index in column_indices.items():
            cells = _format_arrow_cells(column := table[stored_names[index]])
            typed = _convert_arrow_values(column, cells) if include_others else None
            # Integers with nulls become floats, because NaN marks the nulls.
            is_exact = typed is not None and not (
                column.null_count and pyarrow.types.is_integer(column.type)
            )
            columns.append(
                Column(path, name, range(1, row_count + 1), cells, False, typed, is_exact)
            )
        return columns


def _convert_arrow_values(column: Any, cells: list[str]) -> Array | list[str] | None:
    """Return typed values: NaN for null numbers, a matrix for equal-length lists.

    Returns None for decimals, which are parsed from their strings, and `cells` for other types
    and for lists of integers that float64 may round.
    """
    from pyarrow import types

    arrow_type, has_no_nulls = column.type, not column.null_count
    if (
        types.is_integer(arrow_type)
        or types.is_floating(arrow_type)
        or (types.is_boolean(arrow_type) and has_no_nulls)
    ):
        return np.asarray(column.to_numpy())
    if types.is_nested(arrow_type) and has_no_nulls:
        with contextlib.suppress(ValueError, TypeError):
            if (rows := np.stack(column.to_numpy())).dtype.kind in "biuf":
                is_cast = types.is_integer(arrow_type.value_type) and rows.dtype.kind == "f"
                is_rounded = is_cast and (np.abs(rows) >= MAX_FLOAT64_INTEGER).any()
                return cells if is_rounded else np.asarray(rows)
    return None if types.is_decimal(arrow_type) else cells


def _format_arrow_cells(column: Any) -> list[str]:
    """Format cells as strings. Numbers round-trip exactly, and a list becomes "[a;b]"."""
    import pyarrow
    import pyarrow.compute

    if pyarrow.types.is_nested(column.type):
        lists = column.cast(pyarrow.large_list(pyarrow.string())).combine_chunks()
        # binary_join returns null for a whole list that contains a null.
        items = lists.values.fill_null("null")
        lists = pyarrow.LargeListArray.from_arrays(lists.offsets, items, mask=lists.is_null())
        joined = pyarrow.compute.binary_join(lists, ";")
        column = pyarrow.compute.binary_join_element_wise("[", joined, "]", "")
    text = pyarrow.compute.utf8_trim_whitespace(column.cast(pyarrow.large_string()).fill_null(""))
    return list(text.to_numpy(zero_copy_only=False).tolist())
