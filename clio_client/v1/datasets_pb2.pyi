from clio_client.v1 import common_pb2 as _common_pb2
from google.protobuf import empty_pb2 as _empty_pb2
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class RegisterRequest(_message.Message):
    __slots__ = ("chunk", "start", "block", "finish")
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    BLOCK_FIELD_NUMBER: _ClassVar[int]
    FINISH_FIELD_NUMBER: _ClassVar[int]
    chunk: bytes
    start: RegisterStart
    block: _common_pb2.Block
    finish: RegisterFinish
    def __init__(self, chunk: _Optional[bytes] = ..., start: _Optional[_Union[RegisterStart, _Mapping]] = ..., block: _Optional[_Union[_common_pb2.Block, _Mapping]] = ..., finish: _Optional[_Union[RegisterFinish, _Mapping]] = ...) -> None: ...

class RegisterStart(_message.Message):
    __slots__ = ("options", "request_id")
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    options: DatasetOptions
    request_id: str
    def __init__(self, options: _Optional[_Union[DatasetOptions, _Mapping]] = ..., request_id: _Optional[str] = ...) -> None: ...

class RegisterFinish(_message.Message):
    __slots__ = ("rows", "checksum")
    ROWS_FIELD_NUMBER: _ClassVar[int]
    CHECKSUM_FIELD_NUMBER: _ClassVar[int]
    rows: int
    checksum: int
    def __init__(self, rows: _Optional[int] = ..., checksum: _Optional[int] = ...) -> None: ...

class RegisterReply(_message.Message):
    __slots__ = ("dataset",)
    DATASET_FIELD_NUMBER: _ClassVar[int]
    dataset: Dataset
    def __init__(self, dataset: _Optional[_Union[Dataset, _Mapping]] = ...) -> None: ...

class DatasetOptions(_message.Message):
    __slots__ = ("name", "cache_pages", "page_rows", "replace", "lifecycle_days")
    NAME_FIELD_NUMBER: _ClassVar[int]
    CACHE_PAGES_FIELD_NUMBER: _ClassVar[int]
    PAGE_ROWS_FIELD_NUMBER: _ClassVar[int]
    REPLACE_FIELD_NUMBER: _ClassVar[int]
    LIFECYCLE_DAYS_FIELD_NUMBER: _ClassVar[int]
    name: str
    cache_pages: int
    page_rows: int
    replace: bool
    lifecycle_days: float
    def __init__(self, name: _Optional[str] = ..., cache_pages: _Optional[int] = ..., page_rows: _Optional[int] = ..., replace: _Optional[bool] = ..., lifecycle_days: _Optional[float] = ...) -> None: ...

class Dataset(_message.Message):
    __slots__ = ("name", "rows", "dims", "pages", "page_rows", "cache_pages", "dtype", "sparse", "weighted", "nbytes", "id")
    NAME_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    DIMS_FIELD_NUMBER: _ClassVar[int]
    PAGES_FIELD_NUMBER: _ClassVar[int]
    PAGE_ROWS_FIELD_NUMBER: _ClassVar[int]
    CACHE_PAGES_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SPARSE_FIELD_NUMBER: _ClassVar[int]
    WEIGHTED_FIELD_NUMBER: _ClassVar[int]
    NBYTES_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    name: str
    rows: int
    dims: int
    pages: int
    page_rows: int
    cache_pages: int
    dtype: str
    sparse: bool
    weighted: bool
    nbytes: int
    id: str
    def __init__(self, name: _Optional[str] = ..., rows: _Optional[int] = ..., dims: _Optional[int] = ..., pages: _Optional[int] = ..., page_rows: _Optional[int] = ..., cache_pages: _Optional[int] = ..., dtype: _Optional[str] = ..., sparse: _Optional[bool] = ..., weighted: _Optional[bool] = ..., nbytes: _Optional[int] = ..., id: _Optional[str] = ...) -> None: ...
