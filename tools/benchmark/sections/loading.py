"""Batch loading throughput, in graphs per second."""

import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count, islice
from pathlib import Path
from typing import Any

import numpy as np

from .. import report
from ..cases import ATOMPACK, CASES, Case
from ..measurements import Measurement
from ..processes import run_in_subprocess
from ..runner import BenchmarkContext, Result, import_contender
from ..timing import Timer
from ..workloads import ATOMS, Workload

NATIVE_CASE = CASES[0]
# Minimum ratio of dataset batching to each peer's rate, by workload and worker count.
_GOALS = {
    ("molecules", 0): {"arrow": 1, "tf.data": 2.5},
    ("residues", 0): {"arrow": 1.5, "lmdb": 2.5},
    ("dense", 0): {"arrow": 1, "lmdb": 2},
    ("molecules", 2): {"arrow": 5},
    ("residues", 2): {"arrow": 5},
    ("dense", 2): {"arrow": 5},
    ("atoms", 0): {"atompack": 1},
    ("dense-varying", 0): {"lmdb": 1.5},
}
# Copies of each graph per epoch in `measure_overlap`, to amortize epoch startup.
_REPEAT_COUNT = 20
_LOADER_GOAL = 0.6  # Minimum ratio of DataLoader batching to dataset batching.


def evaluate_goals(workload: Workload, results: list[Result]) -> Iterator[Measurement]:
    rates = {result.case.name: result.rate for result in results}
    for case in (result.case for result in results if result.case.is_native):
        goals: dict[str, Any] = {NATIVE_CASE.label: _LOADER_GOAL}
        if case.options["dataset_batches"]:
            is_default = not (workload.transformed or case.options.get("fresh"))
            peer_goals = _GOALS.get((workload.name, case.worker_count), {}) if is_default else {}
            goals = {"arrow": None, "lmdb": None, **peer_goals}
        description = f"{workload.name}, {case.name}"
        peers = {f"{p}/{case.worker_count}": p for p in goals}
        measured_peers = [name for name in peers if name in rates]
        for name in measured_peers:
            yield Measurement(
                description, "graphs/s", rates[case.name], name, rates[name], goals[peers[name]]
            )
        if not measured_peers:
            yield Measurement(description, "graphs/s", rates[case.name])


def _measure_and_print(
    context: BenchmarkContext, workloads: Sequence[Workload], cases: Sequence[Case]
) -> list[Measurement]:
    measurements: list[Measurement] = []
    for workload in workloads:
        results = context.time_loaders(cases, workload, measure_memory=True)
        rows = report.compare_results(workload, results)
        print(f"{report.format_table(workload, rows)}\n", flush=True)
        context.rows.extend(rows)
        measurements += evaluate_goals(workload, results)
    return measurements


def measure_against_peers(context: BenchmarkContext) -> Iterator[Measurement]:
    measurements = _measure_and_print(context, context.workloads, context.cases)
    print(f"{report.LEGEND}\n")
    yield from measurements


def _select_cases(context: BenchmarkContext, worker_count: int, *peers: str) -> list[Case]:
    return [
        c
        for c in context.cases
        if c.label in (NATIVE_CASE.label, *peers) and c.worker_count == worker_count
    ]


def measure_atoms(context: BenchmarkContext) -> Iterator[Measurement]:
    yield from _measure_and_print(
        context,
        [ATOMS.scale_graph_count(context.scale)],
        [*_select_cases(context, 0, "arrow"), ATOMPACK],
    )


def measure_fresh_workers(context: BenchmarkContext) -> Iterator[Measurement]:
    """Restart the workers for each epoch. Each pass consists of whole epochs."""
    cases = [
        replace(c, options={**c.options, "fresh": True})
        for c in _select_cases(context, 2, "arrow", "lmdb")
    ]
    for workload in context.workloads:
        yield from evaluate_goals(
            workload, context.time_loaders(cases, workload, measure_memory=False)
        )


def _measure_wait_percentage(workload: Workload, directory: Path, timer: Timer) -> float:
    """Return the percentage of time spent waiting for batches.

    Each step sleeps, as when waiting for a GPU, for the time that loading one batch takes.
    """
    long_epoch = np.tile(np.arange(workload.graph_count), _REPEAT_COUNT)
    loader = import_contender("native").create_loader(
        workload, directory, 0, True, indices=long_epoch
    )
    batches = (1 for _ in count() for _ in loader)
    step_seconds, wait_fractions = 1 / statistics.median(timer.measure_rates(batches)), []
    for _ in range(timer.passes + 1):
        start, sleep_seconds = time.perf_counter(), 0.0
        while (now := time.perf_counter()) < start + timer.seconds or not sleep_seconds:
            time.sleep(step_seconds)
            sleep_seconds += time.perf_counter() - now
            next(batches)
        wait_fractions.append(1 - sleep_seconds / (now - start))
    return 100 * statistics.median(wait_fractions[1:])


def measure_overlap(context: BenchmarkContext) -> Iterator[Measurement]:
    for workload in context.workloads:
        directory = context.prepare_dataset(workload, "native")
        wait_percentage = run_in_subprocess(
            _measure_wait_percentage, workload, directory, context.timer
        )
        yield Measurement(f"{workload.name}, waiting for batches", "%", wait_percentage, maximum=10)


def measure_shapes(context: BenchmarkContext) -> Iterator[Measurement]:
    """Measure graph shapes that the reader was not tuned for."""
    yield from _measure_and_print(context, context.shapes, _select_cases(context, 0, "lmdb"))


def measure_transform(context: BenchmarkContext) -> Iterator[Measurement]:
    for workload in (replace(workload, transformed=True) for workload in context.workloads):
        yield from evaluate_goals(
            workload,
            context.time_loaders(_select_cases(context, 0, "lmdb"), workload, measure_memory=False),
        )


def _make_option_variants(workload: Workload) -> dict[str, dict[str, Any]]:
    samples = list(islice(workload.iter_samples(), 2 if workload.dense else 256))
    node_count = (
        sum(len(sample.nodes["x"]) for sample in samples) * workload.batch_size // len(samples)
    )
    # Excluding one small field saves little work, so this measures the option's overhead.
    excluded_field = "x" if workload.dense else "pos"
    variants: dict[str, dict[str, Any]] = {
        "max_nodes": {"batch_size": None, "max_nodes": node_count},
        "fields": {"fields": [name for name in samples[0].get_arrays() if name != excluded_field]},
    }
    if not workload.dense:  # PyG batches do not support pair fields.
        edge_count = sum(len(s.edges["edge_attr"]) for s in samples) * workload.batch_size
        variants["max_edges"] = {"batch_size": None, "max_edges": edge_count // len(samples)}
        variants["pyg"] = {"output": "pyg"}
    return variants


def measure_options(context: BenchmarkContext) -> Iterator[Measurement]:
    for workload in context.workloads:
        cases = [
            replace(NATIVE_CASE, label=label, options={**NATIVE_CASE.options, **extra})
            for label, extra in _make_option_variants(workload).items()
        ]
        default_result, *results = context.time_loaders(
            [NATIVE_CASE, *cases], workload, measure_memory=False
        )
        for result in results:
            description = f"{workload.name}, {result.case.label}"
            yield Measurement(
                description,
                "graphs/s",
                result.rate,
                "our default",
                default_result.rate,
                minimum=0.8,
            )
