"""Vector code for Numba kernels, written as Python expressions that emit portable LLVM IR.

A function under `@vector_code` runs once, at compile time. Python loops and lists in it are unrolled, which
is how a tile comes to live in registers; `code.loop`, `code.strips` and `code.when` happen at run time.
Arithmetic is strict IEEE: nothing is fused or reordered unless it says so.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from chimod_server.devices.cpu.compiler import Library
from chimod_server.devices.cpu.references import Reference

I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F16, F32, F64 = ir.HalfType(), ir.FloatType(), ir.DoubleType()

_FEATURES = (get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES).split(",")
REGISTERS, VECTOR_BYTES = (32, 64) if "+avx512bw" in _FEATURES else (16, 32)  # Arm's 32 of 16 pair up
HAS_AVX2 = "+avx2" in _FEATURES
HAS_HALF_FLOATS = "+f16c" in _FEATURES
HAS_BYTE_PRODUCTS = "+avx512vnni" in _FEATURES or "+avxvnni" in _FEATURES


def _bits(kind: Any) -> int:
    return {F16: 16, F32: 32, F64: 64}.get(kind) or int(kind.width)


def _suffix(kind: Any) -> str:
    if isinstance(kind, ir.VectorType):
        return f"v{kind.count}{_suffix(kind.element)}"
    return str(kind.intrinsic_name)


def _arithmetic(on_floats: str, on_ints: str) -> Callable[[Value, Any], Value]:
    def apply(self: Value, other: Any) -> Value:
        left, right = self.matched(other)
        return self.made(getattr(self.builder, on_floats if self.is_float else on_ints)(left.ir, right.ir))

    return apply


def _comparison(symbol: str) -> Callable[[Value, Any], Value]:
    def apply(self: Value, other: Any) -> Value:
        left, right = self.matched(other)
        compare = self.builder.fcmp_ordered if self.is_float else self.builder.icmp_signed
        return self.made(compare(symbol, left.ir, right.ir))

    return apply


class Value:
    """A scalar or a vector. A scalar or a Python number spreads over the lanes of the other operand."""

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder, self.ir = builder, value
        self.lanes: int = getattr(value.type, "count", 0)  # 0: a scalar
        self.kind = value.type.element if self.lanes else value.type
        self.is_float = self.kind in (F16, F32, F64)
        self.all_set: Value | None = None  # of a mask, if that is known without looking at its lanes

    __add__ = _arithmetic("fadd", "add")
    __sub__ = _arithmetic("fsub", "sub")
    __mul__ = _arithmetic("fmul", "mul")
    __truediv__ = _arithmetic("fdiv", "sdiv")
    __and__ = _arithmetic("", "and_")
    __or__ = _arithmetic("", "or_")
    __xor__ = _arithmetic("", "xor")
    __lshift__ = _arithmetic("", "shl")
    __rshift__ = _arithmetic("", "lshr")
    __lt__ = _comparison("<")
    __le__ = _comparison("<=")
    equals = _comparison("==")

    def __invert__(self) -> Value:
        return self.made(self.builder.not_(self.ir))

    def __abs__(self) -> Value:
        return self.call("fabs")

    def made(self, value: Any) -> Value:
        return Value(self.builder, value)

    def like(self, number: float) -> Value:
        """A scalar constant of the same type."""
        return self.made(self.kind(number))

    def matched(self, other: Any) -> tuple[Value, Value]:
        if not isinstance(other, Value):
            other = self.like(other)
        lanes = max(self.lanes, other.lanes)
        return self.spread(lanes), other.spread(lanes)

    def spread(self, lanes: int) -> Value:
        if self.lanes == lanes:
            return self
        single = self.builder.insert_element(ir.VectorType(self.kind, 1)(None), self.ir, I32(0))
        return self.made(single).shuffled([0] * lanes)

    def shuffled(self, picks: Iterable[int], other: Value | None = None) -> Value:
        """Lanes picked from this vector followed by `other`."""
        order = list(picks)
        mask = ir.VectorType(I32, len(order))(order)
        return self.made(self.builder.shuffle_vector(self.ir, (other or self).ir, mask))

    def lane(self, index: Value | int) -> Value:
        return self.made(self.builder.extract_element(self.ir, Code(self.builder).index(index).ir))

    def to(self, kind: Any) -> Value:
        """The same number in another type. Integers are signed, but for truth values."""
        if kind == self.kind:
            return self
        wider = _bits(kind) > _bits(self.kind)
        if kind in (F32, F64):
            name = ("fpext" if wider else "fptrunc") if self.is_float else "sitofp"
        elif self.is_float:
            name = "fptosi"
        else:
            name = ("zext" if self.kind == I1 else "sext") if wider else "trunc"
        target = ir.VectorType(kind, self.lanes) if self.lanes else kind
        return self.made(getattr(self.builder, name)(self.ir, target))

    def view(self, kind: Any) -> Value:
        """The same bits as another type."""
        lanes = self.lanes * _bits(self.kind) // _bits(kind)
        return self.made(self.builder.bitcast(self.ir, ir.VectorType(kind, lanes) if lanes else kind))

    def mask_bits(self) -> Value:
        """A vector of truth values as an integer, with lane 0 in its lowest bit."""
        packed = self.builder.bitcast(self.ir, ir.IntType(self.lanes))
        return self.made(self.builder.zext(packed, I64))

    def call(self, name: str, *others: Any) -> Value:
        """One of LLVM's element-wise intrinsics, such as sqrt, rint, ctpop, fma or fmuladd."""
        operands = (self.matched(other)[1] for other in others)
        return called(f"llvm.{name}.{_suffix(self.ir.type)}", self, self, *operands)

    def where(self, yes: Value, no: Any) -> Value:
        yes, no = yes.spread(max(self.lanes, yes.lanes)).matched(no)
        return self.made(self.builder.select(self.ir, yes.ir, no.ir))

    def min(self, other: Value | float) -> Value:
        return (self < other).where(self, other)

    def max(self, other: Any) -> Value:
        left, right = self.matched(other)
        return (right < left).where(left, right)

    def folded(self, combine: Callable[[Value, Value], Value]) -> Value:
        """All the lanes as one scalar, combined in pairs."""
        if self.lanes == 1:
            return self.lane(0)
        half = self.lanes // 2
        return combine(self.shuffled(range(half)), self.shuffled(range(half, self.lanes))).folded(combine)

    def total(self) -> Value:
        return self.folded(Value.__add__)


