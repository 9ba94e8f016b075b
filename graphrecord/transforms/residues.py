"""Transforms that use residue types: node features and point mutations."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from graphrecord.errors import GraphRecordError, validate_choice
from graphrecord.model.arrays import Array
from graphrecord.model.atom_layouts import MAIN_CHAIN_ATOMS
from graphrecord.model.derivations import ANGLE_FEATURES, ANGLE_SOURCES, Change
from graphrecord.model.roles import get_sequence_set, has_backbone
from graphrecord.model.schema import FieldSpec, Schema
from graphrecord.transforms import derived
from graphrecord.transforms.base import Transform
from graphrecord.transforms.crops import keep_members
from graphrecord.transforms.vectors import get_position_sources
from graphrecord.transforms.workspace import Workspace

_RESIDUE_NAMES = (
    "ALA CYS ASP GLU PHE GLY HIS ILE LYS LEU MET ASN PRO GLN ARG SER THR VAL TRP TYR UNK"
)
_NAME_OF_LETTER = dict(zip("ACDEFGHIKLMNPQRSTVWYX", _RESIDUE_NAMES.split(), strict=True))
# Wild type, chain, number, insertion code and new type. The chain and the code are optional.
_MUTATION = re.compile(r"([A-Z])([A-Z]*)(-?[0-9]{1,9})([A-Z]?)([A-Z])", re.IGNORECASE | re.ASCII)
_SEPARATORS = re.compile(r"[\s:,;/+]+")
_NUMBER_FIELDS = {"sequence": "sequence_position", "author": "residue_number"}


@dataclass(frozen=True)
class ResidueFeatures(Transform):
    """Compute the node features `x` of a residue graph.

    `x` has the one-hot residue type if `sequence` is true, followed by the sine and cosine of the
    backbone angles phi, psi and omega.
    """

    sequence: bool = True

    stream_name = "ResidueFeatures"
    checkpoint_format = "ResidueFeatures(sequence={0.sequence!r})"

    def __post_init__(self) -> None:
        validate_choice("sequence", self.sequence, (False, True))
        object.__setattr__(self, "sequence", bool(self.sequence))

    @property
    def output_fields(self) -> tuple[str, ...]:
        return "pos", "x"

    def get_input_fields(self, schema: Schema) -> Iterable[str]:
        return [*get_position_sources(schema), *ANGLE_SOURCES, "residue_type"]

    def apply(self, workspace: Workspace, keys: Array) -> None:
        if not has_backbone(workspace.schema) or (
            self.sequence and "residue_type" not in workspace
        ):
            raise GraphRecordError(
                f"{self!r} needs the converter's residue graphs, with 'backbone', 'backbone_mask' "
                f"and 'residue_type'. These graphs have the fields {list(workspace.schema)}."
            )
        derived.add_pos(workspace)
        types = workspace.schema["residue_type"].vocabulary if self.sequence else ()
        labels = (*types, *ANGLE_FEATURES)
        spec = FieldSpec("x", "float32", ("node", len(labels)), vocabulary=labels)
        derived.add_derived_field(workspace, spec)
        derived.update_stale_fields(workspace, ["x"])  # A later rigid move would change rounding.


@dataclass(frozen=True)
class Mutate(Transform):
    """Apply point mutations, such as `A24G` or `V39T:D40N`, to the residue types.

    `field` names the string field that lists each graph's mutations. With `numbering="sequence"`,
    residues are numbered from 1 along the chain's full sequence, including unmodelled residues.
    With `numbering="author"`, they have the residue numbers of the structure file.
    """

    field: str
    numbering: str = "sequence"

    stream_name = "Mutate"
    checkpoint_format = "Mutate(field={0.field!r}, numbering={0.numbering!r})"

    def __post_init__(self) -> None:
        validate_choice("numbering", self.numbering, tuple(_NUMBER_FIELDS))

    def get_input_fields(self, schema: Schema) -> Iterable[str]:
        location_fields = "chain", "chain_name", "insertion_code", *_NUMBER_FIELDS.values()
        return [
            self.field,
            "id",
            "residue_type",
            *location_fields,
            *derived.get_source_fields(schema, Change.MUTATION),
            "residue",
            "atom_residue",
            "atom_type",
        ]

    def apply(self, workspace: Workspace, keys: Array) -> None:
        self._check_fields(workspace.schema)
        residue_set = workspace.schema["residue_type"].sets[0]
        changes: dict[int, tuple[int, str]] = {}  # residue_type row -> (graph index, new letter)
        for graph_index, (start, end) in enumerate(
            pairwise(workspace.get_offsets(residue_set).tolist())
        ):
            mutation_list = workspace[self.field][graph_index]
            try:
                for row, letter in self._parse_mutations(
                    workspace, graph_index, slice(start, end), mutation_list
                ).items():
                    changes[row] = graph_index, letter
            except GraphRecordError as error:
                raise workspace.make_error(
                    graph_index, f"{self.field} {mutation_list!r}: {error}"
                ) from None
        derived.record_change(workspace, Change.MUTATION)
        if changes:
            _update_sequences(workspace, residue_set, changes)
            _update_residue_types(
                workspace, residue_set, {row: letter for row, (_, letter) in changes.items()}
            )

    def _check_fields(self, schema: Schema) -> None:
        schema.select([self.field, "residue_type"])  # Raises an error that names a missing field.
        if schema[self.field][1:3] != ("str", ()):
            raise GraphRecordError(
                f"Field {self.field!r} is {schema[self.field]}, but mutations must be one string "
                "for each graph, such as 'V39T:D40N'."
            )
        if not set(_NAME_OF_LETTER.values()) <= set(schema["residue_type"].vocabulary):
            raise GraphRecordError(
                f"{self!r} needs residue_type to have the vocabulary {_RESIDUE_NAMES}."
            )
        if _NUMBER_FIELDS[self.numbering] not in schema:
            raise GraphRecordError(
                f"{self!r} needs the field {_NUMBER_FIELDS[self.numbering]!r}. Convert the "
                'structures again, or pass numbering="author" for the numbers of their files.'
            )

    def _parse_mutations(
        self, workspace: Workspace, graph_index: int, rows: slice, mutation_list: str
    ) -> dict[int, str]:
        """Return the new one-letter code for each row of residue_type that changes."""
        mutations = [
            part for part in _SEPARATORS.split(mutation_list) if part and part.upper() != "WT"
        ]
        letters, wild_types = {}, {}
        for mutation in mutations:
            match = _MUTATION.fullmatch(mutation)
            if not match or not {match[1].upper(), match[5].upper()} <= _NAME_OF_LETTER.keys():
                raise GraphRecordError(
                    f"{mutation!r} is not a substitution such as A24G, or AB24G in chain B."
                )
            for row in self._resolve_mutation(workspace, graph_index, rows, match):
                if row in letters:
                    raise GraphRecordError(f"residue {match[3]} is mutated twice.")
                letters[row], wild_types[row] = match[5].upper(), match[1].upper()
        return {row: letter for row, letter in letters.items() if letter != wild_types[row]}

    def _resolve_mutation(
        self, workspace: Workspace, graph_index: int, rows: slice, match: re.Match[str]
    ) -> list[int]:
        """Return the mutated residue's row in each copy of its chain. Checks the wild type."""
        wild_type, chain, number, insertion_code, _ = match.groups()
        expected = _NAME_OF_LETTER[wild_type.upper()]
        names = workspace.schema["residue_type"].vocabulary
        matching_rows = _find_residue_rows(workspace, graph_index, rows, self.numbering, match)
        residue = f"residue {number}{insertion_code}" + (f" of chain {chain}" if chain else "")
        if (
            len(matching_rows) > 1
            and len({_get_chain_name(workspace, graph_index, row) for row in matching_rows}) > 1
        ):
            raise GraphRecordError(
                f"{len(matching_rows)} chains have a {residue}. Name one, as in AB24G for chain "
                "B, or convert with --per-chain."
            )
        mismatched_types = sorted(
            {names[workspace["residue_type"][row]] for row in matching_rows} - {expected}
        )
        if matching_rows and not mismatched_types:
            return matching_rows
        cause = (
            f"{residue} is {mismatched_types[0]}, not {expected}"
            if matching_rows
            else f"there is no {residue}"
        )
        (other_numbering,) = _NUMBER_FIELDS.keys() - {self.numbering}
        other_rows = (
            _find_residue_rows(workspace, graph_index, rows, other_numbering, match)
            if _NUMBER_FIELDS[other_numbering] in workspace
            else []
        )
        if {names[workspace["residue_type"][row]] for row in other_rows} == {expected}:
            advice = f'It is {expected} with numbering="{other_numbering}".'
        elif matching_rows:
            advice = "Check the row, and that it belongs to this structure."
        else:
            advice = "Exclude variants of unmodelled residues, and put Mutate before any crop."
        raise GraphRecordError(f"{cause} in the {self.numbering} numbering. {advice}")


