"""Moving rows between exact sums. `limbs.py` defines the form."""

from typing import Any

from chimod_server.devices.cpu.jit import kernel
from chimod_server.devices.cpu.team import Team, parallel_for
from chimod_server.devices.cpu.vector import F64, I64, Buffer, Code, Value, Variable, vector_code
from chimod_server.modules.ml_kmeans.kernels.dense.picks import lead_for
from chimod_server.modules.ml_kmeans.kernels.dense.records import BATCH, WORK, Sums
from chimod_server.numerics.row_sums import PADDING, add_values, move_row

DRAINED = 64  # clusters at a time: a cache line of `changed`


def count_in(totals: Any, cluster: Value, change: int) -> None:
    totals.counts.store(cluster, totals.counts.load(cluster) + change)
    totals.changed.store(cluster, totals.counts.code.constant(totals.changed.kind, 1))


@vector_code(separate=True)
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
    weight, news, olds = Variable(code.constant(F64, 1)), tile.firsts, tile.seconds  # those are done with
    lead = lead_for(rows, 2, BATCH)

    # Looked up first, since each load of the second loop waits until the stores before it have an address.
    with code.loop(0, count) as i:
        row = tile.chosen.load(i)
        news.store(i, ids.load(winner := tile.winner.load(row)))
        olds.store(i, (~fresh).where(ids.load((~fresh).where(slots.load(row), 0)), -1))
        slots.store(row, winner)
    with code.loop(0, count) as i:
        row, new, old = tile.chosen.load(i), news.load(i), olds.load(i)
        count_in(out, new, 1)
        with code.when(~fresh):
            count_in(out, old, -1)
        with code.when(~out.mass.shape[1].equals(0)):
            weight.value = weights.load(row)
            add_values(weight.value, 0, magic.mass, out.mass, new, old)
        with code.when(~out.sums.shape[1].equals(0)):
            move_row(
                rows[row], weight.value, magic.sums, out.sums, new, old, rows[tile.chosen.load(i + lead)]
            )


@kernel
def drain(team: Team, shares: Sums, k: int) -> None:
    """Add the other threads' shares to the first one's, and leave them empty."""
    for first in parallel_for(team, k, DRAINED):
        _drain_some(shares, first, k)


@vector_code()
def _drain_some(code: Code, shares: Any, first: Value, k: Value) -> None:
    def empty(totals: Buffer, thread: Value, start: Value, stop: Value, lanes: int) -> None:
        """Some items of a thread's part, taken as flat."""
        with code.loop(start, stop, lanes) as at:
            totals[0].store(at, totals[0].load(at, lanes) + totals[thread].load(at, lanes))
            totals[thread].store(at, code.constant(I64, 0, lanes))

    with code.loop(1, shares.sums.shape[0]) as thread:
        with code.loop(first, (first + DRAINED).min(k)) as cluster:
            changed = shares.changed[thread].load(cluster)
            with code.when(~changed.equals(0)):
                for totals in shares.sums, shares.mass:
                    size = totals.shape[2] * totals.shape[3]
                    empty(totals, thread, cluster * size, (cluster + 1) * size, PADDING)
                empty(shares.counts, thread, cluster, cluster + 1, 1)
                shares.changed[0].store(cluster, changed)
                shares.changed[thread].store(cluster, changed.like(0))
        with code.when(first.equals(0)):
            empty(shares.work, thread, first, first + WORK, WORK)
