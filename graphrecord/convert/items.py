"""Splits inputs into items: what to load, with a fingerprint that changes with the input."""

import contextlib
import copy
import dataclasses
import functools
import hashlib
import re
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, cast

from graphrecord.convert import archives
from graphrecord.convert.archives import ArchiveListing, MemberBundle
from graphrecord.convert.inputs import DiscoveredInputs, SourceTypes
from graphrecord.convert.list_file import ListFile
from graphrecord.convert.source import (
    Item,
    Loaded,
    Option,
    Source,
    get_file_extension,
    get_graph_id,
)
from graphrecord.convert.summary import Summary
from graphrecord.convert.task_outputs import (
    format_cause,
    iter_graphs,
    make_bad_input_error,
    raise_unless_input_error,
)
from graphrecord.convert.workers import TaskRunner
from graphrecord.errors import GraphRecordError, UnreadableError
from graphrecord.model.graph import Graph
from graphrecord.storage.entries import Entry
from graphrecord.storage.locations import StorageOptions

# Each item or bundle, with a fingerprint that changes whenever its graphs might.
WorkEntries = list[tuple[Item | MemberBundle, str]]


class SourceConfig(NamedTuple):
    """The user's options for the sources."""

    source_types: SourceTypes
    options: Mapping[str, Any]
    explicit_options: Collection[str]  # names in `options` that were not inherited from --like
    id_pattern: re.Pattern[str] | None
    list_file: ListFile
    skip_bad: bool
    storage_options: StorageOptions


class CustomSource(Source):
    """Accepts any file and loads it with the user's `read` function."""

    title = expected_inputs = "files"
    options = (Option("read", "returns the graphs of a path"),)
    accepts_any_member = True

    @classmethod
    def accepts_path(cls, path: Entry) -> bool:
        return path.is_file() and get_file_extension(path) not in archives.ARCHIVE_EXTENSIONS

    def create_items(self, path: Path) -> Iterator[Item]:
        yield Item(str(path), path.stat().st_size, functools.partial(self._read_graphs, path))

    def _read_graphs(self, path: Path) -> Iterator[Graph]:
        return iter_graphs(self.settings["read"](path))

    def load_bytes(self, name: str, data: bytes) -> Iterator[Loaded]:
        """Load a temporary copy. Its path keeps the directories (often class names) but no `..`."""
        components = [
            component for component in name.split("/") if component not in ("", ".", "..")
        ]
        with tempfile.TemporaryDirectory() as directory:
            (path := Path(directory, *components)).parent.mkdir(parents=True)
            path.write_bytes(data)
            yield from _load_with_id_pattern(self, functools.partial(self._read_graphs, path))


