"""Dataset I/O: opening, reading and writing datasets."""
