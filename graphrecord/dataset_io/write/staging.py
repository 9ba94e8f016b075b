"""Atomic output: files get their final names only when all of them are complete and durable.

Parts are written in `<name>.partial/`. Creating a `ready-N` file there is the commit: from then on
readers see the new output, wherever each part is, and the next writer finishes an interrupted move.

On an object store a move is a copy. So a conversion that replaces nothing writes its parts directly
under their final names, and a `placing-N` file makes readers skip them until the commit.
"""

import contextlib
import os
import time
import uuid
from collections.abc import Iterable, Iterator
from typing import IO, Any, NamedTuple

from graphrecord.dataset_io.write import locks
from graphrecord.errors import GraphRecordError, UnreadableError
from graphrecord.format.index import (
    INDEX_SUFFIX,
    MAGIC,
    ShardStamp,
    add_shard_stamp,
    compute_shard_stamps,
    encode_file_signature,
)
from graphrecord.storage import names
from graphrecord.storage.entries import PathLike
from graphrecord.storage.locations import StorageOptions, normalize_location, redact_path
from graphrecord.storage.names import LOCK, PLACING, READY
from graphrecord.storage.remote import create_volume
from graphrecord.storage.volume import Volume

# Prefixes of staged names: the commit adds or removes that sidecar.
_PUT_PREFIX, _DROP_PREFIX = "put", "drop"
# NFS and FUSE rename a file with these prefixes if it is removed while open, until it is closed.
_PENDING_DELETE_PREFIXES = ".nfs", ".fuse_hidden"
_PENDING_DELETE_TIMEOUT_SECONDS = 2
_JOB_RUNNING_MARKER = "running"


class PartSlot(NamedTuple):
    """The destination of one part. Processes may write it concurrently if their bytes are equal."""

    volume: Volume
    path: str
    mode: int
    scratch_directory: str
    part_index: int

    def create(self) -> contextlib.AbstractContextManager[IO[bytes]]:
        """Open the part. It appears, synced, when the `with` block exits without an exception."""
        return self.volume.replace(
            self.path, self.mode, self._require_running_job, self.scratch_directory
        )

    @property
    def index_path(self) -> str:
        return os.path.join(self.scratch_directory, f"{self.part_index}{INDEX_SUFFIX}")

    def write_index(self, buffers: Iterable[Any]) -> None:
        with self._replace(path=self.index_path).create() as stream:
            stream.writelines(buffers)

    def _require_running_job(self) -> None:
        if not self.volume.get_status(os.path.join(self.scratch_directory, _JOB_RUNNING_MARKER)):
            raise GraphRecordError(f"{self.path}: the job that this part belongs to has ended.")


