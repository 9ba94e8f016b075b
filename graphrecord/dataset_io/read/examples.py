"""The catalog of external TFRecord files, which are read without conversion."""

import copy
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from graphrecord.dataset_io.read.catalog import FileCatalog, report_issues
from graphrecord.dataset_io.read.external_frames import FrameTable, load_frame_table
from graphrecord.dataset_io.read.read_ahead import iter_prefetched_positions
from graphrecord.errors import (
    DataCorruptionError,
    GraphRecordError,
    IntegrityIssue,
    MalformedError,
    UnreadableError,
)
from graphrecord.external import detect_dialect
from graphrecord.external.dialect import DetectionContext, SchemaFile
from graphrecord.external.features import (
    Record,
    has_mostly_contiguous_values,
    parse_record,
    parse_record_zero_copy,
)
from graphrecord.model.arrays import Array
from graphrecord.model.columns import Allocate, Columns, concatenate_arrays, pack_graphs
from graphrecord.model.graph import Graph, unchecked_graph
from graphrecord.model.schema import Schema
from graphrecord.storage.entries import Entry, PathLike, create_entry
from graphrecord.storage.files import DataFile, map_files
from graphrecord.storage.locations import StorageOptions
from graphrecord.system.limits import require_memory
from graphrecord.tfrecord.framing import FOOTER, crc32c
from graphrecord.tfrecord.scanner import extract_payload

# An index exists to avoid a full scan, so an indexed dataset above these limits is only sampled.
_SAMPLE_BYTES = 256 << 20
_SAMPLE_RECORDS = 100_000
_MAX_SCHEMA_BYTES = 16 << 20
_READ_AHEAD_BYTES = 1 << 18
_MAX_CACHED_FRAMES = 4096
_LARGE_RECORD_BYTES = 1 << 16


def open_examples(
    files: list[DataFile],
    on_error: str,
    features: Mapping[str, Any] | None,
    schema: PathLike | Entry | None,
    storage_options: StorageOptions,
) -> "ExampleCatalog":
    if not isinstance(features, Mapping | None):
        raise GraphRecordError("features= takes a dict, such as {'pos': 'float32[node, 3]'}.")
    schema_file = None if schema is None else _read_schema(create_entry(schema, storage_options))
    frame_tables = map_files(load_frame_table, files)
    report_issues([issue for frame_table in frame_tables for issue in frame_table.issues], on_error)
    return ExampleCatalog(files, frame_tables, features or {}, schema_file, on_error == "skip")


def _read_schema(file: Entry) -> SchemaFile:
    if not file.is_file() or file.size > _MAX_SCHEMA_BYTES:
        raise GraphRecordError(f"{file}: schema= must name a graph_schema.pbtxt or a JSON file.")
    return SchemaFile(f"the schema {file}", file.read())


def _read_footer(file: DataFile) -> bytes:
    return file.read(max(file.size - FOOTER.size, 0), FOOTER.size)


def _get_array_names(schema: Schema) -> list[str]:
    return [spec.name for spec in schema.fields if not spec.is_string]


