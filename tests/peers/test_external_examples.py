"""Reading files written by TensorFlow, without conversion."""

import gzip
import os
import pickle

import numpy as np
import pytest
import tensorflow as tf
import torch
from samples import make_molecule, read_frames, write_graphs
from torch.utils.data import DataLoader

from graphrecord import GraphDataset, GraphRecordError, Reader, RecordWriter, read_records
from graphrecord.dataset_io.read import examples as example_store


def make_feature(values):
    if values is None:
        return tf.train.Feature()
    if all(isinstance(value, bytes) for value in values):
        return tf.train.Feature(bytes_list={"value": values})
    kind = "float_list" if isinstance(values[0], float) else "int64_list"
    return tf.train.Feature(**{kind: {"value": values}})


def write_tf_examples(path, records, compression=None, indexed=False):
    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for record in records:
            features = {name: make_feature(values) for name, values in record.items()}
            writer.write(tf.train.Example(features={"feature": features}).SerializeToString())
    if indexed:
        sizes = list(map(len, read_frames(path)))
        lines = (f"{sum(sizes[:k])} {size}\n" for k, size in enumerate(sizes))
        path.with_name(f"{path.name}_idx").write_text("".join(lines))
    return path


def make_shaped_record(*arrays):
    record = {f"arr_{k}": [array.tobytes()] for k, array in enumerate(arrays)}
    return record | {f"shape_{k}": list(array.shape) for k, array in enumerate(arrays)}


def test_large_shaped_arrays_are_batched(tmp_path):
    rng = np.random.default_rng(0)
    shapes = [(876, 63), (876, 876), (876, 876, 3), (1,)]
    arrays = [[rng.random(shape, np.float32) for shape in shapes] for _ in range(5)]
    path = write_tf_examples(
        tmp_path / "proteins", (make_shaped_record(*a) for a in arrays), indexed=True
    )
    batches = list(DataLoader(GraphDataset(path), batch_size=2))
    assert [[tuple(value.shape) for value in batch.values()] for batch in batches] == [
        [(count, *shape) for shape in shapes] for count in (2, 2, 1)
    ]
    for k in range(4):
        stored = torch.cat([batch[f"arr_{k}"] for batch in batches])
        assert np.array_equal(stored, [graph[k] for graph in arrays])


def test_shaped_arrays_support_variable_sizes_and_declared_dtypes(tmp_path):
    records = [
        make_shaped_record(np.ones((n, 4)), np.eye(n, dtype="i2"), np.ones(1, "i4")) for n in (2, 3)
    ]
    path = write_tf_examples(tmp_path / "f", records)
    with pytest.raises(GraphRecordError, match=r"record 0.*'arr_1' has 2 byte.*features="):
        Reader(path, on_error="skip")
    reader = Reader(path, features={"arr_1": "int16", "arr_2": np.int32})
    assert reader[1]["arr_0"].flags.writeable
    assert reader.sizes["node"].tolist() == [2, 3]
    (batch,) = DataLoader(reader, batch_size=2)
    assert (batch["arr_0"].shape, batch["arr_0"].dtype) == ((2, 3, 4), torch.float64)
    assert batch["arr_1"][0].tolist() == [[1, 0, 0], [0, 1, 0], [0, 0, 0]]
    assert batch["arr_2"].tolist() == [[1], [1]]


RECORDS = [
    {"big": [2**62 + 1], "id": [b"a"], "tags": [b"x", b"y"], "v": [0.5], "edge_index": [0, 1]},
    {"big": [-1], "id": [b"b"], "tags": [], "v": None, "edge_index": [1, 0]},
    {"big": [0], "id": [b"c"], "v": [1.0, 2.0], "edge_index": [1, 1]},
]


@pytest.mark.parametrize("compression", [None, "GZIP", "ZLIB"])
def test_schema_is_inferred_for_generic_examples(tmp_path, compression):
    path = write_tf_examples(tmp_path / "f", RECORDS, compression)
    (batch,) = GraphDataset(path, batch_size=3)
    assert {k: v if isinstance(v, list) else v.tolist() for k, v in batch.items()} == {
        "big": [[2**62 + 1], [-1], [0]],
        "edge_index_": [[0, 1], [1, 0], [1, 1]],
        "id": [b"a", b"b", b"c"],
        "tags": [b"x", b"y"],
        "v": [0.5, 1.0, 2.0],
        "tags_ptr": [0, 2, 2, 2],
        "v_ptr": [0, 1, 1, 3],
    }
    graphs = list(pickle.loads(pickle.dumps(Reader(path))))
    assert list(Reader(write_graphs(tmp_path / "native", graphs))) == graphs


