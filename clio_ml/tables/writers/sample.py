"""What a plot shows of the rows: a uniform sample, kept as they go by, in two dimensions."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from clio_client import KMeansClient, KMeansResult
from clio_client.contract.blocks import Array, Block, Csr
from clio_client.contract.inputs import in_place
from clio_ml.tables.rows.convert import selected
from clio_ml.tables.rows.preprocessing import Preprocessing

LEAST_ROWS, MOST_ROWS, MOST_VALUES = 100, 5000, 4 << 20


@dataclass(frozen=True)
class View:
    """Some rows and all the centres, in two dimensions."""

    points: Array
    labels: Array
    centers: Array
    axes: Sequence[str]


class Sample:
    """Every row draws a ticket, and the lowest tickets are kept."""

    def __init__(self) -> None:
        self._most = MOST_ROWS
        self._random = np.random.default_rng(0)
        self._tickets = np.empty(0)
        self._positions = np.empty(0, np.int64)  # of the rows that are kept
        self._kept: list[Array | Csr] = []

    def watch(self, blocks: Iterable[Block]) -> Iterator[Block]:
        start = 0
        for block in blocks:
            if not isinstance(block.values, Csr):
                self._most = self._affordable(block.values.shape[1])
            tickets = self._random.random(len(block))
            lower = tickets < (self._tickets.max() if len(self._tickets) >= self._most else 1)
            if lower.any():
                self._kept.append(selected(block.values, lower))
                self._tickets = np.concatenate([self._tickets, tickets[lower]])
                self._positions = np.concatenate([self._positions, start + np.flatnonzero(lower)])
                self._thin()
            start += len(block)
            yield block

    def view(self, client: KMeansClient, result: KMeansResult, preprocessing: Preprocessing) -> View:
        rows, columns, points = self._finish()
        labels = (
            client.predict(result, rows).labels if result.labels is None else result.labels[self._positions]
        )
        points, centers = points.astype(np.float64), result.centers[:, columns]
        if result.metric == "cosine":  # only directions count: each centre is drawn among its unit rows
            points /= np.linalg.norm(points, axis=1, keepdims=True).clip(np.finfo(float).tiny)
            lengths = np.bincount(labels, (points * centers[labels]).sum(axis=1), len(centers))
            centers = centers * (lengths / np.bincount(labels, minlength=len(centers)).clip(1))[:, None]
        if preprocessing.sparse or len(columns) > 2 or result.metric == "cosine":
            return _projected(points, labels, centers)
        points, centers = preprocessing.unscaled(points), preprocessing.unscaled(centers)
        if len(columns) == 1:
            points, centers = (
                np.column_stack([points, labels]),
                np.column_stack([centers, range(len(centers))]),
            )
        return View(points, labels, centers, [*preprocessing.names(), "cluster"][:2])

    def _finish(self) -> tuple[Array | Csr, Array, Array]:
        """The rows; the columns in which any has a value; and the rows' dense values in those columns."""
        rows = self._kept[0]
        if not isinstance(rows, Csr):
            return rows, np.arange(rows.shape[1]), rows
        self._most = self._affordable(len(np.unique(rows.indices)) or 1)
        self._thin()
        rows = self._kept[0]
        assert isinstance(rows, Csr)
        columns = np.union1d(rows.indices, [0])
        narrow = Csr(rows.data, np.searchsorted(columns, rows.indices), rows.indptr, len(columns))
        return rows, columns, narrow.dense()

    def _affordable(self, dims: int) -> int:
        return min(self._most, max(LEAST_ROWS, MOST_VALUES // dims))

    def _thin(self) -> None:
        lowest = self._tickets <= np.sort(self._tickets)[: self._most][-1]
        self._kept, self._tickets = [selected(in_place(self._kept)[0], lowest)], self._tickets[lowest]
        self._positions = self._positions[lowest]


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
