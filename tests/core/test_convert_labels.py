"""Target fields read from a label table."""

import gzip
from pathlib import Path

import numpy as np
import pytest

from graphrecord import Graph, GraphRecordError, Reader, Writer, convert_files
from graphrecord.commands.convert import main

TWO_CHAINS = Path(__file__).parents[2] / "fixtures" / "structures" / "two_chains.cif"


@pytest.fixture(autouse=True)
def three_graph_input(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Writer("in.tfrecord") as writer:
        for name in "1e10", "007", "NA":
            writer.write(Graph(context={"id": name}))


def convert_with_labels(table, inputs="in.tfrecord", **options):
    Path("labels.csv").write_bytes(table.encode())
    convert_files(inputs, "out", labels="labels.csv", workers=1, **{"target": "t", **options})
    return Reader("out")


@pytest.mark.parametrize(
    "table",
    [
        "id,t\nNA,-3\n7,9\n10000000000,9\n007,0\n1e10,1.5\n",
        "\ufeffMy results\r\n\r\n T \t ID \r\n1.5\t1e10\r\n\t\r\n0\t007\r\n-3\tNA",
        "sep=;\nid;t;\n1e10;1,5;\n007;0;\nid;t;\nNA;\N{MINUS SIGN}3;\n",
        'id, note, t\r"1e10", "a,\nb", 15e-1\r007,,0\rNA,,-3.0\r',
    ],
)
def test_label_ids_are_strings_and_join_in_any_order(table):
    reader = convert_with_labels(table)
    assert reader.column("y").tolist() == [[1.5], [0], [-3]]
    assert reader.schema["y"].dtype == "float32"


def test_command_accepts_multiple_targets(capsys):
    Path("t.tsv").write_text(
        "name\ta\tb\tfold\tec\n1e10\t1\t2\tbeta\t10\n007\t3\t4\talpha\t2\nNA\t5\t6\tbeta\t2\n"
        "other\t0\t0\tcoil\t2\n"
    )
    arguments = "--id-column name --target b --target fold --target a --classes ec --workers 1"
    assert main(f"in.tfrecord -o out --labels t.tsv {arguments}".split()) == 0
    reader = Reader("out")
    actual = {
        n: (reader.column(n).tolist(), reader.schema[n].vocabulary) for n in ("y", "fold", "ec")
    }
    assert actual == {
        "y": ([[2, 1], [4, 3], [6, 5]], ("b", "a")),
        "fold": ([1, 0, 1], ("alpha", "beta", "coil")),
        "ec": ([1, 0, 0], ("2", "10")),
    }
    assert "in no graph: 1 id" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("", "no row for id '007'"),
        ("007,\n", "line 4, has no single value of 't'"),
        ("007\n", "line 4"),
        ("007,N/A\n", "line 4"),
        ("007,3\n007,4\n", r"line 5.* also on line 4(?!.*nan).*repeat=True"),
    ],
)
def test_missing_label_is_not_filled_with_zero(rows, message):
    table = f"id,t\n1e10,1\nNA,2\n{rows}"
    with pytest.raises(GraphRecordError, match=message):
        convert_with_labels(table, skip_bad=True)
    np.testing.assert_equal(
        convert_with_labels(table, unlabelled="nan").column("y")[:, 0], [1, np.nan, 2]
    )
    assert convert_with_labels(table, unlabelled="skip", overwrite=True).column("id") == [
        "1e10",
        "NA",
    ]
    assert "'007'" in Path("out.skipped.txt").read_text()


def test_missing_class_gets_ignore_index():
    assert convert_with_labels("id,t\n1e10,b\nNA,a\n", unlabelled="nan").column("y").tolist() == [
        1,
        -100,
        0,
    ]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("id,t\na,1\nb,high\n", "line 3, column 't': 'high'"),
        ("id,t\na,5%\nb,6%\n", "'5%' is not a plain"),
        ("id;t\na;1,234\n", "'1,234' is not a plain"),
        ("id;u;t\na;61,5;950\nb;7;1.200\n", "line 3.* may mark thousands"),
        ("id,t\na,1e99\n", "finite"),
        ("id,t\na,1,5\n", "line 2 has more cells"),
        ("id,t\na,up\nb,Up\n", "also spelt"),
        ("id,t\na,caf\u00e9\nb,cafe\u0301.\n", "also spelt"),
        ("id,t\n,1\n", "id is empty"),
        ("id,t,t\na,1,2\n", "2 columns"),
        ('id,t,note\na,1,"open\nb,2,\n', "line 2: a quote is never closed"),
        ("id,u\na,1\n", r"column 't'.*\['id', 'u'\]"),
        ("id,t\n7.0,1\n", "no graph has any of its ids"),
        ("i\0d\0", "UTF-8"),
    ],
)
def test_ambiguous_label_table_is_rejected(table, message):
    with pytest.raises(GraphRecordError, match=message):
        convert_with_labels(table, unlabelled="nan")


