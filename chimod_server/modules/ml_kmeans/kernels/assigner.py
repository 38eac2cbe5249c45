"""What Lloyd's loop asks of a device."""

from collections.abc import Callable
from typing import NamedTuple, Protocol, runtime_checkable

from chimod_server.passes.steps import Steps
from clio_client.contract.blocks import Array


class FusedLimits(NamedTuple):
    """Iterations that a device may finish by itself, moving each centroid to the unweighted mean of its rows.

    It must stop at one that moves no row, or that Lloyd's loop has to look at for the reasons below.
    """

    iterations: int = 0
    shift: float = -1.0  # the centroids' squared moves add up to no more than this
    filled: bool = False  # if set: a cluster is empty
    unit: bool = False  # if set: each mean is scaled to unit length, and one that is zero is a reason too


NO_FUSION = FusedLimits()


class FusedResult(NamedTuple):
    """What a device did with its `FusedLimits`."""

    moves: list[int]  # the rows that moved in each iteration
    centroids: Array  # after those, which the totals are of
    previous: Array | None  # one iteration before, if clusters are to be `filled`


class ClusterSums(NamedTuple):
    """The clusters of some rows. The arrays may be the assigner's own, valid until its next call."""

    counts: Array  # (k,) int64
    sums: Array  # (k, limbs, dims or more) int64, in the form that `limbs_for` gives; padding is zero
    mass: Array | None  # (k, limbs, 1 or more) int64: the sums of the weights
    changed: Array  # (k,) bool: the cluster gained or lost a row in this pass
    moved: int
    device: str
    scored: int = 0  # distances that the filter estimated
    rechecked: int = 0  # rows that the filter could not decide
    means: Array | None = None  # (k, dims): sums over mass, correctly rounded, if the device has divided them
    threads: int = 1  # of the host, that may divide them
    fused: FusedResult | None = None


class Evaluation(NamedTuple):
    """How well some centroids fit some rows."""

    objective: int  # in `accumulated_units`
    counts: Array  # (k,) int64
    labels: Array | None  # (rows,) int32
    distances: Array | None  # (rows,) float64, as the objective counts them, before weights
    device: str


class Assigner(Protocol):
    """Keeps each row of one shard with its nearest centroid, for one metric and one k.

    Labels, bounds and sums last from call to call, so a call costs less the less the centroids have moved.
    """

    def assign(self, centroids: Array, fusion: FusedLimits = NO_FUSION) -> Steps[ClusterSums]:
        """`moved` and `changed` compare with the call before; on the first, every row has moved."""

    def evaluate(self, centroids: Array, labels: bool) -> Steps[Evaluation]:
        """Assign, and add up the distances. `labels` asks for each row's label and distance too."""

    def labels(self, start: int, stop: int) -> Array:
        """The labels (int32) that the last call gave these rows. Safe to call from several threads."""

    def close(self) -> None: ...


# Gets the position of a run of rows, the thread, and their weights (empty if none), labels and distances.
type VisitMeasured = Callable[[int, int, Array, Array, Array], None]


@runtime_checkable
class CardAssigner(Protocol):
    """An assigner on a card, which measures rows far sooner than the host could."""

    def visit_measured(self, centroids: Array, visit: VisitMeasured) -> Steps[None]:
        """Assign, and visit every row."""
