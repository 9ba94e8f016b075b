"""AlphaFold's assignment of each residue type's atoms to the columns of a per-residue array."""

from collections.abc import Mapping
from dataclasses import dataclass

MAIN_CHAIN_ATOMS = ("N", "CA", "C", "O", "OXT")
_ATOM37_NAMES = (
    "N CA C CB O CG CG1 CG2 OG OG1 SG CD CD1 CD2 ND1 ND2 OD1 OD2 SD CE CE1 CE2 CE3 NE NE1 NE2 OE1 "
    "OE2 CH2 NH1 NH2 OH CZ CZ2 CZ3 NZ OXT"
)
# The side chain in atom14 order, and the atoms after N and CA of the path that defines chi angles.
_SIDE_CHAINS = {
    "ALA": ("CB", ""),
    "ARG": ("CB CG CD NE CZ NH1 NH2", "CB CG CD NE CZ"),
    "ASN": ("CB CG OD1 ND2", "CB CG OD1"),
    "ASP": ("CB CG OD1 OD2", "CB CG OD1"),
    "CYS": ("CB SG", "CB SG"),
    "GLN": ("CB CG CD OE1 NE2", "CB CG CD OE1"),
    "GLU": ("CB CG CD OE1 OE2", "CB CG CD OE1"),
    "HIS": ("CB CG ND1 CD2 CE1 NE2", "CB CG ND1"),
    "ILE": ("CB CG1 CG2 CD1", "CB CG1 CD1"),
    "LEU": ("CB CG CD1 CD2", "CB CG CD1"),
    "LYS": ("CB CG CD CE NZ", "CB CG CD CE NZ"),
    "MET": ("CB CG SD CE", "CB CG SD CE"),
    "PHE": ("CB CG CD1 CD2 CE1 CE2 CZ", "CB CG CD1"),
    "PRO": ("CB CG CD", "CB CG CD"),
    "SER": ("CB OG", "CB OG"),
    "THR": ("CB OG1 CG2", "CB OG1"),
    "TRP": ("CB CG CD1 CD2 NE1 CE2 CE3 CZ2 CZ3 CH2", "CB CG CD1"),
    "TYR": ("CB CG CD1 CD2 CE1 CE2 CZ OH", "CB CG CD1"),
    "VAL": ("CB CG1 CG2", "CB CG1"),
}


@dataclass(frozen=True, eq=False)
class AtomLayout:
    """Maps atom names to columns: `shared_columns` for all residues, `side_chains` by type."""

    labels: tuple[str, ...]
    shared_columns: Mapping[str, int]
    side_chains: Mapping[str, Mapping[str, int]]

    def get_column(self, residue_name: str, atom_name: str) -> int:
        """Return the column of an atom, or -1 if the layout has none for it."""
        side_chain = self.side_chains.get(residue_name, {})
        return side_chain.get(atom_name, self.shared_columns.get(atom_name, -1))


def _create_packed_layout(shared: tuple[str, ...], width: int, paths: dict[str, str]) -> AtomLayout:
    """Return the layout in which each residue type's atoms follow `shared`, without gaps."""
    return AtomLayout(
        (*shared, *(f"side_chain_{index}" for index in range(width - len(shared)))),
        {name: column for column, name in enumerate(shared)},
        {
            residue: {name: column for column, name in enumerate(names.split(), len(shared))}
            for residue, names in paths.items()
        },
    )


_ATOM37_COLUMNS = {name: column for column, name in enumerate(_ATOM37_NAMES.split())}
ATOM37 = AtomLayout(
    tuple(_ATOM37_COLUMNS),
    {name: _ATOM37_COLUMNS[name] for name in MAIN_CHAIN_ATOMS},
    {
        residue: {name: _ATOM37_COLUMNS[name] for name in names.split()}
        for residue, (names, _) in _SIDE_CHAINS.items()
    },
)
ATOM14 = _create_packed_layout(
    MAIN_CHAIN_ATOMS[:4], 14, {residue: names for residue, (names, _) in _SIDE_CHAINS.items()}
)
# Each four consecutive columns define the next chi angle.
CHI_PATH = _create_packed_layout(
    MAIN_CHAIN_ATOMS[:2], 7, {residue: path for residue, (_, path) in _SIDE_CHAINS.items()}
)
FRAME_ATOMS = _create_packed_layout(MAIN_CHAIN_ATOMS[:3], 3, {})
