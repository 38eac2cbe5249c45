"""Moving rows along in bounded memory: on several threads, in other sizes, or by way of the disk."""

import os
import pickle
import tempfile
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from itertools import repeat, takewhile
from typing import IO, Any

from clio_client.errors import ResourceError

THREADS = 1 + min(8, os.process_cpu_count() or 1)  # one runs while another waits for the interpreter
SPARE_TASKS = 2  # so that no thread idles while the caller stores a result
RUN_VALUES = 1 << 16  # which stay in the processor's cache
SPOOL_BYTES = 16 << 20  # kept in memory; more goes to a temporary file with no name


def in_order[T](tasks: Iterable[Callable[[], T]], threads: int = THREADS) -> Generator[T]:
    """The tasks' results, worked out a few ahead of the caller."""
    pending: deque[Future[T]] = deque()
    with ThreadPoolExecutor(threads, "clio-tables") as pool:
        for task in tasks:
            pending.append(pool.submit(task))
            if len(pending) > threads + SPARE_TASKS:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def read_ahead[T](items: Iterable[T]) -> Iterator[T]:
    """The same items, made by another thread while the caller works on the earlier ones."""
    end: Any = object()
    with closing(in_order(repeat(partial(next, iter(items), end)), threads=1)) as made:
        yield from takewhile(lambda item: item is not end, made)


def exhaust(items: Iterable[object]) -> None:
    for _ in items:
        pass


class Rebatcher:
    """Hands out the rows of sliceable pieces in any other sizes."""

    def __init__(self, pieces: Iterable[Any]) -> None:
        self._pieces = iter(pieces)
        self._rest: Any = ()

    def peek(self) -> Any:
        """Wait for more rows, and give the piece that has them; an empty one at the end."""
        while not len(self._rest) and (piece := next(self._pieces, None)) is not None:
            self._rest = piece
        return self._rest

    def take(self, rows: int) -> list[Any]:
        """Slices with this many rows in all, or fewer at the end."""
        slices = []
        while rows and (count := min(rows, len(self.peek()))):
            slices.append(self._rest[:count])
            self._rest, rows = self._rest[count:], rows - count
        return slices


class Spool[T]:
    """Keeps items for a later pass, so that the input is read only once, and may be a pipe."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._count = file, 0

    def append(self, item: T) -> None:
        try:
            pickle.dump(item, self._file, protocol=5)
            self._file.flush()
        except OSError as error:
            raise ResourceError(f"cannot write to {tempfile.gettempdir()}: {error.strerror}") from None
        self._count += 1

    def watch(self, items: Iterable[T]) -> Iterator[T]:
        for item in items:
            self.append(item)
            yield item

    def __iter__(self) -> Iterator[T]:
        self._file.seek(0)
        return (pickle.load(self._file) for _ in range(self._count))


@contextmanager
def spool() -> Iterator[Spool[Any]]:
    with tempfile.SpooledTemporaryFile(SPOOL_BYTES) as file:
        yield Spool(file)
