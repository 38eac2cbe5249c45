"""Adding up the distances from some rows, the queries, to the rows of each cluster.

A distance has the same bits from either end, and a query's sum for a cluster adds its distances in row order.
So neither the size of a tile nor the use of symmetry changes a bit.
"""

from typing import Any, NamedTuple

from chimod_server.devices.cpu.jit import kernel, part
from chimod_server.devices.cpu.lanes import transposed
from chimod_server.devices.cpu.team import Team, parallel_for
from chimod_server.devices.cpu.vector import F64, VECTOR_BYTES, Buffer, Code, Value, Variable, vector_code
from chimod_server.numerics.pair_distances import (
    CITYBLOCK,
    SIDE,
    add_term,
    dense_square,
    each_power,
    take_roots,
)
from clio_client.contract.blocks import MAX_DIMS, Array

EVERY_TILE = -1
CANCELLED = 2.0**-20  # a sparse distance below this share of the two lengths has lost too many digits


class Labelled(NamedTuple):
    """Labels and weights go on to a multiple of SIDE, with weight 0."""

    values: Any  # an array, or a CsrView
    labels: Array  # int32
    weights: Array
    size: int


def _row_of(rows: Any, number: Value) -> Value:
    """Past the end, the last row stands in."""
    return number.min(rows.size - 1)


def _stored(code: Code, values: Any, row: Value) -> Any:
    return code.loop(values.starts.load(row), values.starts.load(row + 1))


@vector_code()
def _fill(code: Code, queries: Any, first: Value, formula: Value, panel: Buffer) -> None:
    """A lane for each query. The line after the last column takes the lengths of sparse queries."""
    values, dims = queries.values, panel.shape[0] - 1
    with code.loop(0, SIDE) as lane:
        row = _row_of(queries, first + lane)
        if isinstance(values, Buffer):
            with code.loop(0, dims) as column:
                panel[column].store(lane, values[row].load(column).to(panel.kind))
        else:
            length = Variable(code.constant(panel.kind, 0))
            with _stored(code, values, row) as at:
                value = values.data.load(at).to(panel.kind)
                panel[values.columns.load(at)].store(lane, value)
                length.value = formula.equals(CITYBLOCK).where(
                    length.value + abs(value), value.call("fma", value, length.value)
                )
            panel[dims].store(lane, length.value)


@vector_code()
def _clear(code: Code, queries: Any, first: Value, panel: Buffer) -> None:
    """Sparse queries expect a panel of zeros."""
    if not isinstance(values := queries.values, Buffer):
        with code.loop(0, SIDE) as lane, _stored(code, values, _row_of(queries, first + lane)) as at:
            panel[values.columns.load(at)].store(lane, code.constant(panel.kind, 0))


def _by_differences(code: Code, pair: list[tuple[Any, Value]], squared: bool) -> Value:
    """The distance between two sparse rows, each a `CsrView` and a row that is not empty, by merging them."""
    places = [Variable(values.starts.load(row)) for values, row in pair]
    stops, total = [values.starts.load(row + 1) for values, row in pair], Variable(code.constant(F64, 0))
    with code.loop(places[0].value + places[1].value, stops[0] + stops[1]):
        heads = []
        for (values, _), place, stop in zip(pair, places, stops, strict=True):
            at, live = place.value.min(stop - 1), place.value < stop
            heads.append((live, live.where(values.columns.load(at), MAX_DIMS), values.data.load(at).to(F64)))
        least, terms = heads[0][1].min(heads[1][1]), []
        for (live, column, value), place in zip(heads, places, strict=True):
            is_next = live & column.equals(least)
            terms.append(is_next.where(value, 0))
            place.value += is_next.to(place.value.kind)
        add_term(total, terms[0] - terms[1], squared)
    return total.value


