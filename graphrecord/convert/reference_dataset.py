"""--like: the reference dataset, whose settings, fields and ids constrain the new graphs."""

import functools
import hashlib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphrecord.convert.inputs import is_staging_directory
from graphrecord.convert.labels.columns import normalize_class_name
from graphrecord.convert.source import format_id, get_source_types, hash_ids
from graphrecord.convert.workers import get_local_path
from graphrecord.dataset_io.read.catalog import Catalog, report_issues
from graphrecord.dataset_io.read.catalog_factory import open_catalog
from graphrecord.dataset_io.read.indexes import load_indexed_table
from graphrecord.errors import GraphRecordError
from graphrecord.model.arrays import Array
from graphrecord.model.graph import Graph, conform_empty_fields, unchecked_graph
from graphrecord.model.schema import INTEGER_TYPES, Schema
from graphrecord.storage.entries import Entry
from graphrecord.storage.locations import StorageOptions
from graphrecord.storage.paths import Sources, find_files

_HASH_BYTES = 16  # Long enough that hash collisions are negligible.
_HASH_DTYPE = f"S{_HASH_BYTES}"
# Source options whose values name fields, as FIELD or FIELD=...
_FIELD_NAMING_OPTIONS = (
    *("node_array", "edge_array", "pair_array", "graph_array"),
    *("features", "pyg_over", "pyg_into"),
)
_FIELD_BY_OPTION = {
    **dict.fromkeys(("adjacency", "edge_index", "edge_list"), "edge_index"),
    **dict.fromkeys(("neighbours", "radius", "sequence_neighbours"), "edge_index"),
    "all_atoms": "atom_pos",
}


class ReferenceMismatchError(GraphRecordError):
    """Graphs cannot be conformed to the reference dataset. --skip-bad does not skip this error."""


def get_source_options(schema: Schema) -> dict[str, Any]:
    """Return the source options that produced `schema`, or {} if no source recognizes it."""
    return next(
        filter(
            None,
            (source_type.get_options_from_schema(schema) for source_type in get_source_types()),
        ),
        {},
    )


def _get_requested_fields(options: Mapping[str, Any]) -> frozenset[str]:
    """Return the names of the fields that the source `options` request."""
    names = {name for option, name in _FIELD_BY_OPTION.items() if options.get(option)}
    for specs in filter(None, map(options.get, _FIELD_NAMING_OPTIONS)):
        names.update(
            str(s).partition("=")[0] for s in ([specs] if isinstance(specs, str) else specs)
        )
    return frozenset(names)


@dataclass(frozen=True)
class ReferenceDataset:
    name: str
    schema: Schema
    id_hash_file: Entry | None  # file of sorted id hashes
    digest: str
    # Whether each structure file yields one graph whose id is the file name, so that a file with
    # an existing id can be skipped without reading it.
    can_skip_by_name: bool
    requested_fields: frozenset[str] | None  # by source options; None (all fields) with `read`

    def contains_id(self, graph_id: str | None) -> bool:
        if graph_id is None or self.id_hash_file is None:
            return False
        existing_hashes, query_hash = _mmap_hashes(self.id_hash_file), _build_hash_array([graph_id])
        return bool(
            existing_hashes.searchsorted(query_hash, "left")[0]
            < existing_hashes.searchsorted(query_hash, "right")[0]
        )

    def conform_graph(self, graph: Graph, source_fields: Collection[str]) -> Graph:
        """Return `graph` with the reference dataset's fields, field order and class indices.

        Only those `source_fields` (the fields before labels and `featurise`) that no option
        requested may be dropped.
        """
        reference_schema, graph_schema = self.schema, graph.schema
        if graph_schema == reference_schema:
            return graph
        reference_options = get_source_options(reference_schema)
        graph_options = get_source_options(graph_schema)
        if reference_options and graph_options and reference_options != graph_options:
            raise self._make_mismatch_error(
                f"they were converted with the options {graph_options}, not {reference_options}"
            )
        requested = graph.keys() if self.requested_fields is None else self.requested_fields
        for name in sorted(graph.keys() - set(reference_schema)):
            if name in requested or name not in source_fields:
                raise self._make_mismatch_error(
                    f"the options request the field {name!r}, which that dataset lacks"
                )
        graph = conform_empty_fields(graph, reference_schema)
        graph_schema = graph.schema
        specs, expected_specs, values = [], [], {}
        for spec in reference_schema.fields:
            if spec.name in graph_schema:
                graph_spec, values[spec.name] = graph_schema[spec.name], graph[spec.name]
                if graph_spec.dtype in INTEGER_TYPES and graph_spec.vocabulary and spec.vocabulary:
                    # Append new classes, so that existing class indices do not change.
                    graph_classes = _respell_classes(graph_spec.vocabulary, spec.vocabulary)
                    classes = tuple(dict.fromkeys((*spec.vocabulary, *graph_classes)))
                    values[spec.name] = _remap_classes(values[spec.name], graph_classes, classes)
                    graph_spec, spec = (
                        field_spec._replace(vocabulary=classes) for field_spec in (graph_spec, spec)
                    )
                specs.append(graph_spec)
            expected_specs.append(spec)
        sets = tuple(name for name in reference_schema.sets if name in graph_schema.sets)
        schema = Schema(
            sets,
            tuple(specs),
            reference_schema.metadata
            if reference_options and graph_options
            else graph_schema.metadata,
        )
        if difference := schema.describe_difference(
            Schema(reference_schema.sets, tuple(expected_specs), schema.metadata)
        ):
            raise self._make_mismatch_error(difference)
        return unchecked_graph(schema, {name: graph.sizes[name] for name in sets}, values)

    def _make_mismatch_error(self, cause: str) -> ReferenceMismatchError:
        return ReferenceMismatchError(
            f"its graphs are incompatible with those of {self.name}: {cause}. Pass the labels and "
            "options used for that dataset, or convert all inputs again together."
        )


