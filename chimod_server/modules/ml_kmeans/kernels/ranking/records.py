"""What the dense ranking kernels work on. Each is one `Method`, and all give the same bits."""

from collections.abc import Callable
from typing import Any, NamedTuple

from chimod_server.devices.cpu.references import by_reference
from chimod_server.modules.ml_kmeans.kernels.dense.records import PANEL
from clio_client.contract.blocks import Array

NO_COPY = -1
SURPLUS, FARTHEST = range(2)  # the items of `Scratch.totals`
HEIGHT = 8  # the most rows that are scored together
THREAD_GAP = 256  # items left unused, or one core would prefetch what the next one writes

type Forms = dict[str, tuple[tuple[int, ...], Any]]  # the shape and type of each field of a scratch record


def slots_for(count: int) -> int:
    return -(-count // PANEL) * PANEL


@by_reference
class Ranked(NamedTuple):
    """The centroids. Equal ones share a slot, or no filter could tell them apart; each keeps its place."""

    norm: Any
    exact: Array  # (k, dims)
    firsts: Array  # int32: the lowest index of each set of equal centroids, in order
    nexts: Array  # (k,) int32: the next centroid that equals each, or NO_COPY
    roots: Array  # () int64: 1 to write the distances' square roots
    layout: Any  # the distinct ones, as the method reads them


@by_reference
class Scratch(NamedTuple):
    """One thread's."""

    # An item for each of one row's candidates:
    candidates: Array  # int32: its index
    keys: Array  # int32: by which to choose among them
    distances: Array  # float64
    totals: Array  # float64: the work beyond the least possible, and the greatest distance written
    rows: Array  # a few rows, in the method's form
    table: Array  # what it has found for them


def scratch_forms(k: int, **others: tuple[tuple[int, ...], Any]) -> Forms:
    each = (slots_for(k) + THREAD_GAP,)
    lists = {"candidates": (each, "i4"), "keys": (each, "i4"), "distances": (each, "f8")}
    return {**lists, "totals": ((THREAD_GAP,), "f8"), **others}


class Method(NamedTuple):
    """`kernel(team, ranked, scratches, block, labels, distances)` returns the items of `Scratch.totals`.

    It fills the two flat arrays with equally many answers for each row. The greatest distance is infinite
    if a row is not finite, and then the answers mean nothing.
    """

    kernel: Any
    layout: Callable[[Ranked], Any]  # makes `Ranked.layout`; None if these centroids do not allow it
    forms: Callable[[int, int, int, Any], Forms]  # from k, the slots, the columns and their type
    scratch: Any = Scratch
