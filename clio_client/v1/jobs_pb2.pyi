from clio_client.v1 import common_pb2 as _common_pb2
from clio_client.v1 import models_pb2 as _models_pb2
from google.protobuf import any_pb2 as _any_pb2
from google.protobuf import empty_pb2 as _empty_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class FitCall(_message.Message):
    __slots__ = ("chunk", "request", "progress")
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    chunk: bytes
    request: FitRequest
    progress: bool
    def __init__(self, chunk: _Optional[bytes] = ..., request: _Optional[_Union[FitRequest, _Mapping]] = ..., progress: _Optional[bool] = ...) -> None: ...

class FitRequest(_message.Message):
    __slots__ = ("dataset", "params", "labels", "save_as", "request_id", "rows", "dataset_id")
    DATASET_FIELD_NUMBER: _ClassVar[int]
    PARAMS_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    SAVE_AS_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    DATASET_ID_FIELD_NUMBER: _ClassVar[int]
    dataset: str
    params: _any_pb2.Any
    labels: bool
    save_as: _models_pb2.SaveAs
    request_id: str
    rows: _common_pb2.Block
    dataset_id: str
    def __init__(self, dataset: _Optional[str] = ..., params: _Optional[_Union[_any_pb2.Any, _Mapping]] = ..., labels: _Optional[bool] = ..., save_as: _Optional[_Union[_models_pb2.SaveAs, _Mapping]] = ..., request_id: _Optional[str] = ..., rows: _Optional[_Union[_common_pb2.Block, _Mapping]] = ..., dataset_id: _Optional[str] = ...) -> None: ...

class JobInfo(_message.Message):
    __slots__ = ("id", "module", "dataset", "state", "iteration", "labels", "keeps_labels")
    ID_FIELD_NUMBER: _ClassVar[int]
    MODULE_FIELD_NUMBER: _ClassVar[int]
    DATASET_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    ITERATION_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    KEEPS_LABELS_FIELD_NUMBER: _ClassVar[int]
    id: str
    module: str
    dataset: str
    state: str
    iteration: int
    labels: bool
    keeps_labels: bool
    def __init__(self, id: _Optional[str] = ..., module: _Optional[str] = ..., dataset: _Optional[str] = ..., state: _Optional[str] = ..., iteration: _Optional[int] = ..., labels: _Optional[bool] = ..., keeps_labels: _Optional[bool] = ...) -> None: ...

class WatchRequest(_message.Message):
    __slots__ = ("id", "cursor")
    ID_FIELD_NUMBER: _ClassVar[int]
    CURSOR_FIELD_NUMBER: _ClassVar[int]
    id: str
    cursor: int
    def __init__(self, id: _Optional[str] = ..., cursor: _Optional[int] = ...) -> None: ...

class ResultRequest(_message.Message):
    __slots__ = ("id", "timeout")
    ID_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    id: str
    timeout: float
    def __init__(self, id: _Optional[str] = ..., timeout: _Optional[float] = ...) -> None: ...

class JobUpdate(_message.Message):
    __slots__ = ("chunk", "events", "cursor", "result")
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    EVENTS_FIELD_NUMBER: _ClassVar[int]
    CURSOR_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    chunk: bytes
    events: _containers.RepeatedCompositeFieldContainer[Event]
    cursor: int
    result: KMeansResult
    def __init__(self, chunk: _Optional[bytes] = ..., events: _Optional[_Iterable[_Union[Event, _Mapping]]] = ..., cursor: _Optional[int] = ..., result: _Optional[_Union[KMeansResult, _Mapping]] = ...) -> None: ...

class Event(_message.Message):
    __slots__ = ("iteration", "moved", "elapsed", "stage", "total")
    ITERATION_FIELD_NUMBER: _ClassVar[int]
    MOVED_FIELD_NUMBER: _ClassVar[int]
    ELAPSED_FIELD_NUMBER: _ClassVar[int]
    STAGE_FIELD_NUMBER: _ClassVar[int]
    TOTAL_FIELD_NUMBER: _ClassVar[int]
    iteration: int
    moved: int
    elapsed: float
    stage: str
    total: int
    def __init__(self, iteration: _Optional[int] = ..., moved: _Optional[int] = ..., elapsed: _Optional[float] = ..., stage: _Optional[str] = ..., total: _Optional[int] = ...) -> None: ...

