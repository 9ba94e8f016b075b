"""Tar and zip archives. Workers read each member by its offset in an uncompressed file."""

import copy
import json
import posixpath
import shutil
import stat
import tarfile
import uuid
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from io import BytesIO
from lzma import LZMAError
from pathlib import PurePath, PurePosixPath
from typing import IO, NamedTuple

from graphrecord.convert.list_file import Chains, ListFile
from graphrecord.convert.source import (
    Item,
    Loaded,
    Source,
    detect_source_type,
    get_file_extension,
    get_file_id,
    hash_ids,
)
from graphrecord.errors import GraphRecordError, UnreadableError
from graphrecord.external import compressed
from graphrecord.storage.entries import Entry
from graphrecord.system.limits import require_memory

ARCHIVE_EXTENSIONS = (".tar", ".tgz", ".tbz", ".tbz2", ".txz", ".tzst", ".zip")
MAX_LISTED_NAMES = 1000  # Skipped members beyond this limit are counted but not named.
# Bytes read to detect a member's format. bzip2 produces no output for less than one block.
_SNIFF_BYTES = 1 << 20

Extent = tuple[int, int]  # offset and size


class Member(NamedTuple):
    name: str
    extent: Extent
    source_index: int  # index into `MemberBundle.sources`
    chains: Chains
    companions: dict[str, Extent]


@dataclass(frozen=True, slots=True)
class MemberBundle:
    """Members of one archive, serialized: millions of `Item`s would exhaust the driver's memory."""

    name: str
    size: int
    uncompressed_file: Entry
    serialized_members: bytes
    sources: Sequence[Source]

    def iter_items(self) -> Iterator[Item]:
        for member in _deserialize_members(self.serialized_members):
            name, source = f"{self.name}/{member.name}", self.sources[member.source_index]
            load = partial(_load_member, source, self.uncompressed_file, name, member)
            member_id = source.get_id(name) if source.member_extensions else ""
            yield Item(name, member.extent[1], load, "", name, member_id)

    def split(self, max_bytes: int) -> Iterator["MemberBundle"]:
        if self.size <= max_bytes:
            yield self
            return
        members, start, size = _deserialize_members(self.serialized_members), 0, 0
        for end, member in enumerate(members, 1):
            size += member.extent[1]
            if size >= max_bytes or end == len(members):
                yield replace(
                    self, size=size, serialized_members=_serialize_members(members[start:end])
                )
                start, size = end, 0


def _serialize_members(members: Sequence[Member]) -> bytes:
    return zlib.compress(json.dumps(list(zip(*members, strict=True))).encode())


def _deserialize_members(serialized: bytes) -> list[Member]:
    return list(map(Member._make, zip(*json.loads(zlib.decompress(serialized)), strict=True)))


@dataclass
class ArchiveListing:
    bundle: MemberBundle | None = None  # with empty `sources`; None if no member is selected
    id_hashes: bytes = b""  # output of `hash_ids`
    matched_lines: set[int] = field(default_factory=set)  # list file lines that match a member
    # By `Summary` attribute name: the names of the first skipped members, and the total count.
    skipped_members: dict[str, tuple[list[str], int]] = field(default_factory=dict)


def is_archive(path: Entry) -> bool:
    return get_file_extension(path) in ARCHIVE_EXTENSIONS and path.is_file()


def list_archive(
    path: str,
    archive: Entry,
    sources: Sequence[Source],
    list_file: ListFile,
    scratch_directory: Entry,
) -> ArchiveListing:
    """List and select the members of `archive`. An entry in several formats is selected once."""
    uncompressed, extents, other_names = _open_archive(path, archive, scratch_directory)
    listing = ArchiveListing()
    selected = []
    duplicate_formats = list[str]()
    unselected = list[str]()
    entries: dict[tuple[object, ...], list[tuple[int, str]]] = {}

    @cache  # Only a wildcard needs it.
    def get_names_by_directory() -> dict[str, list[str]]:
        names: dict[str, list[str]] = {}
        for directory, file_name in map(posixpath.split, extents):
            names.setdefault(directory or ".", []).append(file_name)
        return names

    def find_companions(source: Source, name: str) -> dict[str, str]:
        """Return the member name of each companion of the member `name`."""
        companions = source.find_companions(
            f"{path}/{name}",
            lambda directory: get_names_by_directory().get(_resolve_companion(name, directory), ()),
        )
        return {companion: _resolve_companion(name, companion) for companion in companions}

    def find_companion_members(source: Source) -> set[str]:
        return source.find_companion_inputs(
            (
                f"{path}/{name}"
                for name in extents
                if get_file_extension(PurePath(name)) in source.member_extensions
            ),
            lambda name: find_companions(source, name.removeprefix(f"{path}/")).values(),
        )

    companion_members = {name for source in sources for name in find_companion_members(source)}
    for name, extent in extents.items():
        member_path = PurePosixPath(name)
        source_index = _find_source_index(member_path, sources, uncompressed, extent)
        if source_index is None or name in companion_members:
            other_names.append(name)
        else:
            entry = (
                get_file_id(member_path)
                if sources[source_index].member_extensions
                else member_path.name
            )
            entries.setdefault((source_index, member_path.parent, entry), []).append(
                (source_index, name)
            )
    for variants in entries.values():
        source = sources[source_index := variants[0][0]]
        name, *other_formats = sorted(
            (name for _, name in variants), key=partial(_get_format_priority, source)
        )
        if (selection := list_file.get_selection(source, f"{path}/{name}")) is None:
            unselected += [name, *other_formats]
            continue
        duplicate_formats += other_formats
        listing.matched_lines.update(selection.lines)
        companion_paths = find_companions(source, name)
        companions = {
            c: extents[member] for c, member in companion_paths.items() if member in extents
        }
        selected.append(Member(name, extents[name], source_index, selection.chains, companions))
    used_companions = {
        _resolve_companion(member.name, companion)
        for member in selected
        for companion in member.companions
    }
    unsupported = [name for name in other_names if name not in used_companions]
    for attribute, names in (
        ("left_out", unsupported),
        ("twins", duplicate_formats),
        ("unchosen", unselected),
    ):
        listing.skipped_members[attribute] = (
            [f"{path}/{name}" for name in names[:MAX_LISTED_NAMES]],
            len(names),
        )
    if selected:
        listing.bundle = MemberBundle(
            path, sum(m.extent[1] for m in selected), uncompressed, _serialize_members(selected), ()
        )
        listing.id_hashes = hash_ids(
            sources[m.source_index].get_id(f"{path}/{m.name}")
            for m in selected
            if sources[m.source_index].member_extensions
        )
    return listing


