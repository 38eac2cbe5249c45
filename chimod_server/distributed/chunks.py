"""The chunks of a Dask array or data frame as a `ShardSource`. Their rows never come to this process."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import dask
import numpy as np
from distributed import futures_of, get_worker
lazy from dask import array

from chimod_server.distributed.connection import Connection
from chimod_server.distributed.limits import WorkerLimits
from chimod_server.distributed.sources import stored_bytes
from chimod_server.distributed.tree import AgentAddress, split
from chimod_server.passes.description import describe
from chimod_server.passes.source import RowsInfo
from chimod_server.passes.steps import Steps
from clio_client.contract.blocks import Block, is_narrow
from clio_client.contract.checks import NO_ROWS
from clio_client.contract.features import features_for
from clio_client.contract.inputs import as_block, check_shape, check_weights
from clio_client.contract.results import Model
from clio_client.errors import DataError, InputError

STATE_BYTES = 256 << 20  # what shards may need of a worker, however few their rows, before they are joined

is_chunked: Callable[[object], bool] = dask.is_dask_collection


class Chunked(NamedTuple):
    """A Dask array or data frame, as the caller gave it."""

    data: Any
    weights: Any
    model: Model | None  # that will predict on the rows, and so decides their columns, scaling and type


class _Chunk(NamedTuple):
    rows: range
    values: Any  # a Dask future
    weights: Any  # another, an array, or None


class Chunks:
    def __init__(self, chunks: list[_Chunk], workers: list[str], info: RowsInfo, model: Model | None) -> None:
        self._chunks, self._workers, self.info, self._model = chunks, workers, info, model

    def plan(self, workers: list[str], limits: WorkerLimits) -> dict[range, str]:
        """Each run of chunks on one worker is a shard there.

        Every shard has centroids and sums of its own. If those would outweigh the rows, neighbouring chunks
        are copied from worker to worker instead, to make one shard each.
        """
        chunks = self._chunks
        runs = [[*run] for _, run in groupby(range(len(chunks)), self._workers.__getitem__)]
        homes = [self._workers[run[0]] for run in runs]
        allowed = min(max(STATE_BYTES, stored_bytes(self.info) // (2 * len(workers))), limits.memory // 4)
        if len(runs) > len(workers) * max(1, allowed // max(limits.need, 1)):
            runs, homes = [[*run] for run in split(len(chunks), len(workers))], workers
        shards = (range(chunks[run[0]].rows.start, chunks[run[-1]].rows.stop) for run in runs)
        return dict(zip(shards, homes, strict=False))

    def deliver(self, connection: Connection, agents: Mapping[range, AgentAddress]) -> Steps[None]:
        last: dict[range, Any] = {}  # a shard's chunks wait for each other, to keep them in order
        shards = iter(sorted(agents, key=lambda rows: rows.start))
        shard = range(0)
        for rows, *parts in self._chunks:
            if rows.start >= shard.stop:
                shard = next(shards, shard)
            if rows.start in shard:
                agent, before = agents[shard], last.get(shard)
                hand = partial(_hand_over, agent.key, shard, rows.start, self.info, self._model)
                last[shard] = connection.client.submit(
                    hand, *parts, before, workers=[agent.worker], pure=False
                )
        yield from connection.gather(last.values(), {agent.worker for agent in agents.values()}, _failure)


def chunks_of(connection: Connection, chunked: Chunked) -> Steps[Chunks]:
    """Compute the chunks if need be, and check them."""
    data, weights, model = chunked
    lengths: Sequence[Any] = [math.nan]  # Dask's mark for what it does not know
    if hasattr(type(data), "rechunk"):  # a Delayed pretends to have every attribute
        check_shape(data.shape)
        data, lengths = data.rechunk({1: -1}), data.chunks[0]
    parts = _futures(connection, data)
    if math.isnan(sum(lengths)):
        lengths = yield from _each(connection, _length, parts)
    ends = [*accumulate(lengths)]
    if not ends[-1]:
        raise DataError(NO_ROWS)
    weighed = [None] * len(parts) if weights is None else (yield from _weights(connection, weights, lengths))
    spans = map(range, [0, *ends], ends, strict=False)
    chunks = [chunk for chunk in map(_Chunk, spans, parts, weighed, strict=True) if chunk.rows]
    parts, starts = [chunk.values for chunk in chunks], [chunk.rows.start for chunk in chunks]
    found = yield from _each(
        connection, partial(_validated, model), parts, [chunk.weights for chunk in chunks], starts
    )
    for chunk, each in zip(chunks, found, strict=True):
        if isinstance(each, InputError):
            raise each
        if each.rows != len(chunk.rows):
            raise DataError(
                f"the chunk at row {chunk.rows.start} has {each.rows} rows, not {len(chunk.rows)}"
            )
        if each.dims != found[0].dims or (each.nonzeros is None) != (found[0].nonzeros is None):
            raise DataError("the chunks must all have the same columns, and be all dense or all sparse")
    dtypes = {each.dtype for each in found} | ({model.centers.dtype} if model else set())
    info = replace(reduce(RowsInfo.followed_by, found), dtype=np.result_type(*dtypes))
    workers = yield from _holders(connection, parts)
    return Chunks(chunks, workers, info, model)


def _futures(connection: Connection, collection: Any) -> list[Any]:
    """One for each chunk, in order."""
    if not hasattr(type(collection), "ndim"):
        raise DataError(f"expected a Dask array or data frame, not a {type(collection).__name__}")
    return sorted(futures_of(connection.client.persist(collection)), key=lambda future: future.key[1:])


def _weights(connection: Connection, weights: Any, lengths: Sequence[int]) -> Steps[list[Any]]:
    """In chunks as long as the data's."""
    if not is_chunked(weights):
        return np.split(check_weights(weights, sum(lengths)), np.cumsum(lengths[:-1], dtype=int))
    parts = _futures(connection, weights)
    shapes = yield from _each(connection, np.shape, parts)
    check_weights(np.broadcast_to(0.0, (sum(shape[0] for shape in shapes), *shapes[0][1:])), sum(lengths))
    as_arrays = map(dask.delayed(np.asarray), parts)
    joined_up = array.concatenate(
        [*map(partial(array.from_delayed, dtype=float), as_arrays, shapes, strict=True)]
    )
    return _futures(connection, joined_up.rechunk((tuple(lengths),)))


