"""A thread for each running job. Starting one costs a small fit a tenth of its time, so one lingers."""

import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue

LINGER_SECONDS = 1.0


class JobThreads:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._lingering: SimpleQueue[Callable[[], None]] | None = None  # the way to the thread that is idle

    def run(self, work: Callable[[], None]) -> None:
        with self._lock:
            inbox, self._lingering = self._lingering, None
        if inbox is None:
            inbox = SimpleQueue()
            threading.Thread(target=self._serve, args=(inbox,), name="chimod-job", daemon=True).start()
        inbox.put(work)

    def _serve(self, inbox: SimpleQueue[Callable[[], None]]) -> None:
        while True:
            try:
                inbox.get(timeout=LINGER_SECONDS)()
            except Empty:
                with self._lock:
                    if self._lingering is inbox:  # otherwise work is on its way
                        self._lingering = None
                        return
            else:
                with self._lock:
                    if self._lingering is not None:
                        return
                    self._lingering = inbox
