"""Peers that have no build for our Python run in a second interpreter, which times them itself.

`scripts/bench` makes that interpreter, and names it in $CLIO_BENCH_PYTHON. It is Python 3.12 with NumPy and
the peers, and none of our packages. It imports this file, `harness.py` and the functions that it runs.
"""

import itertools
import os
import pickle
import subprocess
import sys
import time
import traceback
import weakref
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import Run, SelfTimed, seconds

PYTHON = os.environ.get("CLIO_BENCH_PYTHON")
_numbers = itertools.count()
_dropped: list[int] = []  # calls that the second interpreter may forget


class Elsewhere(SelfTimed):
    """A call that the second interpreter holds ready, so that sending its arguments is never timed."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._number = next(_numbers)
        _ask("hold", self._number, function, arguments)
        weakref.finalize(self, _dropped.append, self._number)

    def __call__(self) -> Any:
        return self.timed()[1]

    def timed(self) -> tuple[float, Any]:
        """The seconds that one call takes, and its result."""
        return _ask("once", self._number)

    def seconds(self) -> float:
        return _ask("seconds", self._number)


def elsewhere(function: Callable[..., Any], *arguments: Any) -> Elsewhere | None:
    """None if there is no second interpreter."""
    return Elsewhere(function, *arguments) if PYTHON else None


@cache
def _process() -> subprocess.Popen[bytes]:
    command = [str(PYTHON), "-c", f"from {__name__} import serve; serve()"]
    root = Path(__file__).parent.parent
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=root)


def _ask(*request: Any) -> Any:
    process, dropped = _process(), [_dropped.pop() for _ in range(len(_dropped))]
    pickle.dump((dropped, *request), process.stdin)
    process.stdin.flush()
    failure, answer = pickle.load(process.stdout)
    if failure:
        raise RuntimeError(f"in the second interpreter:\n{failure}")
    return answer


def serve() -> None:
    """The second interpreter's loop. It ends when the first one does."""
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # what a peer prints must not get among the answers
    held: dict[int, Run] = {}
    while sys.stdin.buffer.peek():
        dropped, *request = pickle.load(sys.stdin.buffer)
        for number in dropped:
            del held[number]
        try:
            answer = None, _answer(held, *request)
        except Exception:
            answer = traceback.format_exc(), None
        pickle.dump(answer, answers)
        answers.flush()


def _answer(held: dict[int, Run], verb: str, number: int, *call: Any) -> Any:
    if verb == "hold":
        function, arguments = call
        # Unpickled arrays lack the huge pages that NumPy asks for, and that our own rows have.
        held[number] = partial(function, *(a.copy() if isinstance(a, np.ndarray) else a for a in arguments))
        return None
    if verb == "seconds":
        return seconds(held[number])
    start = time.perf_counter()
    result = held[number]()
    return time.perf_counter() - start, result