def test_target_field_cannot_replace_existing_field():
    table = "id,t\n1e10,1\n007,2\nNA,3\n"
    with pytest.raises(GraphRecordError, match="field 'id' already"):
        convert_with_labels(table, target_field="id")
    assert convert_with_labels(table, target_field="z").column("z").tolist() == [[1], [2], [3]]


def test_residue_labels_join_by_chain_and_residue_number():
    convert_files(TWO_CHAINS, "plain")
    (graph,) = Reader("plain")
    residue_keys = zip(graph["chain"], graph["residue_number"], strict=True)
    rows = [f"two_chains,{graph['chain_name'][c]},{r},{n}" for n, (c, r) in enumerate(residue_keys)]
    options = {"inputs": TWO_CHAINS, "residue_column": "r", "chain_column": "c"}
    table = "\n".join(["id,c,r,t", *rows[:0:-1], rows[0].replace(",1,0", ",1A,0")])
    with pytest.raises(GraphRecordError, match=r"no row for .* chain 'A', residue '1'"):
        convert_with_labels(table, **options)
    with pytest.raises(GraphRecordError, match="--chain-column"):
        convert_with_labels(table, **{**options, "chain_column": None}, unlabelled="nan")
    reader = convert_with_labels(table, **options, unlabelled="nan")
    np.testing.assert_equal(reader[0]["y"][:, 0], [np.nan, *range(1, 30)])
    assert reader.schema["y"].dims == ("node", 1)


def test_changed_label_table_invalidates_resume():
    options = {"inputs": ["in.tfrecord", "z.txt"], "resume_key": "1"}
    Path("z.txt").touch()

    def read(path):
        return list(Reader(path))

    with pytest.raises(GraphRecordError, match=r"z\.txt"):
        convert_with_labels("id,t\n1e10,1\n007,2\nNA,3\n", read=read, **options)
    reader = convert_with_labels("id,t\n1e10,4\n007,5\nNA,6\n", read=read, skip_bad=True, **options)
    assert reader.column("y").tolist() == [[4], [5], [6]]


def test_gzipped_and_space_delimited_tables_are_parsed():
    rows = "1e10  NMR  1.5  // a.pdf (A, B)\n\n# more\n007  2.0  0  // b.pdf (C)\nNA 1 -3 // c d\n"
    for table in (
        f"# ===\n# An index\n# id, resolution, t, reference, ligand name\n# ===\n{rows}",
        "id   t\n1e10 1.5\n007  0\nNA   -3\n",
    ):
        Path("INDEX.gz").write_bytes(gzip.compress(table.encode()))
        convert_files("in.tfrecord", "out", labels="INDEX.gz", target="t", overwrite=True)
        assert Reader("out").column("y").tolist() == [[1.5], [0], [-3]]
    with pytest.raises(GraphRecordError, match="line 3 has 2 cells between spaces"):
        convert_with_labels("id u t\n007 1 2\nNA 3\n", overwrite=True)


def write_input_with_ids(*names):
    with Writer("named.tfrecord", overwrite=True) as writer:
        for name in names:
            writer.write(Graph(context={"id": name, "entry": name.partition("_")[0]}))
    return {"inputs": "named.tfrecord", "unlabelled": "nan", "overwrite": True}


@pytest.mark.parametrize(
    ("names", "rows", "expected"),
    [
        (["1abc", "2XYZ"], "1ABC,1\n2xyz,2", [1, 2]),
        (["ab", "AB", "Ab"], "AB,1\nab,2", [2, 1, np.nan]),
        (["c1ccccc1", "Co", "p12345"], "C1CCCCC1,1\nCO,2\nP12345,3", [np.nan, np.nan, 3]),
        (["1abc_A", "1abc_a"], "1ABC_A,1", [1, np.nan]),
        (["1abc_A", "1abc_B", "2xyz_A"], "1ABC,1\n1abc_B,2", [1, 2, np.nan]),
    ],
)
def test_ids_match_by_entry_and_case_insensitively(names, rows, expected):
    np.testing.assert_equal(
        convert_with_labels(f"id,t\n{rows}", **write_input_with_ids(*names)).column("y")[:, 0],
        expected,
    )


