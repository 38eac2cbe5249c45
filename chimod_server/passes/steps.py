"""Long work is a generator. Progress, cancellation, fair turns and checkpoints all happen at its yields."""

from __future__ import annotations

from collections.abc import Generator, Mapping
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

from clio_client.contract.blocks import Array
from clio_client.contract.results import Event

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Checkpoint:
    """Enough to carry on from here. The arrays are never changed, so the runtime may save them later."""

    arrays: Mapping[str, Array]


# No page is pinned and no kernel is running at a yield. Closing the generator cancels the work.
Steps: TypeAlias = Generator[Event | Checkpoint | None, None, T]


def finish(steps: Steps[T]) -> T:
    """Run to the end, ignoring what is yielded."""
    try:
        while True:
            next(steps)
    except StopIteration as stop:
        result: T = stop.value
        return result
