"""Integrity checks of stored data, and recovery of its valid records."""
