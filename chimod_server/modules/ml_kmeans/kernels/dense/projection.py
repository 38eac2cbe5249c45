"""Rows that lie near a subspace are quantized as their coordinates in it, which makes each score far shorter.

What a vector has outside the subspace is its *tail*. docs/numerics.md derives what that adds to the error.
"""

from typing import Any

import numpy as np

from chimod_server.devices.cpu.lanes import LANES, REGISTER_LANES, gathered, scatter, totals_of
from chimod_server.devices.cpu.vector import F32, Buffer, Value, Variable
from chimod_server.modules.ml_kmeans.kernels.dense.quantizers import QUANTIZED_RANGE, origin_of
from chimod_server.modules.ml_kmeans.kernels.dense.records import NORM, RESIDUAL, TAIL
from chimod_server.modules.ml_kmeans.kernels.error import FLOOR, ROUNDOFF
from clio_client.contract.blocks import Array

FEWEST_TRIED, MOST_AXES = 8, 48
MOST_DIMS = 4096  # with more, the search would take too long a turn
SAMPLE = 144  # points that the axes are found from
SAVING = 3  # there are at least so many columns, and so many points, for each axis
PROBES = 15  # points whose nearest neighbours are found
# The most that a squared tail may be of the squared distance to those. Wider rows gain more, and allow more.
TAIL_SHARE, TAIL_SHARE_A_COLUMN = 0.06, 1.5e-4
HOPELESS_SHARE = 0.01  # of the points' squared lengths; tails that are longer never get short enough
ROUNDS = 2  # of power iteration
CHUNK = 64  # columns whose products are added up apart, which keeps the rounding small
NO_AXES = np.empty((0, 0), np.float32)


@np.errstate(invalid="ignore", divide="ignore")  # nothing may be left to find an axis in
def principal_axes(points: Array, most: int) -> Array:
    """(dims, axes) float32: a few orthonormal directions that hold nearly all of the points, or NO_AXES.

    It uses `einsum` because the threads of a BLAS would go on spinning on the cores that the fit needs.
    """
    sample = points[:: -(-len(points) // SAMPLE)]
    most = min(most, MOST_AXES, min(sample.shape) // SAVING)
    if most < FEWEST_TRIED or sample.shape[1] > MOST_DIMS or not np.abs(sample).max() < QUANTIZED_RANGE[1]:
        return NO_AXES
    left, axes = sample.astype(np.float64) - origin_of(points), np.empty((0, sample.shape[1]))
    tails = np.einsum("ij,ij->i", left, left)
    gaps = np.zeros((min(PROBES, len(left)), len(left)))  # squared distances along the axes so far
    np.fill_diagonal(gaps, np.inf)
    share = min(TAIL_SHARE, TAIL_SHARE_A_COLUMN * left.shape[1])
    hopeless = HOPELESS_SHARE * tails.sum()
    while not tails.mean() < share * np.median(gaps.min(axis=1)):
        axis = left[tails.argmax()]
        for _ in range(ROUNDS):
            axis = _unit(np.einsum("i,ij->j", np.einsum("ij,j->i", left, _unit(axis)), left))
        axis = _unit(axis - np.einsum("i,ij->j", np.einsum("ij,j->i", axes, axis), axes))
        along = np.einsum("ij,j->i", left, axis)
        # No later axis will hold more than this one.
        if not (along**2).sum() * (most - len(axes)) > max(tails.sum() - hopeless, 0):
            return NO_AXES
        axes = np.vstack([axes, axis])
        left -= along[:, None] * axis
        tails -= along**2
        gaps += (along[: len(gaps), None] - along) ** 2
    return np.ascontiguousarray(axes.T, np.float32)


def _unit(vector: Array) -> Array:
    unit: Array = vector / np.sqrt((vector**2).sum())
    return unit


class Projection:
    """Some vectors' coordinates along the axes, in vector code."""

    def __init__(self, vectors: list[Buffer], origin: Buffer, axes: Buffer, ahead: list[Buffer]) -> None:
        code, (dims, count) = origin.code, axes.shape
        centred, room = code.room(F32, len(vectors), CHUNK), code.room(F32, len(vectors), MOST_AXES)
        squares = [Variable(code.constant(F32, 0, REGISTER_LANES)) for _ in vectors]
        self.coordinates = [room[i] for i in range(len(vectors))]
        with code.loop(0, dims, CHUNK) as first:
            columns = (dims - first).min(CHUNK)
            for at, live in code.padded_strips(columns, REGISTER_LANES):
                zero = origin.load(first + at, REGISTER_LANES, live)
                for i, vector in enumerate(vectors):
                    ahead[i].prefetch(first + at)
                    centred[i].store(
                        at, gap := (vector.load(first + at, REGISTER_LANES, live) - zero).to(F32)
                    )
                    squares[i].value = gap.call("fmuladd", gap, squares[i].value)
            for axis, live in code.padded_strips(count, LANES):
                totals = [Variable(code.constant(F32, 0, LANES)) for _ in vectors]
                with code.loop(0, columns) as column:
                    steps = axes[first + column].load(axis, LANES, live)
                    for i, total in enumerate(totals):
                        total.value = steps.call("fmuladd", centred[i].load(column), total.value)
                for total, out in zip(totals, self.coordinates, strict=True):
                    out.store(axis, first.equals(0).where(total.value, total.value + out.load(axis, LANES)))
        self._norms = totals_of([each.value for each in squares])
        self._rounding = count.to(F32).call("sqrt") * (dims / CHUNK + CHUNK + 8).to(F32) * (1.02 * ROUNDOFF)

    def restore(self, quantized: Any, places: list[Value], length_error: Value) -> None:
        """Once the coordinates are quantized, give them the whole vectors' lengths, and note the tails."""
        scales, norms = quantized.scales, self._norms
        tails = (norms - gathered(scales[NORM], places)).max(0) + norms * (
            length_error + self._rounding
        ) * 2.1
        scatter(scales[TAIL], places, tails.call("sqrt") * 1.01 + FLOOR)
        scatter(
            scales[RESIDUAL], places, gathered(scales[RESIDUAL], places) + norms.call("sqrt") * self._rounding
        )
        scatter(scales[NORM], places, norms)
        for lane, place in enumerate(places):
            quantized.words[place].store(NORM, norms.lane(lane))
