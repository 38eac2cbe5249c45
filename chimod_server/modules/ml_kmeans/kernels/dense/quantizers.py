"""The forms in which a filter can read rows. Passing one to a kernel compiles the kernel for it."""

from typing import NamedTuple

import numpy as np

from chimod_server.devices.cpu.lanes import byte_products, short_products
from chimod_server.devices.cpu.vector import HAS_BYTE_PRODUCTS, I8, I16, I32, Value
from clio_client.contract.blocks import Array

# At this length, and with its roundings, no product of two int16 vectors overflows int32.
INT16_LENGTH, INT16_PEAK = 45_500, 32_700
INT8_PEAK = 127 if HAS_BYTE_PRODUCTS else 63  # see `byte_products`
INT8_BIAS = INT8_PEAK + 1
# Outside this range of magnitudes a quantizer's float32 steps would overflow or say nothing.
QUANTIZED_RANGE = 2.0**-36, 2.0**48
ORIGIN_SAMPLE = 256

type Pairs = list[tuple[Value, Value]]  # a word of some rows, and the same word of some centroids


def origin_of(points: Array) -> Array:
    """A point amid the data that a few far centroids do not drag away."""
    sample = points[:: -(-len(points) // ORIGIN_SAMPLE)].clip(-QUANTIZED_RANGE[1], QUANTIZED_RANGE[1])
    gaps = sample - sample.mean(axis=0)
    lengths = np.einsum("ij,ij->i", gaps, gaps)
    origin: Array = sample[lengths <= 4 * np.sort(lengths)[len(sample) // 2]].mean(axis=0)
    return origin


class Direct(NamedTuple):
    """The rows as they are. The error is relative to each distance, so this suits any data."""


class Int16(NamedTuple):
    """Twice the columns an instruction, and half the bytes."""

    def item(self) -> object:
        return I16

    def columns_a_word(self) -> int:
        return 2

    def words_a_step(self) -> int:
        return 1

    def scale(self, length: Value, peak: Value) -> Value:
        return (length.like(INT16_LENGTH) / length).min(peak.like(INT16_PEAK) / peak)

    def as_in_panels(self, words: Value) -> Value:
        return words

    def add_products(self, total: Value, pairs: Pairs) -> Value:
        return sum((short_products(*pair) for pair in pairs), total)


class Int8(NamedTuple):
    """Four times the columns an instruction, or three without VNNI. Most rows keep a few candidates."""

    def item(self) -> object:
        return I8

    def columns_a_word(self) -> int:
        return 4

    def words_a_step(self) -> int:
        return 1 if HAS_BYTE_PRODUCTS else 2

    def scale(self, length: Value, peak: Value) -> Value:
        return peak.like(INT8_PEAK) / peak

    def as_in_panels(self, words: Value) -> Value:
        return (words.view(I8) + -INT8_BIAS).view(I32)

    def add_products(self, total: Value, pairs: Pairs) -> Value:
        """One side must be unsigned, so INT8_BIAS is added to all but panels. OFFSET takes that back."""
        return byte_products(total, pairs)


Integers = Int16 | Int8
Quantizer = Direct | Integers
