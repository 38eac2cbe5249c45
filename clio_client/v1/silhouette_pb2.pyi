from clio_client.v1 import common_pb2 as _common_pb2
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class SilhouetteParams(_message.Message):
    __slots__ = ("labels", "metric", "sample", "seed", "threads")
    LABELS_FIELD_NUMBER: _ClassVar[int]
    METRIC_FIELD_NUMBER: _ClassVar[int]
    SAMPLE_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    THREADS_FIELD_NUMBER: _ClassVar[int]
    labels: _common_pb2.Array
    metric: str
    sample: int
    seed: int
    threads: int
    def __init__(self, labels: _Optional[_Union[_common_pb2.Array, _Mapping]] = ..., metric: _Optional[str] = ..., sample: _Optional[int] = ..., seed: _Optional[int] = ..., threads: _Optional[int] = ...) -> None: ...
