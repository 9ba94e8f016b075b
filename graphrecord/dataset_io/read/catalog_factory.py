"""Builds the catalog for the user's sources and joins."""

from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

from graphrecord.dataset_io.read import indexes
from graphrecord.dataset_io.read.catalog import Catalog, log, report_issues
from graphrecord.dataset_io.read.contents import detect_content_type
from graphrecord.dataset_io.read.decompressed_files import Spool, decompress_if_needed
from graphrecord.dataset_io.read.examples import open_examples
from graphrecord.dataset_io.read.graphs import GraphCatalog
from graphrecord.dataset_io.read.in_memory import open_mapping_catalog, open_table_catalog
from graphrecord.dataset_io.read.join import Join, join_catalogs
from graphrecord.dataset_io.read.merged import MergedCatalog
from graphrecord.dataset_io.read.shards import (
    MIXED_SHARDS_ADVICE,
    describe_shard,
    find_mismatched_shards,
    group_shard_sets,
)
from graphrecord.errors import GraphRecordError, IntegrityIssue, validate_choice
from graphrecord.external.features import NOT_AN_EXAMPLE
from graphrecord.external.tables import is_table
from graphrecord.format.index import Table
from graphrecord.storage.files import DataFile, map_files
from graphrecord.storage.locations import StorageOptions
from graphrecord.storage.paths import PathLike, Sources, find_files
from graphrecord.tfrecord.file_type_detection import detect_other_file_type, is_plain_text


def open_catalog(
    sources: Sources,
    on_error: str = "raise",
    features: Mapping[str, Any] | None = None,
    storage_options: StorageOptions = None,
    schema: PathLike | None = None,
    *,
    fields: Collection[str] | None = None,
    join: Any = None,
) -> Catalog:
    """Open `sources`. All files and joins must be compatible in `fields` (default: all fields).

    The catalog also has every other compatible field, so the caller must still call `select`.
    """
    validate_choice("on_error", on_error, ("raise", "skip"))
    join_arguments = join if isinstance(join, list | tuple) else [] if join is None else [join]
    joins = [
        join_spec if isinstance(join_spec, Join) else Join(join_spec)
        for join_spec in join_arguments
    ]
    requested_fields = (
        None
        if fields is None
        else {
            *fields,
            *(key for join_spec in joins for key in (join_spec.key, join_spec.source_key)),
        }
    )
    factory = _CatalogFactory(on_error, storage_options, requested_fields)
    join_sources = [factory.open_join_source(join_spec) for join_spec in joins]
    replaced_fields = {
        name
        for join_spec, (other, _) in zip(joins, join_sources, strict=True)
        for name in other.schema
        if join_spec.replace and name != join_spec.source_key
    }
    files = factory.open_files(sources)
    catalog = factory.open_dataset(files, replaced_fields, features, schema)
    for join_spec, (other, has_lost_rows) in zip(joins, join_sources, strict=True):
        catalog = join_catalogs(
            catalog, other, join_spec, requested_fields, on_error == "skip", has_lost_rows
        )
    return catalog


