"""Writing graphs."""

import copy

from graphrecord.dataset_io.write.output import StagedWriter
from graphrecord.errors import GraphRecordError, validate_choice, validate_integer
from graphrecord.format.encode import (
    FileEncoder,
    PreparedGraph,
    compute_chunk_capacity,
    prepare_graph,
)
from graphrecord.format.index import CHUNK_BYTES
from graphrecord.format.record_layout import MAX_FRAME_BYTES, RecordLayout, get_record_layout
from graphrecord.format.schemas import encode_schema
from graphrecord.model.arrays import to_numpy
from graphrecord.model.graph import Graph, conform_empty_fields, unchecked_graph
from graphrecord.model.schema import Schema
from graphrecord.storage.locations import StorageOptions
from graphrecord.storage.paths import PathLike

_WRITEBACK_BYTES = 8 << 20
_MAX_PENDING_BYTES = 64 << 20
_GRAPH_OVERHEAD_BYTES = 1 << 10  # The approximate size of a graph's Python objects.


class Writer(StagedWriter):
    """Streams graphs of one schema to `path` (a file or URL), or to shards of about `shard_bytes`.

    `compression` is None or "zstd". A graph larger than `chunk_bytes` is split into several
    records. Existing output is an error unless `overwrite` is True. `storage_options` go to fsspec.

    Nothing appears under the final name before `close`, which a `with` block calls unless it ends
    in an exception.
    """

    def __init__(
        self,
        path: PathLike,
        compression: str | None = None,
        *,
        shard_bytes: int | None = None,
        chunk_bytes: int = CHUNK_BYTES,
        overwrite: bool = False,
        storage_options: StorageOptions = None,
    ) -> None:
        validate_choice("compression", compression, (None, "zstd"))
        self._compress = compression is not None
        self._shard_bytes = None
        if shard_bytes is not None:
            self._shard_bytes = validate_integer("shard_bytes", shard_bytes, 1)
        self._chunk_bytes = validate_integer("chunk_bytes", chunk_bytes, 1)
        if chunk_bytes > MAX_FRAME_BYTES:
            raise GraphRecordError(f"chunk_bytes can be at most {MAX_FRAME_BYTES:,}.")
        self._record_layout: RecordLayout | None = None
        self._encoder: FileEncoder | None = None
        self._accepted_schema: Schema | None = None
        self._untyped_names: set[str] = set()  # Fields that have only been `[]` so far.
        self._pending_graphs: list[Graph] = []
        self._pending_bytes = self._graph_count = self._uncompressed_bytes = self._flushed_bytes = 0
        super().__init__(path, overwrite, shard_bytes is not None, storage_options)

    def write(self, graph: Graph) -> None:
        """Append `graph`. If it is rejected, the writer is unchanged and remains usable."""
        with self._write_lock:
            self._require_open()
            record_layout, conformed = self._record_layout, graph
            try:
                if not (
                    record_layout and type(graph) is Graph and graph.schema is self._accepted_schema
                ):
                    record_layout, conformed = self._conform_graph(graph)
                prepared = prepare_graph(record_layout, conformed)
            except GraphRecordError as error:
                location = f"{self._staging.path}: graph {self._graph_count:,} was not written."
                raise type(error)(f"{location} {error}") from None
            if self._pending_graphs:
                self._untyped_names &= _find_untyped_fields(graph)
            elif not self._graph_count:
                self._untyped_names = _find_untyped_fields(graph)
            self._record_layout, self._accepted_schema = record_layout, conformed.schema
            try:
                if self._untyped_names or self._pending_graphs:
                    self._buffer_or_append(record_layout, conformed, prepared)
                else:
                    self._append_graph(record_layout, prepared)
            except BaseException as error:
                raise self._handle_failure(error) from error.__cause__
            self._graph_count += 1

    def _conform_graph(self, graph: Graph) -> tuple[RecordLayout, Graph]:
        if not isinstance(graph, Graph):
            raise GraphRecordError(f"It is a {type(graph).__name__}, not a Graph.")
        schema, record_layout = graph.schema, self._record_layout
        if record_layout is None:
            return self._build_record_layout(schema), graph
        if schema != self._accepted_schema:
            if newly_typed := self._untyped_names.intersection(schema) - _find_untyped_fields(
                graph
            ):
                first = conform_empty_fields(self._pending_graphs[0], record_layout.schema)
                record_layout = self._build_record_layout(
                    conform_empty_fields(first, schema.select(newly_typed)).schema
                )
            graph = conform_empty_fields(graph, record_layout.schema)
            if difference := graph.schema.describe_difference(record_layout.schema):
                raise GraphRecordError(f"Its schema differs from the first graph's: {difference}.")
        return record_layout, graph

    def _build_record_layout(self, schema: Schema) -> RecordLayout:
        record_layout = get_record_layout(encode_schema(schema))
        compute_chunk_capacity(record_layout, self._chunk_bytes)
        return record_layout

    def _buffer_or_append(
        self, record_layout: RecordLayout, graph: Graph, prepared: PreparedGraph
    ) -> None:
        """Buffer graphs while a field's dtype is unknown, because every record holds the schema."""
        _, frame_layout, _ = prepared
        self._pending_bytes += frame_layout.frame_bytes + _GRAPH_OVERHEAD_BYTES
        if self._untyped_names and self._pending_bytes <= _MAX_PENDING_BYTES:
            self._pending_graphs.append(_copy_graph(graph))
        else:
            self._append_pending()
            self._append_graph(record_layout, prepared)

    def _append_pending(self) -> None:
        pending_graphs, self._pending_graphs, self._untyped_names = self._pending_graphs, [], set()
        for graph in pending_graphs:
            assert self._record_layout
            graph = conform_empty_fields(graph, self._record_layout.schema)
            self._append_graph(self._record_layout, prepare_graph(self._record_layout, graph))

    def _append_graph(self, record_layout: RecordLayout, prepared: PreparedGraph) -> None:
        _, frame_layout, _ = prepared
        encoder, frame_bytes = self._encoder, frame_layout.frame_bytes
        if encoder and self._shard_bytes:
            # Assume that this graph has the same compression ratio as the earlier ones.
            estimated_bytes = frame_bytes * encoder.file_bytes // self._uncompressed_bytes
            if encoder.file_bytes + estimated_bytes > self._shard_bytes:
                self._finish_part()
                encoder = None
        if encoder is None:
            encoder = self._start_part(record_layout)
        encoder.add(prepared, self._chunk_bytes, self._compress)
        if (
            unflushed_bytes := encoder.file_bytes - self._flushed_bytes
        ) > _WRITEBACK_BYTES and self._part:
            self._staging.volume.start_writeback(self._part, self._flushed_bytes, unflushed_bytes)
            self._flushed_bytes += unflushed_bytes
        self._uncompressed_bytes += frame_bytes

    def _start_part(self, record_layout: RecordLayout) -> FileEncoder:
        self._part = self._staging.open_part()
        self._encoder = FileEncoder(self._part.write, record_layout)
        self._uncompressed_bytes = self._flushed_bytes = 0
        return self._encoder

    def _finish_part(self) -> None:
        self._append_pending()
        encoder = self._encoder or self._start_part(get_record_layout(b""))
        encoder.finish()
        assert self._part
        self._staging.close_part(self._part, encoder.encode_index())

    def _flush_incomplete_part(self) -> None:
        self._append_pending()
        if self._encoder:
            self._encoder.finish(complete=False)


def _find_untyped_fields(graph: Graph) -> set[str]:
    """Return the fields with no rows and the default dtype that an empty list is given."""
    return {
        spec.name
        for spec in graph.schema.fields
        if any(not graph.sizes[name] for name in spec.sets)
        and spec.dtype == ("int64" if spec.into else "float32")
        and not spec.item_shape
    }


def _copy_graph(graph: Graph) -> Graph:
    """Copy `graph`, because the caller may reuse its arrays once `write` returns."""
    values = {name: copy.copy(to_numpy(value)) for name, value in graph.items()}
    return unchecked_graph(graph.schema, graph.sizes, values)
