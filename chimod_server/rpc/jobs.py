"""The Jobs service."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any

from chimod_server.rpc.call import Call, request_id
from chimod_server.rpc.catalog import by_name, listing
from chimod_server.rpc.waiting import changes, ended_within, until_ended
from chimod_server.runtime.backend import TenantBackend
from chimod_server.runtime.jobs.fit import Fit
from chimod_server.runtime.jobs.update import updated_model
from chimod_server.runtime.scheduling.job import Job
from clio_client.contract.backend import FitRequest, check_name
from clio_client.contract.checks import sole_block
from clio_client.contract.results import KMeansResult
from clio_client.errors import DeadlineError, InputError, NotFoundError

PROGRESS_SECONDS = 0.02  # events that come faster than this share a message
MOST_EVENTS = 500  # in a message: encoding them holds up the loop


async def _fit_request(call: Call) -> tuple[FitRequest, bool]:
    message, decode = await call.request()
    request_id(message.request)
    request = await call.decoded(decode, message.request)
    if request.rows is None:
        check_name(request.dataset)
    else:
        sole_block(request.rows)
    call.discard_messages()
    return request, message.progress


async def _fit(call: Call) -> None:
    request, progress = await _fit_request(call)
    async with _started(call, request) as job:
        await (_send_events(call, job, 0, stages=True) if progress else until_ended(job))
        await call.send(result=call.collect(job))


@asynccontextmanager
async def _started(call: Call, request: FitRequest) -> AsyncIterator[Fit]:
    """It starts on the loop, which is quicker, unless it may have to read a model or compile a kernel."""
    start, rows = partial(call.backend.start, request), request.rows
    form = None if rows is None else (type(rows.values), rows.values.dtype, rows.weights is None)
    kind = request.params.module, form
    if (model := updated_model(request)) is not None:
        with suppress(NotFoundError):
            await call.make_room("model", model)
    elif kind in call.shared.compiled:
        with call.owning(start()) as job:
            yield job
        return
    async with call.holding(start, call.runtime.scheduler.release) as job:
        call.shared.compiled.add(kind)
        yield job


async def _submit(call: Call) -> None:
    request, _ = await _fit_request(call)
    if request.rows is not None:
        raise InputError("a submitted job needs a dataset, not `rows`")
    await call.send(await call.work(call.backend.submit, request))


async def _found(call: Call, job_id: str) -> Job[KMeansResult]:
    job: Job[KMeansResult] = await call.work(call.backend.find, check_name(job_id))
    if job.ended:
        call.hold(job.log)
    return job


async def _watch(call: Call) -> None:
    request, _ = await call.request()
    job = await _found(call, request.id)
    await call.send(cursor=request.cursor)
    await _send_events(call, job, request.cursor, stages=False)
    if job.parked and job.error:
        raise job.error  # which tells the watcher to come back


async def _send_events(call: Call, job: Job[Any], cursor: int, stages: bool) -> None:
    """A reader that stalls holds up only this loop; the job writes to its log and carries on."""
    shown = None
    with changes(job, events=True) as changed:
        while True:
            changed.clear()
            ended, latest = job.ended, job.progress
            events, cursor = job.log.after(cursor, MOST_EVENTS)
            if stages and latest and latest is not shown:
                shown, events = latest, sorted([*events, latest], key=lambda event: event.elapsed)
            if events:
                await call.send(events=events, cursor=cursor)
            if cursor < job.log.count and len(events) >= MOST_EVENTS:
                continue
            if ended:
                return
            await changed.wait()
            await ended_within(job, PROGRESS_SECONDS if events else 0)


async def _result(call: Call) -> None:
    request, _ = await call.request()
    job = await _found(call, request.id)
    await call.send()
    timeout = max(0.0, request.timeout) if request.HasField("timeout") else None
    if not await ended_within(job, timeout):
        raise DeadlineError(f"job {job.id} is still {job.state}, and the timeout has passed")
    if job.state == "done" and job.durable:
        await call.make_room("job", job.id)
    await call.send(result=await call.work(job.result))


HANDLERS = {
    "Jobs.Fit": _fit,
    "Jobs.Submit": _submit,
    "Jobs.List": listing(TenantBackend.jobs),
    "Jobs.Get": by_name(TenantBackend.job),
    "Jobs.Watch": _watch,
    "Jobs.GetResult": _result,
    "Jobs.Cancel": by_name(TenantBackend.cancel),
}
