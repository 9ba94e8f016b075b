"""Joined and merged data must equal the same graphs written to one file."""

import pickle
from pathlib import Path

import fsspec
import numpy as np
import pytest
from samples import (
    assert_same_batch,
    get_index_path,
    make_heterogeneous_graph,
    make_molecule,
    write_graphs,
)
from torch.utils.data import DataLoader

from graphrecord import Field, Graph, GraphDataset, GraphRecordError, Join, Reader, collate
from graphrecord.convert.protein import read_graphs

GRAPHS = [make_molecule(number) for number in range(12)]
IDS = [graph["id"] for graph in GRAPHS]


def make_embedding(graph):
    return np.full((graph.num_nodes, 3), graph["y"], "f2")


def make_side_graph(graph):
    return Graph(nodes={"emb": make_embedding(graph)}, context={"id": graph["id"]})


JOINED = [graph.replace(emb=Field(make_embedding(graph), "node")) for graph in GRAPHS]


@pytest.fixture
def main_path(tmp_path):
    return write_graphs(tmp_path / "main.tfrecord", GRAPHS)


def write_table(tmp_path, text, name="t.csv"):
    (tmp_path / name).write_text(text)
    return tmp_path / name


def assert_reader_equals(reader, graphs):
    """Compare `reader` with `graphs` individually, and in random batches with repeated indices."""
    assert list(reader) == graphs
    assert list(reader.schema) == list(graphs[0].schema) == list(reader[0])
    for name, sizes in reader.sizes.items():
        assert sizes.tolist() == [graph.sizes[name] for graph in graphs]
    rng = np.random.default_rng(0)
    batch_indices = [rng.integers(0, len(graphs), count).tolist() for count in (1, 5, 40)]
    copy = pickle.loads(pickle.dumps(reader))
    loader = DataLoader(
        copy, batch_sampler=batch_indices, collate_fn=lambda items: collate(items, "disjoint")
    )
    for batch, indices in zip(loader, batch_indices, strict=True):
        assert_same_batch(batch, collate([graphs[n] for n in indices], "disjoint"))


@pytest.mark.parametrize("order", [range(12), [5, 30, *range(11, 5, -1), *range(5)]])
def test_join_side_file_in_any_order(main_path, tmp_path, order):
    side = write_graphs(
        tmp_path / "side", (make_side_graph(make_molecule(n)) for n in order), shard_bytes=900
    )
    reader = Reader(main_path, join=side)
    assert_reader_equals(reader, JOINED)
    assert reader["m7"] == JOINED[7]
    assert set(reader.table()["file"]) == {str(main_path)}


def test_join_adds_sets_of_side_file(main_path, tmp_path):
    sides = [make_heterogeneous_graph(n).replace(id=Field(f"m{n}")) for n in range(12)]
    reader = Reader(main_path, join=write_graphs(tmp_path / "side", sides[::-1]))
    expected = [
        graph.replace(**{s.name: Field(side[s.name], s.over, *s[3:]) for s in side.schema.fields})
        for graph, side in zip(GRAPHS, sides, strict=True)
    ]
    assert_reader_equals(reader, expected)


def test_join_validates_set_sizes_on_open(main_path, tmp_path):
    sides = [make_side_graph(graph) for graph in GRAPHS]
    sides[4] = make_side_graph(make_molecule(4, node_count=30))
    side = write_graphs(tmp_path / "side", sides[::-1])
    with pytest.raises(
        GraphRecordError, match=f"30 in set 'node'.*'m4'.* has {GRAPHS[4].num_nodes}"
    ):
        Reader(main_path, join=side)
    assert list(Reader(main_path, join=side, fields=["y"]).schema) == ["y"]


