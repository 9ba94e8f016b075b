"""The PyG adapter, compared with `Batch.from_data_list`."""

import subprocess
import sys
import sysconfig

import numpy as np
import pytest
import torch
import torch_geometric.loader
from late_stream import simulate_gpu
from samples import make_heterogeneous_graph, write_graphs
from torch.utils.data import DataLoader, default_collate
from torch.utils.data._utils.pin_memory import pin_memory
from torch_geometric.data import Batch, Data, HeteroData
from torch_geometric.transforms import AddSelfLoops

from graphrecord import Field, Graph, GraphDataset, GraphRecordError, collate
from graphrecord.adapters.pyg import batch_to_pyg

SIZES = [(4, 7), (1, 0), (3, 3), (6, 1), (2, 5)]


def make_molecule_data(node_count, edge_count):
    torch.manual_seed(node_count)
    return Data(
        x=torch.rand(node_count, 3),
        edge_index=torch.randint(node_count, (2, edge_count)),
        edge_attr=torch.rand(edge_count, 2),
        y=torch.rand(1),
        targets=torch.rand(1, 4),
        dipole=torch.rand(3),
        charge=torch.rand(node_count),
        order=torch.rand(edge_count),
        peaks=torch.rand(node_count + edge_count + 1, 2),
        face=torch.randint(node_count, (3, node_count + 8)),
        edge_label_index=torch.randint(node_count, (2, edge_count + 20)),
        edge_label=torch.rand(edge_count + 20),
        name=f"m{node_count}",
        elements=["C"] * node_count,
    )


def make_citation_data(node_count, edge_count):
    torch.manual_seed(node_count)
    data = HeteroData(y=torch.rand(1))
    data["paper"].x, data["paper"].year = torch.rand(node_count, 2), torch.randint(9, (node_count,))
    data["author"].num_nodes, data["author"].age = node_count + 2, torch.rand(node_count + 2)
    writes = data["author", "writes", "paper"]
    writes.edge_index = torch.stack(
        [torch.randint(node_count + 2, (edge_count,)), torch.randint(node_count, (edge_count,))]
    )
    writes.share = torch.rand(edge_count)
    data["paper", "cites", "paper"].edge_index = torch.randint(node_count, (2, edge_count + 1))
    return data


def make_protein_graph(node_count, edge_count):
    rng = np.random.default_rng(node_count)
    return Graph(
        nodes={
            "residue_index": np.arange(node_count),
            "ca": Field(rng.random((node_count, 3)), unit="Å"),
        },
        edge_index=rng.integers(node_count, size=(2, edge_count), dtype=np.int32),
        pairs={"distance": rng.random((node_count, node_count, 2))},
        context={"x": rng.random(3), "batch_id": node_count, "id": str(node_count)},
        fields={
            "atom_residue": Field(rng.integers(node_count, size=2 * node_count), "atom", "node"),
            "bond": Field(rng.integers(2 * node_count, size=(edge_count, 2)), "bond", "atom"),
            "contact": Field(
                np.array([[node_count - 1, 2 * node_count - 1]] * edge_count, int).reshape(
                    edge_count, 2
                ),
                "bond",
                ("node", "atom"),
            ),
            "root": Field(node_count - 1, into="node"),
        },
    )


def make_purchase_graph(node_count, edge_count):
    buys = np.stack([np.arange(edge_count) % node_count, np.arange(edge_count) % 3])
    fields = {
        "buys": Field(buys, (None, "buys"), ("user", "item")),
        "age": Field(np.arange(node_count), "user"),
        "price": Field(np.ones(3), "item"),
    }
    return Graph(fields=fields)


def assert_same_data(actual, expected):
    assert isinstance(actual, HeteroData) == isinstance(expected, HeteroData)
    actual, expected = ({s._key: dict(s) for s in data.stores} for data in (actual, expected))
    assert {k: set(s) for k, s in actual.items()} == {k: set(s) for k, s in expected.items()}
    for kind, store in expected.items():
        for key, value in store.items():
            if torch.is_tensor(value):
                torch.testing.assert_close(actual[kind][key], value, rtol=0, atol=0, msg=key)
            else:
                assert actual[kind][key] == value


