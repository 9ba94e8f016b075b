"""Real DistributedDataParallel over gloo. ranks_program.py runs the scenarios, once per launch."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from samples import collect_labels, make_molecule, write_graphs
from subprocesses import run_subprocess, run_torchrun, run_torchrun_agent

from graphrecord import GraphDataset

PROGRAM = Path(__file__).with_name("ranks_program.py")
GRAPHS = [make_molecule(number) for number in range(50)]
ALL_NUMBERS = list(range(50))
CORRUPT_POSITION = 7


class DistributedJob:
    def __init__(self, launcher, world_size, directory):
        self.world_size, self.path = world_size, write_graphs(directory / "valid", GRAPHS)
        corrupt_path = write_graphs(directory / "corrupt", GRAPHS)
        data = bytearray(corrupt_path.read_bytes())
        data[data.index(GRAPHS[CORRUPT_POSITION]["x"].tobytes())] ^= 1
        corrupt_path.write_bytes(data)
        if launcher == "torchrun":
            run_torchrun(world_size, PROGRAM, directory)
        else:
            run_subprocess([sys.executable, PROGRAM, str(world_size)], directory)
        self.results = [
            json.loads((directory / f"{r}.json").read_text()) for r in range(world_size)
        ]
        self.log = "".join((directory / f"{r}.log").read_text() for r in range(world_size))

    def __getitem__(self, name):
        return [result[name] for result in self.results]

    def get_epochs(self, name):
        return [interleave_ranks(rank_batches) for rank_batches in zip(*self[name], strict=True)]

    def get_expected_order(self, name, epoch):
        """Return the order in which a single process reads `epoch` of scenario `name`."""
        dataset = GraphDataset(self.path, shuffle=True, seed=self["seeds"][0][name], batch_size=3)
        dataset.set_epoch(epoch)
        return collect_labels(dataset)

    def get_expected_first_batch(self, name, epoch):
        workers = 2 if name in ("loader/fresh", "loader/persistent") else 1
        stride = self.world_size * workers if "loader" in name else 1
        return self.get_expected_order(name, epoch)[::stride][:3]

    def assert_epoch(self, name, seen, epoch):
        order = self.get_expected_order(name, epoch)
        if "loader" in name:
            padded = order + order[: -len(order) % self.world_size]
            assert sorted(seen) == sorted(padded)
            assert seen[:3] == self.get_expected_first_batch(name, epoch)
        else:
            assert seen == order


def interleave_ranks(rank_batches):
    """Flatten batches in step order. Raises ValueError if the ranks' step counts differ."""
    return [n for step in zip(*rank_batches, strict=True) for batch in step for n in batch]


@pytest.fixture(scope="module", params=[("torchrun", 2), ("spawn", 3)], ids=str)
def job(request, tmp_path_factory):
    return DistributedJob(*request.param, tmp_path_factory.mktemp("ranks"))


def test_epochs_advance_in_sync_across_ranks(job):
    for name in "early", "spawned", "state_at":
        for epoch, seen in enumerate(job.get_epochs(name)):
            job.assert_epoch(name, seen, epoch)
    for batched_by in "dataset", "loader":
        for workers in "none", "fresh", "persistent":
            first, interrupted, third = job.get_epochs(name := f"{batched_by}/{workers}")
            job.assert_epoch(name, first, 0)
            assert interrupted[:3] == job.get_expected_first_batch(name, 1)
            assert len(set(interrupted)) == 3 * job.world_size
            job.assert_epoch(name, third, 2)


def test_budgets_samplers_and_validation_are_split_across_ranks(job):
    first, second = job.get_epochs("budget")
    assert sorted(first) == sorted(second) == ALL_NUMBERS
    assert first != second
    batches = [batch for epochs in job["budget"] for epoch in epochs for batch in epoch]
    assert max(sum(GRAPHS[n].num_nodes for n in batch) for batch in batches) <= 25
    assert list(map(sorted, job.get_epochs("sampled"))) == [ALL_NUMBERS[::2], ALL_NUMBERS[1::2]]
    assert sorted(n for rank_numbers in job["validation"] for n in rank_numbers) == ALL_NUMBERS
    assert job["single_rank"][0] == job.get_expected_order("single_rank", 0)


def test_skipping_corrupt_graph_keeps_step_counts_equal(job):
    for batched_by in "dataset", "loader":
        seen = interleave_ranks(job[f"skip/{batched_by}"])
        assert len(seen) == 48
        assert set(seen) == set(range(48)) - {CORRUPT_POSITION}
    assert job.log.count(f"in place of graph {CORRUPT_POSITION},") == 2


RESTART_SCRIPT = """
import json, os, pathlib, sys
os.environ["TORCH_GLOO_LAZY_INIT"] = "1"  # Otherwise gloo connects to pre-restart ranks.
import torch.distributed as dist
from samples import collect_labels
from graphrecord import GraphDataset

is_first_attempt = not pathlib.Path("failed").exists()
dist.init_process_group("gloo")
dataset = GraphDataset("g", shuffle=True, batch_size=5)
epochs = [collect_labels(dataset), collect_labels(dataset)]
if is_first_attempt and dist.get_rank() == 1:
    pathlib.Path("failed").touch()
    sys.exit(1)
epochs.append(collect_labels(dataset))
record = {"epochs": epochs, "restarts": os.environ["TORCHELASTIC_RESTART_COUNT"]}
pathlib.Path(f"{dist.get_rank()}.json").write_text(json.dumps(record))
"""


def test_ranks_agree_on_order_when_restart_counts_differ(tmp_path):
    single_rank = GraphDataset(write_graphs(tmp_path / "g", GRAPHS), shuffle=True, batch_size=5)
    (tmp_path / "program.py").write_text(RESTART_SCRIPT)
    with ThreadPoolExecutor() as pool:
        list(pool.map(run_torchrun_agent, ["program.py"] * 2, [tmp_path] * 2))
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    assert {first["restarts"], second["restarts"]} == {"0", "1"}
    for first_rank_order, second_rank_order in zip(first["epochs"], second["epochs"], strict=True):
        batches = list(single_rank)
        assert (first_rank_order, second_rank_order) == (
            collect_labels(batches[::2]),
            collect_labels(batches[1::2]),
        )
