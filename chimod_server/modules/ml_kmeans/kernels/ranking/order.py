"""Choosing the least few of a row's scores or distances, and putting them in order."""

import math

from numba import types

from chimod_server.devices.cpu.jit import part
from chimod_server.devices.cpu.lanes import LANES
from chimod_server.devices.cpu.vector import F32, F64, I32, I64, Buffer, Code, Value, Variable, vector_code
from chimod_server.modules.ml_kmeans.kernels.error import UP
from chimod_server.numerics.distances import SIDE
from clio_client.contract.blocks import Array

NO_SCORE = 2**31 - 1  # above the bits of any float32 that is not negative, NaN included
MOST_COUNTED = 160  # up to this many, comparing every pair in vectors is quicker than a heap


def nth_least(code: Code, keys: Buffer, count: Value, n: Value) -> Value:
    """A limit that at least n of some int32 keys are within, and no more than n but for ties.

    `count` is a multiple of LANES, and no key is negative.
    """
    least, most = Variable(keys.load(0, LANES)), Variable(keys.load(0, LANES))
    with code.loop(LANES, count, LANES) as at:
        least.value = least.value.min(keys.load(at, LANES))
        most.value = most.value.max(keys.load(at, LANES))
    low = Variable(least.value.folded(Value.min))
    high = Variable(low.value)
    with code.when(~n.equals(1)):
        high.value = most.value.folded(Value.max)
        b = code.builder
        halving, done = b.append_basic_block(), b.append_basic_block()
        b.branch(halving)
        b.position_at_end(halving)
        middle, counts = low.value + (high.value - low.value >> 1), Variable(code.constant(I32, 0, LANES))
        with code.loop(0, count, LANES) as at:
            counts.value += (keys.load(at, LANES) <= middle).to(I32)
        within = code.index(counts.value.total())
        low.value = (within < n).where(middle + 1, low.value)
        high.value = (within < n).where(high.value, middle)
        b.cbranch(((low.value < high.value) & ~within.equals(n)).ir, halving, done)
        b.position_at_end(done)
    return high.value


@vector_code(types.float64)
def nth_distance(code: Code, distances: Buffer, count: Value, n: Value, keys: Buffer) -> Value:
    """At least the n-th least of some distances, but for what underflows in float32."""
    for at, live in code.padded_strips(count, LANES):
        rounded_up = (distances.load(at, LANES, live) * UP).to(F32)
        keys.store(at, live.where(rounded_up.view(I32), NO_SCORE))
    return nth_least(code, keys, (count + LANES - 1) / LANES * LANES, n).view(F32).to(distances.kind)


@vector_code(types.boolean)
def _place_by_counting(
    code: Code, distances: Buffer, labels: Buffer, count: Value, out_distances: Buffer, out_labels: Buffer
) -> Value:
    """Each one's place is the number that are nearer. Returns False, with the output spoilt, if two tie."""
    top, places, total = out_labels.shape[0], code.room(I64, 1, 2 * SIDE)[0], Variable(code.index(0))
    with code.loop(0, count, 2 * SIDE) as first:
        live = code.counting(2 * SIDE) < (count - first).to(I32)
        own = live.where(distances.load(first, 2 * SIDE, live), -math.inf)
        nearer = Variable(code.constant(I64, 0, 2 * SIDE))
        with code.loop(0, count) as other:
            nearer.value += (distances.load(other).to(F64) < own).to(I64)
        places.store(0, nearer.value)
        total.value += nearer.value.total()
        with code.loop(first, count.min(first + 2 * SIDE)) as at, code.when(places.load(at - first) < top):
            out_distances.store(places.load(at - first), distances.load(at))
            out_labels.store(places.load(at - first), labels.load(at))
    return total.value.equals(count * (count - 1) >> 1)


@part
def _sink(distances: Array, labels: Array, count: int, start: int, distance: float, label: int) -> None:
    """Put an entry at or below `start` in a heap whose root is the nearest."""
    at = start
    while 2 * at + 1 < count:
        child = 2 * at + 1
        if child + 1 < count and _before(
            distances[child + 1], labels[child + 1], distances[child], labels[child]
        ):
            child += 1
        if not _before(distances[child], labels[child], distance, label):
            break
        distances[at], labels[at], at = distances[child], labels[child], child
    distances[at], labels[at] = distance, label


@part
def _before(distance: float, label: int, other_distance: float, other_label: int) -> bool:
    return distance < other_distance or (distance == other_distance and label < other_label)


@part
def write_least(distances: Array, labels: Array, count: int, out_distances: Array, out_labels: Array) -> None:
    """Fill the output with the nearest of `count` entries, in order; the lower label wins a tie.

    The entries may be spoilt.
    """
    if count <= MOST_COUNTED and _place_by_counting(distances, labels, count, out_distances, out_labels):
        return
    for at in range(count // 2 - 1, -1, -1):
        _sink(distances, labels, count, at, distances[at], labels[at])
    for place in range(len(out_labels)):
        out_distances[place], out_labels[place] = distances[0], labels[0]
        last = count - place - 1
        _sink(distances, labels, last, 0, distances[last], labels[last])
