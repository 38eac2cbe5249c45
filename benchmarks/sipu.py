"""Sets with known clusters: the SIPU benchmark's own, from a folder, and others drawn in their image."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from clio_client.contract.blocks import Array


class Known(NamedTuple):
    name: str
    rows: Array
    centroids: Array


def stored(folder: Path) -> Iterator[Known]:
    """From .npz files that hold `X` and the true `centroids`."""
    for path in sorted(folder.glob("*.npz")):
        with np.load(path) as arrays:
            yield Known(path.stem, arrays["X"].astype(np.float64), arrays["centroids"].astype(np.float64))


def drawn(seed: int) -> Iterator[Known]:
    """Gaps between centroids are in standard deviations."""
    rng = np.random.default_rng(seed)

    def packed(count: int, gap: float) -> Array:
        points = np.empty((0, 2))
        while len(points) < count:
            point = rng.uniform(0, gap * 1.4 * count**0.5, 2)
            if (np.hypot(*(points - point).T) > gap).all():
                points = np.vstack([points, point])
        return points

    def around(name: str, centroids: Array, sizes: int | list[int], spreads: float | Array = 1.0) -> Known:
        labels = np.repeat(np.arange(len(centroids)), sizes)
        noise = rng.standard_normal((len(labels), centroids.shape[1]))
        rows = centroids[labels] + noise * np.broadcast_to(spreads, centroids.shape)[labels]
        return Known(f"like {name}", rows, centroids)

    yield around("s2", packed(15, 4.0), 333, rng.uniform(0.6, 1.3, (15, 2)))
    yield around("s4", packed(15, 2.3), 333, rng.uniform(0.5, 1.1, (15, 2)))
    yield around("a1", packed(20, 4.0), 150)
    yield around("a3", packed(50, 4.0), 150)
    yield around("d31", packed(31, 3.5), 100)
    yield around("dim32", rng.uniform(0, 100, (16, 32)), 64)
    spreads = np.array([[1.0]] * 6 + [[2.5]] * 14)
    yield around("unbalance", packed(20, 16.0), [2000] * 6 + [100] * 14, spreads)
    yield around("birch1", np.indices((10, 10)).reshape(2, -1).T * 4.0, 1000)


def missed(found: Array, true: Array) -> int:
    """Fränti's centroid index: the centroids of one set that are nearest to none of the other."""
    gaps = np.square(found[:, None] - true).sum(axis=2)
    return max(len(true) - len(set(gaps.argmin(axis=axis).tolist())) for axis in (0, 1))
