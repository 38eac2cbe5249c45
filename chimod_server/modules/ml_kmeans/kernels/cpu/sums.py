"""Moving rows between exact sums. `limbs.py` defines the form."""

from __future__ import annotations

from typing import Any

from chimod_server.devices.cpu.crew import Crew, share_of, shared
from chimod_server.devices.cpu.jit import kernel
from chimod_server.devices.cpu.vector import F64, I64, Buffer, Code, Value, Variable, vector_code
from chimod_server.modules.ml_kmeans.kernels.cpu.records import WORK, Sums

LANES = 8  # the sums' columns are padded to this
DRAINED = 64  # clusters at a time: a cache line of `changed`


def _add_values(
    values: Value, column: Value | int, magic: Buffer, sums: Buffer, new: Value, old: Value
) -> None:
    """Add them to cluster `new`, and take them from cluster `old` unless that is negative."""
    code, limbs, rest = sums.code, sums.shape[1], Variable(values)
    with code.loop(0, limbs) as done:
        limb = limbs - 1 - done
        constant = magic.load(limb)
        shifted = rest.value + constant
        rest.value -= shifted - constant
        digits = shifted.view(I64) - constant.view(I64)
        gains, loses = sums[new][limb], sums[old][limb]
        gains.store(column, gains.load(column, values.lanes) + digits)
        with code.when(~(old < 0)):
            loses.store(column, loses.load(column, values.lanes) - digits)


def _move(
    row: Buffer, weight: Value, magic: Buffer, sums: Buffer, new: Value, old: Value, ahead: Buffer
) -> None:
    for column, mask in row.code.masked_strips(row.shape[0], LANES):
        ahead.prefetch(column)
        _add_values(row.load(column, LANES, mask).to(F64) * weight, column, magic, sums, new, old)


@vector_code()
def add_row(
    code: Code, row: Buffer, weight: Value, magic: Buffer, sums: Buffer, to: Value, ahead: Buffer
) -> None:
    """Add `weight * row` to a cluster, and meanwhile fetch the row `ahead`."""
    _move(row, weight, magic, sums, to, code.index(-1), ahead)


@vector_code()
def move_rows(
    code: Code,
    rows: Buffer,
    weights: Buffer,
    count: Value,
    fresh: Value,
    slots: Buffer,
    ids: Buffer,
    tile: Any,
    magic: Any,
    out: Any,
) -> None:
    """Take the chosen rows to their winners, from their slots or, if they are `fresh`, from nowhere."""
    weight, (news, olds) = Variable(code.constant(F64, 1)), (tile.cutoff, tile.home)  # those are done with

    def count_in(cluster: Value, change: int) -> None:
        out.counts.store(cluster, out.counts.load(cluster) + change)
        out.changed.store(cluster, code.constant(out.changed.kind, 1))

    # Looked up first, since each load of the second loop waits until the stores before it have an address.
    with code.loop(0, count) as i:
        row = tile.chosen.load(i)
        news.store(i, ids.load(tile.winner.load(row)))
        olds.store(i, (~fresh).where(ids.load(slots.load(row)), -1))
    for row, live in code.padded_strips(rows.shape[0], 16):
        slots.store(row, tile.winner.load(row, 16), live)
    with code.loop(0, count) as i:
        row, new, old = tile.chosen.load(i), news.load(i), olds.load(i)
        count_in(new, 1)
        with code.when(~fresh):
            count_in(old, -1)
        with code.when(~out.mass.shape[1].equals(0)):
            weight.value = weights.load(row)
            _add_values(weight.value, 0, magic.mass, out.mass, new, old)
        with code.when(~out.sums.shape[1].equals(0)):
            ahead = rows[fresh.where(row.to(I64) + count, tile.chosen.load(i + 3).to(I64))]
            _move(rows[row], weight.value, magic.sums, out.sums, new, old, ahead)


@vector_code()
def _drain(code: Code, total: Buffer, part: Buffer) -> None:
    with code.loop(0, part.shape[0] * part.shape[1], LANES) as at:
        total.store(at, total.load(at, LANES) + part.load(at, LANES))
        part.store(at, code.constant(I64, 0, LANES))


@kernel
def drain(crew: Crew, shares: Sums, k: int) -> None:
    """Add the other workers' shares to the first one's, and leave them empty."""
    total, workers = share_of(shares, 0), len(shares.sums)
    for first in shared(crew, k, DRAINED):
        for worker in range(1, workers):
            part = share_of(shares, worker)
            for cluster in range(first, min(first + DRAINED, k)):
                if part.changed[cluster]:
                    _drain(total.sums[cluster], part.sums[cluster])
                    _drain(total.mass[cluster], part.mass[cluster])
                    total.counts[cluster] += part.counts[cluster]
                    total.changed[cluster], part.changed[cluster], part.counts[cluster] = True, False, 0
            for item in range(0 if first else WORK):
                total.work[item] += part.work[item]
                part.work[item] = 0
