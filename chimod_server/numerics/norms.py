"""The distances that obey the triangle inequality. Passing one to a kernel compiles the kernel for it."""

from typing import NamedTuple

from chimod_server.devices.cpu.vector import Value


class Euclidean(NamedTuple):
    def term(self, gap: Value) -> Value:
        return gap * gap

    def add_term(self, total: Value, gap: Value) -> Value:
        """For estimates only: this may skip a rounding."""
        return gap.call("fmuladd", gap, total)

    def root(self, total: Value) -> Value:
        return total.call("sqrt")


class Cityblock(NamedTuple):
    def term(self, gap: Value) -> Value:
        return abs(gap)

    def add_term(self, total: Value, gap: Value) -> Value:
        return total + abs(gap)

    def root(self, total: Value) -> Value:
        return total


Norm = Euclidean | Cityblock
