"""Two ranks either read complete epochs together, or raise an error that states the cause."""

import logging
import multiprocessing
import os
import pickle
import random
import socket
import time
from datetime import timedelta
from itertools import islice

import numpy as np
import pytest
import torch.distributed as dist
from samples import collect_labels, make_molecule, write_graphs
from torch.utils.data import DataLoader, IterableDataset

from graphrecord import GraphDataset, GraphRecordError
from graphrecord.loading.epochs import ranks
from graphrecord.torch_internals import get_default_store

GRAPH_COUNT = 24
FORK_OPTIONS = {"num_workers": 2, "multiprocessing_context": "fork"}
WORKER_OPTIONS = {
    "none": {},
    "nonpersistent": FORK_OPTIONS,
    "persistent": {**FORK_OPTIONS, "persistent_workers": True},
}
parametrize_workers = pytest.mark.parametrize("workers", WORKER_OPTIONS)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_graphs(
        tmp_path_factory.mktemp("data") / "g", map(make_molecule, range(GRAPH_COUNT))
    )


@pytest.fixture
def run_on_ranks(tmp_path):
    """Run `run_rank(rank, init_group)` on each rank; return the results or error messages."""

    def main(run_rank, rank, world_size):
        def init_group(timeout=60):
            os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)
            address = (tmp_path / "store").as_uri()
            dist.init_process_group("gloo", address, timedelta(seconds=60), world_size, rank)
            dist.barrier()
            get_default_store().set_timeout(timedelta(seconds=timeout))

        logging.getLogger("graphrecord").addHandler(logging.FileHandler(tmp_path / f"{rank}.log"))
        try:
            result = run_rank(rank, init_group)
        except GraphRecordError as error:
            result = str(error)
        (tmp_path / f"{rank}.result").write_bytes(pickle.dumps(result))

    def run(run_rank, world_size=2):
        context, all_ranks = multiprocessing.get_context("fork"), range(world_size)
        processes = [
            context.Process(target=main, args=(run_rank, r, world_size)) for r in all_ranks
        ]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
        assert [process.exitcode for process in processes] == [0] * world_size
        return [pickle.loads((tmp_path / f"{rank}.result").read_bytes()) for rank in all_ranks]

    return run


def make_loader(path, workers="none", **settings):
    dataset = GraphDataset(path, **{"shuffle": True, "batch_size": 2, **settings})
    return DataLoader(dataset, None, **WORKER_OPTIONS[workers])


def read_steps(loader, max_steps=None):
    return [collect_labels([batch]) for batch in islice(loader, max_steps)]


def get_epoch_order(path, epoch):
    dataset = make_loader(path).dataset
    dataset.set_epoch(epoch)
    return collect_labels(dataset)


def merge_ranks(rank_results):
    """Interleave the ranks' batches into one order per iteration. Step counts must be equal."""
    iterations = zip(*rank_results, strict=True)
    return [[n for step in zip(*pair, strict=True) for b in step for n in b] for pair in iterations]


def test_persistent_workers_started_before_process_group(path, run_on_ranks):
    def run_rank(rank, init_group):
        loader = make_loader(path, "persistent")
        next(iter(loader))
        init_group()
        return [read_steps(loader), read_steps(loader)]

    assert merge_ranks(run_on_ranks(run_rank)) == [
        get_epoch_order(path, 1),
        get_epoch_order(path, 2),
    ]


@parametrize_workers
def test_ranks_wait_for_delayed_rank(path, run_on_ranks, tmp_path, monkeypatch, workers):
    monkeypatch.setattr(ranks, "WARN_AFTER_SECONDS", 0)

    def run_rank(rank, init_group):
        init_group()
        loader, iterations = make_loader(path, workers), []
        loader.dataset.load_state_dict(loader.dataset.state_at(1, epoch=3))
        for iteration in range(3):
            # Rank 1 starts only after rank 0 has logged its wait warning.
            while rank == 1 and (tmp_path / "0.log").read_text().count("waited") <= iteration:
                time.sleep(0.01)
            iterations.append(read_steps(loader, 2))
        return iterations

    expected = [
        get_epoch_order(path, 3)[4:12],
        get_epoch_order(path, 4)[:8],
        get_epoch_order(path, 5)[:8],
    ]
    assert merge_ranks(run_on_ranks(run_rank)) == expected
    assert "for rank(s) [1] to begin an iteration" in (tmp_path / "0.log").read_text()


