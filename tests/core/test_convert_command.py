"""The graphrecord-convert command, and the fixtures that its examples use."""

import gzip
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from graphrecord import Reader
from graphrecord.commands.convert import main
from graphrecord.convert.protein import read_graph
from tools.make_fixtures import generate_structure_files

ROOT = Path(__file__).parents[2]
STRUCTURES = ROOT / "fixtures" / "structures"
HELIX = STRUCTURES / "helix.pdb"
NODE_COUNTS = {
    "hairpin": 12,
    "helix": 32,
    "helix_loop_helix": 29,
    "helix_with_gap": 16,
    "two_chains": 30,
}


@pytest.fixture(autouse=True)
def chdir_to_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_convert(*arguments):
    return main([*map(str, arguments), "-o", "out.tfrecord"])


def read_ids():
    return [graph["id"] for graph in Reader("out.tfrecord")]


def run_python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=True)


def test_fixtures_are_up_to_date():
    fixtures_directory = ROOT / "fixtures"
    stored = {
        path.relative_to(fixtures_directory).as_posix(): path.read_text()
        for path in STRUCTURES.iterdir()
    }
    assert stored == generate_structure_files(), "run python -m tools.make_fixtures"


@pytest.mark.parametrize("path", sorted(STRUCTURES.iterdir()), ids=lambda path: path.name)
def test_fixtures_have_no_clashing_residues(path):
    assert read_graph(path)["edge_attr"][:, 0].min() > 3.7


@pytest.mark.parametrize("options", [[], ["--compression", "zstd"], ["--shard-bytes", "30000"]])
def test_directory_is_converted_in_order(options, capsys):
    assert run_convert(STRUCTURES, *options) == 0
    graphs = list(Reader("out.tfrecord"))
    assert [(graph["id"], graph.num_nodes) for graph in graphs] == list(NODE_COUNTS.items())
    np.testing.assert_array_equal(graphs[1]["x"], read_graph(HELIX)["x"])
    assert "5 graphs with 119 nodes" in capsys.readouterr().out
    assert Path("out.tfrecord").exists() != ("--shard-bytes" in options)


def test_compression_reduces_file_size():
    run_convert(STRUCTURES)
    uncompressed_size = Path("out.tfrecord").stat().st_size
    run_convert(STRUCTURES, "--overwrite", "--compression", "zstd")
    assert Path("out.tfrecord").stat().st_size < uncompressed_size


def test_ids_are_derived_from_file_names(capsys):
    Path("in/deep").mkdir(parents=True)
    Path("in/deep/up").symlink_to("..")
    for name in ("A.PDB", "b.v2.ent", "deep/c.pdb", "notes.txt", "._A.PDB"):
        shutil.copy(HELIX, f"in/{name}")
    Path("in/c.Cif.GZ").write_bytes(gzip.compress((STRUCTURES / "hairpin.cif").read_bytes()))
    assert run_convert("in") == 2
    assert "in/c.Cif.GZ and in/deep/c.pdb both have the id 'c'" in capsys.readouterr().err
    assert run_convert("in", "--allow-repeated-ids") == 0
    assert read_ids() == ["A", "b.v2", "c", "c"]
    stderr = capsys.readouterr().err
    assert "notes.txt" in stderr
    assert "share: c." in stderr


def test_inputs_accept_globs_literal_brackets_and_duplicates():
    shutil.copy(HELIX, "model[1].pdb")
    assert run_convert("model[1].pdb", HELIX, STRUCTURES / "*.pdb") == 0
    assert read_ids() == ["model[1]", "helix", "helix_loop_helix", "helix_with_gap"]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("missing.pdb", "no such file"),
        ("*.cif", "no such file"),
        ("empty", "contains no file"),
        ("notes.txt", "not a file type"),
        ("bad.pdb", "no atoms"),
    ],
)
def test_invalid_input_prints_one_line_and_writes_no_output(name, cause, capsys):
    Path("empty").mkdir()
    Path("notes.txt").touch()
    Path("bad.pdb").touch()
    assert run_convert(HELIX, name) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert f"{name}: {cause}" in line
    assert not Path("out.tfrecord").exists()


def test_output_is_replaced_only_with_overwrite_and_on_success(capsys):
    Path("bad.pdb").touch()
    assert run_convert(HELIX) == 0
    assert run_convert(STRUCTURES) == 2
    assert "--overwrite" in capsys.readouterr().err
    assert run_convert(STRUCTURES, "bad.pdb", "--overwrite") == 2
    assert read_ids() == ["helix"]
    assert run_convert(STRUCTURES, "--overwrite") == 0
    assert read_ids() == list(NODE_COUNTS)


def test_output_cannot_overwrite_structure_file():
    shutil.copy(HELIX, "a.pdb")
    assert main(["--overwrite", "-o", "a.pdb", str(HELIX)]) == 2
    assert Path("a.pdb").read_bytes() == HELIX.read_bytes()


@pytest.mark.parametrize("size", ["0", "-5", "lots"])
def test_shard_bytes_must_be_positive_integer(size, capsys):
    with pytest.raises(SystemExit):
        run_convert(HELIX, f"--shard-bytes={size}")
    assert "positive integer" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "forbidden_modules"),
    [(["--help"], {"torch", "gemmi", "scipy"}), ([str(HELIX), "-o", "out.tfrecord"], {"torch"})],
)
def test_heavy_libraries_are_not_imported(arguments, forbidden_modules):
    script = (
        "import atexit, sys; atexit.register(lambda: print(*sys.modules, file=sys.stderr))\n"
        "from graphrecord.commands.convert import main; sys.exit(main())"
    )
    modules = set(run_python("-c", script, *arguments).stderr.split())
    assert "graphrecord" in modules
    assert not modules & forbidden_modules
