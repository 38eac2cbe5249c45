"""Exact nearest centroids for small blocks, by centroids that seldom serve more than one."""

import math
from typing import Any

import numpy as np

from chimod_server.devices.cpu.jit import frozen, kernel, part, typed_by
from chimod_server.devices.cpu.memory import aligned
from chimod_server.devices.cpu.team import Team, parallel_for, team_for
from chimod_server.devices.cpu.vector import (
    F64,
    I32,
    VECTOR_BYTES,
    Buffer,
    Code,
    Value,
    Variable,
    vector_code,
)
from chimod_server.modules.ml_kmeans import Metric, ranker_for
from chimod_server.numerics.distances import exact_distance, write_distances
from chimod_server.numerics.norms import Euclidean
from chimod_server.passes.shard import LONGEST_BLOCK
from chimod_server.passes.steps import Steps
from clio_client.contract.blocks import Array, Csr

# With more values in the centroids, a ranker's filters repay the time that it takes to make them.
MOST_UNFILTERED = 1 << 15
PANEL_BYTES = 2 * VECTOR_BYTES  # of one column
HEIGHT, TILE_ROWS = 4, 32  # that are measured together, and that a thread takes at a time
BYTE_SECONDS = 6e-12  # for one row and one byte of the centroids
# By the bytes of a type: its precision, and more than a distance can lose to underflow in it.
ROUNDING = {4: (2.0**-23, 2.0**-100), 8: (2.0**-52, 2.0**-1000)}
IN_DOUBT = -1


class Labeller:
    def __init__(self, metric: Metric, points: Array, dtype: np.dtype[Any], sparse: bool) -> None:
        centroids = points.astype(dtype)
        self.form, self._centroids = (dtype, sparse), frozen(metric.valid(centroids, centroids))
        self._ranker = None
        if sparse or centroids.size > MOST_UNFILTERED:
            self._ranker = ranker_for(metric, self._centroids, sparse)
        else:
            lanes = PANEL_BYTES // dtype.itemsize
            self._panels = aligned((-(-len(centroids) // lanes), centroids.shape[1], lanes), dtype)
            _fill(self._centroids, self._panels)

    def label(self, values: Array | Csr, labels: Array, distances: Array, threads: int) -> Steps[None]:
        rows = len(values)
        if self._ranker is None:
            team = team_for(rows * self._panels.nbytes * BYTE_SECONDS, threads)
            _label(team, Euclidean(), frozen(values), self._centroids, self._panels, labels, distances)
            yield None
            return
        size = len(values.data) / rows if isinstance(values, Csr) else values.shape[1]
        step = 1 + int(LONGEST_BLOCK * threads / self._ranker.seconds(1, size, 1))
        for start in range(0, rows, step):
            some = slice(start, start + step)
            self._ranker.rank(values[some], 1, labels[some], distances[some], threads)
            yield None


@kernel
def _fill(centroids: Array, panels: Array) -> None:
    """A lane for each centroid. Those that are left over lie infinitely far away."""
    for number in range(len(panels)):
        for column in range(panels.shape[1]):
            for lane in range(panels.shape[2]):
                at = number * panels.shape[2] + lane
                panels[number, column, lane] = centroids[at, column] if at < len(centroids) else math.inf


@vector_code()
def _estimate(code: Code, rows: Buffer, panels: Buffer, labels: Buffer) -> None:
    """Work in the rows' own type. A row whose two nearest are within the rounding of that is IN_DOUBT."""
    lanes, dims, count = PANEL_BYTES // rows.item_bytes, rows.shape[1], rows.shape[0]
    epsilon, underflow = ROUNDING[rows.item_bytes]
    stretch = (dims + 4).to(F64) * (2 * epsilon) + 1

    def each(kind: Any, first: float) -> list[Variable]:
        return [Variable(code.constant(kind, first, lanes)) for _ in range(HEIGHT)]

    with code.loop(0, count, HEIGHT) as at:
        picks = [(at + i).min(count - 1) for i in range(HEIGHT)]
        least, second, firsts = each(rows.kind, math.inf), each(rows.kind, math.inf), each(I32, 0)
        with code.loop(0, panels.shape[0]) as number:
            totals, some, panel = each(rows.kind, 0), [rows[pick] for pick in picks], panels[number]
            with code.loop(0, dims) as column:
                values = panel.load(column * lanes, lanes)
                for row, total in zip(some, totals, strict=True):
                    total.value = Euclidean().add_term(total.value, values - row.load(column))
            for total, best, next_best, first in zip(totals, least, second, firsts, strict=True):
                first.value = (total.value < best.value).where((number * lanes).to(I32), first.value)
                next_best.value = next_best.value.min(best.value.max(total.value))
                best.value = best.value.min(total.value)
        for pick, best, next_best, first in zip(picks, least, second, firsts, strict=True):
            limit = (best.value.folded(Value.min).to(F64) * stretch + underflow).to(rows.kind)
            near = best.value <= limit
            rivals = near.mask_bits().call("ctpop") + (next_best.value <= limit).mask_bits()
            label = near.where(first.value + code.counting(lanes), 0).total()
            labels.store(pick, rivals.equals(1).where(label, IN_DOUBT))


_measure = vector_code()(write_distances)


@part
def _exact_label(norm: Any, row: Array, centroids: Array) -> int:
    label, least = 0, math.inf
    for at in range(len(centroids)):
        distance = exact_distance(norm, row, centroids[at])
        if distance < least:
            label, least = at, distance
    return label


@typed_by(lambda team, norm, rows, *_: rows.itemsize)
@kernel
def _label(
    team: Team, norm: Any, rows: Array, centroids: Array, panels: Array, labels: Array, distances: Array
) -> None:
    for start in parallel_for(team, len(rows), TILE_ROWS):
        some, found = rows[start : start + TILE_ROWS], labels[start:]
        _estimate(some, panels, found)
        for at in range(len(some)):
            if found[at] == IN_DOUBT:
                found[at] = _exact_label(norm, some[at], centroids)
        _measure(norm, some, centroids, found, distances[start:])