class Staging:
    def __init__(
        self, path: PathLike, overwrite: bool, storage_options: StorageOptions = None
    ) -> None:
        self.volume = volume = create_volume(normalize_location(path), storage_options)
        self.path = redact_path(normalize_location(path))
        self._output_directory, self._name = os.path.split(volume.get_absolute_path(self.path))
        self.staging_directory = os.path.join(
            self._output_directory, self._name + names.STAGING_SUFFIX
        )
        # Kept after a failed job, for resuming.
        self.work_directory = os.path.join(self.staging_directory, names.WORK_DIRECTORY)
        self._slot_directory = os.path.join(self.work_directory, "slots")
        self._overwrite, self._released, self._owner_pid = overwrite, False, os.getpid()
        self.part_count, self._mode, self._slots = 0, 0o666, list[PartSlot]()
        self._validate_output_path()
        with self.translate_io_errors():
            volume.make_directory(self._output_directory)
            self._lock = locks.acquire_lock(volume, self.staging_directory, self.path)
            try:
                self._recover_staged_output()
            except BaseException:
                self.release()
                raise

    def _validate_output_path(self) -> None:
        self.volume.require_writable(self.path)
        status = self.volume.get_status(self.path)
        if not os.path.basename(self.path) or (status and status.kind == "directory"):
            raise GraphRecordError(f"Output path {self.path} is a directory; expected a file path.")
        if status and status.kind != "file":
            raise GraphRecordError(f"Output path {self.path} is not a regular file.")
        if self._name.endswith((INDEX_SUFFIX, names.STAGING_SUFFIX)):
            raise GraphRecordError(
                f"Output path {self.path} has a reserved suffix. Choose another name."
            )

    @contextlib.contextmanager
    def translate_io_errors(self) -> Iterator[None]:
        try:
            yield
        except UnreadableError:  # It already names its file, which may be an input.
            raise
        except OSError as error:
            raise self.make_write_error(error) from error

    def make_write_error(self, error: OSError) -> GraphRecordError:
        note = (
            f" What was written so far is in {self.staging_directory}." if self.part_count else ""
        )
        with contextlib.suppress(UnreadableError):
            if self._get_marked_shard_count(READY) is not None:
                note = (
                    " The output is complete and can be read, but still needs "
                    f"{self.staging_directory}."
                )
        cause = str(error.strerror or error).rstrip(".")
        return GraphRecordError(f"{self.path}: cannot write: {cause}.{note}")

    def _list_staged(self) -> list[str]:
        """List the staging directory, excluding locks and files that are pending deletion."""
        entry_names = self.volume.list_names(self.staging_directory)
        return [
            name for name in entry_names if not name.startswith((LOCK, *_PENDING_DELETE_PREFIXES))
        ]

    def _get_marked_shard_count(self, marker_prefix: str) -> int | None:
        return names.get_marker_shard_count(marker_prefix, self._list_staged())

    def _require_lock(self) -> None:
        if not self._lock.is_held():
            raise GraphRecordError(
                f"{self.staging_directory}: it was removed while in use, or another writer took "
                "it over. "
                "Write the output again."
            )

    def _recover_staged_output(self) -> None:
        staged = self._list_staged()
        if (shard_count := names.get_marker_shard_count(READY, staged)) is not None:
            self._move_to_final_paths(shard_count)
        elif (shard_count := names.get_marker_shard_count(PLACING, staged)) is not None:
            list(
                self.volume.map_concurrently(self._remove_file, self._get_final_paths(shard_count))
            )
            self._remove_file(
                os.path.join(self.staging_directory, names.get_marker_name(PLACING, shard_count))
            )
        self._check_overwrite()

    def _list_existing_output(self) -> list[str]:
        return names.filter_dataset_files(
            self._name, self.volume.list_names(self._output_directory)
        )

    def _check_overwrite(self) -> None:
        if self._overwrite:
            return
        existing = self._list_existing_output()
        index = os.path.join(self._output_directory, self._name + INDEX_SUFFIX)
        with contextlib.suppress(FileNotFoundError):
            # The file may be something else, such as a TensorFlow checkpoint's index.
            if self.volume.open_data_file(index).read(0, len(MAGIC)) != MAGIC:
                existing.append(self._name + INDEX_SUFFIX)
        if existing:
            path = self.path.removesuffix(self._name) + existing[0]
            raise GraphRecordError(
                f"{path}: the file exists. Choose another name, or ask to overwrite it "
                "(overwrite=True, --overwrite)."
            )

    def _get_part_path(self, part_index: int) -> str:
        return os.path.join(self.staging_directory, names.get_part_name(part_index))

    def _get_final_paths(self, shard_count: int) -> list[str]:
        return [
            os.path.join(self._output_directory, name)
            for name in names.get_final_names(self._name, shard_count)
        ]

    def _move_file(self, path: str, target: str) -> None:
        self._require_lock()
        self.volume.move(path, target)

    def _remove_file(self, path: str) -> None:
        self._require_lock()
        self.volume.remove(path)

    def _create_marker(self, name: str) -> None:
        self.volume.create(
            os.path.join(self.staging_directory, name), guard=self._require_lock
        ).close()

    def _begin_output(self) -> None:
        """Remove an earlier writer's staged files, which are kept until new output begins."""
        self._require_lock()
        for name in self._list_staged():
            if name != names.WORK_DIRECTORY:
                self._remove_file(os.path.join(self.staging_directory, name))
        for old_name in self._list_existing_output()[:1]:  # Inherit the old output's permissions.
            self._mode = self.volume.get_mode(os.path.join(self._output_directory, old_name))

    def open_part(self) -> IO[bytes]:
        self._require_lock()
        if not self.part_count:
            self._begin_output()
            # Otherwise a repair would mistake an interrupted conversion's graphs for this output.
            self.volume.remove_tree(self.work_directory)
        part = self.volume.create(
            self._get_part_path(self.part_count), self._mode, self._require_lock
        )
        self.part_count += 1
        return part

    def create_slots(self, count: int, sharded: bool) -> list[PartSlot]:
        """Return `count` slots, one per part, for other processes to write before `commit`."""
        self._begin_output()
        # An earlier job's tasks may still be running. Removing their directory makes them fail.
        self.volume.remove_tree(self._slot_directory)
        self.volume.make_directory(
            scratch_directory := os.path.join(self._slot_directory, uuid.uuid4().hex)
        )
        self.volume.touch(os.path.join(scratch_directory, _JOB_RUNNING_MARKER))
        paths = list(map(self._get_part_path, range(count)))
        if not self.volume.is_local and not self._list_existing_output():
            self._check_overwrite()
            self._create_marker(names.get_marker_name(PLACING, count * sharded))
            paths = self._get_final_paths(count * sharded)
        self._slots = [
            PartSlot(self.volume, p, self._mode, scratch_directory, n) for n, p in enumerate(paths)
        ]
        return self._slots

    def stage_sidecar(self, suffix: str, content: Iterable[bytes] | None) -> None:
        """Stage the sidecar `suffix` for the commit to add, or to remove if `content` is None."""
        if content is None:
            self._create_marker(_DROP_PREFIX + suffix)
        else:
            path = os.path.join(self.staging_directory, _PUT_PREFIX + suffix)
            self.volume.write(path, content, 0o666, self._require_lock)

    def close_part(self, part: IO[bytes], index: Iterable[Any] | None = None) -> None:
        self.volume.finish(part)
        if index is not None:
            self._require_lock()
            self.volume.write(part.name + INDEX_SUFFIX, index, self._mode, self._require_lock)

    def commit(self, sharded: bool) -> None:
        self._require_lock()
        parts = (
            self._close_slots()
            if self._slots
            else list(map(self._get_part_path, range(self.part_count)))
        )
        part_directory, shard_count = os.path.dirname(parts[0]), len(parts) * sharded
        if part_directory == self.staging_directory:
            self._check_overwrite()
        if not set(self.volume.list_names(part_directory)).issuperset(map(os.path.basename, parts)):
            raise GraphRecordError(
                f"{self.staging_directory}: a part was removed. Write the output again."
            )
        if sharded and names.get_part_name(0) + INDEX_SUFFIX in self._list_staged():
            self._stamp_indexes(parts)
        self.volume.sync_directory(self.staging_directory)
        self._create_marker(names.get_marker_name(READY, shard_count))
        self.volume.sync_directory(self.staging_directory)
        self._move_to_final_paths(shard_count)

    def _close_slots(self) -> list[str]:
        def move_index(slot: PartSlot) -> None:
            self._move_file(slot.index_path, self._get_part_path(slot.part_index) + INDEX_SUFFIX)

        self.part_count = len(list(self.volume.map_concurrently(move_index, self._slots)))
        self.volume.remove_tree(self._slot_directory)
        return [slot.path for slot in self._slots]

    def _stamp_indexes(self, parts: list[str]) -> None:
        """Stamp the indexes with a shared digest, so that readers reject shards of another job."""
        volume = self.volume

        def read_ending(part: str) -> bytes:
            size = volume.get_size(part)
            crc_bytes = volume.read(part, size - 4, 4) if size else b""
            return encode_file_signature(size, int.from_bytes(crc_bytes, "little"))

        def restamp(stamp: ShardStamp) -> None:
            index = self._get_part_path(stamp.number) + INDEX_SUFFIX
            buffers = add_shard_stamp(volume.read(index), stamp)
            with volume.replace(
                index, self._mode, self._require_lock, self.staging_directory
            ) as stream:
                stream.writelines(buffers)

        list(
            volume.map_concurrently(
                restamp, compute_shard_stamps(list(volume.map_concurrently(read_ending, parts)))
            )
        )

    def _move_to_final_paths(self, shard_count: int) -> None:
        """Idempotent. Old shards are removed first, so that old and new shards never coexist."""
        volume, staged = self.volume, set(self._list_staged())
        final_names = names.get_final_names(self._name, shard_count)

        def remove_old(name: str) -> None:
            self._remove_file(os.path.join(self._output_directory, name + INDEX_SUFFIX))
            if shard_count or name != self._name:  # A single file is replaced atomically.
                self._remove_file(os.path.join(self._output_directory, name))

        def move_new(part_index: int) -> None:
            for suffix in "", INDEX_SUFFIX:
                if names.get_part_name(part_index) + suffix in staged:
                    target = os.path.join(self._output_directory, final_names[part_index] + suffix)
                    self._move_file(self._get_part_path(part_index) + suffix, target)

        moved = {name for k, name in enumerate(final_names) if names.get_part_name(k) not in staged}
        indexed = [
            name.removesuffix(INDEX_SUFFIX) for name in volume.list_names(self._output_directory)
        ]
        list(
            volume.map_concurrently(
                remove_old, sorted(set(names.filter_dataset_files(self._name, indexed)) - moved)
            )
        )
        self._move_sidecars(staged)
        volume.sync_directory(self._output_directory)
        list(volume.map_concurrently(move_new, range(len(final_names))))
        volume.sync_directory(self._output_directory)
        volume.remove_tree(self.work_directory)
        for marker_prefix in PLACING, READY:
            if (marker := names.get_marker_name(marker_prefix, shard_count)) in staged:
                self._remove_file(os.path.join(self.staging_directory, marker))
        # If the marker reappeared after a crash, it would commit the next writer's parts.
        volume.sync_directory(self.staging_directory)

    def _move_sidecars(self, staged: Iterable[str]) -> None:
        output = os.path.join(self._output_directory, self._name)
        for name in staged:
            if name.startswith(_PUT_PREFIX):
                self._move_file(
                    os.path.join(self.staging_directory, name),
                    output + name.removeprefix(_PUT_PREFIX),
                )
            elif name.startswith(_DROP_PREFIX):
                self._remove_file(output + name.removeprefix(_DROP_PREFIX))
                self._remove_file(os.path.join(self.staging_directory, name))

    def release(self) -> None:
        """Release the lock. Uncommitted parts are kept, so that they can be repaired."""
        if self._released or os.getpid() != self._owner_pid:
            return
        self._released = True
        with contextlib.suppress(OSError, UnreadableError):
            try:
                is_empty = self._lock.is_held() and self._clear_if_unused()
            finally:
                self._lock.release()
            if is_empty:
                self._remove_staging_directory()

    def _clear_if_unused(self) -> bool:
        if self._slots:
            self.volume.remove_tree(self._slot_directory)
        staged = self._list_staged()
        if any(name.startswith((names.WORK_DIRECTORY, READY, PLACING)) for name in staged):
            return False
        paths = [os.path.join(self.staging_directory, name) for name in staged]
        if any(map(self.volume.get_size, paths)):
            return False
        for path in paths:
            self.volume.remove(path)
        return True

    def _remove_staging_directory(self) -> None:
        deadline = time.monotonic() + _PENDING_DELETE_TIMEOUT_SECONDS
        while True:
            with contextlib.suppress(OSError):
                return self.volume.remove_directory(self.staging_directory)
            entry_names = self.volume.list_names(self.staging_directory)
            if time.monotonic() > deadline or not any(
                n.startswith(_PENDING_DELETE_PREFIXES) for n in entry_names
            ):
                return self.volume.remove_directory(self.staging_directory)
            time.sleep(0.01)
