"""atompack with `get_molecules_flat`: shuffled, no checksums. It stores atoms but no edges.

The file is uncompressed and memory-mapped, with its pages prefaulted.
"""

from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from atompack import Database, Molecule

from ..workloads import TARGET, Arrays, Workload
from .torch_loading import create_batch_loader

FILE_NAME = "atoms.atp"


def write_dataset(workload: Workload, directory: Path, items: Iterable[Arrays]) -> None:
    database = Database(str(directory / FILE_NAME), compression="none")
    for atoms in items:
        molecule = Molecule.from_arrays(
            atoms["pos"], atoms["z"], energy=atoms[TARGET].item(), forces=atoms["forces"]
        )
        database.add_molecule(molecule)
    database.flush()


class AtompackBatchDataset:
    def __init__(self, directory: Path) -> None:
        self.directory = directory

    @cached_property
    def database(self) -> Any:
        return Database.open(str(self.directory / FILE_NAME), populate=True)

    def __getitem__(self, indices: Any) -> dict[str, torch.Tensor]:
        flat = self.database.get_molecules_flat(indices.tolist())
        flat[TARGET] = flat.pop("energy")
        return {k: torch.from_numpy(v) for k, v in flat.items() if isinstance(v, np.ndarray)}


def create_loader(workload: Workload, directory: Path, worker_count: int) -> Iterable[Any]:
    return create_batch_loader(AtompackBatchDataset(directory), workload, worker_count)
