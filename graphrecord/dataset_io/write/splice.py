"""Copying stored graphs into a new file without decoding them."""

import numpy as np

from graphrecord.errors import IntegrityIssue, MalformedError
from graphrecord.format.encode import FileEncoder
from graphrecord.format.index import Index
from graphrecord.format.record_layout import TAIL
from graphrecord.storage.files import DataFile
from graphrecord.tfrecord.framing import FRAMING_BYTES, HEADER, encode_frame_header
from graphrecord.tfrecord.scanner import BAD_LENGTH, extract_payload, parse_frame_length


def splice_graphs(encoder: FileEncoder, file: DataFile, index: Index, rows: list[int]) -> None:
    """Append the graphs in `rows` of `file` to `encoder`.

    `index` is the file's index with all its columns, and must have the encoder's record layout.
    Only a frame's tail depends on its position in a file, so the rest is checked and copied as is.
    """
    table = index.table
    for name, column in encoder.columns.items():
        if name not in index.columns:
            raise MalformedError(f"its index lacks the column {name!r}")
        column.extend(index.columns[name][np.array(rows, np.int64)].tobytes())
    columns = table.offsets, table.lengths, table.kinds, table.sizes
    for row, offset, length, kind, sizes in zip(
        rows, *(column[rows].tolist() for column in columns), strict=True
    ):
        start, end = encoder.file_bytes, offset + length
        try:
            while offset < end:
                offset += _copy_frame(encoder, file, offset, end)
        except MalformedError as error:
            raise IntegrityIssue(file.path, str(error), row, offset).to_error() from None
        encoder.end_graph(start, kind, sizes)


def _copy_frame(encoder: FileEncoder, file: DataFile, offset: int, end: int) -> int:
    frame_bytes = parse_frame_length(file.read(offset, HEADER.size)) + FRAMING_BYTES
    if offset + frame_bytes > end:
        raise MalformedError(BAD_LENGTH)
    payload = extract_payload(file.read(offset, frame_bytes))
    encoder.add_frame(encode_frame_header(len(payload)), [payload[: -TAIL.size]], frame_bytes)
    return frame_bytes
