import os
from concurrent.futures import ThreadPoolExecutor
from itertools import starmap

import numpy as np
import pytest
from samples import make_molecule, write_graphs

from graphrecord import Field, Graph, GraphRecordError, Reader, Writer, collate
from graphrecord.commands.verify import main as verify

GRAPHS = [make_molecule(number) for number in range(30)]


def list_file_names(directory):
    return sorted(os.listdir(directory))


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_shard_bytes_splits_output_into_shards(tmp_path, compression):
    path = write_graphs(
        tmp_path / "train.tfrecord", GRAPHS, shard_bytes=3000, compression=compression
    )
    shards = sorted(tmp_path.glob("*.tfrecord"))
    assert len(shards) > 2
    assert shards[1].name == f"train-00001-of-{len(shards):05}.tfrecord"
    assert max(shard.stat().st_size for shard in shards) <= (3300 if compression else 3000)
    for source in path, tmp_path, tmp_path / "train*", shards:
        assert list(Reader(source)) == GRAPHS


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        (Graph(nodes={"x": np.zeros((1, 3), "f4")}), r"float32\[node, 3\], not float32\[node, 2\]"),
        (Graph(nodes={"x": np.zeros((1, 2))}), "float64"),
        (Graph(nodes={"x": Field(np.zeros((1, 2), "f4"), unit="nm")}), "in nm"),
        (Graph(num_nodes=1), "'x' is missing"),
        (Graph(nodes={"x": [[1.0, 2.0]], "z": [1]}), "'z' is new"),
        (Graph(nodes={"x": [[1.0, 2.0]]}, metadata={"k": "3"}), "metadata"),
        ({"x": 1}, "dict, not a Graph"),
    ],
)
def test_schema_mismatch_is_rejected_and_writer_stays_usable(tmp_path, graph, message):
    valid_graph = Graph(nodes={"x": [[1.0, 2.0]]})
    with Writer(tmp_path / "g") as writer:
        writer.write(valid_graph)
        with pytest.raises(GraphRecordError, match=f"graph 1 was not written.*{message}"):
            writer.write(graph)
        writer.write(valid_graph)
    assert list(Reader(tmp_path / "g")) == [valid_graph, valid_graph]


def test_field_order_may_vary(tmp_path):
    graphs = [Graph(context={"a": 1, "b": "x"}), Graph(context={"b": "y", "a": 2})]
    assert list(Reader(write_graphs(tmp_path / "g", graphs))) == graphs


def test_graph_made_invalid_after_construction_is_rejected(tmp_path):
    graph = make_molecule(3, node_count=5)
    graph["edge_index"][:] += 5
    with pytest.raises(GraphRecordError, match="out of range"):
        write_graphs(tmp_path / "g", [graph])
    assert list_file_names(tmp_path) == []


@pytest.mark.parametrize("new_shard_bytes", [None, 2000, 5000])
@pytest.mark.parametrize("old_shard_bytes", [None, 2000])
def test_overwrite_is_opt_in_and_removes_old_files(tmp_path, old_shard_bytes, new_shard_bytes):
    path = write_graphs(tmp_path / "old" / "g.tfrecord", GRAPHS[::-1], shard_bytes=old_shard_bytes)
    with pytest.raises(GraphRecordError, match="exists"):
        Writer(path, shard_bytes=new_shard_bytes)
    assert list(Reader(path)) == GRAPHS[::-1]
    write_graphs(path, GRAPHS, shard_bytes=new_shard_bytes, overwrite=True)
    fresh = write_graphs(tmp_path / "fresh" / "g.tfrecord", GRAPHS, shard_bytes=new_shard_bytes)
    assert list(Reader(path)) == GRAPHS
    assert list_file_names(path.parent) == list_file_names(fresh.parent)


def test_output_appears_only_on_close(tmp_path):
    writer = Writer(tmp_path / "g")
    writer.write(GRAPHS[0])
    with pytest.raises(GraphRecordError, match="still being written"):
        Reader(tmp_path / "g")
    with pytest.raises(GraphRecordError, match="another writer"):
        Writer(tmp_path / "g", overwrite=True)
    writer.close()
    writer.close()
    assert list_file_names(tmp_path) == ["g", "g.index"]
    with pytest.raises(GraphRecordError, match="closed"):
        writer.write(GRAPHS[0])


