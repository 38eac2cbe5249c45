from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Optional as _Optional

DESCRIPTOR: _descriptor.FileDescriptor

class BisectingParams(_message.Message):
    __slots__ = ("k", "split", "trials", "final_iters", "seed", "threads")
    K_FIELD_NUMBER: _ClassVar[int]
    SPLIT_FIELD_NUMBER: _ClassVar[int]
    TRIALS_FIELD_NUMBER: _ClassVar[int]
    FINAL_ITERS_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    THREADS_FIELD_NUMBER: _ClassVar[int]
    k: int
    split: str
    trials: int
    final_iters: int
    seed: int
    threads: int
    def __init__(self, k: _Optional[int] = ..., split: _Optional[str] = ..., trials: _Optional[int] = ..., final_iters: _Optional[int] = ..., seed: _Optional[int] = ..., threads: _Optional[int] = ...) -> None: ...
