"""Epoch counting, agreement between ranks, and resuming from checkpoints."""
