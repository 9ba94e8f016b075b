"""Conversion of graph datasets, compared with the PyG and OGB readers."""

import gzip
import shutil
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from torch_geometric.data import Data, HeteroData, InMemoryDataset
from torch_geometric.datasets import TUDataset
from torch_geometric.io import read_npz

from graphrecord import GraphRecordError

sys.modules["outdated"] = None  # Prevents the online version check that ogb runs on import.


def assert_array_identical(actual, expected):
    expected = np.asarray(expected)
    np.testing.assert_array_equal(actual, expected, strict=True)


def assert_equals_pyg(graphs, dataset):
    for graph, data in zip(graphs, dataset, strict=True):
        assert graph.num_nodes == data.num_nodes
        for name in set(data.keys()) - {"num_nodes"}:
            actual = graph[name]
            assert_array_identical(
                actual[None] if actual.ndim < data[name].ndim else actual, data[name]
            )


def load_tu_dataset(root, name):
    return TUDataset(root, name, use_node_attr=True, use_edge_attr=True)


def test_mutag_matches_pyg(shared_data, tmp_path, convert):
    shutil.copytree(shared_data / "graphs" / "MUTAG", tmp_path / "MUTAG" / "raw")
    dataset = load_tu_dataset(tmp_path, "MUTAG")
    graphs = convert(tmp_path / "MUTAG")
    assert len(graphs) == 188
    assert graphs[0].schema["y"].vocabulary == ("-1", "1")
    assert_equals_pyg(graphs, dataset)
    assert_equals_pyg(convert(tmp_path / "MUTAG" / "processed"), dataset)


TU_TABLES = {
    "A": "3, 1\n1, 2\n2, 2\n1, 2\n6, 5\n5, 6\n",
    "graph_indicator": "1\n1\n1\n2\n3\n3\n",
    "node_attributes": "".join(f"{n}.5, -1e-{n}\n" for n in range(6)),
    "node_labels": "3, 0\n5, 1\n3, 0\n3, 0\n4, 0\n3, 1\n",
    "edge_attributes": "1.5\n2\n3\n4\n5\n6\n",
    "edge_labels": "1\n2\n1\n1\n2\n2\n",
    "graph_attributes": "0.1, 2\n0.3, 4\n0.5, 6\n",
}


def write_tu_directory(root, tables, reformat=str):
    (root / "T" / "raw").mkdir(parents=True)
    for name, text in tables.items():
        (root / "T" / "raw" / f"T_{name}.txt").write_bytes(reformat(text).encode())
    return root / "T"


@pytest.mark.parametrize(
    "reformat",
    [
        str,
        lambda text: "\ufeff" + text.replace("\n", "\r\n\r\n").rstrip(),
        lambda text: "A title\n" + text.replace(", ", "\t"),
        lambda text: text.replace(", ", ";").replace(".", ",").replace("\n", ";\n"),
    ],
)
def test_tu_with_self_loops_duplicate_edges_and_isolated_node_matches_pyg(
    tmp_path, convert, reformat
):
    write_tu_directory(tmp_path / "clean", TU_TABLES)
    graphs = convert(write_tu_directory(tmp_path / "saved", TU_TABLES, reformat))
    assert_equals_pyg(graphs, load_tu_dataset(tmp_path / "clean", "T"))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("A", "1, 2\n3, 4\n", r"T_A.txt: row 2, \[3, 4\], joins two graphs"),
        ("A", "", "it lists no edges"),
        ("node_attributes", '"1,250"\n' * 6, "T_node_attributes.txt: line 1 "),
        ("A", "0, 1\n", "outside 1 to 6"),
        ("A", "1, 2\n\n2, x\n1, 3\n", "T_A.txt: line 3 "),
        ("node_labels", "1\n2\n", "it has 2 rows, and the dataset has 6 nodes"),
        ("graph_indicator", "1\n2\n1\n2\n3\n3\n", "row 3 names graph 1"),
    ],
)
def test_invalid_tu_files_are_rejected(tmp_path, convert, name, text, message):
    with pytest.raises(GraphRecordError, match=message):
        convert(write_tu_directory(tmp_path, TU_TABLES | {name: text}))


def write_csv_files(root, tables):
    for name, table in tables.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        pd.DataFrame(table).to_csv(root / f"{name}.csv.gz", header=False, index=False)
    (root / "RELEASE_v1.txt").touch()
    return root


