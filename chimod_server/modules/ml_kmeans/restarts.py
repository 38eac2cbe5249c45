"""The runs of one fit: each starts, is refined, and goes through Lloyd's loop. The best is kept."""

import math
from collections.abc import Mapping

import numpy as np

from chimod_server.modules.ml_kmeans.kernels.tasks import ASSIGNER, Evaluate
from chimod_server.modules.ml_kmeans.lloyd.loop import lloyd
from chimod_server.modules.ml_kmeans.lloyd.state import LloydOptions, LloydState
from chimod_server.modules.ml_kmeans.seeding.refine import refined
from chimod_server.modules.ml_kmeans.seeding.starts import STARTS, first_centroids
from chimod_server.numerics.random import derived
from chimod_server.numerics.superaccumulator import rounded
from chimod_server.passes.checkpoints import as_arrays, restored
from chimod_server.passes.rows import Forget, Rows
from chimod_server.passes.steps import Steps, also_saving
from clio_client.contract.blocks import Array
from clio_client.contract.params import KMeansParams


def best_run(
    rows: Rows,
    rules: LloydOptions,
    params: KMeansParams,
    given: Array | None,
    seed: int,
    saved: Mapping[str, Array],
) -> Steps[LloydState]:
    """`given` are the caller's centroids, if any; `saved` is the last checkpoint, or empty."""

    def run(number: int, saved: Mapping[str, Array]) -> Steps[LloydState]:
        if "iteration" in saved:
            return (yield from lloyd(rows, rules, restored(LloydState, saved)))
        if saved:
            start = yield from refined(rows, rules, saved)
        else:
            start = yield from _start(rows, rules, params, given, derived(seed, number))
            if params.refine:
                start = yield from refined(rows, rules, start)
        return (yield from lloyd(rows, rules, LloydState(start)))

    if params.n_init == 1 or params.start is None or not STARTS[params.start].random:
        return (yield from run(0, saved))
    first = int(saved.get("run", 0))
    best, least = (restored(LloydState, saved, "best "), float(saved["least"])) if first else (None, math.inf)
    for number in range(first, params.n_init):
        so_far = {
            "run": np.asarray(number),
            "least": np.asarray(least),
            **(as_arrays(best, "best ") if best else {}),
        }
        end = yield from also_saving(run(number, saved if number == first else {}), so_far)
        objective = rounded((yield from rows.run(Evaluate(rules.metric, end.centroids))).objective)
        if best is None or objective < least:
            best, least = end, objective
        if number + 1 < params.n_init:
            yield from rows.run(Forget(ASSIGNER))  # its groups and bounds would not suit the next start
    assert best is not None
    return best


def _start(
    rows: Rows, rules: LloydOptions, params: KMeansParams, given: Array | None, seed: int
) -> Steps[Array]:
    if given is not None:
        return given
    if params.init_rows is not None:
        return (yield from rows.fetch(params.init_rows))
    assert params.start is not None
    return (yield from first_centroids(rows, rules.metric, params.start, params.k, seed))
