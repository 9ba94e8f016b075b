"""Derived fields that torch computes agree with NumPy's. tests/gpu runs these on a real GPU."""

from pathlib import Path

import numpy as np
import pytest
import torch
from samples import write_graphs
from side_chains import write_helix_with_side_chains
from test_device import gpu  # noqa: F401

from graphrecord import Graph, GraphDataset, GraphRecordError, Reader, collate
from graphrecord import transforms as T
from graphrecord.convert.protein import read_graphs
from graphrecord.transforms import geometry, neighbours, tensor_neighbours

pytestmark = pytest.mark.usefixtures("gpu")
CHAINS = Path(__file__).resolve().parents[2] / "fixtures" / "golden" / "0.2.0" / "chains.tfrecord"
NOISE = T.RandomJitter(0.3)  # The ideal helices of the fixtures have equidistant neighbours.
PIPELINES = {
    "augmented": [T.RandomRotate(), NOISE, T.KNNGraph(5), T.ResidueFeatures()],
    "more neighbours than nodes": [NOISE, T.KNNGraph(14)],
    "radius": [NOISE, T.RadiusGraph(7), T.ResidueFeatures(sequence=False)],
    "moved after the search": [NOISE, T.KNNGraph(4), T.ResidueFeatures(), T.RandomRotate(), NOISE],
    "cropped after the search": [NOISE, T.KNNGraph(4), T.ResidueFeatures(), T.RandomCrop(8)],
    "residue arrays": [NOISE, T.Atom37(), T.Atom14(), T.BackboneFrames(), T.ChiAngles()],
    "dense neighbours": [T.KNNGraph(14, dense=True), NOISE],
    "dense neighbours, cropped": [NOISE, T.KNNGraph(4, dense=True), T.RandomCrop(8)],
    "after a function": [NOISE, lambda graph: graph.subgraph(np.arange(7)), T.KNNGraph(3)],
}
ALL_ATOM_STEPS = [*PIPELINES["residue arrays"], T.KNNGraph(9, dense=True), T.RandomRotate()]
COMPUTED_FLOATS = ("x", "edge_attr", "frame_rotation", "chi")
STATIC = {"static_shapes": True, "max_nodes": 200, "max_edges": 3000}


def assert_close_batch(actual, expected):
    assert list(actual) == list(expected)
    for name, value in expected.items():
        if torch.is_tensor(value):
            tolerance = 1e-5 if name in COMPUTED_FLOATS else 0
            torch.testing.assert_close(
                actual[name].cpu(), value, atol=tolerance, rtol=tolerance, equal_nan=True
            )
        else:
            assert actual[name] == value


def assert_close_to_cpu(path, **options):
    on_cpu, on_gpu = (GraphDataset(path, device=device, **options) for device in ("cpu", "cuda"))
    for actual, expected in zip(list(on_gpu), on_cpu, strict=True):
        assert_close_batch(actual, expected)


@pytest.mark.parametrize("layout", ["disjoint", "padded"])
@pytest.mark.parametrize("name", PIPELINES)
def test_pipelines_agree_with_the_cpu(name, layout):
    indices = [*range(6)] * 3
    assert_close_to_cpu(
        CHAINS, transform=PIPELINES[name], layout=layout, batch_size=2, indices=indices
    )


def test_static_shapes_agree_with_the_cpu():
    assert_close_to_cpu(CHAINS, transform=PIPELINES["augmented"], batch_size=2, **STATIC)


@pytest.mark.parametrize(
    "options", [{"layout": "padded"}, {}, STATIC | {"max_nodes": 500}], ids=str
)
@pytest.mark.parametrize("nodes", ["residues", "atoms"])
def test_all_atom_pipeline_agrees_with_the_cpu(tmp_path, nodes, options):
    stored = {"all_atoms": True} if nodes == "residues" else {"nodes": "atoms"}
    graphs = read_graphs(write_helix_with_side_chains(tmp_path), **stored) * 4
    steps = [T.RandomCrop(60 if nodes == "atoms" else 12, spatial=True), *ALL_ATOM_STEPS]
    path = write_graphs(tmp_path / "g", graphs)
    assert_close_to_cpu(path, transform=steps, batch_size=2, **options)


