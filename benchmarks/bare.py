"""A grpcio server that does nothing but what any server must, to measure ours against."""

import multiprocessing
import os
import tempfile
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from multiprocessing.queues import Queue
from pathlib import Path

import grpc

from clio_client.contract.blocks import Array

PIECE_BYTES = 1 << 20  # the size that grpcio moves fastest
THREADS = 4


def pieces(rows: Array) -> Iterator[bytes]:
    raw = rows.data.cast("B")
    return (bytes(raw[at : at + PIECE_BYTES]) for at in range(0, len(raw), PIECE_BYTES))


def _serve(address: str, folder: str, ports: Queue[int]) -> None:
    def store(chunks: Iterator[bytes], _: object) -> bytes:
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            for chunk in chunks:
                file.write(chunk)
            os.fsync(file.fileno())
        return b""

    def drain(chunks: Iterator[bytes], _: object) -> bytes:
        deque(chunks, maxlen=0)
        return b""

    handlers = {
        "Store": grpc.stream_unary_rpc_method_handler(store),
        "Drain": grpc.stream_unary_rpc_method_handler(drain),
        "Echo": grpc.unary_unary_rpc_method_handler(lambda request, _: request),
    }
    server = grpc.server(
        ThreadPoolExecutor(THREADS), [grpc.method_handlers_generic_handler("bare", handlers)]
    )
    ports.put(server.add_insecure_port(address))
    server.start()
    server.wait_for_termination()


@contextmanager
def bare_channel(folder: Path, tcp: bool) -> Iterator[grpc.Channel]:
    """To `/bare/Store`, which writes and syncs a stream; `Drain`, which only reads one; and `Echo`."""
    spawn, address = multiprocessing.get_context("spawn"), "127.0.0.1:0" if tcp else f"unix:{folder}/bare"
    ports = spawn.Queue()
    process = spawn.Process(target=_serve, args=(address, str(folder), ports))
    process.start()
    try:
        port = ports.get(timeout=60)
        with grpc.insecure_channel(f"127.0.0.1:{port}" if tcp else address) as channel:
            yield channel
    finally:
        process.kill()
        process.join()
