"""What rows and given centroids must be like for a metric, and the pass that names the first that is not."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from chimod_server.numerics.csr_view import csr_view, row_size
from chimod_server.numerics.normalize import first_zero_row
from chimod_server.passes.shard import Shard
from chimod_server.passes.steps import Steps
from clio_client.contract.blocks import Array, Block, Csr

# Given some rows and the number of the first, says what is wrong with the first bad one.
Domain = Callable[[Array | Csr, int], str | None]


def not_zero(values: Array | Csr, first_row: int) -> str | None:
    row = first_zero_row(values)
    return None if row is None else f"only zeros in row {first_row + row}; cosine needs a direction"


def not_negative(values: Array | Csr, first_row: int) -> str | None:
    return first_below(0.0, values, first_row, "kl needs values that are not negative")


def positive(values: Array | Csr, first_row: int) -> str | None:
    least, need = float(np.finfo(values.dtype).smallest_subnormal), "itakura_saito needs positive values"
    if isinstance(values, Csr) and len(values.data) < len(values) * values.dims:
        row = int(np.argmax(np.diff(values.indptr) < values.dims))
        before = first_below(least, values[:row], first_row, need)
        return before or first_below(least, values[row : row + 1].dense(), first_row + row, need)
    return first_below(least, values, first_row, need)


def first_below(least: float, values: Array | Csr, first_row: int, need: str) -> str | None:
    csr = csr_view(values)
    if not len(csr.data) or csr.data.min() >= least:
        return None
    at = int(np.argmax(csr.data < least))
    row = int(np.searchsorted(csr.starts, at, "right")) - 1
    column = csr.columns[at if csr.sparse else at - csr.starts[row]]
    return f"{csr.data[at]:g} at row {first_row + row}, column {column}; {need}"


@dataclass(frozen=True)
class FirstFault:
    domain: Domain
    dims: int

    def run(self, shard: Shard) -> Steps[str | None]:
        faults: dict[int, str] = {}

        def look(block: Block, start: int, _: int) -> None:
            values = block.values
            if isinstance(values, Csr):  # a sparse block may be narrower than the whole
                values = Csr(values.data, values.indices, values.indptr, self.dims)
            if fault := self.domain(values, shard.first_row + start):
                faults[start] = fault

        yield from shard.scan(look, 2e-9 + row_size(shard.info) * 2e-10)
        return faults[min(faults)] if faults else None

    def merge(self, first: str | None, second: str | None) -> str | None:
        return first or second