def _find_residue_rows(
    workspace: Workspace, graph_index: int, rows: slice, numbering: str, match: re.Match[str]
) -> list[int]:
    """Return one graph's residue rows that match a mutation's chain, number and insertion code."""
    _, chain, number, insertion_code, _ = match.groups()
    is_author = numbering == "author"
    stored_number = int(number) - (not is_author)
    # -1 marks a ligand, which has no position.
    if not is_author and (stored_number < 0 or insertion_code):
        return []
    matching_rows: list[int] = (
        rows.start + (workspace[_NUMBER_FIELDS[numbering]][rows] == stored_number).nonzero()[0]
    ).tolist()
    if is_author and "insertion_code" in workspace:
        codes = workspace.schema["insertion_code"].vocabulary
        matching_rows = [
            row
            for row in matching_rows
            if codes[workspace["insertion_code"][row]].upper() == insertion_code.upper()
        ]
    if chain:
        matching_rows = [
            row for row in matching_rows if _get_chain_name(workspace, graph_index, row) == chain
        ]
    if len(matching_rows) > 1:  # Ligands and nucleotides have numbers too.
        unknown = workspace.schema["residue_type"].vocabulary.index("UNK")
        matching_rows = [
            row for row in matching_rows if workspace["residue_type"][row] != unknown
        ] or matching_rows
    return matching_rows


