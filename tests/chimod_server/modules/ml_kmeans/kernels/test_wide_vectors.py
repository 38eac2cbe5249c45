"""Kernels in the shapes that they take for AVX-512, which any processor can run."""

import subprocess
import sys

import pytest

from chimod_server.devices.cpu.lanes import FULL_WIDTH
from tests.serving import ROOT

SCRIPT = """
from chimod_server.modules.ml_kmeans.kernels.dense import small, small_pass
from chimod_server.modules.ml_kmeans.kernels.ranking import products, scoring, unfiltered
from tests import oracle
from tests.chimod_server.modules.ml_kmeans.cases import KINDS, Case, fit, rows_of
from tests.chimod_server.modules.ml_kmeans.test_predict import assert_every_method_ranks

small.PANEL_BYTES = small_pass.PANEL_BYTES = 128
products.VECTOR_BYTES = scoring.VECTOR_BYTES = 64
scoring.REGISTERS, unfiltered.TOGETHER, unfiltered.WIDTH = 32, 8, 16
for kind in KINDS:
    rows = rows_of(kind, 333, 7)
    oracle.assert_same(fit(Case(rows, 9)), oracle.fit(rows, rows[:9], 3))
    rows = rows_of(kind, 130, 21)
    assert_every_method_ranks(rows[:85], rows[83:], (1, 5))
"""


@pytest.mark.skipif(FULL_WIDTH, reason="the other tests run in these shapes here")
def test_small_fits_and_rankings_give_the_same_bits():
    subprocess.run([sys.executable, "-c", SCRIPT], cwd=ROOT, check=True)
