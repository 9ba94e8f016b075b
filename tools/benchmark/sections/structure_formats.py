"""Size and single-threaded decode rate of compressed files, beside the structure file formats.

The peers store the same chains, one file each, with only the columns of the atom table that a lean
graph also holds. They decode from memory, and only as far as arrays of coordinates.
"""

import gzip
import io
import math
import pickle
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..measurements import Measurement
from ..processes import TimedJob, time_jobs
from ..runner import BenchmarkContext

CONVERTED_FILE, PLAIN_FILE, ZSTD_FILE = "converted.tfrecord", "plain.tfrecord", "zstd.tfrecord"
PEER_FILE = "peers.pickle"


class Dataset(NamedTuple):
    label: str
    pattern: str  # of the inputs in the directory of real files
    options: dict[str, Any]  # for `convert_files`
    copy_count: int  # at scale 1, so that an epoch has many batches
    batch_size: int = 32
    max_node_bytes: float | None = None  # the goal; only these datasets have peers
    min_node_count: int = 0


LEAN = {"lean": True, "per_chain": True}
ALL_ATOMS = LEAN | {"all_atoms": True}
DATASETS = (
    Dataset("lean", "structures/*", LEAN, 100, max_node_bytes=25),
    Dataset("lean-all-atoms", "structures/*", ALL_ATOMS, 50, max_node_bytes=60),
    Dataset("long", "structures/*", LEAN, 100, max_node_bytes=25, min_node_count=150),
    Dataset("long-all-atoms", "structures/*", ALL_ATOMS, 50, max_node_bytes=60, min_node_count=150),
    Dataset("residue-graphs", "structures/*", {"per_chain": True}, 8),
    Dataset("molecules", "graphs/MUTAG", {}, 100, batch_size=256),
)


def _build_atom_array(graph: Any) -> Any:
    """Return the chain in `graph` as a Biotite AtomArray."""
    from biotite.structure import AtomArray

    def get_words(name: str, codes: Any) -> Any:
        return np.array(graph.schema[name].vocabulary)[codes]

    if "atom_pos" in graph:
        residues, names = graph["atom_residue"], get_words("atom_type", graph["atom_type"])
        coordinates, b_factors = graph["atom_pos"], graph["atom_b_factor"]
    else:
        residues, columns = graph["backbone_mask"].nonzero()
        names = get_words("backbone", columns)
        coordinates, b_factors = graph["backbone"][residues, columns], graph["b_factor"][residues]
    atoms = AtomArray(len(residues))
    atoms.coord, atoms.atom_name = coordinates, np.where(names == "other", "X", names)
    atoms.element, atoms.chain_id[:] = atoms.atom_name.astype("U1"), "A"
    atoms.res_id = residues + 1
    atoms.res_name = get_words("residue_type", graph["residue_type"][residues])
    atoms.set_annotation("b_factor", b_factors.astype(float).round(2))
    return atoms


def _encode_mmcif(atoms: Any) -> bytes:
    from biotite.structure.io import pdbx

    pdbx.set_structure(file := pdbx.CIFFile(), atoms)
    return gzip.compress(file.serialize().encode())


def _decode_mmcif(data: bytes) -> Any:
    import gemmi

    return gemmi.FlatStructure(gemmi.read_structure_string(gzip.decompress(data))).pos


def _encode_binary_cif(atoms: Any) -> bytes:
    from biotite.structure.io import pdbx

    pdbx.set_structure(file := pdbx.BinaryCIFFile(), atoms)
    pdbx.compress(file).write(stream := io.BytesIO())
    return gzip.compress(stream.getvalue())


def _decode_binary_cif(data: bytes) -> Any:
    from biotite.structure.io import pdbx

    table = pdbx.BinaryCIFFile.read(io.BytesIO(gzip.decompress(data))).block["atom_site"]
    return np.stack([table[f"Cartn_{axis}"].as_array() for axis in "xyz"], 1)


def _encode_foldcomp(atoms: Any) -> Any:
    import foldcomp
    from biotite.structure.io.pdb import PDBFile

    (file := PDBFile()).set_structure(atoms)
    return foldcomp.compress("chain", "\n".join(file.lines))


def _decode_foldcomp(data: bytes) -> Any:
    import foldcomp

    return np.array(foldcomp.get_data(data)["coordinates"])


