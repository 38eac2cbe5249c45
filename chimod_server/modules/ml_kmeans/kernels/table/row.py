"""One row of `Runs`, as vector code reads it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from chimod_server.devices.cpu.vector import I32, Buffer, Code, Value


class Row:
    def __init__(self, code: Code, runs: Any, at: Value) -> None:
        at = code.index(at)
        start: Value = runs.starts.load(at)
        self._code, self.count = code, runs.starts.load(at + 1) - start
        self.values: Buffer = runs.data.after(start)
        self.columns: Buffer = runs.columns.after(start * runs.sparse)

    def part(self, first: Value, lanes: int) -> tuple[Value, Value]:
        """Values and their columns. Past the row's end come zeros, in column 0."""
        mask = self._code.counting(lanes) < (self.count - first).to(I32)
        return self.values.load(first, lanes, mask), self.columns.load(first, lanes, mask)

    def parts(self, lanes: int) -> Iterator[tuple[Value, Value]]:
        with self._code.loop(0, self.count, lanes) as first:
            yield self.part(first, lanes)
