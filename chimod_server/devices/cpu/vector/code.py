"""Memory, variables and control flow in vector code."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from chimod_server.devices.cpu.vector.target import VECTOR_BYTES
from chimod_server.devices.cpu.vector.values import I8, I32, I64, Value, bits_of, intrinsic_call, suffix_of


class Buffer:
    """An array whose last axis is contiguous. `buffer[i]` moves along the first axis; nothing is checked."""

    def __init__(self, code: Code, pointer: Any, kind: Any, shape: list[Value], strides: list[Value]) -> None:
        self.code, self.pointer, self.kind, self.shape, self.strides = code, pointer, kind, shape, strides

    @property
    def item_bytes(self) -> int:
        return bits_of(self.kind) // 8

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
        return intrinsic_call(b, f"llvm.masked.load.{suffix_of(vector)}.p0", vector, operands)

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
                intrinsic_call(b, f"llvm.masked.store.{suffix_of(value.ir.type)}.p0", ir.VoidType(), operands)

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
            intrinsic_call(b, "llvm.prefetch.p0", ir.VoidType(), [address, I32(0), I32(3), I32(1)])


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
        pointer, item = cgutils.alloca_once(self.builder, kind, rows * columns), bits_of(kind) // 8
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

    @contextmanager
    def while_(self, going: Variable) -> Iterator[None]:
        b = self.builder
        test, body, after = (b.append_basic_block() for _ in range(3))
        b.branch(test)
        b.position_at_end(test)
        b.cbranch(going.value.ir, body, after)
        b.position_at_end(body)
        yield
        b.branch(test)
        b.position_at_end(after)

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
