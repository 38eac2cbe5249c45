from clio_client.v1 import common_pb2 as _common_pb2
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class PartialFitParams(_message.Message):
    __slots__ = ("decay", "k", "metric", "seed", "threads", "name", "batch_id", "prepared", "centers", "counts", "masses", "summary", "columns", "column_means", "column_scales", "counted")
    DECAY_FIELD_NUMBER: _ClassVar[int]
    K_FIELD_NUMBER: _ClassVar[int]
    METRIC_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    THREADS_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    BATCH_ID_FIELD_NUMBER: _ClassVar[int]
    PREPARED_FIELD_NUMBER: _ClassVar[int]
    CENTERS_FIELD_NUMBER: _ClassVar[int]
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    MASSES_FIELD_NUMBER: _ClassVar[int]
    SUMMARY_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    COLUMN_MEANS_FIELD_NUMBER: _ClassVar[int]
    COLUMN_SCALES_FIELD_NUMBER: _ClassVar[int]
    COUNTED_FIELD_NUMBER: _ClassVar[int]
    decay: float
    k: int
    metric: str
    seed: int
    threads: int
    name: str
    batch_id: str
    prepared: bool
    centers: _common_pb2.Array
    counts: _common_pb2.Array
    masses: _common_pb2.Array
    summary: _common_pb2.Array
    columns: str
    column_means: _common_pb2.Array
    column_scales: _common_pb2.Array
    counted: bool
    def __init__(self, decay: _Optional[float] = ..., k: _Optional[int] = ..., metric: _Optional[str] = ..., seed: _Optional[int] = ..., threads: _Optional[int] = ..., name: _Optional[str] = ..., batch_id: _Optional[str] = ..., prepared: _Optional[bool] = ..., centers: _Optional[_Union[_common_pb2.Array, _Mapping]] = ..., counts: _Optional[_Union[_common_pb2.Array, _Mapping]] = ..., masses: _Optional[_Union[_common_pb2.Array, _Mapping]] = ..., summary: _Optional[_Union[_common_pb2.Array, _Mapping]] = ..., columns: _Optional[str] = ..., column_means: _Optional[_Union[_common_pb2.Array, _Mapping]] = ..., column_scales: _Optional[_Union[_common_pb2.Array, _Mapping]] = ..., counted: _Optional[bool] = ...) -> None: ...
