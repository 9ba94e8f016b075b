import pickle
import shutil
import subprocess
import sys
from itertools import islice
from unittest.mock import Mock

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

from graphrecord import Graph, GraphRecordError, Reader, RecordWriter, read_records
from graphrecord.commands.verify import main as verify
from graphrecord.dataset_io.read.graphs import GraphCatalog

GRAPHS = [make_molecule(number, node_count=8) for number in range(12)]
parametrize_writer_options = pytest.mark.parametrize(
    "options", WRITER_OPTIONS.values(), ids=WRITER_OPTIONS
)


@parametrize_writer_options
@pytest.mark.parametrize("make_graph", [make_molecule, make_dense_graph, make_heterogeneous_graph])
def test_iteration_in_blocks_yields_independent_graphs(tmp_path, make_graph, options):
    expected = list(map(make_graph, range(150)))
    options = {**options, "chunk_bytes": 800} if "chunk_bytes" in options else options
    actual = list(Reader(write_graphs(tmp_path / "g", expected, **options)))
    assert actual == expected
    for _, value in actual[-1].items():
        if isinstance(value, np.ndarray):  # A view would keep its whole block alive.
            assert value.flags.owndata
            assert value.flags.writeable


def test_corrupt_graph_in_a_block_raises_at_its_position(tmp_path):
    graphs = [make_molecule(number, node_count=8) for number in range(150)]
    data = bytearray((path := write_graphs(tmp_path / "g", graphs)).read_bytes())
    data[data.index(graphs[100]["x"].tobytes())] ^= 1
    path.write_bytes(data)
    iterator = iter(Reader(path))
    assert list(islice(iterator, 100)) == graphs[:100]
    with pytest.raises(GraphRecordError, match="record 100 "):
        next(iterator)
    assert list(iterator) == graphs[101:]
    assert list(Reader(path, on_error="skip")) == graphs[:100] + graphs[101:]


