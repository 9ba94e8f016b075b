"""Cluster file systems: I/O errors, high latency and unsupported operations."""

import errno
import fcntl
import itertools
import os
import queue
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from graphrecord import (
    Graph,
    GraphDataset,
    GraphRecordError,
    Reader,
    RecordWriter,
    Writer,
    convert_files,
    read_records,
)
from graphrecord.commands import verify
from graphrecord.dataset_io.write import locks
from graphrecord.errors import DataCorruptionError, UnreadableError
from graphrecord.format.example_pb2 import Example
from graphrecord.storage import files
from graphrecord.system import limits

GRAPH_COUNT = 12


@pytest.fixture(autouse=True)
def chdir_to_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def mmap_disabled(monkeypatch):
    """Disable mmap, because a test cannot inject errors into reads of a mapped file."""
    monkeypatch.setattr(files, "map_file", lambda *_: None)


def make_graph(number, nodes=3):
    return Graph(nodes={"x": np.full((nodes, 2), number, np.float32)}, context={"n": number})


def write_graphs(path="set/g.tfrecord", count=GRAPH_COUNT, nodes=3, **options):
    with Writer(path, overwrite=True, **options) as writer:
        for number in range(count):
            writer.write(make_graph(number, nodes))


def write_examples():
    with RecordWriter("set/g.tfrecord") as writer:
        for number in range(GRAPH_COUNT):
            example = Example()
            example.features.feature["n"].int64_list.value.append(number)
            writer.write(example.SerializeToString())


def write_unindexed():
    write_graphs()
    os.remove("set/g.tfrecord.index")


def get_numbers(graphs):
    return [n for make_graph in graphs for n in np.ravel(make_graph["n"]).tolist()]


def make_failing_call(error_code):
    def fail(*_, **__):
        raise OSError(error_code, os.strerror(error_code))

    return fail


def run_verify(source):
    status = verify.main([source, "--workers", "1"])
    if status == 2:
        raise UnreadableError
    return [*range(GRAPH_COUNT)] if status == 0 else "reported corrupt"


WRITERS = {
    "small": write_graphs,
    "large": lambda: write_graphs(nodes=20_000),
    "zstd": lambda: write_graphs(nodes=100, compression="zstd"),
    "unindexed": write_unindexed,
    "external": write_examples,
}
READERS = {
    "Reader": lambda source: get_numbers(Reader(source, on_error="skip")),
    "batches": lambda source: get_numbers(GraphDataset(source, batch_size=4, on_error="skip")),
    "graphs": lambda source: get_numbers(GraphDataset(source, on_error="skip")),
    "verify": run_verify,
}


@pytest.mark.usefixtures("mmap_disabled")
@pytest.mark.parametrize("reader_name", READERS)
@pytest.mark.parametrize("kind", WRITERS)
def test_io_error_at_any_read_is_not_skipped(kind, reader_name, caplog):
    WRITERS[kind]()
    error_codes = itertools.cycle([errno.ESTALE, errno.EIO, errno.ENOENT, errno.ENOTCONN])
    failure_count = 0

    def inject_failure(original):
        return lambda *arguments: (
            fail if 0 <= next(call_counter) - failing_call < 1 + 99 * is_persistent else original
        )(*arguments)

    for step in itertools.count():
        failing_call, is_persistent = divmod(step, 2)
        call_counter, fail = itertools.count(), make_failing_call(next(error_codes))
        with pytest.MonkeyPatch.context() as patch:
            for name in "pread", "preadv":
                patch.setattr(os, name, inject_failure(getattr(os, name)))
            try:
                assert READERS[reader_name]("set") == [*range(GRAPH_COUNT)]
            except UnreadableError:
                failure_count += 1
        if next(call_counter) <= failing_call:
            break
    assert failure_count >= 2
    assert not caplog.records


@pytest.mark.parametrize("kind", ["small", "external"])
@pytest.mark.parametrize("dataset_class", [Reader, GraphDataset])
def test_unavailable_mount_raises_instead_of_shortening_epoch(kind, dataset_class, monkeypatch):
    WRITERS[kind]()
    monkeypatch.setattr(files, "get_max_open_files", lambda: 4)
    dataset = dataset_class("set", on_error="skip")
    write_graphs("other")
    assert len(Reader("other")) == GRAPH_COUNT  # Evicts the only cached descriptor.
    os.rename("set", "away")
    with pytest.raises(UnreadableError, match=r"g\.tfrecord: .*No such file"):
        list(dataset)
    os.rename("away", "set")
    assert get_numbers(dataset) == [*range(GRAPH_COUNT)]


def test_replaced_file_is_not_skipped():
    write_graphs()
    dataset = GraphDataset("set", batch_size=4, on_error="skip")
    write_graphs(nodes=4)
    with pytest.raises(UnreadableError, match="replaced"):
        list(dataset)


