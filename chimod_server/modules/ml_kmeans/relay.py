"""Running one piece of long work as a part of another."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import closing

from chimod_server.passes.steps import Checkpoint, Steps, T
from clio_client.contract.blocks import Array
from clio_client.contract.results import Event

Step = Event | Checkpoint | None


def silently(steps: Steps[T]) -> Steps[T]:
    """Give up turns as `steps` does, but keep back its events and checkpoints."""
    return _relayed(steps, lambda _: None)


def also_saving(steps: Steps[T], arrays: Mapping[str, Array]) -> Steps[T]:
    """Add `arrays` to each checkpoint."""
    return _relayed(
        steps, lambda step: Checkpoint({**step.arrays, **arrays}) if isinstance(step, Checkpoint) else step
    )


def _relayed(steps: Steps[T], change: Callable[[Step], Step]) -> Steps[T]:
    with closing(steps):
        try:
            while True:
                yield change(next(steps))
        except StopIteration as stop:
            result: T = stop.value
            return result