class ItemCollector:
    """Collects the items of all inputs, and records skipped inputs in the summary."""

    def __init__(self, inputs: DiscoveredInputs, config: SourceConfig, summary: Summary) -> None:
        self.entries: WorkEntries = []
        self.member_id_hashes = bytearray()  # as hashes
        self._inputs, self._config, self._summary = inputs, config, summary
        self._sources: dict[type[Source], Source] = {}
        self._matched_lines: set[int] = set()  # list file lines that match an input
        self._companion_paths: set[str] = set()

    @property
    def compression(self) -> str | None:
        return next(filter(None, (source.compression for source in self._sources.values())), None)

    def collect_items(self, run_tasks: TaskRunner, scratch_directory: Entry) -> None:
        """`run_tasks` lists the archives, since a million would take days in the driver."""
        config, source_types = self._config, self._inputs.source_types
        archive_paths = [path for path, source_type in source_types.items() if not source_type]
        member_source_types = [
            k
            for k in config.source_types
            if archive_paths and (k.member_extensions or k.accepts_any_member)
        ]
        sources = list(map(self._get_source, member_source_types))
        listing_arguments = sources, config.list_file, scratch_directory
        listings = run_tasks(
            functools.partial(
                _call_catching_input_error,
                archives.list_archive,
                str(path),
                path.absolute(),
                *listing_arguments,
            )
            for path in archive_paths
        )
        companion_inputs = self._find_companion_inputs()
        for path, source_type in source_types.items():
            if companion_inputs and path.real_path in companion_inputs:
                continue
            if source_type:
                error = self._add_file(path, self._get_source(source_type))
            else:
                error = self._add_archive(path, next(listings), sources)
            if error:
                self._add_bad_input(str(path), error)
        unsupported = (
            entry
            for entry in self._inputs.unsupported
            if entry.real_path not in self._companion_paths
        )
        self._summary.left_out[:0] = map(str, unsupported)
        self._report_unmatched_lines()
        applicable_options = {
            option.name for source_type in self._sources for option in source_type.options
        }
        if self.entries and (
            unused_options := sorted(set(config.explicit_options) - applicable_options)
        ):
            flag = unused_options[0].replace("_", "-")
            raise GraphRecordError(f"--{flag} applies to none of these inputs. Omit it.")

    def _find_companion_inputs(self) -> set[str]:
        """Return the real paths of the inputs that are only another input's companion."""
        entries_by_type: dict[type[Source], dict[str, Entry]] = {}
        for path, source_type in self._inputs.source_types.items():
            if source_type:
                entries_by_type.setdefault(source_type, {})[path.path] = path

        def find_paths(source: Source, entries: dict[str, Entry]) -> set[str]:
            return source.find_companion_inputs(
                entries,
                lambda name: [
                    file.real_path for file in _get_companions(source, entries[name]).values()
                ],
            )

        return {
            path
            for source_type, entries in entries_by_type.items()
            for path in find_paths(self._get_source(source_type), entries)
        }

    def _get_source(self, source_type: type[Source]) -> Source:
        """Call outside `_call_catching_input_error`: an invalid option is not an input error."""
        if source_type not in self._sources:
            config, inputs = self._config, self._inputs
            source = source_type(
                {o.name: config.options.get(o.name, o.default) for o in source_type.options}
            )
            source.skip_bad, source.storage_options = config.skip_bad, config.storage_options
            source.id_pattern = config.id_pattern
            paths = [
                path
                for path, assigned_type in inputs.source_types.items()
                if assigned_type is source_type
            ]
            source.prepare_inputs(paths, inputs.explicit_paths)
            self._sources[source_type] = source
        return self._sources[source_type]

    def _add_file(self, path: Entry, source: Source) -> Exception | None:
        """Add the items of `path`. Return the error if the input is invalid."""
        inputs, list_file, name = self._inputs, self._config.list_file, str(path)
        chains, input_id = inputs.chains.get(path, ()), ""
        if (
            get_file_extension(path) in source.member_extensions
            or path in inputs.detected_by_content
        ):
            if path not in inputs.chains:
                if (selection := list_file.get_selection(source, name)) is None:
                    self._summary.unchosen.append(name)
                    return None
                self._matched_lines.update(selection.lines)
                chains = selection.chains
            if isinstance(input_id := _call_catching_input_error(source.get_id, name), Exception):
                return input_id
        elif list_file.entries and path not in inputs.chains:
            raise GraphRecordError(
                f"{list_file.path}: its ids select single-structure files, and {name} is not one. "
                "Convert the whole input, and select with indices= when reading."
            )
        if chains:
            source = copy.copy(source)
            source.listed_chains = chains
        if isinstance(
            items := _call_catching_input_error(_create_items, name, source, path, input_id),
            Exception,
        ):
            return items
        companions = _get_companions(source, path).values()
        self._companion_paths.update(file.real_path for file in companions)
        fingerprint = fingerprint_paths(path, *companions) + ",".join(chains)
        self.entries.extend((item, fingerprint) for item in items)
        return None

    def _add_archive(
        self, path: Entry, listing: ArchiveListing | Exception, sources: list[Source]
    ) -> Exception | None:
        if isinstance(listing, Exception):
            return listing
        if listing.bundle:
            self.entries.append(
                (dataclasses.replace(listing.bundle, sources=sources), fingerprint_paths(path))
            )
        elif not listing.skipped_members["unchosen"][1]:
            if path in self._inputs.explicit_paths:
                return GraphRecordError(
                    "the archive contains no structure file. Extract it and convert the directory."
                )
            self._summary.left_out.append(str(path))
            return None
        self.member_id_hashes += listing.id_hashes
        self._matched_lines |= listing.matched_lines
        self._summary.add_archive(listing)
        return None

    def _add_bad_input(self, name: str, error: Exception) -> None:
        if not self._config.skip_bad:
            raise make_bad_input_error(name, format_cause(name, error)) from error
        self._summary.bad.append((name, format_cause(name, error)))

    def _report_unmatched_lines(self) -> None:
        list_file = self._config.list_file
        for line in sorted(list_file.entries.keys() - self._matched_lines):
            cause = f"{list_file.entries[line]!r} is not a file, and no input has this id."
            cause += " Correct the line, or comment it out with #."
            self._add_bad_input(f"{list_file.path}, line {line:,}", GraphRecordError(cause))