PEERS: dict[str, tuple[Callable[[Any], bytes], Callable[[bytes], Any]]] = {
    "BinaryCIF, gzip": (_encode_binary_cif, _decode_binary_cif),
    "mmCIF, gzip": (_encode_mmcif, _decode_mmcif),
    "Foldcomp, lossy": (_encode_foldcomp, _decode_foldcomp),
}


def _write_files(dataset: Dataset, real_directory: Path, scale: float, directory: Path) -> None:
    from graphrecord import Reader, Writer, convert_files

    # Deduplicate entries that are present in several file formats.
    inputs = {
        path.name.split(".")[0]: path for path in sorted(real_directory.glob(dataset.pattern))
    }
    converted = directory / CONVERTED_FILE
    convert_files(list(inputs.values()), converted, skip_bad=True, workers=1, **dataset.options)
    graphs = [graph for graph in Reader(converted) if graph.num_nodes >= dataset.min_node_count]
    if dataset.max_node_bytes:
        # Foldcomp cannot store a residue that lacks a backbone atom.
        graphs = [graph for graph in graphs if graph["backbone_mask"].all()]
        chains = [(graph.sizes["node"], _build_atom_array(graph)) for graph in graphs]
        peer_files = {
            name: [(residue_count, encode_chain(atoms)) for residue_count, atoms in chains]
            for name, (encode_chain, _) in PEERS.items()
        }
        (directory / PEER_FILE).write_bytes(pickle.dumps(peer_files))
    for name, compression in (PLAIN_FILE, None), (ZSTD_FILE, "zstd"):
        with Writer(directory / name, compression) as writer:
            for graph in graphs * math.ceil(dataset.copy_count * scale):
                writer.write(graph)


def _load_peer_files(directory: Path) -> Any:
    """Return each peer's list of (residue count, file content)."""
    return pickle.loads((directory / PEER_FILE).read_bytes())


def _decode_with_peer(directory: Path, name: str) -> Iterator[int]:
    files, (_, decode_chain) = _load_peer_files(directory)[name], PEERS[name]
    while True:
        for residue_count, data in files:
            decode_chain(data)
            yield residue_count


def _read_nodes(path: Path, batch_size: int) -> Iterator[int]:
    from graphrecord import GraphDataset

    dataset = GraphDataset(path, shuffle=True, batch_size=batch_size, num_threads=1)
    while True:
        for batch in dataset:
            yield int(batch["ptr"][-1])


def run_section(context: BenchmarkContext) -> Iterator[Measurement]:
    from graphrecord import Reader

    if not context.real_directory:
        print("Not measured: it needs --real DIR, with graphs/MUTAG and structures in DIR.")
        return
    for dataset in DATASETS:
        directory = context.get_or_create_directory(
            f"formats-{dataset.label}",
            partial(_write_files, dataset, context.real_directory, context.scale),
        )
        node_counts = Reader(directory / ZSTD_FILE).table()["num_nodes"]
        paths = {"zstd": directory / ZSTD_FILE, "uncompressed": directory / PLAIN_FILE}
        node_bytes = {
            name: path.stat().st_size / int(node_counts.sum()) for name, path in paths.items()
        }
        jobs = {
            name: TimedJob(partial(_read_nodes, path, dataset.batch_size), prefetches=True)
            for name, path in paths.items()
        }
        if dataset.max_node_bytes:
            for name, files in _load_peer_files(directory).items():
                residue_counts, contents = zip(*files, strict=True)
                node_bytes[name] = sum(map(len, contents)) / sum(residue_counts)
                jobs[name] = TimedJob(partial(_decode_with_peer, directory, name))
        rates = {name: timing.rate for name, timing in time_jobs(jobs, context.timer).items()}
        size, rate, label = node_bytes.pop("zstd"), rates.pop("zstd"), dataset.label
        yield Measurement(f"{label}, mean graph", "nodes", float(node_counts.mean()))
        yield Measurement(f"{label}, size", "B/node", size, maximum=dataset.max_node_bytes)
        for name, peer_size in node_bytes.items():
            yield Measurement(f"{label}, size", "B/node", size, name, peer_size)
        for name, peer_rate in rates.items():
            yield Measurement(f"{label}, decoding", "nodes/s", rate, name, peer_rate)
