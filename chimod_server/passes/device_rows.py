"""A shard's rows on the card: pages that stay in the device cache, and the rest streaming past them."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import replace
from time import monotonic
from typing import NamedTuple

import numpy as np

from chimod_server.devices.cuda.arena import Workspace
from chimod_server.devices.cuda.arrays import DeviceArray
from chimod_server.devices.cuda.card import Card
from chimod_server.devices.cuda.program import Program, Record
from chimod_server.devices.cuda.transfers import BUFFERS
from chimod_server.passes.resources import Resources
from chimod_server.passes.shard import Shard
from chimod_server.passes.source import Source
from chimod_server.passes.steps import Steps, finish
from clio_client.contract.blocks import Block

# A device page is many host pages: enough, if the limit allows, to hide the launches around its copy.
GOOD_PAGE, LARGEST_PAGE = 128 << 20, 1 << 30
ROW_SCRATCH = 256  # bytes, counted with each row so that a page's scratch arrays are small too
IN_FLIGHT = 4  # spans that the host may run ahead of the card; a turn ends only once they are done
BYTE_SECONDS = 1e-10  # for one core to fill a pinned buffer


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


class DeviceRows:
    def __init__(self, shard: Shard, card: Card) -> None:
        self.shard, self.card = shard, card
        info, tenant = shard.info, shard.resources.device
        assert tenant is not None
        self._share = card.arena.pool.share(tenant.tenant, tenant.quota, tenant.weight)
        self._row_bytes = info.dims * info.dtype.itemsize + 8 * (info.weights is not None)
        self._limit = limit = int(min(card.limit, tenant.quota))
        page_bytes = min(max(GOOD_PAGE, limit // 32), limit // 8, LARGEST_PAGE)
        self.page_rows = max(1, min(info.rows, page_bytes // (self._row_bytes + ROW_SCRATCH)))
        self._starts = range(0, info.rows, self.page_rows)
        self._sizes = [self._row_bytes * min(self.page_rows, info.rows - start) + 4 for start in self._starts]
        key = getattr(shard.source, "cache_key", None) or (self,)
        with card.lock:
            self._pages = card.arena.pages((*key, info.dtype, self.page_rows), self._share, self._sizes)
            self._pages.read(+1)
        self._transit = Workspace(card.arena, self._share)
        self._frames: deque[int] = deque()  # one is read while the other is filled
        self._streamed: int | None = None  # the page in the last frame
        self._released = 0  # an event: the first frame has been read

    @classmethod
    def of(cls, shard: Shard, card: Card) -> DeviceRows:
        return shard.keep("device rows", lambda: cls(shard, card))

    @property
    def nbytes(self) -> int:
        return sum(self._sizes)

    @property
    def spare(self) -> int:
        """Bytes for arrays that a job could do without. A quarter stays for those that it cannot."""
        return self.card.arena.pool.room(self._share) - self._limit // 4

    @contextmanager
    def allocating(self) -> Iterator[Workspace]:
        """A turn in which to fill a new workspace. The caller closes that later, unless this fails."""
        with self.card.turn(), ExitStack() as on_failure:
            yield on_failure.enter_context(closing(Workspace(self.card.arena, self._share)))
            on_failure.pop_all()

    def in_turns[T](self, steps: Steps[T]) -> Steps[T]:
        """Run work that uses the card, which other jobs may have whenever it yields."""
        with closing(steps):
            while True:
                with self.card.turn():
                    try:
                        next(steps)
                    except StopIteration as stop:
                        result: T = stop.value
                        return result
                yield None

    def scan(self, visit: Callable[[Span], None], most: int) -> Steps[None]:
        """Within `in_turns`, let `visit` queue work on every row once, at most `most` rows at a time."""
        self.card.arena.pool.grow(self._pages.prefix)
        running: deque[int] = deque()
        for page in self._order():
            start = self._starts[page]
            stop = min(start + self.page_rows, self.shard.info.rows)
            for first in range(start, stop, most):
                visit(self._bring(page).part(first, min(first + most, stop)))
                running.append(self.card.compute.mark())
                if len(running) > IN_FLIGHT:
                    self.card.driver.wait(running.popleft())
                if monotonic() >= self.shard.resources.deadline:
                    yield None

    def close(self) -> None:
        with self.card.lock:
            self._transit.close()
            self._pages.read(-1)
            self.card.arena.drop(self)  # rows that no other job can name

    def _order(self) -> list[int]:
        """Cached pages spread evenly among the others, so that they are scored while the link is busy."""
        kinds: tuple[list[int], list[int]] = [], []
        for page in range(len(self._starts)):
            kinds[page in self._pages.held].append(page)
        places = {page: place / len(kind) for kind in kinds for place, page in enumerate(kind)}
        return sorted(places, key=places.__getitem__)

    def _bring(self, page: int) -> Span:
        if page in self._pages.held:
            return self._span(page, self._pages.held[page])
        if self.card.arena.claim_transit(self._transit):
            self._frames.clear()
            self._streamed = None
        if page == self._streamed:
            return self._span(page, self._frames[-1])
        address = self._pages.admit(page)
        if address is None:
            return self._stream(page)
        try:
            span = self._upload(self._span(page, address))
        except BaseException:
            self.card.arena.free([address])
            raise
        self._pages.held[page] = address
        return span

    def _stream(self, page: int) -> Span:
        self._streamed = None
        if len(self._frames) < 2:
            self._frames.append(self._transit.array(np.uint8, self._sizes[0]).address)
        else:
            self._frames.rotate()
            self.card.copies.follow(self._released)
        self._released = self.card.compute.mark()
        span = self._upload(self._span(page, self._frames[-1]))
        self._streamed = page
        return span

    def _span(self, page: int, address: int) -> Span:
        info, start = self.shard.info, self._starts[page]
        values = DeviceArray(address, (min(self.page_rows, info.rows - start), info.dims), info.dtype)
        weights = DeviceArray(address + -(-values.nbytes // 8) * 8, (len(values),), np.dtype(np.float64))
        return Span(start, values, None if info.weights is None else weights)

    def _upload(self, span: Span) -> Span:
        """One core cannot fill pinned buffers as fast as the link empties them, so several do."""
        copies = self.card.copies

        def send(block: Block, start: int, _: int) -> None:
            part = span.part(span.start + start, span.start + start + len(block))
            copies.upload(part.values, block.array)
            if part.weights is not None and block.weights is not None:
                copies.upload(part.weights, block.weights)

        readers = Resources(self.shard.resources.budget, min(self.shard.workers, BUFFERS * 3 // 4))
        finish(Shard(_Part(self.shard.source, span.rows), readers).scan(send, self._row_bytes * BYTE_SECONDS))
        self.card.compute.follow(copies.mark())
        return span


class _Part:
    """Some consecutive rows of a source, as a source."""

    def __init__(self, source: Source, rows: slice) -> None:
        self._source, self._first = source, int(rows.start)
        self.info, self.max_pins = replace(source.info, rows=rows.stop - rows.start), source.max_pins

    def cut(self, start: int, want: int, most: int) -> int:
        return self._source.cut(self._first + start, want, most) - self._first

    def pin(self, start: int, stop: int) -> AbstractContextManager[Block]:
        return self._source.pin(self._first + start, self._first + stop)
