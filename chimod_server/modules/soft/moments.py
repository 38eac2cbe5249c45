"""Weighted moments of batches of rows, by their memberships.

Within a tile, every sum adds its terms in row order, one column a lane. The tiles' sums go to binned sums,
where order does not matter. Moments are taken about origins near the rows, so that no digits cancel.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from chimod_server.devices.cpu.vector import F64, I64, Buffer, Code, Value, Variable
from chimod_server.devices.cpu.vector_kernel import vector_kernel
from chimod_server.modules.soft.batch import CHUNK, SIDE, STRIP, Batch, stride_for
from chimod_server.modules.soft.distances import cluster_groups
from chimod_server.modules.soft.tiles import TILE
from chimod_server.numerics.binned import add_terms
from clio_client.contract.blocks import Array

# The binned sums of a pass are, in order: the totals; each cluster's first moments and then its mass; and
# the second moments, if there are any.
TOTALS = 3  # weighted sums over the rows: of their costs, of their `nearest`, and of 1
NORM_LANES = 8  # on every machine, since they decide the order in which a norm's terms are added


class Shape(NamedTuple):
    """The sizes of one kind of moments."""

    sums: int
    partial: tuple[int, ...]  # of the array in which a tile's sums build up
    products: int  # multiply-adds for a row, at most


def first_second_moment(k: int, dims: int) -> int:
    return TOTALS + k * (dims + 1)


class Moments(ABC):
    """What a pass sums beside the totals. It is picklable."""

    @abstractmethod
    def shape(self, k: int, dims: int) -> Shape: ...

    @abstractmethod
    def add(self, rows: Array, batch: Batch, partial: Array, sums: Array) -> None:
        """Add a batch of whole tiles, whose memberships and weights are in place."""


class NoMoments(Moments):
    @staticmethod
    def shape(k: int, dims: int) -> Shape:
        return Shape(TOTALS, (0,), 0)

    def add(self, rows: Array, batch: Batch, partial: Array, sums: Array) -> None:
        pass


@dataclass(frozen=True)
class Means(Moments):
    """First moments about one origin for all the clusters, which makes them one matrix product."""

    origin: Array  # (dims,) float64
    with_norms: bool = False  # a second moment for each cluster: the squared distance from the origin

    def shape(self, k: int, dims: int) -> Shape:
        sums = first_second_moment(k, dims) + (k if self.with_norms else 0)
        return Shape(sums, (k + SIDE, stride_for(dims + 2)), k * dims)

    def add(self, rows: Array, batch: Batch, partial: Array, sums: Array) -> None:
        _add_means(
            rows, batch.weights, batch.table, self.origin, self.with_norms, batch.chunks[0], partial, sums
        )


def write_gaps(row: Buffer, origin: Buffer | None, outs: list[tuple[Buffer, Value]]) -> None:
    """For each (out, weight), write `weight * (row - origin)` followed by `weight`."""
    dims = row.shape[0]
    for column, live in row.code.masked_strips(dims, STRIP):
        gaps = row.load(column, STRIP, live).to(F64)
        if origin is not None:
            gaps -= origin.load(column, STRIP, live)
        for out, weight in outs:
            out.store(column, gaps * weight)
    for out, weight in outs:
        out.store(dims, weight)


def add_products(
    lefts: Sequence[Callable[[Value], Value]],
    right: Buffer,
    count: Value,
    out: Buffer,
    width: Value,
    fresh: Value,
) -> None:
    """`out[i, :width] += lefts[i](row) * right[row]` for each row and each i. From 0 if `fresh`."""
    code = out.code
    with code.loop(0, width, STRIP) as column:
        zeros = code.constant(F64, 0, STRIP)
        totals = [Variable(fresh.where(zeros, out[i].load(column, STRIP))) for i in range(len(lefts))]
        with code.loop(0, count) as row:
            values = right[row].load(column, STRIP)
            for left, total in zip(lefts, totals, strict=True):
                total.value = values.call("fma", left(row), total.value)
        for i, total in enumerate(totals):
            out[i].store(column, total.value)


def _squared_norm(row: Buffer, origin: Buffer) -> Value:
    total = Variable(row.code.constant(F64, 0, NORM_LANES))
    for column, live in row.code.masked_strips(row.shape[0], NORM_LANES):
        gaps = row.load(column, NORM_LANES, live).to(F64) - origin.load(column, NORM_LANES, live)
        total.value = gaps.call("fma", gaps, total.value)
    return total.value.total()


@vector_kernel
def _add_means(
    code: Code,
    rows: Buffer,
    weights: Buffer,
    table: Buffer,
    origin: Buffer,
    with_norms: Value,
    chunk: Buffer,
    partial: Buffer,
    sums: Buffer,
) -> None:
    """A row of the chunk is a row's gaps, 1 and perhaps its squared norm, all times its weight."""
    (count, dims), k = rows.shape, table.shape[0]
    with code.loop(0, count, TILE) as tile:
        with code.loop(tile, (tile + TILE).min(count), CHUNK) as start:
            length = (count - start).min(CHUNK)
            with code.loop(0, length) as at:
                row, weight = rows[start + at], weights.load(start + at)
                write_gaps(row, origin, [(chunk[at], weight)])
                with code.when(with_norms):
                    chunk[at].store(dims + 1, _squared_norm(row, origin) * weight)
            for first, clusters in cluster_groups(code, k):
                memberships = [table[cluster].after(start).load for cluster in clusters]
                width = dims + 1 + with_norms.to(I64)
                add_products(memberships, chunk, length, partial.after(first), width, start.equals(tile))
        with code.loop(0, k) as cluster:
            add_terms(partial[cluster], dims + 1, sums, cluster * (dims + 1) + TOTALS)
            with code.when(with_norms):
                norm = partial[cluster].after(dims + 1)
                add_terms(norm, code.index(1), sums, k * (dims + 1) + TOTALS + cluster)


@vector_kernel
def add_totals(
    code: Code,
    count: Value,
    weights: Buffer,
    costs: Buffer,
    nearest: Buffer,
    labels: Buffer,
    counts: Buffer,
    sums: Buffer,
) -> None:
    """Add the first `count` rows of a batch to the totals, and to their labels' counts."""
    with code.loop(0, count, TILE) as tile:
        cost, distance, mass = totals = [Variable(code.constant(F64, 0)) for _ in range(TOTALS)]
        with code.loop(tile, (tile + TILE).min(count)) as row:
            weight, label = weights.load(row), labels.load(row).to(I64)
            cost.value += weight * costs.load(row)
            distance.value += weight * nearest.load(row)
            mass.value += weight
            counts.store(label, counts.load(label) + 1)
        terms = code.room(F64, 1, TOTALS)[0]
        for place, total in enumerate(totals):
            terms.store(place, total.value)
        add_terms(terms, code.index(TOTALS), sums, code.index(0))


def origin_near(centers: Array) -> Array:
    """The point nearest zero in the box around the centres. A far centre cannot drag it from the others."""
    origin: Array = np.minimum(np.maximum(centers.min(axis=0), 0.0), centers.max(axis=0))
    return origin
