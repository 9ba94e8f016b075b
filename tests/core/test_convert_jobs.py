"""Archives, list files, TFRecord inputs, user-defined functions, workers and resuming."""

import gzip
import io
import os
import shutil
import subprocess
import sys
import tarfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from graphrecord import Graph, GraphRecordError, Reader, RecordWriter, Writer, convert_files
from graphrecord.commands.convert import main
from graphrecord.convert import tasks as planning
from graphrecord.convert.sources import tfrecords
from graphrecord.dataset_io.write.splice import splice_graphs
from graphrecord.format.encode import FileEncoder
from graphrecord.format.example_pb2 import SequenceExample
from graphrecord.format.index import decode_index
from graphrecord.storage.files import DataFile

STRUCTURES = Path(__file__).parents[2] / "fixtures" / "structures"
PDB, CIF = ((STRUCTURES / name).read_bytes() for name in ("helix.pdb", "hairpin.cif"))
OUTPUT_PATH = "out.tfrecord"


@pytest.fixture(autouse=True)
def small_tasks_in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(planning, "MIN_TASK_BYTES", 1)


def convert(inputs, output=OUTPUT_PATH, **options):
    return convert_files(inputs, output, **{"workers": 1, **options})


def make_graph(number):
    x = np.random.default_rng(number).random((number % 7 * 40, 3), np.float32)
    return Graph(nodes={"x": x}, context={"id": "g" * (number % 3) + str(number)})


def write_graphs(path, graphs, **options):
    with Writer(path, **options) as writer:
        for make_graph in graphs:
            writer.write(make_graph)


def read_directory(directory):
    return {path.name: path.read_bytes() for path in Path(directory).iterdir()}


def read_ids(path=OUTPUT_PATH):
    return Reader(path).column("id")


def write_tar(path, members):
    with tarfile.open(path, "w:gz" if path.endswith("gz") else "w") as archive:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))


@pytest.mark.parametrize("shard_bytes", [None, 1, 5000])
@pytest.mark.parametrize("compression", [None, "zstd"])
def test_merged_output_is_byte_identical_to_single_writer(shard_bytes, compression, monkeypatch):
    monkeypatch.setattr(tfrecords, "_ITEM_BYTES", 4000)
    graphs = [make_graph(n) for n in range(24)]
    write_graphs("a.tfrecord", graphs[:9], compression="zstd")
    write_graphs("empty.tfrecord", [])
    write_graphs("b.tfrecord", graphs[9:], shard_bytes=6000, chunk_bytes=700)
    options = {"compression": compression, "shard_bytes": shard_bytes}
    convert(["a.tfrecord", "empty.tfrecord", "b.tfrecord"], "actual/g.tfrecord", **options)
    assert list(Reader("actual")) == graphs
    if compression and shard_bytes == 5000:  # A Writer can only estimate compressed sizes.
        assert max(map(len, read_directory("actual").values())) <= 5000
    else:
        write_graphs("expected/g.tfrecord", graphs, **options)
        assert read_directory("actual") == read_directory("expected")


def test_splice_relinks_chunks_and_detects_corruption():
    write_graphs("all", map(make_graph, range(8)), chunk_bytes=400)
    write_graphs("expected", map(make_graph, [5, 0, 6]), chunk_bytes=400)
    index_bytes = Path("all.index").read_bytes()
    index = decode_index(io.BytesIO(index_bytes), len(index_bytes), None)
    table, output = index.table, io.BytesIO()
    encoder = FileEncoder(output.write, table.record_layout)
    splice_graphs(encoder, DataFile("all"), index, [5, 0, 6])
    encoder.finish()
    assert output.getvalue() == Path("expected").read_bytes()
    data = bytearray(Path("all").read_bytes())
    data[table.offsets[5] + 500] ^= 1
    Path("all").write_bytes(data)
    with pytest.raises(GraphRecordError, match=r"record 5 .*checksum"):
        splice_graphs(encoder, DataFile("all"), index, [5])


def test_merge_accepts_reordered_fields_and_rejects_different_fields():
    first = Graph(context={"id": 4, "a": 1, "b": 2})
    second = Graph(context={"b": 3, "a": 4, "id": 5})
    write_graphs("a.tfrecord", [first])
    write_graphs("b.tfrecord", [second])
    write_graphs("c.tfrecord", [make_graph(1)])
    convert(["a.tfrecord", "b.tfrecord"], "actual/g")
    write_graphs("expected/g", [first, second])
    assert read_directory("actual") == read_directory("expected")
    with pytest.raises(GraphRecordError, match=r"c\.tfrecord: .* differs .* a\.tfrecord"):
        convert(["a.tfrecord", "c.tfrecord"], skip_bad=True)


