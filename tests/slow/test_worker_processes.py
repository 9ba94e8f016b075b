"""DataLoader workers follow the epochs, share the index, and do not outlive their parent."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from samples import collect_labels, make_molecule, write_graphs
from torch.utils.data import DataLoader

from graphrecord import Graph, GraphDataset, Reader, collate

TRAINING_SCRIPT = """
import os, signal, sys
from torch.utils.data import DataLoader
from graphrecord import GraphDataset

options = {"num_workers": 2, "prefetch_factor": 8, "multiprocessing_context": sys.argv[2]}
batches = iter(DataLoader(GraphDataset(sys.argv[1], batch_size=8), None, **options))
next(batches), next(batches)
os.kill(os.getpid(), signal.SIGTERM)
"""


@pytest.mark.parametrize("start_method", ["fork", "forkserver"])
def test_workers_exit_when_parent_is_terminated(tmp_path, start_method):
    graph = Graph({name: np.ones((100, 8), np.float32) for name in "abc"})
    command = [sys.executable, "-c", TRAINING_SCRIPT, write_graphs(tmp_path / "g", [graph] * 400)]
    # The workers inherit the pipe, so it reaches end of file only when all have exited.
    result = subprocess.run([*command, start_method], stdout=subprocess.PIPE, timeout=300)
    assert result.returncode == -15


@pytest.mark.parametrize("start_method", ["spawn", "forkserver"])
def test_new_workers_read_the_next_epoch(tmp_path, start_method):
    path = write_graphs(tmp_path / "g", map(make_molecule, range(50)))
    options = {"multiprocessing_context": start_method}
    loader = DataLoader(GraphDataset(path, shuffle=True), 8, num_workers=2, **options)
    first, second = collect_labels(loader), collect_labels(loader)
    assert sorted(first) == sorted(second) == list(range(50))
    assert first != second
    assert collect_labels(DataLoader(Reader(path), 8, num_workers=1, **options)) == list(range(50))


def collate_with_mapped_inodes(graphs):
    lines = Path("/proc/self/maps").read_text().splitlines()
    # Batches also use memory files, but map them as shared.
    inodes = {line.split()[4] for line in lines if "memfd:graphrecord" in line and " rw-p" in line}
    return collate(graphs), inodes


@pytest.mark.parametrize("dataset_class", [GraphDataset, Reader])
def test_forkserver_workers_map_one_copy_of_index(tmp_path, monkeypatch, dataset_class):
    monkeypatch.setattr("graphrecord.system.shared_arrays._MIN_SHARED_BYTES", 1)
    dataset = dataset_class(write_graphs(tmp_path / "g", map(make_molecule, range(8))))
    options = {"num_workers": 2, "multiprocessing_context": "forkserver"}
    batches, inodes = zip(
        *DataLoader(dataset, 4, collate_fn=collate_with_mapped_inodes, **options), strict=True
    )
    assert sorted(collect_labels(batches)) == list(range(8))
    assert inodes[0] == inodes[1]
    assert len(inodes[0]) >= 4  # Offsets, lengths, CRCs and kinds.
