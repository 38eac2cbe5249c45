"""What an algorithm sees of its data."""

from __future__ import annotations

import math
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import numpy as np

from chimod_server.passes.steps import Steps
from clio_client.contract.blocks import Array, Block

if TYPE_CHECKING:
    from chimod_server.passes.shard import Shard

R = TypeVar("R")


@dataclass(frozen=True, slots=True)
class Extent:
    """The largest and the smallest magnitude among the values that are not zero."""

    largest: float = 0.0
    smallest: float = math.inf

    def __or__(self, other: Extent) -> Extent:
        return Extent(max(self.largest, other.largest), min(self.smallest, other.smallest))


@dataclass(frozen=True, slots=True)
class RowsInfo:
    rows: int
    dims: int
    dtype: np.dtype[Any]
    values: Extent
    weights: Extent | None = None  # None: the rows have no weights
    nonzeros: int | None = None  # None: the rows are dense


class Source(Protocol):
    """Rows on this machine: an array, or pages behind a cache. Safe to use from several threads."""

    @property
    def info(self) -> RowsInfo: ...

    @property
    def max_pins(self) -> int:
        """How many blocks can be pinned at once."""

    def cut(self, start: int, want: int, most: int) -> int:
        """Where a block from row `start` should stop: after about `want` rows, and at most `most`."""

    def pin(self, start: int, stop: int) -> AbstractContextManager[Block]:
        """Rows that lie within a range that `cut` allows. They are valid only inside the context."""


class Task(Protocol[R]):
    """One pass: a picklable, pure function of a shard's rows, whose partial results can be merged.

    One whose results merge in any order may say so with `commutes = True`, and so send less between workers.
    """

    def run(self, shard: Shard) -> Steps[R]: ...

    def merge(self, first: R, second: R) -> R:
        """Join the results of two neighbouring runs of rows, without changing either."""


class Rows(Protocol):
    """All the rows of a job, on one machine or many."""

    @property
    def info(self) -> RowsInfo: ...

    def run(self, task: Task[R]) -> Steps[R]: ...

    def fetch(self, positions: Array) -> Steps[Array]:
        """The rows at these positions, dense, in the order given."""
