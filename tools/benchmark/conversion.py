"""Structures converted to residue graphs per CPU second, against Graphein plus a neighbour search.

Graphein pins NumPy 1, so each contender runs this file as a script in its own interpreter.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

SECTION_NAME = "convert"
_NEIGHBOUR_COUNT = 30
_FIXTURE_DIRECTORY = Path(__file__).parents[2] / "fixtures" / "structures"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--structures",
        nargs="+",
        type=Path,
        default=sorted(_FIXTURE_DIRECTORY.glob("*.pdb")),
        metavar="PDB",
        help=f"the files for the section {SECTION_NAME} (default: the fixtures)",
    )
    parser.add_argument("--graphein", metavar="PYTHON", help="an interpreter that has Graphein")


def compare_conversion_rates(arguments: argparse.Namespace) -> dict[str, float]:
    """Print and return each contender's median rate."""
    interpreters = {"graphrecord": sys.executable, "graphrecord+write": sys.executable}
    if arguments.graphein:
        interpreters["graphein"] = arguments.graphein
    pass_rates: dict[str, list[float]] = {name: [] for name in interpreters}
    residue_counts = {}
    with contextlib.ExitStack() as stack:
        children = {
            name: stack.enter_context(_start_subprocess(python, name, arguments.structures))
            for name, python in interpreters.items()
        }
        for name, child in children.items():
            _request_pass(name, child, 0)  # warm-up: runs the imports and fills the page cache
        # Interleave the passes, so that background load affects all contenders equally.
        for name, child in [*children.items()] * arguments.passes:
            rate, residue_counts[name] = _request_pass(name, child, arguments.seconds)
            pass_rates[name].append(rate)
    rates = {name: statistics.median(samples) for name, samples in pass_rates.items()}

    print(
        f"\n{SECTION_NAME}: {len(arguments.structures):,} PDB files, "
        f"{_NEIGHBOUR_COUNT} neighbours, one core"
    )
    format_row = "{:<20}{:>10}{:>18}{:>8}{:>12}".format
    print(format_row("case", "residues", "structures/CPU s", "spread", "x graphein"))
    for name, samples in pass_rates.items():
        spread = f"{(max(samples) - min(samples)) / rates[name]:.0%}"
        ratio = f"{rates[name] / rates['graphein']:.1f}" if "graphein" in rates else "-"
        print(format_row(name, f"{residue_counts[name]:,}", f"{rates[name]:,.1f}", spread, ratio))
    return rates


def _start_subprocess(python: str, name: str, paths: Sequence[Path]) -> "subprocess.Popen[str]":
    return subprocess.Popen(
        [python, "-P", __file__, name, *paths],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
    )


def _request_pass(name: str, child: "subprocess.Popen[str]", seconds: float) -> tuple[float, int]:
    assert child.stdout
    print(seconds, file=child.stdin, flush=True)
    if not (response := child.stdout.readline()):
        sys.exit(f"The {name} subprocess exited without a result; see its error output above.")
    rate, residue_count = json.loads(response)
    return rate, residue_count


def _convert_with_graphein(paths: Sequence[str]) -> int:
    from graphein.protein.tensor.io import protein_to_pyg
    from scipy.spatial import KDTree

    residue_count = 0
    for path in paths:
        alpha_carbons = protein_to_pyg(path=path).coords[:, 1].numpy()
        KDTree(alpha_carbons).query(alpha_carbons, min(_NEIGHBOUR_COUNT + 1, len(alpha_carbons)))
        residue_count += len(alpha_carbons)
    return residue_count


def _convert_with_graphrecord(
    paths: Sequence[str], write: Callable[..., None] = lambda graph: None
) -> int:
    from graphrecord.convert.protein import read_graph

    residue_count = 0
    for graph in map(read_graph, paths):
        write(graph)
        residue_count += graph.num_nodes
    return residue_count


def _serve_passes(convert: Callable[[], int], file_count: int) -> None:
    """For each duration in seconds read from stdin, run one timed pass and print its result."""
    for seconds in map(float, sys.stdin):
        converted_count, start = 0, time.process_time()
        while not converted_count or time.process_time() - start < seconds:
            residue_count = convert()
            converted_count += file_count
        print(
            json.dumps([converted_count / (time.process_time() - start), residue_count]), flush=True
        )


def _run_contender(name: str, *paths: str) -> None:
    if name == "graphrecord+write":
        from graphrecord import Writer

        with (
            tempfile.TemporaryDirectory() as directory,
            Writer(f"{directory}/graphs.tfrecord") as writer,
        ):
            _serve_passes(lambda: _convert_with_graphrecord(paths, writer.write), len(paths))
    else:
        _serve_passes(
            lambda: (_convert_with_graphein if name == "graphein" else _convert_with_graphrecord)(
                paths
            ),
            len(paths),
        )


if __name__ == "__main__":
    _run_contender(*sys.argv[1:])
