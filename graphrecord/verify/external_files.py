"""Verifies external TFRecord files, which other programs wrote."""

from functools import partial
from typing import NamedTuple

import numpy as np

from graphrecord.dataset_io.read.contents import ContentType, has_native_index
from graphrecord.dataset_io.read.external_frames import read_text_index, scan_frame_table
from graphrecord.errors import IntegrityIssue
from graphrecord.external.features import get_feature_values, parse_record_zero_copy
from graphrecord.model.arrays import Array
from graphrecord.storage.files import DataFile
from graphrecord.verify.report import Report
from graphrecord.verify.values import count_nonfinite

NO_INDEX_NOTE = "external file with no index: its completeness cannot be verified"


class ExternalScan(NamedTuple):
    report: Report
    offsets: Array
    lengths: Array  # 0 for a corrupt record.
    indexed_lengths: Array | None  # The record lengths in the text index.
    index_issues: list[IntegrityIssue]


def scan_external_file(
    file: DataFile, is_compressed_stream: bool, content: ContentType
) -> ExternalScan:
    """Scan every frame. If `is_compressed_stream`, the stream checksum proves completeness."""
    indexed_lengths, truncation_issues = read_text_index(file)
    report = Report(file.path, is_external=True)
    check_payload = partial(_check_example, report) if content == "examples" else None
    offsets, lengths, issues, _ = scan_frame_table(file, indexed_lengths, check_payload)
    report.record_count, report.issues, index_issues = len(lengths), issues + truncation_issues, []
    if has_native_index(file):
        cause = "it is an external file, but its index belongs to a graphrecord file"
        report.issues.append(
            IntegrityIssue(file.path, f"{cause}. Restore the file, or remove the index")
        )
    if indexed_lengths is None and not is_compressed_stream:
        report.notes.append(NO_INDEX_NOTE)
    if (
        indexed_lengths is not None
        and not report.issues
        and not np.array_equal(indexed_lengths, lengths)
    ):
        cause = "its text index does not describe it. Rebuild the index with --reindex"
        report.issues += (index_issues := [IntegrityIssue(file.path, cause)])
    return ExternalScan(report, offsets, lengths, indexed_lengths, index_issues)


def _check_example(report: Report, payload: bytes) -> None:
    context, feature_lists = parse_record_zero_copy(memoryview(payload))
    features = list(context.items())
    features += [
        (n, get_feature_values(step))
        for n, steps in feature_lists.items()
        for step in steps.feature
    ]
    for name, values in features:
        if isinstance(values, np.ndarray):
            count_nonfinite(report, name, values)
