"""Each heavy atom of a real file is stored once or counted in the summary, checked with gemmi."""

import gzip
import re

import gemmi
import numpy as np
import pytest
from biotite.structure.io import pdbx
from scipy.spatial import KDTree

from graphrecord import GraphRecordError, Reader, convert_files

ALL_PARTNERS = "ligands,ions,nucleic,water"
OPTION_SETS = [
    {"lean": True},
    {"lean": True, "keep": "ions,water", "per_chain": True},
    {"nodes": "atoms", "keep": ALL_PARTNERS, "hydrogens": True},
    {"lean": True, "all_atoms": True, "keep": "ligands,nucleic", "chains": "A"},
    {"nodes": "atoms", "keep": "ligands,water", "pocket": 6, "per_chain": True},
    {"lean": True, "per_model": True},
    {"lean": True, "assembly": 1},
    {"lean": True, "assembly": 2},
    {"lean": True, "all_atoms": True, "assembly": 1, "keep": "ions"},
]
INAPPLICABLE = re.compile("no protein|has no (assembly|ligand|protein)|none of the selected")


def read_with_gemmi(path):
    if ".bcif" not in path.name:
        return gemmi.read_structure(str(path))
    with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
        binary_block = pdbx.BinaryCIFFile.read(file).block
    block = gemmi.cif.Block("structure")
    for name in {
        "atom_site",
        "pdbx_struct_assembly",
        "pdbx_struct_assembly_gen",
        "pdbx_struct_oper_list",
    } & set(binary_block):
        columns = {tag: column.as_array(str).tolist() for tag, column in binary_block[name].items()}
        for values in columns.values():
            values[:] = [None if value in ("", ".", "?") else value for value in values]
        block.set_mmcif_category(f"_{name}.", columns)
    return gemmi.make_structure_from_block(block)


def get_heavy_atom_positions(structure, options):
    """Return the positions in each converted model, and the count of atoms outside the assembly."""
    structure = structure.clone()
    structure.remove_hydrogens()
    models, unused_count = list(structure)[: None if "per_model" in options else 1], 0
    if "assembly" in options:
        (assembly,) = (a for a in structure.assemblies if a.name == str(options["assembly"]))
        chains = {name for generator in assembly.generators for name in generator.chains}
        subchains = {name for generator in assembly.generators for name in generator.subchains}
        unused_count = sum(
            site.chain.name not in chains and site.residue.subchain not in subchains
            for site in models[0].all()
        )
        models = [gemmi.make_assembly(assembly, models[0], gemmi.HowToNameCopiedChain.Dup)]
    return [np.array([site.atom.pos.tolist() for site in m.all()]) for m in models], unused_count


def get_stored_positions(graph):
    names = graph.keys()
    prefixes = [prefix for prefix in ("", "atom_", "partner_") if f"{prefix}element" in names]
    parts = [graph[f"{prefix}pos"][graph[f"{prefix}element"] > 1] for prefix in prefixes]
    if "backbone" in names and "atom_" not in prefixes:
        parts.append(graph["backbone"][graph["backbone_mask"]])
    return np.vstack(parts)


def assert_atoms_are_accounted_for(path, structure, options, output):
    summary = convert_files(path, output, workers=1, overwrite=True, **options)
    models, unused_count = get_heavy_atom_positions(structure, options)
    trees, stored_atoms = list(map(KDTree, models)), set()
    for graph in Reader(output):
        model = int(graph["id"].rpartition("_model")[2]) - 1 if "per_model" in options else 0
        distance, rows = trees[model].query(get_stored_positions(graph))
        assert distance.max() < 0.01, (path.name, options)
        assert len(set(rows.tolist())) == len(rows), (path.name, options)
        stored_atoms.update((model, row) for row in rows.tolist())
    assert (
        len(stored_atoms) + summary.omitted_atoms.total() == sum(map(len, models)) + unused_count
    ), (path.name, options, summary.omitted_atoms)
    assert summary.omitted_atoms["outside the assembly"] == unused_count
    return summary


@pytest.fixture(scope="module")
def structures(shared_data):
    paths = [*shared_data.glob("structures/*"), *shared_data.glob("training/pdbbind/*/*.pdb")]
    assert len(paths) >= 40
    return {path: read_with_gemmi(path) for path in sorted(paths)}


@pytest.mark.parametrize("options", OPTION_SETS, ids=str)
def test_each_heavy_atom_is_stored_once_or_counted(structures, tmp_path, options):
    converted_count = 0
    for path, structure in structures.items():
        try:
            assert_atoms_are_accounted_for(path, structure, options, tmp_path / "out")
            converted_count += 1
        except GraphRecordError as error:
            if not INAPPLICABLE.search(str(error)):
                raise
    assert converted_count >= (1 if options.get("assembly") == 2 else 10)


@pytest.mark.parametrize("extension", ["pdb", "cif"])
def test_counts_have_the_reasons_that_gemmi_implies(shared_data, tmp_path, extension):
    path = shared_data / "structures" / f"biotite_5ugo.{extension}"
    structure = read_with_gemmi(path)
    structure.remove_hydrogens()
    sites = [
        (gemmi.find_tabulated_residue(s.residue.name), s.atom.name) for s in structure[0].all()
    ]
    summary = assert_atoms_are_accounted_for(path, structure, {"lean": True}, tmp_path / "out")
    counts = summary.omitted_atoms
    assert counts["in water (--keep water)"] == sum(info.is_water() for info, _ in sites) > 0
    assert counts["in nucleic acids (--keep nucleic)"] == sum(i.is_nucleic_acid() for i, _ in sites)
    assert counts["in side chains (--all-atoms)"] == sum(
        info.is_amino_acid() and name not in ("N", "CA", "C", "O") for info, name in sites
    )
    assert any(note.startswith("Heavy atoms not stored: ") for note in summary.iter_notes())
