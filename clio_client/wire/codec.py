"""One codec for every record: a dataclass and its message have the same name and the same field names."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import MISSING, dataclass, field, fields, is_dataclass
from functools import cache
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError, Message
from google.protobuf.unknown_fields import UnknownFieldSet
from google.protobuf.wrappers_pb2 import UInt64Value

from clio_client.contract.backend import (
    Dataset,
    DatasetOptions,
    FitRequest,
    JobInfo,
    ModelInfo,
    SaveAs,
    Status,
)
from clio_client.contract.blocks import Array, Block, Csr
from clio_client.contract.classes import result_class
from clio_client.contract.options import Params
from clio_client.contract.results import Event, KMeansResult, Model, Prediction, Stats
from clio_client.errors import DataError, InputError, NotFoundError, ParamsError
from clio_client.wire.arrays import CHUNK_BYTES, INLINE_BYTES, ArrayWriter, read_array
from clio_client.wire.schema import params_message

_REQUEST_RECORDS = Csr, DatasetOptions, FitRequest, Model, SaveAs
_REPLY_RECORDS = Dataset, Event, JobInfo, ModelInfo, Prediction, Stats, Status
RECORDS: dict[str, type] = {record.__name__: record for record in (*_REQUEST_RECORDS, *_REPLY_RECORDS)}
_CHUNK_TAG = b"\x0a"  # field 1, of bytes, in every message that has chunks
_LONG_TEXTS = ("columns", "notes", "preprocessing")  # may go into their message's `overflow`
_RESULT_FIELDS = {each.name for each in fields(KMeansResult)}


def encode(kind: type[Any], content: Any, inline: int = INLINE_BYTES) -> Iterator[bytes]:
    """A message of this kind, after the chunks of its large arrays. `content` is a record or a dict."""
    message, arrays = kind(), ArrayWriter(inline)
    _write(content, message, arrays)
    for chunk in arrays.chunks():
        yield b"".join([_chunk_header(len(chunk)), chunk])  # protobuf would copy the bytes three times
    yield message.SerializeToString()


def _chunk_header(nbytes: int) -> bytes:
    return _CHUNK_TAG + UInt64Value(value=nbytes).SerializeToString()[1:]


_FULL_CHUNK_HEADER = _chunk_header(CHUNK_BYTES)


def _write(value: Any, message: Any, arrays: ArrayWriter) -> None:
    message.SetInParent()
    if isinstance(value, np.ndarray):
        arrays.write(value, message)
    elif isinstance(value, Message):
        message.MergeFrom(value)
    elif isinstance(value, Params):
        # Defaults stay unset, so that a server from before an option was added takes the request.
        params = params_message(type(value))()
        _write(value.given_options(), params, arrays)
        message.Pack(params)
    else:
        for name, part in _fields(value).items():
            if isinstance(part, str | int | float):
                setattr(message, name, part)
            elif part is not None and not (isinstance(part, tuple | dict) and not part):
                _write_field(message, name, part, arrays)


def _write_field(message: Any, name: str, value: Any, arrays: ArrayWriter) -> None:
    target = getattr(message, name)
    if name in _LONG_TEXTS and value and hasattr(message, "overflow"):
        text = json.dumps(value, indent=4).encode()  # with the indent, never shorter than protobuf's form
        if not arrays.take_text_room(len(text)):
            return arrays.write(np.frombuffer(text, np.uint8), message.overflow[name])
    if isinstance(target, Message):
        _write(value, target, arrays)
    elif isinstance(value, dict):
        for key, item in value.items():
            if isinstance(item, np.ndarray):
                arrays.write(item, target[key])
            else:
                target[key] = item
    elif isinstance(value, tuple | list):
        for item in value:
            if is_dataclass(item):
                _write(item, target.add(), arrays)
            else:
                target.append(item)
    else:
        setattr(message, name, value)


def _fields(value: Any) -> dict[str, Any]:
    if isinstance(value, dict):
        return value
    if isinstance(value, Block):
        return {
            "sparse" if isinstance(value.values, Csr) else "dense": value.values,
            "weights": value.weights,
            "columns": value.columns,
        }
    record: type = type(value)
    parts = {name: getattr(value, name) for name in _names(record)}
    if isinstance(value, KMeansResult) and type(value) is not KMeansResult:
        added = {name: parts.pop(name) for name in parts.keys() - _RESULT_FIELDS}
        parts["texts"] = {name: part for name, part in added.items() if isinstance(part, str)}
        numbers = {name: part for name, part in added.items() if not isinstance(part, str | None)}
        parts["extras"] = {name: np.asarray(part) for name, part in numbers.items()}
        parts["kind"] = type(value).__name__
    return parts


def parse(kind: type[Message], raw: bytes) -> Any:
    try:
        return kind.FromString(raw)
    except DecodeError:
        raise InputError(f"a message is not a valid {kind.DESCRIPTOR.full_name}") from None


@dataclass
class Decoder:
    """Reads the parts of one message, given the chunks that came ahead of it."""

    params: Mapping[str, type[Params]] = field(default_factory=dict)  # by their messages' full names
    chunks: bytearray = field(default_factory=bytearray)
    writable: bool = False  # arrays are for a user, and so worth a copy if they are read-only

    def absorb_raw(self, kind: type[Message], raw: bytes) -> bool:
        """Keep a chunk of the usual size unparsed, which saves two copies. Returns whether it was one."""
        start = len(_FULL_CHUNK_HEADER)
        if is_chunk := (
            len(raw) == start + CHUNK_BYTES
            and raw.startswith(_FULL_CHUNK_HEADER)
            and "chunk" in kind.DESCRIPTOR.fields_by_name
        ):
            self.chunks += memoryview(raw)[start:]
        return is_chunk

    def absorb(self, message: Any) -> bool:
        """Keep a message that is only a chunk. Returns whether it was."""
        chunk = getattr(message, "chunk", b"")
        self.chunks += chunk
        return bool(chunk)

    def __call__(self, value: Any) -> Any:
        if isinstance(value, Message):
            return self._message(value)
        if isinstance(value, str | int | float):
            return value
        if isinstance(value, Sequence):
            return tuple(map(self, value))
        return {key: self(value[key]) for key in sorted(value)}

    def _message(self, message: Any) -> Any:
        kind = message.DESCRIPTOR.name
        if kind == "Array":
            array = read_array(message, self.chunks)
            return array.copy() if self.writable and not array.flags.writeable else array
        if kind == "Any":
            return self._params(message)
        parts = self._parts(message)
        if kind == "Block":
            if not message.HasField("values"):
                raise DataError("a block has neither dense nor sparse values")
            return Block(parts[message.WhichOneof("values")], parts.get("weights"), parts.get("columns"))
        record = _result_class(parts) if kind == "KMeansResult" else RECORDS[kind]
        for name in _required(record) - parts.keys():
            described = message.DESCRIPTOR.fields_by_name[name]
            if described.message_type and described.has_presence:
                raise InputError(f"a {kind} message lacks its {name}")
            parts[name] = None if described.has_presence else self(getattr(message, name))
        return record(**parts)

    def _parts(self, message: Message) -> dict[str, Any]:
        parts = {described.name: self(value) for described, value in message.ListFields()}
        for name, text in parts.pop("overflow", {}).items():
            if name not in _LONG_TEXTS or not hasattr(message, name):
                raise InputError(f"the overflow of a {message.DESCRIPTOR.name} cannot hold {name!r:.40}")
            parts[name] = _long_text(name, text)
        return parts

    def _params(self, packed: Any) -> Params:
        if (params := self.params.get(packed.TypeName())) is None:
            modules = ", ".join(sorted(known.module for known in self.params.values()))
            raise NotFoundError(f"no module takes {packed.TypeName()!r:.100}; the modules are {modules}")
        message = parse(params_message(params), packed.value)
        if unknown := UnknownFieldSet(message):
            raise ParamsError(f"this server's {params.module} has no option number {unknown[0].field_number}")
        return params(**self._parts(message))


def _long_text(name: str, text: Array) -> Any:
    try:
        value = json.loads(text.tobytes())
    except ValueError, RecursionError:
        value = None
    items = value.values() if isinstance(value, dict) else value
    if not (
        isinstance(value, list if name == "columns" else dict) and all(type(item) is str for item in items)
    ):
        raise InputError(f"the overflow's {name} must be its strings as JSON")
    return tuple(value) if isinstance(value, list) else value


@cache
def _names(record: type) -> tuple[str, ...]:
    return tuple(each.name for each in fields(record))


@cache
def _required(record: type) -> set[str]:
    return {each.name for each in fields(record) if each.default is each.default_factory is MISSING}


def _result_class(parts: dict[str, Any]) -> type:
    """A module's own result class, with its fields moved into `parts`; the plain one if it is unknown."""
    kind, added = parts.pop("kind", None), parts.pop("texts", {})
    added |= {name: array if array.ndim else array.item() for name, array in parts.pop("extras", {}).items()}
    if not kind or not (result := result_class(kind)):
        return KMeansResult
    parts |= {each.name: added[each.name] for each in fields(result) if each.name in added}
    return result
