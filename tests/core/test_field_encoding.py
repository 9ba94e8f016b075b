"""Format version 2: exact round trips, malformed contents, and use beside version 1."""

import json
import shutil
import struct
import tempfile
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import assert_same_batch, get_index_path, write_graphs

from graphrecord import (
    Field,
    Graph,
    GraphDataset,
    GraphRecordError,
    Reader,
    collate,
    convert_files,
    read_records,
)
from graphrecord.commands.verify import main as verify
from graphrecord.format.chunks import encode_chunk_header
from graphrecord.format.decode import unpack
from graphrecord.format.index import CHUNKED, MAGIC, TableBuilder, encode_index
from graphrecord.format.record_layout import TAIL, get_record_layout
from graphrecord.format.record_pb2 import Chunk, IndexHeader, Record
from graphrecord.format.schemas import encode_schema
from graphrecord.model.columns import unpack_graphs
from graphrecord.tfrecord.framing import encode_frame_buffers
from tools import reference_reader
from tools.golden_files import describe_graph, make_decimal_graph, make_grid

GOLDEN = Path(__file__).parents[2] / "fixtures" / "golden"
DTYPES = ["f4", "f8", "i2", "u2", "i4", "u4", "i8", "u8"]


def read_chunks(path):
    return [Record.FromString(payload).chunk for payload in read_records(path)]


def read_individually(path):
    reader = Reader(path)
    return [reader[position] for position in range(len(reader))]


def read_in_bulk(path):
    catalog = Reader(path)._catalog
    return unpack_graphs(catalog.read_columns(np.arange(len(catalog))))


def describe_with_each_reader(path):
    """Return the bits that the three decoders read, or None for one that rejects the file."""
    results = []
    for read_graphs in read_individually, read_in_bulk, read_with_reference_reader:
        try:
            results.append(list(map(describe_graph, read_graphs(path))))
        except (GraphRecordError, reference_reader.FormatError):
            results.append(None)
    return results


class ReferenceGraph(dict):
    sizes = None


def read_with_reference_reader(path):
    for stored in reference_reader.read_file(path):
        graph = ReferenceGraph(stored.values)
        graph.sizes = stored.sizes
        yield graph


@pytest.fixture
def bulk_reads_only(monkeypatch):
    """Without this, the fallback to single reads would hide a bulk decoder that always fails."""
    monkeypatch.setattr(unpack, "read_chunked_graph", None)


def generate_values(rng, shape, dtype):
    """Return a random walk or random integers, as decimals for floats, with some random bits."""
    limit = 10 ** rng.integers(0, 11)
    integers = rng.integers(-limit, limit, shape) * (rng.random(shape) < rng.choice([0, 0.1, 1, 1]))
    values = (integers.cumsum(0) if rng.random() < 0.5 else integers).astype(dtype)
    if values.dtype.kind == "f":
        values /= 10 ** int(rng.integers(0, 7))
        special = np.array([np.nan, -np.inf, np.inf, -0.0, 1e-40, 2**31, -(2**31)], dtype)
        is_special = rng.random(shape) < rng.choice([0, 0.02])
        values[is_special] = rng.choice(special, is_special.sum())
    bits = values.view(f"u{values.itemsize}")
    is_random = rng.random(shape) < rng.choice([0, 0, 0.03])
    bits[is_random] = rng.integers(0, 1 << 64, is_random.sum(), "u8").astype(bits.dtype)
    return values


