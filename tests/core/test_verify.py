import gzip
import json
from pathlib import Path

import numpy as np
import pytest
from samples import (
    WRITER_OPTIONS,
    get_index_path,
    make_dense_graph,
    make_heterogeneous_graph,
    make_molecule,
    read_frames,
    write_graphs,
)

from graphrecord import Field, Graph, Reader, RecordWriter, convert_files, read_records
from graphrecord.commands import verify as command
from graphrecord.storage.files import DataFile
from graphrecord.verify import checks, graphs
from graphrecord.verify.graphs import check_by_index

GRAPHS = [make_molecule(number) for number in range(20)]


@pytest.fixture
def verify(capsys):
    def run_verify(*arguments):
        status = command.main([str(argument) for argument in arguments])
        captured = capsys.readouterr()
        return status, captured.out + captured.err

    return run_verify


def write_raw_records(path, payloads):
    with RecordWriter(path, overwrite=True) as writer:
        for payload in payloads:
            writer.write(payload)
    return path


def overwrite_bytes(path, offset, data):
    with path.open("r+b") as stream:
        stream.seek(offset)
        stream.write(data)


def get_frame_offsets(path):
    return np.cumsum([0, *map(len, read_frames(path))]).tolist()


@pytest.mark.parametrize(
    "make_graph",
    [make_molecule, make_heterogeneous_graph, lambda number: make_dense_graph(number, 100)],
)
@pytest.mark.parametrize("kind", ["plain", "zstd"])
def test_valid_files_pass_index_check(tmp_path, kind, make_graph):
    path = write_graphs(tmp_path / "g", map(make_graph, range(40)), **WRITER_OPTIONS[kind])
    reports = [check_by_index(DataFile(str(path)), partition, 2) for partition in range(2)]
    assert sum(report.record_count for report in reports) == 40


def test_index_check_counts_across_blocks_and_record_groups(tmp_path, monkeypatch):
    monkeypatch.setattr(graphs, "_BLOCK_BYTES", 2_000)
    monkeypatch.setattr(graphs, "_MAX_WINDOW_GRAPHS", 7)
    path = write_graphs(
        tmp_path / "g", (Graph({"x": np.full(9 * n, np.nan)}) for n in range(1, 41))
    )
    report = check_by_index(DataFile(str(path)), 0, 1)
    assert (report.record_count, report.nan_counts) == (40, {"x": 9 * sum(range(41))})


@pytest.mark.parametrize("workers", [1, 2])
def test_every_integrity_issue_is_reported(tmp_path, verify, workers, monkeypatch):
    monkeypatch.setattr(command, "_MIN_BYTES_FOR_PROCESSES", 0)
    monkeypatch.setattr(checks, "_SLICE_BYTES", 500)
    write_graphs(tmp_path / "valid", GRAPHS)
    offsets = get_frame_offsets(path := write_graphs(tmp_path / "g", GRAPHS))
    overwrite_bytes(path, offsets[3] + 2, b"\xff")
    overwrite_bytes(path, offsets[11] + 30, b"\xff")
    status, output = verify(tmp_path, "--json", "--workers", workers)
    assert status == 1
    assert [tuple(issue.values()) for issue in json.loads(output)["faults"]] == [
        (str(path), "length checksum does not match", 3, offsets[3]),
        (str(path), "payload checksum does not match", 11, offsets[11]),
    ]
    assert f"g: record 11 at byte {offsets[11]:,}: payload checksum" in verify(path)[1]
    assert verify(tmp_path / "valid", "--workers", workers) == (
        0,
        "OK: 20 record(s) in 1 file(s).\n",
    )


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"\x01" + bytes(15), b"\x09" + bytes(15), "index 9 is out of range"),
        (b"\x0a\x01y\x12", b"\x0a\x01z\x12", "features are not those of its schema"),
        (b"ab\x69", b"\xff\xff\x69", "not valid text"),
        (b"\x78\x01", b"\x78\x00", "truncated"),
        (b"ab\x69\x00", b"ab\x69\x01", "missing here"),
        (b"ab\x69", b"cd\x69", "index does not describe"),
    ],
)
def test_malformed_records_with_valid_checksums_are_reported(tmp_path, verify, old, new, message):
    graph = Graph(edge_index=[[1, 0], [0, 1]], num_nodes=2, context={"y": 1, "id": "ab"})
    path = write_graphs(tmp_path / "g", [graph])
    (payload,), index_frames = read_records(path), read_index_frames(path)
    assert payload.count(old) == 1
    old_crc = path.read_bytes()[-4:]
    write_raw_records(path, [payload.replace(old, new)])
    forged = [frame.replace(old_crc, path.read_bytes()[-4:]) for frame in index_frames]
    get_index_path(path).write_bytes(
        b"graphrecord index\n" + write_raw_records(tmp_path / "i", forged).read_bytes()
    )
    status, output = verify(path)
    assert status == 1
    assert message in output