@pytest.mark.parametrize("active_rank", [0, 1])
def test_iteration_on_one_rank_fails_at_process_group_timeout(path, run_on_ranks, active_rank):
    def run_rank(rank, init_group):
        init_group(timeout=1)
        return rank == active_rank and read_steps(make_loader(path, shuffle=False))

    message = run_on_ranks(run_rank)[active_rank]
    assert "the process group's timeout" in message
    assert "world_size=1" in message


def test_iteration_with_world_size_1_does_not_affect_other_ranks(path, run_on_ranks):
    def run_rank(rank, init_group):
        init_group()
        if rank == 0:
            assert sorted(collect_labels(make_loader(path, seed=7, world_size=1))) == list(
                range(GRAPH_COUNT)
            )
        loader = make_loader(path)
        return [read_steps(loader), read_steps(loader)]

    assert merge_ranks(run_on_ranks(run_rank)) == [
        get_epoch_order(path, 0),
        get_epoch_order(path, 1),
    ]


@pytest.mark.parametrize(
    ("make_settings", "message"),
    [
        (lambda rank: {"seed": rank}, "seed: 0 on rank 0 and 1 on rank 1"),
        (lambda rank: {"batch_size": 2 + rank}, "batch_size: 2 on rank 0 and 3 on rank 1"),
        (lambda rank: {"indices": range(rank, 9), "shuffle": False}, "selection: '9 graphs"),
        (lambda rank: {"ids": [f"m{rank}", "m5"]}, "selection: '2 graphs"),
        (lambda rank: {"indices": lambda _: np.arange(rank, 9)}, "selection: '9 graphs"),
    ],
)
def test_mismatched_settings_are_rejected_on_both_ranks(path, run_on_ranks, make_settings, message):
    def run_rank(rank, init_group):
        init_group()
        return read_steps(make_loader(path, "nonpersistent", **make_settings(rank)))

    first, second = run_on_ranks(run_rank)
    assert message in first
    assert first == second


def test_mismatched_file_order_is_rejected(path, run_on_ranks, tmp_path):
    files = [
        path,
        write_graphs(tmp_path / "more", map(make_molecule, range(GRAPH_COUNT, 2 * GRAPH_COUNT))),
    ]

    def run_rank(rank, init_group):
        init_group()
        return read_steps(make_loader(files[:: 1 - 2 * rank], shuffle=False))

    assert all("the same files, in the same order" in result for result in run_on_ranks(run_rank))


@pytest.mark.parametrize(
    ("prepare", "message"),
    [
        (lambda dataset: dataset.set_epoch(4), "epoch: 0 on rank 0 and 4 on rank 1"),
        (
            lambda dataset: dataset.load_state_dict(dataset.state_at(1)),
            "start: 0 on rank 0 and 4 on rank 1",
        ),
    ],
)
def test_mismatched_epoch_or_start_is_rejected(path, run_on_ranks, prepare, message):
    def run_rank(rank, init_group):
        init_group()
        loader = make_loader(path)
        if rank:
            prepare(loader.dataset)
        return read_steps(loader)

    assert all(message in result for result in run_on_ranks(run_rank))


def test_iteration_in_forked_child_of_rank_is_rejected(path, run_on_ranks):
    def run_rank(rank, init_group):
        init_group()
        with multiprocessing.get_context("fork").Pool(1) as pool:
            return pool.apply(list, (GraphDataset(path),))

    assert all("forked from a rank" in result for result in run_on_ranks(run_rank))


def test_rank_from_environment_without_process_group_warns_once(path, monkeypatch, caplog):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    loader = make_loader(path, "nonpersistent")
    assert len(collect_labels(loader)) == len(collect_labels(loader)) == GRAPH_COUNT // 2
    assert len(collect_labels(make_loader(path, rank=1, world_size=2))) == GRAPH_COUNT // 2
    assert [record.getMessage()[:42] for record in caplog.records] == [
        "Reading only the partition of rank 1 of 2,"
    ]


