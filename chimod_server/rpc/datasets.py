"""The Datasets service."""

from typing import Any

from chimod_server.rpc.call import Call, request_id
from chimod_server.rpc.catalog import by_name, dropping, listing
from chimod_server.runtime.backend import TenantBackend
from chimod_server.runtime.objects.upload import Upload
from clio_client.contract.checks import BlockChecker
from clio_client.errors import DataError, InputError
from clio_client.wire.arrays import CHUNK_BYTES, INLINE_BYTES, checksum
from clio_client.wire.codec import Decoder

BLOCK_BYTES = INLINE_BYTES + CHUNK_BYTES  # what receiving one of the client's blocks takes


async def _register(call: Call) -> None:
    first, decode = await call.request()
    if not first.HasField("start"):
        raise InputError("an upload must begin with `start`")
    options, key = decode(first.start.options), request_id(first.start)
    del first, decode
    if earlier := await call.work(call.backend.uploaded, key):
        return await call.send(dataset=earlier)
    async with call.holding(lambda: call.backend.upload(options, key), Upload.abort) as upload:
        await call.send()
        await _receive_rows(call, upload)
        dataset = await call.work(upload.finish)
    await call.send(dataset=dataset)


async def _receive_rows(call: Call, upload: Upload) -> None:
    """To a server, a cut stream looks like one that has ended: only `finish` tells them apart."""
    checker, total = BlockChecker(), 0

    def append(message: Any, decode: Decoder) -> int:
        block = decode(message.block)
        if checker.accept(block):
            upload.append(block)
        return checksum(block, total)

    received = await call.receive(BLOCK_BYTES)
    while received and received[0].HasField("block"):
        async with call.receiving(BLOCK_BYTES) as following:
            total = await call.work(append, *received)
            del received
            call.discard_messages()
            received = await following
    if not received or not received[0].HasField("finish"):
        raise DataError(f"the upload was cut after {checker.rows} rows, with no `finish`; nothing was stored")
    finish = received[0].finish
    if (finish.rows, finish.checksum) != (checker.rows, total):
        raise DataError(
            f"{finish.rows} rows with checksum {finish.checksum:08x} were sent, but "
            f"{checker.rows} with checksum {total:08x} arrived; nothing was stored"
        )


async def _release(call: Call) -> None:
    await call.request()
    if not call.client:
        raise InputError("Release needs the metadata `clio-client`")
    await call.send(await call.work(call.backend.close))


HANDLERS = {
    "Datasets.Register": _register,
    "Datasets.List": listing(TenantBackend.datasets),
    "Datasets.Get": by_name(TenantBackend.dataset),
    "Datasets.Drop": dropping(TenantBackend.drop),
    "Datasets.Release": _release,
}
