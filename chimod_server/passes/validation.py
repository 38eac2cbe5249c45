"""The one look that every row gets on arrival: is it finite, and what range do its values span?"""

import math

import numpy as np

from chimod_server.devices.cpu.jit import frozen, kernel, typed_by
from chimod_server.devices.cpu.memory import LINE
from chimod_server.devices.cpu.team import ALONE, Team, parallel_for
from chimod_server.devices.cpu.vector import Buffer, Code, Value, Variable, vector_code
from chimod_server.passes.source import Magnitudes, RowsInfo
from clio_client.contract.blocks import Array, Block, Csr, compute_dtype
from clio_client.contract.checks import check_weight_values
from clio_client.errors import DataError

STRETCH = 1 << 15  # values that a thread takes at a time

_BITS = {size: np.dtype(f"i{size}") for size in (1, 2, 4, 8)}


@vector_code()
def _take_in(code: Code, bits: Buffer, start: Value, ends: Buffer) -> None:
    """Magnitudes order as their bit patterns do, and NaN sorts above infinity.

    `ends` has the greatest pattern so far, and the greatest negated one. Negating reverses the order of all
    but zero, so that one belongs to the smallest magnitude that is not zero.
    """
    lanes, magnitude = LINE // bits.item_bytes, 2 ** (8 * bits.item_bytes - 1) - 1
    some, count = bits.after(start), (bits.shape[0] - start).min(STRETCH)
    greatest = [Variable(ends.load(end).spread(lanes)) for end in range(2)]
    with code.loop(0, count & -lanes, lanes) as at:
        for most, pattern in zip(greatest, (word := some.load(at, lanes), word * -1), strict=True):
            most.value = most.value.max(pattern & magnitude)
    for end, most in enumerate(greatest):
        ends.store(end, most.value.folded(Value.max))
    with code.loop(count & -lanes, count) as at:
        for end, pattern in enumerate((word := some.load(at), word * -1)):
            ends.store(end, ends.load(end).max(pattern & magnitude))


@typed_by(lambda team, bits, ends: bits.itemsize)
@kernel
def _magnitude_bits(team: Team, bits: Array, ends: Array) -> None:
    """Leaves the patterns of the largest and the smallest magnitude in the first row of `ends`."""
    for start in parallel_for(team, len(bits), STRETCH):
        _take_in(bits, start, ends[team.thread % team.size])
    if team.call:
        return
    for thread in range(1, len(ends)):
        ends[0, 0], ends[0, 1] = max(ends[0, 0], ends[thread, 0]), max(ends[0, 1], ends[thread, 1])
    ends[0, 1] = -ends[0, 1] & (1 << 8 * bits.itemsize - 1) - 1


def magnitudes_of(values: Array, team: Team = ALONE) -> Magnitudes:
    """`largest` is NaN or infinite if any value is."""
    if values.dtype.kind in "iu":  # 1 is a lower bound, which is all that sums need
        largest = max(float(values.max(initial=0)), -float(values.min(initial=0)))
        return Magnitudes(largest, 1.0 if largest else math.inf)
    bits = frozen(values.ravel().view(_BITS[values.itemsize]))
    ends = np.zeros((team.size, 2), bits.dtype)
    _magnitude_bits(team, bits, ends)
    largest, smallest = ends.view(values.dtype).tolist()[0]
    return Magnitudes(largest, smallest or math.inf)


def validate(block: Block, first_row: int = 0, team: Team = ALONE) -> RowsInfo:
    """Describe a block, or refuse it and name the first bad value. Rows count from `first_row`."""
    values = block.values
    flat = values.data if isinstance(values, Csr) else values.reshape(-1)
    magnitudes = magnitudes_of(flat, team)
    if not math.isfinite(magnitudes.largest):
        at = int(np.argmin(np.isfinite(flat)))
        if isinstance(values, Csr):
            row, column = int(np.searchsorted(values.indptr, at, "right")) - 1, int(values.indices[at])
        else:
            row, column = divmod(at, values.shape[1])
        found = "NaN" if np.isnan(flat[at]) else "infinity"
        raise DataError(f"the data has {found} at row {first_row + row}, column {column}")
    weights = None
    if block.weights is not None:
        weights = magnitudes_of(block.weights)
        if not math.isfinite(weights.largest) or block.weights.min(initial=0) < 0:
            check_weight_values(block.weights, first_row)
    nonzeros = len(flat) if isinstance(values, Csr) else None
    return RowsInfo(len(block), values.shape[1], compute_dtype(values.dtype), magnitudes, weights, nonzeros)
