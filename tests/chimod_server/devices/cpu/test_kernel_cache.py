import os
import sys
from types import ModuleType

import numba
import numpy as np
import pytest

from chimod_server.devices.cpu import kernel_cache

CONSTANTS = """
FACTOR = 2
OFFSET = 0
UNUSED = 5

def shifted(value):
    return value + OFFSET
"""

PROGRAM = """
from numba import types

import constants
from chimod_server.devices.cpu.jit import kernel
from chimod_server.devices.cpu.vector import vector_code
from constants import shifted

@vector_code(types.int64)
def shift(code, value):
    return shifted(value)

@kernel
def scaled(values):
    return shift(int(values[0] * constants.FACTOR))
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/clio-ml/kernels"


@pytest.fixture
def run(folder, monkeypatch):
    def run(constants=CONSTANTS, dtype="i8", home="/one"):
        """Import the program anew. Returns its answer, and whether that had to be compiled."""
        for name, source in ("constants", constants), ("program", PROGRAM):
            module = ModuleType(name)
            monkeypatch.setitem(sys.modules, name, module)
            exec(compile(source, f"{home}/{name}.py", "exec"), vars(module))
        return module.scaled(np.ones(1, dtype)), bool(module.scaled.stats.cache_misses)

    return run


def test_each_form_of_a_kernel_is_compiled_once(run):
    assert [run(), run(dtype="f4"), run(), run(dtype="f4")] == [(2, True), (2, True), (2, False), (2, False)]


@pytest.mark.parametrize(
    ("old", "new", "answer"),
    [("FACTOR = 2", "FACTOR = 3", 3), ("OFFSET = 0", "OFFSET = 5", 7), ("value + ", "value * ", 0)],
)
def test_a_change_in_another_file_is_seen(run, old, new, answer):
    run()
    assert run(CONSTANTS.replace(old, new)) == (answer, True)


def test_an_unrelated_edit_or_another_path_compiles_nothing(run):
    run()
    assert run("# a comment\n" + CONSTANTS.replace("UNUSED = 5", "UNUSED = 6"), home="/two") == (2, False)


@pytest.mark.parametrize(
    "damage",
    [lambda b: b"", lambda b: b[: len(b) // 2], lambda b: b[:2000] + bytes(500) + b[2500:]],
    ids=["empty", "cut short", "zeros"],
)
def test_a_damaged_file_is_compiled_again_and_replaced(run, folder, damage):
    run()
    (path,) = folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert [run(), run()] == [(2, True), (2, False)]


def test_kernels_run_where_the_cache_cannot_be_written(run, tmp_path):
    (tmp_path / "cache").write_text("a file, where the folder should be")
    assert [run(), run()] == [(2, True), (2, True)]


def test_the_least_recently_used_files_go_when_the_cache_is_full(run, folder, monkeypatch):
    run()
    run(dtype="f4")
    for path in folder.iterdir():
        os.utime(path, (0, 0))
    monkeypatch.setattr(kernel_cache, "MOST_BYTES", 2.5 * path.stat().st_size)
    run()
    run(dtype="f8")
    assert [run(), run(dtype="f8"), run(dtype="f4")] == [(2, False), (2, False), (2, True)]
