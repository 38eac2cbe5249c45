"""Where a job's shards come from, at first and again after a worker is lost."""

from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from copy import deepcopy
from functools import partial
from typing import Protocol

from chimod_server.distributed.connection import Connection
from chimod_server.distributed.limits import WorkerLimits
from chimod_server.distributed.tree import AgentAddress, split
from chimod_server.passes.source import RowsInfo, Source
from chimod_server.passes.steps import Steps
from chimod_server.storage.layout import Form
from clio_client.contract.blocks import Block

PIECE_BYTES = 5 << 20  # over 4 MiB, from which NumPy asks for huge pages
MOST_IN_FLIGHT = 2  # pieces


def stored_bytes(info: RowsInfo) -> int:
    form = Form(info.dims, info.stored_dtype, info.nonzeros is not None, info.weights is not None)
    return int(sum(form.offsets(info.rows, info.nonzeros)))


class ShardSource(Protocol):
    @property
    def info(self) -> RowsInfo: ...

    def plan(self, workers: list[str], limits: WorkerLimits) -> dict[range, str]:
        """Shards that cover the rows in order, none empty, each with the worker that should hold it."""

    def deliver(self, connection: Connection, agents: Mapping[range, AgentAddress]) -> Steps[None]:
        """Give each of these shards to its agent."""


class SentRows:
    """Rows on this machine, sent a piece at a time."""

    def __init__(self, source: Source) -> None:
        self.info, self._source = source.info, source.unwidened()

    def plan(self, workers: list[str], limits: WorkerLimits) -> dict[range, str]:
        return dict(zip(split(self.info.rows, len(workers)), workers, strict=False))

    def deliver(self, connection: Connection, agents: Mapping[range, AgentAddress]) -> Steps[None]:
        waiting = deque((rows, self._pieces(rows)) for rows in agents)
        sending: deque[tuple[range, Iterator[tuple[int, Block]], Future[None]]] = deque()
        needs = {agent.worker for agent in agents.values()}
        try:
            while waiting or sending:
                if not waiting or len(sending) == MOST_IN_FLIGHT:
                    rows, pieces, sent = sending.popleft()
                    # Before the shard's next piece, to keep them in order.
                    yield from connection.wait(sent, needs)
                else:
                    rows, pieces = waiting.popleft()
                if piece := next(pieces, None):
                    append = partial(agents[rows].call, connection.client.rpc, "append", rows, *piece)
                    sending.append((rows, pieces, connection.start(append)))
        finally:
            for *_, sent in sending:
                sent.cancel()

    def _pieces(self, rows: range) -> Iterator[tuple[int, Block]]:
        info, start = self.info, rows.start
        piece_rows = 1 + PIECE_BYTES * info.rows // stored_bytes(info)
        while start < rows.stop:
            most = min(rows.stop - start, piece_rows)
            stop = self._source.cut(start, most, most)
            with self._source.pin(start, stop) as block:
                piece = deepcopy(block)  # the pin must end before the next yield
            yield start, piece
            start = stop
