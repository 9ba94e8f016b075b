from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class GnnSchema(_message.Message):
    __slots__ = ("context", "node_sets", "edge_sets")
    class Type(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        DT_INVALID: _ClassVar[GnnSchema.Type]
        DT_STRING: _ClassVar[GnnSchema.Type]
        DT_BOOL: _ClassVar[GnnSchema.Type]
        DT_INT8: _ClassVar[GnnSchema.Type]
        DT_INT16: _ClassVar[GnnSchema.Type]
        DT_INT32: _ClassVar[GnnSchema.Type]
        DT_INT64: _ClassVar[GnnSchema.Type]
        DT_UINT8: _ClassVar[GnnSchema.Type]
        DT_UINT16: _ClassVar[GnnSchema.Type]
        DT_UINT32: _ClassVar[GnnSchema.Type]
        DT_UINT64: _ClassVar[GnnSchema.Type]
        DT_HALF: _ClassVar[GnnSchema.Type]
        DT_BFLOAT16: _ClassVar[GnnSchema.Type]
        DT_FLOAT: _ClassVar[GnnSchema.Type]
        DT_DOUBLE: _ClassVar[GnnSchema.Type]
    DT_INVALID: GnnSchema.Type
    DT_STRING: GnnSchema.Type
    DT_BOOL: GnnSchema.Type
    DT_INT8: GnnSchema.Type
    DT_INT16: GnnSchema.Type
    DT_INT32: GnnSchema.Type
    DT_INT64: GnnSchema.Type
    DT_UINT8: GnnSchema.Type
    DT_UINT16: GnnSchema.Type
    DT_UINT32: GnnSchema.Type
    DT_UINT64: GnnSchema.Type
    DT_HALF: GnnSchema.Type
    DT_BFLOAT16: GnnSchema.Type
    DT_FLOAT: GnnSchema.Type
    DT_DOUBLE: GnnSchema.Type
    class Axis(_message.Message):
        __slots__ = ("size",)
        SIZE_FIELD_NUMBER: _ClassVar[int]
        size: int
        def __init__(self, size: _Optional[int] = ...) -> None: ...
    class Shape(_message.Message):
        __slots__ = ("dim",)
        DIM_FIELD_NUMBER: _ClassVar[int]
        dim: _containers.RepeatedCompositeFieldContainer[GnnSchema.Axis]
        def __init__(self, dim: _Optional[_Iterable[_Union[GnnSchema.Axis, _Mapping]]] = ...) -> None: ...
    class Item(_message.Message):
        __slots__ = ("dtype", "shape")
        DTYPE_FIELD_NUMBER: _ClassVar[int]
        SHAPE_FIELD_NUMBER: _ClassVar[int]
        dtype: GnnSchema.Type
        shape: GnnSchema.Shape
        def __init__(self, dtype: _Optional[_Union[GnnSchema.Type, str]] = ..., shape: _Optional[_Union[GnnSchema.Shape, _Mapping]] = ...) -> None: ...
    class Part(_message.Message):
        __slots__ = ("features", "source", "target")
        class FeaturesEntry(_message.Message):
            __slots__ = ("key", "value")
            KEY_FIELD_NUMBER: _ClassVar[int]
            VALUE_FIELD_NUMBER: _ClassVar[int]
            key: str
            value: GnnSchema.Item
            def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[GnnSchema.Item, _Mapping]] = ...) -> None: ...
        FEATURES_FIELD_NUMBER: _ClassVar[int]
        SOURCE_FIELD_NUMBER: _ClassVar[int]
        TARGET_FIELD_NUMBER: _ClassVar[int]
        features: _containers.MessageMap[str, GnnSchema.Item]
        source: str
        target: str
        def __init__(self, features: _Optional[_Mapping[str, GnnSchema.Item]] = ..., source: _Optional[str] = ..., target: _Optional[str] = ...) -> None: ...
    class NodeSetsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: GnnSchema.Part
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[GnnSchema.Part, _Mapping]] = ...) -> None: ...
    class EdgeSetsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: GnnSchema.Part
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[GnnSchema.Part, _Mapping]] = ...) -> None: ...
    CONTEXT_FIELD_NUMBER: _ClassVar[int]
    NODE_SETS_FIELD_NUMBER: _ClassVar[int]
    EDGE_SETS_FIELD_NUMBER: _ClassVar[int]
    context: GnnSchema.Part
    node_sets: _containers.MessageMap[str, GnnSchema.Part]
    edge_sets: _containers.MessageMap[str, GnnSchema.Part]
    def __init__(self, context: _Optional[_Union[GnnSchema.Part, _Mapping]] = ..., node_sets: _Optional[_Mapping[str, GnnSchema.Part]] = ..., edge_sets: _Optional[_Mapping[str, GnnSchema.Part]] = ...) -> None: ...
