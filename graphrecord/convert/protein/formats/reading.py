"""Reads a structure file of any format into an atom table for each model."""

import codecs
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import PurePath

import gemmi
import numpy as np

from graphrecord.convert.protein import omissions
from graphrecord.convert.protein.atoms import (
    HYDROGEN,
    AtomTable,
    Header,
    Indices,
    Names,
    decode_name,
    find_group_starts,
    match_name,
)
from graphrecord.convert.protein.elements import UNKNOWN_ELEMENT, assign_elements
from graphrecord.convert.protein.formats import (
    INVALID_FILE_ADVICE,
    assemblies,
    binary_cif,
    confidence,
    foldcomp,
    headers,
    mmcif,
    pdb_columns,
    pdb_dialects,
)
from graphrecord.convert.protein.formats.file_types import ASSEMBLY_EXTENSIONS, detect_extension
from graphrecord.convert.protein.settings import Settings
from graphrecord.convert.source import Omitted, get_file_extension
from graphrecord.errors import GraphRecordError
from graphrecord.external.compressed import decompress

ModelParsers = Iterator[Callable[[], AtomTable]]  # A model that is only counted is never parsed.

_PDB_CONVERTERS = {
    ".pqr": pdb_dialects.convert_pqr_to_pdb,
    ".pdbqt": pdb_dialects.convert_pdbqt_to_pdb,
    ".fcz": foldcomp.convert_fcz_to_pdb,
}
_MAX_NAME_LENGTH = 7  # limit of gemmi's FlatStructure


def read_models(name: str, data: bytes, settings: Settings) -> Iterator[AtomTable | Omitted]:
    """Yield one or more atom tables.

    Side chains and water may be omitted unless `settings.needs_atoms` is true.
    """
    text, path = decompress(data).removeprefix(codecs.BOM_UTF8), PurePath(name)
    extension = get_file_extension(path) or detect_extension(text)
    if extension not in (".bcif", ".fcz") and b"\n" not in text:
        text = text.replace(b"\r", b"\n")
    try:
        if extension in (".cif", ".mmcif", ".bcif"):
            models = _iter_mmcif_models(text, extension, path.name, settings)
        elif extension in (".pdb", ".ent", *_PDB_CONVERTERS) or extension in ASSEMBLY_EXTENSIONS:
            models = _iter_pdb_models(
                _PDB_CONVERTERS.get(extension, bytes)(text), extension, path.name, settings
            )
        else:
            raise GraphRecordError(
                "the file name has no PDB, mmCIF or BinaryCIF extension. Add the extension of its "
                "format."
            )
        parse_model = None
        for parse_model in islice(models, None if settings.per_model else 1):
            yield confidence.rescale_plddt(parse_model())
        if parse_model is None:
            raise GraphRecordError(
                f"no atoms found when read as a {extension} file. {INVALID_FILE_ADVICE}"
            )
        yield Omitted("further model", sum(1 for _ in models), "--per-model")
    except (RuntimeError, ValueError) as error:
        cause = " ".join(str(error).split()).rstrip(".")
        raise GraphRecordError(
            f"cannot be read as a {extension} file: {cause}. {INVALID_FILE_ADVICE}"
        ) from error