@pytest.mark.usefixtures("mmap_disabled")
@pytest.mark.parametrize("kind", WRITERS)
def test_short_reads_are_retried(kind, monkeypatch):
    WRITERS[kind]()
    pread, preadv = os.pread, os.preadv

    def read_half_of_first_buffer(descriptor, buffers, offset):
        first = memoryview(next((b for b in buffers if len(b)), bytearray()))
        return preadv(descriptor, [first[: len(first) // 2 + 1]], offset)

    monkeypatch.setattr(
        os, "pread", lambda file, count, offset: pread(file, (count + 1) // 2, offset)
    )
    monkeypatch.setattr(os, "preadv", read_half_of_first_buffer)
    assert [read("set") for read in READERS.values()] == [[*range(GRAPH_COUNT)]] * len(READERS)


def test_many_readers_share_a_bounded_number_of_descriptors(monkeypatch):
    write_graphs()
    monkeypatch.setattr(files, "get_max_open_files", lambda: 40)
    before = len(os.listdir("/dev/fd"))
    readers = [Reader("set") for _ in range(40)]
    assert get_numbers(reader[1] for reader in readers) == [1] * 40
    assert len(os.listdir("/dev/fd")) <= before + 10


def test_uncached_graphs_are_prefetched(monkeypatch):
    write_graphs(count=64)
    requested_ranges = queue.Queue()
    monkeypatch.setattr(files, "is_cached", lambda *_: False)
    monkeypatch.setattr(files, "read_ahead", lambda _, *span: requested_ranges.put(span))
    assert len(get_numbers(GraphDataset("set", shuffle=True, batch_size=8))) == 64
    covered = np.zeros(os.path.getsize("set/g.tfrecord"), bool)
    while not covered.all():
        offset, count = requested_ranges.get(timeout=30)
        covered[offset : offset + count] = True


def test_reads_are_concurrent_when_readahead_has_no_effect(monkeypatch):
    write_graphs(count=256)
    pread, in_flight, concurrency = os.pread, set(), []

    def read_with_delay(descriptor, count, offset):
        in_flight.add(offset)
        concurrency.append(len(in_flight))
        if count:
            time.sleep(0.002)
        in_flight.discard(offset)
        return pread(descriptor, count, offset)

    monkeypatch.setattr(files, "is_cached", lambda *_: False)
    monkeypatch.setattr(os, "pread", read_with_delay)
    dataset = GraphDataset("set", shuffle=True, batch_size=16)
    for _ in range(20):  # Retry: under CPU load, the read latency may go undetected.
        assert sorted(get_numbers(dataset)) == [*range(256)]
        if max(concurrency) >= 8:
            break
    assert max(concurrency) >= 8


def convert(**options):
    Path("in").write_text("7")
    convert_files("in", "set/g.tfrecord", read=lambda _: make_graph(7), workers=1, **options)


def check_all_write_operations():
    write_graphs(shard_bytes=1, count=2)
    convert(overwrite=True)
    assert get_numbers(Reader("set")) == [7]
    write_graphs()
    assert verify.main(["set", "--reindex"]) == 0
    assert get_numbers(Reader("set")) == [*range(GRAPH_COUNT)]
    assert sorted(os.listdir("set")) == ["g.tfrecord", "g.tfrecord.index"]


@pytest.mark.parametrize("error_code", [errno.ENOSYS, errno.ENOLCK, 524])
def test_writers_are_mutually_exclusive_without_flock(error_code, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(fcntl, "flock", make_failing_call(error_code))
        check_all_write_operations()
        first = Writer("set/g.tfrecord", overwrite=True)
        with pytest.raises(GraphRecordError, match="locked by another writer"):
            write_graphs()
    with pytest.raises(GraphRecordError, match="locked by another writer"):
        write_graphs()  # As if from a host that supports flock.
    monkeypatch.setattr(locks, "LEASE_SECONDS", -1)
    write_graphs(count=3)
    with pytest.raises(GraphRecordError, match="took it over"):
        first.close()
    assert get_numbers(Reader("set")) == [0, 1, 2]


def test_write_succeeds_without_directory_fsync_or_chmod(monkeypatch):
    def fsync(descriptor):
        if os.path.isdir(descriptor):
            make_failing_call(errno.EINVAL)()

    monkeypatch.setattr(os, "fsync", fsync)
    monkeypatch.setattr(os, "chmod", make_failing_call(errno.EPERM))
    check_all_write_operations()


def test_fsync_io_error_fails_write(monkeypatch):
    monkeypatch.setattr(
        os, "fsync", lambda file: os.path.isdir(file) and make_failing_call(errno.EIO)()
    )
    with pytest.raises(GraphRecordError, match="cannot write: Input/output"):
        write_graphs()


@pytest.mark.parametrize("prefix", [".nfs", ".fuse_hidden"])
def test_write_succeeds_when_open_file_deletion_is_deferred(prefix, monkeypatch):
    remove, rmdir, pending_deletions = os.remove, os.rmdir, []

    def is_open(path):
        return path in {os.path.realpath(f"/dev/fd/{n}") for n in os.listdir("/dev/fd")}

    def remove_or_rename(path):
        if not is_open(os.path.abspath(path)):
            return remove(path)
        pending_deletions.append(
            os.path.join(os.path.dirname(os.path.abspath(path)), f"{prefix}0001")
        )
        return os.rename(path, pending_deletions[-1])

    def remove_directory(*arguments, **options):
        try:
            rmdir(*arguments, **options)
        finally:  # The server sees the close only after the first rmdir attempt.
            if pending_deletions and not is_open(pending_deletions[-1]):
                remove(pending_deletions.pop())

    monkeypatch.setattr(os, "remove", remove_or_rename)
    monkeypatch.setattr(os, "rmdir", remove_directory)
    check_all_write_operations()


FORK_SCRIPT = """
import os, signal, sys
from graphrecord import Graph, RecordWriter, Writer

def make_item(n):
    return Graph(context={"n": n}) if kind is Writer else bytes([n])

for kind in Writer, RecordWriter:
    with kind(f"exits/{kind.__name__}") as writer:
        writer.write(make_item(0))
        if not os.fork():
            sys.exit()  # Flushes buffers and exits the with block.
        os.wait()
        writer.write(make_item(1))

writers = Writer("killed/Writer"), RecordWriter("killed/RecordWriter")
if not os.fork():
    print("forked", flush=True)
    sys.stdin.read()
    os._exit(0)
os.kill(os.getpid(), signal.SIGKILL)
"""


def test_forked_child_does_not_flush_parent_writer_or_hold_its_lock():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", FORK_SCRIPT], **pipes) as process:
        assert process.stdout.readline() == b"forked\n"
        assert process.wait() == -9
        for name in "Writer", "RecordWriter":
            write_graphs(f"killed/{name}")
    assert get_numbers(Reader("exits/Writer")) == [0, 1]
    assert list(read_records("exits/RecordWriter")) == [b"\0", b"\1"]


def test_conversion_in_progress_is_reported_as_unfinished(caplog, capsys):
    def read(_):
        with pytest.raises(GraphRecordError, match=r"g\.tfrecord\.partial: .* unfinished") as error:
            Reader("set")
        assert not isinstance(error.value, DataCorruptionError)
        assert len(Reader("set/a.tfrecord")) == len(Reader("set", on_error="skip")) == GRAPH_COUNT
        assert "unfinished" in caplog.text
        assert verify.main(["set"]) == 1
        assert "UNFINISHED" in capsys.readouterr().out
        return make_graph(GRAPH_COUNT)

    write_graphs("set/a.tfrecord")
    Path("in").touch()
    convert_files("in", "set/g.tfrecord", read=read, workers=1)
    assert get_numbers(Reader("set")) == [*range(GRAPH_COUNT + 1)]


CGROUP_CASES = {
    "a container": (
        "0::/",
        "1 0 0:1 / {root} rw - cgroup2 cgroup2 rw",
        {"cpu.max": "250000 100000", "memory.max": "5000000"},
    ),
    "job step limited by a parent cgroup": (
        "0::/slurm/job/step",
        "1 0 0:1 / {root} rw shared:4 - cgroup2 cgroup2 rw",
        {
            "slurm/cpu.max": "800000 100000",
            "slurm/job/cpu.max": "300000 100000",
            "slurm/job/memory.max": "5000000",
            "slurm/job/step/cpu.max": "max 100000",
            "slurm/job/step/memory.max": "max",
            "slurm/other/memory.max": "1",
        },
    ),
    "cgroup v1 subtree mounted in a container": (
        "2:cpu,cpuacct:/docker/id/inner\n1:memory:/docker/id",
        "1 0 0:1 /docker/id {root}/c rw - cgroup cgroup rw,cpu,cpuacct\n"
        "2 0 0:2 /docker/id {root}/m rw - cgroup cgroup rw,memory",
        {
            "c/cpu.cfs_quota_us": "-1",
            "c/cpu.cfs_period_us": "100000",
            "c/inner/cpu.cfs_quota_us": "150000",
            "c/inner/cpu.cfs_period_us": "50000",
            "m/memory.limit_in_bytes": "5000000",
        },
    ),
}


@pytest.mark.parametrize("name", CGROUP_CASES)
def test_cgroups_limit_cores_and_memory(name, tmp_path, monkeypatch):
    membership, mounts, settings = CGROUP_CASES[name]
    write_graphs(count=1, nodes=1_000_000)
    for path, text in {"cgroup": membership, "mountinfo": mounts, **settings}.items():
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(text.format(root=tmp_path) + "\n")
    monkeypatch.setattr(limits, "PROC_DIRECTORY", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)
    assert (limits.get_usable_core_count(), limits.get_usable_memory()) == (3, 5_000_000)
    with pytest.raises(UnreadableError, match="more than the limit"):
        Reader("set")[0]
