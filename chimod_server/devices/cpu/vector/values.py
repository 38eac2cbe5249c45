"""Scalars and vectors, whose operators emit LLVM instructions."""

from collections.abc import Callable, Iterable
from typing import Any

from llvmlite import ir
from numba.core import cgutils

I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F16, F32, F64 = ir.HalfType(), ir.FloatType(), ir.DoubleType()


def bits_of(kind: Any) -> int:
    return {F16: 16, F32: 32, F64: 64}.get(kind) or int(kind.width)


def suffix_of(kind: Any) -> str:
    if isinstance(kind, ir.VectorType):
        return f"v{kind.count}{suffix_of(kind.element)}"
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
        return self.made(
            self.builder.extract_element(self.ir, index.ir if isinstance(index, Value) else I32(index))
        )

    def to(self, kind: Any) -> Value:
        """The same number in another type. Integers are signed, but for truth values."""
        if kind == self.kind:
            return self
        wider = bits_of(kind) > bits_of(self.kind)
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
        lanes = self.lanes * bits_of(self.kind) // bits_of(kind)
        return self.made(self.builder.bitcast(self.ir, ir.VectorType(kind, lanes) if lanes else kind))

    def mask_bits(self) -> Value:
        """A vector of truth values as an integer, with lane 0 in its lowest bit."""
        packed = self.builder.bitcast(self.ir, ir.IntType(self.lanes))
        return self.made(self.builder.zext(packed, I64))

    def call(self, name: str, *others: Any) -> Value:
        """One of LLVM's element-wise intrinsics, such as sqrt, rint, ctpop, fma or fmuladd."""
        operands = (self.matched(other)[1] for other in others)
        return called(f"llvm.{name}.{suffix_of(self.ir.type)}", self, self, *operands)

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
    return intrinsic_call(like.builder, name, like.ir.type, [operand.ir for operand in operands])


def intrinsic_call(builder: Any, name: str, result: Any, operands: list[Any]) -> Value:
    signature = ir.FunctionType(result, [operand.type for operand in operands])
    return Value(
        builder, builder.call(cgutils.get_or_insert_function(builder.module, signature, name), operands)
    )
