"""Clusters of a sample, and the ways to change them: scatter and gather, sweep, split and merge."""

from collections.abc import Iterator
from time import monotonic
from typing import NamedTuple

import numpy as np

from chimod_server.devices.cpu.team import ALONE, Team
from chimod_server.modules.ml_kmeans.kernels.search.cells import best_groups
from chimod_server.modules.ml_kmeans.kernels.search.neighbours import (
    NO_MERGES,
    PARTNERS,
    Hints,
    find_neighbours,
    list_room,
    merge_cheap,
)
from chimod_server.modules.ml_kmeans.kernels.search.partition import STRIP, Members, Window, regroup
from chimod_server.modules.ml_kmeans.kernels.search.splits import (
    Trials,
    draw_trial_rows,
    route,
    split_gain,
    try_splits,
)
from chimod_server.modules.ml_kmeans.kernels.search.sweep import new_scratch, sweep, take_nearer
from chimod_server.modules.ml_kmeans.kernels.seeding.panels import PANEL_BYTES, Squares, panel_seconds
from chimod_server.modules.ml_kmeans.seeding.sample import Points
from chimod_server.numerics.random import derived
from chimod_server.passes.resources import Resources
from chimod_server.passes.shard import LONGEST_BLOCK
from chimod_server.passes.steps import Steps
from clio_client.contract.blocks import Array, Block

TRIAL_SHARE, FEWEST_TRIED, MOST_TRIED = 4, 32, 256  # a split is tried on a share of a cluster's rows
FEWEST_CANDIDATES, CANDIDATES_EACH = 512, 16  # that are measured to find a list of neighbours, and for each
CELL_DRAWS, CELL_GROWTH = 8, 4  # the most draws of centres; each adds up to so many for each that there is
ENOUGH_CELLS = 0.75  # of those asked for
SCRATCH_BYTES = 2 << 20  # for the threads beyond the first
SWAP_SECONDS = 5e-6  # the least that a swap of cells takes
SORTING_SECONDS = 2e-6  # for each place in the lists of a panel's neighbours
ROUTE_COST, TRIAL_COST = 2, 8  # for each row, in `panel_seconds`


class State(NamedTuple):
    centroids: Array
    masses: Array
    members: Members
    neighbours: Array  # (clusters, width) int32


def without_gaps(labels: Array) -> tuple[Array, Array]:
    """The labels, renumbered so that every number is in use; and the old number of each new one."""
    sizes = np.bincount(labels)
    (used,) = sizes.nonzero()
    return labels if len(used) == len(sizes) else ((sizes > 0).cumsum(dtype=np.int32) - 1)[labels], used


