"""What the user is told: names and numbers in messages, and none of a library's warnings."""

import difflib
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

_lock = threading.Lock()  # the filters are the process's, and two threads would restore each other's


def listed(names: Sequence[str], most: int = 20) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def suggestion(name: str, names: Sequence[str]) -> str:
    close = difflib.get_close_matches(name, names[:10_000], n=1)
    return f"did you mean {close[0]!r}?" if close else f"choose from {listed(names)}"


def rounded(number: float) -> str:
    return f"{number:,.0f}" if 1e3 <= abs(number) < 1e15 else f"{number:.3g}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


@contextmanager
def without_warnings(message: str = "", module: str = "") -> Iterator[None]:
    with _lock, warnings.catch_warnings():
        warnings.filterwarnings("ignore", message, module=module)
        yield