@pytest.mark.parametrize("seed", range(8))
def test_random_action_sequences_yield_full_epochs_or_error(path, run_on_ranks, seed):
    """Expected: each iteration is the next epoch, and a resume continues at the saved step."""
    rng = random.Random(seed)
    actions = ["full", "break", "peek", "local peek", "delay", "resume", "set_epoch"]
    script = [(rng.choice(actions), rng.randrange(2), rng.randrange(1, 5)) for _ in range(6)]
    workers = list(WORKER_OPTIONS)[seed % 3]
    desync = {5: "peek", 6: "resume", 7: "resume"}.get(seed)  # Done by one rank only.
    desync_index, desync_rank = rng.randrange(len(script)), rng.randrange(2)

    def run_rank(rank, init_group):
        init_group(timeout=2 if desync == "peek" else 60)
        loader, iterations = make_loader(path, workers), []
        for index, (action, target_rank, count) in enumerate(script):
            if (index, rank) == (desync_index, desync_rank) and desync == "peek":
                next(iter(loader))
            elif (index, rank) == (desync_index, desync_rank) and desync:
                loader.dataset.load_state_dict(loader.dataset.state_at(1, epoch=99))
            if action == "local peek" and rank == target_rank:
                next(iter(make_loader(path, seed=count, world_size=1)))
            time.sleep(0.05 * (action == "delay" and rank == target_rank))
            if action == "set_epoch":
                loader.dataset.set_epoch(10 * count)
            iterations.append(
                read_steps(loader, {"break": count, "peek": 1, "resume": count}.get(action))
            )
            if action == "resume":
                state = loader.dataset.state_at(count)
                loader = make_loader(path, workers)
                loader.dataset.load_state_dict(state)
                iterations.append(read_steps(loader))
        return iterations

    epoch, is_epoch_fixed, expected = 0, False, []
    for action, _, count in script:
        epoch, is_epoch_fixed = (
            (10 * count, True)
            if action == "set_epoch"
            else (epoch, is_epoch_fixed and action != "resume")
        )
        full_order, stop = (
            get_epoch_order(path, epoch),
            4 * {"break": count, "peek": 1, "resume": count}.get(action, 9),
        )
        expected += (
            [full_order[:stop], full_order[stop:]] if action == "resume" else [full_order[:stop]]
        )
        epoch += not is_epoch_fixed
    results = run_on_ranks(run_rank)
    if not any(isinstance(result, str) for result in results):
        assert merge_ranks(results) == expected
    else:
        assert desync
        assert any("The ranks differ" in r or "timeout" in r for r in map(str, results))


def test_later_iteration_on_one_rank_fails_even_if_unshuffled(path, run_on_ranks):
    def run_rank(rank, init_group):
        init_group()
        dataset = GraphDataset(path)
        assert len(list(dataset)) == GRAPH_COUNT // 2
        get_default_store().set_timeout(timedelta(seconds=0.2))
        return rank == 0 and len(list(dataset))

    assert "the process group's timeout" in run_on_ranks(run_rank)[0]


def test_iteration_after_process_group_is_destroyed_fails(path, run_on_ranks):
    def run_rank(rank, init_group):
        os.environ.update(RANK=str(rank), WORLD_SIZE="2")
        init_group()
        dataset = GraphDataset(path)
        list(dataset)
        dist.destroy_process_group()
        return len(list(dataset))

    assert all("has left its process group" in result for result in run_on_ranks(run_rank))


def test_process_group_argument_limits_partition_and_agreement(path, run_on_ranks):
    def run_rank(rank, init_group):
        init_group()
        group = [dist.new_group(members) for members in ([0, 2], [1, 3])][rank % 2]
        steps = read_steps(make_loader(path, process_group=group))
        try:
            read_steps(make_loader(path, seed=int(rank == 3), process_group=group))
        except GraphRecordError as error:
            return [steps], str(error)
        return [steps], None

    steps, errors = zip(*run_on_ranks(run_rank, world_size=4), strict=True)
    assert merge_ranks(steps[::2]) == [get_epoch_order(path, 0)]
    assert steps[::2] == steps[1::2]
    assert errors[::2] == (None, None)
    assert all("seed: 0 on rank 1 and 1 on rank 3" in error for error in errors[1::2])