def read_index_frames(path):
    path.with_name("frames").write_bytes(get_index_path(path).read_bytes()[18:])
    return list(read_records(path.with_name("frames")))


def test_missing_shard_and_schema_mismatch_are_reported(tmp_path, verify):
    write_graphs(tmp_path / "g", GRAPHS, shard_bytes=3000)
    shards = sorted(tmp_path.glob("g-*-of-?????"))
    write_graphs(shards[1], [make_dense_graph(0)], overwrite=True)
    shards.pop(2).unlink()
    status, output = verify(*shards)
    assert status == 1
    assert "this shard is missing" in output
    assert f"{shards[1]}: its schema differs" in output


def test_nan_and_infinity_are_counted(tmp_path, verify):
    x = np.array([np.nan, np.inf, -np.inf, 3e38, 3e38], "f4")
    path = write_graphs(
        tmp_path / "g", [Graph(nodes={"x": x, "large": np.full(5, 3e38, "f4")})] * 2
    )
    status, output = verify(path)
    assert status == 0
    assert "'x' has 2 NaN and 4 infinite" in output
    assert "large" not in output.replace(str(path), "")
    assert verify(path, "--finite")[0] == 1


@pytest.mark.parametrize("options", [{}, {"lean": True, "all_atoms": True}, {"nodes": "atoms"}])
def test_converted_proteins_pass_the_finite_check(tmp_path, verify, options):
    structures = Path(__file__).parents[2] / "fixtures" / "structures"
    convert_files(structures, tmp_path / "g", workers=1, **options)
    assert verify(tmp_path / "g", "--finite")[0] == 0


@pytest.mark.parametrize(("source", "status"), [("protein", 0), ("camera", 1)])
def test_finite_check_allows_nan_resolution_only_for_proteins(tmp_path, verify, source, status):
    graph = Graph(context={"resolution": np.nan}, metadata={"source": source})
    assert verify(write_graphs(tmp_path / "g", [graph]), "--finite")[0] == status


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (lambda data: b"\n<!DOCTYPE html><title>403</title>", "HTML"),
        (lambda data: b"0 120\n120 98\n", "an index"),
        (lambda data: data[:2000].ljust(len(data), b"\0"), "zero-filled tail"),
        (lambda data: data.replace(b"\n", b"\r\n"), "text-mode transfer"),
        (lambda data: data.decode(errors="replace").encode(), "saved as text"),
        (lambda data: gzip.compress(data)[:-3], "gzip stream is truncated"),
        (lambda data: b"", "empty"),
    ],
)
def test_wrong_file_types_and_transfer_errors_are_diagnosed(tmp_path, verify, corrupt, message):
    (tmp_path / "f").write_bytes(corrupt(write_graphs(tmp_path / "g", GRAPHS).read_bytes()))
    status, output = verify(tmp_path / "f")
    assert status == 1
    assert message in output


