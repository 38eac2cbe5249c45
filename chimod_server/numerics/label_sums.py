"""Exact sums and means of clusters whose labels are given, and need not be the nearest centroid's."""

from contextlib import closing
from dataclasses import dataclass
from functools import reduce
from typing import ClassVar, NamedTuple

import numpy as np

from chimod_server.devices.cpu.jit import kernel
from chimod_server.devices.cpu.memory import aligned
from chimod_server.devices.cpu.vector import F64, Buffer, Code, Value, vector_code
from chimod_server.numerics.csr_view import CsrView, csr_view, row_size, weights_of
from chimod_server.numerics.limbs import limbs_for
from chimod_server.numerics.quotients import quotients
from chimod_server.numerics.row_sums import PADDING, add_values, move_row
from chimod_server.passes.parallel import ThreadMemory
from chimod_server.passes.shard import Shard
from chimod_server.passes.source import RowsInfo
from chimod_server.passes.steps import Steps
from clio_client.contract.blocks import Array, Block

ROW_SECONDS, LIMB_SECONDS = 1e-8, 5e-10  # to add a row, and one limb of one of its values


class LabelSums(NamedTuple):
    """In the forms that `limbs_for` gives."""

    rows: Array  # (k, limbs, dims padded to PADDING) int64
    weights: Array  # (k, limbs, 1) int64

    def plus(self, other: LabelSums) -> LabelSums:
        return LabelSums(self.rows + other.rows, self.weights + other.weights)

    def masses(self, info: RowsInfo) -> Array:
        """Each cluster's weight: its number of rows, if they have no weights."""
        if info.weights is None:
            return self.weights[:, 0, 0].astype(np.float64)
        k = len(self.weights)
        return quotients(self.weights, limbs_for(info)[1], np.ones(k), np.zeros((k, 1)))[:, 0]

    def means(self, info: RowsInfo, old: Array) -> Array:
        """Correctly rounded, in the type of `old`, which fills in for a cluster that weighs nothing."""
        return quotients(self.rows, limbs_for(info)[0], self.masses(info), old.copy())


def label_sums_bytes(info: RowsInfo, k: int) -> int:
    limbs, mass_limbs = limbs_for(info)
    return 8 * k * (len(limbs.magic) * (info.dims + PADDING) + len(mass_limbs.magic))


@dataclass(frozen=True, slots=True)
class SumByLabel:
    """The sums of the clusters that `labels` makes or, given `previous` labels, the change in them."""

    k: int
    labels: Array  # of all the job's rows
    previous: Array | None = None

    commutes: ClassVar[bool] = True

    def run(self, shard: Shard) -> Steps[LabelSums]:
        info, parts = shard.whole, dict[int, LabelSums]()
        magic, mass_magic = (limbs.magic for limbs in limbs_for(info))

        def visit(block: Block, start: int, thread: int) -> None:
            if thread not in parts:
                parts[thread] = LabelSums(
                    aligned((self.k, len(magic), info.dims + -info.dims % PADDING), np.int64),
                    aligned((self.k, len(mass_magic), 1), np.int64),
                )
            some = slice(shard.first_row + start, shard.first_row + start + len(block))
            new = self.labels[some].astype(np.int32)
            old = np.full_like(new, -1) if self.previous is None else self.previous[some].astype(np.int32)
            _move_rows(csr_view(block.values), weights_of(block), new, old, magic, mass_magic, parts[thread])

        with closing(ThreadMemory(shard, label_sums_bytes(info, self.k))) as room:
            yield from shard.scan(
                visit, ROW_SECONDS + row_size(info) * len(magic) * LIMB_SECONDS, room.threads
            )
            return reduce(self.merge, parts.values())

    def merge(self, first: LabelSums, second: LabelSums) -> LabelSums:
        return first.plus(second)


@vector_code()
def _move_dense(
    code: Code, row: Buffer, weight: Value, magic: Buffer, sums: Buffer, new: Value, old: Value
) -> None:
    move_row(row, weight, magic, sums, new, old, ahead=row.after(row.shape[0]))


@vector_code()
def _move_value(
    code: Code, value: Value, column: Value, magic: Buffer, sums: Buffer, new: Value, old: Value
) -> None:
    add_values(value.to(F64), column, magic, sums, new, old)


@kernel
def _move_rows(
    rows: CsrView,
    weights: Array,
    labels: Array,
    previous: Array,
    magic: Array,
    mass_magic: Array,
    to: LabelSums,
) -> None:
    for row in range(len(labels)):
        new, old, start, stop = labels[row], previous[row], rows.starts[row], rows.starts[row + 1]
        if new == old:
            continue
        weight = weights[row] if len(weights) else 1.0
        if len(weights):
            _move_value(weight, 0, mass_magic, to.weights, new, old)
        else:
            to.weights[new, 0, 0] += 1
            to.weights[max(old, 0), 0, 0] -= old >= 0
        if rows.sparse:
            for at in range(start, stop):
                _move_value(rows.data[at] * weight, rows.columns[at], magic, to.rows, new, old)
        else:
            _move_dense(rows.data[start:stop], weight, magic, to.rows, new, old)
