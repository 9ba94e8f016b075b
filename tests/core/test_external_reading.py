"""External Example files: encodings, features=, and errors other than corruption."""

import errno
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from google.protobuf.message import DecodeError
from hypothesis import given
from hypothesis import strategies as st
from samples import assert_same_batch, write_graphs

from graphrecord import Field, Graph, GraphDataset, GraphRecordError, Reader, RecordWriter, collate
from graphrecord.commands.verify import main as verify
from graphrecord.errors import MalformedError
from graphrecord.external.features import parse_record, parse_record_zero_copy
from graphrecord.format.example_pb2 import BytesList, Example


def encode_example(**features):
    message = Example()
    for name, values in features.items():
        feature = message.features.feature[name]
        if isinstance(values, np.ndarray):
            values = [values.tobytes()]
        if values is not None:
            kind = {float: "float_list", int: "int64_list"}.get(type(values[0]) if values else None)
            getattr(feature, kind or "bytes_list").value.extend(values)
    return message.SerializeToString()


def write_examples(path, records, compression=None):
    with RecordWriter(path, compression) as writer:
        for record in records:
            writer.write(encode_example(**record))
    return path


def try_parse(parse, payload):
    try:
        features = parse(payload).features
    except (MalformedError, DecodeError):
        return None
    return {
        name: list(map(bytes, values)) if type(values) is list else (values.dtype, values.tobytes())
        for name, values in features.items()
    }


VALUES = st.one_of(
    st.none(),
    st.lists(st.sampled_from([b"", b"\n\x01", *map(bytes, (120, 127, 128, 16_380))]), max_size=2),
    st.lists(st.floats(width=32), max_size=40),
    st.lists(st.integers(0, 130), max_size=3),
    st.lists(st.integers(-(2**63), 2**63 - 1), max_size=3),
)
NAMES = st.sampled_from(["", "a", "b", "\x12", "é", "n" * 18, "long" * 40])


@given(st.lists(st.dictionaries(NAMES, VALUES, max_size=3), min_size=1, max_size=2), st.data())
def test_slicing_parser_matches_protobuf(records, data):
    entries = b"".join(
        Example.FromString(encode_example(**r)).features.SerializeToString() for r in records
    )
    # One map that may repeat a name. BytesList adds the same tag and length prefix as Example.
    payload = BytesList(value=[entries]).SerializeToString()
    mutated = bytearray(payload)
    mutated[data.draw(st.integers(0, min(len(payload), 40) - 1))] = data.draw(st.integers(0, 255))
    assert try_parse(parse_record, payload) is not None
    for candidate in payload, bytes(mutated), payload[:-1]:
        expected = try_parse(parse_record, candidate)
        assert (
            try_parse(parse_record_zero_copy, candidate)
            == try_parse(parse_record_zero_copy, memoryview(candidate))
            == expected
        )


def make_mesh(number):
    rng, nodes, edges = np.random.default_rng(number), number % 5 + 1, number % 4
    return Graph(
        fields={
            "pos": Field(rng.random((nodes, 3), np.float32), "node"),
            "contact": Field(rng.random((nodes, nodes, 2)) < 0.5, ("node", "node")),
            "cells": Field(rng.integers(nodes, size=(2 * edges, 3), dtype="i4"), "cell", "node"),
            "box": Field(rng.random((3, 3))),
            "y": Field(np.int16(number)),
            "id": Field(f"é{number}"),
        },
        edge_index=rng.integers(nodes, size=(2, edges)),
    )


def get_feature_values(graph):
    return {n: [v.encode()] if n == "id" else np.asarray(v) for n, v in graph.items()}


def test_printed_schema_round_trips_as_features(tmp_path, convert):
    graphs = list(map(make_mesh, range(12)))
    path = write_examples(tmp_path / "f.tfrecord", map(get_feature_values, graphs))
    features = dict(line.split(": ") for line in str(graphs[0].schema).splitlines())
    assert list(Reader(path, features=features)) == graphs
    (batch,) = GraphDataset(path, features=features, batch_size=12, layout="disjoint")
    assert_same_batch(batch, collate(list(Reader(path, features=features)), layout="disjoint"))
    assert batch["cells"].tolist() == collate(graphs, layout="disjoint")["cells"].tolist()
    assert (
        convert(path, features=[f"{name}={type_spec}" for name, type_spec in features.items()])
        == graphs
    )


