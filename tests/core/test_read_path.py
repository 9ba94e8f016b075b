"""Every read path yields the same batch as `collate`, and verifies the checksum of every byte."""

import ctypes
import errno
import multiprocessing
import os
import platform
import struct
import threading
import time
import tracemalloc

import numpy as np
import pytest
import torch
from samples import (
    WRITER_OPTIONS,
    assert_same_batch,
    make_dense_graph,
    make_heterogeneous_graph,
    make_molecule,
    read_frames,
    write_graphs,
)
from torch.utils.data import DataLoader

from graphrecord import Field, Graph, GraphDataset, GraphRecordError, Reader, collate
from graphrecord.format.decode import frames
from graphrecord.loading import batch_builder, read_groups

GRAPHS = {
    "small": [make_molecule(number) for number in range(150)],
    "large": [make_molecule(number, 500 + 900 * number, 200) for number in range(5)],
    "pairs": [make_dense_graph(number, [0, 3, 150, 40][number % 4]) for number in range(10)],
    "sets": [make_heterogeneous_graph(number) for number in range(20)],
}
# process_vm_readv and process_vm_writev
SYSCALL_NUMBERS = {"x86_64": (310, 311), "aarch64": (270, 271)}


def check_batches(path, graphs, batch_size, layout="disjoint", fields=None):
    order = np.random.default_rng(0).permutation(len(graphs))
    dataset = GraphDataset(path, batch_size=batch_size, indices=order, layout=layout, fields=fields)
    for step, batch in enumerate(list(dataset)):
        expected = collate([graphs[k] for k in order[step * batch_size :][:batch_size]], layout)
        if fields:
            assert all(batch[name].equal(expected[name]) for name in fields)
        else:
            assert_same_batch(batch, expected)
    assert step == (len(graphs) - 1) // batch_size


