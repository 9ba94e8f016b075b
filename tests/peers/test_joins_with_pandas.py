"""Joins against pandas' merge."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from samples import write_graphs

from graphrecord import Graph, GraphDataset, GraphRecordError, Join, Reader, sampling

TABLE_WRITERS = {
    "t.csv": lambda frame, path: frame.to_csv(path, index=False),
    "t.tsv.gz": lambda frame, path: frame.to_csv(path, sep="\t", index=False),
    "t.parquet": lambda frame, path: frame.to_parquet(path),
    "t.tfrecord": lambda frame, path: write_graphs(
        path, [Graph(context=row) for row in frame.to_dict("records")], shard_bytes=2000
    ),
    "frame": None,
}


@pytest.mark.parametrize("name", TABLE_WRITERS)
@pytest.mark.parametrize("seed", range(8))
def test_join_matches_pandas_merge(tmp_path, name, seed):
    rng = np.random.default_rng(seed)
    keys = np.arange(30) if seed % 2 else np.array([f"{'é' * (n % 5)}k{n}" for n in range(30)])
    repeat = seed % 4 > 1
    left = pd.DataFrame({"entry": rng.choice(keys, 40), "y": range(40)})
    right = pd.DataFrame({"entry": rng.choice(keys, 25, replace=repeat), "z": np.arange(25) / 4})
    right["note"] = [f"row {n}" for n in range(25)]
    dataset_path = write_graphs(
        tmp_path / "main", [Graph(context=row) for row in left.to_dict("records")]
    )
    if write_table := TABLE_WRITERS[name]:
        write_table(right, tmp_path / name)
    source = tmp_path / name if write_table else right
    reader = Reader(dataset_path, join=Join(source, on="entry", missing="drop", repeat=repeat))
    expected = left.merge(right, on="entry").sort_values(["y", "z"], ignore_index=True)
    table = pd.DataFrame(reader.table())
    pd.testing.assert_frame_equal(table[expected.columns], expected, check_dtype=False)
    assert [graph["note"] for graph in reader] == expected["note"].tolist()


def test_dataframe_dtypes_are_converted_or_rejected(tmp_path):
    dataset_path = write_graphs(tmp_path / "main", [Graph(context={"id": name}) for name in "ab"])
    frame = pd.DataFrame(
        {
            "id": pd.Categorical(["b", "a"]),
            "text": pd.array([None, "x"], "string"),
            "count": pd.array([3, None], "Int64"),
            "flag": pd.array([True, False], "boolean"),
        },
        index=[7, 3],
    )
    table = Reader(dataset_path, join=frame).table()
    assert (table["text"].tolist(), table["flag"].tolist()) == (["x", ""], [False, True])
    np.testing.assert_equal(table["count"], [np.nan, 3])
    with pytest.raises(GraphRecordError, match="reset_index"):
        Reader(dataset_path, join=frame.set_index("id"))
    with pytest.raises(GraphRecordError, match=r"'day'.*datetime64"):
        Reader(dataset_path, join=frame.assign(day=pd.Timestamp("2024-01-01")))


def test_join_handles_more_keys_than_one_chunk(tmp_path):
    row_count = 40_000
    dataset_path = write_graphs(
        tmp_path / "main", [Graph(context={"id": "wild"}), Graph(context={"id": "t"})]
    )
    frame = pd.DataFrame({"id": ["t", "wild"] * (row_count // 2), "n": range(row_count)})
    frame["name"] = "v" + frame["n"].astype(str)
    other = frame[["name"]].assign(half=frame["n"] / 2).sample(frac=1, random_state=0)
    table = Reader(dataset_path, join=[Join(frame, repeat=True), Join(other, on="name")]).table()
    assert table["n"].tolist() == [*range(1, row_count, 2), *range(0, row_count, 2)]
    assert table["name"].tolist() == [f"v{n}" for n in table["n"]]
    np.testing.assert_equal(table["half"], table["n"] / 2)


@pytest.mark.parametrize("dtype", ["str", "string", "category", object])
def test_missing_value_of_pandas_is_no_group(dtype):
    column = pd.Series(["a", None, "b"], dtype=dtype)
    for groups in column, column.tolist():
        with pytest.raises(GraphRecordError, match="for their group"):
            sampling.one_per_group(groups)


def test_released_state_resumes_with_parquet_doubles():
    golden = Path(__file__).parents[2] / "fixtures" / "golden" / "0.2.0"
    released = json.loads((golden / "widened" / "states.json").read_text())["parquet"]
    join = Join(golden / "widened" / "table.parquet", on="entry")
    dataset = GraphDataset(
        golden / "chains.tfrecord", join=join, shuffle=True, seed=3, batch_size=2
    )
    dataset.load_state_dict(released["state"])
    assert [batch["id"] for batch in dataset] == released["ids"]
    dtypes = [dataset.schema[name].dtype for name in ("tm", "vector", "count", "serial")]
    assert dtypes == ["float64", "float64", "float32", "str"]


def read_joined_column(tmp_path, source):
    dataset_path = write_graphs(tmp_path / "main", [Graph(context={"id": name}) for name in "abc"])
    return [graph["code"] for graph in Reader(dataset_path, join=Join(source, on="id"))]


@pytest.mark.parametrize(
    "create_column",
    [
        lambda values: pd.array(values, "Int64"),
        lambda values: pd.Series(values, dtype="UInt64"),
        lambda values: pd.Series(values, dtype="int64[pyarrow]"),
        lambda values: pd.Categorical(pd.array(values, "Int64")),
        lambda values: pa.chunked_array([values]),
        lambda values: [np.nan if value is None else value for value in values],
    ],
)
def test_large_integers_with_nulls_stay_distinct(tmp_path, caplog, create_column):
    source = {"id": list("abc"), "code": create_column([2**53 + 1, None, 2**53])}
    assert read_joined_column(tmp_path, source) == [str(2**53 + 1), "", str(2**53)]
    assert "'code': float64 would round the integer 9007199254740993" in caplog.text


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([[1, None], [2, None], [3, 4]], [[1, np.nan], [2, np.nan], [3, 4]]),
        ([[1, None], [2, None], None], ["[1;null]", "[2;null]", ""]),
        ([[2**53 + 1], [None], [2**53]], [f"[{2**53 + 1}]", "[null]", f"[{2**53}]"]),
    ],
)
def test_parquet_lists_with_nulls_stay_distinct(tmp_path, rows, expected):
    path = tmp_path / "t.parquet"
    pq.write_table(pa.table({"id": list("abc"), "code": rows}), path, row_group_size=2)
    np.testing.assert_array_equal(read_joined_column(tmp_path, path), expected)