def test_source_without_selected_fields_is_not_read(main_path, tmp_path):
    side = write_graphs(tmp_path / "side", map(make_side_graph, GRAPHS[::-1]))
    for corrupt_path, field in (side, "x"), (main_path, "emb"):
        data = corrupt_path.read_bytes()
        corrupt_path.write_bytes(bytes(len(data) - 4) + data[-4:])
        expected = [Graph(nodes={field: graph[field]}, sizes=graph.sizes) for graph in JOINED]
        assert_reader_equals(Reader(main_path, join=side, fields=[field]), expected)
        with pytest.raises(GraphRecordError, match=corrupt_path.name):
            Reader(main_path, join=side)[0]
        corrupt_path.write_bytes(data)


def test_join_table_and_mapping(main_path, tmp_path):
    rows = [f"m{n};{n / 2};{n % 3};c{n % 2};1e-{10 * n}" for n in range(13)]
    path = write_table(tmp_path, "\n".join(["ID;pH;count;cluster;e", *rows[::-1]]))
    columns = {
        "id": np.array(IDS[::-1]),
        "vector": np.arange(24).reshape(12, 2)[::-1],
        "fold": Field([n % 2 for n in range(11, -1, -1)], vocabulary=["a", "b"]),
    }
    reader = Reader(main_path, join=[path, columns])
    expected = [
        graph.replace(
            pH=Field(n / 2),
            count=Field(n % 3),
            cluster=Field(f"c{n % 2}"),
            e=Field(np.float64(f"1e-{10 * n}")),
            vector=Field([2 * n, 2 * n + 1]),
            fold=Field(n % 2, vocabulary=["a", "b"]),
        )
        for n, graph in enumerate(GRAPHS)
    ]
    assert_reader_equals(reader, expected)
    assert reader.table()["cluster"].tolist() == reader.column("cluster") == ["c0", "c1"] * 6
    assert reader.column("vector").tolist() == np.arange(24).reshape(12, 2).tolist()
    reader[0]["vector"][:] = 9
    reader.table()["count"][:] = 9
    assert reader[0] == expected[0]


def test_non_numeric_cell_in_numeric_column_logs_warning(main_path, tmp_path, caplog):
    path = write_table(tmp_path, "id,tm,name\nm1,61.5,a\nm2,#DIV/0!,7\nm3,48,b\n")
    assert Reader(main_path, join=Join(path, missing="drop")).column("tm") == [
        "61.5",
        "#DIV/0!",
        "48",
    ]
    assert "line 3, column 'tm': '#DIV/0!' is not" in caplog.text
    assert "column 'name'" not in caplog.text


@pytest.mark.parametrize("nodes", [3, 200])
def test_join_with_repeat_yields_one_graph_per_row(tmp_path, nodes, caplog):
    graphs = [make_molecule(number, nodes) for number in range(3)]
    main_path = write_graphs(tmp_path / "main", graphs)
    side = write_graphs(tmp_path / "side", map(make_side_graph, graphs))
    rows = [("m2", "A1G"), ("m0", "C2D"), ("m9", "lost"), ("m2", "E3F"), ("m0", "")]
    path = write_table(tmp_path, "id,mutation\n" + "\n".join(map(",".join, rows)))
    reader = Reader(main_path, join=[Join(path, repeat=True, missing="drop"), side])
    expected = [
        graphs[n].replace(mutation=Field(text), emb=Field(make_embedding(graphs[n]), "node"))
        for n, text in [(0, "C2D"), (0, ""), (2, "A1G"), (2, "E3F")]
    ]
    assert_reader_equals(reader, expected)
    assert reader.table()["y"].tolist() == [0, 0, 2, 2]
    assert "1 row(s)" in caplog.text
    with pytest.raises(
        GraphRecordError, match=r"'m0' twice, at line 3 of .* at line 6.*repeat=True"
    ):
        Reader(main_path, join=path)


