"""The package and the specification's reference reader agree on valid and corrupt files."""

import struct
import subprocess
import sys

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

from graphrecord import Field, Graph, GraphRecordError, Reader
from graphrecord.model.arrays import NUMBER_TYPES, get_numpy_dtype
from tools import reference_reader as reference

ALL_KINDS = {**WRITER_OPTIONS, "chunked zstd": {"compression": "zstd", "chunk_bytes": 400}}
parametrize_writer_options = pytest.mark.parametrize("options", ALL_KINDS.values(), ids=ALL_KINDS)


def make_empty_graph(number):
    return Graph()


def make_graph_with_empty_fields(number):
    nodes = {"x": np.zeros((0, 3)), "names": np.array([], str)}
    return Graph(nodes=nodes, edge_index=[], context={"id": "", "flat": np.zeros((2, 0))})


def make_graph_with_integer_id(number):
    return Graph(num_nodes=70_000 * number, context={"id": np.int16(-number), "é" * 70: True})


def make_compressible_graph(number):
    """The body length is not a multiple of 4, and the body compresses best with byte shuffling."""
    return Graph(nodes={"x": np.arange(3000, dtype="f4") / 7}, context={"id": b"\xff" * number})


def assert_same_graphs(actual, expected):
    assert len(actual) == len(expected)
    for actual_graph, expected_graph in zip(actual, expected, strict=True):
        assert actual_graph.schema == (
            expected_graph.schema.sets,
            expected_graph.schema.fields,
            expected_graph.schema.metadata,
        )
        assert actual_graph.sizes == expected_graph.sizes
        for name, value in expected_graph.items():
            if isinstance(value, np.ndarray):
                assert actual_graph.values[name].shape == value.shape
                assert actual_graph.values[name].tobytes() == value.tobytes()
            else:
                assert actual_graph.values[name] == value


def assert_both_reject(path, cause=None):
    with pytest.raises(reference.FormatError, match=cause):
        reference.read_file(path)
    with pytest.raises(GraphRecordError):
        list(Reader(path))


def encode_frame(payload):
    length = struct.pack("<Q", len(payload))
    return b"".join(
        p + struct.pack("<I", reference.compute_masked_crc(p)) for p in (length, payload)
    )


@pytest.mark.parametrize(
    "make_graph",
    [
        make_molecule,
        make_dense_graph,
        make_heterogeneous_graph,
        make_empty_graph,
        make_graph_with_empty_fields,
        make_graph_with_integer_id,
        make_compressible_graph,
    ],
)
@parametrize_writer_options
def test_both_readers_return_written_graphs(tmp_path, options, make_graph):
    graphs = [make_graph(number) for number in range(7)]
    path = write_graphs(tmp_path / "g", graphs, **options)
    actual = reference.read_file(path)
    assert_same_graphs(actual, graphs)
    assert_same_graphs(actual, Reader(path))


@parametrize_writer_options
def test_all_numeric_dtypes_are_read(tmp_path, options):
    assert set(reference.TYPES.values()) == {*NUMBER_TYPES, "str", "bytes"}
    for name in NUMBER_TYPES:
        bits = np.random.default_rng(0).integers(0, 2 if name == "bool" else 256, (9, 48), "u1")
        graphs = [Graph(nodes={"x": bits.view(get_numpy_dtype(name))})]
        assert_same_graphs(
            reference.read_file(write_graphs(tmp_path / name, graphs, **options)), graphs
        )


def test_samples_cover_all_chunk_kinds(tmp_path):
    kinds = set()
    for name, options in ALL_KINDS.items():
        for make_graph in make_heterogeneous_graph, make_compressible_graph:
            for frame in read_frames(
                write_graphs(tmp_path / name, [make_graph(1)], overwrite=True, **options)
            ):
                record = reference.Cursor(frame[14:])
                record.read_delimited(0x22), record.read_delimited(0x2A)
                if record.read_exactly(1) == b"\x32":
                    chunk = reference.parse_message(record.read_exactly(record.read_varint()))
                    kinds.add((bool(chunk[3]), bool(chunk[4])))
    assert kinds == {(False, False), (True, False), (True, True)}


def test_concatenated_files_of_different_kinds_are_read(tmp_path):
    graphs = [make_heterogeneous_graph(number) for number in range(3)]
    paths = [
        write_graphs(tmp_path / name, graphs, **options) for name, options in ALL_KINDS.items()
    ]
    path = tmp_path / "joined"
    path.write_bytes(b"".join(part_path.read_bytes() for part_path in paths))
    assert_same_graphs(reference.read_file(path), graphs * len(paths))
    assert list(Reader(path)) == graphs * len(paths)


