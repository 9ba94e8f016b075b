"""Format version 2 on real chains."""

import numpy as np
import pytest

from graphrecord import Reader, convert_files, read_records
from graphrecord.format.record_pb2 import Record
from tools import reference_reader

INPUTS = "biopandas_AF-Q5VSL9-F1-model_v4.cif", "biotite_1igy.cif", "biotite_5ugo.cif"


@pytest.mark.parametrize(("all_atoms", "max_residue_bytes"), [(False, 25), (True, 60)])
def test_lean_chains_are_small_and_exact(shared_data, tmp_path, all_atoms, max_residue_bytes):
    inputs = [shared_data / "structures" / name for name in INPUTS]
    options = {"lean": True, "all_atoms": all_atoms, "per_chain": True, "workers": 1}
    convert_files(inputs, path := tmp_path / "zstd", **options)
    convert_files(inputs, tmp_path / "plain", compression="none", **options)
    expected = list(Reader(tmp_path / "plain"))
    assert list(Reader(path)) == expected
    for actual_graph, expected_graph in zip(
        reference_reader.read_file(path), expected, strict=True
    ):
        for name, value in expected_graph.items():
            if isinstance(value, np.ndarray):
                assert actual_graph.values[name].tobytes() == value.tobytes()
    assert all(Record.FromString(payload).chunk.encoded for payload in read_records(path))
    assert path.stat().st_size <= max_residue_bytes * sum(graph.sizes["node"] for graph in expected)