def batch_with_every_loader(path):
    def make_dataset(**options):
        return GraphDataset(path, output="pyg", **options)

    count = len(SIZES)
    yield from DataLoader(make_dataset(batch_size=count), batch_size=None)
    yield from DataLoader(make_dataset(batch_size=count), batch_size=None, num_workers=1)
    yield from DataLoader(make_dataset(transform=lambda graph: graph), batch_size=count)
    yield from DataLoader(make_dataset(), batch_size=count)
    yield from torch_geometric.loader.DataLoader(make_dataset(), batch_size=count, num_workers=1)
    yield default_collate(list(make_dataset()))


@pytest.mark.parametrize("factory", [make_molecule_data, make_citation_data])
def test_graphs_from_pyg_batch_identically_to_pyg(tmp_path, factory):
    originals = [factory(*sizes) for sizes in SIZES]
    batches = list(
        batch_with_every_loader(write_graphs(tmp_path / "g", Graph.from_pyg_dataset(originals)))
    )
    assert len(batches) == 6
    for batch in batches:
        assert isinstance(batch, Batch)
        assert batch.y.shape == (batch.num_graphs,) == (5,)
        assert_same_data(batch, Batch.from_data_list(originals))
        for actual, expected in zip(batch.clone().to("cpu").to_data_list(), originals, strict=True):
            assert_same_data(actual, expected)
        assert_same_data(Batch.from_data_list(batch[1:3]), Batch.from_data_list(originals[1:3]))


@pytest.mark.parametrize("factory", [make_protein_graph, make_purchase_graph])
def test_native_graphs_batch_identically_and_round_trip(tmp_path, factory):
    graphs = [factory(*sizes) for sizes in SIZES]
    expected = Batch.from_data_list([graph.to_pyg() for graph in graphs])
    for batch in batch_with_every_loader(write_graphs(tmp_path / "g", graphs)):
        assert_same_data(batch, expected)
        assert [Graph.from_pyg(data) for data in batch.to_data_list()] == graphs


def test_only_declared_indices_are_offset():
    batch = Batch.from_data_list(
        [make_protein_graph(2, 1).to_pyg(), make_protein_graph(3, 1).to_pyg()]
    )
    assert batch.residue_index.tolist() == [0, 1, 0, 1, 2]
    assert batch.batch_id.tolist() == [2, 3]
    assert batch.root.tolist() == [1, 4]
    assert batch.contact.tolist() == [[1, 3], [4, 9]]
    assert batch.x.shape == (2, 3)
    assert batch.num_nodes == 5


def test_pyg_batch_shares_source_tensors_but_no_state_with_other_batches():
    graphs = list(Graph.from_pyg_dataset([make_molecule_data(*sizes) for sizes in SIZES]))
    native_batch = collate(graphs)
    batch = batch_to_pyg(native_batch)
    assert all(
        batch[k].data_ptr() == native_batch[k].data_ptr()
        for k in native_batch.tensors()
        if k in batch
    )
    batch.extra = 1
    assert "extra" not in batch_to_pyg(collate(graphs[:2]))
    assert batch.num_graphs == 5
    assert batch.to("meta").x.is_meta
    with pytest.raises(GraphRecordError, match="batch_size=None"):
        default_collate([batch])


@pytest.mark.parametrize("factory", [make_protein_graph, make_purchase_graph])
def test_pin_memory_pins_every_tensor(monkeypatch, factory):
    # Real pinning needs an accelerator.
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor.to("meta"))
    graph = factory(3, 2)
    batch = pin_memory(batch_to_pyg(collate([graph] * 2, "disjoint")))
    assert batch.num_graphs == 2
    assert {v.is_meta for s in batch.stores for v in s.values() if torch.is_tensor(v)} == {True}


