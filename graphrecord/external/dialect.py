"""The interface for decoders of external record conventions (dialects), and their inputs."""

import logging
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Protocol

from graphrecord.external.features import Record
from graphrecord.model.graph import Graph

log = logging.getLogger("graphrecord")


class Dialect(Protocol):
    """Decodes records into graphs of one schema, possibly with read-only arrays. Must be picklable.

    Its GraphRecordErrors state only the cause; the caller adds the file and record.
    """

    def decode_graph(self, record: Record) -> Graph: ...


class RecordSampler(Protocol):
    def __call__[T](self, inspect_record: Callable[[Record], T]) -> Iterable[T]:
        """Apply `inspect_record` to all records, or to a sample of a large indexed dataset."""


class SchemaFile(NamedTuple):
    description: str  # The file's description in error messages.
    content: bytes


class DetectionContext(NamedTuple):
    """The input of each module's `detect_dialect`, which returns a Dialect or None."""

    first_record: Record
    sample_records: RecordSampler
    read_sidecar: Callable[[str], bytes | None]  # Reads a named file in the data's directory.
    features: Mapping[str, Any]  # The user's `features=`.
    schema: SchemaFile | None  # The user's `schema=`.

    def find_schema_file(self, *default_names: str) -> SchemaFile | None:
        """Return the `schema=` file, or else the first of `default_names` next to the data."""
        if self.schema:
            return self.schema
        for name in default_names:
            if (content := self.read_sidecar(name)) is not None:
                return SchemaFile(f"the {name} beside it", content)
        log.warning(
            "Reading these records as plain features, because no %s is beside them. "
            "Name it with schema= or --schema.",
            default_names[0],
        )
        return None


def sort_set_names(names: Iterable[str]) -> tuple[str, ...]:
    """Deduplicate set `names` and sort them in the order that Graph uses."""
    return tuple(sorted(set(names), key=lambda name: (name != "node", name != "edge", name)))


def escape_reserved_name(name: str) -> str:
    """Append an underscore to `name` if batches reserve it."""
    return f"{name}_" if name in ("node", "edge", "edge_index", "batch", "ptr") else name