def _iter_pdb_models(
    text: bytes, extension: str, file_name: str, settings: Settings
) -> ModelParsers:
    header_size = pdb_columns.get_header_length(text)
    header_text = b"\n" + text[:header_size]
    header = headers.parse_pdb_header(header_text.decode("latin-1"), file_name)
    is_assembly = extension in ASSEMBLY_EXTENSIONS
    if is_assembly and settings.assembly not in ("", extension.removeprefix(".pdb")):
        raise GraphRecordError(
            f"has no assembly {settings.assembly}: its extension {extension} names another "
            "assembly. Change --assembly, or remove the file from the inputs."
        )

    def build_table(*copies: list[slice]) -> AtomTable:
        """Build one model. The spans of each of `copies` are parsed as one text."""
        parts = [
            [pdb_columns.normalize_model(text, span, settings.needs_atoms) for span in spans]
            for spans in copies
        ]
        structures = [
            gemmi.read_pdb_string(
                b"TER\n".join(part.text for part in copy),
                split_chain_on_ter=any(part.splits_on_ter for part in copy),
            )
            for copy in parts
        ]
        copy_counts = None
        if settings.assembly and not is_assembly:
            assembly = assemblies.build_pdb_assembly(
                header_text, settings.assembly, structures[0][0]
            )
            table, copy_counts = _build_assembly_table(assembly, header), assembly.copy_counts
        elif len(structures) == 1:
            table = _build_atom_table(structures[0], header, _get_segment_names(structures[0][0]))
        else:
            model = gemmi.Model(1)
            for structure in structures:
                for chain in structure[0]:
                    model.add_chain(chain)
            table = _build_atom_table(_wrap_model(model), header)
        for part in (part for copy in parts for part in copy):
            table.omitted_atoms.update(_count_dropped_atoms(part, copy_counts))
        return table

    spans, trailer = pdb_columns.find_model_spans(text, header_size)
    if is_assembly and "NMR" not in header.method and spans:
        # The models are the assembly's copies.
        return iter([partial(build_table, *([span] for span in spans + trailer))])
    return (partial(build_table, [span, *trailer]) for span in spans)


def _count_dropped_atoms(
    lines: pdb_columns.NormalizedLines, copy_counts: Counter[str] | None
) -> Counter[str]:
    """Count the heavy atoms that gemmi never parsed, once for each copy in an assembly."""
    counts = Counter[str]()
    for reason, chains in lines.dropped_atoms.items():
        if copy_counts is None:
            counts[reason] = len(chains)
            continue
        for chain, count in Counter(chains.tolist()).items():
            copy_count = copy_counts[decode_name(chain).strip()]
            counts[reason if copy_count else omissions.OUTSIDE_ASSEMBLY] += count * (
                copy_count or 1
            )
    return counts


def _build_assembly_table(
    assembly: assemblies.Assembly, header: Header, positions: Indices | None = None
) -> AtomTable:
    table = _build_atom_table(_wrap_model(assembly.model), header, positions=positions)
    if assembly.unused.count_atom_sites():
        unused = _build_atom_table(_wrap_model(assembly.unused), header)
        table.omitted_atoms[omissions.OUTSIDE_ASSEMBLY] += int(
            np.count_nonzero(unused.element != HYDROGEN)
        )
    return table


def _iter_mmcif_models(
    text: bytes, extension: str, file_name: str, settings: Settings
) -> ModelParsers:
    def build_table(block: gemmi.cif.Block, header: Header, model: gemmi.Model) -> AtomTable:
        if settings.assembly:
            assembly = assemblies.build_mmcif_assembly(block, settings.assembly, model)
            table = _build_assembly_table(assembly, header, _get_sequence_positions(assembly.model))
        else:
            positions = _get_sequence_positions(model)
            table = _build_atom_table(_wrap_model(model), header, positions=positions)
        # `table.line_number` holds the serials so far.
        line_number, is_unknown = np.zeros_like(table.line_number), table.element == UNKNOWN_ELEMENT
        if extension != ".bcif" and (serials := table.line_number[is_unknown].tolist()):
            line_number[is_unknown] = mmcif.find_atom_lines(text, serials)
        return replace(table, line_number=line_number)

    read_blocks = partial((binary_cif if extension == ".bcif" else mmcif).read_blocks, text)
    categories = {*mmcif.CATEGORIES, *headers.CATEGORIES}
    categories.update(assemblies.CATEGORIES if settings.assembly else ())
    for block_index, block in enumerate(read_blocks(categories)):
        if block.find_values("_atom_site.Cartn_x") and len(
            structure := mmcif.build_structure(block)
        ):
            header = headers.parse_mmcif_header(block, structure, file_name)
            # The per-residue table is large, so it is parsed only if the B-factors lack its values.
            if header.b_factor_is_plddt and confidence.has_placeholder_b_factors(structure[0]):
                metric_block = list(read_blocks(confidence.CATEGORIES))[block_index]
                if metrics := confidence.read_local_plddt(metric_block):
                    for model in structure:
                        confidence.set_b_factors(model, metrics, len(structure) == 1)
            for model in structure:
                yield partial(build_table, block, header, model)


