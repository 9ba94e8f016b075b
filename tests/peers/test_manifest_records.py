"""Record counts and hashes of real TFRecord files match those computed with TensorFlow."""

import csv
import hashlib

import pytest

from graphrecord import GraphRecordError, read_records


def test_record_counts_and_hashes_match_manifest(shared_data):
    with (shared_data / "MANIFEST.tsv").open(newline="") as manifest:
        rows = list(csv.DictReader(manifest, delimiter="\t"))
    expected = {row["file"]: row["expected"] for row in rows if "records=" in row["expected"]}
    actual = {}
    for name in expected:
        payloads = list(read_records(shared_data / name))
        digest = hashlib.sha256(b"".join(payloads)).hexdigest()
        actual[name] = f"records={len(payloads)} sha256={digest[:16]}"
    assert len(actual) >= 12
    assert actual == expected


def test_git_lfs_pointer_is_rejected(shared_data):
    with pytest.raises(GraphRecordError, match="dali_small_coco_LFS_POINTER"):
        list(read_records(shared_data / "tfrecord" / "dali_small_coco_LFS_POINTER.tfrecord"))
