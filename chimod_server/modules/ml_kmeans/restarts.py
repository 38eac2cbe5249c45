"""The runs of one fit: each starts, is refined, and goes through Lloyd's loop. The best is kept."""

import math
from collections.abc import Mapping

import numpy as np

from chimod_server.modules.ml_kmeans.kernels.tasks import ASSIGNER, Evaluate
from chimod_server.modules.ml_kmeans.lloyd.empty import without_empty
from chimod_server.modules.ml_kmeans.lloyd.loop import lloyd
from chimod_server.modules.ml_kmeans.lloyd.state import LloydOptions, LloydState
from chimod_server.modules.ml_kmeans.seeding.numbering import renumbered
from chimod_server.modules.ml_kmeans.seeding.refine import refined
from chimod_server.modules.ml_kmeans.seeding.starts import STARTS, completed, first_centroids
from chimod_server.numerics.random import derived
from chimod_server.numerics.superaccumulator import rounded
from chimod_server.passes.checkpoints import as_arrays, restored
from chimod_server.passes.rows import Forget, Rows
from chimod_server.passes.steps import Steps, also_saving
from clio_client.contract.blocks import Array
from clio_client.contract.params import KMeansParams

NUMBERED_AFTER = "numbered after"  # in a checkpoint of refinement: the centroids whose numbers are to be kept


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
            start = yield from _refined(rows, rules, saved, saved.get(NUMBERED_AFTER))
        else:
            start = yield from _start(rows, rules, params, given, derived(seed, number))
            if params.refine:
                start = yield from _refined(rows, rules, start, None if given is None else start)
        if rules.iters == 0 and rules.on_empty != "keep":
            start = yield from without_empty(rows, rules.metric, rules.on_empty, start)
        return (yield from lloyd(rows, rules, LloydState(start)))

    if params.n_init == 1 or not (params.warm or (params.start and STARTS[params.start].random)):
        return (yield from run(0, saved))
    first = int(saved.get("run", 0))
    best, least = (restored(LloydState, saved, "best "), float(saved["least"])) if first else (None, math.inf)
    for number in range(first, params.n_init):
        so_far = {
            "run": np.asarray(number),
            "least": np.asarray(least),
            **(_with_arrays(best) if best else {}),
        }
        end = yield from also_saving(run(number, saved if number == first else {}), so_far)
        objective = rounded((yield from rows.run(Evaluate(rules.metric, end.centroids))).objective)
        if best is None or objective < least:
            best, least = end, objective
        if number + 1 < params.n_init:
            yield from rows.run(Forget(ASSIGNER))  # its groups and bounds would not suit the next start
    assert best is not None
    return best


def _with_arrays(best: LloydState) -> dict[str, Array]:
    """A run of no iterations has no previous centroids and no counts, which a checkpoint cannot say."""
    if best.counts is None:
        best = best._replace(previous=best.centroids[:0], counts=np.empty(0, np.int64))
    return as_arrays(best, "best ")


def _start(
    rows: Rows, rules: LloydOptions, params: KMeansParams, given: Array | None, seed: int
) -> Steps[Array]:
    if given is not None:
        return (yield from completed(rows, rules.metric, given, params.k, seed)) if params.warm else given
    if params.init_rows is not None:
        return (yield from rows.fetch(params.init_rows))
    assert params.start is not None
    return (yield from first_centroids(rows, rules.metric, params.start, params.k, seed))


def _refined(
    rows: Rows, rules: LloydOptions, start: Array | Mapping[str, Array], numbered_after: Array | None
) -> Steps[Array]:
    if numbered_after is None:
        return (yield from refined(rows, rules, start))
    found = yield from also_saving(refined(rows, rules, start), {NUMBERED_AFTER: numbered_after})
    return (yield from renumbered(rows, rules.metric, numbered_after, found))
