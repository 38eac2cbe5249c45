"""Distances that are sums over columns. Passing one to a kernel compiles the kernel for it."""

from typing import NamedTuple

from chimod_server.devices.cpu.vector import F64, I64, Value

FLOOR = 2.0**-500  # in a ratio, smaller values count as this, which keeps every divergence finite
LN2 = 0.6931471805599453
ROOT_HALF = 0x3FE6A09E667F3BCD  # the bits of sqrt(1/2)
LOG_BOUND = 1024  # above the logarithm of any float64


class _Ratio:
    """ln(x / c) from IEEE's basic operations, as libm's last bit differs from machine to machine.

    With x / c = m * 2**e and s = (m - 1) / (m + 1), the logarithm is e ln 2 + 2 s + `tail`.
    """

    def __init__(self, x: Value, c: Value) -> None:
        self.x, self.c = x, c = x.max(FLOOR), c.max(FLOOR)
        self.value = x / c
        bits = self.value.view(I64)
        exponent = ((bits + (2**62 - ROOT_HALF)) >> 52) - 1024
        m = (bits - (exponent << 52)).view(F64)
        self.near = exponent.equals(0)  # then x - c is exact, and the terms can be had without cancellation
        self.s = s = self.near.where(x - c, m - 1) / self.near.where(x + c, m + 1)
        square = s * s
        series = square * (2 / 21)
        for odd in range(19, 1, -2):
            series = (series + 2 / odd) * square
        self.tail = series * s
        self.log = exponent.to(F64) * LN2 + (s * 2 + self.tail)


class Divergence(NamedTuple):
    """`term` and `absent` define the distance: a column's share where the row has a value, and where not.

    The rest serve the filter. But for a constant of the row, a distance is the sum of `offset(c)` over all
    columns plus `step(x, entry(c))` over the row's own. The sum of `size(x)` scales the error of that.
    """

    def term(self, x: Value, c: Value) -> Value:
        raise NotImplementedError

    def absent(self, c: Value) -> Value:
        return abs(c)

    def offset(self, c: Value) -> Value:
        return self.absent(c)

    def size(self, x: Value) -> Value:
        return self.absent(x)

    def entry(self, c: Value) -> Value:
        return c

    def step(self, total: Value, x: Value, entry: Value) -> Value:
        return entry.call("fmuladd", x, total)


class Norm(Divergence):
    """The `root` of the distance obeys the triangle inequality."""

    def constant(self, size: Value) -> Value:
        """The row's, from the sum of its sizes."""
        return size * 0

    def root(self, total: Value) -> Value:
        return total


class Squares(Norm):
    def term(self, x: Value, c: Value) -> Value:
        return (x - c) * (x - c)

    def absent(self, c: Value) -> Value:
        return c * c

    def entry(self, c: Value) -> Value:
        return c * -2

    def constant(self, size: Value) -> Value:
        return size

    def root(self, total: Value) -> Value:
        return total.call("sqrt")


class Gaps(Norm):
    def term(self, x: Value, c: Value) -> Value:
        return abs(x - c)

    def step(self, total: Value, x: Value, entry: Value) -> Value:
        return total + (abs(entry - x) - abs(entry))


class KullbackLeibler(Divergence):
    def term(self, x: Value, c: Value) -> Value:
        r = _Ratio(x, c)
        return r.near.where(r.s * (r.x - r.c) + r.x * r.tail, r.x * r.log - (r.x - r.c))

    def size(self, x: Value) -> Value:
        return x * LOG_BOUND + FLOOR * 2.0**80  # the second part covers what FLOOR changes

    def entry(self, c: Value) -> Value:
        return _Ratio(c.like(1).spread(c.lanes), c).log


class ItakuraSaito(Divergence):
    def term(self, x: Value, c: Value) -> Value:
        r = _Ratio(x, c)
        return r.near.where(r.s * (r.x - r.c) / r.c - r.tail, r.value - 1 - r.log)

    def offset(self, c: Value) -> Value:
        return _Ratio(c, c.like(1).spread(c.lanes)).log

    def size(self, x: Value) -> Value:
        return x.like(LOG_BOUND).spread(x.lanes)

    def entry(self, c: Value) -> Value:
        return c.like(1) / c.max(FLOOR)
