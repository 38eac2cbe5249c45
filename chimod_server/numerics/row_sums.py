"""Adding rows to exact sums. `limbs.py` defines their form."""

from chimod_server.devices.cpu.lanes import WIDE_LANES
from chimod_server.devices.cpu.vector import F64, I64, Buffer, Value, Variable

PADDING = WIDE_LANES  # the sums' columns are padded to this


class _Move:
    """To cluster `new`, and from cluster `old` unless that is negative."""

    def __init__(self, magic: Buffer, sums: Buffer, new: Value, old: Value) -> None:
        self._magic, self._top, self._leaves = magic, sums.shape[1] - 1, ~(old < 0)
        self._gains, self._loses, self._top_magic = sums[new], sums[old], magic.load(self._top)

    def add(self, values: Value, column: Value | int) -> None:
        code = self._magic.code
        # Most values fit in the top limb.
        rest = Variable(self._add_limb(values, column, self._top, self._top_magic))
        with code.when(~(~rest.value.equals(0)).mask_bits().equals(0)), code.loop(0, self._top) as done:
            limb = self._top - 1 - done
            rest.value = self._add_limb(rest.value, column, limb, self._magic.load(limb))

    def _add_limb(self, values: Value, column: Value | int, limb: Value, magic: Value) -> Value:
        """Returns what is left for the limbs below."""
        shifted = values + magic
        digits = shifted.view(I64) - magic.view(I64)
        gains, loses = self._gains[limb], self._loses[limb]
        gains.store(column, gains.load(column, values.lanes) + digits)
        with gains.code.when(self._leaves):
            loses.store(column, loses.load(column, values.lanes) - digits)
        return values - (shifted - magic)


def add_values(
    values: Value, column: Value | int, magic: Buffer, sums: Buffer, new: Value, old: Value
) -> None:
    """Add them to cluster `new`, and take them from cluster `old` unless that is negative."""
    _Move(magic, sums, new, old).add(values.spread(values.lanes or 1), column)


def move_row(
    row: Buffer, weight: Value, magic: Buffer, sums: Buffer, new: Value, old: Value, ahead: Buffer
) -> None:
    move = _Move(magic, sums, new, old)
    for column, mask in row.code.masked_strips(row.shape[0], PADDING):
        ahead.prefetch(column)
        move.add(row.load(column, PADDING, mask).to(F64) * weight, column)
