"""One test for each private torch API that graphrecord uses, to detect changes in torch."""

import inspect
import os
import socket
import subprocess
import sys

import pytest
import torch
from torch.multiprocessing.reductions import reduce_storage
from torch.utils.data import DataLoader, dataloader, default_collate

from graphrecord import torch_internals


def get_parameter_names(function):
    return list(inspect.signature(function).parameters)


def test_dataloader_iterator_has_hooked_attributes():
    iterator = iter(DataLoader(range(3), collate_fn=sum))
    assert isinstance(iterator, dataloader._BaseDataLoaderIter)
    assert iterator._collate_fn is sum
    assert get_parameter_names(type(iterator).__init__) == ["self", "loader"]
    assert get_parameter_names(type(iterator)._reset) == ["self", "loader", "first_iter"]
    iterator_source = inspect.getsource(dataloader._MultiProcessingDataLoaderIter)
    for fragment in (
        "super()._reset(loader, first_iter)",
        "self._collate_fn,",
        "if not self._shutdown:",
    ):
        assert fragment in iterator_source
    worker_loop_source = inspect.getsource(torch.utils.data._utils.worker._worker_loop)
    # Once for the first iteration, and once for all later ones.
    assert worker_loop_source.count("_DatasetKind.create_fetcher(") == 2


def test_collation_can_be_registered():
    class CustomItem:
        pass

    torch_internals.register_collation(CustomItem, lambda items, **_: len(items))
    assert default_collate([CustomItem(), CustomItem()]) == 2


def test_storage_reducer_is_found():
    assert torch_internals.get_reducer(torch.UntypedStorage) is reduce_storage


def test_tensor_assertion_raises_with_custom_message():
    with pytest.raises(RuntimeError, match="custom message"):
        torch_internals.assert_at_runtime(torch.tensor(False), "custom message")


def test_default_store_has_process_group_timeout(tmp_path):
    script = """
import datetime, sys, torch.distributed as dist
from graphrecord.torch_internals import get_default_store
dist.init_process_group("gloo", sys.argv[1], datetime.timedelta(seconds=77), 1, 0)
assert get_default_store().timeout.total_seconds() == 77
"""
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    command = [sys.executable, "-c", script, (tmp_path / "store").as_uri()]
    subprocess.run(command, check=True, env=environment)
