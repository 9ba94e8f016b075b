"""Builds a gemmi structure from rows, with no Python loop over the atoms."""

import functools
import itertools
import string
from collections.abc import Callable, Iterator

import gemmi
import numpy as np

from graphrecord.convert.protein import names
from graphrecord.convert.protein.atoms import decode_name, find_group_starts, match_names
from graphrecord.convert.protein.writing.rows import STANDARD_NAMES, Model, ResidueRows
from graphrecord.model.arrays import Array

_STANDARD_MONOMERS = (*names.RESIDUE_TYPES, *names.NUCLEOTIDES)
_POLYMER_TYPES = {
    names.PROTEIN: gemmi.PolymerType.PeptideL,
    names.DNA: gemmi.PolymerType.Dna,
    names.RNA: gemmi.PolymerType.Rna,
}
_ENTITY_TYPES = np.array(
    [
        *[gemmi.EntityType.Polymer.value] * len(_POLYMER_TYPES),
        *[gemmi.EntityType.NonPolymer.value] * 2,
        gemmi.EntityType.Water.value,
    ]
)  # by molecule type
_MONOMERS = np.full((len(_POLYMER_TYPES), 256), b"UNK", "S8")  # by molecule type and ASCII letter
_MONOMERS[names.PROTEIN, list(names.LETTERS.encode())] = STANDARD_NAMES
_MONOMERS[names.DNA, list(b"acgtuin")] = [f"D{base}" for base in "ACGTUIN"]
_MONOMERS[names.RNA, list(b"acgtuin")] = list("ACGTUIN")
_MONOMER_STRINGS = _MONOMERS.astype(str).astype(object)
# gemmi searches the models, chains and residues linearly for each atom that it adds. The atoms are
# therefore added to temporary chains and models of this size, and then joined into the real chains.
_BLOCK_SIZE = 32


def build_structure(model: Model, chain_names: list[str], has_labels: bool) -> gemmi.Structure:
    """`has_labels` is whether to assign label_asym_id and label_seq_id, which only mmCIF has."""
    residues = model.residues
    subchain, entities = _build_entities(model)
    is_polymer = residues.molecule_type <= names.RNA
    is_standard = is_polymer & match_names(residues.name, _STANDARD_MONOMERS)
    # A slice of a chain does not keep its structure alive, so `blocks` must outlive this list.
    blocks = _build_blocks(model, is_standard)
    gemmi_residues = [residue for part in blocks for chain in part for residue in chain[:]]
    if has_labels:
        numbers = ((residues.sequence_position + 1) * is_polymer).tolist()
        for residue, label, number in zip(gemmi_residues, subchain.tolist(), numbers, strict=True):
            residue.subchain, residue.label_seq = label, number or None
    else:  # gemmi finds a chain's sequence for SEQRES by the subchain of its first residue.
        for row in np.flatnonzero(find_group_starts(residues.chain, is_polymer)).tolist():
            gemmi_residues[row].subchain = subchain[row]

    structure = gemmi.Structure()
    structure.name = "".join(c if c.isascii() and c.isalnum() else "_" for c in model.name) or "_"
    gemmi_model = structure.add_model(gemmi.Model(1))
    bounds = [*np.flatnonzero(find_group_starts(residues.chain)).tolist(), len(gemmi_residues)]
    for start, stop in itertools.pairwise(bounds):
        chain = gemmi_model.add_chain(gemmi.Chain(chain_names[residues.chain[start]]))
        chain.append_residues(gemmi_residues[start:stop])
    for entity in entities:
        structure.entities.append(entity)
    modified_residues = []
    for row in np.flatnonzero(is_polymer & ~is_standard).tolist():
        if parent := _get_parent_name(model, row):
            entry = gemmi.ModRes()
            entry.chain_name = chain_names[residues.chain[row]]
            entry.res_id, entry.parent_comp_id = gemmi_residues[row], parent
            modified_residues.append(entry)
    structure.mod_residues = modified_residues
    return structure


@functools.lru_cache(maxsize=4096)
def _get_template(name: bytes, atom_names: bytes) -> gemmi.Residue:
    """Return a residue that has only its names. `atom_names` is a buffer of S8 values."""
    residue, atom = gemmi.Residue(), gemmi.Atom()
    residue.name = decode_name(name)
    for atom_name in np.frombuffer(atom_names, "S8").tolist():
        atom.name = decode_name(atom_name)
        residue.add_atom(atom)
    return residue


