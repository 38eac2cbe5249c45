"""From a .cu file to launches. The records that its kernels take are read from its own text."""

import ctypes
import hashlib
import os
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from chimod_server.devices.cuda.arrays import DeviceArray
from chimod_server.devices.cuda.driver import Driver
from chimod_server.devices.cuda.transfers import Stream

Record = ctypes.Structure
type Launch = Callable[[], None]

SCALARS = {"i64": ctypes.c_int64, "double": ctypes.c_double}
# Sums wrap round, so the card's u64 (the only kind that it adds atomically) is the host's int64.
ELEMENTS = {"u8": "u1", "u16": "u2", "int": "i4", "u32": "u4", "u64": "i8", "float": "f4", "double": "f8"}


class Signature(NamedTuple):
    records: list[str]
    shared_bytes: int


class Text:
    """A .cu file for one type of rows, with the headers in its own folder and in this one."""

    def __init__(self, path: Path, dtype: np.dtype[Any]) -> None:
        self.source = path.read_text("utf-8")
        headers = sorted({*path.parent.glob("*.cuh"), *Path(__file__).parent.glob("*.cuh")})
        self.headers = {header.name: header.read_text("utf-8") for header in headers}
        self._real = "float" if dtype == np.float32 else "double"
        code = re.sub("//.*", "", "\n".join([*self._included(self.source).values(), self.source]))
        self.constants = {
            name: int(value) for name, value in re.findall(r"constexpr int (\w+) = (\d+);", code)
        }
        self.kernels = {
            name: Signature(re.findall(r"(\w+) \w+(?:,|$)", parameters), int(shared or 0))
            for name, parameters, shared in re.findall(
                r"KERNEL\(\d\) (\w+)\(([^)]*)\) \{\s*(?:SHARED\(\w+, \w+, (\d+)\))?", code
            )
        }
        self.types: dict[str, type[Record]] = {}
        self._elements: dict[tuple[str, str], np.dtype[Any]] = {}
        bodies = dict(re.findall(r"struct (\w+) \{([^{}]*)\};", code))
        for record in {record for kernel in self.kernels.values() for record in kernel.records}:
            fields = []
            for kind, pointer, name in re.findall(r"(\w+)(\*?) (\w+);", bodies[record]):
                fields.append((name, ctypes.c_uint64 if pointer else SCALARS[kind]))
                if pointer:
                    self._elements[record, name] = dtype if kind == "Real" else np.dtype(ELEMENTS[kind])
            self.types[record] = type(record, (Record,), {"_fields_": fields})

    def _included(self, text: str) -> dict[str, str]:
        found: dict[str, str] = {}
        for name in re.findall(r'#include "(.+)"', text):
            found |= self._included(self.headers[name]) | {name: self.headers[name]}
        return found

    def options(self, architecture: str) -> list[str]:
        return [
            f"--gpu-architecture={architecture}",
            "--std=c++17",
            "--fmad=false",
            "-default-device",
            f"-DReal={self._real}",
        ]

    def record(self, name: str, /, **fields: DeviceArray | float | None) -> Record:
        """CUDA checks no argument, so this does. None is a null pointer."""
        values: list[float] = []
        for field, *_ in self.types[name]._fields_:
            value = fields.pop(field)
            element = value.dtype.str if isinstance(value, DeviceArray) else None
            wanted = self._elements.get((name, field))
            if value is not None and element != (None if wanted is None else wanted.str):
                raise TypeError(f"{name}.{field} cannot be {value}")
            values.append(value.address if isinstance(value, DeviceArray) else value or 0)
        if fields:
            raise TypeError(f"{name} has no {', '.join(fields)}")
        return self.types[name](*values)


class Program(Text):
    """The text, compiled for the card and loaded."""

    def __init__(self, driver: Driver, stream: Stream, path: Path, dtype: np.dtype[Any]) -> None:
        super().__init__(path, dtype)
        self._driver, self._stream, self._threads = driver, stream, self.constants["THREADS"]
        module = driver.load(self._cubin())
        self._loaded = {
            name: driver.kernel(module, name, self._threads, signature.shared_bytes)
            for name, signature in self.kernels.items()
        }

    def blocks(self, name: str) -> int:
        """As many as fill the card."""
        return self._loaded[name][1]

    def bind(self, name: str, *records: Record, stream: Stream | None = None) -> Launch:
        """A launch that can be made again and again. The kernel gets those of the records that it takes."""
        signature, given = self.kernels[name], {type(record).__name__: record for record in records}
        arguments = [given[record] for record in signature.records]
        kernel, blocks = self._loaded[name]
        pointers = (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
        shape = blocks, self._threads, signature.shared_bytes, (stream or self._stream).handle
        return partial(self._launch, kernel, shape, pointers, arguments)

    def launch(self, name: str, *records: Record) -> None:
        self.bind(name, *records)()

    def _launch(
        self, kernel: int, shape: tuple[int, int, int, int], pointers: Any, _alive: list[Record]
    ) -> None:
        self._driver.launch(kernel, *shape, ctypes.addressof(pointers))

    def _cubin(self) -> bytes:
        """Compiling takes seconds, so the result is kept on disk if that can be done."""
        inputs = self.source, self.headers, self.options(self._driver.architecture)
        name = hashlib.sha256(repr((inputs, self._driver.compiler_version())).encode()).hexdigest()
        folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "clio-ml", "cuda")
        with suppress(OSError):
            kept = (folder / name).read_bytes()
            if kept[:32] == hashlib.sha256(kept[32:]).digest():
                return kept[32:]
        cubin = self._driver.compile(*inputs)
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(hashlib.sha256(cubin).digest() + cubin)
        return cubin
