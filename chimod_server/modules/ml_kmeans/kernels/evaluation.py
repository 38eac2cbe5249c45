"""Adding up an `Evaluation` on the CPU, block by block."""

from collections.abc import Callable

import numpy as np

from chimod_server.modules.ml_kmeans.kernels.assigner import Evaluation
from chimod_server.numerics.superaccumulator import cost_of
from clio_client.contract.blocks import Array, Block


class Evaluator:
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

    def result(self, counts: Array) -> Evaluation:
        return Evaluation(sum(self._costs), counts.copy(), self._labels, self._distances, "cpu")
