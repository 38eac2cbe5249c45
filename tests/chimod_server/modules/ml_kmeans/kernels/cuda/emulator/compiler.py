"""A twin of `cupy.cuda.nvrtc` that compiles with g++. What it calls a cubin is a shared library."""

import ctypes
import hashlib
import re
import subprocess
import tempfile
from functools import cache
from pathlib import Path

HERE = Path(__file__).parent
BUILDS = HERE.parents[6] / ".emulator_cache"
OWN_FILES = {path.name: path.read_text() for path in sorted(HERE.glob("*.[ch]*")) if path.is_file()}


def digest(*things):
    return hashlib.sha256(repr(things).encode()).hexdigest()


def build(files, *arguments):
    """The path of a library. Test processes share it, so that each text is compiled once."""
    BUILDS.mkdir(exist_ok=True)
    library = BUILDS / f"{digest(files, arguments)}.so"
    if not library.exists():
        with tempfile.TemporaryDirectory(dir=BUILDS) as folder:
            for name, text in files.items():
                Path(folder, name).write_text(text)
            flags = ["-std=c++17", "-shared", "-fPIC", "-march=native", "-fno-strict-aliasing", "-w"]
            subprocess.run(["g++", *flags, *arguments, "-o", "built"], cwd=folder, check=True)
            Path(folder, "built").replace(library)
    return library


@cache
def machine():
    # A fault jumps from a fiber's stack to the thread's, which the fortified longjmp would refuse.
    path = build(
        OWN_FILES, "-O3", "-ffp-contract=off", "-U_FORTIFY_SOURCE", "-fcf-protection=none", "machine.cpp"
    )
    return ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)


class Nvrtc:
    class NVRTCError(RuntimeError):
        pass

    def __init__(self, edits=()):
        """Each edit replaces a text, wherever it is in the kernels' files, with another."""
        self._edits, self._files, self._library = edits, {}, None

    def getVersion(self):
        return "emulated", digest(OWN_FILES, self._edits)

    def createProgram(self, src, name, headers, include_names):
        self._files = {
            name.decode(): text.decode() for name, text in zip(include_names, headers, strict=True)
        }
        self._files["kernels.cpp"] = src
        for old, new in self._edits:
            self._files = {name: text.replace(old, new) for name, text in self._files.items()}
        included = [src, *map(self._files.get, re.findall(r'#include "(.+)"', src))]
        self._files["kernels.cpp"] += "".join(
            f"EXPORT({name})\n" for name in re.findall(r"KERNEL\(\d\) (\w+)", "".join(included))
        )
        return 1

    def compileProgram(self, prog, options):
        fusing = "-ffp-contract=off" if "--fmad=false" in options else "-ffp-contract=fast"
        defines = [option for option in options if option.startswith("-D")]
        self._library = build(
            self._files | OWN_FILES, "-O1", fusing, *defines, "-include", "language.h", "kernels.cpp"
        )

    def getCUBIN(self, prog):
        return self._library.read_bytes()

    def getProgramLog(self, prog):
        return ""

    def destroyProgram(self, prog):
        self._files = {}
