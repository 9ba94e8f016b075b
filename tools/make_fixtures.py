"""Generates everything in fixtures/: synthetic proteins with ideal geometry, and the golden files.

Usage: python -m tools.make_fixtures [DIRECTORY]
"""

import argparse
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import gemmi
import numpy as np
from numpy.typing import ArrayLike, NDArray

from tools import golden_files

Point = NDArray[np.float64]
PhiPsi = tuple[float, float]

HELIX, STRAND, POLYPROLINE = (-57.0, -47.0), (-116.0, 134.0), (-75.0, 145.0)
HAIRPIN = [STRAND] * 5 + [(75.0, 42.0), (78.0, 26.0)] + [STRAND] * 5
LOOP = [(-70.0, 10.0), (65.0, 35.0), (-80.0, 160.0), (-95.0, 165.0)]
COMPLEXES = [
    ("SEELLKKAEELM", "O", 3.5),
    ("DAEKLLEEAKRLHG", "NO", 4.8),
    ("TDEQIAEFKEAF", "FCO", 6.1),
    ("MKQLEDKVEELLSK", "ONCF", 7.4),
    ("SEEEIRKAWELY", "C", 3.9),
    ("GNYEEAIKLAEQW", "CNO", 5.6),
]


class Atom(NamedTuple):
    name: str
    residue: str
    number: int
    pos: Point
    chain: str = "A"
    element: str = "C"
    insertion_code: str = ""
    altloc: str = ""
    occupancy: float = 1.0
    b_factor: float = 20.0
    record: str = "ATOM"
    segment: str = ""


def compute_atom_position(
    a: Point, b: Point, c: Point, length: float, angle: float, dihedral: float
) -> Point:
    """Return the point d with `length` c-d, `angle` b-c-d and `dihedral` a-b-c-d (degrees)."""
    axial = (c - b) / np.linalg.norm(c - b)
    normal = np.cross(b - a, axial)
    normal /= np.linalg.norm(normal)
    angle_radians, dihedral_radians = np.radians([angle, dihedral])
    radial = np.cos(dihedral_radians) * np.cross(normal, axial) + np.sin(dihedral_radians) * normal
    return np.asarray(c + length * (np.sin(angle_radians) * radial - np.cos(angle_radians) * axial))


def build_peptide(
    sequence: str,
    angles: Sequence[PhiPsi],
    chain: str = "A",
    first_number: int = 1,
    origin: ArrayLike = (0, 0, 0),
) -> list[Atom]:
    """Return the backbone and CB atoms of a chain with trans peptide bonds."""
    previous_c, n, ca = np.array([[-0.7, 1.13, 0], [0, 0, 0], [1.458, 0, 0]]) + origin
    names = gemmi.expand_one_letter_sequence(sequence, gemmi.ResidueKind.AA)
    atoms = []
    for offset, (residue, (phi, psi)) in enumerate(zip(names, angles, strict=True)):
        c = compute_atom_position(previous_c, n, ca, 1.525, 111.2, phi)
        points = {
            "N": n,
            "CA": ca,
            "C": c,
            "O": compute_atom_position(n, ca, c, 1.231, 120.8, psi + 180),
        }
        if residue != "GLY":
            points["CB"] = compute_atom_position(c, n, ca, 1.53, 110.5, -122.5)
        atoms += [
            Atom(name, residue, first_number + offset, pos, chain, name[0], b_factor=20.0 + offset)
            for name, pos in points.items()
        ]
        next_n = compute_atom_position(n, ca, c, 1.329, 116.2, psi)
        previous_c, n, ca = c, next_n, compute_atom_position(ca, c, next_n, 1.458, 121.7, 180)
    return atoms


def _format_coordinates(atom: Atom) -> list[str]:
    # Adding 0 turns -0.0 into 0.0, so that rounding noise cannot change the text.
    return [f"{round(value, 3) + 0:8.3f}" for value in atom.pos.tolist()]


def format_pdb(atoms: Iterable[Atom]) -> str:
    lines = [
        f"{atom.record:6}{serial:5}  {atom.name:3}{atom.altloc:1}{atom.residue.rjust(3):4}"
        f"{atom.chain:1}{atom.number:4}{atom.insertion_code:1}   "
        f"{''.join(_format_coordinates(atom))}"
        f"{atom.occupancy:6.2f}{atom.b_factor:6.2f}      {atom.segment:4}{atom.element:>2}\n"
        for serial, atom in enumerate(atoms, 1)
    ]
    return "".join(lines)


def format_mmcif(atoms: Iterable[Atom]) -> str:
    columns = (
        "group_PDB id type_symbol label_atom_id label_alt_id label_comp_id label_asym_id "
        "label_seq_id pdbx_PDB_ins_code Cartn_x Cartn_y Cartn_z occupancy B_iso_or_equiv "
        "auth_seq_id auth_asym_id pdbx_PDB_model_num"
    )
    lines = ["data_synthetic", "loop_", *(f"_atom_site.{column}" for column in columns.split())]
    lines += [
        f"{atom.record} {serial} {atom.element} {atom.name} {atom.altloc or '.'} {atom.residue} "
        f"{atom.chain} {atom.number} {atom.insertion_code or '?'} "
        f"{' '.join(_format_coordinates(atom))} "
        f"{atom.occupancy:.2f} {atom.b_factor:.2f} {atom.number} {atom.chain} 1"
        for serial, atom in enumerate(atoms, 1)
    ]
    return "\n".join(lines) + "\n"


