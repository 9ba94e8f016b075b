"""Graph lookup by id or another key. Keys are compared as strings, so 7 equals "7"."""

import operator
import reprlib
from collections.abc import Hashable, Iterable
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from graphrecord.dataset_io.read.catalog import Catalog
from graphrecord.dataset_io.read.read_ahead import iter_prefetched_groups
from graphrecord.errors import DataCorruptionError, GraphRecordError
from graphrecord.format.index_columns import (
    Column,
    TextColumn,
    concatenate_columns,
    is_single_valued,
    to_column,
    to_flat_array,
)
from graphrecord.model.arrays import Array, expand_ranges
from graphrecord.model.schema import INTEGER_TYPES, FieldSpec
from graphrecord.system.limits import require_memory

_KEYS_PER_STEP = 1 << 14  # Limits how many keys exist as Python objects at a time.
_BYTES_PER_MATCH = 32  # Peak memory for the index arrays of one match.
_UNKNOWN_KEY = b"\xff lost to damage"  # Invalid UTF-8, so it equals no string key.


def encode_key(value: Any) -> bytes:
    if isinstance(value, bytes):
        return value
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return str(value).encode(errors="surrogateescape")


def format_keys(keys: TextColumn, rows: Iterable[int]) -> str:
    """Format the keys of the first three `rows`, for a message."""
    first_rows = np.array([row for row, _ in zip(rows, range(3), strict=False)], np.int64)
    return ", ".join(repr(key.decode(errors="replace")) for key in keys[first_rows].to_bytes_list())


def has_key(catalog: Catalog, name: str) -> bool:
    return name in catalog.schema and is_single_valued(catalog.schema[name])


class Keys(NamedTuple):
    strings: TextColumn
    corrupt_positions: Array  # The positions of corrupt graphs, whose keys are unknown.


def read_keys(catalog: Catalog, name: str, skip_corrupt: bool = False) -> Keys:
    try:
        column = catalog.read_scalar_columns([name])[name]
    except DataCorruptionError:
        if not skip_corrupt:
            raise
        return scan_keys(catalog, name)
    return Keys(_convert_to_keys(catalog.schema[name], column), np.empty(0, np.int64))


def scan_keys(catalog: Catalog, name: str) -> Keys:
    """Read the keys in field `name` by a full scan, which logs and skips corrupt records."""
    spec, selected = catalog.schema[name], catalog.select([name])
    parts, corrupt_positions = [], []
    for block in iter_prefetched_groups(selected, catalog.iter_blocks()):
        try:
            parts.append(
                _convert_to_keys(spec, to_column(spec, selected.read_columns(block).values[name]))
            )
        except DataCorruptionError:
            for position in block.tolist():
                if graph := selected.try_read_graph(position):
                    value = [graph[name]] if spec.is_string else graph[name]
                    parts.append(_convert_to_keys(spec, to_column(spec, value)))
                else:
                    parts.append(TextColumn.from_bytes_list([_UNKNOWN_KEY]))
                    corrupt_positions.append(position)
    keys: Any = concatenate_columns(parts)
    return Keys(keys, np.array(corrupt_positions, np.int64))


def _convert_to_keys(spec: FieldSpec, column: Column) -> TextColumn:
    if isinstance(column, TextColumn) and not spec.dims:
        return column
    values = to_flat_array(spec, column)
    parts = [
        TextColumn.from_bytes_list(
            _encode_keys(spec, values[start : start + _KEYS_PER_STEP].tolist())
        )
        for start in range(0, len(values) or 1, _KEYS_PER_STEP)
    ]
    return concatenate_columns(parts)  # type: ignore[return-value]


def _encode_keys(spec: FieldSpec, values: list[Any]) -> list[bytes]:
    if spec.dtype not in INTEGER_TYPES:
        return list(map(encode_key, values))
    if spec.vocabulary and not spec.dims:  # Another source may give the same class another code.
        class_names = dict(enumerate(spec.vocabulary))
        return [encode_key(class_names.get(value, value)) for value in values]
    return (b"%d " * len(values) % tuple(values)).split()