def test_invalid_input_paths_are_reported(tmp_path, verify):
    assert verify(tmp_path / "*.tfrecord") == (2, f"error: {tmp_path}/*.tfrecord: no such file.\n")
    assert verify(tmp_path)[0] == 2
    assert "an index" in verify(get_index_path(write_graphs(tmp_path / "g", GRAPHS)))[1]


def test_control_characters_are_escaped_in_output(tmp_path, verify):
    path = write_graphs(tmp_path / "\x1b[2J", [Graph(context={"\x1b[31m": np.nan, "id": "\a"})] * 2)
    overwrite_bytes(path, 20, b"\xff")
    output = verify(path, "--repair", "-o", tmp_path / "out")[1]
    assert "\\x1b[2J" in output
    assert output.replace("\n", "").isprintable()


def test_external_files_can_be_verified_reindexed_and_repaired(tmp_path, verify):
    path = write_raw_records(tmp_path / "f", [b"one", b"two", b"three"])
    assert "completeness cannot be verified" in verify(path)[1]
    assert verify(path, "--reindex")[0] == 0
    assert (tmp_path / "f_idx").read_text() == "0 19\n19 19\n38 21\n"
    assert verify(path) == (0, "OK: 3 record(s) in 1 file(s).\n")
    path.write_bytes(path.read_bytes()[:38])
    assert verify(path, "--reindex")[0] == verify(path)[0] == 1
    assert "lost 1 record(s): 2." in verify(path, "--repair", "-o", tmp_path / "out")[1]
    assert list(read_records(tmp_path / "out")) == [b"one", b"two"]


@pytest.mark.parametrize("options", WRITER_OPTIONS.values(), ids=WRITER_OPTIONS)
def test_reindex_rebuilds_index_but_rejects_truncated_data(tmp_path, verify, options):
    path = write_graphs(tmp_path / "g", GRAPHS, **options)
    original, data = get_index_path(path).read_bytes(), path.read_bytes()
    get_index_path(path).write_bytes(b"junk")
    assert verify(path, "--reindex")[0] == 0
    assert get_index_path(path).read_bytes() == original
    path.write_bytes(data * 2)
    assert verify(path, "--reindex")[0] == verify(path)[0] == 0
    path.write_bytes(data)  # Valid on its own, but shorter than its index says.
    assert verify(path, "--reindex")[0] == verify(path)[0] == 1


def test_repair_reports_lost_records(tmp_path, verify):
    offsets = get_frame_offsets(path := write_graphs(tmp_path / "g", GRAPHS))
    overwrite_bytes(path, offsets[4] + 50, bytes(offsets[6] - offsets[4]))
    path.write_bytes(path.read_bytes()[: offsets[18] + 5])
    status, output = verify(path, "--repair", "-o", tmp_path / "out")
    assert status == 1
    assert "lost 5 record(s): 4-6, 18-19. Their ids: 'm4', 'm5', 'm6', 'm18', 'm19'." in output
    assert list(Reader(tmp_path / "out")) == GRAPHS[:4] + GRAPHS[7:18]
    get_index_path(path).unlink()
    assert "more may be lost" in verify(path, "--repair", "-o", tmp_path / "again")[1]
    (tmp_path / "link").symlink_to(tmp_path)
    status, output = verify(path, "--repair", "--overwrite", "-o", tmp_path / "link" / "g")
    assert status == 2
    assert "would replace" in output


@pytest.mark.parametrize("replacement", [b"", b"more"])
def test_repair_loses_one_graph_after_byte_insertion_or_deletion(tmp_path, verify, replacement):
    offsets = get_frame_offsets(path := write_graphs(tmp_path / "g", GRAPHS))
    data = path.read_bytes()
    path.write_bytes(data[: offsets[2] + 40] + replacement + data[offsets[2] + 41 :])
    verify(path, "--repair", "-o", tmp_path / "out")
    assert list(Reader(tmp_path / "out")) == GRAPHS[:2] + GRAPHS[3:]


