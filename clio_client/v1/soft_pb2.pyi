from clio_client.v1 import common_pb2 as _common_pb2
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class GaussianMixtureParams(_message.Message):
    __slots__ = ("k", "iters", "threads", "init_centroids", "init", "seed", "n_init", "tol", "covariance", "reg_covar", "init_weights", "init_covariances")
    K_FIELD_NUMBER: _ClassVar[int]
    ITERS_FIELD_NUMBER: _ClassVar[int]
    THREADS_FIELD_NUMBER: _ClassVar[int]
    INIT_CENTROIDS_FIELD_NUMBER: _ClassVar[int]
    INIT_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    N_INIT_FIELD_NUMBER: _ClassVar[int]
    TOL_FIELD_NUMBER: _ClassVar[int]
    COVARIANCE_FIELD_NUMBER: _ClassVar[int]
    REG_COVAR_FIELD_NUMBER: _ClassVar[int]
    INIT_WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    INIT_COVARIANCES_FIELD_NUMBER: _ClassVar[int]
    k: int
    iters: int
    threads: int
    init_centroids: _common_pb2.Array
    init: str
    seed: int
    n_init: int
    tol: float
    covariance: str
    reg_covar: float
    init_weights: _common_pb2.Array
    init_covariances: _common_pb2.Array
    def __init__(self, k: _Optional[int] = ..., iters: _Optional[int] = ..., threads: _Optional[int] = ..., init_centroids: _Optional[_Union[_common_pb2.Array, _Mapping]] = ..., init: _Optional[str] = ..., seed: _Optional[int] = ..., n_init: _Optional[int] = ..., tol: _Optional[float] = ..., covariance: _Optional[str] = ..., reg_covar: _Optional[float] = ..., init_weights: _Optional[_Union[_common_pb2.Array, _Mapping]] = ..., init_covariances: _Optional[_Union[_common_pb2.Array, _Mapping]] = ...) -> None: ...

class FuzzyParams(_message.Message):
    __slots__ = ("k", "iters", "threads", "init_centroids", "init", "seed", "n_init", "tol", "m")
    K_FIELD_NUMBER: _ClassVar[int]
    ITERS_FIELD_NUMBER: _ClassVar[int]
    THREADS_FIELD_NUMBER: _ClassVar[int]
    INIT_CENTROIDS_FIELD_NUMBER: _ClassVar[int]
    INIT_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    N_INIT_FIELD_NUMBER: _ClassVar[int]
    TOL_FIELD_NUMBER: _ClassVar[int]
    M_FIELD_NUMBER: _ClassVar[int]
    k: int
    iters: int
    threads: int
    init_centroids: _common_pb2.Array
    init: str
    seed: int
    n_init: int
    tol: float
    m: float
    def __init__(self, k: _Optional[int] = ..., iters: _Optional[int] = ..., threads: _Optional[int] = ..., init_centroids: _Optional[_Union[_common_pb2.Array, _Mapping]] = ..., init: _Optional[str] = ..., seed: _Optional[int] = ..., n_init: _Optional[int] = ..., tol: _Optional[float] = ..., m: _Optional[float] = ...) -> None: ...
