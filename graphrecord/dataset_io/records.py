"""Reading and writing TFRecord files of any payload."""

import zlib
from collections.abc import Iterator
from typing import Any

from graphrecord.dataset_io.read.catalog import report_issues
from graphrecord.dataset_io.write.output import StagedWriter
from graphrecord.errors import GraphRecordError, IntegrityIssue, UnreadableError, validate_choice
from graphrecord.storage.files import DataFile, StorageError
from graphrecord.storage.locations import StorageOptions
from graphrecord.storage.paths import PathLike, Sources, find_files
from graphrecord.tfrecord.compression import WINDOW_BITS, detect_compression, open_decompressed
from graphrecord.tfrecord.file_type_detection import detect_other_file_type
from graphrecord.tfrecord.framing import HEADER, encode_frame_buffers
from graphrecord.tfrecord.scanner import CorruptRegion, Frame, scan_frames


def iter_file_frames(file: DataFile) -> Iterator[Frame | CorruptRegion]:
    """Yield the frames of a plain, gzip or zlib file. Offsets count decompressed bytes."""
    with file.open_stream() as stream:
        compression = detect_compression(stream.read(HEADER.size))
        stream.seek(0)
        try:
            if compression:
                yield from scan_frames(open_decompressed(stream, compression), None)
            else:
                yield from scan_frames(stream, file.size)
        except StorageError:
            raise
        except UnreadableError as error:
            raise StorageError(f"{file.path}: {error}") from error


def read_records(source: Sources, *, storage_options: StorageOptions = None) -> Iterator[bytes]:
    """Yield each payload of plain, gzip or zlib TFRecord files, after checking both its CRCs.

    `source` is a file, directory, glob, URL or list of them. `storage_options` go to fsspec.
    """
    found = find_files(source, storage_options)
    report_issues(found.missing, "raise")
    return (payload for file in found.open_all() for payload in _read_payloads(file))


def _read_payloads(file: DataFile) -> Iterator[bytes]:
    for record_index, frame in enumerate(iter_file_frames(file)):
        if isinstance(frame, CorruptRegion):
            if not record_index and (file_type_error := detect_other_file_type(file.read(0, 64))):
                raise GraphRecordError(f"{IntegrityIssue(file.path, file_type_error)}.")
            issue = IntegrityIssue(file.path, frame.cause, record_index, frame.offset)
            raise issue.to_error("Run graphrecord-verify on the file.")
        yield frame.payload


class RecordWriter(StagedWriter):
    """Writes payloads with TFRecord framing to `path`. The file appears on `close`.

    `compression` is None, "gzip" or "zlib", and applies to the whole file. An existing file is an
    error unless `overwrite` is True. `storage_options` go to fsspec.
    """

    def __init__(
        self,
        path: PathLike,
        compression: str | None = None,
        *,
        overwrite: bool = False,
        storage_options: StorageOptions = None,
    ) -> None:
        validate_choice("compression", compression, (None, *WINDOW_BITS))
        self._compressor = zlib.compressobj(wbits=WINDOW_BITS[compression]) if compression else None
        super().__init__(path, overwrite, sharded=False, storage_options=storage_options)
        try:
            self._part = self._stream = self._staging.open_part()
        except BaseException as error:
            raise self._handle_failure(error) from error.__cause__

    def write(self, payload: Any) -> None:
        """Append one record. `payload` is bytes, or any contiguous buffer."""
        with self._write_lock:
            self._write_record(payload)

    def _write_record(self, payload: Any) -> None:
        self._require_open()
        try:
            buffers: Any = encode_frame_buffers(payload)
        except (TypeError, ValueError, BufferError) as error:
            raise GraphRecordError(
                f"{self._staging.path}: a payload must be contiguous bytes ({error})."
            ) from None
        try:
            self._stream.writelines(
                map(self._compressor.compress, buffers) if self._compressor else buffers
            )
        except BaseException as error:
            raise self._handle_failure(error) from error.__cause__

    def _finish_part(self) -> None:
        if self._compressor:
            self._stream.write(self._compressor.flush())
        self._staging.close_part(self._stream)

    def _flush_incomplete_part(self) -> None:
        if self._compressor:
            self._stream.write(self._compressor.flush(zlib.Z_SYNC_FLUSH))
