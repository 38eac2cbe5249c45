"""The constants of the filters' error bounds, for every device. docs/numerics.md derives them.

Bounds are float32 distances (not squared), always rounded outwards.
"""

ROUNDOFF = 2.0**-24  # of one float32 operation, relative
UP = 1 + 4 * ROUNDOFF  # covers an addition, this multiplication, and the reference's own float64 rounding
DOWN = 1 - 4 * ROUNDOFF
FLOOR = 2.0**-48  # a distance that covers whatever underflows in float32 squares, at any width
CEILING = 2.0**126  # a score that overflowed is known to be at least this
UNDERFLOW = 2.0**-1040  # covers whatever underflows in a float64 squared distance, at any width


def reference(dims: int) -> float:
    """Eight times the relative error of a float64 squared distance, summed in any order."""
    return (dims + 8) * 2.0**-50


def tensor_cores(dims: int) -> float:
    """The relative error of their float32 sum of fp16 products. A card must show this at start-up."""
    return (dims + 16) * 4 * ROUNDOFF
