"""Order statistics of sixteen columns at once, a column in each lane, without moving any value.

A pass adds up the weight at or below a pivot, and notes the pivot's two neighbours. The answer's bracket
then closes on real values, so interpolation finds it in a handful of passes.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from chimod_server.devices.cpu.lanes import LANES
from chimod_server.devices.cpu.vector import F32, I32, I64, Buffer, Code, Value, Variable

PATIENCE = 12  # passes, after which every other pivot halves the bracket's bit patterns, which must end

# Yields each value and its weight, inside a run-time loop.
Entries = Callable[[], Iterator[tuple[Value, Value]]]


@contextmanager
def _while(code: Code, condition: Callable[[], Value]) -> Iterator[None]:
    test, body, done = (code.builder.append_basic_block() for _ in range(3))
    code.builder.branch(test)
    code.builder.position_at_end(test)
    code.builder.cbranch(condition().ir, body, done)
    code.builder.position_at_end(body)
    yield
    code.builder.branch(test)
    code.builder.position_at_end(done)


def any_lane(truths: Value) -> Value:
    return ~truths.mask_bits().equals(0)


class Bracket:
    """The weight `under` the `low` end falls short of the target; that `upto` the `high` end reaches it."""

    def __init__(self, target: Value, low: Value, high: Value, under: Value, upto: Value) -> None:
        self.target = target.to(under.kind).spread(LANES)
        self.low, self.high, self.under, self.upto = (Variable(v) for v in (low, high, under, upto))

    @property
    def open(self) -> Value:
        return self.low.value < self.high.value

    def narrow(self, weight: Value, before: Value, after: Value, plain: bool) -> None:
        reached = self.target <= weight
        self.high.value = reached.where(before.min(self.high.value), self.high.value)
        self.upto.value = reached.where(weight.min(self.upto.value), self.upto.value)
        self.low.value = reached.where(self.low.value, after.max(self.low.value))
        self.under.value = reached.where(self.under.value, weight.max(self.under.value))
        if plain:
            self.low.value = self.upto.value.equals(self.target).where(self.high.value, self.low.value)
            self.high.value = (
                (self.under.value + 1).equals(self.target).where(self.low.value, self.high.value)
            )

    def pivot(self, halving: Value) -> Value:
        low, high, under = self.low.value, self.high.value, self.under.value
        share = ((self.target - under).to(low.kind) - 0.5) / (self.upto.value - under).to(low.kind)
        return halving.where(_halfway(low, high), low + (high - low) * share)


def _halfway(low: Value, high: Value) -> Value:
    bits = I32 if low.kind == F32 else I64
    middle = ((abs(low).view(bits) + abs(high).view(bits)) >> 1).view(low.kind)
    return (high <= 0).where(middle * -1, (low < 0).where(low * 0, middle))


def search(
    code: Code, entries: Entries, pair: list[Bracket], base: Value, guess: Value, plain: bool, out: Buffer
) -> None:
    """Write to `out[i]` the least value at which the weight reaches the target of `pair[i]`.

    `base` is weight that lies below every pivot. `plain` says that every entry weighs one.
    """
    first, second = pair
    floor, ceiling = first.low.value, first.high.value
    wanted, passes = Variable(guess), Variable(code.index(0))
    with _while(code, lambda: any_lane(first.open | second.open)):
        low = first.open.where(first.low.value, second.low.value)
        high = first.open.where(first.high.value, second.high.value)
        pivot = (wanted.value < high).where(wanted.value.max(low), low)
        weight, before, after = Variable(base), Variable(floor), Variable(ceiling)
        for value, its_weight in entries():
            within = value <= pivot
            weight.value += within.where(its_weight, 0)
            before.value = within.where(value, floor).max(before.value)
            after.value = within.where(ceiling, value).min(after.value)
        for bracket in pair:
            bracket.narrow(weight.value, before.value, after.value, plain)
        passes.value += 1
        halving = ~(passes.value < PATIENCE) & (passes.value & 1).equals(0)
        wanted.value = first.open.where(first.pivot(halving), second.pivot(halving))
    for at, bracket in enumerate(pair):
        out[at].store(0, bracket.low.value)
