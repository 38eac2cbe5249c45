"""The Models service."""

import asyncio
from collections.abc import Iterable
from functools import partial
from typing import Any

from chimod_server.rpc.call import Call, request_id
from chimod_server.rpc.catalog import dropping, listing
from chimod_server.rpc.waiting import until_ended
from chimod_server.runtime.backend import TenantBackend
from chimod_server.runtime.jobs.predictor import Predictor
from chimod_server.runtime.scheduling.job import Job
from clio_client.contract.backend import UNARY_BYTES, check_name
from clio_client.contract.blocks import Block
from clio_client.contract.checks import BlockChecker, sole_block
from clio_client.contract.results import Model, Prediction
from clio_client.errors import InputError, LimitError
from clio_client.wire.codec import Decoder

BYTE_SECONDS = 7e-10  # the least that gRPC takes to bring one


async def _save(call: Call) -> None:
    request, decode = await call.request()
    save_as, model = decode(request.save_as), await call.decoded(decode, request.model)
    call.hold(model)
    await call.send(await call.work(call.backend.save_model, model, save_as, request_id(request)))


async def _get(call: Call) -> None:
    name = await call.name()
    await call.make_room("model", name)
    await call.send(model=await call.work(call.backend.model, name))


async def _predict(call: Call) -> None:
    request, decode = await call.request()
    start = request.start
    if start.HasField("rows"):
        predictor, rows = await _with_rows(call, start, decode)
        return await _answer_whole(call, predictor, rows)
    if start.HasField("dataset"):
        model = await _model(call, start, decode)
        make = partial(
            call.backend.predictor, model, _top(start), check_name(start.dataset), start.dataset_id
        )
        async with call.holding(make, Predictor.close) as predictor:
            call.hold(predictor.ready.model)
            await call.send()
            return await _answer(call, predictor.dataset_jobs())
    predictor = await _predictor(call, start, decode)
    call.hold(predictor.ready.model)
    await call.send()
    await _predict_blocks(call, predictor)


async def _predict_blocks(call: Call, predictor: Predictor) -> None:
    checker, received = BlockChecker(), await call.receive()
    while received:
        message, decode = received
        async with call.receiving() as following:
            if checker.accept(block := decode(message.block)):
                await _answer(call, predictor.block_jobs(block, block.nbytes * BYTE_SECONDS))
            received = await following
    checker.finish()


async def _predict_once(call: Call) -> None:
    start, decode = await call.request()
    if not start.HasField("rows"):
        raise InputError("PredictOnce needs `rows`")
    predictor, rows = await _with_rows(call, start, decode)
    if len(rows) > min(predictor.run_rows, UNARY_BYTES // predictor.answer_bytes):
        raise LimitError(f"the answer for {len(rows):,} rows is too large for PredictOnce; call Predict")
    await _answer_whole(call, predictor, rows)


async def _with_rows(call: Call, start: Any, decode: Decoder) -> tuple[Predictor, Block]:
    if start.HasField("dataset"):
        raise InputError("a prediction takes a dataset or `rows`, not both")
    rows = sole_block(decode(start.rows))
    return await _predictor(call, start, decode), rows


async def _predictor(call: Call, start: Any, decode: Decoder) -> Predictor:
    if not start.HasField("model_name"):
        return await _new_predictor(call, start, decode)
    cached = partial(call.backend.cached_predictor, start.model_name, _top(start))
    if predictor := cached():
        return predictor
    # Calls that come together wait for the first, or each would be charged for a copy that only one reads.
    async with call.usage.loading.setdefault(check_name(start.model_name), asyncio.Lock()):
        return cached() or await _new_predictor(call, start, decode)


async def _new_predictor(call: Call, start: Any, decode: Decoder) -> Predictor:
    predictor = await call.work(call.backend.predictor, await _model(call, start, decode), _top(start))
    call.hold(predictor.ready.model)
    return predictor


async def _model(call: Call, start: Any, decode: Decoder) -> Model | str:
    if not start.HasField("source"):
        raise InputError("a prediction must begin with a `start` that has a model or a model's name")
    if start.HasField("model"):
        model: Model = await call.decoded(decode, start.model)
        return model
    await call.make_room("model", check_name(start.model_name))
    return str(start.model_name)


def _top(start: Any) -> int | None:
    return start.top if start.HasField("top") else None


async def _answer_whole(call: Call, predictor: Predictor, rows: Block) -> None:
    if prediction := await call.usage.batcher.predict(predictor, rows):
        await call.send(prediction=prediction)
    else:
        call.hold(predictor.ready.model)
        await _answer(call, predictor.block_jobs(rows))


async def _answer(call: Call, jobs: Iterable[Job[Prediction]]) -> None:
    for job in jobs:
        with call.owning(call.runtime.scheduler.start(job)):
            await until_ended(job)
            prediction = call.collect(job)
        await call.send(prediction=prediction)
        del prediction  # or it would outlive its count while the next job waits


HANDLERS = {
    "Models.Save": _save,
    "Models.List": listing(TenantBackend.models),
    "Models.Get": _get,
    "Models.Drop": dropping(lambda backend, name, _: backend.drop_model(name)),
    "Models.Predict": _predict,
    "Models.PredictOnce": _predict_once,
}
