"""Coverage-guided fuzzing of the frame, record and index parsers. Needs `pip install atheris`.

    python tools/fuzz.py CORPUS_DIRECTORY -max_total_time=600

An input is a four-byte header followed by delimited payloads. The harness frames the payloads, so
checksums are valid for any content. It also compresses what follows `<zstd>` in a payload, so that
mutations reach the decoder of encoded fields. A finding is an exception other than
GraphRecordError, a hang, a large allocation, or a mismatch between two read paths.
"""

import contextlib
import gzip
import logging
import os
import resource
import sys
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import fastcrc  # noqa: F401  (Imported before instrumenting starts, like the next ones.)
import numpy as np
import zstandard

if __name__ == "__main__":
    import atheris

    instrumented = atheris.instrument_imports(include=["graphrecord"], enable_loader_override=False)
else:
    instrumented = contextlib.nullcontext()

with instrumented:
    from graphrecord import Field, Graph, GraphRecordError, Join, Reader, Writer, read_records
    from graphrecord.dataset_io.read.catalog_factory import open_catalog
    from graphrecord.format.example_pb2 import Example
    from graphrecord.format.index import MAGIC
    from graphrecord.format.record_layout import (
        DATA_TAG,
        FIELD_HEADER_BYTES,
        TAIL,
        encode_field_header,
    )
    from graphrecord.format.record_pb2 import Record
    from graphrecord.model.columns import concatenate_arrays, pack_graphs
    from graphrecord.storage.files import DataFile
    from graphrecord.tfrecord.framing import encode_frame_buffers
    from graphrecord.verify.checks import verify_files
    from graphrecord.verify.repair import repair_files

FRAME_DELIMITER, INDEX_DELIMITER, ZSTD_DELIMITER = b"<frame>", b"<index>", b"<zstd>"
RELINK, MATCH_INDEX, TEXT_INDEX, FLIP_BITS, TRUNCATE, GZIP = (1 << bit for bit in range(6))
BULK_GRAPH_COUNT = 6  # The minimum graph count for bulk decoding.
MAX_GRAPHS_READ = 64


def encode_frame(payload: bytes) -> bytes:
    return b"".join(encode_frame_buffers(payload))


def compress_payload(payload: bytes) -> bytes:
    """Replace ZSTD_DELIMITER and the content between it and the tail with a chunk's data."""
    head, delimiter, rest = payload.partition(ZSTD_DELIMITER)
    if not delimiter:
        return payload
    data = zstandard.compress(rest[: -TAIL.size])
    return head + encode_field_header(DATA_TAG, len(data)) + data + rest[-TAIL.size :]


def decompress_payload(payload: bytes) -> bytes:
    """The inverse of `compress_payload`, for encoded chunks."""
    record = Record.FromString(payload)
    if not record.chunk.encoded:
        return payload
    head = payload[: -FIELD_HEADER_BYTES - len(record.data) - TAIL.size]
    return head + ZSTD_DELIMITER + zstandard.decompress(record.data) + payload[-TAIL.size :]


def write_case_files(case: bytes, path: Path) -> None:
    """Write the data file and index that the fuzz input `case` encodes."""
    flags, offset = case[0], int.from_bytes(case[1:3])
    records, _, index = case[4:].partition(INDEX_DELIMITER)
    frames: list[bytes] = []
    for payload in map(compress_payload, records.split(FRAME_DELIMITER)):
        if flags & RELINK and frames and len(payload) >= TAIL.size:
            payload = payload[:-6] + frames[-1][-4:] + payload[-2:]
        frames.append(encode_frame(payload))
    data = bytearray(b"".join(frames))
    if flags & FLIP_BITS:
        data[offset % len(data)] ^= case[3]
    if flags & TRUNCATE:
        del data[offset % len(data) :]
    path.write_bytes(gzip.compress(data, 1, mtime=0) if flags & GZIP else data)
    if flags & TEXT_INDEX:
        Path(f"{path}_idx").write_bytes(index)
    elif index:
        parts = index.split(FRAME_DELIMITER)
        if flags & MATCH_INDEX and len(parts) > 1:
            lengths = np.array([len(frame) for frame in frames]).astype("<u2").tobytes()
            columns = lengths + b"".join(frame[-4:] for frame in frames)
            parts[1] = columns + parts[1][len(columns) :]
        Path(f"{path}.index").write_bytes(MAGIC + b"".join(map(encode_frame, parts)))


def make_comparable(values: dict[str, Any]) -> dict[str, Any]:
    """Return `values` in a form that compares bitwise."""
    return {
        name: (value.shape, value.tobytes()) if isinstance(value, np.ndarray) else value
        for name, value in values.items()
    }


def compare_read_paths(path: str) -> list[Graph] | None:
    """Return the first graphs, or None if rejected. Assert that bulk and single reads agree."""
    try:
        catalog = open_catalog(path)
    except GraphRecordError:
        return None
    positions, graphs, columns = np.arange(min(len(catalog), MAX_GRAPHS_READ)), None, None
    with contextlib.suppress(GraphRecordError):
        graphs = [catalog.read_graph(position) for position in positions.tolist()]
    if graphs == []:
        return graphs
    with contextlib.suppress(GraphRecordError):
        columns = catalog.read_columns(positions)
    assert (graphs is None) == (columns is None), "only one of the bulk and single reads failed"
    if graphs and columns:
        packed = pack_graphs(graphs, catalog.schema, concatenate_arrays)
        assert make_comparable(packed.values) == make_comparable(columns.values), (
            "bulk and single reads differ"
        )
    return graphs


