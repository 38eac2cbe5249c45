"""Which proto message goes with which params class or method."""

import importlib
import pkgutil
from dataclasses import dataclass
from functools import cache

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from clio_client import v1
from clio_client.contract.options import Params

PACKAGE = "clio.v1"
TOKEN_KEY, CLIENT_KEY = "authorization", "clio-client"

_POOL = descriptor_pool.Default()
_FIELD = descriptor_pb2.FieldDescriptorProto
_FIELD_TYPES = {
    bool: _FIELD.TYPE_BOOL,
    int: _FIELD.TYPE_INT64,
    float: _FIELD.TYPE_DOUBLE,
    str: _FIELD.TYPE_STRING,
    np.ndarray: _FIELD.TYPE_MESSAGE,
}

# Importing a stub enters its messages in the pool, so a module's new proto file needs no mention here.
for _stub in pkgutil.iter_modules(v1.__path__):
    if _stub.name.endswith("_pb2"):
        importlib.import_module(f"{v1.__name__}.{_stub.name}")


@dataclass(frozen=True)
class Method:
    path: str
    request: type[Message]
    reply: type[Message]
    unary: bool  # one message each way


@cache
def method(name: str, package: str = PACKAGE) -> Method:
    """From a name such as `Jobs.Fit`."""
    service, _, verb = name.partition(".")
    found = _POOL.FindMethodByName(f"{package}.{name}")
    form = descriptor_pb2.MethodDescriptorProto()
    found.CopyToProto(form)
    unary = not (form.client_streaming or form.server_streaming)
    request, reply = GetMessageClass(found.input_type), GetMessageClass(found.output_type)
    return Method(f"/{package}.{service}/{verb}", request, reply, unary)


def params_message(params: type[Params]) -> type[Message]:
    """Our own params have the message of the same name in protos/. Another package's gets one made."""
    return _message_of(next(base for base in params.__mro__ if "module" in vars(base)))


@cache
def _message_of(params: type[Params]) -> type[Message]:
    ours = params.__module__.startswith("clio_client.")
    name = f"{PACKAGE}.{params.__name__}" if ours else _describe(params)
    return GetMessageClass(_POOL.FindMessageTypeByName(name))


def _describe(params: type[Params]) -> str:
    """Fields are numbered in the order of the class, so a later release must add new ones at the end."""
    package = f"clio.modules.{params.module.replace('-', '_')}"
    file = descriptor_pb2.FileDescriptorProto(
        name=f"{package}.proto", package=package, syntax="proto2", dependency=["clio_client/v1/common.proto"]
    )
    message = file.message_type.add(name=params.__name__)
    for number, (name, rule) in enumerate(params.options().items(), 1):
        field = message.field.add(name=name, number=number, label=_FIELD.LABEL_OPTIONAL)
        field.type = _FIELD_TYPES[rule.kind]
        if rule.kind is np.ndarray:
            field.type_name = f".{PACKAGE}.Array"
    _POOL.Add(file)
    return f"{package}.{params.__name__}"
