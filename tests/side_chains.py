"""A structure with chi angles. The side chains of the fixtures end at CB."""

from pathlib import Path

import numpy as np

HELIX = Path(__file__).parents[1] / "fixtures" / "structures" / "helix.pdb"


def write_helix_with_side_chains(directory):
    """Write helix.pdb with further atoms near each CB, also ones that its residue type lacks."""
    rng, lines = np.random.default_rng(0), []
    for line in HELIX.read_text().splitlines():
        lines.append(line)
        if line.startswith("ATOM") and line[12:16] == " CB ":
            pos = np.array([float(line[start : start + 8]) for start in (30, 38, 46)])
            for name in "CG", "CD", "CE", "CD1", "NZ", "OE1":
                pos += rng.normal(0, 0.9, 3)
                coordinates = "".join(f"{value:8.3f}" for value in pos)
                lines.append(f"{line[:13]}{name:3}{line[16:30]}{coordinates}{line[54:77]}{name[0]}")
    (path := directory / "helix.pdb").write_text("\n".join(lines))
    return path
