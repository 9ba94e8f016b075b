"""Exception types and argument validation."""

import contextlib
import operator
from collections.abc import Collection, Iterator
from importlib import import_module
from typing import Any, NamedTuple


class GraphRecordError(Exception):
    """Invalid input or corrupt data.

    It takes one string argument, so its message is preserved when a DataLoader worker raises it.
    """


class IntegrityIssue(NamedTuple):
    """A problem in stored data and its location: file `path`, `record` number and byte `offset`."""

    path: str
    cause: str
    record: int | None = None
    offset: int | None = None

    def __str__(self) -> str:
        record = "" if self.record is None else f"record {self.record:,}"
        offset = "" if self.offset is None else f"at byte {self.offset:,}"
        location = f"{record} {offset}".strip()
        return escape_unprintable(
            ": ".join(part for part in (self.path, location, self.cause) if part)
        )

    def to_error(
        self, advice: str = 'Run graphrecord-verify on the file, or pass on_error="skip".'
    ) -> "DataCorruptionError":
        error = DataCorruptionError(f"{self}. {advice}")
        error.issue = self
        return error


class DataCorruptionError(GraphRecordError):
    """Stored data is corrupt or missing. `on_error="skip"` skips only these errors."""

    issue: IntegrityIssue


class MalformedError(GraphRecordError):
    """Bytes violate the format. The caller adds their location to create an IntegrityIssue."""


class UnreadableError(GraphRecordError):
    """Data is too large, too new, not permitted or needs a missing library.

    It may be valid, so it is never skipped.
    """


@contextlib.contextmanager
def prefix_errors(name: str) -> Iterator[None]:
    """Prefix the message of any GraphRecordError raised in the block with `name`."""
    try:
        yield
    except GraphRecordError as error:
        raise type(error)(f"{name}: {error}") from error


def import_extra(module: str, extra: str, next_command: str = "") -> Any:
    """Import the optional `module`, which `extra` installs, followed by any `next_command`."""
    try:
        return import_module(module)
    except ImportError as error:
        command = " && ".join(filter(None, [f'pip install ".[{extra}]"', next_command]))
        raise UnreadableError(
            f"{module} cannot be imported ({error}). In your clone of graphrecord, run: {command}"
        ) from error


def validate_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        choice_list = ", ".join(map(repr, choices))
        raise GraphRecordError(f"{name} must be one of {choice_list}, not {value!r}.")


def validate_integer(name: str, value: Any, minimum: int = 0) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < minimum:
        raise GraphRecordError(f"{name} must be an integer of at least {minimum}, not {value!r}.")
    return operator.index(value)


def escape_unprintable(text: str) -> str:
    """Escape the control characters in `text`, which comes from data or a file name."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


class StrictIterator:
    """Keeps raising after an exception. A generator would stop, as if it were complete."""

    def __init__(self, items: Iterator[Any]) -> None:
        self._items = items
        self._failure = ""

    def __iter__(self) -> "StrictIterator":
        return self

    def __next__(self) -> Any:
        if self._failure:
            raise GraphRecordError(
                f"This iteration cannot continue after an error ({self._failure}). Fix the cause "
                "and iterate again, or resume from a saved state."
            )
        try:
            return next(self._items)
        except StopIteration:
            raise
        except BaseException as error:
            self._failure = f"{type(error).__name__}: {error}"
            raise