def test_derived_fields_are_not_computed_on_the_host(monkeypatch):
    def require_tensor(function):
        def call(values, *arguments):
            assert torch.is_tensor(values)
            return function(values, *arguments)

        return call

    monkeypatch.setattr(neighbours, "find_nearest_neighbours", None)
    for name in "compute_edge_geometry", "compute_backbone_angles":
        monkeypatch.setattr(geometry, name, require_tensor(getattr(geometry, name)))
    dataset = GraphDataset(CHAINS, transform=PIPELINES["augmented"], batch_size=2, device="cuda")
    assert len(list(dataset)) == 3


@pytest.mark.parametrize("seed", range(4))
def test_neighbours_agree_for_any_sizes_masks_and_blocks(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(tensor_neighbours, "_DISTANCES_PER_BLOCK", 3000)
    monkeypatch.setattr(tensor_neighbours, "_MIN_DISTANCES_PER_BLOCK", 500)
    rng, graphs = np.random.default_rng(seed), []
    for size in [0, 1, 2, *rng.integers(3, 150, 12)]:
        pos = rng.normal(100, 10, (size, 3)).astype(["f4", "f8"][seed % 2])
        graphs.append(Graph({"pos": pos, "present": rng.random(size) > 0.1 * (seed // 2)}))
    k = int(rng.integers(1, 40))
    transform = [T.Declare(points="pos:present"), T.KNNGraph(k, dense=True), T.KNNGraph(k)]
    path = write_graphs(tmp_path / "g", graphs)
    assert_close_to_cpu(path, transform=transform, batch_size=3, shuffle=bool(seed))


def test_build_batch_equals_the_training_batch():
    dataset = GraphDataset(CHAINS, transform=PIPELINES["augmented"], batch_size=4, device="cuda")
    actual, expected = dataset.build_batch(Reader(CHAINS)[:4]), next(iter(dataset))
    torch.testing.assert_close(actual.tensors(), expected.tensors(), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("layout", ["disjoint", "padded"])
@pytest.mark.parametrize(
    "transform",
    [
        T.KNNGraph(3),
        T.KNNGraph(3, dense=True),
        T.Atom37(),
        T.BackboneFrames(),
        T.RadiusGraph(6),
        T.ResidueFeatures(False),
        T.Center(),
        T.RandomRotate(),
        NOISE,
    ],
    ids=repr,
)
def test_transform_of_a_batch_equals_that_of_its_graphs(gpu, transform, layout):  # noqa: F811
    graphs = list(GraphDataset(CHAINS, transform=PIPELINES["augmented"]))
    batch, rng = collate(graphs, layout).to(gpu.device), np.random.default_rng(1)
    actual = transform(batch, 1)
    assert {tensor.device for tensor in actual.tensors().values()} == {gpu.device}
    assert_close_batch(actual, collate([transform(graph, rng) for graph in graphs], layout))
    assert_close_batch(batch, collate(graphs, layout))


def test_gradients_flow_from_derived_fields_to_the_points(gpu):  # noqa: F811
    batch = next(iter(GraphDataset(CHAINS, transform=NOISE, batch_size=6, device="cuda")))
    backbone = batch["backbone"].requires_grad_()
    result = T.ResidueFeatures()(T.KNNGraph(4)(batch))
    sources, targets = result["edge_index"]
    lengths = (backbone[sources, 1] - backbone[targets, 1]).norm(dim=1)
    (actual,) = torch.autograd.grad(result["edge_attr"][:, 0].sum(), backbone)
    torch.testing.assert_close(actual, torch.autograd.grad(lengths.sum(), backbone)[0])
    (angle_gradient,) = torch.autograd.grad(result["x"].sum(), backbone)
    assert angle_gradient.isfinite().all()
    assert angle_gradient.any()
    with pytest.raises(GraphRecordError, match="'backbone' outside autograd"):
        T.Center()(batch)


def test_transform_rejects_a_batch_with_an_added_key():
    batch = collate(Reader(CHAINS))
    batch["loss_mask"] = batch["backbone_mask"][:, 0]
    with pytest.raises(GraphRecordError, match="added key 'loss_mask'"):
        T.RandomRotate()(batch)
