"""Augmented protein batches: noise, 30 nearest neighbours with their geometry, and angles.

The peers compute the same features, each with every thread count that could be fastest.
"""

import contextlib
from collections.abc import Iterator
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np

from ..measurements import Measurement
from ..processes import TimedJob, run_in_subprocess, time_jobs
from ..runner import BenchmarkContext
from ..timing import Timer, consume_forever, touch_pages
from ..workloads import TARGET

LEAN_FILE = "lean.tfrecord"
CHAIN_COUNT, BATCH_SIZE = 2048, 32
NOISE, NEIGHBOUR_COUNT = 0.2, 30
GOALS = {0: 3, 2: 2}  # minimum speedup over the best peer, by worker count
WORKER_MODULES = __name__, "graphrecord.loading.dataset", "torch_geometric.loader"
FIXTURE = Path(__file__).parents[3] / "fixtures" / "structures" / "helix.pdb"


def generate_random_walk(
    rng: np.random.Generator, atom_count: int, volume_per_atom: float
) -> np.ndarray:
    """Return a random walk of bond-length steps, reflected into a box of protein density."""
    steps = (
        rng.standard_normal((atom_count, 3))
        + rng.standard_normal((atom_count, 3)).repeat(9, 0)[:atom_count]
    )
    path = (1.45 * steps / np.linalg.norm(steps, axis=1, keepdims=True)).cumsum(0)
    box_length = (atom_count * volume_per_atom) ** (1 / 3)
    return np.abs(path % (2 * box_length) - box_length).astype(np.float32)


def resize_graph(graph: Any, sizes: dict[str, int], **values: Any) -> Any:
    """Return `graph` with its sets enlarged to `sizes` by repeating rows cyclically."""
    from graphrecord import Field

    for spec in graph.schema.fields:
        if spec.name not in values and spec.sets and spec.sets[0] in sizes:
            rows = np.arange(sizes[spec.sets[0]]) % graph.sizes[spec.sets[0]]
            # A plain array would remove the labels of `x`, and transforms would not recompute it.
            array = graph[spec.name][rows]
            values[spec.name] = Field(array, spec.over, spec.into, spec.unit, spec.vocabulary)
    return graph.replace(**values)


def _make_synthetic_chain(rng: np.random.Generator, residue_count: int) -> Any:
    from graphrecord.convert.protein import read_graphs

    (helix,) = read_graphs(FIXTURE, lean=True)
    backbone = generate_random_walk(rng, 3 * residue_count, 45).reshape(-1, 3, 3)
    backbone = np.concatenate([backbone, backbone[:, 2:] + np.float32(0.7)], axis=1)
    sequence = "".join(islice(cycle(helix["sequence"]), residue_count))
    sequence_fields = {
        "sequence_position": np.arange(residue_count, dtype=np.int32),
        "chain_sequence": [sequence],
    }
    return resize_graph(
        helix, {"node": residue_count}, backbone=backbone, sequence=sequence, **sequence_fields
    )


def _make_synthetic_atom_graph(rng: np.random.Generator, atom_count: int) -> Any:
    from graphrecord.convert.protein import read_graphs

    (helix,) = read_graphs(FIXTURE, nodes="atoms")
    bonds = np.stack([np.arange(atom_count - 1), np.arange(1, atom_count)]).astype(np.int32)
    edges = np.hstack([bonds, bonds[::-1]])
    sizes = {"node": atom_count, "edge": edges.shape[1]}
    return resize_graph(
        helix, sizes, pos=generate_random_walk(rng, atom_count, 17), edge_index=edges
    )


def load_chains(real_directory: Path | None) -> list[Any]:
    from graphrecord import GraphRecordError
    from graphrecord.convert.protein import read_graphs

    if not real_directory:
        rng = np.random.default_rng(0)
        sizes = rng.lognormal(np.log(150), 0.55, 64).astype(int)
        return [_make_synthetic_chain(rng, residue_count) for residue_count in sizes.tolist()]
    # Deduplicate entries that are present in several file formats.
    entries = {
        path.name.split(".")[0]: path for path in sorted(real_directory.glob("structures/*"))
    }
    chains = []
    for path in [*entries.values(), *real_directory.glob("training/*.json")]:
        with contextlib.suppress(GraphRecordError):  # Some files contain no protein.
            chains += read_graphs(path, lean=True, per_chain=True)
    mean = np.mean([chain.num_nodes for chain in chains])
    print(f"{len(chains)} real chains of {mean:.0f} residues on average")
    return chains


def _write_chains(real_directory: Path | None, count: int, directory: Path) -> None:
    import torch

    from graphrecord import Field, Writer

    with Writer(directory / LEAN_FILE, "zstd") as writer:
        for index, chain in enumerate(islice(cycle(load_chains(real_directory)), count)):
            writer.write(chain.replace(**{TARGET: Field(index)}))
            names = "backbone", "backbone_mask", "residue_type"
            torch.save([torch.tensor(chain[name]) for name in names], directory / f"{index}.pt")


