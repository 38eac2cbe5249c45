"""A real server in a process of its own, for tests and benchmarks."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from chimod_server.admin import Admin
from clio_client import KMeansClient

ROOT = Path(__file__).parent.parent
COMMAND = [sys.executable, "-m", "chimod_server"]


class ServerProcess:
    """Unless flags say otherwise, it is on the default socket of a user whose XDG_RUNTIME_DIR is `folder`.

    `start` also restarts it on the same data.
    """

    def __init__(self, *flags, tenants=(), env=None, warm=False):
        self.folder = Path(tempfile.mkdtemp(prefix="clio-", dir="/tmp"))  # a socket's path must be short
        self.data_dir = self.folder / "data"
        self.flags = ["--device", "cpu", *([] if warm else ["--no-warm"]), *map(str, flags)]
        self.env = {"PYTHONPATH": str(ROOT), "XDG_RUNTIME_DIR": str(self.folder), **(env or {})}
        self.tokens = {}
        self.process = None
        self._clients = ExitStack()
        for name in tenants:
            self.add_tenant(name)

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_):
        with ExitStack() as closers:
            closers.callback(shutil.rmtree, self.folder)
            closers.callback(self.stop, signal.SIGKILL)
            self._clients.close()

    def start(self):
        command = [*COMMAND, "serve", "--data-dir", self.data_dir, *self.flags]
        with (self.folder / "log").open("a") as log:
            self.process = subprocess.Popen(
                command, stdout=subprocess.PIPE, stderr=log, text=True, env=os.environ | self.env
            )
        with self.process.stdout as output:
            line = output.readline()
        if not line.startswith("listening on "):
            raise RuntimeError(f"the server did not start: {self.log()}")
        self.address = line.removeprefix("listening on ").strip()
        return self

    def stop(self, how=signal.SIGTERM):
        """Returns the exit status."""
        if self.process:
            self.process.send_signal(how)
            return self.process.wait(60)

    def add_tenant(self, name, **quota):
        with Admin.at(self.data_dir, create=True) as admin:
            self.tokens[name] = admin.add_tenant(name, **quota)
        return self.tokens[name]

    def client(self, tenant=None, **options):
        return self.client_with(self.tokens.get(tenant), **options)

    def client_with(self, token, **options):
        """Closed when the server's context ends."""
        return self._clients.enter_context(KMeansClient(self.address, token, **options))

    def log(self):
        return (self.folder / "log").read_text()

    def records(self):
        return [json.loads(line) for line in self.log().splitlines() if line.startswith("{")]

    def files(self):
        return sorted(path.name for path in (self.data_dir / "objects").iterdir())


def eventually(condition, seconds=60):
    """The first true value that `condition` returns."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return value
