"""Interrupted and concurrent writers. tests/slow/test_every_crash.py has the slower cases."""

import contextlib
import itertools
import shutil
from pathlib import Path

import pytest
from fault_injection import (
    FAILURE_EXCEPTIONS,
    OUTPUT_PATH,
    STAGING_PATH,
    assert_reads_one_version,
    convert_letters,
    create_input_files,
    enter_empty_directory,
    inject_failure_at_each_step,
    make_letter_graph,
    read_letters,
    repair_and_read_letters,
    run_in_forked_process,
    wait_for_exit_code,
    write_letters,
)

from graphrecord import GraphRecordError, Reader, Writer, convert_files


@pytest.fixture(autouse=True)
def empty_working_directory(tmp_path, monkeypatch):
    enter_empty_directory(tmp_path, monkeypatch)


@pytest.mark.parametrize(
    ("change", "failure_mode"),
    [
        ("same shards", "kill"),
        *zip(
            ["single to single", "single to shards", "shards to single"],
            FAILURE_EXCEPTIONS,
            strict=True,
        ),
    ],
)
def test_overwrite_with_failure_injected_at_each_step(change, failure_mode):
    inject_failure_at_each_step(write_letters, change, failure_mode)


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
@pytest.mark.parametrize("shard_bytes", [None, 1])
def test_repair_recovers_all_graphs_written_before_exception(error, shard_bytes):
    with contextlib.suppress(error), Writer(OUTPUT_PATH, shard_bytes=shard_bytes) as writer:
        for letter in "abc":
            writer.write(make_letter_graph(letter))
        raise error
    for source in OUTPUT_PATH, "out", "out/*", "out/**", STAGING_PATH:
        with pytest.raises(GraphRecordError, match="stopped early"):
            Reader(source)
    assert repair_and_read_letters() == "abc"


def test_repair_recovers_task_outputs_in_order_and_ignores_stale_ones():
    def interrupt():
        if next(counter) == 11:
            raise KeyboardInterrupt

    create_input_files(letters := "abcdefghijklm")
    counter = itertools.count()
    with pytest.raises(KeyboardInterrupt):
        convert_letters(letters, False, interrupt)
    assert repair_and_read_letters() == letters[:12]
    counter = itertools.count(10)
    with pytest.raises(KeyboardInterrupt):
        write_letters("XYZ", False, interrupt)
    assert repair_and_read_letters() == "XY"


def test_task_output_without_result_file_is_rebuilt():
    create_input_files("ab")
    with pytest.raises(GraphRecordError):
        convert_files(
            "in",
            OUTPUT_PATH,
            read=lambda p: make_letter_graph(p.name) if p.name == "a" else 1,
            workers=1,
            resume_key="1",
        )
    next(Path(STAGING_PATH).rglob("receipt.json")).unlink()
    convert_files(
        "in",
        OUTPUT_PATH,
        read=lambda p: make_letter_graph(p.name),
        workers=1,
        resume_key="1",
        skip_bad=True,
    )
    assert read_letters(OUTPUT_PATH) == "ab"


def test_concurrent_writers_do_not_interleave_output():
    def write_repeatedly(letters):
        success_count = 0
        while success_count < 15:
            try:
                write_letters(letters, True)
                success_count += 1
            except GraphRecordError as error:
                if "another writer" not in str(error):
                    raise

    versions = "abc", "XYZ", "12"
    children = [
        run_in_forked_process(lambda letters=letters: write_repeatedly(letters))
        for letters in versions
    ]
    assert [wait_for_exit_code(child) for child in children] == [0, 0, 0]
    assert_reads_one_version(*versions)


@pytest.mark.parametrize("write_output", [write_letters, convert_letters])
def test_second_writer_process_is_rejected(write_output):
    def expect_lock_error():
        with pytest.raises(GraphRecordError, match="another writer"):
            write_output("XY", True)

    create_input_files("XY")
    statuses = []
    write_letters(
        "ab",
        True,
        lambda: statuses.append(wait_for_exit_code(run_in_forked_process(expect_lock_error))),
    )
    assert (statuses, read_letters(OUTPUT_PATH)) == ([0, 0], "ab")


def test_writer_with_deleted_staging_directory_does_not_affect_next_writer():
    first = Writer(OUTPUT_PATH, shard_bytes=1)
    first.write(make_letter_graph("a"))
    shutil.rmtree(STAGING_PATH)
    with Writer(OUTPUT_PATH, shard_bytes=1) as second:
        second.write(make_letter_graph("X"))
        with pytest.raises(GraphRecordError, match="removed while in use"):
            first.close()
        second.write(make_letter_graph("Y"))
    assert read_letters(OUTPUT_PATH) == "XY"
