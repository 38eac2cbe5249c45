"""The Models service."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing
from functools import partial

from chimod_server.rpc.call import Call, request_id
from chimod_server.rpc.catalog import dropping, listing
from chimod_server.rpc.waiting import released, until_ended
from chimod_server.runtime.backend import TenantBackend
from chimod_server.runtime.jobs.predictor import Predictor
from chimod_server.runtime.scheduling.job import Job
from clio_client.contract.backend import check_name
from clio_client.contract.checks import BlockChecker, sole_block
from clio_client.contract.results import Prediction
from clio_client.errors import InputError


async def _save(call: Call) -> None:
    request, decode = await call.request()
    save_as, model = decode(request.save_as), await call.decoded(decode, request.model)
    await call.send(await call.work(call.backend.save_model, model, save_as, request_id(request)))


async def _get(call: Call) -> None:
    model = await call.work(call.backend.model, await call.name())
    call.hold(model)
    await call.send(model=model)


async def _predict(call: Call) -> None:
    first, decode = await call.request()
    start = first.start
    if not start.HasField("source"):
        raise InputError("a prediction must begin with a `start` that has a model or a model's name")
    model = (
        await call.decoded(decode, start.model) if start.HasField("model") else check_name(start.model_name)
    )
    dataset = check_name(start.dataset) if start.HasField("dataset") else None
    rows = sole_block(decode(start.rows)) if start.HasField("rows") else None
    if rows is not None and dataset is not None:
        raise InputError("a prediction takes a dataset or `rows`, not both")
    make = partial(call.backend.predictor, model, dataset, start.dataset_id)
    quick = dataset is None and not (isinstance(model, str) or decode.chunks)  # small, and not on disk
    async with _at_once(make) if quick else call.holding(make, Predictor.close) as predictor:
        call.hold(predictor.model)
        if rows is not None:
            return await _answer(call, predictor.start(rows))
        await call.send()
        if dataset is None:
            return await _predict_blocks(call, predictor)
        while job := predictor.start_next():
            await _answer(call, job)


@asynccontextmanager
async def _at_once(make: Callable[[], Predictor]) -> AsyncIterator[Predictor]:
    with closing(make()) as predictor:
        yield predictor


async def _predict_blocks(call: Call, predictor: Predictor) -> None:
    checker = BlockChecker()
    while received := await call.receive():
        message, decode = received
        block = decode(message.block)
        if checker.accept(block):
            await _answer(call, predictor.start(block))
    checker.finish()


async def _answer(call: Call, job: Job[Prediction]) -> None:
    with released(job):
        await until_ended(job)
        prediction = job.result()
    await call.send(prediction=prediction)


HANDLERS = {
    "Models.Save": _save,
    "Models.List": listing(TenantBackend.models),
    "Models.Get": _get,
    "Models.Drop": dropping(lambda backend, name, _: backend.drop_model(name)),
    "Models.Predict": _predict,
}
