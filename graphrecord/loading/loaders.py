"""Coordination between a DataLoader and the GraphDatasets that it reads."""

import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

from torch.utils.data import (
    ChainDataset,
    DataLoader,
    Dataset,
    IterableDataset,
    default_convert,
    get_worker_info,
)

from graphrecord.errors import GraphRecordError
from graphrecord.loading.batching.collation import is_standard_collate_fn
from graphrecord.loading.epochs.iteration import Cursor, IterationTracker, SharedIterationConfig
from graphrecord.loading.epochs.lightning import TrainedStateTracker, find_training_call
from graphrecord.loading.epochs.resume import find_interrupted_iterations
from graphrecord.loading.epochs.trainers import reject_sharding_by_worker
from graphrecord.loading.resources import reject_device_with_workers
from graphrecord.torch_internals import get_saved_state, patch_dataloader

# Every DataLoader's dataset is searched for GraphDatasets, so bound the cost of large containers.
_MAX_NON_DATASET_ITEMS, _MAX_SEARCH_DEPTH = 100, 2


class LoaderSettings(NamedTuple):
    batch_size: int | None = None
    drop_last: bool = False
    saves_state: bool = False
    # True if the loader uses the standard collation, so the dataset can batch (much faster).
    delegates_batching: bool = False
    pin_memory: bool = False


class GraphDatasetBase(IterableDataset[Any]):
    """The base class of GraphDataset, with the state that a DataLoader accesses."""

    _iterations: IterationTracker
    _device: Any  # The GPU that batches arrive on, if any.
    _reads_all: bool  # True if constructed with world_size=1 and no rank.
    _loader_settings = LoaderSettings()  # Set by a loader just before an iteration begins.

    def __new__(cls, *_: Any, **__: Any) -> Self:
        # Unpickling calls this too, so a spawned worker is patched before it reads the dataset.
        patch_dataloader(create_watcher, LoaderContext)
        return super().__new__(cls)

    def _overrides_iter(self) -> bool:
        """Return whether a subclass overrides `__iter__`, and so counts as a wrapper dataset."""
        raise NotImplementedError

    def _validate_worker_partition(self) -> None:
        """Raise in a worker that might read too many of the dataset's graphs, or too few."""
        if not (worker := get_worker_info()):
            return
        if self._iterations.has_parent_config:
            if worker.num_workers > 1:
                reject_sharding_by_worker()
            return
        if not self._reads_all or (worker.num_workers > 1 and _is_wrapper(worker.dataset)):
            raise GraphRecordError(
                "A GraphDataset is being read in a DataLoader worker, and cannot tell whether the "
                "workers should split its graphs or each read all. To split them, keep it in an "
                "attribute of the loader's dataset before the loader starts, with rank=0 if it "
                "has world_size=1. To read all of them, use a Reader."
            )
        if self._iterations.needs_epoch_count:
            raise GraphRecordError(
                "A GraphDataset that is read inside another dataset's worker cannot count its "
                "epochs. Call set_epoch on it there, or use a Reader."
            )


class LoaderContext(NamedTuple):
    """Settings sent to each process that reads the dataset: the main process or every worker."""

    collate_fn: Any
    settings: LoaderSettings
    datasets: list[tuple[GraphDatasetBase, SharedIterationConfig | None]]

    def configure_datasets(self, auto_collation: bool) -> tuple[bool, Any]:
        """Configure the datasets for an iteration. Returns `(auto_collation, collate_fn)`."""
        for dataset, shared_config in self.datasets:
            dataset._loader_settings = self.settings
            if shared_config:
                dataset._iterations.apply_parent_config(shared_config)
        return (
            (False, identity)
            if self.settings.delegates_batching
            else (auto_collation, self.collate_fn)
        )


def identity(batch: Any) -> Any:
    return batch


