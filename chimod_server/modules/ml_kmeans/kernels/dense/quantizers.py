"""The forms in which a filter can read rows. Passing one to a kernel compiles the kernel for it."""

from typing import NamedTuple

from chimod_server.devices.cpu.lanes import byte_products
from chimod_server.devices.cpu.vector import I8, I16, I32, Value


class Direct(NamedTuple):
    """The rows as they are. The error is relative to each distance, so this suits any data."""


class Int16(NamedTuple):
    """Twice the columns an instruction, and half the bytes."""

    def item(self) -> object:
        return I16

    def columns_a_word(self) -> int:
        return 2

    def scale(self, length: Value, peak: Value) -> Value:
        """At this length no value overflows int16, and no product of two codes overflows int32."""
        return length.like(32700) / length

    def add_products(self, total: Value, centroids: Value, row: Value) -> Value:
        """The form that LLVM turns into pmaddwd or vpdpwssd."""
        products = centroids.view(I16).to(I32) * row.view(I16).to(I32)
        return total + (
            products.shuffled(range(0, products.lanes, 2)) + products.shuffled(range(1, products.lanes, 2))
        )


class Int8(NamedTuple):
    """Four times the columns an instruction, where the CPU has one. It leaves most rows a few candidates."""

    def item(self) -> object:
        return I8

    def columns_a_word(self) -> int:
        return 4

    def scale(self, length: Value, peak: Value) -> Value:
        return peak.like(127) / peak

    def add_products(self, total: Value, centroids: Value, row: Value) -> Value:
        """One side must be unsigned, so codes have 128 added, but for panels. OFFSET takes that back."""
        return byte_products(total, row, centroids)


Coded = Int16 | Int8
Quantizer = Direct | Coded
