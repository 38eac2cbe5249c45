"""One row of `CsrView`, as vector code reads it."""

from collections.abc import Iterator
from typing import Any

from chimod_server.devices.cpu.vector import I32, Buffer, Code, Value


class Row:
    def __init__(self, code: Code, csr: Any, at: Value) -> None:
        at = code.index(at)
        start: Value = csr.starts.load(at)
        self._code, self.count = code, csr.starts.load(at + 1) - start
        self.values: Buffer = csr.data.after(start)
        self.columns: Buffer = csr.columns.after(start * csr.sparse)

    def part(self, first: Value, lanes: int) -> tuple[Value, Value]:
        """Values and their columns. Past the row's end come zeros, in column 0."""
        mask = self._code.counting(lanes) < (self.count - first).to(I32)
        return self.values.load(first, lanes, mask), self.columns.load(first, lanes, mask)

    def parts(self, lanes: int) -> Iterator[tuple[Value, Value]]:
        with self._code.loop(0, self.count, lanes) as first:
            yield self.part(first, lanes)
