"""The loader configurations to compare.

Contender modules are referenced by name, not imported, because some cannot share a process.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Case:
    label: str
    contender: str  # module in `contenders` whose `create_loader` is timed
    writer_name: str | None  # module whose `write_dataset` creates the input files
    worker_count: int = 0
    options: Mapping[str, Any] = field(default_factory=dict)  # keywords for `create_loader`
    on_disk_torch_peer: bool = False
    uses_torch: bool = True

    @property
    def name(self) -> str:
        return f"{self.label}/{self.worker_count}"

    @property
    def is_native(self) -> bool:
        return self.contender == "native"


def _make_peer_case(label: str, contender: str, worker_count: int = 0) -> Case:
    return Case(label, contender, contender, worker_count, on_disk_torch_peer=True)


def _make_default_cases(worker_count: int) -> list[Case]:
    return [
        Case("graphrecord-dataset", "native", "native", worker_count, {"dataset_batches": True}),
        Case("graphrecord-loader", "native", "native", worker_count, {"dataset_batches": False}),
        _make_peer_case("arrow", "arrow", worker_count),
        _make_peer_case("lmdb", "lmdb_pickle", worker_count),
    ]


def _make_optional_cases(worker_count: int) -> list[Case]:
    return [
        _make_peer_case("tfrecord", "tfrecord_package", worker_count),
        _make_peer_case("pyg-on-disk", "pyg_on_disk", worker_count),
        _make_peer_case("array-record", "array_records", worker_count),
        _make_peer_case("webdataset", "web_dataset", worker_count),
        _make_peer_case("litdata", "lit_data", worker_count),
        _make_peer_case("litdata-pyg", "lit_data_pyg", worker_count),
    ]


TF_DATA = Case("tf.data", "tf_data", "tfrecord_package", uses_torch=False)
ATOMPACK = _make_peer_case("atompack", "atom_pack")
DEFAULT_CASES = (*_make_default_cases(0), TF_DATA, *_make_default_cases(2))
# The remaining peers are much slower than the best, so they run only when selected by --cases.
CASES = (
    *DEFAULT_CASES,
    _make_peer_case("lance", "lance_take"),
    *_make_optional_cases(0),
    *_make_optional_cases(2),
)
