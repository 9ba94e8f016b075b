"""Schema serialization."""

from google.protobuf.message import DecodeError

from graphrecord.errors import GraphRecordError, MalformedError
from graphrecord.format import record_pb2
from graphrecord.model.schema import FieldSpec, Schema

_TYPE = record_pb2.Field.Type
_TYPE_NAMES = {number: name.lower() for name, number in _TYPE.items() if number}


def encode_schema(schema: Schema) -> bytes:
    set_indices = {name: index for index, name in enumerate(schema.sets)}
    try:
        message = record_pb2.Schema(sets=schema.sets)
        for spec in schema.fields:
            message.fields.add(
                name=spec.name,
                type=spec.dtype.upper(),
                dims=[-1 - set_indices[dim] if isinstance(dim, str) else dim for dim in spec.dims],
                into=[set_indices[name] for name in spec.into],
                unit=spec.unit,
                vocabulary=spec.vocabulary,
            )
        for key, value in sorted(schema.metadata.items()):
            message.metadata.add(key=key, value=value)
    except ValueError as error:
        raise GraphRecordError(f"A name, unit or word is not valid Unicode: {error}") from None
    return message.SerializeToString()


def decode_schema(data: bytes) -> Schema:
    try:
        message = record_pb2.Schema.FromString(data)
        sets = tuple(message.sets)
        fields = tuple(
            FieldSpec(
                field.name,
                _TYPE_NAMES[field.type],
                tuple(sets[-1 - dim] if dim < 0 else dim for dim in field.dims),
                tuple(sets[index] for index in field.into),
                field.unit,
                tuple(field.vocabulary),
            )
            for field in message.fields
        )
    except (DecodeError, LookupError):
        raise MalformedError("its schema does not parse") from None
    if len(set(sets)) < len(sets) or len({spec.name for spec in fields}) < len(fields):
        raise MalformedError("its schema repeats a name")
    for spec in fields:
        if problem := spec.get_validation_error():
            raise MalformedError(f"its schema is invalid: field {spec.name!r}: {problem}")
    return Schema(sets, fields, {entry.key: entry.value for entry in message.metadata})
