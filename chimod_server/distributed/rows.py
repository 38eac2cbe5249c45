"""The `Rows` of a job whose shards are on workers."""

from collections import Counter
from concurrent.futures import wait
from contextlib import suppress
from functools import partial
from typing import Any
from uuid import uuid4

from chimod_server.distributed.agent import Agent
from chimod_server.distributed.connection import Connection
from chimod_server.distributed.limits import WorkerLimits
from chimod_server.distributed.sources import ShardSource
from chimod_server.distributed.tree import AgentAddress, Branch, as_tree, ask, merged_replies, packed
from chimod_server.passes.fetch import fetched
from chimod_server.passes.resources import Resources
from chimod_server.passes.shard import Task
from chimod_server.passes.steps import Steps
from clio_client.contract.blocks import Array
from clio_client.errors import UnavailableError

CLOSE_SECONDS = 1.0  # how long the end of a job waits to hear that the workers are free


class WorkerRows:
    """Shards keep their boundaries for the whole job, and may move from worker to worker."""

    def __init__(
        self, connection: Connection, source: ShardSource, limits: WorkerLimits, resources: Resources
    ) -> None:
        self.info = source.info
        self.resources = resources  # of the job's own process, for its work between passes
        self._connection, self._source, self._limits = connection, source, limits
        self._homes: dict[range, str] = {}  # where each shard belongs
        self._places: dict[range, str] = {}  # where it is, or is going: elsewhere while its home is lost
        self._undelivered: set[range] = set()
        self._agents: dict[str, AgentAddress] = {}
        self._actors: dict[str, Any] = {}  # the Dask futures that keep the agents alive
        self._serial = 0

    def run[R](self, task: Task[R]) -> Steps[R]:
        replies = yield from self._connection.retried(partial(self._pass, packed(task)), self._forget)
        (whole,) = merged_replies(task, replies)
        return whole.result

    def fetch(self, positions: Array) -> Steps[Array]:
        return fetched(self, positions)

    def close(self) -> None:
        calls = [partial(agent.call, self._connection.client.rpc, "close") for agent in self._agents.values()]
        with suppress(UnavailableError):  # workers stop when they lose their scheduler
            _, late = wait([self._connection.start(call) for call in calls], CLOSE_SECONDS)
            for call in late:
                call.cancel()
        for worker in list(self._actors):
            self._forget(worker)

    def _pass(self, task: bytes) -> Steps[list[bytes]]:
        yield from self._place_shards()
        held: dict[str, list[range]] = {}
        for rows in self._homes:
            held.setdefault(self._places[rows], []).append(rows)
        branches = as_tree([Branch(self._agents[worker], shards) for worker, shards in held.items()])
        self._serial += 1
        asked = self._connection.start(
            partial(ask, self._connection.client.rpc, branches, self._serial, task)
        )
        return (yield from self._connection.wait(asked, held))

    def _place_shards(self) -> Steps[None]:
        """See that every shard is on a live worker."""
        live = yield from self._connection.workers()
        self._homes = self._homes or self._source.plan(live, self._limits)
        for worker in self._actors.keys() - live:
            self._forget(worker)
        for rows, worker in self._wanted_places(live).items():
            if (old := self._places.get(rows)) != worker:
                if old in self._agents:
                    drop = partial(self._agents[old].call, self._connection.client.rpc, "drop", rows)
                    yield from self._connection.wait(self._connection.start(drop), [old])
                self._places[rows] = worker
                self._undelivered.add(rows)
        if self._undelivered:
            yield from self._start_agents({*self._places.values()} - self._agents.keys())
            agents = {rows: self._agents[self._places[rows]] for rows in self._undelivered}
            yield from self._source.deliver(self._connection, agents)
            self._undelivered.clear()

    def _wanted_places(self, live: list[str]) -> dict[range, str]:
        """An idle worker, such as a new one, inherits from a lost one. Until then, the others stand in."""
        homes = {*self._homes.values()}
        if homes.issubset(live):
            return self._homes
        heirs = dict(zip(sorted(homes.difference(live)), sorted({*live} - homes), strict=False))
        self._homes = {rows: heirs.get(home, home) for rows, home in self._homes.items()}
        wanted = {
            rows: home if home in live else self._places.get(rows, "") for rows, home in self._homes.items()
        }
        load: Counter[str] = Counter()
        for rows, worker in sorted(wanted.items(), key=lambda item: not item[1]):
            wanted[rows] = worker or min(live, key=load.__getitem__)
            load[wanted[rows]] += len(rows)
        return wanted

    def _start_agents(self, workers: set[str]) -> Steps[None]:
        for worker in workers:
            self._actors[worker] = self._connection.client.submit(
                Agent,
                self._limits,
                self.info,
                key=f"chimod-agent-{uuid4().hex}",
                workers=[worker],
                actor=True,
            )
        yield from self._connection.gather(map(self._actors.get, workers), workers, _failure)
        self._agents |= {worker: AgentAddress(worker, self._actors[worker].key) for worker in workers}

    def _forget(self, worker: str) -> None:
        self._agents.pop(worker, None)
        if actor := self._actors.pop(worker, None):
            actor.release()
        self._places = {rows: place for rows, place in self._places.items() if place != worker}


def _failure(_: Exception) -> UnavailableError:
    return UnavailableError("cannot start on Dask: its scheduler and workers need this version of clio-ml")
