import math

import numpy as np

from chimod_server.devices.cpu.jit import kernel
from chimod_server.devices.cpu.vector import vector_code
from chimod_server.numerics.elementary import exp, logs


@vector_code()
def emit_exps(code, values):
    with code.loop(0, values.shape[0]) as at:
        values.store(at, exp(values.load(at, 1)))


@kernel
def take_exps(values):
    emit_exps(values)


def exps(values):
    take_exps(found := np.array(values, float))
    return found


def test_exp_is_within_three_units_in_the_last_place():
    rng = np.random.default_rng(0)
    values = np.concatenate([rng.uniform(-708, 709, 50_000), rng.normal(size=50_000), [-708, 709]])
    np.testing.assert_array_max_ulp(exps(values), np.exp(values), 3)
    assert exps([0, -708.1, -1e300, -math.inf]).tolist() == [1, 0, 0, 0]


def test_log_is_within_three_units_in_the_last_place():
    rng = np.random.default_rng(0)
    near_one = 1 + rng.uniform(-0.5, 1, 50_000) * 2 ** rng.uniform(-50, 0, 50_000)
    values = np.concatenate([2 ** rng.uniform(-1074, 1023.9, 50_000), near_one, rng.uniform(0.5, 2, 50_000)])
    np.testing.assert_array_max_ulp(logs(values), np.log(values), 3)
    assert logs([1, 0]).tolist() == [0, -math.inf]
