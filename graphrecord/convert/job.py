"""The conversion driver: find inputs, run tasks, merge their outputs and commit the result."""

import contextlib
import difflib
import functools
import os
import re
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import AbstractContextManager
from itertools import compress, repeat
from pathlib import Path
from typing import Any

from graphrecord.convert.archives import ARCHIVE_EXTENSIONS
from graphrecord.convert.duplicate_ids import (
    iter_converted_ids,
    iter_file_name_ids,
    reject_duplicate_ids,
)
from graphrecord.convert.inputs import (
    SourceTypes,
    find_inputs,
    reject_output_overlap,
)
from graphrecord.convert.items import CustomSource, ItemCollector, SourceConfig
from graphrecord.convert.labels.table import LabelSettings, load_labels
from graphrecord.convert.list_file import ListFile, parse_list_file
from graphrecord.convert.reference_dataset import (
    build_reference_dataset,
    get_source_options,
    is_compressed,
    open_reference_catalog,
)
from graphrecord.convert.shards import GraphCopier, TaskOutputRows, plan_shards
from graphrecord.convert.shuffling import shuffle_task_outputs
from graphrecord.convert.source import get_file_extension, get_source_types
from graphrecord.convert.summary import SKIPPED_SUFFIX, Summary
from graphrecord.convert.task_outputs import (
    Task,
    TaskConfig,
    is_reusable,
    read_output_index,
    read_task_result,
    require_same_schema,
)
from graphrecord.convert.tasks import plan_tasks
from graphrecord.convert.workers import (
    ProgressFactory,
    TaskRunner,
    iter_task_results,
    open_process_pool,
)
from graphrecord.dataset_io.write.staging import Staging
from graphrecord.errors import GraphRecordError, validate_choice, validate_integer
from graphrecord.external.tables import decode_utf8
from graphrecord.format.record_layout import RecordLayout
from graphrecord.model.graph import Graph
from graphrecord.storage.entries import Entry, create_entry
from graphrecord.storage.locations import StorageOptions
from graphrecord.storage.names import TASK_OUTPUTS_DIRECTORY
from graphrecord.storage.paths import PathLike, Sources
from graphrecord.system.limits import get_usable_core_count

_INPUT_EXTENSIONS = (
    *ARCHIVE_EXTENSIONS,
    ".npz",
    ".npy",
    ".pt",
    ".csv",
    ".tsv",
    ".xlsx",
    ".parquet",
)


def _null_progress(description: str, total: int) -> AbstractContextManager[Callable[[int], None]]:
    return contextlib.nullcontext(lambda amount: None)


