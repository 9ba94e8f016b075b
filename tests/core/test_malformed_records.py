"""Files with valid checksums and malformed contents."""

import gzip
import json
import os
import struct
import subprocess
import sys

import numpy as np
import pytest
import zstandard
from samples import get_index_path, make_molecule, write_graphs

from graphrecord import GraphRecordError, Reader, read_records
from graphrecord.dataset_io.read.indexes import read_index
from graphrecord.format import record_pb2
from graphrecord.format.chunks import encode_chunk_header
from graphrecord.format.index import CHUNKED, PLAIN, Table, encode_index
from graphrecord.format.record_layout import TAIL, encode_varint, get_record_layout
from graphrecord.storage.files import DataFile
from graphrecord.storage.paths import find_files
from graphrecord.tfrecord.framing import encode_frame_buffers, encode_frame_header
from graphrecord.verify.checks import verify_files
from graphrecord.verify.repair import repair_files

# The limit is 1 GiB above the address space mapped at import, since torch alone maps more.
MEMORY_LIMITED_SCRIPT = """
import json, os, resource, sys
from graphrecord import GraphDataset, GraphRecordError, Reader
from graphrecord.storage.paths import find_files
from graphrecord.verify.checks import verify_files

mapped = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (mapped + (1 << 30),) * 2)

def verify(path):
    found = find_files(path)
    (report,) = verify_files(found.open_all())
    if findings := report.check_error or [*found.missing, *report.issues]:
        raise GraphRecordError(findings)

def get_error(read, path):
    try:
        read(path)
    except GraphRecordError as error:
        return str(error)

readers = lambda p: list(Reader(p)), lambda p: list(GraphDataset(p, batch_size=8)), verify
paths = {name: os.path.join(sys.argv[1], name) for name in os.listdir(sys.argv[1])}
print(json.dumps({name: [get_error(f, p) for f in readers] for name, p in paths.items()}))
"""


def encode_frame(payload):
    return b"".join(encode_frame_buffers(payload))


def make_schema(dims=(-1,), sets=("node",), dtype="UINT8"):
    fields = [] if dims is None else [{"name": "x", "type": dtype, "dims": dims}]
    return record_pb2.Schema(sets=sets, fields=fields).SerializeToString()


def make_record(schema_bytes, sizes, data=b"", ordinal=0, link=0, last=1, **chunk):
    """Encode one frame from the arguments without validating them."""
    head = b"\x18\x01\x22" + encode_varint(len(schema_bytes)) + schema_bytes
    head += b"\x2a" + encode_varint(8 * len(sizes)) + struct.pack(f"<{len(sizes)}Q", *sizes)
    middle = (
        encode_chunk_header(record_pb2.Chunk(**{"length": len(data), **chunk}), len(data)) + data
    )
    return encode_frame(head + middle + TAIL.pack(0x69, ordinal, 0x75, link, 0x78, last))


def make_zstd_bomb(chunks, length=1 << 28):
    """Encode a valid graph that decompresses to `chunks * length` zero bytes."""
    compressor = zstandard.ZstdCompressor(level=1).compressobj(size=length)
    data = (
        b"".join(compressor.compress(bytes(1 << 20)) for _ in range(length >> 20))
        + compressor.flush()
    )
    frames, link = [], 0
    for n in range(chunks):
        chunk = {"offset": n * length, "length": length, "zstd": True}
        frames.append(
            make_record(make_schema(), [chunks * length], data, 0, link, n == chunks - 1, **chunk)
        )
        link = int.from_bytes(frames[-1][-4:], "little")
    return b"".join(frames)


def make_malformed_index(data, size, kind):
    crc = np.frombuffer(data[-4:], "<u4")
    columns = np.array([len(data)], "u8"), crc, np.array([kind], "u1"), np.array([[size]], "u8")
    return b"".join(encode_index(Table(get_record_layout(make_schema()), *columns), {}))


VALID_RECORD = make_record(make_schema(), [3], b"abc")
MANY_SETS_SCHEMA = make_schema(None, [f"s{n:04}" for n in range(2000)])
MEMORY_ERRORS = ("more than the limit", "more memory")
CASES = {
    "length": (encode_frame_header(1 << 60) + bytes(99), ["ends inside"]),
    "shape": (make_record(make_schema([1 << 40, 1 << 40]), [1]), ["impossible shape"]),
    "size": (make_record(make_schema(), [1 << 63]), ["impossible sizes"]),
    "set with no field": (make_record(make_schema(None), [1 << 60]), ["impossible sizes"]),
    "no width": (make_record(make_schema([-1, 1 << 40, 0]), [1 << 40]), ["impossible sizes"]),
    "ordinal": (make_record(MANY_SETS_SCHEMA, [0] * 2000, ordinal=1 << 60), ["comes early"]),
    "chunk count": (
        make_record(make_schema(), [1 << 45], b"a"),
        ["before this graph's last chunk"],
    ),
    "chunk offset": (make_record(make_schema(), [3], b"abc", offset=1 << 63), ["past the end"]),
    "chunk length": (
        make_record(make_schema(), [1 << 30], b"a", length=1 << 30, zstd=True),
        ["cannot hold"],
    ),
    "zstd bomb": (lambda: make_zstd_bomb(64), MEMORY_ERRORS),
    "zstd bomb near the limit": (lambda: make_zstd_bomb(4), MEMORY_ERRORS),
    "gzip bomb": (gzip.compress(encode_frame_header(1 << 40) + bytes(1 << 24), 1), ["ends inside"]),
    "plain row": (VALID_RECORD, ["not the record", "does not describe"]),
    "chunked row": (VALID_RECORD, ["not the record", "does not describe"]),
    "shard count": (VALID_RECORD, ["so are the next 999,999,997"]),
}


