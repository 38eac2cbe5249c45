"""Linear algebra with a fixed order of operations. That of BLAS and LAPACK varies with CPU and threads."""

import math

import numpy as np

from chimod_server.devices.cpu.jit import frozen, kernel, part
from chimod_server.passes.steps import Steps
from clio_client.contract.blocks import Array

TURN_PRODUCTS = 1 << 23  # a few milliseconds' worth


def inverse_factors(matrices: Array) -> Steps[Array]:
    """For each of (count, dims, dims) matrices, the upper triangular U whose U @ U.T is its inverse.

    If a matrix is not positive definite, U has a zero on its diagonal.
    """
    count, dims, _ = matrices.shape
    upper, inverses = np.empty((dims, dims)), np.zeros(matrices.shape)
    step = max(1, TURN_PRODUCTS // dims**2)
    for start in range(0, count * dims, step):
        _eliminate(frozen(matrices), start, min(start + step, count * dims), upper, inverses)
        yield None
    return np.ascontiguousarray(inverses.mT)


def product(left: Array, right: Array) -> Array:
    out = np.zeros((len(left), right.shape[1]))
    _multiply(frozen(np.ascontiguousarray(left)), frozen(np.ascontiguousarray(right)), out)
    return out


@part
def _add_multiple(out: Array, factor: float, values: Array) -> None:
    for i in range(len(out)):
        out[i] += factor * values[i]


@kernel
def _multiply(left: Array, right: Array, out: Array) -> None:
    for row in range(len(left)):
        for inner in range(len(right)):
            _add_multiple(out[row], left[row, inner], right[inner])


@kernel
def _eliminate(matrices: Array, start: int, stop: int, upper: Array, inverses: Array) -> None:
    """Cholesky's elimination of rows `start` to `stop`, counted through all the matrices.

    It makes `upper` the transposed factor L.T. The same steps on the identity make the inverse of L.
    """
    dims = len(upper)
    for at in range(start, stop):
        inverse, row = inverses[at // dims], at % dims
        for column in range(row, dims):
            upper[row, column] = matrices[at // dims, row, column]
        inverse[row, row] = 1
        for above in range(row):
            factor = -upper[above, row]
            _add_multiple(upper[row, row:], factor, upper[above, row:])
            _add_multiple(inverse[row, : above + 1], factor, inverse[above, : above + 1])
        scale = 1 / math.sqrt(upper[row, row]) if upper[row, row] > 0 else 0.0
        for column in range(row, dims):
            upper[row, column] *= scale
        for column in range(row + 1):
            inverse[row, column] *= scale