def _call_catching_input_error(function: Callable[..., Any], name: str, *arguments: Any) -> Any:
    """Return `function(name, *arguments)`, or the exception if input `name` caused it."""
    try:
        return function(name, *arguments)
    except UnreadableError:
        raise
    except (GraphRecordError, OSError) as error:
        raise_unless_input_error(name, error)
        return error


def _create_items(name: str, source: Source, path: Entry, input_id: str) -> list[Item]:
    """Items load by absolute path, since a worker's cwd may differ. Messages still show `name`."""
    if source.accepts_entries:
        items = list(source.create_items(cast(Path, path)))
    elif path.volume.is_local:
        path_replacement = path.absolute().path, name
        with _replace_path_in_errors(*path_replacement):
            items = [
                item._replace(
                    name=item.name.replace(*path_replacement, 1),
                    load=functools.partial(_load_with_display_path, item.load, *path_replacement),
                )
                for item in source.create_items(Path(path_replacement[0]))
            ]
    else:
        load = _load_in_memory if input_id else _load_local_copy
        size = sum(file.size for file in path.walk_files())
        items = [Item(name, size, functools.partial(load, source, path))]
    origin = "" if source.allows_duplicate_ids else name
    if source.id_pattern and not source.member_extensions:  # The protein source applies it itself.
        wrap_with_id_pattern = functools.partial(functools.partial, _load_with_id_pattern, source)
        items = [item._replace(load=wrap_with_id_pattern(item.load)) for item in items]
    return [item._replace(origin=origin, id=input_id) for item in items]


def _load_with_id_pattern(source: Source, load: Callable[[], Iterable[Loaded]]) -> Iterator[Loaded]:
    for loaded in load():
        if source.id_pattern and isinstance(loaded, Graph):
            if (full_id := get_graph_id(loaded)) is None:
                raise UnreadableError("its graphs have no `id` field, which --id-pattern requires.")
            loaded = loaded.replace(id=source.apply_id_pattern(full_id))
        yield loaded


@contextlib.contextmanager
def _replace_path_in_errors(actual_path: str, display_path: str) -> Iterator[None]:
    try:
        yield
    except GraphRecordError as error:
        error.args = (str(error).replace(actual_path, display_path),)
        raise


def _load_with_display_path(
    load: Callable[[], Iterable[Loaded]], *path_replacement: str
) -> Iterator[Loaded]:
    with _replace_path_in_errors(*path_replacement):
        yield from load()


def _get_companions(source: Source, path: Entry) -> dict[str, Entry]:
    def list_directory(relative_path: str) -> Iterable[str]:
        return (path.parent / relative_path if relative_path else path.parent).list_directory()

    return {name: path.parent / name for name in source.find_companions(path.path, list_directory)}


def _load_in_memory(source: Source, path: Entry) -> Iterable[Loaded]:
    source, companions = copy.copy(source), _get_companions(source, path)
    source.companion_data = {
        name: file.read() for name, file in companions.items() if file.is_file()
    }
    return source.load_bytes(path.path, path.read())


def _load_local_copy(source: Source, path: Entry) -> Iterator[Loaded]:
    with path.as_local_path() as local_copy, _replace_path_in_errors(str(local_copy), path.path):
        for file in filter(Entry.is_file, _get_companions(source, path).values()):
            file.volume.fetch_file(file.path, str(local_copy.parent))
        for item in source.create_items(local_copy):
            yield from item.load()


def fingerprint_paths(*paths: Entry) -> str:
    """Return a digest that changes when any file at or under `paths` changes."""
    files = (file.absolute() for path in paths for file in path.walk_files())
    return compute_digest([(file.path, file.size, file.version) for file in files])


def compute_digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:32]
