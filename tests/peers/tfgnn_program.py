"""Write GraphTensor files with tensorflow-gnn, in a separate process because it needs Keras 2."""

import json
import sys
from pathlib import Path

import tensorflow as tf
import tensorflow_gnn as tfgnn
from google.protobuf import text_format

RICH_SCHEMA = """
context {
  features { key: "id" value { dtype: DT_STRING description: "a name" } }
  features { key: "y" value { dtype: DT_DOUBLE shape { dim { size: 2 } } } }
  features { key: "tags" value { dtype: DT_STRING shape { dim { size: -1 } } } }
}
node_sets { key: "author" value { metadata { cardinality: 9 } } }
node_sets { key: "paper" value {
  features { key: "x" value { dtype: DT_FLOAT shape { dim { size: 2 } dim { size: 3 } } } }
  features { key: "open" value { dtype: DT_BOOL } }
  features { key: "hash" value { dtype: DT_UINT64 } }
  features { key: "title" value { dtype: DT_STRING } }
  features { key: "pair" value { dtype: DT_STRING shape { dim { size: 2 } } } }
  features { key: "spans" value { dtype: DT_INT32 shape { dim { size: -1 } dim { size: 2 } } } }
  features { key: "rows" value { dtype: DT_HALF shape { dim { size: 2 } dim { size: -1 } } } }
  features { key: "deep" value { dtype: DT_INT8 shape { dim { size: -1 } dim { size: -1 } } } }
} }
edge_sets { key: "cites" value { source: "paper" target: "paper" } }
edge_sets { key: "writes" value {
  source: "author" target: "paper" features { key: "share" value { dtype: DT_FLOAT } }
} }
info { graph_type: SUBGRAPH root_set: "paper" }
"""
SIMPLE_SCHEMA = """
node_sets { key: "atoms" value {
  features { key: "x" value { dtype: DT_FLOAT } } features { key: "kind" value { dtype: DT_INT64 } }
} }
edge_sets { key: "bonds" value {
  source: "atoms" target: "atoms" features { key: "kind" value { dtype: DT_INT64 } }
} }
"""


def describe_features(prefix, features):
    for name, value in features.items():
        if isinstance(value, tf.RaggedTensor):
            for axis, lengths in enumerate(value.nested_row_lengths(), 1):
                if value.shape[axis] is None:
                    yield f"{prefix}{name}.d{axis}", ["int64", lengths.numpy().tolist()]
            value = value.flat_values
        flat = tf.reshape(value, [-1]).numpy().tolist()
        if value.dtype == tf.string:
            yield prefix + name, ["bytes", [text.decode() for text in flat]]
        else:
            yield prefix + name, [value.dtype.name, flat]


def make_random_graph(schema, lengths):
    """tensorflow-gnn cannot generate a fixed axis before a ragged one, so build `rows` here."""
    reduced_schema = tfgnn.GraphSchema.FromString(schema.SerializeToString())
    if has_rows := "paper" in reduced_schema.node_sets:
        del reduced_schema.node_sets["paper"].features["rows"]
    spec = tfgnn.create_graph_spec_from_schema_pb(reduced_schema)
    graph = tfgnn.random_graph_tensor(spec, row_lengths_range=lengths)
    if not has_rows:
        return graph
    papers = graph.node_sets["paper"]
    counts = tf.range(2 * papers.total_size) % 3
    values = tf.cast(tf.range(tf.reduce_sum(counts)), tf.half)
    rows = tf.RaggedTensor.from_row_lengths(values, tf.cast(counts, tf.int64))
    rows = tf.RaggedTensor.from_uniform_row_length(rows, 2)
    return graph.replace_features(node_sets={"paper": {**papers.features, "rows": rows}})


def write_dataset(directory, schema_text, prefix):
    """Write records to `directory`, and tensorflow-gnn's parse of them to a JSON file."""
    directory.mkdir()
    schema = text_format.Parse(schema_text, tfgnn.GraphSchema())
    tfgnn.write_schema(schema, str(directory / "graph_schema.pbtxt"))
    spec, expected = tfgnn.create_graph_spec_from_schema_pb(schema), []
    with tf.io.TFRecordWriter(str(directory / "graphs.tfrecord")) as writer:
        for lengths in (1, 4), (2, 6), (0, 1), (1, 3):
            graph = make_random_graph(schema, lengths)
            payload = tfgnn.write_example(graph, prefix).SerializeToString()
            writer.write(payload)
            graph = tfgnn.parse_single_example(spec, payload, prefix)
            fields, sizes = dict(describe_features("", graph.context.features)), {}
            for name, item_set in graph.node_sets.items():
                sizes[name] = int(item_set.total_size)
                fields |= describe_features(f"{name}.", item_set.features)
            for name, item_set in graph.edge_sets.items():
                adjacency = item_set.adjacency
                index = tf.cast([adjacency.source, adjacency.target], tf.int64)
                name = f"{adjacency.source_name}__{name}__{adjacency.target_name}"
                fields |= describe_features(f"{name}.", {**item_set.features, "edge_index": index})
            expected.append({"fields": fields, "sizes": sizes})
    (directory.parent / f"{directory.name}.json").write_text(json.dumps(expected))


tf.keras.utils.set_random_seed(0)
write_dataset(Path(sys.argv[1], "rich"), RICH_SCHEMA, None)
write_dataset(Path(sys.argv[1], "simple"), SIMPLE_SCHEMA, "graph/")