def format_sdf(
    name: str, atoms: Sequence[tuple[str, Point]], bonds: Sequence[tuple[int, int, int]]
) -> str:
    """`atoms` holds (element, position); `bonds` holds two 0-based atom indices and an order."""
    lines = [
        name,
        "  synthetic         3D",
        "",
        f"{len(atoms):3}{len(bonds):3}{'  0' * 8}999 V2000",
    ]
    for element, pos in atoms:
        coordinates = "".join(f"{round(value, 3) + 0:10.4f}" for value in pos.tolist())
        lines.append(f"{coordinates} {element:3} 0{'  0' * 5}")
    lines += [f"{first + 1:3}{second + 1:3}{order:3}  0" for first, second, order in bonds]
    return "\n".join([*lines, "M  END", "$$$$", ""])


def format_substituted_benzene(name: str, substituents: str, centre: Point) -> str:
    """Return SDF text for a benzene ring in the xy plane, with the elements in `substituents`."""
    angles = np.radians(60 * np.arange(6))
    directions = np.stack([np.cos(angles), np.sin(angles), np.zeros(6)], axis=1)
    atoms = [("C", centre + 1.39 * direction) for direction in directions]
    atoms += [(element, centre + 2.8 * directions[n]) for n, element in enumerate(substituents)]
    bonds = [(n, (n + 1) % 6, 1 + n % 2) for n in range(6)]
    return format_sdf(name, atoms, bonds + [(n, 6 + n, 1) for n in range(len(substituents))])


def generate_complex_files() -> dict[str, str]:
    """Return helix-ligand complexes with synthetic affinities, by path in PDBbind's layout."""
    index = [
        "# Synthetic complexes",
        "# PDB code, resolution, release year, -logKd/Ki, Kd/Ki, reference, ligand name",
    ]
    files = {}
    for number, (sequence, substituents, affinity) in enumerate(COMPLEXES, 1):
        name, protein = f"0sy{number}", build_peptide(sequence, [HELIX] * len(sequence))
        top = max((atom.pos for atom in protein), key=lambda pos: pos[2])
        ligand = format_substituted_benzene(
            f"{name}_ligand", substituents, top + np.array([0, 0, 3.5])
        )
        files[f"pdbbind/{name}/{name}_protein.pdb"] = format_pdb(protein) + "END\n"
        files[f"pdbbind/{name}/{name}_ligand.sdf"] = ligand
        constant = f"Kd={10 ** (6 - affinity):.3g}uM"
        index.append(f"{name}  2.00  2020  {affinity:5.2f}  {constant:13} // {name}.pdf (LIG)")
    return files | {"pdbbind/INDEX_synthetic_data.2020": "\n".join([*index, ""])}


def generate_structure_files() -> dict[str, str]:
    """Return the text of each structure file, keyed by its path under fixtures/."""
    helix = build_peptide("SEELLKKAEELMKRAQELFKKGNYEEAIKLAE", [HELIX] * 32)
    hairpin = build_peptide("RWVEVNGKKITQ", HAIRPIN)
    two_helices = build_peptide(
        "DAEKLLEEAKRLHGVSEEEIRKAWELYKK", [HELIX] * 12 + LOOP + [HELIX] * 13, first_number=-2
    )
    two_chains = build_peptide("MKQLEDKVEELLSKNYHL", [HELIX] * 18) + build_peptide(
        "GPPGAPGPCGPP", [POLYPROLINE] * 12, chain="B", origin=(0, 0, 12)
    )
    gapped = [
        atom
        for atom in build_peptide("TDEQIAEFKEAFSLFDKDGN", [HELIX] * 20)
        if atom.number not in range(9, 13)
    ]
    return {
        "structures/helix.pdb": format_pdb(helix) + "END\n",
        "structures/hairpin.cif": format_mmcif(hairpin),
        "structures/helix_loop_helix.pdb": format_pdb(two_helices) + "END\n",
        "structures/two_chains.cif": format_mmcif(two_chains),
        "structures/helix_with_gap.pdb": format_pdb(gapped) + "END\n",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description="Generate the files in fixtures/.")
    parser.add_argument(
        "directory", nargs="?", type=Path, default=Path(__file__).parents[1] / "fixtures"
    )
    directory = parser.parse_args().directory
    for name, text in (generate_structure_files() | generate_complex_files()).items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(text.encode())
    golden_files.write_missing_files(directory / "golden" / "v2", golden_files.UNCOMPRESSED_FILES)
    golden_files.write_missing_files(
        directory / "golden" / "format-2", golden_files.COMPRESSED_FILES
    )


if __name__ == "__main__":
    main()
