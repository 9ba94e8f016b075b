"""Reads many graphs into columns, one batch at a time.

Planning a read costs as much as copying megabytes, mostly because those copies evict the
interpreter from the CPU caches. So many batches are planned at once, leaving little work per batch.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from graphrecord.errors import MalformedError, UnreadableError
from graphrecord.format.chunks import MAX_COMPRESSION_RATIO
from graphrecord.format.decode.blocks import fill_zeros
from graphrecord.format.decode.copies import ReadPlan, ReadPlanner
from graphrecord.format.decode.frames import RECORD_MISMATCH, FrameReader
from graphrecord.format.decode.rows import Rows
from graphrecord.format.decode.unpack import read_chunked_graphs
from graphrecord.format.index import LOST, PLAIN
from graphrecord.format.record_layout import TRAILER_BYTES
from graphrecord.format.text import decode_text_column
from graphrecord.model.arrays import Array
from graphrecord.model.columns import Allocate, Columns, are_packed_indices_in_range
from graphrecord.system.limits import exceeds_memory, require_memory
from graphrecord.tfrecord.scanner import create_memory_error


class BatchReader:
    """Reads slices of `rows`. `read_one(position)` reads one graph or raises a specific error."""

    def __init__(self, planner: ReadPlanner, rows: Rows, read_one: Callable[[int], object]) -> None:
        self._planner, self.rows, self._read_one = planner, rows, read_one
        self._terms, self._is_chunked = planner.compute_terms(rows.sizes), rows.kinds != PLAIN
        self._body_lengths = body_lengths = planner.compute_body_lengths(self._terms)
        self._is_invalid = body_lengths + planner.record_layout.framing_bytes != rows.lengths
        self._plain_frames = None  # Set only if all frames are plain and have the expected length.
        # Set only if no frame is plain.
        self._chunked_frames = (
            FrameReader(planner.record_layout, rows) if self._is_chunked.all() else None
        )
        if (self._is_chunked | self._is_invalid).any():
            is_plausible = (rows.kinds != LOST) & (
                body_lengths <= rows.lengths * float(MAX_COMPRESSION_RATIO)
            )
            self._is_invalid = np.where(self._is_chunked, ~is_plausible, self._is_invalid)
        else:
            self._plain_frames = FrameReader(planner.record_layout, rows)
        self._fits_in_memory = not exceeds_memory(body_lengths.sum(dtype=np.float64))

    def read_columns(
        self, graphs: slice, allocate: Allocate, thread_count: int, padded: bool = False
    ) -> tuple[Columns, Array]:
        """Return the columns of `graphs` and the framing bytes of their frames.

        `padded=True` pads the fields for which `is_padded_in_place` is true.
        """
        schema, count = self._planner.schema, graphs.stop - graphs.start
        try:
            plan, all_sizes = self._read(graphs, allocate, thread_count, padded), self.rows.sizes
            sizes = {name: all_sizes[k, graphs] for k, name in enumerate(schema.sets)}
            values: dict[str, Any] = plan.arrays
            for field_layout in self._planner.checked_fields:
                spec = field_layout.spec
                if field_layout.is_text:
                    lengths = all_sizes[field_layout.size_columns[0], graphs]
                    counts = sizes[spec.sets[0]].tolist() if spec.sets else [*spec.dims] * count
                    values[spec.name] = decode_text_column(spec, values[spec.name], lengths, counts)
                elif not are_packed_indices_in_range(spec, values[spec.name], sizes, count):
                    raise MalformedError("an index is out of range")
        except MemoryError:
            raise create_memory_error(self._describe_batch(graphs)) from None
        except MalformedError as error:
            for position in self.rows.positions[graphs].tolist():
                self._read_one(position)  # Raises an error that names the record and the cause.
            name = self._describe_batch(graphs)
            raise UnreadableError(
                f"{name}: a read failed ({error}) and then succeeded on retry."
            ) from error
        return Columns(schema, count, sizes, values), plan.framing

    def _describe_batch(self, graphs: slice) -> str:
        source, record, *_ = self.rows.table.get_row(self.rows.positions.item(graphs.start))
        count = graphs.stop - graphs.start
        return f"{source.path}: a batch of {count:,} graph(s) from record {record:,}"

    def _read(self, graphs: slice, allocate: Allocate, thread_count: int, padded: bool) -> ReadPlan:
        planner, record_layout = self._planner, self._planner.record_layout
        if not self._plain_frames and self._is_invalid[graphs].any():
            raise MalformedError(RECORD_MISMATCH)
        body_lengths = self._body_lengths[graphs]
        if not self._fits_in_memory:
            advice = "Use smaller batches." * (len(body_lengths) > 1)
            require_memory(body_lengths.sum(dtype=np.float64), self._describe_batch(graphs), advice)
        plan = planner.plan_batch(
            self.rows.sizes[:, graphs], self._terms[:, graphs], allocate, padded
        )
        if self._plain_frames:
            self._plain_frames.read(graphs, plan.copies, thread_count)
            self._plain_frames.check_framing(graphs, plan.framing, plan.framing)
            return plan
        for padded_view in plan.copies.padded_views:
            fill_zeros(padded_view)
        if self._chunked_frames:
            copies = plan.copies.select(planner.body_range_indices)
            plan.framing[:, -TRAILER_BYTES:] = read_chunked_graphs(
                record_layout, self._chunked_frames, graphs, body_lengths, copies, thread_count
            )
            return plan
        rows, is_chunked = self.rows.select(graphs), self._is_chunked[graphs]
        if plain_count := np.count_nonzero(is_plain := ~is_chunked):
            frames = FrameReader(record_layout, rows.select(is_plain))
            all_rows = slice(0, plain_count)
            frames.read(all_rows, plan.copies.select(np.s_[:, is_plain]), thread_count)
            framing = plan.framing[is_plain]
            frames.check_framing(all_rows, framing, framing)
        if plain_count < len(body_lengths):
            copies = plan.copies.select(planner.body_range_indices).select(np.s_[:, is_chunked])
            plan.framing[is_chunked, -TRAILER_BYTES:] = read_chunked_graphs(
                record_layout,
                FrameReader(record_layout, rows.select(is_chunked)),
                slice(0, len(body_lengths) - plain_count),
                body_lengths[is_chunked],
                copies,
                thread_count,
            )
        return plan
