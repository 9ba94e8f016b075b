"""TF-GNN, MeshGraphNets and ProteinNet records, compared with their reference parsers."""

import json
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from samples import write_graphs
from test_external_examples import make_feature, write_tf_examples

from graphrecord import GraphDataset, GraphRecordError, Reader, read_records
from graphrecord import transforms as T


@pytest.fixture(scope="module")
def tfgnn_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("gnn")
    program = [sys.executable, Path(__file__).with_name("tfgnn_program.py"), directory]
    subprocess.run(program, env=os.environ | {"TF_USE_LEGACY_KERAS": "1"}, check=True)
    return directory


def describe_fields(graph):
    fields = {}
    for spec in graph.schema.fields:
        value = graph[spec.name]
        if spec.is_string:
            flat = [text.decode() for text in (value if spec.dims else [value])]
        else:
            flat = value.ravel().tolist()
        fields[spec.name] = [spec.dtype, flat]
    return fields


def assert_round_trips(source, tmp_path):
    graphs = list(pickle.loads(pickle.dumps(Reader(source))))
    assert list(Reader(write_graphs(tmp_path / "native", graphs))) == graphs


def test_graph_tensors_match_tfgnn(tfgnn_directory, tmp_path):
    graphs = list(Reader(tfgnn_directory / "rich"))
    for graph, expected in zip(
        graphs, json.loads((tfgnn_directory / "rich.json").read_text()), strict=True
    ):
        assert describe_fields(graph) == expected["fields"]
        assert expected["sizes"].items() <= graph.sizes.items()
    assert graphs[1]["paper.x"].shape[1:] == (2, 3)
    assert graphs[1]["paper.rows.d2"].shape == (graphs[1].sizes["paper"], 2)
    (batch,) = GraphDataset(tfgnn_directory / "rich", batch_size=4)
    name, starts = "author__writes__paper.edge_index", np.zeros((2, 1), int)
    parts = []
    for graph in graphs:
        parts.append(graph[name] + starts)
        starts += [[graph.sizes["author"]], [graph.sizes["paper"]]]
    assert np.array_equal(batch[name], np.hstack(parts))
    assert_round_trips(tfgnn_directory / "rich", tmp_path)


def test_homogeneous_graph_tensors_with_prefix_use_standard_names(tfgnn_directory):
    names = {
        "atoms.x": "x",
        "atoms.kind": "node.kind",
        "atoms__bonds__atoms.kind": "edge.kind",
        "atoms__bonds__atoms.edge_index": "edge_index",
    }
    expected = json.loads((tfgnn_directory / "simple.json").read_text())
    assert list(map(describe_fields, Reader(tfgnn_directory / "simple"))) == [
        {names[name]: value for name, value in record["fields"].items()} for record in expected
    ]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"paper"', '"article"', r"'nodes/article\..*|index"),
        ("size: 3", "size: 4", r"record 0.*'nodes/paper.x' has \d+ values"),
        ("DT_BOOL", "DT_FLOAT", "'nodes/paper.open' does not hold the float32"),
        ("context {", "context {{", "graph_schema.pbtxt beside it is not valid"),
    ],
)
def test_mismatched_graph_schema_is_rejected(tfgnn_directory, tmp_path, old, new, message):
    schema = shutil.copytree(tfgnn_directory / "rich", tmp_path / "g") / "graph_schema.pbtxt"
    schema.write_text(schema.read_text().replace(old, new))
    with pytest.raises(GraphRecordError, match=message):
        Reader(tmp_path / "g")


def write_mesh_files(directory, features, records):
    meta = {"simulator": "comsol", "dt": 0.01, "trajectory_length": 2, "features": features}
    (directory / "meta.json").write_text(json.dumps(meta))
    return write_tf_examples(
        directory / "train.tfrecord", [{k: [v.tobytes()] for k, v in r.items()} for r in records]
    )


