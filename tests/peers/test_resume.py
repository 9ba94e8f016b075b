"""torchdata's StatefulDataLoader, checkpointed at every step."""

import io
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from samples import assert_raises_in_worker, make_molecule, write_graphs
from torchdata.stateful_dataloader import StatefulDataLoader

from graphrecord import GraphDataset, GraphRecordError
from graphrecord.dataset_io.read.catalog_factory import open_catalog

GRAPH_COUNT = 18
WORKERS = [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]

parametrize_batched_by = pytest.mark.parametrize("batched_by", ["dataset", "loader"])
parametrize_workers = pytest.mark.parametrize(
    "workers", WORKERS, ids=["none", "fresh", "persistent"]
)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_graphs(
        tmp_path_factory.mktemp("data") / "g", map(make_molecule, range(GRAPH_COUNT))
    )


def randomize_features(graph, rng):
    return graph.replace(x=rng.random(graph["x"].shape, np.float32))


def make_loader(path, batched_by, workers, **settings):
    settings = {"shuffle": True, **settings}
    if batched_by == "dataset":
        dataset = GraphDataset(path, **{"batch_size": 4, **settings})
        return StatefulDataLoader(dataset, None, **workers)
    return StatefulDataLoader(GraphDataset(path, **settings), 4, **workers)


def to_lists(batches):
    return [(batch["y"].tolist(), batch["x"].tolist()) for batch in batches]


def round_trip_state(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def assert_resumes_at_every_step(create_loader):
    """Checkpoint during epoch 1, to detect a state that omits the epoch number."""
    loader = create_loader()
    list(loader)
    batches = iter(loader)
    states, epoch = [round_trip_state(loader.state_dict())], []
    for batch in batches:
        epoch += to_lists([batch])
        states.append(round_trip_state(loader.state_dict()))
    final_state = round_trip_state(loader.state_dict())
    next_epoch, last_epoch = to_lists(loader), to_lists(loader)
    assert epoch != next_epoch != last_epoch
    for step, state in enumerate(states):
        resumed = create_loader()
        resumed.load_state_dict(state)
        assert to_lists(resumed) == epoch[step:]
        assert to_lists(resumed) == next_epoch
    resumed = create_loader()
    resumed.load_state_dict(final_state)
    assert [to_lists(resumed), to_lists(resumed)] == [next_epoch, last_epoch]


@parametrize_batched_by
@parametrize_workers
def test_resume_is_exact_at_every_step(path, batched_by, workers):
    assert_resumes_at_every_step(
        lambda: make_loader(path, batched_by, workers, random_transform=randomize_features)
    )


def select_sliding_window(epoch):
    return range(epoch, epoch + 11)


@pytest.mark.parametrize(
    ("batched_by", "settings"),
    [
        ("loader", {"rank": 1, "world_size": 4}),
        ("loader", {"indices": select_sliding_window}),
        ("dataset", {"indices": select_sliding_window, "rank": 1, "world_size": 2}),
        ("dataset", {"batch_size": None, "max_nodes": 25, "bucket": True}),
    ],
)
def test_resume_is_exact_with_ranks_samplers_and_budgets(path, batched_by, settings):
    assert_resumes_at_every_step(lambda: make_loader(path, batched_by, {}, **settings))


@parametrize_batched_by
@parametrize_workers
def test_resume_from_initial_state_and_from_resumed_state(path, batched_by, workers):
    loader = make_loader(path, batched_by, workers)
    state = round_trip_state(loader.state_dict())
    expected, seen = to_lists(loader), []
    assert expected == to_lists(make_loader(path, batched_by, workers))
    for _ in range(3):
        loader = make_loader(path, batched_by, workers)
        loader.load_state_dict(state)
        seen += to_lists([next(iter(loader))])
        state = round_trip_state(loader.state_dict())
    assert seen == expected[:3]


@parametrize_batched_by
@pytest.mark.parametrize(  # Only forked workers inherit the patched methods.
    "workers", [{}, {"num_workers": 2, "multiprocessing_context": "fork"}], ids=["none", "fresh"]
)
def test_resume_reads_no_graph_before_checkpoint(path, tmp_path, monkeypatch, batched_by, workers):
    loader = make_loader(path, batched_by, workers)
    batches = iter(loader)
    before = [number for _ in range(3) for number in next(batches)["y"].tolist()]
    resumed, log = make_loader(path, batched_by, workers), tmp_path / "log"
    catalog_class = type(open_catalog(path, "raise"))
    original_read = catalog_class.prepare_read

    def read_and_log(catalog, positions):
        with log.open("a") as file:
            file.write("".join(f"{position} " for position in positions))
        return original_read(catalog, positions)

    monkeypatch.setattr(catalog_class, "prepare_read", read_and_log)
    monkeypatch.setattr(catalog_class, "read_graph", None)
    resumed.load_state_dict(loader.state_dict())
    list(resumed)
    assert sorted([*map(int, log.read_text().split()), *before]) == list(range(GRAPH_COUNT))


@pytest.mark.parametrize(
    ("workers", "settings", "message"),
    [
        (2, {"seed": 5}, "seed is 0 in the state and 5 here"),
        (2, {"rank": 0, "world_size": 2}, "world_size is 1 in the state and 2 here.*state_at"),
        (3, {}, "num_workers is 2 in the state and 3 here.*state_at"),
    ],
)
def test_incompatible_state_is_rejected(path, workers, settings, message):
    state = make_loader(path, "dataset", {"num_workers": 2}).state_dict()
    other = make_loader(path, "dataset", {"num_workers": workers}, **settings)
    other.load_state_dict(state)
    with assert_raises_in_worker(message):
        list(other)
    with pytest.raises(GraphRecordError, match="state to that loader"):
        other.dataset.load_state_dict(state)


@parametrize_workers
def test_set_epoch_overrides_state_of_finished_epoch(path, workers):
    first, resumed = (make_loader(path, "dataset", workers) for _ in range(2))
    first.dataset.set_epoch(1)
    list(first)
    resumed.load_state_dict(first.state_dict())
    for loader in first, resumed:
        loader.dataset.set_epoch(2)
    assert to_lists(resumed) == to_lists(first)


def test_stateless_wrapper_dataset_is_rejected(path):
    def create_loader():
        return StatefulDataLoader(torch.utils.data.ChainDataset([GraphDataset(path, shuffle=True)]))

    resumed = create_loader()
    resumed.load_state_dict(create_loader().state_dict())
    with pytest.raises(GraphRecordError, match="ChainDataset saves no state"):
        iter(resumed)


GOLDEN = Path(__file__).resolve().parents[2] / "fixtures" / "golden"


@pytest.mark.parametrize("case", json.loads((GOLDEN / "states.json").read_text()))
def test_states_from_release_0_1_resume_exactly(case):
    """Release 0.1 also produced the expected ids. Never regenerate states.json."""
    dataset = GraphDataset(GOLDEN / "v1" / "sharded.tfrecord", **case["settings"])
    if case["saved by"] == "loader":
        loader = StatefulDataLoader(dataset, case["loader batch_size"], num_workers=2)
        loader.load_state_dict(case["state"])
    else:
        loader = torch.utils.data.DataLoader(dataset, case["loader batch_size"])
        dataset.load_state_dict(case["state"])
    for expected in case["rest"], case["next epoch"]:
        assert [graph_id for batch in loader for graph_id in batch["id"]] == expected != []
