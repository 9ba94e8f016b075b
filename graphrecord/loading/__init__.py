"""Load stored graphs as PyTorch batches."""
