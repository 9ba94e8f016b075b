import gzip
import zlib

import numpy as np
import pytest

from graphrecord import GraphRecordError, RecordWriter, read_records
from graphrecord.tfrecord.framing import (
    BLOCK_BYTES,
    combine_block_crc,
    compute_length_crcs,
    crc32c,
    encode_frame_header,
)

PAYLOADS = [b"", b"a", bytes(range(256)) * 5000, b"last"]


def write_records(path, payloads=PAYLOADS, **options):
    with RecordWriter(path, **options) as writer:
        for payload in payloads:
            writer.write(payload)
    return path


def test_frame_matches_known_bytes(tmp_path):
    # CRC-32C of "123456789" is e3069283, which masks to c78ab0e5.
    data = write_records(tmp_path / "f", [b"123456789"]).read_bytes()
    assert data[:8] == b"\x09" + bytes(7)
    assert data[12:] == b"123456789" + bytes.fromhex("e5b08ac7")


def test_block_crcs_combine_to_full_crc():
    rng = np.random.default_rng(0)
    data = rng.bytes(5 * BLOCK_BYTES)
    for start in 0, 1, 7, *rng.integers(4 * BLOCK_BYTES, size=10):
        first, block = data[:start], data[start : start + BLOCK_BYTES]
        assert combine_block_crc(crc32c(first), crc32c(block)) == crc32c(first + block)


def test_vectorized_length_crcs_match_scalar():
    lengths = np.random.default_rng(0).integers(0, 2**62, 200) >> np.arange(200) % 62
    expected = [int.from_bytes(encode_frame_header(n)[8:], "little") for n in lengths.tolist()]
    assert compute_length_crcs(lengths).tolist() == expected


@pytest.mark.parametrize(
    ("compression", "decompress"),
    [(None, bytes), ("gzip", gzip.decompress), ("zlib", zlib.decompress)],
)
def test_round_trip_ignores_file_extension(tmp_path, compression, decompress):
    path = write_records(tmp_path / "f.gz", compression=compression)
    assert list(read_records(path)) == PAYLOADS
    assert decompress(path.read_bytes()) == write_records(tmp_path / "plain").read_bytes()


def test_record_can_span_gzip_members(tmp_path):
    data = write_records(tmp_path / "f").read_bytes()
    (tmp_path / "g").write_bytes(b"".join(map(gzip.compress, [data[:99], b"", data[99:]])))
    assert list(read_records(tmp_path / "g")) == PAYLOADS


@pytest.mark.parametrize("length", [0x088B1F, 0x9C78])
def test_length_matching_compression_magic_is_read_as_uncompressed(tmp_path, length):
    assert list(read_records(write_records(tmp_path / "f", [bytes(length)]))) == [bytes(length)]


@pytest.mark.parametrize("compression", [None, "gzip", "zlib"])
def test_corruption_and_truncation_are_detected(tmp_path, compression):
    payloads = [b"first", b"second"]
    data = write_records(tmp_path / "f", payloads, compression=compression).read_bytes()
    corrupt_path = tmp_path / "damaged"
    for offset in range(len(data)):
        corrupt_path.write_bytes(data[:offset] + bytes([data[offset] ^ 0x10]) + data[offset + 1 :])
        if not (compression == "gzip" and 4 <= offset < 10):  # gzip's MTIME, XFL and OS bytes.
            with pytest.raises(GraphRecordError, match="damaged: "):
                list(read_records(corrupt_path))
        # Truncation between raw frames is undetectable.
        if offset and (compression or offset != 21):
            corrupt_path.write_bytes(data[:offset])
            with pytest.raises(GraphRecordError, match="damaged: "):
                list(read_records(corrupt_path))


def test_string_payload_is_rejected_and_writer_stays_usable(tmp_path):
    with RecordWriter(tmp_path / "f") as writer:
        with pytest.raises(GraphRecordError, match="bytes"):
            writer.write("text")
        writer.write(np.arange(2, dtype="<u2"))
    assert list(read_records(tmp_path / "f")) == [b"\0\0\1\0"]
