"""The all-atom pipeline (crop, rotate, atom37, frames, chi angles), and each of its transforms.

The peer does the same steps on Biotite arrays in RAM, with no loop over residues or atoms.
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
from ..timing import Timer, consume_forever
from ..workloads import TARGET
from .transforms import FIXTURE, generate_random_walk, measure_transforms, resize_graph

CHAIN_COUNT, BATCH_SIZE, CROP_SIZE = 2048, 32, 256
GOAL = 5  # minimum speedup over the best peer
FILES = {"plain": {}, "zstd": {"compression": "zstd"}}


def _make_synthetic_complex(rng: np.random.Generator, residue_count: int) -> Any:
    """Return two chains of random residue types with complete side chains, and a ligand."""
    from graphrecord import Field
    from graphrecord.convert.protein import read_graphs
    from graphrecord.convert.protein.names import LETTERS, LIGAND, MOLECULE_TYPES
    from graphrecord.model.atom_layouts import ATOM14

    (helix,) = read_graphs(FIXTURE, lean=True, all_atoms=True)
    residue_names, atom_names = (helix.schema[n].vocabulary for n in ("residue_type", "atom_type"))
    types = rng.integers(20, size=residue_count)
    atom_residue, atom_type = np.array(
        [
            (row, atom_names.index(name))
            for row, code in enumerate(types)
            for name in [*ATOM14.shared_columns, *ATOM14.side_chains.get(residue_names[code], ())]
        ]
    ).T
    pos = generate_random_walk(rng, len(atom_type), 17)
    sequence = "".join(LETTERS[code] for code in types)
    return resize_graph(
        helix,
        {"node": residue_count, "atom": len(pos)},
        backbone=pos[atom_type < 4].reshape(-1, 4, 3),
        residue_type=types,
        sequence=sequence,
        sequence_position=np.arange(residue_count, dtype=np.int32),
        chain=(np.arange(residue_count) >= residue_count // 2).astype(np.int32),
        chain_name=["A", "B"],
        chain_sequence=[sequence] * 2,
        chain_entity=None,
        chain_modifications=None,
        atom_name=None,
        atom_pos=pos,
        atom_type=atom_type,
        atom_residue=atom_residue.astype(np.int32),
    ).replace(
        partner_pos=Field(pos[:30] + 1, "partner"),
        molecule_type=Field(np.full(30, LIGAND), "partner", vocabulary=MOLECULE_TYPES),
        partner_component=Field(np.zeros(30, np.int32), "partner", into="component"),
        component_name=Field(["LIG"], "component"),
    )


def _load_chains(real_directory: Path | None) -> list[Any]:
    from graphrecord import GraphRecordError
    from graphrecord.convert.protein import read_graphs

    if not real_directory:
        rng = np.random.default_rng(0)
        sizes = rng.lognormal(np.log(150), 0.55, 64).astype(int)
        return [_make_synthetic_complex(rng, residue_count) for residue_count in sizes.tolist()]
    entries = {p.name.split(".")[0]: p for p in sorted(real_directory.glob("structures/*"))}
    chains = []
    for path in entries.values():
        with contextlib.suppress(GraphRecordError):  # Some files contain no protein.
            chains += read_graphs(path, lean=True, all_atoms=True, per_chain=True)
    return chains


def _write_chains(real_directory: Path | None, count: int, directory: Path) -> None:
    from graphrecord import Field, Writer

    chains = _load_chains(real_directory)
    for name, options in FILES.items():
        with Writer(directory / f"{name}.tfrecord", **options) as writer:
            for index, chain in enumerate(islice(cycle(chains), count)):
                writer.write(chain.replace(**{TARGET: Field(index)}))


def _read_with_graphrecord(file_name: str, directory: Path, count: int) -> Iterator[int]:
    from graphrecord import GraphDataset
    from graphrecord import transforms as T

    steps = [T.RandomCrop(CROP_SIZE, spatial=True), T.RandomRotate()]
    steps += [T.Atom37(), T.BackboneFrames(), T.ChiAngles()]
    dataset = GraphDataset(
        directory / f"{file_name}.tfrecord",
        fields=["residue_type", TARGET],
        transform=steps,
        shuffle=True,
        batch_size=BATCH_SIZE,
    )
    return consume_forever(dataset, count)


class _BiotiteDataset:
    """A map-style dataset of AtomArrays. Names are encoded as integers once, before the timing."""

    def __init__(self, directory: Path) -> None:
        import biotite.structure as struc

        from graphrecord import Reader
        from graphrecord.model.atom_layouts import ATOM37, CHI_PATH

        self.rng = np.random.default_rng(0)
        reader = Reader(directory / "plain.tfrecord")
        residue_names = np.array(reader.schema["residue_type"].vocabulary)
        atom_names = np.array(reader.schema["atom_type"].vocabulary)
        columns = np.array([[ATOM37.get_column(r, a) for a in atom_names] for r in residue_names])
        self.chi_columns = np.zeros((len(residue_names), 4, 4), np.int64)
        self.has_chi = np.zeros((len(residue_names), 4), bool)
        for code, name in enumerate(residue_names):
            path = [0, 1, *map(ATOM37.labels.index, CHI_PATH.side_chains.get(name, ()))]
            for angle in range(len(path) - 3):
                self.chi_columns[code, angle], self.has_chi[code, angle] = path[angle:][:4], True
        self.structures = []
        for graph in reader:
            atoms = struc.AtomArray(graph.sizes["atom"])
            types = graph["residue_type"][graph["atom_residue"]]
            atoms.coord, atoms.res_id = graph["atom_pos"].copy(), graph["atom_residue"]
            atoms.res_name, atoms.atom_name = residue_names[types], atom_names[graph["atom_type"]]
            atoms.set_annotation("residue_type", types)
            atoms.set_annotation("column", columns[types, graph["atom_type"]])
            self.structures.append(atoms[atoms.column >= 0])

    def __len__(self) -> int:
        return len(self.structures)

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        import biotite.structure as struc
        from scipy.spatial.transform import Rotation

        atoms = self.structures[index]
        alpha_carbons, rows = np.flatnonzero(atoms.column == 1), atoms.res_id
        if len(alpha_carbons) > CROP_SIZE:
            pos = atoms.coord[alpha_carbons]
            distances = struc.distance(pos, pos[self.rng.integers(len(pos))])
            is_kept = np.zeros(len(pos), bool)
            is_kept[distances.argpartition(CROP_SIZE)[:CROP_SIZE]] = True
            atoms = atoms[is_kept[rows]]
            alpha_carbons = np.flatnonzero(atoms.column == 1)
            rows = (is_kept.cumsum() - 1)[atoms.res_id]
        rotation = Rotation.random(rng=self.rng).as_matrix().astype(np.float32)
        types = atoms.residue_type[alpha_carbons]
        pos, mask = np.zeros((len(types), 37, 3), np.float32), np.zeros((len(types), 37), bool)
        pos[rows, atoms.column], mask[rows, atoms.column] = atoms.coord @ rotation.T, True

        x_axis = pos[:, 2] - pos[:, 1]
        z_axis = np.cross(x_axis, pos[:, 0] - pos[:, 1])
        for axis in x_axis, z_axis:
            axis /= np.maximum(np.linalg.norm(axis, axis=1, keepdims=True), 1e-8)

        corners = self.chi_columns[types] + 37 * np.arange(len(types))[:, None, None]
        chi_mask = self.has_chi[types] & mask.take(corners).all(-1)
        chi = np.zeros(chi_mask.shape, np.float32)
        chi[chi_mask] = struc.dihedral(*pos.reshape(-1, 3).take(corners[chi_mask].T, 0))
        return {
            "residue_type": types,
            "atom37_pos": pos,
            "atom37_mask": mask,
            "frame_rotation": np.stack([x_axis, np.cross(z_axis, x_axis), z_axis], -1),
            "frame_translation": pos[:, 1],
            "frame_mask": mask[:, :3].all(1),
            "chi": chi,
            "chi_mask": chi_mask,
            TARGET: np.array([index]),
        }


def _concatenate_items(items: list[dict[str, np.ndarray]]) -> dict[str, Any]:
    import torch

    return {name: torch.from_numpy(np.concatenate([i[name] for i in items])) for name in items[0]}


def _read_with_biotite(worker_count: int, directory: Path, count: int) -> Iterator[int]:
    from torch.utils.data import DataLoader

    loader = DataLoader(
        _BiotiteDataset(directory),
        BATCH_SIZE,
        shuffle=True,
        collate_fn=_concatenate_items,
        num_workers=worker_count,
        persistent_workers=worker_count > 0,
    )
    return consume_forever(loader, count)


def _compare_with_biotite(context: BenchmarkContext) -> Iterator[Measurement]:
    count = max(2 * BATCH_SIZE, int(CHAIN_COUNT * context.scale))
    chain_source = "real chains" if context.real_directory else "synthetic chains"
    directory = context.get_or_create_directory(
        f"all-atom-{chain_source.replace(' ', '-')}-{count}",
        partial(_write_chains, context.real_directory, count),
    )
    peers = {"Biotite, 0 workers": 0, "Biotite, 2 workers": 2}
    create_job = partial(TimedJob, warm_up_amount=4 * BATCH_SIZE)
    jobs = {
        name: create_job(partial(_read_with_graphrecord, name, directory, count), prefetches=True)
        for name in FILES
    } | {
        name: create_job(
            partial(_read_with_biotite, worker_count, directory, count),
            prefetches=worker_count > 0,
            worker_modules=(__name__, "torch", "biotite.structure") if worker_count else (),
        )
        for name, worker_count in peers.items()
    }
    rates = {name: timing.rate for name, timing in time_jobs(jobs, context.timer).items()}
    for file_name in FILES:
        for peer in peers:
            minimum = GOAL if peer == max(peers, key=rates.__getitem__) else None
            label = f"{chain_source}, {file_name} file"
            yield Measurement(label, "graphs/s", rates[file_name], peer, rates[peer], minimum)


def _measure_each_transform(timer: Timer, directory: Path) -> list[Measurement]:
    from graphrecord import transforms as T

    measurements = []
    for residue_count, batch_size in (50, 128), (5000, 2):
        graph = _make_synthetic_complex(np.random.default_rng(0), residue_count)
        crop = partial(T.RandomCrop, residue_count // 2, spatial=True)
        transforms = {
            type(t).__name__: t for t in (T.Atom37(), T.Atom14(), T.BackboneFrames(), T.ChiAngles())
        }
        transforms |= {
            "KNNGraph, dense": T.KNNGraph(48, dense=True),
            "RandomCrop, spatial": crop(),
            "RandomCrop, interface": crop(center="interface"),
            "RandomCrop, ligand": crop(center="ligand"),
            "RandomCrop, partner_radius": crop(partner_radius=5),
        }
        label = f"{residue_count:,} residues"
        measurements += measure_transforms(timer, directory, label, graph, batch_size, transforms)
    return measurements


def run_section(context: BenchmarkContext) -> Iterator[Measurement]:
    yield from _compare_with_biotite(context)
    timer = Timer(context.timer.passes, context.timer.seconds / 3)
    directory = context.get_or_create_directory("all-atom-alone", Path.exists)
    yield from run_in_subprocess(_measure_each_transform, timer, directory)
