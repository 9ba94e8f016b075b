"""Per-rank program for test_distributed.py, which checks the JSON results that it writes."""

import json
import logging
import multiprocessing
import os
import sys
from datetime import timedelta
from itertools import islice
from pathlib import Path

import torch
import torch.distributed as dist
from samples import collect_labels
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from graphrecord import GraphDataset

# One seed per scenario, from which the test computes the expected order.
SEEDS = {}
# A spawned rank would spawn its workers too, and each of them would import torch again.
FORK_SERVER = {"num_workers": 2, "multiprocessing_context": "forkserver"}
multiprocessing.set_forkserver_preload(["torch", "graphrecord.loading.dataset", "samples"])
WORKERS = {
    "none": {},
    "fresh": FORK_SERVER,
    "persistent": {**FORK_SERVER, "persistent_workers": True},
    "spawned": {"num_workers": 1, "multiprocessing_context": "spawn", "persistent_workers": True},
}


def make_loader(name, batched_by="dataset", workers="none", path="valid", **settings):
    settings = {"shuffle": True, "seed": SEEDS.setdefault(name, len(SEEDS)), **settings}
    if batched_by == "loader":
        return DataLoader(GraphDataset(path, **settings), 3, **WORKERS[workers])
    return DataLoader(GraphDataset(path, **{"batch_size": 3, **settings}), None, **WORKERS[workers])


def train(model, loader, steps=None):
    seen = []
    for batch in islice(loader, steps):
        model(batch["x"]).sum().backward()  # Synchronizes all ranks.
        seen.append(collect_labels([batch]))
    return seen


def select_alternate_indices(epoch):
    return range(epoch % 2, 50, 2)


def run_scenarios(model, early_loader):
    yield "early", [train(model, early_loader) for _ in range(2)]
    for batched_by in "dataset", "loader":
        for workers in "none", "fresh", "persistent":
            loader = make_loader(name := f"{batched_by}/{workers}", batched_by, workers)
            yield name, [train(model, loader, steps) for steps in (None, 1, None)]
    loader = make_loader("spawned", workers="spawned")
    yield "spawned", [train(model, loader) for _ in range(2)]
    loader = make_loader("budget", workers="fresh", batch_size=None, max_nodes=25)
    yield "budget", [train(model, loader) for _ in range(2)]
    loader = make_loader("sampled", indices=select_alternate_indices)
    yield "sampled", [train(model, loader) for _ in range(2)]
    yield "validation", collect_labels(make_loader("validation", "loader", "fresh", shuffle=False))
    single_rank_loader = make_loader("single_rank", world_size=1)
    yield "single_rank", collect_labels(single_rank_loader) if dist.get_rank() == 0 else []
    for batched_by in "dataset", "loader":
        settings = {"batch_size": 1} if batched_by == "dataset" else {}
        selection = {"indices": range(48), "on_error": "skip", "path": "corrupt"}
        loader = make_loader(name := f"skip/{batched_by}", batched_by, **selection, **settings)
        yield name, train(model, loader)
    first = make_loader("state_at")
    before = [train(model, first), train(model, first, 2)]
    second = make_loader("state_at", workers="fresh")
    second.dataset.load_state_dict(first.dataset.state_at(2))
    yield "state_at", [before[0], before[1] + train(model, second), train(model, second)]


def main(rank, early_loader, group_options):
    logging.basicConfig(filename=f"{rank}.log")
    dist.init_process_group("gloo", rank=rank, timeout=timedelta(seconds=120), **group_options)
    SEEDS.setdefault("early", 0)
    model = DistributedDataParallel(torch.nn.Linear(4, 1))
    results = dict(run_scenarios(model, early_loader))
    Path(f"{rank}.json").write_text(json.dumps({**results, "seeds": SEEDS}))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    early_loader = make_loader("early", workers="fresh")
    if "RANK" in os.environ:
        main(int(os.environ["RANK"]), early_loader, {})
    else:
        world_size = int(sys.argv[1])
        group_options = {"init_method": Path("store").absolute().as_uri(), "world_size": world_size}
        torch.multiprocessing.spawn(main, (early_loader, group_options), nprocs=world_size)
