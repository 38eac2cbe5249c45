"""Clusters of a sample, and the three ways to change them: sweep, split and merge."""

from time import monotonic
from typing import NamedTuple

import numpy as np

from chimod_server.devices.cpu.team import ALONE, Team, team_for
from chimod_server.devices.cpu.thread_pool import thread_limit
from chimod_server.modules.ml_kmeans.kernels.search.neighbours import (
    NO_MERGES,
    PARTNERS,
    find_neighbours,
    list_room,
    merge_cheap,
)
from chimod_server.modules.ml_kmeans.kernels.search.partition import STRIP, Members, regroup
from chimod_server.modules.ml_kmeans.kernels.search.splits import (
    Trials,
    draw_trial_rows,
    route,
    split_gain,
    try_splits,
)
from chimod_server.modules.ml_kmeans.kernels.search.sweep import new_scratch, sweep
from chimod_server.modules.ml_kmeans.kernels.seeding.panels import PANEL_BYTES, panel_seconds
from chimod_server.modules.ml_kmeans.seeding.sample import Points
from chimod_server.numerics.random import derived
from chimod_server.passes.resources import Resources
from chimod_server.passes.shard import LONGEST_BLOCK
from chimod_server.passes.steps import Steps
from clio_client.contract.blocks import Array

TRIAL_SHARE, FEWEST_TRIED, MOST_TRIED = 4, 32, 256  # a split is tried on a share of a cluster's rows
SCRATCH_BYTES = 2 << 20  # for the threads beyond the first
SORTING_SECONDS = 2e-6  # for each place in the lists of a panel's neighbours
ROUTE_COST, TRIAL_COST = 2, 8  # for each row, in `panel_seconds`


class State(NamedTuple):
    centroids: Array
    masses: Array
    members: Members
    neighbours: Array | None  # (clusters, width) int32; None if they have to be found


def without_gaps(labels: Array) -> tuple[Array, Array]:
    """The labels, renumbered so that every number is in use; and the old number of each new one."""
    used = np.bincount(labels) > 0
    return labels if used.all() else (used.cumsum(dtype=np.int32) - 1)[labels], np.flatnonzero(used)


