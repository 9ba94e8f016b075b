"""--like, which extends an existing dataset, and --shuffle."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from graphrecord import Field, Graph, GraphRecordError, Reader, Writer, convert_files
from graphrecord.commands.convert import main
from graphrecord.convert import shuffling

STRUCTURES = Path(__file__).parents[2] / "fixtures" / "structures"
HELIX, HAIRPIN = STRUCTURES / "helix.pdb", STRUCTURES / "hairpin.cif"


@pytest.fixture(autouse=True)
def chdir_to_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def convert(inputs, output, **options):
    return convert_files(inputs, output, workers=1, **options)


def write_graphs(path, graphs, **options):
    with Writer(path, **options) as writer:
        for graph in graphs:
            writer.write(graph)


def read_directory(directory):
    return {path.name: path.read_bytes() for path in Path(directory).iterdir()}


@pytest.mark.parametrize(
    "options", [{"radius": 8, "compression": "zstd"}, {"per_chain": True, "nodes": "atoms"}]
)
def test_like_reuses_reference_settings(options):
    convert([HAIRPIN, HELIX], "data/a.tfrecord", **options)
    summary = convert(STRUCTURES, "data/b.tfrecord", like="data")
    remaining = sorted(set(STRUCTURES.iterdir()) - {HAIRPIN, HELIX})
    convert(remaining, "expected.tfrecord", **options)
    assert Path("data/b.tfrecord").read_bytes() == Path("expected.tfrecord").read_bytes()
    assert summary.known == 2


def test_like_writes_nothing_without_new_inputs(capsys):
    convert(HELIX, "data/a.tfrecord")
    before = read_directory("data")
    Path("helix.pdb").write_text("Skipped by its id, so never parsed.")
    assert main(["helix.pdb", "-o", "data/b.tfrecord", "--like", "data"]) == 0
    assert "nothing is new" in capsys.readouterr().out
    assert read_directory("data") == before


def test_like_excludes_output_from_reference_dataset():
    convert(HELIX, "data/a.tfrecord")
    shutil.copytree(STRUCTURES, "in")
    Path("in/z.pdb").touch()
    with pytest.raises(GraphRecordError, match="--skip-bad"):
        convert("in", "data/b.tfrecord", like="data")
    for _ in range(2):
        convert("in", "data/b.tfrecord", like="data", skip_bad=True, overwrite=True)
        assert sorted(Reader("data").column("id")) == sorted(p.stem for p in STRUCTURES.iterdir())
    with pytest.raises(GraphRecordError, match="no graphs other than"):
        convert(HAIRPIN, "data/a.tfrecord", like="data/a.tfrecord", overwrite=True)


def test_like_drops_fields_absent_from_reference():
    convert(HELIX, "data/a.tfrecord", featurise=lambda g: g.replace(x=None, b_factor=None))
    convert(HAIRPIN, "data/b.tfrecord", like="data")
    assert Reader("data/b.tfrecord").schema == Reader("data/a.tfrecord").schema


@pytest.mark.parametrize(
    ("inputs", "options", "field"),
    [
        ("new.npz", {"node_array": ["pos=R", "force=F"]}, "force"),
        ("new.npz", {"node_array": "pos=R", "graph_array": "F"}, "F"),
        ("new.npz", {"node_array": "pos=R", "adjacency": "F"}, "edge_index"),
        ("new.npz", {"read": lambda path: Graph({"v": np.ones(3)})}, "v"),
        (HELIX, {"labels": "t.csv", "target": "t"}, "y"),
        (HELIX, {"featurise": lambda graph: graph.replace(depth=Field(1))}, "depth"),
        (HELIX, {"all_atoms": True}, "atom_pos"),
    ],
)
def test_like_rejects_requested_field_that_reference_lacks(inputs, options, field):
    np.savez("old.npz", R=np.eye(3))
    np.savez("new.npz", R=np.eye(3), F=np.eye(3))
    Path("t.csv").write_text("id,t\nhelix,1\n")
    convert("old.npz", "a.tfrecord", node_array="pos=R")
    with pytest.raises(GraphRecordError, match=f"request the field '{field}'"):
        convert(inputs, "b.tfrecord", like="a.tfrecord", skip_bad=True, **options)


def test_like_keeps_float64_targets_and_never_narrows_them():
    write_graphs("old.tfrecord", [Graph(context={"id": "a"})])
    write_graphs("new.tfrecord", [Graph(context={"id": "b"})])
    Path("narrow.csv").write_text("id,t\na,1\nb,0.1\n")
    Path("wide.csv").write_text("id,t\na,-76432.123456\nb,-76432.124456\n")
    for name in "narrow", "wide":
        convert("old.tfrecord", f"{name}/a.tfrecord", labels=f"{name}.csv", target="t")
    convert("new.tfrecord", "wide/b.tfrecord", like="wide", labels="narrow.csv")
    assert Reader("wide").column("y").tolist() == [[-76432.123456], [0.1]]
    with pytest.raises(GraphRecordError, match=r"'t' needs float64.*'y' .* is float32"):
        convert("new.tfrecord", "narrow/b.tfrecord", like="narrow", labels="wide.csv")


def test_like_matches_classes_in_another_unicode_form():
    def make_labelled_graph(name, *classes):
        return Graph(context={"id": name, "y": Field(0, vocabulary=classes)})

    write_graphs("data/a.tfrecord", [make_labelled_graph("a", "tea", "cafe\u0301")])
    write_graphs("labelled.tfrecord", [make_labelled_graph("b", "caf\u00e9")])
    write_graphs("unlabelled.tfrecord", [Graph(context={"id": "c"})])
    Path("t.csv").write_bytes("id,drink\nc,caf\u00e9\n".encode())
    convert("labelled.tfrecord", "data/b.tfrecord", like="data")
    convert("unlabelled.tfrecord", "data/c.tfrecord", like="data", labels="t.csv")
    assert Reader("data").column("y").tolist() == [0, 1, 1]
    assert Reader("data").schema["y"].vocabulary == ("tea", "cafe\u0301")


def test_like_rejects_conflicting_settings():
    convert(HELIX, "a.tfrecord", neighbours=5)
    convert(HAIRPIN, "other.tfrecord", neighbours=6)
    for inputs, options in (HAIRPIN, {"neighbours": 6}), ("other.tfrecord", {}):
        with pytest.raises(GraphRecordError, match=r"incompatible with those of a\.tfrecord"):
            convert(inputs, "b.tfrecord", like="a.tfrecord", skip_bad=True, **options)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"target": "fold"}, {"y": 1}),
        ({"target": "t"}, {"y": [3]}),
        ({"multi_label": "ec"}, {"y": [0, 1, 1]}),
        ({"target": "t", "classes": "n", "multi_label": "ec"}, {"y": [3], "n": 1, "ec": [0, 1, 1]}),
    ],
)
def test_like_preserves_label_columns_and_class_indices(options, expected):
    write_graphs("old.tfrecord", (Graph(context={"id": name}) for name in "ab"))
    write_graphs("new.tfrecord", (Graph(context={"id": name}) for name in "bc"))
    Path("old.csv").write_text("id,t,fold,n,ec\na,1,alpha,5,x;y\nb,2,beta,7,z\n")
    Path("new.csv").write_text("id,fold,t,n,ec\nc,beta,3,7,z;y\nunused,coil,4,9,w\n")
    convert("old.tfrecord", "data/a.tfrecord", labels="old.csv", **options)
    with pytest.raises(GraphRecordError, match="field 'y' is missing"):
        convert("new.tfrecord", "data/b.tfrecord", like="data")
    convert("new.tfrecord", "data/b.tfrecord", like="data", labels="new.csv")
    *_, added = graphs = list(Reader("data"))
    assert [graph["id"] for graph in graphs] == ["a", "b", "c"]
    assert {name: added[name].tolist() for name in expected} == expected


def test_like_remaps_classes_and_appends_new_ones():
    def make_graph(name, class_index, *classes):
        return Graph(context={"id": name, "y": Field(class_index, vocabulary=classes)})

    write_graphs("a.tfrecord", [make_graph("a", 0, "alpha", "beta")])
    write_graphs("new.tfrecord", [make_graph("b", 0, "beta", "coil")])
    convert("new.tfrecord", "b.tfrecord", like="a.tfrecord")
    write_graphs("coil.tfrecord", [make_graph("c", 1, "beta", "coil")])
    convert("coil.tfrecord", "c.tfrecord", like="a.tfrecord")
    reader = Reader(["a.tfrecord", "b.tfrecord", "c.tfrecord"])
    assert reader.column("y").tolist() == [0, 1, 2]
    assert reader.schema["y"].vocabulary == ("alpha", "beta", "coil")


def test_like_rejects_new_multi_label_class():
    Path("t.csv").write_text("id,ec\nhelix,x;y\n")
    convert(HELIX, "a.tfrecord", labels="t.csv", multi_label="ec")
    Path("t.csv").write_text("id,ec\nhairpin,x;z\n")
    with pytest.raises(GraphRecordError, match=r"line 2: .* no column for the class 'z'"):
        convert(HAIRPIN, "b.tfrecord", like="a.tfrecord", labels="t.csv")


def make_graph(number):
    return Graph(nodes={"x": np.full(number % 5, number)}, context={"id": f"g{number}"})


def convert_shuffled(output, counts, **options):
    """With `read`, each input file is one task, so `counts` are the graph counts per task."""
    Path(directory := f"{output}-in").mkdir()
    for index in range(len(counts)):
        Path(directory, f"{index:02}").write_text("-")

    def read(path):
        start = sum(counts[: int(path.name)])
        return map(make_graph, range(start, start + counts[int(path.name)]))

    convert(directory, f"{output}/g", read=read, shuffle=True, shard_bytes=6000, **options)
    return [int(name[1:]) for name in Reader(output).column("id")]


def test_shuffle_order_depends_only_on_seed(monkeypatch):
    order = convert_shuffled("one", [120])
    assert sorted(order) == list(range(120))
    assert abs(np.corrcoef(order, range(120))[0, 1]) < 0.3
    assert list(Reader("one")) == list(map(make_graph, order))
    convert_shuffled("partitioned", [60, 1, 59])
    monkeypatch.setattr(shuffling, "MAX_FAN_OUT", 2)
    with ThreadPoolExecutor(2) as executor:
        convert_shuffled("multi_round", [1, 1, 50, 8, 60], executor=executor)
    assert read_directory("one") == read_directory("partitioned") == read_directory("multi_round")
    assert convert_shuffled("other", [120], seed=1) != order
    assert convert_shuffled("few", [1] * 5) == convert_shuffled("whole", [5])
