"""Adding rows to a `Summary`. One thread takes them in order, so no sum can vary."""

import math

from chimod_server.devices.cpu.jit import kernel, part, typed_by
from chimod_server.modules.ml_partial_fit.parts import (
    add_dense,
    add_sparse,
    dense_squares,
    halve,
    harmonic,
    move_guide,
    odd_part,
    square_to_part,
    update_means,
    whole,
)
from chimod_server.modules.ml_partial_fit.splits import split
from chimod_server.modules.ml_partial_fit.summary import RECENT, STRAYS, Chunk, Summary, Workspace

STRAY_FACTOR = 2.0  # a row begins the strays anew if its squared distance is this many times their claim
FADING = 1 - 1 / 128  # of a claim, for each row that goes to a half
PATIENCE = 0.95  # a gain that was found too small must seem to have grown a little before the next look
GUIDE_AFTER = 1 / 32  # the share of all the weight that comes between two moves of the guides


@typed_by(lambda summary, work, *_: work.means.itemsize)
@kernel
def absorb(
    summary: Summary, work: Workspace, chunk: Chunk, done: int, splitting: bool, budget: int
) -> tuple[int, bool]:
    """Add the rows after those `done`, until they end or splits have read a budget of values.

    Returns `done` and `splitting` for the next call: the last row's cluster may be in mid-split.
    """
    while splitting or done < len(chunk.labels):
        if not splitting:
            done, splitting = _add_rows(summary, work, chunk, done)
        if splitting:
            finished, budget = split(summary, work, chunk, done, budget)
            splitting = not finished
            if budget < 0 and (splitting or done < len(chunk.labels)):
                return done, splitting
    mass = 0.0
    for cluster in range(len(summary.masses)):
        mass += whole(summary.masses[cluster])
    if summary.unguided[0] > GUIDE_AFTER * mass:
        for cluster in range(len(summary.masses)):
            move_guide(summary, cluster)
        summary.unguided[0], work.stale[0] = 0, True
    return done, False


@part
def _add_rows(summary: Summary, work: Workspace, chunk: Chunk, done: int) -> tuple[int, bool]:
    """Returns the rows that are now done, and whether the last has made its cluster worth splitting."""
    cheapest_merge = math.inf
    for floor in summary.floors:
        cheapest_merge = min(cheapest_merge, floor)
    for row in range(done, len(chunk.labels)):
        cluster, weight = chunk.labels[row], chunk.weights[row] if len(chunk.weights) else 1.0
        sums, masses, known = summary.sums[cluster], summary.masses[cluster], work.lengths[cluster]
        first, last = chunk.starts[row], chunk.starts[row + 1]
        data, columns = chunk.data[first:last], chunk.columns[first * chunk.sparse :]
        if not weight:
            summary.counts[cluster, int(masses[1] > masses[0])] += 1
            continue
        if chunk.sparse:
            squares = (
                square_to_part(data, columns, sums, masses, known, 0),
                square_to_part(data, columns, sums, masses, known, 1),
                square_to_part(data, columns, sums, masses, known, 2),
            )
        else:
            squares = dense_squares(data, sums, masses)

        # The half where the row adds least to the objective. An empty one takes it for nothing.
        chosen = int(squares[1] * harmonic(masses[1], weight) < squares[0] * harmonic(masses[0], weight))
        nearest, claim = min(squares[0], squares[1]), summary.claims[cluster]
        if masses[STRAYS] and squares[STRAYS] < nearest:
            chosen = STRAYS
            claim += (nearest - squares[STRAYS] - claim) * (weight / (masses[STRAYS] + weight))
        elif masses[0] and masses[1] and nearest > STRAY_FACTOR * claim:
            halve(summary, work, cluster)
            chosen, claim = STRAYS, nearest
        else:
            claim *= FADING
        summary.claims[cluster] = claim

        if chunk.sparse:
            length = add_sparse(data, columns, weight, sums[chosen], sums[RECENT])
            kept = masses[chosen] / (masses[chosen] + weight)
            known[chosen] = kept * known[chosen] + (1 - kept) * (length - kept * squares[chosen])
        else:
            add_dense(data, weight, sums[chosen], sums[RECENT])
        summary.gains[cluster] += weight * max(squares[0] * (masses[0] > 0), squares[1] * (masses[1] > 0))
        masses[chosen] += weight
        masses[RECENT] += weight
        summary.counts[cluster, chosen] += 1
        summary.unguided[0] += weight
        work.changed[cluster] = True

        if summary.gains[cluster] > cheapest_merge:
            _, gain = odd_part(sums, masses)
            summary.gains[cluster] = min(gain, PATIENCE * cheapest_merge)
            if gain > cheapest_merge:
                halve(summary, work, cluster)
                return row + 1, True
    return len(chunk.labels), False


@typed_by(lambda summary, work: work.means.itemsize)
@kernel
def write_means(summary: Summary, work: Workspace) -> None:
    update_means(summary, work)


@typed_by(lambda summary: None)
@kernel
def write_guides(summary: Summary) -> None:
    for cluster in range(len(summary.guides)):
        move_guide(summary, cluster)
