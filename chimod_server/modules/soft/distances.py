"""Squared distances from rows to every centre.

Each row has a lane of its own, and its terms are added in column order by fused multiply-adds. So neither
the width of the vectors nor the neighbouring rows can change a bit.
"""

from collections.abc import Iterator

from chimod_server.devices.cpu.lanes import columns_of
from chimod_server.devices.cpu.vector import F64, Buffer, Code, Value, Variable
from chimod_server.devices.cpu.vector_kernel import vector_kernel
from chimod_server.modules.soft.batch import SIDE, STRIP

AHEAD = 2 * STRIP  # rows


def load_strip(rows: Buffer, first: Value, strip: Buffer) -> None:
    """Transpose STRIP rows into `strip`, which is (dims, STRIP). The last row stands in for any past it."""
    count, dims = rows.shape
    picked = [rows[(first + lane).min(count - 1)] for lane in range(STRIP)]
    for column, live in rows.code.masked_strips(dims, SIDE):
        pieces = [row.load(column, SIDE, live).to(F64) for row in picked]
        for offset, values in enumerate(columns_of(pieces)):
            strip[column + offset].store(0, values)


def cluster_groups(code: Code, k: Value) -> Iterator[tuple[Value, list[Value]]]:
    """Loops over the clusters, about SIDE at a time. Yields the first of a group, and all its numbers.

    One or two that would be left over join the first group. The last cluster fills up a short one.
    """
    start = Variable(code.index(0))
    for size in SIDE + 1, SIDE + 2:
        with code.when((k & SIDE - 1).equals(size - SIDE) & ~(k < size)):
            yield code.index(0), [code.index(cluster) for cluster in range(size)]
            start.value = code.index(size)
    with code.loop(start.value, k, SIDE) as first:
        yield first, [(first + offset).min(k - 1) for offset in range(SIDE)]


def prefetch_strip(rows: Buffer, first: Value, column: Value) -> None:
    """One column's worth of a later strip. Asked for between multiply-adds, it arrives while they run."""
    rows[first].prefetch(column * STRIP, STRIP)


def strip_distances(
    strip: Buffer, centers: Buffer, scales: Buffer | None, table: Buffer, rows: Buffer, at: Value
) -> None:
    """Write the sums of `gap**2`, or of `scale * gap**2`, to `table[:, at : at + STRIP]`."""
    code, (k, dims) = strip.code, centers.shape
    for _, clusters in cluster_groups(code, k):
        totals = [Variable(code.constant(F64, 0, STRIP)) for _ in clusters]
        with code.loop(0, dims) as column:
            prefetch_strip(rows, at + AHEAD, column)
            values = strip[column].load(0, STRIP)
            for cluster, total in zip(clusters, totals, strict=True):
                gap = values - centers[cluster].load(column)
                scaled = gap if scales is None else gap * scales[cluster].load(column)
                total.value = gap.call("fma", scaled, total.value)
        for cluster, total in zip(clusters, totals, strict=True):
            table[cluster].store(at, total.value)


@vector_kernel
def euclidean_distances(code: Code, rows: Buffer, centers: Buffer, strips: Buffer, table: Buffer) -> None:
    with code.loop(0, rows.shape[0], STRIP) as at:
        load_strip(rows, at, strips[0])
        strip_distances(strips[0], centers, None, table, rows, at)