def called(name: str, like: Value, *operands: Value) -> Value:
    """The result of an LLVM intrinsic, which has the type of `like`."""
    return _call(like.builder, name, like.ir.type, [operand.ir for operand in operands])


def _call(builder: Any, name: str, result: Any, operands: list[Any]) -> Value:
    signature = ir.FunctionType(result, [operand.type for operand in operands])
    return Value(
        builder, builder.call(cgutils.get_or_insert_function(builder.module, signature, name), operands)
    )


class Buffer:
    """An array whose last axis is contiguous. `buffer[i]` moves along the first axis; nothing is checked."""

    def __init__(self, code: Code, pointer: Any, kind: Any, shape: list[Value], strides: list[Value]) -> None:
        self.code, self.pointer, self.kind, self.shape, self.strides = code, pointer, kind, shape, strides

    @property
    def item_bytes(self) -> int:
        return _bits(self.kind) // 8

    def after(self, index: Any) -> Buffer:
        """Like `array[index:]`, though the shape is left as it was."""
        return Buffer(self.code, self[index].pointer, self.kind, self.shape, self.strides)

    def __getitem__(self, index: Any) -> Buffer:
        b, offset = self.code.builder, self.strides[0] * self.code.index(index)
        moved = b.bitcast(b.gep(b.bitcast(self.pointer, I8.as_pointer()), [offset.ir]), self.pointer.type)
        return Buffer(self.code, moved, self.kind, self.shape[1:], self.strides[1:])

    def bytes_on(self, nbytes: Value) -> Buffer:
        """`self[i]`, given i times the stride."""
        return Buffer(
            self.code, self.pointer, self.kind, self.shape, [self.code.index(1), *self.strides[1:]]
        )[nbytes]

    def _address(self, at: Any, lanes: int) -> Any:
        b, kind = self.code.builder, ir.VectorType(self.kind, lanes) if lanes else self.kind
        return b.bitcast(b.gep(self.pointer, [self.code.index(at).ir]), kind.as_pointer())

    def load(self, at: Any, lanes: int = 0, only: Value | None = None) -> Value:
        """`lanes` neighbouring items. Those left out by the mask `only` are not read, and come as zero."""
        b, address = self.code.builder, self._address(at, lanes)
        if only is None:
            return Value(b, b.load(address, align=self.item_bytes))
        vector = ir.VectorType(self.kind, lanes)
        operands = [address, I32(self.item_bytes), only.ir, vector(None)]
        return _call(b, f"llvm.masked.load.{_suffix(vector)}.p0", vector, operands)

    def store(self, at: Any, value: Value, only: Value | None = None) -> None:
        b = self.code.builder
        address = b.bitcast(self._address(at, 0), value.ir.type.as_pointer())
        if only is None:
            b.store(value.ir, address, align=self.item_bytes)
            return
        # Before AVX-512 a masked store is slow even when it leaves nothing out.
        unmasked = only.all_set or only.mask_bits().equals(2**only.lanes - 1)
        with self.code.either(unmasked & (VECTOR_BYTES < 64)) as (whole, some):
            with whole:
                self.store(at, value)
            with some:
                operands = [value.ir, address, I32(self.item_bytes), only.ir]
                _call(b, f"llvm.masked.store.{_suffix(value.ir.type)}.p0", ir.VoidType(), operands)

    def gather(self, places: Value) -> Value:
        b, vector = self.code.builder, ir.VectorType(self.kind, places.lanes)(None)
        for lane in range(places.lanes):
            vector = b.insert_element(vector, self.load(places.lane(lane)).ir, I32(lane))
        return Value(b, vector)

    def prefetch(self, at: Value, items: int = 1) -> None:
        """Any address will do, even one outside the array."""
        b = self.code.builder
        for line in range(0, items, 64 // self.item_bytes):
            address = b.bitcast(self._address(at + line, 0), I8.as_pointer())
            _call(b, "llvm.prefetch.p0", ir.VoidType(), [address, I32(0), I32(3), I32(1)])


class Variable:
    """A value that changes inside a run-time loop."""

    def __init__(self, first: Value) -> None:
        self._builder, self._slot = first.builder, cgutils.alloca_once(first.builder, first.ir.type)
        self.value = first

    @property
    def value(self) -> Value:
        return Value(self._builder, self._builder.load(self._slot))

    @value.setter
    def value(self, new: Value) -> None:
        self._builder.store(new.ir, self._slot)


class Code:
    def __init__(self, builder: Any) -> None:
        self.builder = builder

    def constant(self, kind: Any, number: float, lanes: int = 0) -> Value:
        return Value(self.builder, kind(number)).spread(lanes)

    def index(self, number: Value | int) -> Value:
        return number.to(I64) if isinstance(number, Value) else self.constant(I64, number)

    def counting(self, lanes: int) -> Value:
        """0, 1, 2, ... as int32."""
        return Value(self.builder, ir.VectorType(I32, lanes)(list(range(lanes))))

    def tuple_of(self, *values: Value) -> Value:
        """The result of code that returns a `types.UniTuple`."""
        return Value(self.builder, cgutils.pack_array(self.builder, [value.ir for value in values]))

    def room(self, kind: Any, rows: int, columns: int) -> Buffer:
        """A small array on the stack."""
        pointer, item = cgutils.alloca_once(self.builder, kind, rows * columns), _bits(kind) // 8
        pointer.align = 64
        shape, strides = ([self.index(n) for n in each] for each in ((rows, columns), (columns * item, item)))
        return Buffer(self, pointer, kind, shape, strides)

    @contextmanager
    def loop(self, start: Value | int, stop: Value | int, step: int = 1) -> Iterator[Value]:
        bounds = self.index(start).ir, self.index(stop).ir, I64(step)
        with cgutils.for_range_slice(self.builder, *bounds) as (at, _):
            yield Value(self.builder, at)
            body = self.builder.block
        # These loops are shaped by hand; unrolling them again would only cost compile time.
        module, hints = self.builder.module, ("llvm.loop.unroll.disable", "llvm.loop.isvectorized")
        name = ir.MDValue(module, [], name=str(len(module.metadata)))
        flags = module.add_metadata([hints[0]]), module.add_metadata([hints[1], I32(1)])
        name.operands = (name, *flags)
        body.terminator.set_metadata("llvm.loop", name)

    def strips(self, count: Value, lanes: int) -> Iterator[tuple[Value, int]]:
        """Cover `count` items with whole vectors and then single lanes: yields (at, lanes) for each loop."""
        whole = count & -lanes
        with self.loop(0, whole, lanes) as at:
            yield at, lanes
        with self.loop(whole, count) as at:
            yield at, 1

    def masked_strips(self, count: Value, lanes: int) -> Iterator[tuple[Value, Value | None]]:
        """Cover `count` items with whole vectors and one partial one: yields (at, mask) for each."""
        whole = count & -lanes
        with self.loop(0, whole, lanes) as at:
            yield at, None
        with self.when(whole < count):
            yield whole, self.counting(lanes) < (count - whole).to(I32)

    def padded_strips(self, count: Value, lanes: int) -> Iterator[tuple[Value, Value]]:
        """The same as one loop, for a long body: every vector has a mask."""
        with self.loop(0, count, lanes) as at:
            mask = self.counting(lanes) < (count - at).to(I32)
            mask.all_set = at + lanes <= count
            yield at, mask

    @contextmanager
    def set_bits(self, bits: Value) -> Iterator[Value]:
        """A loop over the places of the bits that are set, from the lowest."""
        left = Variable(bits)
        with self.loop(0, bits.call("ctpop")):
            yield (~left.value & left.value - 1).call("ctpop")
            left.value &= left.value - 1

    def assume(self, condition: Value) -> None:
        """That a loop runs at least once, say: its test for none would keep what follows from fusing."""
        self.builder.assume(condition.ir)

    def when(self, condition: Value) -> Any:
        return self.builder.if_then(condition.ir)

    def either(self, condition: Value) -> Any:
        return self.builder.if_else(condition.ir)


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