def test_static_mesh_is_decoded(tmp_path):
    rng = np.random.default_rng(0)
    features = {
        "cells": {"type": "static", "shape": [1, -1, 3], "dtype": "int32"},
        "node_type": {"type": "static", "shape": [1, -1, 1], "dtype": "int32"},
        "velocity": {"type": "dynamic", "shape": [2, -1, 2], "dtype": "float32"},
    }
    records = [
        {
            "cells": rng.integers(0, n, (1, 4, 3), np.int32),
            "node_type": rng.integers(0, 9, (1, n, 1), np.int32),
            "velocity": rng.random((2, n, 2), np.float32),
        }
        for n in (4, 9000)
    ]
    path = write_mesh_files(tmp_path, features, records)
    for graph, record in zip(Reader(path), records, strict=True):
        assert np.array_equal(graph["velocity"][:, 1], record["velocity"][1])
        assert np.array_equal(graph["node_type"], record["node_type"][0])
        assert graph.schema.metadata == {"simulator": "comsol", "dt": "0.01"}
    (batch,) = GraphDataset(path, batch_size=2)
    assert np.array_equal(
        batch["cells"], np.vstack([records[0]["cells"][0], records[1]["cells"][0] + 4])
    )
    assert_round_trips(path, tmp_path)
    (tmp_path / "meta.json").write_text("{}")
    with pytest.raises(GraphRecordError, match=r"meta\.json beside it"):
        Reader(path)


def test_mesh_features_are_declared(tmp_path):
    names = "world_pos", "prev|world_pos", "velocity", "sizing_field"
    features = {
        name: {"type": "dynamic", "shape": [2, -1, 3], "dtype": "float32"} for name in names
    }
    features["mesh_pos"] = {"type": "static", "shape": [1, -1, 2], "dtype": "float32"}
    record = dict.fromkeys(names, np.ones((2, 5, 3), "f4")) | {"mesh_pos": np.ones((1, 5, 2), "f4")}
    (graph,) = Reader(write_mesh_files(tmp_path, features, [record]))
    for transform, expected in (T.RandomJitter(1), names[:2]), (T.RandomRotate(), names[:3]):
        result = transform(graph, 0)
        assert {name for name in graph if (result[name] != graph[name]).any()} == {*expected}


def test_dynamic_mesh_is_decoded(tmp_path):
    features = {
        "cells": {"type": "dynamic_varlen", "shape": [-1, 3], "dtype": "int32"},
        "mesh_pos": {"type": "dynamic_varlen", "shape": [-1, 2], "dtype": "float32"},
        # The published metadata declares width 4, but the data has width 3.
        "sizing_field": {"type": "dynamic_varlen", "shape": [-1, 4], "dtype": "<dtype: 'float32'>"},
    }
    record = {
        "cells": np.int32([[0, 1, 2], [0, 1, 2], [1, 2, 3]]),
        "length_cells": np.int32([1, 2]),
        "mesh_pos": np.ones((7, 2), np.float32),
        "length_mesh_pos": np.int32([3, 4]),
        "sizing_field": np.ones((7, 3), np.float32),
        "length_sizing_field": np.int32([3, 4]),
    }
    out_of_range_record = record | {"cells": np.int32([[0, 1, 3], [0, 1, 2], [1, 2, 3]])}
    reader = Reader(write_mesh_files(tmp_path, features, [record, out_of_range_record]))
    graph = reader[0]
    assert graph["cells"].tolist() == [[0, 1, 2], [3, 4, 5], [4, 5, 6]]
    assert graph["node_frame"].tolist() == [0, 0, 0, 1, 1, 1, 1]
    assert graph["cell_frame"].tolist() == [0, 1, 1]
    assert graph.schema["sizing_field"].dims == ("node", 3)
    with pytest.raises(GraphRecordError, match=r"record 1.*a node that its frame does not have"):
        reader[1]