def check_case(case: bytes) -> None:
    if len(case) < 4:
        return
    with tempfile.TemporaryDirectory() as directory:
        path, output = f"{directory}/data", f"{directory}/saved"
        write_case_files(case, Path(path))
        graphs = compare_read_paths(path)
        with contextlib.suppress(GraphRecordError):
            reader = Reader(path, on_error="skip")
            for _ in zip(range(MAX_GRAPHS_READ), reader, strict=False):
                pass
            reader.table()
            if "id" in reader.schema:
                Reader(path, join=Join(path, replace=True, repeat=True), on_error="skip")[:1]
        (report,) = verify_files([DataFile(path)])
        is_valid = not report.issues and not report.check_error
        if is_valid:
            # Valid records from an external writer are not necessarily graphs.
            assert graphs is not None or report.is_external, "verify accepts an unreadable file"
            assert sum(1 for _ in read_records(path)) >= report.record_count
        try:
            (repair_result,) = repair_files([DataFile(path)], output, False, lambda progress: None)
        except GraphRecordError:
            assert report.check_error, "repair rejects a file that verify could check"
            return
        assert is_valid == (not repair_result.report.issues), (
            "verify and repair disagree on validity"
        )
        if repair_result.saved:
            (output_report,) = verify_files([DataFile(output)])
            assert (output_report.issues, output_report.check_error) == ([], None), (
                "repair's output does not verify"
            )
            assert output_report.record_count == repair_result.saved
    assert "torch" not in sys.modules or __name__ != "__main__"


def make_molecule(n: int) -> Graph:
    return Graph(
        nodes={"x": np.zeros((n + 1, 8), "f4")},
        edge_index=np.array([[0] * n, range(n)], "i4"),
        context={"id": n},
    )


def make_heterogeneous_graph(n: int) -> Graph:
    return Graph(
        fields={
            "w": Field(np.zeros((2, n), "u1"), (None, "w"), into=("a", "p")),
            "c": Field(np.zeros((n, 2), "i2"), "w", into=("a", "p")),
            "m": Field(np.ones((1, 2), "f2"), ("a", "p"), unit="m"),
            "e": Field(np.ones((2, 0), bool), "p"),
        },
        context={"b": Field(1, into="p"), "k": Field(np.uint8(0), vocabulary=["k"])},
        metadata={"k": "v"},
    )


def make_string_graph(n: int) -> Graph:
    return Graph(nodes={"s": ["é"] * n + ["a"]}, context={"id": f"g{n}", "t": [b"a", b""]})


def make_encodable_graph(n: int) -> Graph:
    """Compressed, it has narrow, delta and reference fields, and a patch, in a short content."""
    pos = np.arange(90, dtype="f4").reshape(-1, 3) * n / np.float32(10)
    pos[0, 0] = np.nan
    return Graph(
        nodes={
            "pos": pos,
            "label": np.arange(30) % 2,
            "zero": np.zeros((30, 16)),
            "flag": pos[:, 0] > 1,
        },
        fields={"subset": Field(pos[1::2], "part")},
    )


def make_example(n: int) -> bytes:
    message = Example()
    features = message.features.feature
    features["x"].float_list.value.extend([0.5] * (n + 1))
    features["y"].int64_list.value.append(n)
    features["id"].bytes_list.value.append(b"e%d" % n)
    return message.SerializeToString()


def generate_seeds() -> Iterator[bytes]:
    writer_options: list[dict[str, Any]] = [{}, {"chunk_bytes": 256}, {"compression": "zstd"}]
    with tempfile.TemporaryDirectory() as directory:
        path, index_frames = Path(directory, "seed"), Path(directory, "frames")
        for make_graph in (
            make_molecule,
            make_heterogeneous_graph,
            make_string_graph,
            make_encodable_graph,
        ):
            for options in writer_options:
                for count in 1, BULK_GRAPH_COUNT:
                    with Writer(path, overwrite=True, **options) as writer:
                        for n in range(count):
                            writer.write(make_graph(n + 1))
                    index_frames.write_bytes(Path(f"{path}.index").read_bytes()[len(MAGIC) :])
                    data = FRAME_DELIMITER.join(map(decompress_payload, read_records(path)))
                    index = FRAME_DELIMITER.join(read_records(index_frames))
                    yield bytes([RELINK, 0, 0, 0]) + data
                    flags = RELINK | MATCH_INDEX * (not options)
                    yield bytes([flags, 0, 0, 0]) + data + INDEX_DELIMITER + index
    examples = [make_example(n) for n in range(BULK_GRAPH_COUNT)]
    lengths = np.array([len(encode_frame(payload)) for payload in examples])
    lines = b"".join(
        b"%d %d\n" % row for row in zip(lengths.cumsum() - lengths, lengths, strict=True)
    )
    for flags, index in (0, b""), (GZIP, b""), (TEXT_INDEX, lines):
        yield bytes([flags, 0, 0, 0]) + FRAME_DELIMITER.join(examples) + INDEX_DELIMITER + index


def main() -> None:
    corpus = Path(sys.argv[1])
    corpus.mkdir(parents=True, exist_ok=True)
    logging.disable()
    warnings.simplefilter("error")
    os.environ["GRAPHRECORD_MAX_BYTES"] = str(1 << 26)
    # Inputs are a few kilobytes, so an allocation above this limit is a finding.
    resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
    with mock.patch("os.fsync", bool):
        for seed_index, seed in enumerate(generate_seeds()):
            (corpus / f"seed-{seed_index}").write_bytes(seed)
        options = ["-timeout=10", "-rss_limit_mb=512", f"-artifact_prefix={corpus}-"]
        atheris.Setup([sys.argv[0], *options, *sys.argv[1:]], check_case)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
