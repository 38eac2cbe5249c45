"""Adding rows to a `Summary`. One thread takes them in order, so no sum can vary."""

import math

from numba import types

from chimod_server.devices.cpu.jit import kernel, part, typed_by
from chimod_server.devices.cpu.vector import F64, Buffer, Code, Value, Variable, vector_code
from chimod_server.modules.ml_partial_fit.summary import PARTS, RECENT, STRAYS, Summary
from chimod_server.numerics.csr_view import CsrView
from clio_client.contract.blocks import Array

LANES = 8  # whatever the machine, so that every machine adds the same terms in the same order
STRAY_FACTOR = 2.0  # a row begins the strays anew if its squared distance is this many times their claim
FADING = 1 - 1 / 128  # of a claim, for each row that goes to a half
PATIENCE = 0.95  # a gain that was found too small must seem to have grown a little before the next look
RECENT_SHARE, RECENT_ROWS = 1 / 7, 8.0  # of a cluster's rows: those that its guide follows, and the fewest
UNKNOWN = -1.0


@vector_code(types.UniTuple(types.float64, PARTS))
def _dense_squares(code: Code, row: Buffer, sums: Buffer, masses: Buffer) -> Value:
    """The squared distance to each part's mean."""
    scales = [code.constant(F64, -1) / masses.load(i).max(math.ulp(0.0) * 2**60) for i in range(PARTS)]
    totals = [Variable(code.constant(F64, 0, LANES)) for _ in scales]
    for column, mask in code.masked_strips(row.shape[0], LANES):
        values = row.load(column, LANES, mask).to(F64)
        for i, total in enumerate(totals):
            gap = sums[i].load(column, LANES, mask).call("fma", scales[i], values)
            total.value = gap.call("fma", gap, total.value)
    return code.tuple_of(*(total.value.total() for total in totals))


