"""An order of the centroids in which each group is compact, from halving along the widest direction."""

import numpy as np
from numba import types

from chimod_server.devices.cpu.jit import frozen, kernel
from chimod_server.devices.cpu.lanes import WIDE_LANES
from chimod_server.devices.cpu.vector import F64, Buffer, Code, Value, Variable, vector_code
from clio_client.contract.blocks import Array

SKETCH_DIMS = 64  # wider points are summed down to this many columns
SAMPLE = 64  # points that a direction is found from
ROUNDS = 3  # of power iteration


def neighbours_together(points: Array, width: int) -> Array:
    k, groups = len(points), -(-len(points) // width)
    order = np.arange(k, dtype=np.int32)
    if groups > 1:
        sketch = np.zeros((k + 3, min(SKETCH_DIMS, -(-points.shape[1] // WIDE_LANES) * WIDE_LANES)))
        keys = np.empty(k)
        for level in range((groups - 1).bit_length()):
            _rank(frozen(points), sketch, order, 1 << level, groups, width, keys)
            order = order[keys.argsort()]
    return order


@kernel
def _rank(
    points: Array, sketch: Array, order: Array, parts: int, groups: int, width: int, keys: Array
) -> None:
    """Keys that keep each part of `order` together, and sort it along its own widest direction."""
    if parts == 1:
        for index in range(len(points)):
            _sketch(points[index], sketch[index])
    for part in range(parts):
        start, stop = part * groups // parts * width, min((part + 1) * groups // parts * width, len(points))
        _project(sketch, order[start:stop], part, keys[start:stop])


@vector_code()
def _sketch(code: Code, point: Buffer, out: Buffer) -> None:
    dims, columns = point.shape[0], out.shape[0].min(point.shape[0])
    with code.loop(0, columns) as column:
        total = Variable(code.constant(F64, 0))
        with code.loop(column * dims / columns, (column + 1) * dims / columns) as source:
            total.value += point.load(source).to(F64)
        out.store(column, total.value)


@vector_code(types.void)
def _project(code: Code, sketch: Buffer, members: Buffer, part: Value, keys: Buffer) -> None:
    """The last three rows of `sketch` are scratch space."""
    count, dims = members.shape[0], sketch.shape[1]
    mean, axis, turned = (sketch[sketch.shape[0] - i] for i in (1, 2, 3))
    sampled, zero = count.min(SAMPLE), code.constant(F64, 0, WIDE_LANES)

    def sample(i: Value) -> Buffer:
        return sketch[members.load(i * count / sampled)]

    def along(point: Buffer, direction: Buffer) -> Value:
        total = Variable(zero)
        with code.loop(0, dims, WIDE_LANES) as at:
            total.value += (point.load(at, WIDE_LANES) - mean.load(at, WIDE_LANES)) * direction.load(
                at, WIDE_LANES
            )
        return total.value.total()

    with code.loop(0, dims, WIDE_LANES) as at:
        total = Variable(zero)
        with code.loop(0, sampled) as i:
            total.value += sample(i).load(at, WIDE_LANES)
        mean.store(at, total.value / sampled.to(F64))
        axis.store(at, zero)
    with code.loop(0, ROUNDS + 1) as done:
        with code.loop(0, dims, WIDE_LANES) as at:
            turned.store(at, zero)
        with code.loop(0, sampled) as i:
            # The first round has no axis yet, and adds each point on the side where the sum so far lies.
            point = sample(i)
            side = (~(along(point, turned) < 0)).where(code.constant(F64, 1), -1)
            weight = done.equals(0).where(side, along(point, axis))
            with code.loop(0, dims, WIDE_LANES) as at:
                turned.store(
                    at,
                    turned.load(at, WIDE_LANES)
                    + (point.load(at, WIDE_LANES) - mean.load(at, WIDE_LANES)) * weight,
                )
        peak = Variable(zero + 1e-300)
        with code.loop(0, dims, WIDE_LANES) as at:
            peak.value = abs(turned.load(at, WIDE_LANES)).max(peak.value)
        with code.loop(0, dims, WIDE_LANES) as at:
            axis.store(at, turned.load(at, WIDE_LANES) / peak.value.folded(Value.max))
    longest = Variable(code.constant(F64, 1e-300))
    with code.loop(0, count) as i:
        keys.store(i, key := along(sketch[members.load(i)], axis))
        longest.value = abs(key).max(longest.value)
    with code.loop(0, count) as i:
        keys.store(i, keys.load(i) / longest.value + (part * 4).to(F64))
