"""Corruption raises an error instead of shortening the epoch, and recovery takes linear time."""

import gzip
import io
import os

import numpy as np
import pytest
from samples import get_index_path, make_molecule, read_frames, write_graphs
from torch.utils.data import DataLoader

from graphrecord import GraphDataset, GraphRecordError, Reader, read_records
from graphrecord.commands.verify import main as verify
from graphrecord.errors import UnreadableError
from graphrecord.format.example_pb2 import Example, Feature
from graphrecord.storage.files import DataFile
from graphrecord.tfrecord.framing import encode_frame_buffers, encode_frame_header
from graphrecord.verify.repair import repair_files


def encode_frames(*payloads):
    return b"".join(buffer for payload in payloads for buffer in encode_frame_buffers(payload))


def write_native(path, first=100, count=40):
    return write_graphs(
        path, [make_molecule(n, 3) for n in range(first, first + count)], overwrite=True
    )


def write_external(path, first=100, count=40):
    examples = (
        Example(features={"feature": {"y": Feature(float_list={"value": [n]})}})
        for n in range(first, first + count)
    )
    path.write_bytes(encode_frames(*(example.SerializeToString() for example in examples)))
    return path


def truncate_at_frame_boundary(path):
    os.truncate(path, sum(map(len, read_frames(path)[:20])))


def read_all_batches(loader):
    batches = iter(loader)
    try:
        return list(batches)
    finally:
        if loader.num_workers:  # Shutdown by garbage collection takes torch ten seconds.
            batches._shutdown_workers()


parametrize_file_format = pytest.mark.parametrize("write_file", [write_native, write_external])


@parametrize_file_format
@pytest.mark.parametrize("dataset_batching", [True, False])
def test_error_message_propagates_from_workers(tmp_path, write_file, dataset_batching):
    dataset = GraphDataset(
        path := write_file(tmp_path / "g"), batch_size=8 if dataset_batching else None
    )
    frames = read_frames(path)
    frames[9] = frames[9][:-1] + bytes([frames[9][-1] ^ 1])
    path.write_bytes(b"".join(frames))
    with pytest.raises(GraphRecordError) as main_error:
        list(dataset)
    with pytest.raises(GraphRecordError) as worker_error:
        read_all_batches(
            DataLoader(dataset, batch_size=None if dataset_batching else 8, num_workers=1)
        )
    assert f"{path}: record " in str(main_error.value)
    assert str(main_error.value) in str(worker_error.value)


@parametrize_file_format
@pytest.mark.parametrize("digits", [5, 6])
@pytest.mark.parametrize("start", [0, 1])
def test_missing_shard_is_rejected_or_skipped(tmp_path, write_file, digits, start, caplog):
    paths = [write_file(tmp_path / f"g-{n + start:0{digits}}-of-{3:0{digits}}") for n in range(3)]
    assert len(Reader(tmp_path)) == 120
    paths[1].unlink()
    get_index_path(paths[1]).unlink(missing_ok=True)
    for source in tmp_path, tmp_path / "g", tmp_path / "g-*":
        for read in Reader, GraphDataset, read_records:
            with pytest.raises(GraphRecordError, match=rf"{start + 1}-of-0+3: this shard is miss"):
                read(source)
    assert len(Reader(tmp_path, on_error="skip")) == 80
    assert "this shard is missing" in caplog.text


@parametrize_file_format
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("change", ["truncated", "emptied", "rewritten"])
def test_file_modified_after_open_is_rejected(tmp_path, write_file, workers, change):
    path, other = write_file(tmp_path / "g"), write_native(tmp_path / "other", 200)
    loader = DataLoader(GraphDataset(path, batch_size=8), batch_size=None, num_workers=workers)
    assert sum(batch.num_graphs for batch in loader) == 40
    if change == "truncated":
        truncate_at_frame_boundary(path)
    else:
        path.write_bytes(other.read_bytes() if change == "rewritten" else b"")
    with pytest.raises(GraphRecordError, match="g: record"):
        read_all_batches(loader)


