"""All uses of torch's private API. tests/core/test_torch_internals.py has a canary test for each.

torch is imported only inside the functions that need it.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any, Protocol

# The collate functions that were registered before torch was imported, by value type.
pending_collations: dict[type, Callable[..., Any]] = {}


def register_collation(value_type: type, function: Callable[..., Any]) -> None:
    """Make `default_collate` call `function` for lists of `value_type`, without importing torch."""
    pending_collations[value_type] = function
    register_pending_collations()


def register_pending_collations() -> None:
    """Move `pending_collations` to torch's registry, if torch has been imported by now."""
    module = sys.modules.get("torch.utils.data._utils.collate")
    if module and (registry := getattr(module, "default_collate_fn_map", None)):
        registry.update(pending_collations)
        pending_collations.clear()


def register_mapping_pytree(
    mapping_type: type, flatten: Callable[[Any], Any], unflatten: Callable[[Any, Any], Any]
) -> None:
    """Make torch's tree functions, which FSDP and `torch.export` use, look inside a dict type."""
    from torch.utils._pytree import MappingKey, register_pytree_node

    def flatten_with_keys(mapping: Any) -> Any:
        return [(MappingKey(key), value) for key, value in mapping.items()], flatten(mapping)[1]

    register_pytree_node(
        mapping_type,
        flatten,
        unflatten,
        serialized_type_name=f"graphrecord.{mapping_type.__name__}",
        flatten_with_keys_fn=flatten_with_keys,
    )


def get_default_store() -> Any:
    """Return the key-value store of the default process group."""
    from torch.distributed.distributed_c10d import _get_default_store

    return _get_default_store()


def is_placeholder_store(store: Any) -> bool:
    """Return whether `store` is the abstract Store that torch gives a group of the MPI backend."""
    import torch.distributed as dist

    return type(getattr(store, "_underlying_non_prefix_store", store)) is dist.Store  # type: ignore[attr-defined]


def get_group_by_name(name: Any) -> Any:
    from torch._C._distributed_c10d import _resolve_process_group

    return _resolve_process_group(name)


def assert_at_runtime(condition: Any, message: str) -> None:
    """Assert a tensor `condition` at run time, since compiled code cannot branch on a value."""
    sys.modules["torch"]._assert_async(condition, message)


def get_reducer(value_type: type) -> Callable[[Any], Any]:
    """Return the reducer that multiprocessing currently uses to pickle `value_type`."""
    from multiprocessing.reduction import ForkingPickler

    return ForkingPickler._extra_reducers[value_type]  # type: ignore[attr-defined, no-any-return]


def get_saved_state(loader: Any) -> Any:
    """Return the state that torchdata's StatefulDataLoader is about to resume from, or None."""
    return getattr(loader, "next_iter_state", None)


def mark_state_finished(state: dict[str, Any], is_finished: bool) -> dict[str, Any]:
    """Return a StatefulDataLoader's `state`, which begins a new iteration if `is_finished`."""
    return {**state, "_iterator_finished": is_finished}


class Watcher(Protocol):
    """Observes one DataLoader iterator, in the loader's main process."""

    # Replaces the loader's `collate_fn`, so that torch sends it to the workers.
    context: Any

    def begin_iteration(self, loader: Any, iterator: Any) -> None: ...

    def prepare_fetch(self) -> None: ...

    def count_batch(self) -> None: ...

    def end_iteration(self) -> None: ...


@functools.cache
def patch_dataloader(create_watcher: Callable[[Any], Watcher | None], context_type: Any) -> None:
    """Patch DataLoader, once, to report its iterations, which torch does not expose to a dataset.

    A watcher's context is a `context_type`. Its `configure_datasets(auto_collation)` is called
    before each iteration in each process that reads the dataset, and returns the `auto_collation`
    and `collate_fn` to use. Loaders without a watcher are unaffected.
    """
    from torch.utils.data import dataloader

    iterator_class: Any = dataloader._BaseDataLoaderIter
    dataset_kind: Any = dataloader._DatasetKind
    original_init = iterator_class.__init__
    original_reset = iterator_class._reset
    original_next = iterator_class.__next__
    original_create_fetcher = dataset_kind.create_fetcher

    @functools.wraps(original_init)
    def patched_init(self: Any, loader: Any) -> None:
        original_init(self, loader)
        try:
            if watcher := create_watcher(loader):
                self._graphrecord_watcher, self._collate_fn = watcher, watcher.context
                watcher.begin_iteration(loader, self)
        except BaseException:
            self._shutdown = True  # Otherwise `__del__` accesses workers that never started.
            raise

    @functools.wraps(original_reset)
    def patched_reset(self: Any, loader: Any, first_iter: bool = False) -> None:
        if self._graphrecord_watcher and not first_iter:  # Persistent workers are restarting.
            self._graphrecord_watcher.begin_iteration(loader, self)
        original_reset(self, loader, first_iter)

    @functools.wraps(original_next)
    def patched_next(self: Any) -> Any:
        if not (watcher := self._graphrecord_watcher):
            return original_next(self)
        watcher.prepare_fetch()
        try:
            batch = original_next(self)
        except StopIteration:
            watcher.end_iteration()
            raise
        watcher.count_batch()
        return batch

    def patched_create_fetcher(
        kind: Any, dataset: Any, auto_collation: bool, collate_fn: Any, drop_last: bool
    ) -> Any:
        if isinstance(collate_fn, context_type):
            auto_collation, collate_fn = collate_fn.configure_datasets(auto_collation)
        return original_create_fetcher(kind, dataset, auto_collation, collate_fn, drop_last)

    iterator_class._graphrecord_watcher = None
    iterator_class.__init__ = patched_init
    iterator_class._reset = patched_reset
    iterator_class.__next__ = patched_next
    dataset_kind.create_fetcher = staticmethod(patched_create_fetcher)
