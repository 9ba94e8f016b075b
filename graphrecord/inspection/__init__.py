"""Computes and formats the dataset summary of graphrecord-inspect."""
