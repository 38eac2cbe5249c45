"""Warming a server's common kernels while it already serves.

Compiling holds the GIL for seconds and leaves some 200 MiB behind. So a child process compiles what the disk
lacks, and the server only loads the result.
"""

import logging
import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic

from chimod_server.engine.warm import warm

NICENESS = 10  # of the child, so that calls come first

log = logging.getLogger(__name__)


@contextmanager
def warming() -> Iterator[None]:
    def load() -> None:
        began = monotonic()
        child.wait()
        if not stop.is_set():
            warm(stop=stop)
        if not stop.is_set():
            log.info("kernels are warm", extra={"fields": {"seconds": round(monotonic() - began, 3)}})

    stop, thread = threading.Event(), threading.Thread(target=load, name="chimod-warm")
    command, quiet = [sys.executable, "-P", "-m", __name__], subprocess.DEVNULL
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}  # this process's code, and none other
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, env=env) as child:
        os.setpriority(os.PRIO_PROCESS, child.pid, max(NICENESS, os.nice(0)))
        thread.start()
        try:
            yield
        finally:
            stop.set()
            child.kill()
            thread.join()


def _end_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)  # which returns once the parent has gone, however it went
    os._exit(0)


if __name__ == "__main__":
    threading.Thread(target=_end_with_parent, daemon=True).start()
    warm()
