"""Writes only the concatenated array bytes: a lower bound on any writer's work."""

from collections.abc import Iterable
from pathlib import Path

from ..workloads import Sample, Workload


def make_item(sample: Sample) -> bytes:
    return b"".join(array.tobytes() for array in sample.get_arrays().values())


def write_dataset(workload: Workload, directory: Path, items: Iterable[bytes]) -> None:
    with open(directory / "bytes", "wb", buffering=1 << 20) as file:
        file.writelines(items)
