from clio_client.v1 import common_pb2 as _common_pb2
from google.protobuf import empty_pb2 as _empty_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Model(_message.Message):
    __slots__ = ("centers", "metric", "module", "notes", "columns", "column_means", "column_scales", "preprocessing", "arrays", "overflow")
    class NotesEntry(_message.Message):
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
    METRIC_FIELD_NUMBER: _ClassVar[int]
    MODULE_FIELD_NUMBER: _ClassVar[int]
    NOTES_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    COLUMN_MEANS_FIELD_NUMBER: _ClassVar[int]
    COLUMN_SCALES_FIELD_NUMBER: _ClassVar[int]
    PREPROCESSING_FIELD_NUMBER: _ClassVar[int]
    ARRAYS_FIELD_NUMBER: _ClassVar[int]
    OVERFLOW_FIELD_NUMBER: _ClassVar[int]
    centers: _common_pb2.Array
    metric: str
    module: str
    notes: _containers.ScalarMap[str, str]
    columns: _containers.RepeatedScalarFieldContainer[str]
    column_means: _common_pb2.Array
    column_scales: _common_pb2.Array
    preprocessing: _containers.ScalarMap[str, str]
    arrays: _containers.MessageMap[str, _common_pb2.Array]
    overflow: _containers.MessageMap[str, _common_pb2.Array]
    def __init__(self, centers: _Optional[_Union[_common_pb2.Array, _Mapping]] = ..., metric: _Optional[str] = ..., module: _Optional[str] = ..., notes: _Optional[_Mapping[str, str]] = ..., columns: _Optional[_Iterable[str]] = ..., column_means: _Optional[_Union[_common_pb2.Array, _Mapping]] = ..., column_scales: _Optional[_Union[_common_pb2.Array, _Mapping]] = ..., preprocessing: _Optional[_Mapping[str, str]] = ..., arrays: _Optional[_Mapping[str, _common_pb2.Array]] = ..., overflow: _Optional[_Mapping[str, _common_pb2.Array]] = ...) -> None: ...

class ModelInfo(_message.Message):
    __slots__ = ("name", "module", "metric", "k", "dims")
    NAME_FIELD_NUMBER: _ClassVar[int]
    MODULE_FIELD_NUMBER: _ClassVar[int]
    METRIC_FIELD_NUMBER: _ClassVar[int]
    K_FIELD_NUMBER: _ClassVar[int]
    DIMS_FIELD_NUMBER: _ClassVar[int]
    name: str
    module: str
    metric: str
    k: int
    dims: int
    def __init__(self, name: _Optional[str] = ..., module: _Optional[str] = ..., metric: _Optional[str] = ..., k: _Optional[int] = ..., dims: _Optional[int] = ...) -> None: ...

class SaveAs(_message.Message):
    __slots__ = ("name", "replace", "lifecycle_days")
    NAME_FIELD_NUMBER: _ClassVar[int]
    REPLACE_FIELD_NUMBER: _ClassVar[int]
    LIFECYCLE_DAYS_FIELD_NUMBER: _ClassVar[int]
    name: str
    replace: bool
    lifecycle_days: float
    def __init__(self, name: _Optional[str] = ..., replace: _Optional[bool] = ..., lifecycle_days: _Optional[float] = ...) -> None: ...

class SaveRequest(_message.Message):
    __slots__ = ("chunk", "model", "save_as", "request_id")
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    SAVE_AS_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    chunk: bytes
    model: Model
    save_as: SaveAs
    request_id: str
    def __init__(self, chunk: _Optional[bytes] = ..., model: _Optional[_Union[Model, _Mapping]] = ..., save_as: _Optional[_Union[SaveAs, _Mapping]] = ..., request_id: _Optional[str] = ...) -> None: ...

class ModelReply(_message.Message):
    __slots__ = ("chunk", "model")
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    chunk: bytes
    model: Model
    def __init__(self, chunk: _Optional[bytes] = ..., model: _Optional[_Union[Model, _Mapping]] = ...) -> None: ...

class PredictRequest(_message.Message):
    __slots__ = ("chunk", "start", "block")
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    BLOCK_FIELD_NUMBER: _ClassVar[int]
    chunk: bytes
    start: PredictStart
    block: _common_pb2.Block
    def __init__(self, chunk: _Optional[bytes] = ..., start: _Optional[_Union[PredictStart, _Mapping]] = ..., block: _Optional[_Union[_common_pb2.Block, _Mapping]] = ...) -> None: ...

class PredictStart(_message.Message):
    __slots__ = ("model", "model_name", "dataset", "dataset_id", "rows", "top")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    MODEL_NAME_FIELD_NUMBER: _ClassVar[int]
    DATASET_FIELD_NUMBER: _ClassVar[int]
    DATASET_ID_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    TOP_FIELD_NUMBER: _ClassVar[int]
    model: Model
    model_name: str
    dataset: str
    dataset_id: str
    rows: _common_pb2.Block
    top: int
    def __init__(self, model: _Optional[_Union[Model, _Mapping]] = ..., model_name: _Optional[str] = ..., dataset: _Optional[str] = ..., dataset_id: _Optional[str] = ..., rows: _Optional[_Union[_common_pb2.Block, _Mapping]] = ..., top: _Optional[int] = ...) -> None: ...

class PredictReply(_message.Message):
    __slots__ = ("chunk", "prediction")
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    PREDICTION_FIELD_NUMBER: _ClassVar[int]
    chunk: bytes
    prediction: Prediction
    def __init__(self, chunk: _Optional[bytes] = ..., prediction: _Optional[_Union[Prediction, _Mapping]] = ...) -> None: ...

class Prediction(_message.Message):
    __slots__ = ("labels", "distances", "memberships", "log_densities")
    LABELS_FIELD_NUMBER: _ClassVar[int]
    DISTANCES_FIELD_NUMBER: _ClassVar[int]
    MEMBERSHIPS_FIELD_NUMBER: _ClassVar[int]
    LOG_DENSITIES_FIELD_NUMBER: _ClassVar[int]
    labels: _common_pb2.Array
    distances: _common_pb2.Array
    memberships: _common_pb2.Array
    log_densities: _common_pb2.Array
    def __init__(self, labels: _Optional[_Union[_common_pb2.Array, _Mapping]] = ..., distances: _Optional[_Union[_common_pb2.Array, _Mapping]] = ..., memberships: _Optional[_Union[_common_pb2.Array, _Mapping]] = ..., log_densities: _Optional[_Union[_common_pb2.Array, _Mapping]] = ...) -> None: ...
