"""Sizes beyond 32-bit limits."""

import numpy as np
from samples import write_graphs

from graphrecord import Graph, Reader


def test_field_larger_than_2_gib_round_trips(tmp_path):
    row = np.random.default_rng(0).integers(0, 256, 1 << 20 | 1, np.uint8)
    field = np.broadcast_to(row, (2050, len(row)))
    path = write_graphs(tmp_path / "g", [Graph(nodes={"x": field}, context={"id": "big"})])
    graph = Reader(path)[0]
    path.unlink()
    assert graph["x"].nbytes > 2**31
    assert graph["id"] == "big"
    assert all(np.array_equal(stored, row) for stored in graph["x"])