def test_real_proteinnet_matches_tensorflow(shared_data, tmp_path):
    path = shared_data / "tfrecord" / "proteinnet_sample.tfrecord"
    widths = {"evolutionary": 20, "tertiary": 3, "mask": 1}
    lists = {name: tf.io.FixedLenSequenceFeature([n], tf.float32) for name, n in widths.items()}
    lists["primary"] = tf.io.FixedLenSequenceFeature([], tf.int64)
    _, parsed = tf.io.parse_single_sequence_example(next(read_records(path)), None, lists)
    (graph,) = Reader(path)
    assert graph["id"] == "TBM#T0366"
    assert np.allclose(graph["backbone"].reshape(-1, 3) * 100, parsed["tertiary"])
    assert np.array_equal(graph["mask"], parsed["mask"][:, 0])
    assert np.array_equal(graph["residue_type"], parsed["primary"])
    assert np.array_equal(graph["evolutionary"], parsed["evolutionary"])
    present = graph["mask"][1:] & graph["mask"][:-1]
    steps = np.linalg.norm(np.diff(graph["pos"], axis=0), axis=1)[present]
    assert not graph["mask"].all()
    assert np.median(steps) == pytest.approx(3.8, abs=0.05)
    assert graph.schema["pos"].unit == "angstrom"
    crop = T.RandomCrop(20)(T.RandomJitter(1)(centred := T.Center()(graph), 0), 0)
    assert np.abs(centred["pos"][graph["mask"]].mean(0)).max() < 1e-4
    assert not centred["backbone"][~graph["mask"]].any()
    assert np.array_equal(crop["pos"], crop["backbone"][:, 1])
    assert len(crop["sequence"]) == 20
    assert_round_trips(path, tmp_path)


def write_sequence_examples(path, records):
    with tf.io.TFRecordWriter(str(path)) as writer:
        for context, lists in records:
            example = tf.train.SequenceExample(
                context={
                    "feature": {name: make_feature(values) for name, values in context.items()}
                },
                feature_lists={
                    "feature_list": {n: {"feature": map(make_feature, s)} for n, s in lists.items()}
                },
            )
            writer.write(example.SerializeToString())
    return path


def test_proteinnet_missing_features_are_filled_and_masked(tmp_path):
    full = {"tertiary": [[100.0] * 3] * 3, "evolutionary": [[0.5] * 21], "secondary": [[1]]}
    records = [({"id": [b"a"]}, {"primary": [[1]]}), ({"id": [b"b"]}, {"primary": [[19]], **full})]
    (batch,) = GraphDataset(write_sequence_examples(tmp_path / "f", records), batch_size=2)
    assert batch["sequence"] == ["C", "Y"]
    assert batch["mask"].tolist() == batch["has_evolutionary"].tolist() == [False, True]
    assert batch["pos"].tolist() == [[0, 0, 0], [1, 1, 1]]
    assert batch["secondary"].tolist() == [8, 1]


def test_feature_lists_absent_from_first_record_are_read(tmp_path):
    records = [({"n": [0]}, {}), ({"n": [1]}, {"v": [[1]]}), ({"n": [2]}, {"v": [[2, 3]]})]
    (batch,) = GraphDataset(write_sequence_examples(tmp_path / "f", records), batch_size=3)
    assert (batch["v"].tolist(), batch["v_lengths"].tolist()) == ([1, 2, 3], [1, 2])


def test_generated_lengths_field_never_overwrites_feature(tmp_path):
    even = write_sequence_examples(tmp_path / "even", [({"v_lengths": [9]}, {"v": [[1], [2]]})])
    assert Reader(even)[0]["v"].tolist() == [[1], [2]]
    uneven = write_sequence_examples(
        tmp_path / "uneven", [({"v_lengths": [9]}, {"v": [[1], [2, 3]]})]
    )
    with pytest.raises(GraphRecordError, match="needs the name 'v_lengths'"):
        Reader(uneven)


def write_particle_files(directory, dim, with_context):
    rng = np.random.default_rng(0)
    records = []
    for key, count in enumerate([5, 1, 9000]):
        lists = {"position": [[rng.random((count, dim), "f4").tobytes()] for _ in range(4)]}
        if with_context:
            lists["step_context"] = [[rng.random(2, "f4").tobytes()] for _ in range(4)]
        types = rng.integers(9, size=count).tobytes()
        records.append(({"key": [key], "particle_type": [types]}, lists))
    metadata = {"dim": dim, "sequence_length": 3, "bounds": [[0.1, 0.9]] * dim}
    (directory / "metadata.json").write_text(json.dumps(metadata))
    return write_sequence_examples(directory / "train.tfrecord", records)


