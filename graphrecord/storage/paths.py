"""Expand user-supplied paths and patterns to files, for the readers, verify and convert."""

import contextlib
import enum
import fnmatch
import glob
import gzip
import os
import zlib
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

from graphrecord.errors import GraphRecordError, IntegrityIssue
from graphrecord.format.index import INDEX_SUFFIX, MAGIC
from graphrecord.storage import names, staged
from graphrecord.storage.entries import Entry, PathLike, Sources, create_entries, prefetch_statuses
from graphrecord.storage.files import AccessDeniedError, DataFile
from graphrecord.storage.locations import StorageOptions, redact_secrets
from graphrecord.storage.names import STAGING_SUFFIX
from graphrecord.storage.staged import UnfinishedOutput
from graphrecord.tfrecord.framing import HEADER, has_frame_header

__all__ = [
    "FileSet",
    "MatchKind",
    "PathLike",
    "Sources",
    "UnfinishedOutput",
    "expand_sources",
    "find_files",
]

_RECORD_SUFFIXES = ".tfrecord", ".tfrecords", ".tfrec", ".tfr"
_INDEX_SUFFIXES = INDEX_SUFFIX, ".idx", "_idx", ".tfindex"
_TABLE_SUFFIXES = ".csv", ".jsonl", ".parquet", ".tsv", ".xls", ".xlsx"
_AUXILIARY_SUFFIXES = (
    *_TABLE_SUFFIXES,
    ".json",
    ".log",
    ".md",
    ".pbtxt",
    ".png",
    ".txt",
    ".yaml",
    ".yml",
)
_RAW_DATA_SUFFIXES = ".bcif", ".cif", ".ent", ".fcz", ".npy", ".npz", ".pdb", ".pt", ".sdf", ".tar"
_MAX_LISTED_SHARDS = 100  # A longer range of missing shards is reported as one issue.


class MatchKind(enum.IntEnum):
    """How a source matched an entry."""

    NAMED = 0  # The source is the entry's path.
    SHARD = 1  # The source is the name of the entry's sharded dataset.
    MATCHED = 2  # The source is a matching pattern, or the entry's parent directory.
    NESTED = 3  # The entry is in a subdirectory of the match.


LeafPredicate = Callable[[Entry], Any]


def expand_sources(
    sources: Sources,
    storage_options: StorageOptions = None,
    is_leaf: LeafPredicate = lambda directory: False,
) -> Iterator[tuple[Entry, dict[Entry, MatchKind]]]:
    """Yield each source with the files that it expands to, in order. There may be none.

    Directories are searched recursively, skipping hidden names. A directory is itself a result only
    if the predicate accepts it, or if it holds unfinished output (`staged.is_staging`). An Entry in
    `sources` comes from an earlier expansion, and is not matched again.
    """
    try:
        source_list = [sources] if isinstance(sources, str | os.PathLike | Entry) else list(sources)
        new_entries = create_entries(
            [g for g in source_list if not isinstance(g, Entry)], storage_options
        )
    except TypeError:
        what = redact_secrets(repr(sources))
        raise GraphRecordError(f"Expected a path or a list of paths, not {what}.") from None
    prefetch_statuses(new_entries, STAGING_SUFFIX)
    next_new_entry = iter(new_entries).__next__
    for source in source_list:
        source_entry = source if isinstance(source, Entry) else next_new_entry()
        results: dict[Entry, MatchKind] = {}
        for match, match_kind in (
            [(source_entry, MatchKind.NAMED)]
            if source_entry is source
            else _match_source(source_entry)
        ):
            for entry, depth in _walk_files(match, is_leaf, frozenset()):
                entry_match_kind = (
                    MatchKind.NESTED
                    if depth > (match_kind == MatchKind.NAMED)
                    else MatchKind.MATCHED
                )
                entry_match_kind = entry_match_kind if depth else match_kind
                results[entry] = min(results.get(entry, entry_match_kind), entry_match_kind)
        _reject_mixed_depths(results)
        yield source_entry, results