@pytest.mark.parametrize("corrupt_bytes", [1, 12])
def test_repair_ignores_records_nested_in_payload(tmp_path, verify, corrupt_bytes):
    inner = write_raw_records(tmp_path / "inner", [b"a", b"b", b"c"]).read_bytes()
    payloads = [b"first", b"..." + inner + b"..." + inner, b"last"]
    overwrite_bytes(write_raw_records(tmp_path / "f", payloads), 21, b"\xee" * corrupt_bytes)
    verify(tmp_path / "f", "--repair", "-o", tmp_path / "out")
    assert list(read_records(tmp_path / "out")) == [b"first", b"last"]


@pytest.mark.parametrize("indexed", [True, False])
@pytest.mark.parametrize("corrupt_bytes", [12, 40])
def test_repair_ignores_nested_records_with_same_schema(tmp_path, verify, corrupt_bytes, indexed):
    inner = write_graphs(tmp_path / "inner", [Graph(context={"blob": b"inner"})] * 5).read_bytes()
    graphs = [Graph(context={"blob": blob}) for blob in (b"first", inner, b"last")]
    path = write_graphs(tmp_path / "g", graphs)
    overwrite_bytes(path, get_frame_offsets(path)[1], bytes(corrupt_bytes))
    if not indexed:
        get_index_path(path).unlink()
    verify(path, "--repair", "-o", tmp_path / "out")
    assert list(Reader(tmp_path / "out")) == graphs[::2]


def test_repair_recovers_partial_output_after_exception(tmp_path, verify):
    with pytest.raises(IndexError):
        write_graphs(tmp_path / "g", (GRAPHS[n] for n in range(21)), shard_bytes=3000)
    assert verify(tmp_path / "g.partial", "--repair", "-o", tmp_path / "g")[0] == 2
    assert verify(tmp_path / "g.partial", "--repair", "-o", tmp_path / "out")[0] == 1
    assert list(Reader(tmp_path / "out")) == GRAPHS


def test_duplicate_ids_across_files_are_reported(tmp_path, verify):
    write_graphs(tmp_path / "a", GRAPHS[:10])
    write_graphs(tmp_path / "b", GRAPHS[10:] + GRAPHS[19:])
    write_graphs(
        tmp_path / "side", [Graph(context={"id": graph["id"], "z": 1}) for graph in GRAPHS]
    )
    assert verify(tmp_path) == (0, "OK: 41 record(s) in 3 file(s).\n")
    duplicates = [GRAPHS[7], make_molecule(30), GRAPHS[12], GRAPHS[3]]
    get_index_path(
        write_graphs(tmp_path / "c", [g.replace(edge_attr=None) for g in duplicates])
    ).unlink()
    status, output = verify(tmp_path)
    assert status == 0
    assert (
        f"c: note: 3 of its ids are in other files too, such as 'm7', 'm3' in {tmp_path}/a."
        in output
    )


def test_unfinished_output_is_not_reported_as_corrupt(tmp_path, verify):
    write_graphs(tmp_path / "a", GRAPHS)
    with pytest.raises(IndexError):
        write_graphs(tmp_path / "b", (GRAPHS[n] for n in range(21)))
    status, output = verify(tmp_path)
    assert (status, "UNFINISHED" in output, "DAMAGED" in output) == (1, True, False)
    assert json.loads(verify(tmp_path, "--json")[1])["status"] == "unfinished"


def test_vocabulary_mismatch_across_files_is_reported(tmp_path, verify):
    for name, vocabulary in ("a", "pq"), ("b", "qp"):
        write_graphs(tmp_path / name, [Graph(context={"y": Field(1, vocabulary=list(vocabulary))})])
    assert "in the vocabulary of field 'y', 0 is" in verify(tmp_path)[1]