class Clusters:
    def __init__(self, points: Points, resources: Resources, seed: int) -> None:
        self._points, self._resources, self._seed = points, resources, seed
        self._threads = min(resources.threads, 1 + SCRATCH_BYTES // (PANEL_BYTES * points.dims))
        self._scratch = new_scratch(self._threads, points.dims, points.dtype)
        self._targets = np.empty(points.window_size, np.int32)
        self._seconds = panel_seconds(points.dims)
        self._lanes = PANEL_BYTES // points.dtype.itemsize
        self._twinned: Array | None = None  # which clusters have split since the neighbours were found
        self.cost = 0.0  # the objective, as of the last sweep
        self.highest_cost = 0.0  # that has been measured

    def __len__(self) -> int:
        return len(self.masses)

    def begin(self, labels: Array | None) -> Steps[None]:
        """From each point's label, or else from one cluster."""
        count = self._points.count
        everyone, distances = np.arange(count, dtype=np.int32), np.zeros(count, self._points.dtype)
        self._members = Members(everyone, everyone, distances, np.empty(0, np.int64))
        return self._relabel(np.zeros(count, np.int32) if labels is None else labels)

    def scatter(self, count: int) -> Steps[None]:
        """Make about `count` cells: small clusters around the centroids and rows drawn by their cost."""
        points, members, centres, known = self._points, self._members, self.centroids, 0
        members.distances.fill(np.inf)
        weights = points.weights.take(members.rows) if len(points.weights) else np.float64(1)
        for _ in range(CELL_DRAWS):
            new = np.arange(known, len(centres), dtype=np.int32)
            panels = 1 + len(new) / self._lanes
            team = self._team(points.count * panels)
            for window in self._windows(self._in_a_block(team, panels)):
                take_nearer(team, window, centres, new, members, self._scratch)
                yield from self._pause()
            # One far row, or many equal ones, can take most of a draw. The next makes up for it.
            members.labels[:], used = without_gaps(members.labels)
            if known and len(used) >= count * ENOUGH_CELLS:
                break
            running, known = (members.distances * weights).cumsum(), len(used)
            self.highest_cost = max(self.highest_cost, float(running[-1]))
            if not running[-1]:
                break
            most = max(CELL_GROWTH * known, count // (1 + CELL_GROWTH))
            centres = np.concatenate([centres[used], self._drawn(running, min(count - known, most))])
        yield from self._relabel(members.labels)

    def gather(self, k: int, swaps: int) -> Steps[None]:
        """Join the clusters into at most k, in the best way that runs of so many swaps find."""
        squares = Squares(self.centroids, self._points.dtype).capped(Block(self.centroids), self.masses)
        team = self._resources.team(swaps * SWAP_SECONDS, min(2, self._threads))
        heirs = best_groups(team, squares.T, self.masses, k, swaps, self._new_seed())
        return self._relabel(heirs.take(self._members.labels))

    def recentre(self) -> Steps[None]:
        """Work the means out anew, free of the rounding that moves leave."""
        return self._route(np.arange(len(self)), twinned=False)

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
        residues = np.zeros(self.centroids.shape, points.dtype)
        for window in self._windows(points.window_size):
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
        sizes = self._members.starts[1:-1] - self._members.starts[:-2]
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
        draw_trial_rows(self._new_seed(), points.weights, self._members, quotas, trials)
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
        """Each of these gets a twin, whose number follows its own. Returns the gain."""
        clusters, members, parts = np.sort(clusters), self._members, np.ones(len(self) + 1, np.int32)
        parts[clusters] = 2
        renumbered, parts = parts.cumsum(dtype=np.int32) - parts, parts[:-1]
        halves = renumbered[clusters].astype(np.int64)
        self.centroids, self.masses = self.centroids.repeat(parts, axis=0), self.masses.repeat(parts)
        self.centroids[halves], self.centroids[halves + 1] = trials.pivots[clusters].swapaxes(0, 1)
        # Until they are routed, all the rows lie with the first of the two.
        starts = np.concatenate([[0], members.starts[1:-1].repeat(parts)])
        self._members = members._replace(labels=renumbered.take(members.labels), starts=starts)
        hints = self._neighbours[:, : PARTNERS + 1 if self._twinned is None else 0]
        self._neighbours = renumbered.take(hints).repeat(parts, axis=0)
        self._twinned = np.zeros(len(self), np.bool_)
        self._twinned[halves] = True
        yield from self._route(halves, twinned=True)
        self._regroup()
        return split_gain(halves, self.centroids, self.masses)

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

    def _relabel(self, labels: Array) -> Steps[None]:
        labels, used = without_gaps(labels)
        self.centroids = np.zeros((len(used), self._points.dims), self._points.dtype)
        self.masses, self._members = np.zeros(len(used)), self._members._replace(labels=labels)
        self._regroup()
        self.forget_neighbours()
        return self.recentre()

    def _drawn(self, running: Array, count: int) -> Array:
        """Up to `count` points, at even steps along the running total of the members' costs."""
        count = min(count, self._points.window_size)
        targets = (np.arange(count) + self._new_seed() / 2**63) * (running[-1] / count)
        places = self._members.rows.take(sorted(set(running.searchsorted(targets).tolist())), mode="clip")
        values, picks, _ = self._points.window(places, 0, count)
        return values.take(picks, axis=0)

    def _route(self, clusters: Array, twinned: bool) -> Steps[None]:
        points, members = self._points, self._members
        self.masses[clusters] = self.masses[clusters + twinned] = 0
        team = self._team(points.count * len(clusters) / len(self) * ROUTE_COST)
        offsets, step = np.zeros(self.centroids.shape), self._in_a_block(team, ROUTE_COST)
        firsts, ends = members.starts[clusters], members.starts[clusters + 1]
        for window in self._windows(step):
            low, high = ends.searchsorted(window.first, "right"), firsts.searchsorted(window.first + step)
            some = clusters[low:high]
            route(team, window, points.weights, members, some, twinned, self.centroids, offsets, self.masses)
            yield from self._pause()

    def forget_neighbours(self) -> None:
        """The next ones are then found among all the clusters."""
        self._neighbours, self._twinned = np.empty((len(self), 0), np.int32), None

    def _neighbours_of(self, width: int) -> Steps[Array]:
        """Lists of at least this width. They are kept until the next split, though sweeps move centroids."""
        if self._twinned is None and self._neighbours.shape[1] >= width:
            return self._neighbours
        count = len(self)
        clusters, found = np.arange(count, dtype=np.int32), np.empty((count, list_room(width)), np.int32)
        nearby = max(FEWEST_CANDIDATES, CANDIDATES_EACH * width)
        measured = min(count, nearby) if self._neighbours.size else count
        team = self._team(count * measured / self._lanes)
        twinned = np.zeros(count, np.bool_) if self._twinned is None else self._twinned
        marks, candidates = (np.full((team.size, size), -1, np.int32) for size in (count, measured))
        hints = Hints(self._neighbours, twinned, marks, candidates)
        seconds = measured * self._seconds + width * SORTING_SECONDS
        step = self._lanes * team.size * max(1, int(LONGEST_BLOCK / seconds))
        distances = np.empty((min(step, count), found.shape[1]), self._points.dtype)
        for start in range(0, count, step):
            some = slice(start, start + step)
            find_neighbours(
                team, self.centroids, clusters[some], hints, found[some], distances, self._scratch
            )
            yield from self._pause()
        self._neighbours, self._twinned = found, None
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

    def _windows(self, size: int) -> Iterator[Window]:
        for start in range(0, self._points.count, size):
            yield self._points.window(self._members.rows, start, start + size)

    def _new_seed(self) -> int:
        self._seed = derived(self._seed, 0)
        return self._seed

    def _team(self, panels: float) -> Team:
        return self._resources.team(panels * self._seconds, self._threads)

    def _in_a_block(self, team: Team, cost: float) -> int:
        """The rows of one call, where their number does not affect the result."""
        return min(1 + int(LONGEST_BLOCK * team.size / (cost * self._seconds)), self._points.most_at_once)

    def _pause(self) -> tuple[None, ...]:
        """To `yield from`: one step if the job's turn is over, or else none."""
        return (None,) if monotonic() >= self._resources.deadline else ()
