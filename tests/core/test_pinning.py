import torch
from samples import assert_same_batch, make_molecule, write_graphs
from torch.utils.data._utils.pin_memory import pin_memory

from graphrecord import Batch, GraphDataset


def test_pin_memory_pins_every_tensor_and_preserves_batch_type(tmp_path, monkeypatch):
    """Pinning needs a GPU, so `Tensor.pin_memory` is replaced by a clone."""
    copies = []

    def clone_tensor(tensor, device=None):
        copies.append(tensor.clone())
        return copies[-1]

    monkeypatch.setattr(torch.Tensor, "pin_memory", clone_tensor)
    batch = next(
        iter(GraphDataset(write_graphs(tmp_path / "g", map(make_molecule, range(5))), batch_size=3))
    )
    pinned = pin_memory(batch)
    assert type(pinned) is Batch
    assert_same_batch(pinned, batch)
    assert list(map(id, pinned.tensors().values())) == list(map(id, copies))
