import math

import numpy as np
import pytest

from chimod_server.devices.cpu.jit import kernel
from chimod_server.devices.cpu.vector import vector_code
from chimod_server.numerics.binned import add_terms, merge_sums, new_sums, values_of


@vector_code()
def emit_rows(code, rows, sums):
    with code.loop(0, rows.shape[0]) as row:
        add_terms(rows[row], rows.shape[1], sums, code.index(0))


@kernel
def add_rows(rows, sums):
    emit_rows(rows, sums)


def summed(rows):
    add_rows(rows, sums := new_sums(rows.shape[1]))
    return sums


@pytest.mark.parametrize("spread", [1, 40, 100, 900])
def test_any_order_and_any_parts_give_the_same_accurate_sums(spread):
    rng = np.random.default_rng(spread)
    exponents = rng.uniform(spread - 1070, 980 - spread, 201) + rng.uniform(-spread, spread, (60, 201))
    rows = rng.choice([-1, 0, 1], (60, 201)) * 2**exponents
    whole, (first, second) = summed(rows), np.split(rng.permutation(rows), [17])
    merge_sums(parts := summed(first), summed(second))
    assert parts.tolist() == whole.tolist()
    exact = np.array([math.fsum(column) for column in rows.T])
    assert (
        abs(values_of(whole) - exact) <= 60 * 2.0**-64 * abs(rows).max(axis=0) + 2 * np.spacing(abs(exact))
    ).all()


@pytest.mark.parametrize("term", [1e299, -math.inf, math.nan])
def test_a_sum_that_overflows_says_so(term):
    assert values_of(summed(np.array([[1e298], [1e298]]))) == 2e298
    with pytest.raises(OverflowError):
        values_of(summed(np.array([[term], [1]])))
