"""Input discovery: expand the input paths and assign a source to each file or directory."""

import os
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

from graphrecord.convert.archives import is_archive
from graphrecord.convert.list_file import Chains, ListFile, merge_chain_selections
from graphrecord.convert.source import Source, detect_source_type, get_file_extension
from graphrecord.errors import GraphRecordError
from graphrecord.format.index import INDEX_SUFFIX
from graphrecord.storage.entries import Entry, PathLike
from graphrecord.storage.locations import StorageOptions, normalize_location, redact_path
from graphrecord.storage.names import STAGING_SUFFIX, filter_dataset_files
from graphrecord.storage.paths import MatchKind, UnfinishedOutput, expand_sources

SourceTypes = Sequence[type[Source]]


@dataclass
class DiscoveredInputs:
    source_types: dict[Entry, type[Source] | None] = field(default_factory=dict)  # None: an archive
    # named explicitly, not found by a search
    explicit_paths: set[Entry] = field(default_factory=set)
    chains: dict[Entry, Chains] = field(default_factory=dict)  # for each path in the list file
    detected_by_content: set[Entry] = field(default_factory=set)
    unsupported: list[Entry] = field(default_factory=list)  # found by a search; unsupported format


def find_inputs(
    names: Sequence[PathLike],
    list_file: ListFile,
    source_types: SourceTypes,
    output: Entry,
    storage_options: StorageOptions,
) -> DiscoveredInputs:
    """Return each input once, in the order of `names`, sorted within a directory or glob."""
    inputs, entries_by_real_path = DiscoveredInputs(), dict[str, Entry]()

    def find_source_type(entry: Entry) -> type[Source] | None:
        return next(
            (source_type for source_type in source_types if source_type.accepts_path(entry)), None
        )

    _reject_ambiguous_urls([*names, *list_file.inputs])
    expanded = expand_sources([*names, *list_file.inputs], storage_options, find_source_type)
    chains = [*[None] * len(names), *list_file.inputs.values()]
    for (name, matches), listed_chains in zip(expanded, chains, strict=True):
        accepted: dict[Entry, type[Source] | None] = {}
        for entry in matches:
            source_type = find_source_type(entry)
            if not source_type and not get_file_extension(entry) and entry.is_file():
                with entry.open() as stream:
                    if source_type := detect_source_type(stream, source_types):
                        inputs.detected_by_content.add(entry)
            if source_type or is_archive(entry):
                accepted[entry] = source_type
        other_entries = [entry for entry in matches if entry not in accepted]
        _reject_unfinished_output(other_entries, accepted.values(), output)
        if not accepted:
            raise _make_no_input_error(name, matches, source_types)
        for entry, source_type in accepted.items():
            entry = entries_by_real_path.setdefault(entry.real_path, entry)
            inputs.source_types.setdefault(entry, source_type)
            if matches.get(entry) == MatchKind.NAMED:
                inputs.explicit_paths.add(entry)
            if listed_chains is not None:
                inputs.chains[entry] = merge_chain_selections(
                    [inputs.chains.get(entry, listed_chains), listed_chains]
                )
        inputs.unsupported += (e for e in other_entries if not e.is_dir() and not _is_index_file(e))
    if list_file.entries and not inputs.source_types:
        raise GraphRecordError(
            f"{list_file.path}: {next(iter(list_file.entries.values()))!r} is not a file or "
            "directory. If the list contains ids, also pass the directory or archive with their "
            "structures."
        )
    if not inputs.source_types:
        raise GraphRecordError("No input was given. Pass a file, directory, glob or --list-file.")
    inputs.unsupported = list(dict.fromkeys(inputs.unsupported))
    return inputs


def _reject_ambiguous_urls(names: Iterable[PathLike]) -> None:
    urls_by_name: dict[str, str] = {}
    for url in map(normalize_location, names):
        if urls_by_name.setdefault(name := redact_path(url), url) != url:
            raise GraphRecordError(
                f"{name}: passed twice with different query strings or credentials, which are not "
                "part of an input's name. Download the files under distinct names."
            )


def _reject_unfinished_output(
    other_entries: list[Entry], source_types: Collection[type[Source] | None], output: Entry
) -> None:
    """Reject unfinished output as readers do, unless it is among non-TFRecord inputs only."""
    if not source_types or any(
        source_type and source_type.accepts_entries for source_type in source_types
    ):
        for entry in other_entries:
            if entry.is_dir() and not is_staging_directory(entry, output):
                raise UnfinishedOutput.from_entry(entry).to_error()


def is_staging_directory(directory: Entry, output: Entry) -> bool:
    return directory.real_path == os.path.join(
        output.parent.real_path, output.name + STAGING_SUFFIX
    )


def _make_no_input_error(
    name: Entry, matches: dict[Entry, MatchKind], source_types: SourceTypes
) -> GraphRecordError:
    if not matches and not name.is_dir():
        return GraphRecordError(f"{name}: no such file or directory. Check the path or pattern.")
    problem = "not a file type that" if name.is_file() else "contains no file that"
    expected = "; ".join(source_type.expected_inputs for source_type in source_types)
    return GraphRecordError(
        f"{name}: {problem} can be converted. Expected {expected}. For another format, pass "
        "a function that parses it to graphrecord.convert_files as read=."
    )


def _is_index_file(entry: Entry) -> bool:
    data_file = entry.with_path(entry.path.removesuffix(INDEX_SUFFIX))
    return data_file != entry and data_file.exists()


def reject_output_overlap(outputs: Sequence[Entry], inputs: Iterable[Entry]) -> None:
    """Raise if writing `outputs` could replace one of `inputs`, under any of its paths."""
    outputs = [output for output in outputs if _has_existing_files(output)]
    for input_entry in inputs if outputs else ():
        if any(
            file.is_replaced_by(output) for file in input_entry.walk_files() for output in outputs
        ):
            raise GraphRecordError(
                f"{input_entry}: the output is also an input. Use another output name or directory."
            )


def _has_existing_files(output: Entry) -> bool:
    siblings = output.parent.list_directory()
    return output.name + STAGING_SUFFIX in siblings or bool(
        filter_dataset_files(output.name, siblings)
    )