def test_invalid_process_group_is_rejected(path):
    with pytest.raises(GraphRecordError, match="must be a ProcessGroup that includes this rank"):
        GraphDataset(path, process_group=dist.GroupMember.NON_GROUP_MEMBER)
    with pytest.raises(GraphRecordError, match="not both"):
        GraphDataset(path, process_group=object(), world_size=1)


def test_ranks_without_store_agree_through_collective(path, run_on_ranks):
    def run_rank(rank, init_group):
        init_group()
        # torch gives an MPI group this placeholder, and gloo stands in for MPI's collectives.
        ranks.get_default_store = lambda: dist.PrefixStore("default", dist.Store())
        steps = read_steps(make_loader(path))
        with pytest.raises(GraphRecordError, match="seed: 0 on rank 0 and 1 on rank 1"):
            read_steps(make_loader(path, seed=rank))
        return [steps]

    assert merge_ranks(run_on_ranks(run_rank)) == [get_epoch_order(path, 0)]


@pytest.mark.parametrize(
    "variable", ["SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "WORLD_SIZE"]
)
def test_num_steps_before_process_group_follows_launcher(path, run_on_ranks, monkeypatch, variable):
    monkeypatch.setenv(variable, "2")

    def run_rank(rank, init_group):
        loader = make_loader(path)
        predicted = loader.dataset.num_steps(1)
        init_group()
        return predicted, len(read_steps(loader))

    assert run_on_ranks(run_rank) == [(6, 6), (6, 6)]


def test_slurm_tasks_that_form_no_group_are_not_given_short_length(path, monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "2")
    monkeypatch.setenv("SLURM_PROCID", "0")
    assert len(make_loader(path)) == 12  # A batch script, without srun.
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "2")
    assert len(make_loader(path, world_size=1)) == 12
    loader = make_loader(path)
    assert len(loader) == 6
    with pytest.raises(GraphRecordError, match=r"len\(\) counted the steps for 2 rank"):
        iter(loader)
    dataset = make_loader(path).dataset
    assert len(list(dataset)) == len(list(dataset)) == len(dataset) == 12


def test_script_in_interactive_slurm_shell_is_one_rank(path, monkeypatch):
    for name in "SLURM_NTASKS", "SLURM_STEP_NUM_TASKS", "SLURM_PTY_PORT":
        monkeypatch.setenv(name, "2")
    monkeypatch.setattr("os.isatty", lambda descriptor: False)
    assert len(make_loader(path)) == 6  # A task of an srun in that shell.
    monkeypatch.setattr("os.isatty", lambda descriptor: True)
    loader = make_loader(path)
    assert len(loader) == len(list(loader)) == 12


def test_step_count_from_before_unforeseen_group_is_reported(path, run_on_ranks, tmp_path):
    def run_rank(rank, init_group):
        measured, scheduled = make_loader(path), make_loader(path)
        assert len(measured) == scheduled.dataset.num_steps(1) == 12
        init_group()
        assert len(read_steps(measured)) == 6
        return read_steps(scheduled)

    message = "() counted the steps for 1 rank(s), but 2 read"
    assert all(f"num_steps{message}" in result for result in run_on_ranks(run_rank))
    assert f"len{message}" in (tmp_path / "0.log").read_text()


@pytest.mark.parametrize(("world_size", "message_count"), [(4, 0), (5, 1)])
def test_padding_is_logged_once(path, caplog, world_size, message_count):
    for rank in range(world_size):
        dataset = GraphDataset(path, shuffle=True, rank=rank, world_size=world_size)
        assert len(list(dataset)) == len(list(dataset))
    assert len(caplog.records) == message_count
    assert caplog.text.count("repeats 1 of 24 graphs") == message_count


class InfiniteDataset(IterableDataset):
    def __init__(self, dataset):
        self.dataset = dataset

    def __iter__(self):
        while True:
            yield from self.dataset


def test_wrappers_at_different_offsets_restart_in_same_epoch(path, run_on_ranks):
    def run_rank(rank, init_group):
        init_group()
        loader = DataLoader(InfiniteDataset(make_loader(path).dataset), None, **FORK_OPTIONS)
        read_steps(loader, 1 + 20 * rank)
        return [read_steps(loader, 6)]

    assert merge_ranks(run_on_ranks(run_rank))[0] in [
        get_epoch_order(path, 4),
        get_epoch_order(path, 5),
    ]
