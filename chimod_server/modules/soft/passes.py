"""The two passes: one sums the rows by their memberships, and one reports each row's."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from chimod_server.devices.cpu.jit import frozen
from chimod_server.devices.cpu.memory import aligned
from chimod_server.modules.soft.batch import Batch, Memberships
from chimod_server.modules.soft.moments import (
    TOTALS,
    Moments,
    NoMoments,
    Shape,
    add_totals,
    first_second_moment,
)
from chimod_server.modules.soft.tiles import TILE, Fragment, Tiler, next_tile
from chimod_server.numerics.binned import SUM_BYTES, merge_sums, new_sums, values_of
from chimod_server.passes.array_source import ArraySource
from chimod_server.passes.parallel import ThreadMemory
from chimod_server.passes.rows import Rows
from chimod_server.passes.shard import Shard, Visit
from chimod_server.passes.source import RowsInfo
from chimod_server.passes.steps import Steps
from clio_client.contract.blocks import Array, Block
from clio_client.contract.results import Prediction
from clio_client.errors import LimitError

BATCHES = "soft batches"  # the key that a shard keeps them under
WAITING_TILES = 3  # whose fragments one thread may have copied
FARTHEST = 1e300  # a model reports this squared distance for any that is larger

# Costs to one core, from which a pass chooses its blocks and its threads.
PRODUCT_SECONDS = 8e-11  # of a multiply-add
MEMBERSHIP_SECONDS = 4e-9
OVERHEAD_PRODUCTS = 8  # reading a value and laying it out costs about as much as these
THREAD_SECONDS = 6e-4  # a shorter pass gains nothing from another thread


def thread_bytes(info: RowsInfo, k: int, shape: Shape) -> int:
    """What each thread of a pass allocates."""
    fragments = WAITING_TILES * min(TILE, info.rows) * (info.dims * info.dtype.itemsize + 8)
    return Batch.nbytes(info, k) + 8 * math.prod(shape.partial) + SUM_BYTES * shape.sums + fragments


class _Batches:
    """A shard's batches, one a thread, kept from pass to pass while their memory is enough."""

    def __init__(self) -> None:
        self._k, self._shapes = 0, set[Shape]()  # that the memory is known to cover
        self._memory: ThreadMemory | None = None
        self._batches: list[Batch] = []

    def take(self, shard: Shard, k: int, shape: Shape) -> list[Batch]:
        if k != self._k or shape not in self._shapes:
            self.close()
            self._memory = ThreadMemory(shard, thread_bytes(shard.info, k, shape))
            threads = min(self._memory.threads, 1 + shard.info.rows // TILE)
            self._batches = [Batch(shard.info, k) for _ in range(threads)]
            self._k, self._shapes = k, {shape, NoMoments.shape(k, shard.info.dims)}
        return self._batches

    def close(self) -> None:
        if self._memory:
            self._memory.close()
        self._k, self._memory, self._batches = 0, None, []


def _row_seconds(info: RowsInfo, memberships: Memberships, shape: Shape) -> float:
    products = memberships.products + shape.products + OVERHEAD_PRODUCTS * info.dims
    return products * PRODUCT_SECONDS + (memberships.k + 1) * MEMBERSHIP_SECONDS


def _scan(shard: Shard, visit: Visit, row_seconds: float, threads: int) -> Steps[None]:
    return shard.scan(
        visit, row_seconds, min(threads, 1 + int(shard.info.rows * row_seconds / THREAD_SECONDS))
    )


class Totals(NamedTuple):
    """Weighted sums over all the rows. Every weight has been multiplied by `weight_scale`."""

    counts: Array  # (k,) int64: rows by label
    cost: float
    nearest: float
    weight: float


class Sums(NamedTuple):
    totals: Totals
    masses: Array  # (k,)
    divisors: Array  # (k, 1): the masses, with 1 in place of 0
    shifts: Array  # (k, dims): each cluster's mean, less its origin; zero if it has no mass
    seconds: Array  # flat, as the kind of moments lays them out


def weight_scale(info: RowsInfo) -> float:
    """A power of two that brings the largest weight near 1, so that products with it keep their digits."""
    return 1.0 if info.weights is None else math.ldexp(1.0, min(-math.frexp(info.weights.largest)[1], 1023))


def totalled(rows: Rows, memberships: Memberships) -> Steps[Totals]:
    return (yield from _summed(rows, memberships, NoMoments()))[0]


def summed(rows: Rows, memberships: Memberships, moments: Moments) -> Steps[Sums]:
    totals, values = yield from _summed(rows, memberships, moments)
    end = first_second_moment(memberships.k, rows.info.dims)
    firsts = values[TOTALS:end].reshape(memberships.k, -1)
    masses = firsts[:, -1]
    divisors = np.where(masses, masses, 1.0)[:, None]
    return Sums(totals, masses, divisors, firsts[:, :-1] / divisors, values[end:])


def _summed(rows: Rows, memberships: Memberships, moments: Moments) -> Steps[tuple[Totals, Array]]:
    shape = moments.shape(memberships.k, rows.info.dims)
    part = yield from rows.run(_Sum(memberships, moments, shape, rows.info))
    try:
        values = values_of(part.sums)
    except OverflowError:
        raise LimitError("some rows lie so far from every cluster that their sums overflow float64") from None
    return Totals(part.counts, *values[:TOTALS].tolist()), values


class _Part(NamedTuple):
    sums: Array  # binned
    counts: Array
    fragments: list[Fragment]  # of the tiles that reach into other shards, and are not in the sums yet


class _Adder:
    """One thread's share of a `_Sum`."""

    def __init__(self, task: _Sum, batch: Batch) -> None:
        self._task, self._batch, shape = task, batch, task.shape
        self._partial = aligned(shape.partial, np.float64)
        self.sums, self.counts = new_sums(shape.sums), np.zeros(task.memberships.k, np.int64)

    def add(self, tiles: Block) -> None:
        task, batch = self._task, self._batch
        for _, piece in batch.pieces(tiles):
            rows = frozen(piece.array)
            if piece.weights is not None:
                np.multiply(piece.weights, weight_scale(task.info), out=batch.weights[: len(rows)])
            task.memberships.fill(rows, batch)
            add_totals(
                len(rows), batch.weights, batch.costs, batch.nearest, batch.labels, self.counts, self.sums
            )
            task.moments.add(rows, batch, self._partial, self.sums)

    def absorb(self, sums: Array, counts: Array) -> None:
        merge_sums(self.sums, sums)
        self.counts += counts


@dataclass(frozen=True)
class _Sum:
    memberships: Memberships
    moments: Moments
    shape: Shape  # of the moments
    info: RowsInfo  # of the whole job

    def run(self, shard: Shard) -> Steps[_Part]:
        batches = shard.keep(BATCHES, _Batches).take(shard, self.memberships.k, self.shape)
        row_seconds = _row_seconds(shard.info, self.memberships, self.shape)
        if shard.alone and shard.at_hand and shard.info.rows * row_seconds < THREAD_SECONDS:
            total = _Adder(self, batches[0])  # planning a scan would take as long as the sums
            with shard.source.pin(0, shard.info.rows) as block:
                total.add(block)
            yield None
            return _Part(total.sums, total.counts, [])
        adders: dict[int, _Adder] = {}
        tiler = Tiler(self.info.rows)
        # Pages that are at hand now may be taken back before the pass ends; an array cannot be.
        in_place = shard.alone and shard.at_hand and isinstance(shard.source, ArraySource)

        def visit(block: Block, start: int, thread: int) -> None:
            adder = adders[thread] = adders.get(thread) or _Adder(self, batches[thread])
            if in_place:  # take the tiles that begin in the block, and so copy no fragments
                first, last = (min(next_tile(at), self.info.rows) for at in (start, start + len(block)))
                if first < last:
                    with shard.source.pin(first, last) as tiles:
                        adder.add(tiles)
            else:
                for tiles in tiler.whole_tiles(shard.first_row + start, block):
                    adder.add(tiles)

        yield from _scan(shard, visit, row_seconds, len(batches))
        total, *others = adders.values()
        for other in others:
            total.absorb(other.sums, other.counts)
        return _Part(total.sums, total.counts, tiler.fragments)

    def merge(self, first: _Part, second: _Part) -> _Part:
        total, tiler = _Adder(self, Batch(self.info, self.memberships.k)), Tiler(self.info.rows)
        for part in first, second:
            total.absorb(part.sums, part.counts)
            for fragment in part.fragments:
                for tile in tiler.whole_tiles(*fragment):
                    total.add(tile)
        return _Part(total.sums, total.counts, tiler.fragments)


def scan_batches(
    shard: Shard, memberships: Memberships, use: Callable[[slice, Block, Batch], None]
) -> Steps[None]:
    """Call `use` with each batch's place among the shard's rows, its rows, and their memberships."""
    shape = NoMoments.shape(memberships.k, shard.info.dims)
    batches = shard.keep(BATCHES, _Batches).take(shard, memberships.k, shape)

    def visit(block: Block, start: int, thread: int) -> None:
        for at, piece in batches[thread].pieces(block):
            memberships.fill(frozen(piece.array), batches[thread])
            use(slice(start + at, start + at + len(piece)), piece, batches[thread])

    yield from _scan(shard, visit, _row_seconds(shard.info, memberships, shape), len(batches))


@dataclass(frozen=True)
class Report:
    """Each row's label and distance and, if asked, its memberships and its log-density."""

    memberships: Memberships
    with_memberships: bool = False
    with_densities: bool = False  # for a model whose cost is minus the log-density

    def run(self, shard: Shard) -> Steps[Prediction]:
        rows = shard.info.rows
        labels, distances = np.empty(rows, np.int32), np.empty(rows)
        table = np.empty((rows, self.memberships.k)) if self.with_memberships else None
        densities = np.empty(rows) if self.with_densities else None

        def use(place: slice, piece: Block, batch: Batch) -> None:
            count = len(piece)
            labels[place] = batch.labels[:count]
            np.sqrt(batch.nearest[:count], out=distances[place])
            if table is not None:
                table[place] = batch.table[:, :count].T
            if densities is not None:
                np.negative(batch.costs[:count], out=densities[place])

        yield from scan_batches(shard, self.memberships, use)
        if self.with_memberships and distances.max(initial=0) >= math.sqrt(FARTHEST):
            row = shard.first_row + int(distances.argmax())
            raise LimitError(f"row {row} lies so far from every cluster that its distance overflows float64")
        return Prediction(labels, distances, table, densities)

    def merge(self, first: Prediction, second: Prediction) -> Prediction:
        return Prediction.joined([first, second])
