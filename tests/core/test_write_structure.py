"""write_structure: round trips, a model's outputs, and rejected input."""

import gzip
from pathlib import Path

import gemmi
import numpy as np
import pytest
import torch
from structure_files import assert_graphs_equal, write_and_read

from graphrecord import (
    Field,
    Graph,
    GraphDataset,
    GraphRecordError,
    Reader,
    collate,
    convert_files,
    write_structure,
)
from graphrecord import transforms as T
from graphrecord.convert.protein import read_graphs

FIXTURES = Path(__file__).resolve().parents[2] / "fixtures"
TWO_CHAINS = FIXTURES / "structures" / "two_chains.cif"
both_formats = pytest.mark.parametrize("extension", [".cif", ".pdb"])


def read_sites(path):
    """Return (chain, number, residue name, atom name) -> (position, B-factor), by gemmi."""
    return {
        (site.chain.name, site.residue.seqid.num, site.residue.name, site.atom.name): (
            site.atom.pos.tolist(),
            site.atom.b_iso,
        )
        for site in gemmi.read_structure(str(path))[0].all()
    }


@pytest.fixture(scope="module")
def complex_path(tmp_path_factory):
    """A phosphoserine at position 2, a sulfate with an insertion code, a zinc ion and a water."""
    structure = gemmi.read_structure(str(FIXTURES / "structures" / "helix.pdb"))
    chain = structure[0][0]

    def add_atom(residue, name, symbol, pos):
        atom = gemmi.Atom()
        atom.name, atom.element, atom.pos = name, gemmi.Element(symbol), gemmi.Position(*pos)
        residue.add_atom(atom)

    chain[1].name, chain[1].het_flag = "SEP", "H"
    del chain[1][4:]
    add_atom(chain[1], "P", "P", (20, 20, 20))
    components = {"SO4": ["S S", "O1 O", "O4 O"], "ZN": ["ZN Zn"], "HOH": ["O O"]}
    for index, (name, atoms) in enumerate(components.items()):
        residue = gemmi.Residue()
        residue.name, residue.het_flag = name, "H"
        residue.seqid = gemmi.SeqId(101 + index, " B"[name == "SO4"])
        for offset, atom in enumerate(atoms):
            add_atom(residue, *atom.split(), (30 + 5 * index, 1.4 * offset, 0))
        chain.add_residue(residue)
    path = tmp_path_factory.mktemp("complex") / "complex.pdb"
    structure.write_pdb(str(path))
    return path


@pytest.fixture(scope="module")
def graph():
    return read_graphs(TWO_CHAINS, all_atoms=True, lean=True)[0]


@both_formats
@pytest.mark.parametrize("options", [{}, {"lean": True, "all_atoms": True}, {"nodes": "atoms"}])
def test_converting_a_written_file_gives_the_same_graph(complex_path, tmp_path, extension, options):
    options = options | {"keep": "ligands,ions,water"}
    for path in complex_path, *(FIXTURES / "structures").iterdir():
        (expected,) = read_graphs(path, **options)
        assert_graphs_equal(write_and_read(expected, tmp_path, extension, **options), expected)


@pytest.mark.parametrize("options", [{"all_atoms": True}, {"nodes": "atoms"}])
def test_modified_residues_and_ligands_keep_their_names(complex_path, tmp_path, options):
    (graph,) = read_graphs(complex_path, keep="ligands,ions,water", **options)
    assert graph["chain_modifications"] == ["S2:SEP"]
    write_structure(graph, tmp_path / "out.cif")
    assert read_sites(tmp_path / "out.cif") == read_sites(complex_path)


def test_modification_follows_a_crop_and_ends_with_a_mutation(complex_path, tmp_path):
    (graph,) = read_graphs(complex_path, all_atoms=True, lean=True)
    cropped = write_and_read(graph.subgraph([1, 2, 3]), tmp_path, ".cif")
    assert cropped["chain_modifications"] == ["S2:SEP"]
    assert cropped["sequence_position"].tolist() == [1, 2, 3]
    mutated = T.Mutate("mutation")(graph.replace(mutation=Field("S2W")))
    actual = write_and_read(mutated, tmp_path, ".pdb")
    assert (actual["chain_modifications"], actual["sequence"][1]) == ([""], "W")


@pytest.mark.parametrize("layout", ["disjoint", "padded"])
def test_unbatched_graphs_give_the_same_files(complex_path, tmp_path, layout):
    data = tmp_path / "data.tfrecord"
    convert_files([complex_path, TWO_CHAINS], data, all_atoms=True, keep="ligands,ions", workers=1)
    (batch,) = GraphDataset(data, batch_size=2, layout=layout)
    for actual, expected in zip(batch.unbatch(), Reader(data), strict=True):
        write_structure(actual, tmp_path / "actual.cif", overwrite=True)
        write_structure(expected, tmp_path / "expected.cif", overwrite=True)
        assert (tmp_path / "actual.cif").read_text() == (tmp_path / "expected.cif").read_text()