def test_join_on_custom_keys(tmp_path):
    chains = [("1aki_A", "1aki"), ("4hhb_A", "4hhb"), ("4hhb_a", "4hhb")]
    graphs = [
        Graph(context={"id": graph_id, "entry": entry, "n": n, "kind": Field(n, vocabulary="xyz")})
        for n, (graph_id, entry) in enumerate(chains)
    ]
    main_path = write_graphs(tmp_path / "main", graphs)

    def join_labels(on, keys, **options):
        source = {on: keys, "label": list(range(len(keys)))}
        return Reader(main_path, join=Join(source, on=on, **options)).column("label").tolist()

    renamed = Join(write_table(tmp_path, "PDB code,z\n4hhb,5\n1aki,6\n"), on=("entry", "pdb code"))
    assert Reader(main_path, join=renamed, fields=["z"]).column("z").tolist() == [6, 5, 5]
    assert join_labels("entry", ["4HHB", "1aki"]) == [1, 0, 0]
    assert join_labels("id", ["4HHB_a", "4HHB_A", "1AKI_A"]) == [2, 1, 0]
    assert join_labels("id", ["4hhb_A", "1aki_a"], missing="drop") == [0]
    assert (
        join_labels("n", ["2", "01", "0", "1"])
        == join_labels("n", [2.0, 7.0, 0.0, 1.0])
        == [2, 3, 0]
    )
    assert join_labels("kind", ["z", "Y", "x"], missing="drop") == [2, 0]


def test_only_pdb_ids_match_case_insensitively(tmp_path, caplog):
    main_path = write_graphs(
        tmp_path / "main", [Graph(context={"id": s, "t": 0.1}) for s in ("c1ccccc1", "O")]
    )
    columns = {"id": ["C1CCCCC1", "O"], "z": [1, 2]}
    assert Reader(main_path, join=Join(columns, missing="drop")).column("id") == ["O"]
    assert "'C1CCCCC1' and 'c1ccccc1'" in caplog.text
    with pytest.raises(GraphRecordError, match="'t' is float32"):
        Reader(main_path, join=Join({"t": [0.1]}, on="t"))


def test_join_with_new_edge_index_requires_replacing_edge_fields(main_path, tmp_path):
    loops = [np.tile(np.arange(graph.num_nodes), (2, 1)) for graph in GRAPHS]
    rewired = [
        g.replace(edge_index=edge_index, edge_attr=None)
        for g, edge_index in zip(GRAPHS, loops, strict=True)
    ]
    side = Join(
        write_graphs(tmp_path / "side", [g.replace(x=None, y=None) for g in rewired]), replace=True
    )
    with pytest.raises(GraphRecordError, match="'edge_attr' belongs to the old edges"):
        Reader(main_path, join=side)
    assert_reader_equals(Reader(main_path, join=side, fields=list(rewired[0])), rewired)


def test_edge_fields_of_two_edge_orders_are_not_combined(main_path, tmp_path):
    sides = [
        Graph(
            {},
            g["edge_index"][:, ::-1],
            {"w": g["edge_attr"][::-1]},
            context={"id": g["id"]},
            sizes=g.sizes,
        )
        for g in GRAPHS
    ]
    side = write_graphs(tmp_path / "side", sides)
    with pytest.raises(GraphRecordError, match="'w' belongs to its own edge_index"):
        Reader(main_path, join=side, fields=["edge_attr", "w"])


@pytest.mark.parametrize(
    ("source", "outdated"),
    [
        ("pos", {"edge_attr"}),
        ("backbone", {"x", "pos", "edge_attr"}),
        ("residue_type", {"x", "sequence"}),
    ],
)
def test_join_that_replaces_a_source_rejects_its_derived_fields(tmp_path, source, outdated):
    (graph,) = read_graphs(Path(__file__).parents[2] / "fixtures" / "structures" / "helix.pdb")
    path = write_graphs(tmp_path / "main", [graph])
    side = graph.replace(**{name: None for name in graph if name not in ("id", source)})
    join = Join(write_graphs(tmp_path / "side", [side]), replace=True)
    for name in outdated:
        with pytest.raises(GraphRecordError, match=f"'{name}' was computed from the old"):
            Reader(path, join=join, fields=[source, name])
    other_names = [name for name in graph if name not in outdated]
    assert list(Reader(path, join=join, fields=other_names)[0]) == other_names


