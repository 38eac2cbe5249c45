"""The two calls that stream a caller's rows.

Rows are read on the caller's own thread, so that an error from its iterator reaches it as raised, and
the next block is made ready while gRPC's thread sends the last.
"""

import math
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from typing import Any

from clio_client.contract.backend import Dataset
from clio_client.contract.blocks import Block
from clio_client.contract.results import Prediction
from clio_client.errors import UnavailableError
from clio_client.scope import NeedsThread, Scope, on_loop
from clio_client.transport.connection import Connection, Reply
from clio_client.wire.arrays import INLINE_BYTES, REQUEST_INLINE_BYTES, checksum
from clio_client.wire.codec import encode
from clio_client.wire.schema import method


class _Outbox:
    """Messages on their way from the caller's thread to gRPC's."""

    def __init__(self, name: str, room: float) -> None:
        self._kind, self._room = method(name).request, room
        self._messages: deque[bytes] = deque()
        self._changed = threading.Condition()
        self.closed = False

    def send(self, **request: Any) -> None:
        for message in encode(self._kind, request, REQUEST_INLINE_BYTES):
            with self._changed:
                self._changed.wait_for(lambda: self.closed or len(self._messages) < self._room)
                self._messages.append(message)
                self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self.closed = True
            self._changed.notify_all()

    def __iter__(self) -> Iterator[bytes]:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self.closed or self._messages)
                if not self._messages:
                    return
                message = self._messages.popleft()
                self._changed.notify_all()
            yield message


@contextmanager
def _dialogue(
    connection: Connection, name: str, limits: Scope, room: float
) -> Iterator[tuple[_Outbox, Iterator[Reply]]]:
    if on_loop.get():
        raise NeedsThread
    with (
        closing(_Outbox(name, room)) as outbox,
        connection.stream(name, iter(outbox), limits) as (call, replies),
    ):
        if not call.add_callback(outbox.close):
            outbox.close()
        yield outbox, replies


def upload(connection: Connection, start: dict[str, Any], blocks: Iterable[Block]) -> Dataset:
    spent = False

    def attempt(limits: Scope) -> Dataset | None:
        nonlocal spent
        with _dialogue(connection, "Datasets.Register", limits, room=2) as (outbox, replies):
            outbox.send(start=start)
            reply, decode = next(replies)
            if not reply.HasField("dataset"):  # or else an earlier attempt got through
                if spent:
                    return None
                spent = isinstance(blocks, Iterator)
                _send_rows(outbox, blocks)
                ((reply, decode),) = replies
            dataset: Dataset = decode(reply.dataset)
            return dataset

    if (dataset := connection.retried(attempt)) is None:
        raise UnavailableError("the upload was cut, and an iterator cannot be read again; nothing was stored")
    return dataset


def _send_rows(outbox: _Outbox, blocks: Iterable[Block]) -> None:
    rows = total = 0
    for block in blocks:
        for piece in block.pieces(INLINE_BYTES):
            outbox.send(block=piece)
            rows, total = rows + len(piece), checksum(piece, total)
            if outbox.closed:
                return  # the call has failed, and its reply says why
    outbox.send(finish={"rows": rows, "checksum": total})


def predictions(
    connection: Connection, start: dict[str, Any], blocks: Iterable[Block]
) -> Iterator[Prediction]:
    """Retried only until the server accepts `start`, since a named model may be replaced in between."""
    backoff, accepted = connection.backoff(), False
    while True:
        try:
            with _dialogue(connection, "Models.Predict", backoff.limits, math.inf) as (outbox, replies):
                outbox.send(start=start)
                next(replies)
                accepted = True
                yield from _one_ahead(outbox, blocks, (decode(reply.prediction) for reply, decode in replies))
                return
        except UnavailableError as error:
            if accepted:
                raise
            backoff.pause(error)


def _one_ahead(
    outbox: _Outbox, blocks: Iterable[Block], answers: Iterator[Prediction]
) -> Iterator[Prediction]:
    """Send each block before reading the answers to the last, so that the server is never idle."""
    owed = 0  # rows
    for block in blocks:
        outbox.send(block=block)
        while owed:
            answer = next(answers)
            owed -= len(answer.labels)
            yield answer
        owed = len(block)
    outbox.close()
    yield from answers
