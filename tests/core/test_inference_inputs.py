"""read_graphs with like= and open files, and the columns that select structures."""

import gzip
import io
from pathlib import Path

import numpy as np
import pytest
import torch

from graphrecord import (
    Graph,
    GraphDataset,
    GraphRecordError,
    Join,
    Reader,
    Writer,
    convert_files,
    write_structure,
)
from graphrecord import transforms as T
from graphrecord.convert.protein import read_graphs

FIXTURES = Path(__file__).resolve().parents[2] / "fixtures"
TWO_CHAINS = FIXTURES / "structures" / "two_chains.cif"
HELIX = FIXTURES / "structures" / "helix.pdb"
RELEASED_DATA = FIXTURES / "golden" / "0.2.0" / "chains.tfrecord"
FEATURES = [T.KNNGraph(8), T.ResidueFeatures()]


def assert_inference_equals_training(data, ids, **options):
    dataset = GraphDataset(data, ids=ids, batch_size=len(ids), **options)
    (expected,) = dataset
    for like in data, dataset:
        actual = dataset.build_batch(read_graphs(TWO_CHAINS, like=like))
        assert list(actual) == list(expected)
        for name, value in expected.items():
            if isinstance(value, torch.Tensor):
                assert (actual[name].dtype, actual[name].shape) == (value.dtype, value.shape)
                assert actual[name].numpy().tobytes() == value.numpy().tobytes(), name
            else:
                assert actual[name] == value


@pytest.mark.parametrize("layout", ["disjoint", "padded"])
@pytest.mark.parametrize(
    ("options", "transform"),
    [
        ({"lean": True, "all_atoms": True}, [T.Center(), T.Atom37(), *FEATURES]),
        ({"radius": 8, "sequence_neighbours": 2, "keep": "ligands"}, None),
        ({"nodes": "atoms", "neighbours": 4}, None),
    ],
)
def test_new_file_gives_the_training_input(tmp_path, options, transform, layout):
    data = tmp_path / "data.tfrecord"
    convert_files([HELIX, TWO_CHAINS], data, workers=1, **options)
    assert_inference_equals_training(data, ["two_chains"], transform=transform, layout=layout)


def test_dataset_that_reads_few_fields_gives_the_training_input(tmp_path):
    convert_files(TWO_CHAINS, data := tmp_path / "data.tfrecord", workers=1)
    assert_inference_equals_training(data, ["two_chains"], fields=["pos", "residue_type"])


def test_data_of_release_0_2_0_gives_its_fields_and_training_input():
    ids = ["two_chains_A", "two_chains_B"]
    assert read_graphs(TWO_CHAINS, like=RELEASED_DATA) == [Reader(RELEASED_DATA)[i] for i in ids]
    assert_inference_equals_training(RELEASED_DATA, ids, transform=FEATURES)


def test_old_and_new_files_are_read_together(tmp_path):
    path = tmp_path / "new.pdb"
    path.write_bytes(HELIX.read_bytes())
    old_schema = Reader(RELEASED_DATA).schema
    convert_files(path, like_old := tmp_path / "like.tfrecord", like=RELEASED_DATA, workers=1)
    assert Reader([RELEASED_DATA, like_old]).schema == old_schema

    convert_files(path, new := tmp_path / "new.tfrecord", per_chain=True, lean=True, workers=1)
    with pytest.raises(GraphRecordError, match=r"is missing.*fields="):
        Reader([RELEASED_DATA, new])
    assert Reader([RELEASED_DATA, new], fields=list(old_schema))["new_A"] == Reader(like_old)[0]


def test_options_override_like_and_labels_are_not_required(tmp_path):
    (labels := tmp_path / "labels.csv").write_text("id,tm\ntwo_chains,61.5\n")
    data = tmp_path / "data.tfrecord"
    convert_files(TWO_CHAINS, data, chains="A", lean=True, labels=labels, target="tm", workers=1)
    (graph,) = read_graphs(TWO_CHAINS, like=data, chains="B")
    assert graph["chain_name"] == ["B"]
    assert set(Reader(data).schema) - set(graph) == {"y"}


def test_like_rejects_data_that_the_converter_cannot_reproduce(tmp_path):
    (graph,) = read_graphs(HELIX)
    for message, stored in [
        ("not converted from protein structures", Graph({"pos": graph["pos"]})),
        (r"field 'x' is float32\[node, 2\]", graph.replace(x=graph["x"][:, :2])),
    ]:
        with Writer(data := tmp_path / "data.tfrecord", overwrite=True) as writer:
            writer.write(stored)
        with pytest.raises(GraphRecordError, match=message):
            read_graphs(HELIX, like=data)


@pytest.mark.parametrize("path", [HELIX, TWO_CHAINS])
def test_open_files_give_the_graphs_of_their_paths(path):
    (expected,) = read_graphs(path)
    for mode in "rb", "r":
        with path.open(mode) as file:
            assert read_graphs(file) == [expected]
    assert read_graphs(io.BytesIO(gzip.compress(path.read_bytes())), name=path.name) == [expected]
    (unnamed,) = read_graphs(io.StringIO(path.read_text()))
    assert unnamed["id"] == "structure"
    np.testing.assert_array_equal(unnamed["x"], expected["x"])
    with pytest.raises(GraphRecordError, match=r"not a bytes.*BytesIO"):
        read_graphs(path.read_bytes())


def test_rcsb_clusters_join_on_entity(tmp_path):
    (graph,) = read_graphs(TWO_CHAINS)

    entities = np.array([2, 1], np.int32)
    for name in "1abc.cif", "2abc.pdb":
        write_structure(
            graph.replace(chain_entity=entities, released="2021-10-01"), tmp_path / name
        )
    assert read_graphs(tmp_path / "1abc.cif")[0]["entity"] == ""
    convert_files(tmp_path, data := tmp_path / "data.tfrecord", per_chain=True, workers=1)
    clusters = {"entity": ["1ABC_1", "2ABC_2", "1ABC_2", "2ABC_1"], "cluster": [0, 0, 1, 2]}
    table = Reader(data, join=Join(clusters, on="entity")).table()
    assert table["entity"].tolist() == ["1abc_2", "1abc_1", "2abc_2", "2abc_1"]
    assert table["cluster"].tolist() == [1, 0, 0, 2]
    assert set(table["released"]) == {"2021-10-01"}
    assert np.isnan(table["mean_plddt"]).all()
