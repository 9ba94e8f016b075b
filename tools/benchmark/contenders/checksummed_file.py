"""A baseline for Writer: concatenates, checksums and writes each graph's arrays.

It does no validation, and writes neither frames nor an index.
"""

from collections.abc import Iterable
from pathlib import Path

from graphrecord.tfrecord.framing import crc32c

from ..workloads import Arrays, Workload


def write_dataset(workload: Workload, directory: Path, items: Iterable[Arrays]) -> None:
    with open(directory / "bytes", "wb", buffering=1 << 20) as file:
        for arrays in items:
            crc32c(payload := b"".join(arrays.values()))
            file.write(payload)
