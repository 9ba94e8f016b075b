"""Format version 1: graphs as records, chunks and index files (docs/format.md)."""
