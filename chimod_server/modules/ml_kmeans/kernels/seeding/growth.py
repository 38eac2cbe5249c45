"""The loop of `seeding.plus_plus`, compiled, for rows that are one block."""

import math
from typing import Any, NamedTuple

import numpy as np

from chimod_server.devices.cpu.jit import kernel, part
from chimod_server.devices.cpu.team import Team, parallel_for
from chimod_server.modules.ml_kmeans.kernels.seeding.greedy import (
    FINISHED,
    GAINS,
    MANY,
    Contest,
    arrange,
    decide,
    new_contest,
    scale_for,
    tile_rows,
    try_rows,
    weigh,
)
from chimod_server.modules.ml_kmeans.kernels.seeding.sides import copy_row
from chimod_server.numerics.random import derived, draw_targets
from clio_client.contract.blocks import Array

ROW_BYTES = 20  # the most that a `Growth` holds for each row
GAP = 1024  # items between two threads' scratch space


class Growth(NamedTuple):
    centres: Array
    candidates: Array
    contest: Contest
    nearest: Array
    owner: Array
    running: Array  # starts again in each tile
    totals: Array  # an item a tile
    peaks: Array
    targets: Array
    gains: Array  # a row for each thread
    picks: Array
    tile: int


def new_growth(rows: Array, k: int, dtype: np.dtype[Any], threads: int) -> Growth:
    """`dtype` is the measuring type."""
    (n, dims), gap = rows.shape, GAP * (threads > 1)
    tile = min(tile_rows(dims * rows.itemsize), n // (4 * threads) + 64)
    return Growth(
        centres=np.empty((k, dims), rows.dtype),
        candidates=np.empty((MANY, dims), rows.dtype),
        contest=new_contest(dims, dtype, MANY, k),
        nearest=np.full(n, math.inf, dtype),
        owner=np.zeros(n, np.int32),
        running=np.empty(n, np.int64),
        totals=np.empty(-(-n // tile), np.int64),
        peaks=np.empty(-(-n // tile)),
        targets=np.empty(MANY, np.int64),
        gains=np.zeros((threads, GAINS + gap), np.int64),
        picks=np.empty((threads, tile + gap), np.int32),
        tile=tile,
    )


@kernel
def grow(
    team: Team,
    rows: Array,
    weights: Array,
    seed: int,
    goal: int,
    at: tuple[int, int, int, float],
    room: Growth,
) -> tuple[int, int, int, float]:
    """Until there are `goal` centres. `at` is the step, how many centres and candidates, and the scale."""
    step, count, drawn, scale = at
    gains, taken = room.gains[0], 0
    while count < goal and drawn != FINISHED:
        step += 1
        panels = (
            arrange(room.centres[:count], room.candidates[:drawn], room.contest)
            if drawn or taken < count
            else 0
        )
        taken, total, peak = count, 0, 0.0
        _trial(team, rows, weights, panels, count, scale, room)
        for tile in range(len(room.totals)):
            total, peak = total + room.totals[tile], max(peak, room.peaks[tile])
        next_scale = scale_for(peak, len(rows))
        best, drawn = decide(total, gains[1 : drawn + 1], scale, next_scale, count)
        scale = next_scale
        for item in range(GAINS):
            gains[item] = 0
        if best >= 0:
            copy_row(room.candidates[best], room.centres[count])
            count += 1
        draw_targets(derived(seed, step), total, room.targets)
        for candidate in range(drawn):
            copy_row(rows[_located(room.targets[candidate], room)], room.candidates[candidate])
    return step, count, drawn, scale


@part
def _trial(
    team: Team, rows: Array, weights: Array, panels: int, label: int, scale: float, room: Growth
) -> None:
    picks, gains = room.picks[team.thread][: room.tile], room.gains[team.thread]
    for start in parallel_for(team, len(rows), room.tile):
        some, tile = slice(start, start + room.tile), start // room.tile
        nearest, running = room.nearest[some], room.running[some]
        try_rows(
            rows[some],
            weights[some],
            room.contest,
            panels,
            label,
            scale,
            nearest,
            room.owner[some],
            picks,
            gains,
        )
        room.peaks[tile], room.totals[tile] = weigh(nearest, weights[some], scale, running), running[-1]
    for thread in range(1, 0 if team.call else team.size):
        for item in range(GAINS):
            gains[item] += room.gains[thread, item]
            room.gains[thread, item] = 0


@part
def _located(target: int, room: Growth) -> int:
    """The first row whose running total exceeds the target."""
    tile = 0
    while room.totals[tile] <= target:
        target, tile = target - room.totals[tile], tile + 1
    low, high = tile * room.tile, min((tile + 1) * room.tile, len(room.running)) - 1
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if room.running[middle] > target else (middle + 1, high)
    return low