def test_merge_rejects_missing_shard():
    write_graphs("in/a.tfrecord", map(make_graph, (1, 2)), shard_bytes=1)
    os.remove("in/a-00001-of-00002.tfrecord")
    with pytest.raises(GraphRecordError, match=r"00001-of-00002.* missing"):
        convert("in")


def test_external_schema_is_inferred_across_files():
    for name, rows in {"in/part-0": [[1, 2], [3, 4]], "in/part-1": [[5]]}.items():
        with RecordWriter(name) as writer:
            for row in rows:
                example = SequenceExample()
                example.context.feature["tokens"].int64_list.value.extend(row)
                writer.write(example.SerializeToString())
    convert("in")
    assert [g["tokens"].tolist() for g in Reader(OUTPUT_PATH)] == [[1, 2], [3, 4], [5]]
    assert main(["in/part-0", "-o", "ragged", "--features", "tokens=ragged"]) == 0
    assert Reader("ragged").schema == Reader(OUTPUT_PATH).schema


@pytest.mark.parametrize("source", ["in/a.tfrecord", "in", "in/*.tfrecord", "link/a.tfrecord"])
@pytest.mark.parametrize("shard_bytes", [None, 1])
def test_output_that_is_also_input_is_rejected(source, shard_bytes):
    write_graphs("in/a.tfrecord", map(make_graph, (1, 2)), shard_bytes=shard_bytes)
    os.symlink("in", "link")
    before = read_directory("in")
    with pytest.raises(GraphRecordError, match="also an input"):
        convert(source, "in/a.tfrecord", overwrite=True, compression="zstd")
    assert read_directory("in") == before


def test_duplicate_id_across_inputs_is_rejected():
    write_tar("a.tar", {"x/helix.pdb": PDB, "y/helix.cif": CIF})
    with pytest.raises(GraphRecordError, match=r"x/helix\.pdb and a\.tar/y/helix\.cif both"):
        convert("a.tar", skip_bad=True)
    assert os.listdir() == ["a.tar"]  # The error is raised before any output is written.
    convert(STRUCTURES, "all.tfrecord")
    overlapping_inputs = ["all.tfrecord", STRUCTURES / "helix.pdb"]
    with pytest.raises(GraphRecordError, match=r"all\.tfrecord and .*helix\.pdb both"):
        convert(overlapping_inputs)
    assert convert(overlapping_inputs, allow_repeated_ids=True).resumed == 6


def test_duplicate_ids_are_allowed_within_input_and_in_merged_files():
    assert convert(STRUCTURES / "helix.pdb", "a", featurise=lambda g: [g, g]).graphs == 2
    shutil.copy("a", "b")
    assert convert(["a", "b"]).shared_ids == ["helix"]