@vector_code()
def _add_dense(code: Code, row: Buffer, weight: Value, first: Buffer, second: Buffer) -> None:
    for column, lanes in code.strips(row.shape[0], LANES // 2):
        values = row.load(column, lanes).to(F64) * weight
        for sums in (first, second):
            sums.store(column, sums.load(column, lanes) + values)


@vector_code(types.float64)
def _square_between(code: Code, first: Buffer, scale: Value, second: Buffer, other_scale: Value) -> Value:
    total = Variable(code.constant(F64, 0, LANES))
    for column, mask in code.masked_strips(first.shape[0], LANES):
        gap = first.load(column, LANES, mask).to(F64) * scale
        gap -= second.load(column, LANES, mask).to(F64) * other_scale
        total.value = gap.call("fma", gap, total.value)
    return total.value.total()


@part
def _sparse_square(data: Array, columns: Array, point: Array, scale: float, length: float) -> float:
    """The squared distance from `point * scale`, whose squared length is given."""
    for at in range(len(data)):
        length += data[at] * (data[at] - 2 * point[columns[at]] * scale)
    return max(length, 0.0)


@part
def _square_to_part(
    data: Array, columns: Array, sums: Array, masses: Array, lengths: Array, at: int
) -> float:
    """For a sparse row. `lengths` are the squared lengths of the parts' means, or UNKNOWN."""
    scale = 1 / masses[at] if masses[at] else 0.0
    if lengths[at] < 0:
        lengths[at] = _square_between(sums[at], scale, sums[at], 0.0)
    return _sparse_square(data, columns, sums[at], scale, lengths[at])


@part
def _add_sparse(data: Array, columns: Array, weight: float, first: Array, second: Array) -> float:
    """Returns the row's squared length."""
    length = 0.0
    for at in range(len(data)):
        first[columns[at]] += data[at] * weight
        second[columns[at]] += data[at] * weight
        length += 1.0 * data[at] * data[at]
    return length


@part
def _harmonic(mass: float, other: float) -> float:
    """Joining two groups adds this, times the squared distance between their means, to the objective."""
    return mass * (other / (mass + other)) if mass and other else 0.0


@part
def _joining_cost(sums: Array, masses: Array, a: int, b: int) -> float:
    if not (masses[a] and masses[b]):
        return 0.0
    square: float = _square_between(sums[a], 1 / masses[a], sums[b], 1 / masses[b])
    return square * _harmonic(masses[a], masses[b])


@part
def _odd_part(sums: Array, masses: Array) -> tuple[int, float]:
    """The part that is left when the cheapest two are joined, and the cost of joining it to them as well."""
    costs = (
        _joining_cost(sums, masses, 1, 2),
        _joining_cost(sums, masses, 0, 2),
        _joining_cost(sums, masses, 0, 1),
    )
    odd = STRAYS if costs[2] < min(costs[0], costs[1]) else int(costs[1] <= costs[0])
    mass, whole = masses[0] + masses[1] + masses[2], 0.0
    for left_out in range(PARTS):
        whole += costs[left_out] * (1 - masses[left_out] / mass)
    return odd, max(whole - costs[odd], 0.0)


@part
def _pour(summary: Summary, cluster: int, source: int, target: int) -> None:
    sums, masses, counts = summary.sums[cluster], summary.masses[cluster], summary.counts[cluster]
    given, gaining = sums[source], sums[target]
    for column in range(len(given)):
        gaining[column] += given[column]
        given[column] = 0
    masses[target], masses[source] = masses[target] + masses[source], 0
    counts[target], counts[source] = counts[target] + counts[source], 0


@part
def _halve(summary: Summary, cluster: int, lengths: Array) -> None:
    """Join the cheapest two parts, so that there are no strays."""
    odd, _ = _odd_part(summary.sums[cluster], summary.masses[cluster])
    if odd == STRAYS:
        _pour(summary, cluster, 1, 0)
    _pour(summary, cluster, STRAYS, int(odd != 1))
    summary.claims[cluster] = 0
    for each in range(PARTS):
        lengths[each] = UNKNOWN


@typed_by(lambda rows, *_: rows.data.itemsize)
@kernel
def absorb(
    rows: CsrView, weights: Array, labels: Array, start: int, summary: Summary, lengths: Array, changed: Array
) -> int:
    """Add the rows from `start` on, and return their number.

    Stop early, and return a row's position, once it has made its cluster worth splitting: the halves then
    show how. `lengths`, (k, PARTS), serves sparse rows.
    """
    cheapest_merge = math.inf
    for floor in summary.floors:
        cheapest_merge = min(cheapest_merge, floor)
    for row in range(start, len(labels)):
        cluster, weight = labels[row], weights[row] if len(weights) else 1.0
        sums, masses, known = summary.sums[cluster], summary.masses[cluster], lengths[cluster]
        first, last = rows.starts[row], rows.starts[row + 1]
        data, columns = rows.data[first:last], rows.columns[first * rows.sparse :]
        if not weight:
            summary.counts[cluster, int(masses[1] > masses[0])] += 1
            continue
        if rows.sparse:
            squares = (
                _square_to_part(data, columns, sums, masses, known, 0),
                _square_to_part(data, columns, sums, masses, known, 1),
                _square_to_part(data, columns, sums, masses, known, 2),
            )
        else:
            squares = _dense_squares(data, sums, masses)

        # The half where the row adds least to the objective. An empty one takes it for nothing.
        chosen = int(squares[1] * _harmonic(masses[1], weight) < squares[0] * _harmonic(masses[0], weight))
        nearest, claim = min(squares[0], squares[1]), summary.claims[cluster]
        if masses[STRAYS] and squares[STRAYS] < nearest:
            chosen = STRAYS
            claim += (nearest - squares[STRAYS] - claim) * (weight / (masses[STRAYS] + weight))
        elif masses[0] and masses[1] and nearest > STRAY_FACTOR * claim:
            _halve(summary, cluster, known)
            chosen, claim = STRAYS, nearest
        else:
            claim *= FADING
        summary.claims[cluster] = claim

        if rows.sparse:
            length = _add_sparse(data, columns, weight, sums[chosen], sums[RECENT])
            kept = masses[chosen] / (masses[chosen] + weight)
            known[chosen] = kept * known[chosen] + (1 - kept) * (length - kept * squares[chosen])
        else:
            _add_dense(data, weight, sums[chosen], sums[RECENT])
        summary.gains[cluster] += weight * max(squares[0] * (masses[0] > 0), squares[1] * (masses[1] > 0))
        masses[chosen] += weight
        masses[RECENT] += weight
        summary.counts[cluster, chosen] += 1
        summary.unguided[0] += weight
        changed[cluster] = True

        if summary.gains[cluster] > cheapest_merge:
            _, gain = _odd_part(sums, masses)
            summary.gains[cluster] = min(gain, PATIENCE * cheapest_merge)
            if gain > cheapest_merge:
                _halve(summary, cluster, known)
                return row
    return len(labels)


@kernel
def write_means(sums: Array, masses: Array, changed: Array, means: Array) -> None:
    """Of the clusters that have changed, and weigh something."""
    for cluster in range(len(means)):
        mass = masses[cluster, 0] + masses[cluster, 1] + masses[cluster, 2]
        if changed[cluster] and mass:
            first, second, strays, out = sums[cluster, 0], sums[cluster, 1], sums[cluster, 2], means[cluster]
            for column in range(len(out)):
                out[column] = (first[column] + second[column] + strays[column]) / mass
        changed[cluster] = False


@kernel
def write_guides(sums: Array, masses: Array, counts: Array, guides: Array) -> None:
    """Move the guides to the recent means, and forget a part of the rows that made those."""
    for cluster in range(len(guides)):
        recent = masses[cluster, RECENT]
        if recent > 0:
            mass = masses[cluster, 0] + masses[cluster, 1] + masses[cluster, 2]
            count = counts[cluster, 0] + counts[cluster, 1] + counts[cluster, 2]
            kept = min(recent, mass * max(RECENT_SHARE, RECENT_ROWS / max(count, 1.0)))
            line, guide, scale = sums[cluster, RECENT], guides[cluster], 1 / recent
            for column in range(len(line)):
                guide[column] = line[column] * scale
                line[column] = guide[column] * kept
            masses[cluster, RECENT] = kept


@kernel
def cheapest_partner(point: Array, mass: float, means: Array, masses: Array, own: int) -> tuple[int, float]:
    """The cluster, but for `own`, that it costs least to join a group to; and that cost."""
    partner, least = own, math.inf
    for other in range(len(means)):
        cost = _square_between(point, 1.0, means[other], 1.0) * _harmonic(mass, masses[other])
        if other != own and cost < least:
            partner, least = other, cost
    return partner, least


@kernel
def relabel(rows: CsrView, start: int, clusters: Array, guides: Array, labels: Array, squares: Array) -> None:
    """Offer the rows from `start` on the new guides of a few clusters. Those clusters' own rows take one."""
    for row in range(start, len(labels)):
        for cluster in clusters:
            if labels[row] == cluster:
                squares[row] = math.inf
    for at in range(len(clusters)):
        guide = guides[at]
        length = _square_between(guide, 1.0, guide, 0.0)
        for row in range(start, len(labels)):
            first, last = rows.starts[row], rows.starts[row + 1]
            if rows.sparse:
                square = _sparse_square(rows.data[first:last], rows.columns[first:last], guide, 1.0, length)
            else:
                square = _square_between(guide, 1.0, rows.data[first:last], 1.0)
            if square < squares[row]:
                labels[row], squares[row] = clusters[at], square
