"""What happens to a process while its first fit imports and compiles."""

import os
import signal
import subprocess
import sys

import pytest

PRELUDE = """
import os, sys, threading, time
from chimod_server.devices.cpu.jit import kernel
from chimod_server.devices.cpu.vector import vector_code

compiling = threading.Event()

@vector_code()
def slow_to_compile(code):
    compiling.set()
    time.sleep(1)

@kernel
def first(x):
    slow_to_compile()
    return x + 1

@kernel
def second(x):
    return x + 2
"""


@pytest.fixture
def start(tmp_path):
    def start(script, **streams):
        command = [sys.executable, "-W", "ignore", "-c", PRELUDE + script]
        return subprocess.Popen(command, env=os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}, **streams)

    return start


def test_a_child_forked_while_another_thread_compiles_can_compile(start):
    script = """
threading.Thread(target=first, args=(1,)).start()
compiling.wait()
if not os.fork():
    import signal
    signal.alarm(60)
    os._exit(first(1) + second(1))
sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    assert start(script).wait() == 5


@pytest.mark.parametrize("on_a_terminal", [True, False])
def test_a_long_pause_is_explained_once_and_only_to_a_person(start, on_a_terminal):
    reading, writing = os.openpty() if on_a_terminal else os.pipe()
    assert start("first(1), second(1); print('end', file=sys.stderr)", stderr=writing).wait() == 0
    said = os.read(reading, 4096).decode()
    os.close(reading)
    os.close(writing)
    assert said.count("compiling kernels") == on_a_terminal


def test_ctrl_c_is_heard_while_llvm_works_and_the_kernel_compiles_afterwards(start):
    script = """
from llvmlite.binding import ExecutionEngine
second(1)
finalize, interrupted = ExecutionEngine.finalize_object, threading.Event()

def deaf(engine):
    ExecutionEngine.finalize_object = finalize
    print(flush=True)
    while not interrupted.is_set():
        try:
            interrupted.wait()
        except KeyboardInterrupt:  # as in a call back from C
            os._exit(1)
    finalize(engine)

ExecutionEngine.finalize_object = deaf
try:
    second(1.0)
except KeyboardInterrupt:
    interrupted.set()
sys.exit(int(second(1.0)))
"""
    with start(script, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
    assert process.returncode == 3


def test_a_child_forked_while_another_thread_imports_one_of_our_modules_can_import_it(tmp_path):
    (tmp_path / "slow.py").write_text(
        "import __main__, logging, time\n__main__.importing.set()\ntime.sleep(0.5)\nANSWER = 7\n"
        "logging.getLogger('slow')  # takes a lock that a fork takes too"
    )
    script = f"""
import importlib, os, signal, sys, threading
import chimod_server.devices.cpu.forks

chimod_server.__path__.append({str(tmp_path)!r})
importing = threading.Event()
threading.Thread(target=importlib.import_module, args=("chimod_server.slow",)).start()
importing.wait()
if not os.fork():
    signal.alarm(20)
    os._exit(importlib.import_module("chimod_server.slow").ANSWER)
sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    assert subprocess.run([sys.executable, "-W", "ignore", "-c", script]).returncode == 7
