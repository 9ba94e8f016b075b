"""TFRecord files as a source: native files, to merge, reshard or recompress, and external files."""

import contextlib
import functools
import uuid
import weakref
import zlib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from graphrecord.convert.source import Item, Option, Source
from graphrecord.dataset_io.read.catalog import Catalog, FileCatalog
from graphrecord.dataset_io.read.catalog_factory import open_catalog
from graphrecord.dataset_io.read.indexes import load_indexed_table
from graphrecord.dataset_io.read.read_ahead import iter_prefetched_positions
from graphrecord.errors import DataCorruptionError, GraphRecordError, IntegrityIssue
from graphrecord.external.feature_specs import parse_feature_arguments
from graphrecord.format.schemas import encode_schema
from graphrecord.model.graph import Graph
from graphrecord.storage.entries import Entry, create_entry
from graphrecord.storage.files import DataFile, map_files
from graphrecord.storage.paths import find_missing_shards, is_record_file
from graphrecord.verify.checks import scan_file

_ITEM_BYTES = 1 << 23
_ADVICE = "Run graphrecord-verify on the data."


@dataclass(frozen=True)
class _FileGroup:
    """Files that are opened as one dataset, and the options to open them with."""

    # The per-process cache key. Unique to each conversion, because files may change between them.
    name: str
    files: list[Entry] = field(compare=False)
    skip_bad: bool = field(compare=False)
    external_options: dict[str, Any] = field(compare=False)  # `features` and `schema`


class TFRecords(Source):
    title = "TFRecord files"
    expected_inputs = "TFRecord files"
    accepts_entries = True
    allows_duplicate_ids = True  # Datasets are merged unchanged.
    options = (
        Option(
            "features",
            "the dtype and shape of an external feature, such as 'pos=float32[node,3]', or ragged",
            repeated=True,
            metavar="NAME=KIND",
        ),
        Option(
            "schema",
            "the graph_schema.pbtxt, meta.json or metadata.json, if not in the data's directory",
            metavar="FILE",
        ),
    )

    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__(settings)
        features = settings["features"] or {}
        if not isinstance(features, Mapping):
            features = parse_feature_arguments(
                [features] if isinstance(features, str) else features
            )
        self._features = dict(features)
        self._groups: dict[Entry, tuple[_FileGroup, int]] = {}
        weakref.finalize(self, _open_group.cache_clear)

    @classmethod
    def accepts_path(cls, path: Entry) -> bool:
        return is_record_file(path)

    def prepare_inputs(self, paths: list[Entry], explicit_paths: Collection[Entry]) -> None:
        for issue in find_missing_shards(paths, set(explicit_paths)):
            raise issue.to_error(_ADVICE)
        # External schemas are inferred from the records, so open a directory's files together.
        external_by_directory: dict[Entry, list[Entry]] = {}
        indexed = map_files(_is_indexed, [path.open_data_file() for path in paths])
        for path, is_native in zip(paths, indexed, strict=True):
            if not is_native:
                external_by_directory.setdefault(path.parent, []).append(path)
        for directory_paths in external_by_directory.values():
            group = self._create_group(directory_paths, is_native=False)
            # On an error, `create_items` opens each file separately and identifies the bad one.
            with contextlib.suppress(GraphRecordError):
                _open_group(group)
                self._groups |= {
                    path: (group, file_index) for file_index, path in enumerate(directory_paths)
                }

    def _create_group(self, paths: list[Entry], is_native: bool) -> _FileGroup:
        schema = self.settings["schema"]
        schema = schema and create_entry(schema, self.storage_options).absolute()
        external_options = {} if is_native else {"features": self._features, "schema": schema}
        files = [path.absolute() for path in paths]
        return _FileGroup(uuid.uuid4().hex, files, self.skip_bad, external_options)

    def create_items(self, path: Any) -> Iterator[Item]:
        data_file = path.open_data_file()
        group, file_index = self._groups.get(path) or (
            self._create_group([path], _is_indexed(data_file)),
            0,
        )
        with _replace_error_advice():
            catalog, is_corrupt = _open_group(group)
        # Only a full scan reports losses that have no row, such as the end of a truncated file.
        issues = _find_data_issues(data_file) if is_corrupt else []
        if issues:
            yield Item(str(path), 0, issues.copy)
        assert isinstance(catalog, FileCatalog)
        first_row, end_row = catalog.file_starts[file_index : file_index + 2].tolist()
        size = catalog.files[file_index].size
        rows_per_item = max(1, (end_row - first_row) * _ITEM_BYTES // max(size, 1))
        fingerprint = f"{zlib.crc32(encode_schema(catalog.schema))}"
        for start in range(first_row, end_row, rows_per_item):
            rows = range(start, min(start + rows_per_item, end_row))
            name = str(path)
            if len(rows) < end_row - first_row:
                name += f" (records {start - first_row:,} to {rows[-1] - first_row:,})"
            load = functools.partial(_load_rows, str(path), group, rows)
            yield Item(name, size * len(rows) // (end_row - first_row), load, fingerprint)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_groups": {}}  # Each item carries its file group.


def _is_indexed(file: DataFile) -> bool:
    return bool(load_indexed_table(file))


@functools.lru_cache(maxsize=1)
def _open_group(group: _FileGroup) -> tuple[Catalog, bool]:
    """Return the catalog, and whether corruption was found while opening it."""
    try:
        return open_catalog(group.files, "raise", **group.external_options), False
    except DataCorruptionError:
        if not group.skip_bad:
            raise
    return open_catalog(group.files, "skip", **group.external_options), True


def _load_rows(path: str, group: _FileGroup, rows: range) -> Iterator[Graph | IntegrityIssue]:
    with _replace_error_advice():
        catalog, _ = _open_group(group)
        for row in iter_prefetched_positions(catalog, rows):
            try:
                yield catalog.read_graph(row)
            except DataCorruptionError as error:
                if not group.skip_bad:
                    raise
                yield error.issue._replace(path=path)


def _find_data_issues(file: DataFile) -> list[IntegrityIssue]:
    details = scan_file(file).details
    return [issue for issue in details.report.issues if issue not in details.index_issues]


@contextlib.contextmanager
def _replace_error_advice() -> Iterator[None]:
    """Replace the reader's advice to pass `on_error`, which does not apply to a conversion."""
    try:
        yield
    except DataCorruptionError as error:
        raise error.issue.to_error(_ADVICE) from None
