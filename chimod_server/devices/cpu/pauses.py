"""Telling whoever sits at a terminal or a notebook why the first fit takes so long."""

import math
import sys
from contextlib import suppress
from time import monotonic
from typing import Any

from numba.core import event

from chimod_server.devices.cpu.compiler import Pipeline

SILENT_SECONDS = (
    0.7  # a step of the compiler may begin just before this, and the notice is due within a second
)
SAME_PAUSE_SECONDS = 5.0  # compiling that resumes within this time needs no second notice
NOTICE = "clio-ml: compiling kernels for this machine, once. `clio warm` does it ahead of time."


class _Notice(event.Listener):  # type: ignore[misc]
    """Hears of each call of LLVM, and of each kernel that has to be compiled."""

    def __init__(self) -> None:
        self._depth = 0
        self._began = self._last = -math.inf  # the pause's first moment, and its latest

    def on_start(self, happening: Any) -> None:
        self._hear(happening, 1)

    def on_end(self, happening: Any) -> None:
        self._hear(happening, -1)

    def _hear(self, happening: Any, change: int) -> None:
        if (
            happening.kind == "numba:compile"
            and happening.data["dispatcher"]._compiler.pipeline_class is Pipeline
        ):
            self._depth += change
        elif not self._depth:
            return
        now = monotonic()
        if now - self._last > SAME_PAUSE_SECONDS:
            self._began = now
        self._last = now
        if now - self._began > SILENT_SECONDS:
            self._began = math.inf
            _say(NOTICE)


def explain_pauses() -> None:
    listener = _Notice()
    for kind in "numba:compile", "numba:llvm_lock":
        event.register(kind, listener)


def _say(text: str) -> None:
    with suppress(OSError, ValueError):  # the stream may be closed
        if sys.stderr and (sys.stderr.isatty() or "ipykernel" in sys.modules):
            print(text, file=sys.stderr, flush=True)
