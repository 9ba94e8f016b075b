"""A table file or a mapping of columns as a catalog: each row is a graph of context fields."""

import copy
import functools
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import numpy as np

from graphrecord.dataset_io.read.catalog import Catalog, log
from graphrecord.errors import GraphRecordError
from graphrecord.external import table_columns
from graphrecord.external.table_columns import (
    MAX_FLOAT64_INTEGER,
    is_in_float32_range,
    needs_float64,
)
from graphrecord.external.tables import read_columns
from graphrecord.format.index import narrow_dtype
from graphrecord.format.index_columns import Column, TextColumn, concatenate_columns
from graphrecord.model.arrays import Array, is_tensor, to_numpy
from graphrecord.model.columns import Allocate, Columns
from graphrecord.model.graph import Graph, unchecked_graph
from graphrecord.model.graph_builder import Field
from graphrecord.model.schema import FieldSpec, Schema
from graphrecord.model.values import create_field_error, normalize_value
from graphrecord.storage.files import DataFile
from graphrecord.tfrecord.framing import crc32c

KEY_ADVICE = 'Name the key with Join(source, on="NAME") or on=("id", "ITS NAME IN THE SOURCE").'
_HEADER_ADVICE = (
    f"{KEY_ADVICE} If the table has no header, name its columns, as in "
    'Join(source, columns=["cluster", "id"]) for an MMseqs2 or Foldseek cluster table.'
)
# A number as a spreadsheet may format it: -1.5, 1,200.5, 1 200,5 or (1.5).
_NUMBER_PATTERN = re.compile(r"[(+-]?(\d*[.,]?\d+|\d{1,3}([,.\s]\d{3})+([.,]\d+)?)[)-]?")
_STRINGS_PER_STEP = 1 << 14  # Limits how many strings exist as Python bytes objects at a time.
# Saved loader states hold a checksum of this string, so it must never change.
_FINGERPRINT_SPEC = (
    "FieldSpec(name={!r}, dtype={!r}, dims={!r}, into=(), unit={!r}, vocabulary={!r})"
)


def open_table_catalog(
    file: DataFile, key: str, header: Sequence[str] | None, is_required: Callable[[str], bool]
) -> "MemoryCatalog":
    """`header` names the columns of a table that has no header row."""
    keys, *value_columns = read_columns(
        file.path,
        file.read(0, file.size),
        [key],
        _HEADER_ADVICE,
        include_others=True,
        header=header,
    )
    narrow_columns, wide_columns = {key: keys.cells}, {}
    for column in value_columns:
        values: Any = column.infer_values()
        narrow_columns[column.name] = values
        if isinstance(values, list):
            _warn_if_mostly_numeric(column)
        elif values.dtype == np.float64:
            if is_in_float32_range(values):
                narrow_columns[column.name] = values.astype(np.float32)
            if not column.is_type_exact and (loss := column.find_lost_value(values)):
                row, cause = loss
                cause += ", so the column is joined as strings. If it holds numbers, write equal "
                cause += "numbers in one way, or pass the table as a DataFrame."
                log.warning("%s", column.create_error(row, cause))
                wide_columns[column.name] = column.cells
            elif column.is_type_exact or needs_float64(values):
                wide_columns[column.name] = values
    catalog = MemoryCatalog(narrow_columns, is_required, file.path, keys.line_numbers)
    for name in wide_columns.keys() & set(catalog.schema):
        catalog.widen_column(name, wide_columns[name])
    return catalog


def open_mapping_catalog(columns: Any, is_required: Callable[[str], bool]) -> "MemoryCatalog":
    """`columns` is a mapping or DataFrame. Arrays keep their type, and lists keep their values."""
    catalog = MemoryCatalog(columns, is_required)
    for spec in catalog.schema.fields:
        field = _to_field(columns[spec.name])
        if spec.dtype not in ("float32", "float64") or is_tensor(field.values):
            continue
        values = np.asarray(items := _unwrap_values(field))
        if values.dtype != np.float64:
            continue
        if strings := _format_if_rounded(spec.name, field.values, values):
            catalog.widen_column(spec.name, strings)
        elif spec.dtype == "float32" and isinstance(items, list | tuple) and needs_float64(values):
            catalog.widen_column(spec.name, field._replace(values=values))
    return catalog