def run_in_child(function):
    def run():
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
        function()

    child = multiprocessing.get_context("fork").Process(target=run, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0


@pytest.mark.parametrize("kind", ["plain", "zstd"])
@pytest.mark.parametrize("name", GRAPHS)
def test_batches_match_collated_graphs(tmp_path, name, kind):
    path = write_graphs(tmp_path / "g", graphs := GRAPHS[name], **WRITER_OPTIONS[kind])
    for batch_size in 3, len(graphs):
        check_batches(path, graphs, batch_size)
        if name != "large":
            check_batches(path, graphs, batch_size, "padded")
    check_batches(path, graphs, 4, fields=["year" if name == "sets" else "y"])


def test_batch_spans_files_of_all_kinds(tmp_path):
    graphs = GRAPHS["small"]
    paths = [
        write_graphs(tmp_path / kind, graphs[50 * k :][:50], **options)
        for k, (kind, options) in enumerate(WRITER_OPTIONS.items())
    ]
    check_batches(paths, graphs, 40)


@pytest.fixture
def small_read_units(monkeypatch):
    """Shrink blocks, read groups and batch windows so that a small dataset spans several."""
    monkeypatch.setattr(frames, "_SCRATCH_FILL_BYTES", 2_000)
    monkeypatch.setattr(batch_builder, "_GROUP_BYTES", 3_000)
    monkeypatch.setattr(read_groups, "_MAX_WINDOW_GRAPHS", 50)


@pytest.mark.usefixtures("small_read_units")
@pytest.mark.parametrize("large_range_bytes", [0, 1 << 30])
@pytest.mark.parametrize("seed", range(4))
def test_batches_are_independent_of_read_partitioning(
    tmp_path, monkeypatch, seed, large_range_bytes
):
    monkeypatch.setattr(frames, "_LARGE_RANGE_BYTES", large_range_bytes)
    rng = np.random.default_rng(seed)
    for name, graphs in GRAPHS.items():
        split_index, kind = rng.integers(1, len(graphs)), ["plain", "zstd"][seed % 2]
        paths = [
            write_graphs(tmp_path / f"{name}-0", graphs[:split_index]),
            write_graphs(tmp_path / f"{name}-1", graphs[split_index:], **WRITER_OPTIONS[kind]),
        ]
        batch_size = int(rng.integers(1, 12))
        check_batches(paths, graphs, batch_size)
        check_batches(paths, graphs, batch_size, fields=["year" if name == "sets" else "y"])
        if name != "large":
            check_batches(paths, graphs, batch_size, "padded")


@pytest.mark.usefixtures("small_read_units")
@pytest.mark.parametrize("kind", ["plain", "zstd"])
@pytest.mark.parametrize("shuffle", [False, True])
def test_corruption_is_detected_at_any_position_in_block(tmp_path, kind, shuffle):
    path = write_graphs(tmp_path / "g", GRAPHS["small"][:40], **WRITER_OPTIONS[kind])
    dataset, data = GraphDataset(path, batch_size=7, shuffle=shuffle), path.read_bytes()
    with open(path, "r+b", 0) as file:
        for record, end in enumerate(np.cumsum(list(map(len, read_frames(path))))):
            offset = end - 30  # Only the payload checksum covers this byte.
            os.pwrite(file.fileno(), bytes([data[offset] ^ 1]), offset)
            with pytest.raises(GraphRecordError, match=f"record {record} at .* payload checksum"):
                list(dataset)
            os.pwrite(file.fileno(), data[offset : offset + 1], offset)


@pytest.mark.parametrize("nodes", [30, 3000])
def test_padding_is_zeroed_in_reused_memory(tmp_path, nodes):
    rng = np.random.default_rng(0)
    graphs = [Graph({"x": rng.random((n, 200))}) for n in rng.integers(1, nodes, 12)]
    dataset = GraphDataset(write_graphs(tmp_path / "g", graphs), batch_size=3, layout="padded")
    for step, batch in enumerate(dataset):
        assert_same_batch(batch, collate(graphs[3 * step :][:3], "padded"))
        batch["x"].fill_(7)


def test_oversized_padded_batch_is_rejected_before_allocation(tmp_path, monkeypatch):
    graphs = [Graph(pairs={"p": np.ones((n, n), "f4")}) for n in [500] + [2] * 99]
    dataset = GraphDataset(write_graphs(tmp_path / "g", graphs), batch_size=100)
    monkeypatch.setenv("GRAPHRECORD_MAX_BYTES", str(4 << 20))
    tracemalloc.start()
    try:
        with pytest.raises(GraphRecordError, match="A padded batch"):
            list(dataset)
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()


def test_small_graph_arrays_are_aligned_and_unshared(tmp_path):
    dtypes = "u1", "f8", "i2", "c16", "f4"
    graph = Graph(fields={dtype: Field(np.arange(3).astype(dtype), "node") for dtype in dtypes})
    reader = Reader(write_graphs(tmp_path / "g", [graph]))
    for _, array in reader[0].items():
        assert array.flags.aligned
        assert memoryview(array.base).nbytes == array.nbytes
        array += 1
    assert reader[0] == graph


def test_custom_collate_fn_receives_dataset_batches(tmp_path):
    dataset = GraphDataset(write_graphs(tmp_path / "g", GRAPHS["small"]), batch_size=100)
    loader = DataLoader(dataset, batch_size=None, collate_fn=lambda batch: batch.num_graphs)
    assert list(loader) == [100, 50]


def block_process_vm_syscalls():
    """Install a seccomp filter, as a strict container does."""
    readv, writev = SYSCALL_NUMBERS[platform.machine()]
    load_syscall, jump_if_equal, return_action, allow, fail = 0x20, 0x15, 0x06, 0x7FFF0000, 0x50000
    instructions = [
        (load_syscall, 0, 0, 0),
        (jump_if_equal, 2, 0, readv),
        (jump_if_equal, 1, 0, writev),
    ]
    instructions += [(return_action, 0, 0, allow), (return_action, 0, 0, fail | errno.EPERM)]
    code = ctypes.create_string_buffer(
        b"".join(struct.pack("HBBI", *instruction) for instruction in instructions)
    )
    program = struct.pack("HP", len(instructions), ctypes.addressof(code))
    prctl, no_new_privileges, set_seccomp, zeros = ctypes.CDLL(None).prctl, 38, 22, [None] * 3
    assert prctl(no_new_privileges, 1, *zeros) == prctl(set_seccomp, 2, program, None, None) == 0


def test_blocked_syscall_falls_back_to_copy_loop(tmp_path, caplog):
    def read():
        block_process_vm_syscalls()
        for name in "small", "pairs":
            for kind in "plain", "zstd":
                path = write_graphs(
                    tmp_path / f"{name}-{kind}", GRAPHS[name], **WRITER_OPTIONS[kind]
                )
                check_batches(path, GRAPHS[name], 7)
                check_batches(path, GRAPHS[name], 150, "padded")
        assert caplog.text.count("slower loop") == 1

    run_in_child(read)


@pytest.mark.parametrize("kind", ["plain", "zstd"])
def test_bit_flip_at_any_offset_fails_batch_and_reports_record(tmp_path, kind):
    path = write_graphs(
        tmp_path / "g", [make_molecule(number, 3) for number in range(9)], **WRITER_OPTIONS[kind]
    )
    dataset = GraphDataset(path, batch_size=9, indices=[8, 2, 6, 0, 4, 7, 1, 5, 3])
    lengths, data = list(map(len, read_frames(path))), path.read_bytes()
    with open(path, "r+b", 0) as file:
        for offset in range(sum(lengths[:4]), sum(lengths[:5])):
            os.pwrite(file.fileno(), bytes([data[offset] ^ 1 << offset % 8]), offset)
            with pytest.raises(GraphRecordError, match=r"record 4 .* checksum does not match"):
                list(dataset)
            os.pwrite(file.fileno(), data[offset : offset + 1], offset)


@pytest.mark.parametrize("fraction", [0.1, 0.5, 0.99])
def test_corruption_in_any_block_of_large_record_is_detected(tmp_path, fraction):
    path = write_graphs(tmp_path / "g", [make_molecule(0, 5000, 200)])
    reader, dataset = Reader(path), GraphDataset(path, batch_size=1, fields=["y"])
    data = bytearray(path.read_bytes())
    data[int(len(data) * fraction)] ^= 1
    path.write_bytes(data)
    for source in reader, dataset:
        with pytest.raises(GraphRecordError, match="payload checksum"):
            list(source)


def test_truncating_mapped_file_raises_error(tmp_path):
    def read():
        dataset = GraphDataset(
            path := write_graphs(tmp_path / "g", GRAPHS["small"]), shuffle=True, batch_size=50
        )
        list(dataset)
        assert str(path) in open("/proc/self/maps").read()  # noqa: SIM115
        os.truncate(path, 100)
        with pytest.raises(GraphRecordError, match="ends inside"):
            list(dataset)

    run_in_child(read)


def test_short_reads_are_retried(tmp_path, monkeypatch):
    path, pread, preadv = write_graphs(tmp_path / "g", GRAPHS["large"][:2]), os.pread, os.preadv
    monkeypatch.setattr(os, "pread", lambda file, count, offset: pread(file, min(count, 3), offset))
    monkeypatch.setattr(
        os,
        "preadv",
        lambda file, buffers, offset: preadv(
            file,
            [memoryview(buffers[0])[:9999], *buffers[1:2]][: 2 - (len(buffers[0]) > 9999)],
            offset,
        ),
    )
    assert list(Reader(path)) == GRAPHS["large"][:2]
    check_batches(path, GRAPHS["large"][:2], 2)


def test_file_system_error_is_not_skipped(tmp_path, monkeypatch):
    def raise_estale(*_):
        raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))

    dataset = GraphDataset(
        write_graphs(tmp_path / "g", GRAPHS["large"]), batch_size=2, on_error="skip"
    )
    monkeypatch.setattr(os, "preadv", raise_estale)
    with pytest.raises(GraphRecordError, match="Stale"):
        list(dataset)