@pytest.mark.parametrize("context", ["fork", "forkserver", "spawn"])
def test_compressed_shards_are_read_once_across_workers(tmp_path, context):
    for shard in range(3):
        numbers = range(10 * shard, 10 * shard + 10 * (shard != 1))
        write_tf_examples(
            tmp_path / f"f-{shard:05}-of-00003", ({"n": [n]} for n in numbers), "GZIP"
        )
    dataset = GraphDataset(tmp_path, shuffle=True)
    loader = DataLoader(dataset, 4, num_workers=2, multiprocessing_context=context)
    seen = torch.cat([batch["n"] for batch in loader]).ravel().tolist()
    assert sorted(seen) == [*range(10), *range(20, 30)] != seen


def test_unpacked_repeated_fields_are_parsed(tmp_path):
    entry = b"\x0a\x01n\x12\x06\x1a\x04\x08\x07\x08\x09"
    with RecordWriter(tmp_path / "f") as writer:
        writer.write(b"\x0a\x0d\x0a\x0b" + entry)
    assert Reader(tmp_path / "f")[0]["n"].tolist() == [7, 9]


def test_sequence_examples_are_batched(tmp_path):
    with tf.io.TFRecordWriter(str(tmp_path / "f")) as writer:
        for steps in 2, 0, 1:
            lists = {
                "even": [[1.0, 2.0]] * steps,
                "uneven": [[7] * (steps + k) for k in range(steps)],
                "word": [[b"w"]] * steps,
            }
            encoded = {
                name: {"feature": list(map(make_feature, rows))} for name, rows in lists.items()
            }
            example = tf.train.SequenceExample(feature_lists={"feature_list": encoded})
            writer.write(example.SerializeToString())
    (batch,) = GraphDataset(tmp_path / "f", batch_size=3)
    assert (batch["even"].tolist(), batch["even_ptr"].tolist()) == ([[1, 2]] * 3, [0, 2, 2, 3])
    assert (batch["uneven"].tolist(), batch["uneven_lengths"].tolist()) == ([7] * 6, [2, 3, 1])
    assert batch["word"] == [b"w"] * 3


def test_text_index_is_used_and_validated(tmp_path, monkeypatch):
    records = [{"n": [n] * (1 + (n == 5))} for n in range(9)]
    path = write_tf_examples(tmp_path / "f", records, indexed=True)
    with monkeypatch.context() as patch:
        patch.setattr("graphrecord.dataset_io.read.external_frames.scan_frame_table", None)
        assert Reader(path)[5]["n"].tolist() == [5, 5]
        patch.setattr(example_store, "_SAMPLE_RECORDS", 4)
        with pytest.raises(GraphRecordError, match=r"record 5.*'n': 'ragged'"):
            list(Reader(path, on_error="skip"))
        assert Reader(path, features={"n": "ragged"})[5]["n"].tolist() == [5, 5]
    write_tf_examples(path, records[:4])
    with pytest.raises(GraphRecordError, match="cut short"):
        Reader(path)
    write_tf_examples(path, records[::-1])
    with pytest.raises(GraphRecordError, match="record 3"):
        Reader(path)
    write_tf_examples(path, records * 2)
    assert len(Reader(path)) == 18


def test_corrupt_record_is_rejected_or_skipped(tmp_path):
    path = write_tf_examples(tmp_path / "f", RECORDS)
    path.write_bytes(path.read_bytes().replace(b"edge_index", b"edge_indey", 1))
    with pytest.raises(GraphRecordError, match="record 0 at byte 0: payload checksum"):
        Reader(path)
    assert [graph["id"] for graph in Reader(path, on_error="skip")] == [b"b", b"c"]


def test_gzipped_native_file_is_readable(tmp_path):
    graphs = list(map(make_molecule, range(9)))
    (tmp_path / "g.gz").write_bytes(
        gzip.compress(write_graphs(tmp_path / "g", graphs).read_bytes())
    )
    assert list(Reader(tmp_path / "g.gz")) == graphs


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("ranking_train_elwc.tfrecord", "not a tf.train.Example"),
        ("nucleus_reads.fastq.tfrecord.gz", "not a tf.train.Example"),
        ("dali_small_coco_LFS_POINTER.tfrecord", "Git LFS pointer"),
    ],
)
def test_real_non_example_files_are_rejected(shared_data, name, message):
    with pytest.raises(GraphRecordError, match=message):
        Reader(shared_data / "tfrecord" / name)


