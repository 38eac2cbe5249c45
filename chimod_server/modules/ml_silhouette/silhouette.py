"""The silhouette: as many queries as memory holds at a time, each against all the rows, in order."""

import math
from typing import Any

import numpy as np

from chimod_server.devices.cpu.jit import frozen
from chimod_server.devices.cpu.memory import aligned
from chimod_server.modules.ml_kmeans import measuring_type
from chimod_server.modules.ml_silhouette.pairs import (
    EVERY_TILE,
    Labelled,
    add_tiles,
    write_scores,
)
from chimod_server.numerics.csr_view import csr_view, row_size
from chimod_server.numerics.pair_distances import FORMULAS, SIDE
from chimod_server.numerics.sampling import Sample
from chimod_server.numerics.superaccumulator import cost_of
from chimod_server.passes.rows import Rows
from chimod_server.passes.sequential import as_array, take
from chimod_server.passes.shard import LONGEST_BLOCK
from chimod_server.passes.source import RowsInfo
from chimod_server.passes.steps import Steps
from clio_client.contract.blocks import Array, Block, Csr
from clio_client.contract.results import Event
from clio_client.contract.silhouette import SilhouetteParams

STAGE = "silhouette"
TILE_ROWS, TILE_BYTES = 256, 1 << 20  # the most, unless the tile is a single panel
CHUNK_TILES = 4  # of the rows that are read at a time
LEAST_BATCH_BYTES, MOST_BATCH_BYTES = 4 << 20, 1 << 30
PAIR_SECONDS, TERM_SECONDS = 1e-9, 8e-11
SAMPLED_ROW_BYTES = 160  # to draw it


def _row_bytes(info: RowsInfo) -> int:
    """A row that has been taken, and what taking it uses."""
    value = 2 * info.dtype.itemsize + (0 if info.nonzeros is None else 32)
    return math.ceil(row_size(info) * value) + 64