class Clusters:
    def __init__(self, points: Points, resources: Resources, seed: int) -> None:
        self._points, self._resources, self._seed = points, resources, seed
        self._threads = min(
            resources.threads, thread_limit.get(), 1 + SCRATCH_BYTES // (PANEL_BYTES * points.dims)
        )
        self._scratch = new_scratch(self._threads, points.dims, points.dtype)
        self._targets = np.empty(points.window_size, np.int32)
        self._seconds = panel_seconds(points.dims)
        self._lanes = PANEL_BYTES // points.dtype.itemsize
        self._neighbours: Array | None = None
        self.cost = 0.0  # the objective, as of the last sweep
        self.highest_cost = 0.0  # that any sweep has measured

    def __len__(self) -> int:
        return len(self.masses)

    def begin(self, labels: Array | None) -> Steps[None]:
        """From each point's label, or else from one cluster."""
        points = self._points
        labels, used = without_gaps(np.zeros(points.count, np.int32) if labels is None else labels)
        count = len(used)
        self.centroids, self.masses = np.zeros((count, points.dims), points.dtype), np.zeros(count)
        everyone = np.arange(points.count, dtype=np.int32)
        self._members = Members(everyone, labels, np.zeros(points.count, points.dtype), np.empty(0, np.int64))
        self._regroup()
        yield from self.recentre()

    def recentre(self) -> Steps[None]:
        """Work the means out anew, free of the rounding that moves leave."""
        everyone = np.arange(len(self))
        yield from self._route(everyone, everyone, np.repeat(self.centroids[:, None], 2, axis=1))

    def labels(self) -> Array:
        labels = np.empty(self._points.count, np.int32)
        labels[self._members.rows] = self._members.labels
        return labels

    def saved(self) -> State:
        """For `restore`. Regrouping leaves the old members alone, so they need no copy."""
        state = State(self.centroids.copy(), self.masses.copy(), self._members, self._neighbours)
        self._regroup()
        return state

    def restore(self, state: State) -> None:
        self.centroids, self.masses, self._members, self._neighbours = state

    def sweep(self, width: int) -> Steps[tuple[float, float]]:
        """Offer each row the `width` centroids nearest to its own.

        Returns the gain, and the part of it that is owed to the farther half of them.
        """
        points, members, width = self._points, self._members, min(width, len(self))
        neighbours = yield from self._neighbours_of(width)
        team = self._team(min(points.count, points.window_size) * (1 + width / self._lanes))
        gain = outer_gain = self.cost = 0.0
        residues = np.zeros_like(self.centroids)
        for start in range(0, points.count, points.window_size):
            window = points.window(members.rows, start, start + points.window_size)
            saved, outer, cost = sweep(
                team,
                window,
                points.weights,
                members,
                self.centroids,
                residues,
                self.masses,
                neighbours,
                width,
                self._targets,
                self._scratch,
            )
            gain, outer_gain, self.cost = gain + saved, outer_gain + outer, self.cost + cost
            yield from self._pause()
        self.highest_cost = max(self.highest_cost, self.cost)
        if gain:
            self._regroup()
        return gain, outer_gain

    def try_splits(self, peel: bool = False) -> Steps[Trials]:
        """With `peel`, a split may also part a few far rows from the rest. A tree of those would be deep."""
        points, count = self._points, len(self)
        sizes = np.diff(self._members.starts[: count + 1])
        quotas = np.minimum(
            np.maximum(sizes // TRIAL_SHARE, FEWEST_TRIED), min(MOST_TRIED, points.window_size)
        )
        room = min(points.count, int(quotas.sum()))
        trials = Trials(
            np.empty(count + 1, np.int64),
            np.empty(room, np.int32),
            np.empty(room),
            np.empty(room, np.int8),
            np.zeros((count, 2, points.dims), points.dtype),
            np.empty((count, 2)),
            np.empty(count),
        )
        self._seed = derived(self._seed, 0)
        draw_trial_rows(self._seed, points.weights, self._members, quotas, trials)
        team, first = self._team(room * TRIAL_COST), 0
        while first < count:
            stop = trials.starts[first] + self._in_a_block(team, TRIAL_COST)
            last = max(first + 1, int(trials.starts.searchsorted(stop, "right")) - 1)
            window = points.window(trials.rows, int(trials.starts[first]), int(trials.starts[last]))
            try_splits(team, self._seed, window, first, last, self.centroids, peel, trials)
            first = last
            yield from self._pause()
        return trials

    def split(self, clusters: Array, trials: Trials) -> Steps[float]:
        """Each of these gets a twin with a new number. Returns the gain."""
        clusters, twins = np.sort(clusters), np.arange(len(self), len(self) + len(clusters))
        self.centroids = np.concatenate([self.centroids, trials.pivots[clusters, 1]])
        self.masses = np.concatenate([self.masses, np.zeros(len(clusters))])
        yield from self._route(clusters, twins, trials.pivots)
        self._regroup()
        return split_gain(clusters, twins, self.centroids, self.masses)

    def merge_costs(self) -> Steps[Array]:
        """What it would cost to merge each cluster with its best partner."""
        neighbours = yield from self._neighbours_of(min(STRIP, len(self)))
        everyone, costs = np.arange(len(self)), np.empty(len(self))
        heirs = everyone.astype(np.int32)
        step = self._in_a_block(ALONE, PARTNERS)
        for start in range(0, len(self), step):
            some = everyone[start : start + step]
            merge_cheap(some, NO_MERGES, neighbours, self.centroids, self.masses, costs, heirs)
            yield from self._pause()
        return costs

    def merge(self, count: int) -> Steps[float]:
        """Join the cheapest pairs of neighbours, until `count` clusters are left. Returns the loss."""
        heirs, costs = np.arange(len(self), dtype=np.int32), (yield from self.merge_costs())
        assert self._neighbours is not None
        state = self._neighbours, self.centroids, self.masses, costs, heirs
        left, loss = len(self) - count, 0.0
        while left:
            cheapest = costs.argsort(kind="stable")[:left]
            merges, cost = merge_cheap(cheapest, costs[cheapest[-1]], *state)
            left, loss = left - merges, loss + cost
            yield from self._pause()
        kept = heirs == np.arange(len(self))
        while not kept[heirs].all():  # an heir may have been merged in its turn
            heirs = heirs[heirs]
        renumbered = (kept.cumsum(dtype=np.int32) - 1)[heirs]
        self.centroids, self.masses = self.centroids[kept], self.masses[kept]
        self._members = self._members._replace(labels=renumbered[self._members.labels])
        self._neighbours = renumbered[self._neighbours[kept]]
        self._regroup()
        return loss

    def _route(self, clusters: Array, twins: Array, pivots: Array) -> Steps[None]:
        points, members = self._points, self._members
        self.masses[clusters], self._neighbours = 0, None
        team = self._team(points.count * len(clusters) / len(self) * ROUTE_COST)
        start, residues = 0, np.zeros_like(self.centroids)
        while start < points.count:
            stop = min(start + self._in_a_block(team, ROUTE_COST), points.count)
            some = slice(
                members.starts[clusters + 1].searchsorted(start, "right"),
                members.starts[clusters].searchsorted(stop),
            )
            window = points.window(members.rows, start, stop)
            route(
                team,
                window,
                points.weights,
                members,
                clusters[some],
                twins[some],
                pivots,
                self.centroids,
                residues,
                self.masses,
            )
            start = stop
            yield from self._pause()

    def _neighbours_of(self, width: int) -> Steps[Array]:
        """Lists of at least this width. They are kept until the next split, though sweeps move centroids."""
        if self._neighbours is not None and self._neighbours.shape[1] >= width:
            return self._neighbours
        count = len(self)
        clusters, found = np.arange(count, dtype=np.int32), np.empty((count, list_room(width)), np.int32)
        team = self._team(count * count / self._lanes)
        step = (
            self._lanes
            * team.size
            * max(1, int(LONGEST_BLOCK / (count * self._seconds + width * SORTING_SECONDS)))
        )
        distances = np.empty((min(step, count), found.shape[1]), self._points.dtype)
        for start in range(0, count, step):
            some = slice(start, start + step)
            find_neighbours(team, self.centroids, clusters[some], found[some], distances, self._scratch)
            yield from self._pause()
        self._neighbours = found
        return found

    def _regroup(self) -> None:
        old = self._members
        self._members = Members(
            np.empty_like(old.rows),
            np.empty_like(old.labels),
            np.empty_like(old.distances),
            np.zeros(len(self) + 2, np.int64),
        )
        regroup(old, self._members)

    def _team(self, panels: float) -> Team:
        return team_for(panels * self._seconds, self._threads)

    def _in_a_block(self, team: Team, cost: float) -> int:
        """The rows of one call, where their number does not affect the result."""
        return min(1 + int(LONGEST_BLOCK * team.size / (cost * self._seconds)), self._points.most_at_once)

    def _pause(self) -> tuple[None, ...]:
        """To `yield from`: one step if the job's turn is over, or else none."""
        return (None,) if monotonic() >= self._resources.deadline else ()