@pytest.mark.parametrize("nodes", ["residues", "atoms"])
@pytest.mark.parametrize(
    ("keyword", "atom_names"),
    [
        ("ca", {"CA"}),
        ("backbone", {"N", "CA", "C"}),
        ("backbone", {"N", "CA", "C", "O"}),
        ("atom37", None),
        ("atom14", None),
        ("atom_pos", None),
    ],
)
def test_model_coordinates_replace_the_stored_ones(graph, tmp_path, nodes, keyword, atom_names):
    arrays = T.Atom14()(T.Atom37()(graph))
    pos = {
        "ca": graph["backbone"][:, 1],
        "backbone": graph["backbone"][:, : len(atom_names or ())],
        "atom37": arrays["atom37_pos"],
        "atom14": arrays["atom14_pos"],
        "atom_pos": graph["atom_pos"],
    }[keyword]
    target = graph if nodes == "residues" else read_graphs(TWO_CHAINS, nodes="atoms")[0]
    output = torch.tensor(pos, requires_grad=True) + 1
    write_structure(target, tmp_path / "out.pdb", **{keyword: output})
    actual = {
        key: site for key, site in read_sites(tmp_path / "out.pdb").items() if key[3] != "OXT"
    }
    expected = {
        key: site
        for key, site in read_sites(TWO_CHAINS).items()
        if key[3] != "OXT" and (atom_names is None or key[3] in atom_names)
    }
    # A model builds each atom of a residue type, including those that the fixture lacks.
    assert (
        actual.keys() >= expected.keys() if "atom" in keyword else actual.keys() == expected.keys()
    )
    for key, (position, _) in expected.items():
        np.testing.assert_allclose(actual[key][0], np.add(position, 1), atol=1e-3)


def test_placeholders_and_masked_atoms_are_not_written(tmp_path):
    graph = T.Atom37()(read_graphs(TWO_CHAINS, lean=True)[0])
    write_structure(graph, tmp_path / "stored.cif", atom37=graph["atom37_pos"])
    assert {key[3] for key in read_sites(tmp_path / "stored.cif")} == {"N", "CA", "C", "O"}

    mask = np.zeros((graph.num_nodes, 37), bool)
    mask[2:4, [1, 36]] = True
    pos = np.where(mask[..., None], np.arange(3.0), np.nan)
    write_structure(graph, tmp_path / "masked.cif", atom37=pos, mask=mask)
    assert [key[1::2] for key in read_sites(tmp_path / "masked.cif")] == [
        (number, name) for number in graph["residue_number"][2:4] for name in ("CA", "OXT")
    ]


@both_formats
@pytest.mark.parametrize("scale", [1, 100])
def test_plddt_replaces_b_factors_and_the_experiment(graph, tmp_path, extension, scale):
    experiment = graph.replace(method="X-RAY DIFFRACTION", resolution=np.array(1.5, np.float32))
    fraction = torch.arange(graph.num_nodes) % 4 / 4
    keywords = {"plddt": (fraction * scale).bfloat16()}
    actual = write_and_read(experiment, tmp_path, extension, keywords)
    assert actual["b_factor"].tolist() == (fraction * 100).tolist()
    assert actual["mean_plddt"] == pytest.approx(fraction.mean().item() * 100)
    assert (actual["b_factor_is_plddt"], actual["method"]) == (True, "")


def test_per_atom_confidence_and_partner_coordinates(complex_path, tmp_path):
    options = {"all_atoms": True, "keep": "ligands"}
    (graph,) = read_graphs(complex_path, **options)
    keywords = {
        "plddt": np.arange(graph.sizes["atom"]) % 100,
        "partner_pos": graph["partner_pos"] + 2,
        "partner_plddt": [10, 20, 30],
    }
    actual = write_and_read(graph, tmp_path, ".cif", keywords, **options)
    np.testing.assert_array_equal(actual["atom_b_factor"], keywords["plddt"])
    np.testing.assert_allclose(actual["partner_pos"], keywords["partner_pos"])
    assert actual["partner_b_factor"].tolist() == [10, 20, 30]


def test_graph_without_converter_fields_is_one_chain_of_unknown_residues(graph, tmp_path):
    write_structure(Graph(num_nodes=3), tmp_path / "out.pdb", ca=graph["backbone"][:3, 1])
    assert list(read_sites(tmp_path / "out.pdb")) == [("A", n, "UNK", "CA") for n in (1, 2, 3)]


