"""Figures drawn by `graphrecord-inspect --plot` and `graphrecord.plot`."""

import numpy as np
import pytest
from matplotlib.figure import Figure

import graphrecord
from graphrecord import Field, Graph, GraphDataset, GraphRecordError, Writer
from graphrecord.commands.inspect import main

POS = np.array([[0, 0, 1], [3, 0, 1], [3, 4, 1], [np.nan, 0, 0]], np.float32)
NAN = np.nan


@pytest.fixture
def plot(tmp_path, monkeypatch):
    figures, save = [], Figure.savefig
    monkeypatch.setattr(
        Figure, "savefig", lambda figure, *a, **k: (figures.append(figure), save(figure, *a, **k))
    )

    def draw_graph(graph, name="plot.png"):
        with Writer(tmp_path / "data", overwrite=True) as writer:
            writer.write(graph)
        status = main([str(tmp_path / "data"), "--plot", str(tmp_path / name)])
        assert (tmp_path / name).exists() == (status == 0)
        return figures[-1] if status == 0 else None

    return draw_graph


def get_contact_map(figure):
    (image,) = [image for axes in figure.axes for image in axes.images]
    return image.get_array().filled(NAN)


@pytest.mark.parametrize(
    ("graph", "expected"),
    [
        (
            Graph(nodes={"pos": POS}, edge_index=np.array([[0, 1, 3], [2, 0, 0]])),
            [[NAN, NAN, 5, NAN], [3, NAN, NAN, NAN], [NAN] * 4, [NAN] * 4],
        ),
        (
            Graph(nodes={"pos": Field(POS[:3], unit="angstrom")}),
            [[NAN, 3, 5], [3, NAN, 4], [5, 4, NAN]],
        ),
        (
            Graph(
                nodes={"mesh_pos": POS[:3, :2]},
                fields={"cells": Field(np.array([[0, 1, 2]]), over="cell", into="node")},
            ),
            [[NAN, NAN, 5], [3, NAN, NAN], [NAN, 4, NAN]],
        ),
        (Graph(pairs={"adj": np.eye(2, dtype=bool)}), np.eye(2)),
        (Graph(nodes={"pos": POS[:0]}, edge_index=np.empty((2, 0), int)), [[NAN]]),
    ],
    ids=["edges", "no edges", "faces", "pairs", "empty"],
)
def test_contact_map_has_expected_values(plot, graph, expected):
    np.testing.assert_allclose(get_contact_map(plot(graph)), expected)


def test_large_contact_map_is_downsampled(plot):
    edge_index = np.random.default_rng(0).integers(0, 200_000, (2, 50_000))
    image = get_contact_map(plot(Graph(edge_index=edge_index, num_nodes=200_000)))
    assert (image.shape, np.nansum(image)) == ((400, 400), 50_000)


def test_names_are_not_parsed_as_mathtext(plot, tmp_path):
    name = "$\\nosuch{$\x1b"
    nodes = {"pos": Field(POS, unit=name)}
    plot(Graph(nodes=nodes, edge_index=np.array([[0], [1]]), context={"id": name}), "plot.svg")
    assert "$\\nosuch{$\\x1b: 4 nodes, 1 edges" in (tmp_path / "plot.svg").read_text()


def test_unplottable_graph_and_unknown_format_are_rejected(plot, capsys):
    assert plot(Graph(context={"y": 1})) is None
    assert plot(Graph(nodes={"pos": POS}), "plot.tfrecord") is None
    first, second = capsys.readouterr().err.splitlines()
    assert "no positions, edges or pair field" in first
    assert "unsupported extension. Use .png" in second


@pytest.mark.parametrize("options", [{}, {"lean": True}, {"nodes": "atoms"}], ids=str)
def test_plot_function_draws_protein_ligand_complex(shared_data, convert, tmp_path, options):
    (graph,) = convert(shared_data / "structures/biotite_1k6p.cif", keep="ligands", **options)
    figure = graphrecord.plot(graph)
    protein, ligand = (len(points.get_offsets()) for points in figure.axes[0].collections)
    assert ligand == len(graph["molecule_type"].nonzero()[0]) > 0
    assert protein == (graph.num_nodes - ligand if "nodes" in options else 198)
    assert [text.get_text() for text in figure.axes[0].get_legend().texts] == ["ligand"]
    assert get_contact_map(figure).shape == (min(graph.num_nodes, 400),) * 2
    if "nodes" not in options:
        assert np.median(get_contact_map(figure).diagonal(1)[:90]) == pytest.approx(3.8, abs=0.05)
    assert figure._repr_png_().startswith(b"\x89PNG")
    (batch,) = GraphDataset(tmp_path / "out.tfrecord", batch_size=1)
    unbatched_figure = graphrecord.plot(batch.unbatch()[0], tmp_path / "again.pdf")
    np.testing.assert_array_equal(get_contact_map(unbatched_figure), get_contact_map(figure))
    assert (tmp_path / "again.pdf").read_bytes().startswith(b"%PDF")
    with pytest.raises(GraphRecordError, match=r"not a Batch.*unbatch"):
        graphrecord.plot(batch)


def test_masked_atoms_are_not_drawn():
    backbone = Field(np.arange(18.0).reshape(3, 2, 3), vocabulary=["N", "CA"])
    nodes = {"backbone": backbone, "known": np.array([[1, 1], [1, 0], [0, 1]], bool)}
    figure = graphrecord.plot(Graph(nodes=nodes, metadata={"points": "backbone:known"}))
    assert figure.axes[0].collections[0].get_offsets().tolist() == [[3, 4], [15, 16]]
