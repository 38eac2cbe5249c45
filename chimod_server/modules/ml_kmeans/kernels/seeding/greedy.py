"""The steps of greedy k-means++. docs/algorithms.md describes the method."""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import types

from chimod_server.devices.cpu.jit import kernel
from chimod_server.devices.cpu.lanes import WIDE_LANES
from chimod_server.devices.cpu.memory import aligned
from chimod_server.devices.cpu.vector import F64, I64, Buffer, Code, Value, Variable, vector_code
from chimod_server.modules.ml_kmeans.kernels.seeding.panels import PANEL_BYTES, table, try_picks, units
from clio_client.contract.blocks import Array

FEW, MANY = 7, 14  # candidates: they fill one float64 panel or two
GAINS = 16  # item j + 1 is candidate j's
TILE_BYTES = 1 << 18
FINISHED = -1


class Contest(NamedTuple):
    """The newest centre, in lane 0 of each panel, and the candidates for the next."""

    panels: Array
    limits: Array  # (panels, centres + 1): no lane can improve on a row this near to its owner
    squares: Array  # scratch
    margins: Array  # (2,): the factor and the allowance that make `limits` safe from rounding


def new_contest(dims: int, dtype: np.dtype[Any], trials: int, centres: int) -> Contest:
    lanes, floats = PANEL_BYTES // dtype.itemsize, np.finfo(dtype)
    panels = max(1, -(-trials // (lanes - 1)))
    return Contest(
        aligned((panels, dims, lanes), dtype),
        np.empty((panels, centres + 1), dtype),
        np.empty((centres, panels * lanes), dtype),
        np.array([(1 - 4 * (dims + 4) * float(floats.eps)) / 4, float(floats.tiny) * 2**22]),
    )


def tile_rows(row_bytes: int) -> int:
    return min(max(TILE_BYTES // row_bytes, 64), 2048)


@kernel
def arrange(centres: Array, candidates: Array, contest: Contest) -> int:
    """Fill in the contest, and return how many of its panels are in use.

    A point that is twice as far from a row's centre as the row is cannot be nearer to the row.
    """
    lanes = contest.panels.shape[2]
    panels = contest.panels[: max(1, -(-len(candidates) // (lanes - 1)))]
    for panel in range(len(panels)):
        for lane in range(lanes):
            number = panel * (lanes - 1) + lane - 1
            point = candidates[number] if lane and number < len(candidates) else centres[-1]
            for column in range(len(point)):
                panels[panel, column, lane] = point[column]
    table(centres, panels, contest.squares)
    for panel in range(len(panels)):
        contest.limits[panel, 0] = -1  # owners count from 1; 0 is not known
        for centre in range(len(centres)):
            least = np.inf
            for lane in range(lanes):
                least = min(least, contest.squares[centre, panel * lanes + lane])
            contest.limits[panel, centre + 1] = least * contest.margins[0] - contest.margins[1]
    return len(panels)


@kernel
def try_rows(
    rows: Array,
    weights: Array,
    contest: Contest,
    panels: int,
    label: int,
    scale: float,
    nearest: Array,
    owner: Array,
    picks: Array,
    gains: Array,
) -> None:
    """Take the newest centre, `label`, into `nearest` and `owner`, and add up the candidates' gains."""
    for start in range(0, len(rows), len(picks)):
        for number in range(panels):
            limits, panel, count = contest.limits[number], contest.panels[number], np.uint64(0)
            for row in range(np.uint64(start), np.uint64(min(start + len(picks), len(rows)))):
                picks[count] = row
                count += np.uint64(nearest[row] > limits[np.uint32(owner[row])])
            mine = gains[number * (panel.shape[1] - 1) :]
            try_picks(rows, weights, picks, count, panel, label, scale, nearest, owner, mine)


@vector_code(types.float64)
def _weigh(code: Code, nearest: Buffer, weights: Buffer, scale: Value, running: Buffer) -> Value:
    total, peak = Variable(code.constant(I64, 0)), Variable(code.constant(F64, 0, WIDE_LANES))
    for row, lanes in code.strips(nearest.shape[0], WIDE_LANES):
        mass = Variable(nearest.load(row, lanes).to(F64))
        with code.when(~weights.shape[0].equals(0)):
            mass.value *= weights.load(row, lanes)
        peak.value = peak.value.max(mass.value if lanes == WIDE_LANES else mass.value.lane(0))
        sums, zeros = units(mass.value, scale), code.constant(I64, 0, lanes)
        for shift in (1 << bit for bit in range(lanes.bit_length() - 1)):
            sums += zeros.shuffled(range(lanes - shift, 2 * lanes - shift), sums)
        running.store(row, sums + total.value)
        total.value += sums.lane(lanes - 1)
    return peak.value.folded(Value.max)


@kernel
def weigh(nearest: Array, weights: Array, scale: float, running: Array) -> float:
    """Write the running total of units, and return the peak."""
    peak: float = _weigh(nearest, weights, scale, running)
    return peak


@kernel
def scale_for(peak: float, rows: int) -> float:
    """The finest at which a row's units fit 52 bits and their total 62."""
    room = min(52, 62 - math.frexp(float(rows))[1])
    return math.ldexp(1.0, min(room - math.frexp(peak)[1], 1023)) if peak else 0.0


@kernel
def decide(total: int, gains: Array, scale: float, next_scale: float, count: int) -> tuple[int, int]:
    """After a trial: the candidate that becomes a centre or -1, and how many to draw next or FINISHED."""
    if scale * 256 < next_scale:
        return -1, 0  # the units were too coarse to go by
    if not total:
        return -1, FINISHED
    best, gain = -1, 0
    for candidate in range(len(gains)):
        if gains[candidate] > gain + (gain >> 18):  # a tie goes to the first, whatever the rounding
            best, gain = candidate, gains[candidate]
    if gain > total // 2:
        return best, 0  # the running totals do not know of the winner yet, and it changes them too much
    # While centres still find whole clusters, missing one is costly. Past 400 centres, 2 + ln k exceeds FEW.
    return best, FEW if 0 < gain < total // (2 * count) and count < 400 else MANY