def _build_blocks(model: Model, is_standard: Array) -> gemmi.Structure:
    """Return the residues, in order, in temporary models and chains.

    The names are copied from templates, because FlatStructure can set only numeric columns.
    """
    residues, atoms = model.residues, model.atoms
    buffer, atom_counts = atoms.name.tobytes(), np.bincount(atoms.residue)
    ends = (atom_counts.cumsum() * atoms.name.itemsize).tolist()
    atom_names = map(buffer.__getitem__, map(slice, [0, *ends], ends))
    templates = list(map(_get_template, residues.name.tolist(), atom_names))

    # Numbers increase within a block, so that gemmi cannot merge two residues with the same number.
    key = residues.number.astype(np.int64) * 256 + residues.insertion_code
    starts_block = np.ones(len(key), bool)
    starts_block[1:] = key[1:] <= key[:-1]
    starts_block[::_BLOCK_SIZE] = True
    blocks = gemmi.Structure()
    blocks_model = blocks.add_model(gemmi.Model(1))
    bounds = itertools.pairwise([*np.flatnonzero(starts_block).tolist(), len(key)])
    for index, (start, stop) in enumerate(bounds):
        chain = blocks_model.add_chain(gemmi.Chain(str(index % _BLOCK_SIZE)))
        chain.append_residues(templates[start:stop])

    flat = gemmi.FlatStructure(blocks)
    for column, values in (
        (flat.model_num, (starts_block.cumsum() - 1) // _BLOCK_SIZE),
        (flat.resnums, residues.number),
        (flat.icodes, residues.insertion_code),
        (flat.het_flags, np.where(is_standard, ord("A"), ord("H"))),
        (flat.entity_type, _ENTITY_TYPES[residues.molecule_type]),
    ):
        column[:] = values.repeat(atom_counts)
    flat.elements[:], flat.charge[:], flat.occ[:] = atoms.element, atoms.charge, 1
    # Unrounded, gemmi would write the float32 11.104 as 11.1040001.
    flat.pos[:] = atoms.pos.astype(np.float64).round(3)
    flat.b_iso[:] = atoms.b_factor.astype(np.float64).round(3)
    return flat.generate_structure()


def _generate_labels() -> Iterator[str]:
    """Yield A to Z, then AA, AB and so on."""
    for length in itertools.count(1):
        yield from map("".join, itertools.product(string.ascii_uppercase, repeat=length))


def _build_entities(model: Model) -> tuple[Array, list[gemmi.Entity]]:
    """Return each residue's subchain (label_asym_id), and the entities."""
    residues, labels = model.residues, _generate_labels()
    subchain = np.empty(len(residues.name), object)
    entities: dict[object, gemmi.Entity] = {}
    subchains: dict[object, list[str]] = {}
    used_ids: set[str] = set()

    def add_subchain(key: object, rows: Array | int, entity_number: int = 0) -> gemmi.Entity:
        subchain[rows] = label = next(labels)
        if key not in entities:
            # Like gemmi, name an entity without a number after its first subchain.
            is_numbered = entity_number > 0 and str(entity_number) not in used_ids
            entity = entities[key] = gemmi.Entity(str(entity_number) if is_numbered else label)
            molecule_type = residues.molecule_type[rows].max()
            entity.entity_type = gemmi.EntityType(_ENTITY_TYPES[molecule_type])
            entity.polymer_type = _POLYMER_TYPES.get(molecule_type, gemmi.PolymerType.Unknown)
            used_ids.add(entity.name)
        subchains.setdefault(key, []).append(label)
        return entities[key]

    for chain_index, rows in _group_by_chain(residues, residues.molecule_type <= names.RNA):
        chain = model.chains[chain_index]
        key = (chain.entity, chain.sequence) if chain.sequence else chain_index
        is_new = key not in entities
        entity = add_subchain(key, rows, chain.entity)
        if is_new:
            entity.full_sequence = _build_full_sequence(chain.sequence, residues, rows)
    is_water = residues.molecule_type == names.WATER
    offset = max(chain.entity for chain in model.chains) + 1 - len(entities)
    for row in np.flatnonzero((residues.molecule_type > names.RNA) & ~is_water).tolist():
        add_subchain(residues.name[row], row, offset + len(entities))
    for _, rows in _group_by_chain(residues, is_water):
        add_subchain("water", rows, offset + len(entities))
    for entity, entity_subchains in zip(entities.values(), subchains.values(), strict=True):
        entity.subchains = entity_subchains
    return subchain, list(entities.values())


def _group_by_chain(residues: ResidueRows, is_selected: Array) -> Iterator[tuple[int, Array]]:
    rows = np.flatnonzero(is_selected)
    rows = rows[residues.chain[rows].argsort(kind="stable")]
    starts = np.flatnonzero(find_group_starts(residues.chain[rows])).tolist()
    for start, stop in itertools.pairwise([*starts, len(rows)]):
        yield int(residues.chain[rows[start]]), rows[start:stop]


def _build_full_sequence(letters: str, residues: ResidueRows, rows: Array) -> list[str]:
    """Return the residue names of a chain's sequence, with the names of its residues `rows`."""
    codes, molecule_type = (
        np.frombuffer(letters.encode(), np.uint8),
        residues.molecule_type[rows[0]],
    )
    sequence = _MONOMER_STRINGS[molecule_type].take(codes)
    position = residues.sequence_position[rows]
    if position.min() >= 0 and position.max() < len(codes):
        is_modified = _MONOMERS[molecule_type].take(codes[position]) != residues.name[rows]
        sequence[position[is_modified]] = list(map(decode_name, residues.name[rows[is_modified]]))
    return sequence.tolist()  # type: ignore[no-any-return]


def _get_parent_name(model: Model, row: int) -> str:
    """Return the standard parent of the modified residue `row`, or "" if it is unknown."""
    residues = model.residues
    molecule_type, position = residues.molecule_type[row], residues.sequence_position[row]
    if molecule_type == names.PROTEIN:
        letter = names.LETTERS[residues.type[row]]
    else:
        letter = model.chains[residues.chain[row]].sequence[position : position + 1]
    return "" if letter in ("", "n", "X") else _MONOMER_STRINGS[molecule_type, ord(letter)]


def make_chain_names_unique(
    model: Model, generate_names: Callable[[str], Iterator[str]]
) -> list[str]:
    """Rename each chain whose name an earlier one has, such as an assembly's further copies.

    Other programs would merge them. `generate_names` yields the candidates for a repeated name.
    """
    chain_names = [chain.name for chain in model.chains]
    reserved, seen = set(chain_names), set()
    for index in model.chain_indices:
        if (name := chain_names[index]) in seen:
            chain_names[index] = next(n for n in generate_names(name) if n not in reserved)
            reserved.add(chain_names[index])
        seen.add(name)
    return chain_names
