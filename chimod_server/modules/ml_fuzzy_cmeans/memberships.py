"""Fuzzy memberships. With `ratio = least / distance`, for squared distances:

    share = ratio ** (1 / (m - 1));  u = share / total;  u ** m = share * ratio / total ** m

The ratio is 1 for the nearest centre, so nothing overflows, and a row on a centre belongs to it wholly.
"""

import math
from dataclasses import dataclass, field

import numpy as np

from chimod_server.devices.cpu.vector import F64, I32, Buffer, Code, Value, Variable
from chimod_server.devices.cpu.vector_kernel import vector_kernel
from chimod_server.modules.soft.batch import LONG_STRIP, Batch
from chimod_server.modules.soft.distances import euclidean_distances
from chimod_server.numerics.elementary import LARGEST_EXPONENT, exp, log
from clio_client.contract.blocks import Array


@dataclass(frozen=True)
class FuzzyMemberships:
    centers: Array  # (k, dims) float64
    m: float
    powered: bool = False  # give u ** m, by which a row counts in a centre, in place of u
    # Empty, or (k,): each cluster's u is divided by the exp of its own before it is powered.
    log_peaks: Array = field(default_factory=lambda: np.empty(0))

    @property
    def k(self) -> int:
        return len(self.centers)

    @property
    def products(self) -> int:
        return 2 * self.centers.size

    def fill(self, rows: Array, batch: Batch) -> None:
        euclidean_distances(rows, self.centers, batch.strips, batch.table)
        per_row = batch.table, batch.labels, batch.nearest, batch.costs
        _fuzzify(len(rows), self.m, self.powered, self.log_peaks, *per_row)


def _least_distances(table: Buffer, at: Value, labels: Buffer) -> Value:
    code = table.code
    least, label = (Variable(code.constant(F64, first, LONG_STRIP)) for first in (math.inf, 0))
    with code.loop(0, table.shape[0]) as cluster:
        distance = table[cluster].load(at, LONG_STRIP)
        label.value = (distance < least.value).where(cluster.to(F64), label.value)
        least.value = distance.min(least.value)
    labels.store(at, label.value.to(I32))
    return least.value


def _power(base: Value, exponent: Value, code: Code) -> Value:
    """Most fits have m = 2, which makes the exponent 1 and needs no exp or log."""
    found = Variable(base)
    with code.when(~exponent.equals(1)):
        found.value = exp(log(base) * exponent)
    return found.value


@vector_kernel
def _fuzzify(
    code: Code,
    count: Value,
    m: Value,
    powered: Value,
    log_peaks: Buffer,
    table: Buffer,
    labels: Buffer,
    nearest: Buffer,
    costs: Buffer,
) -> None:
    k, one = table.shape[0], m.like(1)
    with code.loop(0, count, LONG_STRIP) as at:
        nearest.store(at, least := _least_distances(table, at, labels))
        total = Variable(code.constant(F64, 0, LONG_STRIP))
        with code.loop(0, k) as cluster:
            distance = table[cluster].load(at, LONG_STRIP)
            ratio = distance.equals(0).where(one, least / distance)
            share = _power(ratio, one / (m - 1), code)
            table[cluster].store(at, powered.where(share * ratio, share))
            total.value += share
        inverse = one / total.value
        discount = _power(inverse, m - 1, code)
        costs.store(at, least * discount)
        with code.either(log_peaks.shape[0].equals(0)) as (plain, scaled):
            with plain, code.loop(0, k) as cluster:
                factor = powered.where(discount * inverse, inverse)
                table[cluster].store(at, table[cluster].load(at, LONG_STRIP) * factor)
            with scaled, code.loop(0, k) as cluster:
                factor = exp(((log(inverse) - log_peaks.load(cluster)) * m).min(LARGEST_EXPONENT))
                table[cluster].store(at, table[cluster].load(at, LONG_STRIP) * factor)
