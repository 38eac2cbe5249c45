"""The calls that only list, look up or drop, which are the same for datasets, models and jobs."""

import asyncio
from collections.abc import Callable, Iterable
from typing import Any

from chimod_server.rpc.call import Call, Handler, request_id
from chimod_server.runtime.backend import TenantBackend
from clio_client.contract.backend import MAX_NAME, check_name

REMEMBERED_DROPS = 1024


def listing(find: Callable[[TenantBackend], Iterable[Any]]) -> Handler:
    async def handle(call: Call) -> None:
        await call.request()
        for record in await call.work(find, call.backend):
            await call.send(record)

    return handle


def by_name(act: Callable[[TenantBackend, str], Any]) -> Handler:
    async def handle(call: Call) -> None:
        await call.send(await call.work(act, call.backend, await call.name()))

    return handle


def dropping(drop: Callable[[TenantBackend, str, str], None]) -> Handler:
    """A repeat gets the first outcome, so it cannot drop something that has since taken the name."""

    async def handle(call: Call) -> None:
        (key, name, dataset_id), drops = await _drop_request(call), call.usage.drops
        if not key or key not in drops:
            drops[key] = asyncio.ensure_future(call.work(drop, call.backend, name, dataset_id))
        outcome = drops[key]
        if len(drops) > REMEMBERED_DROPS:
            drops.popitem(last=False)
        await asyncio.shield(outcome)
        await call.send()

    return handle


async def _drop_request(call: Call) -> tuple[str, str, str]:
    """Only short texts: a remembered error keeps alive the variables of the call that met it."""
    request, _ = await call.request()
    return request_id(request), check_name(request.name), request.dataset_id[:MAX_NAME]


async def _status(call: Call) -> None:
    await call.request()
    await call.send(await call.work(call.backend.status))


HANDLERS = {"Admin.GetStatus": _status}
