"""The scores that need only each cluster's mean and scatter. Their distances are always Euclidean."""

import math
from typing import NamedTuple

import numpy as np

from chimod_server.devices.cpu.jit import frozen
from chimod_server.modules.ml_kmeans import metric_for
from chimod_server.numerics.csr_view import row_size
from chimod_server.numerics.distances import exact_distances
from chimod_server.numerics.norms import Euclidean
from chimod_server.passes.rows import Rows
from chimod_server.passes.sequential import take
from chimod_server.passes.steps import Steps
from clio_client.contract.blocks import Array

CHUNK_VALUES = 1 << 16  # that are read, or worked out, at a time


class Clusters(NamedTuple):
    """Each array has an item a cluster."""

    means: Array  # float64
    masses: Array
    counts: Array
    squares: Array  # its rows' squared distances from its mean, times their weights
    distances: Array  # the same, not squared


def described(rows: Rows, labels: Array, means: Array, masses: Array) -> Steps[Clusters]:
    info, k = rows.info, len(means)
    found = Clusters(means, masses, np.zeros(k, np.int64), np.zeros(k), np.zeros(k))
    exact, step = (
        metric_for("euclidean").exact_distances(means, info),
        math.ceil(CHUNK_VALUES / (row_size(info) + 4)),
    )
    for start in range(0, info.rows, step):
        block = yield from take(rows, range(start, min(start + step, info.rows)))
        some = labels[start : start + step].astype(np.int32)
        squares, weights = exact.own(block, some), 1.0 if block.weights is None else block.weights
        np.add.at(found.counts, some, 1)
        np.add.at(found.squares, some, squares * weights)
        np.add.at(found.distances, some, np.sqrt(squares) * weights)
        yield None
    return found


def calinski_harabasz(clusters: Clusters) -> float:
    """The variance between the clusters over that within them; 1 if there is none within."""
    mass, k = math.fsum(clusters.masses), int(np.count_nonzero(clusters.masses))
    center = np.zeros(clusters.means.shape[1])
    for mean, share in zip(clusters.means, clusters.masses / mass, strict=True):
        center += mean * share
    gaps = _squares_from(center, clusters.means)
    between, within = math.fsum(gaps * clusters.masses), math.fsum(clusters.squares)
    # Weights count as repeated rows, unless they add up to too few for that.
    size = mass if mass > k else int(clusters.counts.sum())
    return between / within * (size - k) / (k - 1) if within else 1.0


def davies_bouldin(clusters: Clusters) -> Steps[float]:
    """The mean, over the clusters, of the worst ratio of two radii to the distance between their means."""
    present = clusters.masses > 0
    means, radii = clusters.means[present], clusters.distances[present] / clusters.masses[present]
    worst = []
    for mean, radius in zip(means, radii, strict=True):
        gaps = np.sqrt(_squares_from(mean, means))
        worst.append(((radii + radius)[gaps > 0] / gaps[gaps > 0]).max(initial=0))
        yield None
    return math.fsum(worst) / len(worst)


def _squares_from(point: Array, means: Array) -> Array:
    out = np.empty(len(means))
    exact_distances(Euclidean(), frozen(means), point[None], np.zeros(len(means), np.int32), out)
    return out
