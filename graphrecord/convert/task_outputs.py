"""The first stage of a conversion: each task converts a few items to one complete file.

A task output is a directory, named by a digest of all that determines its content plus a unique
attempt id. Its result file is written last. A task can therefore run twice, concurrently or in a
later conversion: the driver uses one of the directories, so no graph is lost or duplicated.
"""

import contextlib
import errno
import io
import json
import os
import shutil
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

from graphrecord.convert.archives import MemberBundle
from graphrecord.convert.labels.matching import LabelError, Labeller
from graphrecord.convert.labels.table import LabelTable
from graphrecord.convert.reference_dataset import ReferenceDataset, ReferenceMismatchError
from graphrecord.convert.source import Item, Omitted, get_graph_id
from graphrecord.dataset_io.write.writer import Writer
from graphrecord.errors import GraphRecordError, IntegrityIssue, MalformedError, UnreadableError
from graphrecord.format.index import INDEX_SUFFIX, Index, decode_index
from graphrecord.model.graph import Graph
from graphrecord.model.schema import Schema
from graphrecord.storage.files import PathNotFoundError
from graphrecord.storage.names import TASK_GRAPHS_FILE
from graphrecord.storage.volume import Volume

_RESOURCE_ERRNOS = errno.ENOSPC, errno.EDQUOT, errno.EMFILE, errno.ENFILE, errno.ENOMEM
_INPUT_ERRNOS = (
    None,  # Libraries raise OSError without an errno for corrupt data.
    *(errno.ENOENT, errno.EACCES, errno.EPERM, errno.EISDIR, errno.ENOTDIR, errno.ELOOP),
    *(errno.EINVAL, errno.ENAMETOOLONG),
)
_RESULT_FILE = "receipt.json"


@dataclass(frozen=True)
class TaskConfig:
    """Configuration shared by all tasks of a conversion."""

    volume: Volume  # the output volume
    scratch_directory: str
    compression: str | None
    labels: LabelTable | None
    reference: ReferenceDataset | None
    featurise: Callable[[Graph], Any] | None
    skip_bad: bool


@dataclass
class TaskResult:
    """The outcome of a task, stored as JSON: the field names are part of the stored format.

    `bad` and `dropped` contain (item name, cause) pairs.
    """

    first: str = ""  # name of the item that produced the first graph
    graphs: int = 0
    nodes: int = 0
    edges: int = 0
    with_gaps: int = 0  # graphs with a missing label
    known: int = 0  # graphs whose id is already in the --like dataset
    ids: list[str] = field(default_factory=list)
    id_counts: list[int] = field(default_factory=list)  # number of `ids` from each item
    matched: list[tuple[str, str]] = field(default_factory=list)  # as `LabelResult.matched_ids`
    bad: list[tuple[str, str]] = field(default_factory=list)
    dropped: list[tuple[str, str]] = field(default_factory=list)
    omitted: dict[str, int] = field(default_factory=dict)  # count by `Omitted.category`
    kept_by: dict[str, str] = field(default_factory=dict)  # the option that keeps each category

    @property
    def processed_count(self) -> int:
        return self.graphs + self.known + len(self.dropped)


class BadItemError(GraphRecordError):
    """An item failed to load, with an error that --skip-bad skips."""


def find_resource_error(error: BaseException | None) -> OSError | None:
    """Return the out-of-space, descriptor or memory error in the exception chain, if any."""
    if error is None or (isinstance(error, OSError) and error.errno in _RESOURCE_ERRNOS):
        return error
    return find_resource_error(error.__context__)


def raise_unless_input_error(name: str, error: Exception) -> None:
    """Raise unless the input caused `error`. --skip-bad must not skip a full or failing disk."""
    if find_resource_error(error):
        raise error
    if isinstance(error, OSError) and error.errno not in _INPUT_ERRNOS:
        raise UnreadableError(
            f"{name}: cannot be read: {error.strerror}. Check the disk, and run the conversion "
            "again: finished work is kept."
        ) from error


def format_cause(name: str, error: BaseException) -> str:
    text = str(error) if isinstance(error, GraphRecordError) else f"{type(error).__name__}: {error}"
    return text.removeprefix(f"{name}: ")


