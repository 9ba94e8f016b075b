"""Detects a TFRecord file's content type: native graphs, external Examples or other payloads."""

import os
from collections.abc import Iterable
from itertools import islice
from typing import Literal

from graphrecord.external.features import is_example
from graphrecord.format.index import INDEX_SUFFIX, MAGIC
from graphrecord.format.scan.spans import is_graph_record
from graphrecord.storage.files import DataFile
from graphrecord.tfrecord.scanner import Frame, scan_frames

_MAX_SAMPLED_RECORDS = 16


# None if there is no valid record.
ContentType = Literal["graphrecord", "examples", "other"] | None


def detect_content_type(file: DataFile) -> ContentType:
    with file.open_stream() as stream:
        frames = scan_frames(stream, file.size)
        content = detect_payload_type(f.payload for f in frames if isinstance(f, Frame))
    # After corruption, the index may be the only evidence that the file is native.
    return "graphrecord" if content in ("other", None) and has_native_index(file) else content


def detect_payload_type(payloads: Iterable[bytes]) -> ContentType:
    content: ContentType = None
    for payload in islice(payloads, _MAX_SAMPLED_RECORDS):
        if is_graph_record(payload):
            return "graphrecord"
        # Keep scanning: a native file may start with an unrelated record, and an empty payload
        # parses as any message type.
        content = "examples" if content != "other" and is_example(payload) else "other"
        if content == "examples" and payload:
            break
    return content


def has_native_index(file: DataFile) -> bool:
    return file.read_sidecar(os.path.basename(file.path) + INDEX_SUFFIX, len(MAGIC)) == MAGIC
