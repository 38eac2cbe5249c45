"""Small predictions, with no job: the smallest on the event loop, the rest on a thread and in batches.

A tenant has one batch running at a time, so this path never takes more than one core from the others' turns.
Calls that arrive meanwhile form the next batch, which reads a large model once for them all. None waits for
company.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass

import numpy as np

from chimod_server.runtime.jobs.predictor import QUICK_BYTES, QUICK_SECONDS, Predictor
from clio_client.contract.backend import parts_of
from clio_client.contract.blocks import Array, Block, Csr
from clio_client.contract.results import Prediction

LOOP_SECONDS = 2e-4  # less than it costs to go to a thread and back
BATCH_SECONDS = 2 * QUICK_SECONDS  # of its requests one by one; together they take less


@dataclass(eq=False)
class _Request:
    predictor: Predictor
    rows: Array | Csr
    seconds: float
    answer: asyncio.Future[Prediction | None]

    @property
    def kind(self) -> Hashable:
        """Requests of one kind can be served as one."""
        if isinstance(self.rows, Csr):
            return self
        return self.predictor.ready, self.predictor.top, self.rows.dtype

    @property
    def nbytes(self) -> int:
        return max(self.rows.nbytes, len(self.rows) * self.predictor.answer_bytes)


class Batcher:
    """One tenant's. Only the event loop touches it."""

    def __init__(self, on_thread: Callable[..., Awaitable[list[Prediction | None]]]) -> None:
        self._on_thread = on_thread
        self._queue: deque[_Request] = deque()
        self._serving: asyncio.Task[None] | None = None

    async def predict(self, predictor: Predictor, block: Block) -> Prediction | None:
        """None if these rows need a job."""
        if (quick := predictor.quick_rows(block)) is None:
            return None
        rows, seconds = quick
        if seconds <= LOOP_SECONDS:
            return predictor.at_once(rows)
        request = _Request(predictor, rows, seconds, asyncio.get_running_loop().create_future())
        self._queue.append(request)
        self._serving = self._serving or asyncio.create_task(self._serve())
        return await request.answer

    async def _serve(self) -> None:
        while self._queue:
            batch = _next_batch(self._queue)
            try:
                answers = await self._on_thread(_predicted, batch)
            except Exception:  # each one's job will meet the error, and report it
                answers = [None] * len(batch)
            for request, answer in zip(batch, answers, strict=True):
                if not request.answer.done():  # or else its call was cancelled
                    request.answer.set_result(answer)
        self._serving = None


def _next_batch(queue: deque[_Request]) -> list[_Request]:
    """The oldest request, and those of its kind that fit beside it."""
    batch = [queue.popleft()]
    kind, seconds, nbytes = batch[0].kind, batch[0].seconds, batch[0].nbytes
    for request in [each for each in queue if each.kind == kind]:
        seconds, nbytes = seconds + request.seconds, nbytes + request.nbytes
        if seconds > BATCH_SECONDS or nbytes > QUICK_BYTES:
            break
        queue.remove(request)
        batch.append(request)
    return batch


def _predicted(batch: list[_Request]) -> list[Prediction | None]:
    if len(batch) > 1:
        rows = np.concatenate([Block(request.rows).array for request in batch])
        if whole := batch[0].predictor.at_once(rows):
            return [*parts_of(whole, [len(request.rows) for request in batch])]
    # One caller's bad row must not send the others to jobs.
    return [request.predictor.at_once(request.rows) for request in batch]