def _resolve_companion(name: str, companion: str) -> str:
    return posixpath.normpath(posixpath.join(posixpath.dirname(name), companion))


def _get_format_priority(source: Source, name: str) -> int:
    extensions = source.member_extensions
    return (
        extensions.index(extension)
        if (extension := get_file_extension(PurePath(name))) in extensions
        else len(extensions)
    )


def _find_source_index(
    member_path: PurePath, sources: Sequence[Source], uncompressed: Entry, extent: Extent
) -> int | None:
    if member_path.name.startswith("."):
        return None
    extension = get_file_extension(member_path)
    for source_index, source in enumerate(sources):
        if extension in source.member_extensions or source.accepts_any_member:
            return source_index
    if extension:
        return None
    prefix = BytesIO(uncompressed.read(extent[0], min(extent[1], _SNIFF_BYTES)))
    source_types = [type(source) for source in sources]
    return (
        source_types.index(source_type)
        if (source_type := detect_source_type(prefix, source_types))
        else None
    )


def _open_archive(
    path: str, archive: Entry, scratch_directory: Entry
) -> tuple[Entry, dict[str, Extent], list[str]]:
    """Return a seekable file, each member's extent in it, and the names of non-regular members.

    If two members have the same name, the later one is used.
    """
    is_zip, uncompressed = get_file_extension(PurePath(path)) == ".zip", archive
    try:
        if not path.lower().endswith(".tar"):
            uncompressed = scratch_directory / uuid.uuid4().hex
            with (
                archive.open() as stream,
                uncompressed.volume.create(uncompressed.path) as output,
            ):
                if is_zip:
                    return uncompressed, *_unzip(stream, output)
                output.writelines(compressed.iter_decompressed_blocks(stream))
        return uncompressed, *_list_tar_members(uncompressed)
    except UnreadableError:
        raise
    except GraphRecordError as error:
        raise GraphRecordError(f"{path}: {error}") from None
    except (tarfile.TarError, zipfile.BadZipFile, EOFError, zlib.error, LZMAError) as error:
        raise GraphRecordError(
            f"{path}: incomplete or corrupt {'zip' if is_zip else 'tar'} archive: {error}. "
            "Download or copy it again."
        ) from None


def _unzip(stream: IO[bytes], output: IO[bytes]) -> tuple[dict[str, Extent], list[str]]:
    """Write the members to `output` consecutively. Return their extents and the symlink names."""
    extents, symlinks, offset = {}, [], 0
    with zipfile.ZipFile(stream) as archive:
        members = [info for info in archive.infolist() if not info.is_dir()]
        for info in members:
            if info.file_size > compressed.MAX_DECOMPRESSED_BYTES:
                raise GraphRecordError(
                    f"member {info.filename} decompresses to more than "
                    f"{compressed.MAX_DECOMPRESSED_BYTES:,} bytes, the limit for compressed files. "
                    "Extract it first."
                )
        for info in members:
            if stat.S_ISLNK(info.external_attr >> 16):
                symlinks.append(info.filename)
                continue
            try:
                member = archive.open(info)
            except RuntimeError:
                raise GraphRecordError(
                    f"member {info.filename} is encrypted or uses an unsupported compression "
                    "method. Extract the archive and convert the directory."
                ) from None
            with member:
                shutil.copyfileobj(member, output)
            extents[posixpath.normpath(info.filename.replace("\\", "/"))] = offset, info.file_size
            offset += info.file_size
    return extents, symlinks


def _list_tar_members(uncompressed: Entry) -> tuple[dict[str, Extent], list[str]]:
    extents, other_names = {}, []
    with uncompressed.open() as stream, tarfile.open(fileobj=stream, mode="r:") as archive:
        for info in archive:
            if info.isreg() and not info.issparse():
                extents[posixpath.normpath(info.name)] = info.offset_data, info.size
            elif not info.isdir():
                other_names.append(info.name)
        # tarfile treats a truncated or corrupt header as EOF, which would silently drop members.
        end = stream.seek(archive.offset)
        if end + tarfile.BLOCKSIZE > uncompressed.size:
            raise tarfile.ReadError("it is truncated")
        if any(block.strip(b"\0") for block in iter(partial(stream.read, 1 << 20), b"")):
            raise tarfile.ReadError(f"invalid header at byte {end:,}")
    return extents, other_names


def _load_member(source: Source, archive: Entry, name: str, member: Member) -> Iterable[Loaded]:
    def read_extent(extent: Extent) -> bytes:
        require_memory(extent[1], name)
        return archive.read(*extent)

    source = copy.copy(source)
    source.listed_chains = tuple(member.chains)
    source.companion_data = {c: read_extent(extent) for c, extent in member.companions.items()}
    return source.load_bytes(name, read_extent(member.extent))