class ExampleCatalog(FileCatalog):
    # The position of the last file read, and the consecutive frames that it returned. The tuple is
    # replaced atomically, so threads may evict each other's frames but never see a partial update.
    _frame_cache: tuple[int, list[bytes]] = -2, []

    def __init__(
        self,
        files: list[DataFile],
        frame_tables: list[FrameTable],
        features: Mapping[str, Any],
        schema: SchemaFile | None,
        skip_corrupt: bool,
    ) -> None:
        super().__init__(files, [len(frame_table.lengths) for frame_table in frame_tables])
        self._offsets = np.concatenate([frame_table.offsets for frame_table in frame_tables])
        self._lengths = np.concatenate([frame_table.lengths for frame_table in frame_tables])
        self._footers = b"".join(map_files(_read_footer, files))
        self._allow_sampling = all(frame_table.is_indexed for frame_table in frame_tables)
        self._skip_corrupt = skip_corrupt
        self._parse_record = parse_record
        first = next(self._sample_records(lambda record: record))
        if has_mostly_contiguous_values(first):
            self._parse_record = parse_record_zero_copy
        try:
            detection_context = DetectionContext(
                first, self._sample_records, files[0].read_sidecar, features, schema
            )
            self._dialect = detect_dialect(detection_context)
        except (DataCorruptionError, UnreadableError):
            raise
        except GraphRecordError as error:
            raise GraphRecordError(f"{files[0].path}: {error}") from None
        self._stored_schema = self.schema = next(
            self._sample_records(self._dialect.decode_graph)
        ).schema
        self._array_names = _get_array_names(self.schema)

    def _sample_records[T](self, inspect_record: Callable[[Record], T]) -> Iterator[T]:
        extra_stride = max(self._lengths.sum() // _SAMPLE_BYTES, len(self) // _SAMPLE_RECORDS)
        has_valid_record, cause = False, f"{self.files[0].path}: it is empty"
        for position in iter_prefetched_positions(
            self, range(0, len(self), 1 + int(extra_stride) * self._allow_sampling)
        ):
            try:
                yield self._process_record(inspect_record, position)
                has_valid_record = True
            except DataCorruptionError as error:
                if not self._skip_corrupt:
                    raise
                cause = str(error.issue)
        if not has_valid_record:
            raise UnreadableError(f"{cause}. No other record is valid either.")

    def _process_record[T](self, inspect_record: Callable[[Record], T], position: int) -> T:
        first, frames = self._frame_cache
        length = self._lengths.item(position)
        try:
            if length > _LARGE_RECORD_BYTES:
                return inspect_record(self._read_large_record(position, length))
            frame = frames[position - first] if 0 < position - first < len(frames) else None
            frame = frame or self._read_small_frame(
                position, length, position == first + len(frames)
            )
            return inspect_record(self._parse_record(extract_payload(frame, length).tobytes()))
        except GraphRecordError as error:
            file, record_index = self.locate_record(position)
            cause = str(error).removeprefix(f"{file.path}: ").rstrip(".")
            issue = IntegrityIssue(file.path, cause, record_index, self._offsets.item(position))
            if isinstance(error, UnreadableError):
                raise UnreadableError(f"{issue}.") from None
            file.confirm_unchanged()
            raise issue.to_error() from None

    def _read_large_record(self, position: int, length: int) -> Record:
        require_memory(length, "it")
        file, offset = self.locate_record(position)[0], self._offsets.item(position)
        # The values remain views of the payload until they are copied to their destination.
        return parse_record_zero_copy(extract_payload(file.read_unchanged(offset, length), length))

    def _read_small_frame(self, position: int, length: int, is_sequential: bool) -> bytes:
        """Read one frame. If `is_sequential`, also read and cache the frames that follow it."""
        if not length:
            raise MalformedError("the record is lost to corruption")
        file, offset = self.locate_record(position)[0], self._offsets.item(position)
        data = file.read_unchanged(
            offset, length, extra_count=_READ_AHEAD_BYTES if is_sequential else 0
        )
        frames = [data]
        if len(data) > length:
            file_end = self.file_starts[self.file_starts.searchsorted(position, "right")]
            rows = slice(position, min(position + _MAX_CACHED_FRAMES, file_end))
            starts = self._offsets[rows] - offset
            ends = starts + self._lengths[rows]
            complete_count = ends.searchsorted(len(data), "right")
            byte_ranges = zip(
                starts[:complete_count].tolist(), ends[:complete_count].tolist(), strict=True
            )
            frames = [data[start:end] for start, end in byte_ranges]
        self._frame_cache = position, frames
        return frames[0]

    def _convert_record(self, record: Record) -> Graph:
        graph = self._dialect.decode_graph(record)
        if graph.schema is not self._stored_schema and (
            problem := graph.schema.describe_difference(self._stored_schema)
        ):
            raise UnreadableError(f"it differs from the first record: {problem}")
        return graph

    @functools.cached_property
    def sizes(self) -> dict[str, Array]:
        """Each set's size in each graph. Requires a full scan."""
        table = np.zeros((len(self.schema.sets), len(self)), np.int64)
        for position in iter_prefetched_positions(
            self, range(len(self) if self.schema.sets else 0)
        ):
            if (
                graph := self.try_read_graph(position)
                if self._skip_corrupt
                else self.read_graph(position)
            ):
                table[:, position] = list(graph.sizes.values())
        return dict(zip(self.schema.sets, table, strict=True))

    def fingerprint(self) -> str:
        return f"{len(self)} records, CRC {crc32c(self._footers + self._lengths.tobytes()):08x}"

    def select(self, fields: Iterable[str]) -> "ExampleCatalog":
        selected = copy.copy(self)
        selected.schema = self.schema.select(fields)
        selected._array_names = _get_array_names(selected.schema)
        return selected

    def read_graph(self, position: int) -> Graph:
        graph = self._process_record(self._convert_record, position)
        if self.schema is not graph.schema:
            graph = unchecked_graph(self.schema, graph.sizes, {n: graph[n] for n in self.schema})
        values = graph._values
        for name in self._array_names:
            if not values[name].flags.writeable:  # A read-only view of the payload.
                values[name] = values[name].copy()
        return graph

    def _read_columns(
        self, positions: Array, allocate: Allocate, threads: int, padded: bool
    ) -> Columns:
        graphs = [
            self._process_record(self._convert_record, position) for position in positions.tolist()
        ]
        return pack_graphs(
            graphs, self.schema, functools.partial(concatenate_arrays, allocate=allocate)
        )

    def estimate_graph_bytes(self, positions: Array | slice) -> Array:
        return self._lengths[positions]
