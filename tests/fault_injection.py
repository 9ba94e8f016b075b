"""Injects SIGKILL, an exception, KeyboardInterrupt or ENOSPC at each file system modification."""

import builtins
import contextlib
import errno
import glob
import io
import itertools
import os
import shutil
import signal
import traceback
from pathlib import Path

import numpy as np
import pytest

from graphrecord import Graph, GraphRecordError, Reader, Writer, convert_files
from graphrecord.commands import verify
from graphrecord.convert import tasks as planning
from graphrecord.storage import names

OUTPUT_PATH = "out/g.tfrecord"
STAGING_PATH = "out/g.tfrecord.partial"
SKIPPED_LOG_PATH = "out/g.tfrecord.skipped.txt"
PATCHED_OS_FUNCTIONS = "replace", "rename", "remove", "unlink", "rmdir", "mkdir", "fsync"
FAILURE_EXCEPTIONS = {
    "exception": RuntimeError,
    "interrupt": KeyboardInterrupt,
    "full disk": lambda: OSError(errno.ENOSPC, "No space left on device"),
}


def enter_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # SIGKILL does not discard the page cache, so fsync has no effect on these tests.
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    monkeypatch.setattr(planning, "version", lambda package: "1")  # The real lookup is slow.


def make_letter_graph(graph_id):
    return Graph(nodes={"x": np.full((3, 2), ord(graph_id), np.float32)}, context={"id": graph_id})


def write_letters(letters, sharded, on_progress=lambda: None):
    with Writer(OUTPUT_PATH, shard_bytes=1 if sharded else None, overwrite=True) as writer:
        for letter in letters:
            writer.write(make_letter_graph(letter))
            on_progress()


def convert_letters(letters, sharded, on_progress=lambda: None):
    def read_graph(path):
        if path.name != letters[0]:
            on_progress()
        return make_letter_graph(path.name)

    input_paths = [f"in/{letter}" for letter in letters]
    options = {"shard_bytes": 1 if sharded else None, "workers": 1, "resume_key": "1"}
    convert_files(input_paths, OUTPUT_PATH, read=read_graph, overwrite=True, **options)


def create_input_files(letters):
    os.makedirs("in", exist_ok=True)
    for letter in letters:
        Path("in", letter).write_text(letter)


def read_letters(source):
    graphs = list(Reader(source))
    assert graphs == [make_letter_graph(actual["id"]) for actual in graphs]
    return "".join(actual["id"] for actual in graphs)


