"""Readers and the converter resolve paths identically for URLs and the local file system."""

import shutil
import uuid
from pathlib import Path

import fsspec
import numpy as np
import pytest

from graphrecord import Graph, GraphRecordError, Reader, RecordWriter, Writer
from graphrecord.commands import verify
from graphrecord.dataset_io.write.staging import Staging
from graphrecord.storage.locations import normalize_location

HELIX = Path(__file__).parents[2] / "fixtures" / "structures" / "helix.pdb"


@pytest.fixture(params=["disk", "url"])
def root(request, tmp_path):
    return str(tmp_path / "in") if request.param == "disk" else f"memory://{uuid.uuid4().hex}"


def write_letter_graphs(path, graph_ids, **options):
    with Writer(path, overwrite=True, **options) as writer:
        for graph_id in graph_ids:
            writer.write(Graph(nodes={"x": np.ones((3, 2))}, context={"id": graph_id}))


def join_ids(graphs):
    return "".join(graph["id"] for graph in graphs)


def write_and_interrupt(path, graph_ids, move_count, **options):
    """Commit a write, then interrupt it at the first removal or move after `move_count` moves."""
    move, remaining_moves = Staging._move_file, iter(range(move_count))

    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(
            Staging,
            "_move_file",
            lambda *a: (interrupt if next(remaining_moves, -1) < 0 else move)(*a),
        )
        if not move_count:
            patch.setattr(Staging, "_move_to_final_paths", interrupt)
        write_letter_graphs(path, graph_ids, **options)


@pytest.mark.parametrize("old_options", [None, {}, {"shard_bytes": 1}])
@pytest.mark.parametrize(
    ("new_options", "move_count"),
    [({}, 0), ({}, 1), ({"shard_bytes": 1}, 0), ({"shard_bytes": 1}, 3)],
)
def test_committed_output_is_complete_after_interruption(
    root, convert, tmp_path, old_options, new_options, move_count
):
    write_letter_graphs(f"{root}/z.tfrecord", "z")
    if old_options is not None:
        write_letter_graphs(f"{root}/g.tfrecord", "xy", **old_options)
    write_and_interrupt(f"{root}/g.tfrecord", "abc", move_count, **new_options)
    assert join_ids(Reader(f"{root}/g.tfrecord")) + "z" == join_ids(Reader(root)) == "abcz"
    for name in "/g.tfrecord", "/*.tfrecord", "/*", "", "/**":
        assert join_ids(convert([root + name, f"{root}/z.tfrecord"])) == "abcz"
    assert verify.main([f"{root}/g.tfrecord", "--repair", "-o", str(tmp_path / "copy")]) == 0
    assert join_ids(Reader(tmp_path / "copy")) == "abc"


def test_partially_moved_shard_set_is_rejected(root, convert):
    write_and_interrupt(f"{root}/g.tfrecord", "abc", 2, shard_bytes=1)
    for read in Reader, convert:
        with pytest.raises(GraphRecordError, match="writer is moving them"):
            read([f"{root}/g-00000-of-00003.tfrecord"])


def test_shard_set_path_is_not_treated_as_glob(root, convert):
    write_letter_graphs(f"{root}/run[1]/g.tfrecord", "abc", shard_bytes=1)
    write_letter_graphs(f"{root}/run1/g.tfrecord", "x")
    assert join_ids(convert(f"{root}/run[1]/g.tfrecord")) == "abc"
    assert join_ids(Reader(f"{root}/run[1]/g.tfrecord")) == "abc"


@pytest.mark.parametrize(
    ("pattern", "expected_ids"), [("*.pdb", "a"), ("**", "a"), (".*.pdb", ".old")]
)
def test_glob_matches_hidden_files_only_with_leading_dot(root, convert, pattern, expected_ids):
    for name in "a.pdb", ".old.pdb":
        with HELIX.open("rb") as source, fsspec.open(f"{root}/{name}", "wb") as copy:
            shutil.copyfileobj(source, copy)
    assert join_ids(convert(f"{root}/{pattern}")) == expected_ids


def test_glob_skips_only_unfinished_output(root, convert):
    write_letter_graphs(f"{root}/user.partial/g.tfrecord", "a")
    with pytest.raises(KeyError), Writer(f"{root}/stopped", shard_bytes=1) as writer:  # noqa: PT012
        for graph_id in "xy":
            writer.write(Graph(nodes={"x": np.ones((3, 2))}, context={"id": graph_id}))
        raise KeyError
    assert join_ids(convert(f"{root}/*/*")) == "a"


