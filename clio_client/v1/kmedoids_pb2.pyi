from clio_client.v1 import common_pb2 as _common_pb2
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class KMedoidsParams(_message.Message):
    __slots__ = ("k", "metric", "iters", "init_rows", "n_init", "seed", "sample_rows", "threads")
    K_FIELD_NUMBER: _ClassVar[int]
    METRIC_FIELD_NUMBER: _ClassVar[int]
    ITERS_FIELD_NUMBER: _ClassVar[int]
    INIT_ROWS_FIELD_NUMBER: _ClassVar[int]
    N_INIT_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    SAMPLE_ROWS_FIELD_NUMBER: _ClassVar[int]
    THREADS_FIELD_NUMBER: _ClassVar[int]
    k: int
    metric: str
    iters: int
    init_rows: _common_pb2.Array
    n_init: int
    seed: int
    sample_rows: int
    threads: int
    def __init__(self, k: _Optional[int] = ..., metric: _Optional[str] = ..., iters: _Optional[int] = ..., init_rows: _Optional[_Union[_common_pb2.Array, _Mapping]] = ..., n_init: _Optional[int] = ..., seed: _Optional[int] = ..., sample_rows: _Optional[int] = ..., threads: _Optional[int] = ...) -> None: ...