def _measure_sparse(
    queries: Any, query: Value, rows: Any, first: Value, squared: bool, panel: Buffer, square: Buffer
) -> None:
    """Both lengths, less twice what the two rows have in common, unless that cancels."""
    code, values = panel.code, rows.values
    with code.loop(0, SIDE) as line:
        length, common = Variable(code.constant(panel.kind, 0)), Variable(code.constant(panel.kind, 0, SIDE))
        row = _row_of(rows, first + line)
        with _stored(code, values, row) as at:
            value, others = values.data.load(at).to(panel.kind), panel[values.columns.load(at)].load(0, SIDE)
            add_term(length, value, squared)
            if squared:
                common.value = others.call("fma", value, common.value)
            else:
                common.value += (value < 0).where(others * -1, others).max(0).min(abs(value))
        lengths = panel[panel.shape[0] - 1].load(0, SIDE) + length.value
        square[line].store(0, distances := lengths - common.value * 2)
        cancelled = (distances < lengths * CANCELLED).mask_bits()
        lanes = cancelled.equals(0).where(code.index(0), SIDE)
        with code.loop(0, lanes) as lane, code.when(~(cancelled >> lane & 1).equals(0)):
            pair = [(values, row), (queries.values, _row_of(queries, query + lane))]
            square[line].store(lane, _by_differences(code, pair, squared))


def _add_line(distances: Value, lane: Value | int, rows: Any, row: Value, sums: Buffer) -> None:
    cluster, weight = sums[rows.labels.load(row)], rows.weights.load(row)
    cluster.store(lane, distances.to(F64).call("fma", weight, cluster.load(lane, distances.lanes)))


@vector_code()
def _add_square(
    code: Code,
    queries: Any,
    query: Value,
    rows: Any,
    row: Value,
    formula: Value,
    mirrored: Value,
    panel: Buffer,
    sums: Buffer,
) -> None:
    """The panel's queries against SIDE rows. If `mirrored`, those rows are queries too, and gain as well."""
    square = code.room(panel.kind, SIDE, SIDE)
    if isinstance(values := rows.values, Buffer):
        dense_square(lambda line: values[_row_of(rows, row + line)], values.shape[1], formula, panel, square)
    else:
        for squared in each_power(code, formula):
            _measure_sparse(queries, query, rows, row, squared, panel, square)
        take_roots(formula, square)
    with code.loop(0, SIDE) as line:
        _add_line(square[line].load(0, SIDE), 0, rows, row + line, sums[query / SIDE])
    side = VECTOR_BYTES // 8
    with code.when(mirrored), code.loop(0, SIDE, side) as lane, code.loop(0, SIDE, side) as line:
        piece = [square[line + i].load(lane, side) for i in range(side)]
        for i, distances in enumerate(transposed(piece)):
            _add_line(distances, line, rows, query + lane + i, sums[row / SIDE])


@part
def _tile_rows(number: int, tile: int, count: int) -> tuple[int, int]:
    return number * tile, min(number * tile + tile, count)


@kernel
def add_tiles(
    team: Team,
    queries: Labelled,
    rows: Labelled,
    first: int,
    last: int,
    tile: int,
    diagonal: int,
    formula: int,
    panels: Array,
    sums: Array,
) -> None:
    """Add to the `sums`, (queries / SIDE, k, SIDE), of the queries' tiles from `first` to `last`.

    With EVERY_TILE they meet all the `rows`. Otherwise the rows are the queries themselves, and tile i meets
    tile `diagonal - i`, for the good of both. No tile is met twice on a diagonal, so threads share no sums.
    """
    panel = panels[team.thread]
    for item in parallel_for(team, last - first, 1):
        number = first + item
        start, stop, mirrored = 0, rows.size, False
        if diagonal != EVERY_TILE:
            (start, stop), mirrored = _tile_rows(diagonal - number, tile, rows.size), diagonal != 2 * number
        begin, end = _tile_rows(number, tile, queries.size)
        for query in range(begin, end, SIDE):
            _fill(queries, query, formula, panel)
            for row in range(start, stop, SIDE):
                _add_square(queries, query, rows, row, formula, mirrored, panel, sums)
            _clear(queries, query, panel)


@kernel
def write_scores(sums: Array, labels: Array, weights: Array, masses: Array, scores: Array) -> None:
    """Each query's silhouette. A row of weight w stands for w equal rows, and leaves itself out once."""
    for query in range(len(scores)):
        own, totals = labels[query], sums[query // SIDE, :, query % SIDE]
        others, outside = masses[own] - min(weights[query], 1.0), -1.0
        for cluster in range(len(masses)):
            if cluster != own and masses[cluster] > 0:
                mean = totals[cluster] / masses[cluster]
                outside = mean if outside < 0 else min(outside, mean)
        inside = totals[own] / others
        larger = max(inside, outside)
        scores[query] = (outside - inside) / larger if others > 0 and larger > 0 else 0.0
