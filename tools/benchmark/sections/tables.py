"""`Reader.table()`, joins by id, and variants of one structure, against Arrow and Lance.

Times include opening the files. Each is the best of the passes, in a new process with a warm cache.
"""

import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..measurements import Measurement
from ..memory import start_peak_tracking
from ..processes import run_in_subprocess
from ..runner import BenchmarkContext, list_files, read_sequentially
from ..timing import Timer, consume_forever, touch_pages
from ..workloads import Workload

GRAPH_COUNT = 1_000_000
WORKLOAD_FRACTION = 0.5  # of each workload, for joined batches
EMBEDDING_WIDTHS = {"molecules": 64, "residues": 1280}  # float16 values per node
RESIDUE_COUNT = 56

Job = Callable[[Path], object]


def _generate_columns(row_count: int) -> dict[str, Any]:
    rng = np.random.default_rng(0)
    return {
        "id": [f"AF-{index:09X}-F1" for index in rng.permutation(row_count).tolist()],
        "cluster": rng.integers(row_count // 10 + 1, size=row_count),
        "resolution": rng.random(row_count, np.float32),
        "y": np.arange(row_count, dtype=np.float32),
    }


def _write_rows(path: Path, columns: dict[str, Any]) -> None:
    """Write one tiny graph per row, skipping Graph's validation, which would dominate the time."""
    from graphrecord import Graph, Writer
    from graphrecord.model.graph import unchecked_graph

    first = Graph(context={name: column[0] for name, column in columns.items()}, num_nodes=1)
    with Writer(path, shard_bytes=1 << 26) as writer:
        for row in zip(*columns.values(), strict=True):
            writer.write(
                unchecked_graph(first.schema, first.sizes, dict(zip(columns, row, strict=True)))
            )


def _write_tables(row_count: int, directory: Path) -> None:
    import lance
    import pyarrow as pa
    from pyarrow import csv, feather

    from graphrecord import Graph, Writer

    columns, rng = _generate_columns(row_count), np.random.default_rng(1)
    order = rng.permutation(row_count)
    same = {"id": columns["id"], "label": columns["y"]}
    shuffled = {"id": [columns["id"][k] for k in order.tolist()], "label": columns["y"][order]}
    for name, table_columns in ("main", columns), ("same", same), ("shuffled", shuffled):
        _write_rows(directory / f"{name}.tfrecord", table_columns)
        feather.write_feather(pa.table(table_columns), directory / f"{name}.arrow", "uncompressed")
    lance.write_dataset(pa.table(columns), directory / "main.lance")
    csv.write_csv(
        pa.table(shuffled), directory / "shuffled.csv", csv.WriteOptions(quoting_style="none")
    )
    with Writer(directory / "wild_type.tfrecord") as writer:
        backbone = rng.random((RESIDUE_COUNT, 4, 3), np.float32)
        writer.write(Graph(nodes={"backbone": backbone}, context={"id": "1pga"}))
    rows = (
        f"1pga,V{n % RESIDUE_COUNT}T:D{n % 53}N,{n / row_count:.6f}\n" for n in range(row_count)
    )
    (directory / "variants.csv").write_text("id,mutation,fitness\n" + "".join(rows))


def _read_arrow(path: Path) -> Any:
    import pyarrow as pa

    return pa.ipc.open_file(pa.memory_map(str(path))).read_all()


def _convert_to_arrays(table: Any) -> dict[str, Any]:
    return {name: table[name].to_numpy() for name in table.column_names}


def _load_native_table(directory: Path) -> object:
    from graphrecord import Reader

    return Reader(directory / "main.tfrecord").table()


def _load_arrow_table(directory: Path) -> object:
    return _convert_to_arrays(_read_arrow(directory / "main.arrow"))


def _load_lance_table(directory: Path) -> object:
    import lance

    return _convert_to_arrays(lance.dataset(directory / "main.lance").to_table())


def _join_with_graphrecord(side: str | None, directory: Path) -> object:
    from graphrecord import Reader

    return Reader(directory / "main.tfrecord", join=side and directory / side)


def _join_with_arrow(side: str, directory: Path) -> object:
    """Look up each graph's row in `side`, without checking for missing or duplicate keys."""
    from pyarrow import compute, csv

    path = directory / side.replace("tfrecord", "arrow")
    side_table = csv.read_csv(path) if path.suffix == ".csv" else _read_arrow(path)
    return compute.index_in(_read_arrow(directory / "main.arrow")["id"], side_table["id"])


def _load_first_variant_batch(directory: Path) -> None:
    from graphrecord import GraphDataset, Join

    variants = Join(directory / "variants.csv", repeat=True)
    dataset = GraphDataset(
        directory / "wild_type.tfrecord", join=variants, shuffle=True, batch_size=256
    )
    touch_pages(next(iter(dataset)))


def _measure_job(job: Job, directory: Path) -> tuple[float, int]:
    """Return the duration in seconds and the peak bytes of `job`, excluding imports."""
    import lance  # noqa: F401
    import pandas  # noqa: F401  Arrow imports it on first use.
    from pyarrow import compute, csv  # noqa: F401

    from graphrecord import GraphDataset  # noqa: F401

    get_peak_bytes, start = start_peak_tracking(), time.perf_counter()
    job(directory)
    return time.perf_counter() - start, get_peak_bytes()


def _write_join_files(workload: Workload, directory: Path) -> None:
    from graphrecord import Field, Graph, Writer

    graphs = [
        Graph(**vars(sample)).replace(id=Field(f"graph-{index}"))
        for index, sample in enumerate(workload.iter_samples())
    ]
    width = EMBEDDING_WIDTHS[workload.name]
    with (
        Writer(directory / "main") as main,
        Writer(directory / "with_side") as with_side,
        Writer(directory / "with_table") as with_table,
    ):
        for graph in graphs:
            main.write(graph)
            with_side.write(
                graph.replace(emb=Field(np.ones((graph.num_nodes, width), "f2"), "node"))
            )
            with_table.write(graph.replace(label=Field(0.5)))
    with Writer(directory / "side") as side:
        for graph in graphs[::-1]:
            embedding = np.ones((graph.num_nodes, width), "f2")
            side.write(Graph(nodes={"emb": embedding}, context={"id": graph["id"]}))
    (directory / "table").write_text(
        "id,label\n" + "".join(f"{g['id']},0.5\n" for g in graphs[::-1])
    )


def _measure_batch_rates(
    workload: Workload, directory: Path, side: str, timer: Timer
) -> list[float]:
    """Return the rates with a join and from one pre-joined file, timed in alternating passes."""
    from graphrecord import GraphDataset

    create_dataset = partial(GraphDataset, shuffle=True, batch_size=workload.batch_size)
    datasets = (
        create_dataset(directory / "main", join=directory / side),
        create_dataset(directory / f"with_{side}"),
    )
    streams = [consume_forever(dataset, workload.graph_count) for dataset in datasets]

    def measure_rate(stream: Iterator[int]) -> float:
        for path in list_files(directory):  # Some virtual machines evict idle cached pages.
            read_sequentially(path)
        return timer.measure_rate(stream)

    pass_rates = [list(map(measure_rate, streams)) for _ in range(1 + timer.passes)]
    return [statistics.median(rates) for rates in zip(*pass_rates[1:], strict=True)]


def _measure_open_times(context: BenchmarkContext) -> Iterator[Measurement]:
    row_count = max(10, round(GRAPH_COUNT * context.scale))
    directory = context.get_or_create_directory(
        f"tables-{row_count}", partial(_write_tables, row_count)
    )
    millions = max(1, row_count / GRAPH_COUNT)

    def measure_best(job: Job) -> tuple[float, int]:
        return min(
            run_in_subprocess(_measure_job, job, directory) for _ in range(context.timer.passes)
        )

    label, (seconds, _) = f"table() of {row_count:,}", measure_best(_load_native_table)
    yield Measurement(label, "s", seconds, maximum=millions)
    for peer, job in ("Arrow", _load_arrow_table), ("Lance", _load_lance_table):
        yield Measurement(label, "s", seconds, peer, measure_best(job)[0])
    seconds, baseline_peak = measure_best(partial(_join_with_graphrecord, None))
    yield Measurement("opening without a join", "s", seconds)
    yield Measurement("opening without a join, peak", "B/graph", baseline_peak / row_count)
    for side in "same.tfrecord", "shuffled.tfrecord", "shuffled.csv":
        label = f"joining {side}"
        (seconds, peak) = measure_best(partial(_join_with_graphrecord, side))
        yield Measurement(label, "s", seconds, maximum=2 * millions)
        yield Measurement(
            label, "s", seconds, "Arrow", measure_best(partial(_join_with_arrow, side))[0]
        )
        # No goal for CSV, whose cells are Python strings during parsing.
        goal = None if side.endswith(".csv") else 100
        yield Measurement(
            f"{label}, added peak", "B/graph", (peak - baseline_peak) / row_count, maximum=goal
        )
    seconds, _ = measure_best(_load_first_variant_batch)
    yield Measurement(f"{row_count:,} variants, first batch", "s", seconds, maximum=2 * millions)


def run_section(context: BenchmarkContext) -> Iterator[Measurement]:
    yield from _measure_open_times(context)
    for workload in (
        full.scale_graph_count(WORKLOAD_FRACTION)
        for full in context.workloads
        if full.name in EMBEDDING_WIDTHS
    ):
        name = f"joined-{workload.name}-{workload.graph_count}"
        directory = context.get_or_create_directory(name, partial(_write_join_files, workload))
        for side in "side", "table":
            joined_rate, single_file_rate = run_in_subprocess(
                _measure_batch_rates, workload, directory, side, context.timer
            )
            label = f"{workload.name} joined with a {side}".replace("side", "side file")
            yield Measurement(
                label, "graphs/s", joined_rate, "one file", single_file_rate, minimum=0.8
            )
