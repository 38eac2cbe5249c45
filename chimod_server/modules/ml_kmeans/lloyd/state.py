"""The options of Lloyd's loop, and what it carries from one iteration to the next."""

import math
from typing import NamedTuple

from chimod_server.modules.ml_kmeans.lloyd.variance import Variance
from chimod_server.modules.ml_kmeans.metrics.metric import Metric
from clio_client.contract.blocks import Array

# Checkpoints hold a place in this tuple, so a new reason goes at its end.
REASONS = ("iters", "tol", "accuracy", "converged")

MOST_ITERS = 10_000  # without `iters`; only a centre that is not the metric's own can go round in circles


class LloydOptions(NamedTuple):
    """How the loop runs. The options are those of `KMeansParams`."""

    metric: Metric
    iters: int | None  # None: until converged
    variance: Variance  # one serves all the runs over the same rows
    tol: float | None = None
    accuracy: float | None = None
    on_empty: str = "keep"

    @property
    def most_iters(self) -> int:
        return MOST_ITERS if self.iters is None else self.iters

    @property
    def until_converged(self) -> bool:
        """Whether the loop decides for itself when more iterations are not worth having."""
        return self.iters is None and self.tol is None and not self.accuracy


class LloydState(NamedTuple):
    """The names of the fields are the keys of a checkpoint."""

    centroids: Array
    previous: Array | None = None  # the centroids that the last iteration assigned to
    counts: Array | None = None  # of the last iteration
    iteration: int = 0
    objective: float = math.inf  # when a stopping rule last measured it
    stopped: int = 0  # a place in REASONS; 0 until a rule other than `iters` stops the loop

    def stopped_by(self, reason: str) -> LloydState:
        return self._replace(stopped=REASONS.index(reason))
