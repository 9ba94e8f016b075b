"""Joined tables: column types that keep every value, tables without a header, and repeated keys."""

import json
import tracemalloc
from decimal import Decimal
from pathlib import Path

import numpy as np
import pytest
from samples import write_graphs

from graphrecord import Field, Graph, GraphDataset, GraphRecordError, Join, Reader

GOLDEN = Path(__file__).parents[2] / "fixtures" / "golden" / "0.2.0"
IDS = ["1abc_A", "2xyz_A", "3def_B"]
ENERGIES = [-76432.123456, -76432.124456, -1.5, 0, 2]
ENTRIES = ["hairpin", "helix", "helix_loop_helix", "helix_with_gap", "two_chains"]


@pytest.fixture(autouse=True)
def write_three_graphs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_graphs("graphs.tfrecord", [Graph(context={"id": graph_id}) for graph_id in IDS])


def join_text(text, **options):
    Path("table.txt").write_bytes(text.encode())
    return Reader("graphs.tfrecord", join=Join("table.txt", **options))


def join_cells(cells):
    rows = [f"{graph_id}\t{cell}\n" for graph_id, cell in zip(IDS, cells, strict=True)]
    return join_text("id\tvalue\n" + "".join(rows)).column("value")


@pytest.mark.parametrize(
    ("cells", "dtype"),
    [
        (["-76432.123456", "-76432.124456", "nan"], "float64"),
        (["0.1234567890123", "0.1234567890123", "nan"], "float32"),
        (["7", "7.0", "0.5"], "float32"),
        (["2.5", "2.50", "-1"], "float32"),
        (["-0.00", "0.00", "0.25"], "float32"),
        (["0.001", "1e-3", "0"], "float32"),
        (["9007199254740992", "nan", "1"], "float64"),
    ],
)
def test_numbers_are_float64_only_if_float32_would_lose_a_value(cells, dtype, caplog):
    np.testing.assert_array_equal(join_cells(cells), np.array(cells, dtype), strict=True)
    assert not caplog.text


@pytest.mark.parametrize(
    "cells",
    [
        ["3.1", "3.10", "3.100"],
        ["250.0", "250.00", ""],
        ["7", "007", "NA"],
        ["", "-9007199254740993", "1"],
        ["1e-400", "1e-500", "1"],
    ],
)
def test_cells_that_no_number_keeps_are_joined_as_strings(cells, caplog):
    assert join_cells(cells) == cells
    assert "line 3, column 'value'" in caplog.text
    assert repr(cells[1]) in caplog.text


@pytest.mark.parametrize("cell", ["-1,200.5", "1.200,5", "1\xa0200,5", "(1.5)", "1.5-"])
def test_formatted_numbers_are_joined_as_strings_with_a_warning(cell, caplog):
    assert join_cells([cell] * 3) == [cell] * 3
    assert f"line 2, column 'value': {cell!r} is not a plain" in caplog.text


def test_distinct_numbers_stay_distinct_at_any_precision():
    rng = np.random.default_rng(0)
    for digit_count in range(1, 25):
        digits = "".join(map(str, rng.integers(1, 10, digit_count)))
        exponent = rng.integers(-50, 30)
        cells = [f"{Decimal(f'{digits}{last}e{exponent}'):f}" for last in (1, 2, 3)]
        assert len(set(join_cells(cells))) == 3, cells


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        (ENERGIES[:3], "float64"),
        ([[1e-60, 0.1]] * 3, "float64"),
        ([0.1, 0.1, 1 / 3], "float32"),
        (list(np.float32([1e9, 2, 3])), "float32"),
    ],
)
def test_lists_in_a_mapping_keep_their_values(values, dtype):
    reader = Reader("graphs.tfrecord", join={"id": IDS, "value": Field(values, unit="Ha")})
    np.testing.assert_array_equal(reader.column("value"), np.array(values, dtype), strict=True)
    assert reader.schema["value"].unit == "Ha"


RELEASED_SOURCES = {
    "csv": (GOLDEN / "widened" / "table.csv", {"energy": "float64", "code": "str", "lot": "str"}),
    "mapping": (
        {
            "entry": ENTRIES,
            "energy": Field(ENERGIES, unit="Ha"),
            "fold": Field([0, 1, 0, 1, 0], vocabulary=["\N{GREEK SMALL LETTER ALPHA}", "b's"]),
            "vector": [[0.1, 1e-60]] * 5,
        },
        {"energy": "float64", "vector": "float64"},
    ),
    "key_only": ({"entry": ENTRIES}, {}),
}