@pytest.mark.parametrize("method", ["read_columns", "estimate_graph_bytes"])
def test_interrupted_iteration_never_ends_early(tmp_path, monkeypatch, method):
    graphs = list(map(make_molecule, range(150)))
    iterator = iter(Reader(write_graphs(tmp_path / "g", graphs)))
    assert list(islice(iterator, 21)) == graphs[:21]  # Blocks of 1, 4 and 16 graphs.
    with monkeypatch.context() as patch:
        patch.setattr(GraphCatalog, method, Mock(side_effect=KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            next(iterator)
    if method == "read_columns":
        assert list(iterator) == graphs[22:]
    else:
        with pytest.raises(GraphRecordError, match="cannot continue"):
            next(iterator)


def test_reader_implements_sequence_protocol(tmp_path):
    reader = Reader(write_graphs(tmp_path / "g", GRAPHS, shard_bytes=1500))
    assert len(reader) == 12
    assert (reader[np.int8(3)], reader[-1], reader[2:9:3]) == (GRAPHS[3], GRAPHS[-1], GRAPHS[2:9:3])
    assert reader.sizes["edge"].tolist() == [graph.num_edges for graph in GRAPHS]
    assert list(pickle.loads(pickle.dumps(reader))) == GRAPHS
    for out_of_range in 12, -13:
        with pytest.raises(IndexError):
            reader[out_of_range]


@pytest.mark.parametrize("indexed", [True, False])
def test_column_returns_field_values(tmp_path, indexed):
    path = write_graphs(tmp_path / "g", GRAPHS)
    if not indexed:
        get_index_path(path).unlink()
    reader = Reader(path)
    assert reader.column("id") == [f"m{number}" for number in range(12)]
    assert reader.column("y").tolist() == list(range(12))
    np.testing.assert_array_equal(reader.column("x")[5], GRAPHS[5]["x"])
    with pytest.raises(GraphRecordError, match=r"no field 'z'.*'x'"):
        reader.column("z")


def test_integer_ids(tmp_path):
    graphs = [Graph(context={"id": number}) for number in (5, -2, 2**40)]
    assert Reader(write_graphs(tmp_path / "g", graphs)).column("id").tolist() == [5, -2, 2**40]


def test_concatenated_files_are_readable(tmp_path):
    paths = [
        write_graphs(tmp_path / kind, GRAPHS, **options) for kind, options in WRITER_OPTIONS.items()
    ]
    paths[0].write_bytes(b"".join(path.read_bytes() for path in [*paths, paths[2]]))
    assert list(Reader(paths[0])) == GRAPHS * 4  # The first file's index is now stale.
    get_index_path(paths[0]).unlink()
    assert verify([str(paths[0])]) == 0


@pytest.mark.parametrize("indexed", [True, False])
@parametrize_writer_options
def test_missing_duplicated_and_swapped_frames_are_detected(tmp_path, options, indexed):
    path = write_graphs(tmp_path / "g", GRAPHS[:4], **options)
    if not indexed:
        get_index_path(path).unlink()
    frames = read_frames(path)
    for k in range(len(frames)):
        variants = [frames[:k], frames[:k] + frames[k + 1 :], frames[: k + 1] + frames[k:]]
        if k:
            variants.append([*frames[: k - 1], frames[k], frames[k - 1], *frames[k + 1 :]])
        for variant in variants:
            path.write_bytes(b"".join(variant))
            with pytest.raises(GraphRecordError):
                list(Reader(path))
            assert verify([str(path)]) == 1


@pytest.mark.parametrize("indexed", [True, False])
@parametrize_writer_options
def test_corrupt_record_skips_one_graph(tmp_path, options, indexed, caplog):
    path = write_graphs(tmp_path / "g", GRAPHS, **options)
    record_offset = write_graphs(tmp_path / "before", GRAPHS[:5], **options).stat().st_size
    data = bytearray(path.read_bytes())
    data[record_offset + 200] ^= 1
    path.write_bytes(data)
    if not indexed:
        get_index_path(path).unlink()
    message = f"g: record 5 at byte {record_offset:,}: payload checksum does not match"
    with pytest.raises(GraphRecordError, match=message):
        list(Reader(path))
    reader = Reader(path, on_error="skip")
    assert list(reader) == GRAPHS[:5] + GRAPHS[6:]
    assert reader[6] == GRAPHS[6]
    assert message in caplog.text


def test_index_of_other_file_with_same_shape_is_ignored(tmp_path):
    expected, other = ([Graph(context={"id": k}) for k in ids] for ids in ([1, 2, 3], [9, 2, 3]))
    path = write_graphs(tmp_path / "g", expected)
    shutil.copy(get_index_path(write_graphs(tmp_path / "other", other)), get_index_path(path))
    assert list(Reader(path)) == expected
    assert Reader(path).column("id").tolist() == [1, 2, 3]
    assert verify([str(path)]) == 1


def test_newer_format_version_error_suggests_upgrade(tmp_path):
    with RecordWriter(tmp_path / "new") as writer:
        for payload in read_records(write_graphs(tmp_path / "g", GRAPHS)):
            writer.write(b"\x18\x03" + payload[2:])
    with pytest.raises(GraphRecordError, match=r"version 3.*Upgrade"):
        Reader(tmp_path / "new", on_error="skip")
    assert verify([str(tmp_path / "new")]) == 2


def test_ambiguous_or_incomplete_sources_are_rejected(tmp_path):
    path = write_graphs(tmp_path / "a" / "g.tfrecord", GRAPHS, shard_bytes=2000)
    shards = sorted(path.parent.glob("*.tfrecord"))
    with pytest.raises(GraphRecordError, match="named twice"):
        Reader([path, shards[0]])
    with pytest.raises(GraphRecordError, match="schema differs"):
        Reader([path, write_graphs(tmp_path / "dense", [make_dense_graph(0)])])
    conflicting_shard = shutil.copy(shards[0], path.with_name("g-00000-of-00001.tfrecord"))
    for source in path, path.parent, path.parent / "*":
        with pytest.raises(GraphRecordError, match="two datasets of the same name"):
            Reader(source)
    conflicting_shard.unlink()
    shards.pop().unlink()
    for source in path, path.parent, path.parent / "g-*", shards:
        with pytest.raises(GraphRecordError, match="shard is missing"):
            Reader(source)
    assert Reader(shards[0])[0] == GRAPHS[0]
    with pytest.raises(GraphRecordError, match="no such file"):
        Reader(tmp_path / "absent*")


def test_reads_more_shards_than_descriptor_limit_without_importing_torch(tmp_path):
    write_graphs(tmp_path / "g", (Graph(context={"y": y}) for y in range(150)), shard_bytes=1)
    script = """
import resource, sys
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
from graphrecord import Reader
reader = Reader(sys.argv[1])
assert reader.column("y").tolist() == [g["y"] for g in reader] == list(range(150))
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "g"], check=True)


def test_missing_frame_skips_one_graph_despite_stale_index(tmp_path):
    path = write_graphs(tmp_path / "g", GRAPHS)
    frames = read_frames(path)
    path.write_bytes(b"".join(frames[:2] + frames[3:]))
    assert list(Reader(path, on_error="skip")) == GRAPHS[:2] + GRAPHS[3:]


def test_directory_source_does_not_silently_omit_data(tmp_path):
    write_graphs(tmp_path / "run.log", GRAPHS)
    (tmp_path / "README").write_text("Notes.")
    assert list(Reader(tmp_path)) == GRAPHS
    with pytest.raises(ZeroDivisionError):
        write_graphs(tmp_path / "more", (GRAPHS[1 // n] for n in (1, 0)))
    with pytest.raises(GraphRecordError, match=r"more.partial.*stopped early"):
        Reader(tmp_path)