class LoaderWatcher:
    """Begins each iteration for a loader's workers, and counts the batches that it yields."""

    def __init__(self, loader: DataLoader[Any], datasets: list[GraphDatasetBase]) -> None:
        source, worker_count = loader.dataset, loader.num_workers
        schedule = datasets[0]._iterations.schedule
        is_direct = source is datasets[0] and not _is_wrapper(source)
        is_pyg_loader = type(loader.collate_fn).__module__.startswith("torch_geometric.")
        if is_pyg_loader and is_direct and schedule.rules.is_batched:
            raise GraphRecordError(
                "PyG's DataLoader would batch these batches again. Give the dataset "
                'output="pyg", and use torch.utils.data.DataLoader(dataset, batch_size=None).'
            )
        for dataset in datasets if worker_count else ():
            reject_device_with_workers(dataset._device)
        delegates_batching = (
            is_direct
            and loader.batch_size is not None
            and is_standard_collate_fn(loader.collate_fn)
            and not schedule.rules.is_batched
            and not schedule.skip_corrupt  # After a skipped record, the loader fills the batch.
        )
        self._is_direct = is_direct
        saves_state = hasattr(loader, "state_dict")
        settings = LoaderSettings(
            loader.batch_size,
            loader.drop_last,
            saves_state,
            delegates_batching,
            loader.pin_memory and not worker_count,
        )
        # A wrapper may use a world_size=1 dataset as a lookup table that each worker reads fully.
        if worker_count > 1 and _is_wrapper(source):
            datasets = [inner for inner in datasets if inner is source or not inner._reads_all]
        shared_configs = [
            (dataset, SharedIterationConfig(worker_count) if worker_count else None)
            for dataset in datasets
        ]
        # A Batch already holds tensors, so `default_convert` would only copy it.
        skip_conversion = (
            is_direct and schedule.rules.is_batched and loader.collate_fn is default_convert
        )
        collate_fn = identity if skip_conversion else loader.collate_fn
        self.context = LoaderContext(collate_fn, settings, shared_configs)
        self._cursors: list[Cursor] = []
        self._trained_state: TrainedStateTracker | None = None

    def begin_iteration(self, loader: Any, iterator: Any) -> None:
        for cursor in self._cursors:
            cursor.iterator = lambda: None  # Persistent workers have abandoned that iteration.
        self._cursors = []
        if hasattr(iterator, "state_dict") and (call := find_training_call()):
            self._trained_state = TrainedStateTracker(call.trainer, iterator)
        state = get_saved_state(loader)
        for dataset, shared_config in self.context.datasets:
            iterations = dataset._iterations
            if state and iterations.needs_epoch_count and not hasattr(loader.dataset, "state_dict"):
                raise GraphRecordError(
                    f"{type(loader.dataset).__name__} saves no state, so this loader would resume "
                    "in the wrong epoch. Call set_epoch on each GraphDataset in it, or give one "
                    "GraphDataset a list of files."
                )
            if shared_config:
                saved = next(find_interrupted_iterations(state, iterations.schedule), None)
                cursor = iterations.begin_for_workers(shared_config, not self._is_direct, saved)
                cursor.iterator = weakref.ref(iterator)
                if shared_config.worker_count > 1 and not getattr(loader, "in_order", True):
                    cursor.uncountable_reason = "the DataLoader has in_order=False"
                self._cursors.append(cursor)

    def prepare_fetch(self) -> None:
        if self._trained_state:
            self._trained_state.prepare_fetch()

    def count_batch(self) -> None:
        for cursor in self._cursors:
            cursor.advance()

    def end_iteration(self) -> None:
        for cursor in self._cursors:
            cursor.ended = True


def create_watcher(loader: DataLoader[Any]) -> LoaderWatcher | None:
    if not isinstance(loader.dataset, IterableDataset):
        return None
    datasets = list(_find_graph_datasets(loader.dataset, set()))
    return LoaderWatcher(loader, datasets) if datasets else None


def _find_graph_datasets(dataset: Any, seen: set[int]) -> Iterator[GraphDatasetBase]:
    """Yield each GraphDataset in `dataset`: itself, its attributes, and their lists and dicts."""
    if id(dataset) in seen:
        return
    seen.add(id(dataset))
    if isinstance(dataset, GraphDatasetBase):
        yield dataset
        if not dataset._overrides_iter():
            return
    for value in list(getattr(dataset, "__dict__", {}).values()):
        for inner in _find_nested_datasets(value, _MAX_SEARCH_DEPTH):
            yield from _find_graph_datasets(inner, seen)


def _find_nested_datasets(value: Any, max_depth: int) -> list[Any]:
    if isinstance(value, Dataset | DataLoader):
        return [value]
    datasets: list[Any] = []
    if max_depth and isinstance(value, list | tuple | dict):
        for index, item in enumerate(value.values() if isinstance(value, dict) else value):
            if index > len(datasets) + _MAX_NON_DATASET_ITEMS:
                break
            datasets += _find_nested_datasets(item, max_depth - 1)
    return datasets


def _is_wrapper(dataset: Any) -> bool:
    """Return whether `dataset` has a user-defined `__iter__`, with an unknown access pattern."""
    if type(dataset) is ChainDataset:
        return any(map(_is_wrapper, dataset.datasets))
    if isinstance(dataset, GraphDatasetBase):
        return dataset._overrides_iter()
    return isinstance(dataset, IterableDataset)