def test_missing_side_shard_skips_only_its_graphs(main_path, tmp_path, caplog):
    side = write_graphs(tmp_path / "side", map(make_side_graph, GRAPHS), shard_bytes=1)
    (tmp_path / "side-00003-of-00012").unlink()
    assert list(Reader(main_path, join=side, on_error="skip")) == JOINED[:3] + JOINED[4:]
    assert "Skipping 1 graph(s) with no row" in caplog.text


def test_missing_keys_are_rejected_or_dropped(main_path):
    columns = {"id": IDS[:3:-1], "z": np.arange(11, 3, -1)}
    with pytest.raises(GraphRecordError, match=r"4 of the 12 .*'m0', 'm1'.*missing=\"drop\""):
        Reader(main_path, join=columns)
    reader = Reader(main_path, join=Join(columns, missing="drop"))
    assert_reader_equals(reader, [graph.replace(z=Field(graph["y"])) for graph in GRAPHS[4:]])
    assert "m0" not in reader
    with pytest.raises(GraphRecordError, match=r"12 of the 12.*begin with 'm0.pdb'"):
        Reader(main_path, join=Join({"id": ["m0.pdb"], "z": [1]}, missing="drop"))


def test_field_name_conflict_requires_replace(main_path):
    columns = {"id": IDS, "y": np.arange(12.0)}
    with pytest.raises(GraphRecordError, match=r"'y' already.*replace=True"):
        Reader(main_path, join=columns)
    assert list(Reader(main_path, join=columns | {"z": [None] * 12}, fields=["x"]).schema) == ["x"]
    expected = [graph.replace(y=np.float64(graph["y"])) for graph in GRAPHS]
    assert_reader_equals(Reader(main_path, join=Join(columns, replace=True)), expected)


@pytest.mark.parametrize(
    ("make_join", "message"),
    [
        (lambda: {"name": IDS}, r"it has no field 'id'.*\['name'\]"),
        (lambda: Join({"z": IDS}, on="z"), "the graphs have no field 'z'"),
        (lambda: {"id": IDS, "z": [1]}, "differ in length"),
        (lambda: {"id": IDS, "z": 1}, "'z': a column needs a value for each row"),
        (lambda: {"id": IDS, "z": ["a", 1] * 6}, "mixes text with 1"),
        (lambda: {"id": IDS, "z": [graph["x"] for graph in GRAPHS]}, "differ in length"),
        (lambda: {"id": IDS, "edge_index": IDS}, "reserved"),
        (lambda: {"id": [], "z": []}, "none at all"),
        (lambda: Join("t.csv", missing="keep"), "one of 'error', 'drop'"),
        (lambda: "absent.csv", "absent.csv: no such file"),
        (lambda: Join("t.csv", on=["id", "chain"]), "on= takes one key"),
        (lambda: 3, "Expected a path"),
    ],
)
def test_invalid_joins_are_rejected(main_path, make_join, message):
    with pytest.raises(GraphRecordError, match=message):
        Reader(main_path, join=make_join())


@pytest.mark.parametrize("indexed", [True, False])
@pytest.mark.parametrize("corrupt_name", ["main.tfrecord", "side"])
def test_corrupt_record_in_either_source_skips_one_graph(
    main_path, tmp_path, corrupt_name, indexed
):
    side = write_graphs(tmp_path / "side", map(make_side_graph, GRAPHS[::-1]))
    path = tmp_path / corrupt_name
    path.write_bytes(path.read_bytes().replace(b"m5\x69", b"m6\x69"))
    if not indexed:
        get_index_path(path).unlink()
    with pytest.raises(GraphRecordError, match=f"{corrupt_name}: record"):
        list(Reader(main_path, join=side))
    assert list(Reader(main_path, join=side, on_error="skip")) == JOINED[:5] + JOINED[6:]