def test_exception_publishes_no_output_and_retry_succeeds(tmp_path):
    with pytest.raises(ZeroDivisionError):
        write_graphs(tmp_path / "g", (GRAPHS[1 // n] for n in (1, 2, 0)))
    assert list_file_names(tmp_path) == ["g.partial"]
    assert list(Reader(write_graphs(tmp_path / "g", GRAPHS))) == GRAPHS
    assert list_file_names(tmp_path) == ["g", "g.index"]


def test_unclosed_writer_logs_warning(tmp_path, caplog):
    Writer(tmp_path / "g").write(GRAPHS[0])
    assert "never closed" in caplog.text


def test_empty_dataset_round_trips(tmp_path):
    assert list(Reader(write_graphs(tmp_path / "empty", []))) == []
    assert list(Reader([tmp_path / "empty", write_graphs(tmp_path / "g", GRAPHS)])) == GRAPHS


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"compression": "gzip"}, "one of None, 'zstd'"),
        ({"shard_bytes": 0}, "at least 1"),
        ({"chunk_bytes": 50}, "no room"),
        ({"chunk_bytes": 2**31}, "at most"),
    ],
)
def test_invalid_options_are_rejected(tmp_path, options, message):
    with pytest.raises(GraphRecordError, match=message):
        write_graphs(tmp_path / "g", GRAPHS, **options)
    assert list_file_names(tmp_path) == []


def test_write_is_thread_safe(tmp_path):
    graphs = [make_molecule(number, 3000, 32) for number in range(40)]
    with Writer(tmp_path / "g") as writer, ThreadPoolExecutor(4) as pool:
        list(pool.map(writer.write, graphs))
    assert sorted(Reader(tmp_path / "g"), key=lambda graph: graph["y"]) == graphs


def test_empty_lists_take_dtype_from_other_graphs(tmp_path):
    edge_index = np.zeros((2, 1), "i4")
    full = Graph(edge_index=edge_index, edges={"t": ["a"], "w": [[1, 2]]}, num_nodes=1)
    empty = Graph(edge_index=[], edges={"t": [], "w": []}, num_nodes=1)
    assert Reader(write_graphs(tmp_path / "g", [full, empty]))[1]["w"].shape == (0, 2)
    assert collate([empty, full])["w"].tolist() == [[1, 2]]


@pytest.mark.parametrize("shard_bytes", [None, 1])
def test_empty_lists_in_first_graphs_defer_dtype_inference(tmp_path, shard_bytes):
    y, one_edge = np.zeros(1), np.zeros((2, 1), "i4")

    def make_graph(tags, edge_index, w):
        y[0] += 1  # The array is reused.
        tag_fields = {"tags": Field(tags, "tag")}
        return Graph(None, edge_index, {"w": w}, None, {"y": y}, 1, fields=tag_fields)

    arguments = [
        ([], [], []),
        (["a"], [], []),
        ([], [], []),
        ([], one_edge, [[1, 2]]),
        ([], [], []),
    ]
    reader = Reader(
        write_graphs(tmp_path / "g", starmap(make_graph, arguments), shard_bytes=shard_bytes)
    )
    assert [reader.schema[name].dtype for name in ("tags", "edge_index", "w")] == [
        "str",
        "int32",
        "int64",
    ]
    assert reader.column("y").ravel().tolist() == [1, 2, 3, 4, 5]
    assert reader.column("tags") == [tags for tags, _, _ in arguments]
    assert reader[0]["w"].shape == (0, 2)


def test_fields_that_are_always_empty_are_written(tmp_path, monkeypatch):
    graphs = [Graph(nodes={"x": []}, context={"y": y}) for y in range(9)]
    assert list(Reader(write_graphs(tmp_path / "g", graphs))) == graphs
    with pytest.raises(IndexError):
        write_graphs(tmp_path / "h", (graphs[n] for n in range(10)))
    verify([str(tmp_path / "h.partial"), "--repair", "-o", str(tmp_path / "saved")])
    assert list(Reader(tmp_path / "saved")) == graphs
    monkeypatch.setattr("graphrecord.dataset_io.write.writer._MAX_PENDING_BYTES", 5000)
    with Writer(tmp_path / "i") as writer:
        for graph in graphs:
            writer.write(graph)
        with pytest.raises(GraphRecordError, match=r"graph 9 .*int64.*not float32"):
            writer.write(Graph(nodes={"x": [1]}, context={"y": 9}))
    assert list(Reader(tmp_path / "i")) == graphs


def test_writer_preserves_unrelated_files_and_permissions(tmp_path):
    (tmp_path / "model.index").write_text("a checkpoint")
    with pytest.raises(GraphRecordError, match=r"model.index: the file exists"):
        Writer(tmp_path / "model")
    write_graphs(tmp_path / "g", GRAPHS).chmod(0o600)
    assert write_graphs(tmp_path / "g", GRAPHS, overwrite=True).stat().st_mode & 0o777 == 0o600
