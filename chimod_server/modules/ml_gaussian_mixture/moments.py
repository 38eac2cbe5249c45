"""First and second moments about each component's own origin, over the rows that are members of it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from chimod_server.devices.cpu.vector import F64, I64, Buffer, Code, Value, Variable
from chimod_server.devices.cpu.vector_kernel import vector_kernel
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


@dataclass(frozen=True)
class Variances(Moments):
    """The second moments are (k, dims) sums of squares."""

    origins: Array  # (k, dims) float64

    @staticmethod
    def shape(k: int, dims: int) -> Shape:
        return Shape(first_second_moment(k, dims) + k * dims, (k, 2, stride_for(dims + 1)), 2 * k * dims)

    def add(self, rows: Array, batch: Batch, partial: Array, sums: Array) -> None:
        lists = batch.members, batch.shares, batch.lengths
        _add_variances(rows, batch.weights, batch.table, self.origins, *lists, batch.chunks[0], partial, sums)


@dataclass(frozen=True)
class Scatters(Moments):
    """The second moments are a lower triangle of products for each component, row by row."""

    origins: Array  # (k, dims) float64
    pooled: bool = False  # one triangle for all the components together

    def shape(self, k: int, dims: int) -> Shape:
        sums = first_second_moment(k, dims) + (1 if self.pooled else k) * triangle(dims)
        return Shape(sums, (padded(dims + 1, SIDE), stride_for(dims + 1)), k * triangle(dims + SIDE))

    def add(self, rows: Array, batch: Batch, partial: Array, sums: Array) -> None:
        room = batch.members, batch.shares, batch.chunks, partial
        _add_scatters(rows, batch.weights, batch.table, self.origins, self.pooled, *room, sums)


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


def _list_members(
    memberships: Buffer, weights: Buffer, count: Value, members: Buffer, shares: Buffer
) -> Value:
    """List those of the first `count` rows that count in a component, and by how much. Returns how many."""
    found = Variable(count.like(0))
    with members.code.loop(0, count) as row:
        share = memberships.load(row) * weights.load(row)
        members.store(found.value, row)
        shares.store(found.value, share)
        found.value += (share.like(0) < share).to(I64)
    return found.value


def _add_squares(
    chunk: Buffer, members: Buffer, shares: Buffer, count: Value, origin: Value, column: Value, out: Buffer
) -> None:
    """For a few columns of the members, add the weighted gaps to `out[0]` and their squares to `out[1]`."""
    first, second = (Variable(out[power].load(column, origin.lanes)) for power in range(2))
    with chunk.code.loop(0, count) as member:
        gaps = chunk[members.load(member)].load(column, origin.lanes) - origin
        weighted = gaps * shares.load(member)
        first.value += weighted
        second.value = weighted.call("fma", gaps, second.value)
    out[0].store(column, first.value)
    out[1].store(column, second.value)


@vector_kernel
def _add_variances(
    code: Code,
    rows: Buffer,
    weights: Buffer,
    table: Buffer,
    origins: Buffer,
    members: Buffer,
    shares: Buffer,
    lengths: Buffer,
    chunk: Buffer,
    partial: Buffer,
    sums: Buffer,
) -> None:
    """Each row ends in a 1, whose origin is 0 and whose first moment is so the mass."""
    (k, dims), count = origins.shape, rows.shape[0]
    wide = dims & -(2 * STRIP)  # columns that are taken two strips at a time, for eight vectors of sums

    def lists(component: Value) -> tuple[Buffer, Buffer]:
        return members.after(component * CHUNK), shares.after(component * CHUNK)

    def add_columns(column: Value, lanes: int, live: Value | None) -> None:
        """They stay in the first cache for all the components."""
        with code.loop(0, k) as component, code.when(~lengths.load(component).equals(0)):
            origin = origins[component].load(column, lanes, live)
            _add_squares(
                chunk, *lists(component), lengths.load(component), origin, column, partial[component]
            )

    with code.loop(0, count, TILE) as tile:
        with code.loop(0, k) as component, code.loop(0, dims + 1, STRIP) as column:
            for power in range(2):
                partial[component][power].store(column, code.constant(F64, 0, STRIP))
        with code.loop(tile, (tile + TILE).min(count), CHUNK) as start:
            length = (count - start).min(CHUNK)
            with code.loop(0, length) as row:
                write_gaps(rows[start + row], None, [(chunk[row], code.constant(F64, 1))])
            with code.loop(0, k) as component:
                of_chunk = table[component].after(start), weights.after(start), length
                lengths.store(component, _list_members(*of_chunk, *lists(component)))
            with code.loop(0, wide, 2 * STRIP) as column:
                add_columns(column, 2 * STRIP, None)
            with code.loop(wide, dims + 1, STRIP) as column:
                add_columns(column, STRIP, code.counting(STRIP).to(I64) < dims - column)
        with code.loop(0, k) as component:
            add_terms(partial[component][0], dims + 1, sums, component * (dims + 1) + TOTALS)
            add_terms(partial[component][1], dims, sums, k * (dims + 1) + TOTALS + component * dims)


def _column(chunk: Buffer, column: Value) -> Callable[[Value], Value]:
    return lambda row: chunk[row].load(column)


@vector_kernel
def _add_scatters(
    code: Code,
    rows: Buffer,
    weights: Buffer,
    table: Buffer,
    origins: Buffer,
    pooled: Value,
    members: Buffer,
    shares: Buffer,
    chunks: Buffer,
    partial: Buffer,
    sums: Buffer,
) -> None:
    """Each gap ends in a 1, so the last row of the products holds the first moments and the mass."""
    (k, dims), gaps, weighted = origins.shape, chunks[0], chunks[1]
    with code.loop(0, rows.shape[0], TILE) as tile, code.loop(0, k) as component:
        of_tile = table[component].after(tile), weights.after(tile), (rows.shape[0] - tile).min(TILE)
        count = _list_members(*of_tile, members, shares)
        with code.loop(0, count, CHUNK) as start:
            length = (count - start).min(CHUNK)
            with code.loop(0, length) as at:
                outs = [(gaps[at], code.constant(F64, 1)), (weighted[at], shares.load(start + at))]
                write_gaps(rows[tile + members.load(start + at)], origins[component], outs)
            with code.loop(0, dims + 1, SIDE) as first:
                columns = [_column(weighted, first + offset) for offset in range(SIDE)]
                width = (first + SIDE).min(dims + 1)
                add_products(columns, gaps, length, partial.after(first), width, start.equals(0))
        with code.when(~count.equals(0)):
            add_terms(partial[dims], dims + 1, sums, component * (dims + 1) + TOTALS)
            own = pooled.where(code.index(0), component) * (dims * (dims + 1) >> 1)
            place = Variable(k * (dims + 1) + TOTALS + own)
            with code.loop(0, dims) as row:
                add_terms(partial[row], row + 1, sums, place.value)
                place.value += row + 1