def patch_file_system_calls(patch, on_step):
    """Call `on_step` before each file system modification and halfway through each write."""
    original_open = open

    class InstrumentedFile(io.FileIO):
        def write(self, data):
            written_bytes = super().write(data[: len(data) // 2])
            on_step("write")
            return written_bytes + super().write(data[written_bytes:])

    def open_instrumented(path, mode="r", *args, **kwargs):
        if mode not in ("xb", "wb", "ab"):
            return original_open(path, mode, *args, **kwargs)
        on_step("create")
        return io.BufferedWriter(InstrumentedFile(path, mode, opener=kwargs.get("opener")))

    def wrap_function(name, function):
        return lambda *args, **kwargs: on_step(name) or function(*args, **kwargs)

    patch.setattr(builtins, "open", open_instrumented)
    for name in PATCHED_OS_FUNCTIONS:
        patch.setattr(os, name, wrap_function(name, getattr(os, name)))


def inject_failure(operation, failure_mode, step_index):
    """Run `operation`, injecting `failure_mode` at step `step_index`.

    Return False if `operation` finishes before that step.
    """
    steps = []

    def on_step(name):
        steps.append(name)
        if len(steps) == step_index + 1 and failure_mode == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        # A full disk also fails every later call that allocates space.
        is_still_full = (
            failure_mode == "full disk"
            and len(steps) > step_index
            and name in ("write", "create", "mkdir")
        )
        if len(steps) == step_index + 1 or is_still_full:
            raise FAILURE_EXCEPTIONS[failure_mode]()

    if failure_mode == "kill":
        status = wait_for_exit_code(
            run_in_forked_process(
                lambda: patch_file_system_calls(pytest.MonkeyPatch(), on_step) or operation()
            )
        )
        assert status in (0, -signal.SIGKILL)
        return bool(status)
    expected_error = (
        GraphRecordError if failure_mode == "full disk" else FAILURE_EXCEPTIONS[failure_mode]
    )
    raised = None
    with pytest.MonkeyPatch.context() as patch:
        patch_file_system_calls(patch, on_step)
        try:
            operation()
        except expected_error as error:
            # Retain the traceback, as a notebook does. The output lock must still be released.
            inject_failure.retained_error = raised = error
    if raised and failure_mode == "full disk":
        assert str(raised).startswith(f"{OUTPUT_PATH}: cannot write: No space left")
    return len(steps) > step_index


def run_in_forked_process(function):
    if pid := os.fork():
        return pid
    try:
        function()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def wait_for_exit_code(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def assert_reads_one_version(*versions):
    """Assert that the output reads as one of `versions`, and return that version."""
    actual = read_letters(OUTPUT_PATH)
    assert actual in versions
    assert read_letters("out") == actual
    for pattern in "out/*", "out/*.tfrecord", "out/g-*":
        try:
            assert read_letters(pattern) == actual, pattern
        except GraphRecordError:
            assert os.path.exists(STAGING_PATH) or not glob.glob(pattern)
    if expanded := sorted(glob.glob("out/*.tfrecord")):  # Like shell glob expansion.
        with contextlib.suppress(GraphRecordError):
            assert read_letters(expanded) in versions
    # Other TFRecord tools see only files with final names, not staged files.
    final_names = names.filter_dataset_files("g.tfrecord", os.listdir("out"))
    shutil.rmtree("plain", ignore_errors=True)
    os.mkdir("plain")
    for name in final_names:
        os.link(f"out/{name}", f"plain/{name}")
    visible = "".join(read_letters(f"plain/{name}") for name in final_names)
    assert any(set(visible) <= set(version) for version in versions)
    if final_names and final_names == names.get_final_names(
        "g.tfrecord", len(final_names) * ("-of-" in final_names[0])
    ):
        assert visible in versions
    return actual


def repair_and_read_letters():
    Path("saved").unlink(missing_ok=True)
    verify.main([STAGING_PATH, "--repair", "-o", "saved", "--workers", "1"])
    return read_letters("saved") if os.path.exists("saved") else ""


def restore_output_directory(snapshot_directory):
    shutil.rmtree("out")
    shutil.copytree(snapshot_directory, "out")


OVERWRITE_SCENARIOS = {
    "same shards": (("ab", True), ("XY", True)),
    "fewer shards": (("abc", True), ("XY", True)),
    "more shards": (("a", True), ("XYZ", True)),
    "single to shards": (("ab", False), ("XY", True)),
    "shards to single": (("ab", True), ("XY", False)),
    "single to single": (("ab", False), ("XY", False)),
}
FAILURE_MODES = ["kill", *FAILURE_EXCEPTIONS]


def inject_failure_at_each_step(write_function, scenario, failure_mode):
    old, new = OVERWRITE_SCENARIOS[scenario]
    create_input_files(new[0])
    write_letters(*old)
    Path(SKIPPED_LOG_PATH).write_text("of the old data")
    shutil.copytree("out", "before")
    outcomes, longest_recovered = [], ""
    progress_descriptor = os.open("progress", os.O_CREAT | os.O_WRONLY | os.O_APPEND)
    for step_index in itertools.count():
        restore_output_directory("before")
        os.ftruncate(progress_descriptor, 0)
        if not inject_failure(
            lambda: write_function(*new, lambda: os.write(progress_descriptor, b".")),
            failure_mode,
            step_index,
        ):
            break
        outcomes.append(assert_reads_one_version(old[0], new[0]))
        if outcomes[-1] == old[0]:
            assert Path(SKIPPED_LOG_PATH).read_text() == "of the old data"
            recovered, completed_count = repair_and_read_letters(), os.path.getsize("progress")
            assert new[0].startswith(recovered)
            # A Writer's current shard is still buffered in memory, so it cannot be recovered.
            assert len(recovered) >= (
                completed_count
                if write_function is convert_letters
                else (completed_count - 1) * new[1]
            )
            longest_recovered = max(longest_recovered, recovered)
        write_function(*new)
        assert read_letters(OUTPUT_PATH) == new[0]
        final_names = names.get_final_names("g.tfrecord", len(new[0]) * new[1])
        expected_names = {*final_names, *(f"{name}.index" for name in final_names)}
        assert set(os.listdir("out")) == expected_names | (
            {Path(SKIPPED_LOG_PATH).name} if write_function is write_letters else set()
        )
    os.close(progress_descriptor)
    assert longest_recovered == new[0]
    assert [version for version, _ in itertools.groupby(outcomes)] == [old[0], new[0]]


def inject_failure_during_recovery(scenario):
    old, new = OVERWRITE_SCENARIOS[scenario]
    write_letters(*old)
    shutil.copytree("out", "before")
    states = set()
    for first_step in itertools.count():
        restore_output_directory("before")
        if not inject_failure(lambda: write_letters(*new), "kill", first_step):
            break
        state = frozenset(glob.glob("out/**", recursive=True))
        if state in states:
            continue
        states.add(state)
        expected = read_letters(OUTPUT_PATH)
        shutil.copytree("out", f"crashed-{first_step}")
        for second_step in itertools.count():
            restore_output_directory(f"crashed-{first_step}")
            # Recovery completes before the next writer's first write.
            killed = inject_failure(
                lambda: Writer(OUTPUT_PATH, overwrite=True).write(make_letter_graph("1")),
                "kill",
                second_step,
            )
            assert assert_reads_one_version(old[0], new[0]) == expected
            if not killed:
                break
    assert len(states) > 8