def _get_chain_name(workspace: Workspace, graph_index: int, row: int) -> str:
    if "chain" not in workspace or "chain_name" not in workspace:
        raise GraphRecordError(
            "the chains cannot be distinguished without the fields 'chain' and 'chain_name'."
        )
    return str(workspace["chain_name"][graph_index][workspace["chain"][row]])


def _update_sequences(
    workspace: Workspace, residue_set: str, changes: dict[int, tuple[int, str]]
) -> None:
    def replace_letter(sequence: str, index: int, letter: str) -> str:
        return f"{sequence[:index]}{letter}{sequence[index + 1 :]}"

    starts = workspace.get_offsets(residue_set).tolist()
    if "component_name" in workspace and workspace.schema["component_name"].sets == (residue_set,):
        components = [list(graph_values) for graph_values in workspace["component_name"]]
        for row, (graph_index, letter) in changes.items():
            components[graph_index][row - starts[graph_index]] = _NAME_OF_LETTER[letter]
        workspace.values["component_name"] = components
    if get_sequence_set(workspace.schema) == residue_set:
        sequences = list(workspace["sequence"])
        for row, (graph_index, letter) in changes.items():
            sequences[graph_index] = replace_letter(
                sequences[graph_index], row - starts[graph_index], letter
            )
        workspace.values["sequence"] = sequences
    if "chain_sequence" in workspace and "sequence_position" in workspace and "chain" in workspace:
        chains = [list(graph_values) for graph_values in workspace["chain_sequence"]]
        for row, (graph_index, letter) in changes.items():
            chain, index = workspace["chain"][row], workspace["sequence_position"][row]
            chains[graph_index][chain] = replace_letter(chains[graph_index][chain], index, letter)
        workspace.values["chain_sequence"] = chains
    else:
        workspace.remove_fields("chain_sequence")


def _update_residue_types(workspace: Workspace, residue_set: str, letters: dict[int, str]) -> None:
    """Update residue_type, and drop the old side chains."""
    schema, rows = workspace.schema, np.array(list(letters))
    names = schema["residue_type"].vocabulary
    types = workspace.copy_column("residue_type")
    types[rows] = [names.index(_NAME_OF_LETTER[letter]) for letter in letters.values()]
    is_changed = np.zeros(len(types), bool)
    is_changed[rows] = True
    # For each set, the residue index of each of its members.
    residue_indices_by_set = {residue_set: np.arange(len(types))} | {
        spec.sets[0]: workspace.get_global_indices(spec.name)
        for spec in schema.fields
        if spec.name in ("residue", "atom_residue") and spec.into == (residue_set,) and spec.sets
    }
    if (
        "atom_type" in workspace
        and (atom_set := schema["atom_type"].sets[0]) in residue_indices_by_set
    ):
        in_main_chain = np.isin(schema["atom_type"].vocabulary, MAIN_CHAIN_ATOMS)[
            workspace["atom_type"]
        ]
        keep_members(
            workspace,
            np.flatnonzero(in_main_chain | ~is_changed[residue_indices_by_set[atom_set]]),
            atom_set,
        )
