"""Graphs and their schemas, independent of storage."""
