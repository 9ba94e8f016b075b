"""The particle trajectories of learning-to-simulate, described by a metadata.json."""

import json
from typing import Any

import numpy as np

from graphrecord.errors import GraphRecordError, UnreadableError
from graphrecord.external.dialect import DetectionContext, Dialect
from graphrecord.external.features import Record, decode_raw_array, get_feature_values
from graphrecord.model.arrays import Array
from graphrecord.model.graph import Field, Graph
from graphrecord.model.roles import POINTS

_DEFAULT_KEY = np.zeros(1, np.int64)


def detect_dialect(context: DetectionContext) -> Dialect | None:
    features, lists = context.first_record
    if type(features.get("particle_type")) is not list or "position" not in lists:
        return None
    if not (file := context.find_schema_file("metadata.json")):
        return None
    try:
        parsed = json.loads(file.content)
        metadata = {key: json.dumps(value) for key, value in sorted(parsed.items())}
        return _ParticleDialect(int(parsed["dim"]), metadata)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise GraphRecordError(
            f"{file.description} does not describe particle trajectories ({error!r}). "
            "Pass the dataset's metadata.json with schema= or --schema."
        ) from None


class _ParticleDialect:
    """Decodes each trajectory as one graph with time on axis 1, as for a MeshGraphNets mesh."""

    def __init__(self, dimensions: int, metadata: dict[str, str]) -> None:
        self._dimensions = dimensions
        self._metadata = metadata | {POINTS: "position"} if dimensions == 3 else metadata

    def decode_graph(self, record: Record) -> Graph:
        types = decode_raw_array(
            "particle_type", record.get_required("particle_type"), np.dtype(np.int64)
        )
        frames = _read_frames(record, "position")
        if frames.shape[1] != len(types) * self._dimensions:
            raise UnreadableError(
                f"a frame's {frames.shape[1]:,} numbers are not the positions of {len(types):,} "
                f"particles in the {self._dimensions} dimensions that metadata.json gives"
            )
        positions = frames.reshape(len(frames), len(types), self._dimensions).swapaxes(0, 1)
        key = record.features.get("key", _DEFAULT_KEY)
        if type(key) is list or len(key) != 1:
            raise UnreadableError("feature 'key' is not one number")
        context: dict[str, Any] = {"key": key[0]}
        if "step_context" in record.feature_lists:
            context["step_context"] = _read_frames(record, "step_context")
        nodes = {"position": Field(positions), "particle_type": Field(types)}
        return Graph(nodes=nodes, context=context, metadata=self._metadata)


def _read_frames(record: Record, name: str) -> Array:
    """Decode a feature list of float32 bytes into an array with one row per step."""
    steps = record.feature_lists[name].feature if name in record.feature_lists else ()
    rows = [
        decode_raw_array(name, get_feature_values(step), np.dtype(np.float32)) for step in steps
    ]
    if len(set(map(len, rows))) != 1:
        raise UnreadableError(f"feature list {name!r} needs steps, all of one length")
    return np.stack(rows)
