"""The seeded graphs that every contender stores and reads."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Arrays = dict[str, NDArray[Any]]

# The target field holds the graph's index, which identifies the graphs that a loader yields.
TARGET = "y"


@dataclass
class Sample:
    """One graph as NumPy arrays, grouped by the set that their leading axes index."""

    nodes: Arrays
    edge_index: NDArray[np.int64] | None = None
    edges: Arrays = field(default_factory=dict)
    pairs: Arrays = field(default_factory=dict)
    context: dict[str, Any] = field(default_factory=dict)

    def get_arrays(self) -> Arrays:
        index = {} if self.edge_index is None else {"edge_index": self.edge_index}
        return self.nodes | index | self.edges | self.pairs | self.context


class Column(NamedTuple):
    """The dtype and shape that decode a field's bytes; -1 marks the variable-length axis."""

    dtype: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Workload:
    name: str
    graph_count: int
    batch_size: int
    generate_sample: Callable[[np.random.Generator], Sample]
    padded: bool = False  # dense graphs of varying size
    transformed: bool = False  # every contender applies `centre_features` to each graph's `x`

    def scale_graph_count(self, scale: float) -> "Workload":
        return replace(self, graph_count=max(2, round(self.graph_count * scale)))

    def iter_samples(self) -> Iterator[Sample]:
        rng = np.random.default_rng(0)
        for index in range(self.graph_count):
            sample = self.generate_sample(rng)
            sample.context[TARGET] = np.array([index], np.float32)
            yield sample

    @cached_property
    def dense(self) -> bool:
        """Whether the graphs have pair fields. Peers stack or pad such graphs."""
        return bool(next(self.iter_samples()).pairs)

    @cached_property
    def columns(self) -> dict[str, Column]:
        sample = next(self.iter_samples())
        columns = {}
        for name, array in sample.get_arrays().items():
            shape = list(array.shape)
            if not self.dense and name not in sample.context:
                shape[1 if name == "edge_index" else 0] = -1
            columns[name] = Column(array.dtype.name, tuple(shape))
        return columns


def centre_features(features: NDArray[Any]) -> NDArray[Any]:
    return features - features.mean(0)


def _generate_floats(rng: np.random.Generator, *shape: int) -> NDArray[np.float32]:
    return rng.random(shape, dtype=np.float32)


def _sample_size(rng: np.random.Generator, mean: int, spread: float, minimum: int) -> int:
    """Sample a log-normal size: most graphs are below the mean, and a few are far above it."""
    return max(minimum, round(mean * rng.lognormal(-(spread**2) / 2, spread)))


def _generate_molecule(rng: np.random.Generator, atom_count: int | None = None) -> Sample:
    """25 atoms and 4 kB on average."""
    atom_count = atom_count or _sample_size(rng, mean=25, spread=0.35, minimum=2)
    edge_count = 2 * round(1.08 * atom_count)
    return Sample(
        nodes={
            "x": _generate_floats(rng, atom_count, 16),
            "pos": _generate_floats(rng, atom_count, 3),
        },
        edge_index=rng.integers(atom_count, size=(2, edge_count)),
        edges={"edge_attr": _generate_floats(rng, edge_count, 6)},
    )


def _generate_atoms(rng: np.random.Generator) -> Sample:
    """64 atoms and 1.6 kB on average, like force field training data. The target is the energy."""
    atom_count = _sample_size(rng, mean=64, spread=0.35, minimum=2)
    atomic_numbers = rng.integers(1, 84, atom_count, np.uint8)
    return Sample(
        {
            "pos": _generate_floats(rng, atom_count, 3),
            "z": atomic_numbers,
            "forces": _generate_floats(rng, atom_count, 3),
        }
    )


def _generate_residue_graph(rng: np.random.Generator) -> Sample:
    """280 residues with 30 neighbours each and 0.7 MB on average."""
    neighbour_count = 30
    residue_count = _sample_size(rng, mean=280, spread=0.55, minimum=neighbour_count + 1)
    targets = np.repeat(np.arange(residue_count), neighbour_count)
    return Sample(
        nodes={
            "x": _generate_floats(rng, residue_count, 21),
            "pos": _generate_floats(rng, residue_count, 3),
        },
        edge_index=np.stack([rng.integers(residue_count, size=len(targets)), targets]),
        edges={"edge_attr": _generate_floats(rng, len(targets), 16)},
    )


def _generate_dense_graph(rng: np.random.Generator, atom_count: int = 876) -> Sample:
    """876 atoms with all their pairs: 12.5 MB."""
    return Sample(
        nodes={"x": _generate_floats(rng, atom_count, 63)},
        pairs={
            "adj": _generate_floats(rng, atom_count, atom_count),
            "pair_attr": _generate_floats(rng, atom_count, atom_count, 3),
        },
    )


def _generate_many_field_molecule(rng: np.random.Generator) -> Sample:
    """A molecule with 30 fields, its target included."""
    sample = _generate_molecule(rng)
    atom_count, edge_count = len(sample.nodes["x"]), len(sample.edges["edge_attr"])
    sample.nodes |= {f"atom_{n}": _generate_floats(rng, atom_count, 2) for n in range(10)}
    sample.edges |= {f"bond_{n}": _generate_floats(rng, edge_count) for n in range(8)}
    sample.context |= {f"property_{n}": _generate_floats(rng, 1) for n in range(7)}
    return sample


def _generate_string_molecule(rng: np.random.Generator) -> Sample:
    sample = _generate_molecule(rng)
    smiles = "C(=O)N" * int(rng.integers(1, 20))
    sample.context |= {"id": f"molécule-{rng.integers(10**9)}", "smiles": smiles}
    return sample


def _generate_with_random_size(
    generate: Callable[[np.random.Generator, int], Sample],
    min_size: int,
    max_size: int,
    rng: np.random.Generator,
) -> Sample:
    return generate(rng, round(min_size * (max_size / min_size) ** rng.random()))


# Each holds 200 to 400 MB, well beyond a CPU cache.
WORKLOADS = (
    Workload("molecules", graph_count=51_200, batch_size=256, generate_sample=_generate_molecule),
    Workload("residues", graph_count=512, batch_size=32, generate_sample=_generate_residue_graph),
    Workload("dense", graph_count=32, batch_size=2, generate_sample=_generate_dense_graph),
)

ATOMS = Workload("atoms", graph_count=102_400, batch_size=256, generate_sample=_generate_atoms)

# Shapes that the reader was not tuned for.
SHAPES = (
    Workload("batch-of-1", 4_096, 1, _generate_molecule),
    Workload("30-fields", 4_096, 256, _generate_many_field_molecule),
    Workload("text", 8_192, 256, _generate_string_molecule),
    Workload(
        "hundredfold", 2_048, 32, partial(_generate_with_random_size, _generate_molecule, 20, 2_000)
    ),
    Workload(
        "dense-varying",
        256,
        8,
        partial(_generate_with_random_size, _generate_dense_graph, 50, 400),
        padded=True,
    ),
)
