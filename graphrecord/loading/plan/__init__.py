"""Pure functions that compute an epoch's order and batches, without any I/O."""
