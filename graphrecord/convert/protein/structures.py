"""Splits a model into the structures that become graphs: by chain, and by ligand pocket."""

import contextlib
import functools
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from graphrecord.convert.protein import omissions
from graphrecord.convert.protein.accounting import AtomAccounting
from graphrecord.convert.protein.atoms import (
    HYDROGEN,
    AtomTable,
    Floats,
    Header,
    Indices,
    Mask,
    group_rows,
    match_names,
)
from graphrecord.convert.protein.chains import Chain
from graphrecord.convert.protein.duplicate_ligands import remove_duplicate_ligand
from graphrecord.convert.protein.formats.ligand_files import Ligand
from graphrecord.convert.protein.names import LIGAND
from graphrecord.convert.protein.partners import Components, PartnerClassifier
from graphrecord.convert.protein.residue_atoms import (
    NO_ATOMS,
    Atoms,
    extract_residue_atoms,
)
from graphrecord.convert.protein.residues import BACKBONE_ATOMS, Residues, extract_protein_residues
from graphrecord.convert.protein.settings import Settings
from graphrecord.convert.source import Omitted
from graphrecord.errors import GraphRecordError, prefix_errors
from graphrecord.model.arrays import expand_ranges

_CONTACT_DISTANCE = 5.0  # Å between heavy atoms


@dataclass(frozen=True)
class Structure:
    """The selected part of one model, with one conformer for each residue.

    `read_structures` returns these. docs/proteins.md lists the arrays of each attribute.
    """

    id: str
    entry: str
    header: Header
    chains: list[Chain]  # protein chains first
    residues: Residues
    atoms: Atoms  # empty unless the settings need atoms
    components: Components  # selected by --keep
    partner_atoms: Atoms  # `residue` is a row index into `components`
    ligand: Ligand | None  # from the --ligand file

    @property
    def chain_names(self) -> list[str]:
        return [chain.name for chain in self.chains]


def build_structures(
    name: str,
    entry: str,
    models: Iterable[AtomTable | Omitted],
    ligand: Ligand | None,
    settings: Settings,
) -> Iterator[Structure | Omitted]:
    """Yield the structures of `models`, with ids that start with `name`."""
    for model_number, table in enumerate(models, 1):
        if isinstance(table, Omitted):
            yield table
            continue
        with (
            prefix_errors(f"model {model_number}")
            if settings.per_model
            else contextlib.nullcontext()
        ):
            graph_id = name + (f"_model{model_number}" if settings.per_model else "")
            yield from _build_model_structures(
                graph_id, entry, table, ligand, settings, model_number == 1
            )


def _build_model_structures(
    graph_id: str,
    entry: str,
    table: AtomTable,
    ligand: Ligand | None,
    settings: Settings,
    is_first_model: bool,
) -> Iterator[Structure | Omitted]:
    if ligand:
        table = remove_duplicate_ligand(table, ligand)
    accounting = AtomAccounting(table)
    residues, chains, selection = extract_protein_residues(table)
    partners = PartnerClassifier(selection, accounting)
    components, partner_atoms, chains = partners.select_components(settings, residues, chains)
    if not len(residues.type):
        _require_nucleic_atoms(partners, components, settings)
    has_atoms = settings.needs_atoms and len(residues.type)
    structure = Structure(
        id=graph_id,
        entry=entry,
        header=table.header,
        chains=chains,
        residues=residues,
        atoms=extract_residue_atoms(selection, settings.hydrogens) if has_atoms else NO_ATOMS,
        components=components,
        partner_atoms=partner_atoms,
        ligand=ligand,
    )
    if not settings.stores_side_chains:
        is_side_chain = partners.is_protein_atom & ~match_names(table.name, BACKBONE_ATOMS)
        is_side_chain[selection.backbone[selection.backbone >= 0]] = False  # an alias, such as OT1
        accounting.exclude(is_side_chain, omissions.SIDE_CHAIN)

    # The stages are lazy, so the rows that pass each are collected and counted at the end.
    rows_by_reason: dict[str, list[Indices]] = {}

    def record_rows(structures: Iterable[Structure], reason: str) -> Iterator[Structure]:
        rows = rows_by_reason[reason] = []

        def record(structure: Structure) -> Structure:
            rows.extend(_get_stored_rows(structure, settings))
            return structure

        return map(record, structures)

    structures: Iterable[Structure] = [structure]
    accounting.exclude_all_except(_get_stored_rows(structure, settings), omissions.CONFORMER)
    if settings.per_chain or settings.chains:
        structures = record_rows(_split_by_chain(structure, settings), omissions.OUTSIDE_CHAINS)
    if settings.pocket:
        structures = record_rows(
            _extract_pockets(structures, settings.pocket), omissions.OUTSIDE_POCKET
        )
    yield from structures
    for reason, rows in rows_by_reason.items():
        accounting.exclude_all_except(rows, reason)
    if is_first_model:
        yield from partners.count_omitted(settings)
    yield from accounting.iter_omitted()


