"""Choosing rows of a tile: first as a *mark* for each strip of rows, then as a list.

These are separate loops because a load waits for an earlier store whose address is slow to come.
"""

from typing import Any

from numba import types

from chimod_server.devices.cpu.lanes import LANES, append_lanes, expanded
from chimod_server.devices.cpu.vector import I32, I64, Buffer, Code, Value, Variable, vector_code
from chimod_server.modules.ml_kmeans.kernels.dense.records import BATCH, STRIP, UNSCANNED

TOGETHER = 4  # marks that are read before any is acted on


def _strip_of(row: Value) -> Value:
    return row >> STRIP.bit_length() - 1


def mark(marks: Buffer, row: Value, wanted: Value) -> Value:
    """Returns the mark: a bit for each row of the strip."""
    marks.store(_strip_of(row), (bits := wanted.mask_bits()).to(I32))
    return bits


def also_mark(marks: Buffer, row: Value, wanted: Value) -> None:
    marks.store(_strip_of(row), marks.load(_strip_of(row)) | wanted.mask_bits().to(I32))


def is_marked(bits: Value) -> Value:
    """A mark as a mask."""
    code = Code(bits.builder)
    return ~(code.constant(I32, 1, STRIP) << code.counting(STRIP) & bits.to(I32)).equals(0)


def listed(marks: Buffer, count: Value, step: Value, to: Buffer) -> Value:
    """List each marked row's number times `step`, and return how many there are.

    Each mark gains, above its bits, the number of picks before it.
    """
    code, strips = marks.code, _strip_of(count + STRIP - 1)
    picked = Variable(code.index(0))
    with code.loop(0, strips, TOGETHER) as first:
        some = [(first + i < strips).where(marks.load(first + i).to(I64), 0) for i in range(TOGETHER)]
        for i, bits in enumerate(some):
            marks.store(first + i, (picked.value << LANES | bits).to(I32))
            picked.value = append_lanes(to, picked.value, bits, (first + i) * STRIP * step, step, STRIP)
    to.store(picked.value, to.load(0).spread(BATCH))  # it is harmless to score the first row again
    return picked.value


@vector_code(types.int64, separate=True)
def chosen(code: Code, tile: Any, count: Value) -> Value:
    """List the rows of `tile.marked` in `tile.chosen`."""
    return listed(tile.marked, count, count.like(1), tile.chosen)


def strip_scores(scores: Buffer, tile: Any, group: Value, row: Value) -> Value:
    """A strip's items of `tile.firsts` or `tile.seconds`."""
    marked = tile.marks[group].load(_strip_of(row)).to(I64)
    return expanded(scores[group], marked >> LANES, marked, UNSCANNED)


@vector_code(types.int32)
def row_score(code: Code, scores: Buffer, tile: Any, group: Value, row: Value) -> Value:
    """The same for one row."""
    marked: Value = tile.marks[group].load(_strip_of(row)).to(I64)
    bit = code.index(1) << (row.to(I64) & STRIP - 1)
    score: Value = scores[group].load((marked >> LANES) + (marked & bit - 1).call("ctpop"))
    return (marked & bit).equals(0).where(score.like(UNSCANNED), score)
