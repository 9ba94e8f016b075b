"""MeshGraphNets trajectories, described by a meta.json. A record is one graph."""

import json
import re
from typing import Any, NamedTuple

import numpy as np

from graphrecord.errors import GraphRecordError, MalformedError
from graphrecord.external.dialect import DetectionContext, Dialect
from graphrecord.external.features import Record, decode_raw_array
from graphrecord.model.arrays import NUMPY_TYPES, Array
from graphrecord.model.graph import Field, Graph
from graphrecord.model.roles import DIRECTIONS, INVARIANT, POINTS, add_role

_ROLE_BY_FEATURE = {
    "mesh_pos": POINTS,
    "world_pos": POINTS,
    "velocity": DIRECTIONS,
    "sizing_field": INVARIANT,  # A symmetric tensor in the cloth's two mesh coordinates.
}
_REMESHED = "dynamic_varlen"
_NODE_FEATURES = ("node_type", "mesh_pos", "world_pos")


class _FeatureMetadata(NamedTuple):
    kind: str
    dtype: str
    shape: tuple[int, ...]


def detect_dialect(context: DetectionContext) -> Dialect | None:
    features = context.first_record.features
    node_feature = next((name for name in _NODE_FEATURES if name in features), None)
    if not node_feature or type(features[node_feature]) is not list:
        return None
    if not (file := context.find_schema_file("meta.json")):
        return None
    try:
        meta = json.loads(file.content)
        feature_specs = {
            name: _parse_feature_metadata(**entry) for name, entry in meta["features"].items()
        }
        metadata = {
            key: str(meta[key]) for key in ("simulator", "dt", "collision_radius") if meta.get(key)
        }
        dialect = _MeshDialect(feature_specs, node_feature, metadata)
        if node_feature not in feature_specs:
            raise KeyError(node_feature)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise GraphRecordError(
            f"{file.description} does not describe MeshGraphNets features ({error!r}). "
            "Pass the dataset's meta.json with schema= or --schema."
        ) from None
    dialect.sets = next(iter(context.sample_records(dialect.find_sets)))
    return dialect


def _parse_feature_metadata(type: str, dtype: str, shape: list[int], **_: Any) -> _FeatureMetadata:
    # Some published files have "<dtype: 'float32'>".
    name = re.findall(r"\w+", dtype)[-1:]
    if type not in ("static", "dynamic", _REMESHED) or not name or name[0] not in NUMPY_TYPES:
        raise ValueError(f"unknown type {type} or dtype {dtype}")
    if len(shape) < 2:
        raise ValueError(f"shape {shape} has too few axes")
    return _FeatureMetadata(type, name[0], tuple(map(int, shape)))


class _MeshDialect:
    """A fixed mesh has time on axis 1. A remeshed trajectory concatenates all frames' nodes."""

    def __init__(
        self, features: dict[str, _FeatureMetadata], node_feature: str, metadata: dict[str, str]
    ) -> None:
        self._features, self._node_feature, self._metadata = features, node_feature, metadata
        self.sets: dict[str, str] = {}

    def find_sets(self, record: Record) -> dict[str, str]:
        """Infer each feature's set from its row count, because meta.json does not declare it."""
        row_counts = {name: len(self._read_feature(record, name)[0]) for name in self._features}
        set_by_row_count = {row_counts.get("cells"): "cell", row_counts[self._node_feature]: "node"}
        return {
            n: "cell" if n == "cells" else set_by_row_count.get(count, n)
            for n, count in row_counts.items()
        }

    def decode_graph(self, record: Record) -> Graph:
        fields: dict[str, Field] = {}
        lengths: dict[str, Array] = {}
        for name, set_name in self.sets.items():
            values, frame_lengths = self._read_feature(record, name)
            fields[name] = Field(values, set_name)
            if frame_lengths is not None and not np.array_equal(
                lengths.setdefault(set_name, frame_lengths), frame_lengths
            ):
                raise MalformedError(f"'length_{name}' differs from the other lengths of its set")
        for set_name, frame_lengths in lengths.items():
            frames = np.repeat(np.arange(len(frame_lengths), dtype=np.int32), frame_lengths)
            fields[f"{set_name}_frame"] = Field(frames, set_name, "frame")
        if "cells" in fields:
            cells = fields["cells"].values
            if "cell" in lengths and "node" in lengths:
                cells = _offset_cell_indices(cells, lengths["cell"], lengths["node"])
            fields["cells"] = Field(cells, "cell", "node")
        sizes = {"frame": max(map(len, lengths.values()))} if lengths else {}
        metadata = self._metadata
        for name, field in fields.items():
            role = _ROLE_BY_FEATURE.get(name.rpartition("|")[2])  # As in "target|world_pos".
            if role and field.values.shape[-1] == 3:
                metadata = add_role(metadata, role, [name])
        return Graph(fields=fields, sizes=sizes, metadata=metadata)

    def _read_feature(self, record: Record, name: str) -> tuple[Array, Array | None]:
        """Return the values with rows on axis 0, and the per-frame row counts if they vary."""
        kind, dtype, shape = self._features[name]
        flat = _read_array(record, name, dtype)
        try:
            if kind == _REMESHED:
                lengths = _read_array(record, f"length_{name}", "int32")
                if lengths.min(initial=0) < 0:
                    raise ValueError
                # Infer the width from the lengths: published files get it wrong for sizing_field.
                item_shape = (-1,) if len(shape) == 2 and flat.size else shape[1:]
                return flat.reshape(int(lengths.sum()), *item_shape), lengths
            frames = flat.reshape(shape)
        except ValueError:
            raise MalformedError(
                f"the {flat.size:,} values of {name!r} do not fit its shape {list(shape)}"
            ) from None
        return frames[0] if kind == "static" and len(frames) == 1 else frames.swapaxes(0, 1), None


def _read_array(record: Record, name: str, dtype: str) -> Array:
    return decode_raw_array(name, record.get_required(name), np.dtype(dtype))


def _offset_cell_indices(cells: Array, cell_counts: Array, node_counts: Array) -> Array:
    """Convert the per-frame node indices in `cells` to indices into the concatenated nodes."""
    if len(cell_counts) != len(node_counts):
        raise MalformedError("its cells and nodes have different numbers of frames")
    if ((cells < 0) | (cells >= np.repeat(node_counts, cell_counts)[:, None])).any():
        raise MalformedError("a cell names a node that its frame does not have")
    starts = (node_counts.cumsum() - node_counts).astype(np.promote_types(cells.dtype, np.int32))
    shifted: Array = cells + np.repeat(starts, cell_counts)[:, None]
    return shifted