def _get_stored_rows(structure: Structure, settings: Settings) -> list[Indices]:
    """Return the atom table rows of the atoms in the graph of `structure`."""
    residues = structure.residues
    if settings.stores_side_chains:
        return [structure.atoms.table_row, structure.partner_atoms.table_row]
    return [residues.backbone_rows[residues.backbone_mask], structure.partner_atoms.table_row]


def _require_nucleic_atoms(
    partners: PartnerClassifier, components: Components, settings: Settings
) -> None:
    if not (settings.nodes == "atoms" and components.is_nucleotide.any()):
        advice = "For its nucleic acid, pass --nodes atoms --keep nucleic."
        raise GraphRecordError(
            "contains no protein: no chain of amino acids with CA atoms. "
            + (advice if partners.has_nucleotides else "Remove the file from the inputs.")
        )


def _split_by_chain(structure: Structure, settings: Settings) -> Iterator[Structure]:
    extractor = _ChainExtractor(structure)
    labels = extractor.labels
    aliases = [
        {label, chain.name, *chain.segments}
        for label, chain in zip(labels, structure.chains, strict=False)
    ]
    for name in settings.chains:
        if not any(name in names for names in aliases):
            chain_type = (
                "protein or nucleic" if len(labels) > extractor.protein_count else "protein"
            )
            raise GraphRecordError(
                f"has no {chain_type} chain {name!r}, only {', '.join(labels[:50])}. "
                "Select other chains, or remove the file from the inputs."
            )
    selected_chains = [chain for chain, names in enumerate(aliases) if names & set(settings.chains)]
    strands = [chain for chain in selected_chains if chain >= extractor.protein_count]
    proteins = [
        chain for chain in selected_chains or range(len(labels)) if chain < extractor.protein_count
    ]
    if not proteins and settings.nodes != "atoms":
        raise GraphRecordError("none of the selected chains is a protein. Pass --nodes atoms.")
    if not settings.per_chain:
        yield extractor.extract_chains(proteins, strands)
    elif proteins:
        for chain in proteins:
            yield replace(
                extractor.extract_chains([chain], strands), id=f"{structure.id}_{labels[chain]}"
            )
    else:
        for chain in strands or range(len(labels)):
            yield replace(
                extractor.extract_chains([], [chain]), id=f"{structure.id}_{labels[chain]}"
            )


class _ChainExtractor:
    """Extracts chains from a structure. Lookups are precomputed: a capsid has many chains."""

    def __init__(self, structure: Structure) -> None:
        self._structure = structure
        self.protein_count = int(structure.residues.chain.max(initial=-1)) + 1
        self._rows_by_chain = group_rows(structure.residues.chain, self.protein_count)
        polymers = [chain.name for chain in structure.chains if chain.sequence]
        # A protein chain's label must not depend on whether nucleic acid strands are kept.
        self.labels = (
            _make_unique_labels(polymers[: self.protein_count])
            + _make_unique_labels(polymers)[self.protein_count :]
        )
        self._heavy_atom_rows = np.flatnonzero(structure.partner_atoms.element != HYDROGEN)

    @functools.cached_property
    def _tree(self) -> KDTree:
        return KDTree(self._structure.partner_atoms.pos[self._heavy_atom_rows])

    def extract_chains(self, proteins: list[int], strands: list[int]) -> Structure:
        """Return the chains `proteins` and `strands`, with the molecules in contact with them.

        If `strands` is empty, the strands in contact with `proteins` are included.
        """
        structure, components = self._structure, self._structure.components
        rows = np.sort(
            np.concatenate(
                [np.empty(0, np.intp), *(self._rows_by_chain[chain] for chain in proteins)]
            )
        )
        if not len(components.name):
            return _extract_substructure(structure, rows, rows[:0])
        in_contact = self._find_contacts(structure.atoms, rows)
        is_nucleotide = components.is_nucleotide
        selected_strands = strands or components.chain[in_contact & is_nucleotide]
        in_strand = is_nucleotide & np.isin(components.chain, selected_strands)
        in_contact |= self._find_contacts(structure.partner_atoms, np.flatnonzero(in_strand))
        return _extract_substructure(
            structure, rows, np.flatnonzero(in_strand | (in_contact & ~is_nucleotide))
        )

    def _find_contacts(self, atoms: Atoms, residues: Indices) -> Mask:
        query_tree = KDTree(_get_heavy_atom_positions(_take_residue_atoms(atoms, residues)))
        contact_atoms = query_tree.sparse_distance_matrix(
            self._tree, _CONTACT_DISTANCE, output_type="ndarray"
        )["j"]
        in_contact = np.zeros(len(self._structure.components.name), bool)
        in_contact[self._structure.partner_atoms.residue[self._heavy_atom_rows[contact_atoms]]] = (
            True
        )
        return in_contact