@pytest.mark.parametrize(("dim", "with_context"), [(2, False), (3, True)])
def test_particle_trajectories_match_tensorflow(tmp_path, dim, with_context):
    path = write_particle_files(tmp_path, dim, with_context)
    context = {"key": tf.io.FixedLenFeature([], tf.int64)}
    context["particle_type"] = tf.io.FixedLenFeature([], tf.string)
    names = ["position", "step_context"][: 1 + with_context]
    lists = dict.fromkeys(names, tf.io.FixedLenSequenceFeature([], tf.string))
    for graph, payload in zip(Reader(path), read_records(path), strict=True):
        parsed_context, parsed_lists = tf.io.parse_single_sequence_example(payload, context, lists)
        frames = tf.reshape(tf.io.decode_raw(parsed_lists["position"], tf.float32), [4, -1, dim])
        expected = {
            "position": tf.transpose(frames, [1, 0, 2]),
            "particle_type": tf.io.decode_raw(parsed_context["particle_type"], tf.int64),
            "key": parsed_context["key"],
        }
        if with_context:
            expected["step_context"] = tf.io.decode_raw(parsed_lists["step_context"], tf.float32)
        assert graph.keys() == expected.keys()
        for name, tensor in expected.items():
            np.testing.assert_array_equal(graph[name], tensor.numpy(), strict=True)
        assert json.loads(graph.schema.metadata["bounds"]) == [[0.1, 0.9]] * dim
        assert graph.schema.metadata.get("points") == {2: None, 3: "position"}[dim]
    (batch,) = GraphDataset(path, batch_size=3)
    assert batch["position"].shape == (9006, 4, dim)
    assert_round_trips(path, tmp_path)
    (tmp_path / "metadata.json").write_text(json.dumps({"dim": 5 - dim}))
    with pytest.raises(GraphRecordError, match=f"5 particles in the {5 - dim} dimensions"):
        Reader(path, on_error="skip")


@pytest.mark.parametrize("kind", ["graph_schema.pbtxt", "meta.json", "metadata.json"])
def test_schema_option_accepts_file_in_other_directory(
    tfgnn_directory, tmp_path, convert, caplog, kind
):
    directory = tmp_path / "set"
    if kind == "graph_schema.pbtxt":
        shutil.copytree(tfgnn_directory / "rich", directory)
    else:
        directory.mkdir()
    if kind == "meta.json":
        features = {"node_type": {"type": "static", "shape": [1, -1, 1], "dtype": "int32"}}
        write_mesh_files(directory, features, [{"node_type": np.int32([4, 5])}])
    elif kind == "metadata.json":
        write_particle_files(directory, 2, False)
    graphs = list(Reader(directory))
    schema = (directory / kind).rename(tmp_path / "elsewhere")
    assert Reader(directory).schema != graphs[0].schema
    assert f"no {kind} is beside them. Name it with schema=" in caplog.text
    (directory / kind).write_text("not this one")
    assert list(Reader(directory, schema=schema)) == convert(directory, schema=schema) == graphs
    assert next(iter(GraphDataset(directory, schema=schema, batch_size=9))).num_graphs == len(
        graphs
    )
    for invalid_schema, message in (
        (tmp_path / "absent", "schema= must name"),
        (__file__, "the schema "),
    ):
        with pytest.raises(GraphRecordError, match=message):
            Reader(directory, schema=invalid_schema)


def test_schema_option_is_rejected_for_plain_examples(tmp_path):
    with pytest.raises(GraphRecordError, match=r"schema= is for.*\['n'\]"):
        Reader(write_tf_examples(tmp_path / "f", [{"n": [1]}]), schema=__file__)