def _wrap_model(model: gemmi.Model) -> gemmi.Structure:
    if not model.count_atom_sites():
        raise GraphRecordError(f"its assembly references none of its chains. {INVALID_FILE_ADVICE}")
    structure = gemmi.Structure()
    structure.add_model(model)
    return structure


def _build_atom_table(
    structure: gemmi.Structure,
    header: Header,
    segment: Names | None = None,
    positions: Indices | None = None,
) -> AtomTable:
    model = structure[0]
    chain_part = np.repeat(np.arange(len(model)), [chain.count_atom_sites() for chain in model])
    chain = np.array([chain.name.encode() for chain in model])[chain_part]
    has_segments = segment is not None
    segment = np.zeros(len(chain_part), "S1") if segment is None else segment
    flat, name = _flatten_structure(structure)
    number, insertion_code = flat.resnums.copy(), flat.icodes.astype(np.uint8)
    in_polymer = flat.entity_type == gemmi.EntityType.Polymer.value
    atom_names = np.frombuffer(np.asarray(flat.atom_names).tobytes(), "S8")
    table = AtomTable(
        residue=find_group_starts(chain_part, segment, name, number, insertion_code).cumsum() - 1,
        chain_part=chain_part,
        chain=np.where(match_name(chain, b""), segment, chain) if has_segments else chain,
        segment=segment,
        residue_name=name,
        residue_number=number,
        insertion_code=insertion_code,
        sequence_position=np.full(len(chain_part), -1) if positions is None else positions,
        name=_to_upper_case(atom_names),
        element=flat.elements.astype(np.uint8),
        charge=flat.charge.astype(np.int8),
        altloc=flat.altlocs.astype(np.uint8),
        occupancy=np.where(np.isfinite(flat.occ), flat.occ, 0),
        b_factor=np.where(np.isfinite(flat.b_iso), flat.b_iso, 0),
        pos=flat.pos.copy(),
        is_hetero=flat.het_flags == ord("H"),
        in_polymer=in_polymer,
        outside_polymer=~in_polymer & (flat.entity_type != gemmi.EntityType.Unknown.value),
        line_number=flat.serials.astype(np.int32),
        header=header,
    )
    return assign_elements(table, atom_names)


def _flatten_structure(structure: gemmi.Structure) -> tuple[gemmi.FlatStructure, Names]:
    """Return the atoms as arrays, and each atom's residue name. Ids too long for gemmi are cut."""
    try:
        flat = gemmi.FlatStructure(structure)
    except RuntimeError:
        names = []
        for chain in structure[0]:
            chain.name = ""
            for residue in chain:
                names += [residue.name.upper().encode()] * len(residue)
                residue.name = residue.subchain = residue.entity_id = ""
                for atom in residue:
                    atom.name = atom.name[:_MAX_NAME_LENGTH]
        return gemmi.FlatStructure(structure), np.array(names)
    return flat, _to_upper_case(flat.residue_names)


def _get_segment_names(model: gemmi.Model) -> Names | None:
    """Return each atom's segment name, which FlatStructure lacks.

    Most files have no segments; for those, skip the residue loop and return None.
    """
    if not any(chain[0].segment or chain[-1].segment for chain in model if len(chain)):
        return None
    residues = [residue for chain in model for residue in chain]
    return np.repeat([residue.segment.encode() for residue in residues], list(map(len, residues)))


def _get_sequence_positions(model: gemmi.Model) -> Indices:
    residues = [residue for chain in model for residue in chain]
    numbers = np.array([residue.label_seq or 0 for residue in residues], np.intp)
    return np.repeat(numbers - 1, list(map(len, residues)))


def _to_upper_case(characters: object) -> Names:
    return np.frombuffer(np.asarray(characters).tobytes().upper(), "S8")
