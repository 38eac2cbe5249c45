"""From sparse rows to the dense points that stand for them, and from labels back to means."""

from chimod_server.devices.cpu.jit import kernel
from chimod_server.numerics.csr_view import CsrView
from chimod_server.numerics.random import derived
from clio_client.contract.blocks import Array


@kernel
def sketch(csr: CsrView, hashed: bool, points: Array) -> None:
    """Add each value to its own column or, if `hashed`, with a random sign to a random one of each half."""
    half = points.shape[1] // 2
    for row in range(len(points)):
        for at in range(csr.starts[row], csr.starts[row + 1]):
            value, column = csr.data[at], csr.columns[at]
            if not hashed:
                points[row, column] = value
                continue
            for start in (0, half):
                bits = derived(start, column)
                points[row, start + (bits >> 1) % half] += value if bits & 1 else -value


@kernel
def add_rows(csr: CsrView, labels: Array, shares: Array, sums: Array) -> None:
    """Add a share of each row to the sum of its label."""
    for row in range(len(labels)):
        first_column = csr.starts[row] if csr.sparse else 0  # dense rows share one list of columns
        for number, at in enumerate(range(csr.starts[row], csr.starts[row + 1])):
            sums[labels[row], csr.columns[first_column + number]] += shares[row] * csr.data[at]
