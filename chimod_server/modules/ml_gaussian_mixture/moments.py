"""First and second moments about each component's own origin, over the rows that are members of it."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from chimod_server.devices.cpu.jit import kernel
from chimod_server.devices.cpu.vector import F64, I64, Buffer, Code, Value, Variable, vector_code
from chimod_server.modules.soft.batch import CHUNK, SIDE, STRIP, Batch, padded, stride_for
from chimod_server.modules.soft.moments import (
    TOTALS,
    Moments,
    Shape,
    add_products,
    first_second_moment,
    write_gaps,
)
from chimod_server.modules.soft.tiles import TILE
from chimod_server.numerics.binned import add_terms
from clio_client.contract.blocks import Array

COLUMNS = 2 * STRIP  # that the variances take at once, for eight vectors of sums


@dataclass(frozen=True)
class Variances(Moments):
    """The second moments are (k, dims) sums of squares."""

    origins: Array  # (k, dims) float64

    @staticmethod
    def shape(k: int, dims: int) -> Shape:
        return Shape(first_second_moment(k, dims) + k * dims, (2, padded(dims + 1, COLUMNS)), 2 * k * dims)

    def add(self, rows: Array, batch: Batch, partial: Array, sums: Array) -> None:
        members = batch.table, batch.weights, batch.members, batch.member_weights
        _add_variances(rows, *members, self.origins, partial, sums)


@dataclass(frozen=True)
class Scatters(Moments):
    """The second moments are a lower triangle of products for each component, row by row."""

    origins: Array  # (k, dims) float64
    pooled: bool = False  # one triangle for all the components together

    def shape(self, k: int, dims: int) -> Shape:
        sums = first_second_moment(k, dims) + (1 if self.pooled else k) * triangle(dims)
        return Shape(sums, (padded(dims + 1, SIDE), stride_for(dims + 1)), k * triangle(dims + SIDE))

    def add(self, rows: Array, batch: Batch, partial: Array, sums: Array) -> None:
        members = batch.table, batch.weights, batch.members, batch.member_weights
        _add_scatters(rows, *members, self.origins, self.pooled, batch.chunks, partial, sums)


def triangle(dims: int) -> int:
    return dims * (dims + 1) // 2


def as_matrices(triangles: Array, dims: int) -> Array:
    """The second moments of `Scatters` as (count, dims, dims) symmetric matrices."""
    return triangles.reshape(-1, triangle(dims)).take(_places(dims), axis=1)


@lru_cache(1)
def _places(dims: int) -> Array:
    columns = np.arange(dims)
    lower = (columns * (columns + 1) // 2)[:, None] + columns
    return np.where(columns <= columns[:, None], lower, lower.T)


class _Members(NamedTuple):
    component: Value
    length: Value  # of the list of its rows in one tile, which is not empty


def _members(
    table: Buffer, weights: Buffer, count: Value, listed: Buffer, shares: Buffer
) -> Iterator[_Members]:
    """A loop over tiles and components. It lists the rows that count in each, and by how much."""
    code = table.code
    with code.loop(0, count, TILE) as tile, code.loop(0, table.shape[0]) as component:
        found, memberships = Variable(code.index(0)), table[component]
        with code.loop(tile, (tile + TILE).min(count)) as row:
            share = memberships.load(row) * weights.load(row)
            listed.store(found.value, row)
            shares.store(found.value, share)
            found.value += (share.like(0) < share).to(I64)
        with code.when(~found.value.equals(0)):
            yield _Members(component, found.value)


@vector_code()
def _emit_variances(
    code: Code,
    rows: Buffer,
    table: Buffer,
    weights: Buffer,
    listed: Buffer,
    shares: Buffer,
    origins: Buffer,
    partial: Buffer,
    sums: Buffer,
) -> None:
    k, dims = origins.shape
    for component, count in _members(table, weights, rows.shape[0], listed, shares):
        mass = Variable(code.constant(F64, 0))
        for column, live in code.masked_strips(dims, COLUMNS):
            origin = origins[component].load(column, COLUMNS, live)
            first, second = (Variable(code.constant(F64, 0, COLUMNS)) for _ in range(2))
            mass.value = code.constant(F64, 0)  # found anew with each strip of columns, at no cost
            with code.loop(0, count) as member:
                gaps = rows[listed.load(member)].load(column, COLUMNS, live).to(F64) - origin
                weighted = gaps * shares.load(member)
                first.value += weighted
                second.value = weighted.call("fma", gaps, second.value)
                mass.value += shares.load(member)
            partial[0].store(column, first.value)
            partial[1].store(column, second.value)
        partial[0].store(dims, mass.value)
        add_terms(partial[0], dims + 1, sums, component * (dims + 1) + TOTALS)
        add_terms(partial[1], dims, sums, k * (dims + 1) + TOTALS + component * dims)


@kernel
def _add_variances(
    rows: Array,
    table: Array,
    weights: Array,
    listed: Array,
    shares: Array,
    origins: Array,
    partial: Array,
    sums: Array,
) -> None:
    _emit_variances(rows, table, weights, listed, shares, origins, partial, sums)


@vector_code()
def _emit_scatters(
    code: Code,
    rows: Buffer,
    table: Buffer,
    weights: Buffer,
    listed: Buffer,
    shares: Buffer,
    origins: Buffer,
    pooled: Value,
    chunks: Buffer,
    partial: Buffer,
    sums: Buffer,
) -> None:
    """Each gap ends in a 1, so the last row of the products holds the first moments and the mass."""
    (k, dims), gaps, weighted = origins.shape, chunks[0], chunks[1]
    for component, count in _members(table, weights, rows.shape[0], listed, shares):
        with code.loop(0, count, CHUNK) as start:
            length = (count - start).min(CHUNK)
            with code.loop(0, length) as at:
                outs = [(gaps[at], code.constant(F64, 1)), (weighted[at], shares.load(start + at))]
                write_gaps(rows[listed.load(start + at)], origins[component], outs)
            with code.loop(0, dims + 1, SIDE) as first:
                left, width = lambda i, at: weighted[at].load(first + i), (first + SIDE).min(dims + 1)
                add_products(left, gaps, length, partial.after(first), width, start.equals(0))
        add_terms(partial[dims], dims + 1, sums, component * (dims + 1) + TOTALS)
        own = pooled.where(code.index(0), component) * (dims * (dims + 1) >> 1)
        place = Variable(k * (dims + 1) + TOTALS + own)
        with code.loop(0, dims) as row:
            add_terms(partial[row], row + 1, sums, place.value)
            place.value += row + 1


@kernel
def _add_scatters(
    rows: Array,
    table: Array,
    weights: Array,
    listed: Array,
    shares: Array,
    origins: Array,
    pooled: bool,
    chunks: Array,
    partial: Array,
    sums: Array,
) -> None:
    _emit_scatters(rows, table, weights, listed, shares, origins, pooled, chunks, partial, sums)
