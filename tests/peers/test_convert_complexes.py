"""Conversion of complexes: sidecar ligand files, labels and counts of omitted items."""

import shutil
import uuid
from pathlib import Path

import fsspec
import numpy as np
import pytest

from graphrecord import GraphRecordError, Reader, convert_files
from graphrecord.convert import tasks as planning

LIGAND_OPTIONS = {
    "id_pattern": "(.*)_protein",
    "ligand": "{id}_ligand.sdf",
    "pocket": 6,
    "nodes": "atoms",
}


@pytest.fixture(autouse=True)
def use_small_tasks_in_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(planning, "MIN_TASK_BYTES", 1)


def test_ligands_are_found_in_directories_archives_and_buckets(shared_data):
    directory, url = shared_data / "training" / "pdbbind", f"memory://{uuid.uuid4().hex}"
    fsspec.filesystem("memory").put(str(directory), url, recursive=True)
    archives = [shutil.make_archive("set", kind, directory) for kind in ("gztar", "zip")]
    for source in directory, url, *archives:
        summary = convert_files(source, "out", overwrite=True, workers=1, **LIGAND_OPTIONS)
        sizes = {graph["id"]: graph.num_nodes for graph in Reader("out")}
        assert sizes == {"1imx": 60 + 114, "1k9q": 46 + 132, "1nlo": 84 + 158}
        assert not [name for name in summary.left_out if name.endswith(".sdf")]


def test_changed_ligand_invalidates_task_output_on_resume(shared_data):
    shutil.copytree(shared_data / "training" / "pdbbind", "in", copy_function=shutil.copyfile)
    Path("z_protein.pdb").touch()
    with pytest.raises(GraphRecordError, match="--skip-bad"):
        convert_files(["in", "z_protein.pdb"], "out", workers=1, **LIGAND_OPTIONS)
    ligand = Path("in/1imx/1imx_ligand.sdf")
    ligand.write_bytes(ligand.read_bytes() + b"\n")
    summary = convert_files(
        ["in", "z_protein.pdb"], "out", workers=1, skip_bad=True, **LIGAND_OPTIONS
    )
    assert summary.resumed == 2


def test_omissions_are_counted_across_workers_and_resumes(shared_data):
    inputs = [shared_data / "structures" / f"biotite_{name}.pdb" for name in ("1k6p", "1l2y")]
    counts = +convert_files(inputs, "once", workers=2).omitted
    assert counts["further model"] == 37
    assert counts["ligand"] > 0
    Path("z.pdb").touch()
    with pytest.raises(GraphRecordError, match="--skip-bad"):
        convert_files([*inputs, "z.pdb"], "out", workers=1)
    summary = convert_files([*inputs, "z.pdb"], "out", workers=1, skip_bad=True)
    assert (summary.resumed, +summary.omitted) == (2, counts)
    assert "Left out: 37 further models, which --per-model would keep." in summary.iter_notes()


def test_residue_labels_are_not_assigned_to_ligand(shared_data):
    Path("t.csv").write_text("id,r,t\n" + "".join(f"1imx,{n},{n}\n" for n in range(1, 71)))
    protein = shared_data / "training" / "pdbbind" / "1imx" / "1imx_protein.pdb"
    convert_files(protein, "out", labels="t.csv", residue_column="r", target="t", **LIGAND_OPTIONS)
    (graph,) = Reader("out")
    assert graph["component_name"][-1] == "ligand"
    np.testing.assert_equal(graph["y"][:, 0], [*graph["residue_number"][:-1], np.nan])


def test_chain_copies_share_residue_labels(shared_data):
    rows = "".join(f"biopandas_3eiy,A,{n},{n}\n" for n in range(200))
    Path("t.csv").write_text(f"id,c,r,t\n{rows}")
    columns = {"chain_column": "c", "residue_column": "r", "target": "t"}
    entry = shared_data / "structures" / "biopandas_3eiy.cif.gz"
    convert_files(entry, "out", assembly=1, labels="t.csv", **columns)
    (graph,) = Reader("out")
    assert len(graph["chain_name"]) > 1
    np.testing.assert_equal(graph["y"][:, 0], graph["residue_number"])