def _match_source(source: Entry) -> list[tuple[Entry, MatchKind]]:
    """Resolve one source. An existing path such as "model[1].pdb" is never treated as a pattern."""
    access_error = None
    try:
        if source.is_dir() or (source.is_file() and staged.is_stable(source)):
            return [(source, MatchKind.NAMED)]
    except AccessDeniedError as error:  # Some servers deny access to a path that does not exist.
        access_error = error
    try:
        siblings = staged.list_committed(source.parent)
    except AccessDeniedError as error:
        if access_error:
            raise access_error from None
        raise AccessDeniedError(
            f"{source}: no such file, and its directory cannot be listed: {error}"
        ) from None
    if member_names := names.filter_dataset_files(source.name, siblings):
        _reject_conflicting_shard_sets(
            [os.path.join(source.parent.path, member) for member in member_names]
        )
        return [(siblings[member], MatchKind.SHARD) for member in member_names]
    if (staging := siblings.get(source.name + STAGING_SUFFIX)) and staged.is_staging(staging):
        return [(staging, MatchKind.SHARD)]
    if matches := _glob(source) if glob.has_magic(source.path) else {}:
        return [(matches[path], MatchKind.MATCHED) for path in sorted(matches)]
    if access_error:
        raise access_error
    if source.exists():
        raise GraphRecordError(f"{source}: not a regular file. Save the stream to a file first.")
    return []


def _glob(pattern: Entry) -> dict[str, Entry]:
    """Return the matches, keyed by their final paths once all committed output has been moved."""
    return _match_children(_glob_directories(pattern.parent), pattern.name)


def _glob_directories(pattern: Entry) -> list[Entry]:
    if not glob.has_magic(pattern.path) or _is_accessible_directory(pattern):
        return [pattern]
    parents = _glob_directories(pattern.parent)
    children = [
        entry for entry in _match_children(parents, pattern.name).values() if entry.is_dir()
    ]
    return parents + children if pattern.name == "**" else children


def _is_accessible_directory(entry: Entry) -> bool:
    with contextlib.suppress(AccessDeniedError):
        return entry.is_dir()
    return False


def _match_children(directories: list[Entry], component: str) -> dict[str, Entry]:
    results: dict[str, Entry] = {}
    visited: set[str] = set()
    while directories:
        level = {}
        listings = directories[0].volume.map_concurrently(staged.list_committed, directories)
        for directory, listing in zip(directories, listings, strict=True):
            for name, entry in listing.items():
                aliases = (
                    [name, shard.dataset_name] if (shard := names.parse_shard(name)) else [name]
                )
                if fnmatch.filter(aliases, component) and (
                    component[0] == "." or not _is_hidden(name)
                ):
                    level[os.path.join(directory.path, name)] = entry
        results |= level
        if component != "**":
            break
        # Symlinks can form a cycle.
        visited.update(directory.real_path for directory in directories)
        directories = [e for e in level.values() if e.is_dir() and e.real_path not in visited]
    return results


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "lost+found"


def _walk_files(
    entry: Entry, is_leaf: LeafPredicate, ancestors: frozenset[str]
) -> Iterator[tuple[Entry, int]]:
    """Yield the files at or below `entry`, each with its depth."""
    if not entry.is_dir() or staged.is_staging(entry) or is_leaf(entry):
        yield entry, len(ancestors)
    elif entry.real_path not in ancestors:  # Symlinks can form a cycle.
        ancestors |= {entry.real_path}
        children = [
            child for name, child in staged.list_committed(entry).items() if not _is_hidden(name)
        ]
        list(entry.volume.map_concurrently(Entry.list_directory, filter(Entry.is_dir, children)))
        for child in children:
            yield from _walk_files(child, is_leaf, ancestors)


