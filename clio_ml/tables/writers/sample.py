"""What a plot shows of the rows: a uniform sample, in two dimensions."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from clio_client import KMeansClient, KMeansResult
from clio_client.contract.blocks import Array, Block, Csr, joined_blocks
from clio_ml.tables.rows.convert import selected
from clio_ml.tables.rows.upload import Upload

LEAST_ROWS, MOST_ROWS, MOST_VALUES = 100, 5000, 4 << 20


@dataclass(frozen=True)
class View:
    """Some rows and all the centres, in two dimensions."""

    points: Array
    labels: Array
    centers: Array
    axes: Sequence[str]


def view_of(client: KMeansClient, upload: Upload, count: int, result: KMeansResult) -> View:
    """`count` is the number of rows."""
    preprocessing = upload.preprocessing
    drawn = np.random.default_rng(0).choice(count, min(count, _affordable(preprocessing.dims)), replace=False)
    rows = _rows_at(np.sort(drawn), preprocessing.applied(upload.rows))
    labels = client.predict(result, rows).labels if result.labels is None else result.labels[np.sort(drawn)]
    centers = result.centers
    if isinstance(rows, Csr):  # only the columns in which some row has a value are made dense
        shown = drawn.argsort() < _affordable(len(np.unique(rows.indices)) or 1)
        rows, labels = selected(rows, shown), labels[shown]
        assert isinstance(rows, Csr)
        columns = np.union1d(rows.indices, [0])
        rows = Csr(rows.data, columns.searchsorted(rows.indices), rows.indptr, len(columns)).dense()
        centers = centers[:, columns]
    points = rows.astype(np.float64)
    if result.metric == "cosine":  # only directions count: each centre is drawn among its unit rows
        points /= np.linalg.norm(points, axis=1, keepdims=True).clip(np.finfo(float).tiny)
        lengths = np.bincount(labels, (points * centers[labels]).sum(axis=1), len(centers))
        centers = centers * (lengths / np.bincount(labels, minlength=len(centers)).clip(1))[:, None]
    if preprocessing.sparse or points.shape[1] > 2 or result.metric == "cosine":
        return _projected(points, labels, centers)
    points, centers = preprocessing.unscaled(points), preprocessing.unscaled(centers)
    if points.shape[1] == 1:
        points, centers = np.column_stack([points, labels]), np.column_stack([centers, range(len(centers))])
    return View(points, labels, centers, [*preprocessing.names(), "cluster"][:2])


def _affordable(dims: int) -> int:
    return max(LEAST_ROWS, min(MOST_ROWS, MOST_VALUES // dims))


def _rows_at(positions: Array, blocks: Iterable[Block]) -> Array | Csr:
    taken = []
    for block in blocks:
        taken.append(Block(selected(block.values, np.isin(np.arange(len(block)), positions))))
        positions = positions - len(block)
    return joined_blocks(taken).values


def _projected(points: Array, labels: Array, centers: Array) -> View:
    """On the points' first two principal components, found by a few rounds of block power iteration."""
    mean = points.mean(axis=0, dtype=np.float64)
    points, centers = points - mean, centers - mean
    basis = np.random.default_rng(0).normal(size=(points.shape[1], 12))
    for _ in range(6):
        basis = np.linalg.qr(points.T @ (points @ basis))[0]
    _, spreads, turn = np.linalg.svd(points @ basis, full_matrices=False)
    plane = np.zeros((len(basis), 2))
    plane[:, : len(turn)] = basis @ turn[:2].T
    shares = np.append(spreads, 0)[:2] ** 2 / (np.square(points).sum() or 1)
    names = [f"principal component {n} ({share:.0%} of variance)" for n, share in enumerate(shares, 1)]
    return View(points @ plane, labels, centers @ plane, names)
