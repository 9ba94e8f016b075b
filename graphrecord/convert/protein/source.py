"""The converter's protein source: detects structure files and splits them into work items.

`--help` imports this module, so modules that need gemmi or SciPy are imported lazily.
"""

import contextlib
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any

from graphrecord.convert.archives import ARCHIVE_EXTENSIONS
from graphrecord.convert.protein.formats import file_types
from graphrecord.convert.protein.formats.spans import FileSpan
from graphrecord.convert.protein.settings import (
    OPTIONS,
    Settings,
    get_stored_options,
    parse_settings,
)
from graphrecord.convert.source import (
    Item,
    Loaded,
    Omitted,
    Source,
    get_file_extension,
    get_file_id,
)
from graphrecord.errors import GraphRecordError, IntegrityIssue, UnreadableError, prefix_errors
from graphrecord.external.compressed import iter_decompressed_blocks
from graphrecord.model.schema import Schema
from graphrecord.storage.entries import Entry

if TYPE_CHECKING:
    from graphrecord.convert.protein.atoms import AtomTable
    from graphrecord.convert.protein.structures import Structure

_CHAIN_SET_KEY = re.compile(rb'"coords(?:"|_chain_)')


class ProteinSource(Source):
    title = "protein structures"
    expected_inputs = (
        "PDB, mmCIF or BinaryCIF files (.pdb, .ent, .cif, .mmcif, .bcif), .pqr, .pdbqt, chain sets "
        "(.jsonl) or Foldcomp databases"
    )
    options = OPTIONS
    member_extensions = file_types.STRUCTURE_EXTENSIONS

    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__(settings)
        self._parsed_settings = parse_settings(settings)
        self.compression = "zstd" if self._parsed_settings.lean else None
        ligand_extension = get_file_extension(PurePath(self._parsed_settings.ligand))
        self.has_convertible_companions = ligand_extension in self.member_extensions

    @classmethod
    def accepts_path(cls, path: Entry) -> bool:
        extension = get_file_extension(path)
        if extension in file_types.CHAIN_SET_EXTENSIONS and path.is_file():
            with contextlib.suppress(GraphRecordError), path.open() as stream:
                return bool(
                    _CHAIN_SET_KEY.search(next(iter_decompressed_blocks(stream, 1 << 16), b""))
                )
        if not extension and path.is_file() and (path.parent / f"{path.name}.index").is_file():
            return _is_foldcomp(path)
        return extension in cls.member_extensions and not path.is_dir()

    @classmethod
    def accepts_content(cls, start: bytes) -> bool:
        return bool(file_types.detect_extension(start))

    @classmethod
    def get_options_from_schema(cls, schema: Schema) -> dict[str, Any] | None:
        return get_stored_options(schema)

    def get_id(self, name: str | PurePath) -> str:
        if not self._parsed_settings.id_from_directory:
            return super().get_id(name)
        directory = PurePath(os.path.abspath(name)).parent
        if get_file_extension(directory) in ARCHIVE_EXTENSIONS:  # a member at the top level
            return self.apply_id_pattern(get_file_id(directory))
        return self.apply_id_pattern(os.fsencode(directory.name).decode(errors="backslashreplace"))

    def get_companion_names(self, name: str) -> Sequence[str]:
        path = PurePath(name)
        file_names = (
            []
            if get_file_extension(path)
            else [path.name + suffix for suffix in file_types.FOLDCOMP_SIDECAR_SUFFIXES]
        )
        if self._parsed_settings.ligand:
            with contextlib.suppress(GraphRecordError):  # A missing id is reported on loading.
                file_names.append(self._parsed_settings.get_ligand_file_name(self.get_id(name)))
        return file_names

    def create_items(self, path: Path) -> Iterable[Item]:
        name, extension = str(path), get_file_extension(path)
        if extension in file_types.CHAIN_SET_EXTENSIONS:
            from graphrecord.convert.protein.formats.chain_sets import split_file

            load = self._load_chains
        elif not extension and _is_foldcomp(path):
            from graphrecord.convert.protein.formats.foldcomp import split_file

            load = self._load_database
        else:
            return [Item(name, path.stat().st_size, partial(self._load_file, path))]
        with prefix_errors(name):
            if self._parsed_settings.id_from_directory:
                raise UnreadableError("its entries have their own ids. Omit --id-from-directory.")
            return [
                Item(name, span.cost, partial(load, path, span), str(span))
                for span in split_file(path)
            ]

    def load_bytes(self, name: str, data: bytes) -> Iterator[Loaded]:
        from graphrecord.convert.protein.formats.reading import read_models

        with prefix_errors(name):
            graph_id, extension = self.get_id(name), get_file_extension(PurePath(name))
            entry = graph_id.removesuffix(f"_assembly{extension.removeprefix('.pdb')}")
            models = read_models(name, data, self._parsed_settings)
            yield from self._load_entry(name, graph_id, entry, models, self._parsed_settings)

    def convert_structure(self, structure: "Structure") -> Any:
        """Return the result of loading `structure`: its graph, unless a subclass overrides this."""
        from graphrecord.convert.protein.features import build_graph

        return build_graph(structure, self._parsed_settings)

    def _load_file(self, path: Path) -> Iterator[Loaded]:
        return self.load_bytes(str(path), path.read_bytes())

    def _load_chains(self, path: Path, span: FileSpan) -> Iterator[Loaded]:
        from graphrecord.convert.protein.formats import chain_sets

        def load_chain(text: bytes) -> Iterator[Loaded]:
            name, table, is_single_chain = chain_sets.read_entry(text)
            graph_id = entry = self.apply_id_pattern(name)
            settings = replace(self._parsed_settings, per_model=False)
            if is_single_chain:  # It keeps its name, which the chain set's splits refer to.
                entry = chain_sets.split_chain_name(graph_id)[0]
                settings = replace(settings, per_chain=False)
            return self._load_entry(str(path), graph_id, entry, [table], settings)

        return self._load_entries(path, chain_sets.iter_entries(path, span), load_chain)

    def _load_database(self, path: Path, span: FileSpan) -> Iterator[Loaded]:
        from graphrecord.convert.protein.formats import foldcomp
        from graphrecord.convert.protein.formats.reading import read_models

        def load_database_entry(read_entry: Callable[[], tuple[str, bytes]]) -> Iterator[Loaded]:
            name, data = read_entry()
            graph_id = self.apply_id_pattern(name)
            models = read_models(f"{name}.fcz", data, self._parsed_settings)
            return self._load_entry(str(path), graph_id, graph_id, models, self._parsed_settings)

        return self._load_entries(path, foldcomp.iter_entries(path, span), load_database_entry)

    def _load_entries(
        self,
        path: Path,
        entries: Iterable[tuple[str, Any]],
        load: Callable[[Any], Iterator[Loaded]],
    ) -> Iterator[Loaded]:
        """Load each entry of a multi-entry file. With `skip_bad`, skip only the invalid entries."""
        with prefix_errors(str(path)):
            location = None
            for location, entry in entries:
                try:
                    with prefix_errors(location):
                        yield from list(load(entry))
                except GraphRecordError as error:
                    if not self.skip_bad or isinstance(error, UnreadableError):
                        raise
                    yield IntegrityIssue(str(path), str(error))
            if location is None:
                raise GraphRecordError("the file contains no structure. Remove it from the inputs.")

    def _load_entry(
        self,
        structure_path: str,
        name: str,
        entry: str,
        models: Iterable["AtomTable | Omitted"],
        settings: Settings,
    ) -> Iterator[Loaded]:
        from graphrecord.convert.protein.formats.ligand_files import read_ligand
        from graphrecord.convert.protein.structures import build_structures

        ligand = None
        if self.listed_chains:
            settings = replace(settings, chains=self.listed_chains)
        if settings.ligand:
            ligand_name, data = self._read_ligand_file(
                structure_path, settings.get_ligand_file_name(name)
            )
            with prefix_errors(f"its ligand {ligand_name}"):
                ligand, counts = read_ligand(ligand_name, data, settings.hydrogens)
            yield from counts
        for result in build_structures(name, entry, models, ligand, settings):
            yield result if isinstance(result, Omitted) else self.convert_structure(result)

    def _read_ligand_file(self, structure_path: str, pattern: str) -> tuple[str, bytes]:
        """Return the name and bytes of the one file that matches `pattern`."""
        files = self.read_companions(structure_path, pattern)
        if not files:
            raise GraphRecordError(
                f"its ligand {pattern}: no such file in the structure's directory. In --ligand, "
                "{id} is replaced with the structure's id, which --id-pattern can shorten."
            )
        if len(files) > 1:
            raise GraphRecordError(
                f"its ligand {pattern}: matches {len(files):,} files, such as "
                f"{' and '.join(list(files)[:2])}. Pass a --ligand pattern that matches one."
            )
        return files.popitem()


def _is_foldcomp(path: Path | Entry) -> bool:
    with path.open("rb") as stream:
        return stream.read(len(file_types.FOLDCOMP_MAGIC)) == file_types.FOLDCOMP_MAGIC
