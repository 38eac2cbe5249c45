"""Long work is a generator. Progress, cancellation, fair turns and checkpoints all happen at its yields."""

from collections.abc import Callable, Generator, Mapping
from contextlib import closing
from dataclasses import dataclass

from clio_client.contract.blocks import Array
from clio_client.contract.results import Event


@dataclass(frozen=True, slots=True)
class Checkpoint:
    """Enough to carry on from here. The arrays are never changed, so the runtime may save them later."""

    arrays: Mapping[str, Array]


type Step = Event | Checkpoint | None

# No page is pinned and no kernel is running at a yield. Closing the generator cancels the work.
type Steps[T] = Generator[Step, None, T]


def finish[T](steps: Steps[T], on_step: Callable[[Step], None] | None = None) -> T:
    """Run to the end on this thread. Whatever interrupts that cancels the work."""
    try:
        while True:
            step = next(steps)
            if on_step:
                on_step(step)
    except StopIteration as stop:
        result: T = stop.value
        return result
    finally:
        steps.close()


def silently[T](steps: Steps[T]) -> Steps[T]:
    """Give up turns as `steps` does, but keep back its events and checkpoints."""
    return _relayed(steps, lambda _: None)


def also_saving[T](steps: Steps[T], arrays: Mapping[str, Array]) -> Steps[T]:
    """Add `arrays` to each checkpoint."""
    return _relayed(
        steps, lambda step: Checkpoint({**step.arrays, **arrays}) if isinstance(step, Checkpoint) else step
    )


def _relayed[T](steps: Steps[T], change: Callable[[Step], Step]) -> Steps[T]:
    with closing(steps):
        try:
            while True:
                yield change(next(steps))
        except StopIteration as stop:
            result: T = stop.value
            return result