class KeyIndex:
    """A sorted hash index of 8 bytes per key. Like `hash`, it is valid in one process only.

    Each entry is a hash with the row index in its low bits. Different keys may collide, so every
    match is confirmed by comparing the keys.
    """

    def __init__(self, keys: TextColumn) -> None:
        self._keys, self._row_mask = keys, (1 << len(keys).bit_length()) - 1
        self._entries = self._hash_keys(keys)
        self._entries |= np.arange(len(keys), dtype=np.min_scalar_type(-len(keys) - 1))
        self._entries.sort()

    def _hash_keys(self, keys: TextColumn) -> Array:
        parts = (
            keys[start : start + _KEYS_PER_STEP].to_bytes_list()
            for start in range(0, len(keys), _KEYS_PER_STEP)
        )
        hashes = np.fromiter(map(hash, chain.from_iterable(parts)), np.int64, len(keys))
        hashes &= ~self._row_mask
        return hashes

    def find_duplicates(self) -> tuple[Array, Array]:
        """Return `(first_rows, duplicate_rows)` for each row that repeats an earlier key."""
        differences = self._entries[1:] ^ self._entries[:-1]
        collisions = np.flatnonzero(differences.view(np.uint64) <= self._row_mask)
        rows = np.unique(self._entries[np.append(collisions, collisions + 1)] & self._row_mask)
        first_rows: dict[bytes, int] = {}
        first_occurrences = np.fromiter(
            map(first_rows.setdefault, self._keys[rows].to_bytes_list(), rows), np.int64
        )
        return first_occurrences[first_occurrences != rows], rows[first_occurrences != rows]

    def drop_excess_duplicates(self) -> None:
        """Keep only the first two rows of each key, which suffice to report a duplicate."""
        first_rows, duplicate_rows = self.find_duplicates()
        if len(duplicate_rows):
            is_kept = np.ones(len(self._keys), bool)
            is_kept[np.delete(duplicate_rows, np.unique(first_rows, return_index=True)[1])] = False
            self._entries = self._entries[is_kept[self._entries & self._row_mask]]

    def find_rows(self, key: bytes) -> list[int]:
        entries, key_hash = self._entries, hash(key) & ~self._row_mask
        candidates = entries[
            entries.searchsorted(key_hash) : entries.searchsorted(
                key_hash | self._row_mask, "right"
            )
        ]
        rows = [entry & self._row_mask for entry in candidates.tolist()]
        return [row for row in rows if self._keys.item(row) == key]

    def find_matches(self, query_keys: TextColumn) -> tuple[Array, Array]:
        """Return `(query_indices, rows)` for all matches, sorted by query index and then row."""
        index_dtype = np.int32 if max(len(query_keys), len(self._keys)) < 1 << 31 else np.int64
        all_query_indices, all_rows = [np.empty(0, index_dtype)], [np.empty(0, index_dtype)]
        # Large, sorted batches of searches cause fewer CPU cache misses.
        step = max(_KEYS_PER_STEP, len(self._keys) // 16)
        match_count = 0
        for start in range(0, len(query_keys), step):
            hashes = self._hash_keys(query_batch := query_keys[start : start + step])
            order = hashes.argsort()
            starts, ends = np.empty((2, len(order)), np.int64)
            starts[order] = self._entries.searchsorted(hashes[order])
            ends[order] = self._entries.searchsorted(hashes[order] | self._row_mask, "right")
            match_count += int((ends - starts).sum())
            require_memory(
                _BYTES_PER_MATCH * match_count,
                f"A join with at least {match_count:,} matching rows",
                "Check that on= names the intended key.",
            )
            query_indices = np.repeat(np.arange(len(order)), ends - starts)
            rows = self._entries[expand_ranges(starts, ends - starts)] & self._row_mask
            is_match = _compare_keys(query_batch, query_indices, self._keys, rows)
            all_query_indices.append((start + query_indices[is_match]).astype(index_dtype))
            all_rows.append(rows[is_match].astype(index_dtype))
        return np.concatenate(all_query_indices), np.concatenate(all_rows)


def _compare_keys(
    first: TextColumn, first_rows: Array, second: TextColumn, second_rows: Array
) -> Array:
    equal = np.ones(len(first_rows), bool)
    for start in range(0, len(equal), _KEYS_PER_STEP):
        first_keys = first[first_rows[start : start + _KEYS_PER_STEP]]
        second_keys = second[second_rows[start : start + _KEYS_PER_STEP]]
        if first_keys != second_keys:
            equal[start : start + _KEYS_PER_STEP] = list(
                map(operator.eq, first_keys.to_bytes_list(), second_keys.to_bytes_list())
            )
    return equal


def read_ids(catalog: Catalog, skip_corrupt: bool) -> TextColumn:
    if not len(catalog):
        return TextColumn.from_bytes_list([])
    if not has_key(catalog, "id"):
        raise GraphRecordError(
            "Finding graphs by id needs graphs with one value in a context field named 'id'."
        )
    return read_keys(catalog, "id", skip_corrupt).strings


def make_ambiguous_id_error(graph_id: Any, rows: list[int]) -> GraphRecordError:
    return GraphRecordError(
        f"The id {graph_id!r} is ambiguous: graphs {rows[0]:,} and {rows[1]:,} both have it. "
        "Choose by position instead."
    )


def find_id_positions(catalog: Catalog, ids: Iterable[Any], skip_corrupt: bool = False) -> Array:
    """Resolve `ids=` to positions. After a join with `repeat`, an id selects all its items."""
    is_list = isinstance(ids, Iterable) and not isinstance(ids, str | bytes)
    id_list = list(ids.tolist() if hasattr(ids, "tolist") else ids) if is_list else []
    if not is_list or not all(isinstance(graph_id, Hashable) for graph_id in id_list):
        raise GraphRecordError(f"ids= takes a flat list of ids, not {reprlib.repr(ids)}.")
    id_list = [graph_id.item() if hasattr(graph_id, "item") else graph_id for graph_id in id_list]
    query_keys = TextColumn.from_bytes_list(list(map(encode_key, id_list)))
    stored_keys = read_ids(catalog, skip_corrupt)
    lookup = KeyIndex(query_keys)
    for query_index in lookup.find_duplicates()[1][:1].tolist():
        raise GraphRecordError(
            f"ids= lists {id_list[query_index]!r} twice, which would repeat the graph."
        )
    positions, query_indices = (
        indices.astype(np.int64) for indices in lookup.find_matches(stored_keys)
    )
    counts = np.bincount(query_indices, minlength=len(id_list))
    if len(unknown := np.flatnonzero(counts == 0)):
        raise GraphRecordError(
            f"{len(unknown):,} of the ids are unknown, "
            f"such as {[id_list[k] for k in unknown[:5]]}. "
            f"The stored ids begin with {format_keys(stored_keys, range(len(stored_keys)))}."
        )
    origins = catalog.get_stored_positions(positions)
    origin_by_query = np.empty(len(id_list), np.int64)
    origin_by_query[query_indices] = origins
    for query_index in query_indices[origins != origin_by_query[query_indices]][:1].tolist():
        raise make_ambiguous_id_error(
            id_list[query_index], positions[query_indices == query_index][[0, -1]].tolist()
        )
    # A set's iteration order differs between processes, and all ranks need the same order.
    return (
        positions
        if isinstance(ids, set | frozenset)
        else positions[query_indices.argsort(kind="stable")]
    )
