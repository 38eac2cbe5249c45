"""What seeding asks of a device.

Between dense rows, seeding's squared Euclidean distance is `total = fma(gap, gap, total)`, column after
column, in `measuring_type`. Every device can do that at full speed, and all get the same bits.
Sums are of whole *units*, `rint(float64(distance) * weight * scale)`, so they add in any order.
"""

from typing import Any, NamedTuple, Protocol

import numpy as np

from chimod_server.passes.source import RowsInfo
from chimod_server.passes.steps import Steps
from clio_client.contract.blocks import Array

FLOAT32_RANGE = 2.0**-30, 2.0**50  # of the largest value: squares neither overflow nor all vanish


def measuring_type(info: RowsInfo) -> np.dtype[Any]:
    return info.dtype if FLOAT32_RANGE[0] < info.values.largest < FLOAT32_RANGE[1] else np.dtype(np.float64)


class Outcome(NamedTuple):
    total: int  # the units of every row's distance to its nearest centre
    peak: float  # the greatest such distance times its weight
    gains: Array  # (candidates,) int64: the units that each would take off


class Seeder(Protocol):
    """Keeps the distance from each row of one shard to its nearest centre."""

    def trial(self, centres: Array, candidates: Array, scale: float) -> Steps[Outcome]:
        """`centres` begin with those of the call before. There are at most 15 `candidates`."""

    def locate(self, targets: Array) -> Array:
        """For each target below the last trial's total, the first row whose running total exceeds it."""

    def close(self) -> None: ...
