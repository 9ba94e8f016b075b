"""graphrecord-inspect on native files, external Example files and other payloads."""

import json
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from graphrecord import Field, Graph, RecordWriter, Writer
from graphrecord.commands.inspect import main
from graphrecord.format.example_pb2 import SequenceExample

CONTROL_CHARACTERS = "\x1b[31m\n\x9b\u202e"


def write_graphs(path, graphs):
    with Writer(path) as writer:
        for graph in graphs:
            writer.write(graph)
    return str(path)


def write_payloads(path, payloads, compression=None):
    with RecordWriter(path, compression) as writer:
        for payload in payloads:
            writer.write(payload)
    return str(path)


@pytest.fixture
def inspect_json(capsys):
    def run_inspect(*arguments):
        assert main(list(arguments)) == 0
        assert capsys.readouterr().out
        assert main([*arguments, "--json"]) == 0
        return json.loads(capsys.readouterr().out, parse_constant=pytest.fail)

    return run_inspect


@pytest.fixture
def chains_path(tmp_path):
    graphs = [
        Graph(
            nodes={"x": Field(np.arange(n) / 4, unit="m")},
            edge_index=np.stack([np.arange(n - 1), np.arange(1, n)]),
            context={"id": f"chain {n}"},
        )
        for n in (2, 3, 3, 50)
    ]
    return write_graphs(tmp_path / "chains.tfrecord", graphs)


def test_json_report_has_counts_schema_histograms_and_values(chains_path, inspect_json, tmp_path):
    report = inspect_json(chains_path, "--record", "-1")
    assert (report["records"], report["content"]) == (4, "graphrecord")
    assert report["bytes"] == (tmp_path / "chains.tfrecord").stat().st_size
    assert {spec["name"]: spec["unit"] for spec in report["schema"]}["x"] == "m"
    nodes = report["sizes"]["node"]
    assert [nodes[key] for key in ("total", "min", "median", "max")] == [58, 2, 3, 50]
    for bucket in nodes["histogram"]:
        assert bucket["records"] == sum(bucket["from"] <= n <= bucket["to"] for n in (2, 3, 3, 50))
    assert sum(bucket["records"] for bucket in nodes["histogram"]) == 4
    assert report["sizes"]["edge"]["total"] == 54
    x = report["record"]["fields"]["x"]
    assert (x["shape"], x["values"], x["complete"]) == ([50], [n / 4 for n in range(12)], False)
    x = inspect_json(chains_path, "--record", "3", "--full")["record"]["fields"]["x"]
    assert (x["values"], x["complete"]) == ([n / 4 for n in range(50)], True)


