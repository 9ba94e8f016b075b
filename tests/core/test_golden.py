"""Every release reads files from earlier releases. On failure, fix the code, not the files."""

import json
import shutil
from pathlib import Path

import pytest

from graphrecord import Reader
from graphrecord.commands.verify import main as verify
from tools import reference_reader
from tools.golden_files import UNCOMPRESSED_FILES, describe_graphs, write_missing_files

GOLDEN = Path(__file__).parents[2] / "fixtures" / "golden"
DESCRIPTIONS = sorted([*GOLDEN.glob("v*/*.json"), *GOLDEN.glob("format-*/*.json")])


def read_directory(directory, pattern="*"):
    return {file.name: file.read_bytes() for file in directory.glob(pattern)}


@pytest.mark.parametrize(
    "description_path", DESCRIPTIONS, ids=lambda path: "-".join(path.parts[-2:])
)
def test_golden_file_opens_with_and_without_index(description_path, tmp_path, caplog):
    content, name = json.loads(description_path.read_text()), f"{description_path.stem}.tfrecord"
    files = sorted(description_path.parent.glob(f"{description_path.stem}*.tfrecord"))
    for file in files:
        shutil.copy(file, tmp_path)
    for directory in description_path.parent, tmp_path:
        assert describe_graphs(list(Reader(directory / name))) == content
        assert verify([str(directory / name)]) == 0
    assert not caplog.text  # An unreadable index would be logged.
    assert sum(len(reference_reader.read_file(file)) for file in files) == len(content["graphs"])
    reference_reader.check_shards(files)


def test_uncompressed_writer_output_matches_golden_files(tmp_path):
    write_missing_files(tmp_path, UNCOMPRESSED_FILES)
    assert read_directory(tmp_path) == read_directory(GOLDEN / "v2", "[!z]*")
    assert (
        read_directory(GOLDEN / "v1", "[!z]*.tfrecord").items() < read_directory(tmp_path).items()
    )


def test_reindex_upgrades_version_1(tmp_path):
    shutil.copytree(GOLDEN / "v1", tmp_path, dirs_exist_ok=True)
    assert verify([str(tmp_path), "--reindex"]) == 0
    assert read_directory(tmp_path).items() < read_directory(GOLDEN / "v2").items()