def test_pyg_transforms_apply():
    plain = [
        Data(torch.rand(node_count, 2), torch.randint(node_count, (2, edge_count)))
        for node_count, edge_count in SIZES
    ]
    converted = [AddSelfLoops()(Graph.from_pyg(data).to_pyg()) for data in plain]
    assert_same_data(
        default_collate(converted), Batch.from_data_list([AddSelfLoops()(d) for d in plain])
    )


@pytest.mark.parametrize(
    ("node_count", "edge_count", "shape", "choices"),
    [
        (3, 3, (3,), "'edge' or 'node'"),
        (1, 0, (1,), "'graph' or 'node'"),
        (2, 1, (1, 5), "'edge' or 'graph'"),
        (3, 2, (3, 3), r"'node' or \('node', 'node'\)"),
    ],
)
def test_ambiguous_attribute_requires_over_option(node_count, edge_count, shape, choices):
    data = Data(
        torch.ones(node_count, 1), torch.zeros(2, edge_count, dtype=int), y=torch.ones(shape)
    )
    with pytest.raises(GraphRecordError, match=f"'y' could run over {choices}.*over="):
        Graph.from_pyg(data)
    assert Graph.from_pyg(data, over={"y": "graph"}).schema["y"].dims == shape


def test_from_pyg_dataset_resolves_ambiguous_attributes():
    originals = [make_molecule_data(3, 3), make_molecule_data(1, 1), make_molecule_data(4, 2)]
    for data in originals:
        data.contacts = torch.rand(data.num_nodes, data.num_nodes)
    schema = next(Graph.from_pyg_dataset(originals)).schema
    actual = [schema[name].sets for name in ("charge", "order", "y", "dipole", "contacts")]
    assert actual == [("node",), ("edge",), (), (), ("node", "node")]


def test_subclass_batching_rules_are_preserved():
    class RootedData(Data):
        def __inc__(self, key, *rest):
            return self.num_nodes if key == "root" else super().__inc__(key, *rest)

        def __cat_dim__(self, key, *rest):
            return None if key == "dipole" else super().__cat_dim__(key, *rest)

    data = RootedData(torch.ones(3, 1), root=torch.tensor([2]), dipole=torch.rand(3))
    with pytest.raises(GraphRecordError, match=r"offsets.*'root'.*into="):
        Graph.from_pyg(data)
    converted = Graph.from_pyg(data, into={"root": "node"}).to_pyg()
    assert_same_data(default_collate([converted, converted]), Batch.from_data_list([data, data]))


def test_attribute_name_containing_index_does_not_imply_index_field():
    data = Data(torch.ones(3, 1), residue_index=torch.arange(3))
    with pytest.raises(GraphRecordError, match="into="):
        Graph.from_pyg(data)
    assert not Graph.from_pyg(data, into={"residue_index": None}).schema["residue_index"].into
    data.residue_index += 40
    assert not Graph.from_pyg(data).schema["residue_index"].into
    data.angle_index = torch.randint(3, (3, 5))
    converted = Graph.from_pyg(data, into={"angle_index": "node"}).to_pyg()
    expected = Batch.from_data_list([data, data]).angle_index
    assert torch.equal(default_collate([converted, converted]).angle_index, expected)


@pytest.mark.parametrize(
    ("dataset", "options", "message"),
    [
        ([Data(edge_index=torch.tensor([[0], [1]]))], {}, "Graph 0: .*num_nodes"),
        ([make_molecule_data(2, 3), Data(torch.ones(1, 1))], {}, "Graph 1: .*charge.*only one"),
        ([Data(torch.ones(2, 1), z=torch.ones(5, k)) for k in (3, 4)], {}, r"'z'.*\[5, 4\]"),
        ([Batch.from_data_list([make_molecule_data(2, 3)])], {}, "to_data_list"),
        ([make_molecule_data(2, 5)], {"over": {"chrage": "node"}}, "chrage"),
        (iter([]), {}, "iterator"),
        ([{}], {}, "not dict"),
    ],
)
def test_invalid_input_is_rejected(dataset, options, message):
    with pytest.raises(GraphRecordError, match=message):
        Graph.from_pyg_dataset(dataset, **options)


