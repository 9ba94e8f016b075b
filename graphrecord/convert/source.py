"""The `Source` interface and the registry of built-in sources.

A source recognizes its paths (`accepts_path`) and splits each into `Item`s, reading as little as
possible. Worker processes load the items. Source modules are imported for `--help`, so they import
slow libraries inside the functions that use them.
"""

import fnmatch
import hashlib
import os
import posixpath
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path, PurePath
from typing import IO, Any, ClassVar, NamedTuple

from graphrecord.errors import GraphRecordError, IntegrityIssue, UnreadableError
from graphrecord.external.compressed import COMPRESSED_SUFFIXES, iter_decompressed_blocks
from graphrecord.model.graph import Graph
from graphrecord.model.schema import Schema
from graphrecord.storage.entries import Entry
from graphrecord.storage.locations import StorageOptions

# "module:class" under graphrecord.convert. A path is assigned to the first source that accepts it.
_SOURCES: list[str] = [
    "protein:ProteinSource",
    #
    # graph datasets
    "sources.tu:TUDirectories",
    "sources.ogb:OGBDirectories",
    "sources.arrays:ArrayFiles",
    "sources.pyg:PygFiles",
    "sources.tfrecords:TFRecords",
]
COUNTER_SEPARATOR = "/"
_ASSEMBLY_EXTENSION = re.compile(r"\.pdb(?!1$)(\d+)", re.IGNORECASE)  # 1abc.pdb2 is not 1abc.pdb1.


@dataclass(frozen=True)
class Option:
    """A setting: `name=` in Python, and `--name` (with hyphens) on the command line.

    Names are unique across sources. Values from Python callers bypass `parse`, so a source
    validates values in its `__init__`.
    """

    name: str
    help: str
    default: Any = None  # False makes a flag that takes no value
    parse: Callable[[str], Any] = str  # from command-line text; may raise ValueError
    choices: tuple[str, ...] = ()
    repeated: bool = False  # the flag is repeatable, and the value is a list
    metavar: str | None = None


class Omitted(NamedTuple):
    """Parts of an input that its graphs do not contain. The conversion summary totals them."""

    category: str  # singular noun: "ligand"
    amount: int
    option: str  # the option that would keep them: "--keep ligands"

    @classmethod
    def for_counter(cls, counter: str, key: str, amount: int) -> "Omitted":
        """Return an amount for `key` in the `Summary` attribute `counter`, instead of `omitted`."""
        return cls(f"{counter}{COUNTER_SEPARATOR}{key}", amount, "")


Loaded = Graph | IntegrityIssue | Omitted


class Item(NamedTuple):
    """A unit of work for one process. It is small, and deterministic for the same inputs.

    `load` is picklable (a `functools.partial` of a function or of the source's method). If it
    raises, none of the item's graphs is kept. Its GraphRecordError messages should start with
    `name`. With `skip_bad` it may yield an IntegrityIssue for a lost graph and continue.
    """

    name: str  # for messages: the path, and the range of graphs if the file has several items
    size: int  # approximate input bytes; adjacent items are grouped into tasks of a few megabytes
    load: Callable[[], Iterable[Loaded]]
    fingerprint: str = ""  # covers anything but the input path and settings that affects the graphs
    origin: str = ""  # set by the planner; graphs of different origins must not share an id
    id: str = ""  # set by the planner, if the id is derived from the file name


