"""Every single-byte change and every truncation of small files of each kind."""

import contextlib
import os

import pytest
from samples import (
    WRITER_OPTIONS,
    assert_same_batch,
    get_index_path,
    make_molecule,
    read_frames,
    write_graphs,
)

from graphrecord import GraphDataset, GraphRecordError, Reader, collate
from graphrecord.storage.files import DataFile
from graphrecord.verify.checks import verify_files
from graphrecord.verify.repair import repair_files

GRAPHS = [make_molecule(2, 2), make_molecule(3, 8), make_molecule(5, 1)]
# Odd, to alternate changes and truncations. It changes a byte of each 4-byte CRC.
RECOVERY_STRIDE = 3
parametrize_storage = pytest.mark.parametrize(
    "options", WRITER_OPTIONS.values(), ids=WRITER_OPTIONS
)


@pytest.fixture(autouse=True)
def _disable_fsync(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


def generate_corruptions(data):
    """Yield each corrupted or truncated copy of `data` with the affected byte range."""
    for offset in range(len(data)):
        changed = data[offset] ^ (1 << offset % 8 if offset % 3 else 0xFF)
        yield data[:offset] + bytes([changed]) + data[offset + 1 :], range(offset, offset + 1)
        yield data[:offset], range(offset, len(data))


def find_issues(path):
    (report,) = verify_files([DataFile(str(path))])
    assert not report.check_error
    return report.issues


@pytest.mark.parametrize("indexed", [True, False])
@parametrize_storage
def test_every_data_corruption_is_detected_and_repaired(tmp_path, options, indexed):
    path, output = write_graphs(tmp_path / "g", GRAPHS, **options), tmp_path / "saved"
    assert (len(read_frames(path)) > 3) == ("chunk_bytes" in options)
    assert not find_issues(path)
    end_offsets = [
        write_graphs(tmp_path / f"{n}", GRAPHS[:n], **options).stat().st_size for n in range(4)
    ]
    if not indexed:
        get_index_path(path).unlink()
    for case_index, (data, corrupt_range) in enumerate(generate_corruptions(path.read_bytes())):
        path.write_bytes(data)
        assert find_issues(path), corrupt_range
        with pytest.raises(GraphRecordError):
            list(GraphDataset(path, batch_size=3))
        if case_index % RECOVERY_STRIDE:
            continue
        intact_graphs = [
            g
            for n, g in enumerate(GRAPHS)
            if end_offsets[n + 1] <= corrupt_range[0] or end_offsets[n] > corrupt_range[-1]
        ]
        with contextlib.suppress(*[] if intact_graphs else [GraphRecordError]):
            assert list(Reader(path, on_error="skip")) == intact_graphs, corrupt_range
        (result,) = repair_files([DataFile(str(path))], output, True, print)
        assert result.saved == len(intact_graphs), corrupt_range
        if intact_graphs:
            assert list(Reader(output)) == intact_graphs
        if result.exact:
            assert [g for n, g in enumerate(GRAPHS) if n not in result.lost] == intact_graphs
        assert result.exact or not indexed
        assert path.read_bytes() == data


@parametrize_storage
def test_every_index_corruption_is_detected_and_tolerated(tmp_path, options):
    path = write_graphs(tmp_path / "g", GRAPHS, **options)
    for data, corrupt_range in generate_corruptions(get_index_path(path).read_bytes()):
        get_index_path(path).write_bytes(data)
        assert [issue.path for issue in find_issues(path)] == [str(get_index_path(path))], (
            corrupt_range
        )
        reader = Reader(path)
        assert list(reader) == GRAPHS
        assert reader.column("id") == ["m2", "m3", "m5"]


@parametrize_storage
def test_bulk_read_detects_corruption_of_any_byte(tmp_path, options):
    graphs = [make_molecule(number, 1) for number in range(7)]
    path = write_graphs(tmp_path / "g", graphs, **options)
    dataset, data = GraphDataset(path, batch_size=7), path.read_bytes()
    assert_same_batch(next(iter(dataset)), collate(graphs))
    for corrupt_tail, _ in generate_corruptions(data[-600:]):
        path.write_bytes(data[:-600] + corrupt_tail)
        with pytest.raises(GraphRecordError, match="g: record"):
            list(dataset)


@pytest.mark.parametrize("fields", [None, ["y"]])
def test_threaded_read_detects_corruption_in_any_range(tmp_path, fields):
    graphs = [make_molecule(number, nodes, 64) for number, nodes in enumerate([4096, 40_000, 300])]
    path = write_graphs(tmp_path / "g", graphs)
    dataset, data = GraphDataset(path, batch_size=3, fields=fields), path.read_bytes()
    assert next(iter(dataset))["y"].tolist() == [0, 1, 2]
    with path.open("r+b", 0) as file:
        for offset in [*range(0, 300, 7), *range(300, len(data), 150_001), *range(-200, 0, 3)]:
            os.pwrite(file.fileno(), bytes([data[offset] ^ 4]), offset % len(data))
            with pytest.raises(GraphRecordError, match="g: record"):
                list(dataset)
            os.pwrite(file.fileno(), bytes([data[offset]]), offset % len(data))
