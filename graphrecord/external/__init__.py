"""Decodes Example and SequenceExample records from other libraries as graphs."""

from graphrecord.errors import GraphRecordError
from graphrecord.external import meshgraphnets, particles, plain, proteinnet, shaped_arrays, tfgnn
from graphrecord.external.dialect import DetectionContext, Dialect

_SCHEMA_FILE_DETECTORS = (
    tfgnn.detect_dialect,
    meshgraphnets.detect_dialect,
    particles.detect_dialect,
)


def detect_dialect(context: DetectionContext) -> Dialect:
    """Detect the dialect of a dataset's records. `features=` disables the graph conventions."""
    if context.features and context.schema:
        raise GraphRecordError("Give either schema= or features=, not both.")
    if not context.features:
        for detector in _SCHEMA_FILE_DETECTORS:
            if dialect := detector(context):
                return dialect
        if context.schema:
            raise GraphRecordError(
                "schema= is for the records of TF-GNN, MeshGraphNets and learning-to-simulate, and "
                f"these have the features {sorted(context.first_record.features)}. Use features=."
            )
        if dialect := proteinnet.detect_dialect(context):
            return dialect
    return shaped_arrays.detect_dialect(context) or plain.detect_dialect(context)
