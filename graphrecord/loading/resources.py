"""Chooses the allocator, the threads and the device that a BatchBuilder is given."""

import os
from dataclasses import replace
from typing import Any

import torch
from torch.utils.data import get_worker_info

from graphrecord.errors import GraphRecordError
from graphrecord.loading.batch_builder import BatchBuilder
from graphrecord.loading.batching.backends import NumpyBackend, PinnedBackend
from graphrecord.loading.batching.collation import create_numpy_backend
from graphrecord.loading.device import cuda
from graphrecord.loading.device.transfer import get_transfer
from graphrecord.loading.epochs.ranks import has_group
from graphrecord.model.buffers import get_private_pool
from graphrecord.system.limits import get_usable_core_count
from graphrecord.threads import get_executor

_MAX_DEFAULT_THREADS = 16  # More threads only contend for the GIL.


def validate_device(device: Any, is_batched: bool) -> torch.device | None:
    """Return the GPU that `device=` names, or None for the CPU."""
    try:
        parsed = torch.device("cpu" if device is None else device)
    except (RuntimeError, TypeError) as error:
        raise GraphRecordError(f"device={device!r} is not a torch device: {error}") from None
    if parsed.type == "cpu":
        return None
    if parsed.type != "cuda":
        raise GraphRecordError(
            f'device must be "cpu" or a CUDA device, not {device!r}. For others, omit device= and '
            "call batch.to(device)."
        )
    if not is_batched:
        raise GraphRecordError(
            "device= delivers whole batches, so it needs batch_size=, max_nodes= or max_edges=."
        )
    if (parsed.index or 0) >= (count := cuda.get_device_count()):
        raise GraphRecordError(
            f'device is {device!r}, but torch finds {count} CUDA device(s). Pass device="cpu" to '
            "run without one."
        )
    return parsed


def reject_device_with_workers(device: torch.device | None) -> None:
    if device:
        raise GraphRecordError(
            f'device="{device}" cannot be used in DataLoader workers. Pass num_workers=0: threads '
            "build the batches. If a slow Python transform needs workers, omit device=, pass "
            "pin_memory=True to the DataLoader, and call batch.to(device, non_blocking=True)."
        )


def attach_resources(
    builder: BatchBuilder,
    device: torch.device | None,
    thread_count: int | None,
    pin_memory: bool = False,
) -> BatchBuilder:
    if get_worker_info():  # A worker is ahead of the loop already, so it prefetches nothing.
        reject_device_with_workers(device)
        backend = create_numpy_backend()
        backend.thread_count = thread_count or backend.thread_count
        return replace(builder, backend=backend)
    executor = get_executor("batch", thread_count or _get_default_thread_count())
    if device:
        if pin_memory and builder.output:
            raise GraphRecordError(
                "PyG cannot pin a batch that is on the GPU. Remove pin_memory=True from the "
                "DataLoader: device= pins the data itself."
            )
        transfer = get_transfer(cuda.resolve_device(device))
        backend = NumpyBackend(transfer.stream.allocate, 1)
        return replace(builder, backend=backend, executor=executor, transfer=transfer)
    if pin_memory and cuda.is_available():
        return replace(builder, backend=PinnedBackend(cuda.allocate_pinned, 1), executor=executor)
    return replace(builder, backend=NumpyBackend(get_private_pool().allocate, 1), executor=executor)


def _get_default_thread_count() -> int:
    """Return this rank's share of the usable cores."""
    world_size = torch.distributed.get_world_size() if has_group() else 1
    if "LOCAL_WORLD_SIZE" in os.environ:  # Set by torchrun.
        local_rank_count = int(os.environ["LOCAL_WORLD_SIZE"])
    elif (
        world_size == 1 or "SLURM_CPUS_PER_TASK" in os.environ
    ):  # srun binds each rank to its cores.
        local_rank_count = 1
    else:
        local_rank_count = min(world_size, cuda.get_device_count() or world_size)
    return max(1, min(_MAX_DEFAULT_THREADS, get_usable_core_count() // local_rank_count))