class _CatalogFactory:
    def __init__(
        self, on_error: str, storage_options: StorageOptions, requested_fields: set[str] | None
    ) -> None:
        self._on_error = on_error
        self._storage_options = storage_options
        self._requested_fields = requested_fields
        self._skipped_issues: list[IntegrityIssue] = []

    def _is_requested(self, name: str) -> bool:
        return self._requested_fields is None or name in self._requested_fields

    def _report_issues(self, issues: list[IntegrityIssue]) -> None:
        report_issues(issues, self._on_error)
        self._skipped_issues += issues

    def open_files(self, sources: Sources) -> list[DataFile]:
        found = find_files(sources, self._storage_options)
        self._report_issues(found.missing)
        return found.open_all()

    def open_join_source(self, join: Join) -> tuple[Catalog, bool]:
        """Return the source's catalog, and whether it may have lost rows to skipped corruption."""
        if hasattr(join.source, "keys"):
            try:
                return open_mapping_catalog(join.source, self._is_requested), False
            except GraphRecordError as error:
                raise join.make_error(str(error)) from None
        previous_issue_count, files = len(self._skipped_issues), self.open_files(join.source)
        if len(files) == 1 and (is_table(files[0].path) or _is_text_file(files[0])):
            table = open_table_catalog(files[0], join.source_key, join.columns, self._is_requested)
            return table, False
        if join.columns:
            raise join.make_error("columns= applies only to one table file, such as a .tsv file.")
        return self.open_dataset(files), len(self._skipped_issues) > previous_issue_count

    def open_dataset(
        self,
        files: list[DataFile],
        replaced_fields: Collection[str] = (),
        features: Mapping[str, Any] | None = None,
        schema: PathLike | None = None,
    ) -> Catalog:
        indexed_tables = map_files(indexes.load_indexed_table, files)
        native_files = [
            file
            for file, table in zip(files, indexed_tables, strict=True)
            if table and table.record_layout
        ]
        external_files: list[DataFile] = []
        unindexed = [file_index for file_index, table in enumerate(indexed_tables) if table is None]
        detections = map_files(
            partial(self._detect_format, Spool.get_for_dataset()), [files[n] for n in unindexed]
        )
        for file_index, (file, is_native) in zip(unindexed, detections, strict=True):
            files[file_index] = file
            if is_native is not None:
                (native_files if is_native else external_files).append(file)
        if native_files and external_files:
            raise GraphRecordError(
                f"{native_files[0].path} is a graphrecord file and {external_files[0].path} is "
                "an external TFRecord file. "
                "Read them separately, or join them with graphrecord-convert."
            )
        if external_files:
            return open_examples(files, self._on_error, features, schema, self._storage_options)
        if features or schema is not None:
            raise GraphRecordError(
                "features= and schema= describe external records. These are graphrecord files, "
                "which store their schema."
            )
        tables = self._load_tables(files, indexed_tables)
        if len({table.schema_bytes for table in tables} - {b""}) <= 1:
            return GraphCatalog(files, tables)
        return MergedCatalog(
            files, tables, lambda n: self._is_requested(n) and n not in replaced_fields
        )

    def _detect_format(self, spool: Spool, stored_file: DataFile) -> tuple[DataFile, bool | None]:
        """Return the file, decompressed if necessary, and whether it is native (None: unknown)."""
        file, issues = decompress_if_needed(stored_file, spool)
        self._report_issues(issues)
        if file_type_error := detect_other_file_type(file.read(0, 64)):
            raise GraphRecordError(f"{IntegrityIssue(file.path, file_type_error)}.")
        with indexes.add_path_to_errors(file.path):
            content = detect_content_type(file)
        if content == "other":
            issue = IntegrityIssue(file.path, NOT_AN_EXAMPLE, 0)
            raise GraphRecordError(f"{issue}. read_records gives the payloads as bytes.")
        return file, None if content is None else content == "graphrecord"

    def _load_tables(
        self, files: list[DataFile], indexed_tables: list[Table | None]
    ) -> list[Table]:
        """Return each file's record table. Files without a matching index are scanned."""
        unindexed = [file for file, table in zip(files, indexed_tables, strict=True) if not table]
        scans = dict(zip(unindexed, map_files(indexes.load_table_by_scan, unindexed), strict=True))
        tables_or_scans = [
            table or scans[file] for file, table in zip(files, indexed_tables, strict=True)
        ]
        for shards in group_shard_sets(
            map(describe_shard, [file.path for file in files], tables_or_scans)
        ):
            # Raised even with on_error="skip": skipping the shard could still duplicate graphs.
            for issue in find_mismatched_shards(shards):
                raise GraphRecordError(f"{issue}. {MIXED_SHARDS_ADVICE}")
        for scan in scans.values():
            self._report_issues(scan.issues)
            if scan.warning:
                log.warning("%s", scan.warning)
        return [
            table or scans[file].table for file, table in zip(files, indexed_tables, strict=True)
        ]


def _is_text_file(file: DataFile) -> bool:
    """Detect a table by content, since its name may not tell: INDEX_general_PL_data.2020."""
    return is_plain_text(file.read(0, 64))
