"""Conversion of other file formats to graphs, with one module or subpackage per source."""
