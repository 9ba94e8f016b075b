"""Collates columns into a Batch, and splits a Batch into graphs."""

from graphrecord.loading.batching import batch_transforms  # noqa: F401 (Registers Batch.)
