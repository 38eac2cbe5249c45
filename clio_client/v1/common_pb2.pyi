from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Array(_message.Message):
    __slots__ = ("dtype", "shape", "data", "offset")
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    dtype: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    data: bytes
    offset: int
    def __init__(self, dtype: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., data: _Optional[bytes] = ..., offset: _Optional[int] = ...) -> None: ...

class Csr(_message.Message):
    __slots__ = ("data", "indices", "indptr", "dims", "fixed_width")
    DATA_FIELD_NUMBER: _ClassVar[int]
    INDICES_FIELD_NUMBER: _ClassVar[int]
    INDPTR_FIELD_NUMBER: _ClassVar[int]
    DIMS_FIELD_NUMBER: _ClassVar[int]
    FIXED_WIDTH_FIELD_NUMBER: _ClassVar[int]
    data: Array
    indices: Array
    indptr: Array
    dims: int
    fixed_width: bool
    def __init__(self, data: _Optional[_Union[Array, _Mapping]] = ..., indices: _Optional[_Union[Array, _Mapping]] = ..., indptr: _Optional[_Union[Array, _Mapping]] = ..., dims: _Optional[int] = ..., fixed_width: _Optional[bool] = ...) -> None: ...

class Block(_message.Message):
    __slots__ = ("dense", "sparse", "weights", "columns", "overflow")
    class OverflowEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Array
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Array, _Mapping]] = ...) -> None: ...
    DENSE_FIELD_NUMBER: _ClassVar[int]
    SPARSE_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    OVERFLOW_FIELD_NUMBER: _ClassVar[int]
    dense: Array
    sparse: Csr
    weights: Array
    columns: _containers.RepeatedScalarFieldContainer[str]
    overflow: _containers.MessageMap[str, Array]
    def __init__(self, dense: _Optional[_Union[Array, _Mapping]] = ..., sparse: _Optional[_Union[Csr, _Mapping]] = ..., weights: _Optional[_Union[Array, _Mapping]] = ..., columns: _Optional[_Iterable[str]] = ..., overflow: _Optional[_Mapping[str, Array]] = ...) -> None: ...

class Name(_message.Message):
    __slots__ = ("name",)
    NAME_FIELD_NUMBER: _ClassVar[int]
    name: str
    def __init__(self, name: _Optional[str] = ...) -> None: ...

class DropRequest(_message.Message):
    __slots__ = ("name", "request_id", "dataset_id")
    NAME_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    DATASET_ID_FIELD_NUMBER: _ClassVar[int]
    name: str
    request_id: str
    dataset_id: str
    def __init__(self, name: _Optional[str] = ..., request_id: _Optional[str] = ..., dataset_id: _Optional[str] = ...) -> None: ...
