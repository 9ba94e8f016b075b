"""Transform lists in a dataset: batching, randomness, budgets, checkpoints and `fields=`."""

import copy
from pathlib import Path

import numpy as np
import pytest
import torch
from samples import write_graphs
from torch.utils.data import DataLoader

from graphrecord import Field, Graph, GraphDataset, GraphRecordError, Join, Reader, collate
from graphrecord import transforms as T
from graphrecord.convert.protein import read_graphs

STRUCTURES = sorted((Path(__file__).parents[2] / "fixtures" / "structures").iterdir())
AUGMENTATIONS = [T.RandomCrop(14), T.Center(), T.RandomRotate(), T.RandomJitter(0.3)]
FEATURE_TRANSFORMS = [T.KNNGraph(30), T.ResidueFeatures()]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("proteins")
    kinds = {"lean": {"lean": True}, "default": {}, "atoms": {"nodes": "atoms"}}
    kinds["all atoms"] = {"all_atoms": True}
    paths = {}
    for kind, options in kinds.items():
        graphs = [read_graphs(path, **options)[0] for path in STRUCTURES]
        graphs = [g.replace(change=Field(f"{g['sequence'][1]}A2W")) for g in graphs]
        paths[kind] = write_graphs(directory / kind, graphs * 2)
    return paths


def assert_same_values(actual, expected):
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        if torch.is_tensor(value):
            np.testing.assert_array_equal(actual[name].numpy(), value.numpy(), name, strict=True)
        else:
            assert actual[name] == value, name


def test_transformed_lean_batches_equal_default_batches(files):
    (lean,) = GraphDataset(files["lean"], transform=FEATURE_TRANSFORMS, batch_size=99)
    assert_same_values(lean, *GraphDataset(files["default"], batch_size=99))


@pytest.mark.parametrize("layout", ["disjoint", "padded"])
@pytest.mark.parametrize(
    ("kind", "steps"),
    [
        ("lean", [*AUGMENTATIONS, *FEATURE_TRANSFORMS]),
        ("lean", [T.RadiusGraph(7), T.RandomCrop(9, spatial=True), T.RadiusGraph(6, 3)]),
        ("default", AUGMENTATIONS),
        ("all atoms", [T.Mutate("change"), *AUGMENTATIONS]),
        ("atoms", [T.Mutate("change"), T.KNNGraph(5), T.RandomCrop(60, True), T.RandomJitter(1)]),
    ],
)
def test_batched_transforms_equal_per_graph_transforms(files, kind, steps, layout):
    options = {"shuffle": True, "layout": layout}
    graphs = list(GraphDataset(files[kind], transform=steps, **options))
    mixed = [step for builtin in steps for step in (builtin, copy.copy)]
    for transform in steps, mixed:
        (batch,) = GraphDataset(files[kind], transform=transform, batch_size=99, **options)
        assert_same_values(batch, collate(graphs, layout))


def test_batched_crop_handles_every_field_kind(tmp_path):
    def make_graph(number):
        rng, size = np.random.default_rng(number), [90, 0, 3, 100, 1, 120][number]
        fields = {
            "row": Field(np.arange(size), "node"),
            "name": Field(np.array([f"n{k}" for k in range(size)], str), "node"),
            "face": Field(rng.integers(0, max(size, 1), (size, 3), "i1"), "face", into="node"),
            "near": Field(rng.random((size, 2, 4)), ("node", "site")),
            "pair": Field(rng.random((size, size)), ("node", "node")),
        }
        return Graph(fields=fields, context={"sequence": "not derived", "y": number})

    path = write_graphs(tmp_path / "g", map(make_graph, range(6)))
    (batch,) = GraphDataset(path, transform=T.RandomCrop(70), batch_size=6, layout="disjoint")
    rows = batch["row"].split(batch["ptr"].diff().tolist())
    expected = [
        graph.subgraph(node_indices) for graph, node_indices in zip(Reader(path), rows, strict=True)
    ]
    assert [len(node_indices) for node_indices in rows] == [70, 0, 3, 70, 1, 70]
    assert_same_values(batch, collate(expected, "disjoint"))


def concatenate_positions(loader):
    return torch.cat([batch["pos"] for batch in loader])


