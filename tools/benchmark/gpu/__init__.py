"""Benchmarks that need a GPU: `python -m tools.benchmark.gpu --help`."""
