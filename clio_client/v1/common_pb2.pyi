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
    __slots__ = ("data", "indices", "indptr", "dims")
    DATA_FIELD_NUMBER: _ClassVar[int]
    INDICES_FIELD_NUMBER: _ClassVar[int]
    INDPTR_FIELD_NUMBER: _ClassVar[int]
    DIMS_FIELD_NUMBER: _ClassVar[int]
    data: Array
    indices: Array
    indptr: Array
    dims: int
    def __init__(self, data: _Optional[_Union[Array, _Mapping]] = ..., indices: _Optional[_Union[Array, _Mapping]] = ..., indptr: _Optional[_Union[Array, _Mapping]] = ..., dims: _Optional[int] = ...) -> None: ...

class Block(_message.Message):
    __slots__ = ("dense", "sparse", "weights")
    DENSE_FIELD_NUMBER: _ClassVar[int]
    SPARSE_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    dense: Array
    sparse: Csr
    weights: Array
    def __init__(self, dense: _Optional[_Union[Array, _Mapping]] = ..., sparse: _Optional[_Union[Csr, _Mapping]] = ..., weights: _Optional[_Union[Array, _Mapping]] = ...) -> None: ...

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