@pytest.fixture(scope="module")
def error_messages(tmp_path_factory):
    root = tmp_path_factory.mktemp("malformed")
    for name, (data, _) in {**CASES, "valid": (VALID_RECORD, None)}.items():
        (root / name).mkdir()
        path = root / name / ("g-00000-of-999999999" if name == "shard count" else "g")
        path.write_bytes(data() if callable(data) else data)
    for name, kind in ("plain row", PLAIN), ("chunked row", CHUNKED):
        get_index_path(root / name / "g").write_bytes(
            make_malformed_index(VALID_RECORD, 1 << 40, kind)
        )
    command = [sys.executable, "-c", MEMORY_LIMITED_SCRIPT, str(root)]
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    process = subprocess.run(command, capture_output=True, text=True, timeout=120, env=environment)
    assert not process.returncode, process.stderr
    return json.loads(process.stdout)


@pytest.mark.parametrize("name", CASES)
def test_malformed_file_is_rejected_under_memory_limit(error_messages, name):
    assert error_messages["valid"] == [None] * 3
    for message in error_messages[name]:
        assert f"{name}/g" in message
        assert any(cause in message for cause in CASES[name][1]), message


def test_max_bytes_limit_is_configurable(tmp_path, monkeypatch):
    (path := tmp_path / "g").write_bytes(make_zstd_bomb(2, 1 << 20))
    monkeypatch.setenv("GRAPHRECORD_MAX_BYTES", str((2 << 20) - 1))
    with pytest.raises(GraphRecordError, match="GRAPHRECORD_MAX_BYTES"):
        list(Reader(path, on_error="skip"))
    monkeypatch.setenv("GRAPHRECORD_MAX_BYTES", str(2 << 20))
    assert Reader(path)[0]["x"].shape == (2 << 20,)


@pytest.mark.parametrize("record_index", [0, 2, 5])
@pytest.mark.parametrize("ordinal", [1 << 22, 1 << 40, (1 << 64) - 1])
def test_invalid_ordinal_loses_no_graphs(tmp_path, record_index, ordinal):
    graphs = [make_molecule(number) for number in range(6)]
    payloads = list(read_records(write_graphs(tmp_path / "valid", graphs)))
    payloads[record_index] = (
        payloads[record_index][:-15] + struct.pack("<Q", ordinal) + payloads[record_index][-7:]
    )
    (path := tmp_path / "g").write_bytes(b"".join(map(encode_frame, payloads)))
    reader = Reader(path, on_error="skip")
    assert len(reader) < 20
    assert list(reader) == graphs
    (result,) = repair_files([DataFile(str(path))], str(tmp_path / "out"), False, print)
    assert (result.saved, result.exact) == (6, False)


@pytest.mark.parametrize("indexed", [True, False])
def test_invalid_features_length_is_detected(tmp_path, indexed):
    path = write_graphs(tmp_path / "g", [make_molecule(number) for number in range(6)])
    table, payloads = read_index(DataFile(str(path))).table, list(read_records(path))
    last = bytearray(payloads[-1])
    last[table.record_layout.head_bytes + 1] ^= 1
    path.write_bytes(data := b"".join(map(encode_frame, [*payloads[:-1], last])))
    get_index_path(path).unlink()
    if indexed:
        crcs = np.append(table.crcs[:-1], np.frombuffer(data[-4:], "<u4"))
        get_index_path(path).write_bytes(b"".join(encode_index(table._replace(crcs=crcs), {})))
    (issue,) = verify_files([DataFile(str(path))])[0].issues
    assert (issue.record, issue.cause) == (5, "its features are not those of its schema")
    assert repair_files([DataFile(str(path))], str(tmp_path / "out"), False, print)[0].lost == [5]


def test_index_rejects_row_lengths_whose_sum_overflows(tmp_path):
    (path := tmp_path / "g").write_bytes(VALID_RECORD)
    count = 1 << 18
    lengths = np.full(count, 1 << 46, "u8")
    lengths[0] += len(VALID_RECORD)
    crcs, kinds = np.frombuffer(VALID_RECORD[-4:] * count, "<u4"), np.ones(count, "u1")
    table = Table(get_record_layout(make_schema()), lengths, crcs, kinds, kinds[:, None])
    get_index_path(path).write_bytes(b"".join(encode_index(table, {})))
    assert len(Reader(path)) == 1
    assert "impossible row" in verify_files([DataFile(str(path))])[0].issues[0].cause


def test_huge_shard_count_in_unfinished_output_is_rejected(tmp_path):
    (tmp_path / "g.partial").mkdir()
    (tmp_path / "g.partial" / "ready-999999999").touch()
    with pytest.raises(GraphRecordError, match="stopped early"):
        find_files(tmp_path / "g")
