"""The benchmark runs, compares equivalent cases, and detects lost or duplicated graphs."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tools.benchmark.cases import CASES, DEFAULT_CASES
from tools.benchmark.measurements import Measurement
from tools.benchmark.report import compare_results
from tools.benchmark.runner import Result
from tools.benchmark.sections import SECTIONS
from tools.benchmark.sections.loading import evaluate_goals
from tools.benchmark.timing import DeliveryError, consume_epoch
from tools.benchmark.workloads import WORKLOADS


def run_benchmark(*arguments):
    return subprocess.run(
        [sys.executable, "-m", "tools.benchmark", *map(str, arguments)],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )


def test_every_section_reports_metrics(shared_data, tmp_path):
    json_path, chart_path = tmp_path / "figures.json", tmp_path / "chart.svg"
    process = run_benchmark(
        *(*SECTIONS, "crc", "-w", "molecules", "text", "dense-varying"),
        *("--scale", 0.006, "--passes", 1, "--seconds", 0.001, "--compile-backend", "eager"),
        *("--real", shared_data, "--data", tmp_path, "--json", json_path, "--start-method", "fork"),
    )
    assert process.returncode == 0, process.stderr
    result = json.loads(json_path.read_text())
    rows = [f"{r['case']}/{r['workers']}" for r in result["rows"] if r["workload"] == "molecules"]
    assert rows == [case.name for case in DEFAULT_CASES]
    assert set(result["crc_bytes_per_second"]) == {"fastcrc", "crcmod"}
    for name in SECTIONS:
        assert result["sections"][name], name
        assert all(figure["label"] in process.stdout for figure in result["sections"][name])

    assert run_benchmark("--from-json", json_path, "--chart", chart_path).returncode == 0
    assert f">{result['rows'][0]['graphs_per_second']:,.0f}<" in chart_path.read_text()


def test_non_default_cases_run_when_selected(tmp_path):
    # Select each peer's case with workers, if it has one.
    cases = {case.label: case for case in CASES if case not in DEFAULT_CASES}
    case_names = [case.name for case in cases.values()]
    process = run_benchmark(
        *("loading", "-w", "molecules", "-c", *case_names, "--data", tmp_path),
        *("--scale", 0.006, "--passes", 1, "--seconds", 0.001, "--start-method", "fork"),
    )
    assert process.returncode == 0, process.stderr
    assert all(f"\n{label} " in process.stdout for label in cases)


def test_workers_start_from_a_fork_server_by_default(tmp_path):
    process = run_benchmark(
        *("loading", "-w", "molecules", "-c", "graphrecord-dataset/2", "--data", tmp_path),
        *("--scale", 0.006, "--passes", 1, "--seconds", 0.001),
    )
    assert process.returncode == 0, process.stderr
    assert "\ngraphrecord-dataset " in process.stdout


def test_zstd_section_reports_missing_real_files():
    assert "needs --real DIR" in run_benchmark("zstd").stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--cases", "lmbd"], "no case matches 'lmbd'"), (["loadin"], "no section 'loadin'")],
)
def test_unknown_case_or_section_is_rejected(arguments, message):
    process = run_benchmark(*arguments)
    assert process.returncode == 2
    assert message in process.stderr


@pytest.mark.parametrize(
    ("figure", "met"),
    [
        (Measurement("rate", "1/s", 20, "peer", 10, minimum=2), True),
        (Measurement("rate", "1/s", 19, "peer", 10, minimum=2), False),
        (Measurement("time", "s", 3, "peer", 10, maximum=0.5), True),
        (Measurement("time", "s", 0.6, maximum=0.5), False),
        (Measurement("time", "s", 0.6), None),
    ],
)
def test_goal_applies_to_ratio_or_to_value_without_peer(figure, met):
    assert figure.met is met
    assert ("MISSED" in str(figure)) == (met is False)


def test_goals_are_per_workload():
    rates = {"graphrecord-dataset/0": 900, "graphrecord-loader/0": 500}
    rates |= {"arrow/0": 800, "lmdb/0": 300, "tf.data/0": 500}
    results = [Result(case, [rates[case.name]], 0) for case in CASES if case.name in rates]
    molecules, residues = (
        [(f.peer, f.minimum, f.met) for f in evaluate_goals(workload, results) if f.minimum]
        for workload in WORKLOADS[:2]
    )
    loader = ("graphrecord-dataset/0", 0.6, False)
    assert molecules == [("arrow/0", 1, True), ("tf.data/0", 2.5, False), loader]
    assert residues == [("arrow/0", 1.5, False), ("lmdb/0", 2.5, True), loader]


@pytest.mark.parametrize("numbers", [[], [0, 1], [0, 1, 1], [0, 1, 3], [0, 1, 2, 2]])
def test_lost_or_duplicated_graphs_are_rejected(numbers):
    batches = [{"y": np.array([number], np.float32)} for number in numbers]
    with pytest.raises(DeliveryError, match=f"gave {len(numbers)} graphs"):
        list(consume_epoch(batches, graph_count=3))


def test_best_peer_is_disk_backed_with_same_worker_count():
    rates = {
        "graphrecord-dataset/0": 600,
        "lmdb/0": 100,
        "tfrecord/0": 200,
        "tf.data/0": 400,
        "graphrecord-dataset/2": 800,
        "lmdb/2": 50,
    }
    cases = {case.name: case for case in CASES}
    results = [Result(cases[name], [1, rate, 9999], 0) for name, rate in rates.items()]
    graphrecord_rows = [
        row for row in compare_results(WORKLOADS[0], results) if row.case == "graphrecord-dataset"
    ]
    assert [(row.best_peer, row.to_best_peer, row.to_tf_data) for row in graphrecord_rows] == [
        ("tfrecord", 3, 1.5),
        ("lmdb", 16, 2),
    ]