@pytest.mark.parametrize("layout", ["disjoint", "padded"])
@pytest.mark.parametrize("limits", [{"batch_size": 5}, {"max_nodes": 20}, {"ids": ["m9", "m2"]}])
def test_joined_dataset_batches_equal_single_file_batches(main_path, tmp_path, layout, limits):
    def make_extra_fields(graph):
        return {"emb": Field(make_embedding(graph), "node"), "w": Field(graph["edge_attr"], "edge")}

    sides = [
        Graph(fields=make_extra_fields(graph), context={"id": graph["id"]})
        for graph in GRAPHS[::-1]
    ]
    combined_path = write_graphs(
        tmp_path / "whole", [graph.replace(**make_extra_fields(graph)) for graph in GRAPHS]
    )
    options = {"shuffle": True, "batch_size": 7, "layout": layout, "world_size": 2, **limits}
    joined = GraphDataset(main_path, join=write_graphs(tmp_path / "side", sides), rank=1, **options)
    for actual, expected in zip(
        joined, GraphDataset(combined_path, rank=1, **options), strict=True
    ):
        assert_same_batch(actual, expected)


def test_resume_rejects_changed_join_source(main_path, tmp_path):
    def make_dataset(source):
        return GraphDataset(main_path, join=source, shuffle=True, batch_size=4)

    side = write_graphs(tmp_path / "side", map(make_side_graph, GRAPHS))
    labels = {"id": IDS, "z": np.arange(12)}
    batches = iter(first := make_dataset([side, labels]))
    next(batches)
    state, remaining_ids = first.state_dict(), [batch["id"] for batch in batches]
    (resumed := make_dataset([side, labels])).load_state_dict(state)
    assert [batch["id"] for batch in resumed] == remaining_ids
    assert len(first) == len(remaining_ids) + 1 == 3
    other = write_graphs(
        tmp_path / "other", [make_side_graph(g.replace(y=g["y"] + 1)) for g in GRAPHS]
    )
    for changed in [other, labels], [side, labels | {"z": np.arange(12) % 11}], side:
        with pytest.raises(GraphRecordError, match="CRC"):
            make_dataset(changed).load_state_dict(state)


def test_ids_select_all_repeated_rows_in_workers_and_from_urls(tmp_path):
    url = f"memory://{tmp_path.name}"
    write_graphs(f"{url}/main", GRAPHS)
    write_graphs(f"{url}/side", map(make_side_graph, GRAPHS))
    with fsspec.open(f"{url}/variants.txt.gz", "wt", compression="gzip") as stream:
        stream.write("id\tv\n" + "".join(f"{name}\t{v}\n" for v in (1, 2) for name in IDS))
    join = [Join(f"{url}/variants.txt.gz", repeat=True), f"{url}/side"]
    dataset = GraphDataset(f"{url}/main", join=join, ids=["m7", "m3"], batch_size=2)
    batches = list(DataLoader(dataset, None, num_workers=1, multiprocessing_context="fork"))
    assert [(b["id"], b["v"].tolist(), b["emb"].unique().tolist()) for b in batches] == [
        ([f"m{n}"] * 2, [1, 2], [n]) for n in (7, 3)
    ]


def test_keys_with_hash_collisions_are_distinguished(main_path, monkeypatch):
    monkeypatch.setattr("graphrecord.dataset_io.read.keys.hash", len, raising=False)
    assert Reader(main_path, join={"id": IDS[::-1], "z": range(12)}).column("z")[0] == 11
    assert len(Reader(main_path, join=Join({"id": ["m3"], "z": [1]}, missing="drop"))) == 1
    assert Reader(main_path)["m4"] == GRAPHS[4]
    assert len(Reader(main_path, join={"id": IDS, "z": range(12)})) == 12


def copy_with_metadata(graph, field_order=None, **metadata):
    specs = [graph.schema[name] for name in field_order or graph]
    fields = {s.name: Field(graph[s.name], s.over, *s[3:]) for s in specs}
    return Graph(fields=fields, metadata=metadata)


