"""A server has its kernels compiled in a child process, and only loads the result.

Compiling holds the GIL for seconds, and leaves some 200 MiB behind that no ledger counts.
"""

import importlib
import logging
import os
import pickle
import subprocess
import sys
import threading
from contextlib import suppress
from time import monotonic
from typing import Any

from chimod_server.devices.cpu.kernel_cache import KernelCache
from clio_client.errors import UnavailableError
lazy from chimod_server.engine.warm import warm

IDLE_SECONDS = 3.0  # after which the child ends, and its memory with it
HUNG_SECONDS = 120.0  # after which a child that has not answered is killed; no kernel needs nearly so long

log = logging.getLogger(__name__)


class ChildCompiler:
    """Until it is closed, it compiles all this process's kernels."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._child: subprocess.Popen[bytes] | None = None
        self._idle = threading.Timer(0, self._end_child)
        self._closed = threading.Event()
        self._warming: threading.Thread | None = None
        KernelCache.compile_elsewhere = self

    def __call__(self, module: str, name: str, signature: Any) -> bytes | None:
        """None leaves the kernel to this process, which then also reports what is wrong with it."""
        with self._lock:
            self._idle.cancel()
            try:
                compiled = self._ask((module, name, signature))
            except OSError, EOFError, pickle.PickleError:
                compiled = None
                self._end_child()
            if self._closed.is_set():
                raise UnavailableError("the server is shutting down")
            self._idle = threading.Timer(IDLE_SECONDS, self._end_child)
            self._idle.start()
        if compiled is None:
            log.warning("a kernel is compiled in the server itself", extra={"fields": {"kernel": name}})
        return compiled

    def _ask(self, request: object) -> bytes | None:
        if self._closed.is_set():
            raise EOFError
        if self._child is None:
            self._child = _start_child()
        assert self._child.stdin
        assert self._child.stdout
        watchdog = threading.Timer(HUNG_SECONDS, self._child.kill)
        watchdog.start()
        try:
            self._child.stdin.write(pickle.dumps(request))
            self._child.stdin.flush()
            compiled: bytes | None = pickle.load(self._child.stdout)
        finally:
            watchdog.cancel()
        return compiled

    def _end_child(self) -> None:
        with self._lock:
            if child := self._child:
                self._child = None
                with suppress(OSError), child:  # which closes its pipes, and waits for it
                    child.kill()

    def warm_in_background(self) -> None:
        """Load or compile the common kernels before a call needs them."""
        self._warming = threading.Thread(target=self._warm, name="chimod-warm")
        self._warming.start()

    def _warm(self) -> None:
        began = monotonic()
        with suppress(UnavailableError):
            warm(stop=self._closed)
        if not self._closed.is_set():
            log.info("kernels are warm", extra={"fields": {"seconds": round(monotonic() - began, 3)}})

    def close(self) -> None:
        self._closed.set()
        if child := self._child:
            child.kill()  # first, since a thread that waits for it has the lock
        self._end_child()
        self._idle.cancel()
        if self._warming:
            self._warming.join()
        KernelCache.compile_elsewhere = None


def _start_child() -> subprocess.Popen[bytes]:
    """It has this process's code, and a group of its own, which a terminal's Ctrl-C does not reach."""
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command, pipe = [sys.executable, "-P", "-m", __name__], subprocess.PIPE
    return subprocess.Popen(
        command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, env=env, process_group=0
    )


def _serve_parent() -> None:
    """Until its pipe closes, however that comes about."""
    replies, sys.stdout = sys.stdout.buffer, sys.stderr  # in case a module prints
    while True:
        module, name, signature = pickle.load(sys.stdin.buffer)
        importlib.import_module(module)
        replies.write(pickle.dumps(KernelCache.compiled_for_another(name, signature)))
        replies.flush()


if __name__ == "__main__":
    _serve_parent()
