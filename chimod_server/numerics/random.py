"""Random numbers that depend only on a seed and a position, and are the same on every machine."""

import math
from typing import Any

import numpy as np

from chimod_server.devices.cpu.jit import kernel, part
from clio_client.contract.blocks import Array


@kernel
def derived(seed: int, position: int) -> int:
    """63 bits of SplitMix64's output. They can serve as another seed."""
    bits: Any = np.uint64(seed) + np.uint64(position + 1) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return int(np.int64((bits ^ bits >> np.uint64(31)) >> np.uint64(1)))


@part
def uniform(seed: int, position: int) -> float:
    """Strictly between 0 and 1."""
    return ((derived(seed, position) >> 11) + 0.5) * 2.0**-52


@kernel
def draw_targets(seed: int, total: int, targets: Array) -> None:
    for i in range(len(targets)):
        targets[i] = min(int(uniform(seed, i) * total), total - 1)


@part
def _exponential(chance: float) -> float:
    """-ln(1 - chance) to nine digits, and never below `chance`. The C library's last bits vary."""
    rest, halvings = 1 - chance, 0
    while rest < 0.7:
        rest, halvings = rest * 2, halvings + 1
    z = (1 - rest) / (1 + rest)
    s = z * z
    return max(
        chance, 2 * z * (1 + s * (1 / 3 + s * (1 / 5 + s * (1 / 7 + s / 9)))) + halvings * 0.6931471805599453
    )


@kernel
def reservoir_sample(seed: int, first: int, rows: int, weights: Array, heap: Array) -> None:
    """Each row finishes after an exponential time, at the rate of its weight. Keep the earliest.

    That is a draw by weight without replacement. `heap` holds (time, position, weight), the latest first.
    """
    for row in range(rows):
        position, weight = float(first + row), weights[row] if len(weights) else 1.0
        chance = uniform(seed, first + row)
        if chance > heap[0, 0] * weight * 1.000001:
            continue
        time = _exponential(chance) / weight if weight else math.inf
        if not _later(heap[0, 0], heap[0, 1], time, position):
            continue
        at = 0
        while 2 * at + 1 < len(heap):
            child, other = 2 * at + 1, min(2 * at + 2, len(heap) - 1)
            if _later(heap[other, 0], heap[other, 1], heap[child, 0], heap[child, 1]):
                child = other
            if not _later(heap[child, 0], heap[child, 1], time, position):
                break
            heap[at, 0], heap[at, 1], heap[at, 2] = heap[child, 0], heap[child, 1], heap[child, 2]
            at = child
        heap[at, 0], heap[at, 1], heap[at, 2] = time, position, weight


@part
def _later(time: float, position: float, other_time: float, other_position: float) -> bool:
    return time > other_time or (time == other_time and position > other_position)