@settings(max_examples=25)
@given(st.integers(0, 1 << 32))
def test_every_bit_pattern_round_trips(seed):
    rng = np.random.default_rng(seed)
    specs = [
        (rng.choice(DTYPES), [(), (1,), (3,), (2, 3), (7,)][rng.integers(5)]) for _ in range(4)
    ]
    graphs = []
    for node_count in rng.choice([0, 3, 150, 200, 400], 5):
        nodes = {
            f"f{k}": generate_values(rng, (node_count, *shape), dtype)
            for k, (dtype, shape) in enumerate(specs)
        }
        subset = nodes["f0"][rng.integers(0, max(node_count, 1), node_count // 2)]
        subset[:1] = 1
        fields = {"subset": Field(subset, "part"), "zeros": Field(np.zeros(node_count * 3), "slot")}
        graphs.append(Graph(nodes, fields=fields, context={"id": str(node_count)}))
    with tempfile.TemporaryDirectory() as directory:
        path = write_graphs(Path(directory, "g"), graphs, compression="zstd")
        assert describe_with_each_reader(path) == [list(map(describe_graph, graphs))] * 3


def make_chain(seed, residue_count=120):
    """Return a graph whose `backbone` repeats rows of `atom_pos`, with every kind of axis."""
    rng = np.random.default_rng(seed)
    steps = rng.integers(-1500, 1500, (residue_count * 8, 3))
    atom_pos = steps.cumsum(0).astype("f4") / np.float32(1000)
    atom_pos[seed % 2 :: 200] = np.nan
    nodes = np.arange(residue_count)
    return Graph(
        nodes={
            "backbone": atom_pos.reshape(-1, 8, 3)[:, :4],
            "type": rng.integers(0, 20, len(nodes)),
        },
        edge_index=np.stack([nodes, nodes[::-1]]),
        pairs={"gap": (nodes[:, None] - nodes).astype("i2")},
        fields={"atom_pos": Field(atom_pos, "atom")},
        context={"id": f"chain-{seed}", "nothing": np.zeros((0, 2))},
    )


@pytest.mark.parametrize("layout", ["disjoint", "padded"])
@pytest.mark.parametrize("fields", [None, ["backbone", "gap", "id"]])
def test_batch_equals_that_of_uncompressed_file(tmp_path, bulk_reads_only, layout, fields):
    graphs = [make_chain(seed, count) for seed, count in enumerate([90, 2, 120, 0, 60])]
    path = write_graphs(tmp_path / "g", graphs, compression="zstd")
    assert [chunk.encoded for chunk in read_chunks(path)] == [True, False, True, False, True]
    (actual,), (expected,) = (
        GraphDataset(source, batch_size=5, layout=layout, fields=fields)
        for source in (path, write_graphs(tmp_path / "plain", graphs))
    )
    assert list(actual) == list(expected)
    for name, tensor in actual.tensors().items():
        assert tensor.shape == expected[name].shape
        assert tensor.numpy().tobytes() == expected[name].numpy().tobytes()


def test_shuffled_raw_fields_are_decoded_in_bulk(bulk_reads_only):
    path = GOLDEN / "format-2" / "encoded.tfrecord"
    flags = [(chunk.encoded, chunk.shuffled) for chunk in read_chunks(path)]
    assert flags == [(False, False), (True, False), (True, True)]
    expected = json.loads(path.with_suffix(".json").read_text())["graphs"]
    assert list(map(describe_graph, read_in_bulk(path))) == expected


def test_decimals_take_under_half_their_size_and_repeated_rows_almost_nothing(tmp_path):
    graph = make_chain(0, 1000)
    atoms = {"atom_pos": Field(graph["atom_pos"], "atom")}
    sizes = [
        write_graphs(tmp_path / str(len(nodes)), [Graph(nodes, fields=atoms)], compression="zstd")
        .stat()
        .st_size
        for nodes in ({}, {"backbone": graph["backbone"]})
    ]
    assert sizes[0] < 0.42 * graph["atom_pos"].nbytes
    assert sizes[1] - sizes[0] < 0.02 * graph["backbone"].nbytes


def test_arbitrary_floats_and_extreme_ratios_are_not_encoded(tmp_path):
    noise = np.random.default_rng(0).standard_normal(4000).astype("f4")
    graphs = [Graph({"x": x}) for x in (noise, np.zeros(1 << 20, "f4"), noise.round(2))]
    path = write_graphs(tmp_path / "g", graphs, compression="zstd")
    assert [chunk.encoded for chunk in read_chunks(path)] == [False, False, True]
    assert list(Reader(path)) == graphs


def write_records(path, template, contents, version=2, **chunk_fields):
    """Write an indexed file with a graph like `template` for each of the zstd `contents`."""
    record_layout = get_record_layout(encode_schema(template.schema))
    sizes, rows, frames, crc = tuple(template.sizes.values()), TableBuilder(record_layout), b"", 0
    length = record_layout.get_frame_layout(sizes).body_bytes
    for ordinal, content in enumerate(contents):
        chunk = Chunk(**{"length": length, "zstd": True, "encoded": True, **chunk_fields})
        data = zstandard.compress(content)
        payload = record_layout.encode_head(version, sizes) + encode_chunk_header(chunk, len(data))
        payload += data + TAIL.pack(0x69, ordinal, 0x75, crc, 0x78, ordinal == len(contents) - 1)
        frame = b"".join(encode_frame_buffers(payload))
        crc = int.from_bytes(frame[-4:], "little")
        rows.add(len(frames), len(frame), crc, version, sizes)
        frames += frame
    path.write_bytes(frames)
    get_index_path(path).write_bytes(b"".join(encode_index(rows.build(), {})))
    return path


# Field `x` is the example in docs/format.md. With `padding`, the body exceeds the content.
TEMPLATE = Graph(
    {
        "x": np.array([[1.5, -0.0], [1.25, 3]], "f4"),
        "copy": np.array([[1.25, 3], [1.5, 0]], "f4"),
        "flag": np.array([True, False]),
        "padding": np.zeros((2, 20), "i8"),
    }
)


def make_content(
    table="02020200 03010000 00000000 01000000",
    planes="9600e72c 01000001 01ff",
    patches="04000000 00000080",
    raw="0100",
    header=None,
):
    table, planes, patches, raw = map(bytes.fromhex, (table, planes, patches, raw))
    return (
        struct.pack("<II", *header or (len(planes), len(patches) // 8))
        + table
        + planes
        + patches
        + raw
    )


def test_documented_example_is_decoded(tmp_path):
    path = write_records(tmp_path / "g", TEMPLATE, [make_content()] * 2)
    assert describe_with_each_reader(path) == [[describe_graph(TEMPLATE)] * 2] * 3


MALFORMED_CONTENTS = {
    "no header": (b"\0", "do not match its sizes"),
    "longer than the body": (make_content() + bytes(1 << 22), "not as long"),
    "plane bytes": (make_content(header=(2**32 - 1, 1)), "do not match its sizes"),
    "patch count": (make_content(header=(10, 2**32 - 1)), "do not match its sizes"),
    "short planes": (make_content(planes="9600e72c 01000001 01"), "do not match its sizes"),
    "long raw fields": (make_content(raw="010000"), "do not match its sizes"),
    "method": (make_content("04020200 03010000 00000000 01000000"), "'x' has an invalid"),
    "plane count": (make_content("02050200 03010000 00000000 01000000"), "'x' has an invalid"),
    "exponent": (make_content("02020a00 03010000 00000000 01000000"), "'x' has an invalid"),
    "integer exponent": (make_content("02020200 03010000 00000000 01000100"), "'padding' has"),
    "encoded bool": (make_content("02020200 03010000 01000000 01000000"), "'flag' has"),
    "cycle": (make_content("02020200 03010100 00000000 01000000"), "'copy' has"),
    "source type": (make_content("02020200 03010300 00000000 01000000"), "'copy' has"),
    "source number": (make_content("02020200 0301ffff 00000000 01000000"), "'copy' has"),
    "high row": (make_content(planes="9600e72c 01000001 0101"), "refers to a row"),
    "negative row": (make_content(planes="9600e72c 01000001 ff01"), "refers to a row"),
    "patch in the next graph": (make_content(patches="62010000 00000000"), "patches"),
    "patch across fields": (make_content(patches="0e000000 00000000"), "patches"),
    "patch in a raw field": (make_content(patches="20000000 00000000"), "patches"),
    "overlapping patches": (make_content(patches="04000000 00000000 07000000 00000000"), "patches"),
}


@pytest.mark.parametrize(("content", "cause"), MALFORMED_CONTENTS.values(), ids=MALFORMED_CONTENTS)
def test_malformed_content_is_rejected_without_large_allocation(tmp_path, content, cause):
    path = write_records(
        tmp_path / "g", TEMPLATE, [make_content(), content, make_content(patches="")]
    )
    with pytest.raises(reference_reader.FormatError):
        reference_reader.read_file(path)
    for read_graphs in read_individually, read_in_bulk:
        with pytest.raises(GraphRecordError, match=f"record 1 at byte .*{cause}"):
            read_graphs(path)
    tracemalloc.start()
    try:
        assert len(list(Reader(path, on_error="skip"))) == 2
        assert tracemalloc.get_traced_memory()[1] < 1 << 21
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("options", [{"version": 1}, {"zstd": False}, {"length": 300}], ids=str)
@pytest.mark.parametrize("indexed", [True, False])
def test_misplaced_encoded_flag_is_rejected(tmp_path, options, indexed):
    path = write_records(tmp_path / "g", TEMPLATE, [make_content()] * 2, **options)
    if not indexed:
        get_index_path(path).unlink()
    assert describe_with_each_reader(path) == [None] * 3


def test_decoders_agree_on_mutated_contents(tmp_path):
    rng, outcomes = np.random.default_rng(0), set()
    for _ in range(100):
        content = bytearray(make_content())
        for offset in rng.integers(0, len(content) - 2, rng.integers(1, 3)):
            content[offset] = rng.choice([0, 1, 2, 3, 4, 128, 255, rng.integers(256)])
        path = write_records(tmp_path / "g", TEMPLATE, [make_content(), content, make_content()])
        single, bulk, expected = describe_with_each_reader(path)
        assert single == bulk == expected, content.hex()
        outcomes.add(expected is None)
    assert outcomes == {True, False}


@pytest.mark.parametrize(("compression", "versions"), [(None, (1, 2)), ("zstd", (2, 3))])
def test_only_compressed_files_have_versions_that_old_releases_reject(
    tmp_path, compression, versions
):
    """Release 0.2.0 ignores an index above version 2, and rejects a record above version 1."""
    path = write_graphs(tmp_path / "g", map(make_decimal_graph, range(2)), compression=compression)
    (frames := tmp_path / "frames").write_bytes(get_index_path(path).read_bytes()[len(MAGIC) :])
    index_version = IndexHeader.FromString(next(read_records(frames))).version
    assert {(Record.FromString(p).version, index_version) for p in read_records(path)} == {versions}


@pytest.fixture
def mixed_directory(tmp_path):
    """A version 1 file with grids 0 and 1, and a version 2 file with grids 2 and 3."""
    (directory := tmp_path / "mixed").mkdir()
    for suffix in "", ".index":
        shutil.copy(GOLDEN / "v2" / f"zstd.tfrecord{suffix}", directory / f"a.tfrecord{suffix}")
    path = write_graphs(directory / "b.tfrecord", map(make_grid, [2, 3]), compression="zstd")
    assert all(chunk.encoded for chunk in read_chunks(path))
    return directory


GRIDS = [make_grid(index) for index in range(4)]


def test_both_versions_share_a_batch(mixed_directory, bulk_reads_only):
    (batch,) = GraphDataset(mixed_directory, batch_size=4, layout="padded")
    assert_same_batch(batch, collate(GRIDS, "padded"))


def test_concatenated_versions_are_verified_reindexed_and_repaired(mixed_directory, tmp_path):
    data = b"".join(file.read_bytes() for file in sorted(mixed_directory.glob("*.tfrecord")))
    (path := tmp_path / "g").write_bytes(data)
    assert list(Reader(path)) == GRIDS
    assert verify([str(path), "--reindex"]) == verify([str(path)]) == 0
    assert [graph.entry.kind for graph in reference_reader.read_file(path)] == [1, 1, 2, 2]
    assert read_in_bulk(path) == GRIDS
    path.write_bytes(data[:-30] + bytes([data[-30] ^ 1]) + data[-29:])
    assert verify([str(path), "--repair", "-o", str(output := tmp_path / "repaired")]) == 1
    assert list(Reader(output)) == GRIDS[:3]
    assert [chunk.encoded for chunk in read_chunks(output)] == [False, True, True]


def test_index_with_wrong_version_of_a_record_is_detected(tmp_path):
    path = write_graphs(tmp_path / "g", GRIDS[:1] * 2, compression="zstd")
    table = Reader(path)._catalog.decoder.table
    rows = TableBuilder(get_record_layout(encode_schema(GRIDS[0].schema)))
    for row in map(table.get_row, range(2)):
        rows.add(row.offset, row.length, row.crc, CHUNKED, row.sizes)
    get_index_path(path).write_bytes(b"".join(encode_index(rows.build(), {})))
    assert describe_with_each_reader(path) == [None] * 3


def test_shuffled_conversion_of_both_versions_keeps_graphs_encoded(mixed_directory, tmp_path):
    output = tmp_path / "out.tfrecord"
    convert_files(mixed_directory, output, workers=1, shuffle=True, compression="zstd")
    assert sorted(Reader(output), key=lambda graph: graph["id"].item()) == GRIDS
    assert sum(chunk.encoded for chunk in read_chunks(output)) == 3
    assert verify([str(output)]) == 0


@pytest.mark.parametrize("value", [0, 7])
def test_batch_without_raw_fields_planes_or_sets_is_decoded(tmp_path, bulk_reads_only, value):
    graphs = [Graph(context={"x": np.full(1000, value)})] * 2
    path = write_graphs(tmp_path / "g", graphs, compression="zstd")
    assert all(chunk.encoded for chunk in read_chunks(path))
    assert read_in_bulk(path) == graphs


def test_like_extends_version_1_dataset_with_version_2_file(tmp_path):
    (directory := tmp_path / "data").mkdir()
    for suffix in "", ".index":
        shutil.copy(GOLDEN / "0.2.0" / f"chains.tfrecord{suffix}", directory)
    shutil.copy(GOLDEN.parent / "structures" / "helix.pdb", source := tmp_path / "new.pdb")
    convert_files(source, directory / "new.tfrecord", like=directory, workers=1)
    versions = [
        {Record.FromString(payload).version for payload in read_records(file)}
        for file in sorted(directory.glob("*.tfrecord"))
    ]
    assert versions == [{1}, {2}]
    graphs = {graph["id"]: graph for graph in read_in_bulk(directory)}
    assert np.array_equal(graphs["new_A"]["backbone"], graphs["helix_A"]["backbone"])
    assert verify([str(directory)]) == 0


def test_graph_of_mostly_raw_fields_is_not_encoded(tmp_path):
    graph = Graph({"number": np.arange(500), "pixels": np.ones((500, 20), "u1")})
    (chunk,) = read_chunks(write_graphs(tmp_path / "g", [graph], compression="zstd"))
    assert (chunk.zstd, chunk.encoded) == (True, False)
