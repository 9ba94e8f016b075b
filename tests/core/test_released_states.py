"""Loader states, batches and pickles that release 0.2.0 produced. Never regenerate the files.

States hold rule names, transform reprs and join fingerprints, and noise is seeded by transform
names, so these tests fail if a rename changes one of those strings.
"""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

from graphrecord import Batch, GraphDataset, Join, Reader, sampling
from graphrecord import transforms as T

GOLDEN = Path(__file__).resolve().parents[2] / "fixtures" / "golden" / "0.2.0"
CHAINS = GOLDEN / "chains.tfrecord"
ENTRIES = ["hairpin", "helix", "helix_loop_helix", "helix_with_gap", "two_chains", "two_chains"]
VARIANTS = {"id": ["helix_A"] * 5, "mutation": ["WT", "E2A", "L4P:K6R", "E2G", ""]}


def shift_b_factor(graph, rng):
    return graph.replace(b_factor=graph["b_factor"] + np.float32(rng.random()))


CASES = {
    "nearest_neighbours": {
        "transform": [
            *(T.RandomCrop(10), T.Center(), T.RandomRotate(), T.RandomJitter(0.2)),
            *(T.RandomJitter(0.1), T.KNNGraph(4), T.ResidueFeatures(sequence=False)),
        ],
        "max_edges": 90,
    },
    "radius": {
        "transform": [
            *(T.Declare(derived="b_factor"), T.RandomCrop(9, spatial=True)),
            *(T.RadiusGraph(8, max_neighbours=3), T.ResidueFeatures()),
        ],
        "max_nodes": 20,
        "layout": "padded",
        "bucket": True,
    },
    "random_function": {"random_transform": shift_b_factor, "drop_last": True},
    "one_per_group": {"indices": sampling.one_per_group(ENTRIES)},
    "weighted": {"indices": sampling.weighted([1, 2, 3, 4, 5, 6], 7)},
    "split": {"indices": sampling.split(ENTRIES, [0.8, 0.2], seed=1)[0], "shuffle_block": 2},
    "side_file_join": {"join": GOLDEN / "embeddings.tfrecord"},
    "replacing_join": {"join": Join(GOLDEN / "b_factors.tfrecord", replace=True)},
    "table_join": {"join": Join(GOLDEN / "labels.csv", on=("entry", "code"), missing="drop")},
    "repeating_join": {
        "join": Join(VARIANTS, repeat=True, missing="drop"),
        "transform": T.Mutate("mutation"),
    },
}


def create_dataset(case):
    return GraphDataset(CHAINS, shuffle=True, seed=3, batch_size=2, **CASES[case])


def read_two_epochs(dataset):
    """Return every field of every batch, keyed by `batch number/field name`."""
    return {
        f"{number}/{name}": np.asarray(json.dumps(value) if isinstance(value, list) else value)
        for number, batch in enumerate([*dataset, *dataset])
        for name, value in batch.items()
    }


@pytest.mark.parametrize("saved_by", ["state_at", "state_dict"])
@pytest.mark.parametrize("case", CASES)
def test_released_state_resumes_to_the_released_batches(case, saved_by):
    dataset = create_dataset(case)
    dataset.load_state_dict(json.loads((GOLDEN / "states.json").read_text())[case][saved_by])
    actual = read_two_epochs(dataset)
    with np.load(GOLDEN / f"{case}.npz") as expected:
        assert actual.keys() == set(expected)
        for name, value in expected.items():
            if value.dtype.kind == "f":  # Sine and logarithm differ in the last bit between CPUs.
                np.testing.assert_allclose(actual[name], value, atol=1e-4, strict=True)
            else:
                np.testing.assert_array_equal(actual[name], value, strict=True)


@pytest.mark.parametrize("name", ["batch.pickle", "batch.pt"])
def test_released_batch_pickle_loads(name):
    path = GOLDEN / name
    batch = torch.load(path) if name.endswith(".pt") else pickle.loads(path.read_bytes())
    assert type(batch) is Batch
    assert [g["id"] for g in batch.unbatch()] == [g["id"] for g in Reader(CHAINS)]
    expected = np.concatenate([graph["backbone"] for graph in Reader(CHAINS)])
    np.testing.assert_array_equal(batch["backbone"], expected)


def test_released_graph_pickle_loads():
    assert pickle.loads((GOLDEN / "graph.pickle").read_bytes()) == Reader(CHAINS)[0]
