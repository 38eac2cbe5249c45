"""A pass goes down a tree of workers as a task, and comes back up as merged results."""

import asyncio
import pickle
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from distributed.protocol import to_serialize

from chimod_server.passes.shard import Task, commutes

FAN_OUT = 4

type Rpc = Any  # the pool of connections of Dask's client or worker


class WorkerLostError(Exception):
    """Its one argument is the worker's address."""


@dataclass(frozen=True)
class AgentAddress:
    """A job's agent on one worker, which is a Dask actor.

    Dask's own handle is not used: passed to a worker, it starts a client there and keeps the actor alive.
    """

    worker: str
    key: str

    async def call(self, rpc: Rpc, method: str, *arguments: object) -> Any:
        sent = [to_serialize(argument) for argument in arguments]
        try:
            reply = await rpc(self.worker).actor_execute(actor=self.key, function=method, args=sent)
        except (OSError, KeyError) as error:  # no worker there, or one that no longer has the actor
            raise WorkerLostError(self.worker) from error
        if reply["status"] != "OK":
            raise reply["exception"]
        return reply["result"]


@dataclass(frozen=True)
class Branch:
    agent: AgentAddress
    shards: list[range]  # the agent's own
    below: Sequence[Branch] = ()


def as_tree(leaves: Sequence[Branch]) -> list[Branch]:
    """At most `FAN_OUT` branches, each of neighbours, so that their results can merge on the way."""
    groups = (leaves[part.start : part.stop] for part in split(len(leaves), FAN_OUT))
    return [replace(head, below=as_tree(rest)) for head, *rest in groups]


def split(count: int, most: int) -> list[range]:
    """`range(count)` in at most so many even runs, none empty."""
    parts = min(count, most)
    return [range(count * part // parts, count * (part + 1) // parts) for part in range(parts)]


def ask(rpc: Rpc, branches: Iterable[Branch], serial: int, task: bytes) -> asyncio.Future[list[bytes]]:
    """Start a pass on these branches. Each answers with a packed list of `Part`."""
    return asyncio.gather(*(each.agent.call(rpc, "run", serial, task, each) for each in branches))


def packed(value: object) -> bytes:
    """A copy, so its arrays may be reused. They unpack aligned, as kernels need; Dask's frames may not."""
    return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)


@dataclass(frozen=True)
class Part[R]:
    rows: range
    result: R


def merged[R](task: Task[R], parts: Iterable[Part[R]]) -> list[Part[R]]:
    """As few parts as can be: neighbours merge, and so do all others if the task commutes."""
    runs: list[list[Part[R]]] = []
    for part in sorted(parts, key=lambda part: part.rows.start):
        if runs and (commutes(task) or runs[-1][-1].rows.stop == part.rows.start):
            runs[-1].append(part)
        else:
            runs.append([part])
    return [Part(range(run[0].rows.start, run[-1].rows.stop), _by_halves(task, run)) for run in runs]


def merged_replies[R](task: Task[R], replies: Iterable[bytes]) -> list[Part[R]]:
    return merged(task, (part for reply in replies for part in pickle.loads(reply)))


def _by_halves[R](task: Task[R], run: list[Part[R]]) -> R:
    """A result that grows as it merges, such as labels, is then copied only a few times."""
    half = len(run) // 2
    return task.merge(_by_halves(task, run[:half]), _by_halves(task, run[half:])) if half else run[0].result