def test_missing_library_error_names_extra():
    script = """
import sys
sys.modules.update(dict.fromkeys(["torch_geometric", "dgl", "spektral"]))
from graphrecord import Graph, GraphRecordError
for name in "pyg", "dgl", "spektral":
    try:
        getattr(Graph(num_nodes=1), "to_" + name)()
    except GraphRecordError as error:
        print(str(error).partition("run: ")[2])
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    pyg_advice, dgl_advice, spektral_advice = output.splitlines()
    assert pyg_advice == 'pip install ".[pyg]"'
    assert spektral_advice == 'pip install ".[spektral]"'
    assert dgl_advice.startswith('pip install ".[dgl]" && pip install --no-deps')
    assert dgl_advice.endswith(f"--target {sysconfig.get_path('platlib')} dgl==1.1.3")


@pytest.fixture
def chains(tmp_path):
    def make_graph(number):
        names = [f"{number}{letter}" for letter in "AB"[: 1 + number % 2]]
        chain = Field(np.arange(3) % len(names), into="chain")
        nodes = {"x": np.ones((3, 1), np.float32), "chain": chain}
        return Graph(nodes, [[0], [1]], fields={"chain_name": Field(names, over="chain")})

    return write_graphs(tmp_path / "chains", map(make_graph, range(3)))


def test_chain_indexes_chain_name_with_every_loader(chains):
    from torch_geometric.loader import DataLoader as PygLoader

    unbatched_dataset = GraphDataset(chains, output="pyg")
    batched_dataset = GraphDataset(chains, output="pyg", batch_size=3)
    for loader in (
        batched_dataset,
        DataLoader(unbatched_dataset, 3, num_workers=1),
        PygLoader(unbatched_dataset, 3),
    ):
        (batch,) = loader
        expected = ["0A", "0A", "0A", "1A", "1B", "1A", "2A", "2A", "2A"]
        assert [batch.chain_name[chain] for chain in batch.chain] == expected
        assert batch["chain_name"] == ["0A", "1A", "1B", "2A"]
        second = batch.to_data_list()[1]
        assert [second.chain_name[chain] for chain in second.chain] == expected[3:6]


@pytest.mark.parametrize("output", ["torch", "pyg"])
@pytest.mark.parametrize("batch_size", [None, 1])
def test_pyg_loader_rejects_batching_dataset_with_advice(chains, output, batch_size):
    from torch_geometric.loader import DataLoader as PygLoader

    with pytest.raises(GraphRecordError, match=r"torch.utils.data.DataLoader\(dataset, batch_size"):
        list(PygLoader(GraphDataset(chains, output=output, batch_size=2), batch_size))


def test_static_shapes_for_pyg(chains):
    limits = {"batch_size": 2, "max_nodes": 8, "max_edges": 4}
    first, last = GraphDataset(chains, output="pyg", static_shapes=True, **limits)
    assert (first.x.shape, first.edge_index.shape) == (last.x.shape, last.edge_index.shape)
    assert (last.graph_mask.tolist(), int(last.node_mask.sum())) == ([True, False, False], 3)
    assert last.batch.tolist() == [0] * 3 + [2] * 5


def test_batches_on_a_device_equal_those_on_the_cpu_and_are_recorded(tmp_path, monkeypatch):
    path = write_graphs(tmp_path / "g", map(make_heterogeneous_graph, range(30)))
    options = {"batch_size": 2, "output": "pyg"}
    with simulate_gpu(monkeypatch) as stream:
        on_device = GraphDataset(path, device="cuda", **options)
        for actual, expected in zip(on_device, GraphDataset(path, **options), strict=True):
            for store, expected_store in zip(actual.stores, expected.stores, strict=True):
                for name, tensor in store.items():
                    if torch.is_tensor(tensor):
                        assert tensor.equal(expected_store[name])
                        assert stream.is_recorded(tensor)
        with pytest.raises(GraphRecordError, match="Remove pin_memory=True"):
            iter(torch.utils.data.DataLoader(on_device, None, pin_memory=True))