def _tile(info: RowsInfo) -> int:
    fitting = int(TILE_BYTES / max(row_size(info), 1) / info.dtype.itemsize)
    return max(SIDE, min(TILE_ROWS, fitting // SIDE * SIDE))


def _query_bytes(info: RowsInfo, k: int) -> int:
    return _row_bytes(info) + 8 * k


def _panel_bytes(info: RowsInfo) -> int:
    return 8 * SIDE * (info.dims + 1)


def _least_batch(info: RowsInfo, k: int) -> int:
    return max(SIDE, LEAST_BATCH_BYTES // _query_bytes(info, k))


def least_memory(info: RowsInfo, k: int, sample: int | None) -> int:
    batch = min(_least_batch(info, k), info.rows + SIDE) * _query_bytes(info, k)
    chunk = min(CHUNK_TILES * _tile(info), info.rows) * _row_bytes(info)
    drawing = sample * SAMPLED_ROW_BYTES if sample and sample < info.rows else 0
    return batch + 2 * chunk + _panel_bytes(info) + drawing


def silhouette(rows: Rows, params: SilhouetteParams, masses: Array) -> Steps[tuple[float, int]]:
    """The mean score, and the number of rows that it is the mean of. `masses` are the clusters' weights."""
    info, budget = rows.info, rows.resources.budget
    positions, shares = yield from _queries(rows, params)
    each, least = _query_bytes(info, len(masses)), _least_batch(info, len(masses))
    more = max(0, min(len(positions) - least, min(budget.spare // 2, MOST_BATCH_BYTES) // each))
    helpers = min(rows.resources.threads - 1, budget.spare // 2 // _panel_bytes(info))
    extra = more * each + helpers * _panel_bytes(info)
    if not budget.take(extra):
        more = helpers = extra = 0
    try:
        scorer, total, weight = _Scorer(rows, params, masses, 1 + helpers), 0, 0
        for done in range(0, len(positions), least + more):
            yield Event(done, 0, stage=STAGE, total=len(positions))
            batch = slice(done, done + least + more)
            scores, weights = yield from scorer.scores(positions[batch])
            # Exact sums, since the batches vary with the memory.
            block = Block(scores, weights if shares is None else shares[batch])
            total += cost_of(block, np.maximum(scores, 0)) - cost_of(block, np.maximum(-scores, 0))
            weight += cost_of(block, np.ones(len(scores)))
        return total / weight, len(positions)
    finally:
        budget.give(extra)


def _queries(rows: Rows, params: SilhouetteParams) -> Steps[tuple[range | Array, Array | None]]:
    """The positions of the rows to score and, if they are a sample, the weight that each stands for."""
    if params.sample is None or params.sample >= rows.info.rows:
        return range(rows.info.rows), None
    times, positions, weights = (yield from rows.run(Sample(params.seed, params.sample))).T
    order = np.flatnonzero(weights)[np.argsort(positions[weights > 0])]
    shares = np.ones(len(order)) if rows.info.weights is None else np.maximum(weights, 1 / times[-1])[order]
    return positions[order].astype(np.int64), shares


class _Scorer:
    def __init__(self, rows: Rows, params: SilhouetteParams, masses: Array, threads: int) -> None:
        assert params.labels is not None
        info = rows.info
        self._rows, self._labels, self._masses = rows, params.labels, masses
        self._formula, self._tile = FORMULAS[params.metric], _tile(info)
        self._pair_seconds = PAIR_SECONDS + row_size(info) * TERM_SECONDS
        self._team = rows.resources.team(info.rows**2 * self._pair_seconds, threads)
        dtype = measuring_type(info) if info.nonzeros is None else np.float64
        self._panels = aligned((self._team.size, info.dims + 1, SIDE), dtype)

    def scores(self, positions: range | Array) -> Steps[tuple[Array, Array]]:
        """The scores and the weights of these rows."""
        queries, count = (yield from self._labelled(positions)), self._rows.info.rows
        sums = aligned((len(queries.labels) // SIDE, len(self._masses), SIDE), np.float64)
        if isinstance(positions, range):
            yield from self._add_rows(queries, range(positions.start), sums)
            yield from self._add_each_other(queries, sums)
            yield from self._add_rows(queries, range(positions.stop, count), sums)
        else:
            yield from self._add_rows(queries, range(count), sums)
        scores = np.empty(queries.size)
        write_scores(sums, queries.labels, queries.weights, self._masses, scores)
        return scores, queries.weights[: queries.size]

    def _add_rows(self, queries: Labelled, positions: range, sums: Array) -> Steps[None]:
        tiles, chunk = range(-(-queries.size // self._tile)), CHUNK_TILES * self._tile
        for start in range(0, len(positions), chunk):
            rows = yield from self._labelled(positions[start : start + chunk])
            yield from self._add(queries, rows, tiles, EVERY_TILE, sums)

    def _add_each_other(self, queries: Labelled, sums: Array) -> Steps[None]:
        """Each distance is worked out once. Diagonal by diagonal, every tile meets the others in order."""
        last = (queries.size - 1) // self._tile
        for diagonal in range(2 * last + 1):
            yield from self._add(
                queries, queries, range(max(0, diagonal - last), diagonal // 2 + 1), diagonal, sums
            )

    def _add(
        self, queries: Labelled, rows: Labelled, tiles: range, diagonal: int, sums: Array
    ) -> Steps[None]:
        team, tile = self._team, self._tile
        seconds = tile * (rows.size if diagonal == EVERY_TILE else tile) * self._pair_seconds
        step = team.size * max(1, int(LONGEST_BLOCK / seconds))
        for first in tiles[::step]:
            last = min(first + step, tiles.stop)
            add_tiles(team, queries, rows, first, last, tile, diagonal, self._formula, self._panels, sums)
            yield None

    def _labelled(self, positions: range | Array) -> Steps[Labelled]:
        block = yield from take(self._rows, positions)
        count = len(block)
        labels, weights = np.zeros(count + -count % SIDE, np.int32), np.zeros(count + -count % SIDE)
        labels[:count] = self._labels[as_array(positions)]
        weights[:count] = 1 if block.weights is None else block.weights
        values: Any = csr_view(block.values) if isinstance(block.values, Csr) else frozen(block.values)
        return Labelled(values, labels, weights, count)