def _format_if_rounded(name: str, source: Any, numbers: Array) -> list[str] | None:
    """Return the rows of `source` as strings if `numbers`, its float64 form, rounds an integer."""
    is_large = np.abs(numbers) >= MAX_FLOAT64_INTEGER
    if not is_large.any():
        return None
    # Arrow, pandas and Polars convert integers with nulls to floats for NumPy, but not for a list.
    to_list = getattr(source, "to_pylist", None) or getattr(source, "to_list", None)
    items = np.asarray(to_list() if to_list else source, object)
    for item in items[is_large]:
        if isinstance(item, int | np.integer) and int(item) != float(item):
            log.warning(
                "Column %r: float64 would round the integer %d, so the column is joined as "
                "strings. To join integers, fill its missing values.",
                name,
                item,
            )
            items[np.isnan(numbers)] = ""
            return list(map(str, items.tolist()))
    return None


def _warn_if_mostly_numeric(column: table_columns.Column) -> None:
    sample = [cell for cell in column.cells[:100] if cell]
    numeric_count = sum(bool(_NUMBER_PATTERN.fullmatch(cell)) for cell in sample)
    if 2 * numeric_count >= len(sample) and not column.is_type_exact:
        try:
            column.parse_numbers(
                "So the column is joined as strings. If it holds numbers, correct the cell."
            )
        except GraphRecordError as error:
            log.warning("%s", error)


class MemoryCatalog(Catalog):
    has_sizes = True

    def __init__(
        self, columns: Any, is_required: Callable[[str], bool], path: str = "", lines: Any = None
    ) -> None:
        """`columns` is a mapping or DataFrame. `lines` holds each row's line number in `path`."""
        columns_by_spec: dict[FieldSpec, Column] = {}
        for name in columns.keys():  # noqa: SIM118
            try:
                columns_by_spec.update([_parse_column(name, columns[name])])
            except GraphRecordError:
                if is_required(name):
                    raise
        self.schema, self._path = Schema((), tuple(columns_by_spec), {}), path
        self._lines = lines if lines is None or isinstance(lines, range) else narrow_dtype(lines)
        self._columns = {spec.name: column for spec, column in columns_by_spec.items()}
        lengths = {name: len(column) for name, column in self._columns.items()}
        if len(set(lengths.values())) > 1:
            raise GraphRecordError(f"Its columns differ in length: {lengths}.")
        self.files, self._row_count = [], max(lengths.values(), default=0)
        self._fingerprint = self._compute_fingerprint()

    def widen_column(self, name: str, values: Any) -> None:
        """Replace column `name` with the same `values` in a type that loses none of them.

        The fingerprint remains that of the narrow column, which saved loader states hold.
        """
        spec, self._columns[name] = _parse_column(name, values)
        specs = tuple(spec if other.name == name else other for other in self.schema.fields)
        self.schema = Schema((), specs, {})

    def __len__(self) -> int:
        return self._row_count

    @property
    def sizes(self) -> dict[str, Array]:
        return {}

    def describe_location(self, position: int) -> str:
        if self._lines is None:
            return f"row {position:,} of the columns"
        return f"line {self._lines[position]:,} of {self._path}"

    def fingerprint(self) -> str:
        return self._fingerprint

    def _compute_fingerprint(self) -> str:
        buffers: list[Any] = [_format_fingerprint_specs(self.schema.fields).encode()]
        for column in self._columns.values():
            arrays = [column.bounds, column.data] if isinstance(column, TextColumn) else [column]
            buffers += [np.ascontiguousarray(array).reshape(-1).view(np.uint8) for array in arrays]
        crc = functools.reduce(lambda crc, buffer: crc32c(buffer, crc), buffers, 0)
        return f"{len(self)} rows, CRC {crc:08x}"

    def select(self, fields: Iterable[str]) -> "MemoryCatalog":
        selected = copy.copy(self)
        selected.schema = self.schema.select(fields)
        selected._columns = {name: self._columns[name] for name in selected.schema}
        return selected

    def read_graph(self, position: int) -> Graph:
        values: dict[str, Any] = {}
        for spec, column in zip(self.schema.fields, self._columns.values(), strict=True):
            if isinstance(column, TextColumn):
                text = column.item(position)
                values[spec.name] = text.decode() if spec.dtype == "str" else text
            else:
                values[spec.name] = column[position, ...].copy()
        return unchecked_graph(self.schema, {}, values)

    def _read_columns(
        self, positions: Array, allocate: Allocate, threads: int, padded: bool
    ) -> Columns:
        values: dict[str, Any] = {}
        for spec, column in zip(self.schema.fields, self._columns.values(), strict=True):
            if isinstance(column, TextColumn):
                values[spec.name] = column[positions].decode(spec)
            else:
                values[spec.name] = allocate((len(positions), *column.shape[1:]), column.dtype)
                values[spec.name][...] = column[positions]
        return Columns(self.schema, len(positions), {}, values)

    def estimate_graph_bytes(self, positions: Array | slice) -> Array:
        arrays = [c.data if isinstance(c, TextColumn) else c for c in self._columns.values()]
        mean = sum(array.nbytes for array in arrays) / max(len(self), 1)
        return np.full(len(self.to_position_array(positions)), mean)

    def read_scalar_columns(self, names: list[str]) -> dict[str, Column]:
        return {name: self._columns[name] for name in names}

    def get_max_string_bytes(self, name: str) -> int:
        column: Any = self._columns[name]
        return int(column.lengths.max(initial=0))