class FileSet(NamedTuple):
    entries: dict[str, Entry]  # Keyed by path. URLs have their credentials removed.
    missing: list[IntegrityIssue]

    def open_all(self) -> list[DataFile]:
        entries = self.entries.values()
        return list(next(iter(entries)).volume.map_concurrently(Entry.open_data_file, entries))


def find_files(
    sources: Sources, storage_options: StorageOptions = None, repair: bool = False
) -> FileSet:
    """Return the TFRecord files that `sources` expand to, and the files that are missing.

    In repair mode, an interrupted writer's staging directory expands to the files that it left.
    """
    files: list[Entry] = []
    missing: list[IntegrityIssue] = []
    named: set[Entry] = set()
    for source, results in expand_sources(sources, storage_options):
        if repair and source in results and source.is_dir():
            source_files = staged.find_unfinished_parts(source)
            issues = [UnfinishedOutput.from_entry(source)]
        else:
            source_files, issues = _filter_data_files(results)
        if not source_files:
            if issues:
                raise GraphRecordError(f"{issues[0]}.")
            cause = "the directory holds no data files" if source.is_dir() else "no such file"
            raise GraphRecordError(f"{source}: {cause}.")
        _reject_conflicting_shard_sets([file.path for file in source_files])
        named.update(file for file in source_files if results.get(file) == MatchKind.NAMED)
        files += source_files
        missing += issues
    if not files:
        raise GraphRecordError("No files were given.")
    _reject_duplicates(files)
    return FileSet({file.path: file for file in files}, missing + find_missing_shards(files, named))


def _filter_data_files(results: dict[Entry, MatchKind]) -> tuple[list[Entry], list[IntegrityIssue]]:
    files, issues = [], list[IntegrityIssue]()
    shard_sets = {
        shard.dataset_name for entry in results if (shard := names.parse_shard(entry.path))
    }
    for entry, match_kind in results.items():
        if entry.is_dir():
            issues.append(UnfinishedOutput.from_entry(entry))
        elif match_kind < MatchKind.MATCHED or _is_data_file(entry, match_kind):
            files.append(entry)
        elif _is_orphan_index(entry, shard_sets):
            data_path = entry.path.removesuffix(INDEX_SUFFIX)
            issues.append(
                IntegrityIssue(data_path, "the file is missing, though its index is there")
            )
    return files, issues


def _reject_mixed_depths(results: dict[Entry, MatchKind]) -> None:
    """Raise if a directory and a subdirectory both hold records: one may be a backup or a split."""
    levels = [
        [e for e in results if results[e] == match_kind]
        for match_kind in (MatchKind.MATCHED, MatchKind.NESTED)
    ]
    examples = []
    # Each check may cost a request, so start with the fewest.
    for level in sorted(levels, key=len):
        records = (
            entry
            for entry in level
            if not entry.is_dir() and _is_data_file(entry, MatchKind.NESTED)
        )
        if not (example := next(records, None)):
            return
        examples.append(example)
    top_level, nested = sorted(examples, key=results.__getitem__)
    raise GraphRecordError(
        f"{top_level} and {nested} are at different depths, so one may be a backup or another "
        f"split. Name '{top_level.parent / '*.tfrecord'}' for the top level alone, or "
        f"'{top_level.parent / '**'}' for all levels."
    )


def _is_data_file(entry: Entry, match_kind: MatchKind) -> bool:
    """Return whether `entry` is a data file.

    At the top level, every file but a known auxiliary one counts, so that a file with a corrupt
    header is not skipped.
    """
    name = entry.name.lower().removesuffix(".gz")
    if (
        name.endswith(_RECORD_SUFFIXES)
        or entry.name + INDEX_SUFFIX in entry.parent.list_directory()
    ):
        return True
    if name.endswith(_INDEX_SUFFIXES + _AUXILIARY_SUFFIXES) or name in (
        "readme",
        "license",
        "_success",
    ):
        return False
    if match_kind == MatchKind.MATCHED:
        return True
    # TensorBoard's logs are records.
    is_other = name.endswith(_RAW_DATA_SUFFIXES) or ".tfevents." in name
    return not is_other and is_record_file(entry)


