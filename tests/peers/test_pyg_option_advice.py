"""Errors about `over=` and `into=` name the converter's options for them."""

import pytest
import torch
from torch_geometric.data import Data

from graphrecord import GraphRecordError, convert_files


@pytest.mark.parametrize(
    ("attributes", "options"),
    [({"pair_index": torch.tensor([[0], [1]])}, {}), ({}, {"pyg_over": "absent=node"})],
)
def test_error_names_command_options(tmp_path, attributes, options):
    torch.save([Data(x=torch.ones(3, 2), **attributes)], tmp_path / "graphs.pt")
    with pytest.raises(GraphRecordError, match="over= is --pyg-over"):
        convert_files(tmp_path / "graphs.pt", tmp_path / "g", workers=1, **options)
