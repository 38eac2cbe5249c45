"""Moving rows between exact sums. `limbs.py` defines the form."""

from __future__ import annotations

from typing import Any

from chimod_server.devices.cpu.jit import kernel
from chimod_server.devices.cpu.vector import F64, I64, Buffer, Code, Value, Variable, vector_code
from clio_client.contract.blocks import Array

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
def _drain(code: Code, part: Buffer, total: Buffer, changed: Buffer) -> None:
    with code.loop(0, changed.shape[0]) as cluster, code.when(~changed.load(cluster).equals(0)):
        source, target = part[cluster], total[cluster]
        with code.loop(0, part.shape[1] * part.shape[2], LANES) as at:
            target.store(at, target.load(at, LANES) + source.load(at, LANES))
            source.store(at, code.constant(I64, 0, LANES))


@kernel
def drain(part: Any, total: Any, changed: Array) -> None:
    """Empty one worker's sums of the changed clusters into another's."""
    _drain(part, total, changed)
