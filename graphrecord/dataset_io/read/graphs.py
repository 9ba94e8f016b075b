"""The catalog of native graphrecord files."""

import contextlib
import copy
from collections.abc import Iterable
from itertools import pairwise, starmap

import numpy as np

from graphrecord.dataset_io.read import indexes
from graphrecord.dataset_io.read.catalog import FileCatalog, ReadColumns, log
from graphrecord.errors import DataCorruptionError, MalformedError
from graphrecord.format.decode.decoder import Decoder
from graphrecord.format.decode.rows import RowTable
from graphrecord.format.index import PLAIN, Table
from graphrecord.format.index_columns import Column, TextColumn, concatenate_columns
from graphrecord.format.record_layout import get_record_layout
from graphrecord.model.arrays import Array
from graphrecord.model.columns import Allocate, Columns
from graphrecord.model.graph import Graph
from graphrecord.storage.files import DataFile, map_files
from graphrecord.tfrecord.framing import crc32c


class GraphCatalog(FileCatalog):
    """The concatenated record tables of files that share one schema, and their decoder."""

    has_sizes = True

    def __init__(self, files: list[DataFile], tables: list[Table]) -> None:
        super().__init__(files, [len(file_table.kinds) for file_table in tables])
        record_layout = next(
            (file_table.record_layout for file_table in tables if file_table.record_layout),
            get_record_layout(b""),
        )
        table = RowTable(files, tables)
        self.decoder = Decoder(table, record_layout, record_layout.schema)
        self.schema = record_layout.schema
        self._offsets, self._lengths, self._crcs = table.offsets, table.lengths, table.crcs
        self._kinds, self._sizes = table.kinds, table.sizes
        self._all_plain = bool((table.kinds == PLAIN).all())

    @property
    def sizes(self) -> dict[str, Array]:
        return dict(zip(self.schema.sets, self._sizes, strict=False))

    def fingerprint(self) -> str:
        return f"{len(self)} graphs, CRC {crc32c(self._crcs):08x}"

    def select(self, fields: Iterable[str]) -> "GraphCatalog":
        selected = copy.copy(self)
        selected.schema = self.schema.select(fields)
        selected.decoder = Decoder(self.decoder.table, self.decoder.record_layout, selected.schema)
        return selected

    def read_graph(self, position: int) -> Graph:
        try:
            return self.decoder.read_graph(position)
        except DataCorruptionError:
            self.locate_record(position)[0].confirm_unchanged()
            raise

    def prepare_read(self, positions: Array) -> ReadColumns:
        prepared_read = self.decoder.create_batch_reader(positions)

        def read_slice(
            graph_slice: slice, allocate: Allocate, threads: int, padded: bool
        ) -> Columns:
            self.locate_record(positions.item(graph_slice.start))[0].close_if_unlinked()
            try:
                return prepared_read.read_columns(graph_slice, allocate, threads, padded)[0]
            except DataCorruptionError as error:
                next(
                    file for file in self.files if file.path == error.issue.path
                ).confirm_unchanged()
                raise

        return read_slice

    def estimate_graph_bytes(self, positions: Array | slice) -> Array:
        if self._all_plain:
            lengths: Array = self._lengths[positions].astype(float)
            return lengths - self.decoder.record_layout.framing_bytes
        sizes = [column[positions].astype(np.int64) for column in self._sizes]
        return sum(
            self.decoder.record_layout.compute_field_lengths(sizes),
            np.zeros(len(self._kinds[positions])),
        )

    def read_scalar_columns(self, names: list[str]) -> dict[str, Column]:
        """Read columns from the indexes. Only values that an index lacks are read from records."""
        file_ranges = zip(self.files, starmap(range, pairwise(self._starts)), strict=True)
        rows_by_file = {file: file_rows for file, file_rows in file_ranges if file_rows}
        parts = map_files(
            lambda file: self._read_index_columns(file, rows_by_file[file], names),
            list(rows_by_file),
        )
        incomplete_files = [
            file for file, part in zip(rows_by_file, parts, strict=True) if len(part) < len(names)
        ]
        if incomplete_files:
            log.warning(
                "Reading every record of %d file(s), such as %r, for the columns that their "
                "indexes lack. graphrecord-verify --reindex avoids this.",
                len(incomplete_files),
                incomplete_files[0].path,
            )
        for file_rows, part in zip(rows_by_file.values(), parts, strict=True):
            for name, column in part.items():
                if isinstance(column, TextColumn):
                    part[name] = self._fill_long_strings(name, column, file_rows)
            if missing_names := [name for name in names if name not in part]:
                part |= self._scan_scalar_columns(missing_names, self.iter_blocks(rows=file_rows))
        if not parts:
            return super().read_scalar_columns(names)
        return {name: concatenate_columns([part.pop(name) for part in parts]) for name in names}

    def _read_index_columns(
        self, file: DataFile, rows: range, names: list[str]
    ) -> dict[str, Column]:
        """Return columns from the index of `file`, if it still matches the opened graphs."""
        with contextlib.suppress(MalformedError):
            index = indexes.read_index(file, names)
            if index and np.array_equal(index.table.crcs, self._crcs[rows.start : rows.stop]):
                return index.columns
        return {}

    def _fill_long_strings(self, name: str, indexed_column: TextColumn, rows: range) -> Column:
        long_rows = np.flatnonzero(
            indexed_column.lengths != self._get_string_lengths(name)[rows.start : rows.stop]
        )
        if not len(long_rows):
            return indexed_column
        positions = rows.start + long_rows
        starts = [block[0] for block in self.iter_blocks(rows=rows)]
        blocks = filter(len, np.split(positions, positions.searchsorted(starts)))
        order = np.arange(len(indexed_column))
        order[long_rows] = len(indexed_column) + np.arange(len(long_rows))
        return concatenate_columns(
            [indexed_column, self._scan_scalar_columns([name], blocks)[name]]
        )[order]

    def get_max_string_bytes(self, name: str) -> int:
        return int(self._get_string_lengths(name).max(initial=0))

    def _get_string_lengths(self, name: str) -> Array:
        slot = next(
            slot for slot in self.decoder.record_layout.field_layouts if slot.spec.name == name
        )
        return self._sizes[slot.size_columns[0]]