@both_formats
def test_graphs_of_release_0_2_0_are_written(tmp_path, extension):
    for expected in Reader(FIXTURES / "golden" / "0.2.0" / "chains.tfrecord"):
        actual = write_and_read(expected, tmp_path, extension, lean=True)
        for name in expected.keys() - {"entry"}:
            np.testing.assert_array_equal(actual[name], expected[name], name)


def test_existing_file_needs_overwrite(graph, tmp_path):
    path = tmp_path / "samples" / "out.PDB.gz"
    write_structure(graph.subgraph([0]), path)
    original = path.read_bytes()
    with pytest.raises(GraphRecordError, match=r"out.PDB.gz: already exists. Pass overwrite=True"):
        write_structure(graph, path)
    with pytest.raises(GraphRecordError, match="cannot hold"):
        write_structure(graph.replace(chain_name=["A", "BB"]), path, overwrite=True)
    assert path.read_bytes() == original
    write_structure(graph, path, overwrite=True)
    assert gzip.decompress(path.read_bytes()).count(b"\nATOM") == graph.sizes["atom"]
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("chain_name", lambda _: ["A", "HEAVY_CHAIN"], "chain id 'HEAVY_CHAIN'"),
        ("residue_number", lambda numbers: numbers + 10_000, "residue number 100"),
        ("atom_pos", lambda pos: pos - 1024, "coordinate -10"),
        ("atom_b_factor", lambda values: values + 1000, "B-factor 10"),
        ("chain_modifications", lambda _: ["", "G1:A1ABC"], "residue name 'A1ABC'"),
    ],
)
def test_what_pdb_cannot_hold_is_rejected_and_fits_mmcif(graph, tmp_path, name, change, message):
    graph = graph.replace(**{name: change(graph[name])})
    if name == "chain_modifications":
        graph = graph.replace(residue_type=np.full_like(graph["residue_type"], 5))
    with pytest.raises(GraphRecordError, match=f"cannot hold the {message}.*Write mmCIF"):
        write_structure(graph, tmp_path / "out.pdb")
    assert not list(tmp_path.iterdir())
    actual = write_and_read(graph, tmp_path, ".cif", all_atoms=True, lean=True)
    if isinstance(graph[name], list):
        assert actual[name] == graph[name]
    else:
        np.testing.assert_allclose(actual[name], graph[name], atol=1e-3)


def test_pdb_holds_99_999_atoms_and_no_more(tmp_path):
    count = 25_000
    fields = {"chain": Field(np.arange(count) // 5000, "node", into="chain")}
    graph = Graph({"residue_number": np.arange(count) % 5000}, fields=fields, sizes={"chain": 5})
    pos, mask = np.ones((count, 4, 3)), np.ones((count, 4), bool)
    with pytest.raises(GraphRecordError, match="cannot hold 100,000 atoms"):
        write_structure(graph, tmp_path / "out.pdb", backbone=pos)
    mask[0, 0] = False
    write_structure(graph, tmp_path / "out.pdb", backbone=pos, mask=mask)
    assert (tmp_path / "out.pdb").read_text().rpartition("\nATOM")[2].split()[0] == "99999"


def test_invalid_arguments_name_the_cause(graph, tmp_path):
    path, ca = tmp_path / "out.cif", graph["backbone"][:, 1]
    count = graph.num_nodes
    for message, arguments, keywords in [
        ("extension must be one of", (graph, tmp_path / "out.xyz"), {}),
        ("takes a local path", (graph, "memory://out.cif"), {}),
        ("is a Batch, not a Graph.*unbatch", (collate([graph]), path), {}),
        ("no protein coordinates", (Graph({"pos": ca}), path), {}),
        ("lacks the field 'atom_type'", (graph.replace(atom_type=None), path), {}),
        ("'residue_type' must hold", (graph.replace(residue_type=np.full(count, 21)), path), {}),
        ("only one of ca= and atom14=", (graph, path), {"ca": ca, "atom14": ca}),
        (rf"ca is float32\[1, {count}, 3\].*\[{count}, 3\]", (graph, path), {"ca": ca[None]}),
        (r"atom CA in residue .* \[nan", (graph, path), {"ca": ca * np.nan}),
        ("no atoms to write", (graph, path), {"ca": ca, "mask": np.zeros(count)}),
        ("plddt must be from 0 to 100", (graph, path), {"plddt": np.full(count, -2)}),
        ("lacks the field 'partner_pos'", (graph, path), {"partner_pos": ca}),
    ]:
        with pytest.raises(GraphRecordError, match=message):
            write_structure(*arguments, **keywords)
    assert not list(tmp_path.iterdir())
