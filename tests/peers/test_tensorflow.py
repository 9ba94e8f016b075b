"""TensorFlow as the oracle for the framing and for the Example layout."""

import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from samples import (
    WRITER_OPTIONS,
    make_dense_graph,
    make_heterogeneous_graph,
    make_molecule,
    read_frames,
    write_graphs,
)

from graphrecord import Graph, RecordWriter, read_records
from graphrecord.format import example_pb2
from graphrecord.model.arrays import NUMPY_TYPES, get_numpy_dtype

LENGTHS = [0, 1, 3, 127, 128, 255, 256, 65_535, 65_536, 0x9C78, 0x088B1F, 3 << 20, 0]
PAYLOADS = [np.random.default_rng(length).bytes(length) for length in LENGTHS]
SCALAR_FEATURE = tf.io.FixedLenFeature([], tf.string)
parametrize_compression = pytest.mark.parametrize("compression", [None, "gzip", "zlib"])


def write_payloads(writer, payloads=PAYLOADS):
    with writer:
        for payload in payloads:
            writer.write(payload)


def read_with_tensorflow(path, compression=None):
    dataset = tf.data.TFRecordDataset(str(path), (compression or "").upper())
    return list(dataset.as_numpy_iterator())


def make_graph_with_empty_fields(number):
    nodes = {"x": np.ones((number % 2, 3), "f4"), "names": np.array([""] * (number % 2), str)}
    return Graph(nodes=nodes, edge_index=[], context={"id": "", "flat": np.zeros((2, 0))})


def make_feature_specs(schema):
    return {
        spec.name: tf.io.RaggedFeature(tf.string)
        if spec.is_string and spec.dims
        else SCALAR_FEATURE
        for spec in schema.fields
    }


def assert_parsed_equals_graph(parsed, graph):
    for spec in graph.schema.fields:
        actual, value = parsed[spec.name], graph[spec.name]
        if spec.is_string:
            strings = value if spec.dims else [value]
            expected = [text.encode() if spec.dtype == "str" else text for text in strings]
            assert tf.reshape(actual, [-1]).numpy().tolist() == expected
        else:
            numbers = tf.io.decode_raw(actual, spec.dtype).numpy()
            np.testing.assert_array_equal(numbers, value.ravel(), strict=True)


@pytest.mark.parametrize("payloads", [PAYLOADS, []], ids=["many", "none"])
def test_record_writer_output_is_byte_identical_to_tensorflow(tmp_path, payloads):
    write_payloads(RecordWriter(tmp_path / "actual"), payloads)
    write_payloads(tf.io.TFRecordWriter(str(tmp_path / "expected")), payloads)
    assert (tmp_path / "actual").read_bytes() == (tmp_path / "expected").read_bytes()


@pytest.mark.parametrize("payloads", [PAYLOADS, []], ids=["many", "none"])
@parametrize_compression
def test_read_records_reads_tensorflow_output(tmp_path, compression, payloads):
    write_payloads(tf.io.TFRecordWriter(str(tmp_path / "f"), (compression or "").upper()), payloads)
    assert list(read_records(tmp_path / "f")) == payloads


@parametrize_compression
def test_tensorflow_reads_record_writer_output(tmp_path, compression):
    write_payloads(RecordWriter(tmp_path / "f", compression=compression))
    assert read_with_tensorflow(tmp_path / "f", compression) == PAYLOADS


@pytest.mark.parametrize(
    "make_graph",
    [make_molecule, make_dense_graph, make_heterogeneous_graph, make_graph_with_empty_fields],
)
def test_builtin_tensorflow_ops_parse_every_field(tmp_path, make_graph):
    graphs = [make_graph(number) for number in range(6)]
    records = read_with_tensorflow(write_graphs(tmp_path / "g", graphs))
    features = make_feature_specs(graphs[0].schema)
    batch = tf.io.parse_example(records, features)
    for number, (record, graph) in enumerate(zip(records, graphs, strict=True)):
        assert_parsed_equals_graph(tf.io.parse_single_example(record, features), graph)
        assert_parsed_equals_graph({name: column[number] for name, column in batch.items()}, graph)
        assert set(tf.train.Example.FromString(record).features.feature) == set(graph.keys())


def test_decode_raw_decodes_every_supported_dtype(tmp_path):
    names = [name for name in (*NUMPY_TYPES, "bfloat16") if name not in ("uint32", "uint64")]
    graph = Graph(nodes={name: np.arange(5).astype(get_numpy_dtype(name)) for name in names})
    (record,) = read_with_tensorflow(write_graphs(tmp_path / "g", [graph]))
    assert_parsed_equals_graph(
        tf.io.parse_single_example(record, make_feature_specs(graph.schema)), graph
    )


def test_tf_data_pipeline_parses_single_field(tmp_path):
    graphs = [make_molecule(number) for number in range(5)]
    pipeline = (
        tf.data.TFRecordDataset(str(write_graphs(tmp_path / "g", graphs)))
        .map(lambda record: tf.io.parse_single_example(record, {"x": SCALAR_FEATURE})["x"])
        .map(lambda raw: tf.reshape(tf.io.decode_raw(raw, tf.float32), [-1, 4]))
    )
    for actual, graph in zip(pipeline.as_numpy_iterator(), graphs, strict=True):
        np.testing.assert_array_equal(actual, graph["x"])


@pytest.mark.parametrize("kind", ["chunked", "zstd"])
def test_chunks_are_examples_with_no_features(tmp_path, kind):
    graphs = [make_molecule(number, node_count=40) for number in range(3)]
    path = write_graphs(tmp_path / "g", graphs, **WRITER_OPTIONS[kind])
    records = read_with_tensorflow(path)
    assert len(records) == len(read_frames(path)) >= len(graphs)
    assert not any(tf.train.Example.FromString(record).features.feature for record in records)
    optional = {name: tf.io.VarLenFeature(tf.string) for name in graphs[0]}
    assert not any(len(actual.values) for actual in tf.io.parse_example(records, optional).values())
    with pytest.raises(tf.errors.InvalidArgumentError, match="required but could not be found"):
        tf.io.parse_example(records, {"x": SCALAR_FEATURE})


def test_protobuf_messages_are_wire_compatible():
    tf_message = tf.train.SequenceExample()
    tf_message.context.feature["text"].bytes_list.value.append(b"\xff")
    tf_message.context.feature["real"].float_list.value.append(0.5)
    tf_message.feature_lists.feature_list["steps"].feature.add().int64_list.value.append(-3)
    native_message = example_pb2.SequenceExample.FromString(tf_message.SerializeToString())
    native_message.DiscardUnknownFields()
    assert tf.train.SequenceExample.FromString(native_message.SerializeToString()) == tf_message


def test_protos_can_be_imported_before_tensorflow_and_tensorboard():
    """This module's imports cover the opposite order."""
    program = (
        "from graphrecord.format import example_pb2, record_pb2; "
        "import tensorboard.compat.proto.event_pb2, tensorflow as tf; "
        "print(example_pb2.Example.DESCRIPTOR.full_name, tf.train.Example.DESCRIPTOR.full_name)"
    )
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert output.split() == ["graphrecord.v1.Example", "tensorflow.Example"]
