"""Filling a page on the card from a shard's source."""

from contextlib import AbstractContextManager
from dataclasses import replace
from typing import NamedTuple

from chimod_server.devices.cuda.arrays import DeviceArray
from chimod_server.devices.cuda.card import Card
from chimod_server.devices.cuda.program import Program, Record
from chimod_server.devices.cuda.tensors import Tensor, widen
from chimod_server.devices.cuda.transfers import BUFFERS
from chimod_server.passes.card_source import CardSource
from chimod_server.passes.resources import Resources
from chimod_server.passes.shard import Shard
from chimod_server.passes.source import Source
from chimod_server.passes.steps import finish
from clio_client.contract.blocks import Array, Block

BYTE_SECONDS = 1e-10  # for one core to fill a pinned buffer
MOST_READERS = BUFFERS * 3 // 4  # so that each finds a pinned buffer free


class Span(NamedTuple):
    """Consecutive rows on the card. Work queued on the compute stream may read them."""

    start: int
    values: DeviceArray
    weights: DeviceArray | None

    @property
    def rows(self) -> slice:
        return slice(self.start, self.start + len(self.values))

    def part(self, start: int, stop: int) -> Span:
        some = slice(start - self.start, stop - self.start)
        return Span(start, self.values[some], None if self.weights is None else self.weights[some])

    def record(self, program: Program) -> Record:
        count, dims = self.values.shape
        return program.record("Rows", values=self.values, weights=self.weights, count=count, dims=dims)


class Staging(NamedTuple):
    """Where rows land that are narrow, or that are only some of a page's."""

    values: DeviceArray  # in the stored type
    positions: DeviceArray


def widen_in_place(card: Card, source: CardSource, span: Span) -> None:
    widen(card, card.copies, Tensor.of(source.tensor.first[span.rows]), span.values)
    if span.weights is not None and source.weights is not None:
        card.copies.upload(span.weights, source.weights[span.rows])


def upload(card: Card, shard: Shard, span: Span, staging: Staging | None, wanted: Array | None) -> None:
    """Send the span's rows, or only those at the `wanted` positions in it, on the stream of copies."""
    copies, landing = card.copies, span.values if staging is None else staging.values

    def send(block: Block, start: int, _: int) -> None:
        first, stop, values = start, start + len(block), block.array
        if span.weights is not None and block.weights is not None:
            copies.upload(span.weights[first:stop], block.weights)
        if wanted is not None:
            first, stop = wanted.searchsorted([first, stop]).tolist()
            values = values.take(wanted[first:stop] - start, axis=0)
        copies.upload(landing[first:stop], values)

    # One core cannot fill pinned buffers as fast as the link empties them, so several do.
    readers = Resources(shard.resources.budget, min(shard.workers, MOST_READERS))
    row_seconds = landing[:1].nbytes * BYTE_SECONDS
    finish(Shard(_Part(shard.source.unwidened(), span.rows), readers).scan(send, row_seconds))
    if staging is None:
        return
    count, placed = len(span.values), None
    if wanted is not None:
        count, placed = len(wanted), staging.positions[: len(wanted)]
        copies.upload(placed, wanted)
    widen(card, copies, Tensor.of(landing[:count]), span.values, placed=placed)


class _Part(Source):
    """Some consecutive rows of a source."""

    def __init__(self, source: Source, rows: slice) -> None:
        self._source, self._first = source, int(rows.start)
        self.info, self.max_pins = replace(source.info, rows=rows.stop - rows.start), source.max_pins

    def cut(self, start: int, want: int, most: int) -> int:
        return self._source.cut(self._first + start, want, most) - self._first

    def pin(self, start: int, stop: int) -> AbstractContextManager[Block]:
        return self._source.pin(self._first + start, self._first + stop)
