"""An order of the centroids in which each group is compact, from halving along the widest direction."""

import math
from typing import Any

import numpy as np

from chimod_server.devices.cpu.jit import frozen
from chimod_server.devices.cpu.lanes import LANES, WIDE_LANES
from chimod_server.devices.cpu.vector import F32, F64, I32, I64, Buffer, Code, Value, Variable
from chimod_server.devices.cpu.vector_kernel import vector_kernel
from chimod_server.modules.ml_kmeans.kernels.dense.quantizers import origin_of
from chimod_server.modules.ml_kmeans.kernels.dense.records import Planes
from chimod_server.modules.ml_kmeans.kernels.error import DOWN
from clio_client.contract.blocks import Array

LEAST_GROUPS, COLUMNS_A_GROUP = 3, 32  # planes pay from so many groups, and one more for so many columns
SKETCH_DIMS = 64  # wider points are summed down to this many columns
SAMPLE = 64  # points that a direction is found from
ROUNDS = 3  # of power iteration


def grouped(points: Array, width: int) -> tuple[Array, Planes]:
    """The order, and the planes between its groups if they are enough to be of use."""
    (k, dims), groups = points.shape, -(-len(points) // width)
    order, levels = np.arange(k, dtype=np.int32), (groups - 1).bit_length()
    splits = groups - 1 if groups >= LEAST_GROUPS + dims // COLUMNS_A_GROUP else 0
    planes = Planes(
        origin=origin_of(points) if splits else np.empty(0, points.dtype),
        axes=np.zeros((splits, -(-dims // LANES) * LANES), np.float32),
        groups=np.empty((splits, 2), np.int32),
        edges=np.empty((splits, 2), np.float32),
    )
    if groups > 1:
        sketch = np.zeros((k + 2, min(SKETCH_DIMS, -(-dims // WIDE_LANES) * WIDE_LANES)))
        axes, keys = np.empty((1 << levels, sketch.shape[1])), np.empty(k)
        for level in range(levels + 1):
            _split(frozen(points), sketch, order, 1 << level, width, axes, keys, planes)
            order = order[keys.argsort()] if level < levels else order
    return order, planes


@vector_kernel
def _split(
    code: Code,
    points: Buffer,
    sketch: Buffer,
    order: Buffer,
    parts: Value,
    width: Value,
    axes: Buffer,
    keys: Buffer,
    out: Any,
) -> None:
    """Keys that keep each part of `order` together, and sort it along its own widest direction.

    That direction goes in `axes[parts + part]`. Once there are `parts` enough, write the planes instead.
    """
    k, groups = points.shape[0], (points.shape[0] + width - 1) / width

    def slot(part: Value, of: Value) -> Value:
        return (part * groups / of * width).min(k)

    with code.when(parts.equals(1)), code.loop(0, k) as index:
        _sketch(code, points[index], sketch[index])
    with code.when(parts < groups), code.loop(0, parts) as part:
        start, stop = slot(part, parts), slot(part + 1, parts)
        _project(sketch, order.after(start), stop - start, part, axes[parts + part], keys.after(start))
    split = Variable(code.index(0))
    with code.when(~(parts < groups) & ~out.axes.shape[0].equals(0)), code.loop(1, parts) as node:
        level = node.like(1) << (node.to(F64).view(I64) >> 52) - 1023
        start, middle, stop = (slot((node - level) * 2 + i, level * 2) for i in range(3))
        with code.when((start < middle) & (middle < stop)):
            axis = out.axes[split.value]
            _unsketch(axes[node], points.shape[1], axis)
            for side, (first, last, sign) in enumerate([(start, middle, 1), (middle, stop, -1)]):
                edge = Variable(code.constant(F64, -math.inf))
                with code.loop(first, last) as i:
                    edge.value = (_along(points[order.load(i)], out.origin, axis) * sign).max(edge.value)
                out.edges[split.value].store(side, (edge.value * sign).to(F32))
                out.groups[split.value].store(side, (first / width).to(I32))
            split.value += 1


def _along(point: Buffer, origin: Buffer, axis: Buffer) -> Value:
    total = Variable(point.code.constant(F64, 0, WIDE_LANES))
    for at, mask in point.code.masked_strips(point.shape[0], WIDE_LANES):
        value, zero, step = (each.load(at, WIDE_LANES, mask).to(F64) for each in (point, origin, axis))
        total.value += (value - zero) * step
    return total.value.total()


def _unsketch(axis: Buffer, dims: Value, out: Buffer) -> None:
    """The same direction in the points' own columns, of length one at most."""
    code, columns = axis.code, axis.shape[0].min(dims)
    squares = Variable(code.constant(F64, 1e-300))
    with code.loop(0, columns) as column:
        count = (column + 1) * dims / columns - column * dims / columns
        squares.value += axis.load(column) * axis.load(column) * count.to(F64)
    with code.loop(0, columns) as column:
        value = (axis.load(column) / squares.value.call("sqrt") * DOWN).to(F32)
        with code.loop(column * dims / columns, (column + 1) * dims / columns) as source:
            out.store(source, value)


def _sketch(code: Code, point: Buffer, out: Buffer) -> None:
    dims, columns = point.shape[0], out.shape[0].min(point.shape[0])
    with code.loop(0, columns) as column:
        total = Variable(code.constant(F64, 0))
        with code.loop(column * dims / columns, (column + 1) * dims / columns) as source:
            total.value += point.load(source).to(F64)
        out.store(column, total.value)


def _project(sketch: Buffer, members: Buffer, count: Value, part: Value, axis: Buffer, keys: Buffer) -> None:
    """The last two rows of `sketch` are scratch space."""
    code, dims = sketch.code, sketch.shape[1]
    mean, turned = (sketch[sketch.shape[0] - i] for i in (1, 2))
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
