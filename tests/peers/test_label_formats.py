"""Labels from spreadsheets, Parquet and the PDBbind index file."""

import sys
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from graphrecord import Graph, GraphRecordError, Join, Reader, Writer, convert_files

OOXML_NAMESPACE = "http://schemas.openxmlformats.org"


@pytest.fixture(autouse=True)
def use_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def convert_with_labels(table, ids=("7", "007"), **options):
    with Writer("in.tfrecord", overwrite=True) as writer:
        for name in ids:
            writer.write(Graph(context={"id": name}))
    convert_files("in.tfrecord", "out", labels=table, overwrite=True, workers=1, **options)
    return Reader("out")


def write_workbook(path, **sheets):
    def format_cell(value):
        if isinstance(value, str):
            return f'<c t="inlineStr"><is><t>{value}</t></is></c>'
        return f"<c><v>{value}</v></c>"

    namespace = f"{OOXML_NAMESPACE}/officeDocument/2006/relationships"
    with zipfile.ZipFile(path, "w") as archive:

        def write_relationships(part, targets):
            links = (
                f'<Relationship Id="{n}" Type="{namespace}/{t}" Target="{n}.xml"/>'
                for n, t in targets
            )
            archive.writestr(part, f"<Relationships>{''.join(links)}</Relationships>")

        write_relationships("_rels/.rels", [("xl/workbook", "officeDocument")])
        write_relationships("xl/_rels/workbook.xml.rels", [(name, "worksheet") for name in sheets])
        sheet_elements = "".join(f'<sheet name="{name}" r:id="{name}"/>' for name in sheets)
        archive.writestr(
            "xl/workbook.xml",
            f'<workbook xmlns:r="{namespace}"><sheets>{sheet_elements}</sheets></workbook>',
        )
        for name, rows in sheets.items():
            data = "".join(f"<row>{''.join(map(format_cell, row))}</row>" for row in rows)
            archive.writestr(
                f"xl/{name}.xml", f"<worksheet><sheetData>{data}</sheetData></worksheet>"
            )
    return path


def test_labels_are_read_from_xlsx():
    rows = [["Results"], [], ["ID", "t"], ["007", 2], [], [7, 0.1]]
    reader = convert_with_labels(
        write_workbook("a.xlsx", notes=[["Read me"]], data=rows), target="t"
    )
    np.testing.assert_equal(reader.column("y"), np.float32([[0.1], [2]]))
    with pytest.raises(GraphRecordError, match="sheets 'train' and 'test' both"):
        convert_with_labels(write_workbook("a.xlsx", train=rows, test=rows), target="t")
    with pytest.raises(GraphRecordError, match="line 7, column 't': 'high'"):
        convert_with_labels(write_workbook("a.xlsx", data=[*rows, [8, "high"]]), target="t")


def test_labels_are_read_from_parquet():
    frame = pd.DataFrame(
        {
            "id": [8, 7],
            "t": np.float32([np.nan, 0.1]),
            "fold": pd.Categorical(["beta", "alpha"]),
            "ec": [["1.1", "2.2"], []],
            "nested": [{"a": 1}, {"a": 2}],
        }
    )
    frame.to_parquet("a.parquet")
    options = {"target": ["t", "fold"], "multi_label": "ec", "unlabelled": "nan"}
    reader = convert_with_labels("a.parquet", [7, 8], **options)
    np.testing.assert_equal(reader.column("y"), np.float32([[0.1], [np.nan]]))
    assert reader.column("fold").tolist() == [0, 1]
    assert reader.column("ec").tolist() == [[0, 0], [1, 1]]


def test_join_preserves_parquet_dtypes():
    labels = {"ec": ["1.10", "1.1"], "t": [1.0, 2.0], "vector": [[0.5, 1], [2, 3]]}
    pd.DataFrame({"id": ["7", "007"], **labels}).to_parquet("a.parquet")
    convert_with_labels("a.parquet", target="t")
    graph = Reader("in.tfrecord", join="a.parquet")[0]
    assert (graph["ec"], graph["t"].dtype.kind, graph["vector"].tolist()) == ("1.10", "f", [0.5, 1])


@pytest.mark.parametrize(
    ("name", "module", "extra"),
    [("a.xlsx", "python_calamine", "xlsx"), ("a.parquet", "pyarrow.parquet", "parquet")],
)
def test_corrupt_file_and_missing_extra_are_reported(name, module, extra, monkeypatch):
    Path(name).write_text("id,t\n7,1\n")
    with pytest.raises(GraphRecordError, match=f"{name}: cannot be read as"):
        convert_with_labels(name, target="t")
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(GraphRecordError, match=rf'pip install "\.\[{extra}\]"'):
        convert_with_labels(name, target="t")


def test_labels_are_read_from_pdbbind_index(shared_data):
    index = shared_data / "training" / "pdbbind" / "INDEX_general_PL_data.2013"
    reader = convert_with_labels(
        index, ["1imx", "1k9q", "1nlo"], id_column="PDB code", target="-logKd/Ki"
    )
    np.testing.assert_equal(reader.column("y")[:, 0], np.float32([3.52, 3.15, 5.47]))


def test_parquet_columns_keep_their_types_and_values(caplog):
    columns = {
        "double": np.array([0.1, np.nan]),
        "single": np.float32([0.1, 2e8]),
        "byte": np.int8([1, 2]),
        "vector": np.array([[0.1, 0.2], [0.3, 0.4]]),
    }
    frame = pd.DataFrame({"id": ["7", "007"], **columns, "vector": columns["vector"].tolist()})
    frame.assign(code=["1", "x"], serial=pd.array([2**53 + 1, None], "Int64")).to_parquet(
        "a.parquet"
    )
    convert_with_labels("a.parquet", target="byte")
    reader = Reader("in.tfrecord", join="a.parquet")
    for name, expected in columns.items():
        np.testing.assert_array_equal(reader.column(name), expected, strict=True)
    assert reader.column("serial") == [str(2**53 + 1), ""]
    assert "'code'" not in caplog.text


def test_columns_names_the_cells_of_a_spreadsheet_but_not_of_parquet():
    def join_table(path):
        return Reader("in.tfrecord", join=Join(path, columns=["cluster", "id"]))

    pd.DataFrame({"id": ["7", "007"], "t": [1, 2]}).to_parquet("a.parquet")
    convert_with_labels("a.parquet", target="t")
    rows = [["a", "007"], ["b", 7]]
    assert join_table(write_workbook("a.xlsx", empty=[], data=rows)).column("cluster") == ["b", "a"]
    with pytest.raises(GraphRecordError, match="sheets 'train' and 'test' both"):
        join_table(write_workbook("a.xlsx", train=rows, test=rows))
    with pytest.raises(GraphRecordError, match="Omit columns="):
        join_table("a.parquet")


@pytest.mark.parametrize(
    "values", [[-76432.123456, -76432.124456], [[-76432.123456, 1.5], [-76432.124456, 1.5]]]
)
def test_object_column_of_data_frame_keeps_distinct_values(values):
    with Writer("in.tfrecord") as writer:
        for name in "ab":
            writer.write(Graph(context={"id": name}))
    frame = pd.DataFrame({"id": ["a", "b"], "energy": pd.Series(values, dtype=object)})
    assert [graph["energy"].tolist() for graph in Reader("in.tfrecord", join=frame)] == values