def test_file_overwritten_during_epoch_is_rejected(tmp_path):
    batches = iter(GraphDataset(path := write_native(tmp_path / "g"), batch_size=8))
    next(batches)
    write_native(path, 200)
    with pytest.raises(GraphRecordError, match="replaced"):
        list(batches)


def test_rewrite_with_equal_record_lengths_is_detected(tmp_path):
    os.utime(path := write_external(tmp_path / "g"), (1, 1))
    file = DataFile(str(path))
    assert file.read_unchanged(0, file.size) == path.read_bytes()
    assert write_external(path, 200).stat().st_size == file.size
    with pytest.raises(UnreadableError, match="has changed"):
        file.read_unchanged(0, 8)


@pytest.mark.parametrize("count", [20, 41])
def test_file_size_change_during_scan_is_detected(tmp_path, count):
    (path := tmp_path / "g").write_bytes((frame := encode_frames(bytes(1 << 15))) * 40)
    records = read_records(path)
    next(records)
    path.write_bytes(frame * count)
    with pytest.raises(GraphRecordError, match="size changed"):
        list(records)


def test_fifo_in_directory_is_rejected(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(GraphRecordError, match="not a regular file"):
        Reader(tmp_path)


def test_empty_external_shard_is_valid_unless_truncation_is_detectable(tmp_path):
    write_external(tmp_path / "g-00000-of-00002")
    second = tmp_path / "g-00001-of-00002"
    for data, status in (b"", 0), (gzip.compress(b""), 0), (gzip.compress(b"a" * 99)[:10], 1):
        second.write_bytes(data)
        assert verify([str(tmp_path)]) == status
    assert verify([str(write_external(second)), "--reindex"]) == 0
    second.write_bytes(b"")
    assert verify([str(tmp_path)]) == 1


def test_repair_keeps_records_after_empty_first_record(tmp_path):
    (path := tmp_path / "g").write_bytes(encode_frames(b"", b"one", b"two"))
    assert verify([str(path), "--repair", "-o", str(tmp_path / "out")]) == 0
    assert list(read_records(tmp_path / "out")) == [b"", b"one", b"two"]


def test_repair_does_not_overwrite_input_index(tmp_path):
    index = get_index_path(path := write_native(tmp_path / "g"))
    before = index.read_bytes()
    assert verify([str(path), "--repair", "--overwrite", "-o", str(index)]) == 2
    assert index.read_bytes() == before


def test_reindex_continues_after_unindexable_file(tmp_path):
    (tmp_path / "a").write_bytes(gzip.compress(encode_frames(b"one")))
    get_index_path(path := write_native(tmp_path / "b")).unlink()
    assert verify([str(tmp_path), "--reindex"]) == 2
    assert get_index_path(path).exists()


FRAME = encode_frames(b"x" * 200)
GARBAGE = {
    "random": lambda size: np.random.default_rng(0).bytes(size),
    "zeros": bytes,
    "corrupt headers": lambda size: (FRAME + b"?" + FRAME[1:]) * (size // 432),
    "corrupt frames": lambda size: (FRAME + b"?" * 216) * (size // 432),
    "headers only": lambda size: (encode_frame_header(size // 2) + bytes(116)) * (size // 128),
}


@pytest.mark.parametrize("make_garbage", GARBAGE.values(), ids=GARBAGE)
def test_repair_reads_linear_number_of_bytes(tmp_path, monkeypatch, make_garbage):
    bytes_read = []

    class CountingStream(io.BytesIO):
        def read(self, count):
            bytes_read[-1] += len(data := super().read(count))
            return data

    monkeypatch.setattr(
        DataFile, "open_stream", lambda file: CountingStream(file.read(0, file.size))
    )
    for size in 1 << 15, 1 << 17:
        (path := tmp_path / "g").write_bytes(FRAME + make_garbage(size) + FRAME)
        bytes_read.append(0)
        (result,) = repair_files([DataFile(str(path))], str(tmp_path / "out"), True, print)
        assert result.saved >= 1
        assert size // 2 < bytes_read[-1] < 100 * size
    assert bytes_read[1] < 5 * bytes_read[0]