def test_each_shard_is_self_contained(tmp_path):
    graphs = [make_molecule(number) for number in range(20)]
    write_graphs(tmp_path / "g.tfrecord", graphs, shard_bytes=3000)
    shards = sorted(tmp_path.glob("g-*-of-*.tfrecord"))
    assert len(shards) > 2
    assert all(get_index_path(shard).exists() for shard in shards)
    assert_same_graphs([graph for shard in shards for graph in reference.read_file(shard)], graphs)


def test_zero_byte_file_requires_index(tmp_path):
    path = write_graphs(tmp_path / "g", [])
    assert reference.read_file(path) == list(Reader(path)) == []
    get_index_path(path).unlink()
    assert_both_reject(path, "empty")


@parametrize_writer_options
def test_bit_flips_and_truncation_are_rejected(tmp_path, options):
    data = write_graphs(tmp_path / "g", map(make_molecule, range(2)), **options).read_bytes()
    path = tmp_path / "corrupt"
    for offset in range(1, len(data), 7):
        path.write_bytes(data[:offset] + bytes([data[offset] ^ 1]) + data[offset + 1 :])
        assert_both_reject(path, "CRC")
        path.write_bytes(data[:offset])
        assert_both_reject(path)


@parametrize_writer_options
def test_missing_duplicated_swapped_and_substituted_frames_are_rejected(tmp_path, options):
    frames = read_frames(write_graphs(tmp_path / "g", map(make_molecule, range(3)), **options))
    other_frames = read_frames(
        write_graphs(tmp_path / "other", map(make_molecule, range(3, 9)), **options)
    )
    path = tmp_path / "corrupt"
    for index, frame in enumerate(frames):
        before, after = frames[:index], frames[index + 1 :]
        cases = [
            [*before, *middle, *after] for middle in ([], [frame, frame], [other_frames[index]])
        ]
        if after:
            cases += [[*before, after[0], frame, *after[1:]], [*before, frame]]
        for case in cases:
            path.write_bytes(b"".join(case))
            assert_both_reject(path)


def test_concatenated_files_with_different_schemas_are_rejected(tmp_path):
    paths = [
        write_graphs(tmp_path / str(width), [make_molecule(0, feature_count=width)])
        for width in (3, 4)
    ]
    (tmp_path / "joined").write_bytes(b"".join(part_path.read_bytes() for part_path in paths))
    assert_both_reject(tmp_path / "joined", "schema")


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (b"\x18\x01\x22", b"\x18\x03\x22", "upgrade"),
        (struct.pack("<Q", 77), struct.pack("<Q", 78), "sizes|truncated|inside"),
        (struct.pack("<i", 66), struct.pack("<i", 77), "out of range"),
        (struct.pack("<i", 66), struct.pack("<i", -1), "out of range"),
        (b"abc", b"ab\xff", "malformed"),
    ],
    ids=["version", "sizes", "high index", "negative index", "not UTF-8"],
)
def test_malformed_payload_with_valid_crc_is_rejected(tmp_path, old, new, cause):
    context = {"best": Field(np.int32(66), into="node"), "id": "abc"}
    (frame,) = read_frames(
        write_graphs(tmp_path / "g", [Graph({"x": np.ones(77, "u1")}, context=context)])
    )
    payload = frame[12:-4]
    assert encode_frame(payload) == frame
    assert payload.count(old) == 1
    (tmp_path / "malformed").write_bytes(encode_frame(payload.replace(old, new)))
    assert_both_reject(tmp_path / "malformed", cause)


def test_corrupt_or_mismatched_index_is_rejected(tmp_path):
    path = write_graphs(tmp_path / "g", map(make_molecule, range(3)))
    valid_index = get_index_path(path).read_bytes()
    invalid_indexes = [
        get_index_path(write_graphs(tmp_path / "other", map(make_molecule, [1, 0, 2]))).read_bytes()
    ]
    for offset in range(len(valid_index)):
        invalid_indexes += [
            valid_index[:offset],
            valid_index[:offset] + bytes([valid_index[offset] ^ 1]) + valid_index[offset + 1 :],
        ]
    for index in invalid_indexes:
        get_index_path(path).write_bytes(index)
        with pytest.raises(reference.FormatError):
            reference.read_file(path)


def test_reference_reader_runs_without_package_dependencies(tmp_path):
    path = write_graphs(tmp_path / "g", map(make_heterogeneous_graph, range(3)), compression="zstd")
    program = (
        "import runpy, sys; "
        "sys.modules.update(graphrecord=None, google=None, fastcrc=None); "
        f"runpy.run_path({reference.__file__!r}, run_name='__main__')"
    )
    output = subprocess.check_output([sys.executable, "-c", program, path], text=True)
    assert output == f"{path}: 3 graphs\n"
