"""Delivers batches on a GPU."""
