"""Fuzzy memberships: u is proportional to (least / distance) ** (1 / (m - 1)), for squared distances.

That ratio is 1 for the nearest centre, so nothing overflows, and a row on a centre belongs to it wholly.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from chimod_server.devices.cpu.jit import kernel
from chimod_server.devices.cpu.vector import F64, I32, Buffer, Code, Value, Variable, vector_code
from chimod_server.modules.soft.batch import STRIP, Batch
from chimod_server.modules.soft.distances import euclidean_distances
from chimod_server.numerics.elementary import exp, log
from clio_client.contract.blocks import Array

LARGEST_LOG = 1.0  # of a shifted power: only a row of weight 0 can pass it, and must not overflow


@dataclass(frozen=True)
class FuzzyMemberships:
    centers: Array  # (k, dims) float64
    m: float
    powered: bool = False  # give u ** m, by which a row counts in a centre, in place of u
    log_peaks: Array | None = None  # (k,): if given, each cluster's u is first divided by the exp of its own

    @property
    def k(self) -> int:
        return len(self.centers)

    @property
    def products(self) -> int:
        return 2 * self.centers.size

    def fill(self, rows: Array, batch: Batch) -> None:
        euclidean_distances(rows, self.centers, batch.strips, batch.table)
        per_row = len(rows), batch.table, batch.labels, batch.nearest, batch.costs
        if self.m == 2 and self.log_peaks is None:
            _from_ratios(*per_row, self.powered)
        else:
            peaks = self.centers[0, :0] if self.log_peaks is None else self.log_peaks
            _from_logs(*per_row, self.m, self.m if self.powered else 1.0, peaks)


class _Strip(NamedTuple):
    at: Value  # its first row
    least: Value  # each row's squared distance from its nearest centre


def _strips(count: Value, table: Buffer, labels: Buffer, nearest: Buffer) -> Iterator[_Strip]:
    """A loop over the rows, which writes their labels and least distances."""
    code = table.code
    with code.loop(0, count, STRIP) as at:
        least, label = Variable(code.constant(F64, math.inf, STRIP)), Variable(code.constant(F64, 0, STRIP))
        with code.loop(0, table.shape[0]) as cluster:
            distance = table[cluster].load(at, STRIP)
            label.value = (distance < least.value).where(cluster.to(F64), label.value)
            least.value = distance.min(least.value)
        labels.store(at, label.value.to(I32))
        nearest.store(at, least.value)
        yield _Strip(at, least.value)


def _ratio(strip: _Strip, distances: Buffer) -> Value:
    distance = distances.load(strip.at, STRIP)
    return distance.equals(0).where(distance.like(1), strip.least / distance)


@vector_code()
def _emit_from_ratios(
    code: Code, count: Value, table: Buffer, labels: Buffer, nearest: Buffer, costs: Buffer, squared: Value
) -> None:
    for strip in _strips(count, table, labels, nearest):
        total = Variable(code.constant(F64, 0, STRIP))
        with code.loop(0, table.shape[0]) as cluster:
            table[cluster].store(strip.at, ratio := _ratio(strip, table[cluster]))
            total.value += ratio
        share = total.value.like(1) / total.value
        costs.store(strip.at, strip.least * share)
        with code.loop(0, table.shape[0]) as cluster:
            membership = table[cluster].load(strip.at, STRIP) * share
            table[cluster].store(strip.at, squared.where(membership * membership, membership))


@kernel
def _from_ratios(
    count: int, table: Array, labels: Array, nearest: Array, costs: Array, squared: bool
) -> None:
    """For m = 2, which needs no exp or log."""
    _emit_from_ratios(count, table, labels, nearest, costs, squared)


@vector_code()
def _emit_from_logs(
    code: Code,
    count: Value,
    table: Buffer,
    labels: Buffer,
    nearest: Buffer,
    costs: Buffer,
    m: Value,
    power: Value,
    log_peaks: Buffer,
) -> None:
    exponent = m.like(1) / (m - 1)
    for strip in _strips(count, table, labels, nearest):
        # Short loops, so that the processor can overlap the long chains of one cluster with the next's.
        with code.loop(0, table.shape[0]) as cluster:
            table[cluster].store(strip.at, log(_ratio(strip, table[cluster])) * exponent)
        total = Variable(code.constant(F64, 0, STRIP))
        with code.loop(0, table.shape[0]) as cluster:
            total.value += exp(table[cluster].load(strip.at, STRIP))
        log_total = log(total.value)
        costs.store(strip.at, strip.least * exp(log_total * (m.like(1) - m)))
        with code.loop(0, table.shape[0]) as cluster:
            log_membership = Variable(table[cluster].load(strip.at, STRIP) - log_total)
            with code.when(cluster < log_peaks.shape[0]):
                log_membership.value -= log_peaks.load(cluster)
            table[cluster].store(strip.at, exp((log_membership.value * power).min(LARGEST_LOG)))


@kernel
def _from_logs(
    count: int,
    table: Array,
    labels: Array,
    nearest: Array,
    costs: Array,
    m: float,
    power: float,
    peaks: Array,
) -> None:
    """`peaks` may be empty."""
    _emit_from_logs(count, table, labels, nearest, costs, m, power, peaks)