@pytest.mark.parametrize(
    "pattern", ["torchdata*", "pwnall*", "proteinfer*", "deep*", "bask*", "tfx*"]
)
def test_real_files_match_tensorflow(shared_data, pattern):
    paths = sorted((shared_data / "tfrecord").glob(pattern))
    assert paths
    for path in paths:
        for graph, payload in zip(Reader(path), read_records(path), strict=True):
            example = tf.train.SequenceExample.FromString(payload)
            steps = {name: [entry] for name, entry in example.context.feature.items()}
            steps |= {n: entry.feature for n, entry in example.feature_lists.feature_list.items()}
            for name, features in steps.items():
                kinds = [getattr(f, f.WhichOneof("kind") or "bytes_list") for f in features]
                value = dict(graph.items()).get(name, [])
                flat = value.ravel().tolist() if isinstance(value, np.ndarray) else value
                assert ([flat] if isinstance(flat, bytes) else flat) == [
                    item for kind in kinds for item in kind.value
                ]
        assert sum(b.num_graphs for b in GraphDataset(path, batch_size=7)) == len(Reader(path))


def test_graphs_are_selected_by_id(tmp_path):
    path = write_tf_examples(tmp_path / "text", RECORDS)
    assert [graph["id"] for graph in GraphDataset(path, ids=["c", b"a"])] == [b"c", b"a"]
    path = write_tf_examples(tmp_path / "numbers", [{"id": [n]} for n in (7, 8, 9)])
    assert [graph["id"].item() for graph in GraphDataset(path, ids=[9, 7])] == [9, 7]


def test_large_values_of_every_type_are_read(tmp_path):
    rng = np.random.default_rng(0)
    record = {
        "floats": rng.random(30_000, np.float32).tolist(),
        "integers": rng.integers(-(2**62), 2**62, 9000).tolist(),
        "blob": [rng.bytes(70_000)],
        "blobs": [rng.bytes(20_000), rng.bytes(20_000)],
        "small": [1],
    }
    graph, _ = Reader(
        write_tf_examples(tmp_path / "f", [record, record | {"blobs": [b"x" * 70_000]}])
    )
    assert graph["floats"].flags.writeable
    assert (type(graph["blob"]), graph["blob"], graph["blobs"]) == (
        bytes,
        *record["blob"],
        record["blobs"],
    )
    assert all(graph[name].tolist() == record[name] for name in ("floats", "integers", "small"))
    assert list(map(type, Reader(tmp_path / "f")[1]["blobs"])) == [bytes]


def test_scalar_among_shaped_arrays_is_read(tmp_path):
    record = make_shaped_record(np.ones(3, "f4")) | {
        "arr_1": [np.float64(2.5).tobytes()],
        "shape_1": None,
    }
    assert Reader(write_tf_examples(tmp_path / "f", [record]))[0]["arr_1"].tolist() == 2.5


def test_rewritten_file_of_same_size_is_detected(tmp_path):
    reader = Reader(write_tf_examples(tmp_path / "f", [{"n": [1]}]))
    os.utime(write_tf_examples(tmp_path / "f", [{"n": [2]}]), (0, 0))
    with pytest.raises(GraphRecordError, match="has changed"):
        reader[0]


def test_gzip_bomb_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "graphrecord.dataset_io.read.decompressed_files._RATIO_CHECK_MIN_BYTES", 1 << 20
    )
    (tmp_path / "f").write_bytes(gzip.compress(bytes(1 << 25)))
    with pytest.raises(GraphRecordError, match="900 times"):
        Reader(tmp_path / "f")


TENSOR_TYPES = [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
TENSOR_TYPES += ["bool", "float16", "bfloat16", "float32", "float64", "complex64", "complex128"]


@pytest.mark.parametrize("dtype", TENSOR_TYPES)
def test_raw_and_serialized_tensors_are_decoded(tmp_path, dtype):
    rng = np.random.default_rng(0)
    tensors = [tf.cast(rng.integers(0, 3, (n, 3)), dtype) for n in (2, 0, 1, 30_000)]
    records = [
        {"raw": [tensor.numpy().tobytes()], "tensor": [tf.io.serialize_tensor(tensor).numpy()]}
        for tensor in tensors
    ]
    path = write_tf_examples(tmp_path / "f", records)
    features = dict.fromkeys(["raw", "tensor"], f"{dtype}[node, 3]")
    for graph, tensor in zip(Reader(path, features=features), tensors, strict=True):
        for name in features:
            np.testing.assert_array_equal(graph[name], tensor.numpy(), strict=True)
    with pytest.raises(GraphRecordError, match=f"a serialized tensor of {dtype}, not of float8"):
        Reader(path, features={"tensor": "float8_e5m2"})
