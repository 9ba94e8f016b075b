from types import SimpleNamespace

import pytest
import torch


@pytest.fixture
def gpu():
    """The real device, in place of the stand-in of tests/core."""
    assert torch.cuda.is_available(), "tests/gpu needs a CUDA device"
    return SimpleNamespace(device=torch.device("cuda", torch.cuda.current_device()))