OGB_TABLES = {
    "raw/num-node-list": [3, 1, 2],
    "raw/num-edge-list": [2, 0, 1],
    "raw/edge": [[0, 1], [2, 1], [1, 0]],
    "raw/node-feat": np.arange(12).reshape(6, 2),
    "raw/edge-feat": [0.1, 0.2, 0.3],
    "split/scaffold/train": [2],
    "split/scaffold/valid": [0],
    "split/scaffold/test": [1],
}
CODE2_TABLES = {f"raw/node_{name}": range(6) for name in ("is_attributed", "dfs_order", "depth")}


@pytest.fixture
def load_ogb(monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")  # OGB reloads what it just wrote.
    from ogb.graphproppred import PygGraphPropPredDataset
    from ogb.nodeproppred import PygNodePropPredDataset

    def load_dataset(name, root):
        dataset_class = (
            PygGraphPropPredDataset if name.startswith("ogbg") else PygNodePropPredDataset
        )
        for method in "download", "_download":
            monkeypatch.setattr(dataset_class, method, lambda self: None)
        return dataset_class(name, str(root))

    return load_dataset


@pytest.mark.parametrize(
    ("name", "labels"),
    [
        ("ogbg-molhiv", [1.0, 0.0, 1.0]),
        ("ogbg-molesol", [1, 2, 3]),
        ("ogbg-molbace", [np.nan, 0, 1]),
        ("ogbg-molpcba", [[np.nan, 0, np.nan], [np.nan] * 3, [1, np.nan, 0]]),
    ],
)
def test_ogb_graph_tasks_match_ogb(tmp_path, convert, load_ogb, name, labels):
    root = write_csv_files(
        tmp_path / name.replace("-", "_"), OGB_TABLES | {"raw/graph-label": labels}
    )
    dataset = load_ogb(name, tmp_path)
    graphs = convert(root)
    assert_equals_pyg(graphs, dataset)
    vocabulary = graphs[0].schema["split"].vocabulary
    splits = {vocabulary[graph["split"]]: [number] for number, graph in enumerate(graphs)}
    assert splits == {split: rows.tolist() for split, rows in dataset.get_idx_split().items()}


def test_ogb_labels_exported_from_spreadsheet_are_parsed(tmp_path, convert):
    labels = write_csv_files(tmp_path / "tox21", OGB_TABLES) / "raw" / "graph-label.csv"
    labels.write_text("Tox21,\n,\n1,\n0,1\n,\n,0\n")
    np.testing.assert_array_equal(
        [graph["y"] for graph in convert(tmp_path / "tox21")], [[1, np.nan], [0, 1], [np.nan, 0]]
    )
    labels.write_text("1,\n0,\n1,\n")
    with pytest.raises(GraphRecordError, match="every row ends in a separator"):
        convert(tmp_path / "tox21")


def test_ogb_code2_method_names_match_ogb(tmp_path, convert, load_ogb):
    root = write_csv_files(
        tmp_path / "ogbg_code2",
        OGB_TABLES | CODE2_TABLES | {"raw/graph-label": ["get x", "a", "b"]},
    )
    for graph, data in zip(convert(root), load_ogb("ogbg-code2", tmp_path), strict=True):
        assert graph["y"] == data.y
        assert_array_identical(graph["node_depth"], data.node_depth)
        assert_array_identical(graph["edge_index"], data.edge_index)


def test_ogb_node_task_matches_ogb(tmp_path, convert, load_ogb):
    tables = {
        "num-node-list": [6],
        "num-edge-list": [3],
        "node_year": range(6),
        "node-label": range(6),
    }
    root = write_csv_files(
        tmp_path / "ogbn_arxiv", OGB_TABLES | {f"raw/{n}": t for n, t in tables.items()}
    )
    (graph,) = convert(root)
    assert_equals_pyg([graph], load_ogb("ogbn-arxiv", tmp_path))
    assert graph["split"].tolist() == [1, 2, 0, 3, 3, 3]
    renamed_root = root.rename(tmp_path / "custom")
    with pytest.raises(GraphRecordError, match="--inverse-edges"):
        convert(renamed_root)
    assert convert(renamed_root, inverse_edges="yes")[0].num_edges == 6
    (renamed_root / "raw" / "edge.csv.gz").write_bytes(gzip.compress(b"0,1\n0,6\n1,2\n"))
    with pytest.raises(GraphRecordError, match=r"graph 0.*index 6 is out of range"):
        convert(renamed_root, inverse_edges="no")


def test_heterogeneous_ogb_graph_matches_ogb(tmp_path, convert):
    from ogb.io.read_graph_raw import read_csv_heterograph_raw

    relation = "raw/relations/author___writes___paper"
    tables = {
        "raw/num-node-dict": [["author", "paper"], [2, 3]],
        "raw/triplet-type-list": [["author", "writes", "paper"]],
        f"{relation}/edge": [[0, 2], [1, 0]],
        f"{relation}/num-edge-list": [2],
        f"{relation}/edge_reltype": [0, 0],
        "raw/node-feat/paper/node-feat": [0.5, 1.5, 2.5],
        "raw/node-label/paper/node-label": [2, 1, 0],
        "split/time/paper/train": [1],
    }
    (graph,) = convert(write_csv_files(tmp_path / "mag", tables))
    (expected,) = read_csv_heterograph_raw(tmp_path / "mag" / "raw", False, [], ["edge_reltype"])
    key = "author", "writes", "paper"
    assert_array_identical(
        graph["author__writes__paper.edge_index"], expected["edge_index_dict"][key]
    )
    assert_array_identical(
        graph["author__writes__paper.edge_reltype"], expected["edge_reltype"][key]
    )
    assert_array_identical(graph["paper.x"], expected["node_feat_dict"]["paper"])
    assert expected["num_nodes_dict"].items() <= graph.sizes.items()
    assert (graph["paper.y"].tolist(), graph["paper.split"].tolist()) == (
        [[2], [1], [0]],
        [3, 0, 3],
    )


def test_cora_matches_pyg(shared_data, convert):
    path = shared_data / "graphs" / "npz" / "cora.npz"
    (graph,), data = convert(path), read_npz(str(path), to_undirected=False)
    assert_array_identical(graph["x"], data.x)
    assert_array_identical(graph["edge_index"], data.edge_index)
    assert graph["y"].tolist() == data.y.tolist()
    assert (graph["id"], graph.schema["y"].vocabulary[0]) == ("cora", "Case_Based")


def make_data(nodes):
    edges = torch.tensor([[0, 1], [1, nodes - 1]])
    return Data(x=torch.rand(nodes, 3), edge_index=edges, y=torch.tensor([nodes]))


def test_pyg_files_are_converted(tmp_path, convert):
    items = [make_data(n) for n in (3, 4, 5)]
    torch.save(items, tmp_path / "list.pt")
    InMemoryDataset.save(items, str(tmp_path / "saved.pt"))
    torch.save(InMemoryDataset.collate(items), tmp_path / "old.pt")
    for name in "list.pt", "saved.pt", "old.pt":
        assert_equals_pyg(convert(tmp_path / name), items)
    (tmp_path / "each").mkdir()
    for name, item in zip("abc", items, strict=True):
        torch.save(item, tmp_path / "each" / f"{name}.pt")
    graphs = convert(tmp_path / "each")
    assert [graph["id"] for graph in graphs] == ["a", "b", "c"]
    assert_equals_pyg(graphs, items)


def test_heterogeneous_pyg_file_is_converted(tmp_path, convert):
    item = HeteroData()
    item["a"].x, item["b"].x = torch.rand(3, 2), torch.rand(4, 2)
    item["a", "to", "b"].edge_index = torch.tensor([[2], [3]])
    InMemoryDataset.save([item, item], str(tmp_path / "f.pt"))
    _, graph = convert(tmp_path / "f.pt")
    assert graph["a__to__b.edge_index"].tolist() == [[2], [3]]


class CustomData(Data):
    """A user-defined subclass, which `weights_only` loading rejects."""


def test_custom_classes_require_unpickle_torch(tmp_path, convert):
    torch.save([CustomData(**make_data(3).to_dict())], tmp_path / "f.pt")
    with pytest.raises(GraphRecordError, match=r"f\.pt.*CustomData.*--unpickle-torch"):
        convert(tmp_path / "f.pt")
    assert convert(tmp_path / "f.pt", unpickle_torch=True)[0].num_nodes == 3
    torch.save({"weight": torch.ones(2)}, tmp_path / "f.pt")
    with pytest.raises(GraphRecordError, match="contains a dict"):
        convert(tmp_path / "f.pt")
