"""Sums, means and the objective are exact at every scale."""

import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from chimod_server.numerics.limbs import Limbs
from chimod_server.numerics.quotients import quotients
from chimod_server.numerics.superaccumulator import ACCUMULATOR_DIGITS, accumulate, accumulated_units, rounded
from tests import oracle
from tests.chimod_server.modules.ml_kmeans.cases import Case, fit

seeded = settings(max_examples=300, derandomize=True, deadline=None, database=None)


@seeded
@given(
    limbs=st.lists(st.integers(-(2**62), 2**62) | st.integers(-9, 9), min_size=1, max_size=4),
    low=st.sampled_from([-1074, -1060, -160, -40, 0, 400]),
    bits=st.sampled_from([24, 40, 48]),
    divisor=st.integers(1, 9).map(float) | st.floats(1e-30, 1e30),
    dtype=st.sampled_from([np.float32, np.float64]),
)
@example(limbs=[2**54 + 2], low=0, bits=40, divisor=2.0, dtype=np.float64)  # a tie that rounds down
@example(limbs=[2**54 + 6], low=0, bits=40, divisor=2.0, dtype=np.float64)  # and one that rounds up
@example(limbs=[-3], low=-1074, bits=40, divisor=2.0, dtype=np.float64)  # a subnormal tie
@example(limbs=[2**40, -1], low=0, bits=40, divisor=3.0, dtype=np.float64)  # limbs that cancel
def test_quotients_round_correctly(limbs, low, bits, divisor, dtype):
    form = Limbs(low, bits, np.array([math.ldexp(1.5, 52 + low + bits * i) for i in range(len(limbs))]))
    exact = sum(limb << (bits * i) for i, limb in enumerate(limbs)) * Fraction(2) ** low / Fraction(divisor)
    found = quotients(np.array(limbs).reshape(1, -1, 1), form, np.array([divisor]), np.zeros((1, 1), dtype))
    with np.errstate(over="ignore"):
        assert found.tobytes() == dtype(float(exact)).tobytes()


@seeded
@given(st.lists(st.floats(0, 1e300), max_size=20))
def test_a_tally_is_the_exact_sum(values):
    accumulator = np.zeros(ACCUMULATOR_DIGITS, np.int64)
    accumulate(np.array(values, float), np.empty(0), accumulator)
    assert rounded(accumulated_units(accumulator)) == math.fsum(values)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_huge_value_costs_the_others_nothing(dtype):
    rows = np.array([[1e-30], [1e36], [3e-30], [-1e36], [0.1]], dtype)
    assert fit(Case(rows, 1, 1)).centers[0, 0] == dtype(float(oracle.exact_sum(rows[:, 0].astype(float)) / 5))


def test_equal_rows_give_back_that_row():
    rows = np.tile([0.1, 1 / 3, -7e-11], (1001, 1))
    result = fit(Case(rows, 1, 1))
    assert (result.centers.tobytes(), result.objective) == (rows[0].tobytes(), 0)
