"""Two very large graphs in one batch. Each measurement uses a new process."""

import statistics
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..contenders import NATIVE_FILE
from ..measurements import Measurement
from ..memory import start_peak_tracking
from ..processes import run_in_subprocess
from ..runner import BenchmarkContext, list_files, read_sequentially
from ..timing import touch_pages

NODE_COUNT, EDGE_COUNT, FEATURE_COUNT = 1_310_720, 32_721_128, 32


def _generate_arrays(scale: float, seed: int) -> tuple[Any, Any]:
    rng, node_count = np.random.default_rng(seed), max(2, round(NODE_COUNT * scale))
    x = rng.random((node_count, FEATURE_COUNT), np.float32).astype(np.float16)
    return x, rng.integers(node_count, size=(2, max(2, round(EDGE_COUNT * scale))))


def _write_graphs(scale: float, directory: Path) -> None:
    import torch

    from graphrecord import Graph, Writer

    with Writer(directory / NATIVE_FILE) as writer:
        for index in range(2):
            x, edge_index = _generate_arrays(scale, index)
            writer.write(Graph(nodes={"x": x}, edge_index=edge_index))
            tensors = {"x": torch.from_numpy(x), "edge_index": torch.from_numpy(edge_index)}
            torch.save(tensors, directory / f"{index}.pt")


def _time_load(directory: Path, method: str) -> tuple[float, int, int]:
    """Return the duration in seconds, the peak memory in bytes and the batch size in bytes."""
    import torch
    from torch_geometric.data import Batch, Data

    from graphrecord import GraphDataset

    get_peak_bytes, start = start_peak_tracking(), time.perf_counter()
    if method == "graphrecord":
        batch = next(iter(GraphDataset(directory / NATIVE_FILE, shuffle=True, batch_size=2)))
    else:
        loaded = [torch.load(path, mmap="mmap" in method) for path in directory.glob("*.pt")]
        batch = Batch.from_data_list([Data(**tensors) for tensors in loaded])
    touch_pages(batch)
    return (
        time.perf_counter() - start,
        get_peak_bytes(),
        sum(value.nbytes for value in batch.values()),
    )


def _measure_write_memory(scale: float, data_directory: Path) -> tuple[int, int]:
    from graphrecord import Graph, Writer
    from graphrecord.format.index import CHUNK_BYTES

    x, edge_index = _generate_arrays(scale, 0)
    get_peak_bytes = start_peak_tracking()
    with (
        tempfile.TemporaryDirectory(dir=data_directory) as directory,
        Writer(Path(directory, NATIVE_FILE)) as writer,
    ):
        writer.write(Graph(nodes={"x": x}, edge_index=edge_index))
    return get_peak_bytes(), CHUNK_BYTES


def _time_compiled_collate(directory: Path, backend: str) -> float:
    import torch

    from graphrecord import Graph, collate

    @torch.compile(fullgraph=True, backend=backend)
    def forward(graphs: list[dict[str, Any]]) -> tuple[Any, Any]:
        batch = collate([Graph(nodes={"x": g["x"]}, edge_index=g["edge_index"]) for g in graphs])
        return batch["x"], batch["edge_index"]

    first, second = (torch.load(path, mmap=True) for path in directory.glob("*.pt"))
    start = time.perf_counter()
    x, edge_index = forward([first, second])
    seconds = time.perf_counter() - start
    expected_edges = torch.cat([first["edge_index"], second["edge_index"] + len(first["x"])], 1)
    if not (x.equal(torch.cat([first["x"], second["x"]])) and edge_index.equal(expected_edges)):
        raise ValueError("the compiled collate returned an incorrect x or edge_index")
    return seconds


def run_section(context: BenchmarkContext) -> Iterator[Measurement]:
    directory = context.get_or_create_directory(
        f"large-{context.scale:g}", partial(_write_graphs, context.scale)
    )
    for path in list_files(directory):
        read_sequentially(path)
    loads: dict[str, list[Any]] = {"graphrecord": [], "torch.load": [], "torch.load mmap": []}
    for method in [*loads] * context.timer.passes:
        loads[method].append(run_in_subprocess(_time_load, directory, method))
    seconds = {
        method: statistics.median(load[0] for load in samples) for method, samples in loads.items()
    }
    native_seconds, best_method = seconds.pop("graphrecord"), min(seconds, key=seconds.__getitem__)
    yield Measurement(
        "two graphs into a batch",
        "s",
        native_seconds,
        best_method,
        seconds[best_method],
        maximum=0.5,
    )
    peak, batch_bytes = max(load[1:] for load in loads["graphrecord"])
    yield Measurement(
        "peak above the imports", "MB", peak / 1e6, "the batch", batch_bytes / 1e6, maximum=1.25
    )
    added_bytes, chunk_bytes = run_in_subprocess(
        _measure_write_memory, context.scale, context.data_directory
    )
    yield Measurement(
        "added by writing one", "MB", added_bytes / 1e6, "a chunk", chunk_bytes / 1e6, maximum=2
    )
    compile_seconds = run_in_subprocess(_time_compiled_collate, directory, context.compile_backend)
    yield Measurement(
        f"compile ({context.compile_backend}) and collate, checked", "s", compile_seconds
    )
