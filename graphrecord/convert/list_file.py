"""--list-file: additional inputs, or the entries and chains to select from the inputs."""

import glob
import os
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import PurePath
from typing import NamedTuple

from graphrecord.convert.source import Source, get_file_extension
from graphrecord.errors import GraphRecordError

Chains = tuple[str, ...]  # Empty selects all chains.

_SEPARATOR = re.compile(r"[\s,;|]+")
_CHAIN = re.compile(r"[A-Za-z0-9]{1,4}")
_PATH_AND_CHAINS = re.compile(rf"(.+?)[\s,;|]+({_CHAIN.pattern}(?:[\s,;|]+{_CHAIN.pattern})*)")
# Chain notation of CATH and others (12as.A, 12as_A), and of PISCES (12ASA).
_ENTRY_AND_CHAIN = (
    re.compile(rf"(.+)[._:]({_CHAIN.pattern})"),
    re.compile(rf"(\d[a-z0-9]{{3}}|pdb_[a-z0-9]{{8}})({_CHAIN.pattern})", re.IGNORECASE),
)
_HEADERS = {"entry", "id", "ids", "pdb", "pdb_id", "pdbchain", "pdbid"}


class ChainSelection(NamedTuple):
    lines: list[int]  # line numbers in the list file
    chains: Chains


@dataclass
class ListFile:
    path: str = ""
    inputs: dict[str, Chains] = field(default_factory=dict)
    entries: dict[int, str] = field(default_factory=dict)  # verbatim, by line number
    # Each casefolded id that an entry can be parsed as, with its line number and chains.
    _id_candidates: dict[str, list[tuple[int, Chains]]] = field(default_factory=dict)

    def get_selection(self, source: Source, name: str) -> ChainSelection | None:
        """Return the selection for file `name`; None if --id-pattern or the entries exclude it."""
        if not source.member_extensions or not (self.entries or source.id_pattern):
            return ChainSelection([], ())
        try:
            matches = self._id_candidates.get(source.get_id(name).casefold(), [])
        except GraphRecordError:
            return None
        if self.entries and not matches:
            return None
        return ChainSelection(
            [line for line, _ in matches], merge_chain_selections([chains for _, chains in matches])
        )

    def add_entry(self, line_number: int, tokens: list[str]) -> None:
        self.entries[line_number] = tokens[0]
        for name, chains in _parse_id_candidates(tokens):
            self._id_candidates.setdefault(name.casefold(), []).append((line_number, chains))


def merge_chain_selections(selections: list[Chains]) -> Chains:
    return tuple(sorted({chain for c in selections for chain in c})) if all(selections) else ()


def parse_list_file(
    path: str, text: str, structure_extensions: Collection[str], other_extensions: Collection[str]
) -> ListFile:
    """Parse `text`. The two extension sets distinguish a file path from an entry id."""
    list_file = ListFile(path)
    for line_number, raw_line in enumerate(text.split("\n"), 1):
        # Windows and spreadsheets add quotes, and spreadsheets pad short rows with separators.
        line = raw_line.replace('"', "").strip().strip(",;|\t ")
        tokens = _SEPARATOR.split(line)
        if not line or line.startswith("#"):
            continue
        match = _PATH_AND_CHAINS.fullmatch(line)
        if (
            match
            and get_file_extension(PurePath(match[1])) in structure_extensions
            and not os.path.exists(line)
        ):
            chains = tuple(_SEPARATOR.split(match[2]))
            list_file.inputs[match[1]] = merge_chain_selections(
                [list_file.inputs.get(match[1], chains), chains]
            )
        elif _is_path(line, {*structure_extensions, *other_extensions}):
            list_file.inputs[line] = ()
        elif tokens[0].casefold() not in _HEADERS:
            list_file.add_entry(line_number, tokens)
    if not list_file.inputs and not list_file.entries:
        raise GraphRecordError(f"{path}: the list is empty. Write one input per line.")
    return list_file


def _is_path(line: str, extensions: Collection[str]) -> bool:
    if "/" in line or glob.has_magic(line) or get_file_extension(PurePath(line)) in extensions:
        return True
    return os.path.exists(line)


def _parse_id_candidates(tokens: list[str]) -> Iterator[tuple[str, Chains]]:
    name, *rest = tokens
    # PISCES puts a length and a resolution after the id; these are not chain names.
    chains = takewhile(lambda token: _CHAIN.fullmatch(token), rest)
    yield name, tuple(takewhile(lambda token: len(rest) == 1 or not token.isdecimal(), chains))
    for pattern in _ENTRY_AND_CHAIN:
        if match := pattern.fullmatch(name):
            yield match[1], (match[2],)
