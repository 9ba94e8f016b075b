"""Wrappers for all calls that differ between operating systems."""
