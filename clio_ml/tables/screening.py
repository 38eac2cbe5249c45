"""Looking for totals among a table's rows as they go by."""

from collections.abc import Iterator

import numpy as np

from clio_client.contract.blocks import Array
from clio_client.errors import DataError
from clio_ml.tables.convert import Piece
from clio_ml.tables.moments import column_sums
from clio_ml.tables.readers.table import Table
from clio_ml.tables.totals import BITS_FOR_AN_END, MOST_COLUMNS, Precision, find_totals, grand_total_bits
from clio_ml.tables.wording import listed

HEAD_ROWS = 5000  # searched for subtotals; of a longer table's other rows, only the last is tried


def refusing_totals(pieces: Iterator[Piece], columns: list[int]) -> Iterator[Piece]:
    """The pieces of one table. `columns` are those of its values that could be added up."""
    head, sums, count = [], np.zeros(len(columns[:MOST_COLUMNS])), 0
    places: list[int] = []
    for piece in pieces:
        if not len(values := _amounts(piece, columns)):
            continue
        if (room := HEAD_ROWS - count) > 0:
            head.append(values[:room].astype(np.float64))
            places += list(piece.places[:room])
        with np.errstate(over="ignore", invalid="ignore"):
            added = column_sums(values)
            sums += np.nansum(values, axis=0, dtype=np.float64) if np.isnan(added).any() else added
        table, last, last_place, count = piece.table, values[-1], piece.places[-1], count + len(values)
        if room > 0 and count > HEAD_ROWS:
            _refuse(table, places, _totals(np.concatenate(head)))  # before the rest is read
        yield piece
    if count > HEAD_ROWS:
        top = np.concatenate(head)
        with np.errstate(over="ignore", invalid="ignore"):
            precision, ends = Precision.of(top), (top[0], last.astype(np.float64))
            bits = np.array([grand_total_bits(row, sums, count, top[1:], precision) for row in ends])
        _refuse(table, [places[0], last_place], bits >= BITS_FOR_AN_END)
    elif count:
        _refuse(table, places, _totals(np.concatenate(head)))


def without_totals(pieces: Iterator[Piece], columns: list[int]) -> Iterator[tuple[Piece, int]]:
    """Each piece, with its totals no longer kept, and how many it has. Holds the whole table."""
    held = list(pieces)
    totals = _totals(np.concatenate([_amounts(piece, columns) for piece in held], dtype=np.float64))
    for piece in held:
        own, totals = np.split(totals, [len(piece.kept)])
        if (line := piece.table.total_line) is not None:
            own |= np.asarray(piece.places) == piece.table.numbered(range(line, line + 1))[0]
        count = int(np.count_nonzero(piece.kept & own))
        piece.kept[own] = False
        yield piece, count


def _amounts(piece: Piece, columns: list[int]) -> Array:
    values, wanted = np.asarray(piece.values), columns[:MOST_COLUMNS]
    are_leading = wanted[-1] == len(wanted) - 1  # and then they need no copy
    return values[:, : len(wanted)] if are_leading else values[:, wanted]


def _totals(values: Array) -> Array:
    if len(values) < 3:
        return np.zeros(len(values), bool)
    with np.errstate(over="ignore", invalid="ignore"):
        return find_totals(values, Precision.of(values))


def _refuse(table: Table, places: list[int], are_totals: Array) -> None:
    if found := [str(places[row]) for row in np.flatnonzero(are_totals)]:
        raise DataError(
            f"{table.name}, {table.unit}{'s' if len(found) > 1 else ''} {listed(found, 5)}: the numbers are "
            "the sums of other rows; give --totals drop to leave totals out, or --totals keep to cluster them"
        )