def convert_files(
    inputs: PathLike | Iterable[PathLike],
    output: PathLike,
    *,
    list_file: PathLike | None = None,
    overwrite: bool = False,
    compression: str | None = None,
    shard_bytes: int | None = None,
    shuffle: bool = False,
    seed: int | None = None,
    like: Sources | None = None,
    skip_bad: bool = False,
    allow_repeated_ids: bool = False,
    id_pattern: str | None = None,
    workers: int | None = None,
    labels: PathLike | None = None,
    id_column: str = "id",
    target: str | Sequence[str] = (),
    classes: str | Sequence[str] = (),
    multi_label: str | Sequence[str] = (),
    residue_column: str | None = None,
    chain_column: str | None = None,
    target_field: str = "y",
    unlabelled: str = "stop",
    read: Callable[[Path], Any] | None = None,
    featurise: Callable[[Graph], Any] | None = None,
    resume_key: str | None = None,
    executor: Executor | None = None,
    storage_options: StorageOptions = None,
    progress: ProgressFactory = _null_progress,
    **options: Any,
) -> Summary:
    """Convert `inputs` to the graph dataset `output`, and return a `Summary`.

    This is `graphrecord-convert`, with each option as a keyword argument.

    Args:
        inputs: Files, directories, globs or archives, as paths or URLs.
        output: Path or URL of the TFRecord file to write.
        list_file: File that lists more inputs, or the ids and chains to select.
        overwrite: Replace `output` if it exists.
        compression: Per-record compression, "zstd" or "none". Defaults to that of `like`, or
            else to "zstd" with `lean=True`.
        shard_bytes: Write shards of at most this size instead of one file.
        shuffle: Store the graphs in a random order.
        seed: Seed for `shuffle` (default 0).
        like: Dataset to extend. Its settings are reused and its ids are skipped.
        skip_bad: Skip bad inputs and list them in `OUTPUT.skipped.txt`.
        allow_repeated_ids: Keep inputs with duplicate ids.
        id_pattern: Regular expression whose first group extracts each id.
        workers: Number of local processes (default: all cores).
        labels: CSV, TSV, .xlsx or Parquet table of targets, joined by id.
        id_column: Column of `labels` that contains the ids.
        target: Columns of numbers or class names.
        classes: Columns whose numbers are classes.
        multi_label: Columns with a list of classes in each cell.
        residue_column: Column of residue numbers, for per-residue labels.
        chain_column: Column of chain names.
        target_field: Field that stores the targets.
        unlabelled: How to handle a missing label: "stop", "skip" or "nan".
        read: `read(path)` replaces the built-in sources. It returns a Graph or a list of them.
        featurise: `featurise(graph)` maps each graph to a Graph or a list of them.
        resume_key: A conversion with `read` or `featurise` resumes only under the same key,
            because changes to these functions cannot be detected.
        executor: Runs the tasks instead of local processes.
        storage_options: fsspec options for URLs.
        progress: `progress(description, total)` returns a context manager whose value is called
            with each completed amount.
        **options: Source options, such as `per_chain=True`.
    """
    validate_choice("compression", compression, (None, "none", "zstd"))
    shard_bytes = None if shard_bytes is None else validate_integer("shard_bytes", shard_bytes, 1)
    workers = (
        get_usable_core_count() if workers is None else validate_integer("workers", workers, 1)
    )
    if seed is not None and not shuffle:
        raise GraphRecordError("--seed requires --shuffle. Pass both, or neither.")
    seed = 0 if seed is None else validate_integer("seed", seed)
    if labels is None and (target or classes or multi_label or residue_column or chain_column):
        raise GraphRecordError("Target columns require a label table. Pass it with --labels.")
    source_types = [CustomSource] if read else get_source_types()
    destination = create_entry(output, storage_options)
    _validate_output_and_options(destination, options, source_types)
    options |= {"read": read} if read else {}
    table_entries = {
        path: create_entry(path, storage_options) for path in (list_file, labels) if path
    }
    parsed_list = _load_list_file(table_entries[list_file]) if list_file else ListFile()
    input_paths = [inputs] if isinstance(inputs, str | os.PathLike) else list(inputs)
    discovered = find_inputs(input_paths, parsed_list, source_types, destination, storage_options)
    input_entries = [*discovered.source_types, *table_entries.values()]
    reject_output_overlap(
        [destination, destination.with_path(destination.path + SKIPPED_SUFFIX)], input_entries
    )
    if not all(
        entry.volume.is_visible_to_other_processes
        for entry in (*discovered.source_types, destination)
    ):
        workers = 1
    table_paths = {entry.real_path for entry in table_entries.values()}
    discovered.unsupported = [
        entry for entry in discovered.unsupported if entry.real_path not in table_paths
    ]
    summary = Summary(destination.path)
    reference_catalog = (
        None if like is None else open_reference_catalog(like, destination, storage_options)
    )
    reference_schema = None if reference_catalog is None else reference_catalog.schema
    settings = (get_source_options(reference_schema) if reference_schema else {}) | options
    source_config = SourceConfig(
        source_types,
        settings,
        options,
        _compile_id_pattern(id_pattern),
        parsed_list,
        skip_bad,
        storage_options,
    )
    staging = Staging(output, overwrite, storage_options)

    with (
        _create_work_directories(staging) as (task_output_directory, scratch_directory),
        contextlib.ExitStack() as stack,
    ):

        def run_on_executor(
            pool: Executor | None, callables: Iterable[Callable[[], Any]]
        ) -> Iterator[Any]:
            return stack.enter_context(
                contextlib.closing(iter_task_results(pool, callables, bool(executor)))
            )

        volume, label_table, reference = staging.volume, None, None
        scratch_entry = Entry(volume, scratch_directory)
        if labels:
            targets = _to_tuple(target), _to_tuple(classes), _to_tuple(multi_label)
            columns = id_column, *targets, residue_column, chain_column
            label_settings = LabelSettings(
                table_entries[labels].path, *columns, target_field, unlabelled
            )
            label_table = load_labels(
                label_settings, table_entries[labels].read(), reference_schema, scratch_entry
            )
        if reference_catalog is not None:
            can_skip_by_name = not (
                featurise or settings.get("per_chain") or settings.get("per_model")
            )
            reference = build_reference_dataset(
                reference_catalog, options, can_skip_by_name, scratch_entry
            )
            compression = compression or ("zstd" if is_compressed(reference_catalog) else "none")
        collector = ItemCollector(discovered, source_config, summary)
        collector.collect_items(functools.partial(run_on_executor, executor), scratch_entry)
        if not allow_repeated_ids:
            reject_duplicate_ids(
                iter_file_name_ids(
                    [entry for entry, _ in collector.entries], collector.member_id_hashes
                )
            )
        compression = None if compression == "none" else compression or collector.compression
        task_config = TaskConfig(
            volume, scratch_directory, compression, label_table, reference, featurise, skip_bad
        )
        code_key = (resume_key or uuid.uuid4().hex) if read or featurise else None
        tasks = plan_tasks(
            collector.entries,
            settings | {"id_pattern": id_pattern},
            task_config,
            task_output_directory,
            code_key,
        )
        del collector, discovered, input_entries, reference_catalog  # Each may take gigabytes.
        pool = executor or stack.enter_context(open_process_pool(min(workers, len(tasks))))
        run_tasks = functools.partial(run_on_executor, pool)
        graph_counts, record_layout = _run_conversion_tasks(
            tasks, task_config, task_output_directory, run_tasks, progress, summary
        )
        summary.add_task_results(volume, list(graph_counts), label_table)
        if not allow_repeated_ids:
            reject_duplicate_ids(iter_converted_ids(tasks, graph_counts, set(summary.shared_ids)))
        if record_layout is None and summary.known:
            volume.remove_tree(task_output_directory)
            return summary
        if record_layout is None:
            raise _make_no_graphs_error(summary)
        if label_table and summary.unused_labels == label_table.id_count:
            raise GraphRecordError(
                f"{label_table.settings.table_path}: no graph has any of its ids. "
                "Check --id-column, and that the ids match the graphs' ids. A structure's id is "
                "its file name without extensions, or the part of it that --id-pattern extracts."
            )
        copier = GraphCopier(record_layout.schema_bytes, compression is not None, volume)
        output_rows = [
            TaskOutputRows(task_output, range(count))
            for task_output, count in graph_counts.items()
            if count
        ]
        if shuffle:
            output_rows = shuffle_task_outputs(
                output_rows, seed, copier, scratch_directory, run_tasks, progress
            )
        shards = list(plan_shards(volume, output_rows, shard_bytes))
        slots = staging.create_slots(len(shards), shard_bytes is not None)
        with progress("Writing", len(shards)) as advance:
            for _ in run_tasks(map(functools.partial, repeat(copier.write_shard), slots, shards)):
                advance(1)
        summary.files = len(shards)
        skipped = summary.iter_skipped_lines() if skip_bad or summary.dropped else None
        staging.stage_sidecar(SKIPPED_SUFFIX, skipped)
        staging.commit(shard_bytes is not None)
    return summary


