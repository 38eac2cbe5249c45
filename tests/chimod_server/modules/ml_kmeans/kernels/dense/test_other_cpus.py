"""The kernels as they are compiled for processors other than this one."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

from chimod_server.devices.cpu.lanes import FULL_WIDTH
from tests import oracle

FITS = """
from chimod_server.modules.ml_kmeans.kernels.dense import small
from tests import oracle
from tests.chimod_server.modules.ml_kmeans.cases import Case, fit, rows_of
from tests.chimod_server.modules.ml_kmeans.test_predict import assert_every_method_ranks

for small.MOST_TERMS in 0, 1e9:
    for dims, k in (3, 170), (100, 5), (100, 90), (20, 300):
        rows = rows_of("blobs", 400, dims)
        oracle.assert_same(fit(Case(rows, k)), oracle.fit(rows, rows[:k], 3))

rows = rows_of("blobs", 130, 7)
assert_every_method_ranks(rows[:85], rows[83:], (1, 5))
"""

FOR_ARM = """
import gc
import llvmlite.binding as llvm
from chimod_server.devices.cpu.compiler import Library

llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()
arm = llvm.Target.from_triple("aarch64-unknown-linux-gnu").create_target_machine(opt=0)
libraries = [each for each in gc.get_objects() if type(each) is Library]
assert any(library.name.startswith("scan") for library in libraries)
for library in libraries:
    module = library._get_module_for_linking().clone()
    module.triple, module.data_layout = arm.triple, str(arm.target_data)
    assert arm.emit_object(module)
"""

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="this host is the other processor")


def run_as(cpu, features, script):
    environment = os.environ | {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features}
    root = Path(oracle.__file__).parent.parent
    subprocess.run([sys.executable, "-c", script], env=environment, cwd=root, check=True)


def test_the_portable_form_gives_the_same_bits_and_compiles_for_arm():
    run_as("x86-64", "", FITS + FOR_ARM)


@pytest.mark.skipif(not FULL_WIDTH, reason="the other tests run with AVX2 here")
def test_avx2_gives_the_same_bits():
    run_as("haswell", "+avx2,+fma", FITS)