# Prefetching for a slow consumer


@pytest.fixture
def path(tmp_path):
    return write_graphs(tmp_path / "g", GRAPHS["small"])


def iterate_with_delay(batches):
    for batch in batches:
        time.sleep(0.003)
        yield batch


def test_state_dict_excludes_prefetched_batches(path):
    def make_dataset():
        return GraphDataset(path, shuffle=True, seed=1, batch_size=2)

    first, second, seen = make_dataset(), make_dataset(), []
    for batch in iterate_with_delay(first):
        seen += batch["y"].tolist()
        if len(seen) == 20:
            break
    second.load_state_dict(first.state_dict())
    seen += [y for batch in second for y in batch["y"].tolist()]
    assert seen == [y for batch in make_dataset() for y in batch["y"].tolist()]


def test_custom_transform_runs_in_order_on_consumer_thread(path):
    calls = []

    def record_call(graph):
        calls.append((int(graph["y"]), threading.current_thread()))
        return graph

    for step, _ in enumerate(
        iterate_with_delay(GraphDataset(path, batch_size=5, transform=record_call)), 1
    ):
        assert calls == [(y, threading.current_thread()) for y in range(5 * step)]


def test_corruption_is_raised_after_preceding_batches(path):
    dataset, record_frames, seen = GraphDataset(path, batch_size=2), read_frames(path), []
    record_frames[31] = record_frames[31][:-1] + bytes([record_frames[31][-1] ^ 1])
    path.write_bytes(b"".join(record_frames))
    with pytest.raises(GraphRecordError, match="record 31 "):
        seen.extend(y for batch in iterate_with_delay(dataset) for y in batch["y"].tolist())
    assert seen == list(range(30))


def test_forked_child_can_finish_iteration(path):
    def check_remaining_batches():
        assert [y for batch in batches for y in batch["y"].tolist()] == list(range(6, 150))

    batches = iterate_with_delay(GraphDataset(path, batch_size=2))
    for _ in range(3):
        next(batches)
    run_in_child(check_remaining_batches)
    check_remaining_batches()
