"""Adding rows to exact sums. `limbs.py` defines their form."""

from chimod_server.devices.cpu.lanes import WIDE_LANES
from chimod_server.devices.cpu.vector import F64, I64, Buffer, Value, Variable

PADDING = WIDE_LANES  # the sums' columns are padded to this


def add_values(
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


def move_row(
    row: Buffer, weight: Value, magic: Buffer, sums: Buffer, new: Value, old: Value, ahead: Buffer
) -> None:
    for column, mask in row.code.masked_strips(row.shape[0], PADDING):
        ahead.prefetch(column)
        add_values(row.load(column, PADDING, mask).to(F64) * weight, column, magic, sums, new, old)
