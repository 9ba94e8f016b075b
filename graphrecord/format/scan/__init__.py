"""Locates a file's graphs without an index."""
