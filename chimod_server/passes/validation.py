"""The one look that every row gets on arrival: is it finite, and what range do its values span?"""

import math

import numpy as np

from chimod_server.devices.cpu.jit import frozen, kernel
from chimod_server.devices.cpu.team import ALONE, Team, parallel_for
from chimod_server.passes.source import Magnitudes, RowsInfo
from clio_client.contract.blocks import Array, Block, Csr, compute_dtype
from clio_client.contract.checks import check_weight_values
from clio_client.errors import DataError

STRETCH = 1 << 15  # values that a thread takes at a time


@kernel
def _magnitude_bits(team: Team, bits: Array, out: Array) -> None:
    """Magnitudes order as their bit patterns do, and NaN sorts above infinity. `out[0]` gets the two ends."""
    word = bits.dtype.type
    largest, smallest, mine = word(0), word(-1), out[team.thread % team.size]
    for start in parallel_for(team, len(bits), STRETCH):
        some = bits[start : start + STRETCH]
        for i in range(len(some)):
            doubled = word(some[i] << word(1))  # drops the sign
            largest = max(largest, doubled)
            smallest = min(smallest, word(doubled - word(1)))  # zero wraps round, out of the way
    mine[0], mine[1] = largest, ~smallest
    if not team.call:
        for other in out:
            largest, smallest = max(largest, other[0]), min(smallest, word(~other[1]))
        out[0, 0], out[0, 1] = largest >> word(1), word(smallest + word(1)) >> word(1)


def magnitudes_of(values: Array, team: Team = ALONE) -> Magnitudes:
    """`largest` is NaN or infinite if any value is."""
    if values.dtype.kind in "iu":  # 1 is a lower bound, which is all that sums need
        largest = max(float(values.max(initial=0)), -float(values.min(initial=0)))
        return Magnitudes(largest, 1.0 if largest else math.inf)
    bits = frozen(values.reshape(-1).view(f"u{values.itemsize}"))
    out = np.zeros((team.size, 2), bits.dtype)
    _magnitude_bits(team, bits, out)
    largest, smallest = out.view(values.dtype).tolist()[0]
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
