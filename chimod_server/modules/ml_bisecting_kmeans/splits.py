"""Finding where to split some leaves: several trials on each one's rows, or on a sample of them."""

import math
from functools import partial
from typing import Any

import numpy as np

from chimod_server.devices.cpu.memory import aligned
from chimod_server.modules.ml_bisecting_kmeans.kernels.rows import rows_of
from chimod_server.modules.ml_bisecting_kmeans.kernels.split import Samples, Scratch, run_trials
from chimod_server.modules.ml_bisecting_kmeans.passes import Routes, SampleLeaves, row_bytes
from chimod_server.numerics.csr_view import row_size
from chimod_server.numerics.random import derived
from chimod_server.passes.parallel import parallel_ranges
from chimod_server.passes.rows import Rows, once
from chimod_server.passes.shard import Shard
from chimod_server.passes.source import RowsInfo
from chimod_server.passes.steps import Steps
from clio_client.contract.blocks import Array

# A leaf's sample is a share of its rows within these limits, so that its trials cost about one pass.
SAMPLE_SHARE, SAMPLE_ROWS = 32, (256, 4096)
SAMPLE_VALUES, FEWEST_ROWS = 1 << 20, 48  # for very wide rows: the most values, but never fewer rows
BATCH_BYTES = 8 << 20  # of the samples that are held at once
TRIAL_ROW_SECONDS, TRIAL_BYTE_SECONDS = 3e-8, 1e-10
ROW_BYTES = 64  # what describes a row of a sample


def _row_bytes(info: RowsInfo) -> int:
    return row_bytes(info) + ROW_BYTES


def _pivots_bytes(info: RowsInfo, trials: int) -> int:
    """Of one leaf's trials."""
    return 2 * trials * (info.dims * info.dtype.itemsize + ROW_BYTES)


def _sample_sizes(info: RowsInfo, counts: Array) -> Array:
    most = max(FEWEST_ROWS, min(SAMPLE_ROWS[1], int(SAMPLE_VALUES // max(row_size(info), 1))))
    sizes: Array = np.minimum(np.maximum(counts // SAMPLE_SHARE, SAMPLE_ROWS[0]), most)
    return sizes


def least_memory(info: RowsInfo, k: int, trials: int) -> int:
    """A batch, which may run over by one leaf, and the copy that drawing it makes."""
    largest, row = int(_sample_sizes(info, np.array(info.rows))), _row_bytes(info)
    pivots = 2 * _pivots_bytes(info, trials)
    return 2 * min(min(info.rows, k * largest) * row + k * pivots, BATCH_BYTES + largest * row + pivots)


def best_splits(
    rows: Rows,
    routes: Routes,
    leaves: Array,
    counts: Array,
    masses: Array,
    costs: Array,
    trials: int,
    seed: int,
) -> Steps[tuple[Array, Array]]:
    """Two pivots for each leaf, and whether it could be divided at all."""
    size = _sample_sizes(rows.info, counts)
    # Half of a sample goes by weight and half by cost, so that a few far rows are not missed.
    with np.errstate(over="ignore"):
        rates = np.minimum(np.array([size / 2 / masses, size / 2 / costs, counts <= size]).T, 1e308)
    batches = (
        np.minimum(counts, size) * _row_bytes(rows.info) + _pivots_bytes(rows.info, trials)
    ).cumsum() // BATCH_BYTES
    pivots = np.empty((len(leaves), 2, rows.info.dims), routes.pivots.dtype)
    divided = np.empty(len(leaves), np.bool_)
    for batch in dict.fromkeys(batches.tolist()):
        members = batches == batch
        samples = yield from _samples(rows, routes, leaves[members], rates[members], seed)
        pivots[members], divided[members] = yield from once(
            rows, partial(_best_trials, samples, trials, pivots.dtype)
        )
    return pivots, divided


def _samples(rows: Rows, routes: Routes, leaves: Array, rates: Array, seed: int) -> Steps[Samples]:
    wanted, slots = np.zeros((len(routes.children), 3)), np.zeros(len(routes.children), np.uint16)
    wanted[leaves], slots[leaves] = rates, np.arange(len(leaves))  # 16 bits sort in linear time
    picked, points = yield from rows.run(SampleLeaves(routes, wanted, seed))
    owners = slots[picked[:, 1].astype(np.int64)]
    picks = owners.argsort(kind="stable")
    starts = owners[picks].searchsorted(np.arange(len(leaves) + 1))
    return Samples(rows_of(points), picks, picked[:, 2][picks], starts, leaves ^ derived(seed, -2))


def _best_trials(
    samples: Samples, trials: int, dtype: np.dtype[Any], shard: Shard
) -> Steps[tuple[Array, Array]]:
    leaves, rows, dims = len(samples.seeds), len(samples.picks), shard.whole.dims
    costs, pivots = np.full((leaves, trials), math.inf), aligned((leaves, trials, 2, dims), dtype)

    def work(start: int, stop: int) -> None:
        sums = aligned((2, dims + -dims % 8), np.float64)
        scratch = Scratch(sums, np.empty(2), np.empty(2), np.empty(rows, np.int8), np.empty(rows))
        run_trials(samples, start, stop, scratch, costs, pivots)

    row_seconds = TRIAL_ROW_SECONDS + row_bytes(shard.whole) * TRIAL_BYTE_SECONDS
    yield from parallel_ranges(shard, work, costs.size, (8 + rows / leaves) * row_seconds)
    return pivots[np.arange(leaves), costs.argmin(axis=1)], costs.min(axis=1) < math.inf
