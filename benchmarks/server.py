"""A real server in a process of its own, on a Unix socket in a temporary folder."""

from __future__ import annotations

import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from chimod_server.runtime.tenants import Quota, Tenants
from clio_client import KMeansClient


@dataclass
class Server:
    address: str
    process: subprocess.Popen[str]
    tokens: dict[str, str]
    closers: ExitStack

    def client(self, tenant: str = "") -> KMeansClient:
        return self.closers.enter_context(KMeansClient(self.address, self.tokens.get(tenant)))

    def peak_mib(self) -> float:
        """The most resident memory that the process has had. Linux only."""
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) / 1024


@contextmanager
def serving(*flags: str, tenants: Sequence[str] = ()) -> Iterator[Server]:
    with ExitStack() as closers:
        folder = Path(closers.enter_context(tempfile.TemporaryDirectory(prefix="clio-bench-")))
        with Tenants.at(folder / "data") as operator:
            tokens = {name: operator.add(name, Quota(jobs=16)) for name in tenants}
        address = f"unix:{folder}/socket"
        command = [sys.executable, "-m", "chimod_server", "serve", "--data-dir", str(folder / "data")]
        command += ["--listen", address, "--device", "cpu", "--log-level", "warning", *flags]
        process = closers.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        closers.callback(process.terminate)
        if not (process.stdout and process.stdout.readline().startswith("listening")):
            raise RuntimeError("the server did not start")
        yield Server(address, process, tokens, closers)