@pytest.mark.parametrize("case", RELEASED_SOURCES)
def test_released_state_resumes_with_widened_columns(case):
    """Release 0.2.0, which read these columns as float32, saved the states. Never regenerate."""
    released = json.loads((GOLDEN / "widened" / "states.json").read_text())[case]
    source, expected_dtypes = RELEASED_SOURCES[case]
    dataset = GraphDataset(
        GOLDEN / "chains.tfrecord",
        join=Join(source, on="entry"),
        shuffle=True,
        seed=3,
        batch_size=2,
    )
    dataset.load_state_dict(released["state"])
    assert [batch["id"] for batch in dataset] == released["ids"]
    assert {name: dataset.schema[name].dtype for name in expected_dtypes} == expected_dtypes


@pytest.mark.parametrize("separator", ["\t", ",", ";", "|", "  ", ", "])
@pytest.mark.parametrize(
    ("prefix", "line_end"),
    [("", "\n"), ("\ufeff", "\r\n"), ("# clusters\n\n", "\n\n"), ("cluster\tid\n", "\n")],
)
def test_columns_names_a_table_without_a_header(separator, prefix, line_end):
    rows = "1abc_A\t1abc_A\n1abc_A\t3def_B\n2xyz_A\t2xyz_A\n".replace("\n", line_end)
    reader = join_text((prefix + rows).replace("\t", separator), columns=["cluster", "id"])
    assert reader.column("cluster") == ["1abc_A", "2xyz_A", "1abc_A"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [("a,b\t1abc_A", "a,b"), ("sp|P1|A 1abc_A", "sp|P1|A"), ('"a;b,c",1abc_A,', "a;b,c")],
)
def test_cells_of_a_table_without_a_header_may_contain_separators(text, expected):
    reader = join_text(text, columns=("cluster", "code"), on=("id", "code"), missing="drop")
    assert reader.column("cluster") == [expected]


@pytest.mark.parametrize(
    ("text", "columns", "message"),
    [
        ("a\ta\na\tb\n", None, r'no header.*columns=\["cluster", "id"\]'),
        ("a\ta\t1,5\n", ["cluster", "id"], r"line 1 has 3 cell\(s\)"),
        ("a,a\n", ["cluster", "id", "score"], r"line 1 has 2 cell\(s\)"),
        ("a,a\na,b\na\n", ["cluster", "id"], r"line 3 has 1 cell\(s\)"),
        ("a a a\n", ["cluster", "id"], "line 1 has 3 cells between spaces"),
        ("a;1,5\n", ["id", "score"], "both ',' and ';'"),
        ("", ["id"], "no data rows"),
        ("a\ta\n", ["cluster", "member"], "does not include the key 'id'"),
        ("a\ta\n", ["id", "id"], "distinct names"),
        ("a\ta\n", "id", "distinct names"),
    ],
)
def test_columns_that_do_not_fit_the_table_are_rejected(text, columns, message):
    with pytest.raises(GraphRecordError, match=message):
        join_text(text, columns=columns)


@pytest.mark.parametrize("source", ["graphs.tfrecord", {"id": IDS}])
def test_columns_is_rejected_for_other_sources(source):
    with pytest.raises(GraphRecordError, match="columns="):
        Reader("graphs.tfrecord", join=Join(source, columns=["id"]))


@pytest.mark.parametrize("row_key", ["1abc", "1ABC"])
def test_repeated_key_is_rejected_in_linear_memory(row_key, monkeypatch):
    write_graphs("chains", [Graph(context={"entry": "1abc"})] * 1000)
    rows = {"entry": ["other"] * 3 + [row_key] * 10_000}
    tracemalloc.start()
    try:
        with pytest.raises(GraphRecordError, match=r"'1abc' twice, at row 3 .* at row 4 "):
            Reader("chains", join=Join(rows, on="entry"))
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 10 << 20  # All 10 million matches would take 80 MB or more.
    monkeypatch.setenv("GRAPHRECORD_MAX_BYTES", str(100 << 20))
    with pytest.raises(GraphRecordError, match="10,000,000 matching rows"):
        Reader("chains", join=Join(rows, on="entry", repeat=True))


def test_repeated_key_that_matches_no_graph_is_accepted():
    rows = {"id": ["other"] * 3 + IDS, "value": range(6)}
    assert Reader("graphs.tfrecord", join=rows).column("value").tolist() == [3, 4, 5]
