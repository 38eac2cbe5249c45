from clio_client.v1 import common_pb2 as _common_pb2
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class KMeansParams(_message.Message):
    __slots__ = ("k", "iters", "threads", "init_centroids", "metric", "center", "init", "init_rows", "seed", "n_init", "tol", "accuracy", "on_empty", "refine")
    K_FIELD_NUMBER: _ClassVar[int]
    ITERS_FIELD_NUMBER: _ClassVar[int]
    THREADS_FIELD_NUMBER: _ClassVar[int]
    INIT_CENTROIDS_FIELD_NUMBER: _ClassVar[int]
    METRIC_FIELD_NUMBER: _ClassVar[int]
    CENTER_FIELD_NUMBER: _ClassVar[int]
    INIT_FIELD_NUMBER: _ClassVar[int]
    INIT_ROWS_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    N_INIT_FIELD_NUMBER: _ClassVar[int]
    TOL_FIELD_NUMBER: _ClassVar[int]
    ACCURACY_FIELD_NUMBER: _ClassVar[int]
    ON_EMPTY_FIELD_NUMBER: _ClassVar[int]
    REFINE_FIELD_NUMBER: _ClassVar[int]
    k: int
    iters: int
    threads: int
    init_centroids: _common_pb2.Array
    metric: str
    center: str
    init: str
    init_rows: _common_pb2.Array
    seed: int
    n_init: int
    tol: float
    accuracy: float
    on_empty: str
    refine: bool
    def __init__(self, k: _Optional[int] = ..., iters: _Optional[int] = ..., threads: _Optional[int] = ..., init_centroids: _Optional[_Union[_common_pb2.Array, _Mapping]] = ..., metric: _Optional[str] = ..., center: _Optional[str] = ..., init: _Optional[str] = ..., init_rows: _Optional[_Union[_common_pb2.Array, _Mapping]] = ..., seed: _Optional[int] = ..., n_init: _Optional[int] = ..., tol: _Optional[float] = ..., accuracy: _Optional[float] = ..., on_empty: _Optional[str] = ..., refine: _Optional[bool] = ...) -> None: ...
