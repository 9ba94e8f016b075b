"""`Reader.table()` and lookup by graph id."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from samples import WRITER_OPTIONS, get_index_path, write_graphs

from graphrecord import Field, Graph, GraphRecordError, Reader
from graphrecord.commands.verify import main as verify

GOLDEN = Path(__file__).parents[2] / "fixtures" / "golden"


def make_graph(number):
    context = {
        "id": f"é{number}",
        "y": np.array([number / 4], "f4"),
        "kind": Field(number % 2, vocabulary=["even", "odd"]),
        "note": "a\0" * (number % 3),
        "tag": [b"t%d" % number],
        "sequence": "A" * 60 * number,
        "pair": [number, 1],
    }
    edge_index = np.zeros((2, number), "i4")
    return Graph(nodes={"x": np.ones(number + 1)}, edge_index=edge_index, context=context)


GRAPHS = [make_graph(number) for number in range(9)]
EXPECTED_TABLE = {
    "id": [f"é{n}" for n in range(9)],
    "y": [n / 4 for n in range(9)],
    "kind": [n % 2 for n in range(9)],
    "note": ["a\0" * (n % 3) for n in range(9)],
    "tag": [b"t%d" % n for n in range(9)],
    "num_nodes": list(range(1, 10)),
    "num_edges": list(range(9)),
}


def get_table_lists(reader):
    return {name: column.tolist() for name, column in reader.table().items() if name != "file"}


def zero_records(path):
    """Zero every record, keeping the file size and final checksum that the index validates."""
    data = path.read_bytes()
    path.write_bytes(bytes(len(data) - 4) + data[-4:])


@pytest.mark.parametrize("options", WRITER_OPTIONS.values(), ids=WRITER_OPTIONS)
def test_table_reads_no_records(tmp_path, options, caplog):
    write_graphs(tmp_path / "g.tfrecord", GRAPHS, shard_bytes=1000, **options)
    shards = sorted(tmp_path.glob("*.tfrecord"))
    files = [str(shard) for shard in shards for _ in range(len(Reader(shard)))]
    for shard in shards:
        zero_records(shard)
    reader = Reader(tmp_path)
    assert get_table_lists(reader) == EXPECTED_TABLE
    assert len(shards) > 1
    assert reader.table()["file"].tolist() == files
    assert reader.table()["y"].dtype == np.float32
    assert reader.column("y").shape == (9, 1)
    assert reader.column("tag") == [[tag] for tag in EXPECTED_TABLE["tag"]]
    assert "é4" in reader
    assert not caplog.text


def test_only_long_strings_are_read_from_records(tmp_path):
    path = write_graphs(tmp_path / "g", GRAPHS)
    path.write_bytes(bytes(100) + path.read_bytes()[100:])
    assert Reader(path).column("sequence") == [graph["sequence"] for graph in GRAPHS]
    assert "sequence" in Reader(write_graphs(tmp_path / "short", GRAPHS[:5])).table()
    assert get_index_path(path).read_bytes().count(b"A" * 60) == 1 + 2 + 3 + 4


@pytest.mark.parametrize("index", ["none", "corrupt"])
def test_table_without_index_columns_scans_records_and_warns(tmp_path, index, caplog):
    path = write_graphs(tmp_path / "g", GRAPHS)
    if index == "none":
        get_index_path(path).unlink()
    else:
        get_index_path(path).write_bytes(
            get_index_path(path).read_bytes().replace("é4".encode(), b"bad")
        )
        assert verify([str(path)]) == 1
    assert get_table_lists(Reader(path)) == EXPECTED_TABLE
    assert "--reindex avoids this" in caplog.text
    assert verify([str(path), "--reindex"]) == 0
    zero_records(path)
    assert get_table_lists(Reader(path)) == EXPECTED_TABLE


def test_v1_index_stores_only_ids(caplog):
    reader = Reader(GOLDEN / "v1" / "plain.tfrecord")
    assert reader["ring-2"] == reader[2]
    assert not caplog.text
    assert get_table_lists(reader) == get_table_lists(Reader(GOLDEN / "v2" / "plain.tfrecord"))
    assert caplog.text.count("--reindex") == 1


def test_index_replaced_after_opening_is_ignored(tmp_path):
    reader = Reader(path := write_graphs(tmp_path / "g", GRAPHS))
    shutil.copy(
        get_index_path(write_graphs(tmp_path / "other", GRAPHS[::-1])), get_index_path(path)
    )
    assert get_table_lists(reader) == EXPECTED_TABLE


def test_stored_fields_override_builtin_columns_and_empty_dataset_has_no_rows(tmp_path):
    table = Reader(write_graphs(tmp_path / "g", [Graph(context={"file": "1aki.cif"})])).table()
    assert (table["file"].tolist(), table["num_nodes"].tolist()) == (["1aki.cif"], [0])
    empty = Reader(write_graphs(tmp_path / "empty", []))
    assert get_table_lists(empty) == {"num_nodes": [], "num_edges": []}
    assert "a" not in empty


def test_lookup_by_id(tmp_path):
    reader = Reader(write_graphs(tmp_path / "g", [*GRAPHS, GRAPHS[8]]))
    assert reader["é3"] == reader[np.str_("é3")] == reader["é3".encode()] == GRAPHS[3]
    assert ("é3" in reader, "é" in reader, "" in reader, 3 in reader) == (True, False, False, False)
    assert GRAPHS[2] in reader
    assert pickle.loads(pickle.dumps(reader))["é5"] == GRAPHS[5]
    assert list(Reader(tmp_path / "g", fields="x")["é2"]) == ["x"]
    with pytest.raises(KeyError, match="No graph has the id 'é9'"):
        reader["é9"]
    with pytest.raises(GraphRecordError, match="graphs 8 and 9 both have it"):
        reader["é8"]


def test_integer_key_is_position_even_with_integer_ids(tmp_path):
    reader = Reader(write_graphs(tmp_path / "g", [Graph(context={"id": n}) for n in (1, 0, -7)]))
    assert [int(reader[key]["id"]) for key in (0, "0", "-7")] == [1, 0, -7]
    reader_without_ids = Reader(write_graphs(tmp_path / "h", [Graph(num_nodes=1)]))
    assert "0" not in reader_without_ids
    with pytest.raises(GraphRecordError, match="named 'id'"):
        reader_without_ids["0"]


def test_iteration_and_membership_use_subclass_overrides(tmp_path):
    class OddPositionReader(Reader):
        def __len__(self):
            return 4

        def __getitem__(self, position):
            return super().__getitem__(2 * position + 1)

    reader = OddPositionReader(write_graphs(tmp_path / "g", GRAPHS))
    assert list(reader) == GRAPHS[1::2]
    assert ("é1" in reader, "é2" in reader) == (True, False)


def test_reader_repr_is_one_line(tmp_path):
    wide_graph = Graph(context={f"field\n{n}": n for n in range(500)})
    assert repr(Reader(write_graphs(tmp_path / "g", GRAPHS), fields=["x", "id"])) == (
        f"<Reader of 9 graphs in {tmp_path / 'g'}: x, id>"
    )
    representation = repr(Reader(write_graphs(tmp_path / "h", [wide_graph] * 2, shard_bytes=1)))
    assert "and 1 more file(s)" in representation
    assert representation.isprintable()
    assert len(representation) < 400
