"""Lean chains with noise, 30 neighbours, edge geometry and angles: alone, and while training."""

from argparse import Namespace
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy, normalize, one_hot, pad

from graphrecord import GraphDataset, Reader, Writer
from graphrecord import transforms as T

from ..sections.transforms import BATCH_SIZE, CHAIN_COUNT, NEIGHBOUR_COUNT, NOISE, load_chains
from .timing import compare_rates, print_ratio

FIELDS = ["backbone", "backbone_mask", "residue_type"]
WIDTH, LAYER_COUNT, TYPE_COUNT = 128, 3, 21


def write_chains(options: Namespace) -> Path:
    path = options.data / f"lean-{options.scale}.tfrecord"
    if not path.exists():
        with Writer(path, "zstd") as writer:
            for chain in islice(cycle(load_chains(options.real)), CHAIN_COUNT * options.scale):
                writer.write(chain)
    return path


def create_dataset(path: Path, **options: Any) -> GraphDataset:
    transform = [T.RandomJitter(NOISE), T.KNNGraph(NEIGHBOUR_COUNT), T.ResidueFeatures()]
    return GraphDataset(
        path, fields=FIELDS, transform=transform, shuffle=True, batch_size=BATCH_SIZE, **options
    )


class InMemoryPeer:
    """Arrays in RAM, padded into pinned memory. `cdist` and `topk` run on the GPU.

    Its batches stay padded unless `is_disjoint`, which spares it the synchronization of a mask.
    """

    def __init__(self, path: Path, is_disjoint: bool) -> None:
        self.chains = [[graph[name] for name in FIELDS] for graph in Reader(path, fields=FIELDS)]
        self.is_disjoint = is_disjoint

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for indices in (
            np.random.default_rng().permutation(len(self.chains)).reshape(-1, BATCH_SIZE)
        ):
            chains = [self.chains[index] for index in indices]
            shape = BATCH_SIZE, max(NEIGHBOUR_COUNT + 1, *(len(chain[0]) for chain in chains))
            backbone = torch.empty(*shape, 4, 3, pin_memory=True)
            types = torch.empty(shape, dtype=torch.int64, pin_memory=True)
            backbone_array, type_array = backbone.numpy(), types.numpy()
            backbone_array.fill(0), type_array.fill(-1)
            for row, (coordinates, _, residue_types) in enumerate(chains):
                backbone_array[row, : len(coordinates)] = coordinates
                type_array[row, : len(coordinates)] = residue_types
            yield self.derive(backbone.cuda(non_blocking=True), types.cuda(non_blocking=True))

    def derive(self, backbone: torch.Tensor, types: torch.Tensor) -> dict[str, Any]:
        mask, backbone = types >= 0, backbone + NOISE * torch.randn_like(backbone)
        pos = backbone[:, :, 1]
        distances = torch.cdist(pos, pos).masked_fill_(~mask[:, None], torch.inf)
        lengths, sources = (
            result[..., 1:] for result in distances.topk(NEIGHBOUR_COUNT + 1, largest=False)
        )
        rows = torch.arange(BATCH_SIZE, device="cuda")[:, None, None]
        directions = normalize(pos[rows, sources] - pos[:, :, None], dim=-1)
        edge_attr = torch.cat([lengths[..., None], directions], -1)
        bonds = normalize(backbone[:, :, :3].flatten(1, 2).diff(dim=1), dim=-1)
        normals = normalize(torch.linalg.cross(bonds[:, :-1], bonds[:, 1:]), dim=-1)
        cosines = (normals[:, :-1] * normals[:, 1:]).sum(-1)
        sines = (torch.linalg.cross(normals[:, :-1], normals[:, 1:]) * bonds[:, 1:-1]).sum(-1)
        angles = pad(torch.stack([sines, cosines], -1), (0, 0, 1, 2)).view(*types.shape, 6)
        x = torch.cat([one_hot(types.clamp(min=0), TYPE_COUNT), angles], -1)
        if not self.is_disjoint:
            return {"x": x, "sources": sources, "edge_attr": edge_attr, "mask": mask}
        numbers = (mask.flatten().cumsum(0) - 1).view_as(mask)
        row, target, rank = (mask[..., None] & lengths.isfinite()).nonzero().unbind(1)
        edge_index = torch.stack([numbers[row, sources[row, target, rank]], numbers[row, target]])
        return {
            "x": x[mask],
            "residue_type": types[mask],
            "edge_index": edge_index,
            "edge_attr": edge_attr[row, target, rank],
        }


def create_mlp(input_width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(input_width, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH))


class MessagePassingModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed_nodes, self.embed_edges = nn.Linear(TYPE_COUNT + 6, WIDTH), nn.Linear(4, WIDTH)
        self.messages = nn.ModuleList(create_mlp(3 * WIDTH) for _ in range(LAYER_COUNT))
        self.updates = nn.ModuleList(create_mlp(WIDTH) for _ in range(LAYER_COUNT))
        self.classify = nn.Linear(WIDTH, TYPE_COUNT)

    def forward(self, batch: Any) -> torch.Tensor:
        nodes, edges = self.embed_nodes(batch["x"]), self.embed_edges(batch["edge_attr"])
        sources, targets = batch["edge_index"]
        for message, update in zip(self.messages, self.updates, strict=True):
            pairs = [nodes.index_select(0, sources), nodes.index_select(0, targets), edges]
            received = torch.zeros_like(nodes).index_add_(0, targets, message(torch.cat(pairs, 1)))
            nodes = nodes + update(received / NEIGHBOUR_COUNT)
        return self.classify(nodes)


def count_chains(batches: Iterable[Any]) -> int:
    return BATCH_SIZE * sum(1 for _ in batches)


def measure_batches(options: Namespace) -> None:
    path = write_chains(options)
    contenders = {
        'device="cuda"': partial(count_chains, create_dataset(path, device="cuda")),
        "on the host": partial(count_chains, create_dataset(path)),
        "arrays in RAM, cdist and topk": partial(count_chains, InMemoryPeer(path, False)),
    }
    rates = compare_rates("augmented chains", contenders, options.passes)
    print_ratio("device= over arrays in RAM", rates, 'device="cuda"', "arrays")


def measure_training(options: Namespace) -> None:
    path, model = write_chains(options), MessagePassingModel().cuda()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    def train(batches: Iterable[Any]) -> int:
        step_count = 0
        for batch in batches:
            with torch.autocast("cuda", torch.bfloat16):
                loss = cross_entropy(model(batch), batch["residue_type"])
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            step_count += 1
        return BATCH_SIZE * step_count

    contenders = {
        "batches already on the GPU": partial(train, list(create_dataset(path, device="cuda"))),
        'device="cuda"': partial(train, create_dataset(path, device="cuda")),
        "arrays in RAM, cdist and topk": partial(train, InMemoryPeer(path, True)),
    }
    rates = compare_rates("training", contenders, options.passes)
    print_ratio("device= over batches already there", rates, 'device="cuda"', "batches")
