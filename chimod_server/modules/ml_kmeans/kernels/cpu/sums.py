"""Moving rows between exact sums. `limbs.py` defines the form."""

from __future__ import annotations

from chimod_server.devices.cpu.jit import kernel
from chimod_server.devices.cpu.vector import F64, I64, Buffer, Code, Value, Variable, vector_code
from chimod_server.modules.ml_kmeans.kernels.cpu.records import Sums

LANES = 8  # the sums' columns are padded to this


@vector_code()
def move_row(
    code: Code, row: Buffer, weight: Value, magic: Buffer, sums: Buffer, new: Value, old: Value, ahead: Buffer
) -> None:
    """Add `weight * row` to cluster `new`, and take it from cluster `old` unless that is negative.

    Meanwhile fetch the row `ahead`.
    """
    limbs = sums.shape[1]
    for column, mask in code.masked_strips(row.shape[0], LANES):
        ahead.prefetch(column)
        rest = Variable(row.load(column, LANES, mask).to(F64) * weight)
        with code.loop(0, limbs) as done:
            limb = limbs - 1 - done
            constant = magic.load(limb)
            shifted = rest.value + constant
            rest.value -= shifted - constant
            digits = shifted.view(I64) - constant.view(I64)
            gains, loses = sums[new][limb], sums[old][limb]
            gains.store(column, gains.load(column, LANES) + digits)
            with code.when(~(old < 0)):
                loses.store(column, loses.load(column, LANES) - digits)


@vector_code()
def _drain(code: Code, total: Buffer, part: Buffer) -> None:
    with code.loop(0, part.shape[0] * part.shape[1], LANES) as at:
        total.store(at, total.load(at, LANES) + part.load(at, LANES))
        part.store(at, code.constant(I64, 0, LANES))


@kernel
def drain_into(total: Sums, part: Sums) -> None:
    """Add one worker's share to another's, and leave it empty."""
    for cluster in range(len(part.changed)):
        if part.changed[cluster]:
            _drain(total.sums[cluster], part.sums[cluster])
            _drain(total.mass[cluster], part.mass[cluster])
            total.counts[cluster] += part.counts[cluster]
            total.changed[cluster], part.changed[cluster], part.counts[cluster] = True, False, 0
    for item in range(len(part.work)):
        total.work[item] += part.work[item]
        part.work[item] = 0
