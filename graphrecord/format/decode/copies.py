"""Plans a batch: allocates its arrays and builds the copy list that fills them from its frames.

A plain frame is a fixed sequence of byte ranges: each field's data and the framing bytes around it.
A range's length is a constant times a *term*, which is a product of the graph's sizes. So a few
array operations on the index give the address and length of every range in a batch.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from graphrecord.format.record_layout import FieldLayout, RecordLayout
from graphrecord.model.arrays import Array
from graphrecord.model.buffers import get_private_pool
from graphrecord.model.columns import Allocate, get_packed_shape, is_padded_in_place
from graphrecord.model.schema import Schema
from graphrecord.system.copying import CopyList, get_address

_BYTE = np.dtype(np.uint8)


class CopyPlan(NamedTuple):
    """Copy destinations as [range, graph] arrays, in stored order. Address 0: unselected field.

    A padded pair field is split into `row_counts` rows of `lengths` bytes, `strides` bytes apart.
    """

    targets: list[Array]  # The arrays that `addresses` point into; they must outlive the copy.
    padded_views: list[Array]  # [graph, byte] views of padded arrays, which must be zeroed first.
    has_unselected: bool
    addresses: Array
    lengths: Array
    row_counts: Array | None = None
    strides: Array | None = None

    def select(self, selection: Any) -> "CopyPlan":
        """Return the copies at `selection`. The padded arrays must already be zeroed."""
        tables: Any = self.addresses, self.lengths, self.row_counts, self.strides
        parts: Any = [None if table is None else table[selection] for table in tables]
        return CopyPlan(self.targets, [], self.has_unselected, *parts)

    def get_graph_bounds(self) -> Sequence[int]:
        """Return each graph's start index in `to_copy_list()`, followed by the total length."""
        range_count, graph_count = self.lengths.shape
        if self.row_counts is None:
            return (
                range(0, range_count * graph_count + 1, range_count)
                if range_count
                else [0] * (graph_count + 1)
            )
        return [0, *self.row_counts.sum(0).cumsum().tolist()]

    def to_copy_list(self) -> CopyList:
        """Return the byte ranges as a copy list, ordered by graph."""
        byte_ranges: Array = np.empty((self.lengths.shape[1], len(self.lengths), 2), np.int64)
        byte_ranges[..., 0], byte_ranges[..., 1] = self.addresses.T, self.lengths.T
        byte_ranges = byte_ranges.reshape(-1, 2)
        if self.row_counts is None or self.strides is None:
            return byte_ranges
        row_counts = self.row_counts.T.ravel()
        byte_ranges = byte_ranges.repeat(row_counts, 0)
        row_indices = np.arange(len(byte_ranges)) - (row_counts.cumsum() - row_counts).repeat(
            row_counts
        )
        byte_ranges[:, 0] += row_indices * self.strides.T.ravel().repeat(row_counts)
        return byte_ranges


class ReadPlan(NamedTuple):
    arrays: dict[str, Array]  # A text field's array holds its encoded bytes.
    # [graph, byte]: each frame without field data. Chunked graphs fill only the end.
    framing: Array
    copies: CopyPlan