def _read_with_graphrecord(directory: Path, count: int, worker_count: int) -> Iterator[int]:
    from torch.utils.data import DataLoader

    from graphrecord import GraphDataset
    from graphrecord import transforms as T

    transforms = [T.RandomJitter(NOISE), T.KNNGraph(NEIGHBOUR_COUNT), T.ResidueFeatures()]
    dataset = GraphDataset(
        directory / LEAN_FILE, transform=transforms, shuffle=True, batch_size=BATCH_SIZE
    )
    loader = DataLoader(
        dataset, None, num_workers=worker_count, persistent_workers=worker_count > 0
    )
    return consume_forever(loader, count)


class _PeerDataset:
    """A map-style dataset. Except for the search it uses NumPy, which is faster on small arrays."""

    def __init__(self, directory: Path, count: int, thread_count: int) -> None:
        self.directory, self.count, self.thread_count = directory, count, thread_count
        self.rng = np.random.default_rng(0)
        self.one_hot = np.eye(21, 27, dtype=np.float32)

    def __len__(self) -> int:
        return self.count

    def load(self, index: int) -> list[np.ndarray]:
        import torch

        return [t.numpy() for t in torch.load(self.directory / f"{index}.pt", weights_only=False)]

    def find_nearest(self, pos: np.ndarray, count: int) -> np.ndarray:
        raise NotImplementedError

    def __getitem__(self, index: int) -> Any:
        import torch
        from torch_geometric.data import Data

        backbone, mask, types = self.load(index)
        noise = self.rng.standard_normal(backbone.shape, np.float32)
        backbone = backbone + NOISE * noise * mask[..., None]
        pos, count = backbone[:, 1].copy(), min(NEIGHBOUR_COUNT, len(backbone) - 1)
        sources = self.find_nearest(pos, count + 1)[:, 1:].ravel()
        offsets = pos.T.take(sources, 1) - pos.T.repeat(count, 1)
        edge_attr = np.empty((len(sources), 4), np.float32)
        edge_attr[:, 0] = distance = np.sqrt(np.einsum("ij,ij->j", offsets, offsets))
        edge_attr.T[1:] = offsets / distance
        x = self.one_hot.take(types, 0)
        x[:, 21:] = _compute_dihedrals(backbone)
        edge_index = np.stack([sources, np.arange(len(pos)).repeat(count)])
        arrays = {"x": x, "pos": pos, "backbone": backbone, "residue_type": types}
        arrays |= {"edge_index": edge_index, "edge_attr": edge_attr, TARGET: np.array([index])}
        return Data(**{name: torch.from_numpy(array) for name, array in arrays.items()})


def _compute_dihedrals(backbone: np.ndarray) -> np.ndarray:
    """Return sines and cosines of backbone dihedrals, ignoring chain breaks as most models do."""
    bonds = np.diff(backbone[:, :3].reshape(-1, 3), axis=0)
    normals = np.cross(bonds[:-1], bonds[1:])
    sine = np.linalg.norm(bonds[1:-1], axis=1) * np.einsum("ij,ij->i", bonds[:-2], normals[1:])
    angle = np.arctan2(sine, np.einsum("ij,ij->i", normals[:-1], normals[1:]))
    angles = np.zeros((3 * len(backbone), 2), np.float32)
    angles[1:-2, 0], angles[1:-2, 1] = np.sin(angle), np.cos(angle)
    return angles.reshape(-1, 6)


class _TorchFileDataset(_PeerDataset):
    def find_nearest(self, pos: np.ndarray, count: int) -> np.ndarray:
        import torch

        points = torch.from_numpy(pos)
        return torch.cdist(points, points).topk(count, largest=False).indices.numpy()


class _InMemoryKDTreeDataset(_PeerDataset):
    def __init__(self, directory: Path, count: int, thread_count: int) -> None:
        super().__init__(directory, count, thread_count)
        self.load = list(map(self.load, range(count))).__getitem__

    def find_nearest(self, pos: np.ndarray, count: int) -> np.ndarray:
        from scipy.spatial import cKDTree

        tree = cKDTree(pos, leafsize=32, balanced_tree=False, compact_nodes=False)
        return tree.query(pos, count, workers=self.thread_count)[1].reshape(len(pos), count)


PEERS = {".pt, topk": _TorchFileDataset, "RAM, k-d tree": _InMemoryKDTreeDataset}


