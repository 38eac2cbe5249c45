"""FasterPAM's step, for 16 candidates at once: one look at each row prices a swap with every medoid.

A candidate has a lane to itself and adds the rows in order, so no sum depends on threads or vector width.
"""

import math
from typing import Any, NamedTuple

from chimod_server.devices.cpu.jit import kernel
from chimod_server.devices.cpu.vector import F64, I32, I64, Buffer, Code, Value, Variable, vector_code
from chimod_server.devices.cpu.vector_kernel import vector_kernel
from chimod_server.modules.ml_kmedoids.kernels.tiles import LANES
from clio_client.contract.blocks import Array


class Assignment(NamedTuple):
    """The rows' distances to some medoids. Arrays along the rows are padded to a multiple of 16."""

    medoids: Array  # (k,) int64: which candidates they are
    table: Array  # (k, rows): the distance from each medoid to each row
    weights: Array  # (rows,) float64, not padded
    nearest: Array  # (rows,) float64
    second: Array  # (rows,) float64: the distance to the second nearest medoid
    labels: Array  # (rows,) int32


def _meet(two: list[Variable], distances: Value, slot: Value) -> None:
    """`two` holds the least two distances so far, and the slot of the least."""
    first, second, labels = two
    second.value = second.value.min(first.value.max(distances))
    labels.value = (distances < first.value).where(slot.to(I32), labels.value)
    first.value = first.value.min(distances)


def _store(assignment: Any, at: Value, two: list[Variable]) -> None:
    for array, each in zip((assignment.nearest, assignment.second, assignment.labels), two, strict=True):
        array.store(at, each.value.to(array.kind))


def _rank_anew(code: Code, assignment: Any, at: Value) -> None:
    """Find the two nearest medoids of 16 rows."""
    far = code.constant(assignment.table.kind, math.inf, LANES)
    two = [Variable(far), Variable(far), Variable(code.constant(I32, 0, LANES))]
    with code.loop(0, assignment.table.shape[0]) as slot:
        _meet(two, assignment.table[slot].load(at, LANES), slot)
    _store(assignment, at, two)


@vector_kernel
def rank(code: Code, assignment: Any, start: Value, stop: Value) -> None:
    with code.loop(start, stop, LANES) as at:
        _rank_anew(code, assignment, at)


@vector_code()
def _swap(code: Code, assignment: Any, panel: Buffer, lane: Value, slot: Value) -> None:
    """Only rows that lose one of their two nearest medoids need to look at all the others."""
    last = assignment.weights.shape[0] - 1
    with code.loop(0, assignment.labels.shape[0], LANES) as at:
        new = panel.gather((code.counting(LANES).to(I64) + at).min(last) * LANES + lane)
        old = assignment.table[slot].load(at, LANES).to(F64)
        assignment.table[slot].store(at, new)
        two = [
            Variable(each.load(at, LANES))
            for each in (assignment.nearest, assignment.second, assignment.labels)
        ]
        with code.either((old <= two[1].value).mask_bits().equals(0)) as (none, some):
            with none:
                _meet(two, new.to(F64), slot)
                _store(assignment, at, two)
            with some:
                _rank_anew(code, assignment, at)


@vector_code()
def _price(code: Code, assignment: Any, panel: Buffer, prices: Buffer) -> None:
    """`prices[slot]` is what rows lose if that medoid goes. Three more lines sum up: what rows gain
    whichever goes, the least loss, and its slot.

    Gains and losses are summed apart, so that one huge distance cannot cancel away the rest.
    """
    k, zero = assignment.table.shape[0], code.constant(F64, 0, LANES)
    with code.loop(0, k) as slot:
        prices[slot].store(0, zero)
    gains = Variable(zero)
    with code.loop(0, assignment.weights.shape[0]) as row:
        distances = panel.load(row * LANES, LANES).to(F64)
        change = distances.min(assignment.second.load(row)) - assignment.nearest.load(row)
        weight, losses = assignment.weights.load(row), prices[assignment.labels.load(row)]
        gains.value = change.min(0).call("fma", weight * -1, gains.value)
        losses.store(0, change.max(0).call("fma", weight, losses.load(0, LANES)))
    least, slots = Variable(zero + math.inf), Variable(zero)
    with code.loop(0, k) as slot:
        price = prices[slot].load(0, LANES)
        slots.value = (price < least.value).where(slot.to(F64), slots.value)
        least.value = least.value.min(price)
    for place, each in enumerate((gains, least, slots)):
        prices[k + place].store(0, each.value)


@kernel
def best_swap(assignment: Assignment, panel: Array, prices: Array) -> tuple[int, int]:
    """The lane of the candidate to bring in, or -1, and the slot that it takes. `prices` is scratch."""
    _price(assignment, panel, prices)
    gains, losses, slots = prices[-3], prices[-2], prices[-1]
    rounding = (len(assignment.weights) + 2) * 2.0**-51  # a smaller saving may be none, and could cycle
    best, most = -1, 0.0
    for lane in range(LANES):
        if gains[lane] - losses[lane] > max(most, gains[lane] * rounding):
            best, most = lane, gains[lane] - losses[lane]
    return best, int(slots[best])


@kernel
def swap_eagerly(
    assignment: Assignment, tile: Array, first: int, most: int, prices: Array
) -> tuple[int, int]:
    """Make each panel's best swap until it has none, or `most` are made. Panels count from `first`.

    Returns the number of swaps, and the panel of the last.
    """
    swaps, last = 0, -1
    for number in range(len(tile)):
        while swaps < most:
            lane, slot = best_swap(assignment, tile[number], prices)
            if lane < 0:
                break
            swaps, last = swaps + 1, first + number
            assignment.medoids[slot] = last * LANES + lane
            _swap(assignment, tile[number], lane, slot)
    return swaps, last


@kernel
def loss(assignment: Assignment) -> float:
    total = 0.0
    for row in range(len(assignment.weights)):
        total += assignment.nearest[row] * assignment.weights[row]
    return total