@pytest.mark.parametrize("nodes", [None, 200])
def test_files_with_different_schemas_are_read_on_common_fields(tmp_path, nodes, caplog):
    graphs = [make_molecule(number, nodes) for number in range(12)]
    names = list(graphs[0])
    wider = [graph.replace(mass=Field([1.0], "atom")) for graph in graphs]
    write_graphs(tmp_path / "a", [copy_with_metadata(graph, created="May") for graph in graphs[:4]])
    write_graphs(
        tmp_path / "b",
        [copy_with_metadata(graph, ["mass", *names[::-1]], created="June") for graph in wider[4:9]],
    )
    write_graphs(tmp_path / "c", [])
    write_graphs(
        tmp_path / "d",
        [copy_with_metadata(graph, created="May") for graph in graphs[9:]],
        compression="zstd",
    )
    with pytest.raises(GraphRecordError, match=r"'mass' is missing.*fields=\['x', 'edge_index'"):
        Reader(tmp_path)
    reader = Reader(tmp_path, fields=names)
    assert_reader_equals(reader, graphs)
    assert reader.table()["id"].tolist() == IDS
    assert [path[-1] for path in reader.table()["file"]] == list("aaaabbbbbddd")
    assert "['created']" in caplog.text
    masses = Join({"id": IDS, "mass": np.arange(12)}, replace=True)
    assert Reader(tmp_path, join=masses).column("mass").tolist() == list(range(12))


@pytest.mark.parametrize(
    ("second_vocabulary", "message"),
    [(["b", "a"], "0 is 'b', not 'a'"), (["a", "c", "b"], "1 is 'b', not 'c'"), ([], "vocabulary")],
)
def test_conflicting_vocabularies_are_rejected(tmp_path, second_vocabulary, message):
    for name, vocabulary in ("a", ["a", "b"]), ("b", second_vocabulary), ("c", ["a", "b", "c"]):
        write_graphs(
            tmp_path / name, [Graph(context={"y": Field(1, vocabulary=vocabulary), "id": name})]
        )
    with pytest.raises(GraphRecordError, match=message):
        Reader([tmp_path / "a", tmp_path / "b"], fields=["y"])
    assert Reader(tmp_path, fields=["id"]).column("id") == ["a", "b", "c"]
    assert Reader([tmp_path / "a", tmp_path / "c"]).schema["y"].vocabulary == ("a", "b", "c")


def test_file_without_valid_graphs_preserves_positions(tmp_path):
    for number, name in enumerate("abcd"):
        write_graphs(tmp_path / name, [copy_with_metadata(GRAPHS[number], created=name)])
    (tmp_path / "b").write_bytes((tmp_path / "b").read_bytes()[:50])
    get_index_path(tmp_path / "b").unlink()
    reader = Reader(tmp_path, on_error="skip")
    assert (list(reader), reader[3]) == ([GRAPHS[0], *GRAPHS[2:4]], GRAPHS[3])
    with pytest.raises(GraphRecordError, match="lost to data corruption"):
        reader[1]
    with pytest.raises(GraphRecordError, match="has no valid graph"):
        Reader(tmp_path / "a", join=tmp_path / "b", on_error="skip")


def test_conflicting_field_defining_metadata_is_rejected(tmp_path):
    write_graphs(tmp_path / "a", [copy_with_metadata(GRAPHS[0], neighbours="30")])
    write_graphs(tmp_path / "b", [copy_with_metadata(GRAPHS[1], neighbours="16", points="x")])
    with pytest.raises(GraphRecordError, match="'edge_index' was made with neighbours=16, not 30"):
        Reader(tmp_path)
    assert Reader(tmp_path, fields=["x", "y"]).schema.metadata == {"points": "x"}


def test_repeated_rows_do_not_alias_string_lists(tmp_path):
    def mutate_letter(graph):
        graph["letters"][int(graph["at"])] = "W"
        return graph

    path = write_graphs(tmp_path / "g", [Graph(nodes={"letters": ["A"] * 3}, context={"id": "a"})])
    rows = Join({"id": ["a"] * 6, "at": [0, 1, 2] * 2}, repeat=True)
    batches = GraphDataset(path, join=rows, transform=mutate_letter, batch_size=1)
    assert ["".join(batch["letters"]) for batch in batches] == ["WAA", "AWA", "AAW"] * 2