def _load_list_file(file: Entry) -> ListFile:
    path, text = file.path, decode_utf8(file.path, file.read())
    return parse_list_file(
        path,
        text,
        _get_structure_extensions(),
        (*_INPUT_EXTENSIONS, ".tfrecord", ".json", ".jsonl"),
    )


def _get_structure_extensions() -> set[str]:
    return {
        extension
        for source_type in get_source_types()
        for extension in source_type.member_extensions
    }


def _make_no_graphs_error(summary: Summary) -> GraphRecordError:
    causes = [f"{name}: {cause}" for name, cause in summary.bad + summary.dropped]
    causes += [f"--id-pattern finds no id in names such as {n}." for n in summary.unchosen]
    causes += [f"{name} contains nothing that can be converted." for name in summary.left_out]
    return GraphRecordError(
        " ".join([f"{summary.output}: no input produced a graph.", *causes[:1]])
    )


def _compile_id_pattern(id_pattern: str | None) -> re.Pattern[str] | None:
    try:
        pattern = None if id_pattern is None else re.compile(id_pattern)
    except re.error as error:
        raise GraphRecordError(f"--id-pattern is not a regular expression: {error}.") from None
    if pattern and not pattern.groups:
        raise GraphRecordError(
            "--id-pattern requires a capture group around the id, as in '(.*)_protein'."
        )
    return pattern