def open_reference_catalog(
    like: Sources, output: Entry, storage_options: StorageOptions
) -> Catalog:
    """Open `like`, excluding `output`, of which an old or unfinished version may be among it."""
    discovered = find_files(like, storage_options)
    report_issues(
        [
            f
            for f in discovered.missing
            if not is_staging_directory(output.with_path(f.path), output)
        ],
        "raise",
    )
    files = [file for file in discovered.entries.values() if not file.is_replaced_by(output)]
    if not files or not len(catalog := open_catalog(files, storage_options=storage_options)):
        raise GraphRecordError(
            f"{output}: --like matches no graphs other than those of the output. Use a new output "
            "name in the directory of the existing data."
        )
    return catalog


def is_compressed(catalog: Catalog) -> bool:
    table = load_indexed_table(catalog.files[0])
    return bool(table and table.seems_compressed)


def build_reference_dataset(
    catalog: Catalog, options: Mapping[str, Any], can_skip_by_name: bool, scratch_directory: Entry
) -> ReferenceDataset:
    """`options` are the source options that the user passed, not those inherited from `catalog`."""
    requested_fields = None if "read" in options else _get_requested_fields(options)
    schema, hash_file = catalog.schema, None
    digest = hashlib.sha256(repr(schema).encode())
    if "id" in schema and not schema["id"].dims:
        hashes = (
            np.sort(_build_hash_array(map(format_id, catalog.read_column("id"))))
            .view(np.uint8)
            .data
        )
        digest.update(hashes)
        hash_file = scratch_directory / "ids"
        hash_file.volume.write(hash_file.path, [hashes])
    return ReferenceDataset(
        catalog.files[0].path,
        schema,
        hash_file,
        digest.hexdigest(),
        can_skip_by_name,
        requested_fields,
    )


@functools.lru_cache(maxsize=16)
def _respell_classes(classes: tuple[str, ...], existing: tuple[str, ...]) -> tuple[str, ...]:
    """Return `classes`, each in the Unicode form that it has in `existing`, if it is there."""
    spellings = {normalize_class_name(name): name for name in existing}
    known = set(existing)
    return tuple(n if n in known else spellings.get(normalize_class_name(n), n) for n in classes)


def _remap_classes(
    values: Array, old_classes: tuple[str, ...], new_classes: tuple[str, ...]
) -> Array:
    """Remap class indices from `old_classes` to `new_classes`. Others (NO_CLASS) are unchanged."""
    if old_classes == new_classes[: len(old_classes)]:
        return values
    class_indices = {name: index for index, name in enumerate(new_classes)}
    lookup_table = np.array([class_indices[name] for name in old_classes], values.dtype)
    result = np.array(values)
    in_vocabulary = (result >= 0) & (result < len(old_classes))
    result[in_vocabulary] = lookup_table[result[in_vocabulary]]
    return result


def _build_hash_array(ids: Iterable[str]) -> Array:
    return np.frombuffer(hash_ids(ids, _HASH_BYTES), _HASH_DTYPE)


@functools.lru_cache(maxsize=1)
def _mmap_hashes(hash_file: Entry) -> Array:
    return np.asarray(np.memmap(get_local_path(hash_file), _HASH_DTYPE, "r"))