def _holders(connection: Connection, parts: list[Any]) -> Steps[list[str]]:
    """A worker that has each, once all are computed."""
    while True:
        while not all(part.done() for part in parts):
            yield from connection.pause()
        if failed := [part for part in parts if part.status in ("error", "cancelled")]:
            yield from connection.gather(failed[:1], (), _failure)
        who_has = yield from connection.wait(connection.start(partial(connection.client.who_has, parts)))
        yield from connection.workers(fresh=True)
        if all(who_has.get(part.key) for part in parts):
            return [min(who_has[part.key]) for part in parts]
        yield from connection.pause()


def _each(
    connection: Connection, function: Callable[..., Any], parts: list[Any], *more: Iterable[Any]
) -> Steps[list[Any]]:
    """Map a function over chunks. Each task is tied to its chunk's worker, or Dask might move the chunk."""

    def attempt() -> Steps[list[Any]]:
        workers = yield from _holders(connection, parts)
        tasks = [
            connection.client.submit(function, *arguments, workers=[worker], pure=False)
            for worker, *arguments in zip(workers, parts, *more, strict=True)
        ]
        return (yield from connection.gather(tasks, workers, _failure))

    return connection.retried(attempt, lambda _: None)


def _failure(error: Exception) -> DataError:
    return DataError(f"Dask could not compute a chunk of the data, or has lost one: {error!r:.300}")


def _length(values: Any) -> int:
    return int(values.shape[0])


def _validated(model: Model | None, values: Any, weights: Any, first_row: int) -> RowsInfo | InputError:
    """An error is returned, so that the first bad row is the one reported, whichever worker met it."""
    try:
        narrow = model is None and isinstance(values, np.ndarray) and is_narrow(values.dtype)
        dtype = values.dtype if narrow else None
        block = as_block(values, weights, first_row, dtype, model.columns if model else None)
        return describe(_features(block, model, first_row), first_row)
    except InputError as error:
        return error


def _hand_over(
    key: str,
    shard: range,
    first_row: int,
    info: RowsInfo,
    model: Model | None,
    values: Any,
    weights: Any,
    _previous: None,  # the task for the shard's chunk before this one, which Dask then runs first
) -> None:
    block = as_block(values, weights, first_row, info.stored_dtype, info.columns)
    get_worker().state.actors[key].receive(shard, first_row, _features(block, model, first_row))


def _features(block: Block, model: Model | None, first_row: int) -> Block:
    return features_for(model, block, first_row) if model else block
