"""One dataset's pages in memory: which are where, and who has them pinned."""

import threading
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from chimod_server.storage.eviction import Pool, Prefix, Share
from chimod_server.storage.frames import ABSENT, LOADING, READY, Frames
from chimod_server.storage.layout import Layout, Paths
from chimod_server.storage.page_files import PageReader
from clio_client.contract.blocks import Block
from clio_client.errors import StorageError

LOAD_BYTES = 4 << 20  # the most that one block waits for, so that a cold pass still yields often
TABLE_BYTES = 96  # of memory for each page, whether or not it is cached


@dataclass
class Counts:
    """What one job did to the cache."""

    faults: int = 0
    evicts: int = 0
    get_errors: int = 0


class PageCache:
    """The kept prefix lies in one run of frames. Other pages pass through a few spare frames.

    The pool pays for the prefix. Jobs pay for the spare frames, which last only while one has the cache open.
    """

    def __init__(
        self, paths: Paths, layout: Layout, what: str, pool: Pool, share: Share, most: int, spare: int
    ) -> None:
        """At most `most` pages are ever in memory, of which up to `spare` stream."""
        self.layout, self.spare = layout, spare
        self._paths, self._what, self._pool = paths, what, pool
        sizes = np.array(layout.nbytes[: (most if most >= layout.pages else most - spare) + 1])
        sizes[1:] += TABLE_BYTES * layout.pages
        keepable = bisect_right(sizes.data, pool.limit) - 1
        self._prefix = Prefix(share, sizes.data[: keepable + 1], self._shrunk)
        self._kept = Frames(layout, [offsets[keepable] for offsets in layout.offsets], keepable)
        self._streaming: list[Frames] = []  # least recently used first
        self._load_pages = max(1, LOAD_BYTES * layout.pages // layout.nbytes[-1])
        self._overhang = False  # frames past the prefix may hold pages
        self.users = 0
        self._reader: PageReader | None = None
        self._lock = pool.lock
        self._changed = threading.Condition(pool.lock)

    def open(self) -> None:
        with self._lock:
            self.users += 1
            self._prefix.busy = True

    def close(self) -> None:
        with self._lock:
            self.users -= 1
            if not self.users:
                self._prefix.busy = False
                self._streaming.clear()
                if self._reader:
                    self._reader.close()
                    self._reader = None

    def clear(self) -> None:
        self._pool.remove(self._prefix)

    def grow(self, counts: Counts) -> None:
        with self._lock:
            counts.evicts += self._pool.grow(self._prefix)

    @property
    def kept_rows(self) -> int:
        return self.layout.rows[self._prefix.pages]

    def reader(self) -> PageReader:
        """It lasts while any job has the cache open."""
        with self._lock:
            self._reader = self._reader or PageReader(self._paths, self.layout, self._what)
            return self._reader

    def cut(self, start: int, want: int, most: int) -> int:
        """Kept pages make blocks of any length. One that streams goes whole to one thread, if it can."""
        rows, kept, page = self.layout.rows, self._prefix.pages, self.layout.page_of(start)
        if page >= kept:
            return rows[page + 1] if rows[page + 1] - start <= most else start + want
        absent = self._kept.states.find(ABSENT, page, kept)
        return min(start + want, rows[kept if absent < 0 else min(kept, absent + self._load_pages)])

    @contextmanager
    def pin(self, start: int, stop: int, counts: Counts) -> Iterator[Block]:
        first, last = self.layout.page_of(start), self.layout.page_of(stop - 1)
        with self._lock:
            if first == last >= self._prefix.pages:
                frames = self._spare_frame(first, counts)
            else:
                frames = self._kept
                self._overhang |= last >= self._prefix.pages  # the prefix has shrunk since the cut
            low, high = first - frames.first, last + 1 - frames.first
            frames.pins.append(high)
        try:
            while (slot := self._claim(frames, low, high)) >= 0:
                self._load(frames, slot, counts)
            yield frames.block(first, start, stop)
        finally:
            with self._lock:
                frames.pins.remove(high)
                if frames is not self._kept:
                    self._changed.notify_all()
                elif self._overhang:
                    self._shrunk()

    def _spare_frame(self, page: int, counts: Counts) -> Frames:
        """The frame that has this page, or else one that can take it. Waits while all are pinned."""
        while (frame := self._frame_for(page)) is None:
            self._changed.wait()
        if frame.first != page:
            if frame.states[0] == READY:
                counts.evicts += 1
            frame.first, frame.states[0] = page, ABSENT
        self._streaming = [*(other for other in self._streaming if other is not frame), frame]
        return frame

    def _frame_for(self, page: int) -> Frames | None:
        if frame := next((frame for frame in self._streaming if frame.first == page), None):
            return frame
        if len(self._streaming) < self.spare:
            return Frames(self.layout, self.layout.largest(), 1)
        return next((frame for frame in self._streaming if not frame.pins), None)

    def _claim(self, frames: Frames, low: int, high: int) -> int:
        """A frame among these for the caller to load, or -1 once all are ready."""
        with self._lock:
            while (slot := frames.states.find(ABSENT, low, high)) < 0:
                if frames.states.find(LOADING, low, high) < 0:
                    return -1
                self._changed.wait()
            frames.states[slot] = LOADING
            return slot

    def _load(self, frames: Frames, slot: int, counts: Counts) -> None:
        state = ABSENT
        try:
            self.reader().read(frames.first + slot, frames.buffers(frames.first + slot))
            state = READY
        except StorageError:
            with self._lock:
                counts.get_errors += 1
            raise
        finally:
            with self._lock:
                frames.states[slot] = state
                counts.faults += state == READY
                self._changed.notify_all()

    def _shrunk(self) -> None:
        """Free what lies past the prefix; what is pinned there goes when it is unpinned."""
        needed = max([self._prefix.pages, *self._kept.pins])
        self._kept.trim(needed)
        self._overhang = needed > self._prefix.pages