def iter_graphs(result: Any) -> Iterator[Graph]:
    """Yield the graphs in a user function's `result`: a Graph, several Graphs, or None."""
    is_sequence = isinstance(result, list | tuple | Iterator)
    for graph in result if is_sequence else [] if result is None else [result]:
        if not isinstance(graph, Graph):
            raise UnreadableError(f"your function returned a {type(graph).__name__}, not a Graph.")
        yield graph


def require_same_schema(schema: Schema, name: str, first_schema: Schema, first_name: str) -> None:
    if schema != first_schema and (difference := schema.describe_difference(first_schema)):
        raise GraphRecordError(
            f"{name}: its schema differs from that of the first graph, from {first_name}: "
            f"{difference}. An output has one schema, so convert them separately."
        )


def read_task_result(volume: Volume, task_output: str) -> TaskResult:
    return TaskResult(**json.loads(volume.read(os.path.join(task_output, _RESULT_FILE))))


def read_output_index(volume: Volume, task_output: str) -> Index:
    path = os.path.join(task_output, TASK_GRAPHS_FILE + INDEX_SUFFIX)
    try:
        data = volume.read(path)
    except FileNotFoundError:
        raise MalformedError(f"{path}: the index is missing") from None
    return decode_index(io.BytesIO(data), len(data), None)


def is_reusable(config: TaskConfig, task_output: str) -> bool:
    try:
        indexed_bytes = read_output_index(config.volume, task_output).table.lengths.sum(dtype="u8")
        is_complete = int(indexed_bytes) == config.volume.get_size(
            os.path.join(task_output, TASK_GRAPHS_FILE)
        )
        return is_complete and (
            not read_task_result(config.volume, task_output).bad or config.skip_bad
        )
    except (PathNotFoundError, ValueError, MalformedError):  # Object store failures propagate.
        return False


def iter_items(entries: Iterable[Item | MemberBundle]) -> Iterator[Item]:
    for entry in entries:
        yield from entry.iter_items() if isinstance(entry, MemberBundle) else [entry]


