"""Squared Mahalanobis distances, one row a lane as in `soft/distances.py`.

With an upper triangular U whose U @ U.T is the precision matrix, a gap is whitened as `gap @ U`.
"""

from collections.abc import Iterator

import numpy as np

from chimod_server.devices.cpu.vector import F64, Buffer, Code, Value, Variable
from chimod_server.devices.cpu.vector_kernel import vector_kernel
from chimod_server.modules.soft.batch import CHUNK, SIDE, STRIP, padded
from chimod_server.modules.soft.distances import load_strip, prefetch_strip, strip_distances
from clio_client.contract.blocks import Array


def as_panels(factors: Array) -> Array:
    """(count, dims, dims) factors as (count, panels, dims, SIDE): a few columns at a time."""
    count, dims, _ = factors.shape
    wide = np.zeros((count, dims, padded(dims, SIDE)))
    wide[:, :, :dims] = factors
    return np.ascontiguousarray(wide.reshape(count, dims, -1, SIDE).swapaxes(1, 2))


def _whitened(strip: Buffer, center: Buffer, panels: Buffer, gaps: Buffer) -> Iterator[tuple[Value, Value]]:
    """Yields the place and the values of each whitened column, in order, within a loop over the panels."""
    code, dims = strip.code, center.shape[0]
    with code.loop(0, dims) as column:
        gaps[column].store(0, strip[column].load(0, STRIP) - center.load(column))
    with code.loop(0, panels.shape[0]) as panel:
        totals = [Variable(code.constant(F64, 0, STRIP)) for _ in range(SIDE)]
        factors = panels[panel]
        with code.loop(0, (panel * SIDE + SIDE).min(dims)) as column:  # U is zero below
            gap = gaps[column].load(0, STRIP)
            for offset, total in enumerate(totals):
                total.value = gap.call("fma", factors.load(column * SIDE + offset), total.value)
        for offset, total in enumerate(totals):
            yield panel * SIDE + offset, total.value


@vector_kernel
def full_distances(
    code: Code, rows: Buffer, means: Buffer, panels: Buffer, strips: Buffer, table: Buffer
) -> None:
    """`panels` has a factor for each component, or one for all."""
    count, gaps = rows.shape[0], strips[CHUNK // STRIP]
    with code.loop(0, count, CHUNK) as start:
        stop = (start + CHUNK).min(count)
        with code.loop(start, stop, STRIP) as at:
            load_strip(rows, at, strips[(at - start) / STRIP])
        # A component's factor stays in cache for a whole chunk.
        with code.loop(0, means.shape[0]) as component, code.loop(start, stop, STRIP) as at:
            strip, factor = strips[(at - start) / STRIP], panels[component.min(panels.shape[0] - 1)]
            total = Variable(code.constant(F64, 0, STRIP))
            for column, white in _whitened(strip, means[component], factor, gaps):
                prefetch_strip(rows, at + CHUNK, column)
                total.value = white.call("fma", white, total.value)
            table[component].store(at, total.value)


@vector_kernel
def tied_distances(
    code: Code, rows: Buffer, origin: Buffer, panels: Buffer, means: Buffer, strips: Buffer, table: Buffer
) -> None:
    """Each row is whitened once, about `origin`, as `means` have been."""
    strip, gaps = strips[0], strips[1]
    with code.loop(0, rows.shape[0], STRIP) as at:
        load_strip(rows, at, strip)
        for column, white in _whitened(strip, origin, panels[0], gaps):
            strip[column].store(0, white)
        strip_distances(strip, means, None, table, rows, at)


@vector_kernel
def diagonal_distances(
    code: Code, rows: Buffer, means: Buffer, precisions: Buffer, strips: Buffer, table: Buffer
) -> None:
    with code.loop(0, rows.shape[0], STRIP) as at:
        load_strip(rows, at, strips[0])
        strip_distances(strips[0], means, precisions, table, rows, at)
