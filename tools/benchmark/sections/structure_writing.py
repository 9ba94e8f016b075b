"""write_structure against gemmi, which writes the same atoms from a parsed structure."""

import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ..measurements import Measurement
from ..processes import run_in_subprocess
from ..runner import BenchmarkContext
from ..timing import time_call

SYNTHETIC_FILE = Path(__file__).resolve().parents[3] / "fixtures/structures/helix_loop_helix.pdb"
REAL_FILES = ("biotite_1aki.cif", "graphein_4hhb.pdb", "biotite_1igy.cif")
OPTIONS = {
    "backbone": {"lean": True},
    "all atoms": {"lean": True, "all_atoms": True, "keep": "ligands,ions,water"},
}
CALLS_PER_PASS = 10


def _measure_seconds(
    source: Path, options: dict[str, object], extension: str, passes: int
) -> tuple[int, float, float]:
    """Return the atom count, and the median times of write_structure and of gemmi."""
    import gemmi

    from graphrecord import write_structure
    from graphrecord.convert.protein import read_graphs

    (graph,) = read_graphs(source, **options)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, f"structure{extension}")
        write_structure(graph, path)
        structure = gemmi.read_structure(str(path))

        def write_with_gemmi() -> None:
            if extension == ".pdb":
                structure.write_pdb(str(path))
            else:
                structure.make_mmcif_document().write_file(str(path))

        samples = []
        for _ in range(passes * CALLS_PER_PASS):
            path.unlink()
            seconds = time_call(lambda: write_structure(graph, path))
            path.unlink()
            samples.append((seconds, time_call(write_with_gemmi)))
    return structure[0].count_atom_sites(), *map(statistics.median, zip(*samples, strict=True))


def run_section(context: BenchmarkContext) -> Iterator[Measurement]:
    directory = context.real_directory
    sources = [directory / "structures" / name for name in REAL_FILES] if directory else []
    for source in sources or [SYNTHETIC_FILE]:
        for label, options in OPTIONS.items():
            for extension in ".pdb", ".cif":
                atom_count, seconds, gemmi_seconds = run_in_subprocess(
                    _measure_seconds, source, options, extension, context.timer.passes
                )
                description = f"write_structure, {label}, {atom_count:,} atoms, {extension}"
                yield Measurement(
                    description, "ms", seconds * 1e3, "gemmi", gemmi_seconds * 1e3, maximum=2
                )
