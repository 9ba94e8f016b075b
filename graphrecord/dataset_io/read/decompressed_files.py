"""Random access to gzip and zlib files, through an anonymous decompressed temporary file."""

import io
import os
import tempfile
import threading
import weakref
from collections.abc import Callable
from multiprocessing.context import get_spawning_popen
from typing import IO, Any, ClassVar

from graphrecord.errors import IntegrityIssue, MalformedError
from graphrecord.storage.files import DataFile, StorageError
from graphrecord.system.copying import read_at, read_into_at
from graphrecord.system.processes import hold_process_lock, wrap_descriptor_for_spawn
from graphrecord.tfrecord.compression import detect_compression, open_decompressed
from graphrecord.tfrecord.framing import HEADER

_MAX_COMPRESSION_RATIO = 900
_RATIO_CHECK_MIN_BYTES = 1 << 28  # The ratio limit applies only above this decompressed size.
_MAX_SHARED_BYTES = 1 << 26  # Bounds the data of closed datasets that a shared spool retains.


class Spool:
    """One temporary file for a whole dataset, so that it uses one file descriptor.

    The file is anonymous, so it is deleted even if the process is killed. It must stay open.
    """

    _latest: ClassVar[weakref.WeakValueDictionary[int, "Spool"]] = weakref.WeakValueDictionary()

    @classmethod
    def get_for_dataset(cls) -> "Spool":
        """Return a spool. Small datasets share one, because a program may keep thousands open."""
        spool = cls._latest.get(os.getpid())
        if spool is None or (
            spool.file and os.fstat(spool.file.fileno()).st_size > _MAX_SHARED_BYTES
        ):
            spool = cls._latest[os.getpid()] = cls()
        return spool

    def __init__(self, descriptor: Any = None) -> None:
        self.file: IO[bytes] | None = descriptor and open(descriptor.detach(), "rb")  # noqa: SIM115
        self.lock = threading.Lock()  # Remote files are opened in several threads.

    def __del__(self) -> None:
        if self.file:
            self.file.close()

    def __reduce__(self) -> tuple[Any, ...]:
        is_shared = self.file and get_spawning_popen()
        return Spool, (
            wrap_descriptor_for_spawn(self.file.fileno()) if is_shared and self.file else None,
        )


class DecompressedFile(DataFile):
    def __init__(self, compressed_file: DataFile, compression: str, spool: Spool) -> None:
        self.path, self.absolute_path = compressed_file.path, compressed_file.absolute_path
        self._compressed_file, self._compression, self._spool = compressed_file, compression, spool
        self.issues: list[IntegrityIssue] = []
        self._base: int | None = self._decompress_to_spool()

    def __getstate__(self) -> dict[str, Any]:
        """Only a child process can inherit the copy. Any other process decompresses again."""
        return {**super().__getstate__(), "_base": self._base if get_spawning_popen() else None}

    def _decompress_to_spool(self) -> int:
        try:
            spool = self._spool.file = self._spool.file or tempfile.TemporaryFile()  # noqa: SIM115
            with hold_process_lock(spool.fileno()), self._compressed_file.open_stream() as stream:
                base = spool.seek(0, io.SEEK_END)
                source = open_decompressed(stream, self._compression)
                try:
                    while buffer := source.read1(1 << 20):  # type: ignore[attr-defined]
                        spool.write(buffer)
                        self._check_compression_ratio(spool.tell() - base, stream.tell())
                except MalformedError as error:
                    self.issues = [
                        IntegrityIssue(self.path, str(error), offset=spool.tell() - base)
                    ]
                spool.flush()
                self.size = spool.tell() - base
        except OSError as error:
            raise StorageError(
                f"{self.path}: cannot make a decompressed copy to read from: {error.strerror}. "
                "Point TMPDIR at more space, or use graphrecord-convert."
            ) from error
        return base

    def _check_compression_ratio(self, decompressed_bytes: int, compressed_bytes: int) -> None:
        """Reject a decompression bomb. Real data is far below deflate's maximum ratio of 1000."""
        max_bytes = max(_MAX_COMPRESSION_RATIO * compressed_bytes, _RATIO_CHECK_MIN_BYTES)
        if decompressed_bytes > max_bytes:
            raise StorageError(
                f"{self.path}: it decompresses to over {_MAX_COMPRESSION_RATIO} times its size, "
                "which is the limit. If that is expected, decompress it first."
            )

    def _read_from_spool[T](self, read: Callable[..., T], count_or_buffers: Any, offset: int) -> T:
        if self._base is None:
            with self._spool.lock:
                self._base = self._decompress_to_spool() if self._base is None else self._base
        assert self._spool.file
        try:
            return read(self._spool.file.fileno(), count_or_buffers, self._base + offset)
        except OSError as error:
            raise StorageError(
                f"{self.path}: its decompressed copy cannot be read: {error.strerror}. "
                "Check the disk of TMPDIR."
            ) from error

    def read(self, offset: int, count: int) -> bytes:
        return self._read_from_spool(read_at, max(0, min(count, self.size - offset)), offset)

    def read_into(self, buffers: list[Any], offset: int) -> int:
        return min(self._read_from_spool(read_into_at, buffers, offset), max(0, self.size - offset))

    def get_mapping(self) -> None:
        return None

    def is_in_page_cache(self, offset: int) -> bool:
        return True

    def read_ahead(self, offset: int, count: int) -> None:
        pass

    def open_sidecar(self, name: str) -> tuple[IO[bytes], int]:
        return self._compressed_file.open_sidecar(name)


def decompress_if_needed(file: DataFile, spool: Spool) -> tuple[DataFile, list[IntegrityIssue]]:
    """Return a decompressed view of `file` and its issues, or `file` if it is not compressed."""
    compression = detect_compression(file.read(0, HEADER.size))
    if not compression:
        return file, []
    with spool.lock:
        decompressed_file = DecompressedFile(file, compression, spool)
    return decompressed_file, decompressed_file.issues
