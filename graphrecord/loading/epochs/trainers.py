"""Detect training frameworks and wrappers. They do not notify a dataset, so this inspects the call
stack of the process that begins an iteration.
"""

import inspect
from collections.abc import Iterator
from types import FrameType

from graphrecord.errors import GraphRecordError


def iter_callers() -> Iterator[tuple[str, FrameType]]:
    """Yield the module name and frame of each caller, innermost first."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame.f_globals.get("__name__") or "", frame


def reject_accelerate() -> None:
    # Even in a single process, Accelerate truncates every tensor to the first one's length.
    if any(module == "accelerate.data_loader" for module, _ in iter_callers()):
        raise GraphRecordError(
            "Accelerate would shard or slice these batches, and data would be lost. "
            "GraphDataset shards itself: leave its DataLoader out of accelerator.prepare(), "
            "and move batches with batch.to(accelerator.device). With Hugging Face's Trainer, "
            "override get_train_dataloader as in docs/ranks.md."
        )


def reject_sharding_by_worker() -> None:
    """Raise if a caller in this worker reads both the worker's id and the number of workers."""
    for module, frame in iter_callers():
        code = frame.f_code
        if code.co_name == "_worker_loop":  # After a fork, the parent's frames lie beyond it.
            return
        is_sharding = {"get_worker_info", "id", "num_workers"} <= {*code.co_names}
        if is_sharding and not module.startswith("graphrecord."):
            raise GraphRecordError(
                f"{code.co_qualname} appears to shard by worker id, but its GraphDataset already "
                "gives each worker only its own partition, so graphs would be lost. Remove that "
                "sharding. If it needs num_workers for another purpose, read that in a separate "
                "function."
            )
