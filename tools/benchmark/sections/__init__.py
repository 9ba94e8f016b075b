"""Each section is a function that takes a `BenchmarkContext` and yields `Measurement`s.

These modules are imported by every job's process, so they import torch, TensorFlow and the peers
only inside the jobs that need them.
"""

from . import (
    all_atom,
    bare,
    cold,
    commands,
    compression,
    epochs,
    external,
    large,
    loading,
    reader,
    remote,
    shards,
    structure_formats,
    structure_writing,
    tables,
    transforms,
    writer,
)

SECTIONS = {
    "loading": loading.measure_against_peers,
    "bare": bare.run_section,
    "atoms": loading.measure_atoms,
    "fresh": loading.measure_fresh_workers,
    "overlap": loading.measure_overlap,
    "options": loading.measure_options,
    "transform": loading.measure_transform,
    "augmented": transforms.run_section,
    "allatom": all_atom.run_section,
    "reader": reader.run_section,
    "writer": writer.run_section,
    "write_structure": structure_writing.run_section,
    "large": large.run_section,
    "zstd": compression.run_section,
    "formats": structure_formats.run_section,
    "shards": shards.run_section,
    "tables": tables.run_section,
    "cold": cold.run_section,
    "remote": remote.run_section,
    "startup": commands.measure_startup,
    "verify": commands.measure_verify,
    "repair": commands.measure_repair,
    "foreign": external.run_section,
    "shapes": loading.measure_shapes,
    "epochs": epochs.run_section,
}