def _format_fingerprint_specs(specs: Collection[FieldSpec]) -> str:
    entries = (
        _FINGERPRINT_SPEC.format(s.name, s.dtype, s.dims, s.unit, s.vocabulary) for s in specs
    )
    return f"({', '.join(entries)}{',' * (len(specs) == 1)})"


def _to_field(column_input: Any) -> Field:
    return column_input if isinstance(column_input, Field) else Field(column_input)


def _unwrap_values(field: Field) -> Any:
    """Return a Series as an array, and a vector of strings or Python objects as a list."""
    values = field.values.to_numpy() if hasattr(field.values, "to_numpy") else field.values
    if isinstance(values, np.ndarray) and values.dtype.kind in "OUST" and values.ndim == 1:
        return values.tolist()
    return values


def _parse_column(name: str, column_input: Any) -> tuple[FieldSpec, Column]:
    field = _to_field(column_input)
    if field.over or field.into:
        raise create_field_error(
            name, "a column has one value for each graph. Write a side file instead"
        )
    values = _unwrap_values(field)
    column: Column
    if isinstance(values, list | tuple) and (value_types := set(map(type, values))) & {str, bytes}:
        dtype, column = (
            "str" if str in value_types else "bytes",
            _encode_strings(name, values, value_types),
        )
    else:
        values, dtype, shape = normalize_value(name, values)
        if not shape:
            raise create_field_error(name, "a column needs a value for each row")
        column = (
            _encode_strings(name, values, set()) if isinstance(values, list) else to_numpy(values)
        )
    dims = () if isinstance(column, TextColumn) else column.shape[1:]
    spec = FieldSpec(name, dtype, dims, (), field.unit, tuple(field.vocabulary))
    if problem := spec.get_validation_error():
        raise create_field_error(name, problem)
    return spec, column


def _encode_strings(name: str, values: Any, value_types: set[type]) -> TextColumn:
    if value_types != {str}:
        values = [_encode_string(name, value) for value in values]
        return TextColumn.from_bytes_list(values)
    parts = (
        values[start : start + _STRINGS_PER_STEP]
        for start in range(0, len(values), _STRINGS_PER_STEP)
    )
    return concatenate_columns(
        [TextColumn.from_bytes_list(list(map(str.encode, part))) for part in parts]
    )  # type: ignore[return-value]


def _encode_string(name: str, value: Any) -> bytes:
    if isinstance(value, str | bytes):
        return value.encode() if isinstance(value, str) else value
    if value is None or str(value) in ("nan", "<NA>"):  # How pandas marks an empty cell.
        return b""
    raise create_field_error(name, f"it mixes text with {value!r}")