@dataclass(frozen=True)
class Task:
    key: str  # the task output path without its ".<attempt id>" suffix
    entries: list[Item | MemberBundle]
    config: TaskConfig

    @property
    def size(self) -> int:
        return sum(entry.size for entry in self.entries)

    def __call__(self) -> str:
        """Run the task and return its output path, which is unique to each call."""
        try:
            return self._create_output()
        except FileNotFoundError:
            if not self.config.volume.is_local or os.path.isdir(self.config.scratch_directory):
                raise
            raise GraphRecordError(
                f"{self.config.scratch_directory}: a worker cannot access this directory. Write "
                "the output "
                "to a file system that all workers share, or to a URL."
            ) from None
        except GraphRecordError as error:
            # The Writer's message names a deleted temporary file.
            if resource_error := find_resource_error(error):
                raise OSError(resource_error.errno, resource_error.strerror) from None
            raise

    def _create_output(self) -> str:
        failed_items: dict[int, str] = {}
        volume, task_output = self.config.volume, f"{self.key}.{uuid.uuid4().hex}"
        with volume.create_temporary_directory(self.config.scratch_directory) as temporary_root:
            temporary_directory = os.path.join(temporary_root, "piece")
            while not (result := self._write_graphs(temporary_directory, failed_items)):
                shutil.rmtree(temporary_directory)
            Volume().write(
                os.path.join(temporary_directory, _RESULT_FILE),
                [json.dumps(asdict(result)).encode()],
            )
            volume.publish_directory(
                temporary_directory,
                task_output,
                (TASK_GRAPHS_FILE, TASK_GRAPHS_FILE + INDEX_SUFFIX, _RESULT_FILE),
            )
        return task_output

    def _write_graphs(
        self, temporary_directory: str, failed_items: dict[int, str]
    ) -> TaskResult | None:
        """Write the graphs. Return None to request a retry if an item failed partway through.

        Failed items are added to `failed_items`, by index, and are skipped on the retry.
        """
        config, result, schema = self.config, TaskResult(), None
        set_sizes = defaultdict[str, int](int)
        with (
            Writer(
                os.path.join(temporary_directory, TASK_GRAPHS_FILE), config.compression
            ) as writer,
            config.labels.open_connection()
            if config.labels
            else contextlib.nullcontext() as database,
        ):
            labeller = Labeller(config.labels, database) if config.labels and database else None
            for item_index, item in enumerate(iter_items(self.entries)):
                handled_before, id_count_before = result.processed_count, len(result.ids)
                try:
                    for graph in (
                        ()
                        if item_index in failed_items
                        else self._load_graphs(item, labeller, result)
                    ):
                        if schema is None:
                            schema, result.first = graph.schema, item.name
                        require_same_schema(graph.schema, item.name, schema, result.first)
                        writer.write(graph)
                        result.graphs += 1
                        for name, size in graph.sizes.items():
                            set_sizes[name] += size
                        if (written_id := get_graph_id(graph)) is not None:
                            result.ids.append(written_id)
                except BadItemError as error:
                    if not config.skip_bad:
                        raise make_bad_input_error(item.name, str(error)) from error.__cause__
                    failed_items[item_index] = str(error)
                    if handled_before != result.processed_count:
                        return None
                if item_index in failed_items:
                    result.bad.append((item.name, failed_items[item_index]))
                result.id_counts.append(len(result.ids) - id_count_before)
        if schema:
            result.nodes = sum(set_sizes[name] for name in schema.node_sets)
            result.edges = sum(set_sizes[name] for name in schema.edge_sets)
        return result

    def _load_graphs(
        self, item: Item, labeller: Labeller | None, result: TaskResult
    ) -> Iterator[Graph]:
        reference = self.config.reference
        if reference and reference.can_skip_by_name and item.id and reference.contains_id(item.id):
            result.known += 1
            return
        try:
            omitted: list[Omitted] = []
            is_empty, graph_count_before = True, result.graphs
            for loaded in item.load():
                if isinstance(loaded, Omitted):
                    omitted.append(loaded)
                    continue
                is_empty = False
                if isinstance(loaded, IntegrityIssue):
                    result.bad.append((loaded.path, str(loaded._replace(path=""))))
                else:
                    yield from self._process_graph(loaded, item.name, labeller, result)
            if is_empty:
                raise GraphRecordError("it contains no graph.")
            for category, count, option in omitted if result.graphs > graph_count_before else ():
                result.omitted[category] = result.omitted.get(category, 0) + int(count)
                result.kept_by[category] = option
        except (LabelError, ReferenceMismatchError, UnreadableError) as error:
            raise GraphRecordError(f"{item.name}: {format_cause(item.name, error)}") from None
        except (MemoryError, ImportError):
            raise
        except Exception as error:
            raise_unless_input_error(item.name, error)
            raise BadItemError(format_cause(item.name, error)) from error

    def _process_graph(
        self, graph: Graph, item_name: str, labeller: Labeller | None, result: TaskResult
    ) -> Iterable[Graph]:
        reference = self.config.reference
        if reference and reference.contains_id(get_graph_id(graph)):
            result.known += 1
            return []
        graphs, label_result = [graph], labeller.label_graph(graph) if labeller else None
        if label_result:
            graphs = [label_result.graph] if label_result.graph else []
        if graphs and self.config.featurise:
            graphs = list(iter_graphs(self.config.featurise(graphs[0])))
        if not graphs:
            cause = f"the featuriser dropped {get_graph_id(graph) or 'a graph'}"
            result.dropped.append(
                (
                    item_name,
                    label_result.missing_label
                    if label_result and not label_result.graph
                    else cause,
                )
            )
        elif label_result and label_result.missing_label:
            result.with_gaps += len(graphs)
        if label_result and label_result.matched_ids:
            result.matched.append(label_result.matched_ids)
        if reference is None:
            return graphs
        new_graphs = [
            g
            for g in graphs
            if not (self.config.featurise and reference.contains_id(get_graph_id(g)))
        ]
        result.known += len(graphs) - len(new_graphs)
        return (reference.conform_graph(new_graph, graph.keys()) for new_graph in new_graphs)


def make_bad_input_error(name: str, cause: str) -> GraphRecordError:
    return GraphRecordError(f"{name}: {cause.rstrip('.')}. To skip this input, pass --skip-bad.")
