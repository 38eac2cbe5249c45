import os
import subprocess
import sys

import pytest

PROGRAM = """
import os, sys
import numpy as np
from chimod_server.devices.cpu.jit import kernel

@kernel
def scaled(values):
    return values[0] * FACTOR

FACTOR = {factor}
renames, rename = int(sys.argv[2]), os.replace

def rename_then_die(*names):
    global renames
    rename(*names)
    renames -= 1
    if not renames:
        os._exit(0)

os.replace = rename_then_die
print(scaled(np.ones(1, sys.argv[1])), sum(scaled.stats.cache_hits.values()))
"""


@pytest.fixture
def run(tmp_path):
    def run(factor, dtype, die_after=0):
        (tmp_path / "program.py").write_text(PROGRAM.format(factor=factor))
        env = {**os.environ, "NUMBA_CACHE_DIR": str(tmp_path / "cache")}
        command = [sys.executable, tmp_path / "program.py", dtype, str(die_after)]
        return subprocess.run(command, env=env, capture_output=True, text=True, check=True).stdout.split()

    return run


def test_each_form_of_a_kernel_is_compiled_once_until_its_source_changes(run):
    assert [run(2, "f4"), run(2, "i8"), run(2, "f4")] == [["2.0", "0"], ["2", "0"], ["2.0", "1"]]
    assert run(3, "f4") == ["3.0", "0"]


def test_a_process_that_dies_while_saving_leaves_no_wrong_kernel(run):
    run(2, "f4")
    assert run(3, "i8", die_after=1) == []
    assert run(3, "i8")[0] == "3"