class ReadPlanner:
    """Plans batch reads of the fields in `schema`."""

    def __init__(self, record_layout: RecordLayout, schema: Schema) -> None:
        self.record_layout, self.schema = record_layout, schema
        terms = list(
            dict.fromkeys(
                [(), *(field_layout.size_columns for field_layout in record_layout.field_layouts)]
            )
        )
        self._terms = list(enumerate(terms))[1:]
        self._body_units = np.zeros(len(terms), np.int64)
        # (field, term, index of first range)
        self._selected_fields: list[tuple[FieldLayout, int, int]] = []
        # (term, bytes per unit, address step per unit)
        byte_ranges: list[tuple[int, int, int]] = []
        self._framing_offsets: dict[int, int] = {}  # Keyed by range index.
        names, framing_start = set(schema), 0

        def add_framing_range(end: int) -> None:
            self._framing_offsets[len(byte_ranges)] = framing_start
            byte_ranges.append((0, end - framing_start, record_layout.framing_bytes))

        for field_layout, framing_end in zip(
            record_layout.field_layouts, record_layout.framing_offsets, strict=True
        ):
            add_framing_range(framing_end)
            term = terms.index(field_layout.size_columns)
            unit = field_layout.unit_bytes // field_layout.row_count
            framing_start = framing_end
            self._body_units[term] += field_layout.unit_bytes
            if is_selected := field_layout.spec.name in names:
                self._selected_fields.append((field_layout, term, len(byte_ranges)))
            byte_ranges += [(term, unit, unit * is_selected)] * field_layout.row_count
        add_framing_range(record_layout.framing_bytes)
        table = np.array(byte_ranges, np.int64)
        self._range_terms, self._units, self._steps = table[:, 0], table[:, 1:2], table[:, 2:]
        self.checked_fields = [
            field_layout
            for field_layout, _, _ in self._selected_fields
            if field_layout.is_text or field_layout.spec.into
        ]
        self.body_range_indices = [
            k for k in range(len(byte_ranges)) if k not in self._framing_offsets
        ]

    def compute_terms(self, sizes: Array) -> Array:
        """Compute the [term, graph] array from `sizes`, a [size, graph] array."""
        terms = np.empty((len(self._body_units), sizes.shape[1]), np.int64)
        terms[0] = 1
        for term, (first, *others) in self._terms:
            terms[term] = sizes[first]
            for column in others:
                terms[term] *= sizes[column]
        return terms

    def compute_body_lengths(self, terms: Array) -> Array:
        body_bytes: Array = np.einsum("i,ij", self._body_units, terms)
        return body_bytes

    def plan_batch(self, sizes: Array, terms: Array, allocate: Allocate, padded: bool) -> ReadPlan:
        term_offsets = terms.cumsum(1)
        totals = term_offsets[:, -1].tolist()
        term_offsets -= terms
        framing = get_private_pool().allocate((totals[0], self.record_layout.framing_bytes), _BYTE)
        base_addresses, framing_address = [0] * len(self._units), get_address(framing)
        for range_index, offset in self._framing_offsets.items():
            base_addresses[range_index] = framing_address + offset
        arrays, padded_fields = {}, []
        for field_layout, term, range_index in self._selected_fields:
            spec, item_count = field_layout.spec, totals[term]
            if field_layout.is_text:
                array = np.empty(item_count, np.uint8)
            else:
                if padded and is_padded_in_place(spec, self.schema):
                    max_sizes = [
                        max(sizes[column].tolist()) for column in field_layout.size_columns
                    ]
                    item_count = len(framing) * math.prod(max_sizes)
                    if item_count > totals[term]:
                        padded_fields.append((field_layout, range_index, max_sizes))
                array = allocate(get_packed_shape(spec, item_count), field_layout.dtype)
            arrays[spec.name], address = array, get_address(array)
            for row in range(field_layout.row_count):
                base_addresses[range_index + row] = address + row * (
                    array.nbytes // field_layout.row_count
                )
        addresses = term_offsets.take(self._range_terms, 0)
        lengths = terms.take(self._range_terms, 0)
        addresses *= self._steps
        addresses += np.array(base_addresses)[:, None]
        lengths *= self._units
        has_unselected = len(self._selected_fields) < len(self.record_layout.field_layouts)
        copies = CopyPlan([framing, *arrays.values()], [], has_unselected, addresses, lengths)
        for field_layout, range_index, max_sizes in padded_fields:
            copies = _apply_padding(
                copies, range_index, field_layout, sizes, max_sizes, arrays[field_layout.spec.name]
            )
        return ReadPlan(arrays, framing, copies)


def _apply_padding(
    copies: CopyPlan,
    range_index: int,
    field_layout: FieldLayout,
    sizes: Array,
    max_sizes: list[int],
    array: Array,
) -> CopyPlan:
    """Adjust `copies` so that each graph gets as much space in `array` as the largest graph."""
    copies.padded_views.append(padded_view := array.reshape(sizes.shape[1], -1).view(np.uint8))
    copies.addresses[range_index] = np.arange(len(padded_view)) * padded_view.shape[
        1
    ] + get_address(array)
    if len(max_sizes) == 1:
        return copies
    lengths, row_counts, strides = copies.lengths, copies.row_counts, copies.strides
    if row_counts is None or strides is None:
        row_counts, strides = np.ones_like(lengths), np.zeros_like(lengths)
    lengths[range_index] = sizes[field_layout.size_columns[1]] * field_layout.unit_bytes
    row_counts[range_index] = sizes[field_layout.size_columns[0]] * (lengths[range_index] > 0)
    strides[range_index] = max_sizes[1] * field_layout.unit_bytes
    return copies._replace(row_counts=row_counts, strides=strides)
