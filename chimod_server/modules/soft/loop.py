"""The loop of soft clustering: memberships from the estimate, then an estimate from their moments."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

import numpy as np

from chimod_server.modules.soft.passes import Totals
from chimod_server.passes.checkpoints import as_arrays, restored
from chimod_server.passes.steps import Checkpoint, Steps, also_saving
from clio_client.contract.blocks import Array
from clio_client.contract.results import Event
from clio_client.contract.soft import KEPT_HISTORY, MOST_ITERS, SoftParams

BEST = "best "  # begins the names under which a checkpoint holds the best run so far

type Estimate = Mapping[str, Array]  # float64 "centers", and the arrays of the module's own model


class Step(NamedTuple):
    estimate: Estimate
    totals: Totals  # of the pass that it was made from


class Progress(NamedTuple):
    counts: Array  # of the labels in the last pass
    history: Array  # the mean cost in each of the last passes
    iteration: int = 0
    converged: bool = False
    # Known once the run has ended:
    objective: float = math.nan
    weight: float = math.nan  # of all the rows
    mean_nearest: float = math.nan  # their mean squared distance from their clusters


class Run(NamedTuple):
    estimate: Estimate
    progress: Progress

    def arrays(self, prefix: str = "") -> dict[str, Array]:
        estimate = {f"{prefix}estimate {name}": array for name, array in self.estimate.items()}
        return estimate | as_arrays(self.progress, prefix)

    @classmethod
    def restored(cls, saved: Mapping[str, Array], prefix: str = "") -> Run:
        start = f"{prefix}estimate "
        estimate = {name.removeprefix(start): saved[name] for name in saved if name.startswith(start)}
        return cls(estimate, restored(Progress, saved, prefix))


class Method(Protocol):
    """One module's mathematics, on one job's rows."""

    @property
    def default_tol(self) -> float: ...

    def started(self, centers: Array) -> Steps[Estimate]: ...

    def improved(self, estimate: Estimate) -> Steps[Step]:
        """One iteration."""

    def has_converged(self, run: Run, step: Step, tol: float) -> bool:
        """Whether this step from `run` is within the tolerance."""


def iterated(method: Method, params: SoftParams, run: Run) -> Steps[Run]:
    iters = MOST_ITERS if params.iters is None else params.iters
    tol = method.default_tol if params.iters is None and params.tol is None else params.tol
    landmark = run  # an earlier state, to which a cycle would return
    while run.progress.iteration < iters and not run.progress.converged:
        before = run.progress
        estimate, totals = step = yield from method.improved(run.estimate)
        history = np.concatenate([before.history[1 - KEPT_HISTORY :], [totals.cost / totals.weight]])
        converged = tol is not None and method.has_converged(run, step, tol)
        run = Run(estimate, Progress(totals.counts, history, before.iteration + 1, converged))
        # No labels are kept, so rows that swap clusters cancel out.
        moved = int(np.maximum(totals.counts - before.counts, 0).sum())
        yield Event(run.progress.iteration, moved, total=params.iters or 0)
        if not (tol or converged) and iters - run.progress.iteration > MOST_ITERS:
            if all(np.array_equal(array, landmark.estimate[name]) for name, array in estimate.items()):
                run = _cycled(run, run.progress.iteration - landmark.progress.iteration, iters)
            elif run.progress.iteration >= 2 * landmark.progress.iteration:
                landmark = run
        yield Checkpoint(run.arrays())
    return run


def _cycled(run: Run, period: int, iters: int) -> Run:
    """Skip whole repeats of the last `period` iterations, leaving at least one iteration to run."""
    progress = run.progress
    if period > KEPT_HISTORY:
        return run
    repeats = (iters - 1 - progress.iteration) // period
    repeated = np.tile(progress.history[-period:], min(repeats, KEPT_HISTORY // period + 1))
    history = np.append(progress.history, repeated)[-KEPT_HISTORY:]
    iteration = progress.iteration + repeats * period
    return Run(run.estimate, progress._replace(iteration=iteration, history=history))


def best_run(
    method: Method,
    params: SoftParams,
    start: Callable[[int], Steps[Array]],
    measured: Callable[[Run], Steps[Run]],
    saved: Mapping[str, Array],
) -> Steps[Run]:
    """`start` gives a run's first centres from its number; `saved` is the last checkpoint, or empty."""
    first = int(saved.get("run", 0))
    best = Run.restored(saved, BEST) if first else None
    for number in range(first, 1 if params.has_all_centers else params.n_init):
        if saved and number == first:
            run = Run.restored(saved)
        else:
            estimate = yield from method.started((yield from start(number)))
            run = Run(estimate, Progress(np.zeros(params.k, np.int64), np.empty(0)))
        so_far = {"run": np.asarray(number), **(best.arrays(BEST) if best else {})}
        run = yield from measured((yield from also_saving(iterated(method, params, run), so_far)))
        if best is None or run.progress.objective < best.progress.objective:
            best = run
    assert best is not None
    return best
