"""Vector code that moves values between lanes. With AVX-512 some of it is one instruction."""

from collections.abc import Callable
from functools import reduce
from itertools import repeat
from operator import add

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from chimod_server.devices.cpu.memory import LINE
from chimod_server.devices.cpu.vector import (
    F64,
    HAS_AVX2,
    HAS_BYTE_PRODUCTS,
    I1,
    I8,
    I16,
    I32,
    I64,
    VECTOR_BYTES,
    Buffer,
    Code,
    Value,
    Variable,
    called,
)
from clio_client.contract.blocks import Array

LANES = 16  # 32-bit items in a cache line, and so in one vector with AVX-512
WIDE_LANES = 8  # the same for 64-bit items
REGISTER_LANES = VECTOR_BYTES // 4  # those in one of this machine's registers
FULL_WIDTH = REGISTER_LANES == LANES
# Up to this length, permuting a whole table beats fetching an item for each lane.
PERMUTED_ITEMS = 256 if FULL_WIDTH else 64

_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little").astype(np.int8)

Bundle = tuple[Value, ...]


def fold_each(bundles: list[Bundle], combine: Callable[[Bundle, Bundle], Bundle]) -> Bundle:
    """Fold the lanes of each of 2**n bundles of vectors, into lane i of the answer for bundle i.

    Neighbouring lanes meet first. Each step packs two bundles into one, so few shuffles are wasted, and the
    first steps stay within blocks of 16 bytes, where shuffles are cheapest.
    """

    def packed(picks: list[list[int]]) -> list[Bundle]:
        return [
            combine(*(tuple(map(Value.shuffled, left, repeat(half), right)) for half in picks))
            for left, right in zip(bundles[::2], bundles[1::2] or bundles, strict=True)
        ]

    count, lanes = len(bundles), bundles[0][0].lanes
    block = min(lanes, 2 if bundles[0][0].kind in (F64, I64) else 4)
    evens = [
        at + side + i for at in range(0, lanes, block) for side in (0, lanes) for i in range(0, block, 2)
    ]
    for _ in range(block.bit_length() - 1):
        bundles = packed([evens, [lane + 1 for lane in evens]])
    for _ in range((lanes // block).bit_length() - 1):
        both = range(bundles[0][0].lanes * min(len(bundles), 2))
        bundles = packed([[lane for lane in both if lane // block % 2 == odd] for odd in (0, 1)])
    return tuple(joined(list(each)).shuffled(range(count)) for each in zip(*bundles, strict=True))


def folds_of(vectors: list[Value], combine: Callable[[Value, Value], Value]) -> Value:
    """Lane i combines the lanes of vector i."""
    return fold_each([(vector,) for vector in vectors], lambda a, b: (combine(a[0], b[0]),))[0]


def totals_of(vectors: list[Value]) -> Value:
    """Lane i is the sum of the lanes of vector i."""
    return folds_of(vectors, add)


def registers_of(vector: Value) -> list[Value]:
    """A vector of 32-bit items, a register at a time."""
    return [vector.shuffled(range(at, at + REGISTER_LANES)) for at in range(0, vector.lanes, REGISTER_LANES)]


def in_lanes(values: list[Value]) -> Value:
    """Scalars as one vector."""
    b, vector = values[0].builder, ir.VectorType(values[0].kind, len(values))(None)
    for lane, value in enumerate(values):
        vector = b.insert_element(vector, value.ir, I32(lane))
    return Value(b, vector)


def gathered(items: Buffer, places: list[Value]) -> Value:
    return in_lanes([items.load(place) for place in places])


def scatter(items: Buffer, places: list[Value], values: Value) -> None:
    for lane, place in enumerate(places):
        items.store(place, values.lane(lane))


def transposed(square: list[Value]) -> list[Value]:
    """If the vectors have more lanes than there are vectors, each square along them is transposed."""
    side, lanes = len(square), square[0].lanes
    for step in (1 << bit for bit in range(side.bit_length() - 1)):
        low = [i - step + lanes if i & step else i for i in range(lanes)]
        halves = low, [i + step for i in low]
        square = [square[i & ~step].shuffled(halves[bool(i & step)], square[i | step]) for i in range(side)]
    return square


def joined(vectors: list[Value]) -> Value:
    """2**n vectors end to end."""
    if len(vectors) == 1:
        return vectors[0]
    low, high = joined(vectors[: len(vectors) // 2]), joined(vectors[len(vectors) // 2 :])
    return low.shuffled(range(2 * low.lanes), high)


def columns_of(pieces: list[Value]) -> list[Value]:
    """From a few neighbouring values of each of many rows, a vector for each column with a lane a row."""
    side = pieces[0].lanes
    return transposed([joined(pieces[i::side]) for i in range(side)])


def append_lanes(to: Buffer, at: Value, bits: Value, first: Value, step: Value, lanes: int = LANES) -> Value:
    """Write `first + lane * step` for each lane whose bit is set, from `at` on; return where that ends.

    The items after them, up to `lanes` in all, are spoilt.
    """
    code = to.code
    if FULL_WIDTH:
        numbers = code.counting(LANES) * step.to(I32) + first.to(I32)
        to.store(at, called("llvm.x86.avx512.mask.compress.v16i32", numbers, numbers, numbers, _mask(bits)))
        return at + bits.call("ctpop")
    places = _table(code, "places", np.argsort(1 - _BITS, axis=1, kind="stable"))
    for lane in range(0, lanes, 8):
        byte = bits >> lane & 255
        to.store(at, (places.load(byte * 8, 8).to(I32) + lane) * step.to(I32) + first.to(I32))
        at += byte.call("ctpop")
    return at


def looked_up(table: Buffer, places: Value) -> Value:
    """`table[places]`, for whole registers of places and a multiple of LANES 32-bit items."""
    code = table.code
    found = Variable(code.constant(table.kind, 0, places.lanes))
    with code.either(table.shape[0] <= PERMUTED_ITEMS) as (short, long):
        with short, code.loop(0, table.shape[0], REGISTER_LANES) as at:
            some = table.load(at, REGISTER_LANES).view(I32)
            items = joined([_permuted(some, each) for each in registers_of(places)]).view(table.kind)
            found.value = (places < at.to(I32)).where(found.value, items)
        with long:
            found.value = table.gather(places)
    return found.value


def short_products(left: Value, right: Value) -> Value:
    """In each int32 lane, the sum of the products of its two int16. LLVM makes it pmaddwd or vpdpwssd."""
    products = left.view(I16).to(I32) * right.view(I16).to(I32)
    return products.shuffled(range(0, products.lanes, 2)) + products.shuffled(range(1, products.lanes, 2))


def byte_products(total: Value, pairs: list[tuple[Value, Value]]) -> Value:
    """Add to each int32 lane the products of its four bytes in each (unsigned, signed) pair. It needs AVX2.

    Without VNNI the products first meet in int16, so there may be two pairs at most, of 7-bit numbers.
    """
    lanes = REGISTER_LANES if HAS_BYTE_PRODUCTS else 8
    if total.lanes > lanes:
        return joined(
            [
                byte_products(total.shuffled(half), [(u.shuffled(half), s.shuffled(half)) for u, s in pairs])
                for half in (range(lanes), range(lanes, 2 * lanes))
            ]
        )
    if HAS_BYTE_PRODUCTS:
        for pair in pairs:
            total = called(f"llvm.x86.avx512.vpdpbusd.{8 * VECTOR_BYTES}", total, total, *pair)
        return total
    like = total.view(I16)
    shorts = reduce(
        add, (called("llvm.x86.avx2.pmadd.ub.sw", like, u.view(I8), s.view(I8)) for u, s in pairs)
    )
    return total + called("llvm.x86.avx2.pmadd.wd", total, shorts, shorts.like(1).spread(shorts.lanes))


def _mask(bits: Value) -> Value:
    return bits.made(bits.builder.bitcast(bits.to(ir.IntType(LANES)).ir, ir.VectorType(I1, LANES)))


def _permuted(items: Value, places: Value) -> Value:
    """A register of int32. Only the low bits of each place count."""
    if FULL_WIDTH:
        return called("llvm.x86.avx512.permvar.si.512", items, items, places)
    if HAS_AVX2:
        return called("llvm.x86.avx2.permd", items, items, places)
    b, result, places = items.builder, items.ir, places & items.lanes - 1
    for lane in range(items.lanes):
        result = b.insert_element(result, b.extract_element(items.ir, places.lane(lane).ir), I32(lane))
    return items.made(result)


def _table(code: Code, name: str, items: Array) -> Buffer:
    b, content = code.builder, cgutils.make_bytearray(items.astype(np.int8).tobytes())
    table = b.module.globals.get(name) or cgutils.global_constant(b.module, name, content)
    table.align = LINE
    return Buffer(code, b.bitcast(table, I8.as_pointer()), I8, [], [code.index(1)])
