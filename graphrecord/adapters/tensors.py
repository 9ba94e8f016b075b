"""NumPy-to-torch conversion, for batches and for the torch-based graph libraries."""

from typing import Any, NoReturn

import numpy as np
import torch

from graphrecord.errors import GraphRecordError
from graphrecord.model.arrays import NUMPY_TYPES, PLAIN_TYPES, Array, get_dtype_name


def wrap_array(array: Array) -> torch.Tensor:
    tensor = torch.from_numpy(array)
    # `share_memory_` drops the tensor's reference to `array`, but NumPy views still point into it.
    tensor.untyped_storage().graphrecord_memory = array  # type: ignore[attr-defined]
    return tensor


def is_wrapped_array(storage: torch.UntypedStorage) -> bool:
    """Return whether `storage` was created by `wrap_array`."""
    return hasattr(storage, "graphrecord_memory")


def to_tensor(array: Any) -> Any:
    if not isinstance(array, np.ndarray):
        return array
    if array.dtype in PLAIN_TYPES or (name := get_dtype_name(array)) in NUMPY_TYPES:
        return wrap_array(array)
    return wrap_array(array.view(f"u{array.itemsize}")).view(getattr(torch, name))


def reject_double_collation(*_: Any, **__: Any) -> NoReturn:
    raise GraphRecordError(
        "These are batches already. When GraphDataset makes the batches, "
        "pass batch_size=None to the DataLoader."
    )