def _make_unique_labels(names: list[str]) -> list[str]:
    """Return `names` made unique by numbering those that are blank or duplicated."""
    counts, seen, labels = Counter(names), Counter[str](), []
    for name in names:
        seen[name] += 1
        labels.append(name if name and counts[name] == 1 else f"{name or 'chain'}.{seen[name]}")
    return labels


def _extract_pockets(substructures: Iterable[Structure], radius: float) -> Iterator[Structure]:
    """Yield the pocket of each structure, skipping those with no residue near the ligand."""
    has_pocket = has_ligand = False
    for structure in substructures:
        components = structure.components
        ligands = np.flatnonzero(components.molecule_type == LIGAND)
        ligand_pos = _get_heavy_atom_positions(
            structure.ligand or _take_residue_atoms(structure.partner_atoms, ligands)
        )
        has_ligand |= len(ligand_pos) > 0
        is_near_residue = _find_residues_within(
            structure.atoms, len(structure.residues.type), ligand_pos, radius
        )
        is_near_component = _find_residues_within(
            structure.partner_atoms, len(components.name), ligand_pos, radius
        )
        if is_near_residue.any() or (
            not len(is_near_residue) and components.is_nucleotide[is_near_component].any()
        ):
            has_pocket = True
            yield _extract_substructure(
                structure, np.flatnonzero(is_near_residue), np.flatnonzero(is_near_component)
            )
    if not has_ligand:
        raise GraphRecordError(
            "has no ligand, which --pocket requires. Remove the file from the inputs."
        )
    if not has_pocket:
        raise GraphRecordError(
            f"no residue is within {radius:g} Å of the ligand. Check that the ligand has its bound "
            "pose, or raise --pocket."
        )


def _get_heavy_atom_positions(atoms: Atoms | Ligand) -> Floats:
    pos: Floats = atoms.pos[atoms.element != HYDROGEN]
    return pos


def _find_residues_within(atoms: Atoms, residue_count: int, points: Floats, radius: float) -> Mask:
    """Mask the residues that have a heavy atom within `radius` of any of `points`."""
    upper_bound = np.nextafter(radius, np.inf)
    distance = KDTree(points).query(atoms.pos, distance_upper_bound=upper_bound)[0]
    is_near = np.zeros(residue_count, bool)
    is_near[atoms.residue[(distance <= radius) & (atoms.element != HYDROGEN)]] = True
    return is_near


def _extract_substructure(
    structure: Structure, residue_rows: Indices, component_rows: Indices
) -> Structure:
    """Return these residues and components with their atoms and chains. Rows must be sorted."""
    residues = take_rows(structure.residues, residue_rows)
    components = take_rows(structure.components, component_rows)
    residues.starts_fragment[:] |= np.diff(residue_rows, prepend=-2) > 1
    used_chains = np.union1d(residues.chain, components.chain)
    # A chain that is referenced only by a small molecule keeps only its name.
    polymers = {*residues.chain.tolist(), *components.chain[components.is_nucleotide].tolist()}
    return replace(
        structure,
        chains=[
            structure.chains[chain] if chain in polymers else Chain(structure.chains[chain].name)
            for chain in used_chains
        ],
        residues=replace(residues, chain=_reindex_values(residues.chain, used_chains)),
        atoms=_take_residue_atoms(structure.atoms, residue_rows),
        components=replace(components, chain=_reindex_values(components.chain, used_chains)),
        partner_atoms=_take_residue_atoms(structure.partner_atoms, component_rows),
    )


def _take_residue_atoms(atoms: Atoms, residues: Indices) -> Atoms:
    if not len(atoms.residue):
        return atoms
    # Match the dtype, or searchsorted would convert all of `atoms.residue` for each chain.
    keys = residues.astype(atoms.residue.dtype)
    starts, stops = np.searchsorted(atoms.residue, keys), np.searchsorted(atoms.residue, keys + 1)
    counts = stops - starts
    selected_atoms = take_rows(atoms, expand_ranges(starts, counts))
    return replace(
        selected_atoms, residue=np.repeat(np.arange(len(residues), dtype=np.int32), counts)
    )


def _reindex_values(values: NDArray[np.int32], kept_values: NDArray[Any]) -> NDArray[np.int32]:
    return np.searchsorted(kept_values, values).astype(np.int32)


def take_rows[Table: (Residues, Atoms, Components)](table: Table, rows: Indices) -> Table:
    return replace(table, **{name: column[rows] for name, column in vars(table).items()})


def concatenate_tables[Table: (Residues, Atoms, Components)](first: Table, second: Table) -> Table:
    """Return the rows of `first` followed by the rows of `second`."""
    columns = zip(vars(first).items(), vars(second).values(), strict=True)
    return replace(
        first, **{name: np.concatenate([left, right]) for (name, left), right in columns}
    )