def test_randomness_depends_on_seed_epoch_and_epoch_index(files):
    def make_dataset(transform=(*AUGMENTATIONS, *FEATURE_TRANSFORMS), batch_size=3, **options):
        return GraphDataset(files["lean"], transform=transform, batch_size=batch_size, **options)

    two_epoch_dataset = make_dataset()
    first = concatenate_positions(two_epoch_dataset)
    second = concatenate_positions(two_epoch_dataset)
    assert torch.equal(
        first, concatenate_positions(DataLoader(make_dataset(), None, num_workers=2))
    )
    assert torch.equal(first, concatenate_positions(make_dataset(batch_size=4)))
    assert torch.equal(first, concatenate_positions(DataLoader(make_dataset(batch_size=None), 2)))
    assert (first != second).all()
    assert (first != concatenate_positions(make_dataset(seed=1))).all()
    assert (first[: len(first) // 2] != first[len(first) // 2 :]).all()  # The same graphs again.
    no_jitter, one_jitter, two_jitters = (
        concatenate_positions(
            make_dataset([*[T.RandomJitter(1)] * jitter_count, *FEATURE_TRANSFORMS])
        )
        for jitter_count in range(3)
    )
    assert (
        abs(np.corrcoef((one_jitter - no_jitter).ravel(), (two_jitters - one_jitter).ravel())[0, 1])
        < 0.2
    )


def test_resume_is_exact_and_validates_transforms(files):
    def make_dataset(*steps):
        return GraphDataset(files["default"], transform=steps, shuffle=True, batch_size=3)

    uninterrupted = make_dataset(*AUGMENTATIONS)
    batches, resumed = list(uninterrupted), make_dataset(*AUGMENTATIONS, copy.copy)
    resumed.load_state_dict(uninterrupted.state_at(1))
    assert torch.equal(concatenate_positions(resumed), concatenate_positions(batches[1:]))
    for other in make_dataset(), make_dataset(*AUGMENTATIONS[:-1], T.RandomJitter(0.2)):
        with pytest.raises(GraphRecordError, match=r"RandomJitter\(std=0.3\)"):
            other.load_state_dict(uninterrupted.state_at(1))


def test_legacy_state_without_transforms_key_loads(files):
    dataset = GraphDataset(files["default"], transform=copy.copy, batch_size=3)
    dataset.load_state_dict({k: v for k, v in dataset.state_at(3, 0).items() if k != "transforms"})
    assert [batch.num_graphs for batch in dataset] == [1]


def test_budgets_use_sizes_after_transforms(files):
    def get_batch_sizes(kind, steps, pointer_field, **budget):
        return [
            int(b[pointer_field][-1]) for b in GraphDataset(files[kind], transform=steps, **budget)
        ]

    assert get_batch_sizes("lean", [T.RandomCrop(5)], "ptr", max_nodes=25) == [25, 25]
    assert get_batch_sizes("lean", [T.RandomCrop(5), T.KNNGraph(3)], "edge_ptr", max_edges=75) == [
        75,
        75,
    ]
    assert len(get_batch_sizes("default", [T.RandomCrop(5)], "edge_ptr", max_edges=100)) == 2
    assert max(get_batch_sizes("atoms", [T.RadiusGraph(3, 4)], "edge_ptr", max_edges=3000)) <= 3000
    with pytest.raises(GraphRecordError, match="max_neighbours="):
        GraphDataset(files["lean"], transform=T.RadiusGraph(8), max_edges=100)


@pytest.mark.parametrize(
    ("kind", "steps", "fields"),
    [
        ("default", AUGMENTATIONS, ["x", "edge_attr"]),
        ("default", [*AUGMENTATIONS, copy.copy], ["backbone"]),
        ("all atoms", [T.Mutate("change"), *AUGMENTATIONS], ["atom_pos", "sequence"]),
        ("atoms", AUGMENTATIONS, ["pos", "sequence"]),
        (
            "lean",
            [*AUGMENTATIONS, *FEATURE_TRANSFORMS],
            ["x", "pos", "edge_index", "edge_attr", "residue_type"],
        ),
    ],
)
def test_field_selection_does_not_change_transformed_values(files, kind, steps, fields):
    (full_batch,) = GraphDataset(files[kind], transform=steps, batch_size=99)
    (selected_batch,) = GraphDataset(files[kind], transform=steps, batch_size=99, fields=fields)
    assert {name for name in selected_batch if not name.endswith(("ptr", "batch"))} == set(fields)
    for name in fields:
        assert np.array_equal(selected_batch[name], full_batch[name])


def test_random_transform_function_can_precede_builtin_transforms(files):
    def truncate_randomly(graph, rng):
        return graph.subgraph(np.arange(rng.integers(3, 9)))

    (truncated_batch,) = GraphDataset(
        files["lean"], random_transform=truncate_randomly, batch_size=99
    )
    (batch,) = GraphDataset(
        files["lean"], random_transform=[truncate_randomly, *FEATURE_TRANSFORMS], batch_size=99
    )
    sizes = truncated_batch["ptr"].diff()
    assert torch.equal(batch["edge_ptr"].diff(), sizes * (sizes - 1))


def test_graph_retained_by_transform_function_is_not_modified(files):
    retained = Reader(files["default"])[0]
    for batch in GraphDataset(
        files["lean"], transform=[lambda _: retained, T.Center()], batch_size=1
    ):
        batch["x"].zero_()
    assert retained == Reader(files["default"])[0]


@pytest.mark.parametrize("fields", [None, ["x"]])
def test_wild_type_mismatch_error_reports_table_row(tmp_path, fields):
    path = write_graphs(tmp_path / "g", read_graphs(STRUCTURES[1]))
    table = tmp_path / "variants.csv"
    table.write_text("id,m\nhelix,\nhelix,S1A\nhelix,W1A\nhelix,E2K\n")
    options = {"join": Join(table, repeat=True), "batch_size": 3, "shuffle": True, "fields": fields}
    with pytest.raises(GraphRecordError, match=r"line 4 of .*variants.csv.*'W1A': residue 1 is"):
        list(GraphDataset(path, transform=T.Mutate("m"), **options))


@pytest.mark.parametrize(
    ("transform", "message"),
    [([T.Center], r"Center\(...\), not its class"), ([T.Center(), "x"], "a function or a list")],
)
def test_invalid_transform_is_rejected(files, transform, message):
    with pytest.raises(GraphRecordError, match=message):
        GraphDataset(files["lean"], transform=transform)