@pytest.mark.parametrize("kind", ["indexed", "unindexed", "external"])
@pytest.mark.parametrize("corruption", ["bit flip", "truncation"])
def test_skip_bad_drops_only_corrupt_records(kind, corruption):
    if kind == "external":
        with RecordWriter("a.tfrecord") as writer:
            for number in range(9):
                example = SequenceExample()
                example.context.feature["id"].int64_list.value.append(number)
                writer.write(example.SerializeToString())
    else:
        write_graphs("a.tfrecord", (Graph(context={"id": number}) for number in range(9)))
    if kind == "unindexed":
        os.remove("a.tfrecord.index")
    data = bytearray(Path("a.tfrecord").read_bytes())
    data[len(data) // 2] ^= corruption == "bit flip"
    Path("a.tfrecord").write_bytes(data[:-5] if corruption == "truncation" else data)
    with pytest.raises(GraphRecordError, match="--skip-bad"):
        convert("a.tfrecord")
    summary = convert("a.tfrecord", skip_bad=True)
    lost_record = 8 if corruption == "truncation" else 4
    assert np.ravel(read_ids()).tolist() == [number for number in range(9) if number != lost_record]
    record_causes = [cause for _, cause in summary.bad if cause.startswith("record")]
    assert [cause.split(" at ")[0] for cause in record_causes] == [f"record {lost_record}"]


def test_skipped_inputs_are_listed_with_their_causes():
    write_tar(
        "a.tar", {"bad\x1b\n.pdb": b"", "good.pdb": PDB, "cut.cif.gz": gzip.compress(CIF)[:99]}
    )
    Path("b.tar").write_bytes(b"<html>")
    convert(["a.tar", "b.tar"], skip_bad=True)
    assert read_ids() == ["good"]
    rows = [
        line.split("\t") for line in Path(f"{OUTPUT_PATH}.skipped.txt").read_text().splitlines()
    ]
    assert [name for name, _ in rows] == ["b.tar", r"a.tar/bad\x1b\n.pdb", "a.tar/cut.cif.gz"]
    assert "no atoms" in rows[1][1]
    convert(STRUCTURES, overwrite=True)
    assert not Path(f"{OUTPUT_PATH}.skipped.txt").exists()
    with pytest.raises(GraphRecordError, match="no input produced a graph"):
        convert("b.tar", overwrite=True, skip_bad=True)


def test_input_that_fails_midway_contributes_no_graphs():
    def read(path):
        yield make_graph(int(path.name))
        if path.name == "2":
            raise ValueError("halfway")

    for name in "123":
        Path(name).touch()
    summary = convert(["1", "2", "3"], read=read, skip_bad=True)
    assert list(Reader(OUTPUT_PATH)) == [make_graph(1), make_graph(3)]
    assert (summary.graphs, summary.bad) == (2, [("2", "ValueError: halfway")])


def test_output_with_lambda_is_identical_for_any_worker_count():
    options = {
        "shard_bytes": 2000,
        "featurise": lambda g: g.replace(x=None, backbone=None) if g.num_nodes > 12 else None,
    }
    summary = convert(STRUCTURES, "one/g", **options)
    assert (summary.graphs, len(summary.dropped)) == (4, 1)
    convert(STRUCTURES, "two/g", workers=2, **options)
    with ThreadPoolExecutor(3) as pool:
        convert(STRUCTURES, "three/g", executor=pool, **options)
    assert read_directory("one") == read_directory("two") == read_directory("three")
    assert "x" not in Reader("one").schema


def test_worker_process_exit_raises_error():
    with pytest.raises(GraphRecordError, match="worker process died"):
        convert(STRUCTURES, workers=2, read=lambda path: os._exit(1))


def test_killed_conversion_resumes():
    script = (
        "import os, sys, graphrecord\n"
        "stop = lambda g: os.kill(os.getpid(), 9) if g['id'] == 'helix_with_gap' else g\n"
        "graphrecord.convert_files(*sys.argv[1:], workers=1, featurise=stop, resume_key='1')"
    )
    assert subprocess.run([sys.executable, "-c", script, STRUCTURES, "actual/g"]).returncode == -9
    with pytest.raises(GraphRecordError, match="stopped early"):
        Reader("actual/g")
    processed_ids = []
    convert(
        STRUCTURES,
        "actual/g",
        featurise=lambda g: processed_ids.append(g["id"]) or g,
        resume_key="1",
    )
    assert processed_ids == ["helix_with_gap", "two_chains"]
    convert(STRUCTURES, "expected/g")
    assert read_directory("actual") == read_directory("expected")


@pytest.fixture
def interrupted_conversion():
    shutil.copytree(STRUCTURES, "in")
    Path("in/z.pdb").touch()
    with pytest.raises(GraphRecordError, match="--skip-bad"):
        convert("in")


@pytest.mark.parametrize(
    ("options", "expected_resumed"),
    [
        ({}, 5),
        ({"compression": "zstd"}, 0),
        ({"neighbours": 3}, 0),
        ({"featurise": lambda g: g}, 0),
    ],
)
def test_changed_settings_invalidate_task_outputs(
    interrupted_conversion, options, expected_resumed
):
    assert convert("in", skip_bad=True, **options).resumed == expected_resumed


def test_changed_input_invalidates_its_task_output(interrupted_conversion):
    before = os.stat("in/helix.pdb")
    Path("in/helix.pdb").write_bytes(PDB.replace(b"ALA", b"GLY"))
    os.utime("in/helix.pdb", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert convert("in", skip_bad=True).resumed == 4
    assert "A" not in Reader(OUTPUT_PATH)[1]["sequence"]


def test_corrupt_task_output_is_rebuilt(interrupted_conversion):
    with next(Path(f"{OUTPUT_PATH}.partial").rglob("graphs")).open("r+b") as task_output:
        task_output.seek(100)
        task_output.write(b"damage")
    with pytest.raises(GraphRecordError, match="intermediate file was corrupt"):
        convert("in", skip_bad=True)
    assert convert("in", skip_bad=True).resumed == 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"neighbors": 3}, "Did you mean neighbours"),
        ({"features": {"a": "ragged"}}, "applies to none"),
        ({"target": "y"}, "--labels"),
        ({"featurise": lambda g: {"x": 1}, "skip_bad": True}, "returned a dict"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(GraphRecordError, match=message):
        convert(STRUCTURES, **options)
    assert not os.listdir()