@pytest.mark.parametrize(
    ("type_spec", "dims", "shape"),
    [
        ("int32", ("x",), (12,)),
        (np.dtype("int32"), ("x",), (12,)),
        ((np.int32, (-1, 3)), ("x", 3), (4, 3)),
        (("int32", [None, 3]), ("x", 3), (4, 3)),
        ("int32[atom, atom, 3]", ("atom", "atom", 3), (2, 2, 3)),
    ],
)
def test_feature_type_spec_formats(tmp_path, type_spec, dims, shape):
    x = np.arange(12, dtype=np.int32)
    path = write_examples(
        tmp_path / "f", [{"x": x, "v": [0.5] * 4}, {"v": [1.5] * 2}, {"x": x[:3]}]
    )
    reader = Reader(path, features={"x": type_spec, "v": "float32[step, 2]"})
    assert reader.schema["x"].dims == dims
    assert np.array_equal(reader[0]["x"], x.reshape(shape))
    assert reader[0]["x"].flags.writeable
    assert (reader[1]["x"].size, reader[1]["v"].tolist()) == (0, [[1.5, 1.5]])


@pytest.mark.parametrize(
    ("features", "message"),
    [
        ({"x": "float32[node, 5]"}, r"record 0.*'x' has 6 values.*float32\[node, 5\]"),
        ({"x": "float32[node]", "n": "int64[node]"}, r"'n' has 2 values.*shape \[6\]"),
        ({"x": "complex128"}, "'x' is not the bytes of complex128"),
        ({"x": "float32[a, b]"}, "whose sizes no other feature gives"),
        ({"x": "float32[2, node]"}, "sets must be its leading axes"),
        ({"x": "float"}, "unknown type 'float'"),
        ({"x": "float32[-2]"}, "unknown type"),
        ({"x": "str"}, "is not UTF-8"),
        ({"n": "int32"}, "'n' is a list of int64"),
        ({"n": "int64[2] into node"}, "must also give a feature over that set"),
        ({"n": "int64[2] into node", "x": "float32[node, 3]"}, "index 7 is out of range"),
        ({"z": "int32"}, r"names 'z', but the features are \['n', 'x'\]"),
        (["x"], "takes a dict"),
    ],
)
def test_mismatched_feature_specs_are_rejected(tmp_path, features, message):
    path = write_examples(tmp_path / "f", [{"x": np.ones(6, np.float32), "n": [0, 7]}])
    with pytest.raises(GraphRecordError, match=message):
        Reader(path, features=features, on_error="skip")


@pytest.mark.parametrize("compression", [None, "gzip"])
@pytest.mark.parametrize("size", [10, 100_000])
def test_io_error_is_not_skipped(tmp_path, monkeypatch, compression, size):
    records = [{"x": [np.random.default_rng(n).bytes(size)]} for n in range(3)]
    reader = Reader(write_examples(tmp_path / "f", records, compression), on_error="skip")

    def raise_estale(*_):
        raise OSError(errno.ESTALE, "Stale file handle")

    monkeypatch.setattr(os, "pread", raise_estale)
    with pytest.raises(GraphRecordError, match="Stale file handle"):
        list(reader)


def count_unlinked_open_files():
    paths = [f"/dev/fd/{number}" for number in os.listdir("/dev/fd")]
    return sum(os.path.isfile(path) and not os.stat(path).st_nlink for path in paths)


def test_small_compressed_datasets_share_one_descriptor(tmp_path):
    before = count_unlinked_open_files()
    paths = [write_examples(tmp_path / str(n), [{"n": [n]}], "gzip") for n in range(4)]
    readers = list(map(Reader, paths))
    assert count_unlinked_open_files() <= before + 1
    assert [reader[0]["n"].item() for reader in readers] == list(range(4))


def test_concurrent_sequential_reads(tmp_path):
    for shard in range(3):
        numbers = range(300 * shard, 300 * shard + 300)
        write_examples(
            tmp_path / f"{shard}.tfrecord", ({"n": [n], "x": [bytes(3 * n)]} for n in numbers)
        )
    reader = Reader(tmp_path)
    with ThreadPoolExecutor(4) as pool:
        actual = pool.map(lambda start: [g["n"].item() for g in reader[start:]], range(0, 900, 250))
    assert list(actual) == [list(range(start, 900)) for start in range(0, 900, 250)]


def test_bit_flip_at_any_offset_of_open_file_is_detected(tmp_path):
    path = write_examples(tmp_path / "f", [{"x": [bytes([n])]} for n in range(3)])
    reader, original, status = Reader(path, on_error="skip"), path.read_bytes(), path.stat()
    for offset in range(len(original)):
        path.write_bytes(original[:offset] + bytes([original[offset] ^ 1]) + original[offset + 1 :])
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
        lost_record = 3 * offset // len(original)
        assert [graph["x"][0] for graph in reader] == [n for n in range(3) if n != lost_record]


def test_verify_detects_native_file_replaced_by_examples(tmp_path, capsys):
    path = write_graphs(tmp_path / "g.tfrecord", [make_mesh(1)])
    path.write_bytes(write_examples(tmp_path / "f", [{"n": [1]}]).read_bytes())
    assert verify([str(path)]) == 1
    assert "its index belongs to a graphrecord file" in capsys.readouterr().out
