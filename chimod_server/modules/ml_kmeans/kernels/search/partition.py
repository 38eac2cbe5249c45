"""A sample's rows, grouped by cluster, and the steps that change one cluster."""

from typing import Any, NamedTuple

from numba import types

from chimod_server.devices.cpu.jit import kernel
from chimod_server.devices.cpu.references import by_reference
from chimod_server.devices.cpu.vector import F64, Buffer, Code, Value, Variable, vector_code
from chimod_server.modules.ml_kmeans.kernels.seeding.sides import emit_squares
from clio_client.contract.blocks import Array

STRIP = 8  # columns that a centroid is updated in at once
# A row that is more than this share of its cluster's weight stays: what is left would be mostly rounding.
HEAVIEST_MOVER = 0.999
SMALL_SHARE = 1e-3  # of a cluster's weight: a lighter point's pull on the mean is summed with compensation
LEAST_GAIN = 5e-324  # so that a move counts as one even if its gain underflows


@by_reference
class Members(NamedTuple):
    """Each array but `starts` has an item for each row of the sample. A cluster's items are together."""

    rows: Array  # int32: the place in the sample
    labels: Array  # int32
    distances: Array  # to the row's centroid, when it was last measured
    starts: Array  # (clusters + 2,) int64: each cluster's first item, then the end, then one to spare


class Window(NamedTuple):
    """Some items' rows, at hand: that of item `first + i` is `values[picks[i]]`."""

    values: Array
    picks: Array  # int32
    first: int


@vector_code()
def _regroup(code: Code, old: Any, new: Any) -> None:
    """Count the labels, then place the items.

    Most items have the label of the one before, so its counter is kept in a register.
    """
    counters = new.starts.after(2)
    for placing in (False, True):
        label, place = Variable(old.labels.load(0)), Variable(counters.load(old.labels.load(0)))
        with code.loop(0, old.labels.shape[0]) as item:
            with code.when(~old.labels.load(item).equals(label.value)):
                counters.store(label.value, place.value)
                label.value = old.labels.load(item)
                place.value = counters.load(label.value)
            if placing:
                new.rows.store(place.value, old.rows.load(item))
                new.labels.store(place.value, label.value)
                new.distances.store(place.value, old.distances.load(item))
            place.value += 1
        counters.store(label.value, place.value)
        if not placing:
            with code.loop(1, new.starts.shape[0]) as at:
                new.starts.store(at, new.starts.load(at) + new.starts.load(at - 1))
            counters = new.starts.after(1)


@kernel
def regroup(old: Members, new: Members) -> None:
    """A stable counting sort by label. `new.starts` is zero at first, and has one item to spare."""
    _regroup(old, new)


@vector_code(types.float64)
def weight_of(code: Code, weights: Buffer, row: Value) -> Value:
    weight = Variable(code.constant(F64, 1))
    with code.when(~weights.shape[0].equals(0)):
        weight.value = weights.load(row)
    return weight.value


def _pull(centroid: Buffer, point: Buffer, share: Value) -> None:
    """Move the centroid this share of the way to the point. A share of 1 copies it."""
    factor, whole_way = share.to(centroid.kind), share.equals(1)
    for column, lanes in centroid.code.strips(centroid.shape[0], STRIP):
        old, goal = centroid.load(column, lanes), point.load(column, lanes)
        centroid.store(column, whole_way.where(goal, (goal - old).call("fma", factor, old)))


def _pull_compensated(centroid: Buffer, residue: Buffer, point: Buffer, share: Value) -> None:
    """`_pull` by Kahan's summation: what rounding takes off one step is added to the next."""
    for column, lanes in centroid.code.strips(centroid.shape[0], STRIP):
        old, goal, owed = (each.load(column, lanes) for each in (centroid, point, residue))
        step = (goal - old).call("fma", share.to(centroid.kind), owed)
        centroid.store(column, new := old + step)
        residue.store(column, step - (new - old))


@vector_code()
def join(
    code: Code,
    point: Buffer,
    weight: Value,
    cluster: Value,
    centroids: Buffer,
    residues: Buffer,
    masses: Buffer,
) -> None:
    """Add a point to a cluster's mean; or, with a negative weight, take it out.

    In a large cluster far from the origin, one point moves the mean by less than its last bit. `residues`,
    which are like `centroids` and start at zero, save such steps up. For a few points they may be empty.
    """
    masses.store(cluster, mass := masses.load(cluster) + weight)
    share = weight / mass
    with code.either(residues.shape[0].equals(0) | ~(abs(share) < SMALL_SHARE)) as (plainly, compensated):
        with plainly:
            _pull(centroids[cluster], point, share)
        with compensated:
            _pull_compensated(centroids[cluster], residues[cluster], point, share)


@vector_code(types.float64)
def try_move(
    code: Code,
    point: Buffer,
    weight: Value,
    source: Value,
    target: Value,
    centroids: Buffer,
    residues: Buffer,
    masses: Buffer,
) -> Value:
    """Hartigan's step: move a row if that lowers the objective, counting how both centroids then shift.

    Returns the gain, or 0 if the row stays.
    """
    to_source, to_target = emit_squares(code, point, centroids[source], centroids[target])
    here, there, gain = masses.load(source), masses.load(target), Variable(code.constant(F64, 0))
    saved, added = to_source * (here / (here - weight)), to_target * (there / (there + weight))
    with code.when((added < saved) & (weight < here * HEAVIEST_MOVER)):
        join.emit(code, point, weight * -1, source, centroids, residues, masses)
        join.emit(code, point, weight, target, centroids, residues, masses)
        gain.value = (weight * (saved - added)).max(LEAST_GAIN)
    return gain.value


@vector_code(types.float64, separate=True)
def ward_cost(code: Code, one: Value, other: Value, centroids: Buffer, masses: Buffer) -> Value:
    """What the objective would rise by if two clusters were one."""
    gap, _ = emit_squares(code, centroids[one], centroids[other], centroids[other])
    first, second = masses.load(one), masses.load(other)
    return second.equals(0).where(second, gap * first * (second / (first + second)))
