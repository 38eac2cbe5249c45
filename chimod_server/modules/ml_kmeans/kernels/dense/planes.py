"""Bounds for rows that have none yet, from the planes that split the centroids into groups.

A row is at least as far from a centroid as their projections on any direction are from each other.
"""

import math
from typing import Any

from chimod_server.devices.cpu.lanes import LANES, REGISTER_LANES, totals_of
from chimod_server.devices.cpu.vector import F32, I32, Buffer, Code, Value, Variable, vector_code
from chimod_server.modules.ml_kmeans.kernels.dense.picks import mark
from chimod_server.modules.ml_kmeans.kernels.error import CEILING, FLOOR, ROUNDOFF

AHEAD = 4 * LANES  # rows whose bounds are on their way from memory


@vector_code(separate=True)
def first_bounds(code: Code, rows: Buffer, bounds: Any, planes: Any, tile: Any) -> None:
    """Make every row active, with the group on whose side of each plane it lies as its home."""
    count, dims, splits = rows.shape[0], rows.shape[1], planes.axes.shape[0]
    rounding = (dims + 32).to(F32) * (2.1 * ROUNDOFF)
    for row, live in code.padded_strips(count, LANES):
        mark(tile.active, row, live)
    for row, live in code.padded_strips(count, REGISTER_LANES):
        home = Variable(code.constant(I32, 0, REGISTER_LANES))
        with code.either(splits.equals(0)) as (without, with_planes):
            with without, code.loop(0, bounds.lower.shape[0]) as group:
                bounds.lower[group].store(row, code.constant(F32, 0, REGISTER_LANES), live)
            with with_planes:
                slack = _centre(rows, row, planes.origin, tile.centred) * rounding + FLOOR
                tile.sides[0].store(0, code.constant(F32, 0, REGISTER_LANES))
                with code.loop(0, splits) as split:
                    along = _products(tile.centred, planes.axes[split], dims)
                    low, high = (planes.groups[split].load(side) for side in (0, 1))
                    top, bottom = (planes.edges[split].load(side) for side in (0, 1))
                    both = tile.sides[low].load(0, REGISTER_LANES)
                    tile.sides[low].store(0, (along - top).max(both))
                    tile.sides[high].store(0, (bottom - along).max(both))
                    crosses = home.value.equals(low) & (bottom - along < along - top)
                    home.value = crosses.where(high, home.value)
                with code.loop(0, bounds.lower.shape[0]) as group:
                    gap = tile.sides[group].load(0, REGISTER_LANES).min(math.sqrt(CEILING))
                    bounds.lower[group].store(row, (gap * (rounding * -1 + 1) - slack).max(0), live)
                    bounds.lower[group].prefetch(row + AHEAD)
        tile.home.store(row, home.value)


def _centre(rows: Buffer, first: Value, origin: Buffer, out: Buffer) -> Value:
    """Write a register's worth of rows less the origin, as float32, and return their lengths."""
    code, lengths = rows.code, rows.code.room(F32, REGISTER_LANES, REGISTER_LANES)
    with code.loop(0, REGISTER_LANES) as i:
        row, squares = (
            rows[(first + i).min(rows.shape[0] - 1)],
            Variable(code.constant(F32, 0, REGISTER_LANES)),
        )
        for column, mask in code.masked_strips(rows.shape[1], REGISTER_LANES):
            rows[first + i + 2 * REGISTER_LANES].prefetch(column)
            gap = (row.load(column, REGISTER_LANES, mask) - origin.load(column, REGISTER_LANES, mask)).to(F32)
            squares.value = gap.call("fmuladd", gap, squares.value)
            out[column / REGISTER_LANES].store(i * REGISTER_LANES, gap)
        lengths[i].store(0, squares.value)
    return totals_of([lengths[i].load(0, REGISTER_LANES) for i in range(REGISTER_LANES)]).call("sqrt")


def _products(centred: Buffer, axis: Buffer, dims: Value) -> Value:
    code = centred.code
    totals = [Variable(code.constant(F32, 0, REGISTER_LANES)) for _ in range(REGISTER_LANES)]
    with code.loop(0, (dims + REGISTER_LANES - 1) / REGISTER_LANES) as piece:
        direction = axis.load(piece * REGISTER_LANES, REGISTER_LANES)
        for i, total in enumerate(totals):
            values = centred[piece].load(i * REGISTER_LANES, REGISTER_LANES)
            total.value = values.call("fmuladd", direction, total.value)
    return totals_of([total.value for total in totals])