class Source(ABC):
    """Reads one family of input formats. Instances are picklable."""

    title: ClassVar[str]  # "protein structures": the heading of its options in --help
    expected_inputs: ClassVar[str]  # "PDB or mmCIF files (.pdb, .cif)": for messages
    options: ClassVar[tuple[Option, ...]] = ()
    # Extensions (from `get_file_extension`) of the archive members that `load_bytes` accepts.
    # Of members that differ only in extension, the one whose extension is listed first is used.
    member_extensions: ClassVar[tuple[str, ...]] = ()
    accepts_any_member: ClassVar[bool] = False
    allows_duplicate_ids: ClassVar[bool] = False  # whether two of its files may contain the same id
    # Whether `create_items` accepts an Entry on any volume. Otherwise it receives a local Path,
    # of a temporary copy if necessary.
    accepts_entries: ClassVar[bool] = False
    # The planner sets the next five attributes.
    skip_bad = False
    storage_options: StorageOptions = None
    id_pattern: re.Pattern[str] | None = None
    listed_chains: tuple[str, ...] = ()  # from the list file, for the current input; empty for all
    companion_data: Mapping[str, bytes] | None = None  # set if the input is not on a local disk
    has_convertible_companions = False  # whether a companion may have one of `member_extensions`
    compression: str | None = None  # default compression of the output

    def __init__(self, settings: Mapping[str, Any]) -> None:
        """`settings` has a value for each of `options`. Raise GraphRecordError if one is bad."""
        self.settings = dict(settings)

    @classmethod
    @abstractmethod
    def accepts_path(cls, path: Entry) -> bool:
        """Return whether `path` is an input. An accepted directory is not searched further."""

    @classmethod
    def accepts_content(cls, start: bytes) -> bool:
        """Return whether an extensionless file is an input, from its first decompressed bytes."""
        return False

    @classmethod
    def get_options_from_schema(cls, schema: Schema) -> dict[str, Any] | None:
        """For --like: return the options with which this source produces `schema`, or None."""
        return None

    def get_id(self, name: str | PurePath) -> str:
        """Return the id derived from the file name `name`, after applying --id-pattern."""
        return self.apply_id_pattern(get_file_id(PurePath(name)))

    def find_companion_inputs(
        self, names: Iterable[str], find_companion_paths: Callable[[str], Iterable[str]]
    ) -> set[str]:
        """Return the paths of the companions that could be taken for inputs, such as PDB poses."""
        paths: set[str] = set()
        for name in names if self.has_convertible_companions else ():
            patterns = [
                posixpath.basename(pattern)
                for pattern in self.get_companion_names(name)
                if get_file_extension(PurePath(pattern)) in self.member_extensions
            ]
            # With *.pdb, the pose and the structure would be each other's companion.
            if any(not (has_wildcard(p) and PurePath(name).match(p)) for p in patterns):
                paths.update(find_companion_paths(name))
        return paths

    def apply_id_pattern(self, full_id: str) -> str:
        """Return the part of `full_id` that --id-pattern captures, or all of it by default."""
        if self.id_pattern is None:
            return full_id
        if (match := self.id_pattern.search(full_id)) and match[1]:
            return match[1]
        raise GraphRecordError(
            f"--id-pattern '{self.id_pattern.pattern}' finds no id in {full_id!r}. Change the "
            "pattern, or select the files with a glob."
        )

    def get_companion_names(self, name: str) -> Sequence[str]:
        """Return the other files that input `name` requires, relative to its directory.

        The result depends only on `name`, and its file names may have the wildcards * and ?. These
        files are downloaded with a remote input, looked up in its archive, and included in its
        fingerprint.
        """
        return ()

    def find_companions(
        self, name: str, list_directory: Callable[[str], Iterable[str]]
    ) -> list[str]:
        """Return `get_companion_names(name)` with its wildcards expanded.

        `list_directory` returns the file names in a directory that is relative to that of `name`.
        """
        return [
            companion
            for pattern in self.get_companion_names(name)
            for companion in _expand_wildcards(pattern, name, list_directory)
        ]

    def read_companions(self, name: str, pattern: str) -> dict[str, bytes]:
        """Return the raw bytes of each existing companion of `name` that matches `pattern`."""
        if (data := self.companion_data) is not None:
            matches = _expand_wildcards(pattern, name, partial(_list_children, data))
            return {companion: data[companion] for companion in matches if companion in data}
        parent = Path(name).parent
        matches = _expand_wildcards(
            pattern,
            name,
            lambda path: os.listdir(parent / path) if (parent / path).is_dir() else (),
        )
        return {c: (parent / c).read_bytes() for c in matches if (parent / c).is_file()}

    def prepare_inputs(self, paths: list[Entry], explicit_paths: Collection[Entry]) -> None:  # noqa: B027
        """Called with all accepted `paths` before `create_items`.

        `explicit_paths` are those that the user named, as opposed to those found by a search.
        """

    @abstractmethod
    def create_items(self, path: Path) -> Iterable[Item]:
        """Return the items of `path`, in order. Runs in the driver, so it must be fast."""

    def load_bytes(self, name: str, data: bytes) -> Iterable[Loaded]:
        """Load the graphs of an archive member from its raw, possibly compressed, `data`.

        `name`, such as `archive.tar/directory/member.cif.gz`, supplies the extension, the id and
        the location in messages. It cannot be opened.
        """
        raise NotImplementedError


