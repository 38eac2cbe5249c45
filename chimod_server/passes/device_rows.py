"""A shard's rows on the card: pages that stay in the device cache, and the rest streaming past them."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import cache
from time import monotonic

import numpy as np

from chimod_server.devices.cuda.arena import Workspace
from chimod_server.devices.cuda.arrays import DeviceArray
from chimod_server.devices.cuda.card import Card
from chimod_server.passes.card_source import CardSource
from chimod_server.passes.device_uploads import Span, Staging, upload, widen_in_place
from chimod_server.passes.shard import Shard
from chimod_server.passes.steps import Steps
from clio_client.contract.blocks import Array

# A device page is many host pages: enough, if the limit allows, to hide the launches around its copy.
GOOD_PAGE, LARGEST_PAGE = 128 << 20, 2 << 30
ROW_SCRATCH = 256  # bytes, counted with each row so that a page's scratch arrays are small too
IN_FLIGHT = 4  # spans that the host may run ahead of the card; a turn ends only once they are done
MOST_PICKED = 0.5  # of a page's rows: picking more costs the host more than it saves the link

# Says, for each of the shard's rows, whether this pass will read its values. None: any may be read.
type Needed = Callable[[], Array | None]


class DeviceRows:
    def __init__(self, shard: Shard, card: Card) -> None:
        self.shard, self.card = shard, card
        info, tenant, source = shard.info, shard.resources.device, shard.source
        assert tenant is not None
        self._in_place = source.in_place if isinstance(source, CardSource) else None
        self._share = card.arena.pool.share(tenant.tenant, tenant.quota, tenant.weight)
        row_bytes = info.dims * info.dtype.itemsize + 8 * (info.weights is not None)
        self._limit = limit = int(min(card.limit, tenant.quota))
        page_bytes = min(max(GOOD_PAGE, limit // 32), limit // 8, LARGEST_PAGE)
        self.page_rows = max(1, min(info.rows, page_bytes // (row_bytes + ROW_SCRATCH)))
        self._starts = range(0, info.rows, self.page_rows)
        paged = self._starts if self._in_place is None else ()
        self._sizes = [row_bytes * min(self.page_rows, info.rows - start) + 4 for start in paged]
        key = (*(source.cache_key or [self]), info.dtype, self.page_rows)
        with card.lock:
            self._pages = card.arena.pages(key, self._share, self._sizes)
            self._pages.read(+1)
        self._transit = Workspace(card.arena, self._share)
        self._frames: deque[int] = deque()  # one is read while the other is filled
        self._staging: Staging | None = None
        self._streamed: int | None = None  # the page in the last frame
        self._released = 0  # an event: the first frame has been read

    @classmethod
    def of(cls, shard: Shard, card: Card) -> DeviceRows:
        return shard.keep("device rows", lambda: cls(shard, card))

    @property
    def nbytes(self) -> int:
        """Of all the pages."""
        return sum(self._sizes)

    @property
    def resident(self) -> bool:
        """Whether a pass would find every row on the card."""
        return len(self._pages.held) == len(self._sizes)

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
                        step = next(steps)
                    except StopIteration as stop:
                        result: T = stop.value
                        return result
                yield step

    def scan(self, visit: Callable[[Span], None], most: int, needed: Needed = lambda: None) -> Steps[None]:
        """Within `in_turns`, let `visit` queue work on every row once, at most `most` rows at a time.

        `needed` is asked once, if pages have to stream. The values of other rows are then rubbish.
        """
        self.card.arena.pool.grow(self._pages.prefix)
        self._streamed, needed = None, cache(needed)
        running: deque[int] = deque()
        for page in self._order():
            start = self._starts[page]
            stop = min(start + self.page_rows, self.shard.info.rows)
            for first in range(start, stop, most):
                visit(self._bring(page, needed).part(first, min(first + most, stop)))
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

    def _bring(self, page: int, needed: Needed) -> Span:
        start = self._starts[page]
        if self._in_place is not None:
            return Span(start, self._in_place[start : start + self.page_rows], None)
        if page in self._pages.held:
            return self._span(page, self._pages.held[page])
        if self.card.arena.claim_transit(self._transit):
            self._frames.clear()
            self._streamed = self._staging = None
        if page == self._streamed:
            return self._span(page, self._frames[-1])
        if self.shard.info.stored_as is not None:
            self._stage()  # before the page is admitted, as making room may evict it
        address = self._pages.admit(page)
        if address is None:
            return self._stream(page, needed())
        try:
            span = self._fill(self._span(page, address), None)
        except BaseException:
            self.card.arena.free([address])
            raise
        self._pages.held[page] = address
        return span

    def _stream(self, page: int, needed: Array | None) -> Span:
        self._streamed = None
        if len(self._frames) < 2:
            self._frames.append(self._transit.array(np.uint8, self._sizes[0]).address)
        else:
            self._frames.rotate()
            self.card.copies.follow(self._released)
        self._released = self.card.compute.mark()
        span = self._span(page, self._frames[-1])
        few = needed is not None and np.count_nonzero(needed[span.rows]) <= MOST_PICKED * len(span.values)
        wanted = np.flatnonzero(needed[span.rows]) if needed is not None and few else None
        if wanted is None or len(wanted):
            self._fill(span, wanted)
        self._streamed = page
        return span

    def _span(self, page: int, address: int) -> Span:
        info, start = self.shard.info, self._starts[page]
        values = DeviceArray(address, (min(self.page_rows, info.rows - start), info.dims), info.dtype)
        weights = DeviceArray(address + -(-values.nbytes // 8) * 8, (len(values),), np.dtype(np.float64))
        return Span(start, values, None if info.weights is None else weights)

    def _fill(self, span: Span, wanted: Array | None) -> Span:
        source = self.shard.source
        if isinstance(source, CardSource):
            widen_in_place(self.card, source, span)
        else:
            direct = wanted is None and self.shard.info.stored_as is None
            upload(self.card, self.shard, span, None if direct else self._stage(), wanted)
        self.card.compute.follow(self.card.copies.mark())
        return span

    def _stage(self) -> Staging:
        if self._staging is None:
            info, picked = self.shard.info, int(MOST_PICKED * self.page_rows)
            rows = picked if info.stored_as is None else self.page_rows
            values = self._transit.array(info.stored_dtype, rows, info.dims)
            self._staging = Staging(values, self._transit.array(np.int64, picked))
        return self._staging