def is_record_file(entry: Entry) -> bool:
    """Detect a TFRecord file by extension or, since shards often have none, by content."""
    name = entry.name.lower()
    if not entry.is_file() or name.removesuffix(".gz").endswith(_RECORD_SUFFIXES):
        return entry.is_file()
    with (
        contextlib.suppress(gzip.BadGzipFile, EOFError, zlib.error),
        entry.open("rb") as raw_stream,
        gzip.open(raw_stream) if name.endswith(".gz") else raw_stream as stream,
    ):
        return has_frame_header(stream.read(HEADER.size))
    return False


def _is_orphan_index(entry: Entry, shard_sets: set[str]) -> bool:
    """Detect an index without a data file. `find_missing_shards` reports those of `shard_sets`."""
    data_path = entry.path.removesuffix(INDEX_SUFFIX)
    if data_path == entry.path or os.path.basename(data_path) in entry.parent.list_directory():
        return False
    if (shard := names.parse_shard(data_path)) and shard.dataset_name in shard_sets:
        return False
    return entry.open_data_file().read(0, len(MAGIC)) == MAGIC


def _reject_conflicting_shard_sets(files: list[str]) -> None:
    first_seen: dict[str, tuple[str, int]] = {}
    for file in files:
        shard = names.parse_shard(file)
        dataset_name, shard_count = (shard.dataset_name, shard.total) if shard else (file, 0)
        other_file, other_total = first_seen.setdefault(dataset_name, (file, shard_count))
        if other_total != shard_count:
            raise GraphRecordError(
                f"{other_file} and {file} belong to two datasets of the same name, and reading "
                "both would repeat graphs. Remove one, or list the files to read."
            )


def _reject_duplicates(files: list[Entry]) -> None:
    seen: set[str] = set()
    for file in files:
        if (real_path := file.real_path) in seen:
            raise GraphRecordError(f"{file}: the file is named twice, which would repeat graphs.")
        seen.add(real_path)


def find_missing_shards(files: list[Entry], named: set[Entry]) -> list[IntegrityIssue]:
    """Report shards that do not exist. Selecting existing shards, or naming one, is allowed."""
    shard_sets: dict[names.ShardName, list[Entry]] = {}
    for file in files:
        if shard := names.parse_shard(file.path):
            shard_sets.setdefault(shard._replace(number=0), []).append(file)
    missing: list[IntegrityIssue] = []
    shards_by_directory: dict[Entry, dict[names.ShardName, set[int]]] = {}
    for first, selected in shard_sets.items():
        if len(selected) == 1 and selected[0] in named:
            continue
        if (directory := selected[0].parent) not in shards_by_directory:
            shards_by_directory[directory] = {}
            with contextlib.suppress(AccessDeniedError):
                for shard in filter(None, map(names.parse_shard, staged.list_committed(directory))):
                    shards_by_directory[directory].setdefault(shard._replace(number=0), set()).add(
                        shard.number
                    )
        present = shards_by_directory[directory].get(
            first._replace(stem=os.path.basename(first.stem)), set()
        )
        if not present and named.issuperset(selected):  # The directory cannot be listed.
            continue
        # Some writers number their shards from 1.
        start = int(0 not in present and first.total in present)
        end = start + first.total
        for before, after in pairwise([start - 1, *sorted(n for n in present if n < end), end]):
            missing_numbers, cause = range(before + 1, after), "this shard is missing"
            if len(missing_numbers) > _MAX_LISTED_SHARDS:
                missing_numbers, cause = (
                    missing_numbers[:1],
                    f"{cause}, and so are the next {len(missing_numbers) - 1:,}",
                )
            missing += [
                IntegrityIssue(str(first._replace(number=n)), cause) for n in missing_numbers
            ]
    return missing
