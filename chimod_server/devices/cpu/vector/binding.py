"""Calling vector code from a Numba kernel."""

import functools
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from chimod_server.devices.cpu.compiler import Library
from chimod_server.devices.cpu.references import Reference
from chimod_server.devices.cpu.vector.code import Buffer, Code
from chimod_server.devices.cpu.vector.values import Value


class _Record:
    """A named tuple in vector code. A field is read only if it is used, and then in the block `entry`."""

    def __init__(self, code: Code, entry: Any, context: Any, kind: Any, value: Any) -> None:
        self._code, self._entry, self._context, self._kind, self._value = code, entry, context, kind, value

    def __getattr__(self, name: str) -> Any:
        kind, b = self._kind, self._code.builder
        with b.goto_block(self._entry):
            if isinstance(kind, Reference):
                field = kind.type_of(name), kind.read(self._context, b, self._value, name)
            else:
                place = kind.fields.index(name)
                field = kind[place], b.extract_value(self._value, place)
            wrapped = _wrap(self._code, self._entry, self._context, *field)
        setattr(self, name, wrapped)
        return wrapped


def _wrap(code: Code, entry: Any, context: Any, kind: Any, value: Any) -> Any:
    b = code.builder
    if isinstance(kind, types.Array):
        model = context.data_model_manager[kind]
        shape, strides = (
            [Value(b, n) for n in cgutils.unpack_tuple(b, model.get(b, value, part))]
            for part in ("shape", "strides")
        )
        return Buffer(code, model.get(b, value, "data"), context.get_data_type(kind.dtype), shape, strides)
    if isinstance(kind, types.BaseNamedTuple) and not kind.fields:
        return kind.instance_class()  # a record with no fields selects code at compile time
    if isinstance(kind, types.BaseNamedTuple | Reference):
        return _Record(code, entry, context, kind, value)
    return Value(b, value)


type Emit = Callable[..., Value | None]


def _emitted(emit: Emit, context: Any, builder: Any, signature: Any, values: Any) -> Any:
    code, entry, body = Code(builder), builder.block, builder.append_basic_block()
    arguments = [_wrap(code, entry, context, *each) for each in zip(signature.args, values, strict=True)]
    builder.branch(body)
    builder.position_at_end(body)
    result = emit(code, *arguments)
    return context.get_dummy_value() if result is None else result.ir


def _function_type(signature: Any) -> Any:
    value_type = cpu_target.target_context.get_value_type
    return ir.FunctionType(value_type(signature.return_type), list(map(value_type, signature.args)))


@functools.cache
def _separately(emit: Emit, signature: Any) -> Library:
    """A library with one function, which has the library's name."""
    context = cpu_target.target_context
    library = Library(context.codegen(), emit.__name__, separate=True)
    function = ir.Function(library.create_ir_module(library.name), _function_type(signature), library.name)
    builder = ir.IRBuilder(function.append_basic_block())
    builder.ret(_emitted(emit, context, builder, signature, function.args))
    library.add_ir_module(function.module)
    library.finalize()
    return library


def vector_code(returns: Any = types.void, separate: bool = False) -> Callable[[Emit], Any]:
    """Make `emit(code, *arguments)` callable from a kernel as `f(*arguments)`; in vector code, `f.emit`.

    Arrays arrive as Buffers, numbers as Values, and named tuples as records of those. Code that is `separate`
    is a function of its own, which kernels share. That suits a large piece that does much work in a call.
    """

    def decorate(emit: Emit) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            if not separate:
                return _emitted(emit, context, builder, signature, values)
            context.add_linking_libs([library := _separately(emit, signature)])
            function = cgutils.get_or_insert_function(builder.module, _function_type(signature), library.name)
            return builder.call(function, values)

        @functools.wraps(emit)
        def typed(_: Any, *kinds: Any) -> Any:
            return returns(*map(types.unliteral, kinds)), generate

        callable_in_kernels = intrinsic(typed)
        callable_in_kernels.emit = emit
        return callable_in_kernels

    return decorate
