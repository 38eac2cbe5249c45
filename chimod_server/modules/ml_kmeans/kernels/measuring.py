"""Adding up a `Measure` on the CPU, block by block."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from chimod_server.modules.ml_kmeans.kernels.assigner import Measure
from chimod_server.modules.ml_kmeans.kernels.cpu.distances import add_to_tally
from chimod_server.modules.ml_kmeans.kernels.limbs import TALLY_DIGITS, tally_units
from chimod_server.modules.ml_kmeans.kernels.runs import weights_of
from clio_client.contract.blocks import Array, Block


def cost_of(block: Block, distances: Array) -> int:
    """The exact sum of the rows' distances times their weights, in `tally_units`."""
    tally = np.zeros(TALLY_DIGITS, np.int64)
    add_to_tally(distances, weights_of(block), tally)
    return tally_units(tally)


class Measuring:
    """Threads may add blocks at the same time."""

    def __init__(self, rows: int, keep: bool, own: Callable[[Block, Array, Array], None]) -> None:
        """`own(block, labels, out)` writes the rows' distances. `keep` asks for those and the labels."""
        self._own = own
        self._labels = np.empty(rows, np.int32) if keep else None
        self._distances = np.empty(rows) if keep else None
        self._costs: list[int] = []

    def add(self, block: Block, start: int, labels: Array) -> None:
        some = slice(start, start + len(block))
        if self._labels is not None:
            self._labels[some] = labels
        distances = np.empty(len(block)) if self._distances is None else self._distances[some]
        self._own(block, labels, distances)
        self._costs.append(cost_of(block, distances))

    def result(self, counts: Array) -> Measure:
        return Measure(sum(self._costs), counts.copy(), self._labels, self._distances, "cpu")
