"""Detects a shard set that mixes the output of two jobs, as after an interrupted copy."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from graphrecord.dataset_io.read.indexes import ScanResult
from graphrecord.errors import IntegrityIssue
from graphrecord.format.index import ShardStamp, Table, compute_shard_stamps
from graphrecord.storage.names import ShardName, parse_shard

MIXED_SHARDS_ADVICE = (
    "Copy all the shards and their indexes again. If only an index was rebuilt, run "
    "graphrecord-verify --reindex on the whole set. If a shard was replaced on purpose, first "
    "delete the set's .index files."
)
_UNSTAMPED, _STALE = b"", b"stale"


class Shard(NamedTuple):
    path: str
    ending: bytes | None  # None if the file is corrupt.
    # The digest in its index, _UNSTAMPED, _STALE if the index lists other graphs, or None if there
    # is no index.
    index_digest: bytes | None


def describe_shard(path: str, table_or_scan: Table | ScanResult) -> Shard:
    """Describe a shard from its index table if that matches the file, otherwise from its scan."""
    scan = table_or_scan if isinstance(table_or_scan, ScanResult) else None
    table = table_or_scan.table if isinstance(table_or_scan, ScanResult) else table_or_scan
    name, stamp = parse_shard(path), table.stamp
    index_digest = _UNSTAMPED if not scan else _STALE if scan.has_stale_index else None
    if name and stamp and (stamp.number, stamp.total) == (name.number, name.total):
        index_digest = stamp.digest
    return Shard(path, None if scan and scan.issues else table.file_signature, index_digest)


def group_shard_sets(shards: Iterable[Shard]) -> list[list[Shard]]:
    """Group the files that have shard names by shard set, sorted by shard number."""
    sets: dict[ShardName, list[tuple[int, Shard]]] = {}
    for shard in shards:
        if name := parse_shard(shard.path):
            sets.setdefault(name._replace(number=0), []).append((name.number, shard))
    return [[shard for _, shard in sorted(members)] for members in sets.values()]


def compute_expected_stamps(shards: list[Shard]) -> list[ShardStamp] | None:
    """Compute the expected stamps from the data of `shards`. None if the set is incomplete."""
    name, endings = parse_shard(shards[0].path), [shard.ending for shard in shards if shard.ending]
    return compute_shard_stamps(endings) if name and len(endings) == name.total else None


def find_mismatched_shards(shards: list[Shard]) -> list[IntegrityIssue]:
    """Return an issue for each shard of a set that was not written with the others."""
    digest_counts = Counter(
        shard.index_digest for shard in shards if shard.index_digest is not None
    )
    digests, stamps = set(digest_counts) - {_UNSTAMPED, _STALE}, compute_expected_stamps(shards)
    if not digests:  # The only evidence is then a stale index beside a valid shard.
        shards = [shard for shard in shards if shard.ending and shard.index_digest is not None]
        if len({shard.index_digest for shard in shards}) < 2:
            return []
    elif digests == {stamps[0].digest} if stamps else len(digest_counts) == 1:
        return []
    majority_digest = max(sorted(digests), key=digest_counts.__getitem__, default=_UNSTAMPED)
    reference_path = next(shard.path for shard in shards if shard.index_digest == majority_digest)
    # A shard without an index is reported only if no indexed shard is mismatched.
    mismatched_paths = [
        shard.path for shard in shards if shard.index_digest not in (majority_digest, None)
    ]
    cause = f"this shard is not of the same run as {reference_path}"
    if not mismatched_paths:
        mismatched_paths = [shard.path for shard in shards if shard.index_digest is None]
        cause += ", or another without an index is not" * (len(mismatched_paths) > 1)
    return [IntegrityIssue(path, cause) for path in mismatched_paths]
