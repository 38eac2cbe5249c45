"""What the emulator takes on trust, held against the real CuPy and NVRTC. Neither needs a card."""

import ctypes
import importlib
import inspect
import os
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import chimod_server
from chimod_server.devices.cuda import driver
from chimod_server.devices.cuda.program import Text
from clio_client.errors import DeviceError
from tests.chimod_server.modules.ml_kmeans.kernels.cuda.emulator.compiler import Nvrtc
from tests.chimod_server.modules.ml_kmeans.kernels.cuda.emulator.twin import Twin

SOURCES = {path.name: path for path in Path(chimod_server.__file__).parent.rglob("*.cu")}
NAMES_USED = sorted(set(re.findall(r"(runtime|driver|nvrtc)\.(\w+)", inspect.getsource(driver))))


@pytest.fixture(scope="module")
def cuda():
    return importlib.import_module("cupy.cuda") if os.environ.get("CI") else pytest.importorskip("cupy.cuda")


@pytest.fixture
def compile_with_nvrtc(cuda):
    """The product's own call to the real NVRTC. Returns the cubin, the PTX and the log."""

    def run(source, headers, options):
        extras = []

        def destroy(program):
            extras.append(cuda.nvrtc.getProgramLog(program))
            extras.append("error" in extras[0] or cuda.nvrtc.getPTX(program).decode())
            cuda.nvrtc.destroyProgram(program)

        cardless = object.__new__(driver.Driver)
        cardless._nvrtc = SimpleNamespace(**vars(cuda.nvrtc) | {"destroyProgram": destroy})
        return cardless.compile(source, headers, options), *reversed(extras)

    return run


def test_every_cupy_name_is_as_its_twin_has_it(cuda):
    assert len(NAMES_USED) > 30
    for module, name in NAMES_USED:
        real, twin = getattr(getattr(cuda, module), name), getattr(Nvrtc if module == "nvrtc" else Twin, name)
        if isinstance(twin, int):
            assert real == twin, name
        elif isinstance(twin, type):
            assert issubclass(real, RuntimeError), name
        else:  # Cython puts the signature on the docstring's first line
            declared = re.match(rf"{name}\((.*)\)", real.__doc__)[1].split(",")
            required = [each.split()[-1] for each in declared if each and "=" not in each]
            assert required == list(inspect.signature(twin).parameters)[1:], name


def test_codes_are_cudas(cuda):
    from cuda.bindings.runtime import cudaDeviceAttr, cudaError_t

    assert [cudaDeviceAttr(code).name for code in (driver.PROCESSORS, driver.MAJOR, driver.MINOR)] == [
        "cudaDevAttrMultiProcessorCount",
        "cudaDevAttrComputeCapabilityMajor",
        "cudaDevAttrComputeCapabilityMinor",
    ]
    assert cudaError_t.cudaErrorMemoryAllocation == cuda.runtime.CUDARuntimeError(driver.OUT_OF_MEMORY).status
    assert {cudaError_t.cudaErrorIllegalAddress, cudaError_t.cudaErrorLaunchFailure} < driver.STICKY


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90a"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", SOURCES)
def test_nvrtc_builds_what_the_host_launches(compile_with_nvrtc, name, dtype, architecture):
    text = Text(SOURCES[name], np.dtype(dtype))
    options = [*text.options(architecture), "--ptxas-options=-v"]
    cubin, ptx, log = compile_with_nvrtc(text.source, text.headers, options)

    sections, entry_size, entries = (
        int.from_bytes(cubin[a:b], "little") for a, b in ((32, 40), (54, 56), (56, 58))
    )
    assert cubin.startswith(b"\x7fELF")
    assert len(cubin) >= sections + entry_size * entries  # the table at its end is whole
    assert "warning" not in log
    assert "Performance Loss" not in log  # ptxas has made the tensor cores wait for each product
    spills = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores", log)
    assert len(spills) >= len(text.kernels)
    assert set(spills) == {("0", "0")}

    declared = {
        kernel: [int(size) for size in re.findall(r"\.align 8 \.b8 \w+\[(\d+)\]", parameters)]
        for kernel, parameters in re.findall(r"\.entry (\w+)\(([^)]*)\)", ptx)
    }
    assert declared == {
        kernel: [ctypes.sizeof(text.types[record]) for record in signature.records]
        for kernel, signature in text.kernels.items()
    }
    assert all(signature.shared_bytes <= 99 << 10 for signature in text.kernels.values())  # sm_86 has least
    assert ".ftz" not in ptx
    assert not re.search(r"\s(add|sub|mul)\.f64", ptx)  # without .rn, the assembler may fuse them
    if "move_rows" in text.kernels:  # the emulator runs one thread at a time, and would miss a plain +=
        moving = ptx.split(".entry move_rows")[1].split(".entry")[0]
        assert len(re.findall(r"atom\.global\.add\.u64", moving)) >= 6
        gathering = ptx.split(".entry gather_rows")[1].split(".entry")[0]
        assert len(re.findall(r"atom\.shared\.add\.u32", gathering)) >= 12


def test_a_compile_error_is_reported(compile_with_nvrtc):
    with pytest.raises(DeviceError, match="nonsense"):
        compile_with_nvrtc("nonsense", {}, [])


def test_assembly_takes_its_operands_in_order():
    """The emulator does not run these strings."""
    statements = re.findall(
        r"asm(?: volatile)?\((.*?)\);", Path(driver.__file__).with_name("ptx.cuh").read_text(), re.S
    )
    assert len(statements) == 13
    for statement in statements:
        statement = statement.replace(": SIXTY_FOUR(c) : ", '"+f"(' * 64)
        mentioned = list(dict.fromkeys(map(int, re.findall(r"%(\d+)", statement))))
        assert mentioned == list(range(len(re.findall(r'"[=+]?[rlfh]"\(', statement))))
