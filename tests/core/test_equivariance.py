"""Property test: a random pipeline on a rigidly moved graph gives the moved result, or raises."""

import numpy as np
import pytest
from samples import write_graphs
from scipy.spatial.transform import Rotation
from side_chains import write_helix_with_side_chains

from graphrecord import Field, Graph, GraphDataset, GraphRecordError
from graphrecord import transforms as T
from graphrecord.convert.protein import read_graphs

POINTS = ("pos", "backbone", "atom_pos", "anchor")
MASKED_POINTS = {
    "atom37_pos": "atom37_mask",
    "atom14_pos": "atom14_mask",
    "frame_translation": "frame_mask",
}
DIRECTIONS = ("force", "dipole")
PROTEIN_OPTIONS = [{}, {"lean": True}, {"all_atoms": True}, {"nodes": "atoms"}]
MOVES = [T.Center(), T.RandomRotate(), T.RandomJitter(0)]  # Noise is not pointwise equivariant.
STEPS = [
    *MOVES,
    *(T.RandomCrop(12), T.RandomCrop(9, spatial=True), T.Mutate("change")),
    *(T.KNNGraph(4), T.RadiusGraph(6), T.RadiusGraph(6, max_neighbours=3)),
]
RESIDUE_STEPS = [
    T.Atom37(),
    T.Atom14(),
    T.BackboneFrames(),
    T.ChiAngles(),
    T.KNNGraph(5, dense=True),
]


def move_graph(graph, rotation, shift):
    """Move `graph` rigidly, by field names alone and without the transforms."""
    values = dict(graph.items())
    for name in values.keys() & POINTS:
        values[name] = values[name] @ rotation.T + shift
    for name in values.keys() & MASKED_POINTS:
        values[name] = (values[name] @ rotation.T + shift) * values[MASKED_POINTS[name]][..., None]
    if "frame_rotation" in values:
        is_frame = values["frame_mask"][:, None, None]
        values["frame_rotation"] = np.where(
            is_frame, rotation @ values["frame_rotation"], np.eye(3)
        )
    for name in values.keys() & DIRECTIONS:
        values[name] = values[name] @ rotation.T
    if "edge_attr" in values and graph.schema["edge_attr"].vocabulary:
        length, direction = np.hsplit(values["edge_attr"], [1])
        values["edge_attr"] = np.hstack([length, direction @ rotation.T])
    fields = {
        spec.name: Field(
            values[spec.name] if spec.is_string else values[spec.name].astype(spec.dtype),
            spec.over,
            *spec[3:],
        )
        for spec in graph.schema.fields
    }
    return Graph(fields=fields, metadata=graph.schema.metadata)


def make_graph(rng, path):
    """Return a protein with extra vector fields, and the names of those that are undeclared."""
    # The noise breaks the ideal helix's ties between distances.
    graph = T.RandomJitter(0.3)(read_graphs(path, **rng.choice(PROTEIN_OPTIONS))[0], rng)
    count = graph.num_nodes
    graph = graph.replace(
        change=Field("E2W"),
        anchor=Field(rng.normal(size=(count, 6, 3)), "node"),
        force=Field(rng.normal(size=(count, 3)), "node"),
        dipole=Field(rng.normal(size=3)),
        colour=Field(rng.random((count, 3)), "node"),
    )
    if "x" in graph and rng.random() < 0.3:
        graph = graph.replace(**{n: rng.random(graph[n].shape, "f4") for n in ("x", "edge_attr")})
    roles = {"points": ["anchor"], "directions": [*DIRECTIONS], "invariant": ["colour"]}
    undeclared = [roles[rng.choice([*roles])].pop()] if rng.random() < 0.25 else []
    for step in RESIDUE_STEPS:  # Stored fields, beside those that the pipeline adds.
        graph = step(graph) if rng.random() < 0.3 else graph
    return T.Declare(**roles)(graph), undeclared


def fit_rigid_move(source, target):
    centres = source.mean(0), target.mean(0)
    rotation = Rotation.align_vectors(target - centres[1], source - centres[0])[0].as_matrix()
    return rotation, centres[1] - rotation @ centres[0]


def assert_close(actual, expected):
    assert actual.schema == expected.schema
    for name, value in expected.items():
        if "float" in expected.schema[name].dtype:
            np.testing.assert_allclose(actual[name], value, atol=1e-3, err_msg=name)
        else:
            np.testing.assert_array_equal(actual[name], value, name)


@pytest.mark.parametrize("seed", range(40))
def test_pipeline_is_equivariant_or_raises(tmp_path, seed):
    rng = np.random.default_rng(seed)
    graph, undeclared = make_graph(rng, write_helix_with_side_chains(tmp_path))
    choices = STEPS + RESIDUE_STEPS + [T.ResidueFeatures()] * ("backbone" in graph)
    steps = [choices[index] for index in rng.permutation(len(choices))[: rng.integers(0, 8)]]
    steps.insert(rng.integers(len(steps) + 1), T.RandomRotate())
    steps.sort(key=lambda step: not isinstance(step, T.Mutate))  # It must precede any crop.
    moved = move_graph(graph, Rotation.random(rng=rng).as_matrix(), rng.normal(0, 10, 3))
    path, moved_path = (write_graphs(tmp_path / n, [g]) for n, g in (("a", graph), ("b", moved)))
    if undeclared:
        with pytest.raises(GraphRecordError, match=f"'{undeclared[0]}'.*no declared role"):
            list(GraphDataset(moved_path, transform=steps))
        return
    # With its moves left out, the pipeline gives a reference that no move can have made wrong.
    (expected,) = GraphDataset(path, transform=[step for step in steps if step not in MOVES])
    (actual,) = GraphDataset(moved_path, transform=steps)
    move = fit_rigid_move(*(g["anchor"].reshape(-1, 3) for g in (expected, actual)))
    assert_close(actual, move_graph(expected, *move))
