"""Detection of shards from two different writes, as left by an interrupted copy over old data."""

import shutil
from pathlib import Path

import pytest
from samples import get_index_path, write_graphs

from graphrecord import Graph, GraphRecordError, Reader
from graphrecord.commands.verify import main as verify

OLD_GRAPHS = [Graph(context={"y": y}) for y in range(12)]
NEW_GRAPHS = OLD_GRAPHS[::-1]
MISMATCH_MESSAGE = "not of the same run"
GOLDEN = Path(__file__).parents[2] / "fixtures" / "golden"


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    root = tmp_path_factory.mktemp("versions")
    for name, graphs in ("old", OLD_GRAPHS), ("new", NEW_GRAPHS):
        write_graphs(root / name / "g.tfrecord", graphs, shard_bytes=300)
    assert len(list_shards(root / "new")) == 4
    return root


def list_shards(directory):
    return sorted(directory.glob("*.tfrecord"))


def copy_over_old_version(versions, directory, files):
    shutil.copytree(versions / "old", directory, dirs_exist_ok=True)
    for file in files:
        shutil.copy(file, directory)
    return directory


def read_files(directory):
    return {file.name: file.read_bytes() for file in directory.iterdir()}


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("copied_count", range(9))
def test_copy_interrupted_after_any_file_is_consistent_or_rejected(
    versions, tmp_path, copied_count, reverse, capsys
):
    directory = copy_over_old_version(
        versions, tmp_path, sorted((versions / "new").iterdir(), reverse=reverse)[:copied_count]
    )
    if (new_shard_count := (copied_count + (not reverse)) // 2) in (0, 4):
        assert list(Reader(directory)) == (NEW_GRAPHS if new_shard_count else OLD_GRAPHS)
        return
    for on_error in "raise", "skip":
        with pytest.raises(GraphRecordError, match=MISMATCH_MESSAGE):
            Reader(directory, on_error=on_error)
    before = read_files(directory)
    for options in [], ["--reindex"]:
        assert verify([str(directory), *options]) == 1
        assert MISMATCH_MESSAGE in capsys.readouterr().out
    assert read_files(directory) == before
    for shard in list_shards(directory):
        verify([str(shard), "--reindex"])
    with pytest.raises(GraphRecordError, match=MISMATCH_MESSAGE):
        Reader(directory)


@pytest.mark.parametrize("index", ["old", "new", "none"])
def test_mismatched_shard_is_reported_and_reindex_advice_works(versions, tmp_path, index):
    mismatched_shard = list_shards(versions / "new")[2]
    shards = list_shards(
        copy_over_old_version(
            versions,
            tmp_path,
            [mismatched_shard, get_index_path(mismatched_shard)][: 1 + (index == "new")],
        )
    )
    if index != "none":
        with pytest.raises(GraphRecordError, match=MISMATCH_MESSAGE):
            Reader(shards[::2])
    else:
        get_index_path(shards[2]).unlink()
    with pytest.raises(
        GraphRecordError, match=f"{mismatched_shard.name}: this shard is {MISMATCH_MESSAGE}"
    ):
        Reader(tmp_path)
    for shard in shards:
        get_index_path(shard).unlink(missing_ok=True)
    assert verify([str(tmp_path), "--reindex"]) == verify([str(tmp_path)]) == 0
    assert list(Reader(tmp_path)) == OLD_GRAPHS[:6] + NEW_GRAPHS[6:9] + OLD_GRAPHS[9:]


def test_partially_copied_shard_is_rejected_with_on_error_skip(versions, tmp_path):
    first = list_shards(copy_over_old_version(versions, tmp_path, []))[0]
    first.write_bytes((versions / "new" / first.name).read_bytes()[:-20])
    with pytest.raises(GraphRecordError, match=MISMATCH_MESSAGE):
        Reader(tmp_path, on_error="skip")


def test_duplicated_shard_is_rejected(versions, tmp_path):
    shards = list_shards(copy_over_old_version(versions, tmp_path, []))
    shutil.copy(shards[0], shards[1])
    shutil.copy(get_index_path(shards[0]), get_index_path(shards[1]))
    with pytest.raises(GraphRecordError, match=MISMATCH_MESSAGE):
        Reader(tmp_path)


def test_new_shards_mixed_with_v1_shards_are_rejected_unless_identical(tmp_path):
    for file in (GOLDEN / "v1").glob("sharded-*"):
        shutil.copy(file, tmp_path)
    graphs = list(Reader(tmp_path))
    write_graphs(
        tmp_path / ".new" / "sharded.tfrecord",
        [graphs[1], graphs[0], *graphs[2:]],
        shard_bytes=1000,
    )
    for file in (tmp_path / ".new").glob("sharded-00000-*"):
        shutil.copy(file, tmp_path)
    assert len(Reader(tmp_path)) == 4  # The other shards are identical in both versions.
    write_graphs(
        tmp_path / ".new" / "sharded.tfrecord",
        [*graphs[:2], graphs[2], graphs[2]],
        shard_bytes=1000,
        overwrite=True,
    )
    for file in (tmp_path / ".new").glob("sharded-00000-*"):
        shutil.copy(file, tmp_path)
    with pytest.raises(GraphRecordError, match=MISMATCH_MESSAGE):
        Reader(tmp_path)


def test_v1_shard_set_with_overwritten_shard_is_rejected(tmp_path):
    for file in (GOLDEN / "v1").glob("sharded-*"):
        shutil.copy(file, tmp_path)
    shutil.copy(*list_shards(tmp_path)[1:])
    assert verify([str(tmp_path), "--reindex"]) == 1
    with pytest.raises(
        GraphRecordError, match=f"00002-of-00003.tfrecord: this shard is {MISMATCH_MESSAGE}"
    ):
        Reader(tmp_path)


def test_corruption_and_missing_indexes_are_not_reported_as_mixed_shards(
    versions, tmp_path, caplog
):
    shards = list_shards(copy_over_old_version(versions, tmp_path, []))
    get_index_path(shards[0]).unlink()
    get_index_path(shards[1]).write_bytes(b"junk")
    assert list(Reader(tmp_path)) == OLD_GRAPHS
    assert list(Reader(shards[1::2])) == OLD_GRAPHS[3:6] + OLD_GRAPHS[9:]
    assert verify([str(tmp_path), "--reindex"]) == 0
    assert read_files(tmp_path) == read_files(versions / "old")
    data = shards[3].read_bytes()
    shards[3].write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    assert list(Reader(tmp_path, on_error="skip")) == OLD_GRAPHS[:-1]
    assert "checksum does not match" in caplog.text
    assert "has changed" not in caplog.text
