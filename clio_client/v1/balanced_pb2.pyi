from clio_client.v1 import common_pb2 as _common_pb2
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class BalancedParams(_message.Message):
    __slots__ = ("k", "min_size", "max_size", "iters", "init_centroids", "metric", "n_init", "seed", "threads")
    K_FIELD_NUMBER: _ClassVar[int]
    MIN_SIZE_FIELD_NUMBER: _ClassVar[int]
    MAX_SIZE_FIELD_NUMBER: _ClassVar[int]
    ITERS_FIELD_NUMBER: _ClassVar[int]
    INIT_CENTROIDS_FIELD_NUMBER: _ClassVar[int]
    METRIC_FIELD_NUMBER: _ClassVar[int]
    N_INIT_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    THREADS_FIELD_NUMBER: _ClassVar[int]
    k: int
    min_size: int
    max_size: int
    iters: int
    init_centroids: _common_pb2.Array
    metric: str
    n_init: int
    seed: int
    threads: int
    def __init__(self, k: _Optional[int] = ..., min_size: _Optional[int] = ..., max_size: _Optional[int] = ..., iters: _Optional[int] = ..., init_centroids: _Optional[_Union[_common_pb2.Array, _Mapping]] = ..., metric: _Optional[str] = ..., n_init: _Optional[int] = ..., seed: _Optional[int] = ..., threads: _Optional[int] = ...) -> None: ...