def has_wildcard(pattern: str) -> bool:
    return "*" in pattern or "?" in pattern


def _expand_wildcards(
    pattern: str, input_name: str, list_directory: Callable[[str], Iterable[str]]
) -> list[str]:
    """Return the matches of `pattern`, except hidden files and the input itself."""
    directory, file_pattern = posixpath.split(pattern)
    if not has_wildcard(file_pattern):
        return [pattern]
    matches = fnmatch.filter(list_directory(directory), file_pattern.replace("[", "[[]"))
    paths = (posixpath.join(directory, name) for name in matches if not name.startswith("."))
    return sorted(path for path in paths if posixpath.normpath(path) != PurePath(input_name).name)


def _list_children(paths: Iterable[str], directory: str) -> list[str]:
    return [name for parent, name in map(posixpath.split, paths) if parent == directory]


def get_source_types() -> list[type[Source]]:
    names = (entry.split(":") for entry in _SOURCES)
    return [getattr(import_module(f"{__package__}.{module}"), name) for module, name in names]


def detect_source_type(
    stream: IO[bytes], source_types: Iterable[type[Source]]
) -> type[Source] | None:
    try:
        prefix = next(iter_decompressed_blocks(stream, 1 << 14), b"")
    except UnreadableError:
        raise
    except GraphRecordError:
        return None
    return next(
        (source_type for source_type in source_types if source_type.accepts_content(prefix)), None
    )


def _split_name(name: str) -> tuple[str, str]:
    """Return the stem and format extension. Digits are not one: SCOPe has a domain d1cxp.1."""
    stem, extension = os.path.splitext(name)
    if extension.lower() in COMPRESSED_SUFFIXES:
        stem, extension = os.path.splitext(stem)
    return (stem + extension, "") if extension[1:].isdecimal() else (stem, extension)


def get_file_extension(path: PurePath | Entry) -> str:
    """Return the lowercase extension, ignoring a final `.gz`, `.bz2`, `.xz` or `.zst`."""
    return _split_name(path.name)[1].lower()


def format_id(value: Any) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return value if isinstance(value, str) else str(value.item())


def get_graph_id(graph: Graph, field: str = "id") -> str | None:
    names = graph.keys()
    if field not in names:
        return None
    value = graph[field]
    return format_id(value) if isinstance(value, str) or not graph.schema[field].dims else None


def hash_ids(ids: Iterable[str], digest_size: int = 8) -> bytes:
    """Concatenate a `digest_size`-byte hash of each id. Hashes are stable across processes."""
    encoded = (name.encode(errors="backslashreplace") for name in ids)
    return b"".join(hashlib.blake2b(name, digest_size=digest_size).digest() for name in encoded)


def get_file_id(path: PurePath | Entry) -> str:
    """Return the file name without its format and compression extensions; other dots are kept."""
    stem, extension = _split_name(path.name)
    if assembly := _ASSEMBLY_EXTENSION.fullmatch(extension):
        stem += f"_assembly{assembly[1]}"
    return os.fsencode(stem).decode(errors="backslashreplace")
