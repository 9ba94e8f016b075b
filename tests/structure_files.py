"""Helpers for the tests that write structures and convert them again."""

import numpy as np

from graphrecord import write_structure
from graphrecord.convert.protein import read_graphs


def write_and_read(graph, directory, extension, keywords=None, **options):
    """The file is named after the graph, so that the result has the same id."""
    path = directory / f"{graph['id']}{extension}"
    write_structure(graph, path, overwrite=True, **(keywords or {}))
    (result,) = read_graphs(path, **options)
    return result


def assert_graphs_equal(actual, expected):
    for name, value in expected.items():
        np.testing.assert_array_equal(actual[name], value, f"{expected['id']}: {name}")
    assert actual == expected