def _to_tuple(names: str | Sequence[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def _validate_output_and_options(
    output: Entry, options: Mapping[str, Any], source_types: SourceTypes
) -> None:
    # `-o *.pdb --overwrite` would otherwise replace the first structure.
    extension = get_file_extension(output)
    if extension in (*_INPUT_EXTENSIONS, *_get_structure_extensions()):
        raise GraphRecordError(
            f"{output}: the output has an input file extension. Use a name such as graphs.tfrecord."
        )
    option_names = [option.name for source_type in source_types for option in source_type.options]
    for name in options.keys() - option_names:
        suggestion = "".join(
            f" Did you mean {n}=?" for n in difflib.get_close_matches(name, option_names, 1)
        )
        raise GraphRecordError(f"There is no option {name}= for these inputs.{suggestion}")


@contextlib.contextmanager
def _create_work_directories(staging: Staging) -> Iterator[tuple[str, str]]:
    """Yield the task output directory, which survives a failure, and a temporary directory.

    Releases the output lock on exit.
    """
    volume = staging.volume
    task_output_directory, scratch_directory = (
        os.path.join(staging.work_directory, name) for name in (TASK_OUTPUTS_DIRECTORY, "scratch")
    )
    # Unique, because tasks of an earlier conversion may still be running.
    job_directory = os.path.join(scratch_directory, uuid.uuid4().hex)
    try:
        with staging.translate_io_errors():
            volume.remove_tree(scratch_directory)
            for directory in (
                staging.work_directory,
                task_output_directory,
                scratch_directory,
                job_directory,
            ):
                volume.make_directory(directory, 0o700)
            yield task_output_directory, job_directory
    finally:
        try:
            volume.remove_tree(job_directory)
            for directory in scratch_directory, task_output_directory, staging.work_directory:
                with contextlib.suppress(OSError):
                    volume.remove_directory(directory)
        finally:
            staging.release()


def _find_reusable_outputs(
    tasks: list[Task], task_config: TaskConfig, task_output_directory: str
) -> dict[str, str]:
    """Return the reusable output of each task, by task key. Delete all other task outputs."""
    volume, keys = task_config.volume, {task.key for task in tasks}
    task_outputs = sorted(
        os.path.join(task_output_directory, name)
        for name in volume.list_names(task_output_directory)
    )
    candidates = [
        task_output for task_output in task_outputs if task_output.rpartition(".")[0] in keys
    ]
    usable = compress(
        candidates, volume.map_concurrently(functools.partial(is_reusable, task_config), candidates)
    )
    outputs_by_key = {task_output.rpartition(".")[0]: task_output for task_output in usable}
    list(
        volume.map_concurrently(
            volume.remove_tree, set(task_outputs).difference(outputs_by_key.values())
        )
    )
    return outputs_by_key


def _run_conversion_tasks(
    tasks: list[Task],
    task_config: TaskConfig,
    task_output_directory: str,
    run_tasks: TaskRunner,
    progress: ProgressFactory,
    summary: Summary,
) -> tuple[dict[str, int], RecordLayout | None]:
    """Return the graph count of each task output, and the first graph's record layout.

    All graphs must have that layout's schema.
    """
    reusable_outputs = _find_reusable_outputs(tasks, task_config, task_output_directory)
    graph_counts = {}
    new_outputs = run_tasks(task for task in tasks if task.key not in reusable_outputs)
    first: tuple[RecordLayout, str] | None = None
    with progress("Converting", sum(task.size for task in tasks)) as advance:
        for task in tasks:
            task_output = reusable_outputs.get(task.key) or next(new_outputs)
            task_result = read_task_result(task_config.volume, task_output)
            graph_counts[task_output] = task_result.graphs
            summary.resumed += task_result.graphs * (task.key in reusable_outputs)
            if record_layout := read_output_index(
                task_config.volume, task_output
            ).table.record_layout:
                first = first or (record_layout, task_result.first)
                require_same_schema(
                    record_layout.schema, task_result.first, first[0].schema, first[1]
                )
            advance(task.size)
    return graph_counts, first[0] if first else None