class Stats(_message.Message):
    __slots__ = ("faults", "puts", "evicts", "get_errors", "put_errors")
    FAULTS_FIELD_NUMBER: _ClassVar[int]
    PUTS_FIELD_NUMBER: _ClassVar[int]
    EVICTS_FIELD_NUMBER: _ClassVar[int]
    GET_ERRORS_FIELD_NUMBER: _ClassVar[int]
    PUT_ERRORS_FIELD_NUMBER: _ClassVar[int]
    faults: int
    puts: int
    evicts: int
    get_errors: int
    put_errors: int
    def __init__(self, faults: _Optional[int] = ..., puts: _Optional[int] = ..., evicts: _Optional[int] = ..., get_errors: _Optional[int] = ..., put_errors: _Optional[int] = ...) -> None: ...

class KMeansResult(_message.Message):
    __slots__ = ("centers", "counts", "objective", "iterations", "stop_reason", "seed", "device", "metric", "module", "stats", "labels", "distances", "warnings", "kind", "extras", "texts", "dataset_id", "columns", "column_means", "column_scales", "preprocessing", "arrays", "overflow")
    class ExtrasEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: _common_pb2.Array
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[_common_pb2.Array, _Mapping]] = ...) -> None: ...
    class TextsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class PreprocessingEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class ArraysEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: _common_pb2.Array
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[_common_pb2.Array, _Mapping]] = ...) -> None: ...
    class OverflowEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: _common_pb2.Array
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[_common_pb2.Array, _Mapping]] = ...) -> None: ...
    CENTERS_FIELD_NUMBER: _ClassVar[int]
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    OBJECTIVE_FIELD_NUMBER: _ClassVar[int]
    ITERATIONS_FIELD_NUMBER: _ClassVar[int]
    STOP_REASON_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    METRIC_FIELD_NUMBER: _ClassVar[int]
    MODULE_FIELD_NUMBER: _ClassVar[int]
    STATS_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    DISTANCES_FIELD_NUMBER: _ClassVar[int]
    WARNINGS_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    EXTRAS_FIELD_NUMBER: _ClassVar[int]
    TEXTS_FIELD_NUMBER: _ClassVar[int]
    DATASET_ID_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    COLUMN_MEANS_FIELD_NUMBER: _ClassVar[int]
    COLUMN_SCALES_FIELD_NUMBER: _ClassVar[int]
    PREPROCESSING_FIELD_NUMBER: _ClassVar[int]
    ARRAYS_FIELD_NUMBER: _ClassVar[int]
    OVERFLOW_FIELD_NUMBER: _ClassVar[int]
    centers: _common_pb2.Array
    counts: _common_pb2.Array
    objective: float
    iterations: int
    stop_reason: str
    seed: int
    device: str
    metric: str
    module: str
    stats: Stats
    labels: _common_pb2.Array
    distances: _common_pb2.Array
    warnings: _containers.RepeatedScalarFieldContainer[str]
    kind: str
    extras: _containers.MessageMap[str, _common_pb2.Array]
    texts: _containers.ScalarMap[str, str]
    dataset_id: str
    columns: _containers.RepeatedScalarFieldContainer[str]
    column_means: _common_pb2.Array
    column_scales: _common_pb2.Array
    preprocessing: _containers.ScalarMap[str, str]
    arrays: _containers.MessageMap[str, _common_pb2.Array]
    overflow: _containers.MessageMap[str, _common_pb2.Array]
    def __init__(self, centers: _Optional[_Union[_common_pb2.Array, _Mapping]] = ..., counts: _Optional[_Union[_common_pb2.Array, _Mapping]] = ..., objective: _Optional[float] = ..., iterations: _Optional[int] = ..., stop_reason: _Optional[str] = ..., seed: _Optional[int] = ..., device: _Optional[str] = ..., metric: _Optional[str] = ..., module: _Optional[str] = ..., stats: _Optional[_Union[Stats, _Mapping]] = ..., labels: _Optional[_Union[_common_pb2.Array, _Mapping]] = ..., distances: _Optional[_Union[_common_pb2.Array, _Mapping]] = ..., warnings: _Optional[_Iterable[str]] = ..., kind: _Optional[str] = ..., extras: _Optional[_Mapping[str, _common_pb2.Array]] = ..., texts: _Optional[_Mapping[str, str]] = ..., dataset_id: _Optional[str] = ..., columns: _Optional[_Iterable[str]] = ..., column_means: _Optional[_Union[_common_pb2.Array, _Mapping]] = ..., column_scales: _Optional[_Union[_common_pb2.Array, _Mapping]] = ..., preprocessing: _Optional[_Mapping[str, str]] = ..., arrays: _Optional[_Mapping[str, _common_pb2.Array]] = ..., overflow: _Optional[_Mapping[str, _common_pb2.Array]] = ...) -> None: ...