@pytest.mark.parametrize(
    ("name", "expected_ids"),
    [
        ("", "abcde"),
        ("/*", "abcde"),
        ("/**", "abcde"),
        ("/**/*.tfrecord", "abce"),
        ("/*/*.tfrecord", "bce"),
        ("/b/**", "bcd"),
        ("/b/g.tfrecord", "bc"),
    ],
)
def test_reader_verify_and_converter_resolve_same_files(root, convert, capsys, name, expected_ids):
    write_letter_graphs(f"{root}/a/deep/g.tfrecord", "a")
    write_letter_graphs(f"{root}/b/g.tfrecord", "bc", shard_bytes=1)
    write_letter_graphs(f"{root}/b/more/bare", "d")
    write_letter_graphs(f"{root}/c/g.tfrecord", "e")
    write_letter_graphs(f"{root}/.hidden/g.tfrecord", "x")
    filesystem, directory = fsspec.url_to_fs(root)
    filesystem.rm(f"{directory}/b/more/bare.index")
    filesystem.pipe(f"{directory}/b/more/notes.txt", b"no records")
    assert join_ids(Reader(root + name)) == join_ids(convert(root + name)) == expected_ids
    assert verify.main([root + name]) == 0
    assert f"OK: {len(expected_ids)} record(s)" in capsys.readouterr().out


def test_non_dataset_files_are_ignored(root):
    write_letter_graphs(f"{root}/g.tfrecord", "a")
    for name in "raw/1aki.pdb", "code/train.py", "runs/1/weights", "y.parquet", "y.csv.gz":
        with fsspec.open(f"{root}/{name}", "wb") as file:
            file.write(b"this is not a TFRecord file")
    with RecordWriter(f"{root}/runs/events.out.tfevents.1.host") as writer:
        writer.write(b"an event")
    assert join_ids(Reader(root)) == "a"


def test_files_at_different_depths_require_explicit_glob(root, convert):
    write_letter_graphs(f"{root}/g.tfrecord", "a")
    write_letter_graphs(f"{root}/valid/g.tfrecord", "b")
    for read in Reader, convert:
        assert (join_ids(read(f"{root}/*.tfrecord")), join_ids(read(f"{root}/**"))) == ("a", "ab")
        for name in root, f"{root}/*":
            with pytest.raises(
                GraphRecordError, match=r"valid/g\.tfrecord are at different depths"
            ):
                read(name)


def test_glob_matches_shard_set_by_base_name(root):
    write_letter_graphs(f"{root}/x/g.tfrecord", "ab", shard_bytes=1)
    write_letter_graphs(f"{root}/y/g.tfrecord", "c")
    assert join_ids(Reader(f"{root}/*/g.tfrecord")) == "abc"


def test_missing_files_are_reported(tmp_path):
    write_letter_graphs(tmp_path / "a" / "g.tfrecord", "a")
    write_letter_graphs(tmp_path / "b" / "g.tfrecord", "bc", shard_bytes=1)
    for shard in tmp_path.glob("b/*.tfrecord"):
        shard.unlink()
    with pytest.raises(GraphRecordError, match="missing, though its index is there"):
        Reader(tmp_path)
    shutil.rmtree(tmp_path / "b")
    (tmp_path / "a" / "linked.tfrecord").symlink_to("nowhere")
    with pytest.raises(GraphRecordError, match=r"linked\.tfrecord: No such file"):
        Reader(tmp_path, on_error="skip")


def test_symlink_cycle_does_not_duplicate_files(tmp_path):
    write_letter_graphs(tmp_path / "a" / "g.tfrecord", "a")
    (tmp_path / "a" / "up").symlink_to(tmp_path)
    assert join_ids(Reader(tmp_path)) == join_ids(Reader(f"{tmp_path}/**/*.tfrecord")) == "a"


def test_empty_path_is_rejected():
    with pytest.raises(GraphRecordError, match="path is empty"):
        Reader("")


def test_scheme_aliases_are_normalized():
    assert [normalize_location(f"{scheme}://b/k") for scheme in ("s3a", "gcs")] == [
        "s3://b/k",
        "gs://b/k",
    ]
    assert normalize_location("s3a") == "s3a"


def test_double_slash_is_rejected_before_writing():
    with pytest.raises(GraphRecordError, match="doubled slash"):
        Writer("memory://bucket//g.tfrecord")


def test_invalid_url_does_not_affect_later_reads():
    write_letter_graphs(url := f"memory://{uuid.uuid4().hex}/g.tfrecord", "a")
    with pytest.raises(GraphRecordError):
        Reader(url.replace("g.tf", "a::g.tf"))
    assert join_ids(Reader(url)) == "a"