def test_text_report(chains_path, capsys):
    assert main([chains_path]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "node: 58 in all; per record min 2, median 3, max 50" in lines
    assert {"x float64[node] in m", "2 to 6 3 " + "#" * 40, "x float64[2] 0.0 0.25"} <= set(lines)


@pytest.fixture
def labelled_path(tmp_path):
    def make_graph(n):
        context = {
            "id": f"p{n}",
            "y": np.float32(np.nan if n < 2 else n / 10),
            "year": 1990 + n,
            "fold": n % 2,
            "kind": Field(min(n, 1), vocabulary=["ligase", "kinase"]),
            "cluster": f"c{max(n, 2)}",
            "vector": np.ones(2),
        }
        return Graph(context=context)

    return write_graphs(tmp_path / "labelled.tfrecord", map(make_graph, range(9)))


def test_columns_report_range_or_most_frequent_values(labelled_path, inspect_json, capsys):
    columns = inspect_json(labelled_path)["columns"]
    assert list(columns) == ["id", "y", "year", "fold", "kind", "cluster"]
    assert columns["y"] == {"min": 0.2, "median": 0.5, "max": 0.8, "nan": 2}
    assert columns["kind"] == {
        "distinct": 2,
        "commonest": [{"value": "kinase", "records": 8}, {"value": "ligase", "records": 1}],
    }
    assert main([labelled_path]) == 0
    lines = {" ".join(line.split()) for line in capsys.readouterr().out.splitlines()}
    assert lines >= {
        "id 'p0' to 'p8', 9 distinct",
        "y 0.2 to 0.8, median 0.5, 2 NaN",
        "year 1990 to 1998, median 1994, 9 distinct",
        "fold 0 (5), 1 (4)",
        "cluster 7 distinct, 'c2' (3), 'c3' (1), 'c4' (1), 'c5' (1), 'c6' (1)",
    }


def test_large_dataset_is_not_scanned_for_columns(labelled_path, inspect_json, monkeypatch):
    monkeypatch.setattr("graphrecord.inspection.summary._MAX_COLUMN_SCAN_BYTES", 100)
    assert "y" in inspect_json(labelled_path)["columns"]
    report = inspect_json(str(Path(__file__).parents[2] / "fixtures/golden/v1/types.tfrecord"))
    assert (report["columns"], "--reindex" in report["note"]) == ({}, True)


def test_json_report_encodes_all_value_types(tmp_path, inspect_json):
    context = {
        "real": np.array([np.nan, -np.inf, 0.1], np.float32),
        "bfloat16": np.array([1.5, np.nan], ml_dtypes.bfloat16),
        "complex": np.complex64(1 + 2j),
        "large": np.uint64(2**64 - 1),
        "flag": True,
        "raw": b"\xff\x00a",
    }
    fields = inspect_json(write_graphs(tmp_path / "odd", [Graph(context=context)]))["record"][
        "fields"
    ]
    assert {name: field["values"] for name, field in fields.items()} == {
        "real": ["nan", "-inf", 0.1],
        "bfloat16": [1.5, "nan"],
        "complex": ["(1+2j)"],
        "large": [2**64 - 1],
        "flag": [True],
        "raw": ["\\xff\\x00a"],
    }


@pytest.mark.parametrize("options", [[], ["--json"]])
def test_control_characters_are_escaped(tmp_path, capsys, options):
    graph = Graph(
        fields={
            CONTROL_CHARACTERS: Field(
                [CONTROL_CHARACTERS], over=CONTROL_CHARACTERS, unit=CONTROL_CHARACTERS
            )
        },
        context={"id": CONTROL_CHARACTERS, "raw": CONTROL_CHARACTERS.encode()},
        metadata={CONTROL_CHARACTERS: CONTROL_CHARACTERS},
    )
    assert main([write_graphs(tmp_path / CONTROL_CHARACTERS, [graph]), *options]) == 0
    lines = capsys.readouterr().out.split("\n")
    assert all(line.isprintable() and not line.startswith("\\x9b") for line in lines)
    assert any("[31m" in line for line in lines)


def encode_example(**features):
    message = SequenceExample()
    for name, values in features.items():
        kind = "int64_list" if isinstance(values[0], int) else "float_list"
        getattr(message.context.feature[name], kind).value.extend(values)
    return message.SerializeToString()


@pytest.mark.parametrize("second_values", [[7, 8], [0.5]], ids=["regular", "irregular"])
def test_external_example_files(tmp_path, inspect_json, second_values):
    path = write_payloads(
        tmp_path / "other", [encode_example(a=[1, 2]), encode_example(a=second_values)], "gzip"
    )
    report = inspect_json(path, "--record", "1")
    assert (report["content"], report["records"]) == ("examples", 2)
    assert report["record"]["fields"]["a"]["values"] == second_values
    assert ("note" in report) == (second_values == [0.5])


def test_features_and_schema_options(tmp_path, inspect_json, capsys):
    path = write_payloads(
        tmp_path / "other", [encode_example(a=[1, 2]), encode_example(a=[3, 4, 5, 6])]
    )
    assert inspect_json(path, "--features", "a=int64[node,2]")["sizes"]["node"]["total"] == 3
    assert main([path, "--features", "b=ragged"]) == 2
    (tmp_path / "schema").write_text('node_sets { key: "a" value {} }')
    path = write_payloads(tmp_path / "gnn", [encode_example(**{"nodes/a.#size": [7]})])
    assert inspect_json(path, "--schema", str(tmp_path / "schema"))["sizes"]["node"]["total"] == 7


def test_raw_payloads_and_empty_file(tmp_path, inspect_json):
    report = inspect_json(write_payloads(tmp_path / "raw", [b"\x1b plain", b""]))
    assert (report["content"], report["sizes"]["payload bytes"]["total"]) == ("other", 7)
    assert report["record"]["fields"]["payload"]["values"] == ["\\x1b plain"]
    report = inspect_json(write_payloads(tmp_path / "empty", []))
    assert (report["records"], report["record"]) == (0, None)


def test_invalid_input_prints_one_error_line(chains_path, tmp_path, capsys):
    (tmp_path / "cut").write_bytes((tmp_path / "chains.tfrecord").read_bytes()[:-9])
    for arguments, cause in [
        ([chains_path, "--record", "4"], "no record 4 among 4"),
        ([str(tmp_path / "cut")], "Run graphrecord-verify on the file.\n"),
        ([str(tmp_path / "absent")], "absent"),
    ]:
        assert main(arguments) == 2
        out, error = capsys.readouterr()
        assert (out, error.count("\n"), cause in error) == ("", 1, True), error


def test_no_heavy_library_is_imported(chains_path):
    code = (
        f"import sys; from graphrecord.commands.inspect import main; main([{chains_path!r}]); "
        "sys.exit(bool({'torch', 'matplotlib', 'scipy', 'gemmi'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0
