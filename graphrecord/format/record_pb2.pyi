from graphrecord.format import example_pb2 as _example_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Record(_message.Message):
    __slots__ = ("version", "schema", "sizes", "features", "chunk", "data", "ordinal", "previous_crc", "last")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    SCHEMA_FIELD_NUMBER: _ClassVar[int]
    SIZES_FIELD_NUMBER: _ClassVar[int]
    FEATURES_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    ORDINAL_FIELD_NUMBER: _ClassVar[int]
    PREVIOUS_CRC_FIELD_NUMBER: _ClassVar[int]
    LAST_FIELD_NUMBER: _ClassVar[int]
    version: int
    schema: bytes
    sizes: _containers.RepeatedScalarFieldContainer[int]
    features: _example_pb2.Features
    chunk: Chunk
    data: bytes
    ordinal: int
    previous_crc: int
    last: bool
    def __init__(self, version: _Optional[int] = ..., schema: _Optional[bytes] = ..., sizes: _Optional[_Iterable[int]] = ..., features: _Optional[_Union[_example_pb2.Features, _Mapping]] = ..., chunk: _Optional[_Union[Chunk, _Mapping]] = ..., data: _Optional[bytes] = ..., ordinal: _Optional[int] = ..., previous_crc: _Optional[int] = ..., last: bool = ...) -> None: ...

class Chunk(_message.Message):
    __slots__ = ("offset", "length", "zstd", "shuffled", "encoded")
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    ZSTD_FIELD_NUMBER: _ClassVar[int]
    SHUFFLED_FIELD_NUMBER: _ClassVar[int]
    ENCODED_FIELD_NUMBER: _ClassVar[int]
    offset: int
    length: int
    zstd: bool
    shuffled: bool
    encoded: bool
    def __init__(self, offset: _Optional[int] = ..., length: _Optional[int] = ..., zstd: bool = ..., shuffled: bool = ..., encoded: bool = ...) -> None: ...

class Schema(_message.Message):
    __slots__ = ("sets", "fields", "metadata")
    class Entry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    SETS_FIELD_NUMBER: _ClassVar[int]
    FIELDS_FIELD_NUMBER: _ClassVar[int]
    METADATA_FIELD_NUMBER: _ClassVar[int]
    sets: _containers.RepeatedScalarFieldContainer[str]
    fields: _containers.RepeatedCompositeFieldContainer[Field]
    metadata: _containers.RepeatedCompositeFieldContainer[Schema.Entry]
    def __init__(self, sets: _Optional[_Iterable[str]] = ..., fields: _Optional[_Iterable[_Union[Field, _Mapping]]] = ..., metadata: _Optional[_Iterable[_Union[Schema.Entry, _Mapping]]] = ...) -> None: ...

class Field(_message.Message):
    __slots__ = ("name", "type", "dims", "into", "unit", "vocabulary")
    class Type(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        UNSPECIFIED: _ClassVar[Field.Type]
        STR: _ClassVar[Field.Type]
        BYTES: _ClassVar[Field.Type]
        BOOL: _ClassVar[Field.Type]
        INT8: _ClassVar[Field.Type]
        INT16: _ClassVar[Field.Type]
        INT32: _ClassVar[Field.Type]
        INT64: _ClassVar[Field.Type]
        UINT8: _ClassVar[Field.Type]
        UINT16: _ClassVar[Field.Type]
        UINT32: _ClassVar[Field.Type]
        UINT64: _ClassVar[Field.Type]
        FLOAT16: _ClassVar[Field.Type]
        FLOAT32: _ClassVar[Field.Type]
        FLOAT64: _ClassVar[Field.Type]
        BFLOAT16: _ClassVar[Field.Type]
        COMPLEX32: _ClassVar[Field.Type]
        COMPLEX64: _ClassVar[Field.Type]
        COMPLEX128: _ClassVar[Field.Type]
        FLOAT8_E4M3FN: _ClassVar[Field.Type]
        FLOAT8_E4M3FNUZ: _ClassVar[Field.Type]
        FLOAT8_E5M2: _ClassVar[Field.Type]
        FLOAT8_E5M2FNUZ: _ClassVar[Field.Type]
        FLOAT8_E8M0FNU: _ClassVar[Field.Type]
        FLOAT4_E2M1FN_X2: _ClassVar[Field.Type]
    UNSPECIFIED: Field.Type
    STR: Field.Type
    BYTES: Field.Type
    BOOL: Field.Type
    INT8: Field.Type
    INT16: Field.Type
    INT32: Field.Type
    INT64: Field.Type
    UINT8: Field.Type
    UINT16: Field.Type
    UINT32: Field.Type
    UINT64: Field.Type
    FLOAT16: Field.Type
    FLOAT32: Field.Type
    FLOAT64: Field.Type
    BFLOAT16: Field.Type
    COMPLEX32: Field.Type
    COMPLEX64: Field.Type
    COMPLEX128: Field.Type
    FLOAT8_E4M3FN: Field.Type
    FLOAT8_E4M3FNUZ: Field.Type
    FLOAT8_E5M2: Field.Type
    FLOAT8_E5M2FNUZ: Field.Type
    FLOAT8_E8M0FNU: Field.Type
    FLOAT4_E2M1FN_X2: Field.Type
    NAME_FIELD_NUMBER: _ClassVar[int]
    TYPE_FIELD_NUMBER: _ClassVar[int]
    DIMS_FIELD_NUMBER: _ClassVar[int]
    INTO_FIELD_NUMBER: _ClassVar[int]
    UNIT_FIELD_NUMBER: _ClassVar[int]
    VOCABULARY_FIELD_NUMBER: _ClassVar[int]
    name: str
    type: Field.Type
    dims: _containers.RepeatedScalarFieldContainer[int]
    into: _containers.RepeatedScalarFieldContainer[int]
    unit: str
    vocabulary: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, name: _Optional[str] = ..., type: _Optional[_Union[Field.Type, str]] = ..., dims: _Optional[_Iterable[int]] = ..., into: _Optional[_Iterable[int]] = ..., unit: _Optional[str] = ..., vocabulary: _Optional[_Iterable[str]] = ...) -> None: ...

class IndexHeader(_message.Message):
    __slots__ = ("version", "schema", "graphs", "length_width", "size_width", "has_ids", "columns", "shards_digest", "shard", "shards")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    SCHEMA_FIELD_NUMBER: _ClassVar[int]
    GRAPHS_FIELD_NUMBER: _ClassVar[int]
    LENGTH_WIDTH_FIELD_NUMBER: _ClassVar[int]
    SIZE_WIDTH_FIELD_NUMBER: _ClassVar[int]
    HAS_IDS_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    SHARDS_DIGEST_FIELD_NUMBER: _ClassVar[int]
    SHARD_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    version: int
    schema: bytes
    graphs: int
    length_width: int
    size_width: int
    has_ids: bool
    columns: _containers.RepeatedScalarFieldContainer[int]
    shards_digest: bytes
    shard: int
    shards: int
    def __init__(self, version: _Optional[int] = ..., schema: _Optional[bytes] = ..., graphs: _Optional[int] = ..., length_width: _Optional[int] = ..., size_width: _Optional[int] = ..., has_ids: bool = ..., columns: _Optional[_Iterable[int]] = ..., shards_digest: _Optional[bytes] = ..., shard: _Optional[int] = ..., shards: _Optional[int] = ...) -> None: ...