def test_row_matching_two_ids_that_differ_in_case_is_rejected():
    with pytest.raises(GraphRecordError, match="matches the graphs 'ab' and 'AB'"):
        convert_with_labels("id,t\nab,1", **write_input_with_ids("ab", "AB"))


def test_chain_column_matches_per_chain_graphs():
    table, options = "id,c,t\ntwo_chains,B,2\ntwo_chains,A,1\n", {"inputs": TWO_CHAINS}
    with pytest.raises(GraphRecordError, match=r"also on line 2.*--chain-column"):
        convert_with_labels(table, **options, per_chain=True)
    with pytest.raises(GraphRecordError, match="--per-chain"):
        convert_with_labels(table, **options, chain_column="c")
    reader = convert_with_labels(table, **options, per_chain=True, chain_column="c")
    assert reader.column("y").tolist() == [[1], [2]]


@pytest.mark.parametrize(
    "cells",
    [
        ("1.1,1.2", "1.2", "[]"),
        ("1.2; 1.1;", "1.2", "[]"),
        ("1.1 1.2", "1.2", "[]"),
        ("['1.1', '1.2']", "['1.2']", "[]"),
        ("1.1\n1e10\t1.2", "1.2", "[]"),
    ],
)
def test_multi_label_list_formats_are_parsed(cells):
    table = "id\tt\n1e10\t{}\n007\t{}\nNA\t{}\n".format(*cells)
    reader = convert_with_labels(table, target=(), multi_label="t")
    assert reader.column("y").tolist() == [[1, 1], [0, 1], [0, 0]]
    assert (reader.schema["y"].dtype, reader.schema["y"].vocabulary) == ("float32", ("1.1", "1.2"))
    with pytest.raises(GraphRecordError, match=r"--multi-label|also on line"):
        convert_with_labels(table, target=(), classes="t", overwrite=True)


def test_empty_multi_label_cell_is_missing_label():
    table, options = "id,t\n1e10,cell wall|nucleus\n007,cell wall\nNA,\n", {"multi_label": "t"}
    with pytest.raises(GraphRecordError, match=r"write \[\] for no class"):
        convert_with_labels(table, **options)
    actual = convert_with_labels(table, **options, unlabelled="nan").column("y")
    np.testing.assert_equal(actual, [[1, 1], [1, 0], [np.nan, np.nan]])
    with pytest.raises(GraphRecordError, match=r"line 2.* looks like a list"):
        convert_with_labels(table, overwrite=True)


def test_class_containing_comma_is_kept_with_warning(caplog):
    assert convert_with_labels('id,t\n1e10,"a, b"\n007,c\nNA,c\n').column("y").tolist() == [0, 1, 1]
    assert "'a, b' is treated as one class" in caplog.text


@pytest.mark.parametrize(
    ("cells", "dtype"),
    [
        (["-76432.123456", "-76432.124456", "0"], "float64"),
        (["1e-60", "20240101", "0"], "float64"),
        (["0.1234567890123", "7", "7.0"], "float32"),
        (["-1", "2.5", "2.50"], "float32"),
    ],
)
def test_targets_are_float64_only_if_float32_would_lose_a_value(cells, dtype):
    reader = convert_with_labels(
        "id,t,u\n1e10,{},1\n007,{},2\nNA,{},3\n".format(*cells), target=["u", "t"]
    )
    np.testing.assert_array_equal(reader.column("y")[:, 1], np.array(cells, dtype), strict=True)


@pytest.mark.parametrize("cells", [("3.1", "3.10"), ("7", "007"), ("1", "9007199254740993")])
def test_codes_are_rejected_as_numbers_and_kept_as_classes(cells):
    table = "id,t\n1e10,{0}\n007,{1}\nNA,{0}\n".format(*cells)
    with pytest.raises(GraphRecordError, match=f"line 3, column 't': .*'{cells[1]}'.*--classes"):
        convert_with_labels(table)
    reader = convert_with_labels(table, classes="t")
    assert [reader.schema["y"].vocabulary[y] for y in reader.column("y")] == [*cells, cells[0]]


@pytest.mark.parametrize(
    ("option", "expected"),
    [("target", [0, 0, 1]), ("classes", [0, 0, 1]), ("multi_label", [[1, 0], [1, 0], [0, 1]])],
)
def test_unicode_forms_of_a_name_are_one_class(option, expected):
    table = "id,t\n1e10,cafe\u0301\n007,caf\u00e9\nNA,tea\n"
    reader = convert_with_labels(table, **{option: "t"})
    assert reader.schema["y"].vocabulary == ("caf\u00e9", "tea")
    assert reader.column("y").tolist() == expected