def _read_with_peer(
    name: str, thread_count: int, directory: Path, count: int, worker_count: int
) -> Iterator[int]:
    import torch
    from torch_geometric.loader import DataLoader

    torch.set_num_threads(thread_count)
    dataset = PEERS[name](directory, count, thread_count)
    options = {"num_workers": worker_count, "persistent_workers": worker_count > 0}
    return consume_forever(
        _DictBatchLoader(DataLoader(dataset, BATCH_SIZE, True, **options)), count
    )


class _DictBatchLoader:
    def __init__(self, loader: Any) -> None:
        self.loader = loader

    def __iter__(self) -> Iterator[Any]:
        return (batch.to_dict() for batch in self.loader)


def _compare_with_peers(context: BenchmarkContext) -> Iterator[Measurement]:
    count = max(2 * BATCH_SIZE, int(CHAIN_COUNT * context.scale))
    chain_source = "real chains" if context.real_directory else "synthetic chains"
    directory = context.get_or_create_directory(
        f"{chain_source.replace(' ', '-')}-{count}",
        partial(_write_chains, context.real_directory, count),
    )
    for worker_count, goal in GOALS.items():
        start_functions = {("graphrecord", 0): _read_with_graphrecord} | {
            (name, thread_count): partial(_read_with_peer, name, thread_count)
            for name in PEERS
            for thread_count in ((1,) if worker_count else (1, 2))
        }
        jobs = {
            str(key): TimedJob(
                partial(start, directory, count, worker_count),
                prefetches=worker_count > 0 or start is _read_with_graphrecord,
                warm_up_amount=4 * BATCH_SIZE,
                worker_modules=WORKER_MODULES if worker_count else (),
            )
            for key, start in start_functions.items()
        }
        rates = dict(
            zip(
                start_functions,
                [t.rate for t in time_jobs(jobs, context.timer).values()],
                strict=True,
            )
        )
        best_rates = {name: max(rates[key] for key in rates if key[0] == name) for name in PEERS}
        for name, rate in best_rates.items():
            minimum = goal if rate == max(best_rates.values()) else None
            label = f"{chain_source}, {worker_count} workers"
            yield Measurement(
                label, "graphs/s", rates["graphrecord", 0], name, rate, minimum=minimum
            )


def measure_transforms(
    timer: Timer,
    directory: Path,
    label: str,
    graph: Any,
    batch_size: int,
    transforms: dict[str, Any],
) -> Iterator[Measurement]:
    """Time each transform on batches from a file. Its cost is the excess over "no transform"."""
    from graphrecord import GraphDataset, Writer

    def iter_node_counts(dataset: GraphDataset) -> Iterator[int]:
        while True:
            for batch in dataset:
                touch_pages(batch)
                yield graph.num_nodes * batch.num_graphs

    with Writer(path := directory / "alone.tfrecord", overwrite=True) as writer:
        for _ in range(16 * batch_size):
            writer.write(graph)
    for name, transform in ({"no transform": None} | transforms).items():
        amounts = iter_node_counts(GraphDataset(path, transform=transform, batch_size=batch_size))
        next(amounts)
        yield Measurement(f"{label}: {name}", "ns/node", 1e9 / max(timer.measure_rates(amounts)))


def _measure_each_transform(timer: Timer, directory: Path) -> list[Measurement]:
    from graphrecord import Field
    from graphrecord import transforms as T

    rng = np.random.default_rng(0)
    shapes = {
        "50 residues": (_make_synthetic_chain(rng, 50), 128, 10.0),
        "5,000 residues": (_make_synthetic_chain(rng, 5000), 2, 10.0),
        "2,000 atoms": (_make_synthetic_atom_graph(rng, 2000), 4, 4.5),
    }
    measurements = []
    for shape, (graph, batch_size, radius) in shapes.items():
        graph = graph.replace(mutation=Field(f"{graph['sequence'][0]}1W"))
        half = graph.num_nodes // 2
        transforms = [T.RandomCrop(half), T.RandomCrop(half, spatial=True), T.Center()]
        transforms += [T.RandomRotate(), T.RandomJitter(NOISE), T.KNNGraph(NEIGHBOUR_COUNT)]
        transforms += [T.RadiusGraph(radius), T.Mutate("mutation")]
        transforms += [T.ResidueFeatures()] * ("backbone" in graph)
        by_name = {
            type(transform).__name__ + ", spatial" * getattr(transform, "spatial", False): transform
            for transform in transforms
        }
        measurements += measure_transforms(timer, directory, shape, graph, batch_size, by_name)
    return measurements


def run_section(context: BenchmarkContext) -> Iterator[Measurement]:
    yield from _compare_with_peers(context)
    timer = Timer(context.timer.passes, context.timer.seconds / 3)
    yield from run_in_subprocess(
        _measure_each_transform,
        timer,
        context.get_or_create_directory("transforms-alone", Path.exists),
    )
